"""Common patterns of DRF throttle subclasses, on DRF's base classes and on this package's."""

from unittest.mock import patch

import pytest
from django.core.cache import cache
from django.core.management import call_command
from django.urls import path
from rest_framework import throttling
from rest_framework.response import Response
from rest_framework.views import APIView

from django_ratelimiter.contrib import drf
from tests.helpers import get_status_codes, run_command

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("configure")]
parametrize_base_modules = pytest.mark.parametrize(
    "module", [throttling, drf], ids=["rest_framework", "django_ratelimiter"]
)


@pytest.fixture
def serve_throttles(route):
    def serve_throttles(*throttles, **attributes):
        attributes |= {"throttle_classes": throttles, "get": lambda self, request: Response()}
        route(path("", type("SampleView", (APIView,), attributes).as_view()))
        call_command("check", "--tag", "urls", "--tag", "caches")
        run_command("rules")

    cache.clear()
    return serve_throttles


@parametrize_base_modules
def test_custom_allow_request_can_keep_its_own_history(serve_throttles, client, module):
    class CustomThrottle(module.AnonRateThrottle):
        rate = "2/min"

        def allow_request(self, request, view):
            self.key = self.get_cache_key(request, view)
            self.history, self.now = self.cache.get(self.key, []), self.timer()
            if len(self.history) >= self.num_requests:
                return self.throttle_failure()
            return self.throttle_success()

    serve_throttles(CustomThrottle)
    assert get_status_codes(client.get, 3, "/") == [200, 200, 429]
    assert client.get("/")["Retry-After"] == "60"


@parametrize_base_modules
@pytest.mark.parametrize("ip_address", ["8.8.8.8", "9.9.9.9"])
def test_subclass_can_build_headers_from_history_and_now(
    serve_throttles, configure, client, module, ip_address
):
    class CustomThrottle(module.AnonRateThrottle):
        rate = "2/min"

        def allow_request(self, request, view):
            allowed = super().allow_request(request, view)
            window_end = self.history[-1] + self.duration if self.history else self.now
            view.headers["Quota"] = f"{len(self.history)} {round(window_end - self.now)}"
            return allowed

    configure(ip_whitelist=["9.9.9.9"])
    serve_throttles(CustomThrottle)
    quota_headers = [client.get("/", REMOTE_ADDR=ip_address)["Quota"] for _ in range(3)]
    is_exempt = module is drf and ip_address == "9.9.9.9"
    assert quota_headers == (["0 0"] * 3 if is_exempt else ["1 60", "2 60", "2 60"])


@parametrize_base_modules
def test_throttle_rates_can_be_property(serve_throttles, client, module):
    class CustomThrottle(module.ScopedRateThrottle):
        @property
        def THROTTLE_RATES(self):
            return {"x": "1/min"}

    serve_throttles(CustomThrottle, throttle_scope="x")
    assert get_status_codes(client.get, 2, "/") == [200, 429]


@parametrize_base_modules
def test_subclass_can_enforce_list_of_rates(serve_throttles, client, module):
    class CustomThrottle(module.AnonRateThrottle):
        THROTTLE_RATES = {"anon": ["5/min", "2/day"]}

        def __init__(self):
            self.rates = self.get_rate()

        def get_cache_key(self, request, view):
            return super().get_cache_key(request, view) + self.rate

        def allow_request(self, request, view):
            for rate in self.rates:
                self.rate = rate
                self.num_requests, self.duration = self.parse_rate(self.rate)
                if not super().allow_request(request, view):
                    return False
            return True

    serve_throttles(CustomThrottle)
    assert get_status_codes(client.get, 3, "/") == [200, 200, 429]
    assert client.get("/")["Retry-After"] == "86400"


@parametrize_base_modules
def test_allow_request_can_override_num_requests(serve_throttles, client, module):
    class PlanThrottle(module.AnonRateThrottle):
        scope, rate = "plan", "1/min"

        def allow_request(self, request, view):
            self.num_requests = 3
            return super().allow_request(request, view)

    serve_throttles(type("Plain", (module.UserRateThrottle,), {"rate": "9/min"}), PlanThrottle)
    assert get_status_codes(client.get, 4, "/") == [200, 200, 200, 429]


def test_three_throttles_use_one_round_trip(serve_throttles, client, server):
    bases = drf.AnonRateThrottle, drf.UserRateThrottle, drf.ScopedRateThrottle
    rates = {"THROTTLE_RATES": {"anon": "9/min", "user": "9/hour", "x": "3/day"}}
    serve_throttles(*(type("CustomThrottle", (base,), rates) for base in bases), throttle_scope="x")
    client.get("/")
    initial_round_trips = server.count_round_trips()
    assert get_status_codes(client.get, 3, "/") == [200, 200, 429]
    assert server.count_round_trips() - initial_round_trips == 3


