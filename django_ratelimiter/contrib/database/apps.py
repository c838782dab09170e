from django.apps import AppConfig
from django.core import checks

from django_ratelimiter.contrib.database.checks import check_shared_file


class RateLimiterDatabaseConfig(AppConfig):
    name = "django_ratelimiter.contrib.database"
    label = "ratelimiter_database"
    verbose_name = "Rate limiter database store"

    def ready(self) -> None:
        checks.register(check_shared_file, checks.Tags.caches)
