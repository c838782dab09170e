"""Acquires the permits of all throttles of a view in one round trip."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from django.http import HttpResponseBase
from rest_framework.request import Request
from rest_framework.settings import api_settings

from django_ratelimiter import conf
from django_ratelimiter.contrib.drf.plans import calls_every_throttle, get_static_plan
from django_ratelimiter.core.keys import normalize_key
from django_ratelimiter.core.types import Decision, DecisionSource, PreparedBatch
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.engine.key_migration import migrate_counter
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.http import finalization
from django_ratelimiter.http.adapters.drf import APIView, abort_dispatch, get_drf_view
from django_ratelimiter.http.context import (
    RateLimitContext,
    create_standalone_context,
    get_request_state,
)
from django_ratelimiter.http.enforcement import enforce_limits
from django_ratelimiter.http.permits import PermitRequests, build_requests, merge_requests
from django_ratelimiter.http.rejections import Rejection, get_rejection
from django_ratelimiter.policy.limits import Limit

#: What one throttle counts for one request: its hashed key, and one limit for each of its rates.
type KeyedLimits = tuple[str, tuple[Limit, ...]]


class Throttle(Protocol):
    def supports_batching(self) -> bool: ...
    def prepare_for_batch(self, view: APIView) -> None: ...
    def build_keyed_limits(self, request: Request, view: APIView) -> KeyedLimits | None: ...
    def get_legacy_key(self) -> str: ...


class ThrottleEvaluation(NamedTuple):
    """One throttle of a view, evaluated ahead of DRF's call of it."""

    cls: type
    is_batched: bool  # otherwise it acquires by itself, when DRF calls it
    is_applicable: bool = False  # it has a key for the request
    attributes: Mapping[str, object] = {}  # set by the evaluation; the throttle's hooks read them


class PreparedThrottles(NamedTuple):
    batch: PreparedBatch | None  # None if no throttle applies, or the client is allowlisted
    evaluations: Sequence[ThrottleEvaluation]  # in the order of DRF's calls


def decide_throttle(throttle: Throttle, request: Request, view: APIView) -> Decision | None:
    """Return the decision that covers `throttle`, or None if it does not apply to `request`."""
    adapter: ThrottleAdapter | None = getattr(view, "_ratelimit_throttles", None)
    if adapter is None and view is not None and view is get_drf_view(request):
        adapter = view._ratelimit_throttles = ThrottleAdapter(request, view)
    if adapter is not None and adapter.context.request is request:
        if not adapter.has_acquired:
            adapter.acquire_for_view(throttle)
        for evaluation in adapter.pending_evaluations:
            if evaluation.cls is type(throttle):
                adapter.pending_evaluations.remove(evaluation)
                if not evaluation.is_batched:
                    return adapter.acquire_for_throttle(throttle)
                throttle.__dict__.update(evaluation.attributes)
                return adapter.batch_decision if evaluation.is_applicable else None
    # Other code is calling the throttle, perhaps once for each item of a batch. Each call counts.
    if (keyed_limits := throttle.build_keyed_limits(request, view)) is None:
        return None
    context = create_standalone_context(conf.get_runtime(), request, api_settings.NUM_PROXIES)
    batch, _ = _get_batch(context, {keyed_limits: throttle})
    decision, _ = _acquire_permits(context, batch)
    finalization.publish_decisions(context)
    return decision


