"""Strict parsing of a request body, which leaves the body readable for the view."""

import codecs
import json
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import BadRequest, RequestDataTooBig, SuspiciousOperation
from django.http import HttpRequest, QueryDict, RawPostDataException, UnreadablePostError
from django.http.multipartparser import MultiPartParser, MultiPartParserError

from django_ratelimiter.compat import get_django_request, has_body_stream, rewind_body
from django_ratelimiter.exceptions import LimitException

MULTIPART = "multipart/form-data"
_URLENCODED = "application/x-www-form-urlencoded"
# Decode each JSON object as a tuple of (name, value) pairs, to preserve duplicate names.
_JSON_DECODER = json.JSONDecoder(object_pairs_hook=tuple)
# Some of Python's other codecs take quadratic time, or have several encodings of one text.
_SUPPORTED_CHARSETS = frozenset(
    {"utf-8", "utf-8-sig", "ascii", "iso8859-1", "iso8859-15", "cp1252"}
    | {f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")}
)
#: The exceptions that Django's parsers, the codecs and `json` raise for a malformed request.
PARSE_ERRORS = (
    BadRequest,
    LookupError,
    MultiPartParserError,
    RecursionError,
    SuspiciousOperation,
    UnreadablePostError,
    ValueError,
)


class InvalidRequestError(LimitException):
    """The request is malformed or ambiguous, so the value of a placeholder is undefined."""

    status_code = 400

    @property
    def public_error(self) -> Exception:
        return self


class BodyParseError(InvalidRequestError):
    """Wraps a DRF parser error. DRF raises it only once, so the limiter must propagate it."""

    @property
    def public_error(self) -> Exception:
        assert isinstance(self.__cause__, Exception)
        return self.__cause__


class ParsedBody(NamedTuple):
    form: QueryDict | None = None
    document: object = None  # a JSON object as (name, value) pairs, or a mapping parsed by DRF
    has_ambiguous_charset: bool = False  # `json.loads` and DRF decode non-ASCII text differently

    def get_values(self, name: str) -> list[object]:
        """Return every value of the field `name`, which is a dotted path in `document`.

        Raises:
            InvalidRequestError: The name or a value depends on an ambiguous charset.
        """
        values = [self.document]
        for segment in name.split("."):
            values = [value for node in values for value in _get_json_members(node, segment)]
        if self.has_ambiguous_charset and not f"{name}{values}".isascii():
            raise InvalidRequestError("The body is UTF-8, but Content-Type names another charset.")
        return [*self.form.getlist(name), *values] if self.form else values


def check_charset(request: HttpRequest) -> None:
    """Raise `InvalidRequestError` if the charset in Content-Type is not supported.

    Django decodes the query string and the body with this charset, which the client chooses.
    """
    charset = request.encoding
    is_default = charset in (None, "utf-8", settings.DEFAULT_CHARSET)
    if not is_default and codecs.lookup(str(charset)).name not in _SUPPORTED_CHARSETS:
        raise InvalidRequestError("The charset in Content-Type is not supported. Send UTF-8.")


def get_drf_body(request: Any) -> ParsedBody | None:
    """Return DRF's `request.data`, or None if it is not a mapping or has no parser.

    Raises:
        InvalidRequestError: The body is nested too deeply.
        BodyParseError: DRF's parser raised an exception.
    """
    with suppress(*PARSE_ERRORS):  # `request.data` raises the same error below
        _read_body_bytes(get_django_request(request))
    try:
        data = request.data
    except RecursionError:
        raise InvalidRequestError("The body is nested too deeply.") from None
    except Exception as error:
        if getattr(error, "status_code", None) == 415:  # DRF raises this again on each access
            return None
        raise BodyParseError from error
    if isinstance(data, QueryDict):
        return ParsedBody(data)
    return ParsedBody(None, data) if isinstance(data, Mapping) else None


def parse_body(request: HttpRequest) -> ParsedBody | None:
    """Parse the body both as a form and as a JSON object.

    Return None if the view might read values from the body that this function cannot.

    Raises:
        InvalidRequestError: Content-Type contains a wildcard.
    """
    if not has_body_stream(request):
        return ParsedBody(None, request.POST)
    try:
        content = _read_body_bytes(request)
        if content == b"":
            return ParsedBody()
        if "*" in (request.content_type or ""):  # DRF would select any parser that matches it
            raise InvalidRequestError("Content-Type has a wildcard. Name one media type.")
        if content is None:
            is_upload = request.content_type == MULTIPART and request.method == "POST"
            return ParsedBody(request.POST) if is_upload else None
        form = _parse_form(request, content)
        json_candidates = _decode_json_candidates(content, request.encoding)
        if json_candidates:
            with suppress(ValueError):
                document = _JSON_DECODER.decode(json_candidates[0])
                return ParsedBody(form, document, len(json_candidates) > 1)
            # The JSON is invalid, so accept the body only as a form with at least one field.
            return ParsedBody(form) if form else None
        return None if form is None else ParsedBody(form)
    except PARSE_ERRORS:
        return None


def _read_body_bytes(request: HttpRequest) -> bytes | None:
    """Buffer and return the body. Return None if it is too large or already consumed."""
    try:
        return request.body if has_body_stream(request) else b""
    except RequestDataTooBig, RawPostDataException:
        rewind_body(request)
        return None


def _parse_form(request: HttpRequest, content: bytes) -> QueryDict | None:
    """Return the form fields in `content`, or None if Content-Type is not a form type."""
    if request.content_type == _URLENCODED:
        if request.method == "POST" and not request.encoding:
            return request.POST  # Django caches this, so the view does not parse it again
        return QueryDict(content, encoding=request.encoding)
    if request.content_type == MULTIPART:
        # With no upload handlers the parser skips files, and the view can still set its own.
        parser = MultiPartParser(request.META, BytesIO(content), [], request.encoding)
        return parser.parse()[0]
    return None


def _decode_json_candidates(content: bytes, charset: str | None) -> list[str]:
    """Return the distinct decodings of `content` that start like a JSON object.

    `json.loads` detects the encoding, whereas DRF uses the declared `charset`. Try both.
    """
    candidates = []
    for encoding in filter(None, (json.detect_encoding(content), charset)):
        try:
            text = content.decode(encoding, "surrogatepass").lstrip()
        except UnicodeError:
            continue
        if text.startswith("{") and text not in candidates:
            candidates.append(text)
    return candidates


def _get_json_members(node: object, name: str) -> list[object]:
    """Return the values of the members called `name`, or [] if `node` is not a JSON object."""
    if isinstance(node, tuple):
        return [value for key, value in node if key == name]
    return [node[name]] if isinstance(node, Mapping) and name in node else []
