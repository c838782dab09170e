"""The whole path of a limited call, and the adapters for plain Django views and methods."""

from asyncio import CancelledError
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from django.http import HttpResponseBase

from django_ratelimiter.executors import ASYNC, SYNC, Executor, run_sync
from django_ratelimiter.http import finalization
from django_ratelimiter.http.completion import handle_cancellation
from django_ratelimiter.http.context import RateLimitContext, current_context
from django_ratelimiter.http.enforcement import enforce_limits
from django_ratelimiter.http.rejections import Rejection, get_rejection
from django_ratelimiter.policy.limits import Limit


def call_view(
    adapter: ViewAdapter,
    view: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """Enforce the limits of `adapter`, call `view` if they allow it, and return the response."""
    context, rejection = adapter.context, None
    token = current_context.set(context)
    try:
        if rejection := run_sync(enforce_limits(SYNC, context, adapter.limits)):
            response: object = run_sync(adapter.handle_rejection(SYNC, rejection))
        else:
            response = view(*args, **kwargs)
    except BaseException as error:
        if (response := run_sync(adapter.handle_error(SYNC, error))) is None:
            raise
    finally:
        current_context.reset(token)
    is_rejected_by_inner_limit = rejection is None and get_rejection(response)
    if context.needs_finalization or is_rejected_by_inner_limit:
        return run_sync(adapter.finalize_response(SYNC, response))
    finalization.publish_decisions(context, response)
    return response


async def acall_view(
    adapter: ViewAdapter,
    view: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """The async variant of `call_view`.

    The two cannot share a coroutine, which would convert a sync view's `StopIteration`.
    """
    context, rejection = adapter.context, None
    token = current_context.set(context)
    try:
        if rejection := await enforce_limits(ASYNC, context, adapter.limits):
            response: object = await adapter.handle_rejection(ASYNC, rejection)
        else:
            response = await view(*args, **kwargs)
    except BaseException as error:
        if isinstance(error, CancelledError):
            await handle_cancellation(context, error)
        if (response := await adapter.handle_error(ASYNC, error)) is None:
            raise
    finally:
        current_context.reset(token)
    is_rejected_by_inner_limit = rejection is None and get_rejection(response)
    if context.needs_finalization or is_rejected_by_inner_limit:
        return await adapter.finalize_response(ASYNC, response)
    finalization.publish_decisions(context, response)
    return response


class ViewAdapter:
    """For a view whose caller sends what it returns. Other adapters override these three steps."""

    __slots__ = "context", "limits"

    def __init__(self, context: RateLimitContext, limits: tuple[Limit, ...]) -> None:
        self.context, self.limits = context, limits

    def handle_rejection(
        self, executor: Executor, rejection: Rejection
    ) -> Coroutine[object, None, HttpResponseBase]:
        """Return the response for `rejection`, or raise its error."""
        return finalization.handle_rejection(executor, self.context, rejection)

    async def handle_error(
        self, executor: Executor, error: BaseException
    ) -> HttpResponseBase | None:
        """Return the response for a limit exception. Otherwise finalize, and return None."""
        response = await finalization.render_view_error(executor, self.context, error)
        if response is None:
            await finalization.finalize_error(executor, self.context, error)
        return response

    def finalize_response(
        self, executor: Executor, response: object
    ) -> Coroutine[object, None, object]:
        """Finalize a call whose context `needs_finalization`, or that an inner limit rejected."""
        return finalization.finalize_response(executor, self.context, response)

    async def enforce_deferred_limits(
        self, executor: Executor, response: HttpResponseBase
    ) -> HttpResponseBase:
        """Enforce the limits whose hook never ran. Return `response`, or that of a rejection."""
        context = self.context
        limits, context.deferred_limits = context.deferred_limits, ()
        try:
            if rejection := await enforce_limits(executor, context, limits):
                return await self.handle_rejection(executor, rejection)
        except BaseException as error:
            await finalization.finalize_error(executor, context, error)
            raise
        return response


class HelperMethodAdapter(ViewAdapter):
    """For a method that is not a view. Its caller might ignore a response, so rejections raise."""

    __slots__ = ()

    async def handle_rejection(self, executor: Executor, rejection: Rejection) -> HttpResponseBase:
        rejection.raise_without_refund()

    async def handle_error(self, executor: Executor, error: BaseException) -> None:
        await finalization.finalize_error(executor, self.context, error)
