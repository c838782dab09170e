"""The sync connections to one node. A free list is much faster than redis-py's pool."""

import os
import queue
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from socket import socket
from time import monotonic, process_time

from django_ratelimiter import background
from django_ratelimiter.core.errors import CommandNotSentError
from django_ratelimiter.transport.protocol import TRANSPORT_ERRORS, Reply, RetryableReplyError
from django_ratelimiter.transport.sync_connection import SyncConnection

#: Connects within a timeout in seconds. Returns the socket and the commands of the handshake.
type Connect = Callable[[float], tuple[socket, list[bytes]]]


class ConnectionPool:
    """At most `max_size` connections, which are opened on demand.

    Args:
        idle_seconds: Spare connections are closed after one to two such intervals without use.
        max_wait_seconds: How long a mostly idle process waits for a free connection.
    """

    def __init__(
        self, connect: Connect, max_size: int, idle_seconds: float = 30, max_wait_seconds: float = 2
    ) -> None:
        self._connect, self._max_size = connect, max_size
        self._idle_seconds, self._max_wait_seconds = idle_seconds, max_wait_seconds
        self._reset_state()

    def _reset_state(self) -> None:
        """Start with no connections. After a fork, the parent's must not be shared."""
        self._idle: list[SyncConnection] = []
        self._finalizer = weakref.finalize(self, _close_connections, self._idle)
        self._semaphore = queue.SimpleQueue[None]()  # implemented in C, unlike `Semaphore`
        for _ in range(self._max_size):
            self._semaphore.put(None)
        self._timeout_count = 0
        self._cleaned_up_at = monotonic()
        self._pid = os.getpid()

    def execute_commands(self, commands: Sequence[bytes], timeout_seconds: float) -> Reply:
        """Send `commands` on one connection, and return the last reply."""
        if self._pid != os.getpid():
            self._finalizer()  # closes only the child's copies of the sockets
            self._reset_state()
        try:
            self._semaphore.get_nowait()
        except queue.Empty:
            self._acquire_semaphore()
        connection = None
        try:
            try:
                # An idle connection is readable only if the server has closed it.
                while (connection := self._idle.pop()).poll(0):
                    connection.socket.close()
            except IndexError:
                connection = None
            if connection is None:
                connection, timeout_seconds = self._open_connection(timeout_seconds)
            reply = connection.send_and_receive(commands, timeout_seconds)
            connection.was_recently_used = True
            self._idle.append(connection)
            return reply
        except BaseException as error:
            self._handle_failure(connection, error)
            if connection is None and isinstance(error, TRANSPORT_ERRORS):
                raise CommandNotSentError.from_exception(error) from error
            raise
        finally:
            self._semaphore.put(None)

    def _open_connection(self, timeout_seconds: float) -> tuple[SyncConnection, float]:
        """Return a new connection, and the timeout for its first command.

        That is the rest of `timeout_seconds`, but at least half: a distant node must not fail just
        because connecting takes several round trips.
        """
        deadline = monotonic() + timeout_seconds
        if self._count_connections() > 1:
            background.schedule_task(self)
        new_socket, handshake = self._connect(timeout_seconds)
        try:
            connection = SyncConnection(new_socket)
            timeout_seconds = max(deadline - monotonic(), timeout_seconds / 2)
            if handshake:
                connection.send_and_receive(handshake, timeout_seconds)
        except BaseException:
            new_socket.close()
            raise
        return connection, timeout_seconds

    def _count_connections(self) -> int:
        return len(self._idle) + self._max_size - self._semaphore.qsize()

    def run_due_work(self) -> bool:
        """Close the connections that were not used in the last interval, except the newest one."""
        if monotonic() - self._cleaned_up_at < self._idle_seconds:
            return True
        self._cleaned_up_at = monotonic()
        for connection in self._idle[:-1]:
            if not connection.was_recently_used:
                with suppress(ValueError):  # another thread has just removed it
                    self._idle.remove(connection)
                    connection.socket.close()
            connection.was_recently_used = False
        return self._count_connections() > 1

    def flush_at_exit(self, exiting_since: float) -> None:
        """Do nothing: the operating system closes the connections."""

    def _handle_failure(self, connection: SyncConnection | None, error: BaseException) -> None:
        if connection and isinstance(error, RetryableReplyError):
            self._idle.append(connection)
            return
        if isinstance(error, TimeoutError):
            self._timeout_count += 1
        if connection:
            connection.socket.close()  # otherwise the next command could read a late reply
        # After a failover behind a DNS name, all idle connections lead to the old primary.
        _close_connections(self._idle)

    def _acquire_semaphore(self) -> None:
        """Block until a connection is free.

        Raise `CommandNotSentError` if Redis causes the wait: that is, if another command times out
        meanwhile, or if this process uses at most 10% CPU during `max_wait_seconds`.
        """
        timeout_count = self._timeout_count
        if self._wait_while_cpu_bound():
            if self._timeout_count == timeout_count:
                return
            self._semaphore.put(None)
        error = TimeoutError("Timeout waiting for a free connection")
        raise CommandNotSentError.from_exception(error)

    def _wait_while_cpu_bound(self) -> bool:
        """Return True once the semaphore is acquired, or False once the process is mostly idle."""
        while True:
            cpu_seconds_before = process_time()
            with suppress(queue.Empty):
                self._semaphore.get(timeout=self._max_wait_seconds)
                return True
            if process_time() - cpu_seconds_before <= self._max_wait_seconds / 10:
                return False


def _close_connections(connections: list[SyncConnection]) -> None:
    with suppress(IndexError):  # other threads pop from the list too
        while True:
            connections.pop().socket.close()
