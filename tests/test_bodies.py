"""The limiter counts the value that the view reads, for any body, type, charset or query string."""

import json
import random
from urllib.parse import urlencode

import pytest
from asgiref.sync import async_to_sync
from django.core.handlers.asgi import ASGIRequest
from django.http import JsonResponse
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart
from django.urls import path
from ninja import Body, Form, NinjaAPI, Schema
from ninja.decorators import decorate_view
from rest_framework import parsers
from rest_framework.decorators import api_view
from rest_framework.response import Response
from rest_framework.views import APIView

from django_ratelimiter import make_key, normalize_key, ratelimit
from django_ratelimiter.core.result import get_decisions
from django_ratelimiter.keys import bodies
from tests.helpers import get_status_codes, ok_view

pytestmark = pytest.mark.usefixtures("configure")

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
KEY = "sms:{mobile}"
CONTENT_TYPES = [
    JSON,
    FORM,
    MULTIPART_CONTENT,
    "text/plain",
    "application/xml",
    "",
    "Application/JSON",
]
CONTENT_TYPES += [
    "*/*",
    "*/x-www-form-urlencoded",
    f"multipart/*; boundary={BOUNDARY}",
    "application/*",
]
CHARSETS = ["utf-8", "UTF8", "latin-1", "utf-16", "utf-16-be", "utf-32", "utf-7", "unicode_escape"]


class ColonParser(parsers.BaseParser):
    media_type = "application/xml"

    def parse(self, stream, *_):
        name, _, value = stream.read().decode(errors="replace").partition(":")
        return {name: value}


class Phone(Schema):
    mobile: str


def django_view(request):
    read_values = [request.GET.get("mobile"), request.POST.get("mobile")]
    try:
        read_values.append(json.loads(request.body)["mobile"])
    except Exception:
        read_values.append(None)
    return JsonResponse({"read": read_values})


def build_drf_class():
    class SendView(APIView):
        authentication_classes = ()
        parser_classes = (
            parsers.JSONParser,
            parsers.FormParser,
            parsers.MultiPartParser,
            ColonParser,
        )

        def post(self, request):
            body_value = request.data.get("mobile") if hasattr(request.data, "get") else None
            return Response({"read": [request.query_params.get("mobile"), body_value]})

    return SendView


def build_drf_handler_view(limit):
    cls = build_drf_class()
    cls.post = limit(cls.post)
    return cls.as_view()


def build_ninja_urls(decorator, source):
    def view(request, phone: source[Phone]):
        return {"read": [request.GET.get("mobile"), phone.mobile]}

    api = NinjaAPI(docs_url=None, openapi_url=None)
    api.post("/")(decorator(view))
    return api.urls


PLACEMENTS = {
    "Django": lambda limit: limit(django_view),
    "DRF, class": lambda limit: limit(build_drf_class()).as_view(),
    "DRF, handler": build_drf_handler_view,
    "Ninja, handler": lambda limit: build_ninja_urls(limit, Body),
    "Ninja, decorate_view": lambda limit: build_ninja_urls(decorate_view(limit), Body),
    "Ninja, form": lambda limit: build_ninja_urls(limit, Form),
    "rule, Django": lambda limit: django_view,
    "rule, DRF": lambda limit: build_drf_class().as_view(),
    "rule, Ninja": lambda limit: build_ninja_urls(lambda view: view, Body),
}


def build_random_request(rng):
    def choose_values():
        return rng.choices(
            ["111", "111", "222", "é", "+ADE-", "\\x31", ""], k=rng.choice([1, 1, 1, 2])
        )

    values, charset = choose_values(), rng.choice(CHARSETS)
    members = ", ".join(f'"mobile": {json.dumps(value, ensure_ascii=False)}' for value in values)
    matching_type, body = rng.choice(
        [
            (JSON, f"{{{members}}}".encode(rng.choice([charset, "utf-8", "utf-8-sig"]))),
            (JSON, f'{{"a": "&mobile=333&", {members}}}'.encode()),
            (JSON, f"[{{{members}}}]".encode()),
            (FORM, urlencode({"mobile": values}, doseq=True).encode()),
            (MULTIPART_CONTENT, encode_multipart(BOUNDARY, {"mobile": values})),
            ("application/xml", f"mobile:{values[0]}".encode()),
        ]
    )
    body += rng.choice([b""] * 9 + [b"\\", b"+A", b"\xff"])
    content_type = rng.choice([matching_type, matching_type, rng.choice(CONTENT_TYPES)])
    content_type += rng.choice(["", "", f"; charset={charset}"])
    query = rng.choice(["", "", urlencode({"mobile": choose_values()}, doseq=True)])
    return f"/?{query}", body, content_type


