"""The placeholders of the authenticated client: `{user}`, `{user.org_id}` and their like."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from uuid import UUID

from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.exceptions import (
    FieldError,
    ImproperlyConfigured,
    ObjectDoesNotExist,
    ValidationError,
)
from django.db.models import Model
from django.http import HttpRequest

from django_ratelimiter.compat import get_cached_user, get_django_request
from django_ratelimiter.core.errors import ConfigurationError

_MAX_PK_LENGTH = 100
_ALLAUTH_EMAIL_PATH = "emailaddress__email"


def is_user_loaded(request: HttpRequest) -> bool:
    """Return True if `get_user_id` can run without a database query."""
    return "user" not in vars(request) or get_cached_user(request) is not None


def get_user_id(request: HttpRequest) -> str:
    """Return the value of `{user}`, or "" if `request` is not authenticated.

    Raises:
        ConfigurationError: Ninja's `request.auth` is an object with no usable identifier.
    """
    auth = _get_ninja_auth(request)
    if not hasattr(auth, "is_authenticated"):
        # Prefix the primary key of another model, such as an API key, so it differs from a user's.
        if getattr(auth, "pk", None) is not None:
            return f"{type(auth).__name__}:{auth.pk}"
        if type(auth) in (str, int) or isinstance(auth, UUID):
            return f"auth:{auth}"
    if user := _get_authenticated_user(request):
        # `type` would be that of the lazy object.
        return "" if user.pk is None else f"{_get_id_prefix(user.__class__)}{user.pk}"
    if auth and auth is not True and not hasattr(auth, "is_authenticated"):
        raise ConfigurationError(
            f"request.auth is a {type(auth).__name__}, which has no identifier for {{user}}. "
            'Select the identifying attribute or item, as in key="user:{auth.sub}".'
        )
    return ""


@lru_cache(maxsize=256)
def _get_id_prefix(cls: type) -> str:
    """Separate a model that authenticates, such as a device, from the user with its primary key."""
    labels = [
        base._meta.label_lower
        for base in cls.__mro__
        if issubclass(base, Model) and base is not Model
    ]
    return f"{cls.__name__}:" if labels and settings.AUTH_USER_MODEL.lower() not in labels else ""


def _get_authenticated_user(request: HttpRequest) -> Any:
    """Return the authenticated user of a Django, DRF or Ninja `request`, or None."""
    auth = _get_ninja_auth(request)
    user = auth if hasattr(auth, "is_authenticated") else getattr(request, "user", None)
    return user if user is not None and user.is_authenticated else None


def resolve_attribute(request: HttpRequest, source: str, path: str) -> object:
    """Return the value at the dotted `path` of the user, `request.auth` or `request`, by `source`.

    Return the primary key for a model instance, and None for a missing item or related object.

    Raises:
        ConfigurationError: An attribute in `path` does not exist.
    """
    names = path.split(".")
    if source == "user":
        value = _get_authenticated_user(request)
    else:  # a middleware may set its attribute on only some requests
        value = getattr(request, names.pop(0) if source == "request" else "auth", None)
    for name in names:
        try:
            if value is None or value is False:
                return None
            is_item = isinstance(value, Mapping) or (
                hasattr(value, "__getitem__") and not hasattr(value, name)
            )
            value = value[name] if is_item else getattr(value, name)
        except KeyError, ObjectDoesNotExist:
            return None
        except (AttributeError, TypeError) as error:
            raise ConfigurationError(
                f"Cannot resolve the key placeholder {{{source}.{path}}}: {error}."
            ) from error
    return getattr(value, "pk", value)


def _get_ninja_auth(request: HttpRequest) -> Any:
    """Return Ninja's `request.auth`. Return None for a DRF request, whose `auth` is a token."""
    return None if hasattr(request, "authenticators") else getattr(request, "auth", None)


def get_cached_user_pk(request: HttpRequest) -> str:
    """Return the primary key of the user if it is an already loaded model instance, else ""."""
    django_request = get_django_request(request)
    user = vars(django_request).get("auth") if django_request is request else None
    user = user if isinstance(user, Model) else get_cached_user(django_request)
    if isinstance(user, Model) and hasattr(user, "is_authenticated"):
        return str(user.pk)[:_MAX_PK_LENGTH]
    return ""


def find_user(identifier: str) -> Any:
    """Return the only user whose username or email address is `identifier`, or None."""
    with suppress(ImproperlyConfigured, FieldError, ValidationError, ValueError):
        model: Any = get_user_model()
        username_field, email_field = model.USERNAME_FIELD, model.get_email_field_name()
        for lookup in username_field, f"{username_field}__iexact", f"{email_field}__iexact":
            users = model._default_manager.filter(**{lookup: identifier.strip()})[:2]
            if len(users) == 1:
                return users[0]
    return None


def get_identifiers(user: Any) -> list[str]:
    """Return the username of `user`, and its email address if it has one."""
    email = getattr(user, user.get_email_field_name(), None) or ""
    return [str(user.get_username()), *([email] if "@" in email else [])]


def is_shared_email(identifier: str, user: Any) -> bool:
    """Return True if `identifier` is an email address that also names a user other than `user`."""
    if "@" not in identifier:
        return False
    model: Any = get_user_model()
    paths = {model.USERNAME_FIELD, model.get_email_field_name(), _ALLAUTH_EMAIL_PATH}
    other_users = model._default_manager.exclude(pk=user.pk)
    for path in paths:
        with suppress(FieldError):  # the model lacks the field, or allauth is not installed
            if other_users.filter(**{f"{path}__iexact": identifier.strip()}).exists():
                return True
    return False
