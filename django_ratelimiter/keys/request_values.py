"""Resolving the values of placeholders from a request."""

from collections.abc import Mapping
from contextlib import suppress

from django.http import HttpRequest
from django.http.request import HttpHeaders
from django.utils.translation import gettext as _

from django_ratelimiter.compat import get_django_request, get_stream_size
from django_ratelimiter.executors import Executor
from django_ratelimiter.keys import bodies, users
from django_ratelimiter.keys.bodies import InvalidRequestError, ParsedBody
from django_ratelimiter.keys.templates import USER_PLACEHOLDER, Placeholder

_MAX_VALUE_COUNT = 8  # for one placeholder in one request
_LARGE_BODY_BYTES = 16_384


class RequestValues:
    """Resolves placeholders for one request. It parses the body at most once."""

    def __init__(self, request: HttpRequest, route_kwargs: Mapping[str, object]) -> None:
        self.request = request  # a DRF `Request` in a DRF handler
        self._django_request = get_django_request(request)
        resolver_match = self._django_request.resolver_match
        self._route_kwargs = resolver_match.kwargs if resolver_match else route_kwargs
        self._body_cache: list[ParsedBody | None] = []  # empty until the body is parsed

    async def resolve_value(self, executor: Executor, placeholder: Placeholder) -> str:
        """Return the normalized value of `placeholder`, or "" if it is missing.

        Raises:
            InvalidRequestError: The request is malformed, or has conflicting or too many values.
        """
        if placeholder is USER_PLACEHOLDER:
            if users.is_user_loaded(self._django_request):
                return users.get_user_id(self.request)
            return await executor.call_blocking(users.get_user_id, self.request)
        if placeholder.is_attribute:
            value = await executor.call_blocking(
                users.resolve_attribute, self.request, placeholder.source, placeholder.name
            )
            return placeholder.normalize_value(value)
        if self._django_request.content_type == bodies.MULTIPART:  # parsing may write to disk
            return await executor.call_blocking(self._resolve_field, placeholder)
        return self._resolve_field(placeholder)

    def reads_body(self, placeholder: Placeholder) -> bool:
        """Return True if resolving `placeholder` may parse the body."""
        return any(map(self._is_body_field, (placeholder, *placeholder.alternatives)))

    def has_large_body(self) -> bool:
        """Return True if the declared or buffered body size exceeds `_LARGE_BODY_BYTES`."""
        content_length = self._django_request.META.get("CONTENT_LENGTH") or ""
        # Check the digit count first, because `int` raises for a very long string.
        if content_length.isdecimal() and (
            len(content_length) > 9 or int(content_length) > _LARGE_BODY_BYTES
        ):
            return True
        # Under ASGI, a request can have a body without a Content-Length header.
        return get_stream_size(self._django_request) > _LARGE_BODY_BYTES

    def _resolve_field(self, placeholder: Placeholder) -> str:
        """Return the one normalized value of `placeholder` and its alternatives, or ""."""
        raw_values: list[object] = []
        for alternative in placeholder, *placeholder.alternatives:
            alternative_values = self._get_raw_values(alternative)
            if alternative_values is None:
                return ""  # the view may read a different value from the unparsable source
            raw_values += alternative_values
        if len(raw_values) == 1:
            return placeholder.normalize_value(raw_values[0])
        name = placeholder.text
        if len(raw_values) > _MAX_VALUE_COUNT:
            raise InvalidRequestError(_('The field "%s" was sent too often. Send it once.') % name)
        # A list normalizes to "", so it conflicts with a scalar value: the view may use either.
        values = {
            placeholder.normalize_value(value)
            for value in raw_values
            if value is not None and value != ""
        }
        if len(values) > 1:
            raise InvalidRequestError(
                _('The field "%s" was sent with different values. Send it once.') % name
            )
        return values.pop() if values else ""

    def _get_raw_values(self, placeholder: Placeholder) -> list[object] | None:
        """Return every value for `placeholder.name`, or None if a source cannot be parsed."""
        request, source, name = self._django_request, placeholder.source, placeholder.name
        if source == "header":
            if "headers" in vars(request):
                return [request.headers.get(name)]
            # Read META, because the first access to `request.headers` copies every header.
            return [request.META.get(HttpHeaders.to_wsgi_name(name))]
        if source == "route" or (not source and not self._is_body_field(placeholder)):
            return [self._route_kwargs.get(name)]
        bodies.check_charset(request)
        query_values = [] if source == "body" else self._get_query_values(name)
        if source == "query" or query_values is None:
            return query_values
        if not self._body_cache:
            is_drf_request = self.request is not request
            body = (
                bodies.get_drf_body(self.request) if is_drf_request else bodies.parse_body(request)
            )
            self._body_cache.append(body)
        body = self._body_cache[0]
        return None if body is None else query_values + body.get_values(name)

    def _get_query_values(self, name: str) -> list[object] | None:
        """Return the values of the query parameter `name`, or None if parsing fails."""
        request = self._django_request
        # Skip parsing an empty query string, unless middleware has assigned `request.GET`.
        if not request.META.get("QUERY_STRING") and "GET" not in vars(request):
            return []
        with suppress(*bodies.PARSE_ERRORS):  # such as TooManyFieldsSent
            return list(request.GET.getlist(name))
        return None

    def _is_body_field(self, placeholder: Placeholder) -> bool:
        """Return True for `{body.name}`, and for a `{name}` that is not a route parameter."""
        source = placeholder.source
        return source == "body" or (not source and self._route_kwargs.get(placeholder.name) is None)
