"""Recorded usage equals served usage, while worker processes run through a series of faults.

Each hit has a key of its own, and the proxy records the outcome of every command. So a single lost
or repeated adjustment fails the test. The seed fixes the hits and the order of the faults, but not
the interleaving of the processes.
"""

import json
import re
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from random import Random

from django_ratelimiter import Limiter, normalize_key
from django_ratelimiter.stores import RedisStore
from tests.fault_proxy import Fault, FaultProxy
from tests.fault_worker import (
    ESTIMATED_COST,
    INTERFACES,
    SETTLEMENT_LAG,
    SLOT_OPTIONS,
    HitPlan,
    plan_hit,
)
from tests.helpers import build_redis_alias
from tests.servers import RedisServer, build_environment, build_site_environment, wait_until

SEED = 1
WORKER_COUNT = 3
TIMEOUT_SECONDS = 1  # also bounds the flush at exit, which CPU contention slows
PAUSE_SECONDS = 1.4 * TIMEOUT_SECONDS
#: The share of commands that lose their connection at any time, so that replays fail too.
CONNECTION_FAULT_PROBABILITY = 0.04
#: The usage of a key before a hit that is refunded. A repeated refund would not show at zero.
INITIAL_USAGE = 5000
PRECHARGED_HIT_COUNT = 600
STORED_KEY_PATTERN = re.compile(rb"limiter:\d+:\{..\}[\w+/]{16}")


