"""The middleware: rules, blocked IP addresses, and responses for limit exceptions."""

from collections.abc import Callable
from inspect import iscoroutinefunction, markcoroutinefunction
from typing import Any

from django.http import HttpRequest, HttpResponseBase

from django_ratelimiter import conf
from django_ratelimiter.executors import ASYNC, SYNC, run_sync
from django_ratelimiter.http.adapters.base import acall_view, call_view
from django_ratelimiter.http.adapters.rules import RulesAdapter, enforce_view_rules
from django_ratelimiter.http.context import RateLimitContext, get_request_state
from django_ratelimiter.http.finalization import render_view_error


class RateLimitMiddleware:
    """Enforces `LIMITER["rules"]` and IP blocks, and renders a view's limit exceptions."""

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        conf.get_runtime().rules.validate_url_names()
        self.get_response = get_response
        self._call_view = acall_view if iscoroutinefunction(get_response) else call_view
        if self._call_view is acall_view:
            markcoroutinefunction(self)
            vars(self)["process_view"] = self._aprocess_view  # a sync hook would need a thread

    def __call__(self, request: HttpRequest) -> Any:
        runtime = conf.get_runtime()
        limits, route_limits = runtime.rules.match_path(request.path_info)
        context = get_request_state(request).rules_context = RateLimitContext(runtime, request, {})
        context.deferred_limits, context.needs_finalization = route_limits, True
        adapter = RulesAdapter(context, limits)
        return self._call_view(adapter, self.get_response, (request,), {})

    def process_view(self, request: HttpRequest, *_: object) -> HttpResponseBase | None:
        """Enforce the rules that need the resolved URL. Return the response of any rejection."""
        return run_sync(enforce_view_rules(SYNC, _get_rules_context(request)))

    async def _aprocess_view(self, request: HttpRequest, *_: object) -> HttpResponseBase | None:
        return await enforce_view_rules(ASYNC, _get_rules_context(request))

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponseBase | None:
        """Return the response for `error` if it is a limit exception, and otherwise None."""
        context = _get_rules_context(request)
        response = run_sync(render_view_error(SYNC, context, error))
        if response is None:
            context.view_error = error
        return response


def _get_rules_context(request: HttpRequest) -> RateLimitContext:
    context = get_request_state(request).rules_context
    assert context is not None  # Django calls the hooks only from within `__call__`
    return context
