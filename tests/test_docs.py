"""Execute the code examples in the README and the docs."""

import re
import subprocess
import sys
import unittest

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group, User
from django.urls import path
from prometheus_client import REGISTRY

from django_ratelimiter import conf, limiter, ratelimit
from tests.helpers import (
    build_redis_alias,
    get_status_codes,
    ok_view,
    read_doc_examples,
    run_command,
    run_doc_examples,
)
from tests.servers import ROOT, build_environment, find_free_port

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def load_recipe(heading):
    return run_doc_examples("docs/recipes.md", heading)


@pytest.mark.parametrize(
    ("page", "heading"), [("docs/recipes.md", "SMS"), ("README.md", "Protect a view")]
)
def test_sms_example_limits_by_normalized_phone_number(
    configure, route, client, clock, server, page, heading
):
    route(path("", run_doc_examples(page, heading, INSTALLED_APPS=[], MIDDLEWARE=[])["send_code"]))
    assert client.post("/", {"mobile": "+1 202-555-0100"}).status_code == 200
    initial_round_trips = server.count_round_trips()
    status_codes = get_status_codes(
        client.post, 9, "/", {"mobile": 12025550100}, "application/json"
    )
    assert status_codes == [429] * 9
    assert server.count_round_trips() - initial_round_trips == 9
    for expected in 200, 200, 200, 200, 429:
        clock.advance(60)
        assert client.post("/", {"mobile": "1 (202) 555 0100"}).status_code == expected


def test_plans_example_selects_rate_and_cost_per_request(configure, route, client, db):
    route(path("", load_recipe("Plans and costs")["export"]))
    assert client.get("/?rows=junk")["RateLimit"] == '"100/1d";r=99;t=86400'
    client.force_login(user := User.objects.create(username="alice"))
    assert client.get("/?rows=60")["RateLimit"] == '"100/1d";r=40;t=86400'
    assert get_status_codes(client.get, 30, "/?rows=60") == [429] * 30
    user.groups.add(Group.objects.create(name="pro"))
    assert client.get("/?rows=60")["RateLimit"] == '"10000/1d";r=9880;t=86400'


def test_async_view_example_limits_requests(configure, route, async_client):
    route(path("", load_recipe("Async views")["search"]))
    assert get_status_codes(async_to_sync(async_client.get), 61, "/") == [200] * 60 + [429]
    assert limiter.attempts("upstream") == 60


def test_drf_example_limits_requests(configure, route, client):
    route(path("", run_doc_examples("docs/apis.md", "DRF")["profile"]))
    assert get_status_codes(client.get, 61, "/") == [200] * 60 + [429]


def test_drf_default_throttles_example_emits_all_policies():
    """Use a subprocess, because DRF imports the throttle classes during its own import."""
    code = read_doc_examples("docs/apis.md", "Throttles")[0] + (
        "import django, django.conf, django.test\n"
        "INSTALLED_APPS = 'django.contrib.auth django.contrib.contenttypes django_ratelimiter'\n"
        "django.conf.settings.configure(INSTALLED_APPS=INSTALLED_APPS.split(),"
        " REST_FRAMEWORK=REST_FRAMEWORK, LIMITER={'cache': 'default'})\n"
        "django.setup()\n"
        "from rest_framework.views import APIView\n"
        "print(APIView.as_view()(django.test.RequestFactory().options('/'))['RateLimit-Policy'])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=build_environment(), text=True
    )
    assert re.findall('"(.*?)"', output) == ["100/1d", "10/1s", "1000/1d"]


def test_ninja_example_limits_requests(configure, route, client):
    route(path("", run_doc_examples("docs/apis.md", "Django Ninja")["api"].urls))
    assert get_status_codes(client.get, 61, "/hello") == [200] * 60 + [429]


def test_non_blocking_limit_example_updates_prometheus_metrics(configure, route, client, settings):
    metrics_namespace = load_recipe("Prometheus")
    route(path("", load_recipe("Trying a limit")["feed"]))
    assert [client.get("/").json()["would_be_refused"] for _ in range(12)] == [False] * 10 + [
        True
    ] * 2
    labels = {"limit": "feed-trial", "blocked": "False"}
    assert REGISTRY.get_sample_value("ratelimit_exceeded_total", labels) == 2
    settings.CACHES = settings.CACHES | {
        "limiter": build_redis_alias(f"redis://127.0.0.1:{find_free_port()}")
    }
    client.get("/")
    assert REGISTRY.get_sample_value("ratelimit_outage") == 1
    metrics_namespace.clear()  # drop the last references to the signal receivers


def test_existing_suite_example_disables_limits(configure, route, client):
    route(path("", load_recipe("SMS")["send_code"]))
    configure(**run_doc_examples("docs/testing.md", "An existing suite")["LIMITER"])
    assert get_status_codes(client.post, 30, "/", {"mobile": "202 555 0100"}) == [200] * 30


def test_pytest_example_passes(route, client, isolated_limiter):
    route(path("sms/", load_recipe("SMS")["send_code"]))
    run_doc_examples("docs/testing.md", "With pytest")["test_one_text_a_minute"](
        client, isolated_limiter
    )


def test_unittest_example_passes(route, db):
    route(path("sms/", load_recipe("SMS")["send_code"]))
    test_case = run_doc_examples("docs/testing.md", "With Django's test runner")["SmsTests"]
    result = unittest.defaultTestLoader.loadTestsFromTestCase(test_case).run(unittest.TestResult())
    assert (result.testsRun, result.wasSuccessful()) == (1, True)


@pytest.mark.parametrize(
    ("page", "heading"),
    [
        ("api", "The decorator"),
        ("api", "Rules"),
        ("api", "Direct calls"),
        ("algorithms", "Algorithms"),
        ("keys", "Keys and proxies"),
        ("keys", "Proxies"),
        ("migrating", "Migrating"),
        ("security", "Security"),
        ("settings", "LIMITER"),
    ],
)
def test_reference_examples_produce_valid_settings(configure, page, heading):
    assert configure(
        **run_doc_examples(f"docs/{page}.md", heading).get("LIMITER", {})
    ).engine.is_enabled


def test_readme_metered_view_registers_monthly_limit(configure, route):
    route(path("", run_doc_examples("README.md", "Meter an API", ratelimit=ratelimit)["export"]))
    assert "10000/1mo" in run_command("rules")


def test_controls_example_creates_override(configure, route):
    route(path("", ratelimit("60/m", key="user", group="catalog")(ok_view)))
    run_doc_examples("docs/operating.md", "Controls from code")
    assert "600/1m" in run_command("controls")


def test_documented_is_ratelimited_replacement_is_true_when_rejected(configure):
    assert "| **`not`** `limiter.hit(...)`" in (ROOT / "docs/migrating.md").read_text()
    assert [not limiter.hit("k", "1/m") for _ in range(2)] == [False, True]


def test_every_check_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "django_ratelimiter").rglob("checks.py"))
    page = (ROOT / "docs/settings.md").read_text()
    assert set(re.findall(r"[EW]\d{3}", source)) == set(re.findall(r"[EW]\d{3}", page))


def test_every_setting_is_documented():
    table = (ROOT / "docs/settings.md").read_text().split("## LIMITER")[1].split("## ")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == set(conf.SETTINGS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                heading.lower().replace(" ", "-").replace("'", "") for heading in headings
            ]
