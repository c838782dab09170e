"""Client IP address resolution, allowlists and blocklists, tested through HTTP requests."""

import pytest
from django.test import RequestFactory
from django.urls import path

from django_ratelimiter import client_ip, limiter, ratelimit
from tests.helpers import get_status_codes, ok_view


@pytest.fixture
def get_status(client, configure, route):
    route(path("", ratelimit("1/m")(ok_view)), path("open/", ok_view))

    def get_status(peer, header=None, **meta):
        meta |= {"HTTP_X_FORWARDED_FOR": header} if header else {}
        return client.get("/", REMOTE_ADDR=peer, **meta).status_code

    return get_status


def test_forged_forwarded_header_is_ignored_without_trusted_proxies(get_status, configure):
    configure(ip_whitelist=["9.9.9.9"])
    status_codes = [
        get_status("8.8.8.8", forwarded_ip) for forwarded_ip in ("1.1.1.1", "2.2.2.2", "9.9.9.9")
    ]
    assert status_codes == [200, 429, 429]


@pytest.mark.parametrize(
    ("proxies", "peer", "header", "expected"),
    [
        (["10.0.0.1"], "10.0.0.1", "9.9.9.9, 1.2.3.4", "1.2.3.4"),
        (["10.0.0.*"], "10.0.0.1", "9.9.9.9,1.2.3.4,10.0.0.2", "1.2.3.4"),
        (["10.0.0.1"], "8.8.8.8", "1.2.3.4", "8.8.8.8"),
        (1, "10.0.0.1", "1.2.3.4:5678", "1.2.3.4"),
        (1, "10.0.0.1", "[2001:db8::1]:443", "2001:db8::1"),
        (1, "10.0.0.1", "::ffff:1.2.3.4", "1.2.3.4"),
        (1, "10.0.0.1", "1.2.3.4, unknown", "10.0.0.1"),
        (1, "10.0.0.1", "x" * 100_000, "10.0.0.1"),
        ("2", "10.0.0.1", "9.9.9.9, 1.2.3.4, 5.5.5.5", "1.2.3.4"),
        (0, "10.0.0.1", "1.2.3.4", "10.0.0.1"),
        (1, "", "1.2.3.4", "1.2.3.4"),
        (["10.0.0.1"], "", "1.2.3.4", "1.2.3.4"),
        (None, "", "1.2.3.4", "unknown"),
        (None, "fe80::1%eth0", "", "fe80::1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_client_ip_resolves_from_peer_and_forwarded_header(
    configure, proxies, peer, header, expected
):
    configure(trusted_proxies=proxies)
    request = RequestFactory().get("/", REMOTE_ADDR=peer, HTTP_X_FORWARDED_FOR=header)
    assert client_ip(request) == expected


def test_invalid_forwarded_ip_gets_no_new_counter_or_exemption(get_status, configure):
    configure(trusted_proxies=1, ip_whitelist=["10.0.0.1"])
    status_codes = [
        get_status("10.0.0.1", invalid_ip) for invalid_ip in ("unknown", "1.2.3", "\0é")
    ]
    assert status_codes == [200, 429, 429]


def test_ip_header_setting_selects_client_ip_header(get_status, configure):
    configure(trusted_proxies=1, ip_header="cf-connecting-ip")
    client_ips = "1.1.1.1", "2.2.2.2", "2.2.2.2"
    status_codes = [
        get_status("10.0.0.1", "5.5.5.5", HTTP_CF_CONNECTING_IP=ip) for ip in client_ips
    ]
    assert status_codes == [200, 200, 429]


def test_unix_socket_without_forwarded_header_shares_counter_and_logs_once(
    get_status, configure, caplog
):
    configure(trusted_proxies=1, ip_whitelist=["0.0.0.0/0", "::/0"])
    assert [get_status(""), get_status(""), get_status("")] == [200, 429, 429]
    assert caplog.text.count("Unix socket") == 1


def test_ipv6_addresses_in_one_prefix_share_counter(get_status, configure):
    peers = "2001:db8:0:1::1", "2001:DB8:0:1:0:0:0:2", "2001:db8:0:2::1"
    assert [get_status(peer) for peer in peers] == [200, 429, 200]
    configure(ipv6_prefix=48)
    assert [get_status(peer) for peer in peers] == [200, 429, 429]


def test_ipv4_mapped_address_shares_counter_with_ipv4_address(get_status):
    status_codes = [get_status(peer) for peer in ("::ffff:1.2.3.4", "1.2.3.4", "::ffff:5.6.7.8")]
    assert status_codes == [200, 429, 200]


def test_allowlist_matches_full_ip_address_and_skips_redis(get_status, configure, server):
    configure(ip_whitelist=["2001:db8::1"])
    initial_round_trips = server.count_round_trips()
    assert [get_status("2001:db8::1") for _ in range(3)] == [200] * 3
    assert server.count_round_trips() == initial_round_trips
    assert [get_status("2001:db8::2") for _ in range(2)] == [200, 429]


def test_allowlisted_untrusted_proxy_does_not_exempt_forwarded_clients(
    get_status, configure, caplog
):
    configure(ip_whitelist=["127.0.0.1"], trusted_proxies=["10.0.0.1"])
    assert [get_status("127.0.0.1", f"5.5.5.{index}") for index in range(3)] == [200, 429, 429]
    assert caplog.text.count("trusted_proxies") == 1
    assert get_status("127.0.0.1") == 200


def test_is_ip_whitelisted_accepts_ip_address_or_request(configure, rf):
    configure(ip_whitelist=["10.*.*.*"])
    candidates = "10.1.2.3", rf.get("/", REMOTE_ADDR="10.0.0.1"), "11.1.2.3", "junk", rf.get("/")
    actual = [limiter.is_ip_whitelisted(candidate) for candidate in candidates]
    assert actual == [True, True, False, False, False]


def test_blocklist_returns_403_unless_ip_is_allowlisted(get_status, configure, optional_middleware):
    configure(ip_blacklist=["6.6.6.0/24"], ip_whitelist=["6.6.6.1"])
    assert [get_status("6.6.6.6"), get_status("6.6.6.1"), get_status("7.7.7.7")] == [403, 200, 200]


def test_middleware_applies_blocklist_to_every_url(get_status, configure, client):
    configure(ip_blacklist=["127.0.0.1"])
    status_codes = get_status_codes(client.get, 1, "/open/")
    status_codes += get_status_codes(client.get, 1, "/none/")
    assert status_codes == [403, 403]


def test_nat64_client_counts_by_embedded_ipv4_without_inheriting_trust(get_status, configure):
    configure(ip_whitelist="203.0.113.9", trusted_proxies="203.0.113.9")
    peers = "64:ff9b::198.51.100.1", "64:ff9b::203.0.113.9", "198.51.100.1"
    assert [get_status(peer) for peer in peers] == [200, 200, 429]
    assert get_status("64:ff9b::203.0.113.9", "5.5.5.5") == 429


@pytest.mark.parametrize("ip_address", ["2001:db8::6", "198.51.100.1"])
@pytest.mark.parametrize("port", [443, 50123])
def test_client_ip_strips_port_from_cloudfront_header(configure, rf, ip_address, port):
    configure(trusted_proxies=1, ip_header="CloudFront-Viewer-Address")
    assert (
        client_ip(rf.get("/", HTTP_CLOUDFRONT_VIEWER_ADDRESS=f"{ip_address}:{port}")) == ip_address
    )
