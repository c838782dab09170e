"""The mechanism by which sync and async callers share one implementation.

Shared logic is an `async def` that waits only through an `Executor`. An async caller awaits it
with `ASYNC`. A sync caller passes `SYNC`, which never suspends, so `run_sync` needs no event loop.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import wraps
from time import monotonic
from typing import Concatenate, Final, Protocol

from asgiref.sync import sync_to_async


class Executor(Protocol):
    def call_variant[*A, T](
        self, function: Callable[[*A], T], async_function: Callable[[*A], Awaitable[T]], *args: *A
    ) -> Awaitable[T]:
        """Call `function` for a sync caller, or `async_function` for an async caller."""

    def call_blocking[*A, T](self, function: Callable[[*A], T], *args: *A) -> Awaitable[T]:
        """Call `function` outside the event loop, because it may block or use the ORM."""


class SyncExecutor:
    async def call_variant[*A, T](
        self, function: Callable[[*A], T], async_function: Callable[[*A], Awaitable[T]], *args: *A
    ) -> T:
        return function(*args)

    async def call_blocking[*A, T](self, function: Callable[[*A], T], *args: *A) -> T:
        return function(*args)


class AsyncExecutor:
    def call_variant[*A, T](
        self, function: Callable[[*A], T], async_function: Callable[[*A], Awaitable[T]], *args: *A
    ) -> Awaitable[T]:
        return async_function(*args)

    def call_blocking[*A, T](self, function: Callable[[*A], T], *args: *A) -> Awaitable[T]:
        return sync_to_async(function)(*args)


SYNC: Executor = SyncExecutor()
ASYNC: Executor = AsyncExecutor()


@dataclass(slots=True)  # `Final` fields, because a frozen dataclass is three times slower to create
class Operation:
    """The executor and the times that all steps of one store operation share."""

    executor: Final[Executor]
    now_ms: Final[int]  # Unix time, by the limiter's clock
    started_at: Final[float]  # monotonic seconds; the store's timeout is measured from here
    clock: Final[Callable[[], float]]  # the limiter's, for a store that waits for a lock

    def restart_timeout(self) -> Operation:
        """Return a copy whose next step has the whole timeout."""
        return Operation(self.executor, self.now_ms, monotonic(), self.clock)


async def run_shielded[T](
    executor: Executor,
    coroutine: Coroutine[object, None, T],
    undo: Callable[[T], Awaitable[object]] | None = None,
) -> T:
    """Let `coroutine` finish even if the caller is cancelled, and then `undo` its result."""
    if executor is SYNC:
        return await coroutine
    task = asyncio.create_task(coroutine)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        result = await task
        if undo:
            await undo(result)
        raise


def run_sync[T](coroutine: Coroutine[object, None, T]) -> T:
    """Run shared logic that was called with `SYNC`, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError(f"{coroutine!r} suspended, although its executor is SYNC.")


def make_sync_and_async[S, **P, T](
    method: Callable[Concatenate[S, Executor, P], Coroutine[object, None, T]],
) -> tuple[Callable[Concatenate[S, P], T], Callable[Concatenate[S, P], Coroutine[object, None, T]]]:
    """Return the sync and the async variant of a `method` whose first argument is an executor."""

    @wraps(method, assigned=["__doc__"])
    def sync_variant(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_sync(method(self, SYNC, *args, **kwargs))

    @wraps(method, assigned=["__doc__"])
    async def async_variant(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await method(self, ASYNC, *args, **kwargs)

    # With `__wrapped__`, their signatures would include the executor.
    del sync_variant.__wrapped__, async_variant.__wrapped__
    return sync_variant, async_variant
