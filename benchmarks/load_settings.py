"""The example project's settings, plus a view limited by the library named in $LIMITED_BY."""

import os

from config.settings import *  # noqa: F403
from config.settings import CACHES, MIDDLEWARE

ROOT_URLCONF = "benchmarks.load_urls"
RATELIMIT_USE_CACHE = "limiter"
if os.environ["LIMITED_BY"] != "django_ratelimiter":
    MIDDLEWARE, LIMITER = MIDDLEWARE[:-1], {}
assert "redis" in CACHES["limiter"]["BACKEND"]
