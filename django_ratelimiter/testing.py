"""Helpers for testing a project's limits without Redis and without sleeping."""

from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from inspect import iscoroutinefunction
from time import time
from typing import Any, cast
from unittest import TestCase

from django_ratelimiter import conf
from django_ratelimiter.stores.memory import IsolatedStore

__all__ = ["FrozenClock", "isolated_limiter"]

_DAY_SECONDS = 86_400


class FrozenClock:
    """A clock that changes only through `advance`.

    It starts at the last midnight UTC, so that a test starts at the start of an `aligned` window.

    Attributes:
        now: The current time, in Unix seconds.
    """

    def __init__(self) -> None:
        self.now = time() // _DAY_SECONDS * _DAY_SECONDS

    def __call__(self) -> float:
        """Return the current time, in Unix seconds."""
        return self.now

    def advance(self, seconds: float | timedelta) -> None:
        """Move the clock forward.

        Args:
            seconds: Seconds or a timedelta.
        """
        self.now += seconds.total_seconds() if isinstance(seconds, timedelta) else seconds

    sleep = advance  # `limiter.acquire` calls this instead of `time.sleep`


class isolated_limiter:
    """Replaces the project's store with an empty in-memory one, and its clock with a frozen one.

    As a context manager, it returns the `FrozenClock`. As a decorator of a test function or a test
    class, it gives each test a new store and clock.

    Args:
        **settings: Keys of `LIMITER`, such as `enable=True`. They take precedence over the
            project's settings and over `override_settings`.

    Raises:
        ImproperlyConfigured: A key or value of `settings` is invalid. The first use of the limiter
            raises this.
    """

    def __init__(self, **settings: object) -> None:
        self._settings = settings
        self._saved_overrides: list[dict[str, object]] = []  # a stack, to make this reentrant

    def __enter__(self) -> FrozenClock:
        """Install a new store and a new clock, and return the clock."""
        store, clock = IsolatedStore(), FrozenClock()
        self._saved_overrides.append(conf.overrides)
        conf.overrides = conf.overrides | {"store": lambda: store, "clock": clock} | self._settings
        conf.reset_runtime()
        return clock

    def __exit__(self, *_: object) -> None:
        """Restore the previous configuration."""
        conf.overrides = self._saved_overrides.pop()
        conf.reset_runtime()

    def __call__[T: Callable[..., Any]](self, test: T) -> T:
        """Decorate `test`.

        Args:
            test: A sync or async test function, a `TestCase` subclass or a pytest class.

        Returns:
            A wrapper of the function; or the class, which is modified in place.
        """
        if isinstance(test, type):
            self._isolate_class(test)
            return test

        @wraps(test)
        def sync_wrapper(*args: object, **kwargs: object) -> object:
            with self:
                return test(*args, **kwargs)

        @wraps(test)
        async def async_wrapper(*args: object, **kwargs: object) -> object:
            with self:
                return await test(*args, **kwargs)

        return cast("T", async_wrapper if iscoroutinefunction(test) else sync_wrapper)

    def _isolate_class(self, cls: Any) -> None:
        if issubclass(cls, TestCase):
            cls.run = self(cls.run)  # `run` includes `setUp` and `tearDown`
            return
        for name in dir(cls):  # a pytest class has no such method, so wrap each test
            if name.startswith("test") and callable(getattr(cls, name)):
                setattr(cls, name, self(getattr(cls, name)))
