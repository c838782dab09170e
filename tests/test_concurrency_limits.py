"""Concurrency limits and blocking `acquire`, using the examples in docs/quotas.md."""

import asyncio
import multiprocessing
import os
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import django
import pytest
import redis
from django.conf import settings
from django.http import HttpResponse, StreamingHttpResponse
from django.template import engines
from django.template.response import SimpleTemplateResponse
from django.test import RequestFactory
from django.urls import path
from rest_framework.decorators import api_view
from rest_framework.exceptions import ValidationError

from django_ratelimiter import LimitException, conf, limiter, ratelimit
from django_ratelimiter.core.result import get_decisions
from tests.helpers import (
    build_redis_alias,
    disconnect_asgi_client,
    get_status_codes,
    ok_view,
    run_concurrently,
    run_doc_examples,
)

pytestmark = pytest.mark.django_db  # response.close() accesses the database connections
SPAWN = multiprocessing.get_context("spawn")


def load_export_examples(csv_rows=lambda user: iter("abc")):
    return run_doc_examples("docs/quotas.md", "Requests at once", csv_rows=csv_rows)


def build_anonymous_request():
    request = RequestFactory().get("/")
    request.user = SimpleNamespace(is_authenticated=False)
    return request


def init_worker_process(url):
    django.setup()
    settings.CACHES["limiter"] = build_redis_alias(url)
    settings.LIMITER = {"on_outage": "deny", "timeout": 5}
    conf.reset_runtime()


def run_exports(url, barrier):
    init_worker_process(url)
    gauge, concurrency_samples = redis.Redis.from_url(url), []

    def csv_rows(user):
        concurrency_samples.append(gauge.incr("running"))
        yield "row"
        gauge.decr("running")

    def send_requests():
        for _ in range(100):
            response = view(build_anonymous_request())
            list(response)
            response.close()

    view = load_export_examples(csv_rows)["export"]
    barrier.wait()
    run_concurrently(send_requests, 8)
    return concurrency_samples


def exit_holding_lease(url):
    init_worker_process(url)
    load_export_examples(lambda user: os.kill(os.getpid(), 9))["export"](build_anonymous_request())


