"""Accessors for private attributes of other libraries. These tests fail if one is removed."""

import asyncio
import re
from functools import partial
from inspect import signature
from io import BytesIO
from types import SimpleNamespace

import pytest
from django.core.cache.backends.redis import RedisCache
from django.core.handlers.asgi import ASGIRequest
from django.db import connection, transaction
from django.http import HttpRequest
from django.test.utils import setup_test_environment, teardown_test_environment
from django.utils.functional import SimpleLazyObject
from django_redis.cache import RedisCache as DjangoRedisCache
from ninja import Router
from redis import Sentinel
from rest_framework.request import Request

from django_ratelimiter import compat
from tests.servers import ROOT


def test_drf_request_is_unwrapped_to_django_request(rf):
    drf_request = Request(request := rf.get("/"))
    assert compat.get_django_request(drf_request) is compat.get_django_request(request) is request
    with pytest.raises(AttributeError):
        compat.get_django_request(SimpleNamespace(parser_context={}))


def test_lazy_user_is_returned_only_after_evaluation(rf):
    request = rf.get("/")
    request.user = SimpleLazyObject(lambda: "alice")
    assert compat.get_cached_user(request) is None
    assert request.user == "alice"
    assert compat.get_cached_user(request) == "alice"


def test_asgi_body_stream_reports_size_and_rewinds():
    request = ASGIRequest({"path": "/", "method": "POST"}, body := BytesIO(b"text"))
    assert compat.get_stream_size(request) == 4
    body.seek(4)
    compat.rewind_body(request)
    assert request.read() == b"text"


def test_test_environment_is_detected():
    assert compat.is_test_environment()
    teardown_test_environment()
    try:
        assert not compat.is_test_environment()
    finally:
        setup_test_environment(debug=False)


def test_transaction_of_a_test_case_is_detected(db):
    assert compat.is_in_test_case(connection)
    assert not compat.is_in_own_transaction(connection)
    with transaction.atomic():
        assert compat.is_in_own_transaction(connection)


def test_ordinary_transaction_is_not_that_of_a_test_case(transactional_db):
    with transaction.atomic():
        assert not compat.is_in_test_case(connection)


def test_redis_clients_are_extracted_from_cache_backends():
    url = "redis://127.0.0.1:1/3"
    assert compat.get_redis_client(RedisCache(url, {})).get_connection_kwargs()["db"] == 3
    client = DjangoRedisCache(url, {}).client
    urls, factory = compat.get_connection_config(client)
    assert urls == [url]
    assert factory.connect(url).connection_pool is not client.get_client().connection_pool


def test_is_ninja_operation_detects_registered_handler():
    assert compat.is_ninja_operation(Router().get("/")(lambda request: None))
    assert not compat.is_ninja_operation(lambda request: None)


def test_robust_signal_reports_receivers_and_logs_their_errors(caplog):
    signal = compat.RobustSignal()
    assert not signal.has_receivers()
    signal.connect(partial(lambda divisor, **kwargs: 1 / divisor, 0), weak=False)
    assert signal.has_receivers()
    [(_, error)] = signal.send_robust(None)
    assert caplog.records[0].exc_info[1] is error


def test_only_a_served_request_has_a_body_stream(rf):
    assert compat.has_body_stream(rf.post("/"))
    assert not compat.has_body_stream(HttpRequest())


def test_forced_master_ip_is_read_from_sentinel():
    # redis-py 4 has no such option.
    has_option = "force_master_ip" in signature(Sentinel).parameters
    options = {"force_master_ip": "127.0.0.2"} if has_option else {}
    assert compat.get_forced_master_ip(Sentinel([], **options)) == options.get("force_master_ip")


def test_timers_of_the_event_loop_are_listed():
    async def main():
        loop = asyncio.get_running_loop()
        return loop.call_later(9, print) in compat.list_timers(loop)

    assert asyncio.run(main())


def test_package_does_not_inspect_frames_source_closures_or_bytecode():
    forbidden_pattern = re.compile(
        r"_getframe|currentframe|linecache|closure|__code__|import_module"
    )
    files = (ROOT / "django_ratelimiter").rglob("*.py")
    assert [file.name for file in files if forbidden_pattern.search(file.read_text())] == []
