import subprocess
import sys

import pytest
from django.contrib.auth.mixins import LoginRequiredMixin
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart
from django.urls import path
from django.utils.decorators import method_decorator
from django.views.decorators.cache import cache_page
from rest_framework import exceptions
from rest_framework.authentication import TokenAuthentication
from rest_framework.authtoken.models import Token
from rest_framework.decorators import action, api_view, authentication_classes
from rest_framework.generics import ListAPIView
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSet

from django_ratelimiter import conf, limiter, ratelimit
from django_ratelimiter.contrib.drf import AnonRateThrottle, ScopedRateThrottle, UserRateThrottle
from django_ratelimiter.operations.inventory import list_limits
from tests.helpers import get_check_ids, get_status_codes, ok_view, run_concurrently
from tests.servers import build_environment

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("configure", "optional_middleware")]


def build_api_class(**attributes):
    class SampleView(APIView):
        authentication_classes = (TokenAuthentication,)

        def get(self, request):
            return Response(
                {"remaining": getattr(getattr(request, "ratelimit", None), "remaining", None)}
            )

        def post(self, request):
            return Response(request.data)

    return type("SampleView", (SampleView,), attributes)


def build_function_view():
    return authentication_classes([TokenAuthentication])(lambda request: Response())


def build_handler_view(limit):
    cls = build_api_class()
    cls.get = limit(cls.get)
    return cls.as_view()


def make_action_placement(order):
    def build_view(limit):
        outer, inner = [limit, action(detail=False)][::order]

        class SampleView(ViewSet):
            authentication_classes = (TokenAuthentication,)

            @outer
            @inner
            def list_recent(self, request):
                return Response()

        router = SimpleRouter()
        router.register("things", SampleView, "thing")
        return router.urls[0].callback

    return build_view


def build_generic_view(limit):
    class SampleView(ListAPIView):
        authentication_classes = (TokenAuthentication,)

        @limit
        def list(self, request):
            return Response()

    return SampleView.as_view()


PLACEMENTS = {
    "generic view": build_generic_view,
    "class": lambda limit: limit(build_api_class()).as_view(),
    "as_view": lambda limit: limit(build_api_class().as_view()),
    "handler": build_handler_view,
    "method_decorator get": lambda limit: method_decorator(limit, "get")(
        build_api_class()
    ).as_view(),
    "method_decorator dispatch": lambda limit: method_decorator(limit, "dispatch")(
        build_api_class()
    ).as_view(),
    "above api_view": lambda limit: limit(api_view()(build_function_view())),
    "below api_view": lambda limit: api_view()(limit(build_function_view())),
    "above action": make_action_placement(1),
    "below action": make_action_placement(-1),
}
parametrize_all_placements = pytest.mark.parametrize(
    "build_view", PLACEMENTS.values(), ids=PLACEMENTS
)
PRE_AUTH_PLACEMENTS = ["class", "as_view", "method_decorator dispatch", "above api_view"]
parametrize_pre_auth_placements = pytest.mark.parametrize(
    "build_view", [PLACEMENTS[name] for name in PRE_AUTH_PLACEMENTS], ids=PRE_AUTH_PLACEMENTS
)


@pytest.fixture
def get_with_token(client):
    keys = {
        name: Token.objects.create(user=User.objects.create(username=name)).key for name in "AB"
    }
    return lambda name: client.get("/", headers={"authorization": f"Token {keys.get(name, name)}"})


@parametrize_all_placements
def test_token_users_have_separate_counters(get_with_token, route, build_view):
    route(path("", build_view(ratelimit("1/m", key="user:{user}"))))
    responses = [get_with_token(name) for name in "ABB"]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert {response["RateLimit"] for response in responses} == {'"1/1m";r=0;t=60'}
    assert responses[2]["Retry-After"] == "60"


@parametrize_pre_auth_placements
def test_pre_auth_limit_counts_invalid_tokens(get_with_token, route, build_view):
    route(path("", build_view(ratelimit("2/m"))))
    assert get_status_codes(get_with_token, 3, "bad") == [401, 401, 429]


