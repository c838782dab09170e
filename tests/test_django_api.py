"""Assumptions about Django, which must hold on every supported version."""

from functools import partial

import http_sf
import pytest
from asgiref.sync import async_to_sync
from django.http import HttpRequest
from django.http.multipartparser import MultiPartParser
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart

from django_ratelimiter import limiter, make_key, ratelimit, signals
from tests.helpers import async_ok_view, get_status_codes, ok_view

pytestmark = pytest.mark.usefixtures("configure")


@pytest.mark.parametrize("is_async", [False, True])
def test_failing_partial_receiver_is_logged_and_later_receivers_run(rf, caplog, is_async):
    def raise_error(message, **kwargs):
        raise RuntimeError(message)

    def record_limit(limit, **kwargs):
        limit_names.append(limit)

    limit_names, failing_receiver = [], partial(raise_error, "receiver failed")
    limit = ratelimit("0/m", group="closed")
    view = async_to_sync(limit(async_ok_view)) if is_async else limit(ok_view)
    for receiver in failing_receiver, record_limit:
        signals.limit_exceeded.connect(receiver)
    try:
        assert view(rf.get("/")).status_code == 429
    finally:
        for receiver in failing_receiver, record_limit:
            signals.limit_exceeded.disconnect(receiver)
    assert "receiver failed" in caplog.text
    assert limit_names == ["closed"]


@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_multipart_field_is_counted_by_its_value(rf, method):
    body = encode_multipart(BOUNDARY, {"mobile": "123"})
    ratelimit("9/m", key="sms:{mobile}")(ok_view)(rf.generic(method, "/", body, MULTIPART_CONTENT))
    assert limiter.attempts("sms:123") == 1


def test_programming_error_while_parsing_is_not_swallowed(rf, monkeypatch):
    monkeypatch.delattr(MultiPartParser, "parse")
    with pytest.raises(AttributeError):
        ratelimit("9/m", key="{mobile}")(ok_view)(rf.post("/", {"mobile": "1"}))


@pytest.mark.parametrize(
    "part_headers",
    [
        b"Content-Disposition: form-data; name*=nonsense'en'%ff",
        b'Content-Disposition: form-data; name="mobile"\r\nContent-Transfer-Encoding: base64',
        b'Content-Disposition: form-data; name="mobile"; filename="a"\r\nContent-Length: x',
        b"\xff\xfe: \xff",
        b"X: " + b"a" * 5000,
    ],
)
@pytest.mark.parametrize("content_type", ["multipart/form-data; boundary=B", "multipart/form-data"])
def test_malformed_multipart_body_is_still_limited(rf, part_headers, content_type):
    def send_request():
        body = b"--B\r\n" + part_headers + b"\r\n\r\n1\r\n--B--\r\n"
        return view(rf.generic("POST", "/", body, content_type))

    view = ratelimit("1/m", key="{mobile}")(ok_view)
    assert get_status_codes(send_request, 2) == [200, 429]


def test_bare_request_with_a_body_key_is_counted_by_ip_address():
    request = HttpRequest()
    request.META["REMOTE_ADDR"] = "8.8.8.8"
    assert get_status_codes(ratelimit("1/m", key="{mobile}")(ok_view), 2, request) == [200, 429]
    assert limiter.attempts(make_key("{mobile}", ip="8.8.8.8")) == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((5, 0.1), {"q": 5}),
        ((5, 1.5), {"q": 5}),
        ((5, 1), {"q": 5, "w": 1}),
        (("5/month",), {"q": 5, "w": 30 * 86_400}),
    ],
)
def test_policy_header_has_a_window_only_for_whole_seconds(rf, arguments, expected):
    header = ratelimit(*arguments)(ok_view)(rf.get("/"))["RateLimit-Policy"]
    [(_, parameters)] = http_sf.parse(header.encode(), tltype="list")
    assert parameters == expected
