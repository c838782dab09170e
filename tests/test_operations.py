"""The management command and the admin page."""

import json
import re
from io import StringIO

import pytest
from django.contrib.admin import AdminSite, ModelAdmin
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.core.management import CommandError, call_command
from django.test import Client
from django.urls import path
from django.utils.decorators import method_decorator

from django_ratelimiter import limiter, normalize_key, ratelimit, signals
from tests.helpers import (
    build_redis_alias,
    get_status_codes,
    list_counter_keys,
    ok_view,
    run_command,
    run_doc_examples,
)
from tests.servers import find_free_port

pytestmark = pytest.mark.django_db
ADMIN_URL = "/admin/ratelimiter/limit/"
PHONE_FORM = {"mobile": "+1 202-555-0100"}


@pytest.fixture(autouse=True)
def _configure_project(configure, route):
    configure(rules=[{"name": "api", "path": "/api/", "rate": "1/m", "key": "user:{user}"}])
    route(
        path(
            "sms", ratelimit("1/m; 5/d", key="sms:{mobile|phone}", ban="15m", group="sms")(ok_view)
        ),
        path("login", ratelimit("1/5m", key="login:{username}:{ip}", method="POST")(ok_view)),
        path("home", ratelimit("1/m", algorithm="aligned")(ok_view)),
        path("api/", ok_view),
    )


@pytest.fixture
def unreachable_store(settings):
    settings.CACHES = settings.CACHES | {
        "limiter": build_redis_alias(f"redis://127.0.0.1:{find_free_port()}")
    }


@pytest.mark.parametrize(
    "target",
    [
        ["sms:12025550100"],
        ["SMS:12025550100"],
        ["sms:{mobile|phone}", "mobile=+1 (202) 555 0100"],
        ["Mobile = 1.202.555.0100"],
        ["(202) 555-0100"],
    ],
)
def test_reset_accepts_any_phone_number_format(client, target):
    assert get_status_codes(client.post, 2, "/sms", PHONE_FORM) == [200, 429]
    assert "Cleared 2 counters" in run_command("reset", *target)
    assert client.post("/sms", PHONE_FORM).status_code == 200


@pytest.mark.parametrize(
    "target",
    [
        ["username=Alice"],
        ["Alice"],
        ["2001:db8::1"],
        ["login:{username}:{ip}", "username=alice"],
        ["ip=2001:DB8::9"],
        ["ip=2001:db8::/64"],
    ],
)
def test_reset_finds_composite_key_from_one_value(client, target):
    def log_in(name, ip_address):
        return client.post("/login", {"username": name}, REMOTE_ADDR=ip_address)

    for credentials in ("alice", "2001:db8::1"), ("bob", "1.2.3.4"):
        assert get_status_codes(log_in, 2, *credentials) == [200, 429]
    run_command("reset", *target)
    status_codes = [
        log_in("alice", "2001:db8::1").status_code,
        log_in("bob", "1.2.3.4").status_code,
    ]
    assert status_codes == [200, 429]


def test_reset_by_ip_clears_ip_and_missing_value_counters(client):
    for url in "/home", "/sms", "/api/":
        assert get_status_codes(client.get, 2, url, REMOTE_ADDR="2001:db8::1") == [200, 429]
    assert "1 of 1" in run_command("status", "ip:2001:db8::1")
    run_command("reset", "ip=2001:db8::ffff")
    for url in "/home", "/sms", "/api/":
        assert client.get(url, REMOTE_ADDR="2001:db8::1").status_code == 200


@pytest.mark.parametrize("target", ["username=ALICE", "user=alice", "alice"])
def test_reset_resolves_username_to_user_key(client, target):
    client.force_login(User.objects.create(username="alice"))
    assert get_status_codes(client.get, 2, "/api/") == [200, 429]
    run_command("reset", target)
    assert client.get("/api/").status_code == 200


