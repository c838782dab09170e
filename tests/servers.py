"""Server processes on the loopback interface, for the tests and the benchmarks."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

ROOT = Path(__file__).parents[1]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=30):
    """Poll `condition` in real time until it is true. Return the elapsed seconds."""
    started_at = time.monotonic()
    while time.monotonic() - started_at < timeout_seconds:
        with suppress(redis.RedisError, OSError):
            if condition():
                return time.monotonic() - started_at
        time.sleep(0.02)
    raise TimeoutError(f"Condition {condition} is still false after {timeout_seconds} seconds.")


class RedisServer:
    def __init__(self, *config_lines, sentinel=False, password=None, start=True):
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.directory = Path(tempfile.mkdtemp(prefix="redis"))
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 0)
        )
        default_lines = ["bind 127.0.0.1", f"port {self.port}", f"dir {self.directory}"]
        default_lines += [] if sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        default_lines += [f"requirepass {password}"] if password else []
        config = self.directory / "redis.conf"
        config.write_text(
            "\n".join([*default_lines, *config_lines]).replace("$DIR", str(self.directory))
        )
        executable = shutil.which("redis-server") or shutil.which("valkey-server")
        self._command = [executable, config, *(["--sentinel"] if sentinel else [])]
        self.process = None
        if start:
            self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self.client.ping)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def save_and_kill(self):
        """Stop the server so that `start` restores its data."""
        self.client.save()
        self.kill()

    def suspend(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def count_calls(self, *commands):
        stats = self.client.info("commandstats")
        return sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in commands)

    def count_round_trips(self):
        """Return Redis's `total_reads_processed`, excluding the reads caused by this method."""
        self._info_call_count = getattr(self, "_info_call_count", 0) + 1
        return self.client.info("stats")["total_reads_processed"] - self._info_call_count

    def count_connections(self):
        return self.client.info("stats")["total_connections_received"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()
        shutil.rmtree(self.directory)


@contextmanager
def start_sentinel_group():
    """Yield a primary, its replica, and a sentinel that monitors them as "main"."""
    with (
        RedisServer() as primary,
        RedisServer(f"replicaof 127.0.0.1 {primary.port}") as replica,
    ):
        wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
        with RedisServer(
            f"sentinel monitor main 127.0.0.1 {primary.port} 1",
            "sentinel down-after-milliseconds main 500",
            "sentinel failover-timeout main 2000",
            sentinel=True,
        ) as sentinel:
            get_replicas = lambda: sentinel.client.sentinel_slaves("main")  # noqa: E731
            wait_until(
                lambda: (
                    [replica_info["master-link-status"] for replica_info in get_replicas()]
                    == ["ok"]
                )
            )
            yield primary, replica, sentinel


@contextmanager
def start_cluster(*, replica=False):
    """Yield three primaries, followed by a replica of the first if `replica` is true."""
    with ExitStack() as stack:
        nodes, bus_ports = [], []
        for _ in range(4 if replica else 3):
            bus_ports.append(find_free_port())
            config_lines = (
                "cluster-enabled yes",
                f"cluster-port {bus_ports[-1]}",
                "cluster-node-timeout 1000",
            )
            nodes.append(stack.enter_context(RedisServer(*config_lines)))
        for node, slots in zip(nodes, [(0, 5460), (5461, 10922), (10923, 16383)], strict=False):
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        for node in nodes:
            node.id = node.client.execute_command("CLUSTER", "MYID").decode()
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])

        def all_nodes_report(text, command):
            return all(text in node.client.execute_command("CLUSTER", command) for node in nodes)

        wait_until(lambda: all_nodes_report(b"cluster_state:ok", "INFO"))
        if replica:
            wait_until(lambda: nodes[3].client.execute_command("CLUSTER", "REPLICATE", nodes[0].id))
            wait_until(lambda: nodes[3].client.info("replication")["master_link_status"] == "up")
            wait_until(lambda: all_nodes_report(b"slave", "NODES"))
        yield nodes


@contextmanager
def start_one_node_cluster():
    """Yield a single node that rejects cross-slot commands, as some managed services do."""
    with RedisServer("cluster-enabled yes", f"cluster-port {find_free_port()}") as node:
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO"))
        yield node


class Proxy:
    """A TCP proxy that routes commands by first key and delays replies by `delay` seconds."""

    def __init__(self, *servers, delay=0):
        self._servers, self._delay, self._clients = servers, delay, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_connections(self):
        for client_socket in self._clients:
            with suppress(OSError):
                client_socket.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                self._clients.append(self._listener.accept()[0])
                threading.Thread(
                    target=self._serve_client, args=self._clients[-1:], daemon=True
                ).start()

    def _serve_client(self, client_socket):
        with suppress(OSError), client_socket, ExitStack() as stack:
            addresses = [("127.0.0.1", server.port) for server in self._servers]
            upstream_sockets = [
                stack.enter_context(socket.create_connection(address)) for address in addresses
            ]
            commands = hiredis.Reader()
            while data := client_socket.recv(65536):
                commands.feed(data)
                replies = [
                    self._forward_command(upstream_sockets, command)
                    for command in iter(commands.gets, False)
                ]
                time.sleep(self._delay)
                client_socket.sendall(b"".join(replies))

    def _forward_command(self, upstream_sockets, command):
        key = command[3] if command[0].startswith(b"EVAL") else command[1]
        upstream_socket, reply, reader = (
            upstream_sockets[zlib.crc32(key[:14]) % len(upstream_sockets)],
            b"",
            hiredis.Reader(),
        )
        upstream_socket.sendall(hiredis.pack_command(tuple(command)))
        while reader.gets() is False:
            reader.feed(data := upstream_socket.recv(65536))
            reply += data
        return reply

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.close()
        self.drop_connections()


@contextmanager
def start_web_server(*arguments, cwd=ROOT / "example_project", **environment):
    """Run `python -m` with `arguments`, replacing $PORT with a free port. Yield the port."""
    port = find_free_port()
    command = [
        sys.executable,
        "-m",
        *(argument.replace("$PORT", str(port)) for argument in arguments),
    ]
    with subprocess.Popen(command, cwd=cwd, env=build_environment(**environment)) as process:
        try:
            wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
            yield port
        finally:
            process.terminate()


def build_environment(**overrides):
    """Return `os.environ` without DJANGO_SETTINGS_MODULE and REDIS_URL, plus `overrides`."""
    excluded_names = "DJANGO_SETTINGS_MODULE", "REDIS_URL"
    return {
        name: value for name, value in os.environ.items() if name not in excluded_names
    } | overrides


def build_site_environment(alias, timeout_seconds):
    """Return the variables that run tests/fault_site.py with the cache `alias` and `timeout`."""
    return {
        "DJANGO_SETTINGS_MODULE": "tests.fault_settings",
        "LIMITER_ALIAS": json.dumps(alias),
        "LIMITER_TIMEOUT": str(timeout_seconds),
        "PYTHONPATH": str(ROOT),
    }
