"""Redis storage format, connection handling, and exactness under concurrency."""

import asyncio
import multiprocessing
import os
import subprocess
import time

import pytest
import redis
from django.core.cache import caches
from django.urls import path

from django_ratelimiter import Limiter, limiter, normalize_key, ratelimit
from django_ratelimiter.stores import RedisStore
from django_ratelimiter.stores.memory import MemoryStore
from django_ratelimiter.transport.node import MAX_CONNECTIONS
from tests.helpers import (
    async_ok_view,
    build_redis_alias,
    create_frozen_store,
    get_status_codes,
    ok_view,
    run_concurrently,
)
from tests.servers import RedisServer, find_free_port

ALGORITHMS = ["fixed", "aligned", "sliding", "token_bucket"]
parametrize_algorithms = pytest.mark.parametrize("algorithm", ALGORITHMS)


def create_fail_closed_limiter(client, clock=None, **options):
    """Return a limiter with `on_outage="deny"`, so that local counters cannot mask an error."""
    is_frozen = hasattr(clock, "advance")
    store = create_frozen_store(client) if is_frozen else RedisStore(client, timeout=5)
    return Limiter(store, clock, on_outage="deny", **options)


def count_allowed_hits(port, algorithm, now, barrier):
    redis_limiter = create_fail_closed_limiter(
        redis.Redis("127.0.0.1", port), lambda: now, algorithm=algorithm
    )
    barrier.wait()
    hits = iter(range(500))
    return sum(
        run_concurrently(
            lambda: sum(redis_limiter.attempt("alice:1.2.3.4", "100/w") for _ in hits), 8
        )
    )


@pytest.fixture(scope="module")
def process_pool():
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(4) as pool:
        yield pool, manager.Barrier(4)


@parametrize_algorithms
def test_limit_is_exact_across_processes_and_stores_no_plaintext(server, process_pool, algorithm):
    pool, barrier = process_pool
    assert (
        sum(
            pool.starmap(
                count_allowed_hits, [(server.port, algorithm, time.time(), barrier)] * 4, 1
            )
        )
        == 100
    )
    for key in (keys := server.client.keys()):
        assert key.startswith(b"limiter:1:")
        assert server.client.pttl(key) > 0
        stored_bytes = key + server.client.dump(key)
        assert b"alice" not in stored_bytes
        assert b"1.2.3.4" not in stored_bytes
    assert keys


@parametrize_algorithms
def test_limit_is_exact_with_200_threads_and_bounded_connections(server, algorithm):
    redis_limiter, initial_connections = (
        create_fail_closed_limiter(server.client, lambda: 0, algorithm=algorithm),
        server.count_connections(),
    )
    assert (
        sum(
            run_concurrently(
                lambda: sum(redis_limiter.attempt("k", "500/w") for _ in range(5)), 200
            )
        )
        == 500
    )
    assert redis_limiter.attempts("k") == 1000
    assert server.count_connections() - initial_connections <= MAX_CONNECTIONS


@parametrize_algorithms
def test_3000_concurrent_async_hits_are_exact_with_default_timeout(server, algorithm):
    redis_limiter = Limiter(
        RedisStore(server.client), lambda: 0, algorithm=algorithm, on_outage="deny"
    )
    initial_connections = server.count_connections()

    async def main():
        return await asyncio.gather(*(redis_limiter.aattempt("k", "2000/w") for _ in range(3000)))

    assert sum(asyncio.run(main())) == 2000
    assert server.count_connections() - initial_connections == 1
    assert redis_limiter.attempts("k") == 3000


