import os

from asgiref.sync import sync_to_async
from config.urls import urlpatterns as example_urls
from django.urls import path
from django_ratelimit.core import is_ratelimited
from django_ratelimit.decorators import ratelimit as django_ratelimit

from benchmarks.harness import HIGH_LIMIT, async_ok_view, ok_view
from django_ratelimiter import ratelimit

RATE = f"{HIGH_LIMIT}/h"


async def threaded_check_view(request):
    """Call `is_ratelimited` in a thread, as django-ratelimit cannot decorate an async view."""
    await sync_to_async(is_ratelimited)(request, "load", key="ip", rate=RATE, increment=True)
    return ok_view(request)


view, async_view = {
    "none": (ok_view, async_ok_view),
    "django_ratelimiter": (ratelimit(RATE)(ok_view), ratelimit(RATE)(async_ok_view)),
    "django-ratelimit": (django_ratelimit(key="ip", rate=RATE)(ok_view), threaded_check_view),
}[os.environ["LIMITED_BY"]]
urlpatterns = [path("gunicorn", view), path("uvicorn", async_view), *example_urls]
