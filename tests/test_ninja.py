import sys
from uuid import UUID

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured
from django.urls import path
from ninja import NinjaAPI, Router, Schema
from ninja.decorators import decorate_view
from ninja.pagination import paginate
from ninja.security import HttpBearer

from django_ratelimiter import LimitException, conf, limiter, ratelimit
from django_ratelimiter.contrib.ninja import exception_handler
from django_ratelimiter.operations.inventory import list_limits
from tests.helpers import get_check_ids, get_status_codes, ok_view

pytestmark = pytest.mark.usefixtures("configure", "optional_middleware")


class Bearer(HttpBearer):
    def authenticate(self, request, token):
        return {"A": User(pk=1), "B": User(pk=2), "c": "c", "d": "d"}.get(token)


class Phone(Schema):
    mobile: str


@pytest.fixture
def api(settings):
    settings.DEBUG = True  # in debug mode Ninja converts an unhandled exception to a 500
    return NinjaAPI()


@pytest.fixture(params=["sync", "async", "async under ASGI"])
def serve_operation(request, api, route, client, async_client):
    """Return a function that routes an operation with `limits` and returns a token client."""

    def sync_view(request):
        return {"remaining": request.ratelimit.remaining}

    async def async_view(request):
        return sync_view(request)

    def serve_operation(*limits):
        view = sync_view if request.param == "sync" else async_view
        for limit in reversed(limits):
            view = limit(view)
        router = Router()
        router.get("/", auth=Bearer())(view)
        api.add_router("", router)
        route(path("", api.urls))
        send_get = async_to_sync(async_client.get) if "ASGI" in request.param else client.get
        return lambda token: send_get("/", headers={"authorization": f"Bearer {token}"})

    return serve_operation


@pytest.mark.parametrize("tokens", ["ABB", "cdd"])
def test_token_users_have_separate_counters(serve_operation, tokens):
    responses = list(map(serve_operation(ratelimit("1/m", key="user:{user}")), tokens))
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert {response["RateLimit"] for response in responses} == {'"1/1m";r=0;t=60'}
    assert (responses[0].json(), responses[2]["Retry-After"]) == ({"remaining": 0}, "60")


def test_decorate_view_limit_counts_invalid_tokens(serve_operation):
    status_codes = get_status_codes(serve_operation(decorate_view(ratelimit("2/m"))), 3, "bad")
    assert status_codes == [401, 401, 429]
    assert "W008" not in get_check_ids(deploy=True)


def test_handler_limit_skips_invalid_tokens_and_reports_w008(serve_operation):
    assert get_status_codes(serve_operation(ratelimit("2/m")), 3, "bad") == [401] * 3
    assert "W008" in get_check_ids(deploy=True)


def test_handler_permits_are_not_reused_by_nested_view(api, route, client):
    shared_limit = ratelimit("100/m")
    inner = ratelimit("1/d")(shared_limit(ok_view))
    api.get("/")(shared_limit(lambda request: inner(request).status_code))
    route(path("", api.urls))
    assert [client.get("/").json() for _ in range(5)] == [200] + [429] * 4


def test_handlers_from_one_factory_share_counter_and_report_w007(api, route, client):
    for url in "ab":
        api.get(url)(ratelimit("1/m")(lambda request: 1))
    route(path("", api.urls))
    assert [client.get(url).status_code for url in ("/a", "/b")] == [200, 429]
    assert get_check_ids() == ["W007"]


def test_stacked_limits_acquire_atomically(serve_operation):
    send_get = serve_operation(ratelimit("1/m", key="user"), ratelimit("2/m"))
    assert [send_get(token).status_code for token in "AAABc"] == [200, 429, 429, 200, 429]
    assert [entry.url for entry in list_limits(conf.get_runtime())] == ["/", "/"]


@pytest.mark.parametrize("key", ["ip", "user"])
def test_count_if_receives_rendered_response(serve_operation, key):
    send_get = serve_operation(
        ratelimit("1/m", key=key, count_if=lambda _, response: response.status_code != 200)
    )
    assert get_status_codes(send_get, 3, "A") == [200] * 3


