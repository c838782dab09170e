"""Contract tests that every store must pass."""

import asyncio
from contextlib import ExitStack, suppress
from datetime import UTC, timedelta

import pytest
from django.core.cache.backends.filebased import FileBasedCache
from django.core.cache.backends.locmem import LocMemCache
from django.core.exceptions import ImproperlyConfigured

from django_ratelimiter import Limiter, LimitException
from django_ratelimiter.contrib.database.store import DatabaseStore
from django_ratelimiter.core.result import get_decisions
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.stores import CacheStore
from django_ratelimiter.stores.memory import MemoryStore
from tests.databases import DATABASE_NAMES
from tests.helpers import create_frozen_store, run_concurrently, run_doc_examples

BUILT_IN_STORES = ["redis", "locmem", "file", "memory", *DATABASE_NAMES]
ALGORITHMS = ["fixed", "aligned", "sliding", "token_bucket"]
WINDOW_ALGORITHMS = [
    *((store, algorithm) for store in BUILT_IN_STORES for algorithm in ("fixed", "aligned")),
    ("atomic", "fixed"),
]
ROLLING_ALGORITHMS = [
    (store, algorithm) for store in BUILT_IN_STORES for algorithm in ("sliding", "token_bucket")
]


def parametrize_limiter(pairs):
    return pytest.mark.parametrize("limiter", pairs, indirect=True, ids="-".join)


parametrize_all_stores = parametrize_limiter(WINDOW_ALGORITHMS + ROLLING_ALGORITHMS)
parametrize_built_in_stores = parametrize_limiter(
    [(store, algorithm) for store in BUILT_IN_STORES for algorithm in ALGORITHMS]
)


@pytest.fixture
def limiter(request, server, clock, tmp_path):
    store_type, algorithm = request.param
    if store_type == "atomic":
        example = run_doc_examples("docs/api.md", "Your own store")
        store = example["SQLiteStore"](tmp_path / "limits.db", clock)
    elif store_type in DATABASE_NAMES:
        create_database = request.getfixturevalue("create_database")
        request.getfixturevalue("install_database")(create_database(store_type))
        store = DatabaseStore("limiter", timeout_seconds=5, history_days=400)
    else:
        store = {
            "redis": create_frozen_store(server.client),
            "locmem": CacheStore(LocMemCache(str(tmp_path), {})),
            "file": CacheStore(FileBasedCache(tmp_path, {})),
            "memory": MemoryStore(),
        }[store_type]
    # With on_outage="deny", local counters cannot mask a store error.
    return Limiter(store, clock, algorithm=algorithm, on_outage="deny")


def count_allowed(limiter, attempt_count, *args, **kwargs):
    return sum(limiter.attempt(*args, **kwargs) for _ in range(attempt_count))


@parametrize_all_stores
def test_hit_decrements_remaining_then_rejects(limiter):
    results = [limiter.hit("k", 3, 60) for _ in range(4)]
    actual = [(bool(result), result.limit, result.remaining) for result in results]
    assert actual == [(True, 3, 2), (True, 3, 1), (True, 3, 0), (False, 3, 0)]
    assert [result.retry_after > 0 for result in results] == [False, False, False, True]
    assert limiter.hit("another", 3, timedelta(minutes=1))


@parametrize_all_stores
def test_hit_is_allowed_after_retry_after_despite_further_rejections(limiter, clock):
    count_allowed(limiter, 3, "k", "3/m")
    retry_after = limiter.hit("k", "3/m").retry_after
    clock.advance(retry_after - 1)
    assert count_allowed(limiter, 20, "k", "3/m") == 0
    clock.advance(1)
    assert limiter.hit("k", "3/m")


@parametrize_limiter(WINDOW_ALGORITHMS)
@pytest.mark.parametrize(("seconds_remaining", "retry_after"), [(0.2, 1), (1.9, 2), (2, 2)])
def test_retry_after_is_rounded_up(limiter, clock, seconds_remaining, retry_after):
    window_end = clock() + 60
    assert limiter.hit("k", "1/m").reset_at == window_end
    clock.advance(60 - seconds_remaining)
    result = limiter.hit("k", "1/m")
    assert (result.retry_after, result.reset_at) == (retry_after, window_end)


@parametrize_limiter(WINDOW_ALGORITHMS)
def test_window_end_depends_on_algorithm(limiter, clock):
    clock.advance(45)
    limiter.hit("k", "1/m")
    assert (
        limiter.hit("k", "1/m").retry_after
        == {"fixed": 60, "aligned": 15}[limiter.engine.default_algorithm]
    )


