"""Builds an override from a limit's name, a new rate and the values of a client."""

import re
from collections.abc import Mapping, Sequence

from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.keys import normalize_key
from django_ratelimiter.core.rates import (
    Rate,
    format_rates,
    parse_rates,
    split_list,
    validate_integer,
)
from django_ratelimiter.core.specs import MAX_LEASES, hash_group
from django_ratelimiter.core.types import Algorithm, Period
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.keys.addresses import parse_address
from django_ratelimiter.keys.builder import build_key
from django_ratelimiter.keys.templates import USER_PLACEHOLDER, KeyTemplate, Placeholder
from django_ratelimiter.operations.arguments import (
    is_named_value,
    parse_named_values,
    resolve_unnamed_user,
    resolve_user_pk,
    resolve_username,
)
from django_ratelimiter.operations.inventory import list_limits
from django_ratelimiter.operations.reports import format_rate
from django_ratelimiter.policy.callbacks import Callback
from django_ratelimiter.policy.limits import Limit

_NUMBER_PATTERN = re.compile(r"\s*\d{1,9}\s*")
_CONCURRENCY_PATTERN = re.compile(r"\s*(\d{1,9})\s+at\s+once\s*", re.IGNORECASE)


def find_limits_by_name(runtime: Runtime, name: str) -> list[Limit]:
    """Return the declared limits that are named `name`; case is ignored if none matches exactly.

    Raises:
        ConfigurationError: There is no such limit, or they are not all in one group.
    """
    name = name.strip()
    limits = list(dict.fromkeys(registration.limit for registration in list_limits(runtime)))
    matches = [limit for limit in limits if limit.name == name]
    if not matches:
        matches = [limit for limit in limits if limit.name.casefold() == name.casefold()]
    if not matches:
        names = {limit.name for limit in limits}
        raise ConfigurationError.from_unknown_choice("limit", name, names)
    if len({limit.group for limit in matches}) > 1:
        raise ConfigurationError(
            f"Several limits are named {name!r}. Set a distinct `group` on each."
        )
    return matches


def parse_client_values(limit: Limit, arguments: Sequence[str]) -> Mapping[str, object]:
    """Parse "name=value" `arguments`. If the key has one placeholder, the name is optional."""
    template = limit.options.key
    if not isinstance(template, KeyTemplate):
        return parse_named_values(arguments)
    if len(template.placeholders) == len(arguments) == 1 and not is_named_value(arguments[0]):
        name = _infer_value_name(template.placeholders[0], arguments[0])
        if template.placeholders[0] is USER_PLACEHOLDER and name != "ip":
            return {"user": resolve_unnamed_user(arguments[0])}
        arguments = [f"{name}={arguments[0]}"]
    values = parse_named_values(arguments)
    if "username" in values and USER_PLACEHOLDER in template.placeholders:
        username = values.pop("username")
        return {**values, "user": resolve_username(username)}
    return resolve_user_pk(template, values)


def build_override(
    runtime: Runtime, limits: list[Limit], rate_text: str, note: str, values: Mapping[str, object]
) -> Control:
    """Return an override of `limits`, without its expiry. Empty `values` select all keys.

    Raises:
        ConfigurationError: `rate_text` or `values` are invalid for `limits`.
    """
    hashed_key = hash_client_key(runtime, limits, values) if values else ""
    rates, concurrent = _parse_override_limits(runtime, limits, rate_text)
    for limit in limits:
        if rates and isinstance(limit.options.rate, Callback):  # raise for an unsupported period
            numbers = limit.options.sample_numbers._replace(rate=format_rates(rates))
            limit.options.build_specs(numbers, limit.group, runtime.engine.default_algorithm)
    return Control(
        kind="override",
        target=limits[0].name,
        expires_at_ms=0,
        note=note,
        rate=_format_numbers(rates, concurrent),
        group_hash=hash_group(limits[0].group),
        key=hashed_key,
        rates=rates,
        concurrent=concurrent,
    )


def subtract_override(previous: Control, new: Control) -> Control | None:
    """Return `previous` without the numbers that `new` replaces, or None if none is left."""
    if (previous.kind, previous.group_hash, previous.key) != (new.kind, new.group_hash, new.key):
        return previous
    new_periods = {rate.period for rate in new.rates}
    rates = tuple(rate for rate in previous.rates if rate.period not in new_periods)
    concurrent = previous.concurrent if new.concurrent is None else None
    if not rates and concurrent is None:
        return None
    return previous._replace(
        rate=_format_numbers(rates, concurrent), rates=rates, concurrent=concurrent
    )