def send_mail(url, barrier):
    init_worker_process(url)
    provider = SimpleNamespace(send=lambda message: None)
    namespace = run_doc_examples("docs/outgoing.md", "Waiting for a limit", provider=provider)
    acquired_at_ms = []

    def acquire(*args, **options):
        result = limiter.acquire(*args, **options)
        start, _ = get_decisions(result)
        acquired_at_ms.append(start.statuses[0].acquired_at_us // 1000 + start.delay_ms)
        return result

    namespace["limiter"] = SimpleNamespace(acquire=acquire)
    barrier.wait()
    for _ in range(15):
        namespace["send_mail"]("hello")
    return acquired_at_ms


def run_in_four_processes(worker_function, server):
    with SPAWN.Manager() as manager, SPAWN.Pool(4) as pool:
        worker_results = pool.starmap(worker_function, [(server.url, manager.Barrier(4))] * 4, 1)
    return sorted(value for worker_result in worker_results for value in worker_result)


def test_concurrency_limit_holds_across_processes_and_threads(server):
    concurrency_samples = run_in_four_processes(run_exports, server)
    assert max(concurrency_samples) == 2
    assert len(concurrency_samples) > 10


def test_lease_of_killed_worker_expires_after_hold(configure, server, clock):
    for _ in range(2):
        (worker := SPAWN.Process(target=exit_holding_lease, args=[server.url])).start()
        worker.join()
        assert worker.exitcode == -9
    clock.advance(time.time() - clock())  # the workers used the system clock
    view = load_export_examples()["export"]
    assert (
        view(build_anonymous_request()).status_code,
        view(build_anonymous_request())["Retry-After"],
    ) == (429, "1")
    clock.advance(600)
    assert view(build_anonymous_request()).status_code == 200


def test_streaming_response_holds_lease_until_consumed_or_closed(any_store, route, client):
    route(path("", load_export_examples()["export"]))
    first, second = client.get("/"), client.get("/")
    assert client.get("/").status_code == 429
    assert first.getvalue() == b"abc"
    third = client.get("/")
    assert [third.status_code, client.get("/").status_code] == [200, 429]
    second.close()
    second.close()
    assert get_status_codes(client.get, 2, "/") == [200, 429]


@pytest.mark.parametrize("chunk_count", [0, 1])
def test_client_disconnect_releases_lease(any_store, route, chunk_count):
    async def stream_rows():
        yield "row"
        await asyncio.Event().wait()

    @ratelimit(concurrent=1)
    async def view(request):
        calls.append(request)
        return StreamingHttpResponse(stream_rows()) if chunk_count else await asyncio.Event().wait()

    calls = []
    route(path("", view))
    for call_count in 1, 2, 3:
        disconnect_asgi_client(
            "/", chunk_count, is_ready=lambda call_count=call_count: len(calls) == call_count
        )
    assert len(calls) == 3


def failing_view(request):
    raise ValidationError


def template_response_view(request):
    return SimpleTemplateResponse(engines["django"].from_string("ok"))


@pytest.mark.parametrize(
    ("build_view", "expected_status"),
    [
        (lambda limit: limit(ok_view), 200),
        (lambda limit: limit(template_response_view), 200),
        (lambda limit: limit(failing_view), 500),
        (lambda limit: api_view()(limit(failing_view)), 400),
        (lambda limit: limit(api_view()(failing_view)), 400),
    ],
)
def test_lease_is_released_after_response_or_exception(
    any_store, route, client, build_view, expected_status
):
    route(path("", build_view(ratelimit(concurrent=1))))
    client.raise_request_exception = False
    assert get_status_codes(client.get, 3, "/") == [expected_status] * 3


def test_leases_and_rate_permits_are_acquired_atomically(any_store, rf):
    rate_limit = ratelimit("2/h", key="*", group="rate")

    @rate_limit
    @ratelimit(concurrent=1, group="slots")
    def view(request):
        return HttpResponse(str(view(rf.get("/")).status_code))

    assert [view(rf.get("/")).text for _ in range(2)] == ["429", "429"]
    assert view(rf.get("/")).status_code == 429
    assert rate_limit.usage(rf.get("/"))[0].used == 2
    assert ratelimit(concurrent=1, group="slots").usage(rf.get("/"))[0].used == 0


def test_slot_context_manager_limits_concurrent_tasks(any_store):
    async def hold_two_leases():
        async with limiter.aslot("export:1", 2, hold="10m"), limiter.aslot("export:1", 2, hold=600):
            with pytest.raises(LimitException):
                await asyncio.to_thread(task, 1)

    task = load_export_examples()["export_task"]
    asyncio.run(hold_two_leases())
    assert [task(1) for _ in range(3)] == [["a", "b", "c"]] * 3


def test_releasing_expired_lease_does_not_release_another_lease(configure, clock):
    with ExitStack() as stack:
        with limiter.slot("k", 1, hold=60) as result:
            limiter.engine.leases.stop_renewal(*get_decisions(result))
            clock.advance(60)
            stack.enter_context(limiter.slot("k", 1, hold=60))
        with pytest.raises(LimitException):
            stack.enter_context(limiter.slot("k", 1, hold=60))


def test_acquire_paces_four_workers_to_ten_per_second(server):
    """The workers sleep in real time. Acquisition timestamps come from Redis's clock."""
    initial_script_calls = server.count_calls("evalsha")
    acquired_at_ms = run_in_four_processes(send_mail, server)
    assert all(
        later - earlier >= 1000
        for earlier, later in zip(acquired_at_ms, acquired_at_ms[10:], strict=False)
    )
    assert (len(acquired_at_ms) - 10) / (acquired_at_ms[-10] - acquired_at_ms[0]) * 1000 >= 9.7
    assert server.count_calls("evalsha") - initial_script_calls < 5 * len(acquired_at_ms)


def test_acquire_sleeps_exact_delay_or_rejects_without_sleeping(configure, clock):
    started_at = clock()
    assert limiter.acquire("k", "1/10s", algorithm="sliding")
    clock.advance(0.123)
    assert not limiter.acquire("k", "1/10s", algorithm="sliding", timeout=9)
    assert not limiter.acquire("k", "1/10s", algorithm="sliding", cost=2)
    assert clock() == started_at + 0.123
    assert asyncio.run(limiter.aacquire("k", "1/10s", algorithm="sliding", timeout=10))
    assert clock() == started_at + 10


def test_acquire_succeeds_on_every_store(any_store):
    results = [limiter.acquire("k", "50/s", algorithm="token_bucket", burst=1) for _ in range(3)]
    assert [(result.allowed, result.degraded) for result in results] == [(True, False)] * 3


def test_client_disconnect_during_sync_view_releases_lease(configure, route):
    def slow_view(request):
        entered.set()
        assert disconnected.wait(10)
        time.sleep(0.05)  # let the event loop cancel the request
        return template_response_view(request)

    def disconnect_if_entered():
        if entered.is_set():
            disconnected.set()
        return disconnected.is_set()

    entered, disconnected = threading.Event(), threading.Event()
    route(path("", ratelimit(concurrent=1, key="*", group="g")(slow_view)))
    disconnect_asgi_client("/", 0, is_ready=disconnect_if_entered)
    assert limiter.attempts("*", group="g") == 0


def test_task_cancelled_while_awaiting_redis_holds_no_lease(configure, server):
    async def hold_lease():
        async with limiter.aslot("k", 1):
            await asyncio.Event().wait()

    async def main():
        await limiter.ahit("connects", "1/s")
        task = asyncio.create_task(hold_lease())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return await limiter.aattempts("k")

    assert asyncio.run(main()) == 0
