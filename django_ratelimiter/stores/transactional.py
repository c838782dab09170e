"""The base of the stores that load states, run the Python algorithms, and save the states."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from django_ratelimiter.core.keys import get_adjustment_ids_key
from django_ratelimiter.core.specs import PAUSE_SPEC
from django_ratelimiter.core.types import (
    Adjustment,
    AdjustmentId,
    CounterUsage,
    Decision,
    PermitRequest,
    PreparedBatch,
)
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import (
    BaseStore,
    CounterFilter,
)
from django_ratelimiter.stores.transactions.acquisitions import decide_batch
from django_ratelimiter.stores.transactions.adjustments import (
    apply_adjustment,
    claim_id,
    import_usage,
)
from django_ratelimiter.stores.transactions.reservations import reserve_batch
from django_ratelimiter.stores.transactions.states import (
    ADJUSTMENT_MARKER,
    ARCHIVE_MARKER,
    IMPORT_MARKER,
    RESET_MARKER,
    Transaction,
)
from django_ratelimiter.stores.transactions.usage import delete_counters, read_usage


class Scope(NamedTuple):
    """The states that a transaction uses: those of `keys` and of their extension keys."""

    keys: Sequence[str]
    names: Sequence[str] | None  # None for all. A store may load the others too.
    is_write: bool


class TransactionalStore(BaseStore):
    @abstractmethod
    async def run_transaction[T](
        self, operation: Operation, scope: Scope, function: Callable[[Transaction], T]
    ) -> T:
        """Call `function` with the states of `scope`, in isolation, and save its changes."""

    async def acquire_permits(self, operation: Operation, batch: PreparedBatch) -> Decision:
        def acquire(transaction: Transaction) -> Decision:
            if batch.delay_range_ms is not None:
                return reserve_batch(transaction, batch, batch.delay_range_ms)
            return decide_batch(transaction, batch, is_peek=False)

        scope = Scope(batch.keys, _list_names(batch), True)
        return await self.run_transaction(operation, scope, acquire)

    async def peek_permits(self, operation: Operation, batch: PreparedBatch) -> Decision:
        def peek(transaction: Transaction) -> Decision:
            return decide_batch(transaction, batch, is_peek=True)

        scope = Scope(batch.keys, _list_names(batch), False)
        return await self.run_transaction(operation, scope, peek)

    async def adjust_permits(
        self,
        operation: Operation,
        adjustments: Sequence[Adjustment],
        adjustment_id: AdjustmentId | None,
    ) -> bool:
        requests = [adjustment.status.permit_request for adjustment in adjustments]
        keys = [request.key for request in requests]
        names = [
            prefix + request.spec.name
            for request in requests
            for prefix in ("", RESET_MARKER, ARCHIVE_MARKER)
        ]
        if adjustment_id:
            keys.append(f"{get_adjustment_ids_key(keys[0])}:{adjustment_id.text}")
            names.append(ADJUSTMENT_MARKER)

        def adjust(transaction: Transaction) -> bool:
            if adjustment_id and not claim_id(transaction, keys[-1], adjustment_id.ttl_ms):
                return False
            for adjustment in adjustments:
                apply_adjustment(transaction, adjustment)
            return True

        return await self.run_transaction(operation, Scope(keys, names, True), adjust)

    async def import_usage(
        self, operation: Operation, target: PermitRequest, usage: CounterUsage
    ) -> None:
        def import_once(transaction: Transaction) -> None:
            import_usage(transaction, target, usage, operation.now_ms + usage.ttl_ms)

        scope = Scope([target.key], [target.spec.name, IMPORT_MARKER + target.spec.name], True)
        await self.run_transaction(operation, scope, import_once)

    async def read_usage(
        self, operation: Operation, key: str, counter_filter: CounterFilter = ""
    ) -> list[CounterUsage]:
        def read(transaction: Transaction) -> list[CounterUsage]:
            return read_usage(transaction.states, key, counter_filter, transaction.now_ms)

        return await self.run_transaction(operation, Scope([key], None, False), read)

    async def reset_counters(
        self, operation: Operation, key: str, counter_filter: CounterFilter = ""
    ) -> list[CounterUsage]:
        def reset(transaction: Transaction) -> list[CounterUsage]:
            usages = read_usage(transaction.states, key, counter_filter, transaction.now_ms)
            delete_counters(transaction.states, key, counter_filter, transaction.now_ms)
            return usages

        return await self.run_transaction(operation, Scope([key], None, True), reset)


def _list_names(batch: PreparedBatch) -> list[str]:
    """Return the names of the states that a decision on `batch` can depend on."""
    names = [request.spec.name for request in batch.requests]
    if batch.delay_range_ms is not None:
        names += [ARCHIVE_MARKER + name for name in names]
    return names if batch.requests[0].owner else [*names, PAUSE_SPEC.name]
