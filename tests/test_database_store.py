"""Outages, connections and storage of the database store."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError

from django_ratelimiter import limiter, normalize_key, ratelimit
from django_ratelimiter.contrib.database import queries
from django_ratelimiter.contrib.database.connections import PostgreSQLConnection
from django_ratelimiter.contrib.database.jobs import Job, run_job
from django_ratelimiter.contrib.database.pool import ConnectionPool
from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.testing import FrozenClock
from tests.databases import DATABASE_NAMES, SQLiteFile, count_rows
from tests.helpers import get_status_codes, ok_view, run_command, run_concurrently
from tests.servers import wait_until

TIMEOUT_SECONDS = 0.3
#: Generous, for a loaded machine. Without the timeout, these calls would never return.
MAX_WAIT_SECONDS = 1.5

parametrize_databases = pytest.mark.parametrize("empty_database", DATABASE_NAMES, indirect=True)
parametrize_postgresql = pytest.mark.parametrize("empty_database", ["PostgreSQL"], indirect=True)
parametrize_faults = pytest.mark.parametrize(
    ("empty_database", "fault"),
    [*(("PostgreSQL", name) for name in ("killed", "suspended", "locked")), ("SQLite", "locked")],
    indirect=["empty_database"],
)


@pytest.fixture
def configure_database(database, settings):
    def configure_database(**limiter_settings):
        settings.LIMITER |= limiter_settings

    settings.LIMITER |= {"store": "database", "timeout": TIMEOUT_SECONDS}
    return configure_database


@contextmanager
def inject_fault(database, fault):
    if fault == "locked":
        is_sqlite = isinstance(database, SQLiteFile)
        with closing(database.connect()) as connection:
            sql = "BEGIN EXCLUSIVE" if is_sqlite else "BEGIN; LOCK TABLE ratelimiter_entry"
            connection.cursor().execute(sql)
            yield
        return
    begin, end = (
        (database.kill, database.start)
        if fault == "killed"
        else (database.suspend, database.resume)
    )
    begin()
    try:
        yield
    finally:
        end()


def hit_quota(is_async=False, **options):
    if is_async:
        return asyncio.run(limiter.ahit("k", "10/month", group="quota", **options))
    return limiter.hit("k", "10/month", group="quota", **options)


def read_history():
    limit = ratelimit("10/month", key=lambda request: "k", group="quota")
    return [period.used for period in limit.get_history(key="k")]


def wait_for_recovery():
    engine = limiter.engine
    wait_until(
        lambda: not (engine.circuit_breaker.circuits or engine.replay_queue.has_pending_work())
    )


@parametrize_faults
@pytest.mark.parametrize("is_async", [False, True])
def test_outage_continues_from_the_last_count_and_is_replayed(
    configure_database, database, fault, is_async
):
    refunded_result = hit_quota(is_async, cost=2)
    assert hit_quota(is_async, cost=4).used == 6
    with inject_fault(database, fault):
        started_at = time.monotonic()
        assert hit_quota(is_async).degraded
        assert time.monotonic() - started_at < MAX_WAIT_SECONDS
        assert limiter.refund(refunded_result)
        assert [bool(hit_quota(is_async)) for _ in range(7)] == [True] * 5 + [False] * 2
    wait_for_recovery()
    result = hit_quota(is_async)
    assert (result.allowed, result.degraded, result.used) == (False, False, 10)
    assert read_history() == [10]


@parametrize_faults
def test_concurrent_callers_share_one_timeout(configure_database, database, fault):
    async def send_hits():
        return await asyncio.gather(*(limiter.ahit("k", "9999/h") for _ in range(300)))

    limiter.hit("k", "9999/h")
    with inject_fault(database, fault):
        started_at = time.monotonic()
        assert all(result.degraded for result in asyncio.run(send_hits()))
        assert time.monotonic() - started_at < MAX_WAIT_SECONDS
    wait_for_recovery()
    assert limiter.attempts("k") == 301


@parametrize_faults
def test_deny_policy_responds_with_503_and_history_raises(configure_database, database, fault, rf):
    view = ratelimit("10/month", group="quota", on_outage="deny")(ok_view)
    with inject_fault(database, fault):
        assert view(rf.get("/")).status_code == 503
        with pytest.raises(CommandError, match="The store is not working"):
            run_command("ping")
        if fault != "locked":
            with pytest.raises(StoreError):
                read_history()


@parametrize_databases
def test_usage_of_an_outage_reaches_the_history_of_a_closed_window(configure_database, database):
    configure_database(clock=(clock := FrozenClock()))
    clock.now = datetime(2027, 1, 31, 23, 59, 59, tzinfo=UTC).timestamp()
    hit_quota(cost=2)
    with inject_fault(database, "locked"):
        assert hit_quota(cost=3).degraded
        clock.advance(2)
        assert hit_quota(cost=1).degraded
    wait_for_recovery()
    assert (read_history(), hit_quota().used) == ([1, 5], 2)


@parametrize_databases
def test_receipt_of_a_hit_in_an_outage_settles_once(configure_database, database):
    with inject_fault(database, "locked"):
        receipt = hit_quota(cost=8).receipt
        assert [limiter.settle(receipt, 3), limiter.settle(receipt, 3)] == [True, True]
    wait_for_recovery()
    assert not limiter.settle(receipt, 3)
    assert (read_history(), hit_quota().used) == ([3], 4)


@parametrize_databases
def test_burst_that_outlasts_the_timeout_is_no_outage(configure_database):
    async def send_hits():
        return await asyncio.gather(*(limiter.ahit("k", "3000/h") for _ in range(4000)))

    results = asyncio.run(send_hits())
    assert (sum(map(bool, results)), any(result.degraded for result in results)) == (3000, False)


@parametrize_postgresql
def test_restart_between_hits_is_no_outage(configure_database, database):
    hit_quota()
    database.execute_sql(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    )
    result = hit_quota()
    assert (result.used, result.degraded) == (2, False)


@parametrize_postgresql
def test_commit_without_a_reply_is_not_sent_again(configure_database, database):
    hit_quota()
    database.execute_sql(
        "CREATE FUNCTION delay_write() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_sleep(1); RETURN NEW; END'; CREATE TRIGGER delay BEFORE UPDATE ON "
        "ratelimiter_usage FOR EACH ROW EXECUTE FUNCTION delay_write()"
    )
    try:
        assert hit_quota().degraded
    finally:
        database.execute_sql("DROP FUNCTION delay_write CASCADE")
    wait_for_recovery()
    assert read_history() == [2]


@parametrize_postgresql
def test_idle_pool_closes_its_connections_and_ends_its_threads(database):
    def count_connections():
        sql = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
        return database.execute_sql(sql)[0][0] - 1

    wait_until(lambda: count_connections() == 0)
    initial_threads = set(threading.enumerate())
    pool = ConnectionPool(lambda: PostgreSQLConnection("limiter", 5), 2, 5, idle_seconds=1)
    job = Job(queries.select_keys("", 1), ["k"], lambda rows: (rows, ()))
    assert (
        run_concurrently(lambda: asyncio.run(pool.arun_job(job, time.monotonic())), 8) == [[]] * 8
    )
    assert 1 <= count_connections() <= 2
    wait_until(lambda: count_connections() == 0 and set(threading.enumerate()) <= initial_threads)
    assert pool.run_job(job, time.monotonic()) == []


@parametrize_databases
def test_tables_hold_only_live_rows_and_history(configure_database, database):
    configure_database(clock=(clock := FrozenClock()), history_days=40, timeout=5)
    for day in range(60):
        for index in range(20):
            limiter.refund(limiter.hit(f"{day} {index}", "5/m", cost=2, ban="1h").receipt)
            limiter.hit(f"{day} {index}", "5/m; 9/h", algorithm="sliding")
        limiter.hit("customer", "5/d", anchor=UTC)
        clock.advance(86_400)
    assert count_rows(database) < 20 * 12  # receipts are remembered for seven days
    assert (
        count_rows(database, "ratelimiter_usage") == 42
    )  # the open window, and both ends of 40 days
    clock.advance(50 * 86_400)
    limiter.hit("k", "1/s")
    assert count_rows(database, "ratelimiter_usage") == 0
    assert database.execute_sql(
        "SELECT count(*) FROM ratelimiter_entry WHERE hashed_key NOT LIKE '%board%'"
    ) == [(1,)]


@parametrize_databases
def test_reset_all_keeps_history_controls_and_used_receipts(configure_database):
    configure_database(timeout=5)
    limiter.block_ip("8.8.8.8")
    for index in range(450):
        limiter.hit(f"k{index}", "1/h")
    receipt = hit_quota(cost=5).receipt
    assert limiter.settle(receipt, 7)
    run_command("reset", "--all", "--noinput")
    assert not any(limiter.attempts(f"k{index}") for index in range(450))
    assert not limiter.settle(receipt, 7)
    assert (read_history(), hit_quota().used, len(limiter.controls())) == ([7], 1, 1)


@parametrize_databases
def test_flood_is_rejected_without_a_transaction_per_request(configure_database, rf):
    configure_database(clock=FrozenClock(), timeout=5)
    view = ratelimit("1/h", group="flooded")(ok_view)
    assert get_status_codes(view, 500, rf.get("/")) == [200] + [429] * 499
    assert limiter.attempts("ip:127.0.0.1") < 50


@parametrize_databases
def test_missing_table_is_an_error_that_names_the_command(configure_database, database):
    database.execute_sql("ALTER TABLE ratelimiter_entry RENAME TO renamed")
    try:
        with pytest.raises(
            ImproperlyConfigured, match="migrate ratelimiter_database --database limiter"
        ):
            limiter.hit("k", "1/m")
    finally:
        database.execute_sql("ALTER TABLE renamed RENAME TO ratelimiter_entry")
    assert limiter.hit("k", "1/m")


@parametrize_databases
def test_settlements_of_an_outage_stay_in_their_month(configure_database, database):
    configure_database(clock=(clock := FrozenClock()))
    clock.now = datetime(2027, 1, 31, 23, 59, tzinfo=UTC).timestamp()
    raised_result = hit_quota()
    with inject_fault(database, "locked"):
        lowered_result = hit_quota(cost=5)
        limiter.settle(raised_result, 100)
        limiter.reset("k")
        clock.advance(120)
        limiter.settle(lowered_result, 2)
    wait_for_recovery()
    assert read_history() == [102]


@parametrize_postgresql
@pytest.mark.parametrize(
    "sql", ["LOCK ratelimiter_entry IN SHARE MODE", "SELECT * FROM ratelimiter_usage FOR UPDATE"]
)
def test_write_lock_loses_no_usage(configure_database, database, sql):
    hit_quota()
    with closing(database.connect()) as connection:
        connection.cursor().execute(f"BEGIN; {sql}")
        assert all(hit_quota().degraded for _ in range(4))
    wait_for_recovery()
    assert read_history() == [5]


@parametrize_postgresql
def test_wait_behind_a_slow_process_is_no_outage(configure_database):
    def hold_lock(rows):
        is_locked.set()
        time.sleep(3 * TIMEOUT_SECONDS)
        return None, ()

    is_locked, other_connection = threading.Event(), PostgreSQLConnection("limiter", 5)
    job = Job(queries.select_keys("", 1), [normalize_key("k")], hold_lock)
    with closing(other_connection), ThreadPoolExecutor() as executor:
        executor.submit(run_job, other_connection, job)
        assert is_locked.wait(10)
        assert not any(run_concurrently(lambda: hit_quota().degraded, 8))


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
@parametrize_databases
def test_child_can_count_after_a_fork_during_a_transaction(configure_database):
    def send_hits():
        while not is_done.is_set():
            limiter.hit("parent", "1000000/h")

    configure_database(timeout=3)
    is_done = threading.Event()
    with ThreadPoolExecutor() as executor:
        executor.submit(send_hits)
        try:
            for _ in range(10):
                if (pid := os.fork()) == 0:
                    try:
                        os._exit(limiter.hit("child", "100/h").degraded)
                    finally:
                        os._exit(2)
                assert os.waitpid(pid, 0)[1] == 0
        finally:
            is_done.set()
    assert limiter.attempts("child") == 10
