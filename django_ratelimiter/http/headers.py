"""Quota headers: IETF draft 10 (`RateLimit`), and the older `X-RateLimit-*`."""

from collections.abc import Sequence
from functools import lru_cache

from django.http import HttpResponseBase

from django_ratelimiter.core.rates import format_period
from django_ratelimiter.core.types import (
    Algorithm,
    CounterSpec,
    CounterStatus,
    Decision,
    DecisionSource,
    ceil_seconds,
    get_strictest_status,
)

HEADER_STYLES = "standard", "legacy", "both"
_STANDARD_NAMES = "RateLimit-Policy", "RateLimit"
_UNREPORTED_SOURCES = DecisionSource.POLICY, DecisionSource.UNLIMITED
_LEGACY_NAMES = "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"


def set_quota_headers(
    response: HttpResponseBase, decisions: Sequence[Decision], style: str | None
) -> None:
    """List the policy of every counter, and report the quota of the most restrictive one."""
    policy_header = None
    if len(decisions) == 1 and not ((decision := decisions[0]).adjustments or decision.is_degraded):
        statuses, policy_header = decision.statuses, decision.batch.policy_header
    if policy_header is None:
        statuses, policy_header = _select_reported_quotas(decisions)
    headers = response.headers
    if not statuses or style is None:
        if hasattr(response, "_has_quota"):  # a cache has replayed another request's headers
            for name in *_STANDARD_NAMES, *_LEGACY_NAMES:
                del headers[name]
        return
    status = get_strictest_status(statuses) if len(statuses) > 1 else statuses[0]
    request, _, _, _, remaining, reset_after_ms, _, _ = status
    if style != "legacy":
        name = _format_policy_name(request.spec)
        headers["RateLimit-Policy"] = policy_header
        headers["RateLimit"] = f"{name};r={remaining};t={(reset_after_ms + 999) // 1000}"
    if style != "standard":
        reset_at = ceil_seconds(decisions[-1].decided_at_ms + reset_after_ms)
        values = request.spec.limit, remaining, reset_at
        for name, value in zip(_LEGACY_NAMES, values, strict=True):
            headers[name] = str(value)
    response._has_quota = True  # type: ignore[attr-defined]


def _select_reported_quotas(decisions: Sequence[Decision]) -> tuple[Sequence[CounterStatus], str]:
    """Return the statuses that the headers report, and the value of `RateLimit-Policy`.

    If that value depends on the batch alone, cache it there.
    """
    statuses = [
        _apply_adjustment(decision, status) if decision.adjustments else status
        for decision in decisions
        for status in decision.statuses
        if _is_reported(status)
    ]
    policy_header = _format_policy_header(
        tuple([status.permit_request.spec for status in statuses])
    )
    if len(decisions) == 1 and _is_always_reported(decisions[0], statuses):
        decisions[0].batch.policy_header = policy_header
    return statuses, policy_header


def _is_always_reported(decision: Decision, statuses: Sequence[CounterStatus]) -> bool:
    if len(statuses) != len(decision.statuses):
        return False
    specs = [status.permit_request.spec for status in statuses]
    return not any(spec.is_soft or spec.algorithm is Algorithm.CONCURRENT for spec in specs)


def _is_reported(status: CounterStatus) -> bool:
    _, spec, _, limit, _ = status.permit_request  # a direct call has no limit
    if status.source in _UNREPORTED_SOURCES or (limit and not limit.options.headers):
        return False
    if spec.is_soft:  # with none remaining, it would tell the client to stop
        return status.remaining > 0
    # A few free leases would always be the most restrictive, and hide the quota.
    return spec.algorithm is not Algorithm.CONCURRENT or status.retry_after_ms > 0


def _apply_adjustment(decision: Decision, status: CounterStatus) -> CounterStatus:
    """Return `status` with any refund, settlement or reset applied to `remaining`."""
    if not (adjustment := decision.adjustments.get(status.permit_request)):
        return status
    remaining = max(status.remaining - adjustment.amount, 0)
    return status._replace(remaining=min(remaining, status.permit_request.spec.capacity))


@lru_cache(maxsize=4096)
def _format_policy_header(specs: tuple[CounterSpec, ...]) -> str:
    return ", ".join(dict.fromkeys(map(_format_policy, specs)))


def _format_policy(spec: CounterSpec) -> str:
    policy = f"{_format_policy_name(spec)};q={spec.limit}"
    if spec.algorithm is Algorithm.CONCURRENT:
        return f'{policy};qu="concurrent-requests"'
    window_seconds, remainder_ms = divmod(spec.period.duration_ms, 1000)
    return policy if remainder_ms else f"{policy};w={window_seconds}"  # `w` must be an integer


@lru_cache(maxsize=4096)
def _format_policy_name(spec: CounterSpec) -> str:
    """A policy is named by its rate, which reveals nothing about the code or the key."""
    if spec.algorithm is Algorithm.CONCURRENT:
        return f'"{spec.limit} at once"'
    return f'"{spec.limit}/{format_period(spec.period)}"'
