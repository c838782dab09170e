"""Counters in a table. docs/architecture.md describes the stored format."""

import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from struct import Struct
from typing import Any

from django_ratelimiter.contrib.database import queries
from django_ratelimiter.contrib.database.client import DatabaseClient
from django_ratelimiter.contrib.database.jobs import Job
from django_ratelimiter.contrib.database.queries import EntryRow, Row, Statement
from django_ratelimiter.core.algorithms import CounterState, get_state_fields
from django_ratelimiter.core.history import WindowUsage
from django_ratelimiter.core.keys import (
    get_extension_key,
    get_hashed_key,
    get_key_prefix,
)
from django_ratelimiter.core.rates import DAY_MS
from django_ratelimiter.core.specs import MARKER_PREFIX, is_extension_name
from django_ratelimiter.core.types import PermitRequest
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.sorted_sets import (
    SortedSet,
    SortedSetsByName,
    SortedSetUpdate,
    apply_updates,
)
from django_ratelimiter.stores.transactional import Scope, TransactionalStore
from django_ratelimiter.stores.transactions.states import StatesByKey, Transaction

_STATE_STRUCT = Struct("<11q")  # the numbers of a `CounterState`; its log follows them
_EXPIRY_STEP_MS = 60_000
# A sorted set has two rows. Each process polls the last members of the controls every second.
_ALL_MEMBERS, _LAST_MEMBER = "members", "last member"
# Expired rows are deleted faster than any rows can be written.
_CLEANUP_INTERVAL_MS, _CLEANUP_INTERVAL_ROWS, _MAX_CLEANUP_ROWS = 10_000, 100, 500
_MAX_CLEARED_KEYS = 200  # for each transaction of `clear_namespace`

#: The value and the expiry of each row, by its key and its name.
type _Entries = dict[tuple[str, str], tuple[bytes, int]]


class DatabaseStore(TransactionalStore):
    """Locks the keys of a transaction, reads their rows, and writes those that changed.

    Raises:
        ConfigurationError: The store cannot work on `alias`.
    """

    supports_history = True

    def __init__(self, alias: str, timeout_seconds: float, history_days: int) -> None:
        self.timeout_seconds, self._history_ms = timeout_seconds, history_days * DAY_MS
        self._client = DatabaseClient(alias, timeout_seconds)
        self._cleaned_at_ms = self._written_row_count = 0

    # A test may roll back or drop the database, so nothing may outlast its request.
    @property
    def supports_background_thread(self) -> bool:  # type: ignore[override]
        return not self._client.is_under_test()

    @property
    def supports_background_sync(self) -> bool:  # type: ignore[override]
        return not self._client.is_under_test()

    @property
    def supports_rejection_caching(self) -> bool:  # type: ignore[override]
        return not self._client.is_under_test()

    @property
    def supports_replay(self) -> bool:  # type: ignore[override]
        return not self._client.is_under_test()

    @property
    def controls_ttl_ms(self) -> int:
        return 0 if self._client.is_under_test() else super().controls_ttl_ms

    def route_to_database(self, key: str) -> str:
        return key

    def get_partition(self, request: PermitRequest) -> Hashable:
        return self

    async def run_transaction[T](
        self, operation: Operation, scope: Scope, function: Callable[[Transaction], T]
    ) -> T:
        keys = {get_hashed_key(key): key for key in scope.keys}

        def process_rows(rows: list[Row]) -> tuple[T, list[Statement]]:
            now_ms, entries = round(operation.clock() * 1000), _index_rows(rows)
            transaction = Transaction(_deserialize_states(entries, keys), now_ms)
            result = function(transaction)
            if not scope.is_write:
                return result, []
            statements = _build_statements(entries, _serialize_states(transaction.states, keys))
            for change in transaction.history_changes:
                statements.append(
                    queries.add_usage(change._replace(key=get_hashed_key(change.key)))
                )
            return result, self._append_cleanup(statements, now_ms)

        query = queries.select_entries(keys, scope.names)
        job = Job(query, keys if scope.is_write else (), process_rows)
        return await self._client.run_job(operation, job)

    async def update_sorted_sets(
        self, operation: Operation, updates: Sequence[SortedSetUpdate]
    ) -> list[SortedSet]:
        is_write = any(update.increments or update.expirations for update in updates)
        needs_all_members = is_write or any(update.max_size != 1 for update in updates)
        row_name = _ALL_MEMBERS if needs_all_members else _LAST_MEMBER

        def process_rows(rows: list[Row]) -> tuple[list[SortedSet], list[Statement]]:
            entries = _index_rows(rows)
            sorted_sets: SortedSetsByName = {
                key: tuple(json.loads(value))
                for (key, name), (value, _) in entries.items()
                if name == row_name
            }
            results = apply_updates(sorted_sets, updates, operation.now_ms)
            if not is_write:
                return results, []
            statements = _build_statements(entries, _serialize_sorted_sets(sorted_sets))
            return results, self._append_cleanup(statements, operation.now_ms)

        keys = {update.name for update in updates}
        query = queries.select_entries(keys, None if is_write else [row_name])
        return await self._client.run_job(
            operation, Job(query, keys if is_write else (), process_rows)
        )

    async def read_history(
        self, operation: Operation, key: str, group_hash: str
    ) -> list[WindowUsage]:
        query = queries.select_history(get_hashed_key(key), operation.now_ms - self._history_ms)
        windows = map(WindowUsage._make, await self._read_rows(operation, query))
        return [window for window in windows if window.counter_name.startswith(group_hash)]

    async def clear_namespace(self, operation: Operation, namespace: str) -> None:
        """Keep the history, and the markers that make receipts and imports apply once."""

        def delete_rows(rows: list[Row]) -> tuple[None, list[Statement]]:
            return None, [
                queries.delete_entry(key, name)
                for key, name in _index_rows(rows)
                if not name.startswith(MARKER_PREFIX)
            ]

        prefix, last_key = get_key_prefix(namespace) + "{", ""
        while rows := await self._read_rows(
            operation.restart_timeout(), queries.select_keys(last_key, _MAX_CLEARED_KEYS)
        ):
            (last_key,) = rows[-1]
            if keys := {key for (key,) in rows if key.startswith(prefix)}:
                job = Job(queries.select_entries(keys, None), keys, delete_rows)
                await self._client.run_job(operation.restart_timeout(), job)

    async def _read_rows(self, operation: Operation, query: Statement) -> list[Row]:
        return await self._client.run_job(operation, Job(query, (), lambda rows: (rows, ())))

    def _append_cleanup(self, statements: list[Statement], now_ms: int) -> list[Statement]:
        """The deletions come last and skip locked rows, so they cannot cause a deadlock."""
        self._written_row_count += len(statements)
        is_overdue = abs(now_ms - self._cleaned_at_ms) >= _CLEANUP_INTERVAL_MS
        if is_overdue or self._written_row_count >= _CLEANUP_INTERVAL_ROWS:
            self._cleaned_at_ms, self._written_row_count = now_ms, 0
            lock_clause = "" if self._client.is_sqlite else "FOR UPDATE SKIP LOCKED"
            statements += queries.delete_expired_rows(
                now_ms, now_ms - self._history_ms, _MAX_CLEANUP_ROWS, lock_clause
            )
        return statements