@parametrize_base_modules
def test_later_throttle_keeps_its_own_key_and_state(serve_throttles, client, module):
    failures = []

    class CustomThrottle(module.AnonRateThrottle):
        scope, rate = "own", "1/min"

        def get_cache_key(self, request, view):
            self.path = request.path
            return super().get_cache_key(request, view)

        def throttle_failure(self):
            failures.append((self.key, self.path))
            return False

    serve_throttles(type("First", (module.AnonRateThrottle,), {"rate": "9/min"}), CustomThrottle)
    assert get_status_codes(client.get, 2, "/") == [200, 429]
    # DRF's own key text differs between its releases, so only its scope is asserted.
    [(key, request_path)] = failures
    assert request_path == "/"
    assert key == "throttle_own_127.0.0.1" if module is drf else "own" in key


@parametrize_base_modules
def test_throttle_skipped_by_view_consumes_no_permits(serve_throttles, client, module):
    def check_throttles(self, request):
        for throttle in self.get_throttles()[: int(request.GET["throttle_count"])]:
            if not throttle.allow_request(request, self):
                self.throttled(request, throttle.wait())

    throttle_attributes = [
        {"scope": "lenient", "rate": "9/min"},
        {"scope": "strict", "rate": "1/min"},
    ]
    throttles = [
        type("CustomThrottle", (module.AnonRateThrottle,), attributes)
        for attributes in throttle_attributes
    ]
    serve_throttles(*throttles, check_throttles=check_throttles)
    status_codes = [
        client.get("/", {"throttle_count": count}).status_code for count in (1, 1, 2, 2)
    ]
    assert status_codes == [200, 200, 200, 429]


class DailyThrottle(drf.AnonRateThrottle):
    rate = "3/day"


def build_permission(create_throttle):
    """Return a permission class that calls a throttle of its own, and ignores the result."""

    def has_permission(self, request, view):
        create_throttle().allow_request(request, view)
        return True

    return type("Permission", (), {"has_permission": has_permission})


def test_throttle_of_a_permission_class_does_not_affect_view_throttles(serve_throttles, client):
    captcha_throttle = type("Captcha", (drf.AnonRateThrottle,), {"rate": "1/d", "scope": "captcha"})
    serve_throttles(DailyThrottle, permission_classes=[build_permission(captcha_throttle)])
    assert get_status_codes(client.get, 5, "/") == [200, 200, 200, 429, 429]


def test_modified_instance_does_not_affect_other_views(route, client, clock):
    def create_throttle():
        throttle = DailyThrottle()
        throttle.num_requests, throttle.duration = throttle.parse_rate("3/s")
        return throttle

    permission = build_permission(create_throttle)
    route(
        path(
            "a", APIView.as_view(throttle_classes=[DailyThrottle], permission_classes=[permission])
        ),
        path("b", APIView.as_view(throttle_classes=[DailyThrottle])),
    )
    status_codes = []
    for url in "/a", "/b", "/a", "/b":
        status_codes.append(client.options(url).status_code)
        clock.advance(2)
    assert status_codes == [200, 200, 200, 429]


@pytest.mark.parametrize("scope", [{"GET": "reads"}, ["reads"]])
def test_throttle_scope_may_be_unhashable(serve_throttles, client, scope):
    serve_throttles(DailyThrottle, throttle_scope=scope)
    assert get_status_codes(client.get, 4, "/") == [200, 200, 200, 429]


def test_patches_apply_only_while_they_are_active(serve_throttles, client):
    strict_throttle = type("Strict", (drf.AnonRateThrottle,), {"rate": "1/m"})
    serve_throttles(DailyThrottle)
    with patch.object(APIView, "get_throttles", lambda self: [DailyThrottle(), strict_throttle()]):
        assert client.get("/").status_code == 200
    assert get_status_codes(client.get, 3, "/") == [200, 200, 429]
    with patch.object(DailyThrottle, "rate", "4/day"):
        assert get_status_codes(client.get, 2, "/") == [200, 429]


def test_rate_may_be_a_number_and_seconds(serve_throttles, client):
    serve_throttles(type("Pair", (drf.AnonRateThrottle,), {"rate": (2, 60)}))
    assert get_status_codes(client.get, 3, "/") == [200, 200, 429]
