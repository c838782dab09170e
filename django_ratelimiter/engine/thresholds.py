"""Sends `threshold_reached` once for each threshold and window, across all processes."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from django_ratelimiter import signals
from django_ratelimiter.core.caching import GenerationalCache
from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.core.keys import get_hashed_key, hash_text
from django_ratelimiter.core.result import Result
from django_ratelimiter.core.types import (
    Adjustment,
    AdjustmentId,
    CounterStatus,
    Decision,
    DecisionSource,
    PreparedBatch,
    Threshold,
)
from django_ratelimiter.engine.adjustments import StatusFilter
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.engine.replay import ADJUSTMENT_ID_TTL_MS
from django_ratelimiter.executors import Operation, run_shielded

#: A process that finds a threshold already crossed waits this long for the process that crossed it
#: to send the signal. An outage or a lower limit crosses a threshold without any hit.
_TAKEOVER_DELAY_MS = 1000
_NEVER = inf
_MAX_TRACKED_THRESHOLDS = 10_000


class ThresholdNotifier:
    """The process that first claims an id in the store sends the signal."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        #: When this process should claim each reached threshold; `_NEVER` once any process has.
        self._due_times_ms = GenerationalCache[str, float](_MAX_TRACKED_THRESHOLDS)

    async def report_decision(
        self, operation: Operation, decision: Decision, request: object
    ) -> None:
        """Signal the thresholds that the counters of `decision` have reached."""
        for status in decision.statuses:
            previous_usage = status.used - status.permit_request.cost * decision.is_acquired
            await self._report_status(operation, status, previous_usage, request)

    async def settle_permits(
        self,
        operation: Operation,
        decisions: Sequence[Decision],
        cost: int,
        status_filter: StatusFilter,
        request: object = None,
    ) -> bool:
        """Call `Engine.settle_permits`, and signal the thresholds that a higher `cost` reaches."""
        raised_requests = [
            status.permit_request
            for decision in decisions
            for status in filter(status_filter, decision.statuses)
            if status.permit_request.spec.thresholds
            and status.permit_request.cost < cost
            and decision.can_adjust(status)
        ]
        is_settled = await self._engine.settle_permits(operation, decisions, cost, status_filter)
        for permit_request in raised_requests if is_settled else ():
            batch = PreparedBatch((permit_request._replace(cost=0),))
            (status,) = (await self._engine.peek_permits(operation, batch)).statuses
            await self._report_status(operation, status._replace(retry_after_ms=0), 0, request)
        return is_settled

    async def _report_status(
        self, operation: Operation, status: CounterStatus, previous_usage: int, request: object
    ) -> None:
        if status.source is not DecisionSource.STORE:
            return
        for threshold in status.permit_request.spec.thresholds:
            if status.used < threshold.usage:
                continue
            claim_text = _get_claim_text(status, threshold)
            if self._is_due(claim_text, previous_usage < threshold.usage, operation.now_ms):
                signalling = self._signal_once(operation, status, threshold, request)
                if await run_shielded(operation.executor, signalling):
                    self._due_times_ms.add_entry(claim_text, _NEVER)

    def _is_due(self, claim_text: str, has_crossed: bool, now_ms: int) -> bool:
        due_at_ms = self._due_times_ms[claim_text] or self._due_times_ms.add_entry(
            claim_text, now_ms + _TAKEOVER_DELAY_MS
        )
        return due_at_ms != _NEVER and (has_crossed or due_at_ms <= now_ms)

    async def _signal_once(
        self, operation: Operation, status: CounterStatus, threshold: Threshold, request: object
    ) -> bool:
        """Send the signal unless another process has. Return False if the store is down."""
        engine, permit_request = self._engine, status.permit_request
        key, operation = permit_request.key, operation.restart_timeout()
        window_ttl_ms = max(status.window_id - operation.now_ms, status.reset_after_ms)
        claim_id = AdjustmentId(
            _get_claim_text(status, threshold), window_ttl_ms + ADJUSTMENT_ID_TTL_MS
        )
        if engine.circuit_breaker.is_open(operation, key):
            return False
        try:
            is_first = await engine.store.adjust_permits(
                operation, [Adjustment(status, 0)], claim_id
            )
        except StoreError as error:
            await engine.circuit_breaker.record_failure(operation, key, error)
            return False
        if is_first:
            await signals.send_signal(
                operation.executor,
                signals.threshold_reached,
                type(engine.store.select_store(key)),
                limit=permit_request.limit_name,
                key=get_hashed_key(key),
                threshold=threshold.fraction,
                result=_build_result(status, threshold, operation.now_ms),
                request=request,
            )
        return True


def _get_claim_text(status: CounterStatus, threshold: Threshold) -> str:
    """It omits the limit's number, so that a change of plan repeats no signal."""
    key, name = status.permit_request.counter_id
    fields = get_hashed_key(key), name, status.window_id, threshold.fraction, threshold.is_soft
    return hash_text(repr(fields))[:24]


def _build_result(status: CounterStatus, threshold: Threshold, now_ms: int) -> Result:
    """Return a result for the limit of `threshold`, which may share its counter with another."""
    request = status.permit_request
    request = request._replace(spec=replace(request.spec, limit=threshold.limit))
    status = status._replace(
        permit_request=request, remaining=max(threshold.limit - status.used, 0)
    )
    return Result([Decision(PreparedBatch((request,)), [status], False, now_ms, {})])
