"""Parsing and formatting of rates and durations. Internally, time is in whole milliseconds."""

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.types import Period

type Seconds = float | timedelta
type RateSpec = str | tuple[int, Seconds]

DAY_MS = 86_400_000
NOMINAL_MONTH_MS = 30 * DAY_MS
# Lua computes in doubles. These two bounds keep every sum below 2**53, where doubles are exact.
MAX_LIMIT = 10**14
MAX_DURATION_MS = 3650 * DAY_MS

_UNIT_MS = {"w": 7 * DAY_MS, "d": DAY_MS, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_DURATION_PATTERN = (
    r"(?P<count>[0-9]{1,18})?\s*"
    r"(?P<unit>ms|[smhdwy]|(?:sec|second|min|minute|hr|hour|day|wk|week|mo|month|yr|year)s?)"
)
_RATE_PATTERN = (
    r"(?P<limit>[0-9]{1,18}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,5})(?P<kilo>k?)\s*(?:requests?\s*)?"
    rf"(?:/|per|(?<=\s)(?:an?|in)\s)\s*{_DURATION_PATTERN}"
)


class Rate(NamedTuple):
    limit: int
    period: Period


def parse_rates(value: object) -> list[Rate]:
    """Parse `"1/m; 5/d"` or `(limit, seconds)`. Raise `ConfigurationError` for anything else."""
    match value:
        case Rate():
            return [value]
        case str():
            return [_parse_rate(part, value) for part in split_list(value)]
        case (limit, int() | float() | timedelta() as seconds):
            limit = validate_integer("limit", limit, minimum=0)
            return [Rate(limit, Period(parse_duration(seconds)))]
    raise ConfigurationError(
        f'{value!r} is not a rate. Write "5/m", or a limit and seconds: 5, 60.'
    )


def split_list(text: str) -> list[str]:
    """Return the items of a list of rates or durations. A comma between digits separates none."""
    items = re.split(r";|(?<![0-9]),|,(?![0-9])", text)
    return [item for item in items if item.strip()] or [text]


def build_rate_spec[T](rate: T, period: Seconds | None) -> T | tuple[T, Seconds]:
    """Combine the `rate` and `period` arguments of `hit` and `ratelimit` into one value."""
    if period is None:
        return rate
    if isinstance(period, str) or not isinstance(rate, int | float):
        raise TypeError(
            f"`period` must be seconds or a timedelta after a number, as in (5, 60); got "
            f'({rate!r}, {period!r}). After a rate such as "5/m", pass the other arguments by '
            'keyword, as in key="..." or message="...".'
        )
    return rate, period


def parse_duration(value: str | Seconds) -> int:
    """Return the milliseconds of `"15m"`, of a number of seconds, or of a timedelta."""
    duration_ms: float = 0
    if isinstance(value, timedelta):
        duration_ms = value.total_seconds() * 1000
    elif isinstance(value, str):
        duration_ms = _parse_duration_text(value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        duration_ms = value * 1000
    if not 1 <= duration_ms <= MAX_DURATION_MS:
        raise ConfigurationError(
            f"{value!r} is not a duration between a millisecond and ten years. Write seconds, or "
            'a number and one unit, such as "15m", "2h" or "1d".'
        )
    return round(duration_ms)


def validate_integer(name: str, value: object, *, minimum: int, maximum: int = MAX_LIMIT) -> int:
    """Return `value`, or raise a `ConfigurationError` that names the parameter `name`."""
    if not isinstance(value, int) or isinstance(value, bool) or not minimum <= value <= maximum:
        raise ConfigurationError(
            f"`{name}` must be an integer from {minimum} to {maximum:,}, got {value!r}."
        )
    return value


def format_period(period: Period) -> str:
    """Format `period` in the largest unit that divides it. Stored names contain this text."""
    duration_ms = period.duration_ms
    if period.is_monthly:
        return f"{duration_ms // NOMINAL_MONTH_MS}mo"
    unit = next(unit for unit, unit_ms in _UNIT_MS.items() if duration_ms % unit_ms == 0)
    return f"{duration_ms // _UNIT_MS[unit]}{unit}"


def format_rates(rates: Iterable[Rate]) -> str:
    """Return text that `parse_rates` reads back, such as "5/1m; 100/1d"."""
    return "; ".join(f"{rate.limit}/{format_period(rate.period)}" for rate in rates)


def parse_period(text: str) -> Period:
    """Parse the output of `format_period`."""
    unit = text.lstrip("0123456789")
    return _multiply_unit(int(text.removesuffix(unit)), unit)


def round_up_duration(seconds: int) -> tuple[int, str]:
    """Return `seconds` as a count of the largest unit of which it has about two or more."""
    for unit, unit_seconds in ("day", 86_400), ("hour", 3600), ("minute", 60):
        if seconds > 1.9 * unit_seconds:
            return -(-seconds // unit_seconds), unit
    return seconds, "second"


def format_duration(seconds: int) -> str:
    """Format a duration for operators: "45 seconds", "5 minutes", "24 hours"."""
    count, unit = round_up_duration(seconds)
    return f"{count} {unit}{'' if count == 1 else 's'}"


def _parse_rate(part: str, full_text: str) -> Rate:
    match = _match_text(_RATE_PATTERN, part)
    if not match and re.match(r"\s*[0-9]*[.,][0-9]", part):
        raise ConfigurationError(
            f'{full_text!r} is not a rate, because its limit is not an integer. Write "1/2s" for '
            'half a request per second, and "1000/d" or "1,000/d" for a thousand per day.'
        )
    if not match or not 1 <= _build_period(match).duration_ms <= MAX_DURATION_MS:
        raise ConfigurationError(
            f'{full_text!r} is not a rate. Write "5/m", "5/10m", "100 per 2 days" or "1/m; 5/d". '
            "The units range from second to year, and the maximum period is ten years."
        )
    limit = int(match["limit"].replace(",", "")) * (1000 if match["kilo"] else 1)
    return Rate(validate_integer("limit", limit, minimum=0), _build_period(match))


def _match_text(pattern: str, text: str) -> re.Match[str] | None:
    """Raise `ConfigurationError` for the unit "M"."""
    text = text.removeprefix("\ufeff").strip()
    match = re.fullmatch(pattern, text.lower())
    if match and match["unit"] == "m" and text.endswith("M"):
        raise ConfigurationError(
            f'In {text!r}, "M" could be a minute or a month. Write "min" or "month".'
        )
    return match


def _build_period(match: re.Match[str]) -> Period:
    count, unit = int(match["count"] or 1), match["unit"]
    if unit.startswith("y"):
        return _multiply_unit(12 * count, "mo")
    return _multiply_unit(count, unit[:2] if unit.startswith(("mo", "ms")) else unit[0])


def _parse_duration_text(text: str) -> float:
    """Return the milliseconds of `text`, or 0 if it is invalid. A plain number is seconds."""
    if re.fullmatch(r"\ufeff?\s*[0-9]{1,18}\s*", text):
        return int(text.removeprefix("\ufeff")) * 1000
    if not (match := _match_text(_DURATION_PATTERN, text)):
        return 0
    if match["unit"].startswith("y"):  # twelve nominal months are only 360 days
        return int(match["count"] or 1) * 365 * DAY_MS
    return _build_period(match).duration_ms


def _multiply_unit(count: int, unit: str) -> Period:
    if unit == "mo":
        return Period(count * NOMINAL_MONTH_MS, is_monthly=True)
    return Period(count * _UNIT_MS[unit])
