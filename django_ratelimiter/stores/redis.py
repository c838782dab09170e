"""Counters in Redis. docs/architecture.md describes the stored format."""

import json
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import batched, product

from redis import Redis, RedisCluster

from django_ratelimiter.core.algorithms import (
    CounterState,
    build_usage_list,
    get_aligned_window_end,
)
from django_ratelimiter.core.keys import (
    BASE64_ALPHABET,
    get_adjustment_ids_key,
    get_extension_key,
    get_key_prefix,
    get_shard_prefix,
)
from django_ratelimiter.core.specs import parse_counter_name
from django_ratelimiter.core.types import (
    Adjustment,
    AdjustmentId,
    Algorithm,
    CounterUsage,
    Decision,
    PermitRequest,
    PreparedBatch,
)
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores import scripts
from django_ratelimiter.stores.base import BaseStore, CounterFilter, get_name_prefixes
from django_ratelimiter.stores.sorted_sets import SortedSet, SortedSetUpdate
from django_ratelimiter.transport.client import RedisClient
from django_ratelimiter.transport.protocol import Script, encode_command
from django_ratelimiter.transport.topology import Topology, create_topology


class RedisStore(BaseStore):
    """Atomic counters on a Redis server, a Sentinel group or a Cluster.

    Args:
        client: Provides the address, the credentials and the TLS options. The store opens its own
            connections, which never retry a command.
        timeout: The seconds to wait for Redis.
        clock_lua: The Lua that tells the scripts the time. Tests replace it.

    Raises:
        TypeError: `client` is not a sync redis-py or valkey-py client.
        ImproperlyConfigured: An option of `client` cannot be honoured.
    """

    supports_background_sync = True
    supports_rejection_caching = True

    def __init__(
        self,
        client: Redis | RedisCluster | Topology,
        timeout: float = 0.5,
        *,
        clock_lua: bytes = scripts.SERVER_CLOCK_LUA,
    ) -> None:
        self.topology = client if isinstance(client, Topology) else create_topology(client)
        self.supports_atomic_batches = not self.topology.is_sharded
        self.timeout_seconds = timeout
        self._client = RedisClient(self.topology, timeout)
        load_request_script = partial(scripts.load_script, "requests.lua", prelude=clock_lua)
        self._acquisition_script = load_request_script(*scripts.ACQUISITION_FILES)
        self._direct_call_script = load_request_script(*scripts.DIRECT_CALL_FILES)
        self._reservation_script = load_request_script(*scripts.RESERVATION_FILES)
        self._adjustment_script = load_request_script(*scripts.ADJUSTMENT_FILES)
        self._has_sent_reservation = False
        self._usage_script = scripts.load_script("read_usage.lua", prelude=clock_lua)
        self._sorted_sets_script = scripts.load_script("update_sorted_sets.lua")

    def copy_with_timeout(self, timeout_seconds: float) -> RedisStore:
        """Return a store that has the same connections, and another timeout."""
        store = copy(self)
        store.timeout_seconds = timeout_seconds
        store._client = RedisClient(self.topology, timeout_seconds)
        return store

    def get_node_id(self, key: str) -> int:
        return self.topology.get_shard_id(key)

    async def acquire_permits(self, operation: Operation, batch: PreparedBatch) -> Decision:
        command = batch.command or self._encode_acquisition(batch, operation.now_ms)
        reply = await self._client.send_command(operation, batch.routing_key, command)
        return scripts.decode_decision(batch, reply, operation.now_ms)

    async def peek_permits(self, operation: Operation, batch: PreparedBatch) -> Decision:
        command = scripts.encode_peek(self._select_script(batch), batch, operation.now_ms)
        reply = await self._client.send_command(operation, batch.routing_key, command)
        return scripts.decode_decision(batch, reply, operation.now_ms)

    async def adjust_permits(
        self,
        operation: Operation,
        adjustments: Sequence[Adjustment],
        adjustment_id: AdjustmentId | None,
    ) -> bool:
        script = self._adjustment_script
        command = scripts.encode_adjustments(script, adjustments, adjustment_id, operation.now_ms)
        first_key = adjustments[0].status.permit_request.key
        return bool(await self._client.send_command(operation, first_key, command))

    async def import_usage(
        self, operation: Operation, target: PermitRequest, usage: CounterUsage
    ) -> None:
        script = self._adjustment_script
        command = scripts.encode_import(script, target, usage.entries, operation.now_ms)
        await self._client.send_command(operation, target.key, command)

    async def read_usage(
        self, operation: Operation, key: str, counter_filter: CounterFilter = ""
    ) -> list[CounterUsage]:
        return await self._run_usage_script(operation, "read", key, counter_filter)

    async def reset_counters(
        self, operation: Operation, key: str, counter_filter: CounterFilter = ""
    ) -> list[CounterUsage]:
        return await self._run_usage_script(operation, "reset", key, counter_filter)

    async def clear_namespace(self, operation: Operation, namespace: str) -> None:
        pattern = get_key_prefix(namespace) + "{*"
        for node_key in await self.get_probe_keys(operation, namespace):
            cursor = None
            while cursor != b"0":
                scan = encode_command(("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000))
                operation = operation.restart_timeout()
                cursor, keys = await self._client.send_command(operation, node_key, scan)
                names = [key.decode() for key in keys]
                # The adjustment ids stay, so that a used receipt does not become valid again.
                await self._delete_keys(
                    operation, [name for name in names if name != get_adjustment_ids_key(name)]
                )

    async def update_sorted_sets(
        self, operation: Operation, updates: Sequence[SortedSetUpdate]
    ) -> list[SortedSet]:
        names = [update.name for update in updates]
        arguments = [
            (max_size, ttl_ms, list(increments.items()), list(expirations.items()))
            for _, max_size, ttl_ms, increments, expirations in updates
        ]
        script = self._sorted_sets_script
        command = script.encode_call(names, operation.now_ms, json.dumps(arguments))
        return [
            {member.decode(): int(float(score)) for member, score in batched(items, 2, strict=True)}
            for items in await self._client.send_command(operation, names[0], command)
        ]

    async def check_health(self, operation: Operation, key: str) -> None:
        await self._client.refresh_topology(operation)
        await super().check_health(operation.restart_timeout(), key)

    async def get_probe_keys(self, operation: Operation, namespace: str) -> list[str]:
        await self._client.refresh_topology(operation)
        prefix = get_key_prefix(namespace)
        shards = (
            f"{prefix}{{{first}{second}}}" for first, second in product(BASE64_ALPHABET, repeat=2)
        )
        return list({self.get_node_id(shard): shard for shard in shards}.values())

    def _encode_acquisition(self, batch: PreparedBatch, now_ms: int) -> bytes:
        if (delay_range_ms := batch.delay_range_ms) is not None:
            script, is_first = self._reservation_script, not self._has_sent_reservation
            command = scripts.encode_reservation(script, batch, delay_range_ms, now_ms)
            self._has_sent_reservation = True
            # Waiters arrive in bursts. Otherwise each would get NOSCRIPT, and send its call again.
            return Script.convert_to_eval(command) if is_first else command
        return scripts.encode_acquisition(self._select_script(batch), batch, now_ms)

    def _select_script(self, batch: PreparedBatch) -> Script:
        """Only a direct call observes a pause, so a view's script need not read one."""
        return self._acquisition_script if batch.requests[0].owner else self._direct_call_script

    async def _delete_keys(self, operation: Operation, keys: list[str]) -> None:
        keys_by_shard = defaultdict(list)  # one command must not span hash slots
        for key in keys:
            keys_by_shard[get_shard_prefix(key)].append(key)
        for shard, shard_keys in keys_by_shard.items():
            command = encode_command(("UNLINK", *shard_keys))
            await self._client.send_command(operation.restart_timeout(), shard, command)

    async def _run_usage_script(
        self, operation: Operation, mode: str, key: str, counter_filter: CounterFilter
    ) -> list[CounterUsage]:
        index_key, name_prefixes = get_shard_prefix(key), get_name_prefixes(counter_filter)
        indexed = await self._client.send_command(
            operation, key, encode_command(("ZRANGE", index_key, 0, -1))
        )
        bucket_prefixes = tuple(f"{index_key}:{prefix}" for prefix in name_prefixes)
        buckets = [name for name in map(bytes.decode, indexed) if name.startswith(bucket_prefixes)]
        keys = [key, get_extension_key(key), *buckets]
        command = self._usage_script.encode_call(keys, mode, *name_prefixes)
        store_now_ms, hashes, counts = await self._client.send_command(operation, key, command)
        primary_states, extension_states = (
            {name.decode(): CounterState(*fields) for name, *fields in rows} for rows in hashes
        )
        bucket_counts = dict(zip(buckets, counts, strict=True))
        _merge_bucket_counts(primary_states, bucket_counts, operation.now_ms)
        return build_usage_list(primary_states, extension_states, operation.now_ms, store_now_ms)


def _merge_bucket_counts(
    states: dict[str, CounterState], bucket_counts: dict[str, int], now_ms: int
) -> None:
    """Set the usage of each aligned counter in `states` from the bucket of its current window."""
    for name, state in states.items():
        if parse_counter_name(name).algorithm is Algorithm.ALIGNED:
            state.used = 0
    for bucket, count in bucket_counts.items():
        _, name, window_end_text = bucket.rsplit(":", 2)
        window_end_ms = get_aligned_window_end(now_ms, parse_counter_name(name).period.duration_ms)
        if count and int(window_end_text) == window_end_ms:
            state = states.setdefault(name, CounterState())
            if state.window_end_ms != window_end_ms:
                state.window_end_ms, state.rejected_count = window_end_ms, 0
            state.used = count