@pytest.mark.parametrize("placement_name", PLACEMENTS)
def test_counted_key_matches_value_read_by_view(client, route, configure, placement_name):
    configure(rules=[{"rate": "9999/m", "key": KEY}] if placement_name.startswith("rule") else [])
    route(path("", PLACEMENTS[placement_name](ratelimit("9999/m", key=KEY))))
    ip_key, value_key_count = normalize_key(make_key(KEY, ip="127.0.0.1")), 0
    client.raise_request_exception = False  # the view itself may raise on a malformed body
    for seed in range(300):
        url, body, content_type = request_data = build_random_request(random.Random(seed))
        response = client.generic("POST", url, body, CONTENT_TYPE=content_type)
        if response.status_code != 200:
            continue
        [counter_status] = get_decisions(response.wsgi_request.ratelimit)[0].statuses
        if counter_status.permit_request.key != ip_key:
            read_values = {
                normalize_key(make_key(KEY, mobile=value))
                for value in response.json()["read"]
                if value
            }
            assert read_values <= {counter_status.permit_request.key}, request_data
            value_key_count += len(read_values)
    assert value_key_count > 20


@pytest.fixture
def post_sms(client, route):
    limit = ratelimit("1/m; 5/d", key="sms:{mobile|phone}")
    route(
        path("", ratelimit("20/h")(limit(ok_view))), path("drf", api_view(["POST"])(limit(ok_view)))
    )
    return lambda body, content_type=JSON, url="/": client.generic(
        "POST", url, body, CONTENT_TYPE=content_type
    )


@pytest.mark.parametrize(
    ("body", "content_type", "expected_detail"),
    [
        ("{" + ('"mobile": "' + "\u0301\u0316" * 2000 + '",') * 300 + '"a": 1}', JSON, "too often"),
        ("mobile=1", f"{MULTIPART_CONTENT}; charset=punycode", "charset"),
        ('{"mobile": "1"}', f"{JSON}; charset=bz2_codec", "charset"),
        ('{"mobile": "1"}\\', f"{JSON}; charset=unicode_escape", "charset"),
        ('+AHs-"mobile": "+ADE-11"}', f"{JSON}; charset=utf-7", "charset"),
        ("mobile=1", f"{FORM}; charset=rot13", "charset"),
        ('{"mobile": "٥"}', f"{JSON}; charset=latin-1", "another charset"),
        ("mobile=1", "*/x-www-form-urlencoded", "wildcard"),
        ("mobile=1", "multipart/*", "wildcard"),
    ],
    ids=lambda value: value[:30],
)
def test_ambiguous_body_is_rejected_with_400(post_sms, body, content_type, expected_detail):
    response = post_sms(body, content_type)
    assert response.status_code == 400
    assert expected_detail in response.json()["detail"]


def test_invalid_requests_count_against_ip_limit(post_sms):
    assert get_status_codes(post_sms, 100, "mobile=1&mobile=2", FORM) == [400] * 20 + [429] * 80


def test_invalid_requests_count_as_missing_value_without_ip_limit(post_sms):
    assert get_status_codes(post_sms, 2, "mobile=1&mobile=2", FORM, "/drf") == [400, 429]


def test_large_body_is_read_only_after_ip_limit_allows_request(post_sms, monkeypatch):
    read_calls, original_read = [], bodies.parse_body
    monkeypatch.setattr(
        bodies, "parse_body", lambda request: read_calls.append(1) or original_read(request)
    )
    body = json.dumps({"mobile": "1", "pad": [[]] * 5000})
    assert get_status_codes(post_sms, 30, body) == [200] + [429] * 29
    assert len(read_calls) == 20


