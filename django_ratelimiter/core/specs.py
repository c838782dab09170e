"""From the arguments of a limit to its counter specs, and the stored names of counters."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, wraps
from math import ceil
from typing import NamedTuple

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.keys import hash_text
from django_ratelimiter.core.rates import (
    Seconds,
    build_rate_spec,
    format_period,
    parse_duration,
    parse_period,
    parse_rates,
    split_list,
    validate_integer,
)
from django_ratelimiter.core.types import Algorithm, CounterSpec, OutagePolicy, Period, Threshold
from django_ratelimiter.core.validators import (
    parse_boolean,
    parse_choice,
    parse_number,
    prefix_errors,
)

#: One duration, or those of the first ban and of each repeated one.
type Ban = str | Seconds | Sequence[str | Seconds]

#: The values that `algorithm=` accepts.
SELECTABLE_ALGORITHMS = (
    Algorithm.FIXED,
    Algorithm.ALIGNED,
    Algorithm.SLIDING,
    Algorithm.TOKEN_BUCKET,
)
#: The algorithms whose state is stored under `get_extension_key(key)`.
EXTENSION_ALGORITHMS = Algorithm.SLIDING, Algorithm.CALENDAR, Algorithm.CONCURRENT
#: Starts the names of markers, which are stored under that key too.
MARKER_PREFIX = "~"
#: The algorithms without windows.
ROLLING_ALGORITHMS = Algorithm.SLIDING, Algorithm.TOKEN_BUCKET
DEFAULT_HOLD = "30s"
MAX_LEASES = 10_000

#: A pause is a ban in this counter of a key. No hash of a group has a ":".
PAUSE_SPEC = CounterSpec("pause:1msF", "pause", "pause:", Algorithm.FIXED, 1, Period(1), 1)

_GROUP_HASH_LENGTH = 6
_MAX_THRESHOLDS = _MAX_BAN_LEVELS = 20
_START_COUNTER_INFIX = "0"  # a leading zero in the period, which every release can parse
_MIN_HOLD_MS = 1000  # a shorter lease could not be renewed in time
#: Names a concurrency counter whatever its `hold`, in a form that release 2.0.0 can parse.
_LEASE_NAME_PERIOD = Period(1)
_ALGORITHM_CODES = {
    Algorithm.FIXED: "F",
    Algorithm.ALIGNED: "A",
    Algorithm.SLIDING: "S",
    Algorithm.TOKEN_BUCKET: "T",
    Algorithm.CALENDAR: "C",
    Algorithm.CONCURRENT: "N",
}
_ALGORITHMS_BY_CODE = {code: algorithm for algorithm, code in _ALGORITHM_CODES.items()}


class CounterName(NamedTuple):
    """The parts of a counter's stored name."""

    group_hash: str
    period: Period
    algorithm: Algorithm


def _cache_specs[**P, T](builder: Callable[P, T]) -> Callable[P, T]:
    """Memoize `builder`, but let it report an unhashable argument as it does any invalid one."""
    cached_builder: Callable[..., T] = lru_cache(maxsize=4096, typed=True)(builder)

    @wraps(builder)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return cached_builder(*args, **kwargs)
        except TypeError:
            pass
        return builder(*args, **kwargs)

    return wrapper


