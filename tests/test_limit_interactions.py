"""Limits that meet in one request or one group, and arguments at the edges of the API."""

import pickle
import pickletools

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.urls import path
from rest_framework.response import Response
from rest_framework.views import APIView

from django_ratelimiter import limiter, ratelimit
from django_ratelimiter.contrib.drf import AnonRateThrottle
from tests.helpers import create_bounded_limiter, get_status_codes, ok_view

pytestmark = pytest.mark.usefixtures("configure")


def test_dry_run_rule_affects_neither_result_nor_retry_after(configure, route, client):
    configure(rules=[{"rate": "1/d", "block": False}])
    route(path("", ratelimit("2/m")(ok_view)))
    responses = [client.get("/") for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert [response.wsgi_request.ratelimit.allowed for response in responses] == [
        True,
        True,
        False,
    ]
    assert [response.wsgi_request.limited for response in responses] == [False, True, True]
    assert (responses[2]["Retry-After"], responses[2].json()["retry_after"]) == ("60", 60)


def test_usage_reports_a_ban_only_once_it_has_started(any_store, rf):
    limit = ratelimit("2/h", ban="1d", group="calls")
    view, request = limit(ok_view), rf.get("/")
    assert get_status_codes(view, 2, request) == [200, 200]
    window_end = request.ratelimit.reset_at
    assert limit.usage(request)[0].reset_at == pytest.approx(window_end, abs=1)
    assert view(request).status_code == 429
    assert limit.usage(request)[0].retry_after == pytest.approx(86_400, abs=1)


def test_second_check_keeps_the_limited_flag_of_the_first(rf):
    request = rf.get("/")
    ratelimit("0/m", group="trial", block=False).check(request)
    assert ratelimit("5/m", group="forms").check(request).remaining == 4
    assert (request.limited, request.ratelimit.remaining) == (True, 4)


def test_limited_view_keeps_the_limited_flag_of_an_earlier_check(rf):
    request = rf.get("/")
    ratelimit("0/m", group="trial", block=False).check(request)
    assert ratelimit("5/m")(ok_view)(request).status_code == 200
    assert request.limited


@pytest.mark.usefixtures("optional_middleware")
def test_check_in_a_throttled_view_appears_in_the_headers(route, client):
    invites = ratelimit("2/h", group="invites")

    class InviteView(APIView):
        authentication_classes = ()
        throttle_classes = (type("Throttle", (AnonRateThrottle,), {"rate": "9/min"}),)

        def get(self, request):
            invites.check(request)
            return Response()

    route(path("", InviteView.as_view()))
    response = client.get("/")
    assert response["RateLimit-Policy"] == '"9/1m";q=9;w=60, "2/1h";q=2;w=3600'
    assert response["RateLimit"] == '"2/1h";r=1;t=3600'


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("key", ["ip", "{q}"])
def test_ban_applies_in_either_order_within_a_group(rf, order, key):
    outer, inner = [ratelimit("1/m", key=key, group="g", ban=ban) for ban in (None, "1h")][::order]
    view = outer(inner(ok_view))
    assert view(rf.get("/?q=a")).status_code == 200
    assert view(rf.get("/?q=a"))["Retry-After"] == "3600"


@pytest.mark.parametrize("method_name", ["hit", "attempt", "check", "peek", "acquire"])
def test_direct_calls_accept_rate_as_a_keyword(method_name):
    assert getattr(limiter, method_name)("k", rate="5/m")


def test_exception_object_that_a_method_returns_is_not_raised(rf):
    class Validator:
        @ratelimit("9/m")
        def find_error(self, request):
            return error

    error = ValueError("returned")
    assert Validator().find_error(rf.get("/")) is error


def test_burst_applies_only_to_the_shortest_period(clock):
    def count_allowed_hits():
        options = {"algorithm": "token_bucket", "burst": 10}
        return sum(limiter.attempt("k", "10000/d; 100/s", **options) for _ in range(15))

    assert count_allowed_hits() == 10
    clock.advance(1)
    assert count_allowed_hits() == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrent": []}, "`concurrent` must be an integer"),
        ({"concurrent": 2, "hold": []}, "not a duration"),
        ({"rate": []}, "not a rate"),
        ({"rate": ["1/m", "5/d"]}, "not a rate"),
        ({"rate": {}}, "not a rate"),
        ({"rate": "1/m", "ban": [[]]}, "not a duration"),
        ({"rate": "1/m", "algorithm": "token_bucket", "burst": [1]}, "`burst` must be"),
        ({"rate": "1/m", "on_outage": []}, "outage policy"),
    ],
)
def test_unhashable_option_is_a_configuration_error(options, message):
    with pytest.raises(ImproperlyConfigured, match=message):
        ratelimit(**options)


def test_unhashable_argument_of_a_direct_call_is_a_configuration_error():
    with pytest.raises(ImproperlyConfigured, match="not a rate"):
        limiter.hit("k", [])
    with pytest.raises(ImproperlyConfigured, match="`number` must be"), limiter.slot("k", []):
        pass


def test_pickled_result_names_no_internal_class():
    payload = pickle.dumps(limiter.hit("k", "5/m"))
    strings = [argument for _, argument, _ in pickletools.genops(payload) if type(argument) is str]
    assert strings == ["django_ratelimiter.core.result", "Result", "direct call", "rate_limited"]


def test_prepared_batches_are_bounded_and_keep_the_active_ones(server):
    bounded_limiter = create_bounded_limiter(server.client, 50)
    for index in range(500):
        bounded_limiter.hit(f"k{index}", "9/m")
        assert bounded_limiter.hit("active", "999/m").used == index + 1
    assert 0 < bounded_limiter.engine.batches.count_entries() <= 20


def test_prepared_batch_follows_the_window_and_the_overrides(route, client, clock):
    route(path("", ratelimit("1/m", algorithm="aligned", group="g")(ok_view)))
    assert get_status_codes(client.get, 2, "/") == [200, 429]
    clock.advance(60)
    assert get_status_codes(client.get, 2, "/") == [200, 429]
    control = limiter.override("g", "2/m")
    assert client.get("/")["RateLimit-Policy"] == '"2/1m";q=2;w=60'
    limiter.lift(control)
    assert client.get("/")["RateLimit-Policy"] == '"1/1m";q=1;w=60'


def test_dry_run_resets_a_counter_that_it_shares(configure, route, client):
    options = {"key": "{name}", "group": "shared"}
    dry_run = ratelimit("1/m", block=False, reset_if=lambda request, response: True, **options)
    route(path("", ratelimit("1/m", **options)(dry_run(ok_view))))
    assert get_status_codes(client.get, 3, "/?name=alice") == [200, 200, 200]
