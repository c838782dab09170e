"""The output of `manage.py ratelimit`.

A `serialize_*` function defines the fields of `--json`, which are a public interface. A
`format_*_row` function defines the columns of a table, where those differ from the fields.
"""

from collections.abc import Mapping, Sequence

from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.history import UsagePeriod
from django_ratelimiter.core.rates import format_duration, format_period
from django_ratelimiter.core.specs import parse_ban
from django_ratelimiter.core.types import Algorithm, Period
from django_ratelimiter.operations.inventory import LimitRegistration
from django_ratelimiter.operations.lookup import CounterReport
from django_ratelimiter.operations.reports import (
    RECENT_MINUTE_COUNT,
    ClientStatistics,
    ControlDescription,
    LimitStatistics,
    format_rate,
)
from django_ratelimiter.policy.callbacks import Callback
from django_ratelimiter.policy.limits import Limit

type Row = Mapping[str, object]


def serialize_counter(counter: CounterReport) -> Row:
    return {
        "name": counter.limit_name,
        "period": counter.formatted_period,
        "algorithm": counter.algorithm,
        "limit": counter.spec.limit if counter.spec else None,
        "used": counter.used,
        "refused": counter.rejected_count,
        "seconds_left": counter.ttl_seconds,
        "ban_seconds_left": counter.ban_ttl_seconds,
    }


def serialize_usage_period(period: UsagePeriod) -> Row:
    return {
        "start": period.start.isoformat(),
        "end": period.end.isoformat(),
        "period": period.period,
        "used": period.used,
    }


def serialize_control(control: Control) -> Row:
    return {
        "id": control.id,
        "kind": control.kind,
        "target": control.target,
        "rate": control.rate,
        "key": control.key,
        "note": control.note,
        "ends_at": control.expires_at_ms // 1000,
    }


def serialize_limit_statistics(statistics: LimitStatistics) -> Row:
    return {
        "limit": statistics.limit_name,
        "allowed_5m": sum(statistics.allowed_counts[-RECENT_MINUTE_COUNT:]),
        "refused_5m": sum(statistics.rejected_counts[-RECENT_MINUTE_COUNT:]),
        "allowed_1h": sum(statistics.allowed_counts),
        "refused_1h": sum(statistics.rejected_counts),
    }


def serialize_client_statistics(statistics: ClientStatistics) -> Row:
    return {
        "address": statistics.ip_address,
        "user": statistics.user_pk,
        "limit": statistics.limit_name,
        "allowed": statistics.allowed_count,
        "refused": statistics.rejected_count,
        "state": statistics.state,
    }


def serialize_registration(registration: LimitRegistration, default_algorithm: Algorithm) -> Row:
    limit = registration.limit
    options = limit.options
    if isinstance(options.rate, Callback):
        rate_text = options.rate.name
    else:
        rate_text = "; ".join(map(format_rate, limit.get_specs(default_algorithm)))
    return {
        "url": registration.url or "-",
        "methods": ",".join(sorted(options.methods)) or "all",
        "rate": rate_text,
        "key": options.key_label,
        "options": _format_options(limit, default_algorithm),
        "name": limit.name,
    }


def format_counter_row(counter: CounterReport) -> Row:
    return {
        "limit": counter.limit_name,
        "window": f"{counter.formatted_period} {counter.algorithm}",
        "used": counter.format_usage(),
        "refused": counter.rejected_count,
        "time_left": format_duration(counter.ttl_seconds),
        "ban": format_duration(counter.ban_ttl_seconds) if counter.ban_ttl_seconds else "-",
    }


def format_control_row(description: ControlDescription) -> Row:
    return {
        "id": description.id,
        "kind": description.kind,
        "target": description.target,
        "ends_in": description.time_left,
        "note": description.note,
    }


def format_table(rows: Sequence[Row]) -> list[str]:
    """Return the lines of a table, whose header is the keys of the first of `rows`."""
    table = [[name.upper().replace("_", " ") for name in rows[0]]]
    for row in rows:
        table.append([escape_control_characters(str(value)) for value in row.values()])
    column_widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for cells in table:
        padded_cells = map(str.ljust, cells, column_widths, strict=True)
        lines.append("  ".join(padded_cells).rstrip())
    return lines


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that a note or a key cannot inject terminal sequences."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def _format_options(limit: Limit, default_algorithm: Algorithm) -> str:
    """Return the algorithms of `limit` and its non-default options, separated by commas."""
    options = limit.options
    algorithms = [spec.algorithm for spec in limit.get_specs(default_algorithm)]
    labels: list[str] = list(dict.fromkeys(algorithms or [options.algorithm or default_algorithm]))
    if options.on_outage:
        labels.append(f"on_outage {options.on_outage}")
    if options.burst:
        labels.append(f"burst {getattr(options.burst, 'name', options.burst)}")
    if isinstance(options.concurrent, Callback):
        labels.append(f"concurrent {options.concurrent.name}")
    if options.store is not None:
        labels.append("store database")
    if options.status_code:
        labels.append(f"status {options.status_code}")
    if options.ban:
        durations = [format_period(Period(duration_ms)) for duration_ms in parse_ban(options.ban)]
        labels.append(f"ban {' '.join(durations)}")
    for name in "anchor", "skip_if", "count_if", "reset_if", "final_cost", "soft", "thresholds":
        if getattr(options, name):
            labels.append(name)
    if not options.block:
        labels.append("not blocking")
    return ", ".join(labels)
