"""Enforces the limits that need more of a request than its IP address."""

from collections.abc import Sequence

from django_ratelimiter.core.types import Decision
from django_ratelimiter.engine.cancellation import ThreadTracker
from django_ratelimiter.engine.key_index import index_key, is_exhausted
from django_ratelimiter.exceptions import LimitException
from django_ratelimiter.executors import ASYNC, Executor, Operation
from django_ratelimiter.http.context import RateLimitContext, ResolvedLimit
from django_ratelimiter.http.decisions import (
    record_decision,
    report_if_rejected,
    retain_for_settlement,
    start_operation,
)
from django_ratelimiter.http.permits import PermitBuilder, PermitRequests, merge_requests
from django_ratelimiter.http.rejections import Rejection
from django_ratelimiter.keys.bodies import BodyParseError, InvalidRequestError
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.plans import EnforcementPlan


async def enforce_dynamic_plan(
    executor: Executor, context: RateLimitContext, plan: EnforcementPlan
) -> Rejection | None:
    """Enforce the blocking limits of `plan`, all or nothing. If they allow, count its dry runs."""
    builder = PermitBuilder(
        context.runtime.engine,
        context.client,
        context.request,
        context.route_kwargs,
        context.login_values,
    )
    if plan.needs_completion:
        context.needs_completion = context.needs_finalization = True
    try:
        rejection = await _enforce_blocking_limits(executor, context, plan, builder)
        for limits in plan.dry_runs:
            rejection = rejection or await _evaluate_dry_run(
                executor, context, plan, builder, limits
            )
    except LimitException as error:  # from a callback
        return Rejection.from_error(error)
    except Exception:
        # The view's own @sensitive_post_parameters has not run, so an error report would show all.
        context.django_request.sensitive_post_parameters = "__ALL__"
        raise
    if plan.needs_completion and executor is ASYNC and not (rejection or context.thread_tracker):
        context.thread_tracker = ThreadTracker()
    return rejection


async def _enforce_blocking_limits(
    executor: Executor, context: RateLimitContext, plan: EnforcementPlan, builder: PermitBuilder
) -> Rejection | None:
    ip_limits = [await builder.resolve_limit(executor, limit) for limit in plan.ip_limits]
    if any(map(builder.reads_large_body, sum(plan.dry_runs, plan.keyed_limits))):
        # Acquire the per-IP permits before parsing a large body, and never refund them.
        if rejection := await _acquire_permits(executor, context, plan, ip_limits):
            return rejection
        ip_limits, context.has_read_large_body = [], True
    keyed_limits = []
    for limit in plan.keyed_limits:
        try:
            resolved = await builder.resolve_limit(executor, limit)
            if limit.options.reset_if:
                resolved = await builder.add_raw_value_requests(executor, resolved)
            keyed_limits.append(resolved)
        except InvalidRequestError as error:
            # An invalid request counts by IP address. Without such a limit, it counts in this one.
            if not (context.decisions or any(other.requests for other in ip_limits)):
                ip_limits = [await builder.resolve_limit(executor, limit, ignore_key=True)]
            rejection = await _acquire_permits(executor, context, plan, ip_limits)
            return rejection or Rejection(error.public_error)
    return await _acquire_permits(executor, context, plan, ip_limits + keyed_limits)


async def _evaluate_dry_run(
    executor: Executor,
    context: RateLimitContext,
    plan: EnforcementPlan,
    builder: PermitBuilder,
    limits: Sequence[Limit],
) -> Rejection | None:
    """Count `limits` without enforcing them. Only a parse error that DRF raised once rejects."""
    resolved_limits = []
    for limit in limits:
        try:
            resolved_limits.append(await builder.resolve_limit(executor, limit))
        except BodyParseError as error:
            return Rejection(error.public_error)
        except InvalidRequestError:
            resolved_limits.append(await builder.resolve_limit(executor, limit, ignore_key=True))
    await _acquire_permits(executor, context, plan, resolved_limits, is_dry_run=True)
    return None


async def _acquire_permits(
    executor: Executor,
    context: RateLimitContext,
    plan: EnforcementPlan,
    resolved_limits: Sequence[ResolvedLimit],
    is_dry_run: bool = False,
) -> Rejection | None:
    """Acquire the requests of `resolved_limits` as one batch."""
    if not (requests := _collect_requests(context, resolved_limits, is_dry_run)):
        return None
    engine, operation = context.runtime.engine, start_operation(executor, context)
    requests = merge_requests(requests, engine.on_outage)
    if plan.has_leases:
        decision = await engine.acquire_leases(operation, requests)
    else:
        acquisition = engine.acquire_permits(operation, engine.prepare_batch(requests))
        if plan.needs_completion:  # otherwise a disconnect would leave the estimate unsettled
            acquisition = engine.refund_on_cancellation(operation, acquisition)
        decision = await acquisition
    result = record_decision(operation, context, decision, is_dry_run)
    for resolved in resolved_limits:
        if len(resolved.key_values) > 1:  # a key with one value is found without the index
            await _index_if_exhausted(operation, context, decision, resolved)
    if plan.has_thresholds:
        await context.runtime.thresholds.report_decision(operation, decision, context.request)
    if not decision.is_acquired:
        return await report_if_rejected(executor, context, decision, result)
    if plan.has_groups:
        retain_for_settlement(context, decision)
    return None


def _collect_requests(
    context: RateLimitContext, resolved_limits: Sequence[ResolvedLimit], is_dry_run: bool
) -> PermitRequests:
    """Return the requests to acquire, and register the limits that act after the view."""
    requests: PermitRequests = ()
    for resolved in resolved_limits:
        requests += resolved.requests
        if resolved.requests and resolved.limit.has_response_conditions:
            context.conditional_limits += (resolved,)
            context.needs_finalization = True
        if resolved.limit.options.final_cost:
            context.final_cost_limits += (resolved,)
    if not is_dry_run:
        return requests
    # A counter that a dry run shares with an earlier limit has already been incremented.
    decisions = context.decisions + context.dry_run_decisions
    counted = {request.counter_id for decision in decisions for request in decision.batch.requests}
    return tuple(request for request in requests if request.counter_id not in counted)


async def _index_if_exhausted(
    operation: Operation, context: RateLimitContext, decision: Decision, resolved: ResolvedLimit
) -> None:
    exhausted_statuses = [
        status
        for status in decision.statuses
        if status.permit_request.owner is resolved.limit
        and status.permit_request.key == resolved.requests[0].key
        and is_exhausted(status)
    ]
    if exhausted_statuses:
        status = max(
            exhausted_statuses, key=lambda status: status.retry_after_ms or status.reset_after_ms
        )
        template_text = resolved.limit.options.key_label
        await index_key(
            context.runtime.engine, operation, status, template_text, resolved.key_values
        )
