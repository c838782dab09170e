"""Defers the completion of a cancelled task until the threads that it started have finished.

Cancelling a task does not stop a thread that it awaits. Such a thread runs in a copy of the task's
context variables, so a sentinel in one of them is garbage-collected when the last thread ends.
"""

import traceback
import weakref
from asyncio import CancelledError, get_running_loop
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar

from asgiref.sync import sync_to_async

from django_ratelimiter.compat import list_timers
from django_ratelimiter.core.rates import parse_duration
from django_ratelimiter.core.specs import DEFAULT_HOLD
from django_ratelimiter.core.types import Decision
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.engine.leases import is_lease
from django_ratelimiter.engine.watches import Completion


class _Sentinel:
    pass


_sentinels = ContextVar[tuple[_Sentinel, ...]]("ratelimit_sentinels", default=())


class ThreadTracker:
    """Tracks the threads that the current task starts, from its creation until `close`."""

    def __init__(self) -> None:
        sentinel = _Sentinel()
        _sentinels.set((*_sentinels.get(), sentinel))
        self._get_sentinel = weakref.ref(sentinel)

    def close(self) -> None:
        own_sentinel = self._get_sentinel()
        _sentinels.set(tuple(other for other in _sentinels.get() if other is not own_sentinel))

    async def defer_completion(
        self,
        error: CancelledError,
        engine: Engine,
        decisions: Sequence[Decision],
        complete: Completion,
    ) -> bool:
        """Return False once no thread is running. Otherwise leave `complete` to the background."""
        self.close()
        traceback.clear_frames(error.__traceback__)  # their locals include copies of the context
        for timer in list_timers(get_running_loop()):  # so does a cancelled timer, until it is due
            if self._get_sentinel() in timer.get_context().get(_sentinels, ()):
                timer.get_context().run(self.close)
        if self._get_sentinel() is None:
            return False
        # Django runs a request's sync code in one thread, so this call waits for that code.
        with suppress(CancelledError):  # the caller raises `error` anyway
            await sync_to_async(_do_nothing)()
        if self._get_sentinel() is None:
            return False
        # A pooled connection or another task may also hold a copy, for any length of time.
        for decision in decisions:
            engine.leases.stop_renewal(decision)
        deadline = engine.clock() + _get_max_hold_ms(decisions) / 1000
        engine.watcher.watch_work(
            complete, lambda: self._get_sentinel() is None or engine.clock() >= deadline
        )
        return True


def _get_max_hold_ms(decisions: Sequence[Decision]) -> int:
    statuses = [status for decision in decisions for status in filter(is_lease, decision.statuses)]
    holds_ms = [status.permit_request.spec.period.duration_ms for status in statuses]
    return max(holds_ms, default=parse_duration(DEFAULT_HOLD))


def _do_nothing() -> None:
    pass
