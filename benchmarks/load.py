"""Load test of the example project under gunicorn and uvicorn, with wrk on loopback."""

import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from itertools import cycle
from statistics import median
from time import perf_counter

from benchmarks.harness import CLIENT_COUNT, HIGH_LIMIT, generate_ip_addresses, print_table
from django_ratelimiter import limiter, normalize_key
from django_ratelimiter.core.specs import SELECTABLE_ALGORITHMS, build_counter_specs
from django_ratelimiter.core.types import PermitRequest, PreparedBatch
from django_ratelimiter.executors import SYNC
from django_ratelimiter.stores.scripts import (
    ACQUISITION_FILES,
    SERVER_CLOCK_LUA,
    encode_acquisition,
    load_script,
)
from tests.servers import ROOT, start_web_server

SERVERS = {
    "gunicorn": "gunicorn config.wsgi --bind 127.0.0.1:$PORT --log-level warning",
    "uvicorn": "uvicorn config.asgi:application --port $PORT --log-level warning --lifespan off",
}
LIMITERS = "none", "django_ratelimiter", "django-ratelimit"
MILLISECONDS_PER_UNIT = {"us": 0.001, "ms": 1, "s": 1000}


def run_wrk(url, duration_seconds):
    command = ["wrk", "-t1", "-c8", f"-d{duration_seconds}s", "--latency", url]
    report = subprocess.check_output(command, text=True)
    if "Non-2xx" in report:
        raise SystemExit(report)
    p99, unit = re.search(r"99%\s+([\d.]+)(\w+)", report).groups()
    request_count, rate = re.search(
        r"(\d+) requests in.*Requests/sec:\s+([\d.]+)", report, re.S
    ).groups()
    return int(request_count), float(rate), float(p99) * MILLISECONDS_PER_UNIT[unit]


def measure_web_server(server, server_name, limiter_name):
    def get_redis_cpu_seconds():
        cpu_info = server.client.info("cpu")
        return cpu_info["used_cpu_sys"] + cpu_info["used_cpu_user"]

    with (
        tempfile.TemporaryDirectory() as directory,
        start_web_server(
            *SERVERS[server_name].split(),
            DJANGO_SETTINGS_MODULE="benchmarks.load_settings",
            PYTHONPATH=str(ROOT),
            DEBUG="0",
            DEMO_DIR=directory,
            HOME=directory,
            REDIS_URL=server.url,
            LIMITED_BY=limiter_name,
        ) as port,
    ):
        run_wrk(url := f"http://127.0.0.1:{port}/{server_name}", 2)
        initial_cpu_seconds = get_redis_cpu_seconds()
        request_count, rate, p99 = run_wrk(url, 5)
        return rate, p99, (get_redis_cpu_seconds() - initial_cpu_seconds) / request_count * 1e6


def measure_redis_throughput(server, algorithm, duration_seconds=3):
    """Return decisions per second, sending prebuilt script calls over 64 connections."""
    limiter.hit("load-script", "1/s")
    [counter] = build_counter_specs(HIGH_LIMIT, 3600, "", algorithm)
    permit_requests = [
        PermitRequest(normalize_key(ip_address), counter, 1)
        for ip_address in generate_ip_addresses(CLIENT_COUNT)
    ]
    script = load_script(*ACQUISITION_FILES, prelude=SERVER_CLOCK_LUA)
    now_ms = limiter.engine.start_operation(SYNC).now_ms
    commands = cycle(
        [
            encode_acquisition(script, PreparedBatch((permit_request,)), now_ms)
            for permit_request in permit_requests
        ]
    )
    with ExitStack() as stack:
        address = "127.0.0.1", server.port
        sockets = [stack.enter_context(socket.create_connection(address)) for _ in range(64)]
        for connection in sockets:
            connection.sendall(next(commands))
        request_count, deadline = 0, perf_counter() + duration_seconds
        while perf_counter() < deadline:
            for connection in sockets:
                request_count += connection.recv(256).startswith(b"$")
                connection.sendall(next(commands))
    return request_count / duration_seconds


def main(server, arguments):
    if not shutil.which("wrk"):
        raise SystemExit("This suite needs wrk on PATH.")
    cases = [
        (server_name, limiter_name)
        for server_name in SERVERS
        for limiter_name in LIMITERS
        if re.search(arguments.only, server_name)
    ]
    rounds = [[measure_web_server(server, *case) for case in cases] for _ in range(3)]
    rows = []
    for (server_name, limiter_name), runs in zip(cases, zip(*rounds, strict=True), strict=True):
        rate, p99, cpu = map(median, zip(*runs, strict=True))
        rows.append(
            [
                server_name,
                limiter_name,
                f"{rate:,.0f}",
                f"{p99:.1f}",
                "" if limiter_name == "none" else f"{cpu:.0f}",
            ]
        )
    print_table(
        ["Server", "Limiter", "Requests per second", "p99, ms", "Redis CPU per decision, µs"], *rows
    )
    print()
    rates = [
        f"{round(measure_redis_throughput(server, algorithm), -3):,.0f}"
        for algorithm in SELECTABLE_ALGORITHMS
    ]
    print_table(["", *SELECTABLE_ALGORITHMS], ["Decisions per second on one Redis node", *rates])
