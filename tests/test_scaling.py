"""Start-up, first requests, checks and operator tools are linear in the number of views and rules.

The tests count function calls or executed lines, so the speed of the machine does not affect them.
"""

import cProfile
import itertools
import json
import sys

import pytest
from django.http import HttpResponse
from django.test import Client, RequestFactory
from django.urls import path
from django.views import View
from ninja import NinjaAPI
from rest_framework.decorators import api_view

from django_ratelimiter import ratelimit
from django_ratelimiter.http.adapters import ninja
from django_ratelimiter.policy import registry
from tests.helpers import get_check_ids, get_status_codes, ok_view, run_command

pytestmark = pytest.mark.usefixtures("configure")

SMALL_SIZE, LARGE_SIZE = 40, 400
SMALL_PROJECT_SIZE, LARGE_PROJECT_SIZE = 20, 200  # each unit is five views and two rules
#: The allowed increase in work for each view or rule. Quadratic work approaches a factor of 10.
MAX_GROWTH_FACTOR = 1.1

view_indexes = itertools.count(1000)


def create_function(name):
    def view(request):
        return HttpResponse("ok")

    view.__name__ = view.__qualname__ = name
    return view


def create_function_view(index):
    return ratelimit("1/m")(create_function(f"view_{index}"))


def create_factory_class_view(index, class_name="FactoryView"):
    class FactoryView(View):
        @ratelimit("1/m")
        def get(self, request):
            return HttpResponse("ok")

    FactoryView.__name__ = FactoryView.__qualname__ = class_name
    return FactoryView.as_view()


def create_class_view(index):
    return create_factory_class_view(index, f"View{index}")


def create_api_view(index):
    return api_view()(create_function_view(index))


def create_factory_api_view(index):
    return api_view()(ratelimit(f"1/{index + 60}s")(create_function("factory_view")))


def create_shared_function_api_view(index):
    return api_view()(ratelimit(f"1/{index + 60}s")(ok_view))


def count_calls(function, size):
    with cProfile.Profile() as profile:
        function(size)
    return sum(entry.callcount for entry in profile.getstats())


def assert_linear_growth(function):
    function(2)  # exclude imports and other one-time work from the counts
    calls_per_item_small = count_calls(function, SMALL_SIZE) / SMALL_SIZE
    calls_per_item_large = count_calls(function, LARGE_SIZE) / LARGE_SIZE
    assert calls_per_item_large <= calls_per_item_small * MAX_GROWTH_FACTOR


@pytest.mark.parametrize(
    "create_view",
    [
        create_function_view,
        create_class_view,
        create_factory_class_view,
        create_api_view,
        create_factory_api_view,
        create_shared_function_api_view,
    ],
)
def test_first_request_to_every_view_is_linear_in_view_count(route, create_view):
    def request_every_view(view_count):
        # Unique names and rates, so that no run finds its specs cached by an earlier one.
        views = [create_view(next(view_indexes)) for _ in range(view_count)]
        route(*(path(f"{index}/", view) for index, view in enumerate(views)))
        request_factory = RequestFactory(REMOTE_ADDR=f"2001:db8:{view_count}::1")
        # Call the views directly, because Django's resolver scans the patterns for each request.
        for view in views:
            assert view(request_factory.get("/")).status_code == 200

    assert_linear_growth(request_every_view)


@pytest.mark.parametrize(
    "create_rules",
    [
        lambda size: [{"rate": "1/m", "path": f"/{index}/"} for index in range(size)],
        lambda size: [{"rate": "1/m", "path": "/a/", "name": f"r{index}"} for index in range(size)],
        lambda size: [{"rate": "1/m", "path": "/a/"}] * size,
        lambda size: [
            {
                "rate": "1/m",
                "path": [f"/{index}/" for index in range(size)],
                "exclude": [f"/{index}/health/" for index in range(size)],
            }
        ],
    ],
    ids=["distinct paths", "explicit names", "duplicate names", "paths of one rule"],
)
def test_startup_is_linear_in_rule_count(configure, route, create_rules):
    route(path("", ok_view))

    def start_and_request(size):
        configure(rules=create_rules(size))
        assert Client().get("/").status_code == 200

    assert_linear_growth(start_and_request)


def test_factory_classes_have_separate_counters_after_urlconf_change(route, client, clock):
    for _ in range(2):
        clock.advance(60)
        route(*(path(f"{index}/", create_factory_class_view(index)) for index in range(3)))
        for index in range(3):
            assert get_status_codes(client.get, 2, f"/{index}/") == [200, 429]


