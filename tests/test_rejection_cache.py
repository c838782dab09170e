"""The in-process rejection cache."""

import pytest
from django.urls import path

from django_ratelimiter import limiter, normalize_key, ratelimit
from tests.helpers import create_bounded_limiter, get_status_codes, ok_view
from tests.servers import wait_until

pytestmark = pytest.mark.usefixtures("configure")


def test_repeated_rejections_rarely_reach_redis(client, route, server, clock):
    route(path("", ratelimit("1/h")(ok_view)))
    initial_script_calls = server.count_calls("evalsha")
    for _ in range(10):
        assert get_status_codes(client.get, 100, "/")[1:] == [429] * 99
        clock.advance(0.1)
    assert 20 <= server.count_calls("evalsha") - initial_script_calls <= 40
    assert client.get("/")["Retry-After"] == "3599"
    assert client.get("/", REMOTE_ADDR="1.2.3.4").status_code == 200


def test_reset_by_another_process_takes_effect_within_100_ms(client, route, server, clock):
    route(path("", ratelimit("1/h")(ok_view)))
    get_status_codes(client.get, 30, "/")
    server.client.delete(normalize_key("ip:127.0.0.1"))
    assert client.get("/").status_code == 429
    clock.advance(0.1)
    assert get_status_codes(client.get, 30, "/")[0] == 200
    limiter.reset("ip:127.0.0.1")
    assert client.get("/").status_code == 200


def test_cached_rejection_expires_at_retry_after(client, route, clock):
    route(path("", ratelimit("1/m")(ok_view)))
    client.get("/")
    clock.advance(59.99)
    get_status_codes(client.get, 30, "/")
    clock.advance(0.01)
    assert client.get("/").status_code == 200


def test_cached_rejection_does_not_apply_to_smaller_cost(client, route):
    route(path("", ratelimit("5/m", cost=lambda request: int(request.GET["n"]))(ok_view)))
    assert get_status_codes(client.get, 30, "/?n=4")[-1] == 429
    assert client.get("/?n=1").status_code == 200


def test_rejection_cache_skips_direct_calls_and_count_if(client, route):
    route(path("", ratelimit("1/m", count_if=lambda request, response: True)(ok_view)))
    for _ in range(50):
        limiter.hit("k", "1/m")
        client.get("/")
    assert [limiter.attempts(key) for key in ("k", "ip:127.0.0.1")] == [50, 50]


def test_rejection_cache_size_is_bounded(server):
    bounded_limiter = create_bounded_limiter(server.client, 10)
    for index in range(50):
        bounded_limiter.hit(f"k{index}", "0/m")
    assert 0 < len(bounded_limiter.engine.rejections.rejected_keys) <= 10


@pytest.mark.parametrize("costs", [(1, 2), (1, 99)])
def test_flood_with_alternating_costs_rarely_reaches_redis(client, route, server, costs):
    route(path("", ratelimit("4/h", cost=lambda request: int(request.GET["n"]))(ok_view)))
    initial_script_calls = server.count_calls("evalsha")
    for cost in costs * 100:
        client.get(f"/?n={cost}")
    assert server.count_calls("evalsha") - initial_script_calls < 50


def test_cached_rejection_expires_while_the_clock_is_frozen(client, route, server):
    route(path("", ratelimit("1/h")(ok_view)))
    get_status_codes(client.get, 30, "/")
    server.client.delete(normalize_key("ip:127.0.0.1"))
    wait_until(lambda: client.get("/").status_code == 200, timeout_seconds=5)
