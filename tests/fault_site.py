"""The views that the web servers of the fault tests serve.

The `Client` header is the key of every limit. A long-running view runs for as long as the file
named by the `lock_file` query parameter exists.
"""

import asyncio
import os
import threading
import time
from collections import Counter

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path

from django_ratelimiter import limiter, ratelimit

KEY = "client:{header.Client}"
MAX_RUN_SECONDS = 15
POLL_INTERVAL_SECONDS = 0.01

running_thread_counts, peak_thread_counts = Counter(), Counter()
thread_count_lock = threading.Lock()
unsettled_results = []


def get_cost(request):
    return int(request.GET.get("cost", 1))


two_slots = ratelimit(concurrent=2, key=KEY, group="two-slots")
one_short_lease = ratelimit(concurrent=1, hold="1s", key=KEY, group="one-short-lease")
two_short_leases = ratelimit(concurrent=2, hold="1s", key=KEY, group="two-short-leases")
quota = ratelimit("10000/month", key=KEY, group="quota", cost=get_cost)
banning = ratelimit("5/m", key=KEY, group="banning", ban="1h")
catalog = ratelimit("1000000/h", key=KEY, group="catalog")


def poll_lock_file(request):
    """Yield the seconds to sleep, while `lock_file` exists, for up to `MAX_RUN_SECONDS`."""
    lock_file, deadline = request.GET.get("lock_file", ""), time.monotonic() + MAX_RUN_SECONDS
    while os.path.exists(lock_file) and time.monotonic() < deadline:
        yield POLL_INTERVAL_SECONDS


def return_ok(request):
    return HttpResponse("ok")


async def areturn_ok(request):
    return HttpResponse("ok")


def stream_while_locked(request):
    """Send one chunk, and no other while `lock_file` exists."""

    def generate_chunks():
        yield b"first"
        for seconds in poll_lock_file(request):
            time.sleep(seconds)
        yield b"last"

    async def agenerate_chunks():
        yield b"first"
        for seconds in poll_lock_file(request):
            await asyncio.sleep(seconds)
        yield b"last"

    is_asgi = isinstance(request, ASGIRequest)
    return StreamingHttpResponse(agenerate_chunks() if is_asgi else generate_chunks())


async def stream_and_raise(request):
    async def generate_chunks():
        yield b"first"
        raise RuntimeError("The stream raises after its first chunk, as the test requires.")

    return StreamingHttpResponse(generate_chunks())


def block_thread(request):
    client = request.headers["Client"]
    with thread_count_lock:
        running_thread_counts[client] += 1
        peak_thread_counts[client] = max(peak_thread_counts[client], running_thread_counts[client])
    for seconds in poll_lock_file(request):
        time.sleep(seconds)
    with thread_count_lock:
        running_thread_counts[client] -= 1
    return HttpResponse("ok")


async def await_sync_to_async(request):
    return await sync_to_async(block_thread)(request)


async def await_to_thread(request):
    return await asyncio.to_thread(block_thread, request)


async def get_thread_counts(request):
    client = request.headers["Client"]
    return JsonResponse(
        {"running": running_thread_counts[client], "peak": peak_thread_counts[client]}
    )


def get_process_id(request):
    return JsonResponse({"pid": os.getpid()})


charge_quota = quota(return_ok)


def report_quota_decision(request):
    status_code, result = charge_quota(request).status_code, request.ratelimit
    return JsonResponse(
        {"status_code": status_code, "remaining": result.remaining, "degraded": result.degraded}
    )


def charge_estimate(request):
    result = limiter.hit(f"client:{request.headers['Client']}", "100000/d", cost=get_cost(request))
    unsettled_results.append(result)
    return JsonResponse({"allowed": result.allowed, "degraded": result.degraded})


def settle_estimates(request):
    settled_count = sum(limiter.settle(result, get_cost(request)) for result in unsettled_results)
    return JsonResponse({"settled_count": settled_count})


urlpatterns = [
    path("rule/stream", stream_while_locked),
    path("rule/failing-stream", stream_and_raise),
    path("rule/sync-view", block_thread),
    path("rule/sync-to-async", await_sync_to_async),
    path("rule/to-thread", await_to_thread),
    path("decorator/stream", two_slots(stream_while_locked)),
    path("decorator/failing-stream", two_slots(stream_and_raise)),
    path("decorator/sync-to-async", two_slots(await_sync_to_async)),
    path("decorator/to-thread", two_slots(await_to_thread)),
    path("one-short-lease", one_short_lease(stream_while_locked)),
    path("two-short-leases", two_short_leases(stream_while_locked)),
    path("banning", banning(return_ok)),
    path("async-banning", banning(areturn_ok)),
    path("catalog", catalog(return_ok)),
    path("quota", report_quota_decision),
    path("estimate", charge_estimate),
    path("settle", settle_estimates),
    path("thread-counts", get_thread_counts),
    path("pid", get_process_id),
]
