"""The objects that `conf` builds from the settings."""

from dataclasses import dataclass

from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.engine.reporting import RejectionReporter
from django_ratelimiter.engine.thresholds import ThresholdNotifier
from django_ratelimiter.keys.clients import ClientResolver
from django_ratelimiter.policy.logins import LoginLimits
from django_ratelimiter.policy.rules import RuleIndex


@dataclass(frozen=True, slots=True)
class Runtime:
    engine: Engine
    reporter: RejectionReporter
    thresholds: ThresholdNotifier
    clients: ClientResolver
    rules: RuleIndex
    login_limits: LoginLimits
    header_style: str | None  # an item of `HEADER_STYLES`; None for no quota headers
    rejection_errors: tuple[type[Exception], ...]  # `LimitException` and the configured class
    cache_alias: str | None  # the alias that the store was built from, if any
