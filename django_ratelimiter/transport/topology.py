"""Mapping keys to nodes: a standalone server, a Sentinel primary, or a Cluster node."""

from binascii import crc_hqx
from bisect import bisect_right
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic
from typing import Any

from redis import ConnectionPool, RedisCluster
from redis.exceptions import ResponseError
from redis.sentinel import SentinelConnectionPool

from django_ratelimiter.compat import get_forced_master_ip
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.executors import Operation
from django_ratelimiter.transport.node import RedisNode
from django_ratelimiter.transport.options import has_redis_base_class
from django_ratelimiter.transport.protocol import (
    TRANSPORT_ERRORS,
    Reply,
    ReplyError,
    encode_command,
)

type Address = tuple[str, int]

_HASH_SLOT_COUNT = 16_384
_REFRESH_RETRY_SECONDS = 10


class Topology:
    """A standalone server. This is also the base class of the topologies that need discovery."""

    is_sharded = False
    expires_at = inf  # the monotonic time from which a caller must `refresh_nodes` first

    def __init__(self, primary: RedisNode) -> None:
        self._primary = primary
        self._nodes_by_address = {primary.address: primary}
        self.uses_tls = primary.options.tls_kwargs is not None

    def get_shard_id(self, key: str) -> int:
        """Return the ID of the shard that stores `key`. A failover does not change the ID."""
        return 0

    def get_primary(self, key: str) -> RedisNode:
        """Return the primary node that stores `key`."""
        return self._primary

    async def refresh_nodes(self, operation: Operation, timeout_seconds: float) -> None:
        """Update the mapping from keys to nodes. For a standalone server, do nothing."""

    def resolve_redirect(self, error: ReplyError, origin: RedisNode) -> RedisNode:
        """Return the target of a MOVED or ASK `error` from `origin`. MOVED expires the mapping."""
        if error.code == "MOVED":
            self.expires_at = 0
        host, _, port = str(error).split()[2].rpartition(":")  # "MOVED <slot> <host>:<port>"
        return self._get_or_create_node(host or origin.address[0], int(port))

    def _get_or_create_node(self, host: str, port: int) -> RedisNode:
        if (host, port) not in self._nodes_by_address:
            node = self._primary.copy_with_address(host, port)
            self._nodes_by_address.setdefault((host, port), node)  # another thread may be first
        return self._nodes_by_address[host, port]


class _DynamicTopology(Topology):
    """A topology that is discovered by sending `_discovery_command` to one of `_seed_nodes`."""

    expires_at = 0.0
    _is_discovered = False
    _seed_nodes: list[RedisNode]
    _discovery_command: tuple[str, ...]
    _ttl_seconds: float

    async def refresh_nodes(self, operation: Operation, timeout_seconds: float) -> None:
        """Query the seed nodes in order, until one replies or `timeout_seconds` has elapsed.

        If none replies, keep the previous mapping. If there is none, raise the last error.
        """
        deadline = operation.started_at + timeout_seconds
        commands = [encode_command(self._discovery_command)]
        if self._is_discovered:  # concurrent callers use the previous mapping, and do not refresh
            self.expires_at = monotonic() + self._ttl_seconds
        seed_nodes = self._seed_nodes
        for seed_node in seed_nodes:
            try:
                # Use half of the remaining time, so that the next node can also be queried.
                node_timeout_seconds = max((deadline - monotonic()) / 2, timeout_seconds / 5)
                reply = await operation.executor.call_variant(
                    seed_node.execute_commands,
                    seed_node.aexecute_commands,
                    commands,
                    node_timeout_seconds,
                )
                self._apply_discovery_reply(reply, seed_node)
            except TRANSPORT_ERRORS:
                # The next refresh queries the failed node last.
                other_nodes = (node for node in self._seed_nodes if node is not seed_node)
                self._seed_nodes = [*other_nodes, seed_node]
                if seed_node is seed_nodes[-1] or monotonic() > deadline:
                    if not self._is_discovered:
                        raise
                    self.expires_at = monotonic() + _REFRESH_RETRY_SECONDS
                    return
            else:
                self._is_discovered, self.expires_at = True, monotonic() + self._ttl_seconds
                return

    def _apply_discovery_reply(self, reply: Reply, seed_node: RedisNode) -> None:
        """Update the mapping from the `reply` of `seed_node`, or raise `ResponseError`."""
        raise NotImplementedError


