"""The authentication backend, against each package's real login view."""

import asyncio
import json
import threading
from base64 import b64encode
from contextlib import suppress
from typing import NamedTuple

import pytest
from allauth.account.models import EmailAddress
from django.contrib import auth
from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.models import User
from django.contrib.auth.views import LoginView
from django.core.cache import cache
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.db.models.signals import post_init
from django.http import HttpResponse
from django.test import Client
from django.urls import include, path
from django.views.debug import ExceptionReporter
from rest_framework.authentication import BasicAuthentication
from rest_framework.authtoken.views import obtain_auth_token
from rest_framework.decorators import api_view, authentication_classes
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.response import Response
from rest_framework_simplejwt.views import TokenObtainPairView

from django_ratelimiter import amake_key, conf, limiter
from django_ratelimiter.http.device_cookies import COOKIE_NAME
from tests.helpers import (
    get_check_ids,
    get_status_codes,
    ok_view,
    run_command,
    run_concurrently,
    run_doc_examples,
)
from tests.test_operations import find_button

pytestmark = pytest.mark.django_db
ADMIN_URL, JSON = "/admin/ratelimiter/limit/", "application/json"


class LoginEndpoint(NamedTuple):
    url: str
    field: str  # "" for HTTP Basic authentication
    content_type: str | None
    success_status: int
    failure_status: int

    def __call__(self, name="alice", password="wrong", ip_address="1.2.3.4", cookie=None):
        client, options = Client(REMOTE_ADDR=ip_address), {}
        if cookie:
            client.cookies[COOKIE_NAME] = cookie
        if self.content_type:
            options["content_type"] = self.content_type
        if not self.field:
            token = b64encode(f"{name}:{password}".encode()).decode()
            return client.post(self.url, headers={"Authorization": f"Basic {token}"})
        return client.post(self.url, {self.field: name, "password": password}, **options)

    def fetch_cookie(self, name="alice"):
        return self(name, "right").cookies[COOKIE_NAME].value


ENDPOINTS = {
    "LoginView": LoginEndpoint("/login/", "username", None, 302, 200),
    "admin": LoginEndpoint("/admin/login/", "username", None, 302, 200),
    "allauth": LoginEndpoint("/accounts/login/", "login", None, 302, 200),
    "headless browser": LoginEndpoint(
        "/_allauth/browser/v1/auth/login", "username", JSON, 200, 400
    ),
    "headless app": LoginEndpoint("/_allauth/app/v1/auth/login", "username", JSON, 200, 400),
    "Basic": LoginEndpoint("/basic/", "", None, 200, 401),
    "token": LoginEndpoint("/token/", "username", JSON, 200, 400),
    "simplejwt": LoginEndpoint("/jwt/", "username", JSON, 200, 401),
    "async": LoginEndpoint("/async/", "username", None, 200, 401),
}
log_in = ENDPOINTS["LoginView"]


class RaisingBackend(ModelBackend):
    def authenticate(self, request, **credentials):
        raise AuthenticationFailed


class ValidatingBackend(ModelBackend):
    def authenticate(self, request, **credentials):
        if user := super().authenticate(request, **credentials):
            return user
        raise ValidationError("The password is wrong.")


class DelegatingBackend(ModelBackend):
    def authenticate(self, request, username="", password=None, token=None):
        if token:
            return User.objects.get(username=token)
        if "@" in username:
            return auth.authenticate(request, username=username.split("@")[0], password=password)
        return None


@api_view(["POST"])
@authentication_classes([BasicAuthentication])
def basic_view(request):
    return Response(status=int(request.query_params.get("status", 200)))


async def async_login_view(request):
    if not (user := await auth.aauthenticate(request, **request.POST.dict())):
        return HttpResponse(status=401)
    await auth.alogin(request, user)
    return HttpResponse()


async def batch_login_view(request):
    checks = [
        auth.aauthenticate(username=name, password=password)
        for name, password in json.loads(request.body)
    ]
    return HttpResponse(str(sum(map(bool, await asyncio.gather(*checks)))))


