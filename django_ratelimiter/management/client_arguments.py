"""Resolves the CLIENT arguments of `manage.py ratelimit status` and `reset`."""

import re
from collections.abc import Sequence

from django.core.management.base import CommandError

from django_ratelimiter.keys.addresses import parse_address
from django_ratelimiter.keys.templates import parse_template
from django_ratelimiter.operations.arguments import is_named_value, parse_named_values
from django_ratelimiter.operations.key_search import KeyMatches, KeySearch

CLIENT_HELP = """\
  an IP address, username, email or phone number  203.0.113.7
  values of a key                                 user.org_id=7
  a template and its values                       "sms:{mobile|phone}" mobile=+12025550100
  a key                                           sms:12025550100"""


def find_client_keys(search: KeySearch, arguments: Sequence[str]) -> KeyMatches:
    """Return the hashed keys of the client that `arguments` identify, in a form of `CLIENT_HELP`.

    Raises:
        CommandError: `arguments` have none of those forms.
    """
    if not arguments:
        raise CommandError(f"CLIENT is required. It is one of:\n{CLIENT_HELP}")
    if is_named_value(arguments[0]):
        return dict.fromkeys(_find_by_named_values(search, arguments), "")
    if len(arguments) == 1:
        return _find_by_query(search, arguments[0])
    return dict.fromkeys(_find_by_template(search, arguments[0], arguments[1:]), "")


def find_ip_address(arguments: Sequence[str]) -> str:
    """Return the IP address in "203.0.113.7", "ip:203.0.113.7" or "ip=2001:db8::/64", or ""."""
    for argument in arguments:
        address = re.sub(r"^ip[:=]|/.*", "", argument.strip())
        if parse_address(address) is not None:
            return address
    return ""


def _find_by_named_values(search: KeySearch, arguments: Sequence[str]) -> list[str]:
    if len(arguments) == 1:  # it may be a literal key that contains "="
        hashed_keys = search.find_by_key(arguments[0])
        if hashed_keys:
            return hashed_keys
    return search.find_by_values(parse_named_values(arguments))


def _find_by_query(search: KeySearch, query: str) -> KeyMatches:
    hashed_keys = search.find_by_key(query)
    if not hashed_keys and "{" in query:
        raise CommandError(f"{query!r} is a template. Add its values, as name=value.")
    if hashed_keys and parse_address(query) is None:
        return dict.fromkeys(hashed_keys, "")
    return search.search_keys(query)


def _find_by_template(search: KeySearch, raw_template: str, arguments: Sequence[str]) -> list[str]:
    if "{" not in raw_template and not any(map(is_named_value, arguments)):
        raise CommandError(
            f"Expected one CLIENT, got {len(arguments) + 1} arguments. "
            "Put a value that contains spaces in quotes."
        )
    template = parse_template(raw_template)
    raw_values = parse_named_values(arguments)
    for name in raw_values.keys() - {"ip", "username"}:
        if not any(placeholder.matches_name(name) for placeholder in template.placeholders):
            raise CommandError(f"The template {raw_template!r} has no placeholder named {name!r}.")
    return search.find_by_template(template, raw_values)
