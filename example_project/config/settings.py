"""Settings for local use only. The demo password is public, so bind the server to loopback."""

import os
from pathlib import Path

DATA_DIRECTORY = Path(os.environ.get("DEMO_DIR", Path(__file__).parents[1] / "var"))
DATA_DIRECTORY.mkdir(exist_ok=True)

SECRET_KEY = "only-for-the-demo"
DEBUG = os.environ.get("DEBUG", "1") == "1"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "config.urls"
STATIC_URL = "static/"
LOGIN_REDIRECT_URL = LOGOUT_REDIRECT_URL = "home"
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": DATA_DIRECTORY / "db.sqlite3"},
    "limiter": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATA_DIRECTORY / "limiter.sqlite3",
        "OPTIONS": {"init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL"},
    },
}

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django_ratelimiter",
    "django_ratelimiter.contrib.admin",
    "demo",
]

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django_ratelimiter.middleware.RateLimitMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
if REDIS_URL := os.environ.get("REDIS_URL"):
    CACHES["limiter"] = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": REDIS_URL}
else:
    INSTALLED_APPS += ["django_ratelimiter.contrib.database"]

AUTHENTICATION_BACKENDS = [
    "django_ratelimiter.auth.RateLimitBackend",
    "django.contrib.auth.backends.ModelBackend",
]

LIMITER = {
    "store": None if REDIS_URL else "database",
    "database": "limiter",
    "trusted_proxies": os.environ.get("TRUSTED_PROXIES"),
}
