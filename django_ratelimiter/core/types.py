"""The values that the engine and the stores exchange."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from enum import Enum, StrEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple

#: A hashed key, and the name of one of its counters.
type CounterId = tuple[str, str]


#: The amounts of the adjustments of a lease.
RENEW, RELEASE = 1, -1


class Algorithm(StrEnum):
    FIXED = auto()
    ALIGNED = auto()
    SLIDING = auto()
    TOKEN_BUCKET = auto()
    CALENDAR = auto()  # selected by a monthly period or an anchor
    CONCURRENT = auto()  # selected by `concurrent=` and `slot()`


_REJECTION_CODES = {
    Algorithm.CALENDAR: "quota_exceeded",
    Algorithm.CONCURRENT: "concurrency_limited",
}


class OutagePolicy(StrEnum):
    """What decides while the store is down, in order of increasing strictness."""

    ALLOW = auto()
    LOCAL = auto()
    DENY = auto()


class DecisionSource(Enum):
    """Where a `CounterStatus` came from."""

    STORE = auto()
    REJECTION_CACHE = auto()  # a recent rejection by the store, repeated during a flood
    LOCAL = auto()  # this process's own counters, during an outage
    UNLIMITED = auto()  # the same, under the "allow" outage policy
    UNCONFIRMED = auto()  # the same, after a lost reply: the store may have counted it too
    POLICY = auto()  # the "allow" or "deny" outage policy, with nothing counted
    DISABLED = auto()  # the limiter is disabled
    SKIPPED = auto()  # the database was not read, because the default store rejected the batch

    @property
    def is_replayed(self) -> bool:
        """True if the store has not seen the request, and must record it after the outage."""
        return self in (DecisionSource.LOCAL, DecisionSource.UNLIMITED)


class Period(NamedTuple):
    duration_ms: int  # a calendar month counts as 30 days here
    is_monthly: bool = False  # it is a whole number of calendar months


class Anchor(NamedTuple):
    """Where calendar windows start."""

    zone: tzinfo
    origin: datetime | None = None  # None: the zone's midnight, Monday or first day of a month


class Threshold(NamedTuple):
    """A soft limit and a hard one can share a counter, and each can have thresholds."""

    fraction: float
    limit: int
    is_soft: bool
    usage: int  # the lowest usage that reaches it


@dataclass(frozen=True, slots=True, eq=False)
class CounterSpec:
    """One rate of one limit. `name` omits `limit`, so that a changed limit keeps its count."""

    name: str
    group: str
    group_hash: str  # the prefix of `name`
    algorithm: Algorithm
    limit: int
    period: Period  # for a concurrency limit, the TTL of a lease
    capacity: int  # the maximum usage: `limit`, or the burst of a token bucket
    ban_ms: int = 0
    later_bans_ms: tuple[int, ...] = ()  # of the repeated bans; the last duration repeats
    is_refundable: bool = False  # a refund may end a rejection at any time
    on_outage: OutagePolicy | None = None  # overrides the limiter's policy
    is_soft: bool = False  # it rejects nothing, and counts past `limit`
    thresholds: tuple[Threshold, ...] = ()
    uses_database: bool = False  # it was declared with store="database"


class PermitRequest[Owner = Any](NamedTuple):
    """A request for `cost` permits from one counter of one key."""

    key: str  # as returned by `normalize_key`, and then by the store's `route_to_database`
    spec: CounterSpec
    cost: int
    owner: Owner = None  # type: ignore[assignment]  # the declared limit; None for a direct call
    anchor: Anchor | None = None

    @property
    def counter_id(self) -> CounterId:
        return self.key, self.spec.name

    @property
    def fits_capacity(self) -> bool:
        """False if no wait can make the counter accept `cost`."""
        return self.spec.is_soft or self.cost <= self.spec.capacity

    @property
    def limit_name(self) -> str:
        return getattr(self.owner, "name", None) or self.spec.group or "direct call"


class CounterStatus[Owner = Any](NamedTuple):
    """The state of one counter after a `PermitRequest`."""

    permit_request: PermitRequest[Owner]
    source: DecisionSource
    retry_after_ms: int  # 0 if this counter has capacity for the request
    used: int
    remaining: int
    reset_after_ms: int  # the time until `remaining` increases
    window_id: int = 0  # identifies the window, log entry or lease to refund
    acquired_at_us: int = 0  # Unix time; a refund is skipped if the counter was reset since

    @property
    def rejection_code(self) -> str:
        """The `code` of problem JSON. It is "" for the "deny" policy, which exceeds no limit."""
        if self.source is DecisionSource.POLICY:
            return ""
        return _REJECTION_CODES.get(self.permit_request.spec.algorithm, "rate_limited")


class Adjustment(NamedTuple):
    """A change to the cost of acquired permits."""

    status: CounterStatus
    amount: int  # negative for a refund; for a lease, `RENEW` or `RELEASE`
    #: For usage that another store acquired, in place of `status.window_id`: when that usage
    #: expires, by the app's clock.
    expires_at_ms: int = 0


class AdjustmentId(NamedTuple):
    """A store applies the adjustments that have one id once, for as long as it remembers the id."""

    text: str
    ttl_ms: int


class CounterUsage(NamedTuple):
    """An active counter, as operators see it."""

    name: str
    used: int
    rejected_count: int
    ttl_ms: int
    ban_ttl_ms: int
    entries: tuple[tuple[int, int], ...] = ()  # `used`, as pairs of Unix milliseconds and a cost


class WindowedCommand(NamedTuple):
    """A store's command for a batch with aligned or calendar windows, until one of them ends."""

    payload: bytes
    valid_range_ms: range


