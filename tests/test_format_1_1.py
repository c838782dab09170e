"""Continue from the records that release 2.0.0 (commit 79c61d1, format 1.1) stored."""

import json
from ast import literal_eval

import pytest
from django.core.cache import caches

from django_ratelimiter import limiter
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.stores.sorted_sets import SortedSetUpdate
from tests.format_1_1 import site
from tests.helpers import get_status_codes, run_command, run_concurrently
from tests.servers import ROOT

pytestmark = pytest.mark.django_db


@pytest.fixture(params=["3.18.3", "3.18.4"])
def fixture_data(request):
    """Return what the release stored beside one version of DRF."""
    return json.loads((ROOT / f"tests/format_1_1/drf_{request.param}.json").read_text())


@pytest.fixture(autouse=True, params=["redis", "cache"])
def _restored_store(request, fixture_data, configure, settings, server, clock, tmp_path):
    settings.ROOT_URLCONF = site.__name__
    clock.advance(fixture_data["written_at"] - clock())
    if request.param == "cache":
        backend = "django.core.cache.backends.filebased.FileBasedCache"
        settings.CACHES = settings.CACHES | {"limiter": {"BACKEND": backend, "LOCATION": tmp_path}}
        for name, entry in fixture_data["cache"].items():
            caches["limiter"].set(name, literal_eval(entry))
        return
    for key, record in fixture_data["redis"].items():
        for name, value in record.get("hash", {}).items():
            server.client.hset(key, name, bytes.fromhex(value))
        for member, score in record.get("sorted_set", {}).items():
            server.client.zadd(key, {member: score})


@pytest.mark.parametrize("url", site.LIMITS)
def test_view_keeps_its_count_and_window(client, fixture_data, url):
    remaining, reset_after = fixture_data["quotas"][url]
    cost = site.LIMITS[url].get("cost", 1)
    assert site.get_quota(client, url, site.IP_ADDRESSES[-1]) == [remaining - cost, reset_after - 1]


def test_sliding_log_entries_expire_individually(client, clock):
    clock.advance(86_400 - 1201)  # the first of three entries, 600 s apart, expires now
    assert site.get_quota(client, "sliding", site.IP_ADDRESSES[0]) == [6, 600]


@pytest.mark.parametrize("algorithm", site.ALGORITHMS)
def test_ban_continues_until_reset(algorithm):
    assert limiter.hit("banned", "1/h", ban="1d", algorithm=algorithm).retry_after == 86_399
    assert limiter.reset("banned")
    assert limiter.hit("banned", "1/h", ban="1d", algorithm=algorithm)


def test_monthly_ban_settlement_and_reset_are_kept():
    assert limiter.hit("banned-month", "1/month", ban="40d").retry_after == 40 * 86_400 - 1
    assert limiter.peek("settled", "10/month").used == 25
    assert limiter.attempts("was-reset") == 0


def test_controls_are_listed_applied_and_liftable(client):
    controls = json.loads(run_command("controls", "--json"))
    assert sorted((row["kind"], row["target"], row["rate"], row["note"]) for row in controls) == [
        ("block", "198.51.100.0/24", "", "scraper"),
        ("exempt", site.EXEMPT_IP, "", ""),
        ("override", "catalog", "6/1m; 3 at once", ""),
        ("override", "catalog", "7/1m", "partner"),
        ("override", "drf:uploads", "4/1d", ""),
        ("watch", "", "", ""),
    ]
    assert client.get("/catalog", REMOTE_ADDR=site.BLOCKED_IP).status_code == 403
    assert "RateLimit" not in client.get("/catalog", REMOTE_ADDR=site.EXEMPT_IP)
    assert site.get_quota(client, "catalog", site.IP_ADDRESSES[0]) == [5, 60]
    assert site.get_quota(client, "catalog", site.OVERRIDDEN_IP) == [6, 60]
    for control in controls:
        run_command("lift", control["id"])
    assert site.get_quota(client, "catalog", site.BLOCKED_IP) == [4, 60]


def test_controls_are_moved_whole_to_their_new_key(client, configure):
    def read_legacy_controls():
        read = SortedSetUpdate("limiter:1:board:{bb}controls")
        operation = limiter.engine.start_operation(SYNC)
        return run_sync(limiter.engine.store.update_sorted_sets(operation, [read]))[0]

    controls = limiter.controls()
    assert len(read_legacy_controls()) == len(controls) == 6
    assert client.get("/catalog", REMOTE_ADDR=site.BLOCKED_IP).status_code == 403
    assert read_legacy_controls() == {}
    configure()  # as in a new process
    assert sorted(limiter.controls()) == sorted(controls)


def test_key_index_finds_a_locked_login_by_username(client):
    def send_login():
        return client.get("/login", {"username": "alice"}, REMOTE_ADDR=site.IP_ADDRESSES[0])

    assert "Cleared 1 counter" in run_command("reset", "username=alice")
    assert send_login().status_code == 200


def test_statistics_and_watched_clients_are_readable():
    report = json.loads(run_command("top", "--once", "--json"))
    [login] = [row for row in report["limits"] if row["limit"] == "login"]
    assert (login["allowed_1h"], login["refused_1h"]) == (2, 1)
    assert [(row["address"], row["allowed"], row["refused"]) for row in report["clients"]] == [
        (site.IP_ADDRESSES[0], 2, 1)
    ]


@pytest.mark.parametrize("url", site.THROTTLED_VIEWS)
def test_throttle_keeps_its_count_and_window(client, fixture_data, url):
    remaining, reset_after = fixture_data["quotas"][url]
    first, second = (site.get_quota(client, url, site.IP_ADDRESSES[-1]) for _ in range(2))
    assert (first[0], second[0]) == (remaining - 1, remaining - 2)
    if url != "throttle-token_bucket":  # an import drops the refill of a partial token
        assert first[1] == reset_after - 1


def test_throttle_counter_is_imported_once_across_restarts(client, settings):
    for expected in 2, 1, 0:
        assert site.get_quota(client, "throttle-fixed", site.IP_ADDRESSES[0])[0] == expected
        settings.LIMITER = dict(settings.LIMITER)  # rebuilds the limiter, as a new worker does


def test_concurrent_first_requests_are_exact(rf):
    view = site.THROTTLED_VIEWS["throttle-fixed"]
    status_codes = run_concurrently(lambda: view(rf.get("/")).status_code, 16)
    assert status_codes.count(200) == 3


def test_sliding_throttle_entries_expire_individually(client, clock):
    clock.advance(86_400 - 1201)  # the first two of six hits expire now
    assert site.get_quota(client, "throttle-sliding", site.IP_ADDRESSES[0]) == [4, 600]


def test_throttle_override_applies(client):
    assert get_status_codes(client.get, 5, "/uploads") == [200] * 4 + [429]


def test_status_and_reset_reach_a_throttle_counter_before_its_import(client):
    rows = json.loads(run_command("status", "user=7", "--json"))
    assert [row["used"] for row in rows if row["name"] == "drf:fixed"] == [6]
    run_command("reset", "user=7")
    assert site.get_quota(client, "throttle-fixed", site.IP_ADDRESSES[0])[0] == 8
