"""Applies the engine's decisions to a context and to its request."""

from django_ratelimiter.core.result import Result
from django_ratelimiter.core.types import (
    Decision,
    DecisionSource,
    ceil_seconds,
    get_strictest_status,
)
from django_ratelimiter.executors import Executor, Operation
from django_ratelimiter.http.context import RateLimitContext, get_request_state
from django_ratelimiter.http.rejections import Rejection
from django_ratelimiter.keys.users import get_cached_user_pk
from django_ratelimiter.policy.callbacks import Callback


def start_operation(executor: Executor, context: RateLimitContext) -> Operation:
    """Start a store operation. After a failure, all operations of a request share one timeout."""
    return context.runtime.engine.start_operation(executor, context.failure_started_at)


def record_decision(
    operation: Operation, context: RateLimitContext, decision: Decision, is_dry_run: bool
) -> Result:
    """Add `decision` to `context`, update `request.ratelimit`, and return the decision's result."""
    request, engine = context.django_request, context.runtime.engine
    if is_dry_run:
        context.dry_run_decisions += (decision,)
        result = Result((decision,))
        if request.ratelimit is None:  # a dry run provides the result only if no other limit does
            request.ratelimit = result
    else:
        context.decisions += (decision,)
        result = request.ratelimit = Result(context.ancestor_decisions + context.decisions)
    if decision.is_degraded:
        context.failure_started_at = operation.started_at
    if engine.controls.is_watching:
        user_pk = get_cached_user_pk(context.request)
        engine.statistics.record_client(decision, context.client.key, user_pk)
    return result


def retain_for_settlement(context: RateLimitContext, decision: Decision) -> None:
    """Keep `decision` on the request, where a named limit's `settle` finds it."""
    get_request_state(context.django_request).grouped_decisions += (decision,)


async def report_if_rejected(
    executor: Executor, context: RateLimitContext, decision: Decision, result: Result
) -> Rejection | None:
    """Log and signal a `decision` that exceeded a limit, and return its rejection."""
    status = get_strictest_status(decision.statuses)
    if not status.retry_after_ms:  # the "allow" outage policy
        return None
    limit, reporter = status.permit_request.owner, context.runtime.reporter
    context.django_request.limited = True
    await reporter.report_rejection(
        executor, limit.name, status, result, context.request, limit.options.block
    )
    if isinstance(message := limit.options.message, Callback):
        is_outage = status.source is DecisionSource.POLICY  # which has a message of its own
        message = None if is_outage else await message(executor, context.request)
    error = reporter.build_rejection_error(status, result, message, limit.options.status_code)
    retry_after = ceil_seconds(status.retry_after_ms)
    return Rejection(error, retry_after, status.rejection_code, not context.has_read_large_body)
