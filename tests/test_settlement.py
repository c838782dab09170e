"""`final_cost`, receipts, soft limits and thresholds, on every store."""

import asyncio
import gc
import pickle
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from ninja import NinjaAPI
from rest_framework.decorators import api_view
from rest_framework.exceptions import NotFound
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework.views import APIView

from django_ratelimiter import Limiter, conf, limiter, normalize_key, ratelimit, signals
from tests.helpers import (
    disconnect_asgi_client,
    get_status_codes,
    ok_view,
    run_command,
    run_doc_examples,
)
from tests.servers import wait_until

KEY = "ip:127.0.0.1"


@pytest.fixture
def threshold_events():
    events = []

    def record_event(signal, sender, **arguments):
        events.append(arguments)

    signals.threshold_reached.connect(record_event)
    yield events
    signals.threshold_reached.disconnect(record_event)


def build_limit(final_cost=lambda request: 3, **options):
    return ratelimit("5000/month", group="tokens", cost=1000, final_cost=final_cost, **options)


def read_used():
    return limiter.peek(KEY, "5000/month", group="tokens").used


def raise_error(request):
    raise RuntimeError("The view failed.")


def generate_failing_chunks():
    yield b"first"
    raise RuntimeError("The stream failed.")


@pytest.mark.parametrize(
    ("value", "expected_usage"),
    [(0, 0), (3, 3), (2.1, 3), (Decimal("7000.5"), 7001), (None, 1000)],
)
def test_final_cost_replaces_the_estimate(any_store, rf, value, expected_usage):
    response = build_limit(lambda request: value)(ok_view)(rf.get("/"))
    assert read_used() == expected_usage
    assert f"r={max(5000 - expected_usage, 0)};" in response["RateLimit"]


@pytest.mark.parametrize(
    "final_cost",
    [
        lambda request: request.missing,
        lambda request: -1,
        lambda request: "3",
        lambda request: float("nan"),
    ],
)
def test_failing_final_cost_is_logged_and_keeps_the_estimate(configure, rf, caplog, final_cost):
    view = build_limit(final_cost, concurrent=1)(ok_view)
    assert get_status_codes(view, 2, rf.get("/")) == [200, 200]
    assert read_used() == 2000
    assert "`final_cost` of 'tokens' failed" in caplog.text


def test_final_cost_applies_after_an_exception(any_store, rf):
    with pytest.raises(RuntimeError):
        build_limit()(raise_error)(rf.get("/"))
    response = build_limit()(lambda request: StreamingHttpResponse(generate_failing_chunks()))(
        rf.get("/")
    )
    with pytest.raises(RuntimeError):
        list(response)
    assert read_used() == 6


def test_final_cost_runs_once_for_a_stream_that_never_starts(any_store, rf, unblocked_database):
    requests = []
    view = build_limit(lambda request: requests.append(request) or 0)(
        lambda request: StreamingHttpResponse(iter([b"x"]))
    )
    response = view(request := rf.get("/"))
    assert read_used() == 1000
    response.close()
    response.close()
    assert (requests, read_used()) == ([request], 0)


def test_final_cost_applies_to_a_dropped_response(any_store, rf):
    build_limit()(lambda request: StreamingHttpResponse(iter([b"x"])))(rf.get("/"))
    gc.collect()
    wait_until(lambda: read_used() == 3, 5)


def test_final_cost_waits_for_the_thread_of_a_cancelled_view(configure, route, unblocked_database):
    started_requests = []

    def generate_tokens(request):
        started_requests.append(request)
        wait_until(lambda: request.is_cancelled)
        request.tokens_used = 9

    async def get_tokens_used(request):
        return request.tokens_used

    async def view(request):
        request.tokens_used, request.is_cancelled = 0, False
        try:
            await asyncio.shield(sync_to_async(generate_tokens)(request))
        finally:
            request.is_cancelled = True

    route(path("", build_limit(get_tokens_used)(view)))
    disconnect_asgi_client("/", 0, lambda: started_requests)
    wait_until(lambda: read_used() == 9, 5)