def test_version_1_storage_format_is_readable(server, clock):
    """Counters persist across upgrades, so every release must be able to read these bytes."""
    key, window_end_ms = "limiter:1:{gl}TDKakoUPbVOd03b0", clock.milliseconds + 60_000
    pack_timestamp = lambda timestamp_ms: b"\xcf" + timestamp_ms.to_bytes(8)  # noqa: E731
    fields = {
        "47DEQp1mF": pack_timestamp(window_end_ms) + b"\x03\x01",
        "47DEQp1mS": pack_timestamp(window_end_ms)
        + b"\x01\x00\x00\x00\x02\x00\x00"
        + pack_timestamp(window_end_ms + 60_000),
        "47DEQp1mT": pack_timestamp(window_end_ms)
        + b"\x03\x00\x00\x00\x00"
        + pack_timestamp(clock.milliseconds)
        + b"\x05"
        + pack_timestamp(window_end_ms),
    }
    server.client.hset(key, mapping=fields)
    server.client.hset(f"limiter:1:{{gl}}:47DEQp1mA:{window_end_ms}", key[-16:], 3)
    redis_limiter = create_fail_closed_limiter(server.client, clock)
    assert normalize_key("k") == key
    assert [
        redis_limiter.hit("k", "5/m", algorithm=algorithm).remaining for algorithm in ALGORITHMS
    ] == [1] * 4


def test_aligned_hit_takes_one_round_trip(server, clock):
    redis_limiter = create_fail_closed_limiter(server.client, clock, algorithm="aligned")
    redis_limiter.hit("k", "9/m")
    initial_round_trips = server.count_round_trips()
    assert [redis_limiter.hit("k", "9/m").remaining for _ in range(3)] == [7, 6, 5]
    assert server.count_round_trips() - initial_round_trips == 3


def test_lost_aligned_bucket_is_recreated_with_ttl_and_index(server):
    redis_limiter = create_fail_closed_limiter(server.client, lambda: 0, algorithm="aligned")
    redis_limiter.hit("k", "9/m")
    server.client.flushall()
    redis_limiter.hit("k", "9/m")
    assert [server.client.pttl(key) > 0 for key in server.client.keys("*")] == [True, True]
    assert redis_limiter.attempts("k") == 1


@parametrize_algorithms
def test_removed_ttl_is_restored_by_next_window(server, clock, algorithm):
    redis_limiter = create_fail_closed_limiter(server.client, clock, algorithm=algorithm)
    redis_limiter.hit("k", "9/m")
    for key in server.client.keys("limiter:*"):
        server.client.persist(key)
    clock.advance(60)
    redis_limiter.hit("k", "9/m")
    active_keys = [
        key for key in server.client.keys("limiter:*") if b"%d" % clock.milliseconds not in key
    ]
    assert active_keys
    assert all(server.client.pttl(key) > 0 for key in active_keys)


def test_shorter_window_does_not_reduce_key_ttl(server):
    redis_limiter = create_fail_closed_limiter(server.client)
    redis_limiter.hit("k", "9/d")
    redis_limiter.hit("k", "9/s")
    assert server.client.ttl(normalize_key("k")) > 86_000


def test_rejected_request_creates_no_key_for_other_limits(server, configure, client, route):
    route(path("", ratelimit("1/m")(ratelimit("5/m", key="{phone}")(ok_view))))
    for index in range(10):
        client.get("/", {"phone": index})
    assert len(server.client.keys("limiter:*")) == 2


def test_script_is_reloaded_after_script_flush(server):
    redis_limiter = create_fail_closed_limiter(server.client)
    redis_limiter.hit("k", "9/m")
    server.client.script_flush()
    assert redis_limiter.hit("k", "9/m").remaining == 7


@pytest.mark.parametrize("algorithm", ["fixed", "sliding", "token_bucket"])
def test_limit_is_exact_with_worker_clock_skew(server, algorithm):
    clocks = time.time, lambda: time.time() + 30
    workers = [
        create_fail_closed_limiter(server.client, clock, algorithm=algorithm) for clock in clocks
    ]
    assert sum(worker.attempt("k", "10/m") for _ in range(10) for worker in workers) == 10


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_child_opens_its_own_connection(server):
    redis_limiter = create_fail_closed_limiter(server.client)
    redis_limiter.hit("k", "9/m")
    initial_connections = server.count_connections()
    if not (child_pid := os.fork()):
        os._exit(0 if redis_limiter.hit("k", "9/m") else 1)
    assert redis_limiter.hit("k", "9/m")
    assert os.waitpid(child_pid, 0)[1] == 0
    assert redis_limiter.attempts("k") == 3
    assert server.count_connections() - initial_connections == 1


