"""Splitting work for a store that cannot handle all keys in one call, such as a Redis Cluster."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.keys import get_hashed_key
from django_ratelimiter.core.types import Adjustment, Decision, PreparedBatch
from django_ratelimiter.stores.base import BaseStore


def split_batch(store: BaseStore, batch: PreparedBatch, *, by_shard: bool) -> list[PreparedBatch]:
    """Return one batch for each store, or each shard, of `batch`. The database's comes last."""
    if len(batch.requests) == 1:
        return [batch]
    if batch.uses_database:
        _reject_split_counters(batch)
    requests_by_partition = defaultdict(list)
    for request in batch.requests:
        partition = store.get_partition(request) if by_shard else store.select_store(request.key)
        requests_by_partition[partition].append(request)
    if len(requests_by_partition) == 1:
        return [batch]
    partitions = [
        batch.copy_with_requests(tuple(requests)) for requests in requests_by_partition.values()
    ]
    return sorted(partitions, key=attrgetter("uses_database"))


def _reject_split_counters(batch: PreparedBatch) -> None:
    """The database would import such a counter from the other store, and count each hit twice."""
    counter_ids = {request.counter_id for request in batch.requests}
    for key, spec, *_ in batch.requests:
        if key != get_hashed_key(key) and (get_hashed_key(key), spec.name) in counter_ids:
            raise ConfigurationError(
                f"Two limits of the group {spec.group!r} share a counter, but only one has "
                'store="database". Add it to the other.'
            )


def split_adjustments(
    store: BaseStore, adjustments: Iterable[Adjustment]
) -> list[list[Adjustment]]:
    adjustments_by_partition = defaultdict(list)
    for adjustment in adjustments:
        partition = store.get_partition(adjustment.status.permit_request)
        adjustments_by_partition[partition].append(adjustment)
    return list(adjustments_by_partition.values())


def merge_decisions(
    batch: PreparedBatch, decisions: Sequence[Decision], *, is_rejected: bool
) -> Decision:
    """Combine the `decisions` of the partitions of `batch`, in the order of its requests."""
    statuses_by_request = {
        status.permit_request: status for decision in decisions for status in decision.statuses
    }
    return Decision(
        batch,
        [statuses_by_request[request] for request in batch.requests],
        is_acquired=not is_rejected and any(decision.is_acquired for decision in decisions),
        decided_at_ms=decisions[0].decided_at_ms,
        adjustments={},
        is_degraded=any(decision.is_degraded for decision in decisions),
    )
