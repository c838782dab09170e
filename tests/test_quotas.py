"""Calendar quotas, usage reports and cost settlement, using the examples in docs/quotas.md."""

import asyncio
import json
import pickle
from datetime import UTC, datetime, tzinfo
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse
from django.urls import path
from rest_framework.decorators import api_view
from rest_framework.test import force_authenticate

from django_ratelimiter import Limiter, LimitException, limiter, normalize_key, ratelimit
from django_ratelimiter.core.calendar_windows import get_window
from django_ratelimiter.core.types import Anchor, Period
from tests.helpers import (
    async_ok_view,
    build_redis_alias,
    create_frozen_store,
    disconnect_asgi_client,
    get_status_codes,
    ok_view,
    read_doc_examples,
    run_doc_examples,
)
from tests.servers import find_free_port

BERLIN = ZoneInfo("Europe/Berlin")


def load_recipe(heading, **initial_globals):
    return run_doc_examples("docs/quotas.md", heading, **initial_globals)


def parse_datetime(text, zone=BERLIN):
    return datetime.fromisoformat(text).replace(tzinfo=zone)


def set_time(clock, target_time):
    clock.advance(target_time.timestamp() - clock())


@pytest.fixture
def org():
    start = parse_datetime("2026-01-31 09:30").astimezone(UTC)  # the ORM returns UTC
    return SimpleNamespace(billing_start=start, time_zone="Europe/Berlin")


@pytest.fixture
def build_customer_request(rf, org):
    def build_request(api_key=1, org_id=7):
        request = rf.post("/")
        request.user = SimpleNamespace(pk=1, is_authenticated=True, org=org, org_id=org_id)
        request.auth = SimpleNamespace(id=api_key)
        return request

    return build_request


@pytest.fixture
def quota():
    namespace = load_recipe("A monthly quota")
    exec(*read_doc_examples("docs/quotas.md", "Showing usage"), namespace)
    return SimpleNamespace(**namespace)


def exhaust_quota(limit, request):
    """Consume the whole quota of `limit` by settling one hit with a cost of 10,000."""
    limit(ok_view)(request)
    assert limit.settle(request, 10_000)


def test_quota_is_per_organization_and_burst_limit_is_per_api_key(
    any_store, quota, build_customer_request
):
    status_codes = get_status_codes(lambda: quota.search(build_customer_request()), 21)
    assert status_codes == [200] * 20 + [429]
    assert quota.search(build_customer_request(api_key=2)).status_code == 200
    assert quota.search(build_customer_request(api_key=3, org_id=8)).status_code == 200
    for _ in range(2):
        report = json.loads(quota.usage(build_customer_request(api_key=2)).content)
        usage_rows = [
            (usage_row["used"], usage_row["left"], usage_row["degraded"])
            for (usage_row,) in report.values()
        ]
        assert usage_rows == [(21, 9979, False), (1, 19, False)]
    assert async_to_sync(quota.calls.ausage)(build_customer_request()) == quota.calls.usage(
        build_customer_request()
    )


def test_anonymous_client_quota_counts_by_ip(configure, quota, rf):
    request = rf.get("/")
    request.user = AnonymousUser()
    assert get_status_codes(quota.search, 21, request) == [200] * 20 + [429]
    assert json.loads(quota.usage(request).content)["calls"][0]["used"] == 20


def test_usage_in_drf_handler_reads_authenticated_counters(
    configure, quota, build_customer_request, rf
):
    def send_request(view):
        request, customer_request = rf.get("/"), build_customer_request()
        force_authenticate(request, customer_request.user, customer_request.auth)
        return api_view()(view)(request)

    send_request(quota.search)
    assert [
        usage_row["used"] for (usage_row,) in json.loads(send_request(quota.usage).content).values()
    ] == [1, 1]


