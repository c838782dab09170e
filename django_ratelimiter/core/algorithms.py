"""The counting algorithms, in integer arithmetic. The Lua files in `stores/` mirror them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from struct import Struct

from django_ratelimiter.core.calendar_windows import get_origin_ms, get_window
from django_ratelimiter.core.specs import is_counter_name, parse_counter_name
from django_ratelimiter.core.types import (
    Algorithm,
    CounterSpec,
    CounterStatus,
    CounterUsage,
    DecisionSource,
    PermitRequest,
)

#: One entry of a log: a Unix time in milliseconds, and a cost.
LOG_ENTRY = Struct("<dd")

_MAX_COUNT = 2**52
_MAX_WAIT_MS = 2**42  # 139 years
_MAX_LOG_ENTRIES = 60
#: A stored time that is further ahead than this shows that the clock has stepped back.
_MAX_CLOCK_SKEW_MS = 1000

type LogEntry = tuple[int, int]


@dataclass(slots=True)
class CounterState:
    """The stored state of a counter. The fields are stored by position: never reorder them."""

    window_end_ms: int = 0  # for algorithms without windows, this only bounds `rejected_count`
    used: int = 0
    rejected_count: int = 0
    banned_until_ms: int = 0
    ban_grace_until_ms: int = 0  # no new ban starts earlier, so a sent `Retry-After` stays true
    refill_remainder: int = 0  # token bucket: a partial token, in units of 1 / period_ms
    refilled_at_ms: int = 0  # token bucket; also see the two properties below
    refill_limit: int = 0  # token bucket: the tokens that are refilled in each period
    expires_at_ms: int = 0  # from then on, the state is equivalent to an empty one
    log: bytes = b""  # sliding and concurrent: `LOG_ENTRY` items
    ban_count: int = 0  # escalating bans: the number so far
    ban_count_expires_at_ms: int = 0

    def copy(self) -> CounterState:
        return CounterState(*get_state_fields(self))

    @property
    def v1_expires_at_ms(self) -> int:
        """For a log: when the format 1 state that it was migrated from expires."""
        return self.refill_remainder

    @property
    def reserved_until_ms(self) -> int:
        """The time of the last reservation, to which the rest of the state has been advanced."""
        return self.refilled_at_ms if self.ban_grace_until_ms >= self.refilled_at_ms else 0

    def set_reserved_until(self, time_ms: int) -> None:
        """Both fields are set, which distinguishes this from a clock that has stepped back."""
        is_later_grace = self.ban_grace_until_ms > max(self.refilled_at_ms, time_ms)
        self.ban_grace_until_ms = self.ban_grace_until_ms if is_later_grace else time_ms
        self.refilled_at_ms = time_ms

    @property
    def window_start_ms(self) -> int:
        """For a calendar window. It is 0 if release 2.0.0 stored the state."""
        return self.refilled_at_ms


#: Returns the fields of a `CounterState` as a tuple, ten times as fast as `astuple`.
get_state_fields = attrgetter(*(field.name for field in fields(CounterState)))


class BaseCounter(ABC):
    """A counter's state, advanced to `now_ms`. Each subclass is one algorithm.

    While it has a future reservation, `now_ms` is the time of that, `delay_ms` after the present.
    """

    supports_reservations = True

    def __init__(
        self, state: CounterState, period_ms: int, now_ms: int, next_window_end_ms: int | None
    ) -> None:
        self.delay_ms = max(state.reserved_until_ms - now_ms, 0) * self.supports_reservations
        now_ms += self.delay_ms
        self.state, self.period_ms, self.now_ms = state, period_ms, now_ms
        self.is_blocked = False  # by a reservation or a pause
        if next_window_end_ms is None:  # other windows stay open for servers whose clocks lag
            self.correct_future_times()
        is_new_window = now_ms >= state.window_end_ms
        if is_new_window:
            state.window_end_ms = next_window_end_ms or now_ms + period_ms
            state.rejected_count = 0
        self.expire_usage(is_new_window)

    @abstractmethod
    def expire_usage(self, is_new_window: bool) -> None:
        """Remove the usage that no longer counts at `now_ms`."""

    @abstractmethod
    def get_time_until_usage(self, max_usage: int) -> int:
        """Return the milliseconds until `used`, which exceeds `max_usage`, has fallen to it."""

    @abstractmethod
    def get_window_id(self) -> int:
        """Return the value by which `refund_usage` finds the usage that was just added."""

    @abstractmethod
    def refund_usage(self, window_id: int, cost: int) -> None:
        """Subtract `cost`, unless the usage that `window_id` identifies has expired."""

    def correct_future_times(self) -> None:
        """After the clock has stepped back, make the stored usage count from `now_ms`."""
        if self.state.window_end_ms > self.now_ms + self.period_ms + _MAX_CLOCK_SKEW_MS:
            self.state.window_end_ms = self.now_ms + self.period_ms

    def add_usage(self, spec: CounterSpec, cost: int) -> None:
        self.state.used = min(self.state.used + cost, _MAX_COUNT)

    def replay_usage(self, spec: CounterSpec, amount: int, expires_at_ms: int) -> None:
        """Add or refund usage that another store acquired, and that expires at `expires_at_ms`."""
        state = self.state
        if amount > 0:
            if spec.algorithm is Algorithm.FIXED and not state.used:
                state.window_end_ms = expires_at_ms
            self.add_usage(spec, amount)
        elif state.window_end_ms <= expires_at_ms + self.get_replay_tolerance():
            state.used = max(state.used + amount, 0)  # a later window never had this usage

    def get_replay_tolerance(self) -> int:
        """Return how far apart two stores' times of one event can be, because of latency."""
        return min(_MAX_CLOCK_SKEW_MS, self.period_ms // 2)

    def get_entries(self) -> Sequence[LogEntry]:
        """Return the usage in the form that `import_entries` takes."""
        return [(self.state.window_end_ms - self.period_ms, self.state.used)]

    def import_entries(self, spec: CounterSpec, entries: Sequence[LogEntry]) -> None:
        """Add another counter's usage. An unused window adopts that counter's end."""
        for time_ms, cost in entries:
            if spec.algorithm in (Algorithm.FIXED, Algorithm.CALENDAR) and not self.state.used:
                self.state.window_end_ms = time_ms + self.period_ms
            self.add_usage(spec, cost)

    def get_retry_after(self, max_usage: int) -> int:
        """Return the wait of a rejected request. A negative `max_usage` is never reached."""
        return self.period_ms if max_usage < 0 else self.get_time_until_usage(max_usage)

    def get_retention_end(self) -> int:
        """Return the time until which the state must be kept even without usage."""
        state = self.state
        return max(state.banned_until_ms, state.ban_grace_until_ms, state.ban_count_expires_at_ms)

    def is_active(self) -> bool:
        state = self.state
        is_retained = self.get_retention_end() > self.now_ms - self.delay_ms
        return bool(state.used or state.rejected_count or is_retained)

    def evaluate_request(self, request: PermitRequest, pause_ms: int, can_start_ban: bool) -> int:
        """Return the milliseconds until `request` fits, or 0. Start a ban if one is due."""
        if request.spec.is_soft:
            return pause_ms
        self.is_blocked = bool(self.delay_ms or pause_ms)
        wait_ms = self._get_wait(request, can_start_ban and not self.is_blocked)
        return max(self.delay_ms + wait_ms, pause_ms)

    def _get_wait(self, request: PermitRequest, can_start_ban: bool) -> int:
        state, spec, now_ms = self.state, request.spec, self.now_ms
        max_usage = spec.capacity - request.cost
        retry_after_ms = self.get_retry_after(max_usage) if state.used > max_usage else 0
        is_ban_allowed = now_ms >= max(state.banned_until_ms, state.ban_grace_until_ms)
        if retry_after_ms and spec.ban_ms and can_start_ban and is_ban_allowed and self.is_active():
            self._start_ban(spec)
        if state.banned_until_ms <= now_ms:
            return retry_after_ms
        state.ban_grace_until_ms = max(state.ban_grace_until_ms, now_ms + retry_after_ms)
        return max(retry_after_ms, state.banned_until_ms - now_ms)

    def _start_ban(self, spec: CounterSpec) -> None:
        state, durations_ms = self.state, (spec.ban_ms, *spec.later_bans_ms)
        ban_count = state.ban_count if self.now_ms < state.ban_count_expires_at_ms else 0
        state.banned_until_ms = self.now_ms + durations_ms[min(ban_count, len(durations_ms) - 1)]
        if spec.later_bans_ms:
            state.ban_count = ban_count + 1
            state.ban_count_expires_at_ms = state.banned_until_ms + durations_ms[-1]

    def record_rejection(self, cost: int) -> None:
        # A rejection creates no counter. Otherwise rejected clients could fill the store with keys.
        if self.is_active():
            self.state.rejected_count = min(self.state.rejected_count + cost, _MAX_COUNT)

    def build_status(
        self, request: PermitRequest, retry_after_ms: int, acquired_at_us: int
    ) -> CounterStatus:
        state, capacity = self.state, request.spec.capacity
        used_capacity = min(state.used, capacity)
        if self.is_blocked or state.banned_until_ms > self.now_ms:
            used_capacity, reset_after_ms = capacity, retry_after_ms
        elif used_capacity:
            reset_after_ms = self.get_time_until_usage(used_capacity - 1)
        else:
            reset_after_ms = state.window_end_ms - self.now_ms
        return CounterStatus(
            request,
            DecisionSource.STORE,
            retry_after_ms,
            state.used,
            capacity - used_capacity,
            min(reset_after_ms, retry_after_ms or reset_after_ms),
            self.get_window_id(),
            acquired_at_us,
        )

    def finalize_state(self) -> CounterState:
        """Return the state to store, with its expiry set."""
        state = self.state
        unused_at_ms = self.now_ms + self.get_time_until_usage(0) if state.used else 0
        state.expires_at_ms = max(state.window_end_ms, self.get_retention_end(), unused_at_ms)
        return state


class FixedWindow(BaseCounter):
    """All usage expires together, at the end of the window."""

    def expire_usage(self, is_new_window: bool) -> None:
        if is_new_window:
            self.state.used = 0

    def get_time_until_usage(self, max_usage: int) -> int:
        return self.state.window_end_ms - self.now_ms

    def get_window_id(self) -> int:
        return self.state.window_end_ms

    def refund_usage(self, window_id: int, cost: int) -> None:
        if window_id == self.state.window_end_ms:
            self.state.used = max(self.state.used - cost, 0)


class CalendarWindow(FixedWindow):
    supports_reservations = False
    #: When a moved anchor closes the window early. `window_end_ms` still identifies it for refunds.
    closes_at_ms = 0

    def get_time_until_usage(self, max_usage: int) -> int:
        return (self.closes_at_ms or self.state.window_end_ms) - self.now_ms

    def correct_future_times(self) -> None:
        pass  # a month can be longer than its nominal period

    def get_retry_after(self, max_usage: int) -> int:
        return self.get_time_until_usage(max_usage)  # the period's length is only nominal


class TokenBucket(BaseCounter):
    """GCRA, stored as tokens in use and not as an arrival time, so a new rate keeps the count."""

    def expire_usage(self, is_new_window: bool) -> None:
        state = self.state
        if self.now_ms > state.refilled_at_ms:
            self._refill_tokens((self.now_ms - state.refilled_at_ms) * state.refill_limit)
            state.refilled_at_ms = self.now_ms

    def correct_future_times(self) -> None:
        super().correct_future_times()
        if self.state.refilled_at_ms > self.now_ms + _MAX_CLOCK_SKEW_MS:
            self.state.refilled_at_ms = self.now_ms

    def get_time_until_usage(self, max_usage: int) -> int:
        state = self.state
        missing_fractions = (state.used - max_usage) * self.period_ms - state.refill_remainder
        return min(_divide_ceil(missing_fractions, state.refill_limit), _MAX_WAIT_MS)

    def add_usage(self, spec: CounterSpec, cost: int) -> None:
        super().add_usage(spec, cost)
        self.state.refill_limit = max(spec.limit, 1)

    def get_window_id(self) -> int:
        """Return the time at which the bucket will be full again."""
        return self.now_ms + (self.get_time_until_usage(0) if self.state.used else 0)

    def refund_usage(self, window_id: int, cost: int) -> None:
        # Tokens that were refilled since the acquisition are not refunded a second time.
        unrefilled_fractions = max(window_id - self.now_ms, 0) * self.state.refill_limit
        self._refill_tokens(min(unrefilled_fractions, cost * self.period_ms))

    def replay_usage(self, spec: CounterSpec, amount: int, expires_at_ms: int) -> None:
        if amount > 0:
            self.add_usage(spec, amount)
        else:
            self._refill_tokens(-amount * self.period_ms)

    def _refill_tokens(self, fractions: int) -> None:
        """Refill `fractions / period_ms` tokens."""
        state = self.state
        tokens, state.refill_remainder = divmod(state.refill_remainder + fractions, self.period_ms)
        state.used -= tokens
        if state.used <= 0:
            state.used = state.refill_remainder = 0


class SlidingWindowLog(BaseCounter):
    """A log of the hits of the last period.

    Above a limit of 60, the hits of each sixtieth of a period share one entry, which has the time
    of the last hit. The log therefore stays short, and errs only towards rejecting.
    """

    def expire_usage(self, is_new_window: bool) -> None:
        entries = [
            (int(time_ms), int(cost))
            for time_ms, cost in LOG_ENTRY.iter_unpack(self.state.log)
            if time_ms + self.period_ms > self.now_ms
        ]
        self._set_entries(entries)

    def correct_future_times(self) -> None:
        super().correct_future_times()
        entries = list(LOG_ENTRY.iter_unpack(self.state.log))
        if entries and entries[-1][0] > self.now_ms + _MAX_CLOCK_SKEW_MS:
            self.state.log = pack_log([(min(at_ms, self.now_ms), cost) for at_ms, cost in entries])

    def get_time_until_usage(self, max_usage: int) -> int:
        usage = self.state.used
        for time_ms, cost in self._entries:
            usage -= cost
            if usage <= max_usage:
                return time_ms + self.period_ms - self.now_ms
        return 0

    def add_usage(self, spec: CounterSpec, cost: int) -> None:
        self._append_entry(spec, self.now_ms, cost)

    def get_entries(self) -> Sequence[LogEntry]:
        return self._entries

    def import_entries(self, spec: CounterSpec, entries: Sequence[LogEntry]) -> None:
        for time_ms, cost in entries:
            self._append_entry(spec, time_ms, cost)

    def get_window_id(self) -> int:
        """Return the time of the last entry."""
        return self._entries[-1][0] if self._entries else 0

    def refund_usage(self, window_id: int, cost: int) -> None:
        if window_id + self.period_ms > self.now_ms:
            self.remove_cost(window_id, cost)

    def prepend_entries(self, log: bytes) -> None:
        entries = [(int(time_ms), int(cost)) for time_ms, cost in LOG_ENTRY.iter_unpack(log)]
        self._set_entries(entries + self._entries)

    def remove_cost(self, window_id: int, cost: int) -> None:
        # Merging may have moved the hit's entry to a later time, by less than the entry width.
        for index, (time_ms, entry_cost) in enumerate(self._entries):
            if 0 <= time_ms - window_id < self.get_merge_interval():
                self._entries[index] = time_ms, entry_cost - cost
                self._set_entries([entry for entry in self._entries if entry[1] > 0])
                return

    def replay_usage(self, spec: CounterSpec, amount: int, expires_at_ms: int) -> None:
        time_ms, interval_ms = (
            min(expires_at_ms - self.period_ms, self.now_ms),
            self.get_merge_interval(),
        )
        entries = self._entries
        if amount > 0:
            index = sum(entry_time_ms < time_ms for entry_time_ms, _ in entries)
            amount = min(amount, _MAX_COUNT - self.state.used)
            if index < len(entries) and entries[index][0] - time_ms < interval_ms:
                time_ms, entry_cost = entries.pop(index)
                amount += entry_cost
            entries.insert(index, (time_ms, amount))
        else:
            min_time_ms = time_ms - interval_ms - self.get_replay_tolerance()
            for index, (entry_time_ms, entry_cost) in enumerate(entries):
                refund = min(entry_cost, -amount) if entry_time_ms >= min_time_ms else 0
                entries[index], amount = (entry_time_ms, entry_cost - refund), amount + refund
        self._set_entries([entry for entry in entries if entry[1]])

    def get_merge_interval(self) -> int:
        """Return the milliseconds that one merged entry can span."""
        return max(self.period_ms // _MAX_LOG_ENTRIES, 1)

    def get_retention_end(self) -> int:
        return max(super().get_retention_end(), self.state.v1_expires_at_ms)

    def _append_entry(self, spec: CounterSpec, time_ms: int, cost: int) -> None:
        cost, entries = min(cost, _MAX_COUNT - self.state.used), self._entries
        is_merged = spec.is_soft or spec.capacity > _MAX_LOG_ENTRIES
        width_ms = self.get_merge_interval() if is_merged else 1
        if entries and entries[-1][0] // width_ms >= time_ms // width_ms:
            last_time_ms, last_cost = entries.pop()
            time_ms, cost = max(last_time_ms, time_ms), cost + last_cost
        self._set_entries([*entries, (time_ms, cost)])

    def _set_entries(self, entries: list[LogEntry]) -> None:
        self._entries = entries
        self.state.used = sum(cost for _, cost in entries)
        self.state.log = pack_log(entries)


class LeaseSet(BaseCounter):
    """The leases in use. Each entry of the log is a lease's expiry and its id.

    The period is the TTL of a lease. `refilled_at_ms` holds the latest expiry. Redis keeps the
    entries in a sorted set, so its state has only their number.
    """

    supports_reservations = False
    lease_id = 0  # of the lease that `add_usage` acquires or renews

    def expire_usage(self, is_new_window: bool) -> None:
        state = self.state
        self._expirations_by_id = {
            lease_id: expires_at_ms
            for expires_at_ms, lease_id in LOG_ENTRY.iter_unpack(state.log)
            if expires_at_ms > self.now_ms
        }
        if state.log or state.refilled_at_ms <= self.now_ms:
            self._update_state()

    def correct_future_times(self) -> None:
        pass  # limits with different `hold` values share the state, so no time is too late

    def get_time_until_usage(self, max_usage: int) -> int:
        return self.state.refilled_at_ms - self.now_ms

    def get_retry_after(self, max_usage: int) -> int:
        return 1000  # the time of the next release is unknown

    def get_window_id(self) -> int:
        return self.lease_id

    def add_usage(self, spec: CounterSpec, cost: int) -> None:
        expires_at_ms = self._expirations_by_id[self.lease_id] = self.now_ms + self.period_ms
        self.state.refilled_at_ms = max(self.state.refilled_at_ms, expires_at_ms)
        self._update_state()

    def refund_usage(self, window_id: int, cost: int) -> None:
        self._expirations_by_id.pop(window_id, None)
        self._update_state()

    def _update_state(self) -> None:
        entries = [(expiry_ms, lease_id) for lease_id, expiry_ms in self._expirations_by_id.items()]
        self.state.used, self.state.log = len(entries), pack_log(entries)


COUNTER_CLASSES: dict[Algorithm, type[BaseCounter]] = {
    Algorithm.FIXED: FixedWindow,
    Algorithm.ALIGNED: FixedWindow,
    Algorithm.SLIDING: SlidingWindowLog,
    Algorithm.TOKEN_BUCKET: TokenBucket,
    Algorithm.CALENDAR: CalendarWindow,
    Algorithm.CONCURRENT: LeaseSet,
}


def get_next_window_end(request: PermitRequest, now_ms: int) -> int | None:
    """Return the end of the window at `now_ms`, or None if windows do not follow the clock."""
    spec = request.spec
    if spec.algorithm is Algorithm.ALIGNED:
        return get_aligned_window_end(now_ms, spec.period.duration_ms)
    if spec.algorithm is Algorithm.CALENDAR:
        return get_window(now_ms, spec.period, request.anchor).end_ms
    return None


def get_usage_expiry(status: CounterStatus, decided_at_ms: int) -> int:
    """Return the time, by the app's clock, at which the newest usage in `status` expires.

    Without windows, it is rounded up so that a counter has about 60 distinct expirations at a time.
    """
    spec, period_ms = status.permit_request.spec, status.permit_request.spec.period.duration_ms
    if spec.algorithm is Algorithm.TOKEN_BUCKET:
        ttl_ms = _divide_ceil(status.used * period_ms, max(spec.limit, 1))
        max_ttl_ms = spec.capacity * period_ms // max(spec.limit, 1)
    elif spec.algorithm is Algorithm.SLIDING:
        ttl_ms = max_ttl_ms = period_ms
    elif status.source is DecisionSource.STORE:
        return decided_at_ms + status.reset_after_ms
    else:
        return status.window_id
    interval_ms = max(min(max_ttl_ms, _MAX_WAIT_MS) // _MAX_LOG_ENTRIES, 1)
    return _divide_ceil(decided_at_ms + min(ttl_ms, _MAX_WAIT_MS), interval_ms) * interval_ms


def estimate_state(status: CounterStatus, decided_at_ms: int) -> CounterState:
    """Return the state with the latest expiry that agrees with a store's `status`."""
    spec, used = status.permit_request.spec, status.used
    if spec.algorithm is Algorithm.TOKEN_BUCKET:
        return CounterState(0, used, refilled_at_ms=decided_at_ms, refill_limit=max(spec.limit, 1))
    if spec.algorithm is Algorithm.SLIDING:
        oldest_at_ms = decided_at_ms + min(status.reset_after_ms - spec.period.duration_ms, 0)
        entries = [(oldest_at_ms, min(used, 1)), (decided_at_ms, used - 1)]
        return CounterState(0, used, log=pack_log([entry for entry in entries if entry[1] > 0]))
    return CounterState(decided_at_ms + status.reset_after_ms, used)


def is_reservable(spec: CounterSpec) -> bool:
    """Return False if the app's clock gives the windows. Only the open one can then be reserved."""
    return spec.algorithm in (Algorithm.FIXED, Algorithm.SLIDING, Algorithm.TOKEN_BUCKET)


def build_counter(state: CounterState, request: PermitRequest, now_ms: int) -> BaseCounter:
    """Return the counter of `request` that has `state`, advanced to `now_ms`."""
    spec = request.spec
    if spec.algorithm is Algorithm.CALENDAR:
        return _build_calendar_window(state, request, now_ms)
    if spec.algorithm is Algorithm.TOKEN_BUCKET:  # a higher rate applies at once
        state.refill_limit = max(state.refill_limit, spec.limit)
    counter_class, period_ms = COUNTER_CLASSES[spec.algorithm], spec.period.duration_ms
    return counter_class(state, period_ms, now_ms, get_next_window_end(request, now_ms))


def _build_calendar_window(
    state: CounterState, request: PermitRequest, now_ms: int
) -> CalendarWindow:
    """An anchor that has moved into the open window closes it at that time."""
    period, origin_ms = request.spec.period, get_origin_ms(request.anchor)
    window, stored_end_ms = get_window(now_ms, period, request.anchor), state.window_end_ms
    stored_start_ms = state.window_start_ms or stored_end_ms - period.duration_ms
    has_moved = stored_end_ms != window.end_ms and stored_start_ms < origin_ms < stored_end_ms
    closes_at_ms = origin_ms if has_moved else stored_end_ms
    if now_ms >= closes_at_ms:
        state.window_end_ms, state.refilled_at_ms = closes_at_ms, max(window.start_ms, closes_at_ms)
    counter = CalendarWindow(state, period.duration_ms, now_ms, window.end_ms)
    if has_moved and now_ms < closes_at_ms:
        counter.closes_at_ms = closes_at_ms
    return counter


def get_aligned_window_end(now_ms: int, period_ms: int) -> int:
    return now_ms - now_ms % period_ms + period_ms


def pack_log(entries: Sequence[LogEntry]) -> bytes:
    return b"".join(LOG_ENTRY.pack(*entry) for entry in entries)


def migrate_v1_sliding_state(state: CounterState, period_ms: int, now_ms: int) -> CounterState:
    """Convert the two window counts that format 1 stored for `sliding` into a log.

    The result is retained until the format 1 state expires, so the migration happens only once.
    """
    previous_count = state.refill_remainder  # format 1 stored the previous window's count there
    if now_ms >= state.window_end_ms:
        next_end_ms = state.window_end_ms + period_ms
        previous_count = state.used if now_ms < next_end_ms else 0
        state = replace(state, window_end_ms=next_end_ms, used=0, rejected_count=0)
    overlap_ms = max(min(state.window_end_ms - now_ms, period_ms), 0)
    previous_share = _divide_ceil(previous_count * overlap_ms, period_ms)
    entries = [(min(state.window_end_ms - period_ms, now_ms), previous_share), (now_ms, state.used)]
    log = pack_log([entry for entry in entries if entry[1]])
    return replace(state, refill_remainder=state.expires_at_ms, log=log)


def build_usage_list(
    primary_states: Mapping[str, CounterState],
    extension_states: Mapping[str, CounterState],
    app_now_ms: int,
    store_now_ms: int,
) -> list[CounterUsage]:
    """Describe the active counters among the states of one key, which are mapped by name."""
    usages = []
    for name, stored_state in {**primary_states, **extension_states}.items():
        if not is_counter_name(name):
            continue
        _, (period_ms, _), algorithm = parse_counter_name(name)
        uses_app_clock = algorithm in (Algorithm.ALIGNED, Algorithm.CALENDAR)
        now_ms = app_now_ms if uses_app_clock else store_now_ms
        state = stored_state.copy()
        if algorithm is Algorithm.SLIDING and name not in extension_states:
            state = migrate_v1_sliding_state(state, period_ms, now_ms)
        counter = COUNTER_CLASSES[algorithm](state, period_ms, now_ms, None)
        if state.used:
            ttl_ms = counter.delay_ms + counter.get_time_until_usage(0)
        else:
            ttl_ms = state.window_end_ms - now_ms if state.rejected_count else counter.delay_ms
        ban_ttl_ms, entries = max(state.banned_until_ms - now_ms, 0), tuple(counter.get_entries())
        if ttl_ms or ban_ttl_ms:
            usages.append(
                CounterUsage(name, state.used, state.rejected_count, ttl_ms, ban_ttl_ms, entries)
            )
    return usages


def _divide_ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
