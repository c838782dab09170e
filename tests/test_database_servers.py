"""The database store under real web servers, with several processes."""

import http.client
import json
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle, islice
from types import SimpleNamespace

import pytest

from tests.databases import (
    DATABASE_NAMES,
    SQLiteFile,
    build_database_environment,
    count_rows,
    run_django_command,
)
from tests.helpers import build_redis_alias
from tests.servers import ROOT, RedisServer, start_web_server, wait_until

GUNICORN = (
    "gunicorn django.core.wsgi:get_wsgi_application() --bind 127.0.0.1:$PORT --log-level error"
)
SERVERS = {
    "gunicorn": f"{GUNICORN} --workers 4 --threads 8 --preload --no-control-socket",
    "gevent": f"{GUNICORN} --workers 2 --worker-class gevent --no-control-socket",
    "uvicorn": "uvicorn --factory django.core.asgi:get_asgi_application --port $PORT --workers 4 "
    "--log-level error --lifespan off",
}
ALGORITHM_PATHS = "fixed/", "aligned/", "sliding/", "token_bucket/", "month/"
ADMIN_SOURCE = """
from django.contrib.auth.models import User
from django.test import Client
client = Client()
user, _ = User.objects.get_or_create(username="staff", is_staff=True, is_superuser=True)
client.force_login(user)
print(client.post("/admin/ratelimiter/limit/", {"q": "alice"}, follow=True).text)
"""

pytestmark = pytest.mark.parametrize("empty_database", DATABASE_NAMES, indirect=True)


@pytest.fixture
def start_site(empty_database, sqlite_template, tmp_path):
    """Return a context manager that serves tests/database_site.py, with ATOMIC_REQUESTS."""

    @contextmanager
    def start_site(server_name, redis_server=None):
        alias = empty_database.build_alias()
        databases = {"default": alias | {"ATOMIC_REQUESTS": True}}
        limiter_settings = {"timeout": 5, "trusted_proxies": 0}
        if isinstance(empty_database, SQLiteFile):
            databases["default"]["NAME"] = str(sqlite_template.path.copy(tmp_path / "app.sqlite3"))
            databases["limiter"], limiter_settings["database"] = alias, "limiter"
        if redis_server:
            caches = dict.fromkeys(("default", "limiter"), build_redis_alias(redis_server.url))
            site_settings = {"LIMITER": limiter_settings, "CACHES": caches}
        else:  # with "deny", local counters cannot mask an error of the store
            site_settings = {
                "LIMITER": limiter_settings | {"store": "database", "on_outage": "deny"}
            }
        environment = build_database_environment(DATABASES=databases, **site_settings)
        environment["MAIL_FILE"] = str(tmp_path / "mail")
        with start_web_server(*SERVERS[server_name].split(), cwd=ROOT, **environment) as port:
            yield SimpleNamespace(port=port, environment=environment)

    return start_site


def send_request(site, url):
    with closing(http.client.HTTPConnection("127.0.0.1", site.port, timeout=60)) as connection:
        connection.request("GET", f"/{url}", headers={"Client": "alice"})
        response = connection.getresponse()
        return response.status, response.read().decode()


def count_statuses(site, request_count, *urls):
    """Send the requests from 32 threads, cycling through `urls`."""
    with ThreadPoolExecutor(32) as pool:
        responses = pool.map(
            lambda url: send_request(site, url), islice(cycle(urls), request_count)
        )
        return Counter(status for status, _ in responses)


def run_ratelimit(site, *arguments):
    return run_django_command(site.environment, "ratelimit", *arguments)


def read_recorded_usage(database):
    return sum(used for (used,) in database.execute_sql("SELECT used FROM ratelimiter_usage"))


@pytest.mark.parametrize("server_name", SERVERS)
def test_limits_are_exact_between_processes(start_site, empty_database, server_name):
    prefix = "async/" if server_name == "uvicorn" else ""
    with start_site(server_name) as site:
        for url in ALGORITHM_PATHS:
            assert count_statuses(site, 160, prefix + url) == {200: 100, 429: 60}, url
        if server_name == "uvicorn" and not isinstance(empty_database, SQLiteFile):
            sql = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
            assert empty_database.execute_sql(sql)[0][0] <= 4 * 4 + 1
        assert count_statuses(site, 160, "forward/", "backward/") == {200: 100, 429: 60}


