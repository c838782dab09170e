"""Formats limits and their statistics for the admin page."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from django.utils.translation import gettext as _

from django_ratelimiter.core.rates import DAY_MS, NOMINAL_MONTH_MS, format_duration, format_period
from django_ratelimiter.core.types import Algorithm, CounterSpec, Period
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.operations.inventory import LimitInventory
from django_ratelimiter.operations.reports import LimitStatistics
from django_ratelimiter.policy.callbacks import Callback
from django_ratelimiter.policy.limits import Limit

# In the units of the chart's `viewBox`.
_CHART_HEIGHT = 24
_BAR_WIDTH = 2
_BAR_SPACING = 3


class ChartPaths(NamedTuple):
    """SVG path data, with one bar for each minute."""

    total: str
    rejected: str


class LimitRow(NamedTuple):
    name: str
    registration_labels: list[str]  # the URL, rates and key of each registration
    has_missing_field: bool
    chart_paths: ChartPaths
    allowed_count: int
    rejected_count: int


def build_limit_row(
    runtime: Runtime, inventory: LimitInventory, statistics: LimitStatistics
) -> LimitRow:
    labels = []
    for registration in inventory.find_by_group_hash(statistics.group_hash):
        label = format_limit(runtime, registration.limit)
        labels.append(f"{registration.url} · {label}" if registration.url else label)
    return LimitRow(
        statistics.limit_name,
        labels,
        statistics.has_missing_field,
        _build_chart_paths(statistics),
        sum(statistics.allowed_counts),
        sum(statistics.rejected_counts),
    )


def format_limit(runtime: Runtime, limit: Limit) -> str:
    """Return the rates and the key of `limit`, such as "5 a minute · ip:{ip}"."""
    if isinstance(limit.options.rate, Callback):
        rates = _("a rate that depends on the request")
    else:
        specs = limit.get_specs(runtime.engine.default_algorithm)
        rates = join_unique(format_localized_rate(spec) for spec in specs)
    return f"{rates} · {limit.options.key_label}"


def format_localized_rate(spec: CounterSpec) -> str:
    """Return text such as "5 a minute", in the active language."""
    formats_by_period = {
        Period(1000): _("%(number)s a second"),
        Period(60_000): _("%(number)s a minute"),
        Period(3_600_000): _("%(number)s an hour"),
        Period(DAY_MS): _("%(number)s a day"),
        Period(7 * DAY_MS): _("%(number)s a week"),
        Period(NOMINAL_MONTH_MS, is_monthly=True): _("%(number)s a month"),
    }
    if spec.algorithm is Algorithm.CONCURRENT:
        rate_format = _("%(number)s at once")
    else:
        rate_format = formats_by_period.get(spec.period, _("%(number)s in %(period)s"))
    seconds, remainder_ms = divmod(spec.period.duration_ms, 1000)
    if remainder_ms or spec.period.is_monthly:
        period_text = format_period(spec.period)
    else:
        period_text = format_duration(seconds)
    return rate_format % {"number": f"{spec.limit:,}", "period": period_text}


def join_unique(texts: Iterable[str]) -> str:
    """Join the distinct, non-empty items of `texts` with commas."""
    return ", ".join(text for text in dict.fromkeys(texts) if text)


def _build_chart_paths(statistics: LimitStatistics) -> ChartPaths:
    counts_by_minute = zip(statistics.allowed_counts, statistics.rejected_counts, strict=True)
    total_counts = [allowed + rejected for allowed, rejected in counts_by_minute]
    max_count = max(total_counts)
    return ChartPaths(
        total=_build_bar_path(total_counts, max_count),
        rejected=_build_bar_path(statistics.rejected_counts, max_count),
    )


def _build_bar_path(counts: Sequence[int], max_count: int) -> str:
    """Return a bar for each nonzero item of `counts`. `max_count` has the full height."""
    bars = []
    for index, count in enumerate(counts):
        if count:
            height = max(count * _CHART_HEIGHT // max_count, 1)
            bars.append(f"M{index * _BAR_SPACING} {_CHART_HEIGHT}v-{height}h{_BAR_WIDTH}v{height}z")
    return "".join(bars)
