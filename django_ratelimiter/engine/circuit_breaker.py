"""Detects that a node is down, and keeps requests away from it until it recovers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from django_ratelimiter import signals
from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.core.logging import ThrottledLogger
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore

_FAILURE_THRESHOLD = 3
_PROBE_INTERVAL_SECONDS = 1.0


@dataclass(slots=True)
class CircuitState:
    """The failures of one node since its last success. Times are monotonic seconds."""

    key: str  # any key that the node has
    failure_count: int = 0
    failed_at: float = 0
    probed_at: float = 0
    last_used_at: float = 0
    serves_reads: bool = False  # it is full or read-only

    def is_open(self, operation: Operation) -> bool:
        """Return True if the node failed repeatedly, or since `operation` started."""
        return self.failure_count >= _FAILURE_THRESHOLD or self.failed_at >= operation.started_at


class CircuitBreaker:
    """Tracks the failing nodes of one store. An outage lasts while any node is failing.

    `schedule_probes` is called whenever a request meets a failing node. The probes run in the
    background, so no request waits for a node that is known to be down.
    """

    def __init__(self, store: BaseStore, schedule_probes: Callable[[], None]) -> None:
        self.circuits: dict[int, CircuitState] = {}
        self._store, self._schedule_probes = store, schedule_probes
        self._logger = ThrottledLogger(max_records=6)  # a flapping store causes many outages

    def find_circuit(self, key: str) -> CircuitState | None:
        """Return the state of the node of `key`, or None if that node is healthy."""
        return self.circuits.get(self._store.get_node_id(key)) if self.circuits else None

    def is_open(self, operation: Operation, key: str) -> bool:
        """Return True if `operation` must not use the node of `key`."""
        circuit = self.find_circuit(key)
        if circuit is None or not circuit.is_open(operation):
            return False
        circuit.last_used_at = monotonic()
        self._schedule_probes()
        return True

    async def record_failure(self, operation: Operation, key: str, error: StoreError) -> None:
        node_id, new_circuit = (
            self._store.get_node_id(key),
            CircuitState(key, probed_at=monotonic()),
        )
        circuit = self.circuits.setdefault(node_id, new_circuit)
        is_new_outage = circuit is new_circuit and len(self.circuits) == 1
        # Without probes, nothing would close the circuit again.
        circuit.failure_count += self._store.select_store(key).supports_background_thread
        circuit.failed_at = circuit.last_used_at = monotonic()
        circuit.serves_reads = error.rejects_only_writes
        self._schedule_probes()
        if is_new_outage:
            message = "The store failed, so the outage policy applies. %s"
            self._logger.log(logging.ERROR, message, str(error))
            sender, cause = type(self._store.select_store(key)), error.__cause__ or error
            await signals.send_signal(operation.executor, signals.store_failed, sender, error=cause)

    async def record_success(self, operation: Operation, key: str) -> None:
        if self.circuits.pop(self._store.get_node_id(key), None) and not self.circuits:
            self._logger.log(logging.WARNING, "The store recovered.")
            sender = type(self._store.select_store(key))
            await signals.send_signal(operation.executor, signals.store_recovered, sender)

    async def probe_nodes(self, operation: Operation) -> dict[int, CircuitState]:
        """Probe the failing nodes that are due. Return those that accept writes, by node id."""
        recovered_circuits = {}
        for node_id, circuit in self.circuits.copy().items():
            if abs(monotonic() - circuit.probed_at) < _PROBE_INTERVAL_SECONDS:
                continue
            circuit.probed_at = monotonic()
            try:
                await self._store.check_health(operation.restart_timeout(), circuit.key)
            except StoreError as error:
                circuit.serves_reads = error.rejects_only_writes
            else:
                recovered_circuits[node_id] = circuit
        return recovered_circuits

    def get_last_use(self) -> float:
        """Return when a request last met a failing node, in monotonic seconds."""
        circuits = self.circuits.copy().values()
        return max((circuit.last_used_at for circuit in circuits), default=float("-inf"))

    def stop_probing(self) -> None:
        """Make the next requests try each failing node themselves."""
        for circuit in self.circuits.copy().values():
            circuit.failure_count = 0
