"""`count_if` and `reset_if`, in decorators and rules on each package's login view."""

import threading
from typing import NamedTuple

import pytest
from allauth.account.models import EmailAddress
from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.models import User
from django.test import Client
from django.urls import include, path
from rest_framework_simplejwt.views import TokenObtainPairView

from django_ratelimiter import ratelimit
from django_ratelimiter.auth import login_failed
from tests.helpers import get_status_codes, run_command, run_concurrently, run_doc_examples

pytestmark = pytest.mark.django_db
FORM, JSON = {}, {"content_type": "application/json"}


class LoginEndpoint(NamedTuple):
    url: str
    field: str
    encoding: dict
    success_status: int  # the status code for a correct password
    failure_status: int

    def __call__(self, name, password="wrong", ip_address="1.2.3.4", client=None):
        data = {self.field: name, "password": password}
        return (client or Client()).post(self.url, data, REMOTE_ADDR=ip_address, **self.encoding)


LOGINS = {
    "LoginView": LoginEndpoint("/login/", "username", FORM, 302, 200),
    "admin": LoginEndpoint("/admin/login/", "username", FORM, 302, 200),
    "allauth": LoginEndpoint("/accounts/login/", "login", FORM, 302, 200),
    "headless browser": LoginEndpoint("/_allauth/browser/v1/auth/login", "email", JSON, 200, 400),
    "headless app": LoginEndpoint("/_allauth/app/v1/auth/login", "email", JSON, 200, 400),
    "simplejwt": LoginEndpoint("/token/", "username", JSON, 200, 401),
}


class EmailBackend(ModelBackend):
    """Authenticate by email address, so the submitted identifier differs from the username."""

    def authenticate(self, request, username=None, password=None, email=None, **_):
        user = User.objects.filter(email__iexact=email or username).first()
        return user if user and user.check_password(password) else None


def build_login_rules(view, key):
    login = {"view": view, "method": "POST"}
    return [
        login | {"rate": "30/5m", "count_if": "django_ratelimiter.auth.login_failed"},
        login | {"rate": "5/5m", "key": key, "reset_if": "django_ratelimiter.auth.logged_in"},
    ]


@pytest.fixture(params=LOGINS)
def log_in(request, configure, route, settings):
    @ratelimit("30/5m", count_if=login_failed)
    @ratelimit("5/5m", key="login:{username}:{ip}", count_if=login_failed)
    class ObtainToken(TokenObtainPairView):
        pass

    login_view = run_doc_examples("docs/logins.md", "Limits on one view")["LogIn"]
    headless_names = ["headless:browser:account:login", "headless:app:account:login"]
    settings.SECRET_KEY = "long enough to sign a token " * 2
    settings.ACCOUNT_RATE_LIMITS = {"login": None, "login_failed": None}
    settings.ACCOUNT_LOGIN_METHODS = {"email"}
    settings.ACCOUNT_SIGNUP_FIELDS = ["email*", "password1*"]
    settings.AUTHENTICATION_BACKENDS = [f"{__name__}.EmailBackend"]
    route(
        path("login/", login_view.as_view(template_name="admin/login.html")),
        path("token/", ObtainToken.as_view()),
        path("accounts/", include("allauth.urls")),
        path("_allauth/", include("allauth.headless.urls")),
    )
    configure(
        rules=[
            *build_login_rules("admin:login", "login:{username}:{ip}"),
            *build_login_rules("account_login", "login:{login}:{ip}"),
            *build_login_rules(headless_names, "login:{email or username}:{ip}"),
        ]
    )
    for name in "alice", "mallory":
        user = User.objects.create_superuser(name, f"{name}@example.com", "right")
        EmailAddress.objects.create(user=user, email=user.email, verified=True, primary=True)
    return LOGINS[request.param]


ALICE, MALLORY = "alice@example.com", "mallory@example.com"


def test_successful_logins_are_never_rejected(log_in):
    assert get_status_codes(log_in, 35, ALICE, "right") == [log_in.success_status] * 35


