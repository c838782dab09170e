"""The fallback continues from the last status, and Redis records all that was served."""

import gc
import logging
from contextlib import contextmanager

import pytest
from django.urls import path

from django_ratelimiter import Limiter, limiter, normalize_key, ratelimit
from django_ratelimiter.core.result import get_decisions
from django_ratelimiter.core.types import Adjustment, AdjustmentId
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.stores import RedisStore
from tests.faults import ERROR_FAULTS, inject_error, is_healthy
from tests.helpers import (
    build_redis_alias,
    create_bounded_limiter,
    create_frozen_store,
    get_status_codes,
    ok_view,
    run_concurrently,
)
from tests.servers import start_one_node_cluster, wait_until

RATES = [
    {"rate": "100/month"},
    {"rate": "100/w", "algorithm": "fixed"},
    {"rate": "100/520w", "algorithm": "aligned"},
    {"rate": "100/w", "algorithm": "sliding"},
    {"rate": "100/w", "algorithm": "token_bucket"},
]
parametrize_rates = pytest.mark.parametrize(
    "options", RATES, ids=lambda options: options.get("algorithm", "month")
)


@contextmanager
def simulate_outage(server, error_code="NOAUTH"):
    """Reject the limiter's commands in the block, and then wait for the replay."""
    with inject_error(server, error_code):
        yield
    wait_until(is_healthy, 5)


def read_used(key="k", **options):
    result = limiter.peek(key, **options)
    assert not result.degraded
    return result.used


@parametrize_rates
def test_fallback_continues_from_last_status_and_is_replayed(dedicated_server, options):
    limiter.hit("k", cost=90, **options)
    with simulate_outage(dedicated_server):
        results = run_concurrently(lambda: limiter.hit("k", **options), 30)
        allowed_results = list(filter(None, results))
        assert len(allowed_results) == 10
        assert limiter.refund(allowed_results[0])
        assert limiter.settle(allowed_results[1], 0)
    assert read_used(**options) == 98
    assert limiter.refund(allowed_results[2])
    assert limiter.settle(allowed_results[3], 2)
    assert limiter.refund(allowed_results[4])
    wait_until(lambda: read_used(**options) == 97, 3)


@pytest.mark.parametrize("error_code", ERROR_FAULTS)
def test_hits_that_redis_rejected_are_recorded_once(dedicated_server, error_code):
    limiter.hit("k", "9/d")
    with simulate_outage(dedicated_server, error_code):
        assert [limiter.hit("k", "9/d").degraded for _ in range(5)] == [True] * 5
    assert read_used(rate="9/d") == 6


def test_fallback_accounts_for_settlements_since_the_last_status(dedicated_server):
    results = [limiter.hit("k", "100/d", cost=50) for _ in range(2)]
    limiter.settle(results[0], 10)
    with simulate_outage(dedicated_server):
        limiter.settle(results[1], 60)
        assert sum(limiter.attempt("k", "100/d", cost=10) for _ in range(9)) == 3
    assert read_used(rate="100/d") == 100


def test_second_outage_does_not_restore_the_allowance(dedicated_server):
    limiter.hit("k", "10/d", cost=7)
    for expected_count in 3, 0:
        with simulate_outage(dedicated_server):
            assert sum(limiter.attempt("k", "10/d") for _ in range(9)) == expected_count
    assert read_used(rate="10/d") == 10


@pytest.mark.parametrize("algorithm", ["fixed", "aligned", "sliding", "token_bucket"])
def test_usage_of_a_closed_window_is_not_replayed(configure, server, clock, algorithm):
    limiter.hit("k", "5/m", algorithm=algorithm)
    with simulate_outage(server, "NOAUTH"):
        assert sum(limiter.attempt("k", "5/m", algorithm=algorithm) for _ in range(9)) == 4
        clock.advance(61)
        assert limiter.hit("k", "5/m", algorithm=algorithm, cost=2)
    assert read_used(rate="5/m", algorithm=algorithm) == 2


def test_allow_policy_records_usage_net_of_refunds(dedicated_server, settings, client, route):
    settings.LIMITER = {"on_outage": "allow"}
    limit = ratelimit("2/d", key="*", count_if=lambda request, response: "count" in request.GET)
    route(path("", limit(ok_view)))
    with simulate_outage(dedicated_server):
        assert get_status_codes(client.get, 5, "/") == [200] * 5
        assert get_status_codes(client.get, 3, "/?count") == [200] * 3
    assert limiter.attempts("*") == 3


def test_reset_during_an_outage_cancels_the_replay(dedicated_server):
    with simulate_outage(dedicated_server):
        limiter.hit("k", "5/d", cost=4)
        assert limiter.reset("k")
        limiter.hit("k", "5/d")
    assert read_used(rate="5/d") == 1