def test_inner_rejection_is_refunded_instead_of_final_cost(configure, rf):
    inner_view = ratelimit("0/m")(ok_view)
    assert build_limit()(lambda request: inner_view(request))(rf.get("/")).status_code == 429
    assert read_used() == 0


def test_manual_settlement_precedes_final_cost(configure, rf):
    limit = build_limit(raise_error)
    limit(lambda request: HttpResponse(limit.settle(request, 5)))(rf.get("/"))
    assert read_used() == 5


def test_final_cost_applies_in_drf_ninja_and_rules(configure, route, client):
    limit, api = build_limit(), NinjaAPI(urls_namespace="settlement")

    @api_view()
    @limit
    def drf_view(request):
        if request.query_params:
            raise NotFound
        return Response({})

    @api.get("/")
    @limit
    def ninja_view(request):
        return {}

    rule = {
        "path": "/rule/",
        "rate": "5000/month",
        "group": "tokens",
        "final_cost": lambda request: 3,
    }
    configure(rules=[rule])
    route(path("drf/", drf_view), path("ninja/", api.urls), path("rule/", ok_view))
    for index, url in enumerate(["/drf/", "/drf/?missing=1", "/ninja/", "/rule/"], 1):
        client.get(url)
        assert read_used() == 3 * index, url


@pytest.mark.parametrize("cost", [0, 10, 25])
def test_receipt_settles_once(any_store, cost):
    result = limiter.hit("k", "50/h; 90/month", cost=10)
    receipt = result.receipt
    assert receipt == result.receipt
    assert asyncio.run(limiter.asettle(f" {receipt}\n", cost))
    assert not any([limiter.settle(receipt, 3), limiter.refund(receipt), limiter.refund(result)])
    assert [limiter.peek("k", rate).used for rate in ("50/h", "90/month")] == [cost, cost]


def test_receipt_of_a_hit_that_its_own_process_settled_changes_nothing(any_store):
    result = limiter.hit("k", "50/h", cost=10)
    receipt = result.receipt
    assert limiter.settle(result, 4)
    assert (result.receipt, limiter.refund(receipt), limiter.attempts("k")) == (None, False, 4)


def test_forged_receipt_changes_nothing(configure, settings, caplog):
    receipt = limiter.hit("k", "50/h", cost=10).receipt
    altered = receipt[:20] + ("A" if receipt[20] != "A" else "B") + receipt[21:]
    for text in altered, receipt[:-1], "", ":", "\ud800:é", "x" * 10**7, None:
        assert not limiter.refund(text)
    original_key, settings.SECRET_KEY = settings.SECRET_KEY, "another"
    assert not limiter.refund(receipt)
    assert (limiter.attempts("k"), "A receipt was ignored" in caplog.text) == (10, True)
    settings.SECRET_KEY_FALLBACKS = [original_key]
    assert limiter.refund(receipt)
    with pytest.raises(TypeError, match="a Result or a receipt"):
        limiter.refund(receipt.encode())


def test_receipt_is_remembered_until_it_expires(configure, clock):
    used_receipt, unused_receipt = (limiter.hit("k", "50/30d", cost=10).receipt for _ in range(2))
    assert limiter.settle(used_receipt, 11)
    clock.advance(7 * 86_400 - 1)
    limiter.refund(limiter.hit("k", "50/30d"))  # this deletes the expired ids
    assert not limiter.settle(used_receipt, 11)
    clock.advance(1)
    assert not limiter.refund(unused_receipt)
    assert limiter.attempts("k") == 21