@parametrize_all_stores
def test_hit_consumes_cost_only_when_allowed(limiter):
    results = [limiter.hit("k", "10/h", cost=cost) for cost in (8, 5, 2)]
    actual = [(result.allowed, result.remaining) for result in results]
    assert actual == [(True, 2), (False, 2), (True, 0)]


@parametrize_all_stores
def test_cost_above_limit_returns_period_as_retry_after(limiter):
    assert limiter.hit("k", "10/h", cost=11).retry_after == 3600
    assert limiter.hit("k", "10/h", cost=10**40).retry_after == 3600
    assert limiter.hit("zero", "0/m").retry_after == 60
    assert limiter.hit("k", "10/h", cost=10)


@parametrize_all_stores
def test_changed_limit_keeps_count_and_rejections_consume_nothing(limiter, clock):
    assert count_allowed(limiter, 8, "k", "10/h") == 8
    lowered_result = limiter.hit("k", "5/h")
    assert (lowered_result.allowed, lowered_result.remaining) == (False, 0)
    assert count_allowed(limiter, 9, "k", "10/h") == 2
    assert count_allowed(limiter, 9, "k", "12/h") == 2
    clock.advance(limiter.hit("k", "5/h").retry_after)
    assert limiter.hit("k", "5/h")


@parametrize_all_stores
@pytest.mark.parametrize("rate", ["5/m; 50/d", "5/d; 50/d", "50/d, 5/d"])
def test_multiple_rates_enforce_strictest_rate(limiter, rate):
    assert count_allowed(limiter, 10, "k", rate) == 5


@parametrize_all_stores
@pytest.mark.parametrize("rate", ["1/m; 5/d", "5/d; 1/m"])
def test_minute_limit_rejections_do_not_consume_daily_quota(limiter, rate):
    assert count_allowed(limiter, 10, "k", rate) == 1
    assert limiter.peek("k", "5/d").remaining == 4


@parametrize_limiter(WINDOW_ALGORITHMS)
def test_retry_after_is_maximum_of_rejecting_rates(limiter, clock):
    limiter.hit("k", "1/m; 1/1441s", algorithm="fixed")
    clock.advance(41)
    assert limiter.hit("k", "1/m; 1/1441s", algorithm="fixed").retry_after == 1400


@parametrize_all_stores
def test_peek_consumes_no_permits(limiter):
    assert [limiter.peek("k", "1/m").remaining for _ in range(2)] == [1, 1]
    limiter.hit("k", "1/m")
    assert not limiter.peek("k", "1/m")
    assert limiter.attempts("k") == 1


@parametrize_all_stores
def test_refund_applies_once_and_only_to_allowed_hit(limiter):
    first, _, rejected = (limiter.hit("k", "2/m") for _ in range(3))
    assert [limiter.refund(result) for result in (rejected, first, first)] == [False, True, False]
    assert count_allowed(limiter, 3, "k", "2/m") == 1


@parametrize_limiter(WINDOW_ALGORITHMS)
def test_refund_after_window_end_does_not_change_new_window(limiter, clock):
    limiter.hit("k", "3/m")
    clock.advance(59)
    late_result = limiter.hit("k", "3/m")
    clock.advance(2)
    limiter.hit("k", "3/m")
    limiter.refund(late_result)
    assert count_allowed(limiter, 5, "k", "3/m") == 2


@parametrize_all_stores
def test_attempts_includes_rejections_in_current_window(limiter, clock):
    assert limiter.attempts("k") == 0
    count_allowed(limiter, 5, "k", "2/m")
    limiter.hit("k", "9/m", group="other")
    assert limiter.attempts("k") == 5
    clock.advance(121)
    assert limiter.attempts("k") == 0


@parametrize_all_stores
def test_reset_clears_every_window_of_one_key(limiter):
    for key in "sms:*", "sms:1":
        limiter.hit(key, "1/m; 1/h; 1/d")
    assert [limiter.reset("sms:*"), limiter.reset("sms:*")] == [True, False]
    assert limiter.hit("sms:*", "1/m; 1/h; 1/d")
    assert not limiter.hit("sms:1", "1/d")


@parametrize_all_stores
def test_reset_tries_exact_key_before_normalized_key(limiter):
    for key in "login:alice", "login:Alice":
        limiter.hit(key, "1/m")
    limiter.reset("login:Alice")
    assert limiter.attempts("login: ALICE ") == 1
    limiter.reset("login:Alice")
    assert limiter.hit("login:alice", "1/m")


@parametrize_built_in_stores
def test_groups_have_separate_counters(limiter):
    assert [count_allowed(limiter, 2, "k", "1/m", group=group) for group in "ab"] == [1, 1]
    limiter.reset("k", group="a")
    assert [limiter.attempts("k", group=group) for group in "ab"] == [0, 2]