def _index_rows(rows: Iterable[Row]) -> _Entries:
    return {(key, name): (bytes(value), expires_at_ms) for key, name, value, expires_at_ms in rows}


def _build_statements(old_entries: _Entries, new_entries: _Entries) -> list[Statement]:
    """Return the statements that turn `old_entries` into `new_entries`."""
    statements = [queries.delete_entry(*id_) for id_ in old_entries.keys() - new_entries.keys()]
    for (key, name), (value, expires_at_ms) in new_entries.items():
        row = EntryRow(key, name, value, _get_row_expiry(expires_at_ms))
        old_value, old_expires_at_ms = old_entries.get((key, name), (None, None))
        if row.expires_at_ms != old_expires_at_ms:
            statements.append(queries.upsert_entry(row))
        elif value != old_value:
            statements.append(queries.update_entry_value(row))
    return statements


def _get_row_expiry(expires_at_ms: int) -> int:
    """Round up, so that the indexed column seldom changes. Add a step for clocks that lag."""
    return expires_at_ms - expires_at_ms % _EXPIRY_STEP_MS + 2 * _EXPIRY_STEP_MS


def _deserialize_states(entries: _Entries, keys: Mapping[str, str]) -> StatesByKey:
    """`keys` maps each key of the table to the engine's. Its rows include its extension key's."""
    states: StatesByKey = {}
    for (key, name), (value, _) in entries.items():
        hash_key = get_extension_key(keys[key]) if is_extension_name(name) else keys[key]
        numbers = _STATE_STRUCT.unpack_from(value)
        fields: Any = *numbers[:-2], value[_STATE_STRUCT.size :], *numbers[-2:]
        states.setdefault(hash_key, {})[name] = CounterState(*fields)
    return states


def _serialize_states(states: StatesByKey, keys: Mapping[str, str]) -> _Entries:
    entries: _Entries = {}
    for key, engine_key in keys.items():
        for hash_key in engine_key, get_extension_key(engine_key):
            for name, state in states.get(hash_key, {}).items():
                *numbers, log, ban_count, ban_count_expires_at_ms = get_state_fields(state)
                value = _STATE_STRUCT.pack(*numbers, ban_count, ban_count_expires_at_ms) + log
                entries[key, name] = value, state.expires_at_ms
    return entries


def _serialize_sorted_sets(sorted_sets: SortedSetsByName) -> _Entries:
    entries: _Entries = {}
    for key, (expires_at_ms, scores) in sorted_sets.items():
        last_member = dict(list(scores.items())[-1:])
        for name, members in (_ALL_MEMBERS, scores), (_LAST_MEMBER, last_member):
            entries[key, name] = json.dumps([expires_at_ms, members]).encode(), expires_at_ms
    return entries
