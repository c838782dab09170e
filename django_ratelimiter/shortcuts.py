"""The public objects that depend on the project's settings."""

from collections.abc import Mapping
from typing import Any, cast

from django.http import HttpRequest

from django_ratelimiter import conf
from django_ratelimiter.executors import ASYNC, SYNC, Executor, run_sync
from django_ratelimiter.http.permits import PermitBuilder
from django_ratelimiter.keys.builder import build_key
from django_ratelimiter.keys.templates import parse_template
from django_ratelimiter.operations.controls import ProjectLimiter


class LimiterProxy:
    """Forwards each attribute to the limiter that the settings describe at that time."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # introspection, which may precede the settings
            raise AttributeError(name)
        return getattr(ProjectLimiter(conf.get_runtime()), name)

    def __dir__(self) -> list[str]:
        return [name for name in dir(ProjectLimiter) if not name.startswith("_")]


limiter = cast("ProjectLimiter", LimiterProxy())


def client_ip(request: HttpRequest | Mapping[str, object]) -> str:
    """Return the client's IP address, or "unknown". `request` may also be an ASGI scope."""
    return conf.get_runtime().clients.resolve_client(request).ip


def make_key(template: str, request: HttpRequest | None = None, /, **values: object) -> str:
    """Return the key that `template` yields for `request`, or for a request that has `values`.

    Args:
        template: A key template, such as "sms:{mobile|phone}".
        request: If it lacks a value, the result is "".
        **values: In place of `request`, the value of each placeholder. `user` is a user or a
            primary key.

    Raises:
        ImproperlyConfigured: A name is no placeholder, or a value is missing and `ip` is not given.
    """
    if request is None:
        return build_key(conf.get_runtime().clients, parse_template(template), values)
    return run_sync(_build_request_key(SYNC, template, request))


async def amake_key(template: str, request: HttpRequest, /) -> str:
    """The async variant of `make_key(template, request)`, which may load the user."""
    return await _build_request_key(ASYNC, template, request)


async def _build_request_key(executor: Executor, template: str, request: HttpRequest) -> str:
    runtime, key_template = conf.get_runtime(), parse_template(template)
    builder = PermitBuilder(runtime.engine, runtime.clients.resolve_request(request), request, {})
    key_values = await builder.resolve_values(executor, key_template.placeholders)
    return key_template.render_key(key_values) if all(key_values) else ""
