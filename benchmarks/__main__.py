"""Run a benchmark suite against a temporary Redis on loopback: `make bench ARGS=interfaces`."""

import argparse
from importlib import import_module

from benchmarks.harness import setup_django
from tests.servers import RedisServer

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
suites = (
    "comparison",
    "interfaces",
    "leases",
    "reservations",
    "database",
    "bodies",
    "memory",
    "load",
)
parser.add_argument("suite", nargs="?", default="comparison", choices=suites)
parser.add_argument("--only", default="", help="run only the rows that match this regex")
parser.add_argument("--chart", help="comparison suite: write an SVG chart to this file")
arguments = parser.parse_args()

with RedisServer("enable-debug-command local") as server:
    setup_django(server)
    import_module(f"benchmarks.{arguments.suite}").main(server, arguments)
