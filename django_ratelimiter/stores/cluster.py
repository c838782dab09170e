"""A Redis Cluster connection factory for django-redis, which has no Cluster client."""

from collections.abc import Sequence
from inspect import signature
from typing import ClassVar

from django_redis.pool import ConnectionFactory
from redis import RedisCluster

from django_ratelimiter.transport.node import RedisNode
from django_ratelimiter.transport.topology import ClusterTopology


class ClusterConnectionFactory(ConnectionFactory):  # type: ignore[misc]
    """A `CONNECTION_FACTORY`. The alias's `LOCATION` is one node's URL, or a list of them."""

    # Django creates a cache object for each ASGI request, and `RedisCluster()` connects eagerly.
    _clients: ClassVar[dict[str, RedisCluster]] = {}

    def connect(self, url: str) -> RedisCluster:
        """Return the shared client for Django's cache API. The limiter does not call this."""
        params = self.make_connection_params(url)
        del params["parser_class"]
        params |= self.pool_cls_kwargs | self.redis_client_cls_kwargs
        cache_key = repr(sorted(params.items()))
        if cache_key not in self._clients:
            self._clients[cache_key] = RedisCluster(**params)
        return self._clients[cache_key]

    def disconnect(self, connection: RedisCluster) -> None:
        connection.disconnect_connection_pools()  # type: ignore[no-untyped-call]

    def create_topology(self, urls: Sequence[str]) -> ClusterTopology:
        """Return a topology whose seed nodes are at `urls`, without connecting."""
        pools = [self.get_connection_pool(self.make_connection_params(url.strip())) for url in urls]
        client_parameters = signature(RedisCluster).parameters
        connection_kwargs = {
            name: value
            for name, value in self.redis_client_cls_kwargs.items()
            if name not in client_parameters
        }
        seed_nodes = [RedisNode.from_pool(pool, **connection_kwargs) for pool in pools]
        return ClusterTopology(seed_nodes, self.redis_client_cls_kwargs.get("address_remap"))
