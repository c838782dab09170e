"""One connection to each kind of database. A transaction is one read, and then one commit."""

import socket
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from math import ceil
from random import uniform
from time import monotonic
from typing import Any

from django.db import Error as DjangoDatabaseError
from django.db import connections

from django_ratelimiter.contrib.database.queries import (
    LOCK_TABLES_SQL,
    Row,
    Statement,
    join_statements,
)

_MIN_CONNECT_TIMEOUT_SECONDS = 2  # libpq's minimum
_SQLITE_RETRY_SECONDS = 0.0002, 0.002
#: A wait behind other processes, or for the CPU, is no outage, for up to this long.
_MAX_CONTENTION_SECONDS = 5
#: PostgreSQL ends the transaction of a process that is suspended for this long.
_MAX_IDLE_TRANSACTION_SECONDS = 3
# SQLSTATE codes
_UNDEFINED_TABLE, _LOCK_NOT_AVAILABLE, _IDLE_TRANSACTION_TIMEOUT = "42P01", "55P03", "25P03"


class Connection(ABC):
    """It opens on first use, and is used by one thread at a time."""

    #: The exceptions that mean a failure of the database.
    errors: tuple[type[Exception], ...]

    def __init__(self, alias: str, timeout_seconds: float) -> None:
        self.alias, self._timeout_seconds = alias, timeout_seconds
        self.is_interrupted = False
        self.restart_timeout()

    def restart_timeout(self, extra_seconds: float = 0) -> None:
        """Set the `deadline` of the next round trip."""
        self.deadline = monotonic() + self._timeout_seconds + extra_seconds
        self._max_deadline = self.deadline + _MAX_CONTENTION_SECONDS

    def extend_timeout(self, seconds: float) -> None:
        self.deadline = min(self.deadline + seconds, self._max_deadline)

    @abstractmethod
    def read_rows(self, query: Statement, lock_keys: Collection[str]) -> list[Row]:
        """Run `query`. With `lock_keys`, first begin a transaction that excludes others on them."""

    @abstractmethod
    def commit_statements(self, statements: Sequence[Statement]) -> None:
        """Run `statements`, and commit the transaction."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection, which rolls back any transaction."""

    def interrupt(self) -> None:  # noqa: B027 - a local database has nothing to interrupt
        """From any thread, make the pending call fail, unless its reply has arrived."""

    def is_lost(self) -> bool:
        """Return True if an error ended an open connection, so that no reply arrived."""
        return False


