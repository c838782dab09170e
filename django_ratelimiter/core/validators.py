"""Parsers for settings and options, as Python values or as text from the environment.

Each raises `ConfigurationError` for an invalid value.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from django.utils.module_loading import import_string

from django_ratelimiter.core.errors import ConfigurationError

DOTTED_PATH = re.compile(r"\s*[^\W\d]\w*(\.[^\W\d]\w*)+\s*")
_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True)
_BOOLEANS |= dict.fromkeys(("false", "0", "no", "off"), False)


def validate_keys(mapping: object, label: str, choices: Collection[str]) -> dict[str, Any]:
    """Return `mapping` with normalized keys, each of which must occur once and be in `choices`."""
    if not isinstance(mapping, Mapping):
        raise ConfigurationError(f"Expected a dict of {label}s, got {mapping!r}.")
    normalized = {}
    for key, value in mapping.items():
        name = parse_choice(key, label, choices)
        if name in normalized:
            raise ConfigurationError(f"The {label} {name!r} is given twice. Remove one.")
        normalized[name] = value
    return normalized


def parse_choice(value: object, label: str, choices: Collection[str]) -> str:
    """Return the item of `choices` that `value` names, in any case and with any separator."""
    name = re.sub("[ -]", "_", _normalize_token(value))
    if name not in choices:
        raise ConfigurationError.from_unknown_choice(label, name, choices)
    return name


def parse_boolean(value: object) -> bool:
    if (token := _normalize_token(value)) not in _BOOLEANS:
        raise ConfigurationError(f"Expected True or False, got {value!r}.")
    return _BOOLEANS[token]


def parse_number[N: float](value: object, number_type: type[N], minimum: N, maximum: N) -> N:
    with suppress(ValueError):
        if minimum <= (number := number_type(_normalize_token(value))) <= maximum:
            return number
    raise ConfigurationError(f"Expected a number from {minimum} to {maximum}, got {value!r}.")


def resolve_callable(value: object) -> Callable[..., Any]:
    """Return `value` if it is callable, or import the callable that its dotted path names."""
    try:
        target: object = import_string(value.strip()) if isinstance(value, str) else value
    except ImportError as error:
        raise ConfigurationError(f"Cannot import {value!r}: {error}.") from error
    if not callable(target):
        raise ConfigurationError(f"Expected a callable or its dotted path, got {value!r}.")
    return target


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefix `location` to the message of a configuration error that the block raises."""
    try:
        yield
    except (ConfigurationError, TypeError) as error:
        raise ConfigurationError(f"{location}: {error}") from error.__cause__


def _normalize_token(value: object) -> str:
    return str(value).removeprefix("\ufeff").strip().lower()