def test_reset_does_not_resolve_body_field_named_user(client, route):
    route(path("f", ratelimit("1/m", key="f:{body.user}")(ok_view)))
    User.objects.create(username="alice")
    client.post("/f", {"user": "alice"})
    assert "Cleared 1 counter" in run_command("reset", "user=alice")


@pytest.mark.parametrize("target", ["8.8.8.8", "ip=8.8.8.8", "ip:8.8.8.8"])
def test_status_and_reset_report_active_ip_block(client, configure, target):
    client.get("/home", REMOTE_ADDR="8.8.8.8")
    block = limiter.block_ip("8.8.8.0/24")
    assert block.id in run_command("reset", target)
    assert block.id in run_command("status", target)
    assert block.id not in run_command("status", "8.8.9.8")
    limiter.lift(block)
    configure(ip_blacklist="8.8.8.8")
    assert "ip_blacklist" in run_command("status", target)


@pytest.mark.parametrize(
    "client_argument", ["alice", "user=alice", "username=Alice", "user=7", "7"]
)
def test_override_resolves_user_by_username_or_primary_key(client, capsys, client_argument):
    client.force_login(User.objects.create(pk=7, username="alice"))
    client.get("/api/")
    run_command("override", "api", "3", client_argument)
    assert get_status_codes(client.get, 3, "/api/") == [200, 200, 429]
    [control] = limiter.controls()
    assert control.note == "user=7"
    assert control.id in run_command("status", "alice")
    assert capsys.readouterr().err == ""


def test_override_warns_about_unknown_client_and_stores_no_field_value(capsys):
    run_command("override", "sms", "3/m", PHONE_FORM["mobile"])
    assert "no count for that client" in capsys.readouterr().err
    assert [control.note for control in limiter.controls()] == [""]


def test_status_prints_counters_as_json_and_table(client, clock):
    get_status_codes(client.post, 3, "/sms", PHONE_FORM)
    clock.advance(10)
    expected_row = {"name": "sms", "period": "1m", "algorithm": "fixed", "limit": 1, "used": 1}
    expected_row |= {"refused": 2, "seconds_left": 50, "ban_seconds_left": 890}
    assert expected_row in json.loads(run_command("status", "sms:12025550100", "--json"))
    lines = [
        " ".join(line.split()) for line in run_command("status", "mobile=12025550100").splitlines()
    ]
    assert lines[0] == "LIMIT WINDOW USED REFUSED TIME LEFT BAN"
    assert "sms 1m fixed 1 of 1 2 50 seconds 15 minutes" in lines
    assert "No counter was found" in run_command("status", "sms:1")


def test_rules_lists_every_limit():
    rows = [
        (row["url"], row["rate"], row["key"]) for row in json.loads(run_command("rules", "--json"))
    ]
    assert rows == [
        ("/api/", "1/1m", "user:{user}"),
        ("/sms", "1/1m; 5/1d", "sms:{mobile|phone}"),
        ("/login", "1/5m", "login:{username}:{ip}"),
        ("/home", "1/1m", "ip:{ip}"),
    ]
    assert "ban 15m" in run_command("rules")


def test_reset_all_requires_confirmation_and_preserves_unrelated_keys(server, monkeypatch):
    limiter.hit("k", "1/m")
    server.client.set("limiter:other", 1)
    monkeypatch.setattr("builtins.input", lambda _: "no")
    with pytest.raises(CommandError, match="Cancelled"):
        run_command("reset", "--all")
    assert limiter.attempts("k") == 1
    monkeypatch.setattr("builtins.input", lambda _: " Yes")
    run_command("reset", "--all")
    assert list_counter_keys(server) == []
    assert server.client.exists("clock", "limiter:other") == 2


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["sms:*"], "No counter was found"),
        ([], "either --all"),
        (["k", "--all"], "either --all"),
        (["sms:{mobile}"], "is a template"),
        (["sms:{mobile}", "phone=1"], "no placeholder named 'phone'"),
        (["sms:{mobile}", "1"], "name=value"),
        (["202", "555", "0100"], "in quotes"),
        (["mobil=1"], "Did you mean 'mobile'"),
        (["ip=1.2.3.0/24"], "not an IP address"),
        (["ip=1.2.3"], "not an IP address"),
    ],
)
def test_reset_with_invalid_or_unmatched_target_reports_reason(client, arguments, expected_message):
    client.post("/sms", PHONE_FORM)
    with pytest.raises(CommandError, match=expected_message):
        run_command("reset", *arguments)


