"""The check behind `ratelimit ping`, which runs each kind of store operation that requests use."""

import re
from secrets import token_hex

from django_ratelimiter.core.errors import CrossSlotError, StoreError
from django_ratelimiter.core.keys import get_key_prefix, normalize_key
from django_ratelimiter.core.specs import build_concurrency_spec, build_counter_specs
from django_ratelimiter.core.types import RELEASE, Adjustment, PermitRequest, PreparedBatch
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.stores import RedisStore
from django_ratelimiter.stores.sorted_sets import SortedSetUpdate

#: Every Redis command that the limiter runs, directly or from a script.
COMMANDS = (
    "asking client|setname cluster|slots eval evalsha hdel hget hgetall hrandfield "
    "hset pexpire pttl scan select time unlink zadd zcount zrange zrem zremrangebyrank "
    "zremrangebyscore"
)
_ACL_RULES = "-@all " + " ".join(f"+{command}" for command in COMMANDS.split())
#: Maps a regular expression for an error message to a hint. The first match applies.
_ERROR_HINTS = {
    r"^DATABASES\[": "Check that alias, and that no other transaction locks its tables.",
    "NOPERM|ACL|can't (run|access)": "Grant the Redis user these ACL rules: "
    f"~{{key_prefix}}* {_ACL_RULES}",
    "SELECT|DB index": "The server has no such database. End the alias's LOCATION in /0.",
    "MOVED": "The server is a Redis Cluster node. In the alias's OPTIONS, set CONNECTION_FACTORY "
    'to "django_ratelimiter.stores.ClusterConnectionFactory".',
    "WRONGPASS|NOAUTH|AUTH": "Check the alias's username and password.",
    "CERTIFICATE": "In CONNECTION_POOL_KWARGS, set ssl_ca_certs to the server's CA certificate.",
    "READONLY|MASTERDOWN": "The server is a replica. Set the alias's LOCATION to the primary.",
    "OOM": "Redis is out of memory. Increase its maxmemory.",
    "Timeout|Connection|gaierror": "Check the alias's host and port, and use rediss:// for TLS.",
}
_ROUTING_PROBE_KEY_COUNT = 24
_PROBE_TTL_MS = 1000


def check_store_health(engine: Engine) -> None:
    """Raise `StoreError` if the store fails. The message has a hint if the cause is known."""
    store = engine.store
    try:
        probe_keys = run_sync(store.get_probe_keys(engine.start_operation(SYNC), engine.namespace))
        for key in probe_keys:
            run_sync(store.check_health(engine.start_operation(SYNC), key))
        if isinstance(default_store := store.select_store(""), RedisStore):
            _check_commands(engine)
            if not default_store.topology.is_sharded:
                _check_multi_key_routing(engine)
    except StoreError as error:
        hint = _find_hint(str(error), engine.namespace)
        raise StoreError(f"{error}\n{hint}".strip()) from error


def _find_hint(error_message: str, namespace: str) -> str:
    for pattern, hint in _ERROR_HINTS.items():
        if re.search(pattern, error_message):
            unversioned_prefix = get_key_prefix(namespace).removesuffix("1:")
            return hint.format(key_prefix=unversioned_prefix)
    return ""


def _check_commands(engine: Engine) -> None:
    """Run the scripts on a random key, so that a command that the server forbids raises."""
    store, key = engine.store, _generate_probe_key(engine)
    for algorithm in "fixed", "token_bucket", "aligned", "aligned":
        (spec,) = build_counter_specs("9/10s", algorithm=algorithm)
        batch = PreparedBatch((PermitRequest(key, spec, 1),))
        run_sync(store.acquire_permits(engine.start_operation(SYNC), batch))
    lease_spec = build_concurrency_spec("concurrent", 1, "1s", "", None)
    lease_batch = PreparedBatch((PermitRequest(key, lease_spec, 1),), lease_id=1)
    (lease,) = run_sync(store.acquire_permits(engine.start_operation(SYNC), lease_batch)).statuses
    run_sync(store.adjust_permits(engine.start_operation(SYNC), [Adjustment(lease, RELEASE)], None))
    run_sync(store.reset_counters(engine.start_operation(SYNC), key))
    operation = engine.start_operation(SYNC)
    expirations = {"": operation.now_ms + _PROBE_TTL_MS}
    update = SortedSetUpdate(f"{key}:table", 1, _PROBE_TTL_MS, expirations=expirations)
    run_sync(store.update_sorted_sets(operation, [update]))


def _check_multi_key_routing(engine: Engine) -> None:
    """Acquire permits for several keys in one batch, and verify that each is readable alone."""
    store = engine.store
    (spec,) = build_counter_specs("9/30s")
    requests = tuple(
        PermitRequest(_generate_probe_key(engine), spec, 1) for _ in range(_ROUTING_PROBE_KEY_COUNT)
    )
    try:
        run_sync(store.acquire_permits(engine.start_operation(SYNC), PreparedBatch(requests)))
    except CrossSlotError:
        return  # the engine handles this error by partitioning its batches by hash slot
    for request in requests:
        batch = PreparedBatch((request,))
        decision = run_sync(store.peek_permits(engine.start_operation(SYNC), batch))
        if not decision.statuses[0].used:
            raise StoreError(
                "A proxy routes each script by its first key, so stacked limits would be counted "
                "on the wrong servers. Set the alias's LOCATION to one of the servers behind the "
                "proxy, or use Redis Cluster."
            )


def _generate_probe_key(engine: Engine) -> str:
    return normalize_key(token_hex(), engine.namespace)
