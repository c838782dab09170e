"""Signals for metrics and alerts. An exception in a receiver is logged, and fails no request."""

from functools import partial

from django.dispatch import Signal

from django_ratelimiter.compat import RobustSignal
from django_ratelimiter.executors import Executor

__all__ = ["limit_exceeded", "store_failed", "store_recovered", "threshold_reached"]

#: A limit was exceeded. Arguments: `limit` (its name), `key` (the hashed key), `result`,
#: `blocked`, and `request` (None for a direct call).
limit_exceeded = RobustSignal()

#: Usage reached one of a limit's `thresholds`, for the first time in this window. Arguments:
#: `limit`, `key`, `threshold`, `result` and `request` (None for a direct call or a receipt).
threshold_reached = RobustSignal()

#: An outage began in this process. Argument: `error`.
store_failed = RobustSignal()

#: The outage ended.
store_recovered = RobustSignal()


async def send_signal(executor: Executor, signal: Signal, sender: type, **kwargs: object) -> None:
    """Send `signal` with `send_robust` or `asend_robust`, as `executor` requires."""
    send, asend = partial(signal.send_robust, **kwargs), partial(signal.asend_robust, **kwargs)
    await executor.call_variant(send, asend, sender)
