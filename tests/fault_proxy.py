"""A TCP proxy in front of one Redis server, which injects faults and records every command."""

import socket
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

import hiredis


class Fault(Enum):
    DROP_COMMAND = auto()  # close the connection without forwarding the command
    DROP_REPLY = auto()  # forward the command, and close the connection instead of replying
    WITHHOLD_REPLY = auto()  # forward the command, and let the client time out


@dataclass
class CommandRecord:
    arguments: list[bytes]
    received_at: float  # monotonic seconds; at most the time at which the proxy sent EOF
    fault: Fault | str | None
    has_succeeded: bool = False  # Redis replied, and not with an error
    error_code: str | None = None
    is_reply_delivered: bool = False


class FaultProxy:
    """Forwards each client connection to `server` on a connection of its own.

    Attributes:
        choose_fault: Called for each command. Returns a `Fault`, the text of an error reply that
            replaces the command, or None.
        records: A `CommandRecord` for each command received, in order of arrival.
    """

    def __init__(self, server, latency_seconds=0):
        self.choose_fault, self.records = lambda: None, []
        self.server_port, self.latency_seconds = server.port, latency_seconds
        self._connections = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_connections(self):
        for connection in self._connections.copy():
            connection.disconnect_client()

    def _accept_connections(self):
        with suppress(OSError), self._listener:
            while True:
                connection = _ProxyConnection(self, self._listener.accept()[0])
                self._connections.append(connection)
                threading.Thread(target=connection.serve_client, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # interrupts `accept`
        self._listener.close()
        self.drop_connections()


class _ProxyConnection:
    def __init__(self, proxy, client_socket):
        self._proxy, self._client_socket = proxy, client_socket
        self._pending_records = deque()
        self._disconnected_at, self._is_discarding_replies = None, False

    def disconnect_client(self):
        """Send EOF but keep reading, so that a command that is already in flight is recorded."""
        self._disconnected_at = self._disconnected_at or time.monotonic()
        self._is_discarding_replies = True
        with suppress(OSError):
            self._client_socket.shutdown(socket.SHUT_WR)

    def serve_client(self):
        address = "127.0.0.1", self._proxy.server_port
        with self._client_socket, socket.create_connection(address) as server_socket:
            for tcp_socket in self._client_socket, server_socket:
                tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            reply_thread = threading.Thread(
                target=self._forward_replies, args=[server_socket], daemon=True
            )
            reply_thread.start()
            for _, commands in _receive_messages(self._client_socket):
                for arguments in commands:
                    self._forward_command(server_socket, arguments)
            # The reply to every forwarded command is recorded, even after the client has left.
            while self._pending_records and reply_thread.is_alive():
                reply_thread.join(0.01)
            with suppress(OSError):
                server_socket.shutdown(socket.SHUT_RDWR)
            reply_thread.join()

    def _forward_command(self, server_socket, arguments):
        # After EOF, the client's call can return before this thread has read its command.
        received_at = self._disconnected_at or time.monotonic()
        record = CommandRecord(arguments, received_at, self._proxy.choose_fault())
        self._proxy.records.append(record)
        if record.fault is Fault.DROP_COMMAND:
            self.disconnect_client()
        if self._disconnected_at:
            return
        if isinstance(record.fault, str):
            arguments = "EVAL", "return redis.error_reply(ARGV[1])", 0, record.fault
        self._pending_records.append(record)
        with suppress(OSError):
            server_socket.sendall(hiredis.pack_command(tuple(arguments)))

    def _forward_replies(self, server_socket):
        for data, replies in _receive_messages(server_socket):
            records = [self._record_reply(reply) for reply in replies]
            time.sleep(self._proxy.latency_seconds)
            if not self._is_discarding_replies:
                with suppress(OSError):
                    self._client_socket.sendall(data)
                    for record in records:
                        record.is_reply_delivered = True
        self.disconnect_client()

    def _record_reply(self, reply):
        record = self._pending_records.popleft()
        if isinstance(reply, hiredis.ReplyError):
            record.error_code = str(reply).split()[0]
        else:
            record.has_succeeded = True
        if record.fault is Fault.DROP_REPLY:
            self.disconnect_client()
        elif record.fault is Fault.WITHHOLD_REPLY:
            self._is_discarding_replies = True
        return record


def _receive_messages(tcp_socket):
    """Until EOF or an error, yield the bytes of each read and the messages that they complete."""
    reader = hiredis.Reader()
    with suppress(OSError):
        while data := tcp_socket.recv(65536):
            reader.feed(data)
            messages = []
            while (message := reader.gets()) is not False:
                messages.append(message)
            yield data, messages