@_cache_specs
def build_counter_specs(
    rate: object,
    period: Seconds | None = None,
    group: str = "",
    algorithm: str | None = None,
    burst: int | None = None,
    ban: Ban | None = None,
    on_outage: str | None = None,
    is_anchored: bool = False,
    is_refundable: bool = False,
    default_algorithm: Algorithm = Algorithm.FIXED,
    soft: bool = False,
    thresholds: tuple[float, ...] = (),
    store: str | None = None,
) -> tuple[CounterSpec, ...]:
    """Validate the arguments of a rate limit, and return one spec for each distinct period.

    `burst` applies to the shortest period. An invalid argument raises `ConfigurationError`.
    """
    selected_algorithm = parse_algorithm(algorithm or default_algorithm)
    if burst is not None:
        validate_integer("burst", burst, minimum=1)
        if selected_algorithm is not Algorithm.TOKEN_BUCKET:
            raise ConfigurationError(
                f'`burst` requires algorithm="token_bucket", got "{selected_algorithm}".'
            )
    ban_ms, *later_bans_ms = (0,) if ban is None else parse_ban(ban)
    is_soft, policy = parse_boolean(soft), parse_outage_policy(on_outage)
    if is_soft and (ban_ms or policy is OutagePolicy.DENY):
        raise ConfigurationError(
            'A limit with soft=True rejects nothing. Remove `ban` and on_outage="deny".'
        )
    limits: dict[Period, int] = {}
    for limit, rate_period in parse_rates(build_rate_spec(rate, period)):
        limits[rate_period] = min(limit, limits.get(rate_period, limit))

    specs = []
    for rate_period, limit in limits.items():
        is_calendar = is_anchored or rate_period.is_monthly
        if is_calendar and (algorithm or burst):
            _require_windows(selected_algorithm)
        spec_algorithm = Algorithm.CALENDAR if is_calendar else selected_algorithm
        capacity = burst if burst and limit and rate_period == min(limits) else limit
        if thresholds and spec_algorithm in ROLLING_ALGORITHMS:
            raise ConfigurationError(
                f'`thresholds` fire once in each window, and algorithm="{spec_algorithm}" has no '
                'windows. Use algorithm="fixed", a monthly period or an `anchor`.'
            )
        spec = replace(
            _build_spec(group, spec_algorithm, limit, rate_period, policy, store),
            capacity=capacity,
            ban_ms=ban_ms,
            later_bans_ms=tuple(later_bans_ms),
            is_refundable=is_refundable,
            thresholds=tuple(build_threshold(fraction, limit, is_soft) for fraction in thresholds),
        )
        specs.append(soften_spec(spec) if is_soft else spec)
    return tuple(specs)


@lru_cache(maxsize=4096)
def soften_spec(spec: CounterSpec) -> CounterSpec:
    """Return a spec that counts as `spec` does, and rejects nothing, not even in an outage."""
    return replace(spec, is_soft=True, ban_ms=0, later_bans_ms=(), on_outage=OutagePolicy.LOCAL)


def parse_ban(value: Ban) -> list[int]:
    """Return the milliseconds of one duration, or of each in a list or in text such as "1m, 1h"."""
    items = split_list(value) if isinstance(value, str) else value
    with prefix_errors("`ban`"):
        durations_ms = [*map(parse_duration, items if isinstance(items, list | tuple) else [items])]  # type: ignore[arg-type]
    if not 1 <= len(durations_ms) <= _MAX_BAN_LEVELS or durations_ms != sorted(durations_ms):
        raise ConfigurationError(
            f"`ban` must be one duration, or up to {_MAX_BAN_LEVELS} in increasing order, such as "
            f'["15m", "1h", "1d"]; got {value!r}.'
        )
    return durations_ms


def parse_thresholds(value: object) -> tuple[float, ...]:
    """Return the distinct fractions in a list, a number or text such as "0.8, 1"."""
    items = re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value
    with prefix_errors("`thresholds` must be fractions of the limit, such as [0.8, 1.0]"):
        fractions = {
            parse_number(item, float, 0.001, 10)
            for item in (items if isinstance(items, Iterable) else [items])
        }
    if len(fractions) > _MAX_THRESHOLDS:
        raise ConfigurationError(f"A limit can have at most {_MAX_THRESHOLDS} `thresholds`.")
    return tuple(sorted(fractions))


def build_threshold(fraction: float, limit: int, is_soft: bool) -> Threshold:
    """Multiply in decimal: in binary floating point, 0.07 * 100 exceeds 7."""
    return Threshold(fraction, limit, is_soft, max(ceil(Fraction(str(fraction)) * limit), 1))


@_cache_specs
def build_concurrency_spec(
    parameter_name: str,
    limit: int,
    hold: str | Seconds,
    group: str,
    on_outage: str | None,
    store: str | None = None,
) -> CounterSpec:
    """Validate the arguments of a concurrency limit. Errors call `limit` `parameter_name`."""
    validate_integer(parameter_name, limit, minimum=0, maximum=MAX_LEASES)
    period, policy = Period(max(parse_duration(hold), _MIN_HOLD_MS)), parse_outage_policy(on_outage)
    spec = _build_spec(group, Algorithm.CONCURRENT, limit, _LEASE_NAME_PERIOD, policy, store)
    return replace(spec, period=period, is_refundable=True)


