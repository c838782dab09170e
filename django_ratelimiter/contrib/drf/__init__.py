"""Drop-in replacements for Django REST framework's throttles, with exact counting."""

from django_ratelimiter.contrib.drf.throttles import (
    AnonRateThrottle,
    ScopedRateThrottle,
    SimpleRateThrottle,
    UserRateThrottle,
)

__all__ = ["AnonRateThrottle", "ScopedRateThrottle", "SimpleRateThrottle", "UserRateThrottle"]
