"""The timeout bounds DNS, credential providers, OCSP and unreachable addresses."""

import asyncio
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from itertools import count

import pytest
import redis

from django_ratelimiter import Limiter
from django_ratelimiter.core.errors import CommandNotSentError
from django_ratelimiter.stores import RedisStore
from django_ratelimiter.transport import connector, options
from django_ratelimiter.transport.node import RedisNode
from django_ratelimiter.transport.protocol import encode_command
from tests.helpers import run_concurrently
from tests.servers import (
    ROOT,
    RedisServer,
    build_environment,
    find_free_port,
    start_web_server,
    wait_until,
)

HOST = "redis.invalid"
TIMEOUT_SECONDS, TOLERANCE_SECONDS = 0.5, 0.4
PING = [encode_command(("PING",))]


class FakeResolver:
    """Resolves `HOST` to `ports` on 127.0.0.1, as they were at the start of the look-up."""

    def __init__(self, port):
        self.ports, self.delay_seconds, self.lookup_count = [port], 0, 0
        self.released = threading.Event()

    def get_address_info(self, host, port, *args, **kwargs):
        if host not in (HOST, "127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        ports = [port]
        if host == HOST:
            self.lookup_count += 1
            ports = self.ports
            self.released.wait(self.delay_seconds)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port)) for port in ports]

    def block_lookups(self):
        self.delay_seconds = None


class RotatingProvider(redis.CredentialProvider):
    def __init__(self, password):
        self.password = password

    def get_credentials(self):
        return "default", self.password


def get_setup_threads():
    return [thread for thread in threading.enumerate() if thread.name == "ratelimiter-connect"]


@pytest.fixture
def resolver(server, monkeypatch):
    resolver = FakeResolver(server.port)
    monkeypatch.setattr(socket, "getaddrinfo", resolver.get_address_info)
    yield resolver
    resolver.released.set()
    wait_until(lambda: not get_setup_threads())


class ForbiddenExecutor(ThreadPoolExecutor):
    def submit(self, *args, **kwargs):
        raise AssertionError("The transport must not use the loop's default executor.")


@pytest.fixture(params=["sync", "async"])
def send_ping(request):
    async def send_async_ping(node):
        return await node.aexecute_commands(PING, TIMEOUT_SECONDS)

    if request.param == "sync":
        yield lambda node: node.execute_commands(PING, TIMEOUT_SECONDS)
        return
    with asyncio.Runner() as runner:
        runner.get_loop().set_default_executor(ForbiddenExecutor())
        yield lambda node: runner.run(send_async_ping(node))


def create_node(url=f"redis://{HOST}", **pool_kwargs):
    return RedisNode.from_pool(redis.ConnectionPool.from_url(url, **pool_kwargs))


def assert_times_out(send_ping, node):
    started_at = time.monotonic()
    with pytest.raises(CommandNotSentError, match="Timeout"):
        send_ping(node)
    assert time.monotonic() - started_at < TIMEOUT_SECONDS + TOLERANCE_SECONDS


def is_reachable(send_ping, node):
    try:
        return send_ping(node) == b"PONG"
    except CommandNotSentError:
        return False


def drop_connections(server):
    server.client.client_kill_filter(_type="normal", skipme=True)


