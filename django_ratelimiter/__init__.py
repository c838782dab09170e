"""Rate limiting for Django: exact under concurrency, safe by default, up when Redis is down."""

from django_ratelimiter import signals, stores
from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.core.keys import normalize_key
from django_ratelimiter.core.result import Reservation, Result
from django_ratelimiter.decorators import ratelimit
from django_ratelimiter.exceptions import LimitException
from django_ratelimiter.limiters import Limiter
from django_ratelimiter.shortcuts import amake_key, client_ip, limiter, make_key

__all__ = [
    "LimitException",
    "Limiter",
    "Reservation",
    "Result",
    "StoreError",
    "amake_key",
    "client_ip",
    "limiter",
    "make_key",
    "normalize_key",
    "ratelimit",
    "signals",
    "stores",
]
