"""The last rejection of each counter, for floods and for outages."""

from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from django_ratelimiter.core.types import (
    Adjustment,
    CounterSpec,
    CounterStatus,
    Decision,
    DecisionSource,
    PermitRequest,
    PreparedBatch,
    build_default_status,
)
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore

#: This many rejections of one counter within `_STREAK_WINDOW_MS` are a flood.
_FLOOD_THRESHOLD = 20
_STREAK_WINDOW_MS = 1000
#: During a flood, the store is consulted again after this long.
_FLOOD_TTL_MS = 100
#: The same in real time, in case a test has frozen the limiter's clock but not the store's.
_FLOOD_TTL_SECONDS = 1.0
_MAX_FLOOD_DECISIONS = 1000
_MAX_FLOOD_VARIANTS = 16


class FloodRejection(NamedTuple):
    """A rejection by the store that may be repeated."""

    status: CounterStatus
    rejected_at_ms: int
    valid_range_ms: range
    deadline: float  # monotonic seconds


class FloodDecision(NamedTuple):
    decision: Decision
    valid_range_ms: range
    deadline: float


@dataclass(slots=True)
class CachedRejection:
    status: CounterStatus
    rejected_at_ms: int
    streak_count: int  # the rejections by the store since `streak_started_at_ms`
    streak_started_at_ms: int
    #: During a flood: by spec and cost, which can differ between the requests for one counter.
    flood_rejections: dict[tuple[CounterSpec, int], FloodRejection] | None = None

    @property
    def expires_at_ms(self) -> int:
        return self.rejected_at_ms + self.status.retry_after_ms


