"""Waiting for permits: a reservation, and then a check when it is used.

A waiter can wake late, or into a pause. So each limit has a second counter, of the times at
which its reservations are really used. A waiter that this rejects makes a new reservation.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from random import randint
from time import monotonic

from django_ratelimiter.core.rates import MAX_DURATION_MS
from django_ratelimiter.core.specs import PAUSE_SPEC, build_start_spec
from django_ratelimiter.core.types import Algorithm, Decision, PermitRequest, PreparedBatch
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.executors import Executor

type Requests = tuple[PermitRequest, ...]

#: A start whose sleep was longer than this checks for a pause again.
SHORT_DELAY_MS = 100
#: A start whose sleep overruns by more than this is decided again: the process was suspended.
_MAX_OVERSLEEP_SECONDS = 0.25
_MIN_POLL_INTERVAL_MS, _MAX_POLL_INTERVAL_MS = 10, 250


async def reserve_permits(
    executor: Executor,
    engine: Engine,
    requests: Requests,
    max_delay_ms: int = MAX_DURATION_MS,
    min_delay_ms: int = 0,
) -> Decision:
    """Reserve the earliest time for `requests`. A cancelled caller reserves nothing."""
    cache_key = requests, min_delay_ms, max_delay_ms
    batch = engine.batches[cache_key] or engine.batches.add_entry(
        cache_key, PreparedBatch(requests, delay_range_ms=range(min_delay_ms, max_delay_ms + 1))
    )
    operation = engine.start_operation(executor)
    return await engine.refund_on_cancellation(operation, engine.reserve_permits(operation, batch))


async def confirm_start(
    executor: Executor, engine: Engine, requests: Requests, max_delay_ms: int
) -> Decision:
    """Decide whether work whose reservation of `requests` is due may start.

    Sleep for up to `max_delay_ms` behind others that started late.
    """
    key = requests[0].key
    start_requests = tuple(
        request._replace(spec=build_start_spec(request.spec))
        for request in requests
        if request.spec.algorithm is not Algorithm.CALENDAR
    )
    if not (start_requests and engine.store.select_store(key).supports_reservations):
        return await _peek_pause(executor, engine, key)
    decision = await reserve_permits(executor, engine, start_requests, max_delay_ms)
    due_at = monotonic() + decision.delay_ms / 1000
    await _sleep_until_due(executor, engine, decision)
    if decision.delay_ms and monotonic() - due_at > _MAX_OVERSLEEP_SECONDS:
        await _cancel_reservation(executor, engine, decision)
        return await reserve_permits(executor, engine, start_requests, 0)
    if decision.delay_ms > SHORT_DELAY_MS:
        pause = await _peek_pause(executor, engine, key)
        if pause.retry_after_ms:
            await _cancel_reservation(executor, engine, decision)
            return pause
    return decision


async def wait_for_permits(
    executor: Executor, engine: Engine, requests: Requests, timeout_ms: int
) -> Sequence[Decision]:
    """Sleep until `requests` may be used. Return the reservation and any start, or a rejection."""
    timer, min_delay_ms, remaining_ms = _Timer(executor, engine.clock, timeout_ms), 0, timeout_ms
    period_ms = min(request.spec.period.duration_ms for request in requests)
    is_possible = all(request.fits_capacity for request in requests)
    while True:
        reservation = await reserve_permits(executor, engine, requests, remaining_ms, min_delay_ms)
        if wait_ms := reservation.retry_after_ms:
            if wait_ms > remaining_ms or not is_possible:
                return [reservation]
            await timer.sleep(wait_ms)  # for a later window, or for the end of an outage
            min_delay_ms = 0
        else:
            await _sleep_until_due(executor, engine, reservation)
            timer.slept_ms += reservation.delay_ms
            max_delay_ms = min(max(timer.get_remaining_ms(), SHORT_DELAY_MS), timeout_ms, period_ms)
            start = await _start_reservation(executor, engine, requests, reservation, max_delay_ms)
            if not start.retry_after_ms:
                return [start, reservation] if start.is_acquired else [reservation]
            min_delay_ms = start.retry_after_ms
        remaining_ms = timer.get_remaining_ms()


async def wait_for_lease(
    executor: Executor, engine: Engine, request: PermitRequest, timeout_ms: int
) -> Decision:
    """Poll for a lease, since no release has a known time. A peek counts as no rejection."""
    timer, interval_ms = _Timer(executor, engine.clock, timeout_ms), _MIN_POLL_INTERVAL_MS
    while timeout_ms and request.fits_capacity and (remaining_ms := timer.get_remaining_ms()):
        batch = engine.prepare_batch((request,))
        if not (await engine.peek_permits(engine.start_operation(executor), batch)).retry_after_ms:
            decision = await engine.acquire_leases(engine.start_operation(executor), (request,))
            if not decision.retry_after_ms:
                return decision
        await timer.sleep(min(randint(interval_ms // 2, interval_ms), remaining_ms))
        interval_ms = min(2 * interval_ms, _MAX_POLL_INTERVAL_MS)
    return await engine.acquire_leases(engine.start_operation(executor), (request,))


class _Timer:
    """Measures a timeout in real time, and in the sleeps on a frozen `clock`."""

    def __init__(self, executor: Executor, clock: Callable[[], float], timeout_ms: int) -> None:
        self._executor, self._clock, self._timeout_ms = executor, clock, timeout_ms
        self._started_at, self.slept_ms = monotonic(), 0

    def get_remaining_ms(self) -> int:
        elapsed_ms = max(round((monotonic() - self._started_at) * 1000), self.slept_ms)
        return max(self._timeout_ms - elapsed_ms, 0)

    async def sleep(self, duration_ms: int) -> None:
        self.slept_ms += duration_ms
        await sleep_on_clock(self._executor, self._clock, duration_ms / 1000)


async def sleep_on_clock(executor: Executor, clock: Callable[[], float], seconds: float) -> None:
    """Sleep, or call the `sleep` method that a frozen `clock` has."""
    if sleep := getattr(clock, "sleep", None):
        sleep(seconds)
    else:
        await executor.call_variant(time.sleep, asyncio.sleep, seconds)


async def _start_reservation(
    executor: Executor, engine: Engine, requests: Requests, reservation: Decision, max_delay_ms: int
) -> Decision:
    """Return the decision of `confirm_start`. Cancel `reservation` unless that allows it."""
    start = None
    try:
        start = await confirm_start(executor, engine, requests, max_delay_ms)
    finally:
        if start is None or start.retry_after_ms:
            await _cancel_reservation(executor, engine, reservation)
    return start


async def _sleep_until_due(executor: Executor, engine: Engine, reservation: Decision) -> None:
    try:
        if reservation.delay_ms:
            seconds = reservation.delay_ms / 1000
            if hasattr(engine.clock, "sleep"):  # a concurrent waiter may have advanced this clock
                seconds = max(reservation.decided_at_ms - round(engine.clock() * 1000), 0) / 1000
            await sleep_on_clock(executor, engine.clock, seconds)
    except BaseException:
        await _cancel_reservation(executor, engine, reservation)
        raise


async def _peek_pause(executor: Executor, engine: Engine, key: str) -> Decision:
    batch = engine.prepare_batch((PermitRequest(key, PAUSE_SPEC, 1),))
    return await engine.peek_permits(engine.start_operation(executor), batch)


async def _cancel_reservation(executor: Executor, engine: Engine, reservation: Decision) -> None:
    await engine.settle_permits(engine.start_operation(executor), [reservation], 0)
