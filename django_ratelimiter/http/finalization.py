"""The three ways in which a limited call ends: a rejection, a response, or an exception."""

from collections import defaultdict
from collections.abc import Sequence

from django.db import connections
from django.http import HttpResponseBase

from django_ratelimiter.core.result import get_decisions
from django_ratelimiter.core.types import Adjustment, Algorithm, CounterStatus
from django_ratelimiter.engine.adjustments import StatusFilter
from django_ratelimiter.engine.leases import is_rate_permit
from django_ratelimiter.executors import Executor
from django_ratelimiter.http.completion import complete_work
from django_ratelimiter.http.context import RateLimitContext, ResolvedLimit
from django_ratelimiter.http.decisions import start_operation
from django_ratelimiter.http.headers import set_quota_headers
from django_ratelimiter.http.rejections import Rejection, get_error_result, get_rejection
from django_ratelimiter.http.responses import build_rejection_response


async def handle_rejection(
    executor: Executor, context: RateLimitContext, rejection: Rejection
) -> HttpResponseBase:
    """Return the response for `rejection`. Raise its error if that has no response."""
    request, drf_view = context.django_request, context.drf_view
    if response := await build_rejection_response(executor, request, rejection, drf_view):
        return response
    raise rejection.attach_to_error(rejection.error)


async def finalize_response[T](executor: Executor, context: RateLimitContext, response: T) -> T:
    """Refund or apply the response conditions, complete the work, and publish the quota.

    `response` is whatever the view returned. For a helper method that is no `HttpResponse`.
    """
    try:
        if rejection := get_rejection(response):
            if rejection.is_refundable:
                await refund_permits(executor, context)
        elif context.conditional_limits and isinstance(response, HttpResponseBase):
            await apply_response_conditions(executor, context, response)
    except BaseException:
        await complete_work(executor, context)
        raise
    if context.needs_completion:
        await complete_work(executor, context, response)
    publish_decisions(context, response)
    return response


async def finalize_error(
    executor: Executor, context: RateLimitContext, error: BaseException
) -> None:
    """Finalize a call whose `error` propagates."""
    await complete_failed_work(executor, context, error)
    publish_decisions(context)


async def complete_failed_work(
    executor: Executor, context: RateLimitContext, error: BaseException
) -> None:
    """Complete work that ended in `error`. Only an inner rejection causes a refund."""
    try:
        if (rejection := get_rejection(error)) and rejection.is_refundable:
            await refund_permits(executor, context)
    finally:
        await complete_work(executor, context)


def wrap_view_error(context: RateLimitContext, error: BaseException) -> Rejection | None:
    """Return the rejection for a limit exception, such as one from `limiter.check()`; else None."""
    if not isinstance(error, context.runtime.rejection_errors):
        return None
    if rejection := get_rejection(error):
        return rejection
    if (result := get_error_result(error)) is not None:
        context.child_decisions += tuple(get_decisions(result))
    rejection = Rejection.from_error(error)
    rejection.attach_to_error(error)
    return rejection


async def render_view_error(
    executor: Executor, context: RateLimitContext, error: BaseException
) -> HttpResponseBase | None:
    """Return the response for a limit exception that the view raised; None for any other error."""
    if (rejection := wrap_view_error(context, error)) is None:
        return None
    request, drf_view = context.django_request, context.drf_view
    if response := await build_rejection_response(executor, request, rejection, drf_view):
        _set_rollback()
    return response


def publish_decisions(context: RateLimitContext, response: object = None) -> None:
    """Pass the decisions to the parent context. The root writes them to the response's headers."""
    decisions = context.decisions + context.child_decisions
    if context.parent:
        context.parent.child_decisions += decisions
    elif isinstance(response, HttpResponseBase):
        set_quota_headers(response, decisions, context.runtime.header_style)


async def refund_permits(
    executor: Executor, context: RateLimitContext, status_filter: StatusFilter | None = None
) -> None:
    """Refund the permits that the context's own limits acquired, or those in `status_filter`."""
    if decisions := context.get_acquired_decisions():
        operation = start_operation(executor, context)
        await context.runtime.engine.settle_permits(operation, decisions, 0, status_filter)


async def apply_response_conditions(
    executor: Executor, context: RateLimitContext, response: HttpResponseBase
) -> None:
    """Apply `reset_if` and `count_if`."""
    for resolved in context.conditional_limits:
        await _apply_conditions(executor, context, resolved, response)


async def _apply_conditions(
    executor: Executor,
    context: RateLimitContext,
    resolved: ResolvedLimit,
    response: HttpResponseBase,
) -> None:
    def is_own_permit(status: CounterStatus) -> bool:
        return status.permit_request.owner is resolved.limit and is_rate_permit(status)

    reset_if, count_if = resolved.limit.options.reset_if, resolved.limit.options.count_if
    # A key that is only an IP address is never reset: any account there could clear it.
    can_reset = resolved.key_values and not get_rejection(response)
    if reset_if and can_reset and await reset_if(executor, context.request, response):
        statuses = [
            (decision, status)
            for decision in context.get_acquired_decisions()
            for status in filter(is_own_permit, decision.statuses)
        ]
        if _has_other_raw_values([status for _, status in statuses]):
            await refund_permits(executor, context, is_own_permit)
            return
        await _reset_counters(executor, context, resolved)
        for decision, status in statuses:
            decision.adjustments[status.permit_request] = Adjustment(status, -status.used)
    elif count_if and not await count_if(executor, context.request, response):
        await refund_permits(executor, context, is_own_permit)


def _has_other_raw_values(statuses: Sequence[CounterStatus]) -> bool:
    """Return True if a counter has more usage than its counterpart for the exact spelling."""
    usages = defaultdict(list)
    for status in statuses:  # `add_raw_value_requests` appends the counterparts
        usages[status.permit_request.spec.name].append(status.used)
    return any(counts[0] > counts[-1] for counts in usages.values())


async def _reset_counters(
    executor: Executor, context: RateLimitContext, resolved: ResolvedLimit
) -> None:
    specs_by_key = defaultdict(list)
    for key, spec, *_ in resolved.requests:
        if spec.algorithm is not Algorithm.CONCURRENT:
            specs_by_key[key].append(spec)
    for key, specs in specs_by_key.items():
        await context.runtime.engine.reset_counters(start_operation(executor, context), key, specs)


def _set_rollback() -> None:
    """Roll back the view's writes under ATOMIC_REQUESTS, which sees a response and no exception."""
    for connection in connections.all(initialized_only=True):
        if connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block:
            connection.set_rollback(True)
