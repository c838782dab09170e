"""Leases are renewed while their work runs, and released when it ends, whatever Redis does."""

import asyncio
import gc
import io
import threading
import time
from contextlib import ExitStack

import pytest
from asgiref.sync import sync_to_async
from django.http import FileResponse, StreamingHttpResponse
from django.urls import path

from django_ratelimiter import LimitException, limiter, ratelimit
from django_ratelimiter.testing import isolated_limiter
from tests.faults import ERROR_FAULTS, count_leases, inject_error, is_healthy
from tests.helpers import disconnect_asgi_client
from tests.servers import wait_until

pytestmark = pytest.mark.django_db  # response.close() accesses the database connections


def has_free_slot(key="k", number=1, **options):
    try:
        with limiter.slot(key, number, **options) as result:
            return not result.degraded
    except LimitException:
        return False


def test_limits_with_different_hold_values_share_their_slots(any_store):
    with limiter.slot("k", 1, hold="10m"):
        assert not has_free_slot(hold=5)
    assert has_free_slot(hold=5)


def test_lease_is_renewed_beyond_hold(configure, clock, server):
    def get_expiry():
        [key] = [key for key in server.client.keys("*N") if server.client.type(key) == b"zset"]
        return server.client.zrange(key, 0, 0, withscores=True)[0][1]

    with limiter.slot("k", 1):
        for _ in range(3):
            clock.advance(20)
            wait_until(lambda: get_expiry() == clock.milliseconds + 30_000)
        assert not has_free_slot()
    assert count_leases(server) == 0


def test_isolated_limiter_keeps_a_lease_without_a_thread():
    threads = set(threading.enumerate())
    with isolated_limiter() as clock, limiter.slot("k", 1):
        clock.advance(3600)
        assert not has_free_slot()
        assert set(threading.enumerate()) <= threads


def test_reset_frees_slots_and_a_later_release_frees_no_other(any_store):
    with ExitStack() as stack:
        with limiter.slot("k", 1):
            assert limiter.reset("k")
            stack.enter_context(limiter.slot("k", 1))
        assert not has_free_slot()


@pytest.mark.parametrize("is_started", [False, True])
def test_dropped_response_releases_its_lease(any_store, rf, is_started):
    view = ratelimit(concurrent=1)(lambda request: StreamingHttpResponse(iter("abc")))
    response = view(rf.get("/"))
    if is_started:
        next(iter(response))
    assert view(rf.get("/")).status_code == 429
    gc.disable()
    try:
        del response
        wait_until(lambda: view(rf.get("/")).status_code == 200, 3)
    finally:
        gc.enable()


def test_stream_that_raises_releases_its_lease(any_store, rf):
    def generate_rows():
        yield "row"
        raise ValueError

    view = ratelimit(concurrent=1)(lambda request: StreamingHttpResponse(generate_rows()))
    response = view(rf.get("/"))
    with pytest.raises(ValueError):  # noqa: PT011
        list(response)
    assert view(rf.get("/")).status_code == 200


def test_file_response_keeps_its_file_for_sendfile(any_store, rf):
    view = ratelimit(concurrent=1)(lambda request: FileResponse(open(__file__, "rb")))  # noqa: SIM115
    response = view(rf.get("/"))
    assert (response.file_to_stream.name, view(rf.get("/")).status_code) == (__file__, 429)
    response.close()
    assert response.file_to_stream.closed
    (response := view(rf.get("/"))).close()
    assert response.status_code == 200


@pytest.mark.parametrize(
    "run_in_thread",
    [
        asyncio.to_thread,
        lambda function: sync_to_async(function)(),
        lambda function: sync_to_async(function, thread_sensitive=False)(),
    ],
)
def test_cancelled_task_keeps_its_lease_until_its_thread_ends(configure, server, run_in_thread):
    has_started, may_end = threading.Event(), threading.Event()

    async def export():
        async with limiter.aslot("k", 1):
            await run_in_thread(lambda: has_started.set() or may_end.wait(10))

    async def main():
        task = asyncio.create_task(export())
        await asyncio.to_thread(has_started.wait)
        task.cancel()
        await asyncio.wait([task], timeout=0.4)  # longer than the background thread's interval
        held_count = count_leases(server)
        may_end.set()
        await asyncio.to_thread(wait_until, lambda: count_leases(server) == 0, 3)
        return held_count, task

    held_count, task = asyncio.run(main())
    assert (held_count, task.cancelled()) == (1, True)


