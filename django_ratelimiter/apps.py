from django.apps import AppConfig
from django.core import checks
from django.core.signals import setting_changed

from django_ratelimiter import conf
from django_ratelimiter.checks import (
    check_deployment,
    check_limits,
    check_store,
    validate_middleware,
)


class RateLimiterConfig(AppConfig):
    name = "django_ratelimiter"
    verbose_name = "Rate limiter"

    def ready(self) -> None:
        # Production servers run no system checks, so errors that would disable a limit raise here.
        validate_middleware(conf.get_runtime())
        setting_changed.connect(conf.reset_runtime)
        checks.register(check_store, checks.Tags.caches)
        checks.register(check_limits, checks.Tags.urls)
        checks.register(check_deployment, checks.Tags.security, deploy=True)
