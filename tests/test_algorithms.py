"""Random operation sequences, run on the Python and Lua implementation of each algorithm."""

import random
from zoneinfo import ZoneInfo

import pytest

from django_ratelimiter import Limiter
from django_ratelimiter.core.result import get_decisions
from django_ratelimiter.core.types import Adjustment
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.stores.memory import MemoryStore
from tests.helpers import create_frozen_store

pytestmark = pytest.mark.parametrize("algorithm", ["fixed", "aligned", "sliding", "token_bucket"])


@pytest.fixture
def limiters(server, clock, algorithm):
    stores = MemoryStore(), create_frozen_store(server.client)
    return [Limiter(store, clock, algorithm=algorithm, on_outage="deny") for store in stores]


def assert_results_equal(results):
    python_result, lua_result = results
    assert python_result == lua_result
    return python_result


@pytest.mark.parametrize("scale", [1, 10**12 + 7])
def test_python_and_lua_return_equal_results_for_random_operations(
    limiters, clock, algorithm, scale
):
    for seed in range(40):
        rng, key, hit_results = random.Random(seed), f"k{seed}", []
        period = rng.choice([60, 97, 86_400, 30 * 86_400])
        options = {"ban": rng.choice([None, None, 45, period * 2])} | {
            "aligned": {"anchor": rng.choice([None, ZoneInfo("Europe/Berlin")])},
            "token_bucket": {"burst": rng.choice([None, 2 * scale, 30 * scale])},
        }.get(algorithm, {})
        limits = [rng.randint(0, 12) * scale for _ in range(2)]
        extra_rate = rng.choice(["", f";{9 * scale}/h"])
        for _ in range(80):
            rate = f"{limits[rng.random() < 0.1]}/{period}s{extra_rate}"
            cost = rng.randint(1, rng.choice([1, 1, 5]) * scale)
            match rng.choices(
                ["hit", "peek", "wait", "refund", "settle", "reset"], [12, 2, 5, 2, 1, 0.2]
            )[0]:
                case "hit":
                    hit_results.append(
                        [limiter.hit(key, rate, cost=cost, **options) for limiter in limiters]
                    )
                    assert_results_equal(hit_results[-1])
                case "peek":
                    assert_results_equal(
                        [limiter.peek(key, rate, cost=cost, **options) for limiter in limiters]
                    )
                case "wait":
                    clock.advance(
                        period * rng.choice([0.01, 0.3, 1, 2.5]) * rng.choice([1, rng.random()])
                    )
                case "refund" if hit_results:
                    assert_results_equal(
                        map(Limiter.refund, limiters, rng.choice(hit_results), strict=True)
                    )
                case "settle" if hit_results:
                    assert_results_equal(
                        map(
                            Limiter.settle,
                            limiters,
                            rng.choice(hit_results),
                            [cost] * 2,
                            strict=True,
                        )
                    )
                case "reset":
                    assert_results_equal([limiter.reset(key) for limiter in limiters])
            assert_results_equal([limiter.attempts(key) for limiter in limiters])


def test_allowed_cost_never_exceeds_algorithm_bound(limiters, clock, algorithm):
    for seed in range(20):
        rng, allowed_at_ms = random.Random(seed), []
        limit, period = rng.randint(2, 12), 60_000
        for _ in range(120):
            clock.advance(rng.expovariate(limit / 20))
            cost = rng.randint(1, 2)
            if assert_results_equal(
                [limiter.hit(f"k{seed}", limit, 60, cost=cost) for limiter in limiters]
            ):
                allowed_at_ms += [clock.milliseconds] * cost
        assert len(allowed_at_ms) >= limit
        if algorithm == "token_bucket":
            for start_index, start_ms in enumerate(allowed_at_ms):
                for count, end_ms in enumerate(allowed_at_ms[start_index:], 1):
                    assert count <= limit + (end_ms - start_ms) * limit / period
            continue
        if algorithm == "sliding":
            assert all(
                later - earlier >= period
                for earlier, later in zip(allowed_at_ms, allowed_at_ms[limit:], strict=False)
            )
            continue
        window_end_ms, count = 0, 0
        for now_ms in allowed_at_ms:
            if now_ms >= window_end_ms:
                window_start_ms = now_ms - now_ms % period if algorithm == "aligned" else now_ms
                window_end_ms, count = window_start_ms + period, 0
            count += 1
            assert count <= limit


def test_hit_is_rejected_before_retry_after_and_allowed_at_retry_after(limiters, clock):
    rejection_count = 0
    for seed in range(30):
        rng, key = random.Random(seed), f"k{seed}"
        rate = f"{rng.randint(3, 9)}/m; {rng.randint(5, 30)}/{rng.randint(2, 9)}m"
        options = {"ban": rng.choice([None, 20, 600])}
        for _ in range(50):
            clock.advance(rng.random() * 3)
            options["cost"] = rng.randint(1, 3)
            if retry_after := assert_results_equal(
                [limiter.hit(key, rate, **options) for limiter in limiters]
            ).retry_after:
                rejection_count += 1
                clock.advance(partial_delay := rng.randrange(retry_after))
                assert not assert_results_equal(
                    [limiter.hit(key, rate, **options) for limiter in limiters]
                )
                clock.advance(retry_after - partial_delay)
                assert assert_results_equal(
                    [limiter.hit(key, rate, **options) for limiter in limiters]
                )
    assert rejection_count > 100


def test_python_and_lua_replay_usage_equally(limiters, clock, algorithm):
    for seed in range(30):
        rng, key = random.Random(seed), f"k{seed}"
        rate = f"{rng.choice([9, 500])}/m"
        for _ in range(40):
            clock.advance(rng.choice([0, 0.4, 3, 25, -5 if algorithm != "aligned" else 1]))
            results = [limiter.hit(key, rate) for limiter in limiters]
            assert_results_equal(results)
            amount, ttl_ms = rng.choice([-7, -1, 1, 4]), rng.randint(1, 60_000)
            for limiter, result in zip(limiters, results, strict=True):
                (status,) = get_decisions(result)[0].statuses
                operation = limiter.engine.start_operation(SYNC)
                adjustments = [Adjustment(status, amount, operation.now_ms + ttl_ms)]
                run_sync(limiter.engine.store.adjust_permits(operation, adjustments, None))
            assert_results_equal([limiter.peek(key, rate) for limiter in limiters])
