"""Compare the latency that each rate-limiting library adds to a view."""

import re
from pathlib import Path

from django.test import override_settings

from benchmarks.chart import render_bar_chart
from benchmarks.competitors import (
    ASYNC_BUILDERS,
    SYNC_BUILDERS,
    THROTTLE_BUILDERS,
    build_django_ratelimiter_view,
    build_empty_script_view,
)
from benchmarks.harness import (
    CLIENT_COUNT,
    HIGH_LIMIT,
    async_ok_view,
    build_requests,
    generate_ip_addresses,
    ok_view,
    print_table,
    run_interleaved,
)

ONE_RATE = [(HIGH_LIMIT, "h")]
THREE_RATES = [(HIGH_LIMIT, "m"), (HIGH_LIMIT, "h"), (HIGH_LIMIT, "d")]


def measure_views(
    server, rates, builders=SYNC_BUILDERS, baseline=ok_view, client_count=CLIENT_COUNT, **options
):
    views = {name: build_view(server, rates) for name, build_view in builders.items()}
    return run_interleaved({"": baseline} | views, build_requests(client_count), **options)


def measure_flood(server):
    view, [request] = build_django_ratelimiter_view(server, [(1, "h")]), build_requests(1)
    initial_round_trips = server.count_round_trips()
    for _ in range(100_000):
        view(request)
    round_trips = server.count_round_trips() - initial_round_trips
    print(f"Flood: {round_trips} of 100,000 requests reached Redis.")
    return measure_views(server, [(1, "h")], client_count=1, expected_status=429)


def measure_with_settings(server, **limiter_settings):
    with override_settings(LIMITER=limiter_settings):
        return measure_views(
            server, ONE_RATE, {"django_ratelimiter": build_django_ratelimiter_view}
        )


def measure_throttles(server, rates):
    return measure_views(server, rates, THROTTLE_BUILDERS, THROTTLE_BUILDERS["DRF"](server, []))


def main(server, arguments):
    scenarios = {
        "One limit": lambda: measure_views(
            server, ONE_RATE, SYNC_BUILDERS | {"empty script": build_empty_script_view}
        ),
        "Three limits": lambda: measure_views(server, THREE_RATES),
        "Flood": lambda: measure_flood(server),
        "One DRF throttle": lambda: measure_throttles(server, ONE_RATE),
        "Three DRF throttles": lambda: measure_throttles(server, THREE_RATES),
        "Async": lambda: measure_views(server, ONE_RATE, ASYNC_BUILDERS, async_ok_view),
        "50 concurrent async hits": lambda: measure_views(
            server, ONE_RATE, ASYNC_BUILDERS, async_ok_view, concurrency=50
        ),
        "Allowlisted (10,000 entries)": lambda: measure_with_settings(
            server, ip_whitelist=generate_ip_addresses(10_000)
        ),
        "Disabled": lambda: measure_with_settings(server, enable=False),
    }
    results = {}
    for name, measure_scenario in scenarios.items():
        if re.search(arguments.only, name, re.IGNORECASE):
            server.client.flushall()
            results[name] = measure_scenario()
    rows = ([name, *_format_cells(row)] for name, row in results.items())
    print_table(["µs added", *SYNC_BUILDERS, "empty script"], *rows)
    if arguments.chart:
        Path(arguments.chart).write_text(
            render_bar_chart({name: row for name, row in results.items() if len(row) > 1})
        )


def _format_cells(row):
    """Format each library's latency in `row`, with its ratio to django_ratelimiter's."""
    cells = {name: f"{latency_us:.1f}" for name, latency_us in row.items()}
    for name in row.keys() & SYNC_BUILDERS.keys() - {"django_ratelimiter"}:
        cells[name] += f" ({row[name] / row['django_ratelimiter']:.2f}x)"
    return [cells.get(name, "") for name in [*SYNC_BUILDERS, "empty script"]]
