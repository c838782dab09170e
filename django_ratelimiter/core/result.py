"""The public view of one or more decisions."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from django_ratelimiter.core.receipts import create_receipt
from django_ratelimiter.core.types import Decision, ceil_seconds, get_strictest_status

_REPR_FIELDS = "allowed", "limit", "used", "remaining", "retry_after", "reset_at"


class _Summary(NamedTuple):
    limit: int
    used: int
    remaining: int
    retry_after_ms: int
    reset_at_ms: int
    is_degraded: bool
    name: str
    rejection_code: str


class Result:
    """The immutable outcome of a hit. It is true if the hit was allowed.

    With several limits, the attributes describe the most restrictive one.
    """

    __slots__ = "_decisions", "_summary"

    def __init__(self, decisions: Sequence[Decision]) -> None:
        self._decisions = decisions
        self._summary: _Summary | None = None  # every request has a result, but few read it

    @property
    def allowed(self) -> bool:
        """True if the hit was allowed."""
        return not self._get_summary().retry_after_ms

    @property
    def limit(self) -> int:
        """The number of permits in each period."""
        return self._get_summary().limit

    @property
    def used(self) -> int:
        """The permits in use. This exceeds `limit` after a settlement at a higher cost."""
        return self._get_summary().used

    @property
    def remaining(self) -> int:
        """The permits that are still available."""
        return self._get_summary().remaining

    @property
    def retry_after(self) -> int:
        """The whole seconds to wait, rounded up; 0 if the hit was allowed."""
        return ceil_seconds(self._get_summary().retry_after_ms)

    @property
    def wait_seconds(self) -> float:
        """`retry_after` with millisecond precision."""
        return self._get_summary().retry_after_ms / 1000

    @property
    def degraded(self) -> bool:
        """True if the store was down, so that the outage policy decided."""
        return self._get_summary().is_degraded

    @property
    def reset_at(self) -> int:
        """The Unix time, in whole seconds, at which `remaining` increases."""
        return ceil_seconds(self._get_summary().reset_at_ms)

    @property
    def name(self) -> str:
        """The name of the limit that these attributes describe."""
        return self._get_summary().name

    @property
    def receipt(self) -> str | None:
        """Signed text that `settle` and `refund` accept in any process, once.

        It is None if the hit was not counted or is already settled, and on a pickled copy.
        """
        return create_receipt(self._decisions)

    def _get_summary(self) -> _Summary:
        if self._summary is None:
            decisions = self._decisions
            status = get_strictest_status(
                [status for decision in decisions for status in decision.statuses]
            )
            self._summary = _Summary(
                status.permit_request.spec.limit,
                status.used,
                status.remaining,
                status.retry_after_ms,
                decisions[-1].decided_at_ms + status.reset_after_ms,
                True in [decision.is_degraded for decision in decisions],
                status.permit_request.limit_name,
                status.rejection_code,
            )
        return self._summary

    def __bool__(self) -> bool:
        for decision in self._decisions:
            if not decision.is_acquired:
                return self.allowed
        return bool(self._decisions) or self.allowed

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only built-in values. The copy has no decisions, so it cannot be refunded."""
        return Result, ((),), tuple(self._get_summary())

    def __setstate__(self, state: tuple[int, int, int, int, int, bool, str, str]) -> None:
        self._summary = _Summary(*state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{name}={getattr(self, name)}' for name in _REPR_FIELDS)})"


class Reservation(Result):
    """The outcome of `reserve`. It is true if a time was reserved.

    The attributes of a `Result` describe the limit at that time. If it is false, `ready_at` and
    `delay_seconds` correspond to `retry_after`.
    """

    __slots__ = "_delay_ms", "_ready_at_ms"

    def __init__(self, decisions: Sequence[Decision], ready_at_ms: int, delay_ms: int) -> None:
        self._decisions, self._summary = decisions, None
        self._ready_at_ms, self._delay_ms = ready_at_ms, delay_ms

    @property
    def ready_at(self) -> datetime:
        """When the work may start, in UTC."""
        return datetime.fromtimestamp(self._ready_at_ms / 1000, UTC)

    @property
    def delay_seconds(self) -> float:
        """The seconds from the call of `reserve` until `ready_at`."""
        return self._delay_ms / 1000

    def __reduce__(self) -> tuple[object, ...]:
        return Reservation, ((), self._ready_at_ms, self._delay_ms), tuple(self._get_summary())

    def __repr__(self) -> str:
        return f"Reservation(allowed={self.allowed}, ready_at={self.ready_at.isoformat()})"


def build_reservation(decision: Decision) -> Reservation:
    wait_ms = 0 if decision.is_acquired else decision.retry_after_ms
    return Reservation((decision,), decision.decided_at_ms + wait_ms, decision.delay_ms + wait_ms)


def get_rejection_code(result: Result) -> str:
    """Return the `code` of problem JSON for a rejected `result`."""
    return result._get_summary().rejection_code


def get_decisions(result: Result) -> Sequence[Decision]:
    """Return the decisions behind `result`; none if it is a copy."""
    return result._decisions