@pytest.mark.parametrize("zone", [ZoneInfo("Asia/Tokyo"), timezone(timedelta(hours=9))])
def test_receipt_opens_the_next_window_by_its_anchor(configure, clock, zone):
    options = {"anchor": datetime(2027, 1, 18, tzinfo=zone)}
    receipt = limiter.hit("k", "50/month", **options).receipt
    clock.advance(5 * 86_400)
    assert limiter.settle(receipt, 8)
    result = limiter.peek("k", "50/month", **options)
    assert (result.used, result.reset_at) == (7, datetime(2027, 2, 18, tzinfo=zone).timestamp())


def test_named_limit_receipt_covers_only_that_limit(configure, rf):
    tokens, burst = ratelimit("50/h", group="tokens", cost=10), ratelimit("5/m", group="burst")
    request = rf.get("/")
    assert tokens.get_receipt(request) is None
    tokens(burst(ok_view))(request)
    assert limiter.refund(tokens.get_receipt(request))
    assert [limit.usage(request)[0].used for limit in (tokens, burst)] == [0, 1]
    assert limiter.refund(request.ratelimit.receipt)
    assert [limit.usage(request)[0].used for limit in (tokens, burst)] == [0, 0]


def test_uncounted_hit_has_no_receipt(configure):
    assert limiter.hit("k", "0/m").receipt is limiter.peek("k", "1/m").receipt is None
    assert pickle.loads(pickle.dumps(limiter.hit("k", "1/m"))).receipt is None


def test_atomic_store_rejects_a_receipt(tmp_path):
    store = run_doc_examples("docs/api.md", "Your own store")["SQLiteStore"](tmp_path / "limits.db")
    with pytest.raises(ImproperlyConfigured, match="does not support receipts"):
        Limiter(store).refund(Limiter(store).hit("k", "1/m").receipt)


@pytest.mark.parametrize("algorithm", ["fixed", "aligned", "sliding", "token_bucket"])
def test_soft_limit_counts_past_its_rate(any_store, rf, algorithm):
    limit = ratelimit("3/520w", group="soft", soft=True, algorithm=algorithm, cost=2)
    request = rf.get("/")
    assert get_status_codes(limit(ok_view), 5, request) == [200] * 5
    result = request.ratelimit
    assert (result.allowed, result.used, result.remaining, result.name) == (True, 10, 0, "soft")


def test_soft_sliding_log_is_bounded(configure, clock, server):
    for _ in range(600):
        limiter.hit("k", "3/m", soft=True, algorithm="sliding")
        clock.advance(0.05)
    (state,) = server.client.hvals(normalize_key("k") + "+")
    assert len(state) < 1100


def test_threshold_is_signalled_once_per_window(any_store, threshold_events, rf):
    limit = ratelimit("100/month", group="quota", cost=7, soft=True, thresholds="0.07, 1")
    for _ in range(3):
        limit(ok_view)(request := rf.get("/"))
        limit.settle(request, 0)
        conf.reset_runtime()
    (event,) = threshold_events
    assert (event["limit"], event["key"], event["threshold"]) == ("quota", normalize_key(KEY), 0.07)
    assert (event["result"].used, event["request"].path) == (7, "/")


def test_settlement_signals_the_thresholds_that_it_crosses(any_store, threshold_events, rf):
    build_limit(lambda request: 4000, thresholds=[0.5, 0.8, 1])(ok_view)(rf.get("/"))
    assert [(event["threshold"], event["result"].used) for event in threshold_events] == [
        (0.5, 4000),
        (0.8, 4000),
    ]
    receipt = limiter.hit(KEY, "5000/month", group="tokens", thresholds=[1]).receipt
    limiter.settle(receipt, 1500)
    assert [
        (event["limit"], event["threshold"], event["request"]) for event in threshold_events[2:]
    ] == [("tokens", 1, None)]


def test_threshold_is_signalled_again_in_the_next_window(configure, clock, threshold_events):
    for _ in range(4):
        assert limiter.acquire("k", "2/h", thresholds=[1.0])
    assert [event["limit"] for event in threshold_events] == ["direct call"] * 2


