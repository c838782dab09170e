"""End-to-end tests of the example project under gunicorn, uvicorn and runserver."""

import http.client
import subprocess
import sys
from collections import Counter
from contextlib import closing
from urllib.parse import urlencode

import pytest

from tests.helpers import run_concurrently
from tests.servers import ROOT, build_environment, start_web_server

SERVERS = {
    "gunicorn": "gunicorn config.wsgi --bind 127.0.0.1:$PORT --workers 3 --threads 8 --preload",
    "uvicorn": "uvicorn config.asgi:application --port $PORT --workers 2 --no-access-log",
    "runserver": "manage runserver --noreload 127.0.0.1:$PORT",
}
CSRF_TOKEN = "x" * 32


def send_request(port, url, **form):
    headers = {
        "Content-Type": "application/x-www-form-urlencoded",
        "Cookie": f"csrftoken={CSRF_TOKEN}",
    }
    body = urlencode(form | {"csrfmiddlewaretoken": CSRF_TOKEN}) if form else None
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST" if form else "GET", url, body, headers)
        return connection.getresponse().status


@pytest.mark.parametrize("server_name", SERVERS)
def test_example_project_enforces_limits_and_reset_clears_them(server, tmp_path, server_name):
    environment = {"DEMO_DIR": str(tmp_path), "HOME": str(tmp_path)}
    environment |= {} if server_name == "runserver" else {"REDIS_URL": server.url}

    def run_manage_command(*arguments):
        command = [sys.executable, ROOT / "example_project/manage.py", *arguments]
        subprocess.run(command, env=build_environment(**environment), check=True)

    run_manage_command("setup_demo")
    with start_web_server(*SERVERS[server_name].split(), **environment) as port:
        assert send_request(port, "/") == 200
        assert Counter(run_concurrently(lambda: send_request(port, "/api/quote/"), 16)) == {
            200: 10,
            429: 6,
        }
        run_manage_command("ratelimit", "reset", "ip:127.0.0.1")
        assert send_request(port, "/api/quote/") == 200

        status_codes = [
            send_request(port, "/sms/", mobile=mobile) for mobile in ("555 0100", "555-0100")
        ]
        assert status_codes == [200, 429]

        assert send_request(port, "/sms/", mobile="abc") == 400
        assert [send_request(port, "/api/report/", now=1) for _ in range(6)] == [200] * 5 + [429]
        assert send_request(port, "/api/usage/") == 200

        login_statuses = run_concurrently(
            lambda: send_request(port, "/login/", username="alice", password="no"), 16
        )
        assert Counter(login_statuses) == {200: 5, 429: 11}
        run_manage_command("ratelimit", "reset", "username=alice")
        assert send_request(port, "/login/", username="alice", password="wonderland") == 302
