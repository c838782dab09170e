"""From the arguments of a direct call to its permit requests and its times."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, timedelta
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from math import ceil
from typing import Any

from django_ratelimiter.core.calendar_windows import AnchorValue, parse_anchor
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.keys import normalize_key
from django_ratelimiter.core.rates import MAX_DURATION_MS, MAX_LIMIT, Seconds, parse_duration
from django_ratelimiter.core.specs import Ban, build_counter_specs, parse_thresholds
from django_ratelimiter.core.types import Algorithm, PermitRequest, new_tuple
from django_ratelimiter.engine.engine import Engine


class CallKind(Enum):
    HIT = auto()
    RESERVATION = auto()


def build_requests(
    engine: Engine,
    kind: CallKind,
    key: str,
    rate: int | str,
    period: Seconds | None,
    /,
    *,
    cost: int = 1,
    algorithm: str | None = None,
    burst: int | None = None,
    ban: Ban | None = None,
    group: str | None = None,
    anchor: AnchorValue | None = None,
    on_outage: str | None = None,
    soft: bool = False,
    thresholds: Iterable[float] | None = None,
    store: str | None = None,
) -> tuple[PermitRequest, ...]:
    """Return one request for each rate. Raise `ConfigurationError` for an invalid argument."""
    if type(cost) is not int or cost < 1:
        raise ConfigurationError(f"`cost` must be an integer from 1 up, got {cost!r}.")
    hashed_key = build_call_key(engine, key, store)
    default_algorithm = engine.default_algorithm
    # A provider counts in any period. `burst` and `thresholds` need another algorithm.
    needs_sliding = kind is CallKind.RESERVATION and not (burst or thresholds)
    if needs_sliding and engine.store.select_store(hashed_key).supports_reservations:
        default_algorithm = Algorithm.SLIDING
    specs = build_counter_specs(
        rate,
        period,
        group or "",
        algorithm,
        burst,
        tuple(ban) if type(ban) is list else ban,  # hashable, so that the specs are cached
        on_outage,
        anchor is not None,
        True,  # is_refundable
        default_algorithm,
        soft,
        () if thresholds is None else parse_thresholds(thresholds),
        store,
    )
    cost, parsed_anchor = min(cost, MAX_LIMIT + 1), None if anchor is None else parse_anchor(anchor)
    return tuple(
        [new_tuple(PermitRequest, (hashed_key, spec, cost, None, parsed_anchor)) for spec in specs]
    )


def build_call_key(engine: Engine, key: str, store: str | None) -> str:
    """Return the hash of `key`, routed to the database if `store` is set."""
    hashed_key = normalize_key(validate_key(key), engine.namespace)
    return hashed_key if store is None else engine.store.route_to_database(hashed_key)


def validate_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f'`key` must be a string such as f"user:{{pk}}", got {type(key).__name__}.')
    return key


def parse_max_wait(parameter_name: str, value: Seconds | None) -> int:
    """Return the milliseconds of a `timeout` or a `max_delay`. None is the maximum duration."""
    if value is None:
        return MAX_DURATION_MS
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and seconds >= 0):
        raise ConfigurationError(
            f"`{parameter_name}` must be non-negative seconds or a timedelta, got {value!r}."
        )
    return round(min(seconds * 1000, MAX_DURATION_MS))


def parse_pause_duration(value: object, now_ms: int) -> int:
    """Convert seconds, a timedelta or a Retry-After header to milliseconds; a past date to 0."""
    seconds: Any = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str):
        seconds = _parse_retry_after(value.removeprefix("\ufeff").strip(), now_ms)
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not (is_number and 0 <= seconds * 1000 <= MAX_DURATION_MS):
        raise ConfigurationError(
            "`duration` must be seconds up to ten years, a timedelta, or the text of a Retry-After "
            f"header; got {value!r:.100}."
        )
    return ceil(round(float(seconds) * 1000, 3))


def _parse_retry_after(text: str, now_ms: int) -> float | None:
    if re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18})?", text):
        return float(text)
    with suppress(ConfigurationError):
        return parse_duration(text) / 1000
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(text)
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now_ms / 1000, 0)
    return None
