"""The adapter for the middleware's rules."""

from django.http import HttpResponseBase

from django_ratelimiter.executors import Executor
from django_ratelimiter.http import finalization
from django_ratelimiter.http.adapters.base import ViewAdapter
from django_ratelimiter.http.completion import complete_work
from django_ratelimiter.http.context import RateLimitContext, get_request_state
from django_ratelimiter.http.enforcement import enforce_limits
from django_ratelimiter.http.logins import finish_attempts
from django_ratelimiter.http.rejections import get_rejection


class RulesAdapter(ViewAdapter):
    """Rules enclose all of Django's handling, which converts a view's exceptions to responses.

    The permits of rules are not refunded if an inner limit rejects the request.
    """

    __slots__ = ()

    async def finalize_response(self, executor: Executor, response: object) -> object:
        context = self.context
        state = get_request_state(context.django_request)
        state.rules_context = None  # ends a reference cycle
        if not isinstance(response, HttpResponseBase):
            return await finalization.finalize_response(executor, context, response)
        if state.login_attempts:
            response = await _finish_logins(executor, context, response)
        if context.deferred_limits:  # no view was resolved, as for a 404
            response = await self.enforce_deferred_limits(executor, response)
        if context.view_error and (rejection := get_rejection(context.view_error)):
            rejection.attach_to_response(response)
        try:
            await _adjust_permits(executor, context, response)
        except BaseException:
            await complete_work(executor, context)
            raise
        if context.needs_completion:
            await complete_work(executor, context, response)
        finalization.publish_decisions(context, response)
        return response


async def enforce_view_rules(
    executor: Executor, context: RateLimitContext
) -> HttpResponseBase | None:
    """Enforce the rules that need the resolved URL. Return the response of any rejection."""
    limits = (*context.deferred_limits, *context.runtime.rules.match_view(context.request))
    context.deferred_limits = ()
    if not limits or not (rejection := await enforce_limits(executor, context, limits)):
        return None
    try:
        return await finalization.handle_rejection(executor, context, rejection)
    except Exception as error:
        context.view_error = error
        raise


async def _finish_logins(
    executor: Executor, context: RateLimitContext, response: HttpResponseBase
) -> HttpResponseBase:
    try:
        return await finish_attempts(executor, context, response)
    except BaseException as error:
        await finalization.finalize_error(executor, context, error)
        raise


async def _adjust_permits(
    executor: Executor, context: RateLimitContext, response: HttpResponseBase
) -> None:
    """Refund after a rule's own rejection, or else apply the response conditions."""
    rejection = get_rejection(response)
    if rejection and rejection.is_refundable and _has_rejected(context):
        await finalization.refund_permits(executor, context)
    elif context.conditional_limits:
        has_view_responded = not (rejection or context.view_error)
        if has_view_responded or (rejection and rejection.is_refundable):
            await finalization.apply_response_conditions(executor, context, response)


def _has_rejected(context: RateLimitContext) -> bool:
    """Return True if one of the context's own blocking limits rejected the request."""
    return any(
        status.retry_after_ms for decision in context.decisions for status in decision.statuses
    )