@pytest.mark.parametrize("error_code", ["OOM", "READONLY"])
def test_redis_that_serves_reads_still_enforces_quotas_and_bans(dedicated_server, error_code):
    other_process = Limiter(RedisStore(dedicated_server.client))
    for index in range(50):
        other_process.hit(f"k{index}", "10/month", cost=10)
    other_process.hit("partial", "10/month", cost=7)
    assert [other_process.attempt("banned", "1/h", ban="1d") for _ in range(2)] == [True, False]
    with simulate_outage(dedicated_server, error_code):
        assert not any(limiter.hit(f"k{index}", "10/month") for index in range(50))
        assert sum(limiter.attempt("partial", "10/month") for _ in range(9)) == 3
        assert limiter.hit("banned", "9/h", ban="1d").retry_after > 86_000
    assert read_used("partial", rate="10/month") == 10


@pytest.mark.parametrize("pause", ["SIGSTOP", "CLIENT PAUSE"])
def test_settlements_during_a_pause_are_recorded_once(dedicated_server, settings, pause):
    settings.LIMITER = {"timeout": 0.1}
    results = [limiter.hit("k", "100000/d", cost=1000) for _ in range(10)]
    limiter.refund(limiter.hit("k", "100000/d"))
    if pause == "SIGSTOP":
        dedicated_server.suspend()
    else:
        dedicated_server.client.client_pause(700)
    assert all(limiter.settle(result, 10) for result in results)
    dedicated_server.resume()
    wait_until(is_healthy, 5)
    assert read_used(rate="100000/d") == 100


def test_many_settlements_in_an_outage_are_all_recorded(dedicated_server):
    results = [limiter.hit("k", "9000000/d", cost=1000) for _ in range(1500)]
    with simulate_outage(dedicated_server):
        assert all(limiter.settle(result, 10) for result in results)
    assert read_used(rate="9000000/d") == 15_000


def test_failing_replay_does_not_block_the_others(dedicated_server):
    keys = [f"k{index}" for index in range(10)]
    results = [limiter.hit(key, "1/d") for key in keys]
    marker_key = normalize_key(keys[0]) + "+"
    with inject_error(dedicated_server, "NOAUTH"):
        assert all(map(limiter.refund, results))
        ids_key = marker_key[: marker_key.index("}") + 1] + ":adjustments"
        dedicated_server.client.set(ids_key, "of the wrong type")
    wait_until(lambda: not any(map(limiter.attempts, keys[1:])) and limiter.attempts(keys[0]), 5)
    dedicated_server.client.delete(ids_key)
    wait_until(lambda: limiter.attempts(keys[0]) == 0, 3)


@parametrize_rates
def test_redis_applies_an_adjustment_id_once(configure, options):
    (decision,) = get_decisions(limiter.hit("k", cost=50, **options))
    engine, (status,) = limiter.engine, decision.statuses
    adjustments = [Adjustment(status, -7), Adjustment(status, 2)]
    for id_text in "first", "first", "second":
        operation = engine.start_operation(SYNC)
        run_sync(engine.store.adjust_permits(operation, adjustments, AdjustmentId(id_text, 60_000)))
    assert read_used(**options) == 40


def test_full_replay_queue_keeps_long_quotas_and_logs_its_losses(dedicated_server, caplog):
    bounded_limiter = create_bounded_limiter(dedicated_server.client, 100)
    with inject_error(dedicated_server, "NOAUTH"), caplog.at_level(logging.ERROR):
        bounded_limiter.hit("quota", "9/w", cost=5)
        for index in range(100):
            bounded_limiter.hit(f"k{index}", "9/h", cost=2)
        wait_until(lambda: "Permits in total: 22." in caplog.text, 3)
    wait_until(lambda: not bounded_limiter.engine.circuit_breaker.circuits, 5)
    assert read_used("quota", rate="9/w") == 5
    assert sum(limiter.attempts(f"k{index}") for index in range(100)) == 200 - 22


def test_status_cache_is_bounded(server):
    bounded_limiter = create_bounded_limiter(server.client, 50)
    for index in range(500):
        result = bounded_limiter.hit(f"k{index}", "9/h")
        if index > 250:
            bounded_limiter.refund(result)
        statuses = bounded_limiter.engine.statuses
        assert len(statuses.recent_decisions) <= 10
        assert len(statuses._statuses) <= 20


@pytest.mark.parametrize("algorithm", ["fixed", "aligned", "sliding", "token_bucket"])
def test_replayed_usage_expires_when_it_would_have(configure, server, clock, algorithm):
    with simulate_outage(server):
        limiter.hit("k", "6/m", algorithm=algorithm, cost=6)
        clock.advance(45)
    assert read_used(rate="6/m", algorithm=algorithm) > 0
    clock.advance(15 if algorithm != "token_bucket" else 60)
    assert read_used(rate="6/m", algorithm=algorithm) == 0


