"""The usage of calendar windows, which outlives their counters."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from django_ratelimiter.core.rates import format_period
from django_ratelimiter.core.specs import parse_counter_name

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class WindowUsage(NamedTuple):
    """The usage of one window as a store has it, or an amount to add to that."""

    key: str
    counter_name: str
    end_ms: int  # with the fields above, this identifies the window
    start_ms: int
    first_used_at_ms: int
    used: int


@dataclass(frozen=True, slots=True)
class UsagePeriod:
    """The usage of one client in one calendar window.

    Attributes:
        start: The start of the window, in UTC.
        end: The start of the next window. It is in the future while this one is open.
        used: The total cost, after settlements and refunds. A reset does not lower it.
        period: The period of the rate, such as "1mo" or "1d".
    """

    start: datetime
    end: datetime
    used: int
    period: str


def build_history(usages: Iterable[WindowUsage]) -> list[UsagePeriod]:
    """Return the periods of `usages`, newest first. Those of one rate never overlap."""
    windows = sorted(usages, key=attrgetter("counter_name", "first_used_at_ms", "end_ms"))
    for older_index, newer_index in pairwise(range(len(windows))):
        older, newer = windows[older_index], windows[newer_index]
        if older.counter_name == newer.counter_name and newer.start_ms < older.end_ms:
            boundary_ms = _get_boundary(older, newer)
            windows[older_index] = older._replace(end_ms=boundary_ms)
            windows[newer_index] = newer._replace(start_ms=boundary_ms)
    periods = [
        UsagePeriod(
            start=_EPOCH + timedelta(milliseconds=window.start_ms),
            end=_EPOCH + timedelta(milliseconds=window.end_ms),
            used=max(window.used, 0),  # a refund can precede the replay of its hit
            period=format_period(parse_counter_name(window.counter_name).period),
        )
        for window in windows
    ]
    return sorted(periods, key=attrgetter("end", "start"), reverse=True)


def _get_boundary(older: WindowUsage, newer: WindowUsage) -> int:
    """Return the time that separates two windows that overlap, because their anchor moved."""
    is_closed_early = newer.first_used_at_ms < older.end_ms
    if is_closed_early and newer.start_ms > older.start_ms:
        return newer.start_ms
    return min(newer.first_used_at_ms, older.end_ms)
