"""The Celery application that the workers of the Celery tests run."""

import os
from pathlib import Path

from celery import Celery, signals

from django_ratelimiter.contrib.celery import throttle_task
from tests import mock_provider
from tests.helpers import run_doc_examples

app = Celery(broker=os.environ["BROKER_URL"], backend=os.environ["BROKER_URL"])
app.conf.worker_enable_remote_control = False
run_doc_examples("docs/outgoing.md", "Celery", app=app, provider=mock_provider, __name__="recipe")


@app.task(name="double", max_retries=0, autoretry_for=[Exception])
@throttle_task("2/s", key="double:{account}")
def double_value(value, account="default"):
    return 2 * value


@app.task(name="count_down")
@throttle_task("2/s")
def count_down(value):
    return [value, *count_down(value - 1)] if value else []


@app.task(name="add")
def add_values(values):
    return sum(values)


@signals.task_prerun.connect
def record_execution(task, args, **_):
    append_line("executions", args[0])


@signals.worker_ready.connect
def record_readiness(**_):
    append_line("ready", os.getpid())


def append_line(filename, value):
    with Path(os.environ["LOG_DIRECTORY"], filename).open("a") as file:
        file.write(f"{value}\n")
