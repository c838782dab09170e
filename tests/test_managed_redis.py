"""Managed Redis deployments: single endpoints, proxies, high latency, ACLs and Valkey."""

import asyncio
import os
import re
import socket
import threading

import pytest
from django.core.management import CommandError
from django.urls import path
from lupa import lua54
from redis import CredentialProvider, Redis

from django_ratelimiter import conf, limiter, normalize_key, ratelimit
from django_ratelimiter.checks import check_store
from django_ratelimiter.operations.health_check import COMMANDS
from django_ratelimiter.stores import RedisStore
from django_ratelimiter.stores.scripts import ACQUISITION_FILES, load_script
from django_ratelimiter.transport.pool import ConnectionPool
from django_ratelimiter.transport.protocol import encode_command
from tests.helpers import (
    build_redis_alias,
    create_bounded_limiter,
    get_status_codes,
    list_counter_keys,
    ok_view,
    run_command,
    run_concurrently,
    run_doc_examples,
)
from tests.servers import (
    ROOT,
    Proxy,
    RedisServer,
    find_free_port,
    start_one_node_cluster,
    wait_until,
)

CLUSTER_FACTORY = "django_ratelimiter.stores.ClusterConnectionFactory"


@pytest.fixture
def use_alias(settings):
    def use_alias(alias, **limiter_settings):
        settings.LIMITER = {"on_outage": "deny"} | limiter_settings
        settings.CACHES = settings.CACHES | {"limiter": alias}

    yield use_alias
    conf.reset_runtime()


@pytest.fixture(params=["sync", "async"])
def send_hit(request):
    with asyncio.Runner() as runner:
        yield (
            send_sync_hit
            if request.param == "sync"
            else lambda *args: runner.run(limiter.ahit(*args))
        )


def send_sync_hit(*args):
    return limiter.hit(*args)


def test_single_endpoint_with_cross_slot_errors_enforces_limits(use_alias, route, client):
    route(path("", run_doc_examples("docs/recipes.md", "SMS")["send_code"]))
    with start_one_node_cluster() as node:
        use_alias(build_redis_alias(node.url))
        assert get_status_codes(client.post, 3, "/", {"mobile": "0"}) == [200, 429, 429]
        other_statuses = [
            client.post("/", {"mobile": mobile}).status_code for mobile in range(1, 25)
        ]
        assert other_statuses == [200] * 19 + [429] * 5
        assert "is up" in run_command("ping")
        run_command("reset", "--all", "--noinput")
        assert list_counter_keys(node) == []
        use_alias(build_redis_alias(node.url[:-1] + "1"))
        with pytest.raises(CommandError, match="LOCATION in /0"):
            run_command("ping")


def test_ping_detects_proxy_that_routes_by_first_key(use_alias):
    with (
        RedisServer() as first_server,
        RedisServer() as second_server,
        Proxy(first_server, second_server) as proxy,
    ):
        use_alias(build_redis_alias(proxy.url))
        with pytest.raises(CommandError, match="one of the servers behind the proxy"):
            run_command("ping")


def test_client_reconnects_to_slow_redis_after_dropped_connection(use_alias, server, send_hit):
    with Proxy(server, delay=0.3) as proxy:
        use_alias(build_redis_alias(f"{proxy.url}/1"))
        assert send_hit("k", "9/m")
        proxy.drop_connections()
        assert wait_until(lambda: send_hit("k", "9/m")) < 3


@pytest.mark.parametrize("serve_stale_data", ["yes", "no"])
def test_connection_to_demoted_primary_is_discarded(use_alias, send_hit, serve_stale_data):
    """Reconnect after READONLY or MASTERDOWN, so that DNS can resolve to the new primary."""
    with RedisServer(f"replica-serve-stale-data {serve_stale_data}") as server:
        use_alias(build_redis_alias(server.url))
        assert send_hit("k", "9/m")
        server.client.replicaof("127.0.0.1", find_free_port())
        assert not send_hit("k", "9/m")
        initial_connections = server.count_connections()
        server.client.replicaof("NO", "ONE")
        assert send_hit("k", "9/m")
        assert server.count_connections() == initial_connections + 1


def test_pool_respects_max_connections(use_alias, server):
    with Proxy(server, delay=0.01) as proxy, asyncio.Runner() as runner:
        use_alias(
            build_redis_alias(proxy.url, CONNECTION_POOL_KWARGS={"max_connections": 5}), timeout=5
        )
        initial_connections = server.count_connections()
        assert runner.run(limiter.aattempt("k", "30/m"))
        assert sum(run_concurrently(lambda: limiter.attempt("k", "30/m"), 40)) == 29
        assert server.count_connections() - initial_connections == 5


