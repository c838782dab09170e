"""Selects the response for a rejection: DRF's, the project's template, or the built-in one."""

import sys
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.template import TemplateDoesNotExist, loader
from django.urls import Resolver404, ResolverMatch, resolve
from django.utils.html import escape

from django_ratelimiter.exceptions import DEFAULT_MESSAGE
from django_ratelimiter.executors import Executor
from django_ratelimiter.http import rendering
from django_ratelimiter.http.rejections import Rejection, get_error_result

_HTML_CONTENT_TYPE = "text/html; charset=utf-8"


def is_drf_exception(error: BaseException) -> bool:
    module = sys.modules.get("rest_framework.exceptions")
    return module is not None and isinstance(error, module.APIException)


async def build_rejection_response(
    executor: Executor, request: HttpRequest, rejection: Rejection, drf_view: object
) -> HttpResponseBase | None:
    """Return the response for `rejection`, or None if its error has no `status_code`."""
    error, response = rejection.error, None
    if is_drf_exception(error):
        response = await executor.call_blocking(
            _call_drf_exception_handler, request, error, drf_view
        )
    if response is None:
        if not isinstance(status_code := getattr(error, "status_code", None), int):
            return None
        message = str(error) if getattr(error, "message_is_safe", False) else DEFAULT_MESSAGE
        if "text/html" in request.META.get("HTTP_ACCEPT", "").lower():
            body = await _render_page(executor, request, status_code, message, rejection)
            response = HttpResponse(body, _HTML_CONTENT_TYPE, status_code)
        else:
            retry_after = rejection.retry_after or 0
            body = rendering.render_problem_json(
                request, status_code, message, retry_after, rejection.code
            )
            response = HttpResponse(body, "application/problem+json", status_code)
    return rejection.attach_to_response(response)


async def _render_page(
    executor: Executor, request: HttpRequest, status_code: int, message: str, rejection: Rejection
) -> str | bytes:
    """Render the project's `429.html` if it applies, or else the built-in page."""
    retry_after = rejection.retry_after or 0
    try:
        template = loader.get_template("429.html") if status_code == 429 else None
    except TemplateDoesNotExist:
        template = None
    if template is None:
        return rendering.render_html_page(request, status_code, message, retry_after)
    template_context = {
        "message": escape(rendering.translate_message(message)),
        "retry_after": retry_after,
        "result": get_error_result(rejection.error),
    }
    return await executor.call_blocking(template.render, template_context, request)


def _call_drf_exception_handler(
    request: HttpRequest, error: Exception, view: Any
) -> HttpResponseBase | None:
    """Render `error` as the DRF view's `dispatch` would. Return None for any other view."""
    match = request.resolver_match or _resolve_request(request)
    view = view or (match and match.func)
    if hasattr(getattr(view, "cls", None), "handle_exception"):  # the result of `as_view()`
        actions, view = getattr(view, "actions", {}), view.cls(**view.initkwargs)
        view.action_map = actions
    if not hasattr(view, "handle_exception"):
        return None
    if "parser_context" not in vars(getattr(view, "request", request)):  # not yet dispatched
        view.args, view.kwargs = (match.args, match.kwargs) if match else ((), {})
        view.request, view.format_kwarg = view.initialize_request(request), None
        view.headers = view.default_response_headers
    response = view.finalize_response(view.request, view.handle_exception(error))
    rendered: HttpResponseBase = response.render() if hasattr(response, "render") else response
    return rendered


def _resolve_request(request: HttpRequest) -> ResolverMatch | None:
    try:
        return resolve(request.path_info, getattr(request, "urlconf", None))
    except Resolver404:
        return None
