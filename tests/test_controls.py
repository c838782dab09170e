"""Blocks, exemptions, overrides, statistics and client monitoring."""

import http.client
import json
import subprocess
import sys
import threading
from collections import Counter
from contextlib import closing, suppress

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError
from django.urls import path
from rest_framework.views import APIView

from django_ratelimiter import limiter, ratelimit
from django_ratelimiter.contrib.drf import UserRateThrottle
from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.engine.control_repository import ControlRepository
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.operations import reports
from tests.helpers import build_redis_alias, get_status_codes, ok_view, run_command
from tests.servers import (
    ROOT,
    RedisServer,
    build_environment,
    find_free_port,
    start_web_server,
    wait_until,
)


@pytest.fixture(params=["redis", "cache"])
def send_get(request, configure, settings, route, client, tmp_path):
    if request.param == "cache":
        backend = "django.core.cache.backends.filebased.FileBasedCache"
        settings.CACHES = settings.CACHES | {"limiter": {"BACKEND": backend, "LOCATION": tmp_path}}
    configure(ip_whitelist="9.9.9.9", trusted_proxies="7.7.7.7")
    route(
        path("", ratelimit("2/m; 9/d", group="catalog")(ok_view)),
        path("calls", ratelimit("1/month", key="org:{org}", group="calls")(ok_view)),
    )
    return lambda ip_address="8.8.8.8", url="/": client.get(url, REMOTE_ADDR=ip_address)


def test_block_applies_until_expired_or_lifted(send_get, clock):
    assert "8.8.8.0/24" in run_command("block", "8.8.8.* ", "--for", "1H", "--note", "a\x1b[2J b")
    assert [send_get().status_code, send_get("8.8.9.8").status_code] == [403, 200]
    assert "a\\x1b[2J b" in run_command("controls")
    clock.advance(3600)
    assert send_get().status_code == 200
    assert json.loads(run_command("controls", "--json")) == []
    control = limiter.block_ip("2001:db8::1")
    assert (control.target, send_get("2001:db8::2").status_code) == ("2001:db8::/64", 403)
    run_command("lift", control.id.upper())
    assert send_get("2001:db8::2").status_code == 200


def test_second_exemption_for_same_ip_replaces_first(send_get, clock):
    limiter.exempt_ip("8.8.8.8", "1d")
    limiter.exempt_ip("8.8.8.8", "1m", "shorter")
    assert [control.note for control in limiter.controls()] == ["shorter"]
    assert get_status_codes(send_get, 5) == [200] * 5
    with pytest.raises(CommandError, match="lift the exemption"):
        run_command("block", "8.8.8.8")
    clock.advance(60)
    assert get_status_codes(send_get, 3) == [200, 200, 429]


def test_lift_by_ip_requires_single_match_and_prints_json(send_get):
    block = json.loads(run_command("block", "8.8.8.8", "--json"))
    exemption = limiter.exempt_ip("8.8.8.8")
    with pytest.raises(CommandError, match=f"several controls.*{block['id']}"):
        run_command("lift", "8.8.8.8")
    limiter.lift(exemption)
    assert json.loads(run_command("lift", "8.8.8.8", "--json")) == block
    assert send_get().status_code == 200


