import asyncio
import inspect
from copy import copy
from functools import partial, wraps
from unittest.mock import Mock, create_autospec

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.admin import AdminSite, ModelAdmin
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse, QueryDict
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.csrf import csrf_exempt
from django.views.generic import RedirectView

from django_ratelimiter import LimitException, limiter, ratelimit
from tests.helpers import async_ok_view, get_check_ids, get_status_codes, ok_view

pytestmark = pytest.mark.usefixtures("configure", "optional_middleware")


def status_view(request):
    return HttpResponse(status=int(request.GET.get("status", 200)))


def is_error_response(request, response):
    return response.status_code >= 400


def is_success_response(request, response):
    return response.status_code < 400


def get_rate(request):
    return "2/m"


def wrap_view(view):
    """Wrap `view` in a pass-through decorator, as a third-party package would."""
    return wraps(view)(lambda *args, **kwargs: view(*args, **kwargs))


def build_view_class(is_async):
    class SyncView(View):
        def get(self, request):
            return HttpResponse()

    class AsyncView(View):
        async def get(self, request):
            return HttpResponse()

    return AsyncView if is_async else SyncView


def make_method_placement(name):
    def decorate_method(limit, cls):
        setattr(cls, name, limit(getattr(cls, name)))
        return cls.as_view()

    return decorate_method


PLACEMENTS = {
    "class": lambda limit, cls: limit(cls).as_view(),
    "as_view": lambda limit, cls: limit(cls.as_view()),
    "get": make_method_placement("get"),
    "dispatch": make_method_placement("dispatch"),
    "method_decorator get": lambda limit, cls: method_decorator(limit, "get")(cls).as_view(),
    "method_decorator dispatch": lambda limit, cls: method_decorator(limit, "dispatch")(
        cls
    ).as_view(),
    "method_decorator list": lambda limit, cls: method_decorator([limit, csrf_exempt], "get")(
        cls
    ).as_view(),
}


@pytest.mark.parametrize("view", [ok_view, async_ok_view, partial(ok_view)])
def test_function_view_is_limited_until_window_ends(client, route, clock, view):
    route(path("", ratelimit(2, 60)(view)))
    assert get_status_codes(client.get, 3, "/") == [200, 200, 429]
    clock.advance(60)
    assert client.get("/").status_code == 200


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_class_views_do_not_share_counters(client, route, placement, is_async):
    limit = ratelimit("2/m")
    classes = [type(name, (build_view_class(is_async),), {}) for name in "AB"]
    route(*(path(cls.__name__, PLACEMENTS[placement](limit, cls)) for cls in classes))
    assert (
        get_status_codes(client.get, 3, "/A")
        == get_status_codes(client.get, 3, "/B")
        == [200, 200, 429]
    )


@pytest.mark.parametrize("placement", [name for name in PLACEMENTS if name != "as_view"])
def test_subclasses_do_not_share_an_inherited_limit(client, route, placement):
    PLACEMENTS[placement](ratelimit("1/m"), base := build_view_class(False))
    route(*(path(name, type(name, (base,), {}).as_view()) for name in "AB"))
    assert (
        get_status_codes(client.get, 2, "/A") == get_status_codes(client.get, 2, "/B") == [200, 429]
    )


def test_views_from_one_factory_share_counter_only_when_grouped(client, route):
    groups = {"a": None, "b": None, "c": "both", "d": "both"}
    route(*(path(url, ratelimit("1/m", group=group)(ok_view)) for url, group in groups.items()))
    assert [client.get(f"/{url}").status_code for url in groups] == [200, 200, 200, 429]


def test_decorator_applied_during_request_enforces_limit(client, route):
    route(path("", lambda request: ratelimit("2/m")(View.as_view())(request)))
    assert get_status_codes(client.options, 3, "/") == [200, 200, 429]


def test_method_option_limits_only_matching_http_methods(client, route):
    view = ratelimit("1/m", method="get")(ratelimit("2/m", method=["UNSAFE"])(ok_view))
    route(path("", view))
    methods = "GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"
    status_codes = [client.generic(method, "/").status_code for method in methods]
    assert status_codes == [200, 429, 200, 200, 429, 200]


@pytest.mark.parametrize("middle_decorator", [lambda view: view, wrap_view])
@pytest.mark.parametrize("rates", [("5/m", "50/d"), ("5/d", "50/d"), ("50/d", "5/d")])
@pytest.mark.parametrize("group", [None, "one"])
def test_stacked_limits_enforce_strictest_rate(client, route, rates, middle_decorator, group):
    outer, inner = (ratelimit(rate, group=group) for rate in rates)
    route(path("", outer(middle_decorator(inner(ok_view)))))
    # Non-adjacent decorators acquire separately, even if the group and period share a counter.
    acquires_twice = middle_decorator is wrap_view and group and "5/m" not in rates
    if not acquires_twice:
        allowed_count = 5
    elif rates[0] == "5/d":
        allowed_count = 3
    else:
        allowed_count = 2
    status_codes = get_status_codes(client.get, 7, "/")
    assert status_codes == [200] * allowed_count + [429] * (7 - allowed_count)


