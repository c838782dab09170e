"""What the store has yet to record: adjustments that failed, and usage from an outage."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from math import inf
from operator import attrgetter
from secrets import token_hex
from threading import RLock

from django_ratelimiter.core.errors import ConfigurationError, StoreError
from django_ratelimiter.core.logging import ThrottledLogger, logger
from django_ratelimiter.core.rates import DAY_MS
from django_ratelimiter.core.types import (
    Adjustment,
    AdjustmentId,
    Algorithm,
    CounterId,
    PermitRequest,
)
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore

MAX_ADJUSTMENTS_PER_CALL = 100
ADJUSTMENT_ID_TTL_MS = 300_000
#: A call that may have run is retried until this long before the store forgets its id.
_RETRY_MARGIN_MS = 60_000
#: The usage of a closed calendar window is replayed into a store's history for this long.
_HISTORY_REPLAY_MS = DAY_MS


@dataclass(slots=True, eq=False)
class AdjustmentCall:
    """Adjustments of one partition. The store applies them once, however often they are sent."""

    adjustments: Sequence[Adjustment]
    expires_at_ms: int  # from then on, none of them has any effect
    id: AdjustmentId | None  # releases need none
    retry_until_ms: float = inf

    @property
    def routing_key(self) -> str:
        return self.adjustments[0].status.permit_request.key


def generate_call_id() -> AdjustmentId:
    return AdjustmentId(token_hex(8), ADJUSTMENT_ID_TTL_MS)


class ReplayQueue:
    """Holds up to `max_size` calls, and the usage of up to `max_size` counters."""

    def __init__(self, store: BaseStore, max_size: int, lock: RLock) -> None:
        self._store, self._max_size, self._lock = store, max_size, lock
        self._calls: dict[AdjustmentCall, None] = {}  # an ordered set
        #: For each counter, the net amount of each expiry.
        self._usages: dict[CounterId, dict[int, Adjustment]] = {}
        self._logger = ThrottledLogger(max_records=6)
        self._dropped_permit_count = 0

    def has_pending_work(self) -> bool:
        return bool(self._calls or self._usages)

    def has_unlogged_losses(self) -> bool:
        return self._dropped_permit_count > 0

    async def send_call(self, operation: Operation, call: AdjustmentCall) -> bool:
        """Send `call`. If that fails or is interrupted, keep it for a retry, and re-raise.

        Return False if the store has applied its id before.
        """
        now_ms, is_first = operation.now_ms, True
        adjustments = self._filter_unexpired(call.adjustments, now_ms)
        try:
            if now_ms >= call.retry_until_ms:
                self._record_loss(adjustments)
            elif adjustments:
                is_first = await self._store.adjust_permits(operation, adjustments, call.id)
        except ConfigurationError:  # a retry would fail too
            self._calls.pop(call, None)
            raise
        except BaseException as error:
            if call.id and (not isinstance(error, StoreError) or error.may_have_run):
                can_retry = self._store.select_store(call.routing_key).supports_adjustment_ids
                retry_ms = call.id.ttl_ms - _RETRY_MARGIN_MS if can_retry else 0
                call.retry_until_ms = min(call.retry_until_ms, now_ms + retry_ms)
            self.enqueue_call(call)
            raise
        self._calls.pop(call, None)
        return is_first

    def enqueue_call(self, call: AdjustmentCall) -> None:
        with self._lock:
            self._calls[call] = None
            if len(self._calls) > self._max_size:
                calls = sorted(self._calls.copy(), key=attrgetter("expires_at_ms"))
                for dropped_call in calls[: len(calls) // 10 + 1]:
                    self._calls.pop(dropped_call, None)
                    self._record_loss(dropped_call.adjustments)

    def add_usage(self, adjustment: Adjustment, now_ms: int) -> None:
        """Add `adjustment` to the sum for its counter and its `expires_at_ms`."""
        status, amount, expires_at_ms = adjustment
        if not self._store.select_store(status.permit_request.key).supports_replay:
            return
        with self._lock:
            sums = self._usages.setdefault(status.permit_request.counter_id, {})
            if previous := sums.get(expires_at_ms):
                amount += previous.amount
            else:
                for expiry_ms, other in sums.copy().items():
                    if self._get_replay_end(other) <= now_ms:
                        sums.pop(expiry_ms, None)
            sums[expires_at_ms] = Adjustment(status, amount, expires_at_ms)
            if len(self._usages) > self._max_size:
                by_expiry = sorted(self._usages.copy().items(), key=lambda item: max(item[1]))
                for counter_id, dropped_sums in by_expiry[: len(by_expiry) // 10 + 1]:
                    self._usages.pop(counter_id, None)
                    self._record_loss(self._filter_unexpired(dropped_sums.values(), now_ms))

    def get_usage(self, request: PermitRequest, now_ms: int) -> int:
        sums = self._usages.get(request.counter_id, {}).copy().values()
        return sum(adjustment.amount for adjustment in sums if adjustment.expires_at_ms > now_ms)

    def discard_usage(self, key: str, counter_names: Iterable[str]) -> None:
        """Drop the usage of counters that were reset, unless a history must record it."""
        with self._lock:
            for name in counter_names:
                sums = self._usages.get((key, name), {}).values()
                if all(self._get_replay_end(usage) == usage.expires_at_ms for usage in sums):
                    self._usages.pop((key, name), None)

    def prepare_calls(
        self, now_ms: int, excluded_node_ids: Collection[int]
    ) -> list[AdjustmentCall]:
        """Convert the usage of the other nodes to calls, and return all of their calls.

        Refunds come last, because one by receipt may be for the usage of an outage.
        """
        get_node_id = self._store.get_node_id
        adjustments_by_partition = defaultdict[Hashable, list[Adjustment]](list)
        with self._lock:
            for counter_id, sums in self._usages.copy().items():
                unexpired_sums = self._filter_unexpired(sums.values(), now_ms)
                if not unexpired_sums or get_node_id(counter_id[0]) not in excluded_node_ids:
                    self._usages.pop(counter_id, None)
                    for adjustment in filter(attrgetter("amount"), unexpired_sums):
                        partition = self._store.get_partition(adjustment.status.permit_request)
                        adjustments_by_partition[partition].append(adjustment)
            for adjustments in adjustments_by_partition.values():
                for chunk in batched(adjustments, MAX_ADJUSTMENTS_PER_CALL, strict=False):
                    expires_at_ms = max(map(self._get_replay_end, chunk))
                    self._calls[AdjustmentCall(chunk, expires_at_ms, generate_call_id())] = None
        calls = []
        for call in self._calls.copy():
            if call.expires_at_ms <= now_ms:
                self._calls.pop(call, None)
            elif get_node_id(call.routing_key) not in excluded_node_ids:
                calls.append(call)
        return sorted(calls, key=lambda call: call.adjustments[0].amount < 0)

    def drop_pending_work(self, now_ms: int) -> None:
        """Discard everything that is pending, and log how much that is."""
        for call in self.prepare_calls(now_ms, excluded_node_ids=()):
            self._calls.pop(call, None)
            self._record_loss(call.adjustments)
        self.log_losses(is_final=True)

    def log_losses(self, *, is_final: bool = False) -> None:
        """Log what was dropped since the last record, unless the logger's quota is used up."""
        if self._dropped_permit_count and (is_final or self._logger.should_log("")):
            permit_count, self._dropped_permit_count = self._dropped_permit_count, 0
            message = "Usage, refunds or releases were dropped before the store confirmed them. "
            logger.error(message + "Permits in total: %d.", permit_count)

    def _record_loss(self, adjustments: Iterable[Adjustment]) -> None:
        self._dropped_permit_count += sum(abs(adjustment.amount) for adjustment in adjustments)

    def _filter_unexpired(self, adjustments: Iterable[Adjustment], now_ms: int) -> list[Adjustment]:
        """Omit replayed usage that would count in a later window."""
        return [
            adjustment
            for adjustment in tuple(adjustments)
            if not adjustment.expires_at_ms or self._get_replay_end(adjustment) > now_ms
        ]

    def _get_replay_end(self, adjustment: Adjustment) -> int:
        """Return the time from which the store has no use for replayed usage."""
        key, spec, *_ = adjustment.status.permit_request
        is_calendar = spec.algorithm is Algorithm.CALENDAR
        has_history = is_calendar and self._store.select_store(key).supports_history
        return adjustment.expires_at_ms + (_HISTORY_REPLAY_MS if has_history else 0)