def test_failed_logins_lock_one_account_at_one_ip(log_in):
    assert get_status_codes(log_in, 4, ALICE) == [log_in.failure_status] * 4
    assert log_in(ALICE, "right").status_code == log_in.success_status
    remaining = 1 if log_in is LOGINS["simplejwt"] else 5
    status_codes = get_status_codes(log_in, remaining + 1, f" {ALICE.upper()}")
    assert status_codes == [log_in.failure_status] * remaining + [429]
    assert log_in(ALICE, "right").status_code == 429
    assert log_in(ALICE, "right", "5.6.7.8").status_code == log_in.success_status
    other_statuses = [
        log_in(f"user{index}@example.com").status_code for index in range(27 - remaining)
    ]
    assert other_statuses == [log_in.failure_status] * (26 - remaining) + [429]


def test_only_5_of_32_concurrent_logins_reach_authentication(log_in, monkeypatch, settings):
    checked_credentials, barrier = [], threading.Barrier(32, timeout=30)

    def authenticate_slowly(self, request, **credentials):
        checked_credentials.append(credentials)
        barrier.wait()  # block until all 32 requests have reached the limiter

    def attempt_login():
        status = log_in(ALICE).status_code
        if status == 429:
            barrier.wait()
        return status

    settings.SESSION_ENGINE = "django.contrib.sessions.backends.cache"
    monkeypatch.setattr(EmailBackend, "authenticate", authenticate_slowly)
    assert sorted(run_concurrently(attempt_login, 32)) == [log_in.failure_status] * 5 + [429] * 27
    assert len(checked_credentials) == 5


def test_login_to_another_account_does_not_reset_failures(log_in, client):
    assert get_status_codes(log_in, 4, ALICE) == [log_in.failure_status] * 4
    assert log_in(MALLORY, "right", client=client).status_code == log_in.success_status
    log_in(ALICE, client=client)  # some views redirect an authenticated user
    assert log_in(ALICE).status_code == 429


@pytest.mark.parametrize("log_in", ["LoginView", "admin"], indirect=True)
def test_login_resets_failures_after_a_reset_by_command(log_in):
    get_status_codes(log_in, 6, ALICE)
    run_command("reset", ALICE)
    get_status_codes(log_in, 4, ALICE)
    assert log_in(ALICE, "right").status_code == log_in.success_status
    assert get_status_codes(log_in, 3, ALICE) == [log_in.failure_status] * 3


def test_conflicting_usernames_do_not_reset_failures(log_in):
    get_status_codes(log_in, 4, ALICE)
    log_in._replace(url=f"{log_in.url}?{log_in.field}={ALICE}")(MALLORY, "right")
    assert get_status_codes(log_in, 2, ALICE) == [log_in.failure_status, 429]


def test_login_by_middleware_does_not_reset_failures(configure, settings, client):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.RemoteUserMiddleware",
    ]
    settings.AUTHENTICATION_BACKENDS = ["django.contrib.auth.backends.RemoteUserBackend"]
    configure(rules=build_login_rules("admin:login", "login:{username}:{ip}"))
    assert get_status_codes(client.post, 4, "/admin/login/", {"username": "alice"}) == [200] * 4
    Client().post("/admin/login/", {"username": "alice"}, REMOTE_USER="mallory")
    assert User.objects.get(username="mallory").last_login
    assert client.post("/admin/login/", {"username": "alice"}).status_code == 429


@pytest.mark.parametrize(("victim", "attacker"), [("jessica", "jeßica"), ("jeßica", "jessica")])
def test_login_to_an_account_with_the_same_key_does_not_reset_failures(configure, victim, attacker):
    configure(rules=build_login_rules("admin:login", "login:{username}:{ip}"))
    for name in victim, attacker:
        User.objects.create_superuser(name, password="right")
    statuses = []
    for _ in range(8):
        statuses.append(LOGINS["admin"](victim).status_code)
        LOGINS["admin"](attacker, "right")
    assert statuses == [200] * 5 + [429] * 3
