"""Parsing of rates, key templates, IP address lists and forwarded headers."""

import ipaddress
from contextlib import suppress
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.test import RequestFactory
from hypothesis import given
from hypothesis import strategies as st

from django_ratelimiter import limiter, make_key, normalize_key, ratelimit
from django_ratelimiter.core.rates import parse_rates
from django_ratelimiter.core.types import Period
from django_ratelimiter.keys.addresses import NetworkSet, format_address, parse_address
from django_ratelimiter.keys.clients import ClientResolver
from django_ratelimiter.keys.templates import INTERNAL_KEY_PREFIX, parse_template

UNIT_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
whitespace_strategy = st.text(" \t", max_size=2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5/m", [(5, 60)]),
        ("5/10m", [(5, 600)]),
        ("100/hour", [(100, 3600)]),
        ("100 per 2 days", [(100, 172_800)]),
        ("\ufeff 5 / H ", [(5, 3600)]),
        ("0/m", [(0, 60)]),
        ("1/m; 5/d,9/w", [(1, 60), (5, 86_400), (9, 604_800)]),
        ((5, timedelta(minutes=2)), [(5, 120)]),
        ((5, 0.5), [(5, 0.5)]),
    ],
)
def test_parse_rates_accepts_strings_and_pairs(text, expected):
    assert parse_rates(text) == [(limit, Period(seconds * 1000)) for limit, seconds in expected]


@pytest.mark.parametrize("text", ["5/decade", "5/0s", "-1/m", "5/m x", "", "5", 5])
def test_invalid_rate_error_shows_valid_example(text):
    with pytest.raises(ImproperlyConfigured, match='"5/m"'):
        ratelimit(text)


@pytest.mark.parametrize("pair", [(-1, 60), (5, 0), (5, float("nan")), (2.5, 60), (10**15, 60)])
def test_invalid_limit_or_period_raises(pair):
    with pytest.raises(ValueError, match=r"integer|duration"):
        limiter.hit("k", *pair)


def test_float_limit_is_rejected_after_equal_integer_is_cached():
    limiter.peek("k", 7, 60)
    with pytest.raises(ValueError, match="integer"):
        limiter.peek("k", 7.0, 60)


@pytest.mark.parametrize("cost", [0, -1, 1.5, "2", True])
def test_invalid_cost_raises(cost):
    with pytest.raises(ValueError, match="from 1 up"):
        limiter.hit("k", "5/m", cost=cost)


def test_string_in_period_position_raises_type_error():
    for call in lambda: ratelimit("5/m", "user:{user}"), lambda: limiter.check("k", "5/m", "Slow"):
        with pytest.raises(TypeError, match="by keyword"):
            call()


@given(
    st.integers(0, 10**9),
    st.integers(1, 500),
    st.sampled_from(sorted(UNIT_SECONDS)),
    whitespace_strategy,
    st.data(),
)
def test_parse_rates_accepts_any_unit_form_and_whitespace(limit, count, unit, space, data):
    unit_name = data.draw(st.sampled_from([unit, unit[0], unit + "s", unit.upper()]))
    text = space.join(
        ["", str(limit), data.draw(st.sampled_from(["/", "per"])), str(count), unit_name, ""]
    )
    assert parse_rates(text) == [(limit, Period(count * UNIT_SECONDS[unit] * 1000))]


@given(st.text("0123456789/;, smhdwper-.", max_size=12) | st.text(max_size=12))
def test_parse_rates_returns_valid_rates_or_raises_for_any_text(text):
    with suppress(ImproperlyConfigured):
        assert all(limit >= 0 and period.duration_ms >= 1000 for limit, period in parse_rates(text))


@pytest.mark.parametrize(
    ("template", "expected_key"),
    [
        ("user:{uid}", "user:7"),
        ("user/:uid", "user/7"),
        ("user::uid", "user:7"),
        ("login:form:{ uid }", "login:form:7"),
        ("{uid}:form", "7:form"),
        ("{route.uid|EXACT}", "7"),
    ],
)
def test_make_key_supports_every_placeholder_syntax(template, expected_key):
    assert make_key(template, uid=7) == expected_key


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        ("usr", '"*"'),
        ("login:form", "no placeholder"),
        ("sms:{mobile", "unmatched brace"),
        ("{a|nope}", "exact, network, phone"),
        ("{}", "{name}"),
        ("{profile.email}", "{body.name}"),
        ("{user or ip}", "only fields that the client sends"),
        ("post:password", "Never key by a password"),
        ("post:x", "{body.x}"),
        ("header:x-real-ip", "{header.x-real-ip}"),
    ],
)
def test_invalid_template_raises_at_decoration(template, expected_message):
    with pytest.raises(ImproperlyConfigured) as exc_info:
        ratelimit("5/m", key=template)
    assert expected_message in str(exc_info.value)


def test_make_key_normalizes_values_and_validates_names():
    assert (
        make_key("login:{username}:{ip}", username=" Alice", ip="::ffff:1.2.3.4")
        == "login:alice:1.2.3.4"
    )
    assert make_key("ip", ip="2001:DB8::7") == "ip:2001:db8::/64"
    assert make_key("{body.user.email}", email="A@x.io") == "a@x.io"
    assert make_key("sms:{mobile}", ip="1.2.3.4").startswith(INTERNAL_KEY_PREFIX)
    with pytest.raises(ValueError, match="Did you mean 'mobile'"):
        make_key("sms:{mobile}", mobil="1")
    with pytest.raises(ValueError, match="needs a value for 'mobile'"):
        make_key("sms:{mobile}")


