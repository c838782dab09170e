"""Quotas in the database beside Redis, and the recipes in docs/billing.md."""

import asyncio
import json
from datetime import UTC, datetime
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from django_ratelimiter import LimitException, conf, limiter, ratelimit, signals
from django_ratelimiter.testing import isolated_limiter
from tests.databases import DATABASE_NAMES, count_rows
from tests.helpers import (
    get_status_codes,
    ok_view,
    read_doc_examples,
    run_command,
    run_doc_examples,
)

pytestmark = pytest.mark.parametrize("empty_database", DATABASE_NAMES, indirect=True)


@pytest.fixture(autouse=True)
def _use_redis_and_database(configure, database, settings):
    settings.LIMITER |= {"on_outage": "deny"}


@pytest.fixture
def set_date(clock):
    def set_date(text):
        clock.advance(parse_date(text).timestamp() - clock())

    set_date("2027-01-10")
    return set_date


@pytest.fixture
def user():
    mails, org = [], SimpleNamespace(pk=7)
    return SimpleNamespace(
        pk=1,
        is_authenticated=True,
        org=org,
        org_id=7,
        mails=mails,
        email_user=lambda subject, text: mails.append(text),
    )


@pytest.fixture
def build_request(rf, user):
    def build_request(data=b"", **headers):
        request = rf.post("/", data, "application/x-www-form-urlencoded", **headers)
        request.user = user
        return request

    return build_request


@pytest.fixture
def token_recipe():
    model = SimpleNamespace(translate=lambda body: ("text", int(body)))
    return run_doc_examples(
        "docs/billing.md", "A quota in the database", INSTALLED_APPS=[], model=model
    )