@pytest.fixture(autouse=True)
def _install_backend(configure, route, settings):
    settings.SECRET_KEY = "long enough to sign a token " * 2
    settings.AUTHENTICATION_BACKENDS = run_doc_examples("docs/logins.md", "Logins")[
        "AUTHENTICATION_BACKENDS"
    ]
    settings.ACCOUNT_RATE_LIMITS = {"login": "9999/m/ip", "login_failed": "9999/m/ip"}
    route(
        path("login/", LoginView.as_view(template_name="admin/login.html")),
        path("basic/", basic_view),
        path("token/", obtain_auth_token),
        path("jwt/", TokenObtainPairView.as_view()),
        path("async/", async_login_view),
        path("batch/", batch_login_view),
        path("ok/", ok_view),
        path("accounts/", include("allauth.urls")),
        path("_allauth/", include("allauth.headless.urls")),
    )
    cache.clear()
    for name in "alice", "mallory":
        user = User.objects.create_superuser(name, f"{name}@example.com", "right")
        EmailAddress.objects.create(user=user, email=user.email, verified=True, primary=True)


@pytest.fixture(params=ENDPOINTS)
def endpoint(request):
    return ENDPOINTS[request.param]


def count_checked_guesses(endpoint, guess_count, name="alice", **options):
    """Send each guess from another IP address."""
    statuses = [
        endpoint(name, ip_address=f"8.8.{index}.8", **options).status_code
        for index in range(guess_count)
    ]
    assert set(statuses) <= {endpoint.failure_status, 429}
    return statuses.count(endpoint.failure_status)


def test_5_of_32_parallel_guesses_are_checked(endpoint, monkeypatch, settings):
    checked_credentials, barrier = [], threading.Barrier(32, timeout=30)

    def check_at_barrier(self, request, **credentials):
        checked_credentials.append(credentials)
        barrier.wait()  # until all 32 requests have reached the limiter

    async def acheck_at_barrier(self, request, **credentials):
        check_at_barrier(self, request, **credentials)

    def send_guess():
        if (status := endpoint().status_code) == 429:
            barrier.wait()
        return status

    settings.SESSION_ENGINE = "django.contrib.sessions.backends.cache"
    monkeypatch.setattr(ModelBackend, "authenticate", check_at_barrier)
    monkeypatch.setattr(ModelBackend, "aauthenticate", acheck_at_barrier)
    assert sorted(run_concurrently(send_guess, 32)) == [endpoint.failure_status] * 5 + [429] * 27
    assert len(checked_credentials) == 5


def test_owner_logs_in_during_guesses_from_200_addresses(endpoint):
    cookie = endpoint.fetch_cookie()
    assert count_checked_guesses(endpoint, 200) == 10
    assert endpoint("alice", "right").status_code == 429
    assert endpoint("alice", "right", cookie=cookie).status_code == endpoint.success_status


def test_good_logins_are_not_counted_and_clear_nothing(endpoint):
    assert get_status_codes(endpoint, 4) == [endpoint.failure_status] * 4
    for name in "alice", "mallory":
        assert get_status_codes(endpoint, 35, name, "right") == [endpoint.success_status] * 35
    assert get_status_codes(endpoint, 2, "ALICE") == [endpoint.failure_status, 429]


def test_password_check_takes_up_to_two_round_trips(endpoint, server, client):
    def count_round_trips(send_request, *args):
        initial_count = server.count_round_trips()
        send_request(*args)
        return server.count_round_trips() - initial_count

    get_status_codes(endpoint, 6, "nobody")  # these load the scripts
    endpoint("mallory", "right")
    assert count_round_trips(client.get, "/ok/") == 0
    passwords = [*["wrong"] * 4, "right", "wrong", "wrong"]
    assert [count_round_trips(endpoint, "alice", password) for password in passwords] == [
        1,
        1,
        1,
        1,
        2,
        2,
        2,
    ]


def test_rejection_is_the_same_for_an_unknown_account(endpoint):
    responses = [[endpoint(name) for _ in range(6)][-1] for name in ("alice", "nobody")]
    assert [(value.status_code, value["Retry-After"]) for value in responses] == [(429, "300")] * 2
    assert responses[0].content == responses[1].content


def test_one_address_gets_30_guesses_over_all_accounts():
    assert [log_in(f"user{index}").status_code for index in range(31)] == [200] * 30 + [429]


