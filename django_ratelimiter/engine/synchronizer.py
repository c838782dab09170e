"""Keeps this process's controls fresh, and sends its statistics."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from time import monotonic

from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.core.logging import ThrottledLogger
from django_ratelimiter.core.types import CounterId
from django_ratelimiter.engine.circuit_breaker import CircuitBreaker
from django_ratelimiter.engine.controls import ActiveControls
from django_ratelimiter.engine.reset_log import ResetLog
from django_ratelimiter.engine.statistics import StatisticsCollector
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore

SYNC_INTERVAL_MS = 1000


class _SharedFetch(Future[bool]):
    """A fetch in progress. Its result is False if the store failed."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # so that a waiter cannot cancel it
        self.thread_id = threading.get_ident()


class Synchronizer:
    """With a store that `supports_background_sync`, a request waits only if the thread is late.

    Args:
        on_reset: Receives each counter that any process has reset.
    """

    def __init__(
        self,
        store: BaseStore,
        controls: ActiveControls,
        reset_log: ResetLog,
        statistics: StatisticsCollector,
        circuit_breaker: CircuitBreaker,
        on_reset: Callable[[Operation, CounterId], None],
    ) -> None:
        self._store, self._controls, self._reset_log = store, controls, reset_log
        self._statistics, self._circuit_breaker = statistics, circuit_breaker
        self._on_reset = on_reset
        self._fetched_at_ms = 0  # or when a fetch last failed
        self._has_failed = False
        self._fetches: dict[None, _SharedFetch] = {}  # `setdefault` selects only one
        self._logger = ThrottledLogger(max_records=1)

    def get_fresh_range(self, now_ms: int) -> range:
        """Return the times, for up to a second from `now_ms`, at which the controls are fresh."""
        stale_at_ms = self._fetched_at_ms + self._store.controls_ttl_ms
        end_ms = min(now_ms + SYNC_INTERVAL_MS, stale_at_ms, self._controls.next_expiry_ms)
        return range(now_ms - SYNC_INTERVAL_MS, int(end_ms))

    def is_stale(self, now_ms: int) -> bool:
        return abs(now_ms - self._fetched_at_ms) >= self._store.controls_ttl_ms

    def is_due(self, now_ms: int) -> bool:
        return abs(now_ms - self._fetched_at_ms) >= SYNC_INTERVAL_MS

    async def wait_for_controls(self, operation: Operation) -> bool:
        """Fetch stale controls, or wait for a fetch in progress. Return False if that failed."""
        max_wait_seconds = 2 * self._store.timeout_seconds  # a fetch can take two round trips
        while (fetch := self._fetches.get(None)) and self.is_stale(operation.now_ms):
            await operation.executor.call_variant(
                _wait_for_fetch, _await_fetch, fetch, max_wait_seconds
            )
            if not fetch.done():
                break
            if not fetch.result():
                return False
        return not self.is_stale(operation.now_ms) or await self.fetch_controls(operation)

    async def fetch_controls(self, operation: Operation) -> bool:
        """Fetch and apply the controls and the resets. Return False if the store failed."""
        fetch, is_successful = _SharedFetch(), True
        is_shared = self._fetches.setdefault(None, fetch) is fetch
        try:
            is_successful = await self._read_store(operation)
            elapsed_ms = 0 if is_successful else round((monotonic() - operation.started_at) * 1000)
            self._controls.apply_controls(operation.now_ms)
            self._fetched_at_ms, self._has_failed = operation.now_ms + elapsed_ms, not is_successful
        finally:  # after a cancellation the controls are still stale, so a waiter fetches them
            if is_shared:
                del self._fetches[None]
            fetch.set_result(is_successful)
        return is_successful

    async def send_statistics(self, operation: Operation) -> None:
        """Send the counts since the last call. During an outage, discard them."""
        updates = self._statistics.drain_updates(operation.now_ms)
        if updates and self._accepts_writes():
            with suppress(StoreError):  # a fetch or a request logs a lasting failure
                await self._store.update_sorted_sets(operation, updates)

    async def send_updates(self, operation: Operation) -> None:
        """Send the statistics, and clean up the controls. This follows a fetch."""
        await self.send_statistics(operation.restart_timeout())
        repository = self._controls.repository
        is_needed = self._controls.has_expired_controls or repository.needs_clean_up()
        if is_needed and self._accepts_writes():
            with suppress(StoreError):
                await repository.clean_up(operation.restart_timeout())

    def _accepts_writes(self) -> bool:
        circuit = self._circuit_breaker.find_circuit(self._controls.repository.version_key)
        return circuit is None and not self._has_failed

    async def _read_store(self, operation: Operation) -> bool:
        repository, reset_log = self._controls.repository, self._reset_log
        circuit = self._circuit_breaker.find_circuit(repository.version_key)
        if circuit and circuit.is_open(operation) and not circuit.serves_reads:
            return False
        try:
            (version,) = await repository.fetch_controls(operation, [reset_log.version_read])
            for counter_id in await reset_log.fetch_new_counters(
                operation.restart_timeout(), version
            ):
                self._on_reset(operation, counter_id)
        except StoreError as error:
            self._logger.log(logging.WARNING, "The controls were not fetched. %s", str(error))
            return False
        return True


def _wait_for_fetch(fetch: _SharedFetch, timeout_seconds: float) -> None:
    if fetch.thread_id != threading.get_ident():  # otherwise a task of this thread is fetching
        wait([fetch], timeout_seconds)


async def _await_fetch(fetch: _SharedFetch, timeout_seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.wrap_future(fetch), timeout_seconds)