@parametrize_built_in_stores
def test_ban_is_not_extended_and_reset_clears_it(limiter, clock):
    for key in "expires", "reset":
        limiter.hit(key, "1/m", ban="15m")
        assert limiter.hit(key, "1/m", ban="15m").retry_after == 900
    clock.advance(899)
    assert limiter.hit("expires", "1/m", ban="15m").retry_after == 1
    limiter.reset("reset")
    assert limiter.hit("reset", "1/m", ban="15m")
    clock.advance(1)
    assert limiter.hit("expires", "1/m", ban="15m")


@parametrize_built_in_stores
def test_peek_does_not_start_ban(limiter, clock):
    limiter.hit("k", "1/m", ban="1h")
    limiter.peek("k", "1/m", ban="1h")
    clock.advance(120)
    assert limiter.hit("k", "1/m", ban="1h")


@parametrize_built_in_stores
def test_long_window_counters_are_retained_for_many_clients(limiter, clock):
    keys = [f"client:{index}" for index in range(1000)]
    assert all(limiter.attempt(key, "1/d") for key in keys)
    clock.advance(301)
    assert not any(limiter.peek(key, "1/d") for key in keys)


@parametrize_built_in_stores
def test_clearing_namespace_preserves_other_namespaces(limiter, clock):
    store = limiter.engine.store
    if isinstance(store, MemoryStore):
        other_limiter = Limiter(MemoryStore(), clock)
    else:
        other_limiter = Limiter(store, clock, "limiter:1:*")
    for namespace_limiter in limiter, other_limiter:
        namespace_limiter.hit("k", "1/m")
    run_sync(store.clear_namespace(limiter.engine.start_operation(SYNC), "limiter"))
    actual = [namespace_limiter.attempts("k") for namespace_limiter in (limiter, other_limiter)]
    assert actual == [0, 1]


@parametrize_limiter([(store, "sliding") for store in BUILT_IN_STORES])
def test_sliding_window_allows_no_double_burst(limiter, clock):
    limiter.hit("k", "10/m")
    clock.advance(59)
    assert count_allowed(limiter, 20, "k", "10/m") == 9
    clock.advance(2)
    assert count_allowed(limiter, 20, "k", "10/m") == 1
    clock.advance(57.999)
    assert count_allowed(limiter, 20, "k", "10/m") == 0
    clock.advance(0.001)
    assert count_allowed(limiter, 20, "k", "10/m") == 9


@parametrize_limiter([(store, "sliding") for store in BUILT_IN_STORES])
@pytest.mark.parametrize("limit", [1, 60])
def test_sliding_window_allows_client_at_exact_rate(limiter, clock, limit):
    for _ in range(150):
        assert limiter.hit("k", limit, 60)
        clock.advance(60 / limit)


@parametrize_built_in_stores
def test_settle_replaces_cost_once(limiter):
    results = [limiter.hit("k", "10/h", cost=3) for _ in range(3)]
    assert [limiter.settle(results[0], cost) for cost in (1, 0)] == [True, False]
    assert limiter.peek("k", "10/h").used == 7
    assert [limiter.settle(results[1], 3), limiter.refund(results[1])] == [True, False]
    limiter.settle(results[2], 20)
    next_result = limiter.hit("k", "10/h")
    assert (next_result.allowed, next_result.used, next_result.remaining) == (False, 24, 0)


@parametrize_built_in_stores
def test_excess_settled_cost_is_added_to_current_window(limiter, clock):
    overestimated, underestimated = (limiter.hit("k", "10/m", cost=5) for _ in range(2))
    clock.advance(200)
    limiter.settle(underestimated, 12)
    limiter.settle(overestimated, 0)
    assert limiter.peek("k", "10/m").used == 7


@parametrize_limiter([(store, "fixed") for store in BUILT_IN_STORES])
def test_leases_are_bounded_and_expire_after_hold(limiter, clock):
    def count_available_leases():
        with ExitStack() as stack, suppress(LimitException):
            for count in range(9):
                acquired_count = count
                stack.enter_context(limiter.slot("k", 2, hold="10m"))
        return acquired_count

    with limiter.slot("k", 2, hold="10m"):
        assert count_available_leases() == 1
    expired_lease = limiter.slot("k", 2, hold="10m")
    limiter.engine.leases.stop_renewal(*get_decisions(expired_lease.__enter__()))
    clock.advance(600)
    assert count_available_leases() == 2
    with limiter.slot("k", 2, hold="10m"):
        expired_lease.__exit__(None, None, None)
        assert count_available_leases() == 1


