"""Routing and failover on Redis Sentinel and Redis Cluster."""

import asyncio
import time

import pytest
from django.core.cache import caches
from django.core.management import call_command
from django.urls import path
from redis import RedisCluster

from django_ratelimiter import Limiter, conf, limiter, normalize_key, ratelimit
from django_ratelimiter.core.specs import hash_group
from django_ratelimiter.operations.inventory import LimitInventory
from django_ratelimiter.operations.reports import get_limit_statistics
from django_ratelimiter.stores import RedisStore
from tests.helpers import get_status_codes, list_counter_keys, ok_view, run_doc_examples
from tests.servers import find_free_port, start_cluster, start_sentinel_group, wait_until


@pytest.fixture
def load_documented_alias(settings):
    """Return a function that loads the cache alias under `heading` in docs/production.md."""

    def load_documented_alias(heading):
        settings.LIMITER = {"on_outage": "deny"}
        return run_doc_examples("docs/production.md", heading, CACHES={})["CACHES"]["limiter"]

    yield load_documented_alias
    conf.reset_runtime()


@pytest.fixture
def use_cluster(load_documented_alias, settings):
    def use_cluster(nodes):
        alias = load_documented_alias("Cluster") | {"LOCATION": [node.url for node in nodes[:2]]}
        settings.CACHES = settings.CACHES | {"limiter": alias}
        return nodes

    return use_cluster


@pytest.fixture
def nodes(shared_cluster, use_cluster):
    for node in shared_cluster:
        node.client.flushall()
    return use_cluster(shared_cluster)


@pytest.fixture(params=["sync", "async"])
def send_hit(request):
    with asyncio.Runner() as runner:

        def send_hit(*args, **options):
            if request.param == "sync":
                return limiter.hit(*args, **options)
            return runner.run(limiter.ahit(*args, **options))

        yield send_hit


def find_owner_node(key, nodes):
    return next(node for node in nodes if normalize_key(key).encode() in node.client.keys("*"))


@pytest.mark.parametrize("is_planned", [False, True])
def test_sentinel_failover_preserves_count(load_documented_alias, settings, send_hit, is_planned):
    with start_sentinel_group() as (primary, replica, sentinel):
        alias = load_documented_alias("Sentinel") | {"LOCATION": "redis://main/0"}
        alias["OPTIONS"]["SENTINELS"] = [
            ("127.0.0.1", port) for port in (find_free_port(), sentinel.port)
        ]
        settings.CACHES = settings.CACHES | {"limiter": alias}
        assert [send_hit("k", "9/h").remaining for _ in range(2)] == [8, 7]
        wait_until(
            lambda: (
                replica.client.hgetall(redis_key := normalize_key("k"))
                == primary.client.hgetall(redis_key)
            )
        )

        if is_planned:
            sentinel.client.sentinel_failover("main")
        else:
            primary.kill()

        def is_using_replica():
            key = f"probe {time.monotonic()}"
            send_hit(key, "9/h")
            return replica.count_calls("eval") and replica.client.exists(normalize_key(key))

        wait_until(is_using_replica)
        assert send_hit("k", "9/h").remaining == 6


@pytest.mark.parametrize("algorithm", ["fixed", "aligned", "sliding", "token_bucket"])
def test_keys_are_distributed_and_reset_all_clears_every_node(nodes, send_hit, algorithm):
    keys = [f"k{index}" for index in range(60)]
    for expected in True, False:
        assert {send_hit(key, "1/w; 9/2w", algorithm=algorithm).allowed for key in keys} == {
            expected
        }
    assert all(node.client.dbsize() >= 5 for node in nodes)
    assert (limiter.attempts("k0"), limiter.reset("k0")) == (2, True)
    call_command("ratelimit", "ping")
    call_command("ratelimit", "reset", "--all", "--noinput")
    assert [list_counter_keys(node) for node in nodes] == [[], [], []]


@pytest.mark.parametrize("order", [1, -1])
def test_limits_on_different_cluster_keys_are_atomic(nodes, client, route, order):
    outer, inner = [ratelimit("1/m", key="a:{a}"), ratelimit("3/d", key="b:{b}")][::order]
    route(path("", outer(inner(ok_view))))
    assert get_status_codes(client.get, 5, "/?a=0&b=0") == [200] + [429] * 4
    assert [client.get(f"/?a={value}&b=0").status_code for value in (1, 2, 3)] == [200, 200, 429]
    assert int(client.get("/?a=0&b=0")["Retry-After"]) > 86_000


