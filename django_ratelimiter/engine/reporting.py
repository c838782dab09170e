"""What follows a rejection: the log record, the signal and the exception."""

import inspect
import logging
from annotationlib import Format
from collections.abc import Callable

from django.utils.functional import Promise

from django_ratelimiter import signals
from django_ratelimiter.core.keys import get_hashed_key
from django_ratelimiter.core.logging import ThrottledLogger
from django_ratelimiter.core.result import Result
from django_ratelimiter.core.types import CounterStatus, DecisionSource, ceil_seconds
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.exceptions import DEFAULT_MESSAGE, UNAVAILABLE, LimitException, Message
from django_ratelimiter.executors import Executor


class RejectionReporter:
    def __init__(self, engine: Engine, exception_class: type[Exception]) -> None:
        self.exception_class, self._store = exception_class, engine.store
        self._logger = ThrottledLogger(max_records=1, clock=engine.clock)
        # The first parameter of DRF's `Throttled` is `wait`. Its message is `detail`.
        signature = inspect.signature(exception_class.__init__, annotation_format=Format.FORWARDREF)
        self._has_detail_parameter = "detail" in signature.parameters

    async def report_rejection(
        self,
        executor: Executor,
        limit_name: str,
        status: CounterStatus,
        result: Result,
        request: object = None,
        is_blocked: bool = True,
    ) -> None:
        """Log and signal that `status` exceeded its limit. The "deny" policy exceeds no limit."""
        if status.source is DecisionSource.POLICY:
            return
        if self._logger.should_log(limit_name):
            verb = "rejected" if is_blocked else "would have rejected"
            retry_after = ceil_seconds(status.retry_after_ms)
            extra = {"limit": limit_name, "retry_after": retry_after, "blocked": is_blocked}
            message = "Limit %r %s a hit."
            self._logger.emit_record(
                logging.WARNING, limit_name, message, limit_name, verb, extra=extra
            )
        if signals.limit_exceeded.has_receivers():
            await signals.send_signal(
                executor,
                signals.limit_exceeded,
                type(self._store.select_store(status.permit_request.key)),
                limit=limit_name,
                key=get_hashed_key(status.permit_request.key),
                result=result,
                request=request,
                blocked=is_blocked,
            )

    def build_rejection_error(
        self,
        status: CounterStatus,
        result: Result,
        message: Message,
        status_code: int | None = None,
    ) -> Exception:
        """Return the exception for the rejecting `status`, with `result` as an attribute."""
        if status.source is DecisionSource.POLICY:
            error: Exception = LimitException(UNAVAILABLE, 503)
        else:
            error = self.create_exception(message or DEFAULT_MESSAGE)
            if status_code:
                error.status_code = status_code  # type: ignore[attr-defined]
        error.result = result  # type: ignore[attr-defined]
        if self._has_detail_parameter and hasattr(error, "wait"):
            error.wait = result.retry_after
        return error

    def create_exception(self, message: str | Promise) -> Exception:
        """Instantiate the configured exception class."""
        factory: Callable[..., Exception] = self.exception_class
        return factory(detail=message) if self._has_detail_parameter else factory(message)
