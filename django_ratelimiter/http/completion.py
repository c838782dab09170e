"""What follows the end of a request's work: `final_cost`, and the release of its leases."""

from asyncio import CancelledError
from collections.abc import Sequence
from math import ceil
from typing import Any, cast

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.logging import logger
from django_ratelimiter.core.rates import MAX_LIMIT
from django_ratelimiter.core.types import CounterStatus, Decision
from django_ratelimiter.engine.leases import is_lease, is_rate_permit
from django_ratelimiter.executors import Executor, run_shielded
from django_ratelimiter.http.context import RateLimitContext, ResolvedLimit
from django_ratelimiter.http.work_end import build_abandonment_test, defer_completion, is_ready
from django_ratelimiter.policy.callbacks import Callback


async def complete_work(
    executor: Executor, context: RateLimitContext, response: object = None
) -> None:
    """Complete the work of `context` now, or when `response` has been streamed or rendered."""
    if not context.needs_completion:
        return
    context.needs_completion = False
    if context.thread_tracker:
        context.thread_tracker.close()
    if not (decisions := context.get_acquired_decisions()):
        return
    complete = _RequestCompletion(context, decisions)
    if is_ready(response):
        await complete(executor, context.failure_started_at)
        return
    try:
        is_abandoned = await build_abandonment_test(executor, context.django_request, response)
    except CancelledError:
        await complete(executor)
        raise
    context.runtime.engine.watcher.watch_work(complete, is_abandoned)
    defer_completion(response, complete)


async def handle_cancellation(context: RateLimitContext, error: CancelledError) -> None:
    """Defer the completion of a cancelled call for as long as a thread that it started runs."""
    if tracker := context.thread_tracker:
        decisions = context.get_acquired_decisions()
        complete = _RequestCompletion(context, decisions)
        if await tracker.defer_completion(error, context.runtime.engine, decisions, complete):
            context.needs_completion = False


class _RequestCompletion:
    def __init__(self, context: RateLimitContext, decisions: Sequence[Decision]) -> None:
        self._runtime, self._decisions = context.runtime, decisions
        self._unsettled_limits = list(context.final_cost_limits)
        # A request can reference its response, which must be collected if it is dropped.
        self._request = context.request if self._unsettled_limits else None

    async def __call__(self, executor: Executor, started_at: float | None = None) -> None:
        engine = self._runtime.engine
        engine.watcher.unwatch_work(self)
        try:
            if self._unsettled_limits:  # an ASGI client may disconnect once it has the last chunk
                await run_shielded(executor, self._settle_limits(executor))
        finally:
            operation = engine.start_operation(executor, started_at)
            await engine.settle_permits(operation, self._decisions, 0, is_lease)

    async def _settle_limits(self, executor: Executor) -> None:
        resolved_limits, self._unsettled_limits = self._unsettled_limits, []
        for resolved in resolved_limits:
            await self._settle_limit(executor, resolved)

    async def _settle_limit(self, executor: Executor, resolved: ResolvedLimit) -> None:
        """Select by counter, since another limit that shares one may own its request."""
        limit, counter_ids = resolved.limit, {request.counter_id for request in resolved.requests}
        final_cost = cast("Callback", limit.options.final_cost)

        def is_own_permit(status: CounterStatus) -> bool:
            return status.permit_request.counter_id in counter_ids and is_rate_permit(status)

        if not any(
            decision.can_adjust(status)
            for decision in self._decisions
            for status in filter(is_own_permit, decision.statuses)
        ):
            return
        try:
            cost = _coerce_final_cost(await final_cost(executor, self._request))
        except Exception:  # the response may have been sent, or another exception may propagate
            logger.exception("`final_cost` of %r failed, so its estimate stays.", limit.name)
            return
        if cost is not None:
            operation = self._runtime.engine.start_operation(executor)
            await self._runtime.thresholds.settle_permits(
                operation, self._decisions, cost, is_own_permit, self._request
            )


def _coerce_final_cost(value: Any) -> int | None:
    """Round the result of a `final_cost` callback up to an integer."""
    if value is None:
        return None
    if isinstance(value, str) or not 0 <= value <= MAX_LIMIT:
        raise ConfigurationError(
            f"Expected None or a number from 0 to {MAX_LIMIT:,}, got {value!r}."
        )
    cost: int = ceil(value)
    return cost
