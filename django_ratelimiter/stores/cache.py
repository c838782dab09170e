"""Counters in any Django cache, for development and tests."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from django.core.cache import BaseCache
from django.core.cache.backends.dummy import DummyCache
from django.core.cache.backends.locmem import LocMemCache

from django_ratelimiter.core.algorithms import CounterState, get_state_fields
from django_ratelimiter.core.errors import ConfigurationError, wrap_store_errors
from django_ratelimiter.core.keys import BASE64_ALPHABET, get_extension_key, get_key_prefix
from django_ratelimiter.core.types import ceil_seconds
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.sorted_sets import SortedSet, SortedSetUpdate, apply_updates
from django_ratelimiter.stores.transactional import Scope, TransactionalStore
from django_ratelimiter.stores.transactions.states import Transaction

#: The states of one key by counter name. Each is a tuple whose last item is `expires_at_ms`.
type _SerializedStates = dict[str, tuple[Any, ...]]
#: The value of one cache entry, which many keys share.
type _CacheEntry = dict[str, _SerializedStates]

_NUMERIC_FIELD_COUNT = 9  # the fields of `CounterState` before `log`
_locks_by_pid: dict[int, AbstractContextManager[object]] = {}


class CacheStore(TransactionalStore):
    """A store on plain `get` and `set`: exact among threads, but not between processes.

    Keys share 64 cache entries, and sorted sets 64 more, as Django's caches evict from 300 on.

    Args:
        cache: Any Django cache.

    Raises:
        ImproperlyConfigured: `cache` is a `DummyCache`.
    """

    def __init__(self, cache: BaseCache) -> None:
        if isinstance(cache, DummyCache):
            raise ConfigurationError("DummyCache stores nothing. Use LocMemCache, or Redis.")
        self._cache = cache
        self.is_shared = not isinstance(cache, LocMemCache)

    async def run_transaction[T](
        self, operation: Operation, scope: Scope, function: Callable[[Transaction], T]
    ) -> T:
        hash_keys = [*scope.keys, *map(get_extension_key, scope.keys)]
        return await operation.executor.call_blocking(
            self._run_transaction, hash_keys, function, scope.is_write, operation.now_ms
        )

    async def clear_namespace(self, operation: Operation, namespace: str) -> None:
        cache_keys = [f"{get_key_prefix(namespace)}{{{character}" for character in BASE64_ALPHABET]
        delete_many = wrap_store_errors(self._cache.delete_many)
        await operation.executor.call_blocking(delete_many, cache_keys)

    async def update_sorted_sets(
        self, operation: Operation, updates: Sequence[SortedSetUpdate]
    ) -> list[SortedSet]:
        return await operation.executor.call_blocking(
            self._apply_updates, updates, operation.now_ms
        )

    def _run_transaction[T](
        self,
        hash_keys: list[str],
        function: Callable[[Transaction], T],
        is_write: bool,
        now_ms: int,
    ) -> T:
        cache_keys = {hash_key: _get_cache_key(hash_key) for hash_key in hash_keys}
        with _get_lock():
            entries: dict[str, _CacheEntry] = {
                cache_key: self._read_entry(cache_key) for cache_key in set(cache_keys.values())
            }
            states = {
                hash_key: _deserialize_states(entries[cache_key].get(hash_key, {}))
                for hash_key, cache_key in cache_keys.items()
            }
            result = function(Transaction(states, now_ms))
            if is_write:
                for hash_key, cache_key in cache_keys.items():
                    serialized_states = _serialize_states(states.get(hash_key, {}), now_ms)
                    entries[cache_key][hash_key] = serialized_states
                for cache_key, entry in entries.items():
                    self._write_states(cache_key, entry, now_ms)
        return result

    def _write_states(self, cache_key: str, entry: _CacheEntry, now_ms: int) -> None:
        expirations = {
            hash_key: max((state[-1] for state in states.values()), default=0)
            for hash_key, states in entry.items()
        }
        active_entry = {key: states for key, states in entry.items() if expirations[key] > now_ms}
        if active_entry:
            self._write_entry(cache_key, active_entry, max(expirations.values()) - now_ms)
        else:
            wrap_store_errors(self._cache.delete)(cache_key)

    def _apply_updates(self, updates: Sequence[SortedSetUpdate], now_ms: int) -> list[SortedSet]:
        cache_key = _get_cache_key(updates[0].name) + "tables"
        with _get_lock():
            stored_sets: dict[str, tuple[int, SortedSet]] = self._read_entry(cache_key)
            sorted_sets = {name: item for name, item in stored_sets.items() if item[0] > now_ms}
            results = apply_updates(sorted_sets, updates, now_ms)
            if sorted_sets != stored_sets:
                expires_at_ms = max((item[0] for item in sorted_sets.values()), default=now_ms)
                self._write_entry(cache_key, sorted_sets, expires_at_ms - now_ms)
        return results

    def _read_entry(self, cache_key: str) -> dict[str, Any]:
        return wrap_store_errors(self._cache.get)(cache_key) or {}

    def _write_entry(self, cache_key: str, value: object, ttl_ms: int) -> None:
        wrap_store_errors(self._cache.set)(cache_key, value, ceil_seconds(ttl_ms) + 1)


def _get_lock() -> AbstractContextManager[object]:
    """Return the lock of all cache stores, since two of them may use the same cache.

    It is created after the fork, so in a gevent worker it is gevent's cooperative lock.
    """
    return _locks_by_pid.setdefault(os.getpid(), threading.RLock())


def _get_cache_key(key: str) -> str:
    """Return `key` up to the first character of its shard."""
    return key[: key.index("{") + 2]


def _deserialize_states(serialized_states: _SerializedStates) -> dict[str, CounterState]:
    return {
        name: CounterState(*values[-_NUMERIC_FIELD_COUNT:], *values[:-_NUMERIC_FIELD_COUNT])
        for name, values in serialized_states.items()
    }


def _serialize_states(states: dict[str, CounterState], now_ms: int) -> _SerializedStates:
    """Put the later fields first, as every release reads `expires_at_ms` from the last index."""
    serialized_states = {}
    for name, state in states.items():
        if state.expires_at_ms > now_ms:
            fields = get_state_fields(state)
            later_count = 3 if state.ban_count else int(bool(state.log))
            later_fields = fields[_NUMERIC_FIELD_COUNT : _NUMERIC_FIELD_COUNT + later_count]
            serialized_states[name] = later_fields + fields[:_NUMERIC_FIELD_COUNT]
    return serialized_states