def test_threshold_that_an_override_crosses_is_signalled_by_a_later_hit(
    configure, clock, threshold_events, rf
):
    view = ratelimit("100/d", group="quota", cost=10, thresholds=[0.5], anchor=UTC)(ok_view)
    get_status_codes(view, 4, rf.get("/"))
    limiter.override("quota", 70)
    for _ in range(3):
        view(rf.get("/"))
        clock.advance(1)
    assert [event["result"].used for event in threshold_events] == [60]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"soft": True, "ban": "1h"}, "rejects nothing"),
        ({"soft": True, "on_outage": "deny"}, "rejects nothing"),
        ({"soft": "maybe"}, "True or False"),
        ({"thresholds": [80]}, "fractions of the limit"),
        ({"thresholds": [0]}, "fractions of the limit"),
        ({"thresholds": [0.5], "algorithm": "sliding"}, "has no windows"),
        ({"final_cost": 3}, "Expected a callable"),
        ({"final_cost": len, "count_if": max}, "Remove `count_if`"),
        ({"status": 200}, "`status` must be an integer from 400"),
        ({"store": "redis", "group": "g"}, "Unknown store"),
        ({"store": "database"}, "needs a `group`"),
    ],
)
def test_invalid_option_is_rejected(options, expected_message):
    with pytest.raises(ImproperlyConfigured, match=expected_message):
        ratelimit("5/m", **options)


@pytest.mark.parametrize("yield_count", [1, 2, 3])
def test_cancelled_acquisition_is_refunded(configure, rf, yield_count):
    async def wait_forever(request):
        await asyncio.Event().wait()

    async def get_zero_cost(request):
        return 0

    async def cancel_request():
        await limiter.ahit("connects", "1/s")
        task = asyncio.create_task(build_limit(get_zero_cost)(wait_forever)(rf.get("/")))
        for _ in range(yield_count):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        await limiter.ahit("follows the acquisition", "1/s")

    asyncio.run(cancel_request())
    assert read_used() == 0


def test_disconnect_during_final_cost_does_not_lose_the_settlement(
    configure, route, unblocked_database
):
    started_requests = []

    async def get_final_cost(request):
        started_requests.append(request)
        await asyncio.sleep(0.05)
        return 5

    async def generate_chunks():
        yield b"x"

    async def view(request):
        return StreamingHttpResponse(generate_chunks())

    route(path("", build_limit(get_final_cost)(view)))
    disconnect_asgi_client("/", 1, lambda: started_requests)
    assert (read_used(), len(started_requests)) == (5, 1)


def test_threshold_of_an_exhausted_limit_is_signalled_by_a_rejection(
    configure, clock, threshold_events
):
    limiter.hit("k", "100/d", cost=60, thresholds=[1])
    for _ in range(3):
        assert not limiter.hit("k", "50/d", thresholds=[1])
        clock.advance(1)
    assert [event["result"].used for event in threshold_events] == [60]


def test_used_up_soft_limit_is_not_in_the_headers(configure, rf):
    view = ratelimit("2/d", soft=True, group="soft")(ratelimit("9/m")(ok_view))
    assert [view(rf.get("/"))["RateLimit"][:11] for _ in range(2)] == ['"2/1d";r=1;', '"9/1m";r=7;']


def test_reset_all_does_not_make_a_used_receipt_valid(configure):
    receipt = limiter.hit("k", "50/h").receipt
    assert limiter.settle(receipt, 9)
    run_command("reset", "--all", "--noinput")
    assert not limiter.settle(receipt, 9)


def test_message_and_final_cost_do_not_defer_a_limit_past_authentication(configure, rf):
    @ratelimit("2/m", message=lambda request: "Slow down.", final_cost=lambda request: None)
    class PrivateView(APIView):
        permission_classes = [IsAuthenticated]

    assert get_status_codes(lambda: PrivateView.as_view()(rf.get("/")), 3) == [403, 403, 429]
