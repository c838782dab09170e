"""The key text of the DRF throttles, and the calls that DRF's own tests make."""

from hashlib import sha256
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import User
from django.urls import path
from rest_framework.response import Response
from rest_framework.test import force_authenticate
from rest_framework.views import APIView

from django_ratelimiter import limiter
from django_ratelimiter.contrib.drf import SimpleRateThrottle, UserRateThrottle
from tests.helpers import get_status_codes, run_command, run_doc_examples

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("configure")]
LEGACY_KEY = f"throttle_user_ip_{sha256(b'127.0.0.1').hexdigest()}"


@pytest.fixture
def create_sender(route, rf):
    """Return a factory that routes a throttled view, and returns a function to call it."""

    def create_sender(rate):
        throttle = type("Throttle", (UserRateThrottle,), {"THROTTLE_RATES": {"user": rate}})
        attributes = {"throttle_classes": [throttle], "get": lambda self, request: Response()}
        view = type("ThrottledView", (APIView,), attributes).as_view()
        route(path("", view))

        def send_request(user=None, **meta):
            request = rf.get("/", **meta)
            force_authenticate(request, user)
            return view(request)

        return send_request

    return create_sender


def test_reset_by_username_unblocks_a_throttled_user(create_sender):
    send_request, alice = create_sender("1/day"), User.objects.create(username="alice")
    assert get_status_codes(send_request, 2, alice) == [200, 429]
    run_command("reset", "alice")
    assert get_status_codes(send_request, 2, alice) == [200, 429]


@pytest.mark.parametrize("address", ["8.8.8.8", "2001:db8::/64", "unknown"])
def test_primary_key_that_reads_as_an_ip_address_has_its_own_counter(
    create_sender, address, settings
):
    settings.LIMITER |= {"trusted_proxies": 0}
    send_request = create_sender("1/min")
    user, prefixed_user = (
        SimpleNamespace(pk=pk, is_authenticated=True) for pk in (address, f"pk_{address}")
    )
    run_command("override", "drf:user", "2", f"user={address}")
    assert get_status_codes(send_request, 2, REMOTE_ADDR=address.partition("/")[0]) == [200, 429]
    assert get_status_codes(send_request, 3, user) == [200, 200, 429]
    assert get_status_codes(send_request, 2, prefixed_user) == [200, 429]


@pytest.mark.parametrize("rates", [["2/min", "9/day"], ("2/min", "9/day")])
def test_list_of_rates_is_read_as_several_rates(create_sender, rates):
    send_request = create_sender(rates)
    assert send_request()["RateLimit-Policy"] == '"2/1m";q=2;w=60, "9/1d";q=9;w=86400'
    assert get_status_codes(send_request, 2) == [200, 429]
    assert "9/1d" in run_command("rules")


@pytest.mark.parametrize("rate", [None, "1/min"])
def test_throttle_without_a_rate_or_a_key_allows_any_request_object(rate):
    class Throttle(SimpleRateThrottle):
        def get_rate(self):
            return rate

        def get_cache_key(self, request, view):
            return None

    assert Throttle().allow_request(request={}, view={}) is True


def test_usage_under_both_key_texts_is_added(create_sender):
    limiter.hit("throttle_user_127.0.0.1", "9/d", cost=3, group="drf:user")
    limiter.hit(LEGACY_KEY, "9/d", cost=4, group="drf:user")
    assert ";r=1;" in create_sender("9/day")()["RateLimit"]


def test_legacy_counter_is_imported_on_an_atomic_store(create_sender, configure, clock, tmp_path):
    store_class = run_doc_examples("docs/api.md", "Your own store")["SQLiteStore"]
    configure(store=lambda: store_class(tmp_path / "limits.db", clock))
    limiter.hit(LEGACY_KEY, "9/d", cost=4, group="drf:user")
    clock.advance(400)
    send_request = create_sender("9/day")
    assert [send_request()["RateLimit"] for _ in range(2)] == [
        '"9/1d";r=4;t=86000',
        '"9/1d";r=3;t=86000',
    ]


def test_legacy_lookup_stops_two_periods_after_the_upgrade(create_sender, configure, server, clock):
    def count_round_trips_of_new_client(ip_address):
        send_request()  # fetches the controls
        round_trips_before = server.count_round_trips()
        send_request(REMOTE_ADDR=ip_address)
        return server.count_round_trips() - round_trips_before

    send_request = create_sender("9/hour")
    assert count_round_trips_of_new_client("8.8.8.1") == 2
    clock.advance(7200)
    configure()  # a new worker learns the time of the upgrade from the store
    assert count_round_trips_of_new_client("8.8.8.2") == 1
