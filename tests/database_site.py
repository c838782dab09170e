"""The views that the web servers of the database tests serve. The `Client` header is each key."""

import asyncio
import os
from pathlib import Path

from django.contrib import admin
from django.contrib.auth.models import Group
from django.db import transaction
from django.dispatch import receiver
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path

from django_ratelimiter import ratelimit, signals

KEY = "client:{header.Client}"
RATES = {
    "fixed": {"rate": "100/d"},
    "aligned": {"rate": "100/520w", "algorithm": "aligned"},
    "sliding": {"rate": "100/d", "algorithm": "sliding"},
    "token_bucket": {"rate": "100/30d", "algorithm": "token_bucket"},
    "month": {"rate": "100/month"},
}

tokens = ratelimit(
    "5000000/month",
    key=KEY,
    group="tokens",
    store="database",
    cost=1000,
    final_cost=lambda request: request.tokens_used,
)
burst = ratelimit("100000/s", key=KEY, group="burst")
jobs = ratelimit("600/month", key=KEY, group="jobs", store="database", cost=10)
overage = ratelimit(
    "100/month", key=KEY, group="overage", store="database", soft=True, thresholds=[0.8, 1.0]
)
first = ratelimit("100/d", key="first:{header.Client}", group="first")
second = ratelimit("100/d", key="second:{header.Client}", group="second")


@receiver(signals.threshold_reached)
def append_mail(threshold, result, **kwargs):
    with Path(os.environ["MAIL_FILE"]).open("a") as file:
        file.write(f"{threshold} {result.used}\n")


def return_ok(request):
    return HttpResponse("ok")


@transaction.non_atomic_requests
async def areturn_ok(request):
    return HttpResponse("ok")


def write_and_fail(request):
    Group.objects.create(name=os.urandom(8).hex())
    raise RuntimeError("The view failed.")


@tokens
@burst
def use_seven_tokens(request):
    request.tokens_used = 7
    return HttpResponse("ok")


@transaction.non_atomic_requests
@tokens
async def stream_tokens(request):
    """Wait for `delay` seconds, send `count` tokens, and then stall."""

    async def generate_tokens():
        for _ in range(int(request.GET["count"])):
            request.tokens_used += 1
            yield b"x"
        await asyncio.sleep(30)

    request.tokens_used = 0
    await asyncio.sleep(float(request.GET.get("delay", 0)))
    return StreamingHttpResponse(generate_tokens())


@jobs
def start_job(request):
    return HttpResponse(jobs.get_receipt(request))


urlpatterns = [
    path("admin/", admin.site.urls),
    path("failing/", ratelimit("100/d", key=KEY, group="failing")(write_and_fail)),
    path("forward/", first(second(return_ok))),
    path("backward/", second(first(return_ok))),
    path("tokens/", use_seven_tokens),
    path("stream/", stream_tokens),
    path("job/", start_job),
    path("overage/", overage(return_ok)),
    path("redis-quota/", ratelimit("150/month", key=KEY, group="moved")(return_ok)),
    path(
        "moved-quota/", ratelimit("150/month", key=KEY, group="moved", store="database")(return_ok)
    ),
]
for name, options in RATES.items():
    limit = ratelimit(key=KEY, group=name, **options)
    urlpatterns += [path(f"{name}/", limit(return_ok)), path(f"async/{name}/", limit(areturn_ok))]
