"""Faults of a real Redis server, and what the tests observe after them."""

import threading
from contextlib import contextmanager, suppress

import redis

from django_ratelimiter import limiter
from tests.servers import find_free_port, wait_until

ERROR_FAULTS = "READONLY", "OOM", "NOREPLICAS", "NOAUTH", "BUSY", "LOADING"


@contextmanager
def inject_error(server, error_code):
    """Make `server` reject the limiter's writes with `error_code`, and keep its data."""
    client = server.client
    if error_code == "BUSY":
        client.config_set("lua-time-limit", 1)
        with _run_blocking_command(server, error_code, "EVAL", "while true do end", 0):
            yield
            client.script_kill()
    elif error_code == "LOADING":
        client.execute_command("DEBUG", "POPULATE", 3000)
        client.config_set("key-load-delay", 1000)
        client.config_set("loading-process-events-interval-bytes", 1024)
        with _run_blocking_command(server, error_code, "DEBUG", "RELOAD"):
            yield
            client.config_set("key-load-delay", 0)
    else:
        fault_command, recovery_command = {
            "READONLY": (f"REPLICAOF 127.0.0.1 {find_free_port()}", "REPLICAOF NO ONE"),
            "OOM": ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
            "NOREPLICAS": tuple(f"CONFIG SET min-replicas-to-write {n}" for n in (1, 0)),
            "NOAUTH": ("ACL SETUSER default >secret", "ACL SETUSER default nopass"),
        }[error_code]
        client.execute_command(*fault_command.split())
        if error_code == "NOAUTH":  # open connections would stay authenticated
            client.client_kill_filter(_type="normal", skipme=True)
        try:
            yield
        finally:
            client.execute_command(*recovery_command.split())


@contextmanager
def _run_blocking_command(server, error_code, *command):
    def run_command():
        with suppress(redis.RedisError), redis.Redis.from_url(server.url) as client:
            client.execute_command(*command)

    def is_rejecting():
        try:
            server.client.get("probe")
        except redis.RedisError as error:
            return "loading" in str(error) if error_code == "LOADING" else "BUSY" in str(error)
        return False

    (thread := threading.Thread(target=run_command)).start()
    wait_until(is_rejecting)
    yield
    thread.join()


def count_leases(server):
    keys = server.client.keys("limiter:1:{*N")
    return sum(map(server.client.zcard, keys))


def is_healthy():
    """Return True if this process has no outage, and nothing left to replay."""
    engine = limiter.engine
    return not (engine.circuit_breaker.circuits or engine.replay_queue.has_pending_work())
