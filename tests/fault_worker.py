"""A process that sends hits, settlements, refunds and leases, through the sync and async calls.

Usage: python -m tests.fault_worker NAME JOURNAL_PATH

It appends a JSON line to the journal for each hit. After one line on stdin, it settles its
remaining hits, prints "idle" and makes no more calls. It exits at EOF.
"""

import asyncio
import json
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from itertools import count
from random import Random
from typing import NamedTuple

import django

from django_ratelimiter import limiter

INTERFACES = "sync", "async"
ESTIMATED_COST = 1000
#: A refund, a lower cost, no settlement, and a higher cost. Each error gives a distinct total.
FINAL_COSTS = 0, 700, ESTIMATED_COST, 1600
LIMITS = (
    {"rate": "1000000/d", "algorithm": "fixed"},
    {"rate": "1000000/d", "algorithm": "sliding"},
    {"rate": "1000000/month"},
)
SLOT_OPTIONS = {"key": "exports", "number": 10_000, "hold": "10m"}
HIT_INTERVAL_SECONDS = 0.03
#: A hit is settled this many hits later, so that settlements cross the start and end of a fault.
SETTLEMENT_LAG = 4


class HitPlan(NamedTuple):
    key: str  # used by this hit only
    limit_options: dict
    final_cost: int
    holds_slot: bool


def plan_hit(worker_name, interface, index):
    key = f"{worker_name}:{interface}:{index}"
    random = Random(key)
    return HitPlan(key, random.choice(LIMITS), random.choice(FINAL_COSTS), random.random() < 0.5)


async def call_limiter(interface, method_name, *args, **kwargs):
    if interface == "async":
        return await getattr(limiter, f"a{method_name}")(*args, **kwargs)
    return getattr(limiter, method_name)(*args, **kwargs)


async def start_job(interface, plan, journal):
    """Make the hit of `plan`. Return a stack whose `aclose` settles it and releases its slot."""
    stack, started_at = AsyncExitStack(), time.monotonic()
    result = await call_limiter(
        interface, "hit", plan.key, cost=ESTIMATED_COST, **plan.limit_options
    )
    entry = {
        "plan": plan,
        "allowed": result.allowed,
        "degraded": result.degraded,
        "started_at": started_at,
        "finished_at": time.monotonic(),
    }
    journal.write(f"{json.dumps(entry)}\n".encode())
    if plan.holds_slot and interface == "async":
        await stack.enter_async_context(limiter.aslot(**SLOT_OPTIONS))
    elif plan.holds_slot:
        stack.enter_context(limiter.slot(**SLOT_OPTIONS))
    if plan.final_cost == 0:
        stack.push_async_callback(call_limiter, interface, "refund", result)
    elif plan.final_cost != ESTIMATED_COST:
        stack.push_async_callback(call_limiter, interface, "settle", result, plan.final_cost)
    return stack


async def run_jobs(worker_name, interface, journal, stop_event):
    open_jobs = deque()
    for index in count():
        if stop_event.is_set():
            break
        plan = plan_hit(worker_name, interface, index)
        open_jobs.append(await start_job(interface, plan, journal))
        if len(open_jobs) > SETTLEMENT_LAG:
            await open_jobs.popleft().aclose()
        await asyncio.sleep(HIT_INTERVAL_SECONDS)
    for job in open_jobs:
        await job.aclose()


def run_worker(worker_name, journal_path):
    django.setup()
    stop_event = threading.Event()
    with open(journal_path, "ab", buffering=0) as journal, ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(asyncio.run, run_jobs(worker_name, interface, journal, stop_event))
            for interface in INTERFACES
        ]
        sys.stdin.readline()
        stop_event.set()
        for future in futures:
            future.result()
    print("idle", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    run_worker(*sys.argv[1:])
