"""`throttle_task`: one rate for a Celery task, across all workers."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache, wraps
from string import Formatter
from typing import Any, NamedTuple, NoReturn, Unpack

from celery import current_task
from celery.exceptions import Ignore
from celery.utils.time import maybe_iso8601, maybe_make_aware

from django_ratelimiter.core.algorithms import is_reservable
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.rates import MAX_DURATION_MS, Seconds
from django_ratelimiter.core.receipts import create_receipt
from django_ratelimiter.core.types import CounterSpec, Period
from django_ratelimiter.engine import pacing
from django_ratelimiter.engine.direct_calls import CallKind, build_requests
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.limiters import HitOptions
from django_ratelimiter.policy.callbacks import get_qualified_name
from django_ratelimiter.shortcuts import limiter

__all__ = ["throttle_task"]

_HEADER_NAME = "ratelimit_reservation"
#: A provider counts arrivals, which vary from the starts of the tasks. So each period is longer by
#: these fractions. That of the reservations is the larger one, so that late tasks catch up.
_START_MARGIN, _RESERVATION_MARGIN = 0.035, 0.04
_MAX_MARGIN_PERIOD_MS = 30_000  # the margin of a longer period is that of this one
#: A longer wait takes several steps, since a broker redelivers a task after its visibility timeout.
_MAX_COUNTDOWN_MS = 15 * 60_000

#: True inside a throttled function. Celery gives a recursive call the request of the outer one.
_is_running = ContextVar("ratelimit_task_is_running", default=False)


class _QueuedReservation(NamedTuple):
    """What a message carries from one execution of a task to the next."""

    task_id: str
    retry_count: int  # `retry()` copies the header, but needs a reservation of its own
    ready_at_ms: int
    receipt: str | None


def throttle_task[**P, T](
    rate: int | str,
    period: Seconds | None = None,
    *,
    key: str | None = None,
    **options: Unpack[HitOptions],
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Limit how often a task starts. Put it below `@app.task` or `@shared_task`.

    A task that must wait is queued again for its reserved time, which does not count as a retry.

    Args:
        rate: A rate such as "10/s"; or a number, followed by `period`.
        period: Seconds or a timedelta.
        key: A template over the task's arguments, such as "mail:{account_id}". By default, the
            dotted name of the function.
        **options: The options of `limiter.reserve`.

    Raises:
        ImproperlyConfigured: `key` is invalid, or the decorator is misplaced. A task raises this
            for any other invalid argument.
    """
    if callable(rate):
        raise ConfigurationError('throttle_task needs a `rate`: @throttle_task("10/s").')

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        _validate_function(function)
        template = _TaskKeyTemplate(get_qualified_name(function) if key is None else key, function)

        @wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            key_text = template.render_key(args, kwargs)
            requests = build_requests(
                limiter.engine, CallKind.RESERVATION, key_text, rate, period, **options
            )
            if not all(request.fits_capacity for request in requests):
                raise ConfigurationError(
                    f"`cost` exceeds the `rate` {rate!r}, so no task can start."
                )
            if not _is_running.get() and _can_requeue(current_task, function):
                _start_or_requeue(current_task, requests)
            else:
                limiter.acquire(key_text, rate, period, **options)
            token = _is_running.set(True)
            try:
                return function(*args, **kwargs)
            finally:
                _is_running.reset(token)

        vars(wrapper)["_is_throttled"] = True
        return wrapper

    return decorate