@pytest.mark.parametrize("decorate_separately", [False, True])
def test_same_period_limits_through_method_decorator_count_separately(
    client, route, decorate_separately
):
    limits, cls = [ratelimit("4/m", cost=2), ratelimit("3/m")], build_view_class(False)
    for decorator in limits if decorate_separately else [limits]:
        method_decorator(decorator, "get")(cls)
    route(path("", cls.as_view()))
    assert get_status_codes(client.get, 3, "/") == [200, 200, 429]


@pytest.mark.parametrize("middle_decorator", [lambda view: view, wrap_view])
@pytest.mark.parametrize("order", [1, -1])
def test_minute_limit_rejections_do_not_consume_daily_quota(
    client, route, clock, order, middle_decorator
):
    outer, inner = [ratelimit("1/m"), ratelimit("5/d", key="*")][::order]
    route(path("", outer(middle_decorator(inner(ok_view)))))
    assert get_status_codes(client.get, 10, "/") == [200] + [429] * 9
    later_statuses = [clock.advance(60) or client.get("/").status_code for _ in range(5)]
    assert later_statuses == [200] * 4 + [429]


def test_stacked_limits_use_one_round_trip(client, route, server):
    route(path("", ratelimit("9/m")(ratelimit("9/h; 9/d", key="*", algorithm="aligned")(ok_view))))
    client.get("/")
    initial_round_trips = server.count_round_trips()
    assert client.get("/").status_code == 200
    assert server.count_round_trips() - initial_round_trips == 1


def test_decorator_between_two_limits_is_called(client, route):
    def append_marker(view):
        return wraps(view)(lambda request: HttpResponse(view(request).text + "!"))

    route(path("", ratelimit("9/m")(append_marker(ratelimit("9/h")(ok_view)))))
    assert client.get("/").text == "ok!"


@pytest.mark.parametrize("rate", [get_rate, f"{__name__}.get_rate", lambda request: [2, 60]])
def test_rate_accepts_callable_or_dotted_path(client, route, rate):
    route(path("", ratelimit(rate=rate)(ok_view)))
    assert get_status_codes(client.get, 3, "/") == [200, 200, 429]


@pytest.mark.parametrize(
    "options", [{"rate": lambda request: None}, {"rate": "0/m", "skip_if": bool}]
)
def test_skipped_limit_sets_no_result_or_headers(client, route, options):
    route(path("", ratelimit(**options)(ok_view)))
    response = client.get("/")
    assert (response.status_code, response.wsgi_request.ratelimit) == (200, None)
    assert "RateLimit" not in response


@pytest.mark.parametrize(
    ("cost", "allowed_count"), [(2, 2), (0, 4), (-9, 4), (1.5, 2), (10**30, 0)]
)
def test_callable_cost_is_rounded_up_to_at_least_one(client, route, cost, allowed_count):
    route(path("", ratelimit("4/m", cost=lambda request: cost)(ok_view)))
    status_codes = get_status_codes(client.get, 6, "/")
    assert status_codes == [200] * allowed_count + [429] * (6 - allowed_count)


def test_count_if_counts_only_matching_responses(client, route):
    route(path("", ratelimit("2/m", count_if=is_error_response)(status_view)))
    assert [client.get("/")["RateLimit"] for _ in range(3)] == ['"2/1m";r=2;t=60'] * 3
    assert get_status_codes(client.get, 3, "/?status=401") == [401, 401, 429]


def test_count_if_keeps_hit_when_view_raises(client, route):
    route(path("", ratelimit("1/m", count_if=lambda request, response: False)(status_view)))
    client.raise_request_exception = False
    assert get_status_codes(client.get, 2, "/?status=junk") == [500, 429]


def test_reset_if_clears_only_its_own_counters(client, route):
    limits = ratelimit("2/m", key="{u}", reset_if=is_success_response), ratelimit("5/m", key="{u}")
    route(path("", limits[0](limits[1](status_view))))
    view_statuses = 401, 200, 401, 200, 200, 200
    status_codes = [client.get(f"/?u=a&status={status}").status_code for status in view_statuses]
    assert status_codes == [*view_statuses[:5], 429]


@pytest.mark.parametrize("key", ["ip", "{missing}", "*", lambda request: "127.0.0.1"])
def test_reset_if_never_clears_ip_only_or_global_key(client, route, key):
    route(path("", ratelimit("1/m", key=key, reset_if=is_success_response)(ok_view)))
    assert get_status_codes(client.get, 2, "/") == [200, 429]