@pytest.mark.parametrize("key", ["ip", "user"])
def test_configured_exception_reaches_api_exception_handler(serve_operation, api, configure, key):
    configure(exception=LookupError)
    api.add_exception_handler(
        LookupError, lambda request, _: api.create_response(request, {}, status=418)
    )
    assert serve_operation(ratelimit("0/m", key=key))("A").status_code == 418


def test_body_key_works_with_string_annotations(api, route, client):
    @api.post("/")
    @ratelimit("1/m", key="sms:{mobile}")
    def send_code(request, phone: "Phone"):  # noqa: UP037
        return phone.mobile

    route(path("", api.urls))
    responses = [client.post("/", {"mobile": mobile}, "application/json") for mobile in "122"]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert responses[1].json() == "2"


def test_decorate_view_gives_operations_separate_counters(api, route, client):
    limit = decorate_view(ratelimit("1/m"))

    @api.get("/a")
    @limit
    def first_view(request): ...

    @limit
    @api.get("/b")
    def second_view(request): ...

    route(path("", api.urls))
    assert (
        get_status_codes(client.get, 2, "/a") == get_status_codes(client.get, 2, "/b") == [200, 429]
    )


def test_check_inside_operation_returns_429(api, route, client):
    api.add_exception_handler(LimitException, exception_handler)
    api.get("/")(lambda request: limiter.check("k", "0/m"))
    route(path("", api.urls))
    assert (client.get("/").status_code, client.get("/")["Retry-After"]) == (429, "60")


def test_unsupported_placements_raise(api):
    def streaming_view(request):
        yield 1

    with pytest.raises(ImproperlyConfigured, match="below @api"):
        ratelimit("1/m")(api.get("/a")(lambda request: 1))
    with pytest.raises(ImproperlyConfigured, match="below @api"):
        api.get("/b")(decorate_view(ratelimit("1/m", key="user"))(lambda request: 1))
    with pytest.raises(ImproperlyConfigured, match="decorate_view"):
        ratelimit("1/m")(streaming_view)


@pytest.mark.parametrize("rates", [("1/m", "9/m"), ("9/m", "1/m")])
def test_limit_below_paginate_returns_429(api, route, client, rates):
    @api.get("/", response=list[int])
    @paginate
    @ratelimit(rates[0], key="user")
    def list_numbers(request):
        limiter.check("k", rates[1])
        return [1, 2]

    route(path("", api.urls))
    assert get_status_codes(client.get, 2, "/") == [200, 429]


def test_router_decorator_limits_operations(api, route, client):
    router = Router()
    router.add_decorator(ratelimit("1/m"), mode="view")
    router.get("/")(lambda request: 1)
    api.add_router("", router)
    route(path("", api.urls))
    assert get_status_codes(client.get, 2, "/") == [200, 429]


@pytest.mark.parametrize(
    ("key", "build_auth"),
    [
        ("user", lambda subject_id: UUID(int=subject_id)),
        ("{auth.sub}", lambda subject_id: {"sub": subject_id}),
    ],
)
def test_uuid_and_claims_auth_have_separate_counters(api, route, client, key, build_auth):
    limited_view = ratelimit("1/m", key=key)(lambda request: 1)
    api.get("/", auth=lambda request: build_auth(int(request.GET["n"])))(limited_view)
    route(path("", api.urls))
    status_codes = [client.get("/", {"n": subject_id}).status_code for subject_id in (1, 2, 2)]
    assert status_codes == [200, 200, 429]


def test_user_key_with_claims_auth_raises(api, route, client, settings):
    settings.DEBUG = False
    api.get("/", auth=lambda request: {"sub": 1})(ratelimit("1/m", key="user")(lambda request: 1))
    route(path("", api.urls))
    with pytest.raises(ImproperlyConfigured, match=r"\{auth.sub\}"):
        client.get("/")


def test_handler_decorated_before_ninja_import_reports_e004(route, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "ninja")
        limited_view = ratelimit("1/m")(lambda request: {})
    api = NinjaAPI(urls_namespace="early")
    api.get("/early")(limited_view)
    route(path("", api.urls))
    assert get_check_ids() == ["E004"]