def test_override_preserves_existing_count(send_get):
    def count_allowed(org):
        return get_status_codes(send_get, 5, url=f"/calls?org={org}").count(200)

    assert count_allowed(7) == 1
    run_command("override", "calls", "3/month", "org=7", "--for", "30d")
    assert (count_allowed(7), count_allowed(8)) == (2, 1)
    assert "3 of 3" in run_command("status", "org=7")
    global_override = limiter.override("calls", "2/month")
    assert (count_allowed(7), count_allowed(8)) == (0, 1)
    limiter.lift(global_override)
    assert count_allowed(9) == 1


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("block 8.8.8", '"203.0.113.7"'),
        ("block", "block ADDRESS"),
        ("block 8.8.8.8 --for soon", '"1d"'),
        ("block 8.8.8.8 --for 1h30", "a number and one unit"),
        ("override catalog 5", '"5/m"'),
        ("block 9.9.9.9", "whitelisted"),
        ("block 7.7.7.0/24", "trusted proxy.*--force"),
        ("block 10.1.2.3", "private.*--force"),
        ("exempt 32.0.0.0/7", "very wide"),
        ("block 2000::/31", "very wide"),
        ("override cals 5/month", "Did you mean 'calls'"),
        ("override calls lots", '"5/m"'),
        ("override calls 5/d", "is 1/1mo"),
        ("override calls 5/month orgg=1", "Did you mean 'org'"),
        ("override calls", "override LIMIT RATE"),
        ("lift nothing", "ratelimit controls"),
    ],
)
def test_invalid_control_arguments_raise_and_create_no_control(
    send_get, arguments, expected_message
):
    with pytest.raises(CommandError, match=expected_message):
        run_command(*arguments.split())
    assert limiter.controls() == []


def test_saving_a_control_raises_when_control_count_reaches_maximum(send_get):
    def save_block(index):
        control = Control("block", f"8.8.8.{index}", operation.now_ms + 60_000)
        run_sync(repository.save_control(operation, control))

    engine = limiter.engine
    repository = ControlRepository(engine.store, engine.namespace, max_controls=3)
    operation = engine.start_operation(SYNC)
    for index in range(3):
        save_block(index)
    with pytest.raises(ValueError, match="Lift some"):
        save_block(9)
    assert len(limiter.controls()) == 3


def test_top_counts_every_limit_once_including_cached_rejections(send_get, clock):
    run_command("top", "--once")
    get_status_codes(send_get, 50)
    send_get("8.8.4.4")
    clock.advance(1)
    send_get("8.8.4.4", "/nowhere")
    limiter.block_ip("8.8.8.8")
    report = json.loads(run_command("top", "--once", "--json"))
    [catalog] = report["limits"]
    assert (catalog["limit"], catalog["allowed_1h"], catalog["refused_5m"]) == ("catalog", 3, 48)
    assert [tuple(client_row.values()) for client_row in report["clients"]] == [
        ("8.8.8.8", "", "catalog", 2, 48, "blocked"),
        ("8.8.4.4", "", "catalog", 1, 0, ""),
    ]
    clock.advance(3660)
    assert json.loads(run_command("top", "--once", "--json")) == {"limits": [], "clients": []}


def test_json_output_has_stable_field_names(send_get, clock):
    def get_field_names(row):
        return " ".join(row)

    run_command("top", "--once")
    send_get()
    clock.advance(1)
    send_get()
    report = json.loads(run_command("top", "--once", "--json"))
    [limit_row], [client_row] = report["limits"], report["clients"]
    assert get_field_names(limit_row) == "limit allowed_5m refused_5m allowed_1h refused_1h"
    assert get_field_names(client_row) == "address user limit allowed refused state"
    [control_row] = json.loads(run_command("controls", "--json"))
    assert get_field_names(control_row) == "id kind target rate key note ends_at"
    rule_row = json.loads(run_command("rules", "--json"))[0]
    assert get_field_names(rule_row) == "url methods rate key options name"


def test_live_top_retries_after_store_error(send_get, monkeypatch, capsys):
    def fail_once(*_):
        monkeypatch.setattr(reports, "get_client_statistics", raise_interrupt)
        raise StoreError("Connection refused")

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(reports, "get_client_statistics", fail_once)
    run_command("top")
    assert "Retrying" in capsys.readouterr().err


def dump_keys(server):
    keys = server.client.keys("limiter:*")
    assert all((server.client.pttl(key) > 0) != key.endswith(b":2") for key in keys)
    sorted_set_keys = [key for key in keys if server.client.type(key) == b"zset"]
    return repr([keys, [server.client.zrange(key, 0, -1) for key in sorted_set_keys]])


