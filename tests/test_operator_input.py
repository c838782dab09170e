"""Settings and arguments as people type them give the clean result, or name the cause."""

import pytest
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.urls import path, re_path

from django_ratelimiter import client_ip, limiter, ratelimit
from django_ratelimiter.core.rates import format_rates, parse_duration, parse_rates
from tests.helpers import get_status_codes, ok_view, run_command

pytestmark = pytest.mark.usefixtures("configure")


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("50,000/month", "50000/1mo"),
        ("5/m,1,000/d", "5/1m; 1000/1d"),
        ("10K/d", "10000/1d"),
        ("1000/year", "1000/12mo"),
        ("100 requests per minute", "100/1m"),
        ("5/m;", "5/1m"),
        ("50 a month", "50/1mo"),
        ("1,200 an hour", "1200/1h"),
        ("5 in 10 minutes", "5/10m"),
        ("5/500ms", "5/500ms"),
    ],
)
def test_rate_is_parsed_and_its_formatted_text_is_read_back(text, expected_text):
    assert format_rates(parse_rates(text)) == expected_text
    assert parse_rates(expected_text) == parse_rates(text)


@pytest.mark.parametrize("text", ["0.5/s", "0,5/s", "0,500/s", "1.000/d", "1.5k/d"])
def test_fractional_rate_names_the_cause(text):
    with pytest.raises(ImproperlyConfigured, match="not an integer"):
        parse_rates(text)


@pytest.mark.parametrize(
    ("text", "expected_ms"), [("900", 900_000), ("500ms", 500), ("1y", 365 * 86_400_000)]
)
def test_duration_is_parsed(text, expected_ms):
    assert parse_duration(text) == expected_ms


@pytest.mark.parametrize(
    ("ban", "expected_message"),
    [("6M", "minute or a month"), ("3,600", "not a duration"), ("1,5h", "not a duration")],
)
def test_ambiguous_ban_is_rejected(ban, expected_message):
    with pytest.raises(ImproperlyConfigured, match=expected_message):
        ratelimit("1/m", ban=ban)(ok_view)


@pytest.mark.parametrize("separator", [" ", "\n", "\r\n", ";", " | ", ", "])
def test_rule_paths_accept_any_separator(configure, route, client, separator):
    route(re_path("", ok_view))
    paths, excluded_paths = f"/a/{separator}/b/{separator}", f"/a/x{separator}/b/x"
    configure(rules=[{"rate": "0/m", "path": paths, "exclude": excluded_paths}])
    statuses = [client.get(url).status_code for url in ("/a/", "/b/", "/a/x", "/b/x", "/c/")]
    assert statuses == [429, 429, 200, 200, 200]


def test_space_within_a_path_must_be_encoded(configure, route, client):
    route(re_path("", ok_view))
    with pytest.raises(ImproperlyConfigured, match="/my%20files/"):
        configure(rules=[{"rate": "0/m", "path": "/my files/"}])
    configure(rules=[{"rate": "0/m", "path": "/my%20files/"}])
    assert client.get("/my files/").status_code == 429


def test_address_list_accepts_comments_and_netmasks(configure):
    configure(
        ip_blacklist="\ufeff; Last-Modified: x\r\n1.1.1.0/24 ; SBL1\n# 2.2.2.2\n; At 10:00:00\n"
        "3.3.3.3; 4.4.4.4;2001:db8::1 # 2.2.2.2\n203.0.113.0 255.255.255.0"
    )
    addresses = "1.1.1.9", "3.3.3.3", "4.4.4.4", "2001:db8::1", "203.0.113.9"
    assert all(map(limiter.is_ip_blocked, addresses))
    assert not any(map(limiter.is_ip_blocked, ["2.2.2.2", "255.255.255.0"]))


@pytest.mark.parametrize("text", ["1.1.1.1;;2.2.2.2", ";1.1.1.1;2.2.2.2", "1.1.1.1 ; ; 2.2.2.2"])
def test_semicolon_before_an_address_is_a_separator(configure, text):
    configure(ip_blacklist=text)
    assert all(map(limiter.is_ip_blocked, ["1.1.1.1", "2.2.2.2"]))


@pytest.mark.parametrize("text", ["1.1.1.1;localhost", "1.1.1.1 ; l.2.3.5;6.6.6.6"])
def test_invalid_entry_is_not_a_comment(configure, text):
    with pytest.raises(ImproperlyConfigured, match="not an IP address"):
        configure(ip_blacklist=text)


def test_settings_accept_text_from_the_environment(configure, rf):
    configure(ip_header="http_x_real_ip", trusted_proxies="1", headers="false")
    request = rf.get("/", HTTP_X_REAL_IP="8.8.8.8")
    assert client_ip(request) == "8.8.8.8"
    assert "RateLimit" not in ratelimit("9/m")(ok_view)(request)
    with pytest.raises(ImproperlyConfigured, match="number of proxies"):
        configure(trusted_proxies="*")


@pytest.mark.parametrize(
    ("address", "expected_target"),
    [
        ("203.0.113.9:443", "203.0.113.9"),
        ("[2a00:1450::1]:443", "2a00:1450::/64"),
        ("203.0.113.0 255.255.255.0", "203.0.113.0/24"),
    ],
)
def test_block_accepts_a_port_or_a_netmask(address, expected_target):
    run_command("Block", address)
    assert [control.target for control in limiter.controls()] == [expected_target]


def test_unblock_names_the_actions_to_use():
    with pytest.raises(CommandError, match=r"lift ADDRESS.*reset CLIENT"):
        run_command("unblock", "203.0.113.9")


@pytest.mark.django_db
class TestOverrideTarget:
    @pytest.fixture(autouse=True)
    def _create_users(self, route):
        route(
            path("", ratelimit("1/m", key="u:{user}", group="calls")(ok_view)),
            path("name/", ratelimit("1/m", key="n:{user.first_name}", group="names")(ok_view)),
        )
        User.objects.create_user("alice", pk=3, first_name="A")
        User.objects.create_user("3", pk=4)

    @pytest.mark.parametrize(
        ("argument", "expected_pk"), [("user=3", 3), ("username=3", 4), ("4", 4), (" Alice", 3)]
    )
    def test_override_applies_to_the_named_user(self, client, argument, expected_pk):
        run_command("override", "calls", "2", argument)
        for user in User.objects.all():
            client.force_login(user)
            allowed_count = get_status_codes(client.get, 3, "/").count(200)
            assert allowed_count == (2 if user.pk == expected_pk else 1)

    @pytest.mark.parametrize(
        ("argument", "expected_message"),
        [("3", r"user=3.*username=3"), ("bobb", "No user"), ("username=bobb", "No user")],
    )
    def test_ambiguous_or_unknown_user_is_rejected(self, argument, expected_message):
        with pytest.raises(CommandError, match=expected_message):
            run_command("override", "calls", "2", argument)
        assert limiter.controls() == []

    @pytest.mark.parametrize("argument", ["user.first_name= A", "user.first_name=A\r"])
    def test_whitespace_around_a_value_is_ignored(self, client, argument):
        run_command("override", "names", "2", argument)
        client.force_login(User.objects.get(pk=3))
        assert get_status_codes(client.get, 3, "/name/") == [200, 200, 429]
