"""Enforces limits before a view runs. Every interface comes through `enforce_limits`."""

from django_ratelimiter.core.types import PreparedBatch
from django_ratelimiter.exceptions import BLOCKED, LimitException
from django_ratelimiter.executors import Executor, Operation
from django_ratelimiter.http.context import RateLimitContext
from django_ratelimiter.http.decisions import (
    record_decision,
    report_if_rejected,
    retain_for_settlement,
)
from django_ratelimiter.http.dynamic_limits import enforce_dynamic_plan
from django_ratelimiter.http.permits import prepare_static_batch
from django_ratelimiter.http.rejections import Rejection
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.plans import cached_plans, prepare_plan


async def enforce_limits(
    executor: Executor,
    context: RateLimitContext,
    limits: tuple[Limit, ...],
    batch: PreparedBatch | None = None,
) -> Rejection | None:
    """Acquire the permits of all applicable `limits`, or of a `batch` that the caller prepared.

    Return a `Rejection` if the client is blocked or any counter lacks capacity, otherwise None.
    """
    client = context.client
    if client.is_allowlisted:
        return await _record_exempt_request(executor, context, limits)
    engine = context.runtime.engine
    operation = engine.start_operation(executor, context.failure_started_at)
    if operation.now_ms not in context.fresh_range_ms:
        operation = await _refresh_controls(operation, context)
        client = context.client
    if client.is_exempt:
        return await _record_exempt_request(executor, context, limits)
    if client.is_blocked:
        return Rejection(LimitException(BLOCKED, 403))

    plan = None
    if batch is None:
        method = context.django_request.method
        plan = cached_plans[limits, method] or prepare_plan(limits, method)
        if not plan.is_static or client.is_undeclared_proxy:
            return None if plan.is_empty else await enforce_dynamic_plan(executor, context, plan)
        batch = engine.batches[plan, client.key] or prepare_static_batch(engine, plan, client.key)

    decision = await engine.acquire_permits(operation, batch)
    result = record_decision(operation, context, decision, False)
    if not decision.is_acquired:
        return await report_if_rejected(executor, context, decision, result)
    if plan is not None and plan.has_groups:
        retain_for_settlement(context, decision)
    return None


async def _record_exempt_request(
    executor: Executor, context: RateLimitContext, limits: tuple[Limit, ...]
) -> Rejection | None:
    """Count an exempt client in the limits that have store="database", which may be billed."""
    if not context.runtime.engine.is_enabled:
        return None
    method = context.django_request.method
    plan = (cached_plans[limits, method] or prepare_plan(limits, method)).exempt_plan
    return await enforce_dynamic_plan(executor, context, plan) if plan else None


async def _refresh_controls(operation: Operation, context: RateLimitContext) -> Operation:
    """Refresh the controls, and resolve the client again. Return the operation for later calls."""
    runtime = context.runtime
    next_operation = await runtime.engine.refresh_controls(operation)
    if next_operation is None:
        context.failure_started_at = operation.started_at
    context.fresh_range_ms = runtime.engine.fresh_range_ms
    context.client = runtime.clients.resolve_request(context.django_request, context.num_proxies)
    return next_operation or operation