def parse_date(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def describe_history(limit, **values):
    return [
        (f"{period.start:%m-%d}", f"{period.end:%m-%d}", period.used)
        for period in limit.get_history(**values or {"ip": "127.0.0.1"})
    ]


def test_redis_rejection_does_not_reach_the_database(token_recipe, build_request, database):
    send_request = lambda: token_recipe["translate"](build_request(b"30"))  # noqa: E731
    assert get_status_codes(send_request, 20) == [200] * 20
    database.execute_sql("ALTER TABLE ratelimiter_entry RENAME TO renamed")
    try:
        assert send_request().status_code == 429
    finally:
        database.execute_sql("ALTER TABLE renamed RENAME TO ratelimiter_entry")
    assert token_recipe["tokens"].usage(build_request())[0].used == 600


def test_database_rejection_refunds_the_redis_limits(rf):
    burst = ratelimit("5/m", group="burst")
    view = ratelimit("2/month", group="quota", store="database")(burst(ok_view))
    assert get_status_codes(view, 9, rf.get("/")) == [200] * 2 + [429] * 7
    assert burst.usage(rf.get("/"))[0].used == 2


def test_invoice_reads_last_month_after_a_reset_and_a_plan_change(
    token_recipe, build_request, user, set_date, monkeypatch
):
    translate = token_recipe["translate"]
    translate(build_request(b"5000000"))
    assert translate(build_request(b"1")).status_code == 429
    run_command("reset", "user.org_id=7", "--limit", "tokens")
    assert translate(build_request(b"300")).status_code == 200
    options = {
        "key": "org:{user.org_id}",
        "group": "tokens",
        "store": "database",
        "cost": 5_000_000,
    }
    assert ratelimit("9000000/month", **options)(ok_view)(build_request()).status_code == 200

    exec(*read_doc_examples("docs/billing.md", "Invoices"), token_recipe)
    set_date("2027-02-01 03:00")
    monkeypatch.setattr(timezone, "now", lambda: parse_date("2027-02-01 03:00"))
    assert token_recipe["get_last_month_usage"](user.org) == 10_000_300
    translate(build_request(b"5"))
    assert token_recipe["get_last_month_usage"](user.org) == 10_000_300
    tokens = token_recipe["tokens"]
    assert asyncio.run(tokens.aget_history(build_request())) == tokens.get_history(user__org_id=7)
    assert json.loads(run_command("history", "tokens", "user.org_id=7", "--json")) == [
        {
            "start": "2027-02-01T00:00:00+00:00",
            "end": "2027-03-01T00:00:00+00:00",
            "period": "1mo",
            "used": 5,
        },
        {
            "start": "2027-01-01T00:00:00+00:00",
            "end": "2027-02-01T00:00:00+00:00",
            "period": "1mo",
            "used": 10_000_300,
        },
    ]
    assert "No usage" in run_command("history", "tokens", "user.org_id=8")


def test_late_adjustments_change_the_history(rf, set_date):
    quota = ratelimit("100/month", group="quota", store="database", cost=10)
    set_date("2027-01-31")
    first, second, third = (quota.check(rf.get("/")) for _ in range(3))
    limiter.reset("ip:127.0.0.1")
    limiter.refund(first)
    assert (describe_history(quota), limiter.attempts("ip:127.0.0.1")) == (
        [("01-01", "02-01", 20)],
        0,
    )
    set_date("2027-02-02")
    limiter.settle(second.receipt, 4)
    limiter.settle(third.receipt, 15)
    assert describe_history(quota) == [("02-01", "03-01", 5), ("01-01", "02-01", 14)]


@pytest.mark.parametrize(
    ("new_anchor", "expected_history"),
    [
        ("2027-01-20", [("01-20", "02-20", 2), ("01-01", "01-20", 1)]),
        ("2026-12-20", [("02-01", "02-20", 1), ("01-01", "02-01", 2)]),
    ],
)
def test_history_has_no_overlap_after_the_anchor_moves(rf, set_date, new_anchor, expected_history):
    anchors = [parse_date("2027-01-01")]
    quota = ratelimit(
        "9/month", group="quota", store="database", anchor=lambda request: anchors[-1]
    )
    for date in "2027-01-10", "2027-01-21", "2027-02-05":
        set_date(date)
        quota.check(rf.get("/"))
        anchors.append(parse_date(new_anchor))
    assert describe_history(quota) == expected_history


def test_history_expires_after_history_days(rf, set_date):
    quota = ratelimit("9/d", group="quota", store="database", anchor=ZoneInfo("Asia/Tokyo"))
    quota.check(rf.get("/"))
    set_date("2028-02-14")
    assert describe_history(quota) == [("01-09", "01-10", 1)]
    set_date("2028-02-15")
    assert describe_history(quota) == []


@pytest.mark.parametrize(
    ("options", "arguments", "expected_message"),
    [
        ({"rate": "5/month"}, {"ip": "1.1.1.1"}, 'Add store="database"'),
        ({"rate": "5/d", "store": "database"}, {"ip": "1.1.1.1"}, "add an anchor"),
        ({"rate": "5/month", "store": "database"}, {}, "needs a value for 'ip'"),
        ({"rate": "5/month", "store": "database"}, {"user": 1}, "Unknown placeholder"),
    ],
)
def test_unavailable_history_is_an_error(options, arguments, expected_message):
    with pytest.raises(ImproperlyConfigured, match=expected_message):
        ratelimit(group="quota", **options).get_history(**arguments)


@pytest.mark.parametrize("algorithm", ["fixed", "aligned", "sliding", "token_bucket"])
def test_moved_limit_keeps_its_count_and_the_later_hits_of_old_workers(clock, algorithm):
    def hit(cost, **options):
        return limiter.hit("k", "100/w", cost=cost, group="g", algorithm=algorithm, **options)

    hit(40)
    assert [hit(1, store="database").used for _ in range(2)] == [41, 42]
    hit(5)
    for expected_usage in 48, 49:
        clock.advance(60)
        assert hit(1, store="database").used == expected_usage
    (counter,) = json.loads(run_command("status", "k", "--json"))
    assert counter["used"] == 49
    assert limiter.reset("k")
    clock.advance(60)
    assert hit(1, store="database").used == 1


def test_moved_quota_is_not_imported_into_the_next_month(rf, set_date):
    assert limiter.hit("ip:127.0.0.1", "100/month", cost=70, group="quota")
    quota = ratelimit("100/month", group="quota", store="database")
    assert quota.usage(rf.get("/"))[0].used == 70
    for date in "2027-01-31 23:59:59", "2027-02-01 00:01":
        set_date(date)
        quota.check(rf.get("/"))
    assert describe_history(quota) == [("02-01", "03-01", 1), ("01-01", "02-01", 71)]


@pytest.mark.parametrize("exemption", ["whitelist", "control"])
def test_exempt_client_is_recorded_and_never_rejected(settings, rf, exemption):
    if exemption == "whitelist":
        settings.LIMITER |= {"ip_whitelist": ["127.0.0.1"]}
    else:
        limiter.exempt_ip("127.0.0.1", force=True)
    quota = ratelimit(
        "2/month",
        group="quota",
        store="database",
        concurrent=0,
        ban="1h",
        final_cost=lambda request: 3,
    )
    burst = ratelimit("1/m", group="burst")
    assert get_status_codes(lambda: quota(burst(ok_view))(rf.get("/")), 4) == [200] * 4
    assert [period.used for period in quota.get_history(ip="127.0.0.1")] == [12]
    assert burst.usage(rf.get("/"))[0].used == 0


def test_override_and_status_apply_to_a_database_limit(rf):
    view = ratelimit("1/month", group="quota", store="database")(ok_view)
    limiter.override("quota", 3, ip="127.0.0.1")
    assert get_status_codes(view, 4, rf.get("/")) == [200] * 3 + [429]
    assert "3 of 3" in run_command("status", "127.0.0.1")
    assert "The store is up" in run_command("ping")


def test_direct_calls_use_the_database(server):
    options = {"group": "g", "store": "database"}
    assert limiter.hit("k", "1/h", **options)
    with limiter.slot("k", 1, **options):
        server.client.delete(*server.client.keys("limiter:*") or ["none"])
        with pytest.raises(LimitException), limiter.slot("k", 1, **options):
            pass
    assert not asyncio.run(limiter.ahit("k", "1/h", **options))
    assert (limiter.attempts("k"), limiter.reset("k"), limiter.attempts("k")) == (2, True, 0)
    with pytest.raises(ImproperlyConfigured, match="needs a `group`"):
        limiter.hit("k", "1/h", store="database")


def test_overage_recipe_warns_twice_and_then_responds_with_402(build_request, user, set_date):
    recipe = run_doc_examples("docs/billing.md", "Overage and warnings")
    assert get_status_codes(lambda: recipe["search"](build_request()), 799) == [200] * 799
    assert user.mails == []
    assert get_status_codes(lambda: recipe["search"](build_request()), 1201) == [200] * 1201
    assert user.mails == [f"You have used {percent}% of your searches." for percent in (80, 100)]
    response = recipe["search"](build_request())
    body = json.loads(response.content)
    assert (response.status_code, body["code"], body["detail"]) == (
        402,
        "quota_exceeded",
        "Upgrade your plan.",
    )
    recipe["signals"].threshold_reached.disconnect(recipe["send_usage_warning"])


def test_task_recipe_settles_or_refunds_by_receipt(build_request):
    tasks = []
    recipe = run_doc_examples(
        "docs/billing.md",
        "Settling from a task",
        queue=SimpleNamespace(enqueue=lambda *task: tasks.append(task)),
        model=SimpleNamespace(transcribe=int),
    )
    for url in b"url=35", b"url=invalid":
        assert recipe["start_transcription"](build_request(url)).status_code == 202
    conf.reset_runtime()
    (transcribe, *first_arguments), (_, *second_arguments) = tasks
    for _ in range(2):
        transcribe(*first_arguments)
        with pytest.raises(ValueError, match="invalid"):
            transcribe(*second_arguments)
    assert [period.used for period in recipe["minutes"].get_history(user__org_id=7)] == [35]


def test_isolated_limiter_replaces_the_database(token_recipe, build_request, database):
    with isolated_limiter() as clock:
        for body in b"3", b"4":
            token_recipe["translate"](build_request(body))
            clock.advance(31 * 86_400)
        periods = token_recipe["tokens"].get_history(build_request())
    assert ([period.used for period in periods], count_rows(database)) == ([4, 3], 0)


@pytest.fixture
def overage_view():
    """A soft limit that settles, under a cap that rejects, on one counter."""
    options = {"group": "quota", "store": "database", "thresholds": [1]}
    included = ratelimit("10/month", soft=True, final_cost=lambda request: 5, **options)
    return included(ratelimit("20/month", status=402, **options)(ok_view))


@pytest.fixture
def threshold_results():
    def record_result(result, **_):
        results.append((result.limit, result.used))

    results = []
    signals.threshold_reached.connect(record_result)
    yield results
    signals.threshold_reached.disconnect(record_result)


def test_limits_on_one_counter_keep_their_own_options(overage_view, threshold_results, rf):
    responses = [overage_view(rf.get("/")) for _ in range(5)]
    assert [response.status_code for response in responses] == [200] * 4 + [402]
    assert threshold_results == [(10, 10), (20, 20)]


def test_override_of_a_cap_keeps_the_thresholds_of_the_soft_limit(
    overage_view, threshold_results, rf
):
    limiter.override("quota", "30/month")
    assert get_status_codes(lambda: overage_view(rf.get("/")), 7) == [200] * 6 + [402]
    assert threshold_results == [(10, 10), (30, 30)]


def test_exempt_client_is_settled_on_a_shared_counter(
    overage_view, threshold_results, rf, settings
):
    settings.LIMITER |= {"ip_whitelist": ["127.0.0.1"]}
    assert get_status_codes(lambda: overage_view(rf.get("/")), 6) == [200] * 6
    assert (limiter.attempts("ip:127.0.0.1"), threshold_results[0]) == (30, (10, 10))


def test_override_in_another_period_keeps_the_history(rf):
    quota = ratelimit(lambda request: "2/month", group="quota", store="database")
    limiter.override("quota", "5/d", ip="127.0.0.1")
    assert get_status_codes(lambda: quota(ok_view)(rf.get("/")), 6) == [200] * 5 + [429]
    assert [period.used for period in quota.get_history(ip="127.0.0.1")] == [5]


def test_history_imports_a_moved_quota_of_an_idle_client():
    limiter.hit("ip:127.0.0.1", "100/month", cost=7, group="quota")
    assert describe_history(ratelimit("100/month", group="quota", store="database")) == [
        ("01-01", "02-01", 7)
    ]


def test_counter_in_both_stores_is_an_error(rf):
    view = ratelimit("9/month", group="g", store="database")(
        ratelimit("20/month", group="g")(ok_view)
    )
    with pytest.raises(ImproperlyConfigured, match="only one has"):
        view(rf.get("/"))
