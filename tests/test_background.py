"""The background thread, and the controls and resets that it distributes."""

import os
import subprocess
import sys
import threading
import time
from unittest.mock import patch

import pytest

from django_ratelimiter import Limiter, background, conf, limiter, normalize_key, ratelimit
from django_ratelimiter.core.controls import Control
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.operations.controls import ProjectLimiter
from django_ratelimiter.stores import RedisStore
from tests.faults import count_leases, inject_error, is_healthy
from tests.helpers import build_redis_alias, get_status_codes, ok_view, run_concurrently
from tests.servers import ROOT, build_environment, start_cluster, wait_until


def create_other_process():
    """Return a limiter that shares only the store with `limiter`."""
    return ProjectLimiter(conf._build_runtime())


def list_threads():
    return [thread for thread in threading.enumerate() if thread.name == "django_ratelimiter"]


def stop_thread():
    """Stop the thread, which may still be running the tasks of an earlier test."""
    wait_until(lambda: background._scheduler.tasks.clear() or not list_threads())


@pytest.fixture
def send_get(rf):
    view = ratelimit("999999/h")(ok_view)
    return lambda: view(rf.get("/", REMOTE_ADDR="8.8.8.8")).status_code


def test_busy_process_fetches_controls_only_in_the_background(dedicated_server, send_get):
    def fetch_and_record(*args):
        fetching_threads.add(threading.current_thread().name)
        return fetch_controls(*args)

    send_get()
    repository, fetching_threads = limiter.engine.control_repository, set()
    fetch_controls, repository.fetch_controls = repository.fetch_controls, fetch_and_record
    for _ in range(3):
        control = create_other_process().block_ip("8.8.8.8")
        assert wait_until(lambda: send_get() == 403) < 2
        create_other_process().lift(control)
        assert wait_until(lambda: send_get() == 200) < 2
    assert fetching_threads == {"django_ratelimiter"}
    assert len(list_threads()) == 1


def test_concurrent_requests_share_one_fetch_of_stale_controls(configure, server, clock, send_get):
    send_get()
    create_other_process().block_ip("8.8.8.8")
    clock.advance(2.5)
    initial_script_calls = server.count_calls("evalsha")
    server.client.client_pause(200)
    assert run_concurrently(send_get, 12) == [403] * 12
    assert server.count_calls("evalsha") - initial_script_calls == 3  # 2 to fetch, 1 for statistics


def test_block_applies_within_two_seconds_of_a_failed_fetch(dedicated_server, send_get, caplog):
    send_get()
    dedicated_server.suspend()
    wait_until(lambda: "The controls were not fetched" in caplog.text)
    dedicated_server.resume()
    create_other_process().block_ip("8.8.8.8")
    assert wait_until(lambda: send_get() == 403) < 2


def test_full_redis_still_distributes_controls(configure, server, clock, send_get):
    send_get()
    create_other_process().block_ip("8.8.8.8")
    with inject_error(server, "OOM"):
        assert [limiter.hit("k", "9/m").degraded for _ in range(5)] == [True] * 5
        clock.milliseconds += 2000  # `advance` writes to Redis
        assert send_get() == 403


def test_is_ip_whitelisted_follows_an_exemption(configure, clock):
    assert not limiter.is_ip_whitelisted("8.8.8.8")
    create_other_process().exempt_ip("8.8.8.8", "1m")
    clock.advance(2)
    assert limiter.is_ip_whitelisted("8.8.8.8")
    clock.advance(57.9)
    assert limiter.is_ip_whitelisted("8.8.8.8")
    clock.advance(0.1)
    assert not limiter.is_ip_whitelisted("8.8.8.8")


def test_lift_removes_concurrent_blocks_of_one_address(configure, clock, send_get):
    async def skip_fetch(operation):
        pass

    operation = limiter.engine.start_operation(SYNC)
    for note in "first", "second":  # neither writer sees the other's block
        repository = create_other_process().engine.control_repository
        fetch_controls, repository.fetch_controls = repository.fetch_controls, skip_fetch
        control = Control("block", "8.8.8.8", operation.now_ms + 60_000, note)
        run_sync(repository.save_control(operation, control))
    run_sync(fetch_controls(operation))
    assert (len(limiter.controls()), send_get()) == (1, 403)
    assert create_other_process().lift(control)
    clock.advance(2)
    assert (limiter.controls(), send_get()) == ([], 200)


