"""The connection options of a redis-py or valkey-py pool, validated without connecting."""

import socket
import ssl
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from inspect import signature
from typing import Any, NamedTuple, Self

import redis
import redis.asyncio
from redis.connection import to_bool

from django_ratelimiter.compat import build_ssl_context
from django_ratelimiter.core.errors import ConfigurationError, wrap_store_errors
from django_ratelimiter.transport.protocol import encode_command

_LIBRARY_PREFIXES = "redis.", "valkey."
#: redis-py's defaults: probe after 30 idle seconds, then every 5 seconds, 3 times.
_KEEPALIVE_DEFAULTS = {
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPALIVE": 30,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
}
_OCSP_DEPENDENCIES = {
    "ssl_validate_ocsp": ("cryptography", "requests"),
    "ssl_validate_ocsp_stapled": ("cryptography", "requests", "OpenSSL"),
}
_OCSP_TIMEOUT_SECONDS = 5.0  # callers wait only for their own timeout


class SocketAddress(NamedTuple):
    family: socket.AddressFamily
    endpoint: str | tuple[Any, ...]  # the argument of `socket.connect`


class ConnectionSetup(NamedTuple):
    """The inputs of a new connection that can change over time."""

    handshake: list[bytes]
    ssl_context: ssl.SSLContext | None
    addresses: list[SocketAddress]


class ConnectionOptions(NamedTuple):
    """How to connect to one node. The pool's retry and timeout options are not used."""

    host: str
    port: int | None  # None for a Unix socket, whose path is `host`
    max_connections: int
    connection_kwargs: dict[str, Any]
    tls_kwargs: dict[str, Any] | None  # the `ssl_*` options; None without TLS

    @classmethod
    def from_pool(cls, pool: redis.ConnectionPool, **overrides: Any) -> Self:
        """Read the options of `pool`, and apply `overrides` to them.

        Raises:
            ConfigurationError: An option is unknown, invalid, or cannot be honoured.
        """
        kwargs = {**pool.connection_kwargs, **overrides}
        kwargs.pop("connection_pool", None)  # a Sentinel pool refers to itself
        max_connections = kwargs.pop("max_connections", pool.max_connections)
        _reject_unsupported_options(pool.connection_class, kwargs)
        uses_tls = _parse_tls_flag(pool.connection_class, kwargs)
        connection_class = _get_library_class(pool.connection_class, kwargs, uses_tls)
        if kwargs.get("path"):
            host, port = kwargs["path"], None
        else:
            host, port = kwargs.get("host") or "localhost", int(kwargs.get("port") or 6379)
        tls_kwargs = _get_tls_kwargs(connection_class, kwargs) if uses_tls else None
        options = cls(host, port, max_connections, kwargs, tls_kwargs)
        try:
            connection_class(**kwargs)  # the library validates its options, and does not connect
            with suppress(FileNotFoundError):  # certificates may be mounted only on the servers
                options._create_ssl_context()
        except Exception as error:  # each library has its own exception classes
            raise ConfigurationError(f"Invalid Redis connection option: {error}") from error
        return options

    def can_setup_block(self) -> bool:
        """Return True if `create_setup` uses DNS, a credential provider or OCSP."""
        has_provider = bool(self.connection_kwargs.get("credential_provider"))
        return has_provider or self._uses_ocsp() or not self._parse_literal_address()

    def create_setup(self) -> ConnectionSetup:
        """Run any OCSP check, and fetch the current credentials, certificates and addresses."""
        wrap_store_errors(self._check_revocation)()
        handshake = _build_handshake(self.connection_kwargs)
        return ConnectionSetup(handshake, self._create_ssl_context(), self._resolve_addresses())

    def _parse_literal_address(self) -> SocketAddress | None:
        """Return the address of a Unix socket or an IP literal, or None for a host name."""
        if self.port is None:
            return SocketAddress(socket.AF_UNIX, self.host)
        for family in socket.AF_INET, socket.AF_INET6:
            with suppress(OSError):
                socket.inet_pton(family, self.host)
                return SocketAddress(family, (self.host, self.port))
        return None

    def _resolve_addresses(self) -> list[SocketAddress]:
        if address := self._parse_literal_address():
            return [address]
        records = socket.getaddrinfo(self.host, self.port, 0, socket.SOCK_STREAM)
        return [SocketAddress(family, endpoint) for family, *_, endpoint in records]

    def _create_ssl_context(self) -> ssl.SSLContext | None:
        """Return the TLS context, or None without TLS. This reads the certificate files."""
        if self.tls_kwargs is None:
            return None
        kwargs = {name: value for name, value in self.tls_kwargs.items() if "ocsp" not in name}
        builder = redis.asyncio.SSLConnection(**kwargs).ssl_context
        context = builder.get()
        # redis-py caches contexts, and one that predates gevent's patching cannot wrap a socket.
        return context if isinstance(context, ssl.SSLContext) else build_ssl_context(builder)

    def _uses_ocsp(self) -> bool:
        return any(map((self.tls_kwargs or {}).get, _OCSP_DEPENDENCIES))

    def _check_revocation(self) -> None:
        """Run any configured OCSP check, which only redis-py's sync connection implements."""
        if self.tls_kwargs and self._uses_ocsp():
            connection: Any = redis.SSLConnection(
                host=self.host,
                port=self.port,
                socket_timeout=_OCSP_TIMEOUT_SECONDS,
                redis_connect_func=lambda _: None,
                **self.tls_kwargs,
            )
            connection.connect()
            connection.disconnect()

    def apply_tcp_options(self, tcp_socket: socket.socket) -> None:
        """Set TCP_NODELAY, and `socket_keepalive` and its options, or else their defaults."""
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.connection_kwargs.get("socket_keepalive") is False:
            return
        tcp_options = self.connection_kwargs.get("socket_keepalive_options")
        if not isinstance(tcp_options, Mapping):
            tcp_options = {
                getattr(socket, name): value
                for name, value in _KEEPALIVE_DEFAULTS.items()
                if hasattr(socket, name)  # each platform has only some of them
            }
        tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in tcp_options.items():
            tcp_socket.setsockopt(socket.IPPROTO_TCP, option, value)


