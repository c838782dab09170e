"""The process's one background thread. It runs only while a task has work."""

import atexit
import logging
import os
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol
from weakref import WeakKeyDictionary

_INTERVAL_SECONDS = 0.25
_MAX_DELAY_SECONDS = 2.0

logger = logging.getLogger("django_ratelimiter")


class BackgroundTask(Protocol):
    def run_due_work(self) -> bool:
        """Do the work that is due. Return False if the task need not run again."""

    def flush_at_exit(self, exiting_since: float) -> None:
        """Finish the pending work. `exiting_since` is in monotonic seconds."""


class _Scheduler:
    """It has no lock: under gevent, starting a thread yields, and the worker would deadlock."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        #: Each task with a token, which changes whenever the task is scheduled again.
        self.tasks: dict[BackgroundTask, object] = {}
        self.threads: dict[None, threading.Thread] = {}  # `setdefault` selects only one
        self.due_at: float | None = None  # of the next run; None during a run, and without tasks

    def start_thread(self) -> None:
        thread = threading.Thread(target=self._run_tasks, name="django_ratelimiter", daemon=True)
        if self.threads.setdefault(None, thread) is thread:
            self.due_at = self.due_at or monotonic() + _INTERVAL_SECONDS
            # Register here, because `multiprocessing` clears the exit handlers of a forked child.
            atexit.unregister(_flush_tasks)
            atexit.register(_flush_tasks)
            try:
                thread.start()
            except RuntimeError:  # `is_stalled` applies until a later call succeeds
                self.threads.clear()

    def _run_tasks(self) -> None:
        sleep = threading.Event().wait  # tests of a project often replace `time.sleep`
        while self.tasks:
            sleep(_INTERVAL_SECONDS)
            self.due_at = None
            for task, token in self.tasks.copy().items():
                if not _run_task(task):
                    self._remove_task(task, token)
            self.due_at = monotonic() + _INTERVAL_SECONDS
        self.due_at = None
        self.threads.clear()
        if self.tasks:  # scheduled after the loop's last test
            self.start_thread()

    def _remove_task(self, task: BackgroundTask, token: object) -> None:
        """Remove `task`, unless it was scheduled again since `token` was read."""
        last_token = self.tasks.pop(task, token)
        if last_token is not token:
            self.tasks.setdefault(task, last_token)


_scheduler = _Scheduler()
_fork_handlers = WeakKeyDictionary[Any, Callable[[Any], None]]()


def register_fork_handler[T](owner: T, handler: Callable[[T], None]) -> None:
    """Call `handler(owner)` in each forked child, for as long as `owner` exists."""
    _fork_handlers[owner] = handler


def schedule_task(task: BackgroundTask) -> None:
    """Run `task` four times a second, until it reports that it has no work."""
    _reset_if_forked()  # some servers fork without running Python's hooks
    _scheduler.tasks[task] = object()
    if not _scheduler.threads:
        _scheduler.start_thread()


def cancel_task(task: BackgroundTask) -> None:
    _scheduler.tasks.pop(task, None)


def is_stalled() -> bool:
    """Return True if the thread is overdue, as on a host that freezes an idle process."""
    due_at = _scheduler.due_at
    return due_at is not None and monotonic() - due_at > _MAX_DELAY_SECONDS


def _run_task(task: BackgroundTask) -> bool:
    try:
        return task.run_due_work()
    except Exception:
        logger.exception("A background task failed.")
        return False


def _reset_if_forked() -> None:
    global _scheduler
    if _scheduler.pid != os.getpid():
        _scheduler = _Scheduler()
        for owner, handler in list(_fork_handlers.items()):
            handler(owner)


def _flush_tasks() -> None:
    _reset_if_forked()
    exiting_since, tasks = monotonic(), list(_scheduler.tasks)
    _scheduler.tasks.clear()
    for task in tasks:
        task.flush_at_exit(exiting_since)


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_reset_if_forked)
