"""The cost of acquiring and releasing a lease, by the number of leases in flight on its counter."""

from contextlib import ExitStack
from statistics import median
from time import perf_counter

from benchmarks.harness import BATCH_SIZE, ROUNDS, print_table
from django_ratelimiter import limiter

IN_FLIGHT_COUNTS = 10, 100, 1000, 10_000
MAX_LEASES = 10_000


def hold_slot(key):
    return limiter.slot(key, MAX_LEASES, hold="1h")  # no renewal falls within the run


def measure_round(server, key):
    """Return the microseconds of one acquisition and release, in Redis and in total."""

    def get_redis_us():
        return server.client.info("commandstats")["cmdstat_evalsha"]["usec"]

    initial_redis_us, started_at = get_redis_us(), perf_counter()
    for _ in range(BATCH_SIZE):
        with hold_slot(key):
            pass
    total_us = (perf_counter() - started_at) * 1e6
    return (get_redis_us() - initial_redis_us) / BATCH_SIZE, total_us / BATCH_SIZE


def main(server, arguments):
    samples = {count: [] for count in IN_FLIGHT_COUNTS}
    with ExitStack() as stack:
        for count in IN_FLIGHT_COUNTS:
            for _ in range(count - 1):
                stack.enter_context(hold_slot(str(count)))
        for _ in range(ROUNDS):
            for count in IN_FLIGHT_COUNTS:
                samples[count].append(measure_round(server, str(count)))
    medians = {count: [*map(median, zip(*rows, strict=True))] for count, rows in samples.items()}
    baseline_us = medians[IN_FLIGHT_COUNTS[0]][0]
    print_table(
        ["Leases in flight", "Redis µs", "Ratio to the first row", "Total µs"],
        *(
            [f"{count:,}", f"{redis_us:.1f}", f"{redis_us / baseline_us:.2f}x", f"{total_us:.1f}"]
            for count, (redis_us, total_us) in medians.items()
        ),
    )
