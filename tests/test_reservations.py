"""`reserve`, `acquire`, `pause` and waiting for a slot, on a frozen clock."""

import asyncio
import json
import pickle
import random
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from django.core.cache.backends.locmem import LocMemCache
from django.core.exceptions import ImproperlyConfigured

from django_ratelimiter import Limiter, LimitException, limiter, normalize_key, ratelimit
from django_ratelimiter.contrib.database.store import DatabaseStore
from django_ratelimiter.stores import CacheStore
from django_ratelimiter.stores.memory import MemoryStore
from django_ratelimiter.testing import isolated_limiter
from tests.databases import DATABASE_NAMES
from tests.helpers import create_frozen_store, ok_view, run_command, run_doc_examples

RESERVABLE_ALGORITHMS = "fixed", "sliding", "token_bucket"


@pytest.fixture(params=["redis", "cache", *DATABASE_NAMES])
def store(request, server, tmp_path):
    if request.param == "redis":
        return create_frozen_store(server.client)
    if request.param == "cache":
        return CacheStore(LocMemCache(str(tmp_path), {}))
    database = request.getfixturevalue("create_database")(request.param)
    request.getfixturevalue("install_database")(database)
    return DatabaseStore("limiter", timeout_seconds=5, history_days=400)


@pytest.fixture
def pacer(store, clock):
    """A limiter on each store. With on_outage="deny", local counters cannot mask an error."""
    return Limiter(store, clock, on_outage="deny")


class InterruptingClock:
    """Calls `interrupt` in the middle of the first sleep."""

    def __init__(self, clock, interrupt):
        self._clock, self._interrupts = clock, [interrupt]

    def __call__(self):
        return self._clock()

    def sleep(self, seconds):
        self._clock.advance(seconds / 2)
        if self._interrupts:
            self._interrupts.pop()()
        self._clock.advance(seconds / 2)


def get_peak_cost(grants):
    """Return the highest total in any minute, for tuples that start with a time and a cost."""
    totals = [
        sum(cost for time_ms, cost, _ in grants if 0 <= time_ms - start_ms < 60_000)
        for start_ms, *_ in grants
    ]
    return max(totals, default=0)


def reserve_delays(pacer, count, *args, **options):
    return [pacer.reserve("k", *args, **options).delay_seconds for _ in range(count)]


@pytest.mark.parametrize(
    ("algorithm", "expected_delays"),
    [(None, [0, 5, 10, 15, 20]), ("fixed", [0, 5, 5, 15, 15]), ("token_bucket", [0, 0, 5, 10, 15])],
)
def test_reservations_get_the_earliest_times_in_order(pacer, clock, algorithm, expected_delays):
    pacer.reserve("k", "2/10s", algorithm=algorithm)
    clock.advance(5)
    assert reserve_delays(pacer, 5, "2/10s", algorithm=algorithm) == expected_delays


def test_reservation_reports_its_time(pacer, clock):
    pacer.reserve("k", "1/m")
    reservation = asyncio.run(pacer.areserve("k", "1/m", max_delay=timedelta(minutes=1)))
    expected_time = datetime.fromtimestamp(clock() + 60, UTC)
    for instance in reservation, pickle.loads(pickle.dumps(reservation)):
        assert (bool(instance), instance.ready_at, instance.delay_seconds) == (
            True,
            expected_time,
            60,
        )


def test_rejected_reservation_changes_nothing(pacer):
    reserve_delays(pacer, 2, "1/m")
    for _ in range(3):
        reservation = pacer.reserve("k", "1/m", max_delay=119.9, ban="1h")
        assert (bool(reservation), reservation.delay_seconds, reservation.retry_after) == (
            False,
            120,
            120,
        )
    assert not pacer.reserve("k", "1/m", cost=2)
    assert reserve_delays(pacer, 1, "1/m") == [120]


def test_several_rates_are_reserved_for_one_time(pacer):
    assert reserve_delays(pacer, 7, "2/s; 5/m") == [0, 0, 1, 1, 2, 60, 60]


@pytest.mark.parametrize("algorithm", RESERVABLE_ALGORITHMS)
def test_hit_does_not_overtake_a_reservation(pacer, clock, algorithm):
    options = {"algorithm": algorithm, "ban": "1h"}
    assert pacer.hit("k", "20/s", cost=13, **options)
    delay_seconds = pacer.reserve("k", "20/s", cost=10, **options).delay_seconds
    result = pacer.hit("k", "20/s", **options)
    assert (result.allowed, result.remaining) == (False, 0)
    assert 0 < delay_seconds <= result.wait_seconds <= 1
    clock.advance(result.wait_seconds)
    assert pacer.hit("k", "20/s", **options)