class ThrottleAdapter:
    """Holds the context of one view's throttles, until DRF finalizes the response.

    DRF calls each throttle in turn. The first call acquires for all of them, by evaluating fresh
    instances of the later ones. Each call then only collects its part of the decision.
    """

    __slots__ = (
        "_enclosing_context",
        "_finalize_drf_response",
        "_rejection",
        "_request_state",
        "_view",
        "batch_decision",
        "context",
        "has_acquired",
        "pending_evaluations",
    )
    pending_evaluations: list[ThrottleEvaluation]  # of the throttles that DRF has yet to call
    batch_decision: Decision | None

    def __init__(self, request: Request, view: APIView) -> None:
        context = RateLimitContext(conf.get_runtime(), request, {}, api_settings.NUM_PROXIES)
        self.context, self._view = context, view
        self.has_acquired, self.pending_evaluations = False, []
        state = self._request_state = get_request_state(context.django_request)
        self._enclosing_context, state.throttle_context = state.throttle_context, context
        self._rejection: Rejection | None = None
        self._finalize_drf_response = view.finalize_response
        view.finalize_response = self._finalize_response

    def acquire_for_view(self, first_throttle: Throttle) -> None:
        """Acquire for the view's throttles, unless `first_throttle` is not one of them."""
        batches, cache_key = self.context.runtime.engine.batches, self._build_cache_key()
        prepared = None if cache_key is None else batches[cache_key]
        if prepared is None or not _matches_evaluation(first_throttle, prepared.evaluations[0]):
            is_static = cache_key is not None
            prepared, is_migrated = self._evaluate_throttles(first_throttle, is_static)
            if prepared is None:
                return
            if is_static and is_migrated:
                batches.add_entry(cache_key, prepared)
        self.has_acquired = True
        self.batch_decision, self._rejection = _acquire_permits(self.context, prepared.batch)
        self.pending_evaluations += prepared.evaluations

    def acquire_for_throttle(self, throttle: Throttle) -> Decision | None:
        """Acquire for a `throttle` of the view that is not in the batch."""
        context = self.context
        if (key := throttle.build_keyed_limits(context.request, self._view)) is None:  # type: ignore[arg-type]
            return None
        batch, _ = _get_batch(context, {key: throttle})
        decision, rejection = _acquire_permits(context, batch)
        self._rejection = self._rejection or rejection
        if self._rejection:  # DRF calls every throttle, but a rejection must consume no permits
            run_sync(finalization.refund_permits(SYNC, context))
        return decision

    def _build_cache_key(self) -> Hashable:
        """Return what determines the evaluation of the throttles, or None if that is unknown."""
        plan, context = get_static_plan(self._view), self.context
        if plan is None or context.client.is_allowlisted or context.client.is_undeclared_proxy:
            return None
        user: Any = context.request.user
        if user and user.is_authenticated:
            return plan, "user", str(getattr(user, "pk", None))
        return plan, "ip", context.client.key

    def _evaluate_throttles(
        self, first_throttle: Throttle, is_static: bool
    ) -> tuple[PreparedThrottles | None, bool]:
        """Return the view's throttles in one batch, and whether its counters have been migrated.

        Return None for them if other code, such as a permission class, created `first_throttle`.
        """
        view, request = self._view, self.context.request
        declared_throttles = [
            throttle for throttle in view.get_throttles() if hasattr(throttle, "prepare_for_batch")
        ]
        classes = list(map(type, declared_throttles))
        if type(first_throttle) not in classes:
            return None, False
        counterpart = declared_throttles.pop(classes.index(type(first_throttle)))
        if is_static:  # then only other code can make an instance differ from a new one
            counterpart.prepare_for_batch(view)
            if vars(counterpart) != vars(first_throttle):
                return None, False
        can_batch, throttles_by_key, evaluations = calls_every_throttle(view), {}, []
        for throttle in first_throttle, *declared_throttles:
            if throttle is first_throttle or (can_batch and throttle.supports_batching()):
                if throttle is not first_throttle:
                    throttle.prepare_for_batch(view)
                if key := throttle.build_keyed_limits(request, view):  # type: ignore[arg-type]
                    throttles_by_key[key] = throttle
                evaluation = ThrottleEvaluation(type(throttle), True, bool(key), {**vars(throttle)})
            else:
                evaluation = ThrottleEvaluation(type(throttle), is_batched=False)
            evaluations.append(evaluation)
        batch, is_migrated = _get_batch(self.context, throttles_by_key)
        return PreparedThrottles(batch, evaluations), is_migrated

    def _finalize_response(self, *args: Any, **kwargs: Any) -> HttpResponseBase:
        response: HttpResponseBase = self._finalize_drf_response(*args, **kwargs)
        # Deleting the hooks breaks their reference cycles.
        if self._view.__dict__.pop("_ratelimit_throttles", None):
            del self._view.finalize_response
            self._request_state.throttle_context = self._enclosing_context
        if self._rejection and getattr(response, "exception", False):
            self._rejection.attach_to_response(response)
        if get_rejection(response):
            return run_sync(finalization.finalize_response(SYNC, self.context, response))
        finalization.publish_decisions(self.context, response)
        return response


def _matches_evaluation(throttle: Throttle, evaluation: ThrottleEvaluation) -> bool:
    """Return True if `throttle` has the class, the scope and the rate that were evaluated."""
    is_same_class = type(throttle) is evaluation.cls
    return is_same_class and vars(throttle).items() <= evaluation.attributes.items()


def _acquire_permits(
    context: RateLimitContext, batch: PreparedBatch | None
) -> tuple[Decision | None, Rejection | None]:
    """Return the decision, which is None for an exempt client, and any rejection by a rate."""
    if batch is None:
        return None, None
    decision_count = len(context.decisions)
    rejection = run_sync(enforce_limits(SYNC, context, (), batch))
    decision = context.decisions[-1] if len(context.decisions) > decision_count else None
    if rejection and (decision is None or _is_denied_by_policy(decision)):
        abort_dispatch(context, rejection)  # a 403 or a 503, for which DRF would send a 429
    return decision, rejection


def _is_denied_by_policy(decision: Decision) -> bool:
    return any(
        status.source is DecisionSource.POLICY and status.retry_after_ms
        for status in decision.statuses
    )


def _get_batch(
    context: RateLimitContext, throttles_by_key: Mapping[KeyedLimits, Throttle]
) -> tuple[PreparedBatch | None, bool]:
    """Return the batch of the throttles, and whether its legacy counters have been migrated."""
    if context.client.is_allowlisted or not throttles_by_key:
        return None, True
    engine, cache_key = context.runtime.engine, tuple(throttles_by_key)
    if batch := engine.batches[cache_key]:
        return batch, True
    batch, is_migrated = _build_batch(engine, throttles_by_key)
    if is_migrated:
        engine.batches.add_entry(cache_key, batch)
    return batch, is_migrated


def _build_batch(
    engine: Engine, throttles_by_key: Mapping[KeyedLimits, Throttle]
) -> tuple[PreparedBatch, bool]:
    requests: PermitRequests = ()
    is_migrated = True
    for (key, limits), throttle in throttles_by_key.items():
        legacy_key = normalize_key(throttle.get_legacy_key(), engine.namespace)
        for limit in limits:
            specs = limit.get_specs(engine.default_algorithm)
            (request,) = build_requests(limit, key, specs, 1, None)
            requests += (request,)
            operation = engine.start_operation(SYNC)
            is_migrated = is_migrated and run_sync(
                migrate_counter(engine, operation, request, legacy_key)
            )
    return PreparedBatch(merge_requests(requests, engine.on_outage)), is_migrated
