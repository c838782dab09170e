"""A minimal view for each rate-limiting library, keyed by IP address, with default options."""

import socket
from functools import partial
from itertools import count

import hiredis
import limits
import throttled
import throttled.asyncio
from django.http import HttpResponse
from django_ratelimit.decorators import ratelimit as django_ratelimit
from django_ratelimit.exceptions import Ratelimited
from django_smart_ratelimit import rate_limit as smart_rate_limit
from limits.aio.strategies import FixedWindowRateLimiter as AsyncFixedWindow
from limits.strategies import FixedWindowRateLimiter
from rest_framework import throttling
from rest_framework.response import Response
from rest_framework.views import APIView

from benchmarks.harness import async_ok_view, ok_view
from django_ratelimiter import ratelimit
from django_ratelimiter.contrib import drf

UNITS = {"m": "minute", "h": "hour", "d": "day"}
_group_names = (f"g{number}" for number in count())


def build_rejection():
    return HttpResponse("no", status=429)


def build_django_ratelimiter_view(server, rates, view=ok_view, **options):
    for limit, unit in rates:
        view = ratelimit(f"{limit}/{unit}", **options)(view)
    return view


def build_django_ratelimit_view(server, rates):
    limited_view = ok_view
    for limit, unit in rates:
        limited_view = django_ratelimit(next(_group_names), "ip", f"{limit}/{unit}")(limited_view)

    def view(request):
        try:
            return limited_view(request)
        except Ratelimited:
            return build_rejection()

    return view


def build_smart_ratelimit_view(server, rates, view=ok_view):
    for limit, unit in rates:
        key = lambda request, *_, group=next(_group_names): group + request.META["REMOTE_ADDR"]  # noqa: E731, B008
        view = smart_rate_limit(key=key, rate=f"{limit}/{unit}")(view)
    return view


def build_simple_throttle_view(server, rates):
    class Throttle(throttling.SimpleRateThrottle):
        def get_cache_key(self, request, view):
            return self.scope + self.get_ident(request)

    options = [{"rate": f"{limit}/{unit}", "scope": next(_group_names)} for limit, unit in rates]
    throttles = [type("Throttle", (Throttle,), attributes) for attributes in options]
    return _build_checked_view(
        [lambda request, cls=cls: cls().allow_request(request, None) for cls in throttles]
    )


def build_anon_throttle_view(module, server, rates):
    """Build a DRF view with one `module.AnonRateThrottle` for each item of `rates`."""
    options = [{"rate": f"{limit}/{unit}", "scope": next(_group_names)} for limit, unit in rates]
    return _build_api_view(
        [type("Throttle", (module.AnonRateThrottle,), attributes) for attributes in options]
    )


def build_limits_view(server, rates):
    hit = FixedWindowRateLimiter(limits.storage.RedisStorage(server.url)).hit
    items = [limits.parse(f"{limit}/{UNITS[unit]}") for limit, unit in rates]
    return _build_checked_view(
        [lambda request, item=item: hit(item, request.META["REMOTE_ADDR"]) for item in items]
    )


def build_throttled_view(server, rates):
    limiters = [_create_throttled_limiter(throttled, server, *rate) for rate in rates]
    return _build_checked_view(
        [
            lambda request, limiter=limiter: not limiter.limit(request.META["REMOTE_ADDR"]).limited
            for limiter in limiters
        ]
    )


def build_async_limits_view(server, rates):
    [(limit, unit)] = rates
    storage = limits.storage.storage_from_string(f"async+{server.url}", implementation="redispy")
    hit, item = AsyncFixedWindow(storage).hit, limits.parse(f"{limit}/{UNITS[unit]}")

    async def view(request):
        return (
            ok_view(request) if await hit(item, request.META["REMOTE_ADDR"]) else build_rejection()
        )

    return view


def build_async_throttled_view(server, rates):
    limiter = _create_throttled_limiter(throttled.asyncio, server, *rates[0])

    async def view(request):
        result = await limiter.limit(request.META["REMOTE_ADDR"])
        return build_rejection() if result.limited else ok_view(request)

    return view


def build_empty_script_view(server, rates, inner_view=ok_view):
    """Build a view that runs an empty Lua script over a raw socket, to measure one round trip."""
    connection = socket.create_connection(("127.0.0.1", server.port))
    command = hiredis.pack_command(("EVALSHA", server.client.script_load("return 1"), 0))

    def view(request):
        connection.sendall(command)
        connection.recv(64)
        return inner_view(request)

    return view


def build_empty_script_throttle_view(server, rates):
    """Build a DRF view whose only throttle runs the empty Lua script."""
    run_script = build_empty_script_view(server, rates, lambda request: True)
    throttle = type(
        "Throttle", (), {"allow_request": lambda self, request, view: run_script(request)}
    )
    return _build_api_view([throttle])


def _build_api_view(throttles):
    attributes = {"throttle_classes": throttles, "get": lambda self, request: Response()}
    return type("View", (APIView,), attributes).as_view()


def _create_throttled_limiter(module, server, limit, unit):
    quota = {"m": module.per_min, "h": module.per_hour, "d": module.per_day}[unit](limit)
    return module.Throttled(using="fixed_window", quota=quota, store=module.RedisStore(server.url))


def _build_checked_view(checks):
    def view(request):
        for check in checks:
            if not check(request):
                return build_rejection()
        return ok_view(request)

    return view


SYNC_BUILDERS = {
    "django_ratelimiter": build_django_ratelimiter_view,
    "django-ratelimit": build_django_ratelimit_view,
    "django-smart-ratelimit": build_smart_ratelimit_view,
    "DRF": build_simple_throttle_view,
    "limits": build_limits_view,
    "throttled-py": build_throttled_view,
}
ASYNC_BUILDERS = {
    "django_ratelimiter": lambda server, rates: build_django_ratelimiter_view(
        server, rates, async_ok_view
    ),
    "limits": build_async_limits_view,
    "throttled-py": build_async_throttled_view,
}
THROTTLE_BUILDERS = {
    "django_ratelimiter": partial(build_anon_throttle_view, drf),
    "DRF": partial(build_anon_throttle_view, throttling),
    "empty script": build_empty_script_throttle_view,
}
