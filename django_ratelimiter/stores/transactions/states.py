"""Loading and saving the counters and the markers of a transaction."""

from dataclasses import dataclass, field

from django_ratelimiter.core.algorithms import (
    BaseCounter,
    CounterState,
    LeaseSet,
    build_counter,
    migrate_v1_sliding_state,
)
from django_ratelimiter.core.calendar_windows import get_window
from django_ratelimiter.core.history import WindowUsage
from django_ratelimiter.core.keys import get_extension_key
from django_ratelimiter.core.specs import EXTENSION_ALGORITHMS, PAUSE_SPEC
from django_ratelimiter.core.types import (
    Algorithm,
    PermitRequest,
    PreparedBatch,
)

#: The states of each key by counter name, in the same layout as the Redis hashes.
type StatesByKey = dict[str, dict[str, CounterState]]

# Markers are states in the extension key. The first three prefixes precede a counter's name.
RESET_MARKER = "~"  # `refilled_at_ms` holds the time of the reset, in microseconds
IMPORT_MARKER = "~<"  # `used` holds the usage that was imported
ARCHIVE_MARKER = "~>"  # see reservations.py
ADJUSTMENT_MARKER = "~#"  # the only state of a key that is derived from an `AdjustmentId`


@dataclass(slots=True)
class Transaction:
    states: StatesByKey  # a state is replaced, never changed in place
    now_ms: int
    #: The amounts to add to the history, in a store that keeps one.
    history_changes: list[WindowUsage] = field(default_factory=list)


def load_counter(
    states: StatesByKey, request: PermitRequest, now_ms: int, lease_id: int = 0
) -> BaseCounter:
    spec, period_ms = request.spec, request.spec.period.duration_ms
    if stored_state := states.get(_get_hash_key(request), {}).get(spec.name):
        state = stored_state.copy()
    elif v1_state := states.get(request.key, {}).get(spec.name):
        state = migrate_v1_sliding_state(v1_state, period_ms, now_ms)
    else:
        state = CounterState()
    counter = build_counter(state, request, now_ms)
    if isinstance(counter, LeaseSet):
        counter.lease_id = lease_id
    return counter


def save_counter(states: StatesByKey, request: PermitRequest, counter: BaseCounter) -> None:
    hash_key, spec = _get_hash_key(request), request.spec
    # Keep a calendar counter with `used == 0`. If it were deleted, a server with a lagging clock
    # would reopen the previous window.
    is_kept = spec.algorithm is Algorithm.CALENDAR and spec.name in states.get(hash_key, {})
    state = counter.finalize_state() if counter.is_active() or is_kept else None
    write_state(states, hash_key, spec.name, state, counter.now_ms - counter.delay_ms)


def get_marker(states: StatesByKey, request: PermitRequest, prefix: str) -> CounterState | None:
    return states.get(get_extension_key(request.key), {}).get(prefix + request.spec.name)


def set_marker(
    transaction: Transaction, request: PermitRequest, prefix: str, marker: CounterState
) -> None:
    hash_key, name = get_extension_key(request.key), prefix + request.spec.name
    write_state(transaction.states, hash_key, name, marker, transaction.now_ms)


def get_pause_ms(transaction: Transaction, batch: PreparedBatch) -> int:
    """Return the rest of any pause of the key of `batch`. Only direct calls observe one."""
    key, _, _, owner, _ = batch.requests[0]
    state = None if owner else transaction.states.get(key, {}).get(PAUSE_SPEC.name)
    return max(state.banned_until_ms - transaction.now_ms, 0) if state else 0


def record_history(
    transaction: Transaction,
    request: PermitRequest,
    state: CounterState,
    amount: int,
    window_end_ms: int = 0,
) -> None:
    """Add `amount` to the calendar window that ends at `window_end_ms`, or to the open one."""
    if request.spec.algorithm is not Algorithm.CALENDAR or not amount:
        return
    start_ms, end_ms = state.window_start_ms, state.window_end_ms
    if window_end_ms and window_end_ms != end_ms:
        end_ms = window_end_ms
        start_ms = get_window(end_ms - 1, request.spec.period, request.anchor).start_ms
    used_at_ms = min(transaction.now_ms, end_ms - 1)
    change = WindowUsage(request.key, request.spec.name, end_ms, start_ms, used_at_ms, amount)
    transaction.history_changes.append(change)


def write_state(
    states: StatesByKey, hash_key: str, name: str, state: CounterState | None, now_ms: int
) -> None:
    """Store or, for None, delete one state. Move `hash_key` to the end, as most recently used."""
    states_by_name = states.pop(hash_key, {})
    is_new = states_by_name.pop(name, None) is None
    # A busy key outlives its counters. Remove the expired ones whenever their number doubles.
    if is_new and len(states_by_name).bit_count() == 1:
        states_by_name = {
            other_name: other_state
            for other_name, other_state in states_by_name.items()
            if other_state.expires_at_ms > now_ms
        }
    if state:
        states_by_name[name] = state
    if states_by_name:
        states[hash_key] = states_by_name


def _get_hash_key(request: PermitRequest) -> str:
    is_extension = request.spec.algorithm in EXTENSION_ALGORITHMS
    return get_extension_key(request.key) if is_extension else request.key
