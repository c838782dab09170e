"""Opens connections to one node within a timeout, whichever step blocks."""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from django_ratelimiter.executors import ASYNC, SYNC, Executor, run_sync
from django_ratelimiter.transport.options import ConnectionOptions, ConnectionSetup, SocketAddress

#: Per node. This is below the 10 threads of the pool in which gevent runs `getaddrinfo`.
MAX_SETUP_THREADS = 8
#: Callers share a running attempt for this long. After that, it may be hanging.
_ATTEMPT_INTERVAL_SECONDS = 1.0
#: Must exceed the interval between the circuit breaker's probes.
_LATE_RESULT_TTL_SECONDS = 5.0
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.001, 0.02


class Connector:
    def __init__(self, options: ConnectionOptions) -> None:
        self._options = options
        self._background_setup = _BackgroundSetup(options.create_setup)
        self._needs_thread = options.can_setup_block()

    def open_socket(self, timeout_seconds: float) -> tuple[socket.socket, list[bytes]]:
        """Connect, and return the socket and the handshake commands to send first."""
        started_at = monotonic()
        new_socket, setup = run_sync(self._connect(SYNC, timeout_seconds))
        if setup.ssl_context:
            new_socket.settimeout(_get_remaining_seconds(started_at, timeout_seconds))
            host = self._options.host
            new_socket = setup.ssl_context.wrap_socket(new_socket, server_hostname=host)
        return new_socket, setup.handshake

    async def open_transport(
        self, timeout_seconds: float, protocol: asyncio.Protocol
    ) -> tuple[asyncio.Transport, list[bytes]]:
        """Connect `protocol`, and return the transport and the handshake commands to send first.

        Later calls wait for the same connection, so this retries after each `timeout_seconds`,
        until it is cancelled.
        """
        while True:
            with suppress(TimeoutError):
                new_socket, setup = await self._connect(ASYNC, timeout_seconds)
                break
        loop = asyncio.get_running_loop()
        if self._options.port is None:
            transport, _ = await loop.create_unix_connection(lambda: protocol, sock=new_socket)
        else:
            host = self._options.host if setup.ssl_context else None
            transport, _ = await loop.create_connection(
                lambda: protocol, sock=new_socket, ssl=setup.ssl_context, server_hostname=host
            )
        return transport, setup.handshake

    async def _connect(
        self, executor: Executor, timeout_seconds: float
    ) -> tuple[socket.socket, ConnectionSetup]:
        """Return a socket that is connected to the first reachable address, and its setup."""
        started_at = monotonic()
        if self._needs_thread:
            setup = await self._background_setup.wait_for_setup(executor, timeout_seconds)
        else:
            setup = self._options.create_setup()
        error = OSError(f"The host {self._options.host!r} has no address.")
        for index, address in enumerate(setup.addresses):
            remaining_seconds = _get_remaining_seconds(started_at, timeout_seconds)
            share_seconds = remaining_seconds / (len(setup.addresses) - index)
            try:
                return await self._connect_to_address(executor, address, share_seconds), setup
            except OSError as address_error:
                if address_error.errno:
                    address_error.filename = address.endpoint  # adds it to the message
                error = address_error
        raise error

    async def _connect_to_address(
        self, executor: Executor, address: SocketAddress, timeout_seconds: float
    ) -> socket.socket:
        new_socket = socket.socket(address.family)
        try:
            if self._options.port is not None:
                self._options.apply_tcp_options(new_socket)
            await executor.call_variant(
                _connect_socket, _aconnect_socket, new_socket, address, timeout_seconds
            )
        except BaseException as error:
            # An overloaded event loop may run the timer although the socket has connected.
            if not (isinstance(error, TimeoutError) and _is_connected(new_socket)):
                new_socket.close()
                raise
        return new_socket


def _get_remaining_seconds(started_at: float, timeout_seconds: float) -> float:
    """Return the rest of `timeout_seconds`, but at least a fifth, in case of a process overload."""
    return max(started_at + timeout_seconds - monotonic(), timeout_seconds / 5)


def _connect_socket(
    new_socket: socket.socket, address: SocketAddress, timeout_seconds: float
) -> None:
    new_socket.settimeout(timeout_seconds)
    new_socket.connect(address.endpoint)


