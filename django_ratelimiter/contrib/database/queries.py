"""The SQL of the database store, in the dialect that PostgreSQL and SQLite share."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from django_ratelimiter.core.history import WindowUsage

_ENTRY_TABLE, _USAGE_TABLE = "ratelimiter_entry", "ratelimiter_usage"
_MAX_USAGE = 2**62  # a client may choose its cost, and must not overflow the column

#: For PostgreSQL: the lock that a write would take later, while it holds the locks of its keys.
LOCK_TABLES_SQL = f"LOCK TABLE {_ENTRY_TABLE}, {_USAGE_TABLE} IN ROW EXCLUSIVE MODE"

#: SQL with `%s` placeholders, and its parameters.
type Statement = tuple[str, Sequence[object]]
type Row = Sequence[Any]


class EntryRow(NamedTuple):
    hashed_key: str
    name: str
    value: bytes
    expires_at_ms: int


def select_entries(keys: Collection[str], names: Collection[str] | None) -> Statement:
    """Select the `EntryRow` of each of `keys` with each of `names`; for None, with any name."""
    names = names or ()
    return _get_entry_query(len(keys), len(names)), [*keys, *names]


def select_keys(previous_key: str, max_count: int) -> Statement:
    """Select the keys that follow `previous_key`, in the order of the database's collation."""
    sql = f"SELECT hashed_key FROM {_ENTRY_TABLE} WHERE hashed_key > %s ORDER BY 1 LIMIT %s"
    return sql, [previous_key, max_count]


def select_history(key: str, min_end_ms: int) -> Statement:
    """Select the fields of each `WindowUsage` of `key`."""
    columns = "hashed_key, counter_name, end_ms, start_ms, first_used_at_ms, used"
    sql = f"SELECT {columns} FROM {_USAGE_TABLE} WHERE hashed_key = %s AND end_ms >= %s"
    return sql, [key, min_end_ms]


def upsert_entry(row: EntryRow) -> Statement:
    return (
        f"INSERT INTO {_ENTRY_TABLE} (hashed_key, name, value, expires_at_ms) "
        "VALUES (%s, %s, %s, %s) ON CONFLICT (hashed_key, name) "
        "DO UPDATE SET value = excluded.value, expires_at_ms = excluded.expires_at_ms"
    ), row


def update_entry_value(row: EntryRow) -> Statement:
    """This is faster than `upsert_entry`, because it leaves the index of expirations alone."""
    sql = f"UPDATE {_ENTRY_TABLE} SET value = %s WHERE hashed_key = %s AND name = %s"
    return sql, (row.value, row.hashed_key, row.name)


def delete_entry(key: str, name: str) -> Statement:
    return f"DELETE FROM {_ENTRY_TABLE} WHERE hashed_key = %s AND name = %s", (key, name)


def add_usage(change: WindowUsage) -> Statement:
    total = f"{_USAGE_TABLE}.used + excluded.used"
    return (
        f"INSERT INTO {_USAGE_TABLE} "
        "(hashed_key, counter_name, end_ms, start_ms, first_used_at_ms, used) "
        "VALUES (%s, %s, %s, %s, %s, %s) ON CONFLICT (hashed_key, counter_name, end_ms) "
        f"DO UPDATE SET used = CASE WHEN {total} < {_MAX_USAGE} THEN {total} ELSE {_MAX_USAGE} END"
    ), change


def delete_expired_rows(
    now_ms: int, min_history_end_ms: int, max_count: int, lock_clause: str
) -> list[Statement]:
    """Delete up to `max_count` rows of each table. `lock_clause` must skip any locked rows."""
    targets = [
        (_ENTRY_TABLE, "hashed_key, name", "expires_at_ms", now_ms),
        (_USAGE_TABLE, "hashed_key, counter_name, end_ms", "end_ms", min_history_end_ms),
    ]
    return [
        (
            f"DELETE FROM {table} WHERE ({primary_key}) IN (SELECT {primary_key} FROM {table} "
            f"WHERE {column} < %s ORDER BY {column} LIMIT %s {lock_clause})",
            (min_time_ms, max_count),
        )
        for table, primary_key, column, min_time_ms in targets
    ]


def join_statements(statements: Sequence[Statement]) -> Statement:
    """Return one text for one round trip. The driver must bind parameters on the client."""
    texts, parameters = zip(*statements, strict=True)
    return "; ".join(texts), [*chain(*parameters)]


@lru_cache(maxsize=256)
def _get_entry_query(key_count: int, name_count: int) -> str:
    sql = f"SELECT hashed_key, name, value, expires_at_ms FROM {_ENTRY_TABLE} WHERE "
    sql += f"hashed_key IN ({', '.join(['%s'] * key_count)})"
    return f"{sql} AND name IN ({', '.join(['%s'] * name_count)})" if name_count else sql
