"""A site that uses everything that format 1.1 added to format 1.

The names in this file are hashed into the JSON fixtures beside it. Do not change them.
"""

from datetime import datetime
from zoneinfo import ZoneInfo

from django.contrib.auth.models import User
from django.http import HttpResponse
from django.urls import path
from rest_framework.authentication import BaseAuthentication
from rest_framework.response import Response
from rest_framework.views import APIView

from django_ratelimiter import ratelimit
from django_ratelimiter.contrib.drf import AnonRateThrottle, ScopedRateThrottle, UserRateThrottle

BERLIN = ZoneInfo("Europe/Berlin")
IP_ADDRESSES = "203.0.113.7", "2001:db8::7"
ALGORITHMS = "fixed", "aligned", "sliding", "token_bucket"
BLOCKED_IP, EXEMPT_IP, OVERRIDDEN_IP = "198.51.100.9", "192.0.2.9", "203.0.113.8"


def ok_view(request):
    return HttpResponse()


class UserSevenAuthentication(BaseAuthentication):
    def authenticate(self, request):
        return User(pk=7), None


class SuffixedThrottle(UserRateThrottle):
    def get_cache_key(self, request, view):
        return f"{super().get_cache_key(request, view)}:{request.method}"


def build_throttled_view(base, scope, rate, *, is_authenticated, algorithm=None):
    throttle_attributes = {"scope": scope, "THROTTLE_RATES": {scope: rate}, "algorithm": algorithm}
    view_attributes = {
        "throttle_classes": [type("Throttle", (base,), throttle_attributes)],
        "throttle_scope": scope,
        "authentication_classes": [UserSevenAuthentication] if is_authenticated else [],
        "get": lambda self, request: Response(),
    }
    return type("ThrottledView", (APIView,), view_attributes).as_view()


LIMITS = {
    "sliding": {"rate": "9/d", "algorithm": "sliding"},
    "sliding-merged": {"rate": "900/d", "algorithm": "sliding", "cost": 7},
    "month": {"rate": "9/month"},
    "quarter": {"rate": "9/3 months"},
    "anchor-zone": {"rate": "9/w", "anchor": BERLIN},
    "anchor-datetime": {"rate": "9/month", "anchor": datetime(2026, 1, 31, 9, 30, tzinfo=BERLIN)},
    "concurrent": {"rate": "9/d", "concurrent": 2},
}
THROTTLES = {
    "anon": (AnonRateThrottle, "9/day", False),
    "user": (UserRateThrottle, "9/hour; 99/day", True),
    "user-anonymous": (UserRateThrottle, "9/day", False),
    "scoped": (ScopedRateThrottle, "9/month", True),
    "scoped-anonymous": (ScopedRateThrottle, "9/day", False),
    "suffixed": (SuffixedThrottle, "9/day", True),
}
THROTTLED_VIEWS = {
    **{
        f"throttle-{scope}": build_throttled_view(base, scope, rate, is_authenticated=has_user)
        for scope, (base, rate, has_user) in THROTTLES.items()
    },
    **{
        f"throttle-{algorithm}": build_throttled_view(
            UserRateThrottle, algorithm, "9/day", is_authenticated=True, algorithm=algorithm
        )
        for algorithm in ALGORITHMS
    },
}
COUNTED_VIEWS = {
    **{name: ratelimit(group=name, **options)(ok_view) for name, options in LIMITS.items()},
    **THROTTLED_VIEWS,
}
OTHER_VIEWS = {
    "login": ratelimit("2/d", key="login:{username}:{ip}", group="login")(ok_view),
    "catalog": ratelimit("5/m; 50/d", concurrent=2, group="catalog")(ok_view),
    "uploads": build_throttled_view(UserRateThrottle, "uploads", "1/day", is_authenticated=True),
}
urlpatterns = [path(name, view) for name, view in (COUNTED_VIEWS | OTHER_VIEWS).items()]


def get_quota(client, url, ip_address):
    """Send one request, and return the `r` and `t` parameters of its `RateLimit` header."""
    _, *parameters = client.get(f"/{url}", REMOTE_ADDR=ip_address)["RateLimit"].split(";")
    return [int(parameter[2:]) for parameter in parameters]
