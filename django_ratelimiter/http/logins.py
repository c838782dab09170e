"""Password checks: each is counted before it runs, and refunded at the response if it succeeded.

Nothing here receives a password.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from django.contrib.auth import get_user_model
from django.http import HttpRequest, HttpResponseBase

from django_ratelimiter.compat import get_cached_user
from django_ratelimiter.engine.key_index import index_key, is_exhausted
from django_ratelimiter.executors import Executor
from django_ratelimiter.http import device_cookies
from django_ratelimiter.http.context import (
    LoginAttempt,
    RateLimitContext,
    create_standalone_context,
    get_request_state,
)
from django_ratelimiter.http.decisions import start_operation
from django_ratelimiter.http.enforcement import enforce_limits
from django_ratelimiter.http.finalization import handle_rejection, refund_permits
from django_ratelimiter.http.permits import PermitBuilder
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.keys.users import get_identifiers, is_shared_email
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.logins import USERNAME_PLACEHOLDER


async def start_attempt(
    executor: Executor, runtime: Runtime, request: HttpRequest, identifiers: Sequence[str]
) -> LoginAttempt:
    """Count a password check for each account that `identifiers` may name, and once by address."""
    attempt = LoginAttempt(identifiers, initial_user=_get_backend_user(request))
    get_request_state(request).login_attempts += (attempt,)
    try:
        await _enforce_attempt(executor, runtime, request, attempt)
        attempt.user_observer.start()
    except Exception as error:
        # The middleware raises it. From here, its report would show the callers' passwords.
        attempt.error, request.sensitive_post_parameters = error, "__ALL__"  # type: ignore[attr-defined]
    return attempt


async def _enforce_attempt(
    executor: Executor, runtime: Runtime, request: HttpRequest, attempt: LoginAttempt
) -> None:
    identifiers = attempt.identifiers
    identifiers_by_key = {USERNAME_PLACEHOLDER.normalize_value(text): text for text in identifiers}
    # Two spellings of one key may name two accounts, and a device cookie is for only one.
    is_unambiguous = len(identifiers_by_key) == len(identifiers)
    for index, identifier in enumerate(identifiers_by_key.values() or [""]):
        limits, values = await _select_limits(
            executor, runtime, request, identifier, accepts_cookie=is_unambiguous
        )
        if index == 0 and runtime.login_limits.per_ip:
            limits = (runtime.login_limits.per_ip, *limits)
        attempt.contexts.append(context := create_standalone_context(runtime, request))
        context.login_values = values
        attempt.rejection = await enforce_limits(executor, context, limits)
        if attempt.rejection:
            await _refund_attempt(executor, attempt)
            break


async def finish_attempts(
    executor: Executor, context: RateLimitContext, response: HttpResponseBase
) -> HttpResponseBase:
    """Refund the successful checks of the request. Return `response`, or that of a rejection."""
    state, rejection = get_request_state(context.django_request), None
    attempts, state.login_attempts = state.login_attempts, ()
    observed_users = [attempt.user_observer.stop() for attempt in attempts]
    is_single_attempt = len(attempts) == 1
    request_user = _get_backend_user(context.django_request) if is_single_attempt else None
    for attempt, observed_user in zip(attempts, observed_users, strict=True):
        if attempt.error:
            raise attempt.error
        rejection = rejection or attempt.rejection
        user = (
            observed_user
            or attempt.logged_in_user
            or _find_named_user(observed_users, attempt.identifiers)
            or (None if request_user is attempt.initial_user else request_user)
        )
        # A backend can fail by an exception, with no signal. So only a user proves success.
        if attempt.rejection or attempt.has_failed or user is None:
            await _index_exhausted_keys(executor, attempt)
            continue
        await _refund_attempt(executor, attempt)
        is_known_client = attempt.has_device_cookie and not attempt.logged_in_user
        if is_single_attempt and len(attempt.identifiers) == 1 and not is_known_client:
            await _issue_device_cookie(executor, context, response, attempt.identifiers[0], user)
    return await handle_rejection(executor, context, rejection) if rejection else response


async def count_failures(
    executor: Executor, runtime: Runtime, request: HttpRequest, identifier: str
) -> int:
    """Return the highest count among the limits of an account, for the client of `request`."""
    limits, values = await _select_limits(
        executor, runtime, request, identifier, accepts_cookie=True
    )
    engine, client = runtime.engine, runtime.clients.resolve_request(request)
    builder = PermitBuilder(engine, client, request, {}, values)
    resolved_limits = [await builder.resolve_limit(executor, limit) for limit in limits]
    requests = tuple(chain(*(resolved.requests for resolved in resolved_limits)))
    if not requests:
        return 0
    decision = await engine.peek_permits(
        engine.start_operation(executor), engine.prepare_batch(requests)
    )
    return max(status.used for status in decision.statuses)


async def _select_limits(
    executor: Executor,
    runtime: Runtime,
    request: HttpRequest,
    identifier: str,
    *,
    accepts_cookie: bool,
) -> tuple[tuple[Limit, ...], dict[str, str]]:
    """Return the limits of the account of `identifier`, and the values of their keys."""
    values = {"username": USERNAME_PLACEHOLDER.normalize_value(identifier)}
    if not values["username"]:
        return (), values
    if accepts_cookie and runtime.login_limits.per_device:
        now_ms = runtime.engine.start_operation(executor).now_ms
        if entries := device_cookies.read_entries(request, now_ms):
            device_id = await executor.call_blocking(
                device_cookies.find_device_id, entries, identifier
            )
            values |= {"device": device_id} if device_id else {}
    return runtime.login_limits.select_account_limits("device" in values), values


async def _refund_attempt(executor: Executor, attempt: LoginAttempt) -> None:
    for context in attempt.contexts:
        await refund_permits(executor, context)


async def _index_exhausted_keys(executor: Executor, attempt: LoginAttempt) -> None:
    """Index the keys that have two values, so that a search by username finds them."""
    for context in attempt.contexts:
        for status in chain(*(decision.statuses for decision in context.decisions)):
            template = status.permit_request.owner.options.key
            if len(template.placeholders) > 1 and context.login_values and is_exhausted(status):
                operation, engine = start_operation(executor, context), context.runtime.engine
                await index_key(
                    engine, operation, status, template.text, [context.login_values["username"]]
                )


async def _issue_device_cookie(
    executor: Executor,
    context: RateLimitContext,
    response: HttpResponseBase,
    identifier: str,
    user: Any,
) -> None:
    runtime = context.runtime
    if not (runtime.login_limits.per_device and runtime.engine.is_enabled):
        return
    # With a shared address, each login to one account would permit more guesses at the other.
    if isinstance(user, get_user_model()) and not await executor.call_blocking(
        is_shared_email, identifier, user
    ):
        now_ms = runtime.engine.start_operation(executor).now_ms
        device_cookies.set_device_cookie(context.django_request, response, identifier, user, now_ms)


def _find_named_user(users: Sequence[object], identifiers: Sequence[str]) -> object:
    """Find the result of a backend that calls `authenticate()` itself, which is another attempt."""
    keys = set(map(USERNAME_PLACEHOLDER.normalize_value, identifiers))
    for user in users:
        names = get_identifiers(user) if isinstance(user, get_user_model()) else []
        if not keys.isdisjoint(map(USERNAME_PLACEHOLDER.normalize_value, names)):
            return user
    return None


def _get_backend_user(request: HttpRequest) -> object:
    """Return a user that DRF or Ninja got from `authenticate()`, which sets its `backend`."""
    users = get_cached_user(request), vars(request).get("auth")
    return next((user for user in users if hasattr(user, "backend")), None)
