"""The throttle classes. They keep DRF's settings and hooks, and count in the limiter's store."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

from rest_framework import throttling
from rest_framework.request import Request
from rest_framework.settings import api_settings

from django_ratelimiter import conf
from django_ratelimiter.compat import get_django_request
from django_ratelimiter.contrib.drf.adapter import KeyedLimits, decide_throttle
from django_ratelimiter.contrib.drf.keys import (
    KEY_FORMAT,
    ThrottleKeyTemplate,
    format_key,
    format_legacy_key,
)
from django_ratelimiter.contrib.drf.plans import register_built_in_throttles
from django_ratelimiter.core.keys import normalize_key
from django_ratelimiter.core.rates import Rate, parse_rates
from django_ratelimiter.core.types import (
    Algorithm,
    CounterStatus,
    Decision,
    ceil_seconds,
    get_strictest_status,
)
from django_ratelimiter.http.adapters.drf import APIView, abort_dispatch
from django_ratelimiter.http.context import create_standalone_context
from django_ratelimiter.http.rejections import Rejection
from django_ratelimiter.keys.clients import report_undeclared_proxy
from django_ratelimiter.keys.templates import IP_PLACEHOLDER, USER_PLACEHOLDER, KeyTemplate
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.options import parse_options


class SimpleRateThrottle(throttling.SimpleRateThrottle):
    """The base class for a throttle with a custom `get_cache_key`.

    Attributes:
        algorithm: The algorithm of this throttle; by default, that of the settings.
    """

    algorithm: str | None = None
    cache_format = KEY_FORMAT
    num_requests: int
    duration: float
    _rate_text: str | None = None  # what `parse_rate` last parsed
    _identity: tuple[str, bool] | None = None  # the last `ident`, and whether it is a user's
    _keyed_limits: KeyedLimits | None = None
    _decision: Decision | None = None  # None if it did not apply, or if a subclass decides itself

    def parse_rate(self, rate: str | Sequence[str] | None) -> tuple[Any, Any]:
        """Return the limit and the seconds of the first rate in `rate`. All of them apply.

        Raises:
            ImproperlyConfigured: `rate` is invalid.
        """
        if rate is None:
            return None, None
        rate_text = self._rate_text = rate if isinstance(rate, str) else _join_rates(rate)
        return _parse_first_rate(rate_text or (tuple(rate) if isinstance(rate, list) else rate))

    def get_ident(self, request: Request) -> str:
        """Return the client's IP address, according to `trusted_proxies` or `NUM_PROXIES`."""
        runtime, num_proxies = conf.get_runtime(), api_settings.NUM_PROXIES
        client = runtime.clients.resolve_request(get_django_request(request), num_proxies)
        if client.is_undeclared_proxy and runtime.engine.is_enabled:
            context = create_standalone_context(runtime, request, num_proxies)
            abort_dispatch(context, Rejection(report_undeclared_proxy(client)))
        return client.key

    def allow_request(self, request: Request, view: APIView) -> bool:
        """Count `request`, and return True if this throttle allows it."""
        decision = self._decision = decide_throttle(self, request, view)
        self.now = self.timer()
        self.__dict__.pop("history", None)
        if decision is None:
            return True
        if decision.is_acquired or not self._get_retry_after_ms():
            return self.throttle_success()
        return self.throttle_failure()

    def throttle_success(self) -> bool:
        """Return True. DRF's own version runs only for a subclass that keeps its own `history`."""
        return True if self._decision else super().throttle_success()

    def wait(self) -> float | None:
        """Return the seconds until this throttle allows a request."""
        return ceil_seconds(self._get_retry_after_ms()) if self._decision else super().wait()

    @cached_property
    def history(self) -> list[float]:  # type: ignore[override]
        """One timestamp for each counted hit. The last expires when more capacity is available."""
        if not (statuses := self._get_statuses()):
            return []
        return [self.now + statuses[0].reset_after_ms / 1000 - self.duration] * statuses[0].used

    @classmethod
    def get_declared_limits(cls, view_scope: object) -> Iterator[Limit]:
        """Yield the limits that operators see, with the keys of the built-in `get_cache_key`."""
        scope = view_scope if isinstance(view_scope, str) else cls.scope
        if not isinstance(scope, str) or cls.parse_rate is not SimpleRateThrottle.parse_rate:
            return  # the rate is known only during a request
        rates_by_scope = cls.THROTTLE_RATES if isinstance(cls.THROTTLE_RATES, dict) else {}
        rate = getattr(cls, "rate", None) or rates_by_scope.get(scope)
        if rate_text := rate if isinstance(rate, str) else _join_rates(rate):
            is_anonymous = issubclass(cls, throttling.AnonRateThrottle)
            for placeholder in (
                [IP_PLACEHOLDER] if is_anonymous else [USER_PLACEHOLDER, IP_PLACEHOLDER]
            ):
                template = _get_template(cls.cache_format, scope, placeholder)
                first_rate = _parse_first_rate(rate_text)
                yield from _build_limits(scope, template, cls.algorithm, rate_text, *first_rate)

    def supports_batching(self) -> bool:
        """Return False if a subclass overrides `allow_request`, which must then run first."""
        return type(self).allow_request is SimpleRateThrottle.allow_request

    def prepare_for_batch(self, view: APIView) -> None:
        """Do what `allow_request` does before it counts."""

    def build_keyed_limits(self, request: Request, view: APIView) -> KeyedLimits | None:
        """Return what this throttle counts for `request`, or None if it does not apply."""
        key = self.key = None if self.rate is None else self.get_cache_key(request, view)
        if key is None:
            self._keyed_limits = None
        else:
            limits = _build_limits(
                self.scope, "*", self.algorithm, self._rate_text, self.num_requests, self.duration
            )
            self._keyed_limits = (
                normalize_key(str(key), conf.get_runtime().engine.namespace),
                limits,
            )
        return self._keyed_limits

    def get_legacy_key(self) -> str:
        """Return the key that release 2.0.0 used beside DRF 3.18.4, in place of `self.key`."""
        if self._identity is None:
            return str(self.key)
        arguments = self.cache_format, self.scope, *self._identity
        # A subclass may have added text around the key that `_build_key` returned.
        return str(self.key).replace(format_key(*arguments), format_legacy_key(*arguments))

    def _build_key(self, request: Request) -> str:
        user = request.user
        is_user = bool(user and user.is_authenticated)
        ident = str(user.pk if is_user else self.get_ident(request))
        self._identity = ident, is_user
        return format_key(self.cache_format, self.scope, ident, is_user)

    def _get_statuses(self) -> list[CounterStatus]:
        """Return this throttle's statuses from the decision, which covers the view's others too."""
        if self._decision is None or self._keyed_limits is None:
            return []
        key, limits = self._keyed_limits
        default_algorithm = conf.get_runtime().engine.default_algorithm
        names = [spec.name for limit in limits for spec in limit.get_specs(default_algorithm)]
        statuses_by_name = {
            status.permit_request.spec.name: status
            for status in self._decision.statuses
            if status.permit_request.key == key
        }
        return [statuses_by_name[name] for name in names]

    def _get_retry_after_ms(self) -> int:
        return get_strictest_status(self._get_statuses()).retry_after_ms