def test_inner_rejection_does_not_trigger_reset_if(client, route):
    outer = ratelimit(
        "9/m", key="{u}", reset_if=lambda request, response: response.status_code != 200
    )
    route(path("", outer(wrap_view(ratelimit("1/m")(ok_view)))))
    assert get_status_codes(client.get, 2, "/?u=a") == [200, 429]
    assert limiter.attempts("a") == 1


def test_non_blocking_limit_marks_request_without_rejecting(client, route):
    route(path("", ratelimit("1/m", block=False)(ratelimit("3/h")(ok_view))))
    responses = [client.get("/") for _ in range(4)]
    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert [response.wsgi_request.limited for response in responses] == [False, True, True, True]
    assert responses[1]["RateLimit-Policy"] == '"3/1h";q=3;w=3600'
    assert responses[1].wsgi_request.ratelimit.remaining == 1


def test_ban_extends_retry_after_beyond_window(client, route, clock):
    route(path("", ratelimit("1/m", ban="15m")(ok_view)))
    assert get_status_codes(client.get, 2, "/") == [200, 429]
    clock.advance(120)
    assert client.get("/")["Retry-After"] == "780"


@pytest.mark.django_db(transaction=True)
def test_async_view_supports_sync_and_async_callables(async_client, route):
    async def get_key(request):
        return "k"

    route(
        path(
            "",
            ratelimit(lambda request: (User.objects.count() + 1, 60), key=get_key)(async_ok_view),
        )
    )

    async def main():
        return [(await async_client.get("/")).status_code for _ in range(2)]

    assert asyncio.run(main()) == [200, 429]


def test_reused_request_object_is_counted_on_every_call(rf):
    view, request = ratelimit("2/m")(ok_view), rf.get("/")
    assert get_status_codes(view, 3, request) == [200, 200, 429]


def test_decorator_preserves_view_metadata():
    view = ratelimit("1/m")(csrf_exempt(async_ok_view))
    assert (view.__name__, view.csrf_exempt, inspect.iscoroutinefunction(view)) == (
        "async_ok_view",
        True,
        True,
    )
    assert inspect.signature(view) == inspect.signature(async_ok_view)


def test_disabled_limiter_allows_requests_without_redis(client, route, configure, server):
    route(path("", ratelimit("0/m")(ok_view)))
    configure(enable="false")
    initial_round_trips = server.count_round_trips()
    assert client.get("/").status_code == 200
    assert limiter.hit("k", "0/m")
    assert server.count_round_trips() == initial_round_trips


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"method": "PSOT"}, "Did you mean 'POST'"),
        ({"method": []}, "HTTP method"),
        ({"mesage": "x"}, "Did you mean 'message'"),
        ({"algorithm": "leaky"}, "token_bucket"),
        ({"burst": 3}, 'algorithm="token_bucket"'),
        ({"ban": "a while"}, '"15m"'),
        ({"cost": 0}, "from 1"),
        ({"skip_if": "no.such.function"}, "Cannot import"),
        ({"key": lambda group, request: ""}, r"must take \(request\)"),
        ({"count_if": lambda response: True}, r"must take \(request, response\)"),
        ({"method": 5}, "HTTP method"),
        ({"rate": None}, '"5/m"'),
    ],
)
def test_invalid_option_raises_at_decoration(options, expected_message):
    with pytest.raises(ImproperlyConfigured, match=expected_message):
        ratelimit(**{"rate": "5/m"} | options)


def test_decorator_without_parentheses_raises_and_fails_check(rf, route):
    with pytest.raises(ImproperlyConfigured, match="brackets"):
        ratelimit(build_view_class(False))
    with pytest.raises(ImproperlyConfigured, match="brackets"):
        ratelimit(ok_view)(rf.get("/"))
    route(path("", ratelimit(ok_view)))
    assert get_check_ids() == ["E003"]


def test_non_view_method_raises_limit_exception(rf):
    class UserAdmin(ModelAdmin):
        @ratelimit("1/m")
        def save_model(self, request, obj, form, change):
            saved_objects.append(obj)

    saved_objects, user_admin = [], UserAdmin(User, AdminSite())
    user_admin.save_model(rf.post("/"), "first", None, False)
    with pytest.raises(LimitException):
        user_admin.save_model(rf.post("/"), "second", None, False)
    assert saved_objects == ["first"]


def test_routed_bound_method_returns_429(client, route):
    class Pages:
        @ratelimit("1/m")
        def home_view(self, request):
            return HttpResponse()

    route(path("", Pages().home_view))
    assert get_status_codes(client.get, 2, "/") == [200, 429]


