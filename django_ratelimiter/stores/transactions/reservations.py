"""Reserving the permits of a batch for the earliest time at which all of them fit.

A reservation advances each counter to its time, so a counter's size does not depend on how many
there are. Nothing is acquired before that time, which makes the order first come, first served.

The entries that this removes from a sliding log are kept in an archive marker. A cancellation
restores them, and moves the counter back to the last reservation that is left. The marker's
`refilled_at_ms` is the earliest time to which the archive is complete.
"""

from time import time_ns

from django_ratelimiter.core.algorithms import (
    LOG_ENTRY,
    BaseCounter,
    CounterState,
    SlidingWindowLog,
    TokenBucket,
    build_counter,
    is_reservable,
)
from django_ratelimiter.core.types import (
    CounterStatus,
    Decision,
    PermitRequest,
    PreparedBatch,
)
from django_ratelimiter.stores.transactions.states import (
    ARCHIVE_MARKER,
    Transaction,
    get_marker,
    get_pause_ms,
    load_counter,
    record_history,
    save_counter,
    set_marker,
)

_MAX_ARCHIVE_SIZE = 32 * LOG_ENTRY.size


def reserve_batch(
    transaction: Transaction, batch: PreparedBatch, delay_range_ms: range
) -> Decision:
    """Reserve `batch` with a delay in `delay_range_ms`, or change nothing."""
    states, now_ms, requests = transaction.states, transaction.now_ms, batch.requests
    min_delay_ms = max(get_pause_ms(transaction, batch), delay_range_ms.start)
    counters = [load_counter(states, request, now_ms) for request in requests]
    waits_ms = [
        counter.evaluate_request(request, min_delay_ms, can_start_ban=False)
        for request, counter in zip(requests, counters, strict=True)
    ]
    delay_ms, acquired_at_us = max(waits_ms), time_ns() // 1000
    evaluations = list(zip(requests, counters, waits_ms, strict=True))
    if delay_ms >= delay_range_ms.stop or not all(
        _can_reserve(request, counter, delay_ms) for request, counter, _ in evaluations
    ):
        statuses = [
            counter.build_status(request, wait_ms, acquired_at_us)
            for request, counter, wait_ms in evaluations
        ]
        return Decision(batch, statuses, False, now_ms, {})
    statuses = []
    for request, counter, _ in evaluations:
        if delay_ms > counter.delay_ms and is_reservable(request.spec):
            counter = _advance_counter(transaction, request, counter, now_ms + delay_ms)
        counter.add_usage(request.spec, request.cost)
        record_history(transaction, request, counter.state, request.cost)
        save_counter(states, request, counter)
        counter.now_ms, counter.is_blocked = now_ms + delay_ms, False
        statuses.append(counter.build_status(request, 0, acquired_at_us))
    return Decision(batch, statuses, True, now_ms + delay_ms, {}, delay_ms=delay_ms)


def cancel_reservation(
    transaction: Transaction, counter: BaseCounter, status: CounterStatus, cost: int
) -> BaseCounter:
    """Refund `cost` from a counter that has a future reservation. Return the new counter."""
    if isinstance(counter, SlidingWindowLog):
        return _cancel_in_log(transaction, counter, status, cost)
    request, state, period_ms = status.permit_request, counter.state, counter.period_ms
    if isinstance(counter, TokenBucket):
        # Later reservations rely on the tokens that have been refilled for them.
        later_ms = max(counter.get_window_id() - status.window_id, 0)
        tokens = max(cost - later_ms * state.refill_limit // period_ms, 0)
        counter.refund_usage(status.window_id, tokens)
        # Move back by whole tokens, to the time at which the bucket was empty, or to the present.
        free_tokens = max(request.spec.capacity - state.used, 0)
        tokens = min(free_tokens, counter.delay_ms * state.refill_limit // period_ms + 1)
        state.used += tokens
        state.set_reserved_until(counter.now_ms - tokens * period_ms // max(state.refill_limit, 1))
    else:
        counter.refund_usage(status.window_id, cost)
        if not state.used:  # return to the previous window, which may have been full
            state.window_end_ms, state.used = counter.now_ms, request.spec.capacity
            state.set_reserved_until(counter.now_ms - period_ms)
    return build_counter(state, request, transaction.now_ms)


def _cancel_in_log(
    transaction: Transaction, counter: SlidingWindowLog, status: CounterStatus, cost: int
) -> BaseCounter:
    request, state = status.permit_request, counter.state
    archive = get_marker(transaction.states, request, ARCHIVE_MARKER)
    archive = archive or CounterState(refilled_at_ms=counter.now_ms)
    counter.prepend_entries(archive.log)
    counter.remove_cost(status.window_id, cost)
    full_log = state.log
    state.set_reserved_until(max(archive.refilled_at_ms, counter.get_window_id()))
    new_counter = build_counter(state, request, transaction.now_ms)
    expired_log = full_log[: len(full_log) - len(state.log)]
    _save_archive(transaction, request, new_counter, expired_log, archive.refilled_at_ms)
    return new_counter


def _can_reserve(request: PermitRequest, counter: BaseCounter, delay_ms: int) -> bool:
    if not request.fits_capacity:
        return False
    return is_reservable(request.spec) or delay_ms < counter.get_time_until_usage(0)


def _advance_counter(
    transaction: Transaction, request: PermitRequest, counter: BaseCounter, time_ms: int
) -> BaseCounter:
    state, previous_log = counter.state, counter.state.log
    build_counter(state, request, time_ms)  # a token bucket refills from its previous time
    state.set_reserved_until(time_ms)
    new_counter = build_counter(state, request, transaction.now_ms)
    if isinstance(counter, SlidingWindowLog):
        archive = get_marker(transaction.states, request, ARCHIVE_MARKER)
        if not counter.delay_ms or archive is None:  # it is from before a reset, or was evicted
            archive = CounterState(refilled_at_ms=counter.now_ms)
        log = archive.log + previous_log[: len(previous_log) - len(state.log)]
        _save_archive(transaction, request, new_counter, log, archive.refilled_at_ms)
    return new_counter


def _save_archive(
    transaction: Transaction,
    request: PermitRequest,
    counter: BaseCounter,
    log: bytes,
    min_time_ms: int,
) -> None:
    if len(log) > _MAX_ARCHIVE_SIZE:
        last_dropped_ms, _ = LOG_ENTRY.unpack_from(
            log, len(log) - _MAX_ARCHIVE_SIZE - LOG_ENTRY.size
        )
        log, min_time_ms = log[-_MAX_ARCHIVE_SIZE:], int(last_dropped_ms) + counter.period_ms
    archive = CounterState(refilled_at_ms=min_time_ms, expires_at_ms=counter.now_ms, log=log)
    set_marker(transaction, request, ARCHIVE_MARKER, archive)
