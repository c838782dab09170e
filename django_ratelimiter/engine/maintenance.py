"""The work of an engine that no request waits for."""

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import batched
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from django.db import connections

from django_ratelimiter import background
from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.core.logging import ThrottledLogger
from django_ratelimiter.core.types import RENEW, Adjustment
from django_ratelimiter.engine.partitions import split_adjustments
from django_ratelimiter.engine.replay import MAX_ADJUSTMENTS_PER_CALL
from django_ratelimiter.executors import SYNC, Executor, run_sync

if TYPE_CHECKING:
    from django_ratelimiter.engine.engine import Engine

#: Renewal and replay each stop after this long until the next run, so the controls stay fresh.
_TIME_SLICE_SECONDS = 0.3
_EXIT_RETRY_SECONDS = 0.02


class Maintenance:
    """The `BackgroundTask` of one engine. Its steps are safe to run in two threads at once.

    Args:
        idle_seconds: Syncing and probing stop after this long without a request.
    """

    def __init__(self, engine: Engine, idle_seconds: float) -> None:
        self._engine, self._idle_seconds = engine, idle_seconds
        self._sync_requested_at = -inf
        self._is_closed = self._is_running = False
        self._logger = ThrottledLogger(max_records=1)

    def schedule_work(self) -> None:
        if self._engine.store.supports_background_thread and not self._is_closed:
            background.schedule_task(self)

    def schedule_sync(self) -> None:
        """Fetch the controls and send the statistics in the background, for `idle_seconds`."""
        self._sync_requested_at = monotonic()
        self.schedule_work()

    def close(self) -> None:
        self._is_closed = True
        background.cancel_task(self)

    def run_due_work(self) -> bool:
        engine, self._is_running = self._engine, True
        try:
            run_sync(self.maintain_engine(SYNC))
        except Exception as error:  # the leases must still be renewed in the next run
            self._logger.log(logging.ERROR, "The background maintenance failed: %r", error)
        finally:
            self._is_running = False
            connections.close_all()  # a store or a signal receiver may have used the ORM
        queue, breaker = engine.replay_queue, engine.circuit_breaker
        is_in_use = any(map(self._is_recent, (self._sync_requested_at, breaker.get_last_use())))
        has_backlog = queue.has_pending_work() or queue.has_unlogged_losses()
        if is_in_use or has_backlog or engine.leases.has_leases() or engine.watcher.has_work():
            return True
        breaker.stop_probing()
        return False

    async def maintain_engine(self, executor: Executor) -> None:
        """Probe, renew, replay and sync, as far as each is due."""
        engine, breaker = self._engine, self._engine.circuit_breaker
        recovered_circuits = await breaker.probe_nodes(engine.start_operation(executor))
        if recovered_circuits:  # a restart or a failover may have lost leases
            for lease in engine.leases.list_leases():
                lease.is_missing = True
        # Leases and usage reach a recovered node before this process's requests do.
        failing_node_ids = breaker.circuits.keys() - recovered_circuits
        await self.maintain_leases(executor, failing_node_ids)
        await self._replay_calls(executor, failing_node_ids, monotonic() + _TIME_SLICE_SECONDS)
        for circuit in recovered_circuits.values():
            await breaker.record_success(engine.start_operation(executor), circuit.key)
        engine.replay_queue.log_losses()

        operation = engine.start_operation(executor)
        is_due = recovered_circuits or engine.synchronizer.is_due(operation.now_ms)
        if is_due and self._is_recent(self._sync_requested_at):
            await engine.synchronizer.fetch_controls(operation)
            await engine.synchronizer.send_updates(operation)

    async def maintain_leases(self, executor: Executor, excluded_node_ids: Collection[int]) -> None:
        """Complete the abandoned work, and renew the due leases."""
        engine, store = self._engine, self._engine.store
        await engine.watcher.complete_work(executor)
        now_ms, deadline = (
            engine.start_operation(executor).now_ms,
            monotonic() + _TIME_SLICE_SECONDS,
        )
        engine.leases.remove_expired_leases(now_ms)
        renewals = [
            Adjustment(lease.status, RENEW) for lease in engine.leases.list_due_leases(now_ms)
        ]
        excluded_node_ids = set(excluded_node_ids)
        for partition in split_adjustments(store, renewals):
            node_id = store.get_node_id(partition[0].status.permit_request.key)
            for chunk in batched(partition, MAX_ADJUSTMENTS_PER_CALL, strict=False):
                if monotonic() > deadline:
                    return
                if node_id not in excluded_node_ids and not await self._renew_leases(
                    executor, chunk
                ):
                    excluded_node_ids.add(node_id)

    def flush_at_exit(self, exiting_since: float) -> None:
        """Release all leases, and send what is pending, within the store's timeout."""
        engine = self._engine
        deadline = exiting_since + engine.store.timeout_seconds
        operation = engine.start_operation(SYNC, exiting_since)
        run_sync(engine.watcher.complete_work(SYNC, is_exiting=True))
        for lease in engine.leases.list_leases():
            if engine.leases.remove_lease(lease.status):
                engine.adjuster.enqueue_release(operation, lease.status)
        # The healthy nodes go first, because one call of a failing node can use up the timeout.
        failing_node_ids = set(engine.circuit_breaker.circuits)
        run_sync(self._replay_calls(SYNC, failing_node_ids, deadline, exiting_since))
        if engine.store.supports_background_sync and monotonic() < deadline:
            run_sync(engine.synchronizer.send_statistics(operation))
        while engine.replay_queue.has_pending_work() and monotonic() < deadline:
            if not run_sync(self._replay_calls(SYNC, (), deadline, exiting_since)):
                time.sleep(_EXIT_RETRY_SECONDS)
                with suppress(StoreError):  # a failover may have moved the primary
                    run_sync(engine.store.get_probe_keys(operation, engine.namespace))
        engine.replay_queue.drop_pending_work(operation.now_ms)
        while self._is_running and monotonic() < deadline:  # the thread may be sending statistics
            time.sleep(_EXIT_RETRY_SECONDS)

    def _is_recent(self, monotonic_time: float) -> bool:
        return abs(monotonic() - monotonic_time) < self._idle_seconds

    async def _renew_leases(self, executor: Executor, renewals: Sequence[Adjustment]) -> bool:
        """Return False if the node failed. A renewal also restores a lease that the store lost."""
        engine, operation = self._engine, self._engine.start_operation(executor)
        leases = engine.leases.start_renewal(renewal.status for renewal in renewals)
        if not leases:
            return True
        try:
            adjustments = [Adjustment(lease.status, RENEW) for lease in leases]
            await engine.store.adjust_permits(operation, adjustments, None)
        except StoreError as error:
            key = leases[0].status.permit_request.key
            await engine.circuit_breaker.record_failure(operation, key, error)
            return False
        else:
            for lease in leases:
                lease.renewed_at_ms, lease.is_missing = operation.now_ms, False
            return True
        finally:
            for lease in leases:  # the renewal may have followed a concurrent release
                if engine.leases.find_lease(lease.status) is None:
                    engine.adjuster.enqueue_release(operation, lease.status)

    async def _replay_calls(
        self,
        executor: Executor,
        excluded_node_ids: Collection[int],
        deadline: float,
        started_at: float | None = None,
    ) -> bool:
        """Send pending calls until `deadline`. Return False if any failed."""
        engine, queue, is_successful = self._engine, self._engine.replay_queue, True
        excluded_node_ids = set(excluded_node_ids)
        for call in queue.prepare_calls(engine.start_operation(executor).now_ms, excluded_node_ids):
            node_id = engine.store.get_node_id(call.routing_key)
            if monotonic() > deadline:
                break
            if node_id in excluded_node_ids:
                continue
            try:
                await queue.send_call(engine.start_operation(executor, started_at), call)
            except StoreError as error:
                is_successful = False
                if not error.is_specific_to_command:
                    excluded_node_ids.add(node_id)
        return is_successful
