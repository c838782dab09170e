"""Key values extracted from HTTP requests."""

import json

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.http import HttpResponse
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart
from django.urls import path

from django_ratelimiter import limiter, make_key, ratelimit
from tests.helpers import get_status_codes, ok_view

JSON, FORM = "application/json", "application/x-www-form-urlencoded"


@pytest.fixture
def route_limit(configure, route):
    def route_limit(key, view=ok_view, pattern="", **options):
        route(path(pattern, ratelimit("1/m", key=key, **options)(view)))

    return route_limit


@pytest.fixture
def send_body(client):
    def send_body(body, content_type=JSON, method="POST", url="/", **meta):
        body = body if isinstance(body, bytes) else body.encode()
        meta |= {"CONTENT_TYPE": content_type}
        return client.generic(method, url, body, **meta).status_code

    return send_body


def test_equivalent_json_values_share_counter(route_limit, send_body):
    route_limit("sms:{mobile}")
    values = '"111"', '"222"', "111", "111.0", "1.11e2", '"\\u0031\\u00311"'
    status_codes = [send_body(f'{{"mobile": {value}}}') for value in values]
    assert status_codes == [200, 200, 429, 429, 429, 429]


@pytest.mark.parametrize(
    ("body", "content_type", "method"),
    [
        ('{"mobile": "111"}', "text/plain", "POST"),
        ('{"mobile": "111"}', FORM, "POST"),
        ('{"mobile": "111"}', "multipart/form-data; boundary=x", "POST"),
        ('{"mobile": "111"}', "application/json; charset=ISO-8859-1", "DELETE"),
        ('\ufeff \n{"mobile": "111", "mobile": 111}', JSON, "POST"),
        ('{"mobile": "111"}'.encode("utf-16"), JSON, "POST"),
        ("mobile=111", FORM, "PUT"),
        ("{=&mobile=111", FORM, "POST"),
        (b'{"mobile": "111", "a": "\xe9"}', "application/json; charset=latin-1", "POST"),
        ('{"mobile": "111", "a": "é"}', "application/json; charset=latin-1", "POST"),
        (b"{\r\n" + encode_multipart(BOUNDARY, {"mobile": "111"}), MULTIPART_CONTENT, "POST"),
        (
            encode_multipart(BOUNDARY, {"mobile": "111", "a": "é"}),
            f"{MULTIPART_CONTENT}; charset=latin-1",
            "POST",
        ),
        ("mobile=%31%311&mobile=", FORM, "POST"),
        (encode_multipart(BOUNDARY, {"mobile": "111"}), MULTIPART_CONTENT, "POST"),
        (encode_multipart(BOUNDARY, {"mobile": "111"}), MULTIPART_CONTENT, "PATCH"),
    ],
)
def test_every_body_encoding_uses_same_counter(route_limit, send_body, body, content_type, method):
    route_limit("sms:{mobile}")
    assert send_body(body, content_type, method) == 200
    assert limiter.attempts("sms:111") == 1


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        *((body, JSON) for body in ["", "{}", "[]", "7", "{bad", '{"mobile": null}']),
        *(
            (f'{{"mobile": {value}}}', JSON)
            for value in ['""', '" "', "[1]", "{}", '"\\ud800"', "9" * 9999]
        ),
        ('{"mobile": "1", "a": ' + "[" * 200_000 + "]" * 200_000 + "}", JSON),
        ('{"mobile": "' + "\u0301\u0316" * 250_000 + '"}', JSON),
        ('{"mobile": "1", "pad": "' + "x" * 3_000_000 + '"}', JSON),
        (b'{"mobile": "\xff"}', JSON),
        ('{"mobile": "' + "\u0301\uff9e" * 2000 + '"}', JSON),
        ("mobile=1" + "&a=" * 2000, FORM),
        ("junk", "multipart/form-data"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_malformed_body_counts_by_ip(route_limit, send_body, body, content_type):
    route_limit("sms:{mobile}")
    assert [send_body(body, content_type), send_body("{}")] == [200, 429]
    assert send_body(body, content_type, REMOTE_ADDR="1.2.3.4") == 200
    assert limiter.attempts(make_key("sms:{mobile}", ip="127.0.0.1")) == 2


def test_query_value_is_ignored_when_body_is_unreadable(route_limit, send_body):
    route_limit("sms:{mobile}")
    assert [send_body("{bad", url=f"/?mobile={index}") for index in range(2)] == [200, 429]


def test_value_cannot_collide_with_missing_value_key(route_limit, send_body):
    route_limit("{mobile|exact}")
    assert (
        send_body(
            json.dumps({"mobile": make_key("{mobile|exact}", ip="127.0.0.1")}),
            REMOTE_ADDR="6.6.6.6",
        )
        == 200
    )
    assert [send_body('{"mobile": "127.0.0.1"}'), send_body("{}")] == [200, 200]


def test_very_long_value_is_counted(route_limit, send_body):
    route_limit("sms:{mobile}")
    bodies = [json.dumps({"mobile": letter * 1_000_000}) for letter in "aAb"]
    assert [send_body(body) for body in bodies] == [200, 429, 200]


@pytest.mark.parametrize(
    ("url", "body", "content_type"),
    [
        ("/?mobile=3", "mobile=1", FORM),
        ("/?mobile=3&mobile=1", "", FORM),
        ("/", "mobile=3&mobile=1", FORM),
        ("/", '{"mobile": 3, "mobile": 1}', JSON),
        ("/?mobile=3", '{"mobile": [1]}', JSON),
        ("/", '{"a": "&mobile=3&", "mobile": 1}', FORM),
    ],
)
def test_conflicting_values_return_400(route_limit, client, url, body, content_type):
    route_limit("sms:{mobile}")
    response = client.generic("POST", url, body, content_type, CONTENT_TYPE=content_type)
    assert response.status_code == 400
    assert '"mobile"' in response.json()["detail"]


def test_non_blocking_limit_allows_conflicting_values(route_limit, client):
    route_limit("sms:{mobile}", block=False)
    assert client.get("/?mobile=3&mobile=1").status_code == 200


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        ("{v}", ["Test@x.io", " test@x.io ", "ｔest@x.io"], [200, 429, 429]),
        ("{v|phone}", ["555", "555" + "é" * 5000], [200, 429]),
        ("{v|exact}", ["Test", "test", "test"], [200, 200, 429]),
        ("{v|phone}", ["+1 202-555-0100", "+1 (202) 555 0100", "١٢٠٢５５５0100"], [200, 429, 429]),
    ],
)
def test_key_filters_normalize_values(route_limit, client, key, values, expected):
    route_limit(key)
    assert [client.post("/", {"v": value}).status_code for value in values] == expected


