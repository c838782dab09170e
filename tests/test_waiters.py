"""Concurrent callers of `acquire`, which sleep in real time."""

import asyncio
import time

import pytest

from django_ratelimiter import limiter, signals
from tests.databases import DATABASE_NAMES
from tests.helpers import build_redis_alias


@pytest.fixture(params=["redis", *DATABASE_NAMES])
def count_store_calls(request, settings, server, monkeypatch):
    """Configure a store with the system's clock. Return a function that counts its acquisitions."""
    settings.CACHES = settings.CACHES | {"limiter": build_redis_alias(server.url)}
    settings.LIMITER = {"timeout": 5, "on_outage": "deny"}
    if request.param == "redis":
        initial_count = server.count_calls("evalsha", "eval")
        return lambda: server.count_calls("evalsha", "eval") - initial_count
    database = request.getfixturevalue("create_database")(request.param)
    request.getfixturevalue("install_database")(database)
    settings.LIMITER |= {"store": "database"}
    store, calls = limiter.engine.store, []
    run_transaction = store.run_transaction
    monkeypatch.setattr(
        store, "run_transaction", lambda *args: calls.append(args) or run_transaction(*args)
    )
    return lambda: len(calls)


def test_500_waiters_make_up_to_1500_calls_and_no_rejection(count_store_calls):
    async def wait_for_permits():
        return await asyncio.gather(*(limiter.aacquire("k", "100/s") for _ in range(500)))

    def record_rejection(**arguments):
        rejections.append(arguments)

    rejections, started_at = [], time.monotonic()
    signals.limit_exceeded.connect(record_rejection)
    assert all(asyncio.run(wait_for_permits()))
    assert time.monotonic() - started_at >= 4
    assert count_store_calls() <= 1500
    assert rejections == []


def test_large_request_is_served_among_small_ones(count_store_calls):
    async def send_small_calls():
        while True:
            await limiter.aacquire("k", "20/s")
            await asyncio.sleep(1 / 13)

    async def acquire_large_cost():
        small_calls = asyncio.create_task(send_small_calls())
        await asyncio.sleep(1)
        result = await limiter.aacquire("k", "20/s", cost=10, timeout=1.2)
        small_calls.cancel()
        return result

    assert asyncio.run(acquire_large_cost())


@pytest.mark.parametrize("yield_count", [1, 2, 1000])
def test_cancelled_waiters_free_their_reservations(count_store_calls, yield_count):
    async def cancel_waiters():
        tasks = [asyncio.create_task(limiter.aacquire("k", "1/h")) for _ in range(20)]
        for _ in range(yield_count):
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    assert limiter.acquire("k", "1/h")
    asyncio.run(cancel_waiters())
    assert round(limiter.reserve("k", "1/h").delay_seconds, -2) == 3600


def test_waiters_on_a_busy_event_loop_all_start(count_store_calls):
    async def block_event_loop():
        while True:
            time.sleep(0.01)
            await asyncio.sleep(0)

    async def wait_for_permits():
        blocker, options = (
            asyncio.create_task(block_event_loop()),
            {"algorithm": "token_bucket", "burst": 1},
        )
        results = await asyncio.gather(
            *(limiter.aacquire("k", "50/s", timeout=15, **options) for _ in range(80))
        )
        blocker.cancel()
        return results

    assert all(asyncio.run(wait_for_permits()))
