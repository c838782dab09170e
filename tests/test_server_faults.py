"""Client disconnects, Redis outages and worker restarts under gunicorn and uvicorn."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, IncompleteRead
from pathlib import Path
from urllib.parse import urlencode
from uuid import uuid4

import pytest

from django_ratelimiter import conf, limiter
from tests.fault_proxy import FaultProxy
from tests.helpers import build_redis_alias, run_command
from tests.servers import (
    ROOT,
    RedisServer,
    build_environment,
    build_site_environment,
    start_sentinel_group,
    start_web_server,
    wait_until,
)

GUNICORN = "gunicorn django.core.wsgi:get_wsgi_application() -b 127.0.0.1:$PORT --log-level error"
SERVER_COMMANDS = {
    "sync": f"{GUNICORN} --preload",
    "gthread": f"{GUNICORN} -k gthread --threads 12 --keep-alive 60",
    "gevent": f"{GUNICORN} -k gevent --preload",
    "uvicorn": "uvicorn django.core.asgi:get_asgi_application --factory --lifespan off "
    "--host 127.0.0.1 --port $PORT --log-level critical",
}
CONCURRENT_SERVER_TYPES = "gthread", "gevent", "uvicorn"
#: The `timeout` of tests in which Redis never stalls, so that CPU contention causes no outage.
LONG_TIMEOUT_SECONDS = 5
#: The `hold` of the "short-lease" views.
HOLD_SECONDS = 1


class SiteClient:
    """Sends requests to one server of tests/fault_site.py, under the limit key `client:<name>`."""

    def __init__(self, port, name="alice", ip_address="198.51.100.1"):
        self.port, self.name = port, name
        self._headers = {"Client": name, "X-Forwarded-For": ip_address}

    def create_connection(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=30))

    def send_request(self, connection, path, **query):
        connection.request("GET", f"{path}?{urlencode(query)}", headers=self._headers)

    @contextmanager
    def open_response(self, path, **query):
        """Yield the response as soon as its headers have arrived."""
        with self.create_connection() as connection:
            self.send_request(connection, path, **query)
            with connection.getresponse() as response:
                yield response

    def fetch_status_code(self, path, **query):
        with self.open_response(path, **query) as response:
            response.read()
            return response.status

    def fetch_json(self, path, connection=None, **query):
        """Return the decoded body. `connection` is a keep-alive connection to reuse."""
        with ExitStack() as stack:
            connection = connection or stack.enter_context(self.create_connection())
            self.send_request(connection, path, **query)
            return json.load(connection.getresponse())

    def fetch_concurrently(self, path, request_count, after_sending=lambda: None, **query):
        """Send all requests before reading any response. Return the count of each status code."""
        with ExitStack() as stack:
            connections = [
                stack.enter_context(self.create_connection()) for _ in range(request_count)
            ]
            for connection in connections:
                connection.connect()
            for connection in connections:
                self.send_request(connection, path, **query)
            after_sending()
            responses = [
                stack.enter_context(connection.getresponse()) for connection in connections
            ]
            return Counter(response.status for response in responses)

    def count_free_slots(self, stream_path):
        """Return how many of three simultaneous requests for `stream_path` are admitted."""
        with create_lock_file() as lock_file:
            return self.fetch_concurrently(stream_path, 3, lock_file=lock_file)[200]


@contextmanager
def create_lock_file():
    """Yield a temporary file's path. The views that poll it end when it is deleted."""
    with tempfile.TemporaryDirectory() as directory:
        lock_file = Path(directory, "lock")
        lock_file.touch()
        yield lock_file


@contextmanager
def start_site(server_type, alias, *arguments, timeout_seconds=LONG_TIMEOUT_SECONDS):
    """Yield the server's port. On exit, send it SIGTERM and wait until it has terminated."""
    with (
        tempfile.TemporaryDirectory() as home_directory,  # for gunicorn's control socket
        start_web_server(
            *SERVER_COMMANDS[server_type].split(),
            *arguments,
            cwd=ROOT,
            HOME=home_directory,
            **build_site_environment(alias, timeout_seconds),
        ) as port,
    ):
        yield port


