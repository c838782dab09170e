"""Refunds, settlements and releases, each applied where its permits were acquired."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from django_ratelimiter.core.algorithms import get_usage_expiry
from django_ratelimiter.core.calendar_windows import get_window
from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.core.receipts import RECEIPT_TTL_MS
from django_ratelimiter.core.specs import PAUSE_SPEC
from django_ratelimiter.core.types import (
    RELEASE,
    Adjustment,
    AdjustmentId,
    Algorithm,
    CounterStatus,
    Decision,
    DecisionSource,
    PermitRequest,
    build_default_status,
)
from django_ratelimiter.engine.circuit_breaker import CircuitBreaker
from django_ratelimiter.engine.fallback import Fallback
from django_ratelimiter.engine.leases import is_lease
from django_ratelimiter.engine.replay import ADJUSTMENT_ID_TTL_MS, AdjustmentCall, generate_call_id
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore

type StatusFilter = Callable[[CounterStatus], bool]


class _Item(NamedTuple):
    adjustment: Adjustment
    expires_at_ms: int  # of the usage that it changes


class _Outcome(Enum):
    APPLIED = auto()
    REPEATED = auto()  # the store has applied the call's id before
    QUEUED = auto()


class Adjuster:
    """Sends adjustments to the store. It queues those that fail, and calls `schedule_replay`."""

    def __init__(
        self,
        store: BaseStore,
        circuit_breaker: CircuitBreaker,
        fallback: Fallback,
        schedule_replay: Callable[[], None],
    ) -> None:
        self._store, self._circuit_breaker, self._fallback = store, circuit_breaker, fallback
        self._schedule_replay = schedule_replay

    async def settle_permits(
        self,
        operation: Operation,
        decisions: Iterable[Decision],
        cost: int,
        status_filter: StatusFilter | None,
        is_partitioned: bool,
    ) -> bool:
        """See `Engine.settle_permits`."""
        items_by_call = defaultdict[tuple[Hashable, AdjustmentId | None], list[_Item]](list)
        is_settled = False
        for decision in decisions:
            for status in filter(status_filter, decision.statuses):
                request = status.permit_request
                if (adjustment := decision.claim_adjustment(status, cost - request.cost)) is None:
                    continue
                receipt_id = _get_receipt_id(operation, decision, status)
                item = _build_item(operation, decision, adjustment)
                if receipt_id:  # only the store knows if another process has settled the hit
                    item = _redirect_to_store(item)
                else:
                    is_settled = True
                    if not adjustment.amount:
                        continue
                if self._apply_locally(operation, *item):
                    partition = self._get_partition(decision, status, is_partitioned)
                    items_by_call[partition, receipt_id].append(item)
        try:
            while items_by_call:
                (_, receipt_id), items = items_by_call.popitem()
                is_settled |= await self._send_adjustments(operation, items, receipt_id)
        finally:
            for (_, receipt_id), items in items_by_call.items():  # the caller was interrupted
                adjustments = [item.adjustment for item in items]
                self._enqueue_call(_build_call(operation, adjustments, receipt_id))
        return is_settled

    async def pause_key(self, operation: Operation, key: str, until_ms: int) -> None:
        """Pause the direct calls on `key`, in the store and for any outage of this process."""
        status = build_default_status(PermitRequest(key, PAUSE_SPEC, 1), DecisionSource.STORE)
        pause = Adjustment(status, 1, until_ms)
        self._fallback.apply_pause(operation, pause)
        await self._send_call(operation, AdjustmentCall([pause], until_ms, None))

    def enqueue_release(self, operation: Operation, status: CounterStatus) -> None:
        """Release the lease of `status` in the store, in the background."""
        self._enqueue_call(_build_call(operation, [Adjustment(status, RELEASE)]))

    def _get_partition(
        self, decision: Decision, status: CounterStatus, is_partitioned: bool
    ) -> Hashable:
        """Permits that one call has acquired can be adjusted in one call."""
        request = status.permit_request
        if is_partitioned or decision.is_degraded:
            return self._store.get_partition(request)
        return decision.batch, self._store.select_store(request.key)

    def _apply_locally(
        self, operation: Operation, adjustment: Adjustment, expires_at_ms: int
    ) -> bool:
        """Update this process's state. Return True if the store needs `adjustment` too."""
        fallback, status = self._fallback, adjustment.status
        if status.permit_request.key in fallback.rejections.rejected_keys:
            fallback.rejections.invalidate_refunded([adjustment])
        if is_lease(status):
            return fallback.leases.remove_lease(status)
        if status.source is DecisionSource.STORE:
            return True
        fallback.adjust_permits(operation, adjustment, expires_at_ms)
        self._schedule_replay()
        return False

    async def _send_adjustments(
        self, operation: Operation, items: Sequence[_Item], receipt_id: AdjustmentId | None
    ) -> bool:
        """Return False if the store has applied `receipt_id` before."""
        call = _build_call(operation, [item.adjustment for item in items], receipt_id)
        outcome = await self._send_call(operation, call)
        if outcome is _Outcome.REPEATED:
            return False
        for adjustment, expires_at_ms in items:
            if expires_at_ms <= operation.now_ms or is_lease(adjustment.status):
                continue
            if outcome is _Outcome.APPLIED:
                self._fallback.statuses.record_adjustment(adjustment)
            else:
                self._fallback.adjust_permits(operation, adjustment, expires_at_ms)
        return True

    async def _send_call(self, operation: Operation, call: AdjustmentCall) -> _Outcome:
        if self._circuit_breaker.is_open(operation, call.routing_key):
            self._enqueue_call(call)
            return _Outcome.QUEUED
        try:
            is_first = await self._fallback.replay_queue.send_call(operation, call)
        except StoreError as error:
            await self._circuit_breaker.record_failure(operation, call.routing_key, error)
            return _Outcome.QUEUED
        except BaseException:
            self._schedule_replay()
            raise
        return _Outcome.APPLIED if is_first else _Outcome.REPEATED

    def _enqueue_call(self, call: AdjustmentCall) -> None:
        self._fallback.replay_queue.enqueue_call(call)
        self._schedule_replay()