class PostgreSQLConnection(Connection):
    """It keeps no session state, so it works through a pooler in transaction mode."""

    def __init__(self, alias: str, timeout_seconds: float) -> None:
        super().__init__(alias, timeout_seconds)
        driver: Any = connections[alias].Database  # type: ignore[attr-defined]
        self.errors = driver.Error, DjangoDatabaseError, OSError
        self._cursor: Any = None
        self._socket: socket.socket | None = None
        self._connect_future: Future[Any] | None = None  # it can outlast the job that began it
        # The server times out first, since its error shows that nothing was committed.
        self._lock_timeout_sql = _format_timeout("lock_timeout", timeout_seconds * 0.8)
        idle_timeout_sql = _format_timeout(
            "idle_in_transaction_session_timeout", _MAX_IDLE_TRANSACTION_SECONDS
        )
        self._begin_sql = f"BEGIN ISOLATION LEVEL READ COMMITTED; {idle_timeout_sql}"

    def read_rows(self, query: Statement, lock_keys: Collection[str]) -> list[Row]:
        if not lock_keys:
            return self._fetch_rows([self._lock_timeout_sql], query)
        # Advisory locks cover rows that do not exist yet. Their order rules out a deadlock.
        key_locks = [
            f"SELECT pg_advisory_xact_lock({lock_id})"
            for lock_id in sorted(map(_get_lock_id, lock_keys))
        ]
        try:
            setup_statements = [
                self._begin_sql,
                self._lock_timeout_sql,
                LOCK_TABLES_SQL,
                *key_locks,
            ]
            return self._fetch_rows(setup_statements, query)
        except self.errors as error:
            if _get_sqlstate(error) != _LOCK_NOT_AVAILABLE:
                raise
        # A locked table is an outage. A locked key only shows that another process is busy.
        self.restart_timeout(_MAX_CONTENTION_SECONDS)
        setup_statements = [
            "ROLLBACK",
            self._begin_sql,
            f"{LOCK_TABLES_SQL} NOWAIT",
            _format_timeout("lock_timeout", _MAX_CONTENTION_SECONDS),
            *key_locks,
            self._lock_timeout_sql,
        ]
        return self._fetch_rows(setup_statements, query)

    def commit_statements(self, statements: Sequence[Statement]) -> None:
        self._cursor.execute(*join_statements([*statements, ("COMMIT", ())]))

    def close(self) -> None:
        cursor, self._cursor = self._cursor, None
        duplicate_socket, self._socket = self._socket, None
        self.is_interrupted = False
        if duplicate_socket:
            duplicate_socket.close()
        if cursor:
            cursor.connection.close()
        if (future := self._connect_future) and future.done():
            self._connect_future = None
            if not future.exception():
                future.result().close()

    def interrupt(self) -> None:
        if duplicate_socket := self._socket:
            with suppress(OSError):
                try:
                    duplicate_socket.recv(1, socket.MSG_PEEK)
                except BlockingIOError:
                    self.is_interrupted = True
                    duplicate_socket.shutdown(socket.SHUT_RDWR)
                else:
                    self.restart_timeout()

    def is_lost(self) -> bool:
        return self._cursor is not None and bool(self._cursor.connection.closed)

    def _fetch_rows(self, setup_statements: Sequence[str], query: Statement) -> list[Row]:
        cursor, (sql, parameters) = self._cursor or self._open_cursor(), query
        cursor.execute("; ".join([*setup_statements, sql]), parameters)
        while hasattr(cursor, "pgresult") and cursor.nextset():  # psycopg2 keeps only the last
            pass
        rows: list[Row] = cursor.fetchall()
        return rows

    def _open_cursor(self) -> Any:
        """Connect in another thread, because neither DNS nor the driver observes the deadline."""
        if (future := self._connect_future) is None:
            future = Future()
            try:
                threading.Thread(target=self._connect, args=[future], daemon=True).start()
            except RuntimeError as error:
                raise OSError(error) from error
            self._connect_future = future
        while not wait([future], self.deadline - monotonic()).done:
            if monotonic() >= self.deadline:  # the watchdog may have extended it
                raise TimeoutError("The connection did not open within the timeout.")
        self._connect_future = None
        connection = future.result()
        self._cursor = connection.cursor()
        # The driver may close its own descriptor, and the system reuse it, before `interrupt`.
        self._socket = socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)
        self._socket.setblocking(False)  # as libpq has already
        self.restart_timeout()
        return self._cursor

    def _connect(self, future: Future[Any]) -> None:
        """Connect as Django would, but outside its pool, and with client-side binding."""
        try:
            wrapper = connections.create_connection(self.alias)
            connect_timeout = max(round(self._timeout_seconds), _MIN_CONNECT_TIMEOUT_SECONDS)
            options = {"connect_timeout": connect_timeout} | {
                name: value
                for name, value in wrapper.settings_dict["OPTIONS"].items()
                if name not in ("pool", "server_side_binding", "cursor_factory")
            }
            wrapper.settings_dict = wrapper.settings_dict | {"OPTIONS": options, "AUTOCOMMIT": True}
            wrapper.ensure_connection()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(wrapper.connection)
        finally:
            connections.close_all()  # a receiver of `connection_created` may have used the ORM


