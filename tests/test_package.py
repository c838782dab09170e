"""The built wheel, installed outside the checkout and used in a new project as in the README."""

import subprocess
import sys

import pytest

from tests.helpers import list_counter_keys, read_doc_examples
from tests.servers import ROOT, build_environment

SMOKE_TEST_SOURCE = """
import django_ratelimiter
from django.test import Client
client = Client(SERVER_NAME="localhost", headers={"accept": "text/html"})
first, second = (client.post("/sms/", {"mobile": "1"}) for _ in range(2))
print(django_ratelimiter.__file__, first.status_code, second.status_code, "again" in second.text)
"""
TYPED_SOURCE = """
from django_ratelimiter import limiter
from django_ratelimiter import ratelimit

@ratelimit("5/m", key="user:{uid}")
def view(request: object, uid: int) -> str: ...

reveal_type(view)
reveal_type(limiter.hit("k", 5, 60, cost=2).remaining)
"""


def run_python(*arguments, cwd, **environment):
    command, environment = [sys.executable, *map(str, arguments)], build_environment(**environment)
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    """Build the sdist and its wheel, install the wheel, and return the target directory."""
    directory = tmp_path_factory.mktemp("package")
    run_python("-m", "build", "--no-isolation", "--outdir", directory, cwd=ROOT)
    [wheel] = directory.glob("*.whl")
    run_python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel, cwd=directory
    )
    return directory / "site"


def test_wheel_contains_every_package_file(install_directory):
    def list_files(root):
        paths = (root / "django_ratelimiter").rglob("*")
        return {path.relative_to(root) for path in paths if "__pycache__" not in path.parts}

    assert list_files(install_directory) == list_files(ROOT)


def test_new_project_limits_view_through_redis(install_directory, server, tmp_path):
    run_python("-m", "django", "startproject", "shop", ".", cwd=tmp_path)
    settings, views = read_doc_examples("README.md", "Protect a view")
    with (tmp_path / "shop/settings.py").open("a") as file:
        file.write(settings.replace("redis://127.0.0.1:6379/1", server.url))
    with (tmp_path / "shop/urls.py").open("a") as file:
        file.write(f"{views}\nurlpatterns += [path('sms/', send_code)]")
    output = run_python(
        "manage.py",
        "shell",
        "-v0",
        "-c",
        SMOKE_TEST_SOURCE,
        cwd=tmp_path,
        PYTHONPATH=str(install_directory),
    )
    assert output.split() == [
        str(install_directory / "django_ratelimiter/__init__.py"),
        "200",
        "429",
        "True",
    ]
    assert len(list_counter_keys(server)) == 2


def test_decorator_preserves_view_signature_for_mypy(install_directory, tmp_path):
    output = run_python(
        "-m",
        "mypy",
        "--disable-error-code=empty-body",
        "-c",
        TYPED_SOURCE,
        cwd=tmp_path,
        PYTHONPATH=str(install_directory),
    )
    assert '"def (request: object, uid: int) -> str"' in output.replace("builtins.", "")
    assert '"int"' in output.replace("builtins.", "")
