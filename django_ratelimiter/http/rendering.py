"""The body of an error response: problem JSON (RFC 9457), or a localized HTML page."""

import json
from functools import cache, lru_cache
from http.client import responses
from pathlib import Path

from django.conf import settings
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.http import HttpRequest
from django.template import Context, Engine
from django.utils import translation
from django.utils.html import escape
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.translation import gettext, ngettext

from django_ratelimiter.core.rates import round_up_duration
from django_ratelimiter.exceptions import BLOCKED, DEFAULT_MESSAGE, UNAVAILABLE

#: Bounds the size of a cache entry. A custom message or a Referer can contain client input.
_MAX_CACHED_TEXT_LENGTH = 1000


def render_problem_json(
    request: HttpRequest, status_code: int, message: str, retry_after_seconds: int, code: str
) -> bytes:
    """Return the problem JSON body. It omits a `retry_after_seconds` of 0, and an empty `code`."""
    language = getattr(request, "LANGUAGE_CODE", None) or _get_default_language()
    is_cacheable = len(message) <= _MAX_CACHED_TEXT_LENGTH
    build_body = _build_problem_json if is_cacheable else _build_problem_json.__wrapped__
    return build_body(language, status_code, message, retry_after_seconds, code)


def render_html_page(
    request: HttpRequest, status_code: int, message: str, retry_after_seconds: int
) -> bytes:
    """Return the HTML body. It links to the Referer if that is on the same host, else to "/"."""
    referer = request.META.get("HTTP_REFERER", "")
    is_safe_referer = len(referer) <= _MAX_CACHED_TEXT_LENGTH and url_has_allowed_host_and_scheme(
        referer, request.headers.get("Host")
    )
    back_url = referer if is_safe_referer else "/"
    language = getattr(request, "LANGUAGE_CODE", None)
    if not language:
        language = translation.get_language_from_request(request)
    is_cacheable = len(message) <= _MAX_CACHED_TEXT_LENGTH
    build_body = _build_html_page if is_cacheable else _build_html_page.__wrapped__
    return build_body(language, status_code, message, retry_after_seconds, back_url)


def translate_message(message: str) -> str:
    """Translate a built-in `message`. Return a custom one unchanged: its project translates it."""
    return gettext(message) if message in (DEFAULT_MESSAGE, BLOCKED, UNAVAILABLE) else message


def format_retry_message(retry_after_seconds: int) -> str:
    """Return the localized retry sentence, with `retry_after_seconds` rounded up to one unit."""
    count, unit = round_up_duration(retry_after_seconds)
    messages_by_unit = {
        "second": ngettext(
            "You can try again in %d second.", "You can try again in %d seconds.", count
        ),
        "minute": ngettext(
            "You can try again in %d minute.", "You can try again in %d minutes.", count
        ),
        "hour": ngettext("You can try again in %d hour.", "You can try again in %d hours.", count),
        "day": ngettext("You can try again in %d day.", "You can try again in %d days.", count),
    }
    return messages_by_unit[unit] % count


@cache
def _get_default_language() -> str:
    """Return `LANGUAGE_CODE`. Reading a setting would take a tenth of a cached rejection's time."""
    return str(settings.LANGUAGE_CODE)


@receiver(setting_changed)
def _clear_default_language(**_: object) -> None:
    _get_default_language.cache_clear()


@lru_cache(maxsize=256)
def _build_problem_json(
    language: str, status_code: int, message: str, retry_after_seconds: int, code: str
) -> bytes:
    title = responses.get(status_code, "Refused")
    with translation.override(language):
        body = {
            "type": "about:blank",
            "title": title,
            "status": status_code,
            "detail": translate_message(message),
        }
        if code:
            body["code"] = code
        if retry_after_seconds:
            body["retry_after"] = retry_after_seconds
            body["retry_after_text"] = format_retry_message(retry_after_seconds)
    return json.dumps(body).encode()


@lru_cache(maxsize=256)
def _build_html_page(
    language: str, status_code: int, message: str, retry_after_seconds: int, back_url: str
) -> bytes:
    with translation.override(language):
        title = gettext("Too many requests") if status_code == 429 else gettext("Request refused")
        has_translation = gettext("Request refused") != "Request refused"
        context = {
            "language": language if has_translation else "en",
            "status": status_code,
            "title": title,
            "message": escape(translate_message(message)),
            "wait": format_retry_message(retry_after_seconds) if retry_after_seconds else "",
            "back": back_url,
            "go_back": gettext("Back to the site"),
        }
    template = _get_template_engine().get_template("django_ratelimiter/rejection.html")
    return template.render(Context(context)).encode(errors="replace")


@lru_cache
def _get_template_engine() -> Engine:
    """Return a standalone template engine, because a project's TEMPLATES may be empty."""
    return Engine(dirs=[str(Path(__file__).parents[1] / "templates")])