@pytest.mark.parametrize("server_name", ["gunicorn", "uvicorn"])
def test_count_survives_the_rollback_of_a_failing_view(start_site, empty_database, server_name):
    with start_site(server_name) as site:
        assert count_statuses(site, 130, "failing/") == {500: 100, 429: 30}
    assert count_rows(empty_database, "auth_group") == 0


def test_command_and_admin_page_operate_on_the_database(start_site):
    with start_site("gunicorn") as site:
        assert count_statuses(site, 104, "month/") == {200: 100, 429: 4}
        assert "The store is up" in run_ratelimit(site, "ping")
        (counter,) = json.loads(run_ratelimit(site, "status", "alice", "--json"))
        assert (counter["name"], counter["used"], counter["refused"]) == ("month", 100, 4)
        assert "100 of 100" in run_django_command(site.environment, "shell", "-c", ADMIN_SOURCE)

        run_ratelimit(site, "override", "month", "101/month", "alice")
        wait_until(lambda: send_request(site, "month/")[0] == 200)
        run_ratelimit(site, "reset", "alice", "--limit", "month")
        assert count_statuses(site, 5, "month/") == {200: 5}
        (period,) = json.loads(run_ratelimit(site, "history", "month", "alice", "--json"))
        assert period["used"] == 106
        (statistics,) = json.loads(run_ratelimit(site, "top", "--once", "--json"))["limits"]
        assert statistics["allowed_1h"] == 106

        run_ratelimit(site, "block", "127.0.0.1", "--force")
        wait_until(lambda: count_statuses(site, 16, "month/") == {403: 16})


def test_recorded_usage_equals_served_usage_while_redis_is_killed_and_flushed(
    start_site, empty_database
):
    statuses, is_done = [], threading.Event()

    def send_requests():
        while not is_done.is_set():
            statuses.append(send_request(site, "tokens/")[0])

    def wait_for_requests():
        target_count = len(statuses) + 150
        wait_until(lambda: len(statuses) >= target_count)

    with RedisServer() as redis_server, start_site("gunicorn", redis_server) as site:
        with ThreadPoolExecutor(8) as pool:
            futures = [pool.submit(send_requests) for _ in range(8)]
            try:
                for cause_fault in (
                    redis_server.kill,
                    redis_server.start,
                    redis_server.client.flushall,
                ):
                    wait_for_requests()
                    cause_fault()
                wait_for_requests()
            finally:
                is_done.set()
        assert [future.result() for future in futures] == [None] * 8
        assert set(statuses) == {200}
        assert read_recorded_usage(empty_database) == 7 * len(statuses)


def test_quota_carries_its_count_over_once_under_concurrent_first_requests(
    start_site, empty_database, server
):
    with start_site("gunicorn", server) as site:
        assert count_statuses(site, 90, "redis-quota/") == {200: 90}
        assert count_statuses(site, 100, "moved-quota/") == {200: 60, 429: 40}
        assert read_recorded_usage(empty_database) == 150


def test_racing_workers_send_one_signal_per_threshold(start_site, empty_database, tmp_path):
    with start_site("gunicorn") as site:
        assert count_statuses(site, 300, "overage/") == {200: 300}
    lines = (tmp_path / "mail").read_text().splitlines()
    assert sorted(line.split()[0] for line in lines) == ["0.8", "1.0"]
    assert read_recorded_usage(empty_database) == 300


def test_disconnect_is_charged_the_tokens_that_were_generated(start_site, empty_database):
    def open_stream(query):
        connection = socket.create_connection(("127.0.0.1", site.port))
        connection.sendall(
            f"GET /stream/?{query} HTTP/1.1\r\nHost: a\r\nClient: a\r\n\r\n".encode()
        )
        return connection

    with start_site("uvicorn") as site:
        with open_stream("count=5&delay=30"):
            wait_until(lambda: read_recorded_usage(empty_database) == 1000)
        wait_until(lambda: read_recorded_usage(empty_database) == 0, 10)
        with open_stream("count=5") as connection:
            received = b""
            while received.count(b"\r\nx\r\n") < 5:
                received += connection.recv(4096)
        wait_until(lambda: read_recorded_usage(empty_database) == 5, 10)


def test_another_process_settles_by_receipt_once(start_site, empty_database):
    with start_site("gunicorn") as site:
        _, receipt = send_request(site, "job/")
    source = f"from django_ratelimiter import limiter; print(limiter.settle({receipt!r}, 42))"
    outputs = [run_django_command(site.environment, "shell", "-v0", "-c", source) for _ in range(2)]
    assert outputs == ["True\n", "False\n"]
    assert read_recorded_usage(empty_database) == 42
