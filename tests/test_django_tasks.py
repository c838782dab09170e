"""The recipe for django.tasks, on the worker of django-tasks-db."""

import json
import subprocess
import sys

from tests.databases import DATABASE_APP, SQLiteFile, build_database_environment, run_django_command
from tests.helpers import read_doc_examples
from tests.mock_provider import MockProvider
from tests.servers import ROOT, build_environment, wait_until

ENQUEUE_SOURCE = """
import json, mail
print(json.dumps([mail.enqueue_mail(index).task.run_after.timestamp() for index in range(30)]))
"""


def test_tasks_run_at_their_reserved_times(tmp_path):
    (recipe,) = read_doc_examples("docs/outgoing.md", "django.tasks")
    (tmp_path / "mail.py").write_text(f"from tests import mock_provider as provider\n{recipe}")
    alias = SQLiteFile(tmp_path / "db.sqlite3").build_alias()
    alias["OPTIONS"]["transaction_mode"] = "EXCLUSIVE"
    environment = build_database_environment(
        DATABASES={"default": alias},
        INSTALLED_APPS=["django_ratelimiter", DATABASE_APP, "django_tasks_db"],
        LIMITER={"store": "database", "timeout": 5},
        MIDDLEWARE=[],
        ROOT_URLCONF=None,
        TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
    )
    run_django_command(environment, "migrate")
    with MockProvider() as provider:
        environment |= {
            "PYTHONPATH": f"{ROOT}:{tmp_path}",
            "PROVIDER_PORT": str(provider.server_port),
        }
        command = [
            sys.executable,
            *["-m", "django", "db_worker", "--interval", "0.05", "--no-startup-delay"],
        ]
        with subprocess.Popen(command, env=build_environment(**environment)) as worker:
            try:
                output = run_django_command(environment, "shell", "-v0", "-c", ENQUEUE_SOURCE)
                wait_until(lambda: len(provider.arrivals) == 30)
            finally:
                worker.kill()
    ready_times = json.loads(output)
    assert all(
        round(later - earlier, 3) >= 1
        for earlier, later in zip(ready_times, ready_times[10:], strict=False)
    )
    assert all(arrival_time >= ready_times[index] for arrival_time, index in provider.arrivals)
