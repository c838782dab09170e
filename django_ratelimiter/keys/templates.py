"""Parsing and rendering of key templates, such as `"sms:{mobile|phone}"`."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from django.core.files import File

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.keys.filters import FILTERS, get_network, normalize_header, normalize_value

#: The prefix of internal keys. No client can forge it: a value with a surrogate is discarded.
INTERNAL_KEY_PREFIX = "\ud800"

_SHORTHANDS = {"ip": "ip:{ip}", "user": "user:{user}", "user_or_ip": "user:{user}"}
#: The key prefixes of django-ratelimit, as in "post:username", and the equivalent sources.
_DJANGO_RATELIMIT_SOURCES = {"post": "body", "get": "query", "header": "header"}
_SOURCES = ("route", "query", "body", "header", "user", "auth", "request")
_ATTRIBUTE_SOURCES = "user", "auth", "request"  # their values do not come from the client
#: Group 1 matches the text of `{name}`, and group 2 the name of `:name`.
_PLACEHOLDER_PATTERN = re.compile(r"\{([^{}]*)\}|(?<![^\W_])(?<!\}):([^\W\d]\w*)")
_FIELD_NAME_PATTERN = re.compile(r"[\w\[\]-]+(\.[\w\[\]-]+)*")
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


def is_valid_unicode(value: str) -> bool:
    """Return True if `value` contains no surrogate code point."""
    return value.isascii() or not _SURROGATE_PATTERN.search(value)


class Placeholder(NamedTuple):
    source: str  # "ip", "login", one of `_SOURCES`, or "" for the route, query or body
    name: str
    apply_filter: Callable[[str], str]
    alternatives: tuple[Placeholder, ...] = ()  # the fields after the first in {email or username}

    @property
    def text(self) -> str:
        return " or ".join(field.name for field in (self, *self.alternatives))

    @property
    def is_attribute(self) -> bool:
        """True for `{user.name}` and its like, whose value several users may share."""
        return self.source in _ATTRIBUTE_SOURCES and self is not USER_PLACEHOLDER

    def without_filter(self) -> Placeholder:
        """Return a placeholder for the value as the client sent it."""
        is_exact = self.source == "ip" or self.apply_filter is str
        return self if is_exact else self._replace(apply_filter=str)

    def normalize_value(self, value: object) -> str:
        """Return `value` as filtered key text, or "" if it is None, not a scalar, or invalid."""
        if value is None or isinstance(value, list | tuple | dict | File):
            return ""
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        text = str(value)
        return self.apply_filter(text) if is_valid_unicode(text) else ""

    def matches_name(self, name: str) -> bool:
        """Return True if `name` is the qualified name, name or last segment of any alternative."""
        return any(
            _normalize_name(name) == _normalize_name(alias)
            for field in (self, *self.alternatives)
            for alias in (f"{field.source}.{field.name}", field.name, field.name.rpartition(".")[2])
        )


IP_PLACEHOLDER = Placeholder("ip", "ip", str)
_NETWORK_PLACEHOLDER = Placeholder("ip", "ip", lambda key: get_network(key) or key)
USER_PLACEHOLDER = Placeholder("user", "user", str)


class KeyTemplate:
    """A parsed template. `literals` is the text before, between and after `placeholders`."""

    def __init__(self, text: str, literals: list[str], placeholders: list[Placeholder]) -> None:
        self.text = text
        self.placeholders = tuple(placeholders)
        self.sources = frozenset(
            field.source
            for placeholder in placeholders
            for field in (placeholder, *placeholder.alternatives)
        )
        self.is_ip_only = self.sources <= {"ip"}
        separators = [literal or ":" for literal in literals[1:-1]]
        # The character that follows a value is escaped in it, so distinct values never collide.
        self._delimiters = [separator[0] for separator in separators]
        format_parts = [literals[0], *separators, literals[-1]] if placeholders else literals
        self._format_string = "{}".join(format_parts)

    def render_key(self, values: Sequence[str]) -> str:
        """Return the key for `values`, which has one normalized value for each placeholder."""
        if self._delimiters:  # the last value has no delimiter, and is not escaped
            values = [*map(_escape_delimiter, values, self._delimiters, strict=False), values[-1]]
        return self._format_string.format(*values)

    def render_stored_keys(self, values: Sequence[str]) -> list[str]:
        """Return every key under which the store may hold counters for `values`."""
        return [self.render_key(values)]


def build_fallback_key(label: str, address: str) -> str:
    """Return the key for a request from `address` that lacks a value for the template `label`."""
    return f"{INTERNAL_KEY_PREFIX}{label}:{address}"


@lru_cache(maxsize=1024)
def parse_template(raw_template: str) -> KeyTemplate:
    """Parse a key template, or a shorthand such as "ip".

    Raises:
        ConfigurationError: `raw_template` is invalid, or has no placeholder and is not "*".
    """
    text = raw_template.removeprefix("\ufeff").strip()
    text = _SHORTHANDS.get(text.lower(), text)
    parts = _PLACEHOLDER_PATTERN.split(text)
    literals, brace_texts, colon_texts = parts[::3], parts[1::3], parts[2::3]
    has_unmatched_brace = any(brace in literal for literal in literals for brace in "{}")
    if has_unmatched_brace or not is_valid_unicode(text):
        raise ConfigurationError(
            f"The key {raw_template!r} has an unmatched brace or a surrogate code point. "
            'Use a template such as "sms:{mobile}".'
        )
    placeholders = [
        _parse_placeholder(brace_text or colon_text or "", raw_template)
        for brace_text, colon_text in zip(brace_texts, colon_texts, strict=True)
    ]
    if not placeholders and text != "*":
        raise _build_constant_key_error(text, raw_template)
    return KeyTemplate(text, literals, placeholders)


def _build_constant_key_error(text: str, raw_template: str) -> ConfigurationError:
    """Return the error for a `text` with no placeholder, which may be django-ratelimit syntax."""
    prefix, _, name = text.partition(":")
    source = _DJANGO_RATELIMIT_SOURCES.get(prefix.lower())
    if source and "pass" in name.lower():
        return ConfigurationError(
            f"The key {raw_template!r} would store a hash of each password, and create a counter "
            'for each attempt. Never key by a password. Use "login:{username}:{ip}".'
        )
    if source and name:
        return ConfigurationError(
            f"The key {raw_template!r} is django-ratelimit syntax. "
            f'Use "{name}:{{{source}.{name}}}".'
        )
    return ConfigurationError(
        f"The key {raw_template!r} has no placeholder, so all clients would share one counter. "
        'Use a template such as "ip:{ip}", "user:{user}" or "sms:{mobile}", or "*" for a global '
        "counter."
    )


def _parse_placeholder(text: str, raw_template: str) -> Placeholder:
    """Parse `text`, such as "email or username|exact". Errors quote `raw_template`."""
    names, pipe, filter_name = (part.strip() for part in text.partition("|"))
    if pipe and filter_name.lower() not in FILTERS:
        raise ConfigurationError.from_unknown_choice("key filter", filter_name, FILTERS)
    value_filter = FILTERS.get(filter_name.lower())
    placeholder, *alternatives = (
        _parse_field_name(name, value_filter, raw_template)
        for name in re.split(r"(?i)\s+or\s+", names)
    )
    if not alternatives:
        return placeholder
    if any(field.source in ("ip", *_ATTRIBUTE_SOURCES) for field in (placeholder, *alternatives)):
        raise ConfigurationError(
            f'In the key {raw_template!r}, "or" accepts only fields that the client sends, as in '
            "{email or username}. A request with no value already falls back to its IP address."
        )
    return placeholder._replace(alternatives=tuple(alternatives))


def _parse_field_name(
    name: str, value_filter: Callable[[str], str] | None, raw_template: str
) -> Placeholder:
    """Parse `name`, such as "body.email". A `value_filter` of None selects the source's default."""
    if name.lower() == "user":
        return USER_PLACEHOLDER
    if name.lower() == "ip":
        return _NETWORK_PLACEHOLDER if value_filter is get_network else IP_PLACEHOLDER
    source, dot, field_name = name.partition(".")
    source = source.lower()
    if not _FIELD_NAME_PATTERN.fullmatch(name) or (dot and source not in _SOURCES):
        raise ConfigurationError(
            f"{{{name}}} in the key {raw_template!r} is not a placeholder. Use {{ip}}, {{user}}, "
            "{name}, {route.name}, {query.name}, {body.name}, {header.Name}, {user.name}, "
            "{auth.name} or {request.name}. For a name with other characters, pass a function: "
            f"key=lambda request: request.auth[{field_name or name!r}]."
        )
    if not dot:
        return Placeholder("", name, value_filter or normalize_value)
    if source == "header":
        return Placeholder(source, field_name, value_filter or normalize_header)
    if source in _ATTRIBUTE_SOURCES:
        return Placeholder(source, field_name, value_filter or str)
    return Placeholder(source, field_name, value_filter or normalize_value)


def _escape_delimiter(value: str, delimiter: str) -> str:
    escape_character = "^" if delimiter == "\\" else "\\"
    value = value.replace(escape_character, escape_character * 2)
    return value.replace(delimiter, escape_character + delimiter)


def _normalize_name(name: str) -> str:
    """Return `name` in lowercase, with "_" for each of the separators "__", "." and "-"."""
    return re.sub(r"__|[._-]", "_", name.lower())
