"""The internal interface of stores."""

from abc import ABC, abstractmethod
from collections.abc import Coroutine, Hashable, Sequence

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.history import WindowUsage
from django_ratelimiter.core.keys import MEMBER_LENGTH, get_shard_prefix, normalize_key
from django_ratelimiter.core.rates import MAX_LIMIT
from django_ratelimiter.core.specs import build_counter_specs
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
from django_ratelimiter.stores.sorted_sets import SortedSet, SortedSetUpdate

#: Selects counters of a key: by a prefix of their names ("" for all), or by their specs.
type CounterFilter = str | Sequence[CounterSpec]
#: What an `async def` returns.
type Pending[T] = Coroutine[object, None, T]

MISSING_APP_MESSAGE = (
    'The database store needs its app. Add "django_ratelimiter.contrib.database" to '
    "INSTALLED_APPS, and run manage.py migrate."
)

(_PROBE_SPEC,) = build_counter_specs(MAX_LIMIT, 1)


class BaseStore(ABC):
    """Persists counters and sorted sets. Keys are hashed, and a failure raises `StoreError`."""

    is_shared = True  # other processes see the same counters
    supports_atomic_batches = True  # otherwise each partition needs its own call
    supports_sorted_sets = True  # controls, statistics and the key index need them
    supports_rejection_caching = False  # a flood may be rejected without calling this store
    supports_history = False
    supports_soft_limits = True
    supports_reservations = True  # and pauses; otherwise a reservation has no delay
    supports_replay = True  # it can record the usage of an outage
    supports_adjustment_ids = True  # for retries, receipts and thresholds
    supports_background_thread = True  # for lease renewal, probes and replay
    supports_background_sync = False  # that thread also fetches controls and sends statistics
    timeout_seconds = 0.5

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def controls_ttl_ms(self) -> int:
        """A request waits for a fetch if the controls are this old."""
        return 2000 if self.supports_background_sync else 1000

    @abstractmethod
    def acquire_permits(self, operation: Operation, batch: PreparedBatch) -> Pending[Decision]:
        """Acquire all permits of `batch`, or none. With its `delay_range_ms`, reserve them."""

    @abstractmethod
    async def peek_permits(self, operation: Operation, batch: PreparedBatch) -> Decision:
        """Report whether `batch` would be acquired, without changing anything."""

    @abstractmethod
    async def adjust_permits(
        self,
        operation: Operation,
        adjustments: Sequence[Adjustment],
        adjustment_id: AdjustmentId | None,
    ) -> bool:
        """Add each positive amount now. Refund each negative one, if its window is still open.

        With `supports_adjustment_ids`, do nothing and return False if `adjustment_id` was used.
        """

    @abstractmethod
    async def import_usage(
        self, operation: Operation, target: PermitRequest, usage: CounterUsage
    ) -> None:
        """Add `usage`, which was read at `operation.now_ms`, to the counter of `target`, once."""

    @abstractmethod
    async def read_usage(
        self, operation: Operation, key: str, counter_filter: CounterFilter = ""
    ) -> list[CounterUsage]:
        """Return the active counters of `key`."""

    @abstractmethod
    async def reset_counters(
        self, operation: Operation, key: str, counter_filter: CounterFilter = ""
    ) -> list[CounterUsage]:
        """Delete counters of `key`, and return the active ones among them."""

    @abstractmethod
    async def clear_namespace(self, operation: Operation, namespace: str) -> None:
        """Delete every counter of `namespace`."""

    @abstractmethod
    async def update_sorted_sets(
        self, operation: Operation, updates: Sequence[SortedSetUpdate]
    ) -> list[SortedSet]:
        """Atomically apply `updates` to sets of one shard. Return each read, or {}."""

    async def read_history(
        self, operation: Operation, key: str, group_hash: str
    ) -> list[WindowUsage]:
        """Return the recorded calendar windows of `key` in one group, in any order."""
        raise ConfigurationError(
            f'{self.name} keeps no history. Add store="database" to the limit, which keeps its '
            "current count."
        )

    def validate_spec(self, spec: CounterSpec) -> None:  # noqa: B027 - most stores support all
        """Raise `ConfigurationError` if this store does not support `spec`."""

    def route_to_database(self, key: str) -> str:
        """Return the key for the counters of the hashed `key` that have store="database"."""
        raise ConfigurationError(MISSING_APP_MESSAGE)

    def list_routes(self, key: str) -> list[str]:
        """Return one key for each store in which the hashed `key` can have counters."""
        return [key]

    def select_store(self, key: str) -> BaseStore:
        """Return the store that persists `key`. Only a `StoreRouter` returns another one."""
        return self

    def get_partition(self, request: PermitRequest) -> Hashable:
        """Return a value that is equal for requests that one call can always handle together."""
        return get_shard_prefix(request.key)

    def get_node_id(self, key: str) -> int:
        """Identify the node that has `key`. Nodes fail independently."""
        return 0

    async def get_probe_keys(self, operation: Operation, namespace: str) -> list[str]:
        """Return one key for each node."""
        return [normalize_key("", namespace)]

    async def check_health(self, operation: Operation, key: str) -> None:
        """Raise `StoreError` unless the node that has `key` accepts writes."""
        probe_key = get_shard_prefix(key) + "probe".ljust(MEMBER_LENGTH, "-")
        batch = PreparedBatch((PermitRequest(probe_key, _PROBE_SPEC, 1),))
        await self.acquire_permits(operation, batch)


def get_name_prefixes(counter_filter: CounterFilter) -> tuple[str, ...]:
    if isinstance(counter_filter, str):
        return (counter_filter,)
    return tuple(spec.name for spec in counter_filter)
