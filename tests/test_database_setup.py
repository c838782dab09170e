"""Setting up the database store in a new project, as docs/database.md describes."""

import re
import subprocess
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured

from django_ratelimiter import conf, limiter, ratelimit
from tests.helpers import get_check_ids, ok_view, read_doc_examples
from tests.servers import ROOT, build_environment

URLS_SOURCE = """
from django.http import HttpResponse
from django_ratelimiter import ratelimit

quota = ratelimit("2/month", group="quota")

async def async_view(request):
    return HttpResponse()

def failing_view(request):
    raise RuntimeError

urlpatterns += [
    path("", quota(lambda request: HttpResponse())),
    path("async/", quota(async_view)),
    path("failing/", quota(failing_view)),
]
"""
TESTS_SOURCE = """
from django.test import TestCase, TransactionTestCase
from django_ratelimiter import limiter
from shop.urls import quota


class LimitTests:
    databases = "__all__"

    def test_1_block(self):
        limiter.block_ip("127.0.0.1", force=True)
        self.assertEqual(self.client.get("/").status_code, 403)

    def test_2_flood(self):
        with self.assertNumQueries(0):
            statuses = [self.client.get("/").status_code for _ in range(40)]
        self.assertEqual(statuses, [200] * 2 + [429] * 38)
        self.assertEqual(quota.get_history(ip="127.0.0.1")[0].used, 2)

    async def test_3_async(self):
        statuses = [(await self.async_client.get("/async/")).status_code for _ in range(3)]
        self.assertEqual(statuses, [200, 200, 429])


class InTransaction(LimitTests, TestCase):
    pass


class WithoutTransaction(LimitTests, TransactionTestCase):
    pass
"""
REQUESTS_SOURCE = """
from django.test import Client
client = Client(SERVER_NAME="localhost", raise_request_exception=False)
print(*(client.get("/failing/").status_code for _ in range(3)))
"""
ATOMIC_HIT_SOURCE = """
from django.db import transaction
from django_ratelimiter import limiter
with transaction.atomic():
    limiter.hit("k", "1/m")
"""
ATOMIC_REQUESTS_SOURCE = 'DATABASES["default"]["ATOMIC_REQUESTS"] = True\n'


class Project:
    def __init__(self, directory):
        self.directory = directory
        self.run_python("-m", "django", "startproject", "shop", ".")
        self.append_settings(*read_doc_examples("docs/database.md", "A site with no Redis"))
        with (directory / "shop/urls.py").open("a") as file:
            file.write(URLS_SOURCE)
        (directory / "shop/tests.py").write_text(TESTS_SOURCE)

    def append_settings(self, source):
        with (self.directory / "shop/settings.py").open("a") as file:
            file.write(f"{source}\n")

    def run_python(self, *arguments, is_successful=True):
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.directory,
            env=build_environment(PYTHONPATH=str(ROOT), PYTHONDONTWRITEBYTECODE="1"),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (process.returncode == 0) is is_successful, process.stderr
        return (
            process.stdout
            if is_successful and "shell" in arguments
            else process.stdout + process.stderr
        )

    def manage(self, *arguments, **options):
        return self.run_python("manage.py", *arguments, **options)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_default_sqlite_file_works_and_warns_of_deferred_transactions(project):
    assert "W009" in project.manage("migrate")
    assert project.manage("shell", "-v0", "-c", REQUESTS_SOURCE) == "500 500 429\n"
    assert "No changes detected" in project.manage("makemigrations", "--check")
    project.append_settings('DATABASES["default"]["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}')
    assert "no issues" in project.manage("check", "--fail-level", "WARNING")
    assert "own SQLite file" in project.manage(
        "shell", "-c", ATOMIC_HIT_SOURCE, is_successful=False
    )


def test_sqlite_with_atomic_requests_prints_settings_that_work(project):
    project.append_settings(ATOMIC_REQUESTS_SOURCE)
    message = project.manage("check", is_successful=False).rpartition("ATOMIC_REQUESTS")[2]
    source, command = re.search(
        r"file:\n(.*)\nThen run: manage.py (.*)", message, re.DOTALL
    ).groups()
    source = re.sub(r"(?m)^    ", "", source) + "\n"
    assert [source] == read_doc_examples("docs/database.md", "SQLite")
    project.append_settings(source)
    assert "W009" not in project.manage(*command.split())
    assert project.manage("shell", "-v0", "-c", REQUESTS_SOURCE) == "500 500 429\n"


@pytest.mark.parametrize("database_name", ["SQLite", "separate SQLite", "PostgreSQL"])
def test_project_tests_start_with_empty_tables(project, request, database_name):
    if database_name == "separate SQLite":
        project.append_settings(*read_doc_examples("docs/database.md", "SQLite"))
    if database_name == "PostgreSQL":
        alias = request.getfixturevalue("postgresql").build_alias()
        project.append_settings(f'DATABASES["default"] = {alias!r}')
    output = project.manage("test", "--noinput")
    assert "Ran 6 tests" in output
    assert "Traceback" not in output
    assert not list(project.directory.glob("*.sqlite3"))


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ('LIMITER["database"] = "limits"', "DATABASES has only: default. Add that alias"),
        ('DATABASES["default"] = {}', "supports PostgreSQL and SQLite"),
        ("INSTALLED_APPS.pop()", '"django_ratelimiter.contrib.database" to INSTALLED_APPS'),
    ],
)
def test_unusable_setup_stops_the_start_up(project, source, expected_message):
    project.append_settings(source)
    assert expected_message in project.manage("shell", "-c", "", is_successful=False)


def test_database_limit_without_the_app_is_an_error(configure, rf):
    view = ratelimit("5/m", group="quota", store="Database ")(ok_view)
    assert get_check_ids() == ["E002"]
    for call in (
        lambda: view(rf.get("/")),
        lambda: limiter.hit("k", "5/m", group="g", store="database"),
    ):
        with pytest.raises(ImproperlyConfigured, match="to INSTALLED_APPS"):
            call()


@pytest.mark.parametrize(
    ("limiter_settings", "expected_message"),
    [({"store": "databse"}, "Did you mean 'database'"), ({"history_days": -1}, "history_days")],
)
def test_invalid_setting_is_rejected(settings, limiter_settings, expected_message):
    settings.LIMITER = limiter_settings
    with pytest.raises(ImproperlyConfigured, match=expected_message):
        conf.get_runtime()