@pytest.mark.parametrize("arguments", ["ping", "status k", "reset k", "reset --all --noinput"])
def test_commands_fail_when_store_is_unreachable_or_process_local(
    settings, unreachable_store, arguments
):
    with pytest.raises(CommandError, match="not working"):
        run_command(*arguments.split())
    settings.CACHES = settings.CACHES | {"limiter": settings.CACHES["default"]}
    with pytest.raises(CommandError, match="own memory"):
        run_command(*arguments.split())


def test_ping_reports_available_store():
    assert "is up" in run_command("ping", "--no-color", "-v", "2")


@pytest.fixture
def staff_user(client):
    user = User.objects.create(username="support", is_staff=True)
    user.user_permissions.add(Permission.objects.get(codename="manage_limits"))
    client.force_login(user)
    return user


def test_admin_page_requires_manage_limits_permission(client, staff_user):
    assert ADMIN_URL in client.get("/admin/").text
    assert "sms:{mobile|phone}" in client.get(ADMIN_URL).text
    staff_user.user_permissions.clear()
    assert ADMIN_URL not in client.get("/admin/").text
    assert [client.get(ADMIN_URL).status_code, client.post(ADMIN_URL).status_code] == [403, 403]
    client.logout()
    assert client.get(ADMIN_URL).status_code == 302


def find_button(response, text):
    """Return `{name: value}` for the first button in `response` whose label is `text`."""
    pattern = rf'<button[^>]* name="(\w+)" value="([^"]*)"[^>]*>{text}<'
    return dict([re.search(pattern, response.text).groups()])


@pytest.mark.parametrize("query", ["1 202 555 0100", "(202) 555-0100", "sms:12025550100"])
def test_admin_search_and_reset_clear_counter_and_write_log_entry(client, staff_user, query):
    get_status_codes(client.post, 2, "/sms", PHONE_FORM)
    search_response = client.post(ADMIN_URL, {"q": query})
    assert "1 of 5" in search_response.text
    form = {"q": query} | find_button(search_response, "Unblock")
    client.get(ADMIN_URL, form)
    csrf_client = Client(enforce_csrf_checks=True)
    csrf_client.force_login(staff_user)
    assert csrf_client.post(ADMIN_URL, form).status_code == 403
    assert client.post("/sms", PHONE_FORM).status_code == 429

    first_page, second_page = (
        client.post(ADMIN_URL, form).text for _ in range(2)
    )  # simulate a double submission
    assert "Cleared 1 counter." in first_page
    assert "Cleared." in second_page
    assert "Nothing blocks" in first_page
    assert client.post("/sms", PHONE_FORM).status_code == 200
    entry = LogEntry.objects.get()
    assert (entry.user, entry.object_repr) == (staff_user, "Counters of sms")
    assert "Counters of sms" in client.get("/admin/").text


def test_admin_search_summarizes_only_blocking_limit(client, staff_user, route, clock):
    route(path("sms/", run_doc_examples("docs/recipes.md", "SMS")["send_code"]))
    get_status_codes(client.post, 2, "/sms/", PHONE_FORM)
    clock.advance(2)
    page = client.post(ADMIN_URL, {"q": PHONE_FORM["mobile"]}).text
    assert re.findall("<strong>(Blocked.*?)<", page) == [
        "Blocked for 58 seconds: 1 a minute on /sms/"
    ]
    assert "/sms/ also limits by address (20 an hour)" in page
    assert 'tabindex="-1" autofocus' in page