def test_cluster_client_shares_counters_and_alias_works_as_cache(nodes):
    with RedisCluster.from_url(nodes[0].url) as client:
        standalone_limiter = Limiter(RedisStore(client), on_outage="deny")
        assert [
            standalone_limiter.hit("k", "9/m").remaining,
            limiter.hit("k", "9/m").remaining,
        ] == [8, 7]
    caches["limiter"].set("x", 1)
    assert caches["limiter"].get("x") == 1


def test_hash_slot_migration_preserves_count(nodes, send_hit):
    assert send_hit("k", "9/h").remaining == 8
    redis_key, source = normalize_key("k"), find_owner_node("k", nodes)
    target = next(node for node in nodes if node is not source)
    slot = source.client.execute_command("CLUSTER", "KEYSLOT", redis_key)
    target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
    source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
    assert send_hit("k", "9/h").remaining == 7
    source.client.execute_command("MIGRATE", "127.0.0.1", target.port, redis_key, 0, 5000)
    target.client.script_flush()
    assert send_hit("k", "9/h").remaining == 6
    for node in target, *nodes:
        node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target.id)
    assert [send_hit("k", "9/h").remaining for _ in range(2)] == [5, 4]


def test_cluster_failover_preserves_counts(use_cluster, send_hit):
    with start_cluster(replica=True) as nodes:
        primary, *_, replica = use_cluster(nodes)
        keys = [f"k{index}" for index in range(20)]
        assert all(send_hit(key, "9/h") for key in keys)
        key_on_primary = next(key for key in keys if find_owner_node(key, nodes) is primary)
        wait_until(lambda: replica.client.dbsize() == primary.client.dbsize())
        primary.kill()
        assert not send_hit(key_on_primary, "9/h")
        wait_until(lambda: all(limiter.peek(key, "9/h") for key in keys))
        assert {send_hit(key, "9/h").remaining for key in keys} == {7}


def test_stacked_limits_time_out_once_on_suspended_node(nodes, client, route):
    keys = [f"k{index}" for index in range(30) if limiter.hit(f"k{index}", "9/m")]
    view = ok_view
    for key in [key for key in keys if find_owner_node(key, nodes) is nodes[2]][:3]:
        view = ratelimit("9/m", key=lambda request, key=key: key)(view)
    route(path("", view))
    nodes[2].suspend()
    try:
        started_at = time.monotonic()
        assert client.get("/").status_code == 503
        assert time.monotonic() - started_at < 0.9
    finally:
        nodes[2].resume()


def assert_quotas_and_controls_work(send_hit, client, route):
    route(path("", ratelimit("1/month", group="calls")(ratelimit(concurrent=1, key="*")(ok_view))))
    assert limiter.settle(send_hit("tokens", "9/month", cost=2), 5)
    assert send_hit("tokens", "9/month").used == 6
    assert get_status_codes(client.get, 2, "/") == [200, 429]
    limiter.override("calls", "2/month")
    assert get_status_codes(client.get, 2, "/") == [200, 429]
    limiter.block_ip("127.0.0.1", force=True)
    assert client.get("/").status_code == 403

    def count_allowed():
        statistics = get_limit_statistics(conf.get_runtime(), LimitInventory(conf.get_runtime()))
        return {row.group_hash: sum(row.allowed_counts) for row in statistics}

    wait_until(lambda: count_allowed().get(hash_group("calls")) == 2)


def test_quotas_and_controls_work_on_cluster(nodes, send_hit, client, route):
    assert_quotas_and_controls_work(send_hit, client, route)


def test_quotas_and_controls_work_with_sentinel(
    load_documented_alias, settings, send_hit, client, route
):
    with start_sentinel_group() as (_, _, sentinel):
        alias = load_documented_alias("Sentinel")
        alias["OPTIONS"]["SENTINELS"] = [("127.0.0.1", sentinel.port)]
        settings.CACHES = settings.CACHES | {"limiter": alias}
        assert_quotas_and_controls_work(send_hit, client, route)