class SentinelTopology(_DynamicTopology):
    # After a planned failover the old primary accepts writes for some seconds, so poll often.
    _ttl_seconds = 1.0

    def __init__(self, pool: SentinelConnectionPool) -> None:
        manager = pool.sentinel_manager
        if manager.min_other_sentinels:
            raise ConfigurationError(
                "The rate limiter uses the first sentinel that replies, and cannot honour "
                f"min_other_sentinels={manager.min_other_sentinels!r}. Remove that option."
            )
        super().__init__(RedisNode.from_pool(pool))
        self._forced_host = get_forced_master_ip(manager)
        self._seed_nodes = [
            RedisNode.from_pool(sentinel.connection_pool) for sentinel in manager.sentinels
        ]
        self._discovery_command = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", pool.service_name)

    def _apply_discovery_reply(self, reply: Reply, seed_node: RedisNode) -> None:
        if reply is None:
            service_name = self._discovery_command[-1]
            raise ResponseError(f"Sentinel monitors no service named {service_name!r}.")
        host = self._forced_host or reply[0].decode()
        self._primary = self._get_or_create_node(host, int(reply[1]))


class ClusterTopology(_DynamicTopology):
    is_sharded = True
    _ttl_seconds = inf  # only a MOVED reply or a health check triggers a refresh
    _discovery_command = ("CLUSTER", "SLOTS")

    def __init__(
        self,
        seed_nodes: Sequence[RedisNode],
        address_remap: Callable[[Address], Address] | None = None,
    ) -> None:
        super().__init__(seed_nodes[0])
        self._nodes_by_address = {node.address: node for node in seed_nodes}
        self._seed_nodes = list(seed_nodes)
        self._address_remap = address_remap
        # Parallel lists: the first slot of each slot range, and its primary and shard ID. A shard's
        # ID is its lowest slot. Both lists are in one tuple, so that they are replaced atomically.
        self._slot_map: tuple[list[int], list[tuple[RedisNode, int]]] = [0], [(seed_nodes[0], 0)]

    def get_shard_id(self, key: str) -> int:
        return self._get_slot_owner(key)[1]

    def get_primary(self, key: str) -> RedisNode:
        return self._get_slot_owner(key)[0]

    def _get_slot_owner(self, key: str) -> tuple[RedisNode, int]:
        """Return the primary and the shard ID for `key`, which must contain a hash tag."""
        first_slots, owners = self._slot_map
        hash_tag = key[key.index("{") + 1 : key.index("}")]
        hash_slot = crc_hqx(hash_tag.encode(), 0) % _HASH_SLOT_COUNT
        return owners[bisect_right(first_slots, hash_slot) - 1]

    def _get_or_create_node(self, host: str, port: int) -> RedisNode:
        if self._address_remap:
            host, port = self._address_remap((host, port))
        if host == "?":
            raise ResponseError(
                f"The cluster node on port {port} announces no host name, although "
                "cluster-preferred-endpoint-type is hostname. Set its cluster-announce-hostname."
            )
        return super()._get_or_create_node(host, port)

    def _apply_discovery_reply(self, reply: Reply, seed_node: RedisNode) -> None:
        if not reply:
            raise ResponseError("The cluster has no slots assigned.")
        first_slots, owners = [], []
        shard_ids: dict[RedisNode, int] = {}
        seed_nodes = dict.fromkeys(self._seed_nodes)  # an ordered set
        slot_ranges = sorted(reply, key=lambda slot_range: slot_range[0])
        for first_slot, _, primary_entry, *replica_entries in slot_ranges:
            entries = [primary_entry, *(entry for entry in replica_entries if entry[0] != b"?")]
            # An entry is [host, port, ...]. An empty host means the host of `seed_node`.
            nodes = []
            for entry in entries:
                host = entry[0].decode() if entry[0] else seed_node.address[0]
                nodes.append(self._get_or_create_node(host, entry[1]))
            primary = nodes[0]
            first_slots.append(first_slot)
            owners.append((primary, shard_ids.setdefault(primary, first_slot)))
            seed_nodes |= dict.fromkeys(nodes)
        self._slot_map, self._seed_nodes = (first_slots, owners), list(seed_nodes)


def create_topology(client: Any) -> Topology:
    """Create a topology from the configuration of `client`, without using its connections.

    Raises:
        TypeError: `client` is not a supported sync client of redis-py or valkey-py.
    """
    if isinstance(client, RedisCluster):
        manager = client.nodes_manager
        pools: list[ConnectionPool] = [
            client.get_redis_connection(node).connection_pool
            for node in manager.nodes_cache.values()
        ]
        return ClusterTopology([RedisNode.from_pool(pool) for pool in pools], manager.address_remap)
    client_class = type(client)
    is_async_client = ".asyncio" in client_class.__module__
    if is_async_client or not has_redis_base_class(client_class, "Redis", "Valkey"):
        raise TypeError(
            "The client of a RedisStore must be a redis.Redis or a redis.RedisCluster, got "
            f"{client_class.__module__}.{client_class.__name__}. For another client, implement "
            "AtomicStore."
        )
    pool = client.connection_pool
    if has_redis_base_class(type(pool), "SentinelConnectionPool"):
        return SentinelTopology(pool)
    return Topology(RedisNode.from_pool(pool))
