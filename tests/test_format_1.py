"""Counters stored by release 1.0.0 (commit caa9105). Every later release must read them."""

import json

import pytest
from django.core.cache import caches

from django_ratelimiter import limiter, normalize_key
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.policy import registry
from tests.format_1 import site
from tests.servers import ROOT

DECLARED_LIMITS = dict(registry.registered_limits)
STORED = json.loads((ROOT / "tests/format_1/counters.json").read_text())


@pytest.fixture(autouse=True, params=["redis", "cache"])
def _load_stored_counters(request, configure, settings, server):
    settings.ROOT_URLCONF = site.__name__
    registry.registered_limits.update(DECLARED_LIMITS)
    configure(rules=site.RULES)
    if request.param == "cache":
        settings.CACHES = settings.CACHES | {"limiter": settings.CACHES["default"]}
        caches["limiter"].clear()
        caches["limiter"].set_many(STORED["cache"])
    for key, fields in STORED["hashes"].items():
        server.client.hset(
            key, mapping={name: bytes.fromhex(hex_value) for name, hex_value in fields.items()}
        )
    for key, buckets in STORED["indexes"].items():
        server.client.zadd(key, buckets)


def test_every_view_continues_stored_count(client):
    remaining = {url: site.visit(client, url, site.ADDRESSES[-1]) for url in site.URLS}
    assert remaining == {
        url: stored_remaining - 1 for url, stored_remaining in STORED["left"].items()
    }


def test_no_limit_creates_new_counter(client):
    """Check every stored counter, because the headers report only the most restrictive limit."""
    for ip_address in site.ADDRESSES:
        for url in site.URLS:
            site.visit(client, url, ip_address)
    keys, operation = (
        [key for entry in STORED["cache"].values() for key in entry],
        limiter.engine.start_operation(SYNC),
    )
    usages = [
        usage for key in keys for usage in run_sync(limiter.engine.store.read_usage(operation, key))
    ]
    assert len(usages) == sum(
        len(counters) for entry in STORED["cache"].values() for counters in entry.values()
    )


@pytest.mark.parametrize("algorithm", ["fixed", "aligned", "sliding", "token_bucket"])
def test_direct_calls_continue_stored_counts_and_bans(algorithm):
    assert limiter.attempts("direct", group="calls") == 4
    assert limiter.hit("direct", site.RATE, algorithm=algorithm, group="calls").remaining == 4
    assert limiter.hit("banned", "1/h", ban="1d", algorithm=algorithm).retry_after == 86_400
    assert limiter.reset("banned")
    assert limiter.hit("banned", "1/h", ban="1d", algorithm=algorithm)


def test_sliding_count_is_migrated_once_and_preserved_for_older_workers(server, clock):
    def send_hit():
        return limiter.hit("direct", site.RATE, algorithm="sliding", group="calls")

    initial_fields = server.client.hgetall(redis_key := normalize_key("direct"))
    assert [send_hit().remaining for _ in range(3)] == [4, 3, 2]
    assert server.client.hgetall(redis_key) == initial_fields
    assert limiter.reset("direct")
    assert send_hit().used == 1
