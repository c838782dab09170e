"""The authentication backend that limits password checks, and callbacks for login views."""

import re
from collections.abc import Mapping

from django.contrib.auth import get_user_model
from django.contrib.auth.signals import user_logged_in, user_login_failed
from django.core.exceptions import PermissionDenied
from django.dispatch import Signal, receiver
from django.http import HttpRequest, HttpResponseBase
from django.views.decorators.debug import sensitive_variables

from django_ratelimiter import conf
from django_ratelimiter.compat import get_django_request
from django_ratelimiter.executors import ASYNC, SYNC, Executor, run_sync
from django_ratelimiter.http import logins
from django_ratelimiter.http.context import LoginAttempt, current_context, get_request_state
from django_ratelimiter.http.user_observer import end_observation

__all__ = ["RateLimitBackend", "count_login_failures", "denied", "logged_in", "login_failed"]

_IDENTIFIER_NAMES = "username", "email", "phone"
_PASSWORD_NAME_PATTERN = re.compile("pass|pwd", re.IGNORECASE)
#: It includes the names whose values Django hides from `user_login_failed`.
_SECRET_NAME_PATTERN = re.compile("pass|pwd|api|token|key|secret|signature|otp|code", re.IGNORECASE)
_MAX_IDENTIFIERS = 4


class RateLimitBackend:
    """Limits the password checks of the backends that follow it. It authenticates nobody.

    It has no `get_user`, so sessions and `force_login` use the next backend.
    """

    @sensitive_variables()
    def authenticate(self, request: HttpRequest | None, /, **credentials: object) -> None:
        """Count a password check. Raise `PermissionDenied`, which prevents it, at a limit."""
        if _has_password(credentials):
            run_sync(_count_attempt(SYNC, request, _get_identifiers(credentials)))
        else:
            end_observation()

    @sensitive_variables()
    async def aauthenticate(self, request: HttpRequest | None, /, **credentials: object) -> None:
        """The async variant of `authenticate`."""
        if _has_password(credentials):
            await _count_attempt(ASYNC, request, _get_identifiers(credentials))
        else:
            end_observation()


def count_login_failures(request: HttpRequest, username: str) -> int:
    """Return the recent failed logins that count against `username`, for the client of `request`.

    Args:
        request: The login request.
        username: The text that it passes to `authenticate()`.
    """
    django_request, runtime = get_django_request(request), conf.get_runtime()
    return run_sync(logins.count_failures(SYNC, runtime, django_request, username))


def logged_in(request: HttpRequest, response: HttpResponseBase) -> bool:
    """Return True if `request` logged a user in, and failed no password check."""
    return _get_login_signals(request) == {user_logged_in}


def login_failed(request: HttpRequest, response: HttpResponseBase) -> bool:
    """Return True if `request` failed a password check."""
    return user_login_failed in _get_login_signals(request)


def denied(request: HttpRequest, response: HttpResponseBase) -> bool:
    """Return True if `response` is a 401 or a 403. DRF sends either for invalid credentials."""
    return response.status_code in (401, 403)


@receiver([user_logged_in, user_login_failed])
def _record_login_signal(signal: Signal, **_: object) -> None:
    """Use the current context's request, because `authenticate()` is often called without one."""
    if (context := current_context.get()) is None:
        return
    state = get_request_state(context.django_request)
    is_before_view = context is state.rules_context and context.request.resolver_match is None
    # A login by a middleware, such as RemoteUserMiddleware, has checked no password.
    if not (signal is user_logged_in and is_before_view):
        state.login_signals |= {signal}


def _get_login_signals(request: HttpRequest) -> frozenset[Signal]:
    return get_request_state(get_django_request(request)).login_signals


async def _count_attempt(executor: Executor, request: object, identifiers: list[str]) -> None:
    if (django_request := _find_request(request)) is None:
        return
    attempt = await logins.start_attempt(executor, conf.get_runtime(), django_request, identifiers)
    if attempt.rejection or attempt.error:
        raise PermissionDenied


@receiver(user_login_failed)
def _record_failure(credentials: Mapping[str, object], request: object = None, **_: object) -> None:
    """Async checks can overlap. If Django has masked the identifier, use the newest attempt."""
    if _has_password(credentials) and (attempts := _list_open_attempts(request)):
        identifiers = _get_identifiers(credentials)
        matches = [attempt for attempt in attempts if attempt.identifiers == identifiers]
        (matches or attempts)[0].has_failed = True


@receiver(user_logged_in)
def _record_login(request: object, user: object, **_: object) -> None:
    for attempt in _list_open_attempts(request)[:1]:
        attempt.logged_in_user = user


def _list_open_attempts(request: object) -> list[LoginAttempt]:
    """Return the attempts whose outcome is unknown, the newest one first."""
    django_request = _find_request(request)
    attempts = get_request_state(django_request).login_attempts if django_request else ()
    return [
        attempt
        for attempt in reversed(attempts)
        if not (attempt.has_failed or attempt.logged_in_user)
    ]


def _find_request(request: object) -> HttpRequest | None:
    """Prefer the middleware's request: `authenticate()` may get none, or a mock request."""
    context = current_context.get()
    request = context.django_request if context else get_django_request(request)
    return request if isinstance(request, HttpRequest) else None


def _has_password(credentials: Mapping[str, object]) -> bool:
    return any(map(_PASSWORD_NAME_PATTERN.search, credentials))


def _get_identifiers(credentials: Mapping[str, object]) -> list[str]:
    """Return the distinct values that may name the account."""
    known_names = str(get_user_model().USERNAME_FIELD), *_IDENTIFIER_NAMES
    names = [name for name in known_names if credentials.get(name)] or [
        name
        for name, value in sorted(credentials.items())
        if isinstance(value, str) and value and not _SECRET_NAME_PATTERN.search(name)
    ]
    values = [str(credentials[name]) for name in names]
    return list(dict.fromkeys(values))[:_MAX_IDENTIFIERS]
