"""The database store beside its Django peers, on SQLite and on PostgreSQL.

The peers use only the default alias, so each database gets a process of its own.
"""

import json
import re
import subprocess
import sys
import tempfile
from time import time

from benchmarks.harness import print_table
from tests.postgresql import PostgreSQLServer

PROCESS_COUNT, HOT_KEY_SECONDS = 4, 3
SQLITE_OPTIONS = {
    "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
    "transaction_mode": "IMMEDIATE",
}
WORKER_COMMAND = sys.executable, "-m", "benchmarks.database_worker"


def measure_database(alias):
    """Return the rows of `compare_views`, and the hits a second on one key from all processes."""
    rows = json.loads(subprocess.check_output([*WORKER_COMMAND, json.dumps(alias)]))
    start_time = time() + 3
    arguments = json.dumps(alias), str(start_time), str(start_time + HOT_KEY_SECONDS)
    processes = [
        subprocess.Popen([*WORKER_COMMAND, *arguments], stdout=subprocess.PIPE)
        for _ in range(PROCESS_COUNT)
    ]
    return rows, sum(int(process.communicate()[0]) for process in processes) / HOT_KEY_SECONDS


def measure_sqlite():
    with tempfile.TemporaryDirectory() as directory:
        alias = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{directory}/db.sqlite3"}
        return measure_database(alias | {"OPTIONS": SQLITE_OPTIONS})


def measure_postgresql(*config_assignments):
    with PostgreSQLServer(*config_assignments) as server:
        return measure_database(server.build_alias())


def main(server, arguments):
    scenarios = {
        "SQLite": measure_sqlite,
        "PostgreSQL": measure_postgresql,
        "PostgreSQL, synchronous_commit=off": lambda: measure_postgresql("synchronous_commit=off"),
    }
    table = [["µs added", "django_ratelimiter", "django-smart-ratelimit", "DRF on DatabaseCache"]]
    throughputs = [["One hot key", "Hits a second"]]
    for name, measure_scenario in scenarios.items():
        if re.search(arguments.only, name, re.IGNORECASE):
            rows, hits_per_second = measure_scenario()
            for label, (own_us, *peers_us) in rows.items():
                cells = [f"{peer_us:.0f} ({peer_us / own_us:.2f}x)" for peer_us in peers_us]
                table.append([f"{name}: {label}", f"{own_us:.0f}", *(cells or ["", ""])])
            throughputs.append([name, f"{hits_per_second:,.0f}"])
    print_table(*table)
    print()
    print_table(*throughputs)
