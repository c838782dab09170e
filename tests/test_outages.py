"""Redis failures with the default timeout. These tests wait in real time for processes."""

import asyncio
import socket
import threading
import time
import tracemalloc
from contextlib import suppress

import pytest
from django.urls import path
from redis import CredentialProvider

from django_ratelimiter import limiter, normalize_key, ratelimit, signals
from django_ratelimiter.transport import options as transport
from tests.faults import is_healthy
from tests.helpers import (
    async_ok_view,
    build_redis_alias,
    create_bounded_limiter,
    get_status_codes,
    ok_view,
    run_concurrently,
)
from tests.servers import Proxy, find_free_port, wait_until

TIMEOUT_SECONDS, TOLERANCE_SECONDS = 0.5, 0.4


@pytest.fixture
def events():
    event_names = []

    def record_event(signal, **_):
        event_names.append("failed" if signal is signals.store_failed else "recovered")

    signals.store_failed.connect(record_event)
    signals.store_recovered.connect(record_event)
    yield event_names  # noqa: PT022 - the receiver is weakly referenced and ends with this frame


def is_counting_in(server):
    key = f"k{time.monotonic()}"
    limiter.hit(key, "9/m")
    return server.client.exists(normalize_key(key))


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("fault", ["killed", "suspended", "down at startup"])
def test_outage_falls_back_to_local_counters_and_recovers(
    dedicated_server, client, async_client, route, events, caplog, fault, is_async
):
    route(
        path("", ratelimit("5/m")(async_ok_view if is_async else ok_view)),
        path("warm", ratelimit("5/m")(ok_view)),
    )
    with asyncio.Runner() as runner:
        send_get = (lambda url: runner.run(async_client.get(url))) if is_async else client.get
        if fault != "down at startup":
            send_get("/warm")
            runner.run(limiter.ahit("warm", "1/m"))
        if fault == "suspended":
            dedicated_server.suspend()
        else:
            dedicated_server.kill()

        status_codes, durations = [], []
        for _ in range(30):
            started_at = time.monotonic()
            status_codes.append(send_get("/").status_code)
            durations.append(time.monotonic() - started_at)
        assert status_codes == [200] * 5 + [429] * 25
        assert max(durations) < TIMEOUT_SECONDS + TOLERANCE_SECONDS
        assert sum(durations[3:]) < TIMEOUT_SECONDS
        assert events == ["failed"]

        if fault == "suspended":
            dedicated_server.resume()
        else:
            dedicated_server.start()
        assert wait_until(lambda: is_counting_in(dedicated_server)) < 2
        wait_until(lambda: events == ["failed", "recovered"])
        assert [caplog.text.count(text) for text in ("store failed", "store recovered")] == [1, 1]


@pytest.mark.parametrize(("policy", "expected_status"), [("allow", 200), ("deny", 503)])
def test_allow_and_deny_policies_set_status_during_outage(
    dedicated_server, settings, client, route, policy, expected_status
):
    settings.LIMITER = {"on_outage": policy}
    route(path("", ratelimit("1/m")(ok_view)))
    dedicated_server.kill()
    assert get_status_codes(client.get, 5, "/") == [expected_status] * 5
    assert "RateLimit" not in client.get("/")


@pytest.mark.parametrize("algorithm", ["fixed", "aligned", "sliding", "token_bucket"])
def test_direct_calls_use_local_counters_during_outage(dedicated_server, algorithm):
    dedicated_server.kill()
    first_result = limiter.hit("k", "1/w", algorithm=algorithm)
    assert not limiter.hit("k", "1/w", algorithm=algorithm)
    assert (limiter.attempts("k"), limiter.refund(first_result)) == (2, True)
    assert limiter.hit("k", "1/w", algorithm=algorithm)
    assert limiter.reset("k")
    assert limiter.peek("k", "1/w", algorithm=algorithm)


def test_local_hit_is_refunded_after_its_replay(dedicated_server):
    dedicated_server.kill()
    local_result = limiter.hit("k", "9/m")
    dedicated_server.start()
    wait_until(lambda: is_counting_in(dedicated_server))
    limiter.hit("k", "9/m")
    limiter.refund(local_result)
    wait_until(is_healthy)
    assert limiter.attempts("k") == 1


@pytest.mark.parametrize("cause", ["READONLY", "OOM", "WRONGPASS"])
def test_redis_error_reply_triggers_fallback_until_resolved(
    dedicated_server, settings, caplog, cause
):
    admin_client = dedicated_server.client
    admin_client.execute_command("ACL", "SETUSER", "app", "on", ">right", "~*", "+@all")
    url = dedicated_server.url.replace("//", "//app:right@")
    settings.CACHES = settings.CACHES | {"limiter": build_redis_alias(url)}
    fault_command, recovery_command = {
        "READONLY": (f"REPLICAOF 127.0.0.1 {find_free_port()}", "REPLICAOF NO ONE"),
        "OOM": ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        "WRONGPASS": ("ACL SETUSER app resetpass >other", "ACL SETUSER app >right"),
    }[cause]
    admin_client.execute_command(*fault_command.split())
    assert [limiter.attempt("k", "3/m") for _ in range(5)] == [True] * 3 + [False] * 2
    assert cause in caplog.text
    assert "right" not in caplog.text
    admin_client.execute_command(*recovery_command.split())
    assert wait_until(lambda: is_counting_in(dedicated_server)) < 2