@pytest.mark.django_db
def test_client_identifiers_are_stored_only_during_watch(configure, route, client, server, clock):
    def send_requests():
        for _ in range(3):
            client.get("/?q=secret", REMOTE_ADDR="8.8.8.8")
            clock.advance(1)

    route(path("", ratelimit("1/h", key="{user}:{q}")(ok_view)))
    client.force_login(User.objects.create(pk=7654321, username="alice"))
    limiter.block_ip("5.5.5.5", 2)
    send_requests()
    send_requests()
    assert not any(
        text in dump_keys(server) for text in ("8.8.8.8", "7654321", "secret", "5.5.5.5")
    )
    limiter.watch()
    send_requests()
    actual = [text in dump_keys(server) for text in ("8.8.8.8", "7654321", "secret", "alice")]
    assert actual == [1, 1, 0, 0]


def test_watch_bounds_client_count_and_reports_top_client(configure, route, rf, server, clock):
    view = ratelimit("9999/h")(ok_view)
    limiter.watch()
    for index in range(3000):
        view(
            rf.get(
                "/",
                REMOTE_ADDR="8.8.8.8" if index % 20 == 0 else f"11.0.{index >> 8}.{index & 255}",
            )
        )
        clock.advance(index % 1000 == 999)
    view(rf.get("/"))
    assert max(map(server.client.zcard, server.client.keys("*board*"))) == 200
    assert json.loads(run_command("top", "--once", "--json"))["clients"][0]["address"] == "8.8.8.8"


def test_controls_sync_once_per_second_and_sync_error_fails_no_request(
    configure, client, route, server, clock
):
    configure(on_outage="deny")
    route(path("", ratelimit("99/h")(ok_view)))
    get_status_codes(client.get, 2, "/")
    clock.advance(1)
    initial_round_trips = server.count_round_trips()
    assert get_status_codes(client.get, 10, "/") == [200] * 10
    assert server.count_round_trips() - initial_round_trips == 10 + 2  # controls and statistics
    server.client.set(limiter.engine.control_repository.version_key, "of the wrong type")
    for _ in range(5):
        clock.advance(10)
        assert client.get("/").status_code == 200


def test_rejection_log_record_has_limit_and_retry_after(configure, caplog):
    limiter.hit("k", "0/m", group="mail")
    assert [(record.limit, record.retry_after) for record in caplog.records] == [("mail", 60)]


def test_block_command_fails_when_store_is_unavailable(settings):
    settings.CACHES = settings.CACHES | {
        "limiter": build_redis_alias(f"redis://127.0.0.1:{find_free_port()}")
    }
    with pytest.raises(CommandError, match="not working"):
        run_command("block", "8.8.8.8")


def test_controls_propagate_to_two_workers_and_survive_outage(tmp_path):
    status_counts, recent_statuses, stop_event = Counter(), {}, threading.Event()

    def run_client(ip_address, interval_seconds):
        while not stop_event.wait(interval_seconds):
            connection = http.client.HTTPConnection("127.0.0.1", port, 30, (ip_address, 0))
            with closing(connection), suppress(OSError):
                connection.request("GET", "/api/quote/")
                status = connection.getresponse().status
                status_counts[status] += 1
                recent_statuses[ip_address] = [*recent_statuses.get(ip_address, [])[-29:], status]

    def run_manage_command(*arguments):
        command = [sys.executable, ROOT / "example_project/manage.py", "ratelimit", *arguments]
        return subprocess.check_output(command, env=build_environment(**environment), text=True)

    def wait_for_status(status):
        return wait_until(lambda: recent_statuses.get("127.0.0.2") == [status] * 30)

    with RedisServer() as redis:
        environment = {"DEMO_DIR": str(tmp_path), "HOME": str(tmp_path), "REDIS_URL": redis.url}
        gunicorn = "gunicorn config.wsgi -b 127.0.0.1:$PORT -w 2 --log-level error"
        with start_web_server(*gunicorn.split(), **environment) as port:
            for arguments in ("127.0.0.2", 0.003), ("127.0.0.3", 0.1):
                threading.Thread(target=run_client, args=arguments, daemon=True).start()
            try:
                wait_for_status(429)
                initial_rejected_count = status_counts[429]
                report = json.loads(run_manage_command("top", "--once", "--json"))
                assert report["clients"][0]["address"] == "127.0.0.2"
                assert (
                    initial_rejected_count
                    <= report["limits"][0]["refused_1h"]
                    <= status_counts[429]
                )

                override_id = run_manage_command(
                    "override", report["limits"][0]["limit"], "99999/m"
                ).split()[-1]
                assert wait_for_status(200) < 2
                run_manage_command("lift", override_id)
                assert wait_for_status(429) < 2
                run_manage_command("block", "127.0.0.2", "--force")
                assert wait_for_status(403) < 2
                redis.kill()
                initial_blocked_count = status_counts[403]
                wait_until(lambda: status_counts[403] > initial_blocked_count + 400)
                assert recent_statuses["127.0.0.2"] == [403] * 30
                assert 403 not in recent_statuses["127.0.0.3"]
            finally:
                stop_event.set()


