"""Limits that depend on a client's plan, moved anchors, and overrides of them."""

import json
import random
import re
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.urls import path

from django_ratelimiter import Limiter, limiter, ratelimit
from django_ratelimiter.stores.memory import MemoryStore
from tests.helpers import (
    create_frozen_store,
    get_check_ids,
    get_status_codes,
    ok_view,
    run_command,
    run_doc_examples,
)


def parse_date(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def count_allowed(view, rf, request_count=30):
    return get_status_codes(lambda: view(rf.get("/")), request_count).count(200)


def get_empty_rate(request):
    return ""


def test_plan_recipe_applies_rate_concurrency_and_message(any_store, rf):
    view = run_doc_examples("docs/billing.md", "Plans")["export"]
    plan = SimpleNamespace(name="Free", monthly_exports=2, parallel_exports=0)

    def send_request():
        request = rf.get("/")
        request.user = SimpleNamespace(
            is_authenticated=True, org_id=7, org=SimpleNamespace(plan=plan)
        )
        return json.loads(view(request).content)

    assert send_request()["code"] == "concurrency_limited"
    plan.parallel_exports = 1
    *allowed_bodies, rejection = (send_request() for _ in range(3))
    assert allowed_bodies == [{"rows": []}] * 2
    assert (rejection["code"], rejection["detail"]) == (
        "quota_exceeded",
        "The Free plan allows no more exports.",
    )
    plan.monthly_exports, plan.parallel_exports = 3, None
    assert ["rows" in send_request() for _ in range(2)] == [True, False]


@pytest.mark.parametrize(("burst", "expected_count"), [(7, 7), (None, 2)])
def test_burst_may_be_a_callback(configure, rf, burst, expected_count):
    view = ratelimit("2/m", algorithm="token_bucket", burst=lambda request: burst)(ok_view)
    assert count_allowed(view, rf) == expected_count
    assert "burst tests.test_plans" in run_command("rules")


def test_status_and_name_are_those_of_the_strictest_limit(configure, rf, clock):
    view = ratelimit("2/d", group="daily", status=402)(ratelimit("1/s", group="burst")(ok_view))
    outcomes = []
    for seconds in 0, 0, 1, 1:
        clock.advance(seconds)
        outcomes.append((view(request := rf.get("/")).status_code, request.ratelimit.name))
    assert outcomes == [(200, "burst"), (429, "burst"), (200, "daily"), (402, "daily")]


def test_rejection_from_inside_a_view_has_a_code(configure, rf):
    view = ratelimit("9/m")(lambda request: limiter.check("k", "0/month"))
    assert json.loads(view(rf.get("/")).content)["code"] == "quota_exceeded"


def test_invalid_rate_names_its_callback(configure, rf):
    with pytest.raises(ImproperlyConfigured, match=r"test_plans\.get_empty_rate returned ''"):
        ratelimit(get_empty_rate)(ok_view)(rf.get("/"))


def test_plans_with_the_same_periods_keep_their_counts(configure, rf):
    rates = ["5/d; 100/month"]
    view = ratelimit(lambda request: rates[-1], group="calls")(ok_view)
    assert count_allowed(view, rf) == 5
    rates.append("100/d; 12/month")
    assert count_allowed(view, rf) == 7


@pytest.mark.parametrize(
    ("rate", "values", "expected_count"),
    [
        ("2/d; 3/h", {"ip": "127.0.0.1"}, 9),
        ("2/d", {}, 9),
        (None, {"ip": "127.0.0.1"}, 9),
        (None, {}, 30),
        ("2/d", {"ip": "8.8.8.8"}, 2),
        ("2/d; 3/month", {}, 2),
    ],
)
def test_override_in_another_period_replaces_the_rate_of_a_callback(
    configure, rf, rate, values, expected_count
):
    view = ratelimit(lambda request: rate, group="calls")(ok_view)
    limiter.override("calls", "9/month", **values)
    assert count_allowed(view, rf) == expected_count


def test_overrides_of_different_numbers_apply_until_their_own_ends(configure, rf, clock):
    limit = ratelimit("1/m; 2/d", concurrent=3, group="calls")

    def get_limits():
        return [result.limit for result in limit.usage(rf.get("/"))]

    limiter.override("calls", "10/m; 30 at once", "2h")
    limiter.override("calls", "20/d", "1h")
    assert get_limits() == [10, 20, 30]
    last_override = limiter.override("calls", "11/m", "3h")
    assert get_limits() == [11, 20, 30]
    assert [control.rate for control in limiter.controls()] == ["20/1d", "30 at once", "11/1m"]
    clock.advance(3600)
    assert get_limits() == [11, 2, 30]
    limiter.lift(last_override)
    assert get_limits() == [1, 2, 30]


@pytest.mark.parametrize("store_name", ["redis", "memory"])
def test_moved_anchor_opens_a_new_window_at_that_time(server, clock, store_name):
    store = create_frozen_store(server.client) if store_name == "redis" else MemoryStore()
    private_limiter = Limiter(store, clock, on_outage="deny")

    def send_hits(date, anchor_date):
        clock.advance(parse_date(date).timestamp() - clock())
        return [
            private_limiter.hit("k", "10/month", anchor=parse_date(anchor_date)) for _ in range(12)
        ]

    assert sum(map(bool, send_hits("2027-01-05", "2027-01-01"))) == 10
    last_result = send_hits("2027-01-19", "2027-01-20")[-1]
    assert (last_result.allowed, last_result.retry_after) == (False, 86_400)
    dates = "2027-01-21", "2027-02-02", "2027-02-21"
    assert [sum(map(bool, send_hits(date, "2027-01-20"))) for date in dates] == [10, 0, 10]
    for anchor_date in "2027-01-01", "2027-01-20", "2027-02-20":  # a stale or an equivalent anchor
        assert not any(send_hits("2027-02-22", anchor_date))


def test_python_and_lua_agree_on_moved_anchors(server, clock):
    limiters = [
        Limiter(store, clock, on_outage="deny")
        for store in (MemoryStore(), create_frozen_store(server.client))
    ]
    for seed in range(30):
        rng = random.Random(seed)
        rate, anchor, hits = rng.choice(["4/month", "4/w", "4/36h"]), UTC, []
        for _ in range(40):
            clock.advance(rng.choice([0, 3600, 3 * 86_400]))
            if rng.random() < 0.2:
                anchor = datetime.fromtimestamp(clock(), UTC) + timedelta(days=rng.uniform(-9, 9))
            hits.append([instance.hit(f"k{seed}", rate, anchor=anchor) for instance in limiters])
            assert hits[-1][0] == hits[-1][1]
            if rng.random() < 0.2:
                for instance, result in zip(limiters, rng.choice(hits), strict=True):
                    instance.refund(result)


def test_monthly_limit_without_a_group_reports_the_group_that_keeps_its_counters(
    configure, route, rf
):
    route(path("", view := ratelimit("3/month", method="GET")(ok_view)))
    assert count_allowed(view, rf, 2) == 2
    assert get_check_ids() == ["E005"]
    (message,) = checks.run_checks(tags=["urls"])
    (group,) = re.findall("group='(.*)'", message.hint)
    assert count_allowed(ratelimit("3/month", method="GET", group=group)(ok_view), rf) == 1


def test_override_that_the_algorithm_does_not_support_is_rejected(configure):
    limit = ratelimit(lambda request: "10/m", group="api", algorithm="sliding")
    with pytest.raises(ImproperlyConfigured, match="cannot be combined"):
        limiter.override("api", "1000/month")
    assert (limiter.controls(), bool(limit)) == ([], True)
