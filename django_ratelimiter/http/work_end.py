"""Detects the end of a request's work: its response is sent, aborted or dropped."""

import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from copy import copy
from functools import partial
from threading import current_thread
from typing import Any

from django.core.handlers.asgi import ASGIHandler, ASGIRequest
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import request_finished, request_started
from django.dispatch import receiver
from django.http import HttpRequest

from django_ratelimiter.engine.watches import Completion
from django_ratelimiter.executors import ASYNC, SYNC, Executor, run_sync

#: The deferred completions of this request. The value is mutable, because a view's thread cannot
#: set a context variable for a request that has been cancelled.
_pending_completions = ContextVar[list[Completion] | None]("ratelimit_completions", default=None)


def is_ready(response: object) -> bool:
    """Return False if `response` has yet to be streamed or rendered."""
    return not getattr(response, "streaming", False) and getattr(response, "is_rendered", True)


async def build_abandonment_test(
    executor: Executor, request: HttpRequest, response: object
) -> Callable[[], bool]:
    """Return a function that is true once nothing can send or close `response` any more."""
    get_response = weakref.ref(response)
    if not isinstance(request, ASGIRequest):
        return lambda: get_response() is None
    # The thread that runs the sync code of an ASGI request ends when Django's handler returns.
    thread = await executor.call_blocking(current_thread)
    return lambda: get_response() is None or not thread.is_alive()


def defer_completion(response: Any, complete: Completion) -> None:
    """Call `complete` once `response` is rendered, closed or aborted, or the request ends."""
    if (pending_completions := _pending_completions.get()) is not None:
        pending_completions.append(complete)
    if hasattr(response, "add_post_render_callback"):
        response.add_post_render_callback(lambda response: _complete_sync(complete))
    elif getattr(response, "file_to_stream", None) is not None:  # wrapping would disable `sendfile`
        response.close = partial(_close_and_complete, response.close, complete)
    else:
        # The stream references its response. Taking it from a copy avoids a reference cycle, so a
        # response that is dropped without being closed is garbage-collected at once.
        stream_class = _AsyncStream if response.is_async else _SyncStream
        response.streaming_content = stream_class(copy(response).streaming_content, complete)


class _Stream:
    """Django calls `close` with the response's. Under ASGI, it omits that if the stream raises."""

    def __init__(self, chunks: Any, complete: Completion) -> None:
        self._chunks, self._complete = chunks, complete

    def close(self) -> None:
        _complete_sync(self._complete)


class _SyncStream(_Stream):
    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._chunks
        except Exception:
            self.close()
            raise
        self.close()


class _AsyncStream(_Stream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._chunks:
                yield chunk
        except Exception:
            await self._complete(ASYNC)
            raise
        await self._complete(ASYNC)


def _close_and_complete(close: Callable[[], None], complete: Completion) -> None:
    try:
        close()
    finally:
        _complete_sync(complete)


def _complete_sync(complete: Completion) -> None:
    run_sync(complete(SYNC))


@receiver(request_started)
def _reset_pending_completions(**_: object) -> None:
    _pending_completions.set([])


@receiver(request_finished)
def _run_pending_completions(sender: object, **_: object) -> None:
    """A response is never closed if a middleware replaces it, or if an ASGI client disconnects."""
    is_handler = isinstance(sender, type) and issubclass(sender, ASGIHandler | WSGIHandler)
    if is_handler and (pending_completions := _pending_completions.get()):
        _pending_completions.set(None)
        for complete in pending_completions:
            _complete_sync(complete)