@pytest.mark.parametrize(
    ("now", "window_end"),
    [
        ("2027-01-31 09:29", "2027-01-31 09:30"),
        ("2027-01-31 09:30", "2027-02-28 09:30"),
        ("2027-02-28 09:30", "2027-03-31 09:30"),  # daylight saving time starts
        ("2027-04-01 00:00", "2027-04-30 09:30"),
        ("2027-10-01 00:00", "2027-10-31 09:30"),  # daylight saving time ends
        ("2027-12-31 23:59", "2028-01-31 09:30"),
        ("2028-02-01 00:00", "2028-02-29 09:30"),
    ],
)
def test_monthly_window_ends_on_billing_day(
    configure, quota, build_customer_request, clock, now, window_end
):
    set_time(clock, parse_datetime(now))
    exhaust_quota(quota.calls, build_customer_request())
    retry_after, response = (
        int(parse_datetime(window_end).timestamp() - clock()),
        quota.search(build_customer_request()),
    )
    assert (response.status_code, response["Retry-After"]) == (429, str(retry_after))
    assert response["RateLimit"].endswith(f";r=0;t={retry_after}")
    clock.advance(retry_after - 0.001)
    assert quota.search(build_customer_request()).status_code == 429
    clock.advance(0.001)
    assert quota.search(build_customer_request()).status_code == 200


@pytest.mark.parametrize(
    ("rate", "anchor", "now", "window_end"),
    [
        ("1/d", BERLIN, "2027-03-28 00:00", "2027-03-29 00:00"),  # 23 hours
        ("1/d", BERLIN, "2027-10-31 00:00", "2027-11-01 00:00"),  # 25 hours
        ("1/w", BERLIN, "2027-03-24 12:00", "2027-03-29 00:00"),
        ("1/month", BERLIN, "2027-03-24 12:00", "2027-04-01 00:00"),
        ("1/month", None, "2027-03-24 12:00", "2027-04-01 02:00"),
        ("1/3 months", BERLIN, "2027-02-24 12:00", "2027-04-01 00:00"),
        ("1/month", parse_datetime("2024-02-29"), "2027-02-01 12:00", "2027-02-28 00:00"),
        ("1/month", parse_datetime("2030-06-15"), "2027-02-01 12:00", "2027-02-15 00:00"),
        ("1/2w", parse_datetime("2027-03-17 08:00"), "2027-03-24 12:00", "2027-03-31 08:00"),
        ("1/h", ZoneInfo("Asia/Kolkata"), "2027-03-24 12:00", "2027-03-24 12:30"),
    ],
)
def test_anchored_window_ends_at_next_calendar_boundary(
    configure, clock, rate, anchor, now, window_end
):
    set_time(clock, parse_datetime(now))
    assert limiter.hit("k", rate, anchor=anchor).reset_at == parse_datetime(window_end).timestamp()


def test_active_window_keeps_its_end_when_anchor_moves_before_its_start(
    configure, quota, build_customer_request, clock, org
):
    set_time(clock, parse_datetime("2027-03-10"))
    exhaust_quota(quota.calls, build_customer_request())
    org.billing_start = parse_datetime("2027-02-12")
    set_time(clock, parse_datetime("2027-03-13"))
    assert quota.search(build_customer_request()).status_code == 429
    set_time(clock, parse_datetime("2027-03-31 09:30"))
    assert quota.search(build_customer_request()).status_code == 200
    assert (
        quota.calls.usage(build_customer_request())[0].reset_at
        == parse_datetime("2027-04-12").timestamp()
    )


@pytest.mark.parametrize("redis_skew_seconds", [-5, 5])
def test_clock_skew_at_boundary_opens_one_new_window(server, clock, redis_skew_seconds):
    def create_worker(offset):
        store = create_frozen_store(server.client)
        return Limiter(store, lambda: clock() - redis_skew_seconds + offset, on_outage="deny")

    set_time(clock, parse_datetime("2027-01-31 23:59:40", UTC))
    workers, allowed_count = [create_worker(-3), create_worker(0), create_worker(3)], 0
    for _ in range(40):
        allowed_count += sum(worker.attempt("k", "5/month") for worker in workers)
        clock.advance(1)
    assert allowed_count == 10
    assert workers[0].peek("k", "5/month").reset_at == parse_datetime("2027-03-01", UTC).timestamp()