def test_body_without_content_length_is_not_read_when_ip_limit_rejects(tmp_path):
    view = async_to_sync(ratelimit("0/h")(ratelimit("1/m", key=KEY)(unreachable_view)))
    (tmp_path / "body").write_bytes(b" " * 20_000)
    with (tmp_path / "body").open("rb") as stream:
        assert (
            view(
                ASGIRequest({"path": "/", "method": "POST", "client": ("8.8.8.8", 1)}, stream)
            ).status_code
            == 429
        )
        assert stream.tell() == 0


async def unreachable_view(request):
    raise AssertionError


def test_drf_handler_parses_body_once_and_preserves_parse_error(post_sms, monkeypatch):
    monkeypatch.setattr(bodies, "parse_body", None)
    assert get_status_codes(post_sms, 2, '{"mobile": "1"}', JSON, "/drf") == [200, 429]
    error_response = post_sms("{bad", JSON, "/drf")
    assert (error_response.status_code, error_response.json()["detail"][:16]) == (
        400,
        "JSON parse error",
    )
    assert post_sms("{bad", JSON, "/drf").status_code == 429


@pytest.mark.parametrize(
    ("variants", "expected_key"),
    [
        (
            ["+1 202 555 0100", "(202) 555-0100", "011 1 202 555 0100", "1.202.555.0100"],
            "12025550100",
        ),
        (
            ["2025550100x1", "+12025550100 ext. 2", "202-555-0100;ext=3", "2025550100#4"],
            "12025550100",
        ),
        (["202a555b0100", "2025550100x" + "1" * 99, "202" + " " * 900 + "5550100"], "12025550100"),
        (["+44 (0)20 7946 0000", "+44 20 7946 0000", "442079460000"], "442079460000"),
        (
            [f"+1 202 555 2222{suffix}" for suffix in ("\tx9", " " * 9 + "x7", " – x9", "-2#")]
            + ["+1 202 555 ABCA", "tel:555-2222;phone-context=+1-202"],
            "12025552222",
        ),
        (["555 0100", "555-0100 x7"], "5550100"),
        (["12a3"], "123"),
    ],
)
def test_phone_filter_normalizes_variants_to_one_key(variants, expected_key):
    assert {make_key("{n|phone}", n=variant) for variant in variants} == {expected_key}


def test_ambiguous_phone_number_falls_back_to_ip_key():
    values = {"n": "+49 30 123456-2#", "ip": "8.8.8.8"}
    assert make_key("{n|phone}", **values) == make_key("{n|phone}", ip="8.8.8.8")


def test_too_deeply_nested_json_is_not_parsed_as_form(rf):
    body = '{"mobile": "1", "x": "&mobile=2&", "rows": ' + "[" * 900_000
    assert bodies.parse_body(rf.post("/", body, "application/x-www-form-urlencoded")) is None


def test_wildcard_content_type_is_accepted_without_body(client, route):
    route(path("", ratelimit("1/m", key="{q}")(ok_view)))
    assert get_status_codes(client.get, 2, "/?q=a", CONTENT_TYPE="*/*") == [200, 429]


def test_ip_limit_with_skip_if_is_enforced_before_reading_large_body(route, client, monkeypatch):
    ip_limit = ratelimit("0/m", skip_if=lambda request: False)
    route(path("", ip_limit(ratelimit("1/m", key="{q}")(ok_view))))
    monkeypatch.setattr(bodies, "parse_body", None)
    assert client.post("/", {"q": "a" * 20_000}, JSON).status_code == 429


@pytest.mark.parametrize(
    "overrides", [{"LANGUAGE_CODE": "en-gb"}, {"PHONENUMBER_DEFAULT_REGION": "gb"}]
)
def test_phone_filter_takes_default_region_from_settings(settings, overrides):
    for name, value in overrides.items():
        setattr(settings, name, value)
    assert make_key("{n|phone}", n="020 7946 0000") == "442079460000"
