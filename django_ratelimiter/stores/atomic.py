"""The public interface for custom stores, and its adapter to the internal interface."""

from collections.abc import Hashable, Sequence
from functools import partial
from math import ceil
from typing import Protocol, runtime_checkable

from django_ratelimiter.core.errors import ConfigurationError, wrap_store_errors
from django_ratelimiter.core.types import (
    Adjustment,
    AdjustmentId,
    Algorithm,
    CounterSpec,
    CounterStatus,
    CounterUsage,
    Decision,
    DecisionSource,
    PermitRequest,
    PreparedBatch,
    ceil_seconds,
)
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore, CounterFilter
from django_ratelimiter.stores.sorted_sets import SortedSet, SortedSetUpdate


@runtime_checkable
class AtomicStore(Protocol):
    """Three methods that provide `fixed` windows on any client or database.

    Keys are already hashed. Any exception from a method is treated as an outage.
    """

    def increment(self, key: str, counter: str, seconds: int, amount: int) -> tuple[int, float]:
        """Atomically add `amount` to the counter named `counter` of `key`.

        A missing or expired counter starts at 0, with a TTL of `seconds`. A negative `amount` is a
        refund, and 0 only reads. Return the new count and the remaining TTL in seconds.
        """

    def attempts(self, key: str) -> int:
        """Return the highest count among the unexpired counters of `key`, or 0."""

    def reset(self, key: str) -> object:
        """Delete every counter of `key`. The return value is ignored."""


def adapt_store(store: object) -> BaseStore:
    """Return `store` as a `BaseStore`. Raise `TypeError` if it implements neither interface."""
    if isinstance(store, BaseStore):
        return store
    if isinstance(store, AtomicStore):
        return AtomicStoreAdapter(store)
    raise TypeError(
        f"{type(store).__name__} is not a store. Use RedisStore(client), CacheStore(cache), or an "
        "object with the methods of AtomicStore: increment, attempts and reset."
    )