@lru_cache(maxsize=4096)
def merge_counter_specs(
    first: CounterSpec, second: CounterSpec, default_policy: OutagePolicy
) -> CounterSpec:
    """Return the strictest combination of two specs that have the same name."""
    enforced_specs = [spec for spec in (first, second) if not spec.is_soft] or [first, second]
    return replace(
        first,
        limit=min(spec.limit for spec in enforced_specs),
        period=max(first.period, second.period),  # these differ only for leases
        capacity=min(spec.capacity for spec in enforced_specs),
        is_soft=first.is_soft and second.is_soft,
        thresholds=tuple(sorted({*first.thresholds, *second.thresholds})),
        ban_ms=max(first.ban_ms, second.ban_ms),
        later_bans_ms=max(first.later_bans_ms, second.later_bans_ms),
        is_refundable=first.is_refundable or second.is_refundable,
        on_outage=get_strictest_policy((first, second), default_policy),
    )


def get_strictest_policy(specs: Iterable[CounterSpec], default: OutagePolicy) -> OutagePolicy:
    return max((spec.on_outage or default for spec in specs), key=list(OutagePolicy).index)


@lru_cache(maxsize=4096)
def build_start_spec(spec: CounterSpec) -> CounterSpec:
    """Return the spec that counts when the reservations of `spec` are really used.

    Windows can start twice their limit in one period, so that is all that it enforces for them.
    """
    if spec.algorithm not in ROLLING_ALGORITHMS:
        spec = replace(
            spec, algorithm=Algorithm.SLIDING, limit=2 * spec.limit, capacity=2 * spec.limit
        )
    suffix = spec.name[_GROUP_HASH_LENGTH:-1] + _ALGORITHM_CODES[spec.algorithm]
    return replace(spec, name=spec.group_hash + _START_COUNTER_INFIX + suffix, thresholds=())


@lru_cache(maxsize=4096)
def build_raw_value_spec(spec: CounterSpec) -> CounterSpec:
    """Return a spec that only counts, and sends no signal."""
    return replace(soften_spec(spec), thresholds=())


def is_start_counter_name(name: str) -> bool:
    return name.startswith(_START_COUNTER_INFIX, _GROUP_HASH_LENGTH)


def parse_algorithm(value: object) -> Algorithm:
    return Algorithm(parse_choice(value, "algorithm", [*map(str, SELECTABLE_ALGORITHMS)]))


def parse_outage_policy(value: object) -> OutagePolicy | None:
    if value is None:
        return None
    return OutagePolicy(parse_choice(value, "outage policy", [*map(str, OutagePolicy)]))


@lru_cache(maxsize=4096)
def hash_group(group: str) -> str:
    """Return the prefix of the names of all counters in `group`."""
    return hash_text(group)[:_GROUP_HASH_LENGTH]


def is_counter_name(name: str) -> bool:
    """Return False for a marker, a later release's algorithm, or the leases of release 2.0.0."""
    algorithm = _ALGORITHMS_BY_CODE.get(name[-1])
    if algorithm is None or name.startswith(MARKER_PREFIX):
        return False
    return algorithm is not Algorithm.CONCURRENT or (
        parse_counter_name(name).period == _LEASE_NAME_PERIOD
    )


def is_extension_name(name: str) -> bool:
    """Return True for a marker, and for a counter of `EXTENSION_ALGORITHMS`."""
    return name[0] == MARKER_PREFIX or _ALGORITHMS_BY_CODE.get(name[-1]) in EXTENSION_ALGORITHMS


def parse_counter_name(name: str) -> CounterName:
    group_hash, period_text = name[:_GROUP_HASH_LENGTH], name[_GROUP_HASH_LENGTH:-1]
    return CounterName(group_hash, parse_period(period_text), _ALGORITHMS_BY_CODE[name[-1]])


def _build_spec(
    group: str,
    algorithm: Algorithm,
    limit: int,
    period: Period,
    policy: OutagePolicy | None,
    store: str | None,
) -> CounterSpec:
    if not isinstance(group, str):
        raise ConfigurationError(f"`group` must be a string, got {group!r}.")
    uses_database = store is not None and bool(parse_choice(store, "store", ["database"]))
    if uses_database and not group:
        raise ConfigurationError(
            'store="database" needs a `group`, so that renaming code cannot lose its counters. '
            'Add one, such as group="tokens".'
        )
    group_hash = hash_group(group)
    name = group_hash + format_period(period) + _ALGORITHM_CODES[algorithm]
    spec = CounterSpec(name, group, group_hash, algorithm, limit, period, capacity=limit)
    return replace(spec, on_outage=policy, uses_database=uses_database)


def _require_windows(algorithm: Algorithm) -> None:
    if algorithm in ROLLING_ALGORITHMS:
        raise ConfigurationError(
            f'A monthly period or an `anchor` cannot be combined with algorithm="{algorithm}". '
            'Remove `algorithm` and `burst`, or write "30d" with no anchor.'
        )