def test_pool_closes_all_idle_connections_but_one(server):
    def connect(timeout_seconds):
        return socket.create_connection(("127.0.0.1", server.port), timeout_seconds), []

    pool = ConnectionPool(connect, max_size=4, idle_seconds=0.2)
    slow_command = encode_command(("BLPOP", "empty", 0.1))
    run_concurrently(lambda: pool.execute_commands([slow_command], 5), 4)
    assert len(server.client.client_list()) == 5  # including the test's own
    wait_until(lambda: len(server.client.client_list()) == 2)


def test_connection_queue_times_out_when_redis_is_slow(use_alias, server):
    with Proxy(server, delay=0.2) as proxy:
        use_alias(
            build_redis_alias(proxy.url, CONNECTION_POOL_KWARGS={"max_connections": 1}), timeout=5
        )
        assert limiter.hit("k", "99/m")
        assert any(run_concurrently(lambda: limiter.hit("k", "99/m").degraded, 20))


def test_django_valkey_backend_is_atomic(use_alias, server):
    url = server.url.replace("redis", "valkey")
    use_alias({"BACKEND": "django_valkey.cache.ValkeyCache", "LOCATION": url})
    assert isinstance(limiter.engine.store, RedisStore)
    assert sum(run_concurrently(lambda: limiter.attempt("k", "20/h"), 40)) == 20
    assert server.client.exists(normalize_key("k"))
    use_alias({"BACKEND": "django_valkey.cluster_cache.cache.ClusterValkeyCache", "LOCATION": url})
    with pytest.raises(ValueError, match="For production"):
        conf.get_runtime()


@pytest.mark.parametrize("key_prefix", ["", "shop"])
def test_documented_acl_permits_every_command(use_alias, key_prefix, route, client):
    [rules] = re.findall(r"^~limiter:.*", (ROOT / "docs/production.md").read_text(), re.MULTILINE)
    assert re.findall(r"\+(\S+)", rules) == COMMANDS.split()
    rules = rules.replace("~", f"~{key_prefix}:") if key_prefix else rules
    route(path("", ratelimit("1/m", key="{a}:{ip}")(ratelimit(concurrent=1)(ok_view))))
    with RedisServer(f"user app on >secret {rules}") as server:
        url = server.url.replace("//", "//app:secret@")[:-1] + "1?client_name=site"
        use_alias(build_redis_alias(url) | {"KEY_PREFIX": key_prefix})
        assert get_status_codes(client.get, 2, "/?a=1") == [200, 429]
        for algorithm in "fixed", "aligned", "sliding", "token_bucket":
            results = [limiter.hit("k", "3/m", algorithm=algorithm) for _ in range(4)]
            assert limiter.refund(results[0])
        for arguments in "ping", "reset k", "block 8.8.8.8", "top --once", "reset --all --noinput":
            run_command(*arguments.split())
        assert server.client.acl_log() == []
        server.client.execute_command("ACL", "SETUSER", "app", "-hrandfield")
        with pytest.raises(CommandError, match=re.escape(rules)):
            run_command("ping")


def test_cluster_factory_applies_redis_client_kwargs(use_alias):
    with start_one_node_cluster() as node:
        node.client.config_set("requirepass", "secret")
        use_alias(
            build_redis_alias(
                node.url,
                CONNECTION_FACTORY=CLUSTER_FACTORY,
                REDIS_CLIENT_KWARGS={"password": "secret"},
            )
        )
        assert limiter.hit("k", "9/m")
        arguments = {"password": "secret", "ssl": True}
        use_alias(
            build_redis_alias(
                node.url, CONNECTION_FACTORY=CLUSTER_FACTORY, REDIS_CLIENT_KWARGS=arguments
            )
        )
        initial_auth_calls = node.count_calls("auth")
        assert not limiter.hit("k", "9/m")
        assert node.count_calls("auth") == initial_auth_calls, "AUTH must not be sent without TLS"


def test_checks_build_no_client_for_other_aliases(configure, settings):
    configure(store=None)
    unreachable_alias = build_redis_alias(
        f"redis://127.0.0.1:{find_free_port()}", CONNECTION_FACTORY="no.such.Factory"
    )
    settings.CACHES = settings.CACHES | {
        "empty": build_redis_alias(""),
        "unreachable": unreachable_alias,
    }
    assert [message for message in check_store() if message.id.endswith("W001")] == []