def test_decorator_applied_in_thread_during_request_enforces_limit(async_client, route):
    async def view(request):
        return await sync_to_async(lambda: ratelimit("1/m")(ok_view)(request))()

    route(path("", view))
    assert get_status_codes(async_to_sync(async_client.get), 2, "/") == [200, 429]


def test_counter_names_do_not_depend_on_decoration_order(client, route):
    status_codes = []
    for order in "ab", "ba":
        limited_views = {url: ratelimit("1/m")(RedirectView.as_view(url="/")) for url in order}
        route(*(path(url, limited_views[url]) for url in "ab"))
        status_codes.append(client.get("/a").status_code)
    assert [*status_codes, client.get("/b").status_code] == [302, 429, 302]


def test_stop_iteration_from_view_propagates(rf):
    with pytest.raises(StopIteration):
        ratelimit("9/m")(lambda request: next(iter(())))(rf.get("/"))


def test_decorating_method_with_ignored_return_value_raises(rf):
    with pytest.raises(ImproperlyConfigured, match="on the class"):
        ratelimit("1/m")(AdminSite.has_permission)
    with pytest.raises(ImproperlyConfigured, match="on the class"):
        method_decorator(ratelimit("1/m"), "setup")(build_view_class(False)).as_view()(rf.get("/"))
    with pytest.raises(ImproperlyConfigured, match="on the class"):
        ratelimit("1/m")(lambda self, form: None)(View(), object())


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_classes_from_one_factory_do_not_share_counters(client, route, placement):
    route(
        *(
            path(url, PLACEMENTS[placement](ratelimit("1/m"), build_view_class(False)))
            for url in "ab"
        )
    )
    assert (
        get_status_codes(client.get, 2, "/a") == get_status_codes(client.get, 2, "/b") == [200, 429]
    )


def test_handlers_wrapped_without_metadata_count_separately(client, route):
    def wrap_without_metadata(method):
        return lambda self, request: method(self, request)

    class TwoHandlerView(View):
        get = ratelimit("1/m")(wrap_without_metadata(lambda self, request: HttpResponse()))
        post = ratelimit("1/m")(wrap_without_metadata(lambda self, request: HttpResponse()))

    route(path("", TwoHandlerView.as_view()))
    assert (
        get_status_codes(client.get, 2, "/") == get_status_codes(client.post, 2, "/") == [200, 429]
    )


@pytest.mark.parametrize("group", [None, "one"])
def test_batch_view_counts_every_inner_call(client, route, group):
    inner = ratelimit("2/m", group=group)(ok_view)
    route(
        path(
            "",
            ratelimit("2/m")(
                lambda request: HttpResponse(str(get_status_codes(inner, 3, request)))
            ),
        )
    )
    assert client.get("/").text == "[200, 200, 429]"
    assert client.get("/").text == "[429, 429, 429]"
    assert client.get("/").status_code == 429


def test_outer_hit_stays_counted_when_view_ignores_inner_rejection(client, route):
    inner = ratelimit("0/m")(ok_view)
    route(path("", ratelimit("2/m")(lambda request: inner(request) and HttpResponse())))
    assert get_status_codes(client.get, 3, "/") == [200, 200, 429]


@pytest.mark.parametrize("group", [None, "one"])
def test_concurrent_inner_calls_on_one_request_respect_limit(async_client, route, group):
    allowed_calls = []

    @ratelimit("2/m", group=group)
    async def inner(request):
        allowed_calls.append(1)
        await limiter.ahit("yield-to-event-loop", "9/m")
        return HttpResponse()

    @ratelimit("9/m")
    async def batch_view(request):
        await asyncio.gather(*(inner(request) for _ in range(5)))
        return HttpResponse()

    route(path("", batch_view))
    assert get_status_codes(async_to_sync(async_client.get), 3, "/") == [200] * 3
    assert len(allowed_calls) == 2


def test_copied_request_is_keyed_by_its_own_values(client, route):
    inner = ratelimit("1/m", key="{mobile}")(ok_view)

    def batch_view(request):
        request_copy = copy(request)
        request_copy.GET = QueryDict(f"mobile={request.GET['to']}")
        return inner(request_copy)

    route(path("", batch_view))
    queries = "to=9&mobile=1", "to=9&mobile=2", "to=8&mobile=2"
    assert [client.get(f"/?{query}").status_code for query in queries] == [200, 429, 200]


def test_disabled_limiter_accepts_mock_requests_and_supports_autospec(configure):
    configure(enable=False)
    for request in Mock(), Mock(spec=HttpRequest):
        assert ratelimit("0/m")(ok_view)(request).status_code == 200
    assert create_autospec(limiter).hit("k", "1/m") is not None