@pytest.mark.parametrize("pause", ["SIGSTOP", "CLIENT PAUSE"])
@pytest.mark.parametrize("step", ["acquisition", "release"])
@pytest.mark.parametrize("policy", ["local", "deny"])
def test_pause_leaks_no_lease(dedicated_server, settings, pause, step, policy):
    def pause_redis():
        if pause == "SIGSTOP":
            dedicated_server.suspend()
        else:
            dedicated_server.client.client_pause(600)

    settings.LIMITER = {"timeout": 0.2, "on_outage": policy}
    assert has_free_slot()
    if step == "acquisition":
        pause_redis()
        assert not has_free_slot()
    else:
        with limiter.slot("k", 1):
            pause_redis()
    dedicated_server.resume()
    dedicated_server.client.ping()
    wait_until(lambda: is_healthy() and count_leases(dedicated_server) == 0, 3)
    assert has_free_slot()


@pytest.mark.parametrize("error_code", ERROR_FAULTS)
def test_error_reply_to_a_release_leaks_no_lease(dedicated_server, error_code):
    with ExitStack() as faults, limiter.slot("k", 1):  # the release precedes the recovery
        faults.enter_context(inject_error(dedicated_server, error_code))
    wait_until(lambda: count_leases(dedicated_server) == 0, 3)
    assert has_free_slot()


def test_outage_counts_held_leases_and_stores_local_ones_afterwards(dedicated_server):
    with ExitStack() as stack:
        stack.enter_context(limiter.slot("k", 2))
        dedicated_server.kill()
        assert stack.enter_context(limiter.slot("k", 2)).degraded
        with pytest.raises(LimitException):
            stack.enter_context(limiter.slot("k", 2))
        dedicated_server.start()
        wait_until(is_healthy, 3)
        assert count_leases(dedicated_server) == 2
    assert count_leases(dedicated_server) == 0


def test_simultaneous_releases_cause_no_outage_and_no_leak(dedicated_server, caplog):
    async def hold_lease(barrier):
        async with limiter.aslot("k", 10_000) as result:
            await barrier.wait()
        return result.degraded

    async def main():
        barrier = asyncio.Barrier(3000)
        return await asyncio.gather(*(hold_lease(barrier) for _ in range(3000)))

    assert not any(asyncio.run(main()))
    assert (count_leases(dedicated_server), caplog.text) == (0, "")


def test_many_leases_of_one_counter_are_all_renewed(dedicated_server):
    with ExitStack() as stack:
        for _ in range(250):
            stack.enter_context(limiter.slot("k", 250, hold=1))
        time.sleep(1.5)
        assert not has_free_slot(number=250)
        assert limiter.attempts("k") == 251


class BrokenFile(io.RawIOBase):
    def read(self, size):
        raise OSError


def fail_after_first_chunk(view):
    async def transform(chunks):
        yield await anext(chunks)
        raise OSError

    async def wrapper(request):
        response = await view(request)
        response.streaming_content = transform(response.streaming_content)
        return response

    return wrapper


async def streaming_view(request):
    async def generate_rows():
        for row in "abc":
            yield row

    return StreamingHttpResponse(generate_rows())


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
@pytest.mark.parametrize(
    "build_view",
    [
        lambda limit: limit(lambda request: FileResponse(BrokenFile())),
        lambda limit: fail_after_first_chunk(limit(streaming_view)),
    ],
)
def test_asgi_failure_outside_the_stream_releases_its_lease(configure, server, route, build_view):
    route(path("", build_view(ratelimit(concurrent=1))))
    with pytest.raises(OSError) as error_info:  # noqa: PT011
        disconnect_asgi_client("/", chunk_count=9)
    assert server.count_calls("zadd")
    wait_until(lambda: count_leases(server) == 0, 3)
    assert error_info.traceback  # it still references the response


def test_cancelled_timer_does_not_keep_a_lease(configure, server):
    async def export(has_started):
        async with limiter.aslot("k", 1), asyncio.timeout(60):
            has_started.set()
            await asyncio.sleep(50)

    async def main():
        asyncio.get_running_loop().call_later(40, print)  # keeps later timers in the loop's heap
        task = asyncio.create_task(export(has_started := asyncio.Event()))
        await has_started.wait()
        task.cancel()
        await asyncio.wait([task])
        return count_leases(server)

    assert asyncio.run(main()) == 0
