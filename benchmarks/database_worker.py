"""One process of `benchmarks.database`. Its arguments: the alias, and a hot key's time range."""

import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from time import sleep, time

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection

from benchmarks.harness import (
    HIGH_LIMIT,
    AbortOnOutageHandler,
    build_requests,
    ok_view,
    run_interleaved,
)
from django_ratelimiter import limiter, ratelimit

# `DatabaseCache` counts its rows on each write, so many clients would slow that peer.
CLIENT_COUNT, THREAD_COUNT, FILLER_ROW_COUNT = 200, 8, 1_000_000
TIMING_OPTIONS = {"rounds": 15, "batch_size": CLIENT_COUNT, "warmup_rounds": 2}


def setup_django(alias):
    settings.configure(
        SECRET_KEY="only-for-benchmarks",
        INSTALLED_APPS=[
            "django.contrib.auth",
            "django.contrib.contenttypes",
            "django_ratelimiter",
            "django_ratelimiter.contrib.database",
            "django_smart_ratelimit",
        ],
        DATABASES={"default": alias},
        CACHES={
            "default": {
                "BACKEND": "django.core.cache.backends.db.DatabaseCache",
                "LOCATION": "cache",
            }
        },
        LIMITER={"store": "database"},
        RATELIMIT_BACKEND="database",
    )
    django.setup()
    logging.getLogger("django_ratelimiter").addHandler(AbortOnOutageHandler(logging.ERROR))


def insert_filler_rows():
    """Insert unexpired counters, whose keys are spread among those of the clients."""
    shard = (
        "substr(md5(n::text), 1, 2)" if connection.vendor == "postgresql" else "hex(randomblob(1))"
    )
    with connection.cursor() as cursor:
        cursor.execute(
            "WITH RECURSIVE numbers(n) AS "
            "(SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < %s) "
            f"INSERT INTO ratelimiter_entry SELECT 'limiter:1:{{' || {shard} || '}}' || n, "
            "'filler1hF', %s, %s + n FROM numbers",
            [FILLER_ROW_COUNT, bytes(72), round(time() * 1000) + 3_600_000],
        )
        cursor.execute("ANALYZE")
        cursor.execute(
            "CHECKPOINT" if connection.vendor == "postgresql" else "PRAGMA wal_checkpoint"
        )


def compare_views():
    """Return the microseconds that each library adds, by the label of a row."""
    from benchmarks import competitors  # noqa: PLC0415 - requires configured settings

    call_command("migrate", verbosity=0)
    call_command("createcachetable")
    rates, requests = [(HIGH_LIMIT, "h")], build_requests(CLIENT_COUNT)
    views = {
        "": ok_view,
        "own": competitors.build_django_ratelimiter_view(None, rates),
        "smart": competitors.build_smart_ratelimit_view(None, rates),
        "DRF": competitors.build_simple_throttle_view(None, rates),
    }
    quota_view = ratelimit(f"{HIGH_LIMIT}/month", group="quota")(ok_view)
    *one_limit_us, quota_us = run_interleaved(
        views | {"quota": quota_view}, requests, **TIMING_OPTIONS
    ).values()
    insert_filler_rows()
    return {
        "one limit": one_limit_us,
        "a million rows": [*run_interleaved(views, requests, **TIMING_OPTIONS).values()],
        "a quota with history": [quota_us],
    }


def count_hot_key_hits(start_time, end_time):
    def count_hits(_):
        sleep(start_time - time())
        hit_count = 0
        while time() < end_time:
            hit_count += limiter.hit("hot", HIGH_LIMIT, 3600).allowed
        return hit_count

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return sum(pool.map(count_hits, range(THREAD_COUNT)))


if __name__ == "__main__":
    alias_json, *time_range = sys.argv[1:]
    setup_django(json.loads(alias_json))
    print(
        count_hot_key_hits(*map(float, time_range)) if time_range else json.dumps(compare_views())
    )
