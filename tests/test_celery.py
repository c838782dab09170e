"""`throttle_task`, with two real Celery workers and a mock provider."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from email.utils import formatdate
from math import ceil
from types import SimpleNamespace

import pytest
from celery import Celery, chord
from django.core.exceptions import ImproperlyConfigured

from django_ratelimiter import limiter
from django_ratelimiter.contrib.celery import throttle_task
from tests.databases import build_database_environment
from tests.helpers import build_redis_alias
from tests.mock_provider import MockProvider
from tests.servers import ROOT, RedisServer, build_environment, wait_until

WORKER_ARGUMENTS = (
    "-m celery -A tests.celery_app worker --concurrency 2 --without-mingle --without-gossip"
)


@pytest.fixture
def site(request, create_database, tmp_path):
    """Start two workers, whose limiter counts in Redis unless the parameter names a database."""
    with ExitStack() as stack:
        broker, provider = stack.enter_context(RedisServer()), stack.enter_context(MockProvider())
        store_name = getattr(request, "param", "redis")
        site_settings = {
            "DATABASES": {
                "default": create_database(
                    store_name if store_name != "redis" else "SQLite"
                ).build_alias()
            },
            "CACHES": dict.fromkeys(
                ("default", "limiter"), build_redis_alias(broker.url[:-1] + "1")
            ),
            "LIMITER": {"timeout": 5, "store": None if store_name == "redis" else "database"},
        }
        environment = build_environment(
            **build_database_environment(**site_settings),
            BROKER_URL=broker.url,
            CELERY_SKIP_CHECKS="1",
            LOG_DIRECTORY=str(tmp_path),
            PROVIDER_PORT=str(provider.server_port),
        )
        workers = []
        for index in range(2):
            command = [sys.executable, *WORKER_ARGUMENTS.split(), "--hostname", f"worker{index}"]
            workers.append(
                subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
            )
            stack.callback(workers[-1].wait)
            stack.callback(os.killpg, workers[-1].pid, signal.SIGKILL)

        def read_lines(filename):
            return (tmp_path / filename).read_text().splitlines()

        wait_until(lambda: len(read_lines("ready")) == 2, 60)
        app = stack.enter_context(
            Celery(broker=broker.url, backend=broker.url, set_as_current=False, fixups=[])
        )
        yield SimpleNamespace(app=app, provider=provider, workers=workers, read_lines=read_lines)


@pytest.fixture
def eager_app():
    with Celery(set_as_current=False, fixups=[]) as app:
        app.conf.task_always_eager = app.conf.task_eager_propagates = True
        yield app


def enqueue_mails(site, mail_count):
    for message_id in range(mail_count):
        site.app.send_task("recipe.send_mail", [message_id], ignore_result=True)


def wait_for_arrivals(site, arrival_count):
    wait_until(lambda: len(site.provider.arrivals) >= arrival_count, 60)


@pytest.mark.parametrize("site", ["redis", "PostgreSQL"], indirect=True)
def test_workers_keep_to_the_rate_in_order(site):
    enqueue_mails(site, 100)
    wait_for_arrivals(site, 100)
    times = site.provider.list_arrival_times()
    assert site.provider.get_peak_count() <= 10
    assert 100 / (times[-1] - times[0]) >= 9.5
    executions = site.read_lines("executions")
    assert len(executions) <= 220
    reserved_ids = [int(text) for text in dict.fromkeys(executions)]
    started_ids = [message_id for _, message_id in sorted(site.provider.arrivals)]
    assert sorted(started_ids) == list(range(100))
    displacements = [abs(index - reserved_ids.index(id_)) for index, id_ in enumerate(started_ids)]
    assert sum(displacements) / 100 < 10


def test_suspended_workers_do_not_start_overdue_tasks_together(site):
    enqueue_mails(site, 60)
    wait_for_arrivals(site, 20)
    time.sleep(0.3)  # between two batches: a call that has already started cannot be held back
    for worker in site.workers:
        os.killpg(worker.pid, signal.SIGSTOP)
    time.sleep(3)
    for worker in site.workers:
        os.killpg(worker.pid, signal.SIGCONT)
    wait_for_arrivals(site, 60)
    assert site.provider.get_peak_count() <= 10
    assert sorted(message_id for _, message_id in site.provider.arrivals) == list(range(60))


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_pauses_all_workers(site, is_date):
    def build_retry_after():
        pause.started_at = time.time()
        pause.ends_at = ceil(pause.started_at) + 2 if is_date else pause.started_at + 3
        return formatdate(pause.ends_at, usegmt=True) if is_date else "3"

    pause = SimpleNamespace()
    enqueue_mails(site, 40)
    wait_for_arrivals(site, 10)
    site.provider.retry_after_builders.append(build_retry_after)
    wait_for_arrivals(site, 41)
    in_flight_seconds = 0.5
    times = site.provider.list_arrival_times()
    assert not [
        value for value in times if pause.started_at + in_flight_seconds < value < pause.ends_at
    ]
    assert site.provider.get_peak_count() <= 10
    assert len({message_id for _, message_id in site.provider.arrivals}) == 40


def test_requeued_tasks_complete_their_chords_and_chains_without_a_retry(site):
    header = [site.app.signature("double", [value]) for value in range(5)]
    workflow = chord(header, site.app.signature("add"), app=site.app) | site.app.signature("double")
    assert workflow.apply_async().get(timeout=30) == 40
    assert len(site.read_lines("executions")) > 7


def test_recursive_call_sleeps_and_keeps_the_outer_result(site):
    assert site.app.send_task("count_down", [3]).get(timeout=30) == [3, 2, 1]


def test_task_that_would_expire_reserves_nothing(site):
    for value in range(30):
        site.app.send_task("double", [value], expires=3, ignore_result=True)
    wait_until(lambda: len(set(site.read_lines("executions"))) == 30)
    assert site.app.send_task("double", [50]).get(timeout=9) == 100


def test_eager_task_sleeps_and_uses_its_key_template(configure, clock, eager_app):
    @eager_app.task(bind=True)
    @throttle_task("1/m", key="mail:{message[account]}:{region}")
    def send_mail(self, message, region="eu"):
        return clock()

    started_at = clock()
    accounts = 1, 2, 1
    assert [send_mail.delay({"account": value}).get() - started_at for value in accounts] == [
        0,
        0,
        60,
    ]
    assert send_mail({"account": 1}) == started_at + 120
    assert not limiter.peek("mail:1:eu", "1/m", algorithm="sliding")
    with pytest.raises(ImproperlyConfigured, match="`key`"):
        send_mail.delay({})


@pytest.mark.parametrize("key", ["{missing}", "{", "{}", "{0}", 7])
def test_invalid_key_template_names_the_parameter(key):
    with pytest.raises(ImproperlyConfigured, match="`key`"):
        throttle_task("1/s", key=key)(lambda message_id: None)


def test_misplaced_decorator_is_an_error(configure, eager_app):
    def send_mail():
        pass

    with pytest.raises(ImproperlyConfigured, match=r"below @app\.task"):
        throttle_task("1/s")(eager_app.task(send_mail))
    with pytest.raises(ImproperlyConfigured, match="one @throttle_task"):
        throttle_task("1/s")(throttle_task("9/m")(send_mail))
    with pytest.raises(ImproperlyConfigured, match="needs a `rate`"):
        throttle_task(send_mail)
    with pytest.raises(ImproperlyConfigured, match="no task can start"):
        throttle_task("1/s", cost=2)(send_mail)()


def test_core_does_not_import_celery():
    source = "import sys, django_ratelimiter; sys.exit('celery' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source], check=False).returncode == 0
