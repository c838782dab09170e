"""The engine, through which every interface acquires and adjusts permits."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from secrets import randbits
from time import monotonic
from typing import Any

from django_ratelimiter import background
from django_ratelimiter.core.caching import GenerationalCache
from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.errors import CrossSlotError, StoreError
from django_ratelimiter.core.types import (
    Algorithm,
    CounterId,
    CounterUsage,
    Decision,
    DecisionSource,
    OutagePolicy,
    PermitRequest,
    PreparedBatch,
    build_default_status,
)
from django_ratelimiter.engine.adjustments import Adjuster, StatusFilter
from django_ratelimiter.engine.carry_over import CarryOver
from django_ratelimiter.engine.circuit_breaker import CircuitBreaker
from django_ratelimiter.engine.control_repository import ControlRepository
from django_ratelimiter.engine.controls import ActiveControls
from django_ratelimiter.engine.fallback import Fallback
from django_ratelimiter.engine.leases import LeaseRegistry, is_lease
from django_ratelimiter.engine.maintenance import Maintenance
from django_ratelimiter.engine.partitions import merge_decisions, split_batch
from django_ratelimiter.engine.rejection_cache import RejectionCache
from django_ratelimiter.engine.replay import ReplayQueue
from django_ratelimiter.engine.reset_log import ALL_COUNTERS, ResetLog
from django_ratelimiter.engine.statistics import StatisticsCollector
from django_ratelimiter.engine.status_cache import StatusCache
from django_ratelimiter.engine.synchronizer import SYNC_INTERVAL_MS, Synchronizer
from django_ratelimiter.engine.watches import WorkWatcher
from django_ratelimiter.executors import Executor, Operation, run_shielded
from django_ratelimiter.stores.base import BaseStore, CounterFilter, Pending
from django_ratelimiter.stores.memory import MemoryStore

_LEASE_ID_BITS = 52  # a Lua number holds them exactly


class Engine:
    """Decides on permit requests. It never raises `StoreError`: the outage policy applies instead.

    Args:
        on_controls_change: Receives the active controls after each change. Without it, the engine
            neither fetches controls nor reports statistics.
        max_cached_keys: Determines the size of every cache and queue.
        idle_seconds: Background syncing and probing stop after this long without a request.
    """

    def __init__(
        self,
        store: BaseStore,
        clock: Callable[[], float],
        namespace: str,
        *,
        default_algorithm: Algorithm = Algorithm.FIXED,
        on_outage: OutagePolicy = OutagePolicy.LOCAL,
        is_enabled: bool = True,
        on_controls_change: Callable[[Sequence[Control]], None] | None = None,
        max_cached_keys: int = 50_000,
        idle_seconds: float = 60,
    ) -> None:
        self.store, self.clock, self.namespace = store, clock, namespace
        self.default_algorithm, self.on_outage = default_algorithm, on_outage
        self.is_enabled, self._has_controls = is_enabled, on_controls_change is not None
        self._max_cached_keys, self._idle_seconds = max_cached_keys, idle_seconds
        #: Maps anything that determines a batch's requests to that batch.
        self.batches = GenerationalCache[Hashable, Any](generation_size=max_cached_keys // 5)
        self.control_repository = ControlRepository(store, namespace)
        self.controls = ActiveControls(self.control_repository, on_controls_change)
        self._reset_log = ResetLog(store, namespace)
        # A managed Redis may be a cluster behind one address. Its first CROSSSLOT error sets this.
        self._is_partitioned = not store.supports_atomic_batches
        self._create_process_state()
        background.register_fork_handler(self, Engine._create_process_state)

    def _create_process_state(self) -> None:
        """Create the parts that have locks or pending work, which a forked child must not share."""
        store, max_keys = self.store, self._max_cached_keys
        # One reentrant lock for all parts: while any of them holds it, the garbage collector may
        # run a generator's `finally`, which settles or releases permits.
        lock = threading.RLock()
        #: An operation whose `now_ms` is outside this range must call `refresh_controls` first.
        self.fresh_range_ms = range(0)
        self.maintenance = Maintenance(self, self._idle_seconds)
        self.circuit_breaker = CircuitBreaker(store, self.maintenance.schedule_work)
        self.statistics = StatisticsCollector(store, self.namespace)
        self.statuses = StatusCache(max_keys // 5, lock)
        self.rejections = RejectionCache(max_keys, store)
        self.leases = LeaseRegistry(lock)
        self.watcher = WorkWatcher(self.maintenance.schedule_work)
        self._carry_over = CarryOver(store, self.circuit_breaker, max_keys // 5)
        self.replay_queue = ReplayQueue(store, max_keys, lock)
        self.fallback = Fallback(
            self.on_outage,
            MemoryStore(max_keys),
            self.statuses,
            self.rejections,
            self.leases,
            self.replay_queue,
            lock,
        )
        self.adjuster = Adjuster(
            store, self.circuit_breaker, self.fallback, self.maintenance.schedule_work
        )
        self.synchronizer = Synchronizer(
            store,
            self.controls,
            self._reset_log,
            self.statistics,
            self.circuit_breaker,
            self._discard_local_state,
        )

    def start_operation(self, executor: Executor, started_at: float | None = None) -> Operation:
        clock = self.clock
        return Operation(executor, round(clock() * 1000), started_at or monotonic(), clock)

    def prepare_batch(self, requests: tuple[PermitRequest, ...]) -> PreparedBatch:
        """Return the batch of `requests`, which serve as their own cache key."""
        batch: PreparedBatch | None = self.batches[requests]
        return batch or self.batches.add_entry(requests, PreparedBatch(requests))

    async def acquire_permits(self, operation: Operation, batch: PreparedBatch) -> Decision:
        """Acquire all permits of `batch`, or none. This is the whole path of an acquisition."""
        if operation.now_ms not in self.fresh_range_ms:
            operation = await self.refresh_controls(operation) or operation
        if self.controls.overrides:
            batch = self.controls.apply_overrides(batch)

        rejections = self.rejections
        was_rejected = not rejections.rejected_keys.isdisjoint(batch.keys)
        if was_rejected and (decision := rejections.get_flood_decision(operation, batch)):
            self.statistics.record_rejection(decision)
            return decision

        if self._is_partitioned or batch.uses_database:
            decision = await self._decide_by_partition(operation, batch, is_peek=False)
        else:
            decision = await self._decide_atomically(operation, batch, False)

        if decision.is_acquired:
            self.statistics.allowed_counts[batch.group_hashes] += 1
            if was_rejected:
                rejections.record_decision(decision)
        else:
            self.statistics.record_rejection(decision)
            rejections.record_decision(decision)
        return decision

    async def reserve_permits(self, operation: Operation, batch: PreparedBatch) -> Decision:
        """Reserve `batch`, which has a `delay_range_ms`. The caller records the statistics."""
        if not self.is_enabled:
            return build_unread_decision(operation, batch)
        if operation.now_ms not in self.fresh_range_ms:
            operation = await self.refresh_controls(operation) or operation
        if self.controls.overrides:
            batch = self.controls.apply_overrides(batch)
        decide = self._decide_by_partition if self._is_partitioned else self._decide_partition
        decision = await decide(operation, batch, False)
        if not decision.is_acquired or batch.routing_key in self.rejections.rejected_keys:
            self.rejections.record_decision(decision)
        return decision

    async def acquire_leases(
        self, operation: Operation, requests: tuple[PermitRequest, ...]
    ) -> Decision:
        """Acquire `requests`, which include leases. Those are renewed until they are released."""
        if not self.store.supports_background_thread:
            await self.maintenance.maintain_leases(operation.executor, excluded_node_ids=())
        batch = PreparedBatch(requests, lease_id=randbits(_LEASE_ID_BITS) or 1)
        decision = await self.refund_on_cancellation(
            operation, self.acquire_permits(operation, batch)
        )
        if decision.is_acquired:
            self.leases.add_leases(decision.statuses, operation.now_ms)
            self.maintenance.schedule_work()
        return decision

    def refund_on_cancellation(
        self, operation: Operation, acquisition: Pending[Decision]
    ) -> Pending[Decision]:
        """Await `acquisition`. If the caller is cancelled meanwhile, refund its permits."""

        def refund_decision(decision: Decision) -> Pending[bool]:
            return self.settle_permits(operation.restart_timeout(), [decision], 0)

        return run_shielded(operation.executor, acquisition, refund_decision)

    async def peek_permits(self, operation: Operation, batch: PreparedBatch) -> Decision:
        """Report whether `batch` would be acquired, without changing any counter."""
        if not self.is_enabled:
            return build_unread_decision(operation, batch)
        if operation.now_ms not in self.fresh_range_ms:
            operation = await self.refresh_controls(operation) or operation
        batch = self.controls.apply_overrides(batch)
        return await self._decide_by_partition(operation, batch, is_peek=True)

    async def settle_permits(
        self,
        operation: Operation,
        decisions: Iterable[Decision],
        cost: int,
        status_filter: StatusFilter | None = None,
    ) -> bool:
        """Set the final `cost` of acquired permits; 0 refunds them, or releases a lease.

        Return False if there were no permits that had not been settled before.
        """
        return await self.adjuster.settle_permits(
            operation, decisions, cost, status_filter, self._is_partitioned
        )

    async def refresh_controls(self, operation: Operation) -> Operation | None:
        """Make `fresh_range_ms` include `operation`. This runs about once a second.

        Return the operation to continue with, or None if a failed fetch has used up its timeout.
        """
        now_ms, synchronizer = operation.now_ms, self.synchronizer
        has_waited = has_failed = False
        if self._has_controls:
            if has_waited := synchronizer.is_stale(now_ms):
                has_failed = not await synchronizer.wait_for_controls(operation)
                if not self.store.supports_background_sync:
                    await synchronizer.send_updates(operation)
            self.controls.apply_controls(now_ms)
            self.statistics.start_interval(now_ms)
            self.fresh_range_ms = synchronizer.get_fresh_range(now_ms)
            if self.store.supports_background_sync:
                self.maintenance.schedule_sync()
        else:
            self.statistics.drain_updates(now_ms)
            self.fresh_range_ms = range(now_ms, now_ms + SYNC_INTERVAL_MS)
        if background.is_stalled():
            await self.maintenance.maintain_engine(operation.executor)
            has_waited = True
        if has_failed:
            return None
        return operation.restart_timeout() if has_waited else operation

    async def read_usage(
        self, operation: Operation, key: str, counter_filter: CounterFilter
    ) -> list[CounterUsage]:
        """Return the active counters of `key`; during an outage, the local ones."""
        if not self.circuit_breaker.is_open(operation, key):
            try:
                return await self.store.read_usage(operation, key, counter_filter)
            except StoreError as error:
                await self.circuit_breaker.record_failure(operation, key, error)
        return self.fallback.read_usage(operation, key, counter_filter)

    async def reset_counters(
        self, operation: Operation, key: str, counter_filter: CounterFilter
    ) -> list[CounterUsage]:
        """Delete counters of `key`, both in the store and locally. Return the active ones."""
        usages = self.fallback.reset_counters(operation, key, counter_filter)
        self.replay_queue.discard_usage(key, [usage.name for usage in usages])
        if not self.circuit_breaker.is_open(operation, key):
            try:
                usages += await self.store.reset_counters(operation, key, counter_filter)
            except StoreError as error:
                await self.circuit_breaker.record_failure(operation, key, error)
        return usages

    async def announce_resets(self, operation: Operation, counter_ids: Sequence[CounterId]) -> None:
        """Make every process discard its state of counters that were reset in the store."""
        for counter_id in counter_ids:
            self._discard_local_state(operation, counter_id)
        log_key = self._reset_log.version_read.name
        if counter_ids and not self.circuit_breaker.is_open(operation, log_key):
            with suppress(StoreError):  # the reset itself has succeeded
                await self._reset_log.append_counters(operation.restart_timeout(), counter_ids)

    def _discard_local_state(self, operation: Operation, counter_id: CounterId) -> None:
        key, name = counter_id
        if counter_id == ALL_COUNTERS:
            self.fallback.reset_all_counters(operation)
            return
        for routed_key in self.store.list_routes(key):
            self.fallback.reset_counters(operation, routed_key, name)

    async def _decide_atomically(
        self, operation: Operation, batch: PreparedBatch, is_peek: bool
    ) -> Decision:
        """Decide in one call of the store, or by the fallback if the store's node is down."""
        breaker = self.circuit_breaker
        if breaker.circuits and breaker.is_open(operation, batch.routing_key):
            return await self._decide_in_outage(operation, batch, is_peek, may_have_run=False)
        try:
            if is_peek:  # a read ends no outage: a replica and a full Redis still serve reads
                return await self.store.peek_permits(operation, batch)
            decision = await self.store.acquire_permits(operation, batch)
        except StoreError as error:
            await breaker.record_failure(operation, batch.routing_key, error)
            return await self._decide_in_outage(operation, batch, is_peek, error.may_have_run)
        except CrossSlotError:
            return await self._start_partitioning(operation, batch, is_peek)
        statuses = self.statuses
        statuses.recent_decisions[batch.requests] = decision
        if len(statuses.recent_decisions) > statuses.generation_size:
            statuses.rotate_decisions()
        if breaker.circuits:
            await breaker.record_success(operation, batch.routing_key)
        return decision

    async def _start_partitioning(
        self, operation: Operation, batch: PreparedBatch, is_peek: bool
    ) -> Decision:
        """Handle a `CrossSlotError`, which shows that the store is a cluster."""
        if len(split_batch(self.store, batch, by_shard=True)) == 1:
            raise CrossSlotError
        self._is_partitioned = True
        return await self._decide_by_partition(operation, batch, is_peek)

    async def _decide_by_partition(
        self, operation: Operation, batch: PreparedBatch, is_peek: bool
    ) -> Decision:
        """Decide each partition in turn. If one is rejected, refund the earlier ones."""
        partitions = split_batch(self.store, batch, by_shard=self._is_partitioned)
        if len(partitions) == 1:
            return await self._decide_partition(operation, batch, is_peek)
        decisions, is_rejected = [], False
        for partition in partitions:
            partition.outage_policy = self.fallback.get_policy(batch)
            if is_rejected and partition.uses_database and not is_peek:  # so a flood stops here
                decisions.append(
                    build_unread_decision(operation, partition, DecisionSource.SKIPPED)
                )
                continue
            # After a rejection the other partitions are only read, to find the longest wait.
            decision = await self._decide_partition(operation, partition, is_peek or is_rejected)
            is_rejected = is_rejected or any(status.retry_after_ms for status in decision.statuses)
            decisions.append(decision)
        if is_rejected:
            await self.settle_permits(operation, decisions, 0)
        return merge_decisions(batch, decisions, is_rejected=is_rejected)

    async def _decide_partition(
        self, operation: Operation, partition: PreparedBatch, is_peek: bool
    ) -> Decision:
        if partition.uses_database:
            await self._carry_over.import_counters(operation, partition)
        return await self._decide_atomically(operation, partition, is_peek)

    async def _decide_in_outage(
        self, operation: Operation, batch: PreparedBatch, is_peek: bool, may_have_run: bool
    ) -> Decision:
        """Apply the outage policy. If `may_have_run`, the store may have acquired `batch`."""
        circuit = self.circuit_breaker.find_circuit(batch.routing_key)
        rate_requests = tuple(
            request
            for request in batch.requests
            if request.spec.algorithm is not Algorithm.CONCURRENT
        )
        is_local = self.fallback.get_policy(batch) is OutagePolicy.LOCAL
        if circuit and circuit.serves_reads and rate_requests and is_local:
            try:
                peek = await self.store.peek_permits(operation, PreparedBatch(rate_requests))
            except StoreError:
                circuit.serves_reads = False
            except CrossSlotError:
                return await self._start_partitioning(operation, batch, is_peek)
            else:
                self.rejections.record_decision(peek)
                self.fallback.restore_statuses(peek)
        decision = self.fallback.decide_batch(
            operation, batch, is_peek=is_peek, may_have_run=may_have_run
        )
        if may_have_run and batch.lease_id and not decision.is_acquired:
            for status in filter(is_lease, decision.statuses):
                self.adjuster.enqueue_release(operation, status._replace(window_id=batch.lease_id))
        return decision


def build_unread_decision(
    operation: Operation, batch: PreparedBatch, source: DecisionSource = DecisionSource.DISABLED
) -> Decision:
    """Return a decision that allows `batch`, without reading or changing a counter."""
    statuses = [build_default_status(request, source) for request in batch.requests]
    return Decision(batch, statuses, False, operation.now_ms, {})
