"""Carries the count of a limit from the default store to the database, when it moves there."""

from django_ratelimiter.core.caching import GenerationalCache
from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.core.keys import get_hashed_key
from django_ratelimiter.core.types import (
    Algorithm,
    CounterId,
    CounterUsage,
    PermitRequest,
    PreparedBatch,
)
from django_ratelimiter.engine.circuit_breaker import CircuitBreaker
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore

#: During a deployment old workers still count in the default store, so it is read again.
_CHECK_INTERVAL_MS = 60_000


class CarryOver:
    """The source is left to expire. The database remembers how much of it has been imported."""

    def __init__(self, store: BaseStore, circuit_breaker: CircuitBreaker, max_size: int) -> None:
        self._store, self._circuit_breaker = store, circuit_breaker
        self._check_times_ms = GenerationalCache[CounterId, int](max_size)

    async def import_counters(self, operation: Operation, batch: PreparedBatch) -> None:
        """Import the counters of `batch` that are due. After a failure they stay due."""
        for request in batch.requests:
            checked_at_ms = self._check_times_ms[request.counter_id] or 0
            is_due = abs(operation.now_ms - checked_at_ms) >= _CHECK_INTERVAL_MS
            if is_due and await self._import_counter(operation, request):
                self._check_times_ms.add_entry(request.counter_id, operation.now_ms)

    async def _import_counter(self, operation: Operation, target: PermitRequest) -> bool:
        """Return False if either store is down."""
        source, breaker = target._replace(key=get_hashed_key(target.key)), self._circuit_breaker
        source_store = self._store.select_store(source.key)
        is_lease = target.spec.algorithm is Algorithm.CONCURRENT
        if is_lease or source.key == target.key or not source_store.supports_replay:
            return True
        if breaker.is_open(operation, source.key) or breaker.is_open(operation, target.key):
            return False
        current_key = source.key
        try:
            usages = await _read_source(source_store, operation, source)
            current_key = target.key
            for usage in usages:
                await self._store.import_usage(operation, target, usage)
        except StoreError as error:
            await breaker.record_failure(operation, current_key, error)
            return False
        return True


async def _read_source(
    store: BaseStore, operation: Operation, source: PermitRequest
) -> list[CounterUsage]:
    """Nearly always there is no usage, which a peek finds in one round trip."""
    decision = await store.peek_permits(operation, PreparedBatch((source,)))
    if not decision.statuses[0].used:
        return []
    return await store.read_usage(operation, source.key, [source.spec])