@pytest.mark.parametrize("name", [name for name in PLACEMENTS if name not in PRE_AUTH_PLACEMENTS])
def test_handler_limit_skips_invalid_tokens_and_reports_w008(
    get_with_token, route, configure, name
):
    route(path("", PLACEMENTS[name](ratelimit("2/m"))))
    status_codes = get_status_codes(get_with_token, 3, "bad")
    status_codes += get_status_codes(get_with_token, 3, "A")
    assert status_codes == [401, 401, 401, 200, 200, 429]
    assert "W008" in get_check_ids(deploy=True)
    configure(rules=[{"rate": "9/m", "count_if": "django_ratelimiter.auth.denied"}])
    assert "W008" not in get_check_ids(deploy=True)


def test_w008_reports_login_limit_without_pre_auth_limit(route):
    def has_warning(key, outer_decorator=lambda view: view, **attributes):
        handler = ratelimit("5/m", key=key)(lambda self, request: Response())
        route(path("", outer_decorator(build_api_class(post=handler, **attributes).as_view())))
        return "W008" in get_check_ids(deploy=True)

    login_key = "login:{username}:{ip}"
    assert has_warning(login_key)
    assert has_warning(
        login_key, throttle_classes=[type("T", (AnonRateThrottle,), {"rate": "9/m"})]
    )
    assert has_warning(login_key, ratelimit(lambda request: "9/m"))
    assert has_warning(login_key, ratelimit("9/m", block=False))
    assert has_warning(login_key, ratelimit("9/m", method="GET"))
    assert has_warning(login_key, ratelimit(concurrent=9))
    assert not has_warning(login_key, ratelimit("9/m"))
    assert not has_warning(login_key, ratelimit("9/m", method="POST"))
    assert not has_warning("user")


@pytest.mark.django_db(transaction=True)
def test_handler_count_if_receives_exception_handler_response(get_with_token, route):
    @api_view()
    @transaction.atomic
    @ratelimit("1/m", count_if=lambda request, response: response.status_code != 400)
    def view(request):
        User.objects.create(username="rolled back")
        raise exceptions.ValidationError

    route(path("", view))
    assert [get_with_token("A")["RateLimit"] for _ in range(3)] == ['"1/1m";r=1;t=60'] * 3
    assert not User.objects.filter(username="rolled back").exists()


@parametrize_pre_auth_placements
def test_count_if_receives_drf_authentication_response(get_with_token, route, build_view):
    route(
        path(
            "",
            build_view(ratelimit("1/m", count_if=lambda _, response: response.status_code == 401)),
        )
    )
    status_codes = get_status_codes(get_with_token, 3, "A")
    status_codes += get_status_codes(get_with_token, 2, "bad")
    assert status_codes == [200, 200, 200, 401, 429]


@parametrize_all_placements
def test_configured_drf_exception_reaches_drf_exception_handler(
    get_with_token, route, configure, build_view
):
    configure(exception=exceptions.Throttled)
    route(path("", build_view(ratelimit("0/m", message="No"))))
    response = get_with_token("A")
    assert (response.status_code, response.json(), response["Retry-After"]) == (
        429,
        {"detail": "No"},
        "60",
    )


@parametrize_all_placements
def test_inventory_lists_group_used_by_counter(get_with_token, route, build_view):
    route(path("", build_view(ratelimit("5/m"))))
    get_with_token("A")
    [entry] = list_limits(conf.get_runtime())
    assert limiter.attempts("ip:127.0.0.1", group=entry.limit.group) == 1


def test_limits_before_and_after_authentication_are_atomic(get_with_token, route):
    route(
        path("", ratelimit("2/m")(api_view()(ratelimit("1/m", key="user")(build_function_view()))))
    )
    assert [get_with_token(name).status_code for name in "AAAAB"] == [200, 429, 429, 429, 200]


def test_cached_page_is_counted(get_with_token, route):
    route(
        path(
            "",
            ratelimit("2/m")(
                cache_page(60, key_prefix=str(id(get_with_token)))(build_api_class().as_view())
            ),
        )
    )
    assert get_status_codes(get_with_token, 3, "A") == [200, 200, 429]


@pytest.mark.parametrize("content_type", ["application/json", None])
def test_view_reads_request_data_after_key_extraction(client, route, content_type):
    route(path("", ratelimit("1/m", key="{mobile}")(build_api_class()).as_view()))
    request_kwargs = {"content_type": content_type} if content_type else {}
    assert client.post("/", {"mobile": "1"}, **request_kwargs).json() == {"mobile": "1"}
    assert client.post("/", {"mobile": "1"}, **request_kwargs).status_code == 429


