import asyncio

import pytest
from asgiref.sync import SyncToAsync, async_to_sync
from django.conf.urls.i18n import i18n_patterns
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.test import AsyncRequestFactory
from django.urls import include, path

from django_ratelimiter import limiter, ratelimit
from tests.helpers import async_ok_view, get_status_codes, ok_view

pytestmark = pytest.mark.usefixtures("configure")


@pytest.fixture(params=["wsgi", "asgi"])
def send_get(request, client, async_client):
    return client.get if request.param == "wsgi" else async_to_sync(async_client.get)


def test_rule_paths_match_whole_segments(send_get, configure, route):
    route(path("<path:rest>", ok_view))
    configure(rules=[{"path": "/api/", "exclude": ["/api/health", "api/static/"], "rate": "0/m"}])
    rejected_urls = "/api", "/api/", "/api/x/y/z", "/api/healthcare"
    allowed_urls = "/apiary", "/x/api/", "/api/health", "/api/health/db", "/api/static/a.css"
    status_codes = [send_get(url).status_code for url in rejected_urls + allowed_urls]
    assert status_codes == [429] * 4 + [200] * 5


@pytest.mark.parametrize("key", ["ip", "{token}"])
def test_rules_count_404_responses(send_get, configure, key):
    configure(rules=[{"rate": "2/m", "key": key}])
    assert get_status_codes(send_get, 3, "/nowhere") == [404, 404, 429]


def test_rule_key_reads_route_parameters(send_get, configure, route):
    route(path("u/<uid>", ok_view))
    configure(rules=[{"path": "/u", "rate": "1/m", "key": "user:{uid}"}])
    assert [send_get(url).status_code for url in ("/u/1", "/u/2", "/u/1?uid=3")] == [200, 200, 429]


@pytest.mark.parametrize("name", ["shop:pay", "eu:pay"])
def test_rule_matches_namespaced_url_name(send_get, configure, route, name):
    route(
        path("", include(([path("pay", ok_view, name="pay"), path("see", ok_view)], "shop"), "eu"))
    )
    configure(rules=[{"view": name, "rate": "1/m"}])
    status_codes = get_status_codes(send_get, 2, "/pay") + get_status_codes(send_get, 2, "/see")
    assert status_codes == [200, 429, 200, 200]


