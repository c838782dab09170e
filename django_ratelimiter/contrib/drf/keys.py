"""The key text of the throttles. It is hashed into stored names, so it is defined here.

Release 2.0.0 took this text from DRF, which changed it in 3.18.4. The "legacy" key is the
text of that version; it is used only to find counters to migrate.
"""

from collections.abc import Sequence
from hashlib import sha256

from django_ratelimiter.keys.addresses import parse_address
from django_ratelimiter.keys.clients import UNKNOWN_ADDRESS
from django_ratelimiter.keys.templates import USER_PLACEHOLDER, KeyTemplate, Placeholder

KEY_FORMAT = "throttle_%(scope)s_%(ident)s"


def format_key(key_format: str, scope: object, ident: str, is_user: bool) -> str:
    """Return the key for a user's primary key, or for the value of `get_ident`.

    A primary key that reads as an IP address gets the prefix `pk_`.
    """
    if is_user and _is_address_like(ident):
        ident = f"pk_{ident}"
    return key_format % {"scope": scope, "ident": ident}


def format_legacy_key(key_format: str, scope: object, ident: str, is_user: bool) -> str:
    """Return the key that release 2.0.0 used beside DRF 3.18.4."""
    ident = f"pk_{ident}" if is_user else f"ip_{sha256(ident.encode(errors='replace')).hexdigest()}"
    return key_format % {"scope": scope, "ident": ident}


class ThrottleKeyTemplate(KeyTemplate):
    """Builds a throttle's keys for operators, with the code that builds them for requests."""

    def __init__(self, key_format: str, scope: str, placeholder: Placeholder) -> None:
        text = key_format % {"scope": scope, "ident": f"{{{placeholder.name}}}"}
        super().__init__(text, ["", ""], [placeholder])
        self._key_format, self._scope, self._is_user = (
            key_format,
            scope,
            placeholder is USER_PLACEHOLDER,
        )

    def render_key(self, values: Sequence[str]) -> str:
        return format_key(self._key_format, self._scope, values[0], self._is_user)

    def render_stored_keys(self, values: Sequence[str]) -> list[str]:
        legacy_key = format_legacy_key(self._key_format, self._scope, values[0], self._is_user)
        return [self.render_key(values), legacy_key]


def _is_address_like(primary_key: str) -> bool:
    """Return True if `primary_key`, without any `pk_` prefixes, could be a value of `{ip}`."""
    if primary_key.isdigit():
        return False
    address = primary_key.rpartition("pk_")[2].partition("/")[0]
    return address == UNKNOWN_ADDRESS or parse_address(address) is not None