def _format_numbers(rates: Sequence[Rate], concurrent: int | None) -> str:
    items = format_rates(rates), "" if concurrent is None else f"{concurrent} at once"
    return "; ".join(filter(None, items))


def _infer_value_name(placeholder: Placeholder, value: str) -> str:
    """Return the name of an unnamed `value` for `placeholder`."""
    if placeholder.is_attribute:  # ambiguous: "7" or "bob" could also identify a user
        name = f"{placeholder.source}.{placeholder.name}"
        raise ConfigurationError(f"This limit counts by {name}. Write {name}=VALUE.")
    if placeholder is USER_PLACEHOLDER and parse_address(value.partition("/")[0]) is not None:
        return "ip"  # an anonymous client
    return placeholder.name


def hash_client_key(runtime: Runtime, limits: list[Limit], values: Mapping[str, object]) -> str:
    """Hash the key of the first of `limits` that accepts `values`, or raise the first error."""
    if values.keys() == {"ip"}:  # a DRF throttle has one limit for users and one for IP addresses
        limits = [limit for limit in limits if "ip" in limit.options.sources] + limits
    errors = []
    for limit in limits:
        try:
            return normalize_key(_build_limit_key(runtime, limit, values), runtime.engine.namespace)
        except ConfigurationError as error:
            errors.append(error)
    raise errors[0]


def _build_limit_key(runtime: Runtime, limit: Limit, values: Mapping[str, object]) -> str:
    if not isinstance(limit.options.key, Callback):
        return build_key(runtime.clients, limit.options.key, values)
    if values.keys() != {"key"}:
        raise ConfigurationError(
            f"The key of {limit.name!r} is built by a function. Pass its result as key=VALUE."
        )
    return str(values["key"])


def _parse_override_limits(
    runtime: Runtime, limits: list[Limit], rate_text: str
) -> tuple[tuple[Rate, ...], int | None]:
    """Return the new rates and the new `concurrent`, or None if that is unchanged.

    Each period must be one that `limits` has, because the period is part of a counter's name.
    """
    specs = [spec for limit in limits for spec in limit.get_specs(runtime.engine.default_algorithm)]
    periods = {spec.period for spec in specs if spec.algorithm is not Algorithm.CONCURRENT}
    has_leases = any(limit.options.concurrent is not None for limit in limits)
    has_callback = any(isinstance(limit.options.rate, Callback) for limit in limits)
    current_rates = "; ".join(dict.fromkeys(map(format_rate, specs))) or "set by a function"
    if _NUMBER_PATTERN.fullmatch(rate_text):
        counter_count = len(periods) + int(has_leases)
        if has_callback or counter_count > 1:
            raise ConfigurationError(
                f"{limits[0].name!r} is {current_rates}, so the rate {rate_text!r} is ambiguous. "
                'Add the unit, as in "5/m", "5 at once" or "5/m; 5 at once".'
            )
        limits_by_period = dict.fromkeys(periods, int(rate_text))
        concurrent = int(rate_text) if has_leases else None
    else:
        limits_by_period, concurrent = _parse_rate_list(rate_text)
    has_unknown_period = not has_callback and not limits_by_period.keys() <= periods
    if has_unknown_period or (concurrent is not None and not has_leases):
        raise ConfigurationError(
            f"{limits[0].name!r} is {current_rates}, so it cannot be set to {rate_text!r}. "
            "Keep the period, and change only the number."
        )
    if concurrent is not None:
        validate_integer("concurrent", concurrent, minimum=0, maximum=MAX_LEASES)
    return tuple(Rate(limit, period) for period, limit in limits_by_period.items()), concurrent


def _parse_rate_list(rate_text: str) -> tuple[dict[Period, int], int | None]:
    """Parse text such as "5/m; 2 at once" into the limit of each period, and `concurrent`."""
    limits_by_period: dict[Period, int] = {}
    concurrent = None
    for item in split_list(rate_text):
        if match := _CONCURRENCY_PATTERN.fullmatch(item):
            concurrent = int(match[1])
        else:
            (rate,) = parse_rates(item)
            limits_by_period[rate.period] = rate.limit
    return limits_by_period, concurrent
