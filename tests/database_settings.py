"""The settings of the subprocesses in the database tests. See `build_database_environment`."""

import json
import os

from tests.settings import PASSWORD_HASHERS, SECRET_KEY, STATIC_URL, TEMPLATES  # noqa: F401

ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "tests.database_site"
INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django_ratelimiter",
    "django_ratelimiter.contrib.admin",
    "django_ratelimiter.contrib.database",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django_ratelimiter.middleware.RateLimitMiddleware",
]
globals().update(json.loads(os.environ["SITE_SETTINGS"]))