class SQLiteConnection(Connection):
    errors = (sqlite3.Error,)

    def __init__(self, alias: str, timeout_seconds: float) -> None:
        super().__init__(alias, timeout_seconds)
        self._settings = connections[alias].settings_dict
        self._connection: sqlite3.Connection | None = None

    def read_rows(self, query: Statement, lock_keys: Collection[str]) -> list[Row]:
        if self._connection is None:
            self._open_connection()
        if lock_keys:
            self._execute_statement(("BEGIN IMMEDIATE", ()))
        return self._execute_statement(query)

    def commit_statements(self, statements: Sequence[Statement]) -> None:
        for statement in *statements, ("COMMIT", ()):
            self._execute_statement(statement)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _open_connection(self) -> None:
        self._connection = sqlite3.connect(
            self._settings["NAME"], timeout=0, autocommit=True, check_same_thread=False, uri=True
        )
        for sql in self._settings["OPTIONS"].get("init_command", "").split(";"):
            self._execute_statement((sql, ()))
        self._execute_statement(("PRAGMA busy_timeout = 0", ()))

    def _execute_statement(self, statement: Statement) -> list[Row]:
        """Retry often. SQLite's own handler backs off, so a waiter starves on a busy site."""
        connection: Any = self._connection
        data_version, max_deadline = None, self.deadline + _MAX_CONTENTION_SECONDS
        while True:
            try:
                rows: list[Row] = connection.execute(*_convert_for_sqlite(statement)).fetchall()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
                previous_version = data_version
                data_version = self._read_data_version() or previous_version
                if previous_version and data_version != previous_version:
                    self.restart_timeout()  # other processes are committing
                if monotonic() > min(self.deadline, max_deadline):
                    raise
                # Tests of a project often replace `time.sleep`.
                threading.Event().wait(uniform(*_SQLITE_RETRY_SECONDS))
            else:
                return rows

    def _read_data_version(self) -> Row | None:
        """Return a value that each commit of another connection changes, or None if locked."""
        connection: Any = self._connection
        with suppress(sqlite3.OperationalError):
            return list(connection.execute("PRAGMA data_version"))
        return None


class BorrowedConnection(Connection):
    """Django's own connection, for the transaction of a `TestCase` and an in-memory database.

    It uses the driver's cursor, so that `assertNumQueries` does not count the limiter.
    """

    def __init__(self, alias: str, timeout_seconds: float) -> None:
        super().__init__(alias, timeout_seconds)
        wrapper = connections[alias]
        self.errors = (wrapper.Database.Error,)  # type: ignore[attr-defined]
        self._cursor, self._has_savepoint = wrapper.connection.cursor(), False
        self._convert_statement: Callable[[Statement], Statement] = (
            _convert_for_sqlite if wrapper.vendor == "sqlite" else lambda statement: statement
        )

    def read_rows(self, query: Statement, lock_keys: Collection[str]) -> list[Row]:
        self._cursor.execute("SAVEPOINT ratelimiter")
        self._has_savepoint = True
        self._cursor.execute(*self._convert_statement(query))
        rows: list[Row] = self._cursor.fetchall()
        return rows

    def commit_statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self._cursor.execute(*self._convert_statement(statement))
        self._cursor.execute("RELEASE SAVEPOINT ratelimiter")
        self._has_savepoint = False

    def close(self) -> None:
        if self._has_savepoint:
            self._has_savepoint = False
            self._cursor.execute("ROLLBACK TO SAVEPOINT ratelimiter")
            self._cursor.execute("RELEASE SAVEPOINT ratelimiter")


def is_missing_table(error: Exception) -> bool:
    return _get_sqlstate(error) == _UNDEFINED_TABLE or str(error).startswith("no such table")


def is_rolled_back(error: BaseException) -> bool:
    """Return True if the server closed the connection before it received the commit."""
    return _get_sqlstate(error) == _IDLE_TRANSACTION_TIMEOUT


def _get_sqlstate(error: BaseException) -> str | None:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _format_timeout(name: str, seconds: float) -> str:
    return f"SET LOCAL {name} = {ceil(seconds * 1000)}"


def _get_lock_id(key: str) -> int:
    return int.from_bytes(blake2b(key.encode(), digest_size=8).digest()) >> 1


def _convert_for_sqlite(statement: Statement) -> Statement:
    return _convert_placeholders(statement[0]), statement[1]


@lru_cache(maxsize=512)
def _convert_placeholders(sql: str) -> str:
    return sql.replace("%s", "?")
