"""The state of a request. Nothing in this module performs I/O."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.dispatch import Signal
from django.http import HttpRequest

from django_ratelimiter.compat import get_django_request
from django_ratelimiter.core.types import Decision, PermitRequest
from django_ratelimiter.engine.cancellation import ThreadTracker
from django_ratelimiter.http.rejections import Rejection
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.http.user_observer import UserObserver
from django_ratelimiter.keys.clients import EXEMPT_CLIENT
from django_ratelimiter.policy.limits import Limit

#: The context of the innermost limited call. It is not an attribute of the request, which
#: concurrent calls and copies of the request would share.
current_context = ContextVar["RateLimitContext | None"]("ratelimit_context", default=None)

_STATE_ATTRIBUTE = "_ratelimit_state"


class ResolvedLimit(NamedTuple):
    """A limit, and its permit requests for one HTTP request."""

    limit: Limit
    requests: tuple[PermitRequest[Limit], ...]
    key_values: Sequence[str]  # the values in its key; none if the key is only an IP address


class RateLimitContext:
    """The state of one limited call: of the middleware, a stack of decorators, or the throttles.

    Nested calls on one request form a chain through `parent`. The root writes the quota headers.

    Args:
        request: What callbacks receive. On a DRF handler this is DRF's request.
        route_kwargs: The view's keyword arguments, used if the request has no `resolver_match`.
        num_proxies: The number of proxies to trust if the settings declare none.
    """

    parent: RateLimitContext | None
    request_state: RequestState | None
    ancestor_decisions: tuple[Decision, ...]  # the blocking decisions of all ancestors
    decisions: tuple[Decision, ...]  # of its own blocking limits
    child_decisions: tuple[Decision, ...]  # from inside the view, for the headers
    failure_started_at: float | None  # of a failed store call, whose timeout others share
    needs_finalization: bool  # if False, an allowed call ends by publishing its decisions

    # Most calls never set these, so their initial values are class attributes.
    dry_run_decisions: tuple[Decision, ...] = ()  # of its own limits with `block=False`
    conditional_limits: tuple[ResolvedLimit, ...] = ()  # with `count_if` or `reset_if`
    final_cost_limits: tuple[ResolvedLimit, ...] = ()
    deferred_limits: tuple[Limit, ...] = ()  # these wait for URL resolution or for authentication
    needs_completion = False  # it has leases or a `final_cost`
    thread_tracker: ThreadTracker | None = None  # while an async call `needs_completion`
    has_read_large_body = False  # a later rejection then refunds nothing
    drf_view: object = None  # its exception handler renders DRF's exceptions
    login_values: Mapping[str, str] | None = None  # of the keys of a password check
    view_error: Exception | None = None  # raised by the view, and converted to a response by Django

    def __init__(
        self,
        runtime: Runtime,
        request: HttpRequest,
        route_kwargs: Mapping[str, object],
        num_proxies: int | None = None,
    ) -> None:
        django_request: Any = (
            request if isinstance(request, HttpRequest) else get_django_request(request)
        )
        self.runtime, self.request, self.django_request = runtime, request, django_request
        self.route_kwargs, self.num_proxies = route_kwargs, num_proxies
        engine = runtime.engine
        self.fresh_range_ms = engine.fresh_range_ms  # of the controls that `client` reflects
        if engine.is_enabled:
            self.client = runtime.clients.resolve_request(django_request, num_proxies)
        else:
            self.client = EXEMPT_CLIENT
        self.decisions = self.ancestor_decisions = self.child_decisions = ()
        self.parent = self.failure_started_at = None
        self.needs_finalization = False
        state = self.request_state = getattr(django_request, _STATE_ATTRIBUTE, None)
        parent = current_context.get()
        if state is not None and state.throttle_context and state.throttle_context.parent is parent:
            parent = state.throttle_context  # the throttles enclose the handler, but do not call it
        if parent is not None and parent.django_request is django_request:
            self.parent, self.failure_started_at = parent, parent.failure_started_at
            self.ancestor_decisions = parent.ancestor_decisions + parent.decisions
            self.has_read_large_body = parent.has_read_large_body
        elif state is None or not state.has_standalone_result:
            django_request.ratelimit, django_request.limited = None, False

    def get_acquired_decisions(self) -> list[Decision]:
        decisions = self.decisions + self.dry_run_decisions
        return [decision for decision in decisions if decision.is_acquired]


@dataclass(slots=True)
class OperationContext:
    """One call of a Ninja operation that has limits on its handler."""

    limits: Sequence[Limit]
    #: The contexts that await the response, innermost first, each with any rejection that it saw.
    pending: list[tuple[RateLimitContext, Rejection | None]] = field(default_factory=list)


@dataclass(slots=True)
class LoginAttempt:
    """One password check."""

    identifiers: Sequence[str]  # of the account, as they were submitted
    contexts: list[RateLimitContext] = field(default_factory=list)  # one for each identifier
    initial_user: object = None  # whom the request had authenticated before this check
    user_observer: UserObserver = field(default_factory=UserObserver)
    rejection: Rejection | None = None
    error: Exception | None = None  # which the limiter raised
    has_failed: bool = False
    logged_in_user: Any = None

    @property
    def has_device_cookie(self) -> bool:
        return any("device" in (context.login_values or ()) for context in self.contexts)


class RequestState:
    """What must outlive one limited call, or be found without one. It is created on demand."""

    rules_context: RateLimitContext | None = None  # the middleware's, for its hooks
    throttle_context: RateLimitContext | None = None  # until DRF finalizes the response
    ninja_operation: OperationContext | None = None
    grouped_decisions: tuple[Decision, ...] = ()  # for `settle`, which may follow the response
    login_attempts: tuple[LoginAttempt, ...] = ()
    login_signals: frozenset[Signal] = frozenset()
    has_standalone_result = False  # later root contexts then preserve `request.ratelimit`


def create_standalone_context(
    runtime: Runtime, request: HttpRequest, num_proxies: int | None = None
) -> RateLimitContext:
    """Return the context of a call that wraps no view, such as `check()`, whose result remains."""
    context = RateLimitContext(runtime, request, {}, num_proxies)
    if context.parent is None:
        get_request_state(context.django_request).has_standalone_result = True
    return context


def get_request_state(django_request: HttpRequest) -> RequestState:
    """Return the state of `django_request`, creating it if necessary."""
    state: RequestState | None = getattr(django_request, _STATE_ATTRIBUTE, None)
    if state is None:
        setattr(django_request, _STATE_ATTRIBUTE, state := RequestState())
    return state
