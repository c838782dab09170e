"""Databases that have the limiter's tables, for this process and for subprocesses."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

from tests.servers import ROOT, build_environment

DATABASE_APP = "django_ratelimiter.contrib.database"
DATABASE_NAMES = "PostgreSQL", "SQLite"
TABLE_NAMES = "ratelimiter_entry", "ratelimiter_usage"


class SQLiteFile:
    """It has the methods of `PostgreSQLServer` that the tests need of both."""

    def __init__(self, path):
        self.path = path

    def build_alias(self):
        options = {"init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL"}
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(self.path), "OPTIONS": options}

    def connect(self):
        return sqlite3.connect(self.path, autocommit=True, check_same_thread=False)

    def execute_sql(self, sql):
        with closing(self.connect()) as connection:
            return connection.execute(sql).fetchall()


def build_database_environment(**site_settings):
    """Return the variables that run tests/database_site.py with `site_settings`."""
    return {
        "DJANGO_SETTINGS_MODULE": "tests.database_settings",
        "SITE_SETTINGS": json.dumps(site_settings),
        "PYTHONPATH": str(ROOT),
    }


def run_django_command(environment, *arguments):
    command = [sys.executable, "-m", "django", *arguments]
    return subprocess.check_output(command, env=build_environment(**environment), text=True)


def migrate_database(database):
    """Create the tables of every app of tests/database_site.py."""
    environment = build_database_environment(
        DATABASES={"default": database.build_alias()}, LIMITER={"store": "database"}
    )
    run_django_command(environment, "migrate", "--skip-checks")


def count_rows(database, table_name="ratelimiter_entry"):
    return database.execute_sql(f"SELECT count(*) FROM {table_name}")[0][0]
