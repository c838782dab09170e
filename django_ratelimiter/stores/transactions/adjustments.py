"""Changing counters after an acquisition: adjustments, imports and restored statuses."""

from django_ratelimiter.core.algorithms import (
    CounterState,
    LeaseSet,
    build_counter,
    estimate_state,
    is_reservable,
)
from django_ratelimiter.core.keys import get_extension_key
from django_ratelimiter.core.specs import PAUSE_SPEC
from django_ratelimiter.core.types import (
    Adjustment,
    CounterStatus,
    CounterUsage,
    PermitRequest,
)
from django_ratelimiter.stores.transactions.reservations import cancel_reservation
from django_ratelimiter.stores.transactions.states import (
    ADJUSTMENT_MARKER,
    IMPORT_MARKER,
    RESET_MARKER,
    StatesByKey,
    Transaction,
    get_marker,
    load_counter,
    record_history,
    save_counter,
    set_marker,
    write_state,
)

#: An import marker outlives the imported usage by this long, since two clocks measure its expiry.
_IMPORT_TOLERANCE_MS = 1000
#: A decision that is further ahead than this is a reservation, not that of a concurrent thread.
_MAX_DECISION_DELAY_MS = 100


def claim_id(transaction: Transaction, id_key: str, ttl_ms: int) -> bool:
    """Return False if the adjustment id of `id_key` was used. Otherwise remember it."""
    states, now_ms, hash_key = transaction.states, transaction.now_ms, get_extension_key(id_key)
    marker = states.get(hash_key, {}).get(ADJUSTMENT_MARKER)
    if marker and marker.expires_at_ms > now_ms:
        return False
    marker = CounterState(expires_at_ms=now_ms + ttl_ms)
    write_state(states, hash_key, ADJUSTMENT_MARKER, marker, now_ms)
    return True


def apply_adjustment(transaction: Transaction, adjustment: Adjustment) -> None:
    states, now_ms = transaction.states, transaction.now_ms
    status, amount, expires_at_ms = adjustment
    request = status.permit_request
    counter = load_counter(states, request, now_ms, lease_id=status.window_id)
    is_expired = 0 < expires_at_ms <= now_ms  # only the history takes usage of a closed window
    is_for_hit_window = is_expired or amount < 0
    window_end_ms = (expires_at_ms or status.window_id) if is_for_hit_window else 0
    record_history(transaction, request, counter.state, amount, window_end_ms)
    is_refund = amount < 0 and not isinstance(counter, LeaseSet)
    reset_marker = get_marker(states, request, RESET_MARKER) if is_refund else None
    if is_expired or (reset_marker and reset_marker.refilled_at_ms > status.acquired_at_us):
        return
    if request.spec.name == PAUSE_SPEC.name:
        counter.state.banned_until_ms = max(counter.state.banned_until_ms, expires_at_ms)
    elif expires_at_ms:
        counter.replay_usage(request.spec, amount, expires_at_ms)
    elif amount > 0:
        counter.add_usage(request.spec, amount)
    elif counter.delay_ms:
        counter = cancel_reservation(transaction, counter, status, -amount)
    else:
        counter.refund_usage(status.window_id, -amount)
    save_counter(states, request, counter)


def import_usage(
    transaction: Transaction, target: PermitRequest, usage: CounterUsage, expires_at_ms: int
) -> None:
    """Add the part of `usage` that no earlier import of the same source has added."""
    states, now_ms = transaction.states, transaction.now_ms
    marker = get_marker(states, target, IMPORT_MARKER)
    imported_usage = marker.used if marker and marker.expires_at_ms > now_ms else 0
    amount = usage.used - imported_usage
    if amount <= 0 or expires_at_ms <= now_ms:
        return
    counter = load_counter(states, target, now_ms)
    entries = [(usage.entries[-1][0], amount)] if imported_usage else usage.entries
    counter.import_entries(target.spec, entries)
    save_counter(states, target, counter)
    record_history(transaction, target, counter.state, amount)
    marker = CounterState(used=usage.used, expires_at_ms=expires_at_ms + _IMPORT_TOLERANCE_MS)
    set_marker(transaction, target, IMPORT_MARKER, marker)


def restore_counter(
    states: StatesByKey, status: CounterStatus, decided_at_ms: int, now_ms: int, can_lower: bool
) -> None:
    """Replace the usage of the counter of `status` by its own. Keep any ban."""
    request, state = status.permit_request, estimate_state(status, decided_at_ms)
    current_state = load_counter(states, request, now_ms).state
    state.banned_until_ms = current_state.banned_until_ms
    state.ban_grace_until_ms = current_state.ban_grace_until_ms
    state.ban_count = current_state.ban_count
    state.ban_count_expires_at_ms = current_state.ban_count_expires_at_ms
    if decided_at_ms > now_ms + _MAX_DECISION_DELAY_MS and is_reservable(request.spec):
        state.set_reserved_until(decided_at_ms)
    counter = build_counter(state, request, now_ms)
    if can_lower or state.used > current_state.used:
        save_counter(states, request, counter)