@lru_cache(maxsize=4096)
def _summarize_specs(specs: tuple[CounterSpec, ...]) -> tuple[tuple[str, ...], bool]:
    """Return the group hashes, as one tuple that batches share; and if any spec `uses_database`."""
    return tuple(spec.group_hash for spec in specs), any(spec.uses_database for spec in specs)


class PreparedBatch:
    """Permit requests that are acquired together, and everything derived from them alone.

    The engine caches batches, so each derived value is computed once for many acquisitions. No two
    requests may name the same counter of the same key.
    """

    __slots__ = (
        "command",
        "delay_range_ms",
        "group_hashes",
        "keys",
        "lease_id",
        "outage_policy",
        "overridden",
        "policy_header",
        "requests",
        "routing_key",
        "uses_database",
        "windowed_command",
    )

    def __init__(
        self,
        requests: tuple[PermitRequest, ...],
        lease_id: int = 0,
        delay_range_ms: range | None = None,
    ) -> None:
        self.requests = requests
        self.delay_range_ms = delay_range_ms  # makes it a reservation, with one of these delays
        self.lease_id = lease_id  # of its leases; a batch that has one is for a single acquisition
        self.keys = tuple([request.key for request in requests])
        self.routing_key = self.keys[0]  # selects the store's node
        self.group_hashes, self.uses_database = _summarize_specs(
            tuple([request.spec for request in requests])
        )
        # The module that uses each of these fills it in on first use.
        self.command: bytes | None = None
        self.windowed_command: WindowedCommand | None = None  # in place of `command`
        self.policy_header: str | None = None
        self.outage_policy: OutagePolicy | None = None
        self.overridden: tuple[object, PreparedBatch] | None = None

    def copy_with_requests(self, requests: tuple[PermitRequest, ...]) -> PreparedBatch:
        return PreparedBatch(requests, self.lease_id, self.delay_range_ms)


@dataclass(slots=True)
class Decision:
    """The outcome of acquiring or peeking at a batch: all of its permits, or none."""

    batch: PreparedBatch
    statuses: Sequence[CounterStatus]  # one for each request of `batch`
    is_acquired: bool  # False too for a peek, and if nothing was counted
    decided_at_ms: int  # for an acquired reservation, its time; the statuses describe that time
    adjustments: dict[PermitRequest, Adjustment]  # each request is adjusted at most once
    is_degraded: bool = False  # the outage policy decided, at least in part
    delay_ms: int = 0  # until an acquired reservation may be used
    #: For the requests that a receipt covers: the id under which any process settles each, once.
    receipt_ids: dict[PermitRequest, str] | None = None

    @property
    def retry_after_ms(self) -> int:
        """0 if the batch was allowed, even if nothing was counted."""
        return max(status.retry_after_ms for status in self.statuses)

    def can_adjust(self, status: CounterStatus) -> bool:
        """Return True if the permits of `status` were counted, and are not settled yet."""
        is_counted = self.is_acquired and status.source is not DecisionSource.POLICY
        return is_counted and status.permit_request not in self.adjustments

    def claim_adjustment(self, status: CounterStatus, amount: int) -> Adjustment | None:
        """Record and return an adjustment. Return None if `status` cannot have one any more."""
        if not self.can_adjust(status):
            return None
        adjustment = Adjustment(status, amount)
        is_first = self.adjustments.setdefault(status.permit_request, adjustment) is adjustment
        return adjustment if is_first else None


#: Creates a named tuple from a plain one, in half the time that calling its class takes.
new_tuple = tuple.__new__


def build_default_status(
    request: PermitRequest, source: DecisionSource, retry_after_ms: int = 0
) -> CounterStatus:
    """Return a status for a request whose counter was not read."""
    remaining = 0 if retry_after_ms else request.spec.capacity
    return CounterStatus(request, source, retry_after_ms, 0, remaining, retry_after_ms)


def get_strictest_status[S: CounterStatus](statuses: Sequence[S]) -> S:
    """Return the status with the longest wait, then the least remaining, then the latest reset."""
    selected = statuses[0]
    for status in statuses[1:]:
        if status.retry_after_ms != selected.retry_after_ms:
            if status.retry_after_ms > selected.retry_after_ms:
                selected = status
        elif status.remaining != selected.remaining:
            if status.remaining < selected.remaining:
                selected = status
        elif status.reset_after_ms > selected.reset_after_ms:
            selected = status
    return selected


def ceil_seconds(milliseconds: int) -> int:
    return (milliseconds + 999) // 1000
