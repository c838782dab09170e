"""Settings, startup errors and system checks."""

import asyncio
import subprocess
import sys
import unittest

import pytest
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.urls import path

from django_ratelimiter import Limiter, conf, limiter, ratelimit
from django_ratelimiter.stores import CacheStore, RedisStore
from django_ratelimiter.testing import isolated_limiter
from tests.helpers import (
    build_redis_alias,
    get_check_ids,
    get_status_codes,
    ok_view,
    run_doc_examples,
)
from tests.servers import build_environment, find_free_port


def run_app_ready():
    apps.get_app_config("django_ratelimiter").ready()


@pytest.mark.parametrize(
    ("limiter_settings", "expected_message"),
    [
        ({"ip_whitelst": []}, "Did you mean 'ip_whitelist'"),
        ({"enable": True, "ENABLE": False}, "given twice"),
        ({"enable": "maybe"}, "LIMITER['enable']: Expected True or False"),
        ({"enable": ""}, "True or False"),
        ({"ip_whitelist": ["10.0.0.300"]}, "LIMITER['ip_whitelist']: '10.0.0.300'"),
        ({"ip_blacklist": 7}, "LIMITER['ip_blacklist']"),
        ({"exception": "no.Such"}, "Cannot import 'no.Such'"),
        ({"exception": dict}, "an exception class"),
        ({"exception": UnicodeDecodeError}, "one argument, the message"),
        ({"cache": "nope"}, "django_redis.cache.RedisCache"),
        ({"namespace": ""}, "Expected a non-empty string"),
        ({"algorithm": "slidng"}, "Did you mean 'sliding'"),
        ({"clock": "datetime.datetime"}, "LIMITER['clock']"),
        ({"store": dict}, "dict is not a store"),
        ({"trusted_proxies": True}, "a number from 0"),
        ({"trusted_proxies": -1}, "a number from 0"),
        ({"ip_header": "Forwarded"}, "X-Forwarded-For"),
        ({"ipv6_prefix": 129}, "from 1 to 128"),
        ({"headers": "ietf"}, "standard"),
        ({"on_outage": "open"}, "allow, deny, local"),
        ({"timeout": 0}, "from 0.001"),
        ({"rules": {"rate": "1/m"}}, "a list of rules"),
        (
            {"rules": [{"rate": "1/m"}, {"paht": "/"}]},
            "rule 2: Unknown option 'paht'. Did you mean 'path'",
        ),
        ({"rules": [{"path": "/"}]}, "needs a rate"),
        ({"rules": [{"rate": "1/m", "path": "^/api/.*"}]}, "not a plain path"),
        ({"rules": [{"rate": "1/m", "name": "a"}] * 2}, "Rename one"),
        ({"rules": [{"rate": "1/m", "exclude": ["/", "/health"]}]}, "excludes all"),
        ({"rules": [{"rate": "1/m", "path": "/api/v1", "exclude": "/api"}]}, "excludes all"),
        ([], "Expected a dict"),
    ],
)
def test_invalid_setting_error_suggests_correction(settings, limiter_settings, expected_message):
    settings.LIMITER = limiter_settings
    with pytest.raises(ImproperlyConfigured) as exc_info:
        run_app_ready()
    assert expected_message in str(exc_info.value)


@pytest.mark.parametrize(
    "alias",
    [
        {"BACKEND": "django.core.cache.backends.dummy.DummyCache"},
        build_redis_alias(["redis://127.0.0.1:1"], CLIENT_CLASS="django_redis.client.ShardClient"),
    ],
)
def test_unsupported_cache_backend_raises_at_startup(settings, alias):
    settings.CACHES = settings.CACHES | {"limiter": alias}
    with pytest.raises(ImproperlyConfigured, match=r"(?s)For development.*For production"):
        run_app_ready()


