"""Unblocking a client keeps its quotas."""

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.core.management import CommandError
from django.urls import path

from django_ratelimiter import limiter, ratelimit
from tests.helpers import ok_view, run_command
from tests.test_operations import ADMIN_URL, find_button

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def _exhaust_limits(configure, route, client):
    route(
        path("rate/", ratelimit("1/m", key="u:{user}", group="search")(ok_view)),
        path("quota/", ratelimit("1/month", key="u:{user}", group="exports")(ok_view)),
    )
    client.force_login(User.objects.create_user("alice"))
    assert request_both_views(client) == [200, 200]


def request_both_views(client):
    return [client.get(url).status_code for url in ("/rate/", "/quota/")]


def test_reset_keeps_and_lists_the_quota(client):
    assert "--limit exports" in run_command("reset", "alice")
    with pytest.raises(CommandError, match="Nothing was cleared"):
        run_command("reset", "alice")
    assert request_both_views(client) == [200, 429]


def test_reset_by_name_clears_only_that_limit(client):
    run_command("reset", "alice", "--limit", "Exports")
    assert request_both_views(client) == [429, 200]


def test_unknown_limit_lists_the_active_ones():
    with pytest.raises(CommandError, match="'exports', 'search'"):
        run_command("reset", "alice", "--limit", "exprts")


@pytest.mark.parametrize("arguments", [["reset", "--all", "--noinput"], ["exempt", "8.8.8.8"]])
def test_limit_applies_only_to_the_reset_of_a_client(client, arguments):
    with pytest.raises(CommandError, match="--limit"):
        run_command(*arguments, "--limit", "exports")
    assert request_both_views(client) == [429, 429]


def test_quota_of_a_direct_call_is_cleared_by_its_listed_name():
    limiter.hit("job", "1/m; 1/month")
    name = run_command("reset", "job").partition("--limit ")[2].splitlines()[0].strip("'")
    run_command("reset", "job", "--limit", name)
    assert limiter.attempts("job") == 0


def test_admin_unblock_keeps_the_quota_and_logs_the_count(client, admin_client):
    page = admin_client.post(ADMIN_URL, {"q": "alice"})
    admin_client.post(ADMIN_URL, {"q": "alice"} | find_button(page, "Unblock"))
    assert request_both_views(client) == [200, 429]
    assert "search. Used: 1 of 1." in LogEntry.objects.get().change_message