@pytest.fixture
def unreachable_port():
    """Yield a port whose accept queue is full, so that the kernel drops each new SYN."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, ExitStack() as stack:
        for _ in range(3):
            queued_socket = stack.enter_context(socket.socket())
            queued_socket.setblocking(False)
            queued_socket.connect_ex(listener.getsockname())
        yield listener.getsockname()[1]


@pytest.fixture(scope="module")
def tls_files(tmp_path_factory):
    """Return the paths of a certificate for `HOST` and of its key."""
    directory = tmp_path_factory.mktemp("tls")
    certificate, key = str(directory / "cert.pem"), str(directory / "key.pem")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    command += f" -addext subjectAltName=DNS:{HOST}"
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    return certificate, key


@pytest.fixture(scope="module")
def tls_port(tls_files):
    (certificate, key), port = tls_files, find_free_port()
    lines = f"tls-port {port}", f"tls-cert-file {certificate}", f"tls-key-file {key}"
    with RedisServer(*lines, "tls-auth-clients no"):
        yield port


def test_hanging_lookup_times_out_and_does_not_delay_recovery(resolver, send_ping):
    node = create_node()
    resolver.block_lookups()
    assert_times_out(send_ping, node)
    resolver.delay_seconds = 0
    assert wait_until(lambda: is_reachable(send_ping, node)) < 1 + TOLERANCE_SECONDS
    assert any(thread.daemon for thread in get_setup_threads())


def test_unknown_host_fails_before_sending(resolver, send_ping):
    with pytest.raises(CommandNotSentError, match="gaierror"):
        send_ping(create_node("redis://unknown.invalid"))


def test_missing_unix_socket_error_names_the_path(tmp_path, send_ping):
    with pytest.raises(CommandNotSentError, match=r"missing\.sock"):
        send_ping(create_node(f"unix://{tmp_path}/missing.sock"))


def test_hanging_credential_provider_times_out(server, resolver, send_ping):
    provider = RotatingProvider("any")
    provider.get_credentials = lambda: resolver.released.wait() and ("default", "any")
    assert_times_out(send_ping, create_node(server.url, credential_provider=provider))


def test_hanging_ocsp_check_times_out(server, resolver, send_ping, monkeypatch):
    monkeypatch.setattr(options, "find_spec", lambda module: True)
    monkeypatch.setattr(redis.SSLConnection, "connect", lambda _: resolver.released.wait())
    node = create_node(f"rediss://127.0.0.1:{server.port}", ssl_validate_ocsp=True)
    assert_times_out(send_ping, node)


def test_unreachable_addresses_share_the_timeout(resolver, send_ping, unreachable_port):
    resolver.ports = [unreachable_port] * 4
    assert_times_out(send_ping, create_node())


def test_later_address_is_used_within_the_timeout(resolver, send_ping, unreachable_port):
    resolver.ports = [unreachable_port, find_free_port(), *resolver.ports]
    assert send_ping(create_node()) == b"PONG"


def test_lookup_and_tls_handshake_share_the_timeout(resolver, send_ping):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        resolver.ports, resolver.delay_seconds = [listener.getsockname()[1]], 0.4
        assert_times_out(send_ping, create_node(f"rediss://{HOST}"))


def test_concurrent_connectors_share_one_lookup(resolver):
    node = create_node()
    resolver.delay_seconds = 0.5
    assert run_concurrently(lambda: node.execute_commands(PING, 5), 20) == [b"PONG"] * 20
    assert resolver.lookup_count == 1


def test_hanging_thread_count_is_bounded(resolver, send_ping, monkeypatch):
    monkeypatch.setattr(connector, "_ATTEMPT_INTERVAL_SECONDS", 0.001)
    node = create_node()
    resolver.block_lookups()
    assert_times_out(send_ping, node)
    assert len(get_setup_threads()) == connector.MAX_SETUP_THREADS
    resolver.released.set()
    wait_until(lambda: is_reachable(send_ping, node), 2)


def test_lookup_slower_than_the_timeout_serves_later_connectors(server, resolver, send_ping):
    node = create_node()
    resolver.delay_seconds = 0.8
    assert_times_out(send_ping, node)
    wait_until(lambda: not get_setup_threads())
    for _ in range(2):
        assert send_ping(node) == b"PONG"
        drop_connections(server)


def test_late_result_expires(resolver, send_ping, monkeypatch):
    monkeypatch.setattr(connector, "_LATE_RESULT_TTL_SECONDS", 0)
    node = create_node()
    resolver.delay_seconds = 0.8
    with pytest.raises(CommandNotSentError):
        node.execute_commands(PING, TIMEOUT_SECONDS)
    wait_until(lambda: not get_setup_threads())
    assert_times_out(send_ping, node)


def test_outage_from_slow_lookups_ends_under_concurrent_load(resolver):
    limiter, keys = Limiter(RedisStore(redis.Redis(HOST))), map(str, count())
    resolver.delay_seconds = 0.8
    assert limiter.hit("k", "9/m").degraded
    wait_until(lambda: not limiter.engine.circuit_breaker.circuits, 3)
    results = run_concurrently(lambda: [limiter.hit(next(keys), "9/m") for _ in range(20)], 8)
    assert not any(result.degraded for thread_results in results for result in thread_results)


def test_new_connection_uses_fresh_address(server, resolver, send_ping):
    node = create_node()
    assert send_ping(node)
    with RedisServer() as new_primary:
        resolver.ports = [new_primary.port]
        drop_connections(server)
        assert send_ping(node)
        assert len(new_primary.client.client_list()) == 2  # including the test's own


def test_fresh_address_takes_precedence_over_late_result(resolver, send_ping):
    node, ports = create_node(), resolver.ports
    resolver.ports, resolver.delay_seconds = [find_free_port()], 0.6
    with pytest.raises(CommandNotSentError):
        node.execute_commands(PING, TIMEOUT_SECONDS)
    wait_until(lambda: not get_setup_threads())
    resolver.ports, resolver.delay_seconds = ports, 0
    assert send_ping(node) == b"PONG"


def test_new_connection_uses_rotated_credentials(send_ping):
    provider = RotatingProvider("first")
    with RedisServer(password="first") as server:
        node = create_node(server.url, credential_provider=provider)
        assert send_ping(node)
        provider.password = "second"
        server.client.config_set("requirepass", "second")
        drop_connections(server)
        assert send_ping(node) == b"PONG"


@pytest.mark.parametrize("url", ["redis://127.0.0.1:{0.port}", "unix://{0.directory}/redis.sock"])
def test_literal_address_starts_no_thread(send_ping, monkeypatch, url):
    with RedisServer("unixsocket $DIR/redis.sock") as server, monkeypatch.context() as patch:
        patch.delattr(threading.Thread, "start")
        patch.delattr(socket, "getaddrinfo")
        assert send_ping(create_node(url.format(server))) == b"PONG"


def test_thread_start_failure_is_a_transport_error(resolver, send_ping, monkeypatch):
    def raise_thread_error(thread):
        raise RuntimeError("can't start new thread")

    node = create_node()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", raise_thread_error)
        with pytest.raises(CommandNotSentError, match="can't start new thread"):
            send_ping(node)
    assert send_ping(node) == b"PONG"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_does_not_wait_for_parent_lookup(resolver):
    node = create_node()
    resolver.block_lookups()
    with pytest.raises(CommandNotSentError):
        node.execute_commands(PING, 0.05)
    resolver.delay_seconds = 0
    if (child_pid := os.fork()) == 0:
        try:
            node.execute_commands(PING, TIMEOUT_SECONDS)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child_pid, 0)[1] == 0


def test_tls_verifies_host_name(resolver, send_ping, tls_files, tls_port):
    tls_kwargs = {"ssl_ca_certs": tls_files[0], "ssl_check_hostname": True}
    resolver.ports = [tls_port]
    assert send_ping(create_node(f"rediss://{HOST}", **tls_kwargs)) == b"PONG"
    with pytest.raises(CommandNotSentError, match="mismatch"):
        send_ping(create_node(f"rediss://127.0.0.1:{tls_port}", **tls_kwargs))


def test_tls_sends_host_name_as_sni(resolver, send_ping, tls_files):
    def serve_ping():
        with context.wrap_socket(listener.accept()[0], server_side=True) as tls_socket:
            tls_socket.recv(100)
            tls_socket.sendall(b"+PONG\r\n")

    context, server_names = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(*tls_files)
    context.sni_callback = lambda _socket, name, _context: server_names.append(name)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        resolver.ports = [listener.getsockname()[1]]
        threading.Thread(target=serve_ping, daemon=True).start()
        assert send_ping(create_node(f"rediss://{HOST}", ssl_ca_certs=tls_files[0])) == b"PONG"
    assert server_names == [HOST]


# A look-up that starts while the file "hang" exists never returns.
APPLICATION_SOURCE = """
import asyncio, os, socket, threading
from django.conf import settings
settings.configure(
    ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], INSTALLED_APPS=["django_ratelimiter"],
    CACHES={"limiter": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": os.environ["URL"]}},
    LIMITER={"on_outage": "deny"}, LOGGING_CONFIG=None,
)
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path
from django_ratelimiter import conf, limiter, ratelimit
application, asgi_application = get_wsgi_application(), get_asgi_application()
conf.get_runtime()