def test_separator_in_value_causes_no_collision(route_limit, client):
    route_limit("{a}:{b}")
    pairs = ("x:y", "z"), ("x", "y:z"), ("x", "y:z")
    status_codes = [
        client.get("/", {"a": first, "b": second}).status_code for first, second in pairs
    ]
    assert status_codes == [200, 200, 429]


def test_route_parameter_takes_precedence_over_query(route_limit, client):
    route_limit("user/:uid", pattern="<int:uid>/")
    urls = "/1/?uid=2", "/01/?uid=3", "/2/"
    assert [client.get(url).status_code for url in urls] == [200, 429, 200]


def test_prefixed_placeholders_read_their_own_source(route_limit, send_body):
    key = "{route.id}:{query.q}:{body.user.email}:{header.X-Api-Key}"
    route_limit(key, pattern="<id>/")
    body = '{"q": "no", "user": {"email": "C@x.io"}}'
    assert send_body(body, url="/a/?q=b&id=no", HTTP_X_API_KEY="D") == 200
    assert limiter.attempts("a:b:c@x.io:d") == 1


def test_wildcard_key_is_shared_by_all_clients(route_limit, client):
    route_limit("*")
    status_codes = [client.get("/", REMOTE_ADDR=f"1.1.1.{index}").status_code for index in (1, 2)]
    assert status_codes == [200, 429]


@pytest.mark.parametrize("empty_key", [None, ""])
def test_empty_key_function_result_falls_back_to_ip(route_limit, client, empty_key):
    route_limit(lambda request: request.GET.get("k", empty_key))
    assert (
        get_status_codes(client.get, 2, "/")
        == get_status_codes(client.get, 2, "/?k=1")
        == [200, 429]
    )
    assert client.get("/", REMOTE_ADDR="1.2.3.4").status_code == 200


@pytest.mark.django_db
@pytest.mark.parametrize("key", ["user", "user_or_ip", "u:{user}"])
def test_user_key_counts_per_user_and_anonymous_client(route_limit, client, key):
    route_limit(key)
    assert get_status_codes(client.get, 2, "/") == [200, 429]
    for name in "ab":
        client.force_login(user := User.objects.create(username=name))
        assert get_status_codes(client.get, 2, "/") == [200, 429]
        assert limiter.attempts(make_key(key, user=user)) == 2


def test_ip_limit_does_not_access_session(route_limit, client):
    route_limit("ip")
    assert "Vary" not in client.get("/")


@pytest.mark.parametrize("size", [10, 5_000_000])
@pytest.mark.parametrize("is_asgi", [False, True])
def test_view_reads_upload_after_key_extraction(route_limit, client, async_client, size, is_asgi):
    route_limit("up:{name}", lambda request: HttpResponse(str(request.FILES["file"].size)))
    post = async_to_sync(async_client.post) if is_asgi else client.post
    response = post("/", {"name": "a", "file": SimpleUploadedFile("f", b"x" * size)})
    assert response.text == str(size)
    assert limiter.attempts("up:a") == 1


@pytest.mark.parametrize("size", [10, 5_000_000])
def test_view_reads_body_stream_after_key_extraction(route_limit, client, size):
    route_limit("up:{name}", lambda request: HttpResponse(str(len(request.read()))))
    assert client.put("/", b"x" * size).text == str(size)


def test_or_placeholder_accepts_either_field_and_rejects_conflict(route_limit, client):
    route_limit("{email or username}")
    forms = {"email": "A"}, {"username": "a", "email": ""}, {"email": "b", "username": "c"}
    assert [client.post("/", form).status_code for form in forms] == [200, 429, 400]
    assert limiter.attempts(make_key("{email or username}", username="a")) == 2


@pytest.mark.django_db
def test_user_attribute_key_is_case_sensitive_and_must_exist(route_limit, client):
    route_limit("org:{user.last_name}")
    status_codes = []
    for name, organisation in ("a", "Acme"), ("b", "Acme"), ("c", "acme"):
        client.force_login(User.objects.create(username=name, last_name=organisation))
        status_codes.append(client.get("/").status_code)
    assert status_codes == [200, 429, 200]
    route_limit("org:{user.org_id}")
    with pytest.raises(ValueError, match="org_id"):
        client.get("/")
