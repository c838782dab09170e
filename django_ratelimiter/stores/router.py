"""Two stores behind one interface: the default store, and the database for single limits."""

from collections.abc import Hashable, Sequence

from django_ratelimiter.core.history import WindowUsage
from django_ratelimiter.core.keys import DATABASE_KEY_PREFIX, get_hashed_key
from django_ratelimiter.core.types import (
    Adjustment,
    AdjustmentId,
    CounterSpec,
    CounterUsage,
    Decision,
    PermitRequest,
    PreparedBatch,
)
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore, CounterFilter, Pending
from django_ratelimiter.stores.sorted_sets import SortedSet, SortedSetUpdate

_DATABASE_NODE_ID = -1


class StoreRouter(BaseStore):
    """Sends the keys that have `DATABASE_KEY_PREFIX` to `database`, and all else to `default`.

    To the engine the database is one more node, with its own circuit and its own timeout.
    """

    def __init__(self, default: BaseStore, database: BaseStore) -> None:
        self._default, self._database = default, database
        self.is_shared, self.timeout_seconds = default.is_shared, default.timeout_seconds
        self.supports_atomic_batches = default.supports_atomic_batches
        self.supports_sorted_sets = default.supports_sorted_sets
        self.supports_background_thread = default.supports_background_thread
        self.supports_background_sync = default.supports_background_sync

    @property
    def name(self) -> str:
        return f"{self._default.name} and {self._database.name}"

    def route_to_database(self, key: str) -> str:
        return DATABASE_KEY_PREFIX + key

    def list_routes(self, key: str) -> list[str]:
        return [get_hashed_key(key), self.route_to_database(get_hashed_key(key))]

    def select_store(self, key: str) -> BaseStore:
        return self._database if key.startswith(DATABASE_KEY_PREFIX) else self._default

    def validate_spec(self, spec: CounterSpec) -> None:
        (self._database if spec.uses_database else self._default).validate_spec(spec)

    def get_partition(self, request: PermitRequest) -> Hashable:
        return self.select_store(request.key).get_partition(request)

    def get_node_id(self, key: str) -> int:
        is_database = key.startswith(DATABASE_KEY_PREFIX)
        return _DATABASE_NODE_ID if is_database else self._default.get_node_id(key)

    def acquire_permits(self, operation: Operation, batch: PreparedBatch) -> Pending[Decision]:
        if batch.routing_key.startswith(DATABASE_KEY_PREFIX):
            return self._database.acquire_permits(operation.restart_timeout(), batch)
        return self._default.acquire_permits(operation, batch)

    async def peek_permits(self, operation: Operation, batch: PreparedBatch) -> Decision:
        store, operation = self._route_operation(operation, batch.routing_key)
        return await store.peek_permits(operation, batch)

    async def adjust_permits(
        self,
        operation: Operation,
        adjustments: Sequence[Adjustment],
        adjustment_id: AdjustmentId | None,
    ) -> bool:
        first_key = adjustments[0].status.permit_request.key
        store, operation = self._route_operation(operation, first_key)
        return await store.adjust_permits(operation, adjustments, adjustment_id)

    async def import_usage(
        self, operation: Operation, target: PermitRequest, usage: CounterUsage
    ) -> None:
        store, operation = self._route_operation(operation, target.key)
        await store.import_usage(operation, target, usage)

    async def read_usage(
        self, operation: Operation, key: str, counter_filter: CounterFilter = ""
    ) -> list[CounterUsage]:
        store, operation = self._route_operation(operation, key)
        return await store.read_usage(operation, key, counter_filter)

    async def reset_counters(
        self, operation: Operation, key: str, counter_filter: CounterFilter = ""
    ) -> list[CounterUsage]:
        store, operation = self._route_operation(operation, key)
        return await store.reset_counters(operation, key, counter_filter)

    async def read_history(
        self, operation: Operation, key: str, group_hash: str
    ) -> list[WindowUsage]:
        return await self.select_store(key).read_history(operation, key, group_hash)

    async def clear_namespace(self, operation: Operation, namespace: str) -> None:
        await self._default.clear_namespace(operation, namespace)
        await self._database.clear_namespace(operation.restart_timeout(), namespace)

    async def update_sorted_sets(
        self, operation: Operation, updates: Sequence[SortedSetUpdate]
    ) -> list[SortedSet]:
        return await self._default.update_sorted_sets(operation, updates)

    async def get_probe_keys(self, operation: Operation, namespace: str) -> list[str]:
        database_keys = await self._database.get_probe_keys(operation, namespace)
        default_keys = await self._default.get_probe_keys(operation, namespace)
        return [*default_keys, *map(self.route_to_database, database_keys)]

    async def check_health(self, operation: Operation, key: str) -> None:
        await self.select_store(key).check_health(operation, key)

    def _route_operation(self, operation: Operation, key: str) -> tuple[BaseStore, Operation]:
        """A wait for the default store must not use up the timeout of the database."""
        store = self.select_store(key)
        return store, operation.restart_timeout() if store is self._database else operation