def _build_item(operation: Operation, decision: Decision, adjustment: Adjustment) -> _Item:
    """A refund changes the usage of its hit. A higher cost counts from now."""
    status, amount, _ = adjustment
    request, now_ms = status.permit_request, operation.now_ms
    if amount <= 0:
        return _Item(adjustment, get_usage_expiry(status, decision.decided_at_ms))
    if request.spec.algorithm is not Algorithm.CALENDAR:
        return _Item(adjustment, now_ms + request.spec.period.duration_ms)
    # Name the open window, so that a retry after an outage cannot charge the next one.
    end_ms = status.window_id
    if end_ms <= now_ms:
        end_ms = get_window(now_ms, request.spec.period, request.anchor).end_ms
    return _Item(Adjustment(status, amount, end_ms), end_ms)


def _get_receipt_id(
    operation: Operation, decision: Decision, status: CounterStatus
) -> AdjustmentId | None:
    """If `status` has a receipt, return an id that the store remembers until that expires."""
    if not (text := decision.receipt_ids and decision.receipt_ids.get(status.permit_request)):
        return None
    receipt_ttl_ms = max(decision.decided_at_ms + RECEIPT_TTL_MS - operation.now_ms, 0)
    return AdjustmentId(text, receipt_ttl_ms + ADJUSTMENT_ID_TTL_MS)


def _redirect_to_store(item: _Item) -> _Item:
    """Return an adjustment for the store, even if the fallback decided the hit."""
    (status, amount, window_end_ms), expires_at_ms = item
    if amount < 0 and status.source is DecisionSource.UNCONFIRMED:
        amount = 0  # the store may not have counted the hit
    elif amount < 0 and status.source.is_replayed:
        window_end_ms = expires_at_ms  # the store has other ids for its windows
    adjustment = Adjustment(status._replace(source=DecisionSource.STORE), amount, window_end_ms)
    return _Item(adjustment, expires_at_ms)


def _build_call(
    operation: Operation, adjustments: Sequence[Adjustment], receipt_id: AdjustmentId | None = None
) -> AdjustmentCall:
    """The store checks each window by its own clock, so the call's expiry only ends its retries."""
    ttl_ms, needs_id = 0, False
    for status, _, _ in adjustments:
        ttl_ms = max(ttl_ms, status.permit_request.spec.period.duration_ms)
        needs_id = needs_id or not is_lease(status)
    # A paused Redis may run an acquisition much later than it was sent.
    expires_at_ms = operation.now_ms + ttl_ms + (0 if needs_id else ADJUSTMENT_ID_TTL_MS)
    call_id = receipt_id or (generate_call_id() if needs_id else None)
    return AdjustmentCall(adjustments, expires_at_ms, call_id)
