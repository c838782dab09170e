"""Functions that a project passes as options."""

from annotationlib import Format
from collections.abc import Awaitable, Sequence
from inspect import iscoroutinefunction, signature
from typing import Any

from asgiref.sync import async_to_sync

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.validators import DOTTED_PATH, resolve_callable
from django_ratelimiter.executors import Executor


class Callback:
    """Wraps a sync or an async function, or its dotted path, for both sync and async callers."""

    def __init__(self, value: object, parameter_names: Sequence[str] = ("request",)) -> None:
        function = self._function = resolve_callable(value)
        call_method = type(function).__call__
        self._is_async = iscoroutinefunction(function) or iscoroutinefunction(call_method)
        self.name = get_qualified_name(function)
        try:
            parameters = signature(function, follow_wrapped=False, annotation_format=Format.STRING)
            parameters.bind(*parameter_names)
        except TypeError:
            message = f"{self.name} must take ({', '.join(parameter_names)})."
            raise ConfigurationError(message) from None
        except ValueError:  # a built-in function without a signature
            pass

    def __call__(self, executor: Executor, *args: object) -> Awaitable[Any]:
        if self._is_async:
            return executor.call_variant(self._call_from_sync, self._function, *args)
        return executor.call_blocking(self._function, *args)

    def _call_from_sync(self, *args: object) -> object:
        return async_to_sync(self._function)(*args)


def is_callback(value: object) -> bool:
    """Return True for a callable, and for text that has the form of a dotted path."""
    return callable(value) or (isinstance(value, str) and bool(DOTTED_PATH.fullmatch(value)))


def get_qualified_name(target: object) -> str:
    """Return the dotted name of a function or a class; for an instance, that of its class."""
    if hasattr(target, "__qualname__"):
        return f"{target.__module__}.{target.__qualname__}"
    return get_qualified_name(type(target))