def test_api_view_registered_after_first_request_is_listed(route, client):
    for index in range(2):
        route(path(f"{index}/", create_api_view(index)))
        assert client.get(f"/{index}/").status_code == 200
        assert f"/{index}/" in run_command("rules")


def test_generated_rule_name_skips_explicit_name(configure):
    rule = {"rate": "1/m"}
    name = configure(rules=[rule]).rules.rules[0].limit.name
    runtime = configure(rules=[rule, rule | {"name": f"{name} #3"}, rule])
    assert [rule.limit.name for rule in runtime.rules.rules] == [name, f"{name} #3", f"{name} #4"]


def count_executed_lines(function):
    """Count the package's executed lines. Unlike a call count, this includes comprehensions."""
    line_count = 0

    def trace_line(frame, event, argument):
        nonlocal line_count
        line_count += event == "line"
        return trace_line

    def trace_call(frame, event, argument):
        is_in_package = frame.f_globals.get("__name__", "").startswith("django_ratelimiter.")
        return trace_line if is_in_package else None

    previous_trace = sys.gettrace()
    sys.settrace(trace_call)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return line_count


def create_unrouted_class(index):
    def get(self, request):
        return HttpResponse("ok")

    get.__qualname__ = f"Unrouted{index}.get"
    return type(f"Unrouted{index}", (View,), {"get": ratelimit("1/m")(get)})


@pytest.fixture
def assert_linear_in_project_size(configure, route, monkeypatch):
    """Return a function that runs `action(size)` in two projects, and compares the line counts.

    A project has `size` of each kind of view and of rule, and a client that has exhausted the
    limit of each function view.
    """

    def install_project(size):
        registry.registered_limits.clear()
        ninja.operations.clear()
        run_command("reset", "--all", "--noinput")
        api, patterns, rules = NinjaAPI(urls_namespace=f"api-{size}"), [], []
        function_views = []
        for index in range(size):
            limit = ratelimit("1/m", key=f"view-{index}:{{username}}:{{ip}}")
            function_views.append(limit(create_function(f"function_{index}")))
            patterns += [
                path(f"function/{index}/", function_views[-1], name=f"function-{index}"),
                path(f"class/{index}/<parameter_{index}>/", create_class_view(index)),
                path(f"drf/{index}/", create_api_view(index)),
            ]
            api.get(f"/{index}/")(ratelimit("1/m")(create_function(f"operation_{index}")))
            cls = create_unrouted_class(index)
            monkeypatch.setitem(globals(), cls.__name__, cls)
            rules += [
                {"rate": "9/m", "view": f"function-{index}"},
                {"rate": "9/m", "path": f"/class/{index}/", "key": f"{{route.parameter_{index}}}"},
            ]
        route(*patterns, path("ninja/", api.urls))
        configure(rules=rules)
        for view in function_views:
            request = RequestFactory().get("/?username=alice", REMOTE_ADDR="8.8.8.8")
            assert view(request).status_code == 200

    def count_lines_per_item(action, size):
        install_project(size)
        return count_executed_lines(lambda: action(size)) / size

    def assert_linear_in_project_size(action):
        lines_per_item_small = count_lines_per_item(action, SMALL_PROJECT_SIZE)
        lines_per_item_large = count_lines_per_item(action, LARGE_PROJECT_SIZE)
        assert lines_per_item_large <= lines_per_item_small * MAX_GROWTH_FACTOR

    return assert_linear_in_project_size


def test_system_checks_are_linear_in_project_size(assert_linear_in_project_size):
    def run_checks(size):
        assert get_check_ids(deploy=True) == ["E006", *["W008"] * 2 * size]  # DRF and Ninja

    assert_linear_in_project_size(run_checks)


@pytest.mark.django_db
@pytest.mark.parametrize("client_argument", ["8.8.8.8", "alice", "username=alice"])
def test_status_is_linear_in_project_size(assert_linear_in_project_size, client_argument):
    def run_status(size):
        assert len(json.loads(run_command("status", client_argument, "--json"))) == size

    assert_linear_in_project_size(run_status)


def test_rules_command_is_linear_in_project_size(assert_linear_in_project_size):
    def run_rules(size):
        assert len(json.loads(run_command("rules", "--json"))) == 7 * size

    assert_linear_in_project_size(run_rules)


def test_admin_lookup_is_linear_in_project_size(assert_linear_in_project_size, admin_client):
    def post_query(size):
        page = admin_client.post("/admin/ratelimiter/limit/", {"q": "alice"}).text
        assert page.count("<strong>Blocked for") == size

    assert_linear_in_project_size(post_query)
