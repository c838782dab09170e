"""The outage policies, which decide while the store is down."""

from dataclasses import replace
from functools import lru_cache
from threading import RLock

from django_ratelimiter.core.algorithms import get_usage_expiry
from django_ratelimiter.core.specs import get_strictest_policy
from django_ratelimiter.core.types import (
    Adjustment,
    Algorithm,
    CounterSpec,
    CounterStatus,
    CounterUsage,
    Decision,
    DecisionSource,
    OutagePolicy,
    PermitRequest,
    PreparedBatch,
    build_default_status,
)
from django_ratelimiter.engine.leases import LeaseRegistry
from django_ratelimiter.engine.rejection_cache import RejectionCache
from django_ratelimiter.engine.replay import ReplayQueue
from django_ratelimiter.engine.status_cache import CachedStatus, StatusCache
from django_ratelimiter.executors import Operation, run_sync
from django_ratelimiter.stores.base import CounterFilter, get_name_prefixes
from django_ratelimiter.stores.memory import MemoryStore

_RETRY_AFTER_MS = 1000  # for the "deny" policy and for leases, whose wait is unknown
_UNLIMITED_CAPACITY = 2**52


class Fallback:
    """Counts in this process, from each counter's last status, and queues that usage for replay.

    The local store never suspends, so `lock` makes each method atomic.
    """

    def __init__(
        self,
        default_policy: OutagePolicy,
        local_store: MemoryStore,
        statuses: StatusCache,
        rejections: RejectionCache,
        leases: LeaseRegistry,
        replay_queue: ReplayQueue,
        lock: RLock,
    ) -> None:
        self._default_policy, self._local_store = default_policy, local_store
        self.statuses, self.rejections = statuses, rejections
        self.leases, self.replay_queue = leases, replay_queue
        self._lock = lock

    def get_policy(self, batch: PreparedBatch) -> OutagePolicy:
        """Return the strictest outage policy among the requests of `batch`."""
        if batch.outage_policy is None:
            specs = [request.spec for request in batch.requests]
            batch.outage_policy = get_strictest_policy(specs, self._default_policy)
        return batch.outage_policy

    def decide_batch(
        self, operation: Operation, batch: PreparedBatch, *, is_peek: bool, may_have_run: bool
    ) -> Decision:
        """Apply the outage policy. If `may_have_run`, the store may have counted `batch`."""
        policy = self.get_policy(batch)
        if policy is OutagePolicy.LOCAL:
            source = DecisionSource.UNCONFIRMED if may_have_run else DecisionSource.LOCAL
        elif policy is OutagePolicy.ALLOW and not (is_peek or may_have_run):
            source = DecisionSource.UNLIMITED
        else:
            retry_after_ms = _RETRY_AFTER_MS if policy is OutagePolicy.DENY else 0
            statuses = [
                build_default_status(request, DecisionSource.POLICY, retry_after_ms)
                for request in batch.requests
            ]
            return Decision(batch, statuses, False, operation.now_ms, {}, is_degraded=True)
        with self._lock:
            return self._decide_locally(operation, batch, source, is_peek)

    def restore_statuses(self, decision: Decision) -> None:
        """Continue from the statuses of a peek, which a store that rejects writes can serve."""
        with self._lock:
            for status in decision.statuses:
                self._restore_counter(status.permit_request, decision.decided_at_ms)
                cached = CachedStatus(status, decision.decided_at_ms, is_acquired=False)
                self._restore_status(cached, decision.decided_at_ms)

    def adjust_permits(
        self, operation: Operation, adjustment: Adjustment, expires_at_ms: int
    ) -> None:
        """Apply `adjustment` to its local counter, unless its usage is past `expires_at_ms`."""
        (status, amount, _), now_ms = adjustment, operation.now_ms
        if expires_at_ms <= now_ms:
            if status.source.is_replayed:  # a history still takes it
                self.replay_queue.add_usage(Adjustment(status, amount, expires_at_ms), now_ms)
            return
        with self._lock:
            self._restore_counter(status.permit_request, now_ms)
            if amount > 0:
                self._adjust_counter(operation, adjustment)
                expires_at_ms = get_usage_expiry(self._peek_counter(operation, status), now_ms)
            else:  # a reset may have deleted the usage, and its replay with it
                previous_usage = self._peek_counter(operation, status).used
                self._adjust_counter(operation, Adjustment(status, amount, expires_at_ms))
                amount = self._peek_counter(operation, status).used - previous_usage
            # A higher cost is owed whether or not the store counted an unconfirmed hit.
            if status.source.is_replayed or (
                status.source is DecisionSource.UNCONFIRMED and amount > 0
            ):
                self.replay_queue.add_usage(Adjustment(status, amount, expires_at_ms), now_ms)

    def apply_pause(self, operation: Operation, pause: Adjustment) -> None:
        with self._lock:
            self._adjust_counter(operation, pause)

    def read_usage(
        self, operation: Operation, key: str, counter_filter: CounterFilter
    ) -> list[CounterUsage]:
        with self._lock:
            return run_sync(self._local_store.read_usage(operation, key, counter_filter))

    def reset_counters(
        self, operation: Operation, key: str, counter_filter: CounterFilter
    ) -> list[CounterUsage]:
        """Delete this process's state of the counters. Return the active local ones."""
        name_prefixes = get_name_prefixes(counter_filter)
        with self._lock:
            self.rejections.invalidate_counters(key, name_prefixes)
            self.statuses.invalidate_counters(key, name_prefixes)
            return run_sync(self._local_store.reset_counters(operation, key, counter_filter))

    def reset_all_counters(self, operation: Operation) -> None:
        with self._lock:
            self.rejections.clear()
            self.statuses.clear()
            run_sync(self._local_store.clear_namespace(operation, ""))

    def _adjust_counter(self, operation: Operation, adjustment: Adjustment) -> None:
        run_sync(self._local_store.adjust_permits(operation, [adjustment], None))

    def _peek_counter(self, operation: Operation, status: CounterStatus) -> CounterStatus:
        """Return the current local status of the counter of `status`."""
        batch = PreparedBatch((status.permit_request,))
        (current_status,) = run_sync(self._local_store.peek_permits(operation, batch)).statuses
        return current_status._replace(source=DecisionSource.LOCAL)

    def _decide_locally(
        self, operation: Operation, batch: PreparedBatch, source: DecisionSource, is_peek: bool
    ) -> Decision:
        now_ms, is_enforced = operation.now_ms, source is not DecisionSource.UNLIMITED
        statuses: dict[PermitRequest, CounterStatus] = {}
        rate_requests = []
        for request in batch.requests:
            if request.spec.algorithm is Algorithm.CONCURRENT:
                statuses[request] = self._get_lease_status(request, batch.lease_id, is_enforced)
                continue
            self._restore_counter(request, now_ms)
            if is_enforced and (rejection := self.rejections.get_rejection(request, now_ms)):
                statuses[request] = rejection
            else:
                rate_requests.append(request)
        is_acquired = not (is_peek or any(status.retry_after_ms for status in statuses.values()))
        delay_ms = 0
        if rate_requests:
            local_batch = batch.copy_with_requests(tuple(rate_requests))
            local_decision = self._count_locally(operation, local_batch, is_acquired, is_enforced)
            statuses.update(zip(rate_requests, local_decision.statuses, strict=True))
            is_acquired, delay_ms = local_decision.is_acquired, local_decision.delay_ms
        results = [
            statuses[request]._replace(permit_request=request, source=source)
            for request in batch.requests
        ]
        if is_acquired:
            results = [self._record_acquisition(status, now_ms, delay_ms) for status in results]
        return Decision(batch, results, is_acquired, now_ms + delay_ms, {}, True, delay_ms)

    def _count_locally(
        self,
        operation: Operation,
        batch: PreparedBatch,
        can_acquire: bool,
        is_enforced: bool,
    ) -> Decision:
        if not is_enforced:
            requests = [
                request._replace(spec=_remove_limit(request.spec)) for request in batch.requests
            ]
            batch = batch.copy_with_requests(tuple(requests))
        decide = (
            self._local_store.acquire_permits if can_acquire else self._local_store.peek_permits
        )
        return run_sync(decide(operation, batch))

    def _get_lease_status(
        self, request: PermitRequest, lease_id: int, is_enforced: bool
    ) -> CounterStatus:
        """Count only this process's leases, because it cannot see the others end."""
        used = self.leases.count_leases(request)
        remaining = max(request.spec.capacity - used, 0)
        wait_ms = _RETRY_AFTER_MS if is_enforced and not remaining else 0
        source = DecisionSource.LOCAL
        return CounterStatus(request, source, wait_ms, used, remaining, _RETRY_AFTER_MS, lease_id)

    def _record_acquisition(
        self, status: CounterStatus, now_ms: int, delay_ms: int
    ) -> CounterStatus:
        """Register a lease, or queue a permit for replay. Return the status to report."""
        request = status.permit_request
        if request.spec.algorithm is Algorithm.CONCURRENT:
            status = status._replace(used=status.used + 1, remaining=max(status.remaining - 1, 0))
            self.leases.add_leases([status], now_ms)
        elif status.source.is_replayed and not _is_overdrawn_bucket(status):
            adjustment = Adjustment(
                status, request.cost, get_usage_expiry(status, now_ms + delay_ms)
            )
            self.replay_queue.add_usage(adjustment, now_ms)
        if status.source is DecisionSource.UNLIMITED:
            return status._replace(remaining=request.spec.capacity)
        return status

    def _restore_counter(self, request: PermitRequest, now_ms: int) -> None:
        if cached := self.statuses.pop_status(request):
            self._restore_status(cached, now_ms)

    def _restore_status(self, cached: CachedStatus, now_ms: int) -> None:
        """An acquisition shows the current usage. Any other status may precede local hits."""
        status, decided_at_ms, is_acquired = cached
        if is_acquired:
            unreplayed_usage = self.replay_queue.get_usage(status.permit_request, now_ms)
            status = status._replace(used=status.used + unreplayed_usage)
        self._local_store.restore_status(status, decided_at_ms, now_ms, can_lower_usage=is_acquired)


def _is_overdrawn_bucket(status: CounterStatus) -> bool:
    """Under "allow", replaying such usage would block a client for longer than any period."""
    spec = status.permit_request.spec
    return spec.algorithm is Algorithm.TOKEN_BUCKET and status.used > spec.capacity


@lru_cache(maxsize=4096)
def _remove_limit(spec: CounterSpec) -> CounterSpec:
    return replace(spec, capacity=_UNLIMITED_CAPACITY, ban_ms=0)