def test_connection_closed_while_idle_is_replaced_without_losing_hits(server):
    redis_limiter = create_fail_closed_limiter(server.client)

    async def main():
        results = []
        for _ in range(3):
            results += redis_limiter.hit("k", "9/m"), await redis_limiter.ahit("k", "9/m")
            server.client.client_kill_filter(_type="normal", skipme=True)
        return [result.remaining for result in results]

    assert asyncio.run(main()) == [8, 7, 6, 5, 4, 3]


def test_async_views_under_wsgi_reuse_connection(server, configure, client, route):
    route(path("", ratelimit("999/m")(async_ok_view)))
    initial_connections = server.count_connections()
    assert get_status_codes(client.get, 1000, "/") == [200] * 999 + [429]
    assert server.count_connections() - initial_connections == 1


def test_reply_to_cancelled_call_is_discarded():
    with RedisServer() as server:
        redis_limiter = create_fail_closed_limiter(server.client)

        async def main():
            await redis_limiter.ahit("warm", "1/m")
            server.suspend()
            cancelled_task = asyncio.create_task(redis_limiter.ahit("a", "100/m"))
            await asyncio.sleep(0)
            cancelled_task.cancel()
            next_task = asyncio.create_task(redis_limiter.ahit("b", "7/m"))
            await asyncio.sleep(0)
            server.resume()
            return await next_task

        assert asyncio.run(main()).remaining == 6


def assert_counts_in(client):
    async def hit_twice():
        return [(await limiter.ahit("k", "9/m")).remaining for _ in range(2)]

    assert [limiter.hit("k", "9/m").remaining, *asyncio.run(hit_twice())] == [8, 7, 6]
    assert client.exists(normalize_key("k"))
    assert limiter.reset("k")


@pytest.fixture
def use_alias(settings):
    def use_alias(limiter_alias, **other_aliases):
        settings.LIMITER = {"on_outage": "deny", "timeout": 5}
        settings.CACHES = settings.CACHES | other_aliases | {"limiter": limiter_alias}

    return use_alias


def test_alias_credentials_and_database_number_are_used(use_alias):
    acl_rule = "user app on >s3cret ~limiter:* +@read +@write +@scripting +@connection +time"
    with RedisServer(acl_rule, password="root") as server:
        url = f"127.0.0.1:{server.port}/3"
        with redis.Redis.from_url(f"redis://:root@{url}") as client:
            for cache_alias in (
                build_redis_alias(f"redis://app:s3cret@{url}"),
                build_redis_alias(f"redis://{url}", PASSWORD="root"),
                {
                    "BACKEND": "django.core.cache.backends.redis.RedisCache",
                    "LOCATION": f"redis://:root@{url}",
                },
            ):
                use_alias(cache_alias)
                assert_counts_in(client)


def test_alias_connects_through_unix_socket(use_alias):
    with RedisServer("unixsocket $DIR/redis.sock") as server:
        use_alias(build_redis_alias(f"unix://{server.directory}/redis.sock?db=0"))
        assert_counts_in(server.client)


