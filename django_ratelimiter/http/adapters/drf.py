"""The adapters for Django REST framework, which this module never imports itself.

Around a view, a limit runs before authentication, unless it requires authentication. On a handler
it runs afterwards. No class is modified: a hook wraps a method of the view object, which DRF
creates for one request.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from django.http import HttpRequest, HttpResponseBase

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.executors import SYNC, Executor, run_sync
from django_ratelimiter.http import finalization
from django_ratelimiter.http.adapters.base import ViewAdapter
from django_ratelimiter.http.context import RateLimitContext, current_context
from django_ratelimiter.http.enforcement import enforce_limits
from django_ratelimiter.http.rejections import Rejection, get_rejection
from django_ratelimiter.http.responses import build_rejection_response, is_drf_exception
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.registry import View, get_wrapper_chain

#: An instance of DRF's `APIView`.
type APIView = Any


def is_view_class(cls: object) -> bool:
    base = getattr(sys.modules.get("rest_framework.views"), "APIView", None)
    return base is not None and isinstance(cls, type) and issubclass(cls, base)


def get_drf_view(request: object) -> APIView:
    """Return the view object that created a DRF `request`, or None."""
    parser_context = getattr(request, "__dict__", {}).get("parser_context")
    return parser_context.get("view") if parser_context else None


def add_post_call_hook(view: APIView, method_name: str, hook: Callable[..., object]) -> None:
    """Make a method of this `view` object call `hook(result, *args)` before it returns."""
    method = getattr(view, method_name)

    def wrapper(*args: object, **kwargs: object) -> object:
        result = method(*args, **kwargs)
        hook(result, *args)
        return result

    setattr(view, method_name, wrapper)


class HandlerAdapter(ViewAdapter):
    """For limits on a handler, or below `@api_view`. DRF itself renders its own exceptions."""

    __slots__ = ()

    async def handle_rejection(self, executor: Executor, rejection: Rejection) -> HttpResponseBase:
        if is_drf_exception(rejection.error):
            raise rejection.attach_to_error(rejection.error)
        return await super().handle_rejection(executor, rejection)

    async def handle_error(
        self, executor: Executor, error: BaseException
    ) -> HttpResponseBase | None:
        context = self.context
        if is_drf_exception(error):
            finalization.wrap_view_error(context, error)
        elif response := await finalization.render_view_error(executor, context, error):
            return response
        if isinstance(error, Exception) and (view := get_drf_view(context.request)):
            # The error propagates through any `transaction.atomic`. DRF may then respond to it.
            add_post_call_hook(view, "handle_exception", self._finalize_error_response)
            await finalization.complete_failed_work(executor, context, error)
        else:
            await finalization.finalize_error(executor, context, error)
        return None

    def _finalize_error_response(self, response: HttpResponseBase, error: Exception) -> None:
        if rejection := get_rejection(error):
            rejection.attach_to_response(response)
        run_sync(finalization.finalize_response(SYNC, self.context, response))


class DispatchAdapter(ViewAdapter):
    """For limits around a view: on its class, on `dispatch`, or around `as_view()`."""

    __slots__ = ()

    def __init__(
        self, context: RateLimitContext, limits: tuple[Limit, ...], view: APIView | View
    ) -> None:
        deferred = [limit for limit in limits if limit.options.requires_authentication]
        if deferred:
            context.deferred_limits, context.needs_finalization = tuple(deferred), True
            limits = tuple([limit for limit in limits if limit not in deferred])
        super().__init__(context, limits)
        _bind_view(context, view)

    async def finalize_response(self, executor: Executor, response: object) -> object:
        context = self.context
        # `count_if` and `reset_if` receive DRF's request, as they do on a handler.
        renderer_context = getattr(response, "renderer_context", None) or {}
        context.request = renderer_context.get("request", context.request)
        is_view_response = isinstance(response, HttpResponseBase) and not get_rejection(response)
        if is_view_response and context.deferred_limits:  # a cache or a mixin bypassed `initial`
            response = await self._enforce_after_dispatch(executor, response)  # type: ignore[arg-type]
        return await finalization.finalize_response(executor, context, response)

    async def _enforce_after_dispatch(
        self, executor: Executor, response: HttpResponseBase
    ) -> HttpResponseBase:
        """A late rejection can withhold a page, but cannot undo a write. So a write is an error."""
        method = self.context.django_request.method
        if method in ("GET", "HEAD", "OPTIONS") or response.status_code >= 300:
            return await self.enforce_deferred_limits(executor, response)
        for limit in self.context.deferred_limits:
            if not limit.options.methods or method in limit.options.methods:
                error = ConfigurationError(
                    f"The limit {limit.name!r} may need the user, so it runs after DRF's "
                    f"authentication. But dispatch() completed a {method} before that. Move that "
                    "work into a handler, or put the limit on the handler."
                )
                await finalization.finalize_error(executor, self.context, error)
                raise error
        return response


def _bind_view(context: RateLimitContext, view: APIView | View) -> None:
    """Record `view`: the result of `as_view()`, or the object that is about to dispatch."""
    context.drf_view = view
    if context.deferred_limits and not callable(view):
        view.initial = partial(_enforce_after_initial, context, view.initial)


def _enforce_after_initial(
    context: RateLimitContext,
    initial: Callable[..., None],
    /,
    request: HttpRequest,
    *args: object,
    **kwargs: object,
) -> None:
    limits, context.deferred_limits = context.deferred_limits, ()
    initial(request, *args, **kwargs)
    context.request = request
    if rejection := run_sync(enforce_limits(SYNC, context, limits)):
        abort_dispatch(context, rejection)


def abort_dispatch(context: RateLimitContext, rejection: Rejection) -> NoReturn:
    """Stop a DRF view before its handler. Only DRF's own exceptions reach its exception handler."""
    view = get_drf_view(context.request)
    if view and is_drf_exception(rejection.error):
        add_post_call_hook(
            view, "handle_exception", lambda response, _: rejection.attach_to_response(response)
        )
    elif view:
        request = context.django_request
        if response := run_sync(build_rejection_response(SYNC, request, rejection, view)):
            view.handle_exception = lambda error: response
    raise rejection.attach_to_error(rejection.error)


def rebuild_view(view: Any) -> View:
    """Repeat the `as_view()` call behind `view` on a subclass that reports its view objects.

    Raise `ConfigurationError` if another decorator wraps `view`, as it would be lost.
    """
    cls, actions = view.cls, [view.actions] if hasattr(view, "actions") else []

    def dispatch(self: APIView, *args: object, **kwargs: object) -> object:
        if context := current_context.get():
            _bind_view(context, self)
        return cls.dispatch(self, *args, **kwargs)

    vars(dispatch).update(vars(cls.dispatch))
    attributes = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    subclass: APIView = type(cls)(cls.__name__, (cls,), attributes | {"dispatch": dispatch})
    subclass._ratelimit_original_class = cls
    rebuilt_view: View = subclass.as_view(*actions, **view.initkwargs)
    if _count_wrappers(view) > _count_wrappers(rebuilt_view):
        raise ConfigurationError(
            f"This limit on {cls.__name__} may need the user, so it must run inside the DRF view, "
            "but another decorator is in between. Put @ratelimit next to as_view(), on a "
            "handler, or below @api_view."
        )
    return rebuilt_view


def _count_wrappers(view: View) -> int:
    return sum("cls" in getattr(wrapper, "__dict__", ()) for wrapper in get_wrapper_chain(view))
