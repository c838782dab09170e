"""Responses, headers, exceptions, signals and logs."""

import http_sf
import pytest
from django.contrib.auth.models import User
from django.contrib.auth.views import LoginView
from django.core.cache import cache
from django.core.exceptions import PermissionDenied
from django.db import connection
from django.urls import path
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy
from django.views.debug import SafeExceptionReporterFilter
from django.views.decorators.cache import cache_page

from django_ratelimiter import LimitException, limiter, ratelimit, signals
from tests.helpers import get_status_codes, ok_view

pytestmark = pytest.mark.usefixtures("configure", "optional_middleware")
BROWSER_HEADERS = {"accept": "text/html,*/*;q=0.8"}


class UnavailableError(Exception):
    status_code = 503


class SafeMessageError(UnavailableError):
    message_is_safe = True


def parse_header(response, name):
    return http_sf.parse(response[name].encode(), tltype="list")


def test_api_client_rejection_is_problem_json(client, route, clock):
    route(path("", ratelimit("1/m", message=gettext_lazy("Slow down"))(ok_view)))
    client.get("/")
    clock.advance(18.5)
    response = client.get("/")
    assert response["Content-Type"] == "application/problem+json"
    assert (response["Retry-After"], response["Cache-Control"]) == ("42", "no-store")
    assert parse_header(response, "RateLimit") == [("1/1m", {"r": 0, "t": 42})]
    assert response.json() == {
        "type": "about:blank",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "Slow down",
        "code": "rate_limited",
        "retry_after": 42,
        "retry_after_text": "You can try again in 42 seconds.",
    }


