"""Interleaved timing. Each reported value is the median over all measured rounds."""

import asyncio
import gc
import inspect
import ipaddress
import logging
from itertools import cycle, islice
from statistics import median
from time import perf_counter

import django
from django.conf import settings
from django.http import HttpResponse

ROUNDS, BATCH_SIZE, CLIENT_COUNT = 21, 1000, 5000
HIGH_LIMIT = 10**9


def setup_django(server):
    alias = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": server.url}
    settings.configure(
        SECRET_KEY="only-for-benchmarks",
        ALLOWED_HOSTS=["*"],
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "django_ratelimiter"],
        CACHES={"default": alias, "limiter": alias},
        RATELIMIT_BACKEND="redis",
        RATELIMIT_REDIS={"host": "127.0.0.1", "port": server.port, "db": 0},
        REST_FRAMEWORK={"DEFAULT_AUTHENTICATION_CLASSES": []},
    )
    django.setup()
    logging.getLogger("django_ratelimiter").addHandler(AbortOnOutageHandler(logging.ERROR))


class AbortOnOutageHandler(logging.Handler):
    """Abort the run on a store outage, because local counters would understate the latency."""

    def emit(self, record):
        raise SystemExit(record.getMessage())


def ok_view(request):
    return HttpResponse("ok")


async def async_ok_view(request):
    return HttpResponse("ok")


def generate_ip_addresses(client_count):
    first_address = ipaddress.ip_address("11.0.0.0")
    return [str(first_address + index * 7) for index in range(client_count)]


def build_requests(client_count):
    from django.test import RequestFactory  # noqa: PLC0415 - requires configured settings

    return [
        RequestFactory().get("/", REMOTE_ADDR=ip_address)
        for ip_address in generate_ip_addresses(client_count)
    ]


def run_interleaved(
    views,
    requests,
    *,
    expected_status=200,
    rounds=ROUNDS,
    batch_size=BATCH_SIZE,
    warmup_rounds=CLIENT_COUNT // BATCH_SIZE,
    concurrency=1,
):
    """Return the median microseconds per request for each of `views`.

    The view named "" is the unlimited baseline, and its time is subtracted from the others.
    `requests` is a list to cycle through, a request factory, or a dict of either by view name.
    """
    samples_us = {name: [] for name in views}
    sources = requests if isinstance(requests, dict) else dict.fromkeys(views, requests)
    request_iterators = {
        name: iter(source, None) if callable(source) else cycle(source)
        for name, source in sources.items()
    }
    gc.freeze()  # exclude existing objects from garbage collections during timing
    with asyncio.Runner() as runner:
        for _ in range(warmup_rounds + rounds):
            for name, view in views.items():
                batch = list(islice(request_iterators[name], batch_size))
                gc.collect()
                if inspect.iscoroutinefunction(view):
                    seconds, response = runner.run(_ameasure_batch(view, batch, concurrency))
                else:
                    seconds, response = _measure_batch(view, batch)
                if (
                    hasattr(response, "status_code")
                    and name
                    and response.status_code != expected_status
                ):
                    raise SystemExit(
                        f"{name} returned {response.status_code}, expected {expected_status}."
                    )
                samples_us[name].append(seconds / batch_size * 1e6)
    medians = {name: median(samples[warmup_rounds:]) for name, samples in samples_us.items()}
    baseline = medians.pop("", 0)
    return {name: median_us - baseline for name, median_us in medians.items()}


def _measure_batch(view, requests):
    started_at = perf_counter()
    for request in requests:
        response = view(request)
    return perf_counter() - started_at, response


async def _ameasure_batch(view, requests, concurrency):
    async def send_sequentially(task_requests):
        for request in task_requests:
            response = await view(request)
        return response

    started_at = perf_counter()
    responses = await asyncio.gather(
        *(send_sequentially(requests[index::concurrency]) for index in range(concurrency))
    )
    return perf_counter() - started_at, responses[-1]


def print_table(*rows):
    """Print `rows` as a Markdown table. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows[0], ["-" * width for width in widths], *rows[1:]:
        print("|", " | ".join(map(str.ljust, row, widths, strict=True)), "|", flush=True)
