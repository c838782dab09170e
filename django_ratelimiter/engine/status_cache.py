"""The last status of each counter that this process has seen in the store."""

from collections import OrderedDict
from threading import RLock
from typing import NamedTuple

from django_ratelimiter.core.types import (
    Adjustment,
    Algorithm,
    CounterStatus,
    Decision,
    PermitRequest,
)


class CachedStatus(NamedTuple):
    status: CounterStatus
    decided_at_ms: int
    is_acquired: bool


class StatusCache:
    """Provides the statuses from which the fallback continues.

    An acquisition only puts its decision in `recent_decisions`. Those are indexed by counter when
    a status is needed. Each of the two holds up to `2 * generation_size` entries.
    """

    def __init__(self, generation_size: int, lock: RLock) -> None:
        self.generation_size = generation_size
        #: By the requests of their batch. The writer calls `rotate_decisions` when it is full.
        self.recent_decisions: dict[tuple[PermitRequest, ...], Decision] = {}
        self._older_decisions: dict[tuple[PermitRequest, ...], Decision] = {}
        self._statuses = OrderedDict[str, dict[str, CachedStatus]]()  # by key, then counter name
        self._lock = lock

    def rotate_decisions(self) -> None:
        self._older_decisions, self.recent_decisions = self.recent_decisions, {}

    def pop_status(self, request: PermitRequest) -> CachedStatus | None:
        """Remove and return the status of the counter of `request`."""
        with self._lock:
            return self._get_statuses(request.key).pop(request.spec.name, None)

    def record_adjustment(self, adjustment: Adjustment) -> None:
        """Update a status by an `adjustment` that the store has applied to an open window."""
        key, name = adjustment.status.permit_request.counter_id
        with self._lock:
            statuses = self._get_statuses(key)
            if cached := statuses.get(name):
                used = max(cached.status.used + adjustment.amount, 0)
                statuses[name] = cached._replace(status=cached.status._replace(used=used))

    def invalidate_counters(self, key: str, name_prefixes: tuple[str, ...]) -> None:
        with self._lock:
            statuses = self._get_statuses(key)
            for name in list(statuses):
                if name.startswith(name_prefixes):
                    statuses.pop(name, None)

    def clear(self) -> None:
        with self._lock:
            self.recent_decisions, self._older_decisions = {}, {}
            self._statuses.clear()

    def _get_statuses(self, key: str) -> dict[str, CachedStatus]:
        if self.recent_decisions or self._older_decisions:
            generations = self._older_decisions, self.recent_decisions
            self._older_decisions, self.recent_decisions = {}, {}
            for decisions in generations:
                for decision in list(decisions.values()):
                    self._index_decision(decision)
        return self._statuses.get(key, {})

    def _index_decision(self, decision: Decision) -> None:
        for status in decision.statuses:
            key, spec, *_ = status.permit_request
            if spec.algorithm is Algorithm.CONCURRENT:
                continue
            statuses = self._statuses.setdefault(key, {})
            cached = CachedStatus(status, decision.decided_at_ms, decision.is_acquired)
            statuses[spec.name] = max(cached, statuses.get(spec.name, cached), key=_get_sort_key)
            self._statuses.move_to_end(key)
            if len(self._statuses) > 2 * self.generation_size:
                self._statuses.popitem(last=False)


def _get_sort_key(cached: CachedStatus) -> tuple[int, int]:
    return cached.decided_at_ms, cached.status.acquired_at_us