def test_check_inside_handler_returns_429(get_with_token, route):
    route(
        path(
            "",
            ratelimit("9/m")(build_api_class(get=lambda *_: limiter.check("k", "0/m"))).as_view(),
        )
    )
    assert (get_with_token("A").status_code, get_with_token("A")["Retry-After"]) == (429, "60")


def build_throttled_view(*throttles, **attributes):
    return build_api_class(throttle_classes=throttles, **attributes).as_view()


def build_throttle_class(base, rate, **attributes):
    return type("Throttle", (base,), {"rate": rate, **attributes})


def test_anon_throttle_limits_only_anonymous_clients(get_with_token, client, route):
    route(path("", build_throttled_view(build_throttle_class(AnonRateThrottle, "1/min"))))
    responses = [
        client.get("/", REMOTE_ADDR="8.8.8.8", HTTP_X_FORWARDED_FOR=f"1.1.1.{index}")
        for index in range(2)
    ]
    assert [response.status_code for response in responses] == [200, 429]
    assert responses[0]["RateLimit"] == '"1/1m";r=0;t=60'
    assert responses[1]["Retry-After"] == "60"
    assert "throttled" in responses[1].json()["detail"]
    assert get_status_codes(get_with_token, 2, "A") == [200, 200]


def test_user_throttle_counts_per_user(get_with_token, route):
    route(path("", build_throttled_view(build_throttle_class(UserRateThrottle, "9/hour; 1/day"))))
    assert [get_with_token(name).status_code for name in "ABB"] == [200, 200, 429]
    assert get_with_token("A")["Retry-After"] == "86400"


def test_scoped_throttle_shares_counter_per_scope(client, route):
    throttle = type("Scoped", (ScopedRateThrottle,), {"THROTTLE_RATES": {"x": "1/m", "y": None}})
    scopes = {"a": "x", "b": "x", "c": "y", "d": None}
    route(
        *(
            path(url, build_throttled_view(throttle, throttle_scope=scope))
            for url, scope in scopes.items()
        )
    )
    assert [client.get(f"/{url}").status_code for url in "abccdd"] == [200, 429, 200, 200, 200, 200]
    assert {entry.url for entry in list_limits(conf.get_runtime())} == {"/a", "/b"}


def test_throttle_uses_num_proxies_setting(client, route, settings):
    settings.REST_FRAMEWORK = {"NUM_PROXIES": 1}
    route(path("", build_throttled_view(build_throttle_class(AnonRateThrottle, "1/m"))))
    headers = "1.1.1.1", "2.2.2.2", "9.9.9.9, 2.2.2.2"
    status_codes = [client.get("/", HTTP_X_FORWARDED_FOR=header).status_code for header in headers]
    assert status_codes == [200, 200, 429]


def test_throttle_calls_overridden_rate_and_key_methods(client, route):
    class CustomThrottle(UserRateThrottle):
        def get_rate(self):
            return "twice"

        def parse_rate(self, rate):
            return 2, 600

        def get_cache_key(self, request, view):
            return request.query_params.get("team")

    route(path("", build_throttled_view(CustomThrottle)))
    status_codes = get_status_codes(client.get, 3, "/?team=a")
    status_codes += get_status_codes(client.get, 3, "/")
    assert status_codes == [200, 200, 429, *[200] * 3]
    assert client.get("/?team=a")["Retry-After"] == "600"


@pytest.mark.parametrize("order", [1, -1])
def test_multiple_throttles_acquire_atomically(get_with_token, route, clock, order):
    throttles = (
        build_throttle_class(UserRateThrottle, "1/m", scope="burst"),
        build_throttle_class(UserRateThrottle, "3/d", scope="day"),
    )
    route(path("", build_throttled_view(*throttles[::order])))
    assert get_status_codes(get_with_token, 5, "A") == [200] + [429] * 4
    status_codes = [clock.advance(60) or get_with_token("A").status_code for _ in range(3)]
    assert status_codes == [200, 200, 429]