def test_sliding_usage_is_replayed_between_the_entries_of_other_processes(configure, server, clock):
    other_process = Limiter(create_frozen_store(server.client), clock, algorithm="sliding")
    other_process.hit("k", "9/m")
    clock.advance(10)
    with simulate_outage(server):
        result = limiter.hit("k", "9/m", algorithm="sliding", cost=4)
        limiter.engine.maintenance.close()  # the other process recovers first
        clock.advance(10)
        server.client.execute_command("ACL", "SETUSER", "default", "nopass")
        other_process.hit("k", "9/m", cost=2)
        wait_until(
            lambda: run_sync(limiter.engine.maintenance.maintain_engine(SYNC)) or is_healthy()
        )
    limiter.settle(result, 3)
    run_sync(limiter.engine.maintenance.maintain_engine(SYNC))
    usages = []
    for seconds in 0, 40, 10, 10:
        clock.advance(seconds)
        usages.append(other_process.peek("k", "9/m").used)
    assert usages == [6, 5, 2, 0]


def test_late_settlement_does_not_refund_a_later_window(configure, server, clock):
    other_process = Limiter(create_frozen_store(server.client), clock)
    other_process.hit("k", "5000/m")
    clock.advance(50)
    with simulate_outage(server):
        result = limiter.hit("k", "5000/m", cost=1000)
    clock.advance(20)
    other_process.hit("k", "5000/m", cost=900)
    limiter.settle(result, 10)
    wait_until(is_healthy)
    assert read_used(rate="5000/m") == 900


def test_reset_of_one_group_keeps_the_others_in_an_outage(dedicated_server):
    limiter.hit("k", "10/month", group="calls", cost=5)
    limiter.hit("k", "5/m", group="login")
    assert limiter.reset("k", group="login")
    with simulate_outage(dedicated_server):
        assert sum(limiter.attempt("k", "10/month", group="calls") for _ in range(9)) == 5
        limiter.hit("k", "5/m", group="login")
        assert limiter.reset("k", group="login")
        assert not limiter.hit("k", "10/month", group="calls")
    assert read_used(rate="10/month", group="calls") == 10


def test_refund_of_a_hit_that_was_reset_removes_no_other_usage(dedicated_server):
    Limiter(RedisStore(dedicated_server.client)).hit("k", "9/d", cost=5)
    with simulate_outage(dedicated_server):
        result = limiter.hit("k", "9/d", cost=2)
        limiter.reset("k")
        limiter.refund(result)
    assert read_used(rate="9/d") == 5


def test_usage_of_an_evicted_local_counter_is_still_replayed(dedicated_server):
    bounded_limiter = create_bounded_limiter(dedicated_server.client, 20)
    with inject_error(dedicated_server, "NOAUTH"):
        bounded_limiter.hit("quota", "99/w", cost=50)
        for index in range(30):
            bounded_limiter.hit(f"k{index}", "5/s")
        bounded_limiter.hit("quota", "99/w")
    wait_until(lambda: read_used("quota", rate="99/w") == 51, 5)


def test_settlement_by_the_garbage_collector_does_not_deadlock(configure):
    def stream_tokens():
        result = limiter.hit("k", "99999/d", cost=10)
        try:
            yield
        finally:
            limiter.settle(result, 1)

    thresholds = gc.get_threshold()
    gc.set_threshold(20)
    try:
        for round_index in range(20):
            for index in range(30):
                limiter.hit(f"{round_index}:{index}", "9/d")
            result = limiter.hit("other", "99/d")
            cycle = [stream_tokens()]
            next(cycle[0])
            cycle.append(cycle)
            del cycle
            limiter.refund(result)
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert read_used(rate="99999/d") == 20


def test_full_cluster_behind_one_address_limits_stacked_keys(settings, route, client):
    route(path("", ratelimit("2/m", key="a:{a}")(ratelimit("9/m", key="b:{b}")(ok_view))))
    with start_one_node_cluster() as node:
        settings.CACHES = settings.CACHES | {"limiter": build_redis_alias(node.url)}
        with inject_error(node, "OOM"):
            assert [limiter.hit("k", "9/m").degraded for _ in range(3)] == [True] * 3
            assert get_status_codes(client.get, 3, "/?a=1&b=2") == [200, 200, 429]


def test_strictest_outage_policy_applies_to_every_partition(settings, route, client):
    allowing_limit = ratelimit("2/m", key="a:{a}", on_outage="allow")
    route(path("", allowing_limit(ratelimit("9/m", key="b:{b}")(ok_view))))
    with start_one_node_cluster() as node:
        settings.CACHES = settings.CACHES | {"limiter": build_redis_alias(node.url)}
        assert client.get("/?a=0&b=0").status_code == 200
        node.kill()
        assert get_status_codes(client.get, 3, "/?a=1&b=2") == [200, 200, 429]
