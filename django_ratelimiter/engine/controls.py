"""The controls that this process enforces."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import inf

from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.keys import get_hashed_key
from django_ratelimiter.core.rates import Rate
from django_ratelimiter.core.specs import build_threshold
from django_ratelimiter.core.types import Algorithm, CounterSpec, PermitRequest, PreparedBatch
from django_ratelimiter.engine.control_repository import ControlRepository


class ActiveControls:
    """The controls that have not expired. `on_change` receives them after each change."""

    def __init__(
        self, repository: ControlRepository, on_change: Callable[[Sequence[Control]], None] | None
    ) -> None:
        self.repository, self._on_change = repository, on_change
        self._applied_controls = repository.controls
        #: By group hash, then by hashed key. A change replaces the whole mapping.
        self.overrides: Mapping[str, Mapping[str, Control]] = {}
        self.is_watching = self.has_expired_controls = False
        self.next_expiry_ms: float = inf

    def apply_controls(self, now_ms: int) -> None:
        """Enforce the last fetched controls that have not expired at `now_ms`."""
        # The loop replaces a lock: a thread that has applied older controls then applies the new.
        while (fetched := self.repository.controls) is not self._applied_controls or (
            now_ms >= self.next_expiry_ms
        ):
            controls = [control for control in fetched.values() if control.expires_at_ms > now_ms]
            overrides = defaultdict[str, dict[str, Control]](dict)
            for control in controls:
                if control.kind == "override":
                    controls_by_key = overrides[control.group_hash]
                    other = controls_by_key.get(control.key, control)
                    controls_by_key[control.key] = _merge_overrides(other, control)
            self.overrides = dict(overrides)
            self.is_watching = any(control.kind == "watch" for control in controls)
            self.has_expired_controls = len(controls) < len(fetched)
            if self._on_change:
                self._on_change(controls)
            self.next_expiry_ms = min((control.expires_at_ms for control in controls), default=inf)
            self._applied_controls = fetched

    def get_override_rates(self, group_hash: str, key: str) -> tuple[Rate, ...]:
        """Return the rates that override a limit for the hashed `key`, or for "", all keys."""
        control = self.overrides.get(group_hash, {}).get(key)
        return control.rates if control else ()

    def apply_overrides(self, batch: PreparedBatch) -> PreparedBatch:
        """Return `batch` with overridden limits. It is cached until the overrides change."""
        overrides = self.overrides
        if overrides.keys().isdisjoint(batch.group_hashes):
            return batch
        if batch.overridden is None or batch.overridden[0] is not overrides:
            requests = tuple(_override_request(request, overrides) for request in batch.requests)
            batch.overridden = overrides, batch.copy_with_requests(requests)
        return batch.overridden[1]


def _merge_overrides(first: Control, second: Control) -> Control:
    """Return an override that has the numbers of both."""
    rates = {rate.period: rate for rate in first.rates + second.rates}
    concurrent = first.concurrent if second.concurrent is None else second.concurrent
    return second._replace(rates=tuple(rates.values()), concurrent=concurrent)


def _override_request(
    request: PermitRequest, overrides: Mapping[str, Mapping[str, Control]]
) -> PermitRequest:
    controls_by_key = overrides.get(request.spec.group_hash, {})
    for key in get_hashed_key(request.key), "":  # one key takes precedence over all keys
        if (control := controls_by_key.get(key)) and (
            spec := _override_spec(request.spec, control)
        ):
            return request._replace(spec=spec)
    return request


@lru_cache(maxsize=4096)
def _override_spec(spec: CounterSpec, control: Control) -> CounterSpec | None:
    """Return None if `control` has no limit for the period of `spec`."""
    if spec.algorithm is Algorithm.CONCURRENT:
        limit = control.concurrent
    else:
        limit = next((rate.limit for rate in control.rates if rate.period == spec.period), None)
    if limit is None:
        return None
    has_burst = limit and spec.capacity != spec.limit
    thresholds = tuple(  # under a hard limit, those of a soft limit stay
        build_threshold(threshold.fraction, limit, threshold.is_soft)
        if threshold.is_soft == spec.is_soft
        else threshold
        for threshold in spec.thresholds
    )
    capacity = spec.capacity if has_burst else limit
    return replace(spec, limit=limit, capacity=capacity, thresholds=thresholds)