async def _aconnect_socket(
    new_socket: socket.socket, address: SocketAddress, timeout_seconds: float
) -> None:
    new_socket.setblocking(False)
    async with asyncio.timeout(timeout_seconds):
        await asyncio.get_running_loop().sock_connect(new_socket, address.endpoint)


def _is_connected(new_socket: socket.socket) -> bool:
    try:
        new_socket.getpeername()
    except OSError:
        return False
    return True


class _Attempt(NamedTuple):
    """A finished call of `create_setup`. Times are monotonic seconds."""

    result: ConnectionSetup | Exception
    started_at: float
    finished_at: float

    def get_setup(self) -> ConnectionSetup:
        if isinstance(self.result, Exception):
            raise self.result
        return self.result

    def is_late_success(self, timeout_seconds: float) -> bool:
        """Return True if this attempt succeeded recently, but exceeded `timeout_seconds`."""
        return (
            not isinstance(self.result, Exception)
            and self.finished_at - self.started_at > timeout_seconds
            and monotonic() - self.finished_at < _LATE_RESULT_TTL_SECONDS
        )


class _BackgroundSetup:
    """Runs `create_setup`, which cannot be interrupted, in daemon threads that callers share.

    Callers poll for the result, which works alike in threads, greenlets and event loops.
    """

    def __init__(self, create_setup: Callable[[], ConnectionSetup]) -> None:
        self._create_setup = create_setup
        self._last_attempt: _Attempt | None = None
        self._reset_threads()

    def _reset_threads(self) -> None:
        """Start with no running attempts. A fork does not copy the parent's threads."""
        self._lock = threading.Lock()  # may predate gevent's patching, so never yield under it
        self._running_start_times: set[float] = set()
        self._pid = os.getpid()

    async def wait_for_setup(self, executor: Executor, timeout_seconds: float) -> ConnectionSetup:
        """Return the result of the next attempt that finishes, or raise its error.

        If the previous attempt succeeded too late for its callers, return its result after half
        of `timeout_seconds`. Otherwise a slow DNS server would prevent every connection.
        """
        previous_attempt, waited_seconds = self._last_attempt, 0.0
        has_fallback = previous_attempt and previous_attempt.is_late_success(timeout_seconds)
        max_wait_seconds = timeout_seconds / 2 if has_fallback else timeout_seconds
        while self._last_attempt is previous_attempt and waited_seconds < max_wait_seconds:
            polled_at = monotonic()
            self._start_attempt_if_due()
            poll_seconds = min(_MIN_POLL_SECONDS + waited_seconds / 4, _MAX_POLL_SECONDS)
            await executor.call_variant(time.sleep, asyncio.sleep, poll_seconds)
            # The increment is capped, so that a stalled event loop does not cause a timeout.
            waited_seconds += min(monotonic() - polled_at, poll_seconds + timeout_seconds / 10)
        attempt = self._last_attempt
        if attempt and (has_fallback or attempt is not previous_attempt):
            return attempt.get_setup()
        raise TimeoutError("Timeout waiting for DNS, the credential provider or the OCSP check")

    def _start_attempt_if_due(self) -> None:
        if self._pid != os.getpid():
            self._reset_threads()
        with self._lock:
            now, start_times = monotonic(), self._running_start_times
            is_shared = start_times and now - max(start_times) < _ATTEMPT_INTERVAL_SECONDS
            if is_shared or len(start_times) >= MAX_SETUP_THREADS:
                return
            start_times.add(now)
        try:
            threading.Thread(
                target=self._run_attempt, args=(now,), name="ratelimiter-connect", daemon=True
            ).start()
        except RuntimeError as error:  # the process is at its thread limit, or is finalizing
            self._finish_attempt(now, OSError(f"Cannot start a thread to connect: {error}"))

    def _run_attempt(self, started_at: float) -> None:
        result: ConnectionSetup | Exception = OSError("The connection setup was interrupted.")
        try:
            result = self._create_setup()
        except Exception as error:  # each waiting caller raises it
            result = error
        finally:
            self._finish_attempt(started_at, result)

    def _finish_attempt(self, started_at: float, result: ConnectionSetup | Exception) -> None:
        with self._lock:
            self._running_start_times.discard(started_at)
            # An attempt that a newer one has overtaken may have an outdated address.
            if not self._last_attempt or self._last_attempt.started_at <= started_at:
                self._last_attempt = _Attempt(result, started_at, monotonic())
