"""Migration of counters from a key text that an earlier release used."""

from weakref import WeakKeyDictionary

from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.core.keys import normalize_key
from django_ratelimiter.core.rates import MAX_DURATION_MS, MAX_LIMIT
from django_ratelimiter.core.specs import build_counter_specs
from django_ratelimiter.core.types import PermitRequest, PreparedBatch
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore

_MIN_MIGRATED_PERIOD_MS = 3_600_000

# The window of this counter opens at the first migration in any process. Its age is therefore the
# time since the upgrade. No client can produce its key, which starts with a lone surrogate.
_TIMER_KEY = "\ud800key migration"
(_TIMER_SPEC,) = build_counter_specs(MAX_LIMIT, MAX_DURATION_MS / 1000, "key migration")
_upgrade_times_ms = WeakKeyDictionary[Engine, int]()


async def migrate_counter(
    engine: Engine, operation: Operation, target: PermitRequest, legacy_key: str
) -> bool:
    """Move the usage of `legacy_key` to the counter of `target`, exactly once in all processes.

    Return False if the store is down, in which case the caller must try again later.
    """
    period_ms, breaker = target.spec.period.duration_ms, engine.circuit_breaker
    if period_ms < _MIN_MIGRATED_PERIOD_MS or legacy_key == target.key:
        return True
    if breaker.is_open(operation, legacy_key) or breaker.is_open(operation, target.key):
        return False
    try:
        # A legacy counter expires within a period. The second period is for rolling deployments.
        if operation.now_ms - await _get_upgrade_time(engine, operation) < 2 * period_ms:
            await _move_usage(engine.store, operation, target, legacy_key)
    except StoreError as error:
        await breaker.record_failure(operation, legacy_key, error)
        return False
    return True


async def _get_upgrade_time(engine: Engine, operation: Operation) -> int:
    if engine not in _upgrade_times_ms:
        timer = PermitRequest(normalize_key(_TIMER_KEY, engine.namespace), _TIMER_SPEC, 1)
        decision = await engine.store.acquire_permits(operation, PreparedBatch((timer,)))
        age_ms = _TIMER_SPEC.period.duration_ms - decision.statuses[0].reset_after_ms
        _upgrade_times_ms[engine] = operation.now_ms - age_ms
    return _upgrade_times_ms[engine]


async def _move_usage(
    store: BaseStore, operation: Operation, target: PermitRequest, legacy_key: str
) -> None:
    """Import before deleting, so that no concurrent request finds the usage in neither key."""
    legacy_batch = PreparedBatch((target._replace(key=legacy_key),))
    decision = await store.peek_permits(operation, legacy_batch)
    if not decision.statuses[0].used:
        return
    for usage in await store.read_usage(operation, legacy_key, [target.spec]):
        await store.import_usage(operation, target, usage)
    await store.reset_counters(operation, legacy_key, [target.spec])
