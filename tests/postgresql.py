"""A PostgreSQL server on the loopback interface, for the tests and the benchmarks."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from django.db.backends.postgresql.base import Database as driver

from tests.postgresql_programs import find_program
from tests.servers import find_free_port, wait_until


class PostgreSQLServer:
    def __init__(self, *config_assignments):
        assert find_program("initdb"), "PostgreSQL was not found. `make postgresql` installs it."
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="postgresql"))
        self._process_options = {"cwd": self.directory, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL does not run as root
            shutil.chown(self.directory, "nobody")
            self._process_options["user"] = "nobody"
        initdb_options = (
            "--no-sync",
            "--auth=trust",
            "--username=test",
            "--encoding=UTF8",
            "--no-locale",
        )
        subprocess.run(
            [find_program("initdb"), *initdb_options, "data"], check=True, **self._process_options
        )
        self._command = [find_program("postgres"), "-D", "data", "-h", "127.0.0.1", "-k", ""]
        for assignment in f"port={self.port}", *config_assignments:
            self._command += ["-c", assignment]
        self._suspended_pids = []
        self.start()

    def build_alias(self, name="postgres"):
        """Return an item of `DATABASES`."""
        address = {"HOST": "127.0.0.1", "PORT": self.port}
        return {"ENGINE": "django.db.backends.postgresql", "NAME": name, "USER": "test", **address}

    def connect(self, name="postgres"):
        connection = driver.connect(host="127.0.0.1", port=self.port, user="test", dbname=name)
        connection.autocommit = True
        return connection

    def execute_sql(self, sql):
        with closing(self.connect()) as connection:
            cursor = connection.cursor()
            cursor.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def start(self):
        self.process = subprocess.Popen(
            self._command, stderr=subprocess.DEVNULL, **self._process_options
        )
        wait_until(self._accepts_queries)

    def kill(self):
        """Stop without a checkpoint, so that `start` recovers as after a crash."""
        self.resume()
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def suspend(self):
        rows = self.execute_sql("SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()")
        self._suspended_pids = [self.process.pid, *(pid for (pid,) in rows)]
        self._signal_suspended(signal.SIGSTOP)

    def resume(self):
        self._signal_suspended(signal.SIGCONT)
        self._suspended_pids = []

    def _signal_suspended(self, signal_number):
        for pid in self._suspended_pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)

    def _accepts_queries(self):
        with suppress(driver.OperationalError):
            return self.execute_sql("SELECT 1")
        return False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.directory)