def test_invalid_cookie_is_ignored(clock):
    expired_cookie = log_in.fetch_cookie()
    clock.advance(365 * 86_400)
    outdated_cookie, other_cookie = log_in.fetch_cookie(), log_in.fetch_cookie("mallory")
    alice = User.objects.get(username="alice")
    alice.set_password("right")
    alice.save()
    valid_cookie = log_in.fetch_cookie()
    forged_cookie = valid_cookie.partition(":")[0] + ":" + other_cookie.partition(":")[2]
    assert count_checked_guesses(log_in, 11) == 10
    for cookie in expired_cookie, outdated_cookie, other_cookie, forged_cookie, "é:é", "x" * 5000:
        assert log_in("alice", "right", cookie=cookie).status_code == 429
    assert log_in("alice", "right", cookie=valid_cookie).status_code == 302


def test_stolen_cookie_has_only_its_own_allowance():
    stolen_cookie, own_cookie = log_in.fetch_cookie(), log_in.fetch_cookie()
    assert count_checked_guesses(log_in, 40, cookie=stolen_cookie) == 10
    for cookie in own_cookie, None:
        assert log_in("alice", "right", cookie=cookie).status_code == 302


def test_cookie_of_an_account_with_the_same_key_is_ignored():
    User.objects.create_user("Alice", password="right")
    cookies = [log_in.fetch_cookie("Alice") for _ in range(3)]
    assert [count_checked_guesses(log_in, 11, cookie=cookie) for cookie in cookies] == [10, 0, 0]


def test_cookie_is_protected_and_holds_the_last_five_accounts(client, settings):
    settings.SESSION_COOKIE_SECURE = True
    for index in range(6):
        User.objects.create_user(f"user{index}", password="right")
        response = client.post("/login/", {"username": f"user{index}", "password": "right"})
    cookie = response.cookies[COOKIE_NAME]
    assert (cookie["httponly"], cookie["secure"], cookie["samesite"]) == (True, True, "Lax")
    for name, expected_status in ("user0", 429), ("user1", 302):
        count_checked_guesses(log_in, 10, name)
        assert log_in(name, "right", cookie=cookie.value).status_code == expected_status


def test_good_basic_login_is_refunded_for_any_response_status():
    endpoint = ENDPOINTS["Basic"]._replace(url="/basic/?status=404")
    assert get_status_codes(endpoint, 8, "alice", "right") == [404] * 8


def test_failure_without_a_signal_stays_counted(settings):
    settings.AUTHENTICATION_BACKENDS = [
        settings.AUTHENTICATION_BACKENDS[0],
        f"{__name__}.RaisingBackend",
    ]
    assert get_status_codes(ENDPOINTS["simplejwt"], 6) == [401] * 5 + [429]


@pytest.mark.parametrize("name", ["alice", "nobody"])
def test_exception_that_a_form_renders_with_200_stays_counted(settings, name):
    settings.AUTHENTICATION_BACKENDS[1] = f"{__name__}.ValidatingBackend"
    responses = [log_in(name) for _ in range(6)]
    assert [response.status_code for response in responses] == [200] * 5 + [429]
    assert not any(COOKIE_NAME in response.cookies for response in responses)


@pytest.mark.parametrize("name", ["LoginView", "token"])
def test_backend_that_calls_authenticate_is_refunded(settings, name):
    settings.AUTHENTICATION_BACKENDS.insert(1, f"{__name__}.DelegatingBackend")
    statuses = get_status_codes(ENDPOINTS[name], 7, "alice@example.com", "right")
    assert statuses == [ENDPOINTS[name].success_status] * 7


@pytest.mark.parametrize("is_token_first", [True, False])
def test_token_of_another_user_does_not_refund_a_guess(settings, route, client, is_token_first):
    def confirm_view(request):
        if is_token_first:
            request.user = auth.authenticate(request, token="mallory")
        with suppress(ValidationError):
            auth.authenticate(request, username="alice", password="wrong")
        if not is_token_first:
            auth.authenticate(request, token="mallory")
        return HttpResponse(status=401)

    settings.AUTHENTICATION_BACKENDS[1:] = [
        f"{__name__}.{name}Backend" for name in ("Delegating", "Validating")
    ]
    route(path("", confirm_view))
    assert get_status_codes(client.post, 6, "/") == [401] * 5 + [429]


def test_no_receiver_remains_after_a_login(endpoint):
    assert endpoint("alice", "right").status_code == endpoint.success_status
    assert not post_init.has_listeners(User)