class _TaskKeyTemplate:
    """A format string, whose fields are parameters of a function."""

    def __init__(self, text: str, function: Callable[..., object]) -> None:
        self._signature = inspect.signature(function, annotation_format=Format.STRING)
        try:
            fields = [field for _, field, _, _ in Formatter().parse(text) if field is not None]
        except (TypeError, ValueError) as error:
            raise ConfigurationError(f"`key` is not a valid template: {text!r}. {error}.") from None
        self._text = text
        for name in (re.split(r"[.\[]", field)[0] for field in fields):
            if name not in self._signature.parameters:
                raise ConfigurationError(
                    f"`key` {text!r} names {name!r}, which is not a parameter of the task. Its "
                    f"parameters are: {', '.join(self._signature.parameters) or 'none'}."
                )

    def render_key(self, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        try:
            return self._text.format_map(bound.arguments)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            message = f"`key` {self._text!r} does not match the task's arguments: {error!r}."
            raise ConfigurationError(message) from error


def _validate_function(function: object) -> None:
    if not inspect.isfunction(function):
        raise ConfigurationError("Put @throttle_task below @app.task, directly on the function.")
    if hasattr(function, "_is_throttled"):
        raise ConfigurationError(
            'A task can have one @throttle_task. Join several rates, as in "10/s; 500/h".'
        )


def _can_requeue(task: Any, function: Callable[..., object]) -> bool:
    """Return False for an eager task, and for a call of `function` from any other code."""
    if not task or task.request.called_directly or task.request.is_eager:
        return False
    return inspect.unwrap(task.run) is inspect.unwrap(function)


def _start_or_requeue(task: Any, requests: pacing.Requests) -> None:
    """Return if `task` may start now. Otherwise queue it again, and raise `Ignore`."""
    engine = limiter.engine
    queued = _read_reservation(task) or _reserve_or_requeue(task, requests, min_delay_ms=0)
    if queued.ready_at_ms - engine.start_operation(SYNC).now_ms > pacing.SHORT_DELAY_MS:
        _requeue_task(task, queued.ready_at_ms, queued)
    start_requests = _add_margin(requests, _START_MARGIN)
    start = run_sync(pacing.confirm_start(SYNC, engine, start_requests, pacing.SHORT_DELAY_MS))
    if start.retry_after_ms:
        limiter.refund(queued.receipt)
        queued = _reserve_or_requeue(task, requests, start.retry_after_ms)
        _requeue_task(task, queued.ready_at_ms, queued)
    engine.statistics.allowed_counts[(requests[0].spec.group_hash,)] += 1


def _read_reservation(task: Any) -> _QueuedReservation | None:
    request = task.request
    fields = (request.headers or {}).get(_HEADER_NAME)
    queued = _QueuedReservation(*fields) if fields else None
    is_current = queued and queued.task_id == request.id and queued.retry_count == request.retries
    return queued if is_current else None


def _reserve_or_requeue(
    task: Any, requests: pacing.Requests, min_delay_ms: int
) -> _QueuedReservation:
    """Return a reservation that has no delay. For any other outcome, queue `task` again."""
    engine, requests = limiter.engine, _add_margin(requests, _RESERVATION_MARGIN)
    max_delay_ms = _get_time_until_expiry(task)
    decision = run_sync(pacing.reserve_permits(SYNC, engine, requests, max_delay_ms, min_delay_ms))
    if decision.retry_after_ms:  # after the expiry, in a later window, or under the "deny" policy
        _requeue_task(task, decision.decided_at_ms + decision.retry_after_ms, None)
    run_sync(
        limiter.runtime.thresholds.report_decision(engine.start_operation(SYNC), decision, None)
    )
    receipt = create_receipt([decision])
    queued = _QueuedReservation(
        task.request.id, task.request.retries, decision.decided_at_ms, receipt
    )
    if decision.delay_ms:
        _requeue_task(task, queued.ready_at_ms, queued)
    return queued


def _get_time_until_expiry(task: Any) -> int:
    if not (expires_at := maybe_iso8601(task.request.expires)):
        return MAX_DURATION_MS
    seconds: float = maybe_make_aware(expires_at).timestamp() - limiter.engine.clock()
    return round(min(max(seconds * 1000, 0), MAX_DURATION_MS))


def _requeue_task(task: Any, ready_at_ms: int, queued: _QueuedReservation | None) -> NoReturn:
    """Do what `retry()` does, without its count, its state and its signal."""
    eta_ms = min(ready_at_ms, limiter.engine.start_operation(SYNC).now_ms + _MAX_COUNTDOWN_MS)
    signature = task.signature_from_request(eta=datetime.fromtimestamp(eta_ms / 1000, UTC))
    headers = (signature.options.get("headers") or {}) | {
        _HEADER_NAME: list(queued) if queued else None
    }
    signature.apply_async(headers=headers)
    raise Ignore


def _add_margin(requests: pacing.Requests, fraction: float) -> pacing.Requests:
    return tuple(
        request._replace(spec=_extend_period(request.spec, fraction)) for request in requests
    )


@lru_cache(maxsize=4096)
def _extend_period(spec: CounterSpec, fraction: float) -> CounterSpec:
    """The name is unchanged, so the counter is still shared with the direct calls."""
    if not is_reservable(spec):
        return spec
    period_ms = spec.period.duration_ms
    margin_ms = round(min(period_ms, _MAX_MARGIN_PERIOD_MS) * fraction)
    return replace(spec, period=Period(period_ms + margin_ms))