class AtomicStoreAdapter(BaseStore):
    """Handles one request in each call. It increments first, so a race errs towards rejecting."""

    supports_adjustment_ids = False
    supports_atomic_batches = False
    supports_replay = False
    supports_reservations = False
    supports_soft_limits = False
    supports_sorted_sets = False

    def __init__(self, store: AtomicStore) -> None:
        self._store, self._increment = store, wrap_store_errors(store.increment)

    @property
    def name(self) -> str:
        return type(self._store).__name__

    def validate_spec(self, spec: CounterSpec) -> None:
        if spec.algorithm is Algorithm.CALENDAR:
            raise build_unsupported_error(self.name, "a monthly period or an anchor")
        if spec.algorithm is Algorithm.CONCURRENT:
            raise build_unsupported_error(self.name, "concurrency limits")
        if spec.algorithm is not Algorithm.FIXED:
            raise build_unsupported_error(self.name, f'algorithm="{spec.algorithm}"')
        if spec.ban_ms:
            raise build_unsupported_error(self.name, "bans")
        if spec.is_soft or spec.thresholds:
            raise build_unsupported_error(self.name, "`soft` and `thresholds`")

    def get_partition(self, request: PermitRequest) -> Hashable:
        return request

    async def acquire_permits(self, operation: Operation, batch: PreparedBatch) -> Decision:
        return await operation.executor.call_blocking(self._decide, batch, operation.now_ms, False)

    async def peek_permits(self, operation: Operation, batch: PreparedBatch) -> Decision:
        return await operation.executor.call_blocking(self._decide, batch, operation.now_ms, True)

    async def adjust_permits(
        self,
        operation: Operation,
        adjustments: Sequence[Adjustment],
        adjustment_id: AdjustmentId | None,
    ) -> bool:
        ((status, amount, _),) = adjustments
        if amount > 0:
            raise build_unsupported_error(self.name, "settling a hit at a higher cost")
        if operation.now_ms < status.window_id:
            # One extra second, because a store with whole-second TTLs may round either way.
            max_ttl_seconds = (status.window_id - operation.now_ms) / 1000 + 1
            await operation.executor.call_blocking(
                self._undo_increment, status.permit_request, -amount, max_ttl_seconds
            )
        return True

    async def import_usage(
        self, operation: Operation, target: PermitRequest, usage: CounterUsage
    ) -> None:
        await operation.executor.call_blocking(self._import_usage, target, usage)

    async def read_usage(
        self, operation: Operation, key: str, counter_filter: CounterFilter = ""
    ) -> list[CounterUsage]:
        return await operation.executor.call_blocking(self._scan_key, key, counter_filter, False)

    async def reset_counters(
        self, operation: Operation, key: str, counter_filter: CounterFilter = ""
    ) -> list[CounterUsage]:
        return await operation.executor.call_blocking(self._scan_key, key, counter_filter, True)

    async def clear_namespace(self, operation: Operation, namespace: str) -> None:
        raise build_unsupported_error(self.name, "clearing a whole namespace")

    async def update_sorted_sets(
        self, operation: Operation, updates: Sequence[SortedSetUpdate]
    ) -> list[SortedSet]:
        return [{} for _ in updates]

    def _decide(self, batch: PreparedBatch, now_ms: int, is_peek: bool) -> Decision:
        (request,) = batch.requests
        spec, cost = request.spec, request.cost
        self.validate_spec(spec)
        amount = cost if cost <= spec.limit and not is_peek else 0
        used, ttl_seconds = self._add_amount(request, amount)
        ttl_ms, retry_after_ms = max(round(ttl_seconds * 1000), 1), 0
        if used - amount + cost > spec.limit:
            used -= amount
            retry_after_ms = ttl_ms if cost <= spec.limit else spec.period.duration_ms
            if amount:
                self._undo_increment(request, amount, ttl_seconds)
            if not is_peek:
                self._record_rejection(request, used, ceil(ttl_seconds))
        remaining, window_end_ms = max(spec.limit - used, 0), now_ms + ttl_ms
        status = CounterStatus(
            request, DecisionSource.STORE, retry_after_ms, used, remaining, ttl_ms, window_end_ms
        )
        return Decision(batch, [status], not (is_peek or retry_after_ms), now_ms, {})

    def _record_rejection(self, request: PermitRequest, used: int, ttl_seconds: int) -> None:
        """Count the attempt in a second counter, which `AtomicStore.attempts` finds is highest."""
        name = _get_attempts_name(request.spec)
        increment = partial(self._increment, request.key, name, ttl_seconds or 1)
        count, _ = increment(request.cost)
        if count == request.cost and used:  # the first rejection: include the allowed hits
            increment(used)

    def _undo_increment(self, request: PermitRequest, amount: int, max_ttl_seconds: float) -> None:
        count, ttl_seconds = self._add_amount(request, -amount)
        if ttl_seconds > max_ttl_seconds + 0.001:  # a new window, which never had this amount
            self._add_amount(request, amount)
        elif count < 0:
            self._add_amount(request, min(-count, amount))

    def _import_usage(self, target: PermitRequest, usage: CounterUsage) -> None:
        name, ttl_seconds = target.spec.name, ceil_seconds(usage.ttl_ms) or 1
        import_count, _ = self._increment(target.key, f"{name}:imported", ttl_seconds, 1)
        if import_count == 1:
            self._increment(target.key, name, ttl_seconds, usage.used)

    def _scan_key(
        self, key: str, counter_filter: CounterFilter, should_reset: bool
    ) -> list[CounterUsage]:
        if not isinstance(counter_filter, str):
            return self._scan_counters(key, counter_filter, should_reset)
        if counter_filter:
            raise build_unsupported_error(self.name, "selecting one group of a key")
        attempt_count = wrap_store_errors(self._store.attempts)(key)
        if should_reset:
            wrap_store_errors(self._store.reset)(key)
        return [CounterUsage("", attempt_count, 0, 0, 0)] if attempt_count else []

    def _scan_counters(
        self, key: str, specs: Sequence[CounterSpec], should_reset: bool
    ) -> list[CounterUsage]:
        usages = []
        for spec in specs:
            period_seconds = ceil_seconds(spec.period.duration_ms)
            for name in spec.name, _get_attempts_name(spec):
                count, ttl_seconds = self._increment(key, name, period_seconds, 0)
                if count > 0:
                    usages.append(CounterUsage(spec.name, count, 0, round(ttl_seconds * 1000), 0))
                    if should_reset:
                        self._increment(key, name, period_seconds, -count)
        return usages

    def _add_amount(self, request: PermitRequest, amount: int) -> tuple[int, float]:
        period_seconds = ceil_seconds(request.spec.period.duration_ms)
        return self._increment(request.key, request.spec.name, period_seconds, amount)


def build_unsupported_error(store_name: str, feature: str) -> ConfigurationError:
    return ConfigurationError(
        f"{store_name} is an AtomicStore, which does not support {feature}. Use RedisStore or the "
        "database store."
    )


def _get_attempts_name(spec: CounterSpec) -> str:
    return f"{spec.name}:attempts"
