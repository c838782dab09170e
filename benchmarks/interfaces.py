"""Latency of each interface and algorithm, and of calls that must not scale with the key count."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, cycle
from types import SimpleNamespace
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django.http import HttpResponse
from django.test import RequestFactory, override_settings
from django.utils.decorators import method_decorator
from django.views import View
from ninja import NinjaAPI
from rest_framework.response import Response
from rest_framework.views import APIView

from benchmarks.harness import (
    CLIENT_COUNT,
    HIGH_LIMIT,
    async_ok_view,
    generate_ip_addresses,
    ok_view,
    print_table,
    run_interleaved,
)
from django_ratelimiter import limiter, ratelimit
from django_ratelimiter.contrib.drf import AnonRateThrottle
from django_ratelimiter.middleware import RateLimitMiddleware

RATE = f"{HIGH_LIMIT}/h"
_unique_ids = count()


def skip_limit(view):
    return view


def build_direct_call_view(limit):
    def view(request):
        if limit is not skip_limit:
            limiter.hit(request.META["REMOTE_ADDR"], RATE)
        return HttpResponse("ok")

    return view


def build_view_class():
    return type(
        f"View{next(_unique_ids)}", (View,), {"get": lambda self, request: ok_view(request)}
    )


def build_api_class(**attributes):
    attributes.setdefault("get", lambda self, request: Response())
    return type(f"View{next(_unique_ids)}", (APIView,), attributes)


def build_throttled_view(limit):
    throttles = [] if limit is skip_limit else [type("T", (AnonRateThrottle,), {"rate": RATE})]
    return build_api_class(throttle_classes=throttles).as_view()


def build_ninja_view(limit):
    api = NinjaAPI(urls_namespace=f"api{next(_unique_ids)}", docs_url=None, openapi_url=None)
    api.get("/x")(limit(lambda request: {}))
    return api.urls[0][0].callback


def build_middleware(limit):
    def get_response(request):
        return handler.process_view(request, ok_view, (), {}) or ok_view(request)

    handler = RateLimitMiddleware(get_response)
    return ok_view if limit is skip_limit else handler


def build_rules(rule_count):
    return [{"rate": RATE, "path": f"/section/{index}/"} for index in range(rule_count)]


def make_request_factory(body=None, client_count=CLIENT_COUNT):
    """Return a factory of new, unparsed requests that cycles through `client_count` IPs."""
    factory, ip_addresses = RequestFactory(), cycle(generate_ip_addresses(client_count))
    if body is None:
        return lambda: factory.get("/section/0/page", REMOTE_ADDR=next(ip_addresses))
    text = json.dumps({"mobile": "@"} | body).encode()
    return lambda: factory.post(
        "/", text.replace(b"@", next(ip_addresses).encode()), "application/json"
    )


def make_user_request_factory():
    user_ids, build_request = cycle(range(CLIENT_COUNT)), make_request_factory()

    def build_authenticated_request():
        request = build_request()
        request.user = SimpleNamespace(pk=next(user_ids), is_authenticated=True)
        return request

    return build_authenticated_request


def json_view(request):
    return HttpResponse(json.loads(request.body)["mobile"])


def build_drf_handler_view(limit):
    return build_api_class(
        post=limit(lambda self, request: Response(request.data["mobile"]))
    ).as_view()


def create_ip_blocks():
    for ip_address in generate_ip_addresses(CLIENT_COUNT + 10_000)[CLIENT_COUNT:]:
        limiter.block_ip(ip_address, "1h")


class Scenario(NamedTuple):
    """One benchmark row: how to build the limited view and its requests."""

    build_view: Callable = lambda limit: limit(ok_view)  # builds the view from a decorator
    limit_options: dict = {}  # keyword arguments of `ratelimit`
    rules: Sequence = ()
    requests: Callable = make_request_factory
    timing_options: dict = {}  # keyword arguments of `run_interleaved`
    prepare: Callable = lambda: None


LARGE_BODY = {"rows": [{"id": index, "name": f"row {index}"} for index in range(30_000)]}
FIELD_KEY_OPTIONS, SMALL_BATCH_OPTIONS = {"key": "{mobile}"}, {"batch_size": 10, "warmup_rounds": 1}
SCENARIOS = {
    "Function view": Scenario(),
    "Direct call": Scenario(build_direct_call_view),
    "Async view": Scenario(lambda limit: limit(async_ok_view)),
    "Class view": Scenario(lambda limit: limit(build_view_class()).as_view()),
    "`method_decorator`": Scenario(
        lambda limit: method_decorator(limit, "get")(build_view_class()).as_view()
    ),
    "Middleware, 1 rule": Scenario(build_middleware, rules=build_rules(1)),
    "Middleware, 200 rules": Scenario(build_middleware, rules=build_rules(200)),
    "DRF, decorator on the class": Scenario(lambda limit: limit(build_api_class()).as_view()),
    "DRF, decorator on a handler": Scenario(
        lambda limit: build_api_class(get=limit(lambda self, request: Response())).as_view()
    ),
    "DRF, throttle": Scenario(build_throttled_view),
    "Ninja": Scenario(build_ninja_view),
    "New clients": Scenario(
        requests=partial(make_request_factory, client_count=100_000),
        timing_options={"warmup_rounds": 1},
    ),
    "Key from the user": Scenario(
        limit_options={"key": "user"}, requests=make_user_request_factory
    ),
    "Key from a small JSON body": Scenario(
        lambda limit: limit(json_view),
        FIELD_KEY_OPTIONS,
        requests=partial(make_request_factory, {}),
    ),
    "Key from 1 MB of JSON": Scenario(
        lambda limit: limit(json_view),
        FIELD_KEY_OPTIONS,
        requests=partial(make_request_factory, LARGE_BODY),
        timing_options=SMALL_BATCH_OPTIONS,
    ),
    "Key from 1 MB of JSON, in a DRF handler": Scenario(
        build_drf_handler_view,
        FIELD_KEY_OPTIONS,
        requests=partial(make_request_factory, LARGE_BODY),
        timing_options=SMALL_BATCH_OPTIONS,
    ),
    "`aligned`": Scenario(limit_options={"algorithm": "aligned"}),
    "`token_bucket`": Scenario(limit_options={"algorithm": "token_bucket"}),
    "`sliding`, limit 10": Scenario(limit_options={"algorithm": "sliding", "rate": "10/s"}),
    "`sliding`, limit 100,000": Scenario(
        limit_options={"algorithm": "sliding", "rate": "100000/m"}
    ),
    "`sliding`, limit 100,000, full logs": Scenario(
        limit_options={"algorithm": "sliding", "rate": "100000/s"},
        requests=partial(make_request_factory, client_count=20),
    ),
    "Monthly quota": Scenario(limit_options={"rate": f"{HIGH_LIMIT}/month"}),
    "Monthly quota, anchored": Scenario(
        limit_options={"rate": f"{HIGH_LIMIT}/month", "anchor": ZoneInfo("Asia/Tokyo")}
    ),
    "`concurrent=10` (two round trips)": Scenario(limit_options={"rate": None, "concurrent": 10}),
    "`concurrent=10000` (two round trips)": Scenario(
        limit_options={"rate": None, "concurrent": 10_000}
    ),
    "With 10,000 controls": Scenario(prepare=create_ip_blocks),
}


def measure_scenario(scenario):
    """Return the microseconds added by `scenario` and by a limit on a function view."""
    with override_settings(LIMITER={"rules": scenario.rules}):
        scenario.prepare()
        limit = ratelimit(**{"rate": RATE} | scenario.limit_options)
        views = {
            "unlimited": scenario.build_view(skip_limit),
            "limited": scenario.build_view(limit),
        }
        views |= {"plain": ok_view, "function": ratelimit(RATE)(lambda request: ok_view(request))}
        factory_builders = dict.fromkeys(views, scenario.requests) | {
            "plain": make_request_factory,
            "function": make_request_factory,
        }
        durations_us = run_interleaved(
            views,
            {name: make_factory() for name, make_factory in factory_builders.items()},
            rounds=9,
            **scenario.timing_options,
        )
        added_us = durations_us["limited"] - durations_us["unlimited"]
        reference_us = durations_us["function"] - durations_us["plain"]
        return added_us, reference_us


def measure_operator_calls(key_count):
    for index in range(key_count):
        limiter.hit(f"key:{index}", RATE)
    calls = {"attempts": limiter.attempts, "reset": limiter.reset}
    return run_interleaved(
        calls, [f"key:{index}" for index in range(1000)], rounds=9, batch_size=100, warmup_rounds=1
    )


def main(server, arguments):
    rows = []
    for name, scenario in SCENARIOS.items():
        if re.search(arguments.only, name, re.IGNORECASE):
            server.client.flushall()
            added_us, reference_us = measure_scenario(scenario)
            rows.append([name, f"{added_us:,.1f}", f"{added_us / reference_us:.2f}x"])
    for key_count in (1000, 1_000_000) if re.search(arguments.only, "attempts reset") else ():
        server.client.flushall()
        for call_name, duration_us in measure_operator_calls(key_count).items():
            rows.append([f"`{call_name}`, among {key_count:,} keys", f"{duration_us:.1f}", ""])
    print_table(["", "µs added", "Ratio to function view"], *rows)
