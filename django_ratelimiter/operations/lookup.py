"""Reads and resets the counters of hashed keys, for the command and the admin page."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.keys import get_hashed_key
from django_ratelimiter.core.rates import format_period
from django_ratelimiter.core.specs import is_start_counter_name, parse_counter_name
from django_ratelimiter.core.types import (
    Algorithm,
    CounterSpec,
    CounterUsage,
    PermitRequest,
    PreparedBatch,
    ceil_seconds,
)
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.executors import SYNC, Operation, run_sync
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.operations.inventory import LimitInventory
from django_ratelimiter.stores.base import Pending

#: A store's `read_usage` or `reset_counters`.
type _KeyScan = Callable[[Operation, str, str], Pending[list[CounterUsage]]]


class CounterReport(NamedTuple):
    """An active counter of one key, with what the declared limits say about it."""

    hashed_key: str
    counter_name: str  # "" for an `AtomicStore`, which has one unnamed count for each key
    group_hash: str
    limit_name: str
    formatted_period: str
    algorithm: Algorithm
    spec: CounterSpec | None  # after overrides; None unless a declared limit has a constant rate
    used: int
    rejected_count: int
    ttl_seconds: int
    ban_ttl_seconds: int
    retry_after_seconds: int  # 0 if it has capacity for a hit

    @property
    def is_quota(self) -> bool:
        """A quota is cleared only by name, and never as part of unblocking a client."""
        return self.algorithm is Algorithm.CALENDAR

    def format_usage(self) -> str:
        """Return text such as "3 of 5", or "3" if the limit is unknown."""
        return f"{self.used} of {self.spec.limit}" if self.spec else str(self.used)


class CounterLookup:
    """Calls the store directly, so an outage raises `StoreError` and uses no local counters."""

    def __init__(self, runtime: Runtime, inventory: LimitInventory) -> None:
        self._engine = runtime.engine
        self._inventory = inventory

    def read_counters(self, hashed_keys: Iterable[str]) -> list[CounterReport]:
        """Return the active counters of `hashed_keys`, longest `retry_after_seconds` first."""
        engine = self._engine
        operation = engine.start_operation(SYNC)
        run_sync(engine.control_repository.fetch_controls(operation))  # for the overrides
        engine.controls.apply_controls(operation.now_ms)
        reports = []
        for hashed_key in hashed_keys:
            reports += self._build_reports(hashed_key, engine.store.read_usage, "")
        return sorted(reports, key=attrgetter("retry_after_seconds"), reverse=True)

    def reset_counters(
        self, hashed_keys: Iterable[str], counter_name: str = ""
    ) -> list[CounterReport]:
        """Delete the counters of `hashed_keys`, or only `counter_name`. Return the active ones."""
        engine, reports = self._engine, []
        for hashed_key in hashed_keys:
            reports += self._build_reports(hashed_key, engine.store.reset_counters, counter_name)
        counter_ids = [(report.hashed_key, report.counter_name) for report in reports]
        run_sync(engine.announce_resets(engine.start_operation(SYNC), counter_ids))
        return reports

    def resolve_limit_name(self, hashed_keys: Iterable[str], name: str) -> str:
        """Return the limit of the active counters that `name` selects, exactly or in any case."""
        names = {counter.limit_name for counter in self.read_counters(hashed_keys)}
        matches = names & {name.strip()} or {
            other for other in names if other.casefold() == name.strip().casefold()
        }
        if len(matches) != 1:
            raise ConfigurationError(
                f"{name!r} selects none of that client's active limits: {sorted(names)}."
            )
        return matches.pop()

    def reset_client(
        self, hashed_keys: Sequence[str], limit_name: str = ""
    ) -> tuple[list[CounterReport], list[CounterReport]]:
        """Delete the counters of `limit_name`, or all but quotas. Return those, and kept quotas."""
        cleared_counters, kept_quotas = [], []
        counters_by_key = defaultdict(list)
        for counter in self.read_counters(hashed_keys):
            counters_by_key[counter.hashed_key].append(counter)
        for hashed_key in hashed_keys:
            counters = counters_by_key[hashed_key]
            if limit_name:
                names = [item.counter_name for item in counters if item.limit_name == limit_name]
            elif quotas := [counter for counter in counters if counter.is_quota]:
                kept_quotas += quotas
                names = [counter.counter_name for counter in counters if not counter.is_quota]
            else:
                names = [""]  # all of them, including those that have no report
            for name in names:
                cleared_counters += self.reset_counters([hashed_key], name)
        return cleared_counters, kept_quotas

    def _build_reports(
        self, hashed_key: str, scan_key: _KeyScan, name_prefix: str
    ) -> list[CounterReport]:
        """Scan each store. A counter in the database hides the one that it was imported from."""
        reports_by_name: dict[str, CounterReport] = {}
        for key in self._engine.store.list_routes(hashed_key):
            usages = run_sync(scan_key(self._engine.start_operation(SYNC), key, name_prefix))
            reports_by_name |= {
                usage.name: self._build_report(key, usage)
                for usage in usages
                if not is_start_counter_name(usage.name)
            }
        return [reports_by_name[name] for name in sorted(reports_by_name)]

    def _build_report(self, key: str, usage: CounterUsage) -> CounterReport:
        hashed_key = get_hashed_key(key)
        report = CounterReport(
            hashed_key=hashed_key,
            counter_name=usage.name,
            group_hash="",
            limit_name="(all counters)",
            formatted_period="",
            algorithm=Algorithm.FIXED,
            spec=None,
            used=usage.used,
            rejected_count=usage.rejected_count,
            ttl_seconds=ceil_seconds(usage.ttl_ms),
            ban_ttl_seconds=ceil_seconds(usage.ban_ttl_ms),
            retry_after_seconds=0,
        )
        if not usage.name:  # the count of an `AtomicStore` cannot be attributed to a limit
            return report
        group_hash, period, algorithm = parse_counter_name(usage.name)
        spec = self._find_effective_spec(hashed_key, usage.name)
        return report._replace(
            group_hash=group_hash,
            limit_name=self._inventory.get_limit_name(group_hash),
            formatted_period=format_period(period),
            algorithm=algorithm,
            spec=spec,
            retry_after_seconds=ceil_seconds(self._get_retry_after_ms(key, usage, spec)),
        )

    def _find_effective_spec(self, hashed_key: str, counter_name: str) -> CounterSpec | None:
        """Return the declared spec of a counter, with the overrides for `hashed_key` applied."""
        spec = self._inventory.find_spec(counter_name)
        if spec is None:
            return None
        batch = PreparedBatch((PermitRequest(hashed_key, spec, 1),))
        return self._engine.controls.apply_overrides(batch).requests[0].spec

    def _get_retry_after_ms(self, key: str, usage: CounterUsage, spec: CounterSpec | None) -> int:
        if spec is None or usage.ban_ttl_ms:
            # Without a spec, a rejection in this window is the only evidence of exhaustion.
            return max(usage.ban_ttl_ms, usage.ttl_ms if usage.rejected_count else 0)
        batch = PreparedBatch((PermitRequest(key, spec, 1),))
        operation = self._engine.start_operation(SYNC)
        (status,) = run_sync(self._engine.store.peek_permits(operation, batch)).statuses
        return min(status.retry_after_ms, usage.ttl_ms)


def has_counters(engine: Engine, hashed_key: str, name_prefix: str = "") -> bool:
    """Return True if `hashed_key` has an active counter in any store."""
    return any(
        run_sync(engine.store.read_usage(engine.start_operation(SYNC), key, name_prefix))
        for key in engine.store.list_routes(hashed_key)
    )


def get_override_warning(runtime: Runtime, control: Control) -> str | None:
    """Return a warning if `control` overrides a key that has no counter, which suggests a typo."""
    if not control.key:
        return None
    if has_counters(runtime.engine, control.key, control.group_hash):
        return None
    return (
        f"{control.target!r} has no count for that client now. "
        "If you expected one, check the spelling."
    )
