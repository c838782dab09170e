"""The limits of the authentication backend, from `LIMITER["login"]`."""

from collections.abc import Mapping
from typing import NamedTuple

from django.conf import global_settings, settings
from django.utils.module_loading import import_string

from django_ratelimiter.core.types import Algorithm
from django_ratelimiter.core.validators import prefix_errors, validate_keys
from django_ratelimiter.keys.filters import normalize_username
from django_ratelimiter.keys.templates import (
    IP_PLACEHOLDER,
    KeyTemplate,
    Placeholder,
    parse_template,
)
from django_ratelimiter.policy.callbacks import get_qualified_name
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.options import parse_options

BACKEND_PATH = "django_ratelimiter.auth.RateLimitBackend"
USERNAME_PLACEHOLDER = Placeholder("login", "username", normalize_username)

_DEFAULT_RATES = {"per_account_and_ip": "5/5m", "per_ip": "30/5m", "per_account": "10/15m"}
_OPTIONS = "rate", "ban", "algorithm", "burst", "block", "message", "status", "on_outage", "skip_if"
# The names and these keys are part of the stored format.
_KEYS = {
    "per_account_and_ip": KeyTemplate(
        "account:{username}:{ip}", ["account:", ":", ""], [USERNAME_PLACEHOLDER, IP_PLACEHOLDER]
    ),
    "per_ip": parse_template("ip:{ip}"),
    "per_account": KeyTemplate("account:{username}", ["account:", ""], [USERNAME_PLACEHOLDER]),
    "per_device": KeyTemplate(
        "device:{username}:{device}",
        ["device:", ":", ""],
        [USERNAME_PLACEHOLDER, Placeholder("login", "device", str)],
    ),
}


class LoginLimits(NamedTuple):
    """Each is None if it is disabled."""

    per_account_and_ip: Limit | None
    per_ip: Limit | None
    per_account: Limit | None
    per_device: Limit | None  # replaces `per_account`, whose options it has

    def select_account_limits(self, has_device_cookie: bool) -> tuple[Limit, ...]:
        limits = self.per_account_and_ip, self.per_device if has_device_cookie else self.per_account
        return tuple(filter(None, limits))


def parse_login_limits(value: object, default_algorithm: Algorithm) -> LoginLimits:
    """Raise `ConfigurationError` if `value` is invalid."""
    values = _DEFAULT_RATES | validate_keys(value, "login limit", _DEFAULT_RATES)
    limits = {}
    for name, key in _KEYS.items():
        setting_name = "per_account" if name == "per_device" else name
        with prefix_errors(setting_name):
            options = _get_options(values[setting_name], _DEFAULT_RATES[setting_name])
            group = f"login_{name}"
            if options is not None:
                options = {**options, "key": key, "group": group}
                limits[name] = Limit(parse_options(options, default_algorithm), group, group)
    return LoginLimits(*map(limits.get, LoginLimits._fields))


def find_class_indexes(class_paths: list[str], base_path: str) -> list[int]:
    """Return the indexes in `class_paths` of the class at `base_path`, and of its subclasses."""
    return [
        index
        for index, class_path in enumerate(class_paths)
        if base_path in map(get_qualified_name, getattr(import_string(class_path), "__mro__", ()))
    ]


def find_backend_indexes() -> list[int]:
    class_paths = list(settings.AUTHENTICATION_BACKENDS)
    # Django's default imports the models of an app that a project may not have.
    return (
        []
        if class_paths == global_settings.AUTHENTICATION_BACKENDS
        else find_class_indexes(class_paths, BACKEND_PATH)
    )


def _get_options(value: object, default_rate: str) -> Mapping[str, object] | None:
    if isinstance(value, Mapping):
        return {"rate": default_rate} | validate_keys(value, "option", _OPTIONS)
    return None if value is None else {"rate": value}