values_strategy = st.lists(st.text("ab:\\^-", min_size=1, max_size=3), min_size=3, max_size=3)


@given(
    st.sampled_from(["{a}:{b}:{c}", "{a}{b}{c}", "{a}-:{b}\\{c}:", "{a}a{b}ab{c}"]),
    values_strategy,
    st.data(),
)
def test_distinct_values_produce_distinct_keys(text, first_values, data):
    template = parse_template(text)
    # Split the same joined text at other offsets, which is the most likely collision.
    joined = data.draw(st.sampled_from([":", "", "a", "\\", "-:"])).join(first_values)
    first_offset, second_offset = sorted(
        data.draw(st.sets(st.integers(1, len(joined) - 1), min_size=2, max_size=2))
    )
    separator_length = data.draw(st.integers(0, 1))
    second_values = [
        joined[:first_offset],
        joined[first_offset + separator_length : second_offset],
        joined[second_offset + separator_length :],
    ]
    assert (template.render_key(first_values) == template.render_key(second_values)) == (
        first_values == second_values
    )


@given(st.text("{}:|.ab*ip ", max_size=12))
def test_parse_template_returns_variable_template_or_raises_for_any_text(text):
    with suppress(ImproperlyConfigured):
        template = parse_template(text)
        first_key, second_key = (
            template.render_key([value] * len(template.placeholders)) for value in "12"
        )
        assert first_key != second_key or text.strip() == "*"


@given(st.text(st.characters()), st.text(max_size=20))
def test_normalized_key_is_valid_in_any_cache_backend(raw_key, namespace):
    name = normalize_key(raw_key, namespace)
    assert name.isascii()
    assert name.isprintable()
    assert set(name).isdisjoint(" *?[\\")
    assert name != normalize_key(raw_key + "x", namespace)


@pytest.mark.parametrize(
    ("entries", "included_ip", "excluded_ip"),
    [
        (["192.168.1.7/24"], "192.168.1.200", "192.168.2.1"),
        ([" 10.0.0.1 "], "::ffff:10.0.0.1", "10.0.0.10"),
        ("10.0.0.1, 10.0.0.2", "10.0.0.2", "10.0.0.3"),
        (["10.*.0.1"], "10.77.0.1", "10.77.1.1"),
        (["2001:DB8::/32"], "2001:db8:5::1", "2001:db9::1"),
        (["::/0"], "::1", "1.2.3.4"),
        (["0.0.0.0/0"], "1.2.3.4", "::1"),
        (["::ffff:1.2.3.0/120"], "1.2.3.4", "1.2.4.4"),
    ],
)
def test_ip_address_list_matches_every_entry_format(entries, included_ip, excluded_ip):
    networks = NetworkSet(entries)
    actual = [parse_address(ip_address) in networks for ip_address in (included_ip, excluded_ip)]
    assert actual == [True, False]


@pytest.mark.parametrize("entry", ["10.0.0.300", "10.*", "1*.0.0.1", "example.com", "::1/200"])
def test_invalid_ip_address_list_entry_is_named_in_error(entry):
    with pytest.raises(ImproperlyConfigured) as exc_info:
        NetworkSet(["10.0.0.1", entry])
    assert repr(entry) in str(exc_info.value)


ip_address_strategy = st.ip_addresses().filter(
    lambda ip_address: not getattr(ip_address, "ipv4_mapped", None)
)


@given(ip_address_strategy, st.data())
def test_network_membership_matches_ipaddress_module(ip_address, data):
    bits = ip_address.max_prefixlen
    network = ipaddress.ip_network((ip_address, data.draw(st.integers(0, bits))), strict=False)
    adjacent_address = type(ip_address)(int(ip_address) ^ 1 << data.draw(st.integers(0, bits - 1)))
    networks = NetworkSet([f"{ip_address}/{network.prefixlen}"])
    if not getattr(adjacent_address, "ipv4_mapped", None):
        assert (parse_address(adjacent_address.exploded) in networks) == (
            adjacent_address in network
        )
    assert ipaddress.ip_address(format_address(parse_address(ip_address.exploded))) == ip_address


def resolve_client(header, proxies):
    clients = ClientResolver(NetworkSet("9.9.9.9"), NetworkSet(()), proxies, "X-Forwarded-For", 64)
    request = RequestFactory().get("/", REMOTE_ADDR="10.0.0.1", HTTP_X_FORWARDED_FOR=header)
    return clients.resolve_request(request)


@given(
    st.text() | st.text("9.,:[]% ") | st.just("9.9.9.9"),
    st.sampled_from([2, NetworkSet("10.0.0.0/8")]),
)
def test_forwarded_entries_before_client_ip_are_ignored(forged_prefix, proxies):
    client = resolve_client(f"{forged_prefix}, 1.2.3.4:80, 10.0.0.2", proxies)
    assert (client.ip, client.is_exempt) == ("1.2.3.4", False)


@given(st.text() | st.text("19af.,:[]% "))
def test_any_forwarded_header_resolves_to_valid_ip_address(header):
    assert ipaddress.ip_address(resolve_client(header, 1).ip)
