"""Reads the history of a declared limit."""

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.history import UsagePeriod, build_history
from django_ratelimiter.core.specs import hash_group
from django_ratelimiter.core.types import Algorithm, PreparedBatch
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.executors import Executor
from django_ratelimiter.http.permits import build_requests
from django_ratelimiter.policy.callbacks import Callback
from django_ratelimiter.policy.limits import Limit


async def read_history(
    executor: Executor, engine: Engine, limit: Limit, hashed_key: str
) -> list[UsagePeriod]:
    """Return the calendar windows in which `hashed_key` used `limit`, newest first.

    Raises:
        ConfigurationError: `limit` has no history.
        StoreError: The store failed. An invoice must not be built from an estimate.
    """
    specs = limit.get_specs(engine.default_algorithm)
    specs = tuple(spec for spec in specs if spec.algorithm is Algorithm.CALENDAR)
    if not (specs or isinstance(limit.options.rate, Callback)):
        raise ConfigurationError(
            f"Only calendar windows have a history, and {limit.name!r} has none. Use a monthly "
            'period, or add an anchor such as anchor=ZoneInfo("UTC").'
        )
    if limit.options.store is not None:
        hashed_key = engine.store.route_to_database(hashed_key)
        if specs and not isinstance(anchor := limit.options.anchor, Callback):
            # A peek imports the count of a client that has made no request since the quota moved.
            batch = PreparedBatch(build_requests(limit, hashed_key, specs, 1, anchor))
            await engine.peek_permits(engine.start_operation(executor), batch)
    operation, group_hash = engine.start_operation(executor), hash_group(limit.group)
    return build_history(await engine.store.read_history(operation, hashed_key, group_hash))
