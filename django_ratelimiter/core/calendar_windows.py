"""Windows that follow the calendar: months, and any period that repeats from an anchor."""

from calendar import monthrange
from collections.abc import Hashable
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.rates import DAY_MS, NOMINAL_MONTH_MS
from django_ratelimiter.core.types import Anchor, Period

#: What `anchor=` accepts: the start of one window, or a time zone.
type AnchorValue = datetime | tzinfo

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DEFAULT_ANCHOR = Anchor(UTC)
_DEFAULT_ORIGIN = date(2001, 1, 1)  # a Monday, and the first day of a month and of a year


class Window(NamedTuple):
    """In Unix milliseconds. The end is the start of the next window."""

    start_ms: int
    end_ms: int


def parse_anchor(value: object) -> Anchor:
    """Convert an aware datetime or a time zone. Raise `ConfigurationError` for anything else."""
    origin, zone = (value, value.tzinfo) if isinstance(value, datetime) else (None, value)
    if isinstance(zone, tzinfo) and isinstance(zone, Hashable):  # dateutil's zones are unhashable
        return Anchor(zone, origin)
    raise ConfigurationError(
        f"`anchor` must be a ZoneInfo, or a datetime in one or in UTC; got {value!r}. Write "
        'ZoneInfo("Europe/Berlin"), or datetime(2027, 1, 15, tzinfo=ZoneInfo("Europe/Berlin")).'
    )


def get_window(now_ms: int, period: Period, anchor: Anchor | None) -> Window:
    """Return the window that contains `now_ms`."""
    anchor, period_ms = anchor or _DEFAULT_ANCHOR, period.duration_ms
    if period_ms % DAY_MS:
        origin = anchor.origin or _get_default_origin(now_ms, period_ms, anchor.zone)
        start_ms = now_ms - (now_ms - _to_unix_ms(origin)) % period_ms
        return Window(start_ms, start_ms + period_ms)
    # Rounding down to the hour makes the call cacheable. That window is nearly always still open.
    window = _get_calendar_window(now_ms - now_ms % 3_600_000, period, anchor)
    return window if window.end_ms > now_ms else _get_calendar_window(window.end_ms, period, anchor)


def get_origin_ms(anchor: Anchor | None) -> int:
    """Return the Unix milliseconds of a datetime anchor, or 0 for any other."""
    return _to_unix_ms(anchor.origin) if anchor and anchor.origin else 0


def _get_default_origin(now_ms: int, period_ms: int, zone: tzinfo) -> datetime:
    """Return today's midnight if the period divides a day, or else a fixed midnight."""
    divides_day = DAY_MS % period_ms == 0
    day = datetime.fromtimestamp(now_ms // 1000, zone) if divides_day else _DEFAULT_ORIGIN
    return datetime.combine(day, time(), zone)


@lru_cache(maxsize=4096)
def _get_calendar_window(now_ms: int, period: Period, anchor: Anchor) -> Window:
    """Return the window of a period of whole days or whole months."""
    origin = anchor.origin or datetime.combine(_DEFAULT_ORIGIN, time(), anchor.zone)
    today = datetime.fromtimestamp(now_ms // 1000, anchor.zone)
    if period.is_monthly:
        step, add_units = period.duration_ms // NOMINAL_MONTH_MS, _add_months
        elapsed_units = (today.year - origin.year) * 12 + today.month - origin.month
    else:
        step, add_units = period.duration_ms // DAY_MS, _add_days
        elapsed_units = today.toordinal() - origin.toordinal()
    unit_count = elapsed_units - elapsed_units % step
    while (end_ms := _to_unix_ms(add_units(origin, unit_count))) <= now_ms:
        unit_count += step
    return Window(_to_unix_ms(add_units(origin, unit_count - step)), end_ms)


def _add_months(origin: datetime, count: int) -> datetime:
    year, month_index = divmod(origin.year * 12 + origin.month - 1 + count, 12)
    _, day_count = monthrange(year, month_index + 1)
    return origin.replace(year, month_index + 1, min(origin.day, day_count))


def _add_days(origin: datetime, count: int) -> datetime:
    return origin + timedelta(count)  # wall-clock arithmetic, which follows daylight saving time


def _to_unix_ms(value: datetime) -> int:
    return round((value - _EPOCH).total_seconds() * 1000)