@pytest.mark.parametrize("address", ["alice@example.com", "second@example.com"])
def test_address_of_another_account_as_username_gets_no_cookie(address):
    alice = User.objects.get(username="alice")
    EmailAddress.objects.create(user=alice, email="second@example.com")
    User.objects.create_user(address, "twin@example.com", "right")
    response = log_in(address, "right")
    assert (response.status_code, COOKIE_NAME in response.cookies) == (302, False)


@pytest.mark.parametrize("name", ["alice@example.com", "alice"])
def test_cookie_does_not_cover_an_email_that_names_another_account(name):
    cookie = log_in.fetch_cookie("mallory")
    User.objects.filter(username="mallory").update(email=name)
    assert [count_checked_guesses(log_in, 11, name, cookie=value) for value in (None, cookie)] == [
        10,
        0,
    ]


@pytest.mark.parametrize("attacked_name", ["alice", "alice@example.com"])
def test_owner_reauthenticates_during_guesses_at_either_name(client, attacked_name):
    client.post("/accounts/login/", {"login": "alice", "password": "right"})
    assert count_checked_guesses(log_in, 11, attacked_name) == 10
    assert client.post("/accounts/reauthenticate/", {"password": "right"}).status_code == 302


def test_documented_allauth_setting_admits_the_owner(settings):
    examples = run_doc_examples("docs/logins.md", "The owner is not locked out")
    settings.ACCOUNT_RATE_LIMITS = examples["ACCOUNT_RATE_LIMITS"]
    endpoint = ENDPOINTS["allauth"]
    cookie = endpoint.fetch_cookie()
    assert count_checked_guesses(endpoint, 20) == 10
    assert endpoint("alice", "right", cookie=cookie).status_code == 302


def test_cookie_is_valid_with_a_fallback_secret_key(settings):
    cookie = log_in.fetch_cookie()
    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "rotated", [settings.SECRET_KEY]
    count_checked_guesses(log_in, 10)
    assert log_in("alice", "right", cookie=cookie).status_code == 302


def test_accents_and_dotless_i_share_the_counter():
    names = "alice", "al\N{LATIN SMALL LETTER DOTLESS I}ce", "ALÍCE", "alicé"
    assert [count_checked_guesses(log_in, 4, name) for name in names] == [4, 4, 2, 0]


def test_support_unblocks_a_name_with_accents():
    User.objects.create_user("José", password="right")
    get_status_codes(log_in, 6, "José")
    count_checked_guesses(log_in, 6, "José")
    run_command("reset", "José")
    assert log_in("José", "right").status_code == 302


def test_amake_key_loads_the_user(route, client):
    async def key_view(request):
        return HttpResponse(await amake_key("u:{user}", request))

    route(path("", key_view))
    client.force_login(alice := User.objects.get(username="alice"))
    assert client.get("/").text == f"u:{alice.pk}"


def test_every_check_of_one_request_is_counted(client):
    guesses = [["alice", "wrong"]] * 3 + [["mallory", "right"]] + [["alice", "wrong"]] * 2
    assert client.post("/batch/", guesses, JSON).text == "1"
    assert [limiter.attempts(f"account:{name}") for name in ("alice", "mallory")] == [5, 0]
    assert client.post("/batch/", [["alice", "right"]], JSON).status_code == 429


def test_second_identifier_does_not_hide_the_account(client):
    for index in range(6):
        data = {"username": f"other{index}", "email": "alice@example.com", "password": "wrong"}
        response = client.post("/async/", data)
    assert (response.status_code, limiter.attempts("account:other5")) == (429, 0)


def test_allauth_limits_still_apply(settings):
    del settings.ACCOUNT_RATE_LIMITS
    assert get_status_codes(ENDPOINTS["allauth"], 8, "alice", "right") == [302] * 8
    assert "Too many failed login attempts" in [ENDPOINTS["allauth"]() for _ in range(6)][-1].text


def test_password_reaches_no_key_log_or_error_report(configure, server, caplog):
    def raise_error(request):
        raise RuntimeError("The callback failed.")

    password = "".join(reversed("1drowssap-terces"))
    with server.client.monitor() as monitor:
        get_status_codes(log_in, 7, "alice", password)
        server.client.echo("end")
        commands = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))
    configure(login={"per_ip": {"skip_if": raise_error}})
    reports = []
    for url in "/token/", "/async/":
        client = Client(raise_request_exception=False)
        response = client.post(url, {"username": "alice", "password": password})
        reports.append(
            ExceptionReporter(response.wsgi_request, *response.exc_info).get_traceback_html()
        )
    assert [("The callback failed" in report) for report in reports] == [True, True]
    assert password not in str([commands, caplog.text, reports])


