"""Writes one fixture for the installed version of DRF.

Copy this directory into a checkout of 79c61d1. With DRF 3.18.3, and again with 3.18.4, run:

    pytest tests/format_1_1/write.py
"""

import json
from pathlib import Path

import rest_framework
from django.core.cache import caches

from django_ratelimiter import limiter
from django_ratelimiter.core.keys import ALPHABET
from tests.format_1_1 import site


def populate_store(client, clock):
    """Write every kind of record, and return the last quota that each URL reported."""
    clock.restart()
    quotas = {}
    for _ in range(3):
        clock.advance(600)
        for url in site.COUNTED_VIEWS:
            for ip_address in site.IP_ADDRESSES:
                quotas[url] = site.get_quota(client, url, ip_address)

    for algorithm in site.ALGORITHMS:
        for _ in range(2):
            limiter.hit("banned", "1/h", ban="1d", algorithm=algorithm)
    for _ in range(2):
        limiter.hit("banned-month", "1/month", ban="40d")
    limiter.settle(limiter.hit("settled", "10/month", cost=2), 25)
    limiter.hit("was-reset", "1/d")
    limiter.reset("was-reset")

    limiter.block_ip("198.51.100.0/24", "7d", note="scraper")
    limiter.exempt_ip(site.EXEMPT_IP, "7d")
    limiter.override("catalog", "6/m; 3 at once", "7d")
    limiter.override("catalog", "7/m", "7d", note="partner", ip=site.OVERRIDDEN_IP)
    limiter.override("drf:uploads", "4/d", "7d", user=7)
    limiter.watch()
    for _ in range(3):
        client.get("/login", {"username": "alice"}, REMOTE_ADDR=site.IP_ADDRESSES[0])
    clock.advance(1)
    client.get("/unrouted")  # sends the pending statistics
    return quotas


def dump_redis(redis_client):
    records = {}
    for key in sorted(map(bytes.decode, redis_client.keys("limiter:*"))):
        if redis_client.type(key) == b"hash":
            fields = redis_client.hgetall(key).items()
            records[key] = {"hash": {name.decode(): value.hex() for name, value in fields}}
        else:
            members = redis_client.zscan_iter(key)
            records[key] = {"sorted_set": {member.decode(): score for member, score in members}}
    return records


def dump_cache(cache):
    """Return the `repr` of each entry: JSON has no tuples or bytes."""
    names = [f"limiter:1:{{{letter}{suffix}" for letter in ALPHABET for suffix in ("", "tables")]
    entries = cache.get_many([*names, "limiter:1:board:{btables"])
    return {name: repr(entry) for name, entry in entries.items()}


def test_write_fixture(configure, settings, client, server, clock):
    settings.ROOT_URLCONF = site.__name__
    fixture = {"quotas": populate_store(client, clock), "redis": dump_redis(server.client)}
    settings.CACHES = settings.CACHES | {"limiter": settings.CACHES["default"]}
    assert populate_store(client, clock) == fixture["quotas"]
    fixture |= {"cache": dump_cache(caches["limiter"]), "written_at": clock()}
    output_path = Path(__file__).with_name(f"drf_{rest_framework.VERSION}.json")
    output_path.write_text(json.dumps(fixture) + "\n")
