"""One Redis node, with its pool of sync connections and its async connections."""

import asyncio
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Self

import redis
from asgiref.sync import AsyncToSync, sync_to_async

from django_ratelimiter.transport.async_connection import AsyncConnection
from django_ratelimiter.transport.connector import Connector
from django_ratelimiter.transport.options import ConnectionOptions
from django_ratelimiter.transport.pool import ConnectionPool
from django_ratelimiter.transport.protocol import Reply

MAX_CONNECTIONS = 64
_MAX_EVENT_LOOPS = 16


class RedisNode:
    def __init__(self, options: ConnectionOptions) -> None:
        self.options = options
        self.address = options.host, options.port
        self._connector = Connector(options)
        self._connections_by_loop: dict[asyncio.AbstractEventLoop, AsyncConnection] = {}
        pool_size = MAX_CONNECTIONS
        self._max_loop_count = _MAX_EVENT_LOOPS
        # Each event loop uses one connection. If `max_connections` is below the default total,
        # reserve one connection for the first loop, provided that the pool keeps at least one.
        if options.max_connections < MAX_CONNECTIONS + _MAX_EVENT_LOOPS:
            self._max_loop_count = min(options.max_connections - 1, 1)
            pool_size = min(options.max_connections - self._max_loop_count, MAX_CONNECTIONS)
        pool = ConnectionPool(self._connector.open_socket, pool_size)
        self.execute_commands = pool.execute_commands

    @classmethod
    def from_pool(cls, pool: redis.ConnectionPool, **overrides: object) -> Self:
        """Create a node from the options of a redis-py or valkey-py pool, plus `overrides`."""
        return cls(ConnectionOptions.from_pool(pool, **overrides))

    def copy_with_address(self, host: str, port: int) -> RedisNode:
        """Return a new node at `host` and `port`, with the other options of this one."""
        return RedisNode(self.options._replace(host=host, port=port))

    def aexecute_commands(
        self, commands: Sequence[bytes], timeout_seconds: float
    ) -> Awaitable[Reply]:
        """Send `commands`, and return an awaitable of the last reply.

        This is the async variant of `execute_commands`.
        """
        loop = asyncio.get_running_loop()
        connection = self._connections_by_loop.get(loop)
        if connection is None or not connection.is_usable():
            for cached_loop in list(self._connections_by_loop):
                if cached_loop is loop or cached_loop.is_closed():
                    self._connections_by_loop.pop(cached_loop, None)
            # Use the sync pool in two cases. Under WSGI, each async view runs in a temporary
            # loop, which would reconnect for every request. And the loop count is bounded,
            # because a loop that is never closed would leak its connection.
            is_temporary_loop = loop in AsyncToSync.loop_thread_executors
            if is_temporary_loop or len(self._connections_by_loop) >= self._max_loop_count:
                return sync_to_async(self.execute_commands)(commands, timeout_seconds)
            connection = AsyncConnection(partial(self._connector.open_transport, timeout_seconds))
            self._connections_by_loop[loop] = connection
        return connection.execute_commands(commands, timeout_seconds)
