"""Acquiring, or peeking at, the permits of a batch."""

from time import time_ns

from django_ratelimiter.core.types import (
    Decision,
    PreparedBatch,
)
from django_ratelimiter.stores.transactions.states import (
    Transaction,
    get_pause_ms,
    load_counter,
    record_history,
    save_counter,
)


def decide_batch(transaction: Transaction, batch: PreparedBatch, *, is_peek: bool) -> Decision:
    states, now_ms, is_acquired = transaction.states, transaction.now_ms, not is_peek
    evaluations, pause_ms = [], get_pause_ms(transaction, batch)
    for request in batch.requests:
        counter = load_counter(states, request, now_ms, batch.lease_id)
        retry_after_ms = counter.evaluate_request(request, pause_ms, can_start_ban=not is_peek)
        evaluations.append((request, counter, retry_after_ms))
        is_acquired = is_acquired and not retry_after_ms
    acquired_at_us, statuses = time_ns() // 1000, []
    for request, counter, retry_after_ms in evaluations:
        if is_acquired:
            counter.add_usage(request.spec, request.cost)
            record_history(transaction, request, counter.state, request.cost)
        elif not is_peek:
            counter.record_rejection(request.cost)
        if not is_peek:
            save_counter(states, request, counter)
        statuses.append(counter.build_status(request, retry_after_ms, acquired_at_us))
    return Decision(batch, statuses, is_acquired, now_ms, {})
