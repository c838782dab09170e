"""Controls: temporary changes to a running site."""

import json
from functools import lru_cache
from hashlib import sha256
from typing import Literal, NamedTuple

from django_ratelimiter.core.rates import NOMINAL_MONTH_MS, Rate
from django_ratelimiter.core.types import Period

MAX_CONTROLS = 10_000

# The stored format has one integer for each period. It encodes these two cases specially.
_STORED_MONTH = NOMINAL_MONTH_MS - 1
_STORED_CONCURRENCY = 0


class Control(NamedTuple):
    kind: Literal["block", "exempt", "override", "watch"]
    target: str  # a network; for an override, the name of the limit
    expires_at_ms: int
    note: str = ""
    # The remaining fields describe an override.
    rate: str = ""  # `rates` and `concurrent`, formatted for operators
    group_hash: str = ""
    key: str = ""  # the hashed key that it applies to; "" for all keys
    rates: tuple[Rate, ...] = ()
    concurrent: int | None = None

    @property
    def id(self) -> str:
        """A control with the same kind, target, key and periods has the same id."""
        periods = map(str, sorted(_encode_limits(self)))
        text = " ".join([self.kind, self.target, self.key, *periods])
        return sha256(text.encode()).hexdigest()[:10]


def serialize_control(control: Control) -> str:
    """Return the sorted-set member for `control`. Its expiry is stored as that member's score."""
    limits = list(_encode_limits(control).items())
    kind, target, _, note, rate_text, group_hash, key, *_ = control
    return json.dumps([kind, target, 0, note, rate_text, group_hash, key, limits])


@lru_cache(maxsize=2 * MAX_CONTROLS)
def deserialize_control(member: str, expires_at_ms: int) -> tuple[str, Control]:
    """Return the id and the control that a sorted-set member and its score describe."""
    kind, target, _, note, rate_text, group_hash, key, stored_limits = json.loads(member)
    limits = dict(stored_limits)
    concurrent = limits.pop(_STORED_CONCURRENCY, None)
    rates = tuple(Rate(limit, _decode_period(period)) for period, limit in limits.items())
    control = Control(
        kind, target, expires_at_ms, note, rate_text, group_hash, key, rates, concurrent
    )
    return control.id, control


def _encode_limits(control: Control) -> dict[int, int]:
    limits = {_encode_period(rate.period): rate.limit for rate in control.rates}
    if control.concurrent is not None:
        limits[_STORED_CONCURRENCY] = control.concurrent
    return limits


def _encode_period(period: Period) -> int:
    if period.is_monthly:
        return period.duration_ms // NOMINAL_MONTH_MS * _STORED_MONTH
    return period.duration_ms


def _decode_period(stored_period: int) -> Period:
    month_count, remainder = divmod(stored_period, _STORED_MONTH)
    return Period(stored_period) if remainder else Period(month_count * NOMINAL_MONTH_MS, True)