def test_refund_in_new_month_does_not_reopen_previous_month(any_store):
    now = parse_datetime("2027-01-31 23:59:59", UTC).timestamp()
    lagging_limiter, leading_limiter = (
        Limiter(limiter.engine.store, lambda offset=offset: now + offset) for offset in (0, 3)
    )
    assert lagging_limiter.hit("k", "5/month", cost=5)
    assert leading_limiter.refund(leading_limiter.hit("k", "5/month"))
    assert (
        sum(worker.attempt("k", "5/month", cost=5) for worker in (lagging_limiter, leading_limiter))
        == 1
    )


def test_period_that_does_not_divide_day_keeps_its_length():
    hour_ms, start = 3_600_000, round(parse_datetime("2027-01-10").timestamp() * 1000)
    period, anchor = Period(36 * hour_ms), Anchor(BERLIN)
    first_boundary = get_window(start, period, anchor).end_ms
    assert get_window(first_boundary, period, anchor).end_ms - first_boundary == 36 * hour_ms


def test_unhashable_time_zone_is_rejected():
    zone = type("Zone", (tzinfo,), {"__hash__": None})()
    with pytest.raises(ImproperlyConfigured, match="must be a ZoneInfo"):
        ratelimit("5/d", anchor=zone)


class FakeModel:
    def __init__(self, tokens):
        self.tokens = tokens

    def generate(self, prompt):
        return iter([b"word "] * self.tokens)

    async def agenerate(self, prompt):
        for token in self.generate(prompt):
            yield token


@pytest.mark.parametrize("token_count", [0, 30, 1500])
def test_stream_is_settled_with_actual_token_count(any_store, build_customer_request, token_count):
    namespace = load_recipe("Charging the true cost", model=FakeModel(token_count))

    def get_used_tokens():
        return namespace["tokens"].usage(build_customer_request())[0].used

    async def read_stream(request):
        return [chunk async for chunk in await namespace["acomplete"](request)]

    response = namespace["complete"](build_customer_request())
    assert get_used_tokens() == 1000
    assert (len(list(response)), get_used_tokens()) == (token_count, token_count)
    assert (len(asyncio.run(read_stream(build_customer_request()))), get_used_tokens()) == (
        token_count,
        2 * token_count,
    )


def test_stream_is_settled_when_client_disconnects(
    any_store, route, client, rf, unblocked_database
):
    class StallingModel(FakeModel):
        async def agenerate(self, prompt):
            async for token in super().agenerate(prompt):
                yield token
            await asyncio.Event().wait()

    namespace, request = load_recipe("Charging the true cost", model=StallingModel(7)), rf.get("/")
    route(path("", namespace["complete"]), path("async", namespace["acomplete"]))
    stream = iter(response := client.get("/"))
    assert [next(stream), next(stream)] == [b"word "] * 2
    response.close()
    assert namespace["tokens"].usage(request)[0].used == 2
    disconnect_asgi_client("/async", chunk_count=7)
    assert namespace["tokens"].usage(request)[0].used == 9


def test_settle_applies_once_and_excess_cost_rejects_later_hits(any_store, build_customer_request):
    limit = ratelimit("100/d", key="user:{user}", group="tokens", cost=10)
    view = limit(ok_view)
    view(request := build_customer_request())
    assert [limit.settle(request, 150), limit.settle(request, 0)] == [True, False]
    assert view(rejected_request := build_customer_request()).status_code == 429
    assert not limit.settle(rejected_request, 0)
    assert [(result.used, result.remaining) for result in limit.usage(request)] == [(150, 0)]


def test_settle_does_not_change_other_limits_on_view(configure, rf):
    limit, other_limit = (ratelimit("100/d", group=name, cost=10) for name in "ab")

    @limit
    @other_limit
    def view(request):
        limit.settle(request, 95)
        return HttpResponse()

    assert view(rf.get("/"))["RateLimit"] == '"100/1d";r=5;t=86400'
    actual = [named_limit.usage(rf.get("/"))[0].used for named_limit in (limit, other_limit)]
    assert actual == [95, 10]


