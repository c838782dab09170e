"""The filters of placeholders, as in `{email|email}`. Each returns "" for an unusable value."""

import unicodedata
from collections.abc import Callable
from itertools import filterfalse

from django_ratelimiter.core.keys import can_normalize, normalize_text
from django_ratelimiter.keys.addresses import get_client_key, parse_address
from django_ratelimiter.keys.phone_numbers import (
    get_calling_code,
    get_region,
    normalize_phone_number,
)

_GMAIL_DOMAINS = "gmail.com", "googlemail.com"
_IPV6_NETWORK_PREFIX = 48


def normalize_value(value: str) -> str:
    """The default filter. It returns "" if normalizing `value` is too expensive."""
    value = value.strip()
    return normalize_text(value) if can_normalize(value) else ""


def normalize_header(value: str) -> str:
    """The default filter of a header, whose readers split it at any run of whitespace."""
    return " ".join(normalize_value(value).split())


def normalize_username(value: str) -> str:
    """Also merge what a database may compare as equal: accents, and the dotless i."""
    characters = unicodedata.normalize("NFD", normalize_value(value).upper())
    return "".join(filterfalse(unicodedata.combining, characters)).casefold()


def normalize_email(value: str) -> str:
    """Return one text for all addresses of a mailbox."""
    local_part, at_sign, domain = normalize_value(value).rpartition("@")
    if not at_sign:
        return domain
    local_part, domain = local_part.partition("+")[0] or local_part, domain.removesuffix(".")
    if domain in _GMAIL_DOMAINS:
        local_part, domain = local_part.replace(".", ""), _GMAIL_DOMAINS[0]
    return f"{local_part}@{domain}"


def get_network(value: str) -> str:
    """Return the /24 or the /48 of an IP address, or of the value of `{ip}`."""
    address = parse_address(value.partition("/")[0][:100])
    if address is None:
        return ""
    key = get_client_key(address, _IPV6_NETWORK_PREFIX)
    return key if ":" in key else f"{key.rpartition('.')[0]}.0/24"


FILTERS: dict[str, Callable[[str], str]] = {
    "exact": str,
    "phone": normalize_phone_number,
    "country": get_calling_code,
    "region": get_region,
    "email": normalize_email,
    "network": get_network,
}