@pytest.mark.parametrize("message", ["<b>x</b>", mark_safe("<b>x</b>")])
@pytest.mark.parametrize("has_custom_template", [False, True])
def test_browser_rejection_page_escapes_message(
    client, route, settings, tmp_path, message, has_custom_template
):
    (tmp_path / "429.html").write_text("Custom: {{ message }} {{ retry_after }} {{ request.path }}")
    settings.TEMPLATES = (
        [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}] if has_custom_template else []
    )
    route(path("", ratelimit("0/h", message=message)(ok_view)))
    response = client.get("/", headers=BROWSER_HEADERS)
    assert (response.status_code, response["Content-Type"]) == (429, "text/html; charset=utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in response.text
    assert ("3600 /" if has_custom_template else "60 minutes") in response.text


def test_headers_list_every_policy_and_strictest_quota(client, route):
    route(path("", ratelimit("100/m; 3/d")(ratelimit("1/h", headers=False)(ok_view))))
    response = client.get("/")
    policies = [("100/1m", {"q": 100, "w": 60}), ("3/1d", {"q": 3, "w": 86_400})]
    assert parse_header(response, "RateLimit-Policy") == policies
    assert parse_header(response, "RateLimit") == [("3/1d", {"r": 2, "t": 86_400})]
    assert client.get("/")["Retry-After"] == "3600"


def test_retry_after_is_maximum_of_rejecting_limits(client, route, clock):
    route(path("", ratelimit(1, 60)(ratelimit(1, 1441)(ok_view))))
    client.get("/")
    clock.advance(41)
    assert client.get("/")["Retry-After"] == "1400"


@pytest.mark.parametrize(
    ("style", "has_standard_headers", "has_legacy_headers"),
    [
        ("standard", True, False),
        ("Legacy", False, True),
        ("both", True, True),
        (None, False, False),
    ],
)
def test_headers_setting_selects_header_style(
    client, route, configure, clock, style, has_standard_headers, has_legacy_headers
):
    configure(headers=style)
    route(path("", ratelimit("1/m")(ok_view)))
    response = client.get("/")
    assert ("RateLimit" in response) == has_standard_headers
    values = [response.get(f"X-RateLimit-{name}") for name in ("Limit", "Remaining", "Reset")]
    assert values == (["1", "0", str(int(clock()) + 60)] if has_legacy_headers else [None] * 3)
    assert client.get("/")["Retry-After"] == "60"


def test_cached_response_gets_current_headers(client, route, configure):
    cache.clear()
    inner = ratelimit("9/m")(ok_view)
    route(path("", ratelimit("5/m")(cache_page(60)(inner))))
    assert [parse_header(client.get("/"), "RateLimit")[0][1]["r"] for _ in range(3)] == [4, 3, 2]


def test_stored_response_headers_are_removed_for_exempt_client(client, route, configure, rf):
    stored_response = ratelimit("5/m")(ok_view)(rf.get("/"))
    assert "RateLimit" in stored_response
    configure(ip_whitelist="127.0.0.1")
    route(path("", ratelimit("5/m")(lambda request: stored_response)))
    assert "RateLimit" not in client.get("/")


def test_check_inside_view_returns_429_with_headers(client, route):
    route(
        path(
            "",
            ratelimit("9/m")(lambda request: limiter.check("k", 0, 30, "No") and ok_view(request)),
        )
    )
    response = client.get("/")
    assert (response.status_code, response["Retry-After"], response.json()["detail"]) == (
        429,
        "30",
        "No",
    )
    assert parse_header(response, "RateLimit") == [("0/30s", {"r": 0, "t": 30})]


@pytest.mark.parametrize(
    ("arguments", "expected_status"), [(["No"], 429), (["No", 429], 429), (["No", 402], 402)]
)
def test_manually_raised_limit_exception_sets_status_and_message(
    client, route, arguments, expected_status
):
    @ratelimit("9/m")
    def view(request):
        raise LimitException(*arguments)

    route(path("", view))
    response = client.get("/")
    assert (response.status_code, response.json()["detail"]) == (expected_status, "No")


@pytest.mark.django_db(transaction=True)
def test_limit_exception_rolls_back_atomic_request(client, route, monkeypatch):
    @ratelimit("9/m")
    def view(request):
        User.objects.create(username="a")
        limiter.check("k", "0/m")

    route(path("", view))
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    assert client.get("/").status_code == 429
    assert not User.objects.exists()


@pytest.mark.parametrize(
    ("exception", "is_message_shown"),
    [(UnavailableError, False), (f"{__name__}.SafeMessageError", True)],
)
def test_exception_class_with_status_code_is_rendered(
    client, route, configure, exception, is_message_shown
):
    configure(exception=exception)
    route(path("", ratelimit("0/m", message="secret")(ok_view)))
    response = client.get("/")
    assert (response.status_code, response["Retry-After"]) == (503, "60")
    assert ("secret" in response.text) == is_message_shown


def test_exception_class_without_status_code_is_raised(client, route, configure):
    route(path("", ratelimit("0/m", message="No")(ok_view)))
    configure(exception=RuntimeError)
    with pytest.raises(RuntimeError, match="No") as exc_info:
        client.get("/")
    assert exc_info.value.result.retry_after == 60
    configure(exception=PermissionDenied)
    assert client.get("/").status_code == 403


def test_limit_exceeded_signal_names_limit_and_ignores_receiver_error(client, route):
    signal_calls = []

    def record_and_raise(limit, result, request, blocked, **_):
        signal_calls.append((limit, result.retry_after, request.path, blocked))
        raise RuntimeError

    route(
        path("a", ratelimit("1/m", group="a")(ok_view)),
        path("b", ratelimit("0/h", group="b", block=False)(ok_view)),
    )
    signals.limit_exceeded.connect(record_and_raise)
    try:
        status_codes = get_status_codes(client.get, 2, "/a") + get_status_codes(client.get, 1, "/b")
        assert status_codes == [200, 429, 200]
    finally:
        signals.limit_exceeded.disconnect(record_and_raise)
    assert signal_calls == [("a", 60, "/a", True), ("b", 3600, "/b", False)]


def test_repeated_rejections_log_one_line_without_key(client, route, caplog):
    route(path("", ratelimit("0/m", key="sms:{mobile}")(ok_view)))
    for index in range(200):
        client.post("/", {"mobile": f"555{index}"})
    lines = [
        record.getMessage() for record in caplog.records if record.name == "django_ratelimiter"
    ]
    assert lines == ["Limit 'tests.helpers.ok_view sms:{mobile}' rejected a hit."]


def test_next_log_line_reports_suppressed_count(caplog, clock):
    for _ in range(3):
        limiter.hit("k", "0/m")
        clock.advance(30)
    assert caplog.messages[1:] == [
        "Limit 'direct call' rejected a hit. (1 more like this were not logged.)"
    ]


def test_error_report_for_failing_rate_function_hides_password(client, route):
    route(path("", ratelimit(lambda request: 1 / 0)(LoginView.as_view())))
    client.raise_request_exception = False
    request = client.post("/", {"password": "hunter2"}).wsgi_request
    assert "hunter2" not in SafeExceptionReporterFilter().get_post_parameters(request)["password"]


@pytest.mark.parametrize(
    ("language", "expected_text"),
    [
        ("de-AT", "in 5 Minuten"),
        ("es", "en 5 minutos"),
        ("fr", "dans 5 minutes"),
        ("ja", "5分後"),
        ("pt-BR", "em 5 minutos"),
        ("ru", "через 5 минут."),
        ("zh-CN", "5 分钟后"),
    ],
)
def test_rejection_page_uses_accept_language(client, route, language, expected_text):
    route(path("", ratelimit("0/5m")(ok_view)))
    page = client.get("/", headers=BROWSER_HEADERS | {"accept-language": language}).text
    assert expected_text in page
    assert f'lang="{language[:2]}' in page
    assert not any(english_text in page for english_text in ("Too many", "Back to"))


@pytest.mark.parametrize(
    ("referer", "expected_link"),
    [('http://shop.test/a?"', "http://shop.test/a?&quot;"), ("http://other.test/", "/"), ("", "/")],
)
def test_rejection_page_links_only_to_same_host_referer(
    client, route, settings, referer, expected_link
):
    settings.ALLOWED_HOSTS = ["shop.test"]
    route(path("", ratelimit("0/5m")(ok_view)))
    headers = BROWSER_HEADERS | {"referer": referer, "host": "shop.test"}
    assert f'<a href="{expected_link}">' in client.get("/", headers=headers).text
