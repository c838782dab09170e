"""Device cookies, as OWASP describes them: proof that a browser has logged in to an account.

One signed cookie has an entry for each of the last few accounts. An entry is bound to the exact
identifier that was submitted, since identifiers that share a counter can name different accounts.
"""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from secrets import token_urlsafe
from typing import Any, NamedTuple

from django.conf import settings
from django.contrib.auth import get_user_model
from django.core import signing
from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import patch_cache_control

from django_ratelimiter.core.rates import DAY_MS
from django_ratelimiter.keys.users import get_identifiers, is_shared_email

COOKIE_NAME = "ratelimit_device"
_SALT = "django_ratelimiter.device"
_MAX_AGE_MS = 365 * DAY_MS
_MAX_ENTRIES, _MAX_COOKIE_LENGTH = 5, 4096


class DeviceEntry(NamedTuple):
    identifier_digest: str
    user_pk: str
    device_id: str
    expires_at_ms: int
    password_digest: str


def read_entries(request: HttpRequest, now_ms: int) -> list[DeviceEntry]:
    """Return the unexpired entries of the cookie."""
    text = request.COOKIES.get(COOKIE_NAME, "")
    if text.isascii() and 0 < len(text) <= _MAX_COOKIE_LENGTH:
        with suppress(signing.BadSignature):
            entries = map(DeviceEntry._make, signing.Signer(salt=_SALT).unsign_object(text))
            return [entry for entry in entries if entry.expires_at_ms > now_ms]
    return []


def find_device_id(entries: Sequence[DeviceEntry], identifier: str) -> str | None:
    """Return the id in the valid entry for the account of `identifier`. This runs a query."""
    queryset = get_user_model()._default_manager.filter(pk__in=[entry.user_pk for entry in entries])
    users = {str(user.pk): user for user in queryset}
    for entry in entries:
        user = users.get(entry.user_pk)
        if user is None or not _has_current_password(entry, user):
            continue
        if entry.identifier_digest == _compute_digest(identifier) or (
            identifier in get_identifiers(user) and not is_shared_email(identifier, user)
        ):
            return entry.device_id
    return None


def set_device_cookie(
    request: HttpRequest, response: HttpResponseBase, identifier: str, user: Any, now_ms: int
) -> None:
    """Give the browser a new device id, so that a stolen cookie no longer shares its counter."""
    device_id, digest = token_urlsafe(12), _compute_digest(identifier)
    password_digest = _compute_digest(device_id + user.get_session_auth_hash())
    entries = [
        DeviceEntry(digest, str(user.pk), device_id, now_ms + _MAX_AGE_MS, password_digest),
        *(entry for entry in read_entries(request, now_ms) if entry.identifier_digest != digest),
    ]
    response.set_cookie(
        COOKIE_NAME,
        signing.Signer(salt=_SALT).sign_object(entries[:_MAX_ENTRIES]),
        max_age=_MAX_AGE_MS // 1000,
        domain=settings.SESSION_COOKIE_DOMAIN,
        secure=settings.SESSION_COOKIE_SECURE or request.is_secure(),
        httponly=True,
        samesite=settings.SESSION_COOKIE_SAMESITE,
    )
    patch_cache_control(response, private=True)


def _has_current_password(entry: DeviceEntry, user: Any) -> bool:
    auth_hashes = user.get_session_auth_hash(), *user.get_session_auth_fallback_hash()
    return any(
        _compute_digest(entry.device_id + auth_hash) == entry.password_digest
        for auth_hash in auth_hashes
    )


def _compute_digest(text: str) -> str:
    """It needs no secret key: the cookie is signed, and a session auth hash is an HMAC."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
