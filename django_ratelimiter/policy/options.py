"""The options of the decorator and of a rule, validated once."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from http import HTTPMethod
from typing import Any, Literal, NamedTuple, TypedDict

from django_ratelimiter.core.calendar_windows import AnchorValue, parse_anchor
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.rates import Rate, RateSpec, Seconds, validate_integer
from django_ratelimiter.core.specs import (
    DEFAULT_HOLD,
    Ban,
    build_concurrency_spec,
    build_counter_specs,
    parse_algorithm,
    parse_thresholds,
)
from django_ratelimiter.core.types import Algorithm, Anchor, CounterSpec
from django_ratelimiter.core.validators import parse_boolean, validate_keys
from django_ratelimiter.exceptions import Message
from django_ratelimiter.keys.templates import KeyTemplate, parse_template
from django_ratelimiter.policy.callbacks import Callback, is_callback

DEFAULT_KEY = "ip:{ip}"
_RATE_ONLY_OPTIONS = {"cost", "algorithm", "burst", "ban", "count_if", "reset_if", "anchor"}
_RATE_ONLY_OPTIONS |= {"final_cost", "soft", "thresholds"}
#: The HTTP methods that each value of `method=` covers.
_METHODS = {name: {name} for name in (*HTTPMethod.__members__, "QUERY")} | {
    "GET": {"GET", "HEAD"},
    "UNSAFE": {"POST", "PUT", "PATCH", "DELETE"},
}

#: `function(request)`, or its dotted path. On a DRF handler it receives DRF's request.
type RequestCallback = str | Callable[[Any], object]
#: `function(request, response)`, or its dotted path.
type ResponseCallback = str | Callable[[Any, Any], object]


class LimitKwargs(TypedDict, total=False):
    method: str | Iterable[str] | None
    group: str | None
    message: Message | Callable[[Any], object]
    status: int | None
    cost: int | RequestCallback
    final_cost: RequestCallback | None
    algorithm: str | None
    burst: int | RequestCallback | None
    ban: Ban | None
    skip_if: RequestCallback | None
    count_if: ResponseCallback | None
    reset_if: ResponseCallback | None
    block: bool
    headers: bool
    anchor: AnchorValue | RequestCallback | None
    concurrent: int | RequestCallback | None
    hold: str | Seconds | None
    on_outage: str | None
    soft: bool
    thresholds: Iterable[float] | None
    store: Literal["database"] | None


OPTIONS = ("rate", "key", *LimitKwargs.__optional_keys__)


class LimitNumbers(NamedTuple):
    """The options that a plan determines. Each is None if it does not apply."""

    rate: Any
    burst: Any
    concurrent: Any


_SAMPLE_NUMBERS = LimitNumbers("1/s", 1, 1)


@dataclass(frozen=True, slots=True, eq=False)
class LimitOptions:
    rate: RateSpec | Rate | Callback | None  # None for a concurrency limit without a rate
    key: KeyTemplate | Callback
    key_label: str  # the text of the template, or the name of the key function
    sources: frozenset[str]  # the sources of the template's placeholders
    methods: frozenset[str]  # empty for all methods
    group: str | None
    message: Message | Callback
    status_code: int | None
    cost: int | Callback
    final_cost: Callback | None
    algorithm: Algorithm | None
    burst: int | Callback | None
    ban: Ban | None
    skip_if: Callback | None
    count_if: Callback | None
    reset_if: Callback | None
    block: bool
    headers: bool  # always False without `block`
    anchor: Anchor | Callback | None
    concurrent: int | Callback | None
    hold: str | Seconds
    on_outage: str | None
    soft: bool
    thresholds: tuple[float, ...]
    store: str | None
    requires_authentication: bool  # it reads the user, or a callback precedes the decision

    @property
    def signature(self) -> str:
        """The text that distinguishes the limits of one view. It is hashed into stored names."""
        suffix = ["concurrent"] if self.rate is None else []
        return " ".join([*sorted(self.methods), self.key_label, *suffix])

    @property
    def numbers(self) -> LimitNumbers:
        return LimitNumbers(self.rate, self.burst, self.concurrent)

    @property
    def sample_numbers(self) -> LimitNumbers:
        """`numbers` with a valid value in place of each callback, to validate the other options."""
        return LimitNumbers(
            *(
                sample if isinstance(value, Callback) else value
                for value, sample in zip(self.numbers, _SAMPLE_NUMBERS, strict=True)
            )
        )

    def build_specs(
        self, numbers: LimitNumbers, group: str, default_algorithm: Algorithm
    ) -> tuple[CounterSpec, ...]:
        """Return the specs for `numbers`. Raise `ConfigurationError` if they are invalid."""
        rate, burst, concurrent = numbers
        specs: tuple[CounterSpec, ...] = ()
        if rate is not None:
            period = None
            if isinstance(rate, list | tuple) and len(rate) == 2 and not isinstance(rate, Rate):
                rate, period = rate if not isinstance(rate[0], str) else (rate, None)
            specs = build_counter_specs(
                rate,
                period,
                group,
                self.algorithm,
                burst,
                self.ban,
                self.on_outage,
                self.anchor is not None,
                self.count_if is not None,  # is_refundable
                default_algorithm,
                self.soft,
                self.thresholds,
                self.store,
            )
        if concurrent is not None:
            specs += (
                build_concurrency_spec(
                    "concurrent", concurrent, self.hold, group, self.on_outage, self.store
                ),
            )
        return specs


def parse_options(kwargs: Mapping[str, object], default_algorithm: Algorithm) -> LimitOptions:
    """Validate the options of a limit. Raise `ConfigurationError` for an invalid one."""
    values = validate_keys(kwargs, "option", OPTIONS)
    _validate_combination({name for name, value in values.items() if value is not None})
    rate, burst, concurrent = (
        Callback(value) if is_callback(value) else value
        for value in map(values.get, LimitNumbers._fields)
    )
    cost, anchor, message = values.get("cost", 1), values.get("anchor"), values.get("message")
    message = Callback(message) if callable(message) else message
    if (status_code := values.get("status")) is not None:
        status_code = validate_integer("status", status_code, minimum=400, maximum=599)
    cost = Callback(cost) if is_callback(cost) else validate_integer("cost", cost, minimum=1)
    if anchor is not None:
        anchor = Callback(anchor) if is_callback(anchor) else parse_anchor(anchor)
    key = _parse_key(values.get("key", DEFAULT_KEY))
    skip_if = _parse_callback(values.get("skip_if"), "request")
    block = parse_boolean(values.get("block", True))
    sources = key.sources if isinstance(key, KeyTemplate) else frozenset()
    final_cost = _parse_callback(values.get("final_cost"), "request")
    request_options = rate, burst, concurrent, key, cost, skip_if, anchor
    has_callback = any(isinstance(value, Callback) for value in request_options)
    options = LimitOptions(
        rate=rate,
        key=key,
        key_label=key.text if isinstance(key, KeyTemplate) else key.name,
        sources=sources,
        methods=_parse_methods(values.get("method")),
        group=str(values["group"]) if values.get("group") else None,
        message=message,
        status_code=status_code,
        cost=cost,
        final_cost=final_cost,
        algorithm=parse_algorithm(values["algorithm"]) if values.get("algorithm") else None,
        burst=burst,
        ban=tuple(ban) if isinstance(ban := values.get("ban"), list) else ban,
        skip_if=skip_if,
        count_if=_parse_callback(values.get("count_if"), "request", "response"),
        reset_if=_parse_callback(values.get("reset_if"), "request", "response"),
        block=block,
        headers=parse_boolean(values.get("headers", True)) and block,
        anchor=anchor,
        concurrent=concurrent,
        hold=DEFAULT_HOLD if values.get("hold") is None else values["hold"],
        on_outage=values.get("on_outage"),
        soft=parse_boolean(values.get("soft") or False),
        thresholds=parse_thresholds(values.get("thresholds") or ()),
        store=values.get("store"),
        requires_authentication=has_callback or not sources.isdisjoint(("user", "auth")),
    )
    # Building the specs validates the remaining options.
    options.build_specs(options.sample_numbers, options.group or "", default_algorithm)
    return options


def _validate_combination(names: set[str]) -> None:
    if names.isdisjoint(("rate", "concurrent")):
        raise ConfigurationError('A limit needs a rate such as "5/m", or concurrent=2.')
    if "hold" in names and "concurrent" not in names:
        raise ConfigurationError("`hold` applies only to slots. Add concurrent=, or remove `hold`.")
    if {"final_cost", "count_if"} <= names:
        raise ConfigurationError(
            "`final_cost` and `count_if` would both settle the hit. Remove `count_if`, and return "
            "0 from `final_cost` for a request that must not count."
        )
    if "rate" not in names and (unused_names := names & _RATE_ONLY_OPTIONS):
        raise ConfigurationError(f"`{min(unused_names)}` needs a rate. `concurrent` ignores it.")


def _parse_key(value: object) -> KeyTemplate | Callback:
    if isinstance(value, KeyTemplate):
        return value
    if isinstance(value, str) and not is_callback(value):
        return parse_template(value)
    return Callback(value)


def _parse_callback(value: object, *parameter_names: str) -> Callback | None:
    return None if value is None else Callback(value, parameter_names)


def _parse_methods(value: object) -> frozenset[str]:
    if value is None:
        return frozenset()
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    text = " ".join(map(str, items))
    names = re.findall(r"[^\s,;|]+", text.upper())
    if names == ["ALL"]:
        return frozenset()
    for name in names or [text]:
        if name not in _METHODS:
            raise ConfigurationError.from_unknown_choice("HTTP method", name, _METHODS)
    return frozenset(method for name in names for method in _METHODS[name])
