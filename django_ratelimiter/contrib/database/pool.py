"""A process's connections to the database, and the timeout of each job.

No driver can time out a server that has stopped replying, so a watchdog thread interrupts the
connection of an overdue job.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from weakref import WeakSet

from django_ratelimiter.contrib.database.connections import Connection
from django_ratelimiter.contrib.database.free_list import FreeList
from django_ratelimiter.contrib.database.jobs import Job, run_job
from django_ratelimiter.core.errors import CommandNotSentError, StoreError

_THREAD_NAME = "django_ratelimiter_database"
_MIN_WATCHDOG_INTERVAL_SECONDS = 0.01
#: A later run shows that the process is overloaded. That interval is no part of any timeout.
_MAX_WATCHDOG_LATENESS_SECONDS = 0.01

_pools = WeakSet["ConnectionPool"]()
_fork_stacks: dict[int, ExitStack] = {}  # by the id of the thread that is forking


class ConnectionPool:
    """It must be created in the process, and under the gevent patches, that uses it.

    Args:
        max_size: The number of connections, and of the threads that serve async callers.
        idle_seconds: After this long without a job, its connections close and its threads end.
    """

    def __init__(
        self,
        create_connection: Callable[[], Connection],
        max_size: int,
        timeout_seconds: float,
        idle_seconds: float = 60,
    ) -> None:
        self._max_size, self._idle_seconds = max_size, idle_seconds
        self._timeout_seconds = timeout_seconds
        self._idle_connections = FreeList(create_connection() for _ in range(max_size))
        self._busy_connections: set[Connection] = set()
        self._lock = threading.RLock()
        self._has_watchdog = False
        self._executor: ThreadPoolExecutor | None = None
        self._last_used_at = self._last_failure_at = 0.0
        _pools.add(self)

    def run_job[T](self, job: Job[T], started_at: float) -> T:
        """Call `jobs.run_job` on a free connection.

        Each running job has a timeout, so the wait for a connection needs none. `job` fails without
        running if another has failed since `started_at`.
        """
        connection = self._idle_connections.take_item()
        try:
            if self._last_failure_at >= started_at:
                raise CommandNotSentError(
                    f"DATABASES[{connection.alias!r}] failed the previous call."
                )
            return self._run_watched_job(connection, job)
        finally:
            self._idle_connections.return_item(connection)

    async def arun_job[T](self, job: Job[T], started_at: float) -> T:
        """Use the pool's own threads. Django's thread for sync code may be busy for any time."""
        with self._lock:
            self._ensure_watchdog_running()
            self._executor = self._executor or ThreadPoolExecutor(self._max_size, _THREAD_NAME)
            future: Future[T] = self._executor.submit(self.run_job, job, started_at)
        return await asyncio.wrap_future(future)

    @contextmanager
    def close_connections(self) -> Iterator[None]:
        """Close each connection that is free within the timeout. They reopen after the block."""
        connections, deadline = [], monotonic() + self._timeout_seconds
        with suppress(TimeoutError):
            for _ in range(self._max_size):
                connections.append(self._idle_connections.take_item(max(deadline - monotonic(), 0)))
        try:
            for connection in connections:
                connection.close()
            yield
        finally:
            for connection in connections:
                self._idle_connections.return_item(connection)

    def _run_watched_job[T](self, connection: Connection, job: Job[T]) -> T:
        connection.restart_timeout()
        try:
            with self._lock:
                self._busy_connections.add(connection)
                self._ensure_watchdog_running()
            return run_job(connection, job)
        except StoreError:
            self._last_failure_at = monotonic()
            raise
        finally:
            with self._lock:
                self._busy_connections.discard(connection)

    def _ensure_watchdog_running(self) -> None:
        self._last_used_at = monotonic()
        if not self._has_watchdog:
            try:
                threading.Thread(target=self._run_watchdog, name=_THREAD_NAME, daemon=True).start()
            except RuntimeError as error:
                raise CommandNotSentError.from_exception(error) from error
            self._has_watchdog = True

    def _run_watchdog(self) -> None:
        """It need never be woken: each new deadline is later than its next run."""
        sleep = threading.Event().wait  # tests of a project often replace `time.sleep`
        last_run_at = due_at = monotonic()
        while True:
            with self._lock:
                is_idle = monotonic() - self._last_used_at >= self._idle_seconds
                if is_idle and not self._busy_connections:
                    executor, self._executor, self._has_watchdog = self._executor, None, False
                    break
                # A job waits for the GIL many times as long as this thread has.
                if monotonic() - due_at > _MAX_WATCHDOG_LATENESS_SECONDS:
                    for connection in self._busy_connections:
                        connection.extend_timeout(monotonic() - last_run_at)
                last_run_at, due_at = monotonic(), self._interrupt_overdue_jobs()
            sleep(due_at - monotonic())
        if executor:
            executor.shutdown(wait=False)
        with self.close_connections():
            pass

    def _interrupt_overdue_jobs(self) -> float:
        """Return the time of the next run."""
        now = monotonic()
        due_at = now + self._timeout_seconds / 5
        for connection in self._busy_connections:
            if connection.deadline <= now:
                connection.interrupt()
            else:
                due_at = min(due_at, connection.deadline)
        return max(due_at, now + _MIN_WATCHDOG_INTERVAL_SECONDS)


def _close_before_fork() -> None:
    """A child that inherits an open SQLite connection can corrupt the file, or never lock it."""
    stack = _fork_stacks[threading.get_ident()] = ExitStack()
    for pool in list(_pools):
        stack.enter_context(pool.close_connections())


def _reopen_after_fork() -> None:
    _fork_stacks.pop(threading.get_ident()).close()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(
        before=_close_before_fork, after_in_parent=_reopen_after_fork, after_in_child=_pools.clear
    )
