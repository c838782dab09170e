"""A preloaded gevent worker during a Redis stall and under overload."""

import asyncio
import time
from collections import Counter
from contextlib import contextmanager

from tests.servers import ROOT, RedisServer, start_web_server

APPLICATION_SOURCE = """
import os, time
from django.conf import settings
settings.configure(
    ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], INSTALLED_APPS=["django_ratelimiter"],
    CACHES={"limiter": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": os.environ["URL"]}},
)
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path
from django_ratelimiter import ratelimit
from django_ratelimiter import signals
application, outages = get_wsgi_application(), []
signals.store_failed.connect(lambda error, **_: outages.append(repr(error)), weak=False)

def consume_cpu(request):
    deadline = time.perf_counter() + 0.001
    while time.perf_counter() < deadline:
        pass

# count_if bypasses the rejection cache, so every request reaches Redis.
limit = ratelimit("1/h", skip_if=consume_cpu, count_if=lambda request, response: True)
urlpatterns = [
    path("", limit(lambda request: HttpResponse())),
    path("outages", lambda request: HttpResponse(str(outages), status=500 if outages else 200)),
]
"""


@contextmanager
def start_worker(tmp_path):
    (tmp_path / "gevent_site.py").write_text(APPLICATION_SOURCE)
    command = "gunicorn gevent_site -k gevent --preload -b 127.0.0.1:$PORT --log-level error"
    environment = {"PYTHONPATH": str(ROOT), "HOME": str(tmp_path)}
    with (
        RedisServer() as redis,
        start_web_server(
            *command.split(), "--keep-alive=30", cwd=tmp_path, URL=redis.url, **environment
        ) as port,
    ):
        yield redis, port


async def fetch_status_codes(port, request_count=1, url="/"):
    """Send `request_count` requests on one connection and return the status codes."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    status_codes = []
    for _ in range(request_count):
        writer.write(f"GET {url} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        status_codes.append(int((await reader.readuntil(b"\r\n0\r\n\r\n")).split()[1]))
    writer.close()
    return status_codes


def run_load(port, client_count, request_count, background_action=lambda: None):
    async def main():
        async with asyncio.timeout(60):
            client_results = asyncio.gather(
                *(fetch_status_codes(port, request_count) for _ in range(client_count))
            )
            await asyncio.to_thread(background_action)
            return Counter(status for statuses in await client_results for status in statuses)

    return asyncio.run(main())


def test_redis_stall_does_not_block_worker(tmp_path):
    def stall_redis():
        redis.suspend()
        time.sleep(1)
        redis.resume()

    with start_worker(tmp_path) as (redis, port):
        assert run_load(port, 1, 2) == {200: 1, 429: 1}
        assert run_load(port, 20, 20, stall_redis) == {429: 400}
        assert asyncio.run(fetch_status_codes(port, url="/outages")) == [500]


def test_worker_overload_is_not_reported_as_outage(tmp_path):
    with start_worker(tmp_path) as (_, port):
        assert run_load(port, 1, 1) == {200: 1}
        assert run_load(port, 900, 3) == {429: 2700}
        assert asyncio.run(fetch_status_codes(port, url="/outages")) == [200]