@pytest.mark.parametrize("algorithm", RESERVABLE_ALGORITHMS)
def test_refund_frees_the_last_reservation(pacer, algorithm):
    *_, last = (pacer.reserve("k", "1/m", algorithm=algorithm) for _ in range(4))
    assert pacer.refund(last.receipt)
    assert reserve_delays(pacer, 2, "1/m", algorithm=algorithm) == [180, 240]


@pytest.mark.parametrize("algorithm", RESERVABLE_ALGORITHMS)
def test_cancelling_from_the_last_reservation_backwards_frees_all(pacer, algorithm):
    assert pacer.hit("k", "10/m", cost=10, algorithm=algorithm)
    first_delays = set()
    for _ in range(3):
        reservations = [pacer.reserve("k", "10/m", algorithm=algorithm) for _ in range(25)]
        first_delays.add(reservations[0].delay_seconds)
        assert all(map(pacer.refund, reversed(reservations)))
    assert first_delays == {6 if algorithm == "token_bucket" else 60}


def test_concurrent_waiters_advance_a_frozen_clock_once():
    async def wait_for_permits():
        return await asyncio.gather(*(limiter.aacquire("k", "10/s") for _ in range(30)))

    with isolated_limiter() as frozen_clock:
        started_at = frozen_clock()
        assert all(asyncio.run(wait_for_permits()))
        assert frozen_clock() - started_at <= 3


def test_waiter_behind_a_late_start_keeps_its_position(pacer, store, clock):
    started_at = clock()
    pacer.acquire("k", "1/s")
    assert Limiter(store, InterruptingClock(clock, lambda: clock.advance(0.2))).acquire("k", "1/s")
    assert Limiter(
        store, InterruptingClock(clock, lambda: reserve_delays(pacer, 9, "1/s"))
    ).acquire("k", "1/s")
    assert round(clock() - started_at, 3) == 2.2


@pytest.mark.parametrize("seed", range(3))
def test_cancelling_all_reservations_in_any_order_restores_the_counter(pacer, clock, seed):
    assert pacer.hit("k", "3/m", cost=2, algorithm="sliding")
    reservations = [pacer.reserve("k", "3/m", cost=2) for _ in range(30)]
    random.Random(seed).shuffle(reservations)
    assert all(map(pacer.refund, reservations))
    clock.advance(1)
    assert [pacer.attempt("k", "3/m", algorithm="sliding") for _ in range(2)] == [True, False]


def test_only_the_open_window_of_the_clock_can_be_reserved(pacer, clock):
    assert reserve_delays(pacer, 3, "1/s; 3/month") == [0, 1, 2]
    assert not pacer.reserve("k", "1/s; 3/month")
    assert pacer.acquire("k", "1/m", algorithm="aligned")
    started_at = clock()
    assert not pacer.reserve("k", "1/m", algorithm="aligned")
    assert pacer.acquire("k", "1/m", algorithm="aligned")
    assert clock() == started_at + 60


def test_state_is_bounded(server, clock):
    bounded_limiter = Limiter(create_frozen_store(server.client), clock)
    assert reserve_delays(bounded_limiter, 5000, "1/s")[-1] == 4999
    key = normalize_key("k") + "+"
    assert sum(map(len, server.client.hvals(key))) < 700
    assert server.client.ttl(key) >= 4999
    initial_round_trips = server.count_round_trips()
    bounded_limiter.reserve("k", "1/s")
    assert server.count_round_trips() - initial_round_trips == 1


