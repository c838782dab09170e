"""Parsing of the placeholder values that operators enter, and resolution of users by name."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ImproperlyConfigured, ValidationError

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.keys.templates import KeyTemplate, Placeholder
from django_ratelimiter.keys.users import find_user

_NAMED_VALUE_PATTERN = re.compile(r"\s*(?P<name>[\w.\[\]-]+)\s*=(?P<value>.*)", re.DOTALL)


def is_named_value(argument: str) -> bool:
    """Return True if `argument` has the form "name=value"."""
    return _NAMED_VALUE_PATTERN.fullmatch(argument) is not None


def parse_named_values(arguments: Sequence[str]) -> dict[str, str]:
    """Parse "name=value" arguments, with the names in lower case.

    Raises:
        ConfigurationError: An argument does not have that form.
    """
    values = {}
    for argument in arguments:
        match = _NAMED_VALUE_PATTERN.fullmatch(argument)
        if match is None:
            raise ConfigurationError(
                f"Expected name=value, got {argument!r}. Quote a value that contains spaces."
            )
        values[match["name"].lower()] = match["value"].strip()
    return values


def resolve_user_pk(
    template: KeyTemplate, raw_values: Mapping[str, object]
) -> Mapping[str, object]:
    """Return `raw_values` with "user" set to the primary key of the user that they name.

    They are unchanged if `template` does not read the user, if "user" is numeric and so a primary
    key already, or if no single user has that username or email address.
    """
    identifier = str(raw_values.get("user") or raw_values.get("username", ""))
    is_pk = "user" in raw_values and identifier.isdigit()
    if "user" not in template.sources or not identifier or is_pk:
        return raw_values
    user = find_user(identifier)
    return {**raw_values, "user": user.pk} if user else raw_values


def resolve_username(username: str) -> object:
    """Return the primary key for a username or an email. Raise `ConfigurationError` if unknown."""
    if (user := find_user(username)) is None:
        raise ConfigurationError(
            f"No user, or more than one, is named {username!r}. For a primary key, write user=KEY."
        )
    return user.pk


def resolve_unnamed_user(identifier: str) -> object:
    """Return the primary key for a primary key, a username or an email address.

    Raises:
        ConfigurationError: `identifier` matches no user, or two.
    """
    identifier, user_by_pk = identifier.strip(), None
    with suppress(ImproperlyConfigured, ValidationError, ValueError):
        user_by_pk = get_user_model()._default_manager.filter(pk=identifier).first()
    if user_by_pk is None:
        return resolve_username(identifier)
    if find_user(identifier) not in (None, user_by_pk):
        raise ConfigurationError(
            f"{identifier!r} is one user's primary key, and another's name. Write "
            f"user={identifier} for the first, or username={identifier} for the second."
        )
    return user_by_pk.pk


def is_shared_attribute(placeholder: Placeholder) -> bool:
    """Return True if `placeholder` reads an attribute that is not known to be unique to a user."""
    if placeholder.source == "user" and placeholder.is_attribute:
        with suppress(ImproperlyConfigured):  # the project has no user model
            model: Any = get_user_model()
            unique_fields = "pk", "id", model.USERNAME_FIELD, model.get_email_field_name()
            return placeholder.name not in unique_fields
    return placeholder.is_attribute
