"""Redis memory usage per client."""

import re
from functools import partial

from benchmarks.competitors import SYNC_BUILDERS, build_django_ratelimiter_view
from benchmarks.harness import HIGH_LIMIT, build_requests, generate_ip_addresses, print_table
from django_ratelimiter.core.specs import SELECTABLE_ALGORITHMS
from tests.servers import wait_until

CLIENT_COUNTS = 1000, 10_000, 100_000


def measure_bytes_per_client(server, view, client_count):
    def get_used_bytes():
        # Wait for incremental rehashing to finish, so that the old hash table is freed.
        wait_until(lambda: b"rehashing" not in server.client.execute_command("DEBUG HTSTATS 0"))
        return server.client.info("memory")["used_memory_dataset"] + get_hash_table_bytes()

    def get_hash_table_bytes():
        return sum(server.client.memory_stats().get("db.0", {}).values())

    [request] = build_requests(1)
    view(request)
    server.client.flushall()
    initial_bytes = get_used_bytes()
    for request.META["REMOTE_ADDR"] in generate_ip_addresses(client_count):
        view(request)
    return (get_used_bytes() - initial_bytes) / client_count


def main(server, arguments):
    single_rate = [(HIGH_LIMIT, "h")]
    builders = {
        f"`{algorithm}`": partial(
            build_django_ratelimiter_view, server, single_rate, algorithm=algorithm
        )
        for algorithm in SELECTABLE_ALGORITHMS
    }
    builders["`/month`"] = partial(build_django_ratelimiter_view, server, [(HIGH_LIMIT, "month")])
    builders["`fixed`, three limits"] = partial(
        build_django_ratelimiter_view, server, [(HIGH_LIMIT, unit) for unit in "mhd"]
    )
    builders |= {
        name: partial(build_view, server, single_rate)
        for name, build_view in SYNC_BUILDERS.items()
        if name != "django_ratelimiter"
    }
    rows = [
        [
            name,
            *(
                f"{measure_bytes_per_client(server, build_view(), client_count):.0f}"
                for client_count in CLIENT_COUNTS
            ),
        ]
        for name, build_view in builders.items()
        if re.search(arguments.only, name, re.IGNORECASE)
    ]
    print_table(
        ["Bytes per client", *(f"{client_count:,} clients" for client_count in CLIENT_COUNTS)],
        *rows,
    )
