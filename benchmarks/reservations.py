"""The cost of `reserve` beside that of `hit`, by the number of reservations that are pending."""

from itertools import count

from benchmarks.harness import HIGH_LIMIT, print_table, run_interleaved
from django_ratelimiter import limiter

BATCH_SIZE, ROUNDS, WARMUP_ROUNDS = 500, 15, 2
RATES = "1/m", "10/s", "1000/s"


def build_reserve_call(rate, pending_count, key_count):
    """Return a function that reserves on each of `key_count` keys in turn."""
    keys = [f"{rate} {pending_count} {index}" for index in range(key_count)]
    for key in keys:
        for _ in range(pending_count):
            limiter.reserve(key, rate)
    indexes = count()
    return lambda _: limiter.reserve(keys[next(indexes) % key_count], rate)


def main(server, arguments):
    rows = []
    for rate in RATES:
        calls = {
            "sliding": lambda _: limiter.hit("k", f"{HIGH_LIMIT}/s", algorithm="sliding"),
            "fixed": lambda _: limiter.hit("k", f"{HIGH_LIMIT}/s"),
            "few": build_reserve_call(rate, 10, BATCH_SIZE),
            "many": build_reserve_call(rate, 100_000, 1),
        }
        times_us = run_interleaved(
            calls, [None], rounds=ROUNDS, batch_size=BATCH_SIZE, warmup_rounds=WARMUP_ROUNDS
        )
        cells = [
            f"{times_us[name]:.1f} ({times_us[name] / times_us['sliding']:.2f}x)"
            for name in ("few", "many")
        ]
        rows.append([rate, f"{times_us['fixed']:.1f}", f"{times_us['sliding']:.1f}", *cells])
    print_table(
        ["Rate", "hit, fixed", "hit, sliding", "reserve, 10 pending", "reserve, 100,000 pending"],
        *rows,
    )