@pytest.mark.parametrize("algorithm", [*RESERVABLE_ALGORITHMS, "aligned"])
def test_python_and_lua_agree_and_never_exceed_the_limit(server, clock, algorithm):
    stores = MemoryStore(), create_frozen_store(server.client)
    limiters = [Limiter(store, clock, on_outage="deny") for store in stores]
    for seed in range(25):
        rng, key, grants = random.Random(seed), f"k{seed}", []
        limit = rng.choice([1, 4, 90])
        rate = f"{limit}/m" + rng.choice(["", "; 200/h", "; 5000/month"])
        for _ in range(rng.choice([40, 250])):
            options = {"cost": rng.randint(1, max(limit // 3, 1)), "algorithm": algorithm}
            options["algorithm"] = (
                "fixed" if "month" in rate and algorithm != "aligned" else algorithm
            )
            action = rng.choices(["reserve", "hit", "refund", "wait", "pause"], [8, 2, 3, 2, 0.3])[
                0
            ]
            if action == "wait":
                clock.advance(rng.choice([0.5, 20, 200]) * rng.random())
            elif action == "pause":
                for instance in limiters:
                    instance.pause(key, 45)
            elif action == "refund" and grants:
                *_, results = grants.pop(rng.choice([-1, rng.randrange(len(grants))]))
                assert all(map(Limiter.refund, limiters, results, strict=True))
            elif action != "refund":
                options |= (
                    {"max_delay": rng.choice([None, None, 300])} if action == "reserve" else {}
                )
                python_result, lua_result = results = [
                    getattr(instance, action)(key, rate, **options) for instance in limiters
                ]
                assert (python_result, python_result.used) == (lua_result, lua_result.used)
                if python_result:
                    time_ms = clock.milliseconds + round(
                        getattr(python_result, "delay_seconds", 0) * 1000
                    )
                    grants.append((time_ms, options["cost"], results))
        assert get_peak_cost(grants) <= limit * (1 if options["algorithm"] == "sliding" else 2)


def test_acquire_starts_up_to_the_limit_in_any_period(pacer, clock):
    started_at, start_times = clock(), []
    for index in range(31):
        assert pacer.acquire("k", "10/s")
        start_times.append(round(clock() - started_at, 3))
        clock.advance(0.85 if index == 0 else 0)
    assert start_times == [0, *[0.85] * 9, 1, *[1.85] * 9, 2, *[2.85] * 9, 3]


def test_acquire_with_a_ban_waits(pacer, clock):
    started_at = clock()
    assert all(pacer.acquire("k", "1/s", ban="1h") for _ in range(3))
    assert clock() == started_at + 2


def test_waiter_that_wakes_late_does_not_start_with_others(pacer, store, clock):
    def suspend_while_others_start():
        clock.advance(30)
        assert all(pacer.acquire("k", "2/10s") for _ in range(2))

    started_at = clock()
    assert all(pacer.acquire("k", "2/10s") for _ in range(2))
    assert Limiter(store, InterruptingClock(clock, suspend_while_others_start)).acquire(
        "k", "2/10s"
    )
    assert clock() == started_at + 45


@pytest.mark.parametrize("algorithm", [*RESERVABLE_ALGORITHMS, "aligned"])
def test_pause_applies_to_a_sleeping_waiter(pacer, store, clock, algorithm):
    started_at = clock()
    pacer.acquire("k", "1/10s", algorithm=algorithm)
    waiter = Limiter(store, InterruptingClock(clock, lambda: pacer.pause("k", 100)))
    assert waiter.acquire("k", "1/10s", algorithm=algorithm)
    assert clock() == started_at + 105


def test_interrupted_waiter_frees_its_reservation(pacer, store, clock):
    def interrupt():
        raise KeyboardInterrupt

    pacer.acquire("k", "1/m")
    with pytest.raises(KeyboardInterrupt):
        Limiter(store, InterruptingClock(clock, interrupt)).acquire("k", "1/m")
    assert reserve_delays(pacer, 1, "1/m") == [30]


def test_pause_rejects_every_direct_call_and_only_extends(pacer, clock):
    pacer.hit("k", "9/m")
    pacer.pause("k", 30)
    asyncio.run(pacer.apause("k", 10))
    for options in {}, {"algorithm": "aligned"}, {"soft": True}, {"group": "g", "ban": "1h"}:
        assert [call("k", "9/m", **options).retry_after for call in (pacer.peek, pacer.hit)] == [
            30,
            30,
        ]
    with pytest.raises(LimitException), pacer.slot("k", 1):
        pass
    assert not pacer.acquire("k", "9/m", timeout=29)
    assert reserve_delays(pacer, 3, "2/s") == [30, 30, 31]
    assert pacer.hit("another", "9/m")
    clock.advance(30)
    assert pacer.hit("k", "9/m").used == 2


def test_reset_ends_a_pause_and_the_queue(pacer):
    pacer.pause("k", "1h")
    reserve_delays(pacer, 3, "1/m")
    assert pacer.reset("k")
    assert pacer.acquire("k", "1/m", timeout=0)
    assert pacer.reset("k", group="")
    assert pacer.acquire("k", "1/m", timeout=0)


@pytest.mark.parametrize(
    ("duration", "expected_seconds"),
    [
        (1.5, 1.5),
        (timedelta(minutes=2), 120),
        (" 120\r\n", 120),
        ("0.25", 0.25),
        ("2m", 120),
        ("0", 0),
        ("Sat, 16 Jan 2027 00:01:30 GMT", 90),
        ("saturday, 16-Jan-27 00:01:30 gmt", 90),
        ("Sat Jan 16 00:01:30 2027", 90),
        (format_datetime(datetime(2020, 1, 1, tzinfo=UTC), usegmt=True), 0),
    ],
)
def test_pause_accepts_every_form_of_retry_after(configure, duration, expected_seconds):
    limiter.pause("k", duration)
    assert limiter.hit("k", "1/m").wait_seconds == expected_seconds


@pytest.mark.parametrize("value", [-1, "soon", "", None, True, float("nan"), "9" * 30, b"5"])
def test_invalid_time_names_its_parameter(configure, value):
    with pytest.raises(ImproperlyConfigured, match="`duration`"):
        limiter.pause("k", value)
    if value is not None:
        with pytest.raises(ImproperlyConfigured, match="`max_delay`"):
            limiter.reserve("k", "1/m", max_delay=value)
        with (
            pytest.raises(ImproperlyConfigured, match="`timeout`"),
            limiter.slot("k", 1, timeout=value),
        ):
            pass


def test_pause_is_listed_and_does_not_affect_views(configure, rf):
    limiter.acquire("ip:127.0.0.1", "5/m")
    limiter.pause("ip:127.0.0.1", 60)
    assert ratelimit("1/m")(ok_view)(rf.get("/")).status_code == 200
    names = [
        counter["name"] for counter in json.loads(run_command("status", "127.0.0.1", "--json"))
    ]
    assert (names[0], names.count("direct call")) == ("pause of direct calls", 1)


@pytest.mark.parametrize("empty_database", DATABASE_NAMES, indirect=True)
def test_pause_and_acquire_work_on_a_database_limit_beside_redis(configure, database, clock):
    started_at = clock()
    limiter.pause("k", 7)
    assert all(limiter.acquire("k", "1/s", group="g", store="database") for _ in range(3))
    assert clock() == started_at + 9


def test_slot_waits_for_a_release_or_until_its_timeout(pacer, store, clock):
    holder = pacer.slot("k", 1)
    holder.__enter__()
    started_at = clock()
    with pytest.raises(LimitException), pacer.slot("k", 1, timeout=2):
        pass
    assert 1.5 <= clock() - started_at <= 2.001
    waiter = Limiter(store, InterruptingClock(clock, lambda: holder.__exit__(None, None, None)))
    with waiter.slot("k", 1, timeout=2) as result:
        assert result.used == 1


def test_waiting_counts_as_no_rejection(configure, clock):
    assert all(limiter.acquire("k", "1/10s") for _ in range(3))
    assert not limiter.acquire("k", "1/10s", timeout=1)
    clock.advance(2)
    limiter.peek("k", "1/m")
    (statistics,) = json.loads(run_command("top", "--once", "--json"))["limits"]
    assert (statistics["allowed_1h"], statistics["refused_1h"]) == (3, 1)


def test_outage_keeps_the_queue_and_the_pauses_of_this_process(dedicated_server):
    reserve_delays(limiter, 3, "1/m")
    dedicated_server.kill()
    reservation = limiter.reserve("k", "1/m")
    assert (reservation.degraded, round(reservation.delay_seconds, -1)) == (True, 180)
    limiter.pause("other", 60)
    assert not limiter.hit("other", "9/m")


def test_disabled_limiter_reserves_without_a_delay(configure):
    configure(enable=False)
    limiter.pause("k", 60)
    assert (reserve_delays(limiter, 3, "1/m"), bool(limiter.acquire("k", "0/m"))) == ([0] * 3, True)


def test_atomic_store_supports_acquire_but_not_pause(tmp_path, clock):
    store = run_doc_examples("docs/api.md", "Your own store")["SQLiteStore"](tmp_path / "db", clock)
    private_limiter, started_at = Limiter(store, clock), clock()
    assert all(private_limiter.acquire("k", "1/m; 5/h") for _ in range(3))
    assert clock() == started_at + 120
    with pytest.raises(ImproperlyConfigured, match="does not support pause"):
        private_limiter.pause("k", 5)
