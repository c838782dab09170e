"""Each alias option that affects security or routing is honoured, or is a start-up error."""

import asyncio
import gc
import socket
import ssl
import subprocess

import pytest
import redis
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from redis.sentinel import Sentinel

from django_ratelimiter import Limiter, conf, limiter
from django_ratelimiter.stores import RedisStore
from django_ratelimiter.transport import options
from tests.helpers import build_redis_alias, run_command
from tests.servers import RedisServer, find_free_port, start_one_node_cluster, wait_until

PLAIN_URL, TLS_URL = "redis://:secret@127.0.0.1:1/0", "rediss://:secret@127.0.0.1:1/0"
CLUSTER_FACTORY = "django_ratelimiter.stores.ClusterConnectionFactory"
SENTINEL_OPTIONS = {
    "CLIENT_CLASS": "django_redis.client.SentinelClient",
    "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
    "SENTINELS": [("127.0.0.1", 1)],
}


def build_pool_alias(url, **pool_kwargs):
    return build_redis_alias(url, CONNECTION_POOL_KWARGS=pool_kwargs)


def build_valkey_alias(url, **pool_kwargs):
    return build_pool_alias(url, **pool_kwargs) | {"BACKEND": "django_valkey.cache.ValkeyCache"}


@pytest.fixture
def start_limiter(settings):
    def start_limiter(alias):
        settings.LIMITER = {"on_outage": "deny", "timeout": 5}
        settings.CACHES = settings.CACHES | {"limiter": alias}
        conf.get_runtime()

    return start_limiter


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    """Yield the TLS port of a Redis whose certificate names another host, and that certificate."""
    directory, port = tmp_path_factory.mktemp("tls"), find_free_port()
    key, certificate = directory / "key.pem", directory / "cert.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=other"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    lines = f"tls-port {port}", f"tls-cert-file {certificate}", f"tls-key-file {key}"
    with RedisServer(*lines, "tls-auth-clients no"):
        yield port, str(certificate)


@pytest.mark.parametrize(
    ("alias", "message"),
    [
        (build_pool_alias(PLAIN_URL, ssl_ca_certs="ca.pem"), "'ssl_ca_certs'.*rediss://"),
        (build_pool_alias(PLAIN_URL, ssl_cert_reqs=None), "'ssl_cert_reqs'.*rediss://"),
        (build_redis_alias(f"{PLAIN_URL}?ssl_ca_certs=ca.pem"), "clear text"),
        (build_redis_alias(PLAIN_URL, SSL=True), "clear text"),
        (build_redis_alias(PLAIN_URL, REDIS_CLIENT_KWARGS={"ssl": True}), "clear text"),
        (build_valkey_alias(PLAIN_URL, ssl_ca_certs="ca.pem"), "clear text"),
        (
            {
                "BACKEND": "django.core.cache.backends.redis.RedisCache",
                "LOCATION": PLAIN_URL,
                "OPTIONS": {"ssl_ca_certs": "ca.pem"},
            },
            "clear text",
        ),
        (
            build_redis_alias(
                PLAIN_URL,
                CONNECTION_FACTORY=CLUSTER_FACTORY,
                REDIS_CLIENT_KWARGS={"ssl_ca_certs": "ca.pem"},
            ),
            "clear text",
        ),
        (
            build_redis_alias(
                "redis://main/0", **SENTINEL_OPTIONS, SENTINEL_KWARGS={"ssl_ca_certs": "ca.pem"}
            ),
            "SENTINEL_KWARGS",
        ),
        (build_redis_alias(f"{TLS_URL}?ssl=false"), "ssl=false"),
        (build_redis_alias("unix:///run/redis.sock?ssl=true"), "Unix socket"),
        (build_pool_alias(TLS_URL, ssl_ca_cert="ca.pem"), "ssl_ca_cert"),
        (build_pool_alias(TLS_URL, ssl_context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)), "context"),
        (build_pool_alias(TLS_URL, ssl_cert_reqs="always"), "always"),
        (build_valkey_alias(TLS_URL, ssl_cert_reqs="always"), "always"),
        (build_pool_alias(TLS_URL, ssl_ciphers="none of them"), "cipher"),
        (build_pool_alias(PLAIN_URL, passwort="secret"), "passwort"),
        (build_pool_alias(PLAIN_URL, socket_type=socket.AF_INET6), "socket_type"),
        (build_pool_alias(PLAIN_URL, redis_connect_func=print), "redis_connect_func"),
        (build_valkey_alias(PLAIN_URL, valkey_connect_func=print), "valkey_connect_func"),
        (
            build_redis_alias(
                "redis://main/0",
                **SENTINEL_OPTIONS,
                CONNECTION_POOL_KWARGS={"min_other_sentinels": 1},
            ),
            "min_other_sentinels",
        ),
    ],
)
def test_option_that_cannot_be_honoured_is_a_startup_error(start_limiter, alias, message):
    with pytest.raises(ImproperlyConfigured, match=message) as error:
        start_limiter(alias)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("name", ["ssl_validate_ocsp", "ssl_validate_ocsp_stapled"])
def test_ocsp_without_its_dependencies_is_a_startup_error(start_limiter, monkeypatch, name):
    monkeypatch.setattr(options, "find_spec", lambda module: None)
    with pytest.raises(ImproperlyConfigured, match=r"redis\[ocsp\]"):
        start_limiter(build_pool_alias(TLS_URL, **{name: True}))