def has_redis_base_class(cls: type, *names: str) -> bool:
    """Return True if `cls` derives from a redis-py or valkey-py class with one of `names`."""
    return any(
        base.__name__ in names and base.__module__.startswith(_LIBRARY_PREFIXES)
        for base in cls.__mro__
    )


def _build_handshake(connection_kwargs: dict[str, Any]) -> list[bytes]:
    """Return the commands that initialize a connection. They are pipelined in one round trip."""
    provider = connection_kwargs.get("credential_provider")
    if not provider:
        provider = redis.UsernamePasswordCredentialProvider(
            connection_kwargs.get("username"), connection_kwargs.get("password")
        )
    credentials = wrap_store_errors(provider.get_credentials)()
    commands = []
    if any(credentials):
        commands.append(encode_command(("AUTH", *credentials)))
    if database := int(connection_kwargs.get("db") or 0):
        commands.append(encode_command(("SELECT", database)))
    if client_name := connection_kwargs.get("client_name"):
        commands.append(encode_command(("CLIENT", "SETNAME", client_name)))
    return commands


def _reject_unsupported_options(connection_class: type, kwargs: Mapping[str, Any]) -> None:
    hooks = {"connection_class": connection_class} | {
        name: kwargs.get(name) for name in ("redis_connect_func", "valkey_connect_func")
    }
    unsupported = {
        name: hook
        for name, hook in hooks.items()
        if hook and not getattr(hook, "__module__", "").startswith(_LIBRARY_PREFIXES)
    }
    if kwargs.get("socket_type"):
        unsupported["socket_type"] = kwargs["socket_type"]
    for name, value in unsupported.items():
        raise ConfigurationError(
            f"The rate limiter opens its own connections, and cannot honour {name}={value!r}. "
            "Remove that option, or set LIMITER['store'] to a custom store."
        )


def _parse_tls_flag(connection_class: type, kwargs: dict[str, Any]) -> bool:
    """Remove `ssl` from `kwargs`, and return whether the connection uses TLS."""
    is_tls_class = has_redis_base_class(connection_class, "SSLConnection")
    ssl_flag = to_bool(kwargs.pop("ssl", None))  # type: ignore[no-untyped-call]
    if is_tls_class and ssl_flag is False:
        raise ConfigurationError("The Redis URL has a TLS scheme, but ssl=false. Remove one.")
    uses_tls = bool(is_tls_class or ssl_flag)
    tls_names = [name for name in kwargs if name.startswith("ssl_")]
    if tls_names and not uses_tls:
        raise ConfigurationError(
            f"The Redis option {tls_names[0]!r} is set, but TLS is off, so the password would be "
            "sent in clear text. Start the URL with rediss://, or remove the ssl_* options."
        )
    if uses_tls and kwargs.get("path"):
        raise ConfigurationError("A Redis Unix socket cannot use TLS. Remove the option 'ssl'.")
    return uses_tls


def _get_library_class(connection_class: type, kwargs: Mapping[str, Any], uses_tls: bool) -> type:
    """Return the plain, TLS or Unix connection class of the library that the pool belongs to."""
    library = sys.modules[connection_class.__module__.partition(".")[0]]
    tcp_name = "SSLConnection" if uses_tls else "Connection"
    cls: type = getattr(library, "UnixDomainSocketConnection" if kwargs.get("path") else tcp_name)
    return cls


def _get_tls_kwargs(connection_class: type, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    for name, modules in _OCSP_DEPENDENCIES.items():
        if kwargs.get(name) and not all(map(find_spec, modules)):
            raise ConfigurationError(f'The option {name!r} needs: pip install "redis[ocsp]".')
    # `Redis(ssl=True)` passes every TLS option, most of them as None.
    tls_kwargs = {
        name: value
        for name, value in kwargs.items()
        if name.startswith("ssl_") and (value is not None or name == "ssl_cert_reqs")
    }
    # redis-py verifies the host name by default, and valkey-py does not.
    default = signature(connection_class).parameters["ssl_check_hostname"].default
    return {"ssl_check_hostname": default} | tls_kwargs