def start_management_command(alias, *arguments, timeout_seconds=LONG_TIMEOUT_SECONDS):
    return subprocess.Popen(
        [sys.executable, "-m", "django", *arguments],
        env=build_environment(**build_site_environment(alias, timeout_seconds)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def run_management_command(alias, *arguments):
    with start_management_command(alias, *arguments) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return output


def read_recorded_usage(client_name="alice"):
    """Return the usage in Redis. It is read by the test process, so no worker gets a request."""
    counters = json.loads(run_command("status", f"client:{client_name}", "--json"))
    return sum(counter["used"] for counter in counters)


def wait_for_value(get_value, expected, timeout_seconds):
    """Poll `get_value` until it returns `expected`. On a timeout, fail with its last value."""
    try:
        wait_until(lambda: get_value() == expected, timeout_seconds)
    except TimeoutError:
        assert get_value() == expected


@pytest.fixture(scope="module")
def shared_redis():
    with RedisServer() as redis:
        yield redis


@pytest.fixture(scope="module")
def shared_ports(shared_redis):
    """Map each server type to the port of a one-worker server that uses `shared_redis`."""
    alias = build_redis_alias(shared_redis.url)
    with ExitStack() as stack:
        ports = {name: stack.enter_context(start_site(name, alias)) for name in SERVER_COMMANDS}
        for port in ports.values():
            assert SiteClient(port).fetch_status_code("/catalog") == 200
        yield ports


@pytest.fixture
def clients(shared_ports):
    """Map each server type to a client. All have the same key, which no other test uses."""
    name = uuid4().hex
    return {server_type: SiteClient(port, name) for server_type, port in shared_ports.items()}


@pytest.fixture
def use_redis(settings):
    """Return a function that points this process at a Redis server, and returns the alias."""

    def use_redis(redis):
        alias = build_redis_alias(redis.url)
        settings.CACHES = settings.CACHES | {"limiter": alias}
        settings.LIMITER = {"timeout": LONG_TIMEOUT_SECONDS}
        return alias

    yield use_redis
    conf.reset_runtime()


@pytest.fixture
def redis():
    with RedisServer() as redis:
        yield redis


@pytest.mark.parametrize("prefix", ["/decorator", "/rule"])
def test_stream_that_raises_releases_slot(clients, prefix):
    client = clients["uvicorn"]
    for _ in range(2):
        with client.open_response(f"{prefix}/failing-stream") as response:
            assert response.status == 200
            with pytest.raises(IncompleteRead):
                response.read()
    wait_for_value(lambda: client.count_free_slots(f"{prefix}/stream"), 2, timeout_seconds=3)


@pytest.mark.parametrize(
    ("prefix", "view"),
    [
        ("/rule", "sync-view"),
        ("/rule", "sync-to-async"),
        ("/rule", "to-thread"),
        ("/decorator", "sync-to-async"),
        ("/decorator", "to-thread"),
    ],
)
def test_disconnected_request_keeps_slot_until_its_thread_ends(clients, prefix, view):
    client = clients["uvicorn"]

    def count_threads(state):
        return client.fetch_json("/thread-counts")[state]

    with create_lock_file() as lock_file:
        for client_count in range(1, 13):
            with client.create_connection() as connection:
                client.send_request(connection, f"{prefix}/{view}", lock_file=lock_file)
                if client_count <= 2:  # a slow server must not cancel these before they start
                    wait_for_value(lambda: count_threads("running"), client_count, 10)
                time.sleep(0.04)
        free_slot_count = client.count_free_slots(f"{prefix}/stream")
    wait_until(lambda: count_threads("running") == 0)
    assert (count_threads("peak"), free_slot_count) == (2, 0)
    wait_for_value(lambda: client.count_free_slots(f"{prefix}/stream"), 2, timeout_seconds=3)


@pytest.mark.parametrize("server_type", SERVER_COMMANDS)
def test_stream_that_outlasts_hold_keeps_slot(clients, server_type):
    other_client = clients["gthread" if server_type == "uvicorn" else "uvicorn"]

    def fetch_from_other_server():
        return other_client.fetch_status_code("/one-short-lease")

    with (
        create_lock_file() as lock_file,
        clients[server_type].open_response("/one-short-lease", lock_file=lock_file) as response,
    ):
        assert response.status == 200
        deadline = time.monotonic() + 2 * HOLD_SECONDS
        while time.monotonic() < deadline:
            assert fetch_from_other_server() == 429
            time.sleep(0.1)
        lock_file.unlink()
        assert response.read() == b"firstlast"
    wait_for_value(fetch_from_other_server, 200, timeout_seconds=3)


def test_killed_workers_slot_expires_within_hold_while_other_slot_is_renewed(clients):
    path, killed_client, live_client = "/two-short-leases", clients["sync"], clients["uvicorn"]
    worker_pid = killed_client.fetch_json("/pid")["pid"]
    with (
        create_lock_file() as lock_file,
        killed_client.open_response(path, lock_file=lock_file) as killed_response,
        live_client.open_response(path, lock_file=lock_file) as live_response,
    ):
        assert (killed_response.status, live_response.status) == (200, 200)
        time.sleep(HOLD_SECONDS / 2)  # kill the worker after its first renewal
        assert live_client.count_free_slots(path) == 0
        os.kill(worker_pid, signal.SIGKILL)
        with pytest.raises(IncompleteRead):
            killed_response.read()
        time.sleep(HOLD_SECONDS + 0.1)
        assert live_client.count_free_slots(path) == 1


class QuotaWorkers:
    """Four gunicorn workers that last saw 10, 9, 8 and 7 remaining calls of `10000/month`."""

    LAST_REMAINING = [10, 9, 8, 7]

    def __init__(self, port, stack):
        self._client, connections_by_pid = SiteClient(port), {}

        def connect_to_all_workers():
            # A keep-alive connection stays with the worker that accepted it.
            connections = [stack.enter_context(self._client.create_connection()) for _ in range(4)]
            for connection in connections:
                connection.connect()
            for connection in connections:
                pid = self._client.fetch_json("/pid", connection)["pid"]
                if connections_by_pid.setdefault(pid, connection) is not connection:
                    connection.close()
            return len(connections_by_pid) == 4

        wait_until(connect_to_all_workers)
        self._connections = list(connections_by_pid.values())
        self.served_usage, self.local_counts = 9989, [0] * 4
        assert self._client.fetch_json("/quota", cost=self.served_usage)["remaining"] == 11
        assert [decision["remaining"] for decision in self.call_workers()] == self.LAST_REMAINING

    def call_workers(self):
        """Send one request to each worker, count those that are served, and return the bodies."""
        decisions = [
            self._client.fetch_json("/quota", connection) for connection in self._connections
        ]
        for index, decision in enumerate(decisions):
            if decision["status_code"] == 200:
                self.served_usage += 1
                self.local_counts[index] += decision["degraded"]
        return decisions


@contextmanager
def start_quota_workers(alias):
    with start_site("gthread", alias, "--workers=4", "--preload") as port, ExitStack() as stack:
        yield QuotaWorkers(port, stack)


def test_outage_continues_quota_from_last_status_and_records_it_afterwards(redis, use_redis):
    with start_quota_workers(use_redis(redis)) as workers:
        redis.save_and_kill()
        restart_at, call_count = time.monotonic() + 2, 0
        while time.monotonic() < restart_at or call_count < 20:
            workers.call_workers()
            call_count += 1
            time.sleep(0.02)
        redis.start()

        assert workers.local_counts == workers.LAST_REMAINING
        wait_for_value(read_recorded_usage, workers.served_usage, timeout_seconds=5)
        assert [decision["status_code"] for decision in workers.call_workers()] == [429] * 4
    assert read_recorded_usage() == workers.served_usage


def test_sentinel_failover_continues_quota_and_records_it_on_new_primary(use_redis):
    with start_sentinel_group() as (primary, replica, sentinel):
        use_redis(replica)
        alias = build_redis_alias(
            "redis://main/0",
            CLIENT_CLASS="django_redis.client.SentinelClient",
            CONNECTION_FACTORY="django_redis.pool.SentinelConnectionFactory",
            SENTINELS=[("127.0.0.1", sentinel.port)],
        )
        # Delay the failover, so that the outage includes 20 requests to each worker.
        sentinel.client.sentinel_set("main", "down-after-milliseconds", 60_000)
        with start_quota_workers(alias) as workers:
            primary.client.set("replication marker", 1)
            wait_until(lambda: replica.client.exists("replication marker"))
            primary.kill()
            for _ in range(20):
                workers.call_workers()
            sentinel.client.sentinel_set("main", "down-after-milliseconds", 500)
            wait_until(lambda: not any(decision["degraded"] for decision in workers.call_workers()))

            assert workers.local_counts == workers.LAST_REMAINING
            wait_for_value(read_recorded_usage, workers.served_usage, timeout_seconds=5)
        assert read_recorded_usage() == workers.served_usage


def acquire_estimates(client):
    for _ in range(10):
        assert client.fetch_json("/estimate", cost=1000) == {"allowed": True, "degraded": False}
    assert read_recorded_usage() == 10_000


@pytest.mark.parametrize("server_type", ["sync", "gthread", "gevent"])
def test_exiting_worker_sends_settlements_from_outage(redis, use_redis, server_type):
    with start_site(server_type, use_redis(redis)) as port:
        client = SiteClient(port)
        acquire_estimates(client)
        redis.save_and_kill()
        assert client.fetch_json("/settle", cost=10) == {"settled_count": 10}
        redis.start()
    assert read_recorded_usage() == 100


def test_recycled_uvicorn_worker_sends_settlements_from_outage(redis, use_redis):
    """After SIGTERM, uvicorn runs no exit handlers. After `--limit-max-requests`, it does."""
    with start_site("uvicorn", use_redis(redis), "--limit-max-requests=11") as port:
        client = SiteClient(port)
        acquire_estimates(client)
        redis.save_and_kill()
        assert client.fetch_json("/settle", cost=10) == {"settled_count": 10}
        wait_until(lambda: not is_listening(port))
        redis.start()
        wait_for_value(read_recorded_usage, 100, timeout_seconds=5)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_exiting_worker_waits_for_suspended_redis_and_settles_once(redis, use_redis):
    with start_site("sync", use_redis(redis), timeout_seconds=1) as port:
        client = SiteClient(port)
        acquire_estimates(client)
        redis.suspend()
        assert client.fetch_json("/settle", cost=10) == {"settled_count": 10}
        resume_timer = threading.Timer(0.3, redis.resume)
        resume_timer.start()
    resume_timer.join()
    assert read_recorded_usage() == 100


@pytest.mark.parametrize("is_frozen", [False, True], ids=["idle", "frozen"])
def test_block_applies_to_first_concurrent_requests_after_inactivity(
    shared_redis, shared_ports, use_redis, is_frozen
):
    """A frozen worker, as on a serverless host, cannot fetch the controls in the background."""
    use_redis(shared_redis)
    ip_address = f"203.0.113.{1 + is_frozen}"
    clients = {
        server_type: SiteClient(shared_ports[server_type], ip_address=ip_address)
        for server_type in CONCURRENT_SERVER_TYPES
    }
    with ExitStack() as stack:
        resume_callbacks = {}
        for server_type, client in clients.items():
            assert client.fetch_concurrently("/catalog", 12) == {200: 12}
            worker_stack = stack.enter_context(ExitStack())
            resume_callbacks[server_type] = worker_stack.close
            if is_frozen:
                worker_pid = client.fetch_json("/pid")["pid"]
                os.kill(worker_pid, signal.SIGSTOP)
                worker_stack.callback(os.kill, worker_pid, signal.SIGCONT)
        limiter.block_ip(ip_address, "1h", force=True)
        time.sleep(2.5)
        status_counts = {
            server_type: client.fetch_concurrently("/catalog", 12, resume_callbacks[server_type])
            for server_type, client in clients.items()
        }
    assert status_counts == {server_type: {403: 12} for server_type in clients}


@pytest.fixture(scope="module")
def overridden_alias(shared_redis):
    """Return the alias of a Redis in which `5/m` with a ban is overridden to `600/m`."""
    alias = build_redis_alias(shared_redis.url)
    run_management_command(alias, "ratelimit", "override", "banning", "600/m")
    return alias


@pytest.mark.parametrize("server_type", CONCURRENT_SERVER_TYPES)
def test_override_applies_to_first_concurrent_requests_of_new_worker(
    shared_redis, overridden_alias, server_type
):
    path = "/async-banning" if server_type == "uvicorn" else "/banning"
    # The latency keeps the first fetch of the controls in flight while the other requests arrive.
    with (
        FaultProxy(shared_redis, latency_seconds=0.05) as proxy,
        start_site(server_type, build_redis_alias(proxy.url)) as port,
    ):
        client = SiteClient(port, name=server_type)
        assert client.fetch_concurrently(path, 12) == {200: 12}
        assert client.fetch_status_code(path) == 200


def test_statistics_include_requests_of_recycled_workers(redis):
    alias = build_redis_alias(redis.url)
    with start_site("sync", alias, "--max-requests=200") as port:
        client = SiteClient(port)
        assert Counter(client.fetch_status_code("/catalog") for _ in range(2000)) == {200: 2000}
    report = json.loads(run_management_command(alias, "ratelimit", "top", "--once", "--json"))
    assert [(row["limit"], row["allowed_5m"]) for row in report["limits"]] == [("catalog", 2000)]


COMMAND_SOURCE = """
import sys
from django_ratelimiter import limiter

results = [limiter.hit(f"key:{index}", "100/h", cost=10) for index in range(20)]
with limiter.slot("export", 1):
    print("acquired", flush=True)
    sys.stdin.readline()
    for result in results:
        limiter.settle(result, 1)
    limiter.hit("key:last", "100/h")
print("finished", flush=True)
"""


@pytest.mark.parametrize(
    ("redis_state", "timeout_seconds", "max_flush_seconds"),
    [("up", LONG_TIMEOUT_SECONDS, 0), ("refused", 0.5, 0.5), ("suspended", 0.5, 0.5)],
)
def test_management_command_exits_within_timeout(
    redis, redis_state, timeout_seconds, max_flush_seconds
):
    interpreter_exit_seconds = 1.5
    arguments = "shell", "--verbosity=0", "--command", COMMAND_SOURCE
    alias = build_redis_alias(redis.url)
    with start_management_command(alias, *arguments, timeout_seconds=timeout_seconds) as process:
        try:
            assert process.stdout.readline() == "acquired\n"
            if redis_state == "refused":
                redis.kill()
            elif redis_state == "suspended":
                redis.suspend()
            process.stdin.close()
            assert process.stdout.readline() == "finished\n"
            assert process.wait(max_flush_seconds + interpreter_exit_seconds) == 0
        finally:
            process.kill()


FORKING_COMMAND_SOURCE = """
import multiprocessing, os
from django_ratelimiter import limiter

def settle_hit(input_descriptor):
    result = limiter.hit("client:alice", "100000/d", cost=1000)
    print("acquired", flush=True)
    os.read(input_descriptor, 1)
    limiter.settle(result, 10)
    print("settled", flush=True)
    os.read(input_descriptor, 1)

# The child closes its own stdin, so it gets a duplicate.
child = multiprocessing.get_context("fork").Process(target=settle_hit, args=[os.dup(0)])
child.start()
child.join()
"""


def test_exiting_multiprocessing_child_sends_settlement_from_outage(redis, use_redis):
    arguments = "shell", "--verbosity=0", "--command", FORKING_COMMAND_SOURCE
    with start_management_command(use_redis(redis), *arguments) as process, process.stdin:
        assert process.stdout.readline() == "acquired\n"
        redis.save_and_kill()
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "settled\n"
        redis.start()
    assert read_recorded_usage() == 10