def test_volatile_policy_evicts_no_control(dedicated_server, send_get):
    control, client = limiter.block_ip("8.8.8.8"), dedicated_server.client
    client.config_set("maxmemory-policy", "volatile-lru")
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 500_000)
    for index in range(300):
        client.set(f"filler:{index}", "x" * 10_000, ex=3600)
    assert client.info("stats")["evicted_keys"] > 100
    assert (send_get(), create_other_process().lift(control)) == (403, control)


@pytest.mark.parametrize("key_name", ["controls_key", "version_key"])
def test_all_processes_agree_after_a_partial_eviction(configure, server, clock, send_get, key_name):
    limiter.block_ip("8.8.8.8")
    assert send_get() == 403
    server.client.delete(getattr(limiter.engine.control_repository, key_name))
    clock.advance(2)
    assert (send_get() == 403) == bool(create_other_process().controls())


def test_no_key_remains_after_the_last_control_expires(configure, server, clock):
    limiter.block_ip("8.8.8.8", 5)
    for _ in range(3):
        clock.advance(5)
        limiter.is_ip_whitelisted("8.8.8.8")
    assert server.client.keys("limiter:*") == []


@pytest.mark.parametrize("arguments", [["ip:8.8.8.8"], ["--all", "--noinput"]])
def test_reset_by_an_operator_applies_in_a_later_outage(dedicated_server, rf, arguments):
    view, request = ratelimit("1/w", group="g")(ok_view), rf.get("/", REMOTE_ADDR="8.8.8.8")
    assert get_status_codes(view, 2, request) == [200, 429]
    command = [sys.executable, ROOT / "example_project/manage.py", "ratelimit", "reset", *arguments]
    subprocess.run(command, env=build_environment(REDIS_URL=dedicated_server.url), check=True)
    key = normalize_key("ip:8.8.8.8")
    wait_until(lambda: key not in limiter.engine.rejections.rejected_keys, 2)
    dedicated_server.kill()
    assert get_status_codes(view, 2, request) == [200, 429]


def test_thread_ends_when_the_engine_is_idle_and_restarts_on_use(server):
    idle_limiter = Limiter(store := RedisStore(server.client))
    idle_limiter.engine = Engine(
        store, time.time, "limiter", on_controls_change=lambda controls: None, idle_seconds=0.3
    )
    stop_thread()
    for _ in range(2):
        wait_until(lambda: idle_limiter.hit("k", "999/h") and list_threads(), 5)
        wait_until(lambda: not list_threads(), 5)


def test_requests_do_the_work_of_a_stalled_thread(dedicated_server, monkeypatch):
    stop_thread()
    monkeypatch.setattr(background, "_scheduler", background._Scheduler())
    monkeypatch.setattr(background._Scheduler, "_run_tasks", lambda self: None)
    with inject_error(dedicated_server, "NOAUTH"):
        assert [limiter.hit("k", "9/d").degraded for _ in range(5)] == [True] * 5
    wait_until(lambda: not limiter.hit("other", "999/d").degraded, 6)
    assert is_healthy()
    assert limiter.attempts("k") == 5


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_child_does_not_repeat_the_replay_of_its_parent(dedicated_server):
    with inject_error(dedicated_server, "NOAUTH"):
        limiter.hit("k", "99/d", cost=5)
        if (pid := os.fork()) == 0:
            try:
                limiter.hit("k", "99/d", cost=2)
                wait_until(is_healthy, 5)
            finally:
                os._exit(0)
    os.waitpid(pid, 0)
    wait_until(is_healthy, 5)
    assert limiter.attempts("k") == 7


def test_thread_starts_after_an_earlier_start_failed(dedicated_server):
    stop_thread()
    with patch.object(threading.Thread, "start", side_effect=RuntimeError):
        assert limiter.hit("k", "9/m")
    with limiter.slot("k", 1):
        assert len(list_threads()) == 1


def test_exit_flushes_healthy_nodes_while_another_hangs(settings, caplog):
    with start_cluster() as nodes:
        factory = "django_ratelimiter.stores.ClusterConnectionFactory"
        alias = build_redis_alias([node.url for node in nodes], CONNECTION_FACTORY=factory)
        settings.CACHES, settings.LIMITER = settings.CACHES | {"limiter": alias}, {"timeout": 0.3}
        slots = [limiter.slot(f"k{index}", 1) for index in range(12)]
        for slot in slots:
            slot.__enter__()
        hung_node = next(node for node in nodes if node.client.keys(normalize_key("k0") + "+*"))
        hung_node.suspend()
        assert limiter.hit("k0", "9/m").degraded
        limiter.engine.maintenance.flush_at_exit(time.monotonic())
        assert [count_leases(node) for node in nodes if node is not hung_node] == [0, 0]
        assert "were dropped" in caplog.text
