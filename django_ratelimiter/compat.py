"""Every private name of another library that this package uses.

tests/test_compat.py exercises each of them, so that an upstream rename fails a test.
"""

import logging
import os
import sys
from asyncio import AbstractEventLoop, TimerHandle
from copy import copy
from functools import cache
from ssl import SSLContext
from typing import Any

from django.core.cache.backends.redis import RedisCache
from django.core.handlers.asgi import ASGIRequest
from django.db.backends.base.base import BaseDatabaseWrapper
from django.dispatch import Signal
from django.http import HttpRequest
from django.utils.functional import LazyObject, empty
from redis import Redis


class RobustSignal(Signal):
    """A signal whose `send_robust` also tolerates a failing receiver with no `__qualname__`."""

    def has_receivers(self) -> bool:
        """Return False if nothing is connected. Unlike `has_listeners`, this takes no lock."""
        return bool(self.receivers)

    def _log_robust_failure(self, receiver: object, error: Exception) -> None:
        logger = logging.getLogger("django_ratelimiter")
        logger.error("The signal receiver %r raised an exception.", receiver, exc_info=error)


def get_django_request(request: Any) -> HttpRequest:
    """Return the `HttpRequest` of `request`. DRF's wrapper proxies reads to it, but not writes."""
    if isinstance(request, HttpRequest):
        return request
    is_drf_request = hasattr(request, "parser_context")
    django_request: HttpRequest = request._request if is_drf_request else request
    return django_request


def get_cached_user(request: HttpRequest) -> object:
    """Return `request.user` if it is already loaded, or else None. This runs no query."""
    user = vars(request).get("user")
    if issubclass(type(user), LazyObject):
        user = vars(user)["_wrapped"]
    return None if user is empty else user


def has_body_stream(request: HttpRequest) -> bool:
    """Return False for a bare `HttpRequest()`, whose `body` raises AttributeError."""
    return hasattr(request, "_stream") or hasattr(request, "_body")


def get_stream_size(request: Any) -> int:
    """Return the size in bytes of an unread, seekable ASGI body, or 0 for any other body."""
    if not isinstance(request, ASGIRequest) or request._read_started:  # type: ignore[attr-defined]
        return 0
    stream = request._stream
    size: int = stream.seek(0, os.SEEK_END) if stream.seekable() else 0
    rewind_body(request)
    return size


def rewind_body(request: Any) -> None:
    """Seek to the start of an unread body.

    Under ASGI, Django seeks to the end to measure the body, and does not rewind an oversized one.
    """
    if not request._read_started and request._stream.seekable():
        request._stream.seek(0)


def list_timers(loop: AbstractEventLoop) -> list[TimerHandle]:
    """Return the timers of asyncio's own `loop`. Other loops, such as uvloop, report none."""
    return list(getattr(loop, "_scheduled", ()))


def is_test_environment() -> bool:
    """Return True from `setup_test_environment()`, which test runners call, to its teardown."""
    module = sys.modules.get("django.test.utils")
    return module is not None and hasattr(module._TestState, "saved_data")


def is_in_test_case(connection: BaseDatabaseWrapper) -> bool:
    """Return True if `connection` is in the transaction that a `TestCase` rolls back."""
    return any(block._from_testcase for block in connection.atomic_blocks)  # type: ignore[attr-defined]


def is_in_own_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Return True if `connection` is in an atomic block other than those of a `TestCase`."""
    return not all(block._from_testcase for block in connection.atomic_blocks)  # type: ignore[attr-defined]


def get_redis_client(backend: RedisCache) -> Redis:
    """Return the redis-py client that Django's built-in Redis cache `backend` writes with."""
    client: Redis = backend._cache.get_client(write=True)
    return client


def get_connection_config(client: Any) -> tuple[list[str], Any]:
    """Return the URLs of the django-redis `client`, and a connection factory that shares no pool.

    django-redis caches pools by URL alone, so a cached pool may have another alias's options.
    """
    factory = copy(client.connection_factory)
    factory._pools = type(factory._pools)()
    return list(client._server), factory


def build_ssl_context(builder: Any) -> SSLContext:
    """Return a new context from redis-py's `RedisSSLContext`, bypassing that library's cache."""
    context: SSLContext = builder._build()
    return context


def get_forced_master_ip(sentinel: object) -> str | None:
    """Return the `force_master_ip` of a `Sentinel`. valkey-py has no such option."""
    return getattr(sentinel, "_force_master_ip", None)


def is_ninja_operation(function: object) -> bool:
    """Return True if `function` is a registered Ninja operation. This imports Ninja."""
    return hasattr(function, _get_ninja_attribute())


@cache
def _get_ninja_attribute() -> str:
    """Return the name of the attribute that Ninja sets on an operation's function.

    Raises:
        AttributeError: The installed version of Ninja does not set that attribute.
    """
    from ninja import Router  # noqa: PLC0415 - Ninja is optional

    attribute_name = "_ninja_operation"
    sample_operation = Router().get("/")(lambda request: None)
    getattr(sample_operation, attribute_name)
    return attribute_name