def test_tls_connection_verifies_certificate(use_alias, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", find_free_port()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    lines = f"tls-port {port}", f"tls-cert-file {certificate}", f"tls-key-file {key}"
    with RedisServer(*lines, "tls-auth-clients no") as server:
        url = f"rediss://127.0.0.1:{port}/0"
        use_alias(build_redis_alias(url, CONNECTION_POOL_KWARGS={"ssl_ca_certs": str(certificate)}))
        assert_counts_in(server.client)
        use_alias(build_redis_alias(url))
        assert not limiter.hit("k", "9/m"), "an unknown certificate must not be trusted"


def test_alias_with_decode_responses_and_shared_url_counts_correctly(use_alias, server):
    pool_kwargs = {"decode_responses": True, "max_connections": 1}
    shared_alias = build_redis_alias(
        server.url, CONNECTION_POOL_KWARGS=pool_kwargs, CLOSE_CONNECTION=True
    )
    use_alias(shared_alias, default=shared_alias)
    caches["default"].has_key("x")
    assert_counts_in(server.client)
    assert sum(run_concurrently(lambda: limiter.attempt("k", "30/m"), 40)) == 30


def test_aligned_refund_preserves_bucket_ttl(server):
    redis_limiter = create_fail_closed_limiter(server.client, lambda: 0, algorithm="aligned")
    redis_limiter.refund(redis_limiter.hit("k", "5/d"))
    redis_limiter.hit("k", "5/d")
    redis_limiter.reset("k")
    [bucket] = server.client.keys("*:47DEQp1dA:*")
    assert server.client.ttl(bucket) > 0


def test_aligned_refund_and_rejection_are_shared_between_processes(server):
    redis_limiter, other_limiter = (
        create_fail_closed_limiter(server.client, lambda: 0, algorithm="aligned") for _ in "ab"
    )
    assert redis_limiter.hit("k", "2/d")
    assert other_limiter.refund(other_limiter.hit("k", "2/d"))
    assert redis_limiter.hit("k", "2/d")
    assert redis_limiter.attempts("k") == 2
    assert other_limiter.hit("k", "2/d").retry_after == 86_400


def test_aligned_rejection_recreates_evicted_bucket_index(server):
    redis_limiter = create_fail_closed_limiter(server.client, lambda: 0, algorithm="aligned")
    redis_limiter.hit("k", "1/d")
    assert server.client.delete("limiter:1:{gl}")
    assert [
        redis_limiter.attempt("k", "1/d"),
        redis_limiter.reset("k"),
        redis_limiter.attempt("k", "1/d"),
    ] == [False, True, True]


@parametrize_algorithms
def test_active_key_prunes_only_expired_counters(server, clock, algorithm):
    memory_store = MemoryStore()
    limiters = (
        create_fail_closed_limiter(server.client, clock, algorithm=algorithm),
        Limiter(memory_store, clock, algorithm=algorithm),
    )
    for index in range(200):
        for store_limiter in limiters:
            assert store_limiter.attempt("k", "1/w") == (index == 0)
            store_limiter.hit("k", "1/m", group=f"post:{index}", cost=1 + index % 2)
        clock.advance(121)
    redis_key = normalize_key("k") + "+" * (algorithm == "sliding")
    assert 0 < server.client.hlen(redis_key) < 20
    assert len(memory_store._states[redis_key]) < 20


def test_custom_connection_class_raises(server):
    pool = redis.ConnectionPool(type("Tunnel", (redis.Connection,), {}), port=server.port)
    with pytest.raises(ValueError, match="Tunnel"):
        RedisStore(redis.Redis(connection_pool=pool))


def test_cost_above_limit_creates_no_key(server, configure, client, route):
    route(path("", ratelimit("0/m")(ratelimit("5/d", key="{q}:{ip}", cost=9, ban="1d")(ok_view))))
    assert {client.get("/", {"q": index}).status_code for index in range(10)} == {429}
    assert server.client.keys("limiter:1:{*") == []


def test_key_indexes_are_bounded_and_expire_with_counters(server, configure, client, route):
    route(path("", ratelimit("1/m", key="{q}:{ip}")(ok_view)))
    for index in range(300):
        get_status_codes(client.get, 2, "/", {"q": index})
    keys = server.client.keys("limiter:1:{*")
    assert max(map(server.client.pttl, keys)) <= 60_000
    key_indexes = [key for key in keys if server.client.type(key) == b"zset"]
    assert max(map(server.client.zcard, key_indexes)) == 100


def test_counter_of_an_unknown_algorithm_is_skipped(server, clock):
    redis_limiter, key = create_fail_closed_limiter(server.client, clock), normalize_key("k")
    for hash_key in key, key + "+":
        server.client.hset(hash_key, "47DEQp1mZ", b"\xc1 a later format")
        server.client.expire(hash_key, 60)
    assert redis_limiter.hit("k", "9/m")
    assert redis_limiter.hit("k", "9/m", algorithm="sliding")
    assert (redis_limiter.attempts("k"), redis_limiter.reset("k")) == (1, True)
    assert server.client.hexists(key, "47DEQp1mZ")
