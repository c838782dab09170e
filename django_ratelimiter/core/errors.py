"""Errors in the configuration, and failures of the store."""

from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import Self

from django.core.exceptions import ImproperlyConfigured


class ConfigurationError(ImproperlyConfigured, ValueError):
    """An invalid setting or argument. The message names the fix."""

    @classmethod
    def from_unknown_choice(cls, label: str, value: object, choices: Collection[str]) -> Self:
        """Create the error for a `value` that is not in `choices`, suggesting the closest one."""
        if closest := get_close_matches(str(value), choices, n=1, cutoff=0.7):
            return cls(f"Unknown {label} {value!r}. Did you mean {closest[0]!r}?")
        return cls(f"Unknown {label} {value!r}. Use one of: {', '.join(sorted(choices))}.")


class StoreError(Exception):
    """The store did not reply in time, or replied with an error."""

    may_have_run = True  # if False, sending the command again is safe
    rejects_only_writes = False  # the node is full or read-only
    is_specific_to_command = False  # other commands may succeed on the same node

    @classmethod
    def from_exception(cls, cause: Exception) -> Self:
        """Wrap `cause`, keeping its type in the message."""
        if isinstance(cause, StoreError):
            error = cls(str(cause))
            error.may_have_run = cls.may_have_run and cause.may_have_run
            error.rejects_only_writes = cause.rejects_only_writes
            error.is_specific_to_command = cls.may_have_run and cause.is_specific_to_command
        else:
            error = cls(f"{type(cause).__name__}: {cause}")
        error.__cause__ = cause
        return error


class CommandNotSentError(StoreError):
    """The failure occurred before the command was sent."""

    may_have_run = False


class CrossSlotError(Exception):
    """The store did not run a command, because its keys are in different hash slots."""


def wrap_store_errors[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Wrap a third-party function so that any exception from it becomes a `StoreError`."""

    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise StoreError.from_exception(error) from error

    return wrapper