def test_throttle_is_exact_under_concurrency(rf):
    view = build_throttled_view(build_throttle_class(AnonRateThrottle, "100/h"))
    thread_statuses = run_concurrently(lambda: get_status_codes(lambda: view(rf.get("/")), 20), 16)
    assert sum(statuses.count(200) for statuses in thread_statuses) == 100


def test_throttle_parses_month_as_calendar_month(get_with_token, route):
    route(path("", build_throttled_view(build_throttle_class(UserRateThrottle, "1/month"))))
    get_with_token("A")
    assert get_with_token("A")["Retry-After"] == str(16 * 86_400)  # the clock is at 16 January


def test_mixin_decorated_before_drf_import_enforces_limit():
    code = """
import django, django.test, django_ratelimiter
django.setup()
class Limited:
    @django_ratelimiter.ratelimit("1/m")
    def dispatch(self, request):
        return super().dispatch(request)
from rest_framework.views import APIView
class Thing(Limited, APIView):
    def options(self, request):
        print("ran")
        return super().options(request)
for _ in range(3):
    Thing.as_view()(django.test.RequestFactory().options("/"))
"""
    environment = build_environment(DJANGO_SETTINGS_MODULE="tests.settings")
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"ran\n"


@pytest.mark.parametrize("key", ["ip", "user"])
def test_limit_applies_when_initial_omits_super(get_with_token, route, key):
    route(path("", ratelimit("1/m", key=key)(build_api_class(initial=lambda *_: None)).as_view()))
    assert get_status_codes(get_with_token, 2, "A") == [200, 429]


def test_dispatch_without_super_is_limited_or_raises_for_unsafe_method(client, route):
    dispatched_paths = []

    def dispatch(self, request):
        dispatched_paths.append(request.path)
        return ok_view(request)

    limits = {"ip": ratelimit("1/m"), "user": ratelimit("1/m", key="user")}
    route(
        *(
            path(url, limit(build_api_class(dispatch=dispatch)).as_view())
            for url, limit in limits.items()
        )
    )
    assert get_status_codes(client.post, 3, "/ip") == [200, 429, 429]
    assert dispatched_paths == ["/ip"]
    assert get_status_codes(client.get, 2, "/user") == [200, 429]
    with pytest.raises(ValueError, match="Move that work into a handler"):
        client.post("/user")


def test_dispatch_without_super_is_allowed_for_unlimited_method(client, route):
    view = build_api_class(dispatch=lambda self, request: ok_view(request))
    route(path("", ratelimit("1/m", key="user", method="GET")(view).as_view()))
    assert get_status_codes(client.post, 2, "/") == [200, 200]


def test_mixin_response_before_authentication_is_counted(client, route):
    view = type("Private", (LoginRequiredMixin, build_api_class()), {})
    route(path("", ratelimit("2/m", key="user")(view).as_view()))
    status_codes = get_status_codes(client.get, 1, "/") + get_status_codes(client.post, 2, "/")
    assert status_codes == [302, 302, 429]


def test_handler_reads_raw_body_after_key_extraction(client, route):
    handler = ratelimit("1/m", key="{name}")(lambda request: Response(b"alice" in request.body))
    route(path("", api_view(["POST"])(handler)))
    assert client.post("/", {"name": "alice"}).json() is True
    assert client.post("/", {"name": "alice"}).status_code == 429


def test_handler_rejects_too_deeply_nested_body(client, route):
    route(path("", api_view(["POST"])(ratelimit("1/m", key="{q}")(lambda request: Response()))))
    status_codes = get_status_codes(client.post, 2, "/?q=a", "[" * 900_000, "application/json")
    assert status_codes == [400, 429]


def test_user_limit_separated_from_as_view_by_decorator_raises():
    with pytest.raises(ImproperlyConfigured, match="next to as_view"):
        ratelimit("1/m", key="user")(cache_page(60)(build_api_class().as_view()))


def test_user_limit_around_as_view_does_not_mutate_class(get_with_token, route, client):
    cls = build_api_class()
    initial_attributes = dict(vars(APIView)), dict(vars(cls))
    route(path("", ratelimit("1/m", key="user")(cls.as_view())), path("open", cls.as_view()))
    status_codes = get_status_codes(get_with_token, 2, "A")
    status_codes += get_status_codes(client.get, 2, "/open")
    assert status_codes == [200, 429, 200, 200]
    assert (dict(vars(APIView)), dict(vars(cls))) == initial_attributes