@pytest.mark.parametrize("query", ["Alice", "alice@example.com", "1.2.3.4"])
def test_admin_search_finds_exhausted_login_counter_without_rejections(client, staff_user, query):
    User.objects.create(username="alice", email="alice@example.com")
    Client().post("/login", {"username": "alice"}, REMOTE_ADDR="1.2.3.4")
    assert (
        "Blocked for 5 minutes: 1 in 5 minutes on /login"
        in client.post(ADMIN_URL, {"q": query}).text
    )
    assert "Cleared 1 counter" in run_command("reset", "username=alice")


def test_admin_page_escapes_query_and_ignores_invalid_reset(client, staff_user):
    assert "Nothing blocks “&lt;b&gt;”" in client.post(ADMIN_URL, {"q": "<b>"}).text
    assert "Cleared." in client.post(ADMIN_URL, {"reset": "k|* clock|"}, follow=True).text
    assert not LogEntry.objects.exists()


def test_admin_page_reports_outage(client, staff_user, unreachable_store):
    form = {"q": "k", "reset": normalize_key("k") + "|"}
    assert "The store is not working" in client.post(ADMIN_URL, form).text
    assert not LogEntry.objects.exists()


def test_admin_controls_require_change_controls_permission_and_are_logged(client, staff_user):
    block_form = {"address": "", "address-kind": "block", "address-address": "8.8.8.0/24"}
    block_form |= {"address-duration": "1h", "address-note": "<i>scraper</i>"}
    override_form = {
        "override": "",
        "override-limit": "sms",
        "override-rate": "9/m",
        "override-duration": "1d",
    }
    override_form |= {"override-values": 'mobile="+1 202 555 0100"'}
    forms = block_form, override_form, {"lift": "x"}
    assert [client.post(ADMIN_URL, form).status_code for form in forms] == [403] * 3
    staff_user.user_permissions.add(Permission.objects.get(codename="change_controls"))

    assert (
        "is not an IP address"
        in client.post(ADMIN_URL, block_form | {"address-address": "8.8"}).text
    )
    assert (
        "Keep the period" in client.post(ADMIN_URL, override_form | {"override-rate": "9/h"}).text
    )
    assert limiter.controls() == []
    assert "&lt;i&gt;scraper" in client.post(ADMIN_URL, block_form, follow=True).text
    client.post(ADMIN_URL, override_form)
    assert get_status_codes(client.post, 2, "/sms", PHONE_FORM) == [200, 200]
    assert Client().get("/home", REMOTE_ADDR="8.8.8.8").status_code == 403
    search_response = client.post(ADMIN_URL, {"q": "8.8.8.8"})
    assert "Blocked for 60 minutes: somebody blocked 8.8.8.0/24." in search_response.text
    client.post(ADMIN_URL, find_button(search_response, "Lift the block"))
    assert Client().get("/home", REMOTE_ADDR="8.8.8.8").status_code == 200
    actual = [log_entry.object_repr[:5] for log_entry in LogEntry.objects.order_by("pk")]
    assert actual == ["block", "overr", "block"]


@pytest.fixture
def controls_user(staff_user):
    staff_user.user_permissions.add(Permission.objects.get(codename="change_controls"))


def test_admin_rejects_block_of_own_ip_address(client, controls_user):
    form = {"address": "", "address-kind": "block", "address-address": "127.0.0.*"}
    form |= {"address-duration": "1h", "address-force": "on"}
    assert "That would block you too" in client.post(ADMIN_URL, form).text
    assert limiter.controls() == []