@parametrize_limiter([(store, "sliding") for store in BUILT_IN_STORES])
def test_monthly_rate_ignores_default_algorithm(limiter, clock):
    assert count_allowed(limiter, 5, "k", "2/month") == 2
    assert limiter.attempts("k") == 5
    clock.advance(16 * 86_400 - 2400)
    assert limiter.hit("k", "2/month").retry_after == 2400
    clock.advance(2400)
    assert count_allowed(limiter, 5, "k", "2/month") == 2


@parametrize_limiter([(store, "token_bucket") for store in BUILT_IN_STORES])
def test_token_bucket_allows_burst_then_refills(limiter, clock):
    assert count_allowed(limiter, 9, "k", "6/m", burst=3) == 3
    assert limiter.hit("k", "6/m", burst=3).retry_after == 10
    clock.advance(25)
    assert count_allowed(limiter, 9, "k", "6/m", burst=3) == 2
    clock.advance(3600)
    assert count_allowed(limiter, 9, "k", "6/m", burst=3) == 3


@parametrize_all_stores
def test_check_raises_limit_exception_with_result(limiter):
    assert limiter.check("k", 1, 60).allowed
    with pytest.raises(LimitException, match="Slow down") as exc_info:
        limiter.check("k", 1, 60, "Slow down")
    assert exc_info.value.status_code == 429
    assert exc_info.value.result.retry_after >= 60


@parametrize_all_stores
def test_async_variants_match_sync_behavior(limiter):
    async def main():
        first = await limiter.acheck("k", "1/m")
        return [
            await limiter.aattempt("k", "1/m"),
            (await limiter.apeek("k", "1/m")).allowed,
            await limiter.aattempts("k"),
            await limiter.arefund(first),
            (await limiter.ahit("k", "1/m")).allowed,
            await limiter.areset("k"),
        ]

    assert asyncio.run(main()) == [False, False, 2, True, True, True]


@parametrize_all_stores
def test_limit_is_exact_across_threads(limiter):
    assert sum(run_concurrently(lambda: count_allowed(limiter, 10, "k", "25/h"), 8)) == 25


@parametrize_limiter([("atomic", "fixed")])
def test_atomic_store_raises_for_unsupported_options(limiter):
    for options in {"algorithm": "sliding"}, {"ban": "1m"}, {"anchor": UTC}:
        with pytest.raises(ImproperlyConfigured, match="SQLiteStore is an AtomicStore"):
            limiter.hit("k", "1/m", **options)
    with pytest.raises(ImproperlyConfigured, match="group"):
        limiter.reset("k", group="a")


@parametrize_built_in_stores
def test_refund_of_hit_before_reset_has_no_effect(limiter):
    results_before_reset = [limiter.hit("k", "3/m") for _ in range(2)]
    limiter.reset("k")
    results_after_reset = [limiter.hit("k", "3/m") for _ in range(3)]
    for result in *results_before_reset, results_after_reset[1]:
        limiter.refund(result)
    assert count_allowed(limiter, 3, "k", "3/m") == 1


@parametrize_limiter([(store, "token_bucket") for store in BUILT_IN_STORES])
def test_rejected_hit_does_not_change_refill_rate(limiter, clock):
    assert count_allowed(limiter, 60, "k", "60/m") == 60
    assert not limiter.hit("k", "1/m")
    clock.advance(10)
    assert count_allowed(limiter, 20, "k", "60/m") == 10


@parametrize_limiter([*ROLLING_ALGORITHMS, *((store, "fixed") for store in BUILT_IN_STORES)])
@pytest.mark.parametrize("initial_count", [2, 5])
def test_wait_does_not_exceed_the_period_after_the_clock_steps_back(limiter, clock, initial_count):
    count_allowed(limiter, initial_count, "k", "5/s")
    clock.advance(-3600)
    assert count_allowed(limiter, 9, "k", "5/s") == 5 - initial_count
    assert limiter.hit("k", "5/s").wait_seconds <= 1
    clock.advance(1)
    assert count_allowed(limiter, 9, "k", "5/s") == 5


@parametrize_built_in_stores
@pytest.mark.parametrize("ban", [["15m", "1h", "1d"], "15m, 1h; 1d"])
def test_bans_escalate_until_a_reset_or_the_last_duration_without_one(limiter, clock, ban):
    def exceed_limit(idle_seconds):
        clock.advance(idle_seconds)
        *_, result = (limiter.hit("k", "999/d; 2/m", ban=ban) for _ in range(4))
        clock.advance(result.retry_after)
        return result.retry_after

    waits = [exceed_limit(idle_seconds) for idle_seconds in (0, 86_399, 0, 0, 86_400, 0)]
    assert waits == [900, 3600, 86_400, 86_400, 900, 3600]
    limiter.reset("k")
    assert exceed_limit(0) == 900