def get_address_info(host, port, *args, **kwargs):
    if host == "redis.invalid" and os.path.exists("hang"):
        threading.Event().wait()
    return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

def patch_resolver(request):  # a view, so that it runs after gevent's patching
    socket.getaddrinfo = get_address_info
    return HttpResponse()

async def use_default_executor(request):
    return await asyncio.to_thread(HttpResponse)

urlpatterns = [
    path("patch", patch_resolver),
    path("sync", ratelimit("999/m")(lambda request: HttpResponse())),
    path("async", ratelimit("999/m")(use_default_executor)),
    path("unlimited", use_default_executor),
]
"""


@pytest.fixture
def site_environment(server, tmp_path):
    (tmp_path / "dns_site.py").write_text(APPLICATION_SOURCE)
    return {"PYTHONPATH": str(ROOT), "HOME": str(tmp_path), "URL": f"redis://{HOST}:{server.port}"}


def fetch_status_code(port, url, timeout_seconds=2):
    with closing(HTTPConnection("127.0.0.1", port, timeout=timeout_seconds)) as connection:
        connection.request("GET", url)
        return connection.getresponse().status


@pytest.mark.parametrize(
    ("command", "url"),
    [
        ("gunicorn dns_site -b 127.0.0.1:$PORT", "/sync"),
        ("gunicorn dns_site -b 127.0.0.1:$PORT -k gevent --preload", "/sync"),
        ("uvicorn dns_site:asgi_application --port $PORT --lifespan off", "/async"),
    ],
    ids=["sync", "gevent", "uvicorn"],
)
def test_web_server_responds_and_exits_while_lookups_block(
    site_environment, tmp_path, command, url
):
    (tmp_path / "hang").touch()
    arguments = *command.split(), "--log-level=error"
    with start_web_server(*arguments, cwd=tmp_path, **site_environment) as port:
        assert fetch_status_code(port, "/patch", timeout_seconds=30) == 200
        assert fetch_status_code(port, url) == 503
        assert run_concurrently(lambda: fetch_status_code(port, url, 3), 10) == [503] * 10
        assert fetch_status_code(port, "/unlimited") == 200
        (tmp_path / "hang").unlink()
        wait_until(lambda: fetch_status_code(port, url) == 200, 4)
        terminated_at = time.monotonic()
    assert time.monotonic() - terminated_at < 5


@pytest.mark.parametrize("is_hanging", [False, True])
def test_atexit_handler_connects_or_times_out(site_environment, tmp_path, is_hanging):
    if is_hanging:
        (tmp_path / "hang").touch()
    source = (
        "import atexit, dns_site; dns_site.patch_resolver(None);"
        "atexit.register(lambda: print(dns_site.limiter.hit('k', '9/m').degraded))"
    )
    environment = build_environment(**site_environment)
    output = subprocess.check_output(
        [sys.executable, "-c", source], cwd=tmp_path, env=environment, text=True, timeout=15
    )
    assert output.strip() == str(is_hanging)


def test_tls_connects_in_preloaded_gevent_worker(site_environment, tmp_path, tls_port, tls_files):
    site_environment["URL"] = f"rediss://{HOST}:{tls_port}?ssl_ca_certs={tls_files[0]}"
    command = "gunicorn dns_site -b 127.0.0.1:$PORT -k gevent --preload --log-level=error"
    with start_web_server(*command.split(), cwd=tmp_path, **site_environment) as port:
        assert fetch_status_code(port, "/patch", timeout_seconds=30) == 200
        assert fetch_status_code(port, "/sync") == 200
