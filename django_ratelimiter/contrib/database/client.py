"""Runs a job on the database of one alias, apart from any transaction of the caller."""

import os
import threading
from collections.abc import Awaitable

from django.db import OperationalError, connections

from django_ratelimiter import compat
from django_ratelimiter.contrib.database.connections import (
    BorrowedConnection,
    Connection,
    PostgreSQLConnection,
    SQLiteConnection,
)
from django_ratelimiter.contrib.database.jobs import Job, run_job
from django_ratelimiter.contrib.database.pool import ConnectionPool
from django_ratelimiter.core.errors import CommandNotSentError, ConfigurationError
from django_ratelimiter.executors import SYNC, Operation

_MAX_POSTGRESQL_CONNECTIONS = 4
SEPARATE_FILE_HINT = """Give the limiter its own SQLite file:
    DATABASES["limiter"] = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": BASE_DIR / "limiter.sqlite3",
        "OPTIONS": {"init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL"},
    }
    LIMITER["database"] = "limiter"
Then run: manage.py migrate ratelimiter_database --database limiter"""


class DatabaseClient:
    """Creating it validates the alias, and does not connect."""

    def __init__(self, alias: str, timeout_seconds: float) -> None:
        if alias not in connections:
            raise ConfigurationError(
                f"LIMITER['database'] is {alias!r}, but DATABASES has only: "
                f"{', '.join(connections)}. Add that alias, or name one of these."
            )
        self._alias, self._timeout_seconds = alias, timeout_seconds
        vendor = connections[alias].vendor
        if vendor not in ("postgresql", "sqlite"):
            raise ConfigurationError(
                f"The database store supports PostgreSQL and SQLite, but DATABASES[{alias!r}] is "
                f"{vendor}. Set LIMITER['database'] to an alias of either, or use Redis."
            )
        self.is_sqlite, self._is_in_memory = vendor == "sqlite", _is_in_memory(alias)
        self._file_aliases = list_file_aliases(alias)
        for other_alias in self._file_aliases:
            if connections[other_alias].settings_dict["ATOMIC_REQUESTS"]:
                raise ConfigurationError(
                    f"DATABASES[{other_alias!r}] has ATOMIC_REQUESTS, so each view would lock the "
                    f"rate limiter out of its SQLite file. {SEPARATE_FILE_HINT}"
                )
        self._pools_by_pid: dict[int, ConnectionPool] = {}
        self._test_lock, self._has_run_under_test = threading.RLock(), False

    def is_under_test(self) -> bool:
        """Return True if the database may be rolled back or destroyed at any time."""
        return self._is_in_memory or compat.is_test_environment()

    def run_job[T](self, operation: Operation, job: Job[T]) -> Awaitable[T]:
        """Return the result of `job`. Raise as `jobs.run_job` does."""
        if self.is_under_test():
            return operation.executor.call_blocking(self._run_under_test, job)
        if self._has_run_under_test:  # the alias names the real database again
            raise CommandNotSentError("The test database no longer exists.")
        pool = self._pools_by_pid.get(os.getpid()) or self._create_pool()
        if job.lock_keys and operation.executor is SYNC:
            self._reject_shared_transaction()
        return operation.executor.call_variant(
            pool.run_job, pool.arun_job, job, operation.started_at
        )

    def _create_pool(self) -> ConnectionPool:
        max_size = 1 if self.is_sqlite else _MAX_POSTGRESQL_CONNECTIONS
        pool = ConnectionPool(self._create_connection, max_size, self._timeout_seconds)
        return self._pools_by_pid.setdefault(os.getpid(), pool)

    def _create_connection(self) -> Connection:
        connection_class = SQLiteConnection if self.is_sqlite else PostgreSQLConnection
        return connection_class(self._alias, self._timeout_seconds)

    def _reject_shared_transaction(self) -> None:
        for alias in self._file_aliases:
            if compat.is_in_own_transaction(connections[alias]):
                raise ConfigurationError(
                    f"A rate limit was counted inside a transaction on DATABASES[{alias!r}], which "
                    f"can lock the limiter out of that file. {SEPARATE_FILE_HINT}"
                )

    def _run_under_test[T](self, job: Job[T]) -> T:
        """Leave no connection open, since that would keep the test database from being dropped."""
        self._has_run_under_test, wrapper = True, connections[self._alias]
        if job.lock_keys:
            self._reject_shared_transaction()
        was_open = wrapper.connection is not None
        try:
            wrapper.cursor().close()  # this raises if the test has not declared the database
        except OperationalError as error:
            raise CommandNotSentError.from_exception(error) from error
        is_borrowed = _is_in_memory(self._alias) or compat.is_in_test_case(wrapper)
        with self._test_lock:
            if is_borrowed:
                connection: Connection = BorrowedConnection(self._alias, self._timeout_seconds)
            else:
                connection = self._create_connection()
            try:
                return run_job(connection, job)
            finally:
                connection.close()
                if not was_open:
                    wrapper.close()


def _is_in_memory(alias: str) -> bool:
    name = str(connections[alias].settings_dict["NAME"])
    return connections[alias].vendor == "sqlite" and (name == ":memory:" or "mode=memory" in name)


def list_file_aliases(alias: str) -> list[str]:
    """Return `alias` and the other aliases of its SQLite file; none for any other database."""
    paths_by_alias = {
        wrapper.alias: os.path.realpath(wrapper.settings_dict["NAME"])
        for wrapper in connections.all()
        if wrapper.vendor == "sqlite" and not _is_in_memory(wrapper.alias)
    }
    return [other for other, path in paths_by_alias.items() if path == paths_by_alias.get(alias)]
