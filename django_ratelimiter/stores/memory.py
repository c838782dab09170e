"""Counters in this process's memory, for outages and for tests."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

from django_ratelimiter.core.algorithms import CounterState
from django_ratelimiter.core.history import WindowUsage
from django_ratelimiter.core.types import CounterStatus
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.sorted_sets import SortedSet, SortedSetUpdate, apply_updates
from django_ratelimiter.stores.transactional import Scope, TransactionalStore
from django_ratelimiter.stores.transactions.adjustments import restore_counter
from django_ratelimiter.stores.transactions.states import Transaction


class MemoryStore(TransactionalStore):
    """Keeps the `max_keys` most recently used keys. It never blocks while it holds its lock."""

    is_shared = False
    supports_background_thread = False

    def __init__(self, max_keys: int = 50_000) -> None:
        self._max_keys = max_keys
        self._states: OrderedDict[str, dict[str, CounterState]] = OrderedDict()
        self._sorted_sets: dict[str, tuple[int, SortedSet]] = {}
        self._lock = threading.RLock()  # the garbage collector may run a `finally` that settles

    async def run_transaction[T](
        self, operation: Operation, scope: Scope, function: Callable[[Transaction], T]
    ) -> T:
        with self._lock:
            transaction = Transaction(self._states, operation.now_ms)
            result = function(transaction)
            self.record_history(transaction.history_changes)
            while len(self._states) > self._max_keys:
                self._states.popitem(last=False)
        return result

    def record_history(self, changes: Sequence[WindowUsage]) -> None:
        """Discard `changes`. `IsolatedStore` keeps them."""

    def restore_status(
        self, status: CounterStatus, decided_at_ms: int, now_ms: int, *, can_lower_usage: bool
    ) -> None:
        """Make a counter continue from the `status` that it had in another store."""
        with self._lock:
            restore_counter(self._states, status, decided_at_ms, now_ms, can_lower_usage)

    async def clear_namespace(self, operation: Operation, namespace: str) -> None:
        with self._lock:
            self._states.clear()

    async def update_sorted_sets(
        self, operation: Operation, updates: Sequence[SortedSetUpdate]
    ) -> list[SortedSet]:
        with self._lock:
            while len(self._sorted_sets) > self._max_keys:
                del self._sorted_sets[next(iter(self._sorted_sets))]
            return apply_updates(self._sorted_sets, updates, operation.now_ms)


class IsolatedStore(MemoryStore):
    """Replaces both the default store and the database, in a project's tests."""

    supports_history = True

    def __init__(self) -> None:
        super().__init__()
        self._history: dict[tuple[str, str, int], WindowUsage] = {}

    def route_to_database(self, key: str) -> str:
        return key

    def record_history(self, changes: Sequence[WindowUsage]) -> None:
        for change in changes:
            window_id = change.key, change.counter_name, change.end_ms
            window = self._history.get(window_id, change._replace(used=0))
            self._history[window_id] = window._replace(used=window.used + change.used)

    async def read_history(
        self, operation: Operation, key: str, group_hash: str
    ) -> list[WindowUsage]:
        with self._lock:
            return [
                window
                for window in self._history.values()
                if window.key == key and window.counter_name.startswith(group_hash)
            ]
