"""The index that finds an exhausted key by one of its values.

Stored keys are hashes, so `login:{username}:{ip}` cannot be found by the username alone. While
such a key has no capacity left, it is listed in a sorted set under the hash of each of its values.
"""

from collections.abc import Sequence
from contextlib import suppress

from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.core.keys import get_hashed_key, normalize_key
from django_ratelimiter.core.types import CounterStatus, DecisionSource
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.sorted_sets import SortedSetUpdate

_MAX_KEYS_PER_VALUE = 100


def is_exhausted(status: CounterStatus) -> bool:
    """Return True if a counter in the store has usage, and no capacity for another request."""
    has_no_capacity = status.retry_after_ms > 0 or status.remaining == 0
    return has_no_capacity and status.used > 0 and status.source is DecisionSource.STORE


async def index_key(
    engine: Engine,
    operation: Operation,
    status: CounterStatus,
    template_text: str,
    values: Sequence[str],
) -> None:
    """List the key of the exhausted `status` under each of the `values` that it was built from."""
    ttl_ms = status.retry_after_ms or status.reset_after_ms
    expirations = {get_hashed_key(status.permit_request.key): operation.now_ms + ttl_ms}
    for index, value in enumerate(values):
        name = _get_set_name(engine, template_text, index, value)
        if not engine.circuit_breaker.is_open(operation, name):
            with suppress(StoreError):
                update = SortedSetUpdate(name, _MAX_KEYS_PER_VALUE, ttl_ms, {}, expirations)
                await engine.store.update_sorted_sets(operation, [update])


async def find_indexed_keys(
    engine: Engine, operation: Operation, template_text: str, index: int, value: str
) -> set[str]:
    """Return the exhausted keys of a template whose placeholder at `index` had `value`."""
    read = SortedSetUpdate(_get_set_name(engine, template_text, index, value))
    (expirations,) = await engine.store.update_sorted_sets(operation, [read])
    return {key for key, expires_at_ms in expirations.items() if expires_at_ms > operation.now_ms}


def _get_set_name(engine: Engine, template_text: str, index: int, value: str) -> str:
    """The lone surrogates, which no value may contain, keep clients from producing this key."""
    return normalize_key(f"\ud800\ud800{index}:{template_text}\ud800{value}", engine.namespace)
