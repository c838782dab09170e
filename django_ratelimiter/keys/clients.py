"""Resolving the client of a request: the peer, or the IP address that trusted proxies report."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any

from django.conf import settings
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest
from django.http.request import HttpHeaders

from django_ratelimiter.core.caching import GenerationalCache
from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.logging import ThrottledLogger, logger
from django_ratelimiter.exceptions import LimitException
from django_ratelimiter.keys.addresses import (
    PRIVATE_NETWORKS,
    NetworkSet,
    format_address,
    get_client_key,
    parse_address,
)

#: An IP address, a request or an ASGI scope.
type Client = str | HttpRequest | Mapping[str, object]

_FORWARDING_META_KEYS = {
    "HTTP_X_FORWARDED_FOR",
    "HTTP_X_REAL_IP",
    "HTTP_CF_CONNECTING_IP",
    "HTTP_FORWARDED",
}
_UNDECLARED_PROXY_MESSAGE = "This site is behind a proxy, but trusted_proxies is not set."
_proxy_logger = ThrottledLogger(max_records=1)
_MAX_HOP_COUNT = 32
_MAX_ADDRESS_LENGTH = 100


@dataclass(slots=True)  # frozen=True would triple the cost of instantiation
class ClientInfo:
    ip: str
    key: str  # the value of {ip}
    is_exempt: bool = False
    is_blocked: bool = False
    is_private: bool = False
    is_trusted_proxy: bool = False
    is_allowlisted: bool = False  # in LIMITER["ip_whitelist"], which overrides every control
    is_undeclared_proxy: bool = False  # a limit must not count by `key`, which all clients share


#: The `ip` of a Unix socket peer, and of a client whose IP address is invalid.
UNKNOWN_ADDRESS = "unknown"
#: The client of every request while the limiter is disabled.
EXEMPT_CLIENT = ClientInfo(UNKNOWN_ADDRESS, UNKNOWN_ADDRESS, is_exempt=True, is_allowlisted=True)


class ClientResolver:
    """Maps requests and IP addresses to `ClientInfo`, using the settings and the controls."""

    def __init__(
        self,
        allowlist: NetworkSet,
        blocklist: NetworkSet,
        trusted_proxies: NetworkSet | int | None,
        header_name: str,
        ipv6_prefix: int,
    ) -> None:
        self.allowlist = allowlist
        self.trusted_proxies = trusted_proxies
        self.ipv6_prefix = ipv6_prefix
        self._blocklist = blocklist
        self._header_name = header_name
        self._meta_key = HttpHeaders.to_wsgi_name(header_name)
        # This header always ends in a port, and has no brackets around an IPv6 address.
        self._has_port_suffix = header_name.lower() == "cloudfront-viewer-address"
        self._forwarding_meta_keys = {self._meta_key, *_FORWARDING_META_KEYS}
        self._unknown_client = ClientInfo(
            UNKNOWN_ADDRESS, UNKNOWN_ADDRESS, is_private=True, is_trusted_proxy=True
        )
        self._logged_warnings: set[str] = set()
        self.apply_controls(())

    def apply_controls(self, controls: Sequence[Control]) -> None:
        """Replace the blocked and exempt networks with those in `controls`, and reset the cache."""
        self._blocked_networks, self._exempt_networks = (
            NetworkSet([control.target for control in controls if control.kind == kind])
            for kind in ("block", "exempt")
        )
        self._clients_by_address = GenerationalCache[str, ClientInfo](generation_size=8192)

    def resolve_address(self, address_text: str) -> ClientInfo:
        """Return the client at `address_text`. Its `ip` is `UNKNOWN_ADDRESS` if invalid."""
        if len(address_text) > _MAX_ADDRESS_LENGTH:
            return self._unknown_client
        clients = self._clients_by_address  # read first, because `apply_controls` replaces it last
        return clients[address_text] or clients.add_entry(
            address_text, self._build_client_info(address_text)
        )

    def resolve_client(self, client: Client) -> ClientInfo:
        if isinstance(client, Mapping):  # Django can parse the headers of a WebSocket scope too
            client = ASGIRequest({"path": "/", "method": "GET", **client}, BytesIO())
        if hasattr(client, "META"):
            return self.resolve_request(client)  # type: ignore[arg-type]
        return self.resolve_address(str(client))

    def resolve_request(self, request: HttpRequest, proxies: int | None = None) -> ClientInfo:
        """Return the client of `request`.

        `proxies` is the number of trusted proxies to assume if LIMITER["trusted_proxies"] is None.
        """
        meta = request.META
        address_text = meta.get("REMOTE_ADDR") or ""
        peer = self._clients_by_address[address_text] or self.resolve_address(address_text)
        trusted_proxies = proxies if self.trusted_proxies is None else self.trusted_proxies
        if trusted_proxies is None and not peer.is_private:
            return peer
        if (
            trusted_proxies
            and (peer.is_trusted_proxy or isinstance(trusted_proxies, int))
            and meta.get(self._meta_key)
        ):
            return self._resolve_forwarded(peer, meta[self._meta_key], trusted_proxies)
        if trusted_proxies is None and self._is_proxy(peer, meta) and not settings.DEBUG:
            return replace(_mark_untrusted(peer), is_undeclared_proxy=True)
        if peer is self._unknown_client:
            self._warn_once(
                "A request has no valid REMOTE_ADDR, as on a Unix socket. All such requests share "
                "one counter. Configure the proxy to send %s, and set LIMITER['trusted_proxies']."
            )
        elif (
            peer.is_private
            and trusted_proxies != 0
            and not meta.keys().isdisjoint(self._forwarding_meta_keys)
        ):
            self._warn_once(
                "A peer with a private IP address forwarded a request, but is not a trusted proxy "
                "or did not send %s. Its clients share one counter, and LIMITER['ip_whitelist'] "
                "does not apply to them. Set LIMITER['trusted_proxies'] to the proxy's IP address, "
                "or to 0 if there is no proxy."
            )
            return _mark_untrusted(peer)
        return peer

    def _is_proxy(self, peer: ClientInfo, meta: Mapping[str, Any]) -> bool:
        """A server that has replaced the peer by a forwarded address leaves that in the header."""
        if peer is self._unknown_client:
            return True
        hop_ips = [
            self.resolve_address(_extract_hop_address(hop_text)).ip
            for key in self._forwarding_meta_keys
            if meta.get(key)
            for hop_text in meta[key].rsplit(",", _MAX_HOP_COUNT)
        ]
        return bool(hop_ips) and peer.ip not in hop_ips

    def _resolve_forwarded(
        self, peer: ClientInfo, header_value: str, trusted_proxies: NetworkSet | int
    ) -> ClientInfo:
        """Return the rightmost hop in `header_value` that is not one of `trusted_proxies`."""
        is_proxy_count = isinstance(trusted_proxies, int)
        client = peer
        hop_texts = header_value.rsplit(",", _MAX_HOP_COUNT)
        for hop_count, hop_text in enumerate(reversed(hop_texts), 1):
            if self._has_port_suffix and "[" not in hop_text:
                hop_text = hop_text.rpartition(":")[0]
            hop = self.resolve_address(hop_text)
            if hop is self._unknown_client:
                return _mark_untrusted(client)
            client = hop
            is_client = hop_count == trusted_proxies if is_proxy_count else not hop.is_trusted_proxy
            if is_client:
                return client
        # With fewer hops than the proxy count, the request bypassed a proxy and may be spoofed.
        return _mark_untrusted(client) if is_proxy_count else client

    def _build_client_info(self, address_text: str) -> ClientInfo:
        address = parse_address(address_text)
        if address is None:
            return self._unknown_client
        ip = format_address(address)
        key = get_client_key(address, self.ipv6_prefix) if ":" in ip else ip
        is_allowlisted = address in self.allowlist
        is_exempt = is_allowlisted or address in self._exempt_networks
        is_blocked = not is_exempt and (
            address in self._blocklist or address in self._blocked_networks
        )
        is_private = address in PRIVATE_NETWORKS
        is_trusted_proxy = (
            isinstance(self.trusted_proxies, NetworkSet) and address in self.trusted_proxies
        )
        return ClientInfo(
            ip, key, is_exempt, is_blocked, is_private, is_trusted_proxy, is_allowlisted
        )

    def _warn_once(self, message: str) -> None:
        """Log `message` unless it was logged before. Its `%s` is the name of the IP header."""
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning(message, self._header_name)


def report_undeclared_proxy(client: ClientInfo) -> LimitException:
    """Log the setting to add, and return the error for a request that `client` forwarded."""
    value = "1" if client.ip == UNKNOWN_ADDRESS else f'["{client.ip}"]'
    message = (
        "A request came through an undeclared proxy, whose clients would share one counter. It "
        'got status 400. Add LIMITER["trusted_proxies"] = %s, or 0 if there is no proxy.'
    )
    _proxy_logger.log(logging.ERROR, message, value)
    return LimitException(_UNDECLARED_PROXY_MESSAGE, 400)


def _extract_hop_address(hop_text: str) -> str:
    """Return the `for` parameter of an element of `Forwarded`, or else `hop_text`."""
    match = re.search(r'(?:^|;)\s?for="?([^;"]*)', hop_text.strip(), re.IGNORECASE)
    return match[1] if match else hop_text


def _mark_untrusted(client: ClientInfo) -> ClientInfo:
    """Return a copy of `client` with no exemption, as its IP address may be shared or spoofed."""
    return replace(client, is_exempt=False, is_allowlisted=False)