def test_failing_ocsp_check_is_an_outage(start_limiter, monkeypatch, tls_server):
    monkeypatch.setattr(options, "find_spec", lambda module: True)
    port, certificate = tls_server
    tls_kwargs = {"ssl_ca_certs": certificate, "ssl_check_hostname": False}
    url = f"rediss://127.0.0.1:{port}/0"
    start_limiter(build_pool_alias(url, ssl_validate_ocsp_stapled=True, **tls_kwargs))
    assert limiter.hit("k", "9/m").degraded


@pytest.mark.parametrize("value", ["false", "False", "0"])
def test_ssl_false_in_url_disables_tls(start_limiter, server, value):
    start_limiter(build_redis_alias(f"{server.url}?ssl={value}"))
    assert limiter.hit("k", "9/m")


def test_ssl_true_in_url_enables_tls(start_limiter, tls_server):
    port, certificate = tls_server
    url = f"redis://127.0.0.1:{port}/0?ssl=true&ssl_check_hostname=false"
    start_limiter(build_pool_alias(url, ssl_ca_certs=certificate))
    assert limiter.hit("k", "99/m")


def test_hostname_verification_follows_the_library_default(start_limiter, tls_server):
    port, certificate = tls_server
    valkey_url = f"valkeys://127.0.0.1:{port}/0"
    start_limiter(build_valkey_alias(valkey_url, ssl_ca_certs=certificate))
    assert limiter.hit("k", "99/m")
    assert asyncio.run(limiter.ahit("k", "99/m"))
    start_limiter(build_valkey_alias(valkey_url, ssl_ca_certs=certificate, ssl_check_hostname=True))
    assert not limiter.hit("k", "99/m")
    start_limiter(build_pool_alias(f"rediss://127.0.0.1:{port}/0", ssl_ca_certs=certificate))
    assert limiter.attempt("k", "99/m") == (not redis.SSLConnection().check_hostname)


def get_keepalive_settings(port):
    """Return the keep-alive flag and probe interval of each socket that is connected to `port`."""
    connected_sockets = [
        candidate
        for candidate in gc.get_objects()
        if type(candidate) is socket.socket and f"raddr=('127.0.0.1', {port})" in repr(candidate)
    ]
    return [
        (
            bool(tcp_socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)),
            tcp_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL),
        )
        for tcp_socket in connected_sockets
    ]


@pytest.mark.parametrize(
    ("pool_kwargs", "expected_interval"),
    [
        ({}, 5),
        ({"socket_keepalive_options": {socket.TCP_KEEPINTVL: 7}}, 7),
        ({"socket_keepalive": False}, None),
    ],
)
def test_keepalive_options_apply(start_limiter, pool_kwargs, expected_interval):
    with RedisServer() as server, asyncio.Runner() as runner:
        server.client.connection_pool.disconnect()
        start_limiter(build_pool_alias(server.url, **pool_kwargs))
        assert limiter.hit("k", "9/m")
        assert runner.run(limiter.ahit("k", "9/m"))
        intervals = [
            interval if is_enabled else None
            for is_enabled, interval in get_keepalive_settings(server.port)
        ]
        assert intervals == [expected_interval] * 2


def test_force_master_ip_is_never_ignored(shared_sentinel):
    primary, sentinel = shared_sentinel
    primary.client.config_set("bind", "127.0.0.1 127.0.0.2")
    manager = Sentinel([("127.0.0.1", sentinel.port)], force_master_ip="127.0.0.2")
    try:
        private_limiter = Limiter(RedisStore(manager.master_for("main")), on_outage="deny")
    except ImproperlyConfigured as error:  # redis-py has this option from version 6 on
        assert "force_master_ip" in str(error)  # noqa: PT017
    else:
        assert private_limiter.hit("k", "9/m")
        local_addresses = {client["laddr"] for client in primary.client.client_list()}
        assert f"127.0.0.2:{primary.port}" in local_addresses


def test_cluster_node_without_a_hostname_is_reported(start_limiter):
    with start_one_node_cluster() as node:
        node.client.config_set("cluster-preferred-endpoint-type", "hostname")
        start_limiter(build_redis_alias(node.url, CONNECTION_FACTORY=CLUSTER_FACTORY))
        with pytest.raises(CommandError, match="cluster-announce-hostname"):
            run_command("ping")
        node.client.config_set("cluster-announce-hostname", "localhost")
        wait_until(lambda: limiter.hit("k", "9/m"))


def test_server_decides_about_a_database_number_on_a_cluster(start_limiter):
    with start_one_node_cluster() as node:
        start_limiter(build_redis_alias(node.url[:-1] + "1", CONNECTION_FACTORY=CLUSTER_FACTORY))
        with pytest.raises(CommandError, match="LOCATION in /0"):
            run_command("ping")
        assert node.client.info("commandstats")["cmdstat_select"]["failed_calls"]


def test_cluster_client_options_are_not_connection_options(start_limiter):
    with start_one_node_cluster() as node:
        client_kwargs = {"require_full_coverage": False, "address_remap": lambda address: address}
        start_limiter(
            build_redis_alias(
                node.url, CONNECTION_FACTORY=CLUSTER_FACTORY, REDIS_CLIENT_KWARGS=client_kwargs
            )
        )
        assert limiter.hit("k", "9/m")