class RejectionCache:
    """Holds the rejections of up to `max_keys` keys. Allowed keys use no space, and evict nothing.

    Threads share it without a lock: a lost update costs only one more call of the store.
    """

    def __init__(self, max_keys: int, store: BaseStore) -> None:
        self._max_keys, self._store = max_keys, store
        #: By hashed key, then by counter name.
        self._entries: dict[str, dict[str, CachedRejection]] = {}
        self.rejected_keys = self._entries.keys()
        #: Derived from `_entries`, and cleared whenever those change.
        self._flood_decisions: dict[PreparedBatch, FloodDecision] = {}

    def record_decision(self, decision: Decision) -> None:
        """Remember the rejecting counters of `decision`, and forget those that had capacity."""
        self._flood_decisions.clear()
        for status in decision.statuses:
            request = status.permit_request
            if status.source is DecisionSource.POLICY:
                continue
            if status.retry_after_ms:
                self._store_rejection(status, decision.decided_at_ms)
            elif status.source is DecisionSource.STORE or decision.is_acquired:
                self._delete_entry(request)
        if len(self._entries) > self._max_keys:
            self._evict_entries()

    def get_flood_decision(self, operation: Operation, batch: PreparedBatch) -> Decision | None:
        """Repeat the store's rejection if a counter of `batch` is flooded, or return None."""
        now_ms, cached = operation.now_ms, self._flood_decisions.get(batch)
        if cached and now_ms in cached.valid_range_ms and operation.started_at < cached.deadline:
            return cached.decision
        statuses, rejections = [], []
        for request in batch.requests:
            if rejection := self._find_flood_rejection(operation, request):
                statuses.append(_repeat_rejection(rejection, request, now_ms))
                rejections.append(rejection)
            else:
                statuses.append(build_default_status(request, DecisionSource.REJECTION_CACHE))
        if not rejections:
            return None
        decision = Decision(batch, statuses, False, now_ms, {})
        if len(self._flood_decisions) < _MAX_FLOOD_DECISIONS:
            end_ms = min(rejection.valid_range_ms.stop for rejection in rejections)
            deadline = min(rejection.deadline for rejection in rejections)
            self._flood_decisions[batch] = FloodDecision(decision, range(now_ms, end_ms), deadline)
        return decision

    def get_rejection(self, request: PermitRequest, now_ms: int) -> CounterStatus | None:
        """Return the cached rejection that still applies to `request`, for use in an outage."""
        entry = None if request.spec.is_soft else self._get_entry(request)
        if entry is None or entry.expires_at_ms <= now_ms or _exceeds_capacity(entry.status):
            return None
        rejected, spec = entry.status.permit_request, request.spec
        is_raised = spec.capacity > rejected.spec.capacity or spec.limit > rejected.spec.limit
        may_have_capacity = request.cost < rejected.cost or is_raised
        if may_have_capacity and not spec.ban_ms:
            return None
        wait_ms = entry.expires_at_ms - now_ms
        return entry.status._replace(
            permit_request=request, retry_after_ms=wait_ms, reset_after_ms=wait_ms
        )

    def invalidate_refunded(self, adjustments: Iterable[Adjustment]) -> None:
        """Forget the rejections of counters that get a refund. A refund does not end a ban."""
        self._flood_decisions.clear()
        for status, amount, _ in adjustments:
            request = status.permit_request
            if amount < 0 and (entry := self._get_entry(request)):
                entry.streak_count, entry.flood_rejections = 0, None
                if not request.spec.ban_ms:
                    self._delete_entry(request)

    def clear(self) -> None:
        self._flood_decisions.clear()
        self._entries.clear()

    def invalidate_counters(self, key: str, name_prefixes: tuple[str, ...]) -> None:
        self._flood_decisions.clear()
        for name, entry in self._entries.get(key, {}).copy().items():
            if name.startswith(name_prefixes):
                self._delete_entry(entry.status.permit_request)

    def _store_rejection(self, status: CounterStatus, now_ms: int) -> None:
        request = status.permit_request
        entry, previous = CachedRejection(status, now_ms, 0, now_ms), self._get_entry(request)
        detects_floods = self._store.select_store(request.key).supports_rejection_caching
        is_from_store = detects_floods and status.source is DecisionSource.STORE
        if is_from_store and not request.spec.is_refundable:
            entry.streak_count = 1
            if previous and _continues_streak(previous, now_ms):
                entry.streak_count += previous.streak_count
                entry.streak_started_at_ms = previous.streak_started_at_ms
                entry.flood_rejections = previous.flood_rejections
            if entry.streak_count >= _FLOOD_THRESHOLD:
                _record_flood_rejection(entry)
        if previous and _exceeds_capacity(status) and not _exceeds_capacity(previous.status):
            # An oversized cost must not displace a rejection that an outage would need.
            entry.status, entry.rejected_at_ms = previous.status, previous.rejected_at_ms
        self._entries.setdefault(request.key, {})[request.spec.name] = entry

    def _find_flood_rejection(
        self, operation: Operation, request: PermitRequest
    ) -> FloodRejection | None:
        entry = self._get_entry(request)
        variants = entry.flood_rejections if entry else None
        rejection = variants.get((request.spec, request.cost)) if variants else None
        if rejection is None or operation.started_at >= rejection.deadline:
            return None
        return rejection if operation.now_ms in rejection.valid_range_ms else None

    def _get_entry(self, request: PermitRequest) -> CachedRejection | None:
        entries_by_name = self._entries.get(request.key)
        return entries_by_name.get(request.spec.name) if entries_by_name else None

    def _delete_entry(self, request: PermitRequest) -> None:
        entries_by_name = self._entries.get(request.key, {})
        if entries_by_name.pop(request.spec.name, None) and not entries_by_name:
            self._entries.pop(request.key, None)

    def _evict_entries(self) -> None:
        """Evict the half of the keys whose rejections expire first."""
        expirations = {
            key: max((entry.expires_at_ms for entry in list(entries.values())), default=0)
            for key, entries in self._entries.copy().items()
        }
        for key in sorted(expirations, key=expirations.__getitem__)[: len(expirations) // 2]:
            self._entries.pop(key, None)


def _record_flood_rejection(entry: CachedRejection) -> None:
    status, rejected_at_ms = entry.status, entry.rejected_at_ms
    # The store's clock and this one round differently, so stop a millisecond before the reset.
    end_ms = rejected_at_ms + min(_FLOOD_TTL_MS, status.reset_after_ms - 1)
    valid_range_ms, deadline = (
        range(rejected_at_ms - _FLOOD_TTL_MS, end_ms),
        monotonic() + _FLOOD_TTL_SECONDS,
    )
    if entry.flood_rejections is None or len(entry.flood_rejections) >= _MAX_FLOOD_VARIANTS:
        entry.flood_rejections = {}
    variant = status.permit_request.spec, status.permit_request.cost
    entry.flood_rejections[variant] = FloodRejection(
        status, rejected_at_ms, valid_range_ms, deadline
    )


def _repeat_rejection(
    rejection: FloodRejection, request: PermitRequest, now_ms: int
) -> CounterStatus:
    status, age_ms = rejection.status, max(now_ms - rejection.rejected_at_ms, 0)
    return status._replace(
        permit_request=request,
        source=DecisionSource.REJECTION_CACHE,
        retry_after_ms=status.retry_after_ms - age_ms,
        reset_after_ms=status.reset_after_ms - age_ms,
    )


def _continues_streak(previous: CachedRejection, now_ms: int) -> bool:
    """A streak must reach the threshold within a second. It then lasts until a second's gap."""
    is_flood = previous.streak_count >= _FLOOD_THRESHOLD
    since_ms = previous.rejected_at_ms if is_flood else previous.streak_started_at_ms
    return abs(now_ms - since_ms) <= _STREAK_WINDOW_MS


def _exceeds_capacity(status: CounterStatus) -> bool:
    """Return True if the request was rejected for its cost alone, whatever the counter held."""
    return status.permit_request.cost > status.permit_request.spec.capacity