def test_duration_with_uppercase_m_is_rejected_as_ambiguous(configure):
    with pytest.raises(CommandError, match="minute or a month"):
        run_command("block", "8.8.8.8", "--for", "1M")
    assert limiter.controls() == []


@pytest.mark.parametrize(
    ("block_argument", "lift_argument"),
    [("2001:db8::1", "2001:DB8::1"), ("8.8.8.0/24", "8.8.8.*"), ("8.8.8.8", "8.8.8.8/32")],
)
def test_lift_normalizes_ip_address_like_block(configure, block_argument, lift_argument):
    run_command("block", block_argument)
    run_command("lift", lift_argument)
    assert limiter.controls() == []


@pytest.mark.parametrize("name", ["mine", "drf:user"])
@pytest.mark.parametrize("client_argument", ["2001:db8::1", "ip=2001:db8::1", "2001:db8::/64"])
def test_override_applies_to_anonymous_client_by_ip(
    configure, route, client, name, client_argument
):
    throttle = type("Throttle", (UserRateThrottle,), {"rate": "1/m"})
    route(
        path("mine", ratelimit("1/m", key="user", group="mine")(ok_view)),
        path("drf:user", APIView.as_view(throttle_classes=[throttle])),
    )
    run_command("override", name, "2", client_argument)
    status_codes = get_status_codes(client.options, 3, f"/{name}", REMOTE_ADDR="2001:db8::2")
    assert status_codes == [200, 200, 429]


def test_ambiguous_override_is_rejected(configure, route):
    route(path("", ratelimit("9/m", key="{user.org_id}", concurrent=2, group="calls")(ok_view)))
    with pytest.raises(CommandError, match=r"Write user\.org_id=VALUE"):
        run_command("override", "calls", "20/m", "bob")
    with pytest.raises(CommandError, match='"5 at once"'):
        run_command("override", "calls", "5")
    assert limiter.controls() == []
    assert "20/1m; 5 at once" in run_command(
        "override", "calls", "20/m, 5 At once", "user.org_id=7"
    )


def test_override_of_one_key_keeps_the_burst_under_an_override_of_zero(configure, route, client):
    route(path("", ratelimit("60/m", algorithm="token_bucket", burst=10, group="api")(ok_view)))
    limiter.override("api", "0/m")
    limiter.override("api", "600/m", ip="127.0.0.1")
    assert get_status_codes(client.get, 15, "/").count(200) == 10
    assert client.get("/", REMOTE_ADDR="8.8.8.8").status_code == 429


def test_drained_bucket_refills_at_an_overridden_rate(configure, route, client, clock):
    route(path("", ratelimit("24/d", algorithm="token_bucket", burst=5, group="api")(ok_view)))
    assert get_status_codes(client.get, 30, "/").count(200) == 5
    limiter.override("api", "100000/d")
    assert client.get("/")["Retry-After"] == "1"
    clock.advance(1)
    assert client.get("/").status_code == 200
