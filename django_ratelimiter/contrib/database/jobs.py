"""One transaction: a read, a computation in Python, and a commit."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from django_ratelimiter.contrib.database.connections import (
    Connection,
    is_missing_table,
    is_rolled_back,
)
from django_ratelimiter.contrib.database.queries import Row, Statement
from django_ratelimiter.core.errors import CommandNotSentError, ConfigurationError, StoreError


class Job[T](NamedTuple):
    query: Statement
    lock_keys: Collection[str]  # none for a read
    #: Receives the rows of `query`. Returns the result of the job, and the statements to commit.
    process_rows: Callable[[list[Row]], tuple[T, Sequence[Statement]]]


def run_job[T](connection: Connection, job: Job[T]) -> T:
    """Return the result of `job`. After any exception, `connection` is closed.

    Raises:
        StoreError: The database failed. `may_have_run` is true only if a commit got no reply.
        ConfigurationError: A table is missing.
    """
    is_committing, alias = False, connection.alias
    try:
        result, statements = job.process_rows(_read_rows(connection, job))
        if job.lock_keys:
            connection.restart_timeout()
            is_committing = True
            connection.commit_statements(statements)
    except BaseException as error:
        may_have_run = is_committing and connection.is_lost() and not is_rolled_back(error)
        is_interrupted = connection.is_interrupted
        with suppress(*connection.errors):
            connection.close()
        if not isinstance(error, connection.errors):
            raise
        if is_missing_table(error):
            raise ConfigurationError(
                f"The rate limiter's tables are missing in DATABASES[{alias!r}]. Run: "
                f"manage.py migrate ratelimiter_database --database {alias}"
            ) from error
        first_line = str(error).partition("\n")[0]
        cause = "No reply arrived within the timeout." if is_interrupted else first_line
        message = f"DATABASES[{alias!r}] failed. {cause}"
        raise (StoreError if may_have_run else CommandNotSentError)(message) from error
    return result


def _read_rows[T](connection: Connection, job: Job[T]) -> list[Row]:
    """Reconnect once if the server has closed an idle connection. Nothing is committed yet."""
    try:
        return connection.read_rows(job.query, job.lock_keys)
    except connection.errors:
        if not connection.is_lost() or connection.is_interrupted:
            raise
    connection.close()
    return connection.read_rows(job.query, job.lock_keys)
