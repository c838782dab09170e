"""Sends a command to the right node within the timeout, and never runs it twice."""

import asyncio
import time
from time import monotonic

from django_ratelimiter.core.errors import CommandNotSentError, CrossSlotError, StoreError
from django_ratelimiter.executors import SYNC, Operation
from django_ratelimiter.transport.protocol import (
    TRANSPORT_ERRORS,
    Reply,
    RetryableReplyError,
    Script,
    encode_command,
)
from django_ratelimiter.transport.topology import Topology

_MAX_REDIRECTS = 5
_TRYAGAIN_DELAY_SECONDS = 0.005
_REDIRECT_PREFIX_COMMAND = encode_command(("ASKING",))


class RedisClient:
    """Converts every error of the network or of Redis, and no other, to a `StoreError`."""

    def __init__(self, topology: Topology, timeout_seconds: float) -> None:
        self._topology, self._timeout_seconds = topology, timeout_seconds

    async def send_command(self, operation: Operation, key: str, command: bytes) -> Reply:
        """Run `command` on the node that has `key`, and return the reply."""
        topology = self._topology
        if operation.started_at >= topology.expires_at:
            await self.refresh_topology(operation)
        node, timeout_seconds = topology.get_primary(key), self._timeout_seconds
        if monotonic() - operation.started_at > 0.001:  # an unchanged timeout saves a system call
            timeout_seconds = self._get_remaining_timeout(operation)
        try:
            try:
                if operation.executor is SYNC:  # `call_variant`, without its coroutine
                    return node.execute_commands((command,), timeout_seconds)
                return await node.aexecute_commands((command,), timeout_seconds)
            except RetryableReplyError as error:
                return await self._retry_unexecuted(operation, key, command, error)
        except CommandNotSentError:
            raise
        except TRANSPORT_ERRORS as error:
            raise StoreError.from_exception(error) from error

    async def refresh_topology(self, operation: Operation) -> None:
        """Rediscover which node has which keys."""
        try:
            await self._topology.refresh_nodes(operation, self._timeout_seconds)
        except CommandNotSentError:
            raise
        except TRANSPORT_ERRORS as error:
            raise CommandNotSentError.from_exception(error) from error

    async def _retry_unexecuted(
        self, operation: Operation, key: str, command: bytes, error: RetryableReplyError
    ) -> Reply:
        """Resend `command` after an `error` reply, which guarantees that it did not run."""
        topology, executor = self._topology, operation.executor
        node, prefix_commands, redirect_count = topology.get_primary(key), list[bytes](), 0
        while True:
            is_redirect = topology.is_sharded and error.code in ("ASK", "MOVED")
            has_time_left = monotonic() < operation.started_at + self._timeout_seconds
            if error.code == "CROSSSLOT":
                raise CrossSlotError from error
            if error.code == "NOSCRIPT":
                command, operation = Script.convert_to_eval(command), operation.restart_timeout()
            elif is_redirect and redirect_count < _MAX_REDIRECTS:
                node, redirect_count = topology.resolve_redirect(error, node), redirect_count + 1
                prefix_commands = [_REDIRECT_PREFIX_COMMAND] if error.code == "ASK" else []
            elif error.code == "TRYAGAIN" and has_time_left:  # the hash slot is partly migrated
                await executor.call_variant(time.sleep, asyncio.sleep, _TRYAGAIN_DELAY_SECONDS)
                node, prefix_commands, redirect_count = topology.get_primary(key), [], 0
            else:
                raise error
            try:
                return await executor.call_variant(
                    node.execute_commands,
                    node.aexecute_commands,
                    (*prefix_commands, command),
                    self._get_remaining_timeout(operation),
                )
            except RetryableReplyError as next_error:
                error = next_error

    def _get_remaining_timeout(self, operation: Operation) -> float:
        """Return the rest of the timeout, but at least a fifth of it.

        The minimum keeps an overloaded process from mistaking its own delay for an outage.
        """
        elapsed_seconds = monotonic() - operation.started_at
        return max(self._timeout_seconds - elapsed_seconds, self._timeout_seconds / 5)
