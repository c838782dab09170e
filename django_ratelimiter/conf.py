"""Builds the `Runtime` from `settings.LIMITER`: once, and again when the settings change."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any

from django.apps import apps
from django.conf import settings
from django.utils.module_loading import import_string

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.logging import logger
from django_ratelimiter.core.specs import build_counter_specs, parse_algorithm, parse_outage_policy
from django_ratelimiter.core.validators import (
    parse_boolean,
    parse_choice,
    parse_number,
    prefix_errors,
    resolve_callable,
    validate_keys,
)
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.engine.reporting import RejectionReporter
from django_ratelimiter.engine.thresholds import ThresholdNotifier
from django_ratelimiter.exceptions import DEFAULT_MESSAGE, LimitException
from django_ratelimiter.http.headers import HEADER_STYLES
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.keys.addresses import NetworkSet
from django_ratelimiter.keys.clients import ClientResolver
from django_ratelimiter.policy.logins import parse_login_limits
from django_ratelimiter.policy.rules import RuleIndex
from django_ratelimiter.stores import CacheStore, RedisStore
from django_ratelimiter.stores.atomic import adapt_store
from django_ratelimiter.stores.base import MISSING_APP_MESSAGE, BaseStore
from django_ratelimiter.stores.factory import create_store
from django_ratelimiter.stores.memory import IsolatedStore
from django_ratelimiter.stores.router import StoreRouter

NOT_ATOMIC_MESSAGE = (
    "The rate limiter counts in a Django cache, which is not atomic: several workers can allow "
    "more than the limit."
)

_DATABASE_APP = "django_ratelimiter.contrib.database"

#: Values that take precedence over the settings. `testing.isolated_limiter` sets them.
overrides: dict[str, object] = {}

# This looks up `time.time` on each call, because libraries that freeze time replace it.
_get_system_time = partial(methodcaller("time"), time)

_runtimes: dict[None, Runtime] = {}  # if two threads build at once, `setdefault` selects one


def get_runtime() -> Runtime:
    return _runtimes.get(None) or _runtimes.setdefault(None, _build_runtime())


def reset_runtime(*, setting: str = "LIMITER", **_: object) -> None:
    """Discard the runtime, so that its next use rebuilds it. This receives `setting_changed`."""
    if setting in ("LIMITER", "CACHES", "INSTALLED_APPS") and (
        runtime := _runtimes.pop(None, None)
    ):
        runtime.engine.maintenance.close()


def get_setting(name: str) -> Any:
    """Return the parsed value of one key of `LIMITER`. Raise `ConfigurationError` if invalid."""
    with prefix_errors("LIMITER"):
        raw_values = validate_keys(getattr(settings, "LIMITER", {}), "setting", SETTINGS)
        raw_values |= validate_keys(overrides, "setting", SETTINGS)
    default, parse = SETTINGS[name]
    with prefix_errors(f"LIMITER[{name!r}]"):
        return parse(raw_values.get(name, default))


def _build_runtime() -> Runtime:
    values = {name: get_setting(name) for name in SETTINGS}
    clients = ClientResolver(
        values["ip_whitelist"],
        values["ip_blacklist"],
        values["trusted_proxies"],
        values["ip_header"],
        values["ipv6_prefix"],
    )
    # Two sites may share a Redis database, and differ only in the alias's KEY_PREFIX.
    key_prefix = settings.CACHES.get(values["cache"], {}).get("KEY_PREFIX")
    engine = Engine(
        _build_store(values),
        values["clock"],
        f"{key_prefix}:{values['namespace']}" if key_prefix else values["namespace"],
        default_algorithm=values["algorithm"],
        on_outage=values["on_outage"],
        is_enabled=values["enable"],
        on_controls_change=clients.apply_controls,
    )
    reporter = RejectionReporter(engine, values["exception"])
    with prefix_errors("LIMITER['exception'] must take one argument, the message"):
        reporter.create_exception(DEFAULT_MESSAGE)
    return Runtime(
        engine=engine,
        reporter=reporter,
        thresholds=ThresholdNotifier(engine),
        clients=clients,
        rules=values["rules"],
        login_limits=values["login"],
        header_style=values["headers"],
        rejection_errors=(LimitException, values["exception"]),
        cache_alias=values["cache"] if values["enable"] and not values["store"] else None,
    )


def _build_store(values: dict[str, Any]) -> BaseStore:
    if not values["enable"]:
        return IsolatedStore()
    if values["store"] == "database":
        return _build_database_store(values)
    store = _build_default_store(values)
    if store.supports_history or not apps.is_installed(_DATABASE_APP):
        return store
    return StoreRouter(store, _build_database_store(values))


def _build_database_store(values: dict[str, Any]) -> BaseStore:
    if not apps.is_installed(_DATABASE_APP):
        raise ConfigurationError(MISSING_APP_MESSAGE)
    create_database_store = import_string(f"{_DATABASE_APP}.store.DatabaseStore")
    timeout_seconds = values["timeout"] or BaseStore.timeout_seconds
    store: BaseStore = create_database_store(
        values["database"], timeout_seconds, values["history_days"]
    )
    return store


def _build_default_store(values: dict[str, Any]) -> BaseStore:
    if values["store"]:
        with prefix_errors("LIMITER['store']"):
            store = adapt_store(values["store"]())
    else:
        store = create_store(values["cache"])
    store.validate_spec(*build_counter_specs("1/s", algorithm=values["algorithm"]))
    if isinstance(store, CacheStore) and not settings.DEBUG:
        logger.warning("%s Use Redis or the database store in production.", NOT_ATOMIC_MESSAGE)
    if isinstance(store, RedisStore) and values["timeout"]:
        return store.copy_with_timeout(values["timeout"])
    return store


def _parse_text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ConfigurationError(f"Expected a non-empty string, got {value!r}.")
    return value.strip()


def _parse_store(value: object) -> Callable[[], object] | str | None:
    """Return "database", or a callable that creates the store."""
    if isinstance(value, str) and "." not in value:
        return parse_choice(value, "store", ["database"]) if value.strip() else None
    return None if value is None else resolve_callable(value)


def _parse_exception_class(value: object) -> type[Exception]:
    cls = resolve_callable(value)
    if not (isinstance(cls, type) and issubclass(cls, Exception)):
        raise ConfigurationError(f"Expected an exception class or its dotted path, got {value!r}.")
    return cls


def _parse_clock(value: object) -> Callable[[], float]:
    clock = resolve_callable(value)
    if not isinstance(now := clock(), int | float):
        raise ConfigurationError(f"The clock must return Unix seconds, got {now!r}.")
    return clock


def _parse_trusted_proxies(value: Any) -> NetworkSet | int | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    if isinstance(value, int) or str(value).strip().isdecimal():
        return parse_number(value, int, 0, 30)
    with prefix_errors("Expected the number of proxies, such as 1, or their IP addresses"):
        return NetworkSet(value)


def _parse_header_name(value: object) -> str:
    name = re.sub("(?i)^HTTP_", "", _parse_text(value)).replace("_", "-")
    if name.lower() == "forwarded" or not re.fullmatch("[A-Za-z0-9-]+", name):
        raise ConfigurationError(
            f'Expected a header of plain IP addresses, such as "X-Forwarded-For"; got {value!r}.'
        )
    return name


def _parse_header_style(value: object) -> str | None:
    with suppress(ConfigurationError):
        value = "standard" if parse_boolean(value) else "none"
    style = parse_choice(value, "header style", (*HEADER_STYLES, "none"))
    return None if style == "none" else style


#: The default value and the parser of each key of `LIMITER`.
SETTINGS: dict[str, tuple[object, Callable[[Any], object]]] = {
    "enable": (True, parse_boolean),
    "ip_whitelist": ((), NetworkSet),
    "exception": (LimitException, _parse_exception_class),
    "cache": ("limiter", _parse_text),
    "namespace": ("limiter", _parse_text),
    "algorithm": ("fixed", parse_algorithm),
    "clock": (_get_system_time, _parse_clock),
    "store": (None, _parse_store),
    "database": ("default", _parse_text),
    "history_days": (400, lambda value: parse_number(value, int, 0, 36_500)),
    "trusted_proxies": (None, _parse_trusted_proxies),
    "ip_header": ("X-Forwarded-For", _parse_header_name),
    "ipv6_prefix": (64, lambda value: parse_number(str(value).lstrip(" /"), int, 1, 128)),
    "ip_blacklist": ((), NetworkSet),
    "rules": ((), lambda value: RuleIndex(value, get_setting("algorithm"))),
    "login": ({}, lambda value: parse_login_limits(value, get_setting("algorithm"))),
    "headers": ("standard", _parse_header_style),
    "on_outage": ("local", lambda value: parse_outage_policy(str(value))),
    "timeout": (
        None,
        lambda value: None if value is None else parse_number(value, float, 0.001, 60),
    ),
}
