"""Counts of allowed and rejected requests for each minute, and the clients seen during a watch."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from django_ratelimiter.core.keys import get_shared_state_prefix
from django_ratelimiter.core.types import Decision
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore
from django_ratelimiter.stores.sorted_sets import SortedSet, SortedSetUpdate

MINUTE_MS = 60_000
WATCH_DURATION_MS = 10 * MINUTE_MS


class Metric(StrEnum):
    """A kind of count. The values are part of stored names."""

    ALLOWED = "allowed"  # by group hash
    REJECTED = "refused"
    MISSING_FIELD = "missing"
    ALLOWED_CLIENTS = "clients-allowed"  # by `ClientIdentity`
    REJECTED_CLIENTS = "clients-refused"


#: For each metric: the members that are kept for one minute, and for how long.
_RETENTION = {
    Metric.ALLOWED: (1000, 61 * MINUTE_MS),
    Metric.REJECTED: (1000, 61 * MINUTE_MS),
    Metric.MISSING_FIELD: (1000, 61 * MINUTE_MS),
    Metric.ALLOWED_CLIENTS: (200, WATCH_DURATION_MS + MINUTE_MS),
    Metric.REJECTED_CLIENTS: (200, WATCH_DURATION_MS + MINUTE_MS),
}


class ClientIdentity(NamedTuple):
    group_hash: str
    address: str
    user: str  # a primary key, or ""


class StatisticsCollector:
    """Counts in memory until `drain_updates`. It holds at most `max_clients` watched clients."""

    def __init__(self, store: BaseStore, namespace: str, max_clients: int = 2000) -> None:
        self._store, self._max_clients = store, max_clients
        self._key_prefix = get_shared_state_prefix(namespace)
        # These two are keyed by the group hashes of one decision, which may repeat.
        self.allowed_counts = defaultdict[tuple[str, ...], int](int)
        self._rejected_counts = defaultdict[tuple[str, ...], int](int)
        self._client_counts = defaultdict[tuple[Metric, ClientIdentity], int](int)
        self._interval_start_ms: int | None = None
        self._groups_missing_a_field: dict[str, int] = {}

    def record_decision(self, decision: Decision) -> None:
        if decision.is_acquired:
            self.allowed_counts[decision.batch.group_hashes] += 1
        else:
            self.record_rejection(decision)

    def record_rejection(self, decision: Decision) -> None:
        group_hashes = _get_rejecting_groups(decision)  # `drain_updates` may run during this call
        self._rejected_counts[group_hashes] += 1

    def record_client(self, decision: Decision, address: str, user: str) -> None:
        """Count `decision` for the client that caused it. Call this only during a watch."""
        rejecting_groups = _get_rejecting_groups(decision)
        metric = Metric.REJECTED_CLIENTS if rejecting_groups else Metric.ALLOWED_CLIENTS
        for group_hash in set(rejecting_groups or decision.batch.group_hashes):
            key = metric, ClientIdentity(group_hash, address, user)
            if len(self._client_counts) < self._max_clients or key in self._client_counts:
                self._client_counts[key] += 1

    def report_missing_field(self, group_hash: str) -> None:
        """Report, for the lifetime of this process, that no request has a limit's key field."""
        self._groups_missing_a_field = {**self._groups_missing_a_field, group_hash: 1}

    def start_interval(self, now_ms: int) -> None:
        """Attribute the next counts to the minute of `now_ms`, unless an interval is open."""
        self._interval_start_ms = self._interval_start_ms or now_ms

    def drain_updates(self, now_ms: int) -> list[SortedSetUpdate]:
        """Reset the counts, and return the updates that add them to their minute in the store."""
        counted_since_ms, self._interval_start_ms = self._interval_start_ms or now_ms, None
        updates = []
        for metric, counts in self._drain_counts().items():
            max_size, retention_ms = _RETENTION[metric]
            if counts and (ttl_ms := counted_since_ms + retention_ms - now_ms) > 0:
                key, top_counts = (
                    self._get_key(metric, counted_since_ms),
                    counts.most_common(max_size),
                )
                updates.append(SortedSetUpdate(key, max_size, ttl_ms, increments=dict(top_counts)))
        return updates

    async def read_minute_counts(
        self, operation: Operation, metric: Metric, minute_count: int
    ) -> list[SortedSet]:
        """Return the counts of each of the last `minute_count` minutes, the current one last."""
        times_ms = (operation.now_ms - MINUTE_MS * age for age in reversed(range(minute_count)))
        reads = [SortedSetUpdate(self._get_key(metric, time_ms)) for time_ms in times_ms]
        return await self._store.update_sorted_sets(operation, reads)

    async def read_client_counts(
        self, operation: Operation, metric: Metric
    ) -> Counter[ClientIdentity]:
        """Return the total of each client over the duration of a watch."""
        totals = Counter[ClientIdentity]()
        for scores in await self.read_minute_counts(
            operation, metric, WATCH_DURATION_MS // MINUTE_MS
        ):
            for member, count in scores.items():
                totals[ClientIdentity(*json.loads(member))] += count
        return totals

    def _drain_counts(self) -> dict[Metric, Counter[str]]:
        allowed, self.allowed_counts = self.allowed_counts, defaultdict(int)
        rejected, self._rejected_counts = self._rejected_counts, defaultdict(int)
        clients, self._client_counts = self._client_counts, defaultdict(int)
        counts_by_metric = defaultdict[Metric, Counter[str]](Counter)
        counts_by_metric[Metric.ALLOWED] = _count_by_group(allowed.copy())
        counts_by_metric[Metric.REJECTED] = _count_by_group(rejected.copy())
        counts_by_metric[Metric.MISSING_FIELD].update(self._groups_missing_a_field)
        for (metric, client), count in clients.copy().items():
            counts_by_metric[metric][json.dumps(client)] = count
        return counts_by_metric

    def _get_key(self, metric: Metric, time_ms: int) -> str:
        return f"{self._key_prefix}{metric}:{time_ms // MINUTE_MS}"


def _get_rejecting_groups(decision: Decision) -> tuple[str, ...]:
    group_hashes: tuple[str, ...] = ()
    for status in decision.statuses:
        if status.retry_after_ms:
            group_hashes += (status.permit_request.spec.group_hash,)
    return group_hashes


def _count_by_group(counts: Mapping[tuple[str, ...], int]) -> Counter[str]:
    """Count each decision once for each group, however many rates that group has."""
    totals = Counter[str]()
    for group_hashes, count in counts.items():
        totals.update(dict.fromkeys(group_hashes, count))
    return totals