def test_named_limit_check_shares_counter_with_decorator(any_store, rf):
    limit = ratelimit("3/d", group="forms", message="No more.")
    assert limit(ok_view)(rf.get("/")).status_code == 200
    assert limit.check(rf.get("/")).remaining == 1
    assert async_to_sync(limit.acheck)(rf.get("/")).remaining == 0
    with pytest.raises(LimitException, match="No more"):
        limit.check(rf.get("/"))


@pytest.mark.parametrize("view", [ok_view, async_ok_view])
def test_outage_returns_503_for_deny_limit_and_counts_others_locally(
    settings, quota, build_customer_request, view
):
    settings.CACHES = settings.CACHES | {
        "limiter": build_redis_alias(f"redis://127.0.0.1:{find_free_port()}")
    }
    namespace = load_recipe("Billing in an outage")

    def send_request(limited_view):
        return (limited_view if view is ok_view else async_to_sync(limited_view))(
            build_customer_request()
        )

    assert namespace["translate"](build_customer_request()).status_code == 503
    assert (
        send_request(ratelimit("9/h", on_outage="allow")(namespace["paid"](view))).status_code
        == 503
    )
    assert get_status_codes(send_request, 3, ratelimit("2/h")(view)) == [200, 200, 429]
    actual = [
        usage_row["degraded"]
        for (usage_row,) in json.loads(quota.usage(build_customer_request()).content).values()
    ]
    assert actual == [True, True]


def test_result_is_immutable_and_picklable(configure, rf):
    ratelimit("5/h", skip_if=lambda request: False)(ok_view)(request := rf.get("/"))
    unpickled = pickle.loads(pickle.dumps(request.ratelimit))
    assert (unpickled, unpickled.used, unpickled.wait_seconds, unpickled.degraded) == (
        request.ratelimit,
        1,
        0,
        False,
    )
    with pytest.raises(AttributeError):
        unpickled.remaining = 9
    with pytest.raises(ImproperlyConfigured, match="copy"):
        limiter.refund(unpickled)


def test_large_sliding_limit_has_bounded_log_size_and_error(configure, server, clock):
    allowed_at_ms = []
    for _ in range(3000):
        clock.advance(0.05)
        allowed_at_ms += [clock.milliseconds] * limiter.attempt("k", "1000/m", algorithm="sliding")
    assert all(
        later - earlier >= 60_000
        for earlier, later in zip(allowed_at_ms, allowed_at_ms[1000:], strict=False)
    )
    assert all(
        later - earlier <= 61_050
        for earlier, later in zip(allowed_at_ms, allowed_at_ms[1000:], strict=False)
    )
    assert len(server.client.hvals(normalize_key("k") + "+")[0]) < 64 * 16


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda: ratelimit("5/M"), '"min" or "month"'),
        (lambda: ratelimit("5/month", algorithm="sliding"), "30d"),
        (lambda: ratelimit("5/d", anchor=BERLIN, algorithm="token_bucket"), "no anchor"),
        (lambda: ratelimit("5/d", anchor=datetime(2027, 1, 1)), "tzinfo=ZoneInfo"),
        (lambda: ratelimit("5/d", anchor="Europe/Berlin"), "ZoneInfo"),
        (lambda: limiter.hit("k", "5/d", anchor=datetime(2027, 1, 1).date()), "ZoneInfo"),
        (lambda: ratelimit("5/d", cost=0), "from 1"),
        (lambda: limiter.settle(limiter.hit("k", "5/d"), -1), "from 0"),
        (lambda: limiter.settle(limiter.hit("k", "5/d"), 1.5), "from 0"),
        (lambda: ratelimit("5/d", hold="1m"), "Add concurrent"),
        (lambda: ratelimit(concurrent=2, hold="soon"), "15m"),
        (lambda: ratelimit(concurrent=2, hold=0), "second"),
        (lambda: ratelimit(concurrent="two"), "integer"),
        (lambda: ratelimit("5/d", on_outage="block"), "deny"),
        (lambda: ratelimit("5/d").usage(None), 'group="'),
        (lambda: limiter.acquire("k", "5/d", timeout="soon"), "seconds"),
    ],
)
def test_invalid_quota_option_error_suggests_correction(configure, invalid_call, expected_message):
    with pytest.raises(ImproperlyConfigured, match=expected_message):
        invalid_call()