class Worker:
    """A process of tests/fault_worker.py."""

    def __init__(self, name, proxy, directory):
        self._journal_path = directory / f"{name}.jsonl"
        self._journal_path.touch()
        environment = build_site_environment(build_redis_alias(proxy.url), TIMEOUT_SECONDS)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.fault_worker", name, self._journal_path],
            env=build_environment(**environment),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def read_hits(self):
        complete_lines = self._journal_path.read_text().split("\n")[:-1]
        return [json.loads(line) for line in complete_lines]

    def has_reached_redis(self, since):
        """Return True if Redis has counted enough hits that some still await their settlement."""
        hits = [hit for hit in self.read_hits() if hit["started_at"] > since]
        return sum(not hit["degraded"] for hit in hits) >= SETTLEMENT_LAG * len(INTERFACES)

    def stop_traffic(self):
        print(file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "idle\n"

    def exit_gracefully(self):
        self._process.stdin.close()
        assert self._process.wait(30) == 0

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._process.kill()
        self._process.__exit__(*exception_info)


class FaultInjector:
    """Each `inject_*` method starts a fault, waits until it has had an effect, and ends it."""

    def __init__(self, redis, proxy):
        self._redis, self._proxy, self._random = redis, proxy, Random(SEED)

    def list_faults(self):
        return [
            self.inject_suspension,
            self.inject_client_pause,
            self.inject_connection_drops,
            self.inject_withheld_replies,
            self.inject_demotion,
            self.inject_password_change,
            partial(self.inject_config_error, "OOM", "maxmemory"),
            partial(self.inject_config_error, "NOREPLICAS", "min-replicas-to-write"),
            partial(self.inject_error_reply, "LOADING Redis is loading the dataset in memory"),
            partial(self.inject_error_reply, "BUSY Redis is busy running a script."),
        ]

    def enable_connection_faults(self, probability=CONNECTION_FAULT_PROBABILITY):
        def choose_fault():
            if self._random.random() < probability:
                return self._random.choice([Fault.DROP_COMMAND, Fault.DROP_REPLY])
            return None

        self._proxy.choose_fault = choose_fault

    def disable_connection_faults(self):
        self._proxy.choose_fault = lambda: None

    def inject_suspension(self):
        self._redis.suspend()
        time.sleep(PAUSE_SECONDS)
        self._redis.resume()

    def inject_client_pause(self):
        self._redis.client.client_pause(round(PAUSE_SECONDS * 1000))
        self._redis.client.ping()  # returns when the pause ends

    def inject_connection_drops(self):
        with self._wait_for_commands(lambda record: record.fault is Fault.DROP_REPLY):
            self._redis.client.script_flush()
            self._proxy.drop_connections()
            self.enable_connection_faults(probability=0.5)

    def inject_withheld_replies(self):
        with self._wait_for_commands(lambda record: record.fault is Fault.WITHHOLD_REPLY):
            self._proxy.choose_fault = lambda: Fault.WITHHOLD_REPLY

    def inject_demotion(self):
        with socket.socket() as unreachable_primary:
            unreachable_primary.bind(("127.0.0.1", 0))
            with self._wait_for_error_replies("READONLY"):
                self._redis.client.replicaof(*unreachable_primary.getsockname())
            self._redis.client.replicaof("NO", "ONE")

    def inject_password_change(self):
        # Open connections stay authenticated, this test's included.
        with self._wait_for_error_replies("NOAUTH"):
            self._redis.client.config_set("requirepass", "changed")
            self._proxy.drop_connections()
        self._redis.client.config_set("requirepass", "")

    def inject_config_error(self, error_code, parameter):
        with self._wait_for_error_replies(error_code):
            self._redis.client.config_set(parameter, 1)
        self._redis.client.config_set(parameter, 0)

    def inject_error_reply(self, message):
        with self._wait_for_error_replies(message.split()[0]):
            self._proxy.choose_fault = lambda: message

    def _wait_for_error_replies(self, error_code):
        return self._wait_for_commands(lambda record: record.error_code == error_code)

    @contextmanager
    def _wait_for_commands(self, is_affected):
        """After the block, wait until `is_affected` is true for two new commands per worker."""
        start_index = len(self._proxy.records)
        yield
        wait_until(
            lambda: sum(map(is_affected, self._proxy.records[start_index:])) >= 2 * WORKER_COUNT
        )


class UsageAudit:
    """Compares the usage in Redis with the workers' journals. It bypasses the proxy."""

    def __init__(self, redis, proxy):
        self.limiter, self._proxy = Limiter(RedisStore(redis.client, timeout=10)), proxy
        self._initial_usages = {}

    def precharge_keys(self, worker_name):
        for interface, index in product(INTERFACES, range(PRECHARGED_HIT_COUNT)):
            plan = plan_hit(worker_name, interface, index)
            if plan.final_cost == 0:
                result = self.limiter.hit(plan.key, cost=INITIAL_USAGE, **plan.limit_options)
                assert (result.used, result.degraded) == (INITIAL_USAGE, False)
                self._initial_usages[plan.key] = INITIAL_USAGE

    def assert_consistency(self, hits):
        discrepancies = self.find_discrepancies(hits)
        summary = f"{len(discrepancies)} discrepancies after {len(hits)} hits:"
        assert not discrepancies, "\n".join([summary, *discrepancies[:20]])

    def find_discrepancies(self, hits):
        """Describe a wrong lease count, and each hit whose recorded usage is not expected."""
        records_by_key, discrepancies = self._group_records_by_key(), []
        with self.limiter.slot(**SLOT_OPTIONS) as result:
            if result.used != 2:
                discrepancies.append(f"{result.used} leases exist, expected only the test's 2")
        for hit in hits:
            plan = HitPlan(*hit["plan"])
            records = records_by_key[normalize_key(plan.key).encode()]
            result = self.limiter.peek(plan.key, **plan.limit_options)
            assert not result.degraded
            usage = result.used - self._initial_usages.get(plan.key, 0)
            if usage not in (expected_usages := get_expected_usages(hit, records)):
                discrepancies.append(
                    f"{plan}, degraded={hit['degraded']}: recorded {usage}, expected one of "
                    f"{expected_usages}; commands: {list(map(format_outcome, records))}"
                )
        return discrepancies

    def _group_records_by_key(self):
        records_by_key = defaultdict(list)
        for record in self._proxy.records.copy():
            if not (record.error_code == "NOSCRIPT" and record.is_reply_delivered):
                for stored_key in set(STORED_KEY_PATTERN.findall(b" ".join(record.arguments))):
                    records_by_key[stored_key].append(record)
        return records_by_key


def get_expected_usages(hit, records):
    """Return the usages that Redis may hold for `hit`, given the commands that named its key.

    The served cost is always correct. The only other value is for an acquisition that was sent and
    got no reply: it is neither replayed nor refunded, so it leaves its estimate if Redis ran it,
    and nothing otherwise. A higher cost is added to either.
    """
    final_cost = HitPlan(*hit["plan"]).final_cost
    expected_usages, excess_cost = {final_cost}, max(final_cost - ESTIMATED_COST, 0)
    if hit["degraded"] and records:
        first_record = records[0]
        # After a timeout, the proxy's record may be late, or show a reply that nobody read.
        has_timed_out = hit["finished_at"] - hit["started_at"] > 0.9 * TIMEOUT_SECONDS
        is_acquisition = first_record.received_at < hit["finished_at"]
        if has_timed_out or (is_acquisition and not first_record.is_reply_delivered):
            expected_usages.add(excess_cost + ESTIMATED_COST * first_record.has_succeeded)
    return expected_usages


def format_outcome(record):
    outcome = record.error_code or ("succeeded" if record.has_succeeded else "not run")
    return outcome if record.is_reply_delivered else f"{outcome}, no reply"


def test_recorded_usage_equals_served_usage_through_faults(tmp_path):
    with RedisServer() as redis, FaultProxy(redis) as proxy, ExitStack() as stack:
        injector, audit, all_workers = FaultInjector(redis, proxy), UsageAudit(redis, proxy), []

        def start_worker():
            name = f"seed{SEED}-worker{len(all_workers)}"
            audit.precharge_keys(name)
            all_workers.append(stack.enter_context(Worker(name, proxy, tmp_path)))
            return all_workers[-1]

        def wait_for_recovery():
            since = time.monotonic()
            wait_until(lambda: all(worker.has_reached_redis(since) for worker in workers))

        # A repeated release would free this lease.
        stack.enter_context(audit.limiter.slot(**SLOT_OPTIONS))
        workers = [start_worker() for _ in range(WORKER_COUNT)]
        random, faults = Random(SEED), injector.list_faults()
        random.shuffle(faults)
        restart_indexes = random.sample(range(len(faults) - 1), WORKER_COUNT)
        for fault_index, inject_fault in enumerate(faults):
            injector.enable_connection_faults()
            wait_for_recovery()
            inject_fault()
            injector.disable_connection_faults()
            if fault_index in restart_indexes:  # the worker exits with adjustments still queued
                workers.pop(0).exit_gracefully()
                workers.append(start_worker())
        for worker in workers:
            worker.stop_traffic()

        hits = [hit for worker in all_workers for hit in worker.read_hits()]
        assert {(hit["allowed"], hit["degraded"]) for hit in hits} == {(True, False), (True, True)}

        # Idle workers send what they have queued, and do not send it again when they exit.
        with suppress(TimeoutError):
            wait_until(lambda: not audit.find_discrepancies(hits), timeout_seconds=8)
        audit.assert_consistency(hits)
        for worker in workers:
            worker.exit_gracefully()
        audit.assert_consistency(hits)