class AnonRateThrottle(throttling.AnonRateThrottle, SimpleRateThrottle):
    """Limits anonymous clients by IP address."""

    scope = "anon"

    def get_cache_key(self, request: Request, view: APIView) -> str | None:
        """Return the key of the client's IP address, or None for an authenticated `request`."""
        user = request.user
        return None if user and user.is_authenticated else self._build_key(request)


class UserRateThrottle(throttling.UserRateThrottle, SimpleRateThrottle):
    """Limits each user, and anonymous clients by IP address."""

    scope = "user"

    def get_cache_key(self, request: Request, view: APIView) -> str | None:
        """Return the key of the user of `request`, or of an anonymous client's IP address."""
        return self._build_key(request)


class ScopedRateThrottle(throttling.ScopedRateThrottle, SimpleRateThrottle):
    """Limits each client at the rate of the view's `throttle_scope`."""

    def get_cache_key(self, request: Request, view: APIView) -> str | None:
        """Return the key of the user of `request`, or of an anonymous client's IP address."""
        return self._build_key(request)

    def supports_batching(self) -> bool:
        return type(self).allow_request is ScopedRateThrottle.allow_request

    def prepare_for_batch(self, view: APIView) -> None:
        self.scope = getattr(view, self.scope_attr, None)
        self.rate = self.get_rate() if self.scope else None
        self.num_requests, self.duration = self.parse_rate(self.rate)


register_built_in_throttles(AnonRateThrottle, UserRateThrottle, ScopedRateThrottle)

_get_template = lru_cache(maxsize=1024)(ThrottleKeyTemplate)


def _join_rates(rates: object) -> str | None:
    """Return a list of rate strings as one string, or None for any other value."""
    if isinstance(rates, list | tuple) and all(isinstance(rate, str) for rate in rates):
        return ";".join(rates)
    return None


@lru_cache(maxsize=1024)
def _parse_first_rate(rates: object) -> tuple[int, float]:
    limit, period = parse_rates(rates)[0]
    return limit, period.duration_ms / 1000


@lru_cache(maxsize=4096)
def _build_limits(
    scope: object,
    key: str | KeyTemplate,
    algorithm: str | None,
    rate_text: str | None,
    num_requests: int,
    duration: float,
) -> tuple[Limit, ...]:
    """Return one limit for each rate. A subclass may have changed the first rate's two numbers."""
    rates: list[object] = [(num_requests, duration)]
    if rate_text is not None:
        first_rate, *other_rates = parse_rates(rate_text)
        if duration == first_rate.period.duration_ms / 1000:  # seconds cannot express a month
            rates = [Rate(num_requests, first_rate.period)]
        rates += other_rates
    group = f"drf:{scope}"
    options = {"key": key, "group": group, "algorithm": algorithm}
    return tuple(
        Limit(parse_options({"rate": rate, **options}, Algorithm.FIXED), group, group)
        for rate in rates
    )