@pytest.mark.parametrize("is_async", [False, True])
def test_command_with_lost_reply_is_not_retried(dedicated_server, settings, is_async):
    limiter.hit("load-script", "1/m")

    def drop_replies(listener):
        with suppress(OSError):
            while True:
                client_socket, _ = listener.accept()
                with (
                    client_socket,
                    socket.create_connection(
                        ("127.0.0.1", dedicated_server.port)
                    ) as upstream_socket,
                ):
                    upstream_socket.sendall(client_socket.recv(65536))
                    upstream_socket.recv(65536)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drop_replies, args=[listener], daemon=True).start()
        original_caches, port = settings.CACHES, listener.getsockname()[1]
        settings.CACHES = original_caches | {
            "limiter": build_redis_alias(f"redis://127.0.0.1:{port}")
        }
        assert asyncio.run(limiter.ahit("k", "9/m")) if is_async else limiter.hit("k", "9/m")
    settings.CACHES = original_caches
    assert limiter.attempts("k") == 1


def test_suspended_redis_does_not_block_event_loop(dedicated_server):
    async def main():
        dedicated_server.suspend()
        hit_task, iteration_count = asyncio.create_task(limiter.ahit("k", "9/m")), 0
        while not hit_task.done():
            iteration_count += 1
            await asyncio.sleep(0)
        return iteration_count

    assert asyncio.run(main()) > 1000


def test_local_fallback_memory_is_bounded_for_distinct_keys(dedicated_server):
    bounded_limiter = create_bounded_limiter(dedicated_server.client, 500)
    dedicated_server.kill()
    traced_bytes = []
    tracemalloc.start()
    for index in range(40_000):  # fill the cache of normalized keys
        normalize_key(f"other:{index}")
    for batch in range(3):
        for index in range(3000):
            bounded_limiter.hit(f"{batch}:{index}", "1/h")
            if index % 100 == 0:
                bounded_limiter.hit("repeated-key", "1/h")
        traced_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert traced_bytes[2] < traced_bytes[0] + 300_000
    assert not bounded_limiter.hit("repeated-key", "1/h")


def test_request_with_several_store_calls_times_out_once(dedicated_server, settings, client, route):
    settings.LIMITER = {"rules": [{"rate": "9/m"}]}
    route(
        path(
            "",
            ratelimit("9/m", key="{u}", reset_if=lambda *_: True)(
                ratelimit("9/m", block=False)(ok_view)
            ),
        )
    )
    dedicated_server.suspend()
    started_at = time.monotonic()
    assert client.get("/?u=a").status_code == 200
    assert time.monotonic() - started_at < TIMEOUT_SECONDS + TOLERANCE_SECONDS


def test_successful_reads_do_not_end_write_outage(dedicated_server, events):
    dedicated_server.client.config_set("maxmemory", 1)
    for _ in range(20):
        limiter.peek("k", "9/m")
        limiter.hit("k", "9/m")
    assert events == ["failed"]


def test_credential_provider_error_triggers_fallback(dedicated_server, settings, caplog):
    class ExpiredProvider(CredentialProvider):
        def get_credentials(self):
            raise RuntimeError("no token")

    alias = build_redis_alias(
        dedicated_server.url, CONNECTION_POOL_KWARGS={"credential_provider": ExpiredProvider()}
    )
    settings.CACHES = settings.CACHES | {"limiter": alias}
    assert [limiter.attempt("k", "1/m"), asyncio.run(limiter.aattempt("k", "1/m"))] == [True, False]
    assert "no token" in caplog.text


def test_progressing_connection_queue_is_not_reported_as_outage(dedicated_server, settings, events):
    # Each reply takes 40 ms, so the last of 20 threads is queued for longer than the timeout.
    with Proxy(dedicated_server, delay=0.04) as proxy:
        alias = build_redis_alias(proxy.url, CONNECTION_POOL_KWARGS={"max_connections": 1})
        settings.CACHES = settings.CACHES | {"limiter": alias}
        assert sum(run_concurrently(lambda: limiter.attempt("k", "10/m"), 20)) == 10
    assert events == []


def test_progressing_async_pipeline_is_not_reported_as_outage(dedicated_server, settings, events):
    async def main():
        await limiter.ahit("connect", "9/m")
        # The proxy reads these in several parts, and delays the replies to each part.
        return await asyncio.gather(*(limiter.aattempt("k", "10/m") for _ in range(2500)))

    with Proxy(dedicated_server, delay=0.07) as proxy:
        settings.CACHES = settings.CACHES | {"limiter": build_redis_alias(proxy.url)}
        assert sum(asyncio.run(main())) == 10
    assert events == []


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("name", ["_build_handshake", "encode_command"])
def test_internal_error_propagates_without_reporting_outage(
    dedicated_server, settings, events, monkeypatch, is_async, name
):
    monkeypatch.setattr(transport, name, lambda *_: len(0))
    settings.CACHES = settings.CACHES | {
        "limiter": build_redis_alias(dedicated_server.url[:-1] + "1")
    }
    with pytest.raises(TypeError):
        asyncio.run(limiter.ahit("k", "9/m")) if is_async else limiter.hit("k", "9/m")
    assert events == []
