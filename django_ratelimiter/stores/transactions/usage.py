"""Reading and deleting all counters of one key."""

from time import time_ns

from django_ratelimiter.core.algorithms import (
    CounterState,
    build_usage_list,
)
from django_ratelimiter.core.keys import get_extension_key
from django_ratelimiter.core.specs import is_counter_name
from django_ratelimiter.core.types import (
    CounterUsage,
)
from django_ratelimiter.stores.base import CounterFilter, get_name_prefixes
from django_ratelimiter.stores.transactions.states import (
    RESET_MARKER,
    StatesByKey,
    write_state,
)


def read_usage(
    states: StatesByKey, key: str, counter_filter: CounterFilter, now_ms: int
) -> list[CounterUsage]:
    primary_states = _select_states(states, key, counter_filter)
    extension_states = _select_states(states, get_extension_key(key), counter_filter)
    return build_usage_list(primary_states, extension_states, now_ms, now_ms)


def delete_counters(
    states: StatesByKey, key: str, counter_filter: CounterFilter, now_ms: int
) -> None:
    """Delete counters, leaving markers so that earlier hits are not refunded to new counters."""
    extension_key = get_extension_key(key)
    for hash_key in key, extension_key:
        for name, state in _select_states(states, hash_key, counter_filter).items():
            write_state(states, hash_key, name, None, now_ms)
            reset_at_us = time_ns() // 1000
            marker = CounterState(refilled_at_ms=reset_at_us, expires_at_ms=state.expires_at_ms)
            write_state(states, extension_key, RESET_MARKER + name, marker, now_ms)


def _select_states(
    states: StatesByKey, hash_key: str, counter_filter: CounterFilter
) -> dict[str, CounterState]:
    prefixes = get_name_prefixes(counter_filter)
    return {
        name: state
        for name, state in states.get(hash_key, {}).items()
        if name.startswith(prefixes) and is_counter_name(name)
    }