def test_slow_credential_provider_does_not_block_event_loop(use_alias, server):
    loop_resumed = threading.Event()

    class SlowProvider(CredentialProvider):
        def get_credentials(self):
            assert loop_resumed.wait(10)
            return "default", "any"

    async def main():
        assert not await limiter.ahit("k", "9/m")  # times out while still connecting
        loop_resumed.set()
        return await limiter.ahit("k", "9/m")

    use_alias(
        build_redis_alias(
            server.url, CONNECTION_POOL_KWARGS={"credential_provider": SlowProvider()}
        )
    )
    assert asyncio.run(main()).remaining == 8


def test_unclosed_event_loops_keep_bounded_connection_count(use_alias, server):
    use_alias(build_redis_alias(server.url))
    loops = [asyncio.new_event_loop() for _ in range(60)]
    initial_descriptor_count = len(os.listdir("/dev/fd"))
    assert all(loop.run_until_complete(limiter.ahit("k", "999/m")) for loop in loops)
    assert len(os.listdir("/dev/fd")) - initial_descriptor_count <= 17
    for loop in loops:
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.run_until_complete(asyncio.sleep(0.001))
        loop.close()


def test_ban_persists_while_redis_is_suspended(use_alias):
    with RedisServer() as server:
        use_alias(build_redis_alias(server.url), on_outage="local", timeout=0.1)
        assert sum(limiter.attempt("k", "5/m", ban="1d") for _ in range(6)) == 5
        server.suspend()
        assert {limiter.hit("k", "5/m", ban="1d").retry_after > 86_000 for _ in range(9)} == {True}
        assert limiter.hit("other", "5/m")


def test_ban_persists_in_outage_after_refund_or_lower_cost(use_alias):
    with RedisServer() as server:
        use_alias(build_redis_alias(server.url), on_outage="local", timeout=0.1)
        other_result = limiter.hit("k", "5/m", group="other")
        assert sum(limiter.attempt("k", "5/m", ban="1d", cost=2) for _ in range(3)) == 2
        limiter.refund(other_result)
        server.suspend()
        assert not limiter.hit("k", "5/m", ban="1d")


def test_lease_released_during_outage_is_released_after_recovery(use_alias):
    with RedisServer() as server:
        use_alias(build_redis_alias(server.url), timeout=0.1)
        with limiter.slot("k", 1):
            server.suspend()
            assert all(limiter.hit("other", "5/m").degraded for _ in range(3))
        server.resume()
        wait_until(lambda: not limiter.engine.circuit_breaker.circuits)
        assert wait_until(lambda: limiter.attempts("k") == 0, 2) < 2


@pytest.mark.parametrize("is_async", [False, True])
def test_refund_without_connection_is_replayed_after_recovery(use_alias, is_async):
    with RedisServer() as server:
        use_alias(build_redis_alias(server.url))
        result = limiter.hit("k", "1/h")
        server.client.client_kill_filter(_type="normal", skipme=True)
        server.client.config_set("port", find_free_port())
        assert asyncio.run(limiter.arefund(result)) if is_async else limiter.refund(result)
        assert limiter.engine.circuit_breaker.circuits
        server.client.config_set("port", server.port)
        wait_until(lambda: not limiter.engine.circuit_breaker.circuits)
        assert wait_until(lambda: limiter.attempts("k") == 0, 2) < 2


@pytest.mark.parametrize("order", [1, -1])
def test_limits_in_one_group_use_strictest_outage_policy(use_alias, rf, order):
    use_alias(build_redis_alias(f"redis://127.0.0.1:{find_free_port()}"), on_outage="allow")
    limits = ratelimit("5/m", group="g"), ratelimit("9/m", group="g", on_outage="deny")
    outer, inner = limits[::order]
    assert outer(inner(ok_view))(rf.get("/")).status_code == 503


def test_local_fallback_evicts_rejected_keys_last():
    bounded_limiter = create_bounded_limiter(Redis("127.0.0.1", find_free_port()), 100)
    assert sum(bounded_limiter.attempt("login", "5/5m") for _ in range(6)) == 5
    assert all(bounded_limiter.attempt(f"k{index}", "1/m") for index in range(500))
    assert not bounded_limiter.hit("login", "5/5m")


def test_lua_multiply_divide_is_exact_with_64_bit_integers():
    script = load_script(*ACQUISITION_FILES).source.decode()
    source = re.search(r"local function multiply_divide.*?\nend\n", script, re.DOTALL)[0]
    multiply_divide = lua54.LuaRuntime().execute(
        f"local floor = math.floor\n{source}return multiply_divide"
    )
    multiplicand, multiplier, divisor = 10**14 - 1, 315_360_000_000, 315_360_000_007
    assert multiply_divide(multiplicand, multiplier, divisor) == divmod(
        multiplicand * multiplier, divisor
    )
