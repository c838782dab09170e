"""The async connection of one event loop to one Redis node."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from dataclasses import dataclass
from math import inf

from redis import exceptions as errors

from django_ratelimiter.core.errors import CommandNotSentError
from django_ratelimiter.transport.protocol import (
    TRANSPORT_ERRORS,
    Reply,
    RetryableReplyError,
    create_poller,
    create_reader,
)

#: Bounds connecting and the handshake. Each caller still waits only for its own timeout.
CONNECT_TIMEOUT_SECONDS = 5.0
_DEADLINE_CHECK_INTERVAL_SECONDS = 0.01
#: The additional wait of a call in a pipeline that is making progress.
_MAX_QUEUE_SECONDS = 2.0
#: The maximum number of calls in one write. Redis runs a batch while the loop builds the next.
_MAX_BATCH_SIZE = 16

#: Connects a protocol, and returns the transport and the handshake commands.
type Connector = Callable[[asyncio.Protocol], Awaitable[tuple[asyncio.Transport, list[bytes]]]]


@dataclass(slots=True)
class _PendingCall:
    """The commands of one `execute_commands` call, which are not yet written."""

    commands: Sequence[bytes]
    future: asyncio.Future[Reply]
    timeout_seconds: float
    queued_at_seconds: float  # the value of `AsyncConnection._waited_seconds`


class AsyncConnection(asyncio.Protocol):
    """Pipelines the commands of all tasks of one event loop on one connection.

    No task waits for a free connection. Replies arrive in order, and the reply to a cancelled call
    is read and discarded. If the connection fails, every pending call fails.
    """

    _transport: asyncio.Transport | None = None
    _is_ready = False  # connected, with the handshake complete
    _is_draining = False  # accepts no new calls, and closes after the last reply

    def __init__(self, connect: Connector) -> None:
        self._loop = asyncio.get_running_loop()
        self._reader = create_reader()
        self._pending_calls: list[_PendingCall] = []
        # A future and a deadline for each written command. Only a call's last command has a future.
        self._in_flight: deque[tuple[asyncio.Future[Reply] | None, float]] = deque()
        # The time spent waiting for Redis, excluding event-loop stalls. Deadlines use this clock.
        self._waited_seconds = 0.0
        self._replied_at_seconds = -inf  # the value of `_waited_seconds` at the last reply
        self._timer: asyncio.TimerHandle | None = None
        # The task outlives the request that starts it, so it must not inherit context variables.
        self._task = self._loop.create_task(self._run_connection(connect), context=Context())
        self._task.add_done_callback(lambda task: self.connection_lost(None))

    def is_usable(self) -> bool:
        """Return True if the connection accepts new calls."""
        # A readable idle socket was closed by the server, which the loop may not have detected yet.
        is_idle = self._is_ready and not self._is_draining and not self._in_flight
        if is_idle and self._poll_socket(0):
            self.connection_lost(None)
        return not self._is_draining

    def execute_commands(
        self, commands: Sequence[bytes], timeout_seconds: float
    ) -> asyncio.Future[Reply]:
        """Queue `commands` for writing, and return a future of the reply to the last one."""
        future = self._loop.create_future()
        self._pending_calls.append(
            _PendingCall(commands, future, timeout_seconds, self._waited_seconds)
        )
        if self._is_ready:
            if not self._in_flight or len(self._pending_calls) == _MAX_BATCH_SIZE:
                self._flush_pending_calls()
            elif len(self._pending_calls) == 1:  # batch the calls of this loop iteration
                self._loop.call_soon(self._flush_pending_calls)
        if self._timer is None:
            self._timer = self._loop.call_later(
                _DEADLINE_CHECK_INTERVAL_SECONDS,
                self._check_deadlines,
                self._loop.time(),
                timeout_seconds,
                context=Context(),
            )
        return future

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        self._replied_at_seconds = self._waited_seconds
        while self._in_flight and (reply := self._reader.gets()) is not False:
            future, _ = self._in_flight.popleft()
            if isinstance(reply, Exception):
                # After READONLY or MASTERDOWN, a new connection may reach the new primary.
                if not isinstance(reply, RetryableReplyError):
                    self._is_draining = True
                _fail_future(future, reply)
            elif future and not future.done():
                future.set_result(reply)
        if self._is_draining and self._is_ready and not (self._in_flight or self._pending_calls):
            self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        """Fail every in-flight and pending call with `exc`, and close the connection."""
        error = exc or errors.ConnectionError("Connection closed.")
        self._is_draining = True
        while self._in_flight:
            future, _ = self._in_flight.popleft()
            _fail_future(future, error)
        while self._pending_calls:
            _fail_future(self._pending_calls.pop().future, _wrap_unsent_error(error))
        if self._transport:
            self._transport.abort()
        self._task.cancel()

    async def _run_connection(self, connect: Connector) -> None:
        """Connect, then wait until `connection_lost` or the loop's shutdown cancels this task."""
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
                self._transport, handshake = await connect(self)
                futures = [self._loop.create_future() for _ in handshake]
                deadline = self._waited_seconds + CONNECT_TIMEOUT_SECONDS
                self._in_flight += [(future, deadline) for future in futures]
                self._transport.write(b"".join(handshake))
                await asyncio.gather(*futures)
        except Exception as error:  # propagate every exception to the pending calls
            self.connection_lost(error)
            return
        self._poll_socket = create_poller(self._transport.get_extra_info("socket").fileno())
        self._is_ready = True
        self._flush_pending_calls()
        await self._loop.create_future()

    def _flush_pending_calls(self) -> None:
        """Send all pending commands in one write, and set their deadlines."""
        calls, self._pending_calls = self._pending_calls, []
        commands: list[bytes] = []
        for call in calls:
            commands += call.commands
            deadline = self._waited_seconds + call.timeout_seconds
            self._in_flight += [(None, deadline)] * (len(call.commands) - 1)
            self._in_flight.append((call.future, deadline))
        if commands and self._transport:
            self._transport.write(b"".join(commands))  # the deadlines bound the write buffer

    def _check_deadlines(self, last_check_at: float, timeout_seconds: float) -> None:
        """Advance `_waited_seconds` by the time since `last_check_at`, and fail expired calls.

        The increment is capped, so that a stalled event loop does not cause a timeout. The cap is
        lower while connecting, which takes many more loop iterations than a reply does.
        """
        now = self._loop.time()
        error = errors.TimeoutError("Timeout reading from Redis")
        max_increment_seconds = 2 * _DEADLINE_CHECK_INTERVAL_SECONDS
        if self._is_ready:
            max_increment_seconds = max(max_increment_seconds, timeout_seconds / 5)
        self._waited_seconds += min(now - last_check_at, max_increment_seconds)
        if self._in_flight:
            _, oldest_deadline = self._in_flight[0]
            if self._waited_seconds - self._replied_at_seconds < timeout_seconds / 2:
                oldest_deadline += _MAX_QUEUE_SECONDS  # it is behind calls that Redis is serving
            if oldest_deadline <= self._waited_seconds:
                self.connection_lost(error)
        if not self._is_ready:  # fail the expired calls, but keep connecting for later ones
            for call in self._pending_calls:
                if call.queued_at_seconds + call.timeout_seconds <= self._waited_seconds:
                    _fail_future(call.future, _wrap_unsent_error(error))
            self._pending_calls = [call for call in self._pending_calls if not call.future.done()]
        self._timer = None
        if self._in_flight or self._pending_calls:
            self._timer = self._loop.call_later(
                _DEADLINE_CHECK_INTERVAL_SECONDS, self._check_deadlines, now, timeout_seconds
            )


def _fail_future(future: asyncio.Future[Reply] | None, error: Exception) -> None:
    if future and not future.done():
        future.set_exception(error)


def _wrap_unsent_error(error: Exception) -> Exception:
    """Wrap a transport `error` in `CommandNotSentError`. Return any other error unchanged."""
    if isinstance(error, TRANSPORT_ERRORS):
        return CommandNotSentError.from_exception(error)
    return error