def test_settings_accept_environment_style_strings(settings):
    settings.LIMITER = {
        "ENABLE": " False",
        "Cache": "none",
        "timeout": "2",
        "ipv6_prefix": "/56",
        "ip_whitelist": None,
    }
    assert limiter.hit("k", "0/m")
    assert (conf.get_setting("timeout"), conf.get_setting("ipv6_prefix")) == (2, 56)


def test_rules_require_middleware_after_authentication(settings):
    settings.LIMITER = {"rules": [{"rate": "1/m", "key": "user"}]}
    run_app_ready()
    settings.MIDDLEWARE = settings.MIDDLEWARE[::-1]
    with pytest.raises(ImproperlyConfigured, match=r'AuthenticationMiddleware" before'):
        run_app_ready()
    settings.MIDDLEWARE = []
    with pytest.raises(ImproperlyConfigured, match=r"RateLimitMiddleware\" in MIDDLEWARE"):
        run_app_ready()


def test_startup_opens_no_connection(settings, server):
    initial_connections = server.count_connections()
    settings.CACHES = settings.CACHES | {"limiter": build_redis_alias(server.url)}
    run_app_ready()
    assert isinstance(conf.get_runtime().engine.store, RedisStore)
    assert get_check_ids() == []
    assert server.count_connections() == initial_connections


def test_cache_store_warns_once_unless_debug(settings, caplog):
    for settings.DEBUG in True, False:
        settings.LIMITER = {}
        limiter.hit("k", "9/m")
        limiter.hit("k", "9/m")
        assert caplog.text.count("not atomic") == (not settings.DEBUG)
    assert isinstance(conf.get_runtime().engine.store, CacheStore)
    assert get_check_ids(deploy=True) == ["E006", "W004"]


def test_namespaces_and_key_prefixes_isolate_counters(settings, configure, server):
    for prefix, namespace in ("", "a"), ("", "b"), ("site", "a"):
        settings.CACHES = settings.CACHES | {
            "limiter": build_redis_alias(server.url) | {"KEY_PREFIX": prefix}
        }
        configure(namespace=namespace)
        assert [limiter.attempt("k", "1/m") for _ in range(2)] == [True, False]


def test_system_checks_report_misconfiguration(settings, configure, server, route):
    configure(ip_whitelist=["10.1.*.*"])
    assert (get_check_ids(), get_check_ids(deploy=True)) == ([], ["E006", "W005"])
    configure(ip_whitelist=["10.1.*.*"], trusted_proxies=0)
    assert get_check_ids(deploy=True) == []
    configure(rules=[{"rate": "1/m", "view": "nope"}], exception=RuntimeError, store=None)
    route(
        path("", ratelimit("1/m", reset_if=max)(ok_view)),
        path("<id>", ratelimit("1/m", key="{route.pk}")(ok_view)),
    )
    settings.CACHES = settings.CACHES | {"default": build_redis_alias(server.url)}
    assert get_check_ids() == ["E001", "W001", "W002", "W003", "W006"]


def test_atomic_store_from_settings_counts_and_reports_unsupported_algorithm(
    settings, route, client, tmp_path
):
    store = run_doc_examples("docs/api.md", "Your own store")["SQLiteStore"](tmp_path / "db")
    settings.LIMITER = {"store": lambda: store, "cache": "none"}
    route(
        path("", ratelimit("1/m")(ok_view)),
        path("sliding", ratelimit("1/m", algorithm="sliding")(ok_view)),
    )
    assert get_status_codes(client.get, 2, "/") == [200, 429]
    assert get_check_ids() == ["E002"]


def test_invalid_client_or_store_raises_type_error():
    with pytest.raises(TypeError, match="AtomicStore"):
        RedisStore("redis://127.0.0.1")
    with pytest.raises(TypeError, match="not a store"):
        Limiter(object())


