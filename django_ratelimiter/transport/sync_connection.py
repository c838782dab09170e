"""One blocking connection to a node."""

import _socket
import sys
from collections.abc import Sequence
from socket import SO_RCVTIMEO, SO_SNDTIMEO, SOL_SOCKET, socket
from ssl import SSLSocket, SSLWantReadError
from struct import pack

from redis import exceptions as errors

from django_ratelimiter.transport.protocol import Reply, create_poller, create_reader

_RECEIVE_BYTES = 16_384


class SyncConnection:
    __slots__ = (
        "_has_kernel_timeout",
        "_reader",
        "_timeout_seconds",
        "poll",
        "socket",
        "was_recently_used",
    )

    def __init__(self, connected_socket: socket) -> None:
        self.socket, self.poll = connected_socket, create_poller(connected_socket.fileno())
        self.was_recently_used = True  # since the pool's last cleanup
        self._reader = create_reader()
        self._timeout_seconds: float | None = None
        # Python's own timeout costs a `poll` before each `send` and `recv`. The kernel's is free,
        # but TLS sockets and gevent's cooperative sockets cannot use it.
        is_native = isinstance(connected_socket, _socket.socket) and sys.platform != "win32"
        self._has_kernel_timeout = is_native and not isinstance(connected_socket, SSLSocket)
        if self._has_kernel_timeout:
            connected_socket.setblocking(True)

    def send_and_receive(self, commands: Sequence[bytes], timeout_seconds: float) -> Reply:
        """Send `commands` in one write, and return the last reply. Raise any error reply."""
        if timeout_seconds != self._timeout_seconds:
            self._set_timeout(timeout_seconds)
        self.socket.sendall(b"".join(commands))
        reader, pending_count = self._reader, len(commands)
        while True:
            try:
                data = self.socket.recv(_RECEIVE_BYTES)
            except BlockingIOError:  # the kernel's timeout expired
                raise TimeoutError("Timeout reading from Redis") from None
            except TimeoutError:
                data = self._receive_nonblocking()
            if not data:
                raise errors.ConnectionError("Connection closed by server.")
            reader.feed(data)
            while (reply := reader.gets()) is not False:
                if isinstance(reply, Exception):
                    raise reply
                if pending_count == 1:
                    return reply
                pending_count -= 1

    def _receive_nonblocking(self) -> bytes:
        """Read once more: an overloaded gevent worker may run its timer before a timely reply."""
        self.socket.settimeout(0)
        try:
            return self.socket.recv(_RECEIVE_BYTES)
        except BlockingIOError, SSLWantReadError:
            raise TimeoutError("Timeout reading from Redis") from None
        finally:
            self.socket.settimeout(self._timeout_seconds)

    def _set_timeout(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        if not self._has_kernel_timeout:
            self.socket.settimeout(timeout_seconds)
            return
        timeval = pack("ll", *divmod(max(int(timeout_seconds * 1e6), 1), 1_000_000))
        self.socket.setsockopt(SOL_SOCKET, SO_RCVTIMEO, timeval)
        self.socket.setsockopt(SOL_SOCKET, SO_SNDTIMEO, timeval)
