"""The adapter for Django Ninja, which this module never imports first.

A handler returns data, from which Ninja builds the response later. So the operation of each limited
handler is wrapped too, through `decorate_view`, and finalizes the handler's contexts.
"""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from django.http import HttpRequest, HttpResponseBase

from django_ratelimiter.compat import is_ninja_operation
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.executors import ASYNC, SYNC, Executor, run_sync
from django_ratelimiter.http import finalization
from django_ratelimiter.http.adapters.base import ViewAdapter
from django_ratelimiter.http.context import OperationContext, RateLimitContext, get_request_state
from django_ratelimiter.http.rejections import get_rejection
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.registry import View, find_bound_method, get_declared_limits

#: An instance of Ninja's `Operation`.
type NinjaOperation = Any

#: Every operation that has a limit, on its handler or around it.
operations = WeakKeyDictionary[NinjaOperation, None]()


class AbortOperation(BaseException):
    """Carries a rejection's response past decorators that expect data, and Ninja's handlers."""


class HandlerAdapter(ViewAdapter):
    __slots__ = ("_operation",)

    def __init__(
        self, context: RateLimitContext, limits: tuple[Limit, ...], operation: OperationContext
    ) -> None:
        super().__init__(context, limits)
        self._operation, context.needs_finalization = operation, True

    async def handle_error(
        self, executor: Executor, error: BaseException
    ) -> HttpResponseBase | None:
        response = await finalization.render_view_error(executor, self.context, error)
        if response is None:
            self._operation.pending.append((self.context, get_rejection(error)))
            # Ninja may not respond.
            await finalization.complete_failed_work(executor, self.context, error)
        return response

    async def finalize_response(self, executor: Executor, response: object) -> object:
        rejection = get_rejection(response)
        self._operation.pending.append((self.context, rejection))
        if rejection and isinstance(response, HttpResponseBase):
            raise AbortOperation(response)
        return response


def find_operation(context: RateLimitContext, limit: Limit) -> OperationContext | None:
    """Return the running operation, if `limit` is on its handler."""
    operation = context.request_state.ninja_operation if context.request_state else None
    return operation if operation and limit in operation.limits else None


def register_handler(wrapper: View, function: View) -> None:
    """Prepare the `wrapper` of `function` for use as a handler, which any function may become."""
    if "ninja" not in sys.modules:
        return
    from ninja.decorators import decorate_view  # noqa: PLC0415
    from ninja.signature.utils import get_typed_signature  # noqa: PLC0415

    if is_ninja_operation(function):
        raise ConfigurationError(
            f"@ratelimit on {function.__name__} has no effect, as Ninja has registered the "
            "function already. Put @ratelimit below @api.get or @router.post. For a whole "
            'router, write add_decorator(ratelimit(...), mode="view").'
        )
    if not get_declared_limits(function):
        decorate_view(_wrap_operation)(wrapper)
    # Ninja would resolve string annotations in the wrapper's module. They need not resolve at all
    # if the function is not a handler.
    with suppress(Exception):
        vars(wrapper)["__signature__"] = get_typed_signature(inspect.unwrap(function))


def is_unregistered_handler(wrapper: View) -> bool:
    """Return True if Ninja uses a `wrapper` that was created before Ninja was imported."""
    if "ninja.decorators" not in sys.modules or not is_ninja_operation(wrapper):
        return False
    return all(operation.view_func is not wrapper for operation in list(operations))


def bind_operation_limit(limit: Limit, function: View) -> Limit:
    """Validate and number a `limit` that `decorate_view` or `add_decorator` puts on an operation.

    Ninja applies it again for each mount of the router, in the order of the mounts.
    """
    operation: NinjaOperation = getattr(find_bound_method(function), "__self__", None)
    if not hasattr(operation, "view_func"):
        return limit
    if limit.options.requires_authentication:
        raise ConfigurationError(
            "This limit may need the user, but decorate_view runs it before Ninja's "
            "authentication. Put a plain @ratelimit below @api.get or @router.post."
        )
    operations[operation] = None
    applied_groups = operation.view_func.__dict__.setdefault("_ratelimit_applied", [])
    applied_groups.append(limit.group)
    return limit.with_ordinal(applied_groups.count(limit.group))


def _wrap_operation(run_operation: View) -> View:
    ninja_operation = find_bound_method(run_operation).__self__
    operations[ninja_operation] = None
    limits = get_declared_limits(ninja_operation.view_func)

    @wraps(run_operation)
    def sync_wrapper(request: HttpRequest, /, **kwargs: object) -> object:
        with _enter_operation(request, limits) as operation:
            try:
                response = run_operation(request, **kwargs)
            except AbortOperation as abort:
                (response,) = abort.args
        return run_sync(_finalize_contexts(SYNC, operation, response))

    @wraps(run_operation)
    async def async_wrapper(request: HttpRequest, /, **kwargs: object) -> object:
        with _enter_operation(request, limits) as operation:
            try:
                response = await run_operation(request, **kwargs)
            except AbortOperation as abort:
                (response,) = abort.args
        return await _finalize_contexts(ASYNC, operation, response)

    return async_wrapper if inspect.iscoroutinefunction(run_operation) else sync_wrapper


@contextmanager
def _enter_operation(request: HttpRequest, limits: Sequence[Limit]) -> Iterator[OperationContext]:
    state = get_request_state(request)
    enclosing_operation, state.ninja_operation = state.ninja_operation, OperationContext(limits)
    try:
        yield state.ninja_operation
    finally:
        state.ninja_operation = enclosing_operation


async def _finalize_contexts(
    executor: Executor, operation: OperationContext, response: HttpResponseBase
) -> HttpResponseBase:
    for context, rejection in operation.pending:
        if rejection:  # one of the project's exception handlers may have built the response
            rejection.attach_to_response(response)
        await finalization.finalize_response(executor, context, response)
    return response