def test_isolated_limiter_needs_no_redis_and_restores_store(settings):
    settings.CACHES = settings.CACHES | {
        "limiter": build_redis_alias(f"redis://127.0.0.1:{find_free_port()}")
    }
    settings.LIMITER = {"on_outage": "deny"}
    for _ in range(2):
        with isolated_limiter() as clock:
            assert [limiter.attempt("k", "1/d") for _ in range(2)] == [True, False]
            clock.advance(86_400)
            assert limiter.attempt("k", "1/d")
    assert isinstance(conf.get_runtime().engine.store, RedisStore)


def test_package_import_needs_no_optional_framework_or_settings():
    code = (
        "import sys, django_ratelimiter as d; d.ratelimit('1/m')(lambda request: 0);"
        "print({'ninja', 'rest_framework', 'pytest'} & sys.modules.keys())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=build_environment()) == b"set()\n"
    )


def test_atomic_store_supports_count_if_reset_if_and_outage_fallback(
    settings, route, client, tmp_path
):
    store = run_doc_examples("docs/api.md", "Your own store")["SQLiteStore"](tmp_path / "db")
    settings.LIMITER = {"store": lambda: store}

    def is_success(request, response):
        return "good" in request.GET

    limit = ratelimit("2/m", key="{u}", reset_if=is_success)
    route(path("", limit(ratelimit("3/m", count_if=lambda *args: not is_success(*args))(ok_view))))
    queries = "", "good", "", "", ""
    assert [client.get(f"/?u=a&{query}").status_code for query in queries] == [200] * 4 + [429]
    store.path = tmp_path / "gone" / "db"
    assert client.get("/?u=a").status_code == 429
    assert get_status_codes(client.get, 3, "/?u=b", REMOTE_ADDR="1.2.3.4") == [200, 200, 429]


@pytest.mark.parametrize(
    ("preceding_middleware", "expected_message"),
    [
        ("django_ratelimiter.middleware.RateLimitMiddleware", "twice"),
        ("django.middleware.cache.FetchFromCacheMiddleware", "cached pages"),
    ],
)
def test_duplicate_or_misordered_middleware_raises(
    settings, preceding_middleware, expected_message
):
    settings.MIDDLEWARE = [preceding_middleware, *settings.MIDDLEWARE]
    with pytest.raises(ImproperlyConfigured, match=expected_message):
        run_app_ready()


def test_database_cache_with_atomic_requests_raises(settings, monkeypatch):
    alias = {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "limits"}
    settings.CACHES = settings.CACHES | {"limiter": alias}
    run_app_ready()
    monkeypatch.setitem(settings.DATABASES["default"], "ATOMIC_REQUESTS", True)
    conf.reset_runtime()
    with pytest.raises(ImproperlyConfigured, match="ATOMIC_REQUESTS"):
        run_app_ready()


def test_alias_with_key_function_raises(settings, server):
    settings.CACHES = settings.CACHES | {
        "limiter": build_redis_alias(server.url) | {"KEY_FUNCTION": max}
    }
    with pytest.raises(ImproperlyConfigured, match="put the tenant in"):
        run_app_ready()


def test_isolated_limiter_decorates_classes_and_functions():
    def assert_fresh_counter(self=None):
        assert [limiter.attempt("k", "1/d") for _ in range(2)] == [True, False]

    async def aassert_fresh_counter():
        assert_fresh_counter()

    tests = {"test_a": assert_fresh_counter, "test_b": assert_fresh_counter}
    test_case = isolated_limiter()(type("Tests", (unittest.TestCase,), tests))
    test_case = type("Child", (test_case,), {"setUp": lambda self: None})
    result = unittest.defaultTestLoader.loadTestsFromTestCase(test_case).run(unittest.TestResult())
    assert (result.testsRun, result.wasSuccessful()) == (2, True)
    plain_instance = isolated_limiter()(type("TestPlain", (), tests))()
    for test in (
        plain_instance.test_a,
        plain_instance.test_b,
        isolated_limiter()(assert_fresh_counter),
    ):
        test()
    asyncio.run(isolated_limiter()(aassert_fresh_counter)())
