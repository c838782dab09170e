"""What a set of limits requires of a request, derived once for each HTTP method."""

from dataclasses import dataclass, replace
from itertools import chain

from django_ratelimiter.core.caching import GenerationalCache
from django_ratelimiter.policy.limits import Limit

_MAX_CACHED_METHOD_LENGTH = 32  # a client chooses the method


@dataclass(frozen=True, slots=True, eq=False)
class EnforcementPlan:
    """The limits that apply to one HTTP method, in the order of their evaluation."""

    ip_limits: tuple[Limit, ...]  # blocking, and keyed by the IP address alone
    keyed_limits: tuple[Limit, ...]  # blocking, with any other key
    dry_runs: tuple[tuple[Limit, ...], ...]  # counted, but not enforced; one batch for each item
    is_empty: bool
    is_static: bool  # the IP address determines its requests, and nothing runs after the view
    has_groups: bool  # `settle` may need its decisions
    has_leases: bool
    has_thresholds: bool
    needs_completion: bool  # it has leases or a `final_cost`, which wait for the end of the work
    exempt_plan: EnforcementPlan | None = None  # records an exempt client in the database's limits


#: By the arguments of `prepare_plan`.
cached_plans = GenerationalCache[tuple[tuple[Limit, ...], str], EnforcementPlan](8192)


def prepare_plan(limits: tuple[Limit, ...], method: str) -> EnforcementPlan:
    """Build and cache the plan for the `limits` that cover `method`."""
    applicable = [
        limit for limit in limits if not limit.options.methods or method in limit.options.methods
    ]
    blocking = [limit for limit in applicable if limit.options.block]
    plan = _build_plan(blocking, [(limit,) for limit in applicable if not limit.options.block])
    if recorded := [limit for limit in applicable if limit.options.store is not None]:
        plan = replace(plan, exempt_plan=_build_plan([], [tuple(recorded)]))
    is_cacheable = len(str(method)) <= _MAX_CACHED_METHOD_LENGTH
    return cached_plans.add_entry((limits, method), plan) if is_cacheable else plan


def _build_plan(blocking: list[Limit], dry_runs: list[tuple[Limit, ...]]) -> EnforcementPlan:
    limits = [*blocking, *chain(*dry_runs)]
    has_leases = any(limit.options.concurrent is not None for limit in limits)
    return EnforcementPlan(
        ip_limits=tuple(limit for limit in blocking if limit.is_ip_only),
        keyed_limits=tuple(limit for limit in blocking if not limit.is_ip_only),
        dry_runs=tuple(dry_runs),
        is_empty=not limits,
        is_static=bool(blocking) and not dry_runs and all(map(_is_static, blocking)),
        has_groups=any(limit.options.group for limit in limits),
        has_leases=has_leases,
        has_thresholds=any(limit.options.thresholds for limit in limits),
        needs_completion=has_leases or any(limit.options.final_cost for limit in limits),
    )


def _is_static(limit: Limit) -> bool:
    options = limit.options
    runs_after_view = (
        limit.has_response_conditions or options.final_cost or options.concurrent is not None
    )
    has_callback = options.requires_authentication  # for an IP-only key, only callbacks do
    return limit.is_ip_only and not (runs_after_view or has_callback or options.thresholds)
