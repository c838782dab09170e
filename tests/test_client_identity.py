"""Key filters, undeclared proxies and escalating bans."""

import http.client
import os
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import Group, User
from django.core.exceptions import ImproperlyConfigured
from django.urls import path
from rest_framework.views import APIView

from django_ratelimiter import limiter, make_key, ratelimit
from django_ratelimiter.contrib.drf import AnonRateThrottle
from django_ratelimiter.keys import clients
from tests.helpers import (
    get_check_ids,
    ok_view,
    run_doc_examples,
)
from tests.servers import find_free_port, start_web_server, wait_until

PROXIED = {"REMOTE_ADDR": "10.0.0.5", "HTTP_X_FORWARDED_FOR": "8.8.8.8"}
NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass http://127.0.0.1:{upstream_port};
      proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    }}
  }}
}}
"""


@contextmanager
def start_nginx(upstream_port, directory):
    port = find_free_port()
    (directory / "nginx.conf").write_text(
        NGINX_CONFIG.format(port=port, upstream_port=upstream_port)
    )
    program = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    with subprocess.Popen(
        [program, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    ) as process:
        try:
            wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
            yield port
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("template", "values", "expected_key"),
    [
        (
            "{v|email}",
            ["sam.roe@gmail.com", " SamRoe+2@googlemail.com.", "s.amroe+a+b@Gmail.com"],
            "samroe@gmail.com",
        ),
        ("{v|email}", ["Sam.Roe+x@example.com"], "sam.roe@example.com"),
        ("{v|email}", ["Sam+Roe"], "sam+roe"),
        ("{v|phone}", ["+52 55 1234 5678", "+52 1 55 1234 5678"], "525512345678"),
        ("{v|phone}", ["+54 11 2345 6789", "+54 9 11 2345 6789"], "541123456789"),
        (
            "{v|phone}",
            ["+44 7400 123456", "0044 7400 123456", "011 44 7400 123456"],
            "447400123456",
        ),
        ("{v|country}", ["+44 7400 123456", "0044 20 7946 0018"], "44"),
        ("{v|country}", ["(202) 555-0100"], "1"),
        ("{v|network}", ["203.0.113.7", "::ffff:203.0.113.200"], "203.0.113.0/24"),
        ("{header.v}", ["Bearer abc", "bearer  abc", "Bearer\tabc"], "bearer abc"),
    ],
)
def test_equivalent_values_share_a_key(template, values, expected_key):
    assert {make_key(template, v=text) for text in values} == {expected_key}


@pytest.mark.parametrize("options", [{}, {"skip_if": lambda request: False}])
@pytest.mark.parametrize(
    "addresses",
    [("8.8.8.8", "8.8.8.9", "8.8.9.8"), ("2001:db8:1:2::1", "2001:db8:1:3::1", "2001:db8:2::1")],
)
def test_network_filter_counts_by_network(configure, rf, options, addresses):
    view = ratelimit("1/m", key="net:{ip|network}", **options)(ok_view)
    assert [view(rf.get("/", REMOTE_ADDR=value)).status_code for value in addresses] == [
        200,
        429,
        200,
    ]
    assert limiter.reset(make_key("net:{ip|network}", ip=addresses[1]))


def test_request_attribute_is_a_placeholder(configure, rf):
    def send_request(tenant_id):
        request = rf.get("/")
        if tenant_id:
            request.tenant = SimpleNamespace(id=tenant_id)
        return view(request).status_code

    view = ratelimit("1/m", key="tenant:{request.tenant.id}")(ok_view)
    assert [send_request(value) for value in (1, 2, 1, None, None)] == [200, 200, 429, 200, 429]
    assert limiter.reset(make_key("tenant:{request.tenant.id}", tenant__id=1))


def test_authenticated_model_does_not_share_the_key_of_a_user(rf):
    user_request, device_request = rf.get("/"), rf.get("/")
    user_request.user, device_request.user = User(pk=7), Group(pk=7)
    device_request.user.is_authenticated = True
    assert [make_key("{user}", value) for value in (user_request, device_request)] == [
        "7",
        "Group:7",
    ]


def test_unusual_claim_name_shows_a_key_function():
    with pytest.raises(
        ImproperlyConfigured, match=r"key=lambda request: request.auth\['custom:tenant_id'\]"
    ):
        ratelimit("1/m", key="{auth.custom:tenant_id}")


@pytest.mark.parametrize("content_type", ["application/json", "application/x-www-form-urlencoded"])
def test_sms_recipe_caps_every_foreign_country(configure, rf, content_type):
    def count_texts(prefix):
        statuses = []
        for index in range(200):
            number = f"{prefix}{index:03}"
            body = {"mobile": number} if "json" in content_type else f"mobile={number}"
            statuses.append(
                view(rf.post("/", body, content_type, REMOTE_ADDR=f"8.8.{index}.8")).status_code
            )
        return statuses.count(200)

    view = run_doc_examples("docs/recipes.md", "SMS")["send_code"]
    prefixes = "00447400123", "004915123456", "8762101", "2025551"  # the third is in Jamaica
    assert [count_texts(prefix) for prefix in prefixes] == [50, 50, 50, 200]


def test_blocked_address_is_detected_in_every_form(configure, rf):
    configure(ip_blacklist=["8.8.8.8"])
    for address, expected in ("8.8.8.8", True), ("8.8.4.4", False):
        forms = (
            address,
            rf.get("/", REMOTE_ADDR=address),
            {"type": "websocket", "client": (address, 1)},
        )
        assert [limiter.is_ip_blocked(form) for form in forms] == [expected] * 3


@pytest.mark.parametrize(
    ("meta", "expected_line"), [(PROXIED, '= ["10.0.0.5"]'), ({"REMOTE_ADDR": ""}, "= 1,")]
)
@pytest.mark.parametrize("key", ["ip:{ip}", "{missing}", "{name}:{ip}", lambda request: None])
def test_undeclared_proxy_gets_a_400(configure, rf, caplog, monkeypatch, meta, expected_line, key):
    monkeypatch.setattr(clients, "_proxy_logger", type(clients._proxy_logger)(1))
    view = ratelimit("9/m", key=key)(ok_view)
    assert view(rf.get("/?name=a", REMOTE_ADDR="10.0.0.5")).status_code == 200
    response = view(rf.get("/?name=a", **meta))
    assert (response.status_code, "trusted_proxies" in response.text) == (400, True)
    assert expected_line in caplog.text


def test_undeclared_proxy_gets_a_400_from_a_throttle(configure, rf):
    class ThrottledView(APIView):
        throttle_classes = [type("Throttle", (AnonRateThrottle,), {"rate": "9/m"})]

    view = ThrottledView.as_view()
    statuses = [
        view(rf.options("/", **meta)).status_code for meta in ({"REMOTE_ADDR": "10.0.0.5"}, PROXIED)
    ]
    assert statuses == [200, 400]


@pytest.mark.parametrize(
    ("options", "meta"),
    [
        ({"key": "*"}, PROXIED),
        ({"key": "{name}"}, PROXIED),
        ({"block": False}, PROXIED),
        ({}, PROXIED | {"REMOTE_ADDR": "9.9.9.9"}),
        ({}, PROXIED | {"HTTP_X_FORWARDED_FOR": "8.8.8.8, 10.0.0.5"}),
        ({}, PROXIED | {"HTTP_X_FORWARDED_FOR": ""}),
        ({}, {"REMOTE_ADDR": "10.0.0.5", "HTTP_FORWARDED": 'proto=https;For="10.0.0.5"'}),
    ],
)
def test_request_that_is_not_counted_by_a_proxy_is_served(configure, rf, options, meta):
    assert ratelimit("9/m", **options)(ok_view)(rf.get("/?name=a", **meta)).status_code == 200


def test_debug_or_a_setting_accepts_a_proxy(configure, settings, route, client):
    route(path("", ratelimit("9/m")(ok_view)))
    assert "E006" in get_check_ids(deploy=True)
    settings.DEBUG = True
    assert client.get("/", **PROXIED).status_code == 200
    settings.DEBUG = False
    configure(trusted_proxies=0)
    assert (client.get("/", **PROXIED).status_code, "E006" in get_check_ids(deploy=True)) == (
        200,
        False,
    )


@pytest.mark.parametrize(
    ("trusted_proxies", "expected_statuses"),
    [("", [400] * 12), ("127.0.0.1", [200] * 10 + [429, 200])],
)
def test_visitors_behind_nginx_never_share_a_counter(
    server, tmp_path, trusted_proxies, expected_statuses
):
    def send_request(address):
        connection = http.client.HTTPConnection("127.0.0.1", port, source_address=(address, 0))
        with closing(connection):
            connection.request("GET", "/api/quote/")
            return connection.getresponse().status

    environment = {
        "DEBUG": "0",
        "DEMO_DIR": str(tmp_path),
        "REDIS_URL": server.url,
        "TRUSTED_PROXIES": trusted_proxies,
    }
    command = "gunicorn config.wsgi --bind 127.0.0.1:$PORT --no-control-socket"
    with (
        start_web_server(*command.split(), **environment) as upstream_port,
        start_nginx(upstream_port, tmp_path) as port,
    ):
        assert [*map(send_request, ["127.0.0.2"] * 11 + ["127.0.0.3"])] == expected_statuses


@pytest.mark.parametrize("ban", [[], ["1h", "1m"], ["1m", "soon"], ["1m"] * 21])
def test_invalid_ban_is_rejected(ban):
    with pytest.raises(ImproperlyConfigured, match="`ban`"):
        ratelimit("1/m", ban=ban)
