"""The settings of the subprocesses in the fault tests. See `build_site_environment`."""

import json
import os

SECRET_KEY = "test"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "tests.fault_site"
INSTALLED_APPS = ["django_ratelimiter"]
MIDDLEWARE = ["django_ratelimiter.middleware.RateLimitMiddleware"]
CACHES = {
    "default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"},
    "limiter": json.loads(os.environ["LIMITER_ALIAS"]),
}
LIMITER = {
    "timeout": float(os.environ["LIMITER_TIMEOUT"]),
    "trusted_proxies": 1,
    "rules": [{"name": "rule", "path": "/rule/", "concurrent": 2, "key": "client:{header.Client}"}],
}
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "loggers": {
        "django.request": {"handlers": ["stderr"], "level": "ERROR"},
        "django_ratelimiter": {"handlers": ["stderr"], "level": "WARNING"},
    },
}
