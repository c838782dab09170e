"""What a limit with a `group` can do without decorating a view."""

from collections.abc import Sequence

from django.http import HttpRequest

from django_ratelimiter.compat import get_django_request
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.rates import validate_integer
from django_ratelimiter.core.receipts import create_receipt
from django_ratelimiter.core.result import Result
from django_ratelimiter.core.types import CounterStatus, Decision, PreparedBatch
from django_ratelimiter.engine.adjustments import StatusFilter
from django_ratelimiter.engine.leases import is_rate_permit
from django_ratelimiter.executors import Executor
from django_ratelimiter.http.context import create_standalone_context, get_request_state
from django_ratelimiter.http.enforcement import enforce_limits
from django_ratelimiter.http.finalization import publish_decisions
from django_ratelimiter.http.permits import PermitBuilder
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.policy.limits import Limit


async def read_usage(
    executor: Executor, runtime: Runtime, limit: Limit, request: HttpRequest
) -> list[Result]:
    """Return one result for each counter of `limit`, without counting."""
    client = runtime.clients.resolve_request(request)
    builder = PermitBuilder(runtime.engine, client, request, {})
    resolved = await builder.resolve_limit(executor, limit, cost=1)
    if not resolved.requests:
        return []
    operation, batch = runtime.engine.start_operation(executor), PreparedBatch(resolved.requests)
    decision = await runtime.engine.peek_permits(operation, batch)
    return [
        Result([Decision(batch, [status], False, operation.now_ms, {}, decision.is_degraded)])
        for status in decision.statuses
    ]


async def check_limit(
    executor: Executor, runtime: Runtime, limit: Limit, request: HttpRequest
) -> Result | None:
    """Enforce `limit` by raising its error. Return None if it does not apply to `request`."""
    options = limit.options
    if options.concurrent is not None or options.final_cost or limit.has_response_conditions:
        raise ConfigurationError(
            f"check() never sees the response, which {limit.name!r} needs for concurrent, "
            "final_cost, count_if or reset_if. Put it on the view, or use limiter.slot() or "
            "settle()."
        )
    context = create_standalone_context(runtime, request)
    rejection = await enforce_limits(executor, context, (limit,))
    publish_decisions(context)
    if rejection:
        rejection.raise_without_refund()
    decisions = context.decisions + context.dry_run_decisions
    return Result(decisions) if decisions else None


async def settle_limit(
    executor: Executor, runtime: Runtime, limit: Limit, request: HttpRequest, cost: int
) -> bool:
    """Settle the last unsettled hit of `limit` in `request`. Return False if there is none."""
    validate_integer("cost", cost, minimum=0)
    operation, is_own_permit = runtime.engine.start_operation(executor), _build_filter(limit)
    for decision in _list_decisions(request):
        if await runtime.thresholds.settle_permits(
            operation, [decision], cost, is_own_permit, request
        ):
            return True
    return False


def get_receipt(limit: Limit, request: HttpRequest) -> str | None:
    """Return the receipt of the last unsettled hit of `limit` in `request`, or None."""
    is_own_permit = _build_filter(limit)
    receipts = (create_receipt([decision], is_own_permit) for decision in _list_decisions(request))
    return next(filter(None, receipts), None)


async def resolve_hashed_key(
    executor: Executor, runtime: Runtime, limit: Limit, request: HttpRequest
) -> str:
    """Return the hashed key of `limit` for `request`, even if the limit would skip it."""
    client = runtime.clients.resolve_request(request)
    hashed_key, _ = await PermitBuilder(runtime.engine, client, request, {}).resolve_key(
        executor, limit
    )
    return hashed_key


def _list_decisions(request: HttpRequest) -> Sequence[Decision]:
    """Return the decisions of the named limits in `request`, the last one first."""
    return get_request_state(get_django_request(request)).grouped_decisions[::-1]


def _build_filter(limit: Limit) -> StatusFilter:
    def is_own_permit(status: CounterStatus[Limit]) -> bool:
        owner = status.permit_request.owner
        is_same_key = owner.options.key_label == limit.options.key_label
        return owner.group == limit.group and is_same_key and is_rate_permit(status)

    return is_own_permit