def test_handler_permits_are_not_reused_by_nested_view(client, route):
    shared_limit = ratelimit("100/m")
    inner = ratelimit("1/d")(shared_limit(ok_view))
    route(path("", api_view()(shared_limit(lambda request: inner(request)))))
    assert get_status_codes(client.get, 5, "/") == [200] + [429] * 4


def test_throttle_and_handler_limit_write_one_set_of_headers(get_with_token, route):
    handler = ratelimit("1/m")(lambda view, request: Response())
    route(
        path("", build_throttled_view(build_throttle_class(UserRateThrottle, "5/h"), get=handler))
    )
    assert get_with_token("A")["RateLimit-Policy"] == '"5/1h";q=5;w=3600, "1/1m";q=1;w=60'
    assert get_status_codes(get_with_token, 9, "A") == [429] * 9
    assert (
        limiter.peek(f"throttle_user_{User.objects.first().pk}", "5/h", group="drf:user").remaining
        == 4
    )


def test_inventory_skips_throttle_classes_property(route):
    route(path("", build_api_class(throttle_classes=property(lambda self: [])).as_view()))
    assert list_limits(conf.get_runtime()) == []


def test_allowlist_and_blocklist_use_num_proxies(client, route, settings, configure):
    settings.REST_FRAMEWORK = {"NUM_PROXIES": 1}
    configure(ip_whitelist="8.8.8.8", ip_blacklist="9.9.9.9")
    route(path("", build_throttled_view(build_throttle_class(AnonRateThrottle, "0/m"))))
    headers = "8.8.8.8", "9.9.9.9", "7.7.7.7"
    status_codes = [client.get("/", HTTP_X_FORWARDED_FOR=header).status_code for header in headers]
    assert status_codes == [200, 403, 429]


def test_user_without_primary_key_counts_by_ip(client, route):
    class StatelessAuthentication(TokenAuthentication):
        def authenticate(self, request):
            return User(), None

    route(
        path(
            "",
            ratelimit("1/m", key="user")(
                build_api_class(authentication_classes=[StatelessAuthentication])
            ).as_view(),
        )
    )
    status_codes = [client.get("/", REMOTE_ADDR=f"1.1.1.{index}").status_code for index in "122"]
    assert status_codes == [200, 200, 429]


def test_multipart_put_parsed_by_drf_provides_key(client, route):
    limit = ratelimit("1/m", key="{mobile}", skip_if=lambda request: "x" in request.data)
    route(path("", limit(build_api_class(put=lambda *_: Response())).as_view()))
    assert (
        client.put("/", encode_multipart(BOUNDARY, {"mobile": "1"}), MULTIPART_CONTENT).status_code
        == 200
    )
    assert limiter.attempts("1") == 1


@pytest.mark.parametrize("hook", ["initial", "check_permissions"])
def test_limit_on_permission_hook_raises(get_with_token, route, hook):
    route(path("", method_decorator(ratelimit("0/m"), hook)(build_api_class()).as_view()))
    with pytest.raises(ImproperlyConfigured, match="not a view"):
        get_with_token("A")


def test_action_named_like_hook_is_limited(client, route):
    class KeyViewSet(ViewSet):
        @action(detail=False)
        @ratelimit("1/m")
        def setup(self, request):
            return Response()

    route(path("", KeyViewSet.as_view({"get": "setup"})))
    assert get_status_codes(client.get, 2, "/") == [200, 429]


def test_directly_called_throttle_counts_every_call(rf, client, route):
    throttle, request = (
        build_throttle_class(AnonRateThrottle, "2/m"),
        rf.get("/", REMOTE_ADDR="1.2.3.4"),
    )
    request.user = None
    assert [throttle().allow_request(request, None) for _ in range(4)] == [True, True, False, False]

    def check_items(view, request):
        return Response([throttle().allow_request(request, view) for _ in range(3)], status=429)

    route(path("", ratelimit("9/m")(build_api_class(get=check_items)).as_view()))
    assert [client.get("/").json() for _ in range(2)] == [[True, True, False], [False] * 3]