def test_rule_and_decorator_both_count_and_merge_headers(send_get, configure, route):
    route(path("", ratelimit("2/m")(ok_view)), path("open", ok_view))
    configure(rules=[{"name": "site", "rate": "100/m"}])
    responses = [send_get("/") for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert responses[0]["RateLimit-Policy"] == '"100/1m";q=100;w=60, "2/1m";q=2;w=60'
    assert responses[0]["RateLimit"] == '"2/1m";r=1;t=60'
    assert send_get("/open")["RateLimit"] == '"100/1m";r=96;t=60'


def test_rules_acquire_atomically(send_get, configure, route):
    route(path("", ok_view, name="home"), path("open", ok_view))
    configure(rules=[{"rate": "5/m"}, {"rate": "5/m"}, {"view": "home", "rate": "1/m"}])
    assert get_status_codes(send_get, 4, "/") == [200, 429, 429, 429]
    assert get_status_codes(send_get, 5, "/open") == [200] * 4 + [429]


@pytest.mark.django_db
def test_rule_with_user_key_counts_per_user(send_get, client, async_client, configure, route):
    route(path("", ok_view))
    configure(rules=[{"rate": "1/m", "key": "user:{user}"}])
    for name in "ab":
        user = User.objects.create(username=name)
        client.force_login(user)
        async_client.force_login(user)
        assert get_status_codes(send_get, 2, "/") == [200, 429]


def test_limit_exception_in_undecorated_view_returns_429(send_get, route):
    route(path("", lambda request: limiter.check("k", "1/m") and ok_view(request)))
    assert send_get("/").status_code == 200
    assert (send_get("/").status_code, send_get("/")["Retry-After"]) == (429, "60")


def test_rule_count_if_keeps_hit_when_view_raises(client, configure, route):
    route(path("", ok_view), path("bad", lambda request: 1 / 0))
    configure(rules=[{"rate": "1/m", "count_if": lambda request, response: False}])
    client.raise_request_exception = False
    status_codes = get_status_codes(client.get, 2, "/") + get_status_codes(client.get, 2, "/bad")
    assert status_codes == [200, 200, 500, 429]


def test_async_request_does_not_use_thread(configure, route, settings, monkeypatch):
    settings.MIDDLEWARE = settings.MIDDLEWARE[-1:]
    route(path("<uid>", ratelimit("9/m")(async_ok_view), name="home"))
    configure(rules=[{"rate": "9/m"}, {"view": "home", "rate": "1/m", "key": "{uid}"}])
    handler, thread_calls, original_call = ASGIHandler(), [], SyncToAsync.__call__
    monkeypatch.setattr(
        SyncToAsync,
        "__call__",
        lambda self, *args, **kwargs: (
            thread_calls.append(self) or original_call(self, *args, **kwargs)
        ),
    )

    async def main():
        requests = [AsyncRequestFactory().get("/7") for _ in range(2)]
        return [(await handler._middleware_chain(request)).status_code for request in requests]

    assert asyncio.run(main()) == [200, 429]
    assert thread_calls == []


def test_rule_with_unknown_view_raises_at_startup(configure):
    configure(rules=[{"view": "admin:logn", "rate": "1/m"}])
    with pytest.raises(ImproperlyConfigured, match="Did you mean 'admin:login'"):
        WSGIHandler()


def test_rule_matches_path_with_language_prefix(send_get, configure, route, settings):
    settings.MIDDLEWARE = ["django.middleware.locale.LocaleMiddleware", *settings.MIDDLEWARE]
    route(*i18n_patterns(path("<path:rest>", ok_view)))
    configure(rules=[{"path": "/api/", "exclude": "/api/health", "rate": "2/m"}])
    urls = "/en/api/x", "/de/api/x", "/en/api/x", "/en/api/health", "/en/other"
    assert [send_get(url).status_code for url in urls] == [200, 200, 429, 200, 200]


def test_rule_matches_path_with_format_suffix(send_get, configure, route):
    route(path("<path:rest>", ok_view))
    configure(rules=[{"path": "/api/codes/", "rate": "2/m"}])
    urls = "/api/codes/1.json", "/api/codes.json", "/api/codes.json/", "/api/codex.json"
    assert [send_get(url).status_code for url in urls] == [200, 200, 429, 200]


def test_rule_matches_path_with_language_prefix_and_format_suffix(
    send_get, configure, route, settings
):
    settings.MIDDLEWARE = ["django.middleware.locale.LocaleMiddleware", *settings.MIDDLEWARE]
    route(*i18n_patterns(path("api/codes.json", ok_view)))
    configure(rules=[{"path": "/api/codes/", "rate": "1/m"}])
    assert get_status_codes(send_get, 2, "/de/api/codes.json") == [200, 429]


def test_rule_count_if_evaluates_decorator_rejection(send_get, configure, route):
    route(path("tight", ratelimit("1/m")(ok_view)), path("other", ok_view))
    configure(rules=[{"rate": "2/m", "count_if": "django_ratelimiter.auth.denied"}])
    status_codes = get_status_codes(send_get, 5, "/tight") + get_status_codes(send_get, 1, "/other")
    assert status_codes == [200, *[429] * 4, 200]


def test_decorator_rejection_does_not_trigger_rule_reset_if(send_get, configure, route):
    route(path("", ratelimit("0/m", message="inner")(ok_view)))
    configure(rules=[{"rate": "2/m", "key": "{q}", "reset_if": lambda request, response: True}])
    assert ["inner" in send_get("/?q=a").text for _ in range(3)] == [True, True, False]


def test_non_blocking_rule_does_not_refund_other_rules(configure, route, client):
    configure(rules=[{"rate": "3/m"}, {"name": "trial", "rate": "0/m", "block": False}])
    route(path("", ratelimit("0/m")(ok_view)), path("free", ok_view))
    status_codes = get_status_codes(client.get, 3, "/") + get_status_codes(client.get, 1, "/free")
    assert status_codes == [429] * 4