def test_admin_search_shows_controls_for_client(client, controls_user):
    limiter.block_ip("8.8.8.0/24", note="scraper")
    page = client.post(ADMIN_URL, {"q": "8.8.8.0/24"}).text
    assert "somebody blocked 8.8.8.0/24. Note: scraper" in page
    assert 'name="address-address" value="8.8.8.0/24"' in page

    form = {"override": "", "override-limit": "sms", "override-rate": "9/m"}
    form |= {"override-duration": "1d", "override-values": PHONE_FORM["mobile"]}
    assert "no count for that client" in client.post(ADMIN_URL, form, follow=True).text
    search_response = client.post(ADMIN_URL, {"q": "2025550100"})
    assert search_response.text.count("Override: sms is 9/1m for one client") == 2
    client.post(ADMIN_URL, find_button(search_response, "Lift"))
    assert [control.kind for control in limiter.controls()] == ["block"]


def test_admin_forms_set_action_without_url_fragment(client, controls_user):
    content = client.post(ADMIN_URL, {"q": "k"}).text.partition('id="content-main"')[2]
    assert re.findall(r'<form method="post"(?: action="(.*?)")?', content) == [ADMIN_URL] * 6


def test_admin_page_shows_charts_watched_clients_and_missing_field_warning(
    client, staff_user, clock, caplog
):
    client.post(ADMIN_URL, {"watch": ""})
    for _ in range(101):
        Client().post("/login", {"login": "alice"}, REMOTE_ADDR="8.8.8.8")
    clock.advance(1)
    page = client.get(ADMIN_URL).text
    assert '<path class="rejected" d="M177 24v-23h2v23z"/>' in page
    assert 'name="q" value="8.8.8.8"' in page
    assert "/sms · 1 a minute, 5 a day · sms:{mobile|phone}" in page
    assert "so it counts by address" in page
    assert caplog.text.count("had a value for {username}") == 1


def test_status_labels_direct_call_and_accepts_signal_key():
    keys = []
    signals.limit_exceeded.connect(receiver := lambda key, **_: keys.append(key))
    for _ in range(2):
        limiter.hit("k", "1/m", group="exports")
    signals.limit_exceeded.disconnect(receiver)
    assert "direct call with a group" in run_command("status", *keys)
    assert "Cleared 1 counter" in run_command("reset", *keys)


def test_no_migration_is_missing():
    call_command(
        "makemigrations", "ratelimiter", "--check", "--dry-run", stdout=(output := StringIO())
    )
    assert "No changes" in output.getvalue()


def test_rules_lists_limit_on_model_admin(route):
    @method_decorator(ratelimit("1/m"), "add_view")
    class Users(ModelAdmin):
        pass

    site = AdminSite(name="other")
    site.register(User, Users)
    route(path("other/", site.urls))
    assert "<locals>.Users.add_view ip:{ip}" in run_command("rules")


def test_shared_quota_is_reset_only_by_explicit_key_value(client, staff_user, route):
    route(
        path("org", ratelimit("1/month", key="org:{user.last_name}", group="org")(ok_view)),
        path("own", ratelimit("1/d", key="own:{user.pk}", group="own")(ok_view)),
    )
    alice = Client()
    alice.force_login(User.objects.create(username="alice", last_name="acme"))

    def get_quota_statuses():
        return [alice.get(url).status_code for url in ("/org", "/own")]

    assert get_quota_statuses() == [200, 200]
    assert "1mo" in run_command("status", "alice")
    assert "user.last_name=acme" in run_command("reset", "alice")
    assert get_quota_statuses() == [429, 200]
    search_response = client.post(ADMIN_URL, {"q": "alice"})
    assert "Others may share the counters of user.last_name=acme" in search_response.text
    client.post(ADMIN_URL, find_button(search_response, "Unblock"))
    assert get_quota_statuses() == [429, 200]
    User.objects.create(username="acme", last_name="acme")
    with pytest.raises(CommandError, match="Nothing was cleared"):
        run_command("reset", "acme")
    run_command("reset", "user.last_name=acme", "--limit", "org")
    assert get_quota_statuses() == [200, 429]