def test_sessions_and_test_logins_do_not_use_the_backend(client):
    client.force_login(User.objects.get(username="alice"))
    assert client.session[auth.BACKEND_SESSION_KEY] == "django.contrib.auth.backends.ModelBackend"
    assert all(client.login(username="alice", password="right") for _ in range(12))
    assert client.get("/admin/").status_code == 200


@pytest.mark.parametrize("interface", ["command", "admin"])
def test_support_unblocks_a_user_by_name(client, interface):
    cookie = log_in.fetch_cookie()
    count_checked_guesses(log_in, 11, cookie=cookie)
    get_status_codes(log_in, 5)
    count_checked_guesses(log_in, 6)
    if interface == "command":
        assert "login_per_account_and_ip" in run_command("status", "alice@example.com")
        run_command("reset", "alice")
    else:
        client.force_login(User.objects.get(username="mallory"))
        page = client.post(ADMIN_URL, {"q": "alice"})
        assert "login_per_account" in page.text
        client.post(ADMIN_URL, {"q": "alice"} | find_button(page, "Unblock"))
    assert [log_in("alice", "right", cookie=value).status_code for value in (None, cookie)] == [
        302,
        302,
    ]


def test_limits_are_listed_and_can_be_overridden(clock):
    names = {row["name"] for row in json.loads(run_command("rules", "--json"))}
    assert names == {f"login_per_{name}" for name in ("ip", "account", "account_and_ip", "device")}
    run_command("override", "login_per_account", "2", "Alice")
    assert [count_checked_guesses(log_in, 4, name) for name in ("alice", "mallory")] == [2, 4]
    clock.advance(2)
    log_in("nobody")
    assert "login_per_account " in run_command("top", "--once")


def test_documented_defaults_are_the_defaults(configure):
    def describe_limits():
        return [limit.options.rate for limit in conf.get_runtime().login_limits]

    default_rates = describe_limits()
    configure(**run_doc_examples("docs/logins.md", "The limits")["LIMITER"])
    assert describe_limits() == default_rates


def test_options_disable_or_ban(configure):
    configure(login={"per_account": None, "Per IP": {"rate": "2/m", "ban": ["15m", "1h"]}})
    assert count_checked_guesses(log_in, 20) == 20
    assert [log_in() for _ in range(3)][-1]["Retry-After"] == "900"
    assert COOKIE_NAME not in log_in("alice", "right", "9.9.9.9").cookies


@pytest.mark.parametrize("limiter_settings", [{"enable": False}, {"ip_whitelist": ["1.2.3.4"]}])
def test_exempt_client_is_not_limited(configure, limiter_settings):
    configure(**limiter_settings)
    assert get_status_codes(log_in, 12) == [200] * 12


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ({"per_user": "1/m"}, "login limit"),
        ({"per_ip": "x"}, "per_ip: "),
        ({"per_ip": {"key": "*"}}, "option"),
        (None, "dict"),
    ],
)
def test_invalid_setting_is_rejected(configure, value, expected_message):
    with pytest.raises(ImproperlyConfigured, match=expected_message):
        configure(login=value)


def test_check_requires_the_backend_first_and_the_middleware(settings):
    backends = settings.AUTHENTICATION_BACKENDS
    assert get_check_ids() == []
    for settings.AUTHENTICATION_BACKENDS in backends[::-1], backends[:1], backends * 2:
        assert get_check_ids() == ["E001"]
    settings.AUTHENTICATION_BACKENDS, settings.MIDDLEWARE = backends, settings.MIDDLEWARE[:-1]
    assert get_check_ids() == ["E001"]


def test_captcha_recipe_applies_after_three_failures(route, client):
    form = run_doc_examples(
        "docs/logins.md",
        "A CAPTCHA after three failures",
        is_captcha_solved=lambda request: "captcha" in request.POST,
    )["LoginForm"]
    route(
        path(
            "login/", LoginView.as_view(authentication_form=form, template_name="admin/login.html")
        )
    )
    assert ["Solve the CAPTCHA" in log_in().text for _ in range(4)] == [False] * 3 + [True]
    data = {"username": "alice", "password": "right"}
    assert [client.post("/login/", data | extra).status_code for extra in ({}, {"captcha": 1})] == [
        200,
        302,
    ]
