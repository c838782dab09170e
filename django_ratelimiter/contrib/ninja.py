"""An exception handler for Django Ninja. `@ratelimit` itself does not need this module."""

from typing import cast

from django.http import HttpRequest, HttpResponse

from django_ratelimiter import conf
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.http.context import create_standalone_context
from django_ratelimiter.http.finalization import finalize_response, render_view_error

__all__ = ["exception_handler"]


def exception_handler(request: HttpRequest, error: Exception | type[Exception]) -> HttpResponse:
    """Return the response for an `error` from `limiter.check()` in an operation without a limit.

    Register it with `api.add_exception_handler(LimitException, exception_handler)`.
    """
    context = create_standalone_context(conf.get_runtime(), request)
    response = run_sync(render_view_error(SYNC, context, cast("Exception", error)))
    if response is None:
        raise error
    return cast("HttpResponse", run_sync(finalize_response(SYNC, context, response)))
