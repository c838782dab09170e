"""Documented integrations with third-party packages, run against those packages."""

import asyncio
import base64
import json

import pytest
import strawberry
from asgiref.testing import ApplicationCommunicator
from django.contrib.auth.models import User
from django.urls import path
from rest_framework.authentication import BasicAuthentication, TokenAuthentication
from rest_framework.authtoken.models import Token
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework.views import APIView, exception_handler
from strawberry.django.views import GraphQLView

from django_ratelimiter import limiter, ratelimit
from django_ratelimiter.contrib.drf import AnonRateThrottle
from tests.helpers import get_check_ids, get_status_codes, ok_view, run_doc_examples

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("configure")]


class SampleView(APIView):
    def get(self, request):
        return Response()


def test_api_rule_counts_invalid_tokens_and_passwords(configure, route, client):
    class PrivateView(SampleView):
        permission_classes = [IsAuthenticated]
        get = ratelimit("999/m")(SampleView.get)

    def send_get(url, credentials):
        return client.get(f"/api/{url}", HTTP_AUTHORIZATION=credentials)

    route(
        path("api/token", PrivateView.as_view(authentication_classes=[TokenAuthentication])),
        path("api/basic", PrivateView.as_view(authentication_classes=[BasicAuthentication])),
        path("api/default", PrivateView.as_view()),
    )
    assert "W008" in get_check_ids(deploy=True)
    configure(**run_doc_examples("docs/apis.md", "Bad tokens and passwords")["LIMITER"])
    assert "W008" not in get_check_ids(deploy=True)
    token = Token.objects.create(user=User.objects.create(username="alice"))
    invalid_credentials = "Basic " + base64.b64encode(b"alice:wrong").decode()
    assert get_status_codes(send_get, 110, "token", f"Token {token}") == [200] * 110
    status_codes = get_status_codes(send_get, 40, "token", "Token bad")
    status_codes += get_status_codes(send_get, 30, "basic", invalid_credentials)
    assert status_codes == [401] * 70
    assert get_status_codes(send_get, 31, "default", invalid_credentials) == [403] * 30 + [429]


def wrap_error_body(error, context):
    response = exception_handler(error, context)
    response.data = {"error": response.data["detail"].code}
    return response


def check_limit(self, request):
    limiter.check("k", "1/m")
    return Response()


@pytest.mark.parametrize("placement", ["rule", "view", "handler", "throttle", "check"])
def test_rejections_use_custom_drf_exception_handler(configure, route, client, settings, placement):
    settings.REST_FRAMEWORK = {"EXCEPTION_HANDLER": f"{__name__}.wrap_error_body"}
    limiter_settings = run_doc_examples("docs/apis.md", "Your own error format")["LIMITER"]
    configure(**limiter_settings, rules=[{"rate": "1/m"}] if placement == "rule" else [])
    attributes = {
        "handler": {"get": ratelimit("1/m")(SampleView.get)},
        "throttle": {"throttle_classes": [type("T", (AnonRateThrottle,), {"rate": "1/m"})]},
        "check": {"get": check_limit},
    }
    view = type("CustomView", (SampleView,), attributes.get(placement, {})).as_view()
    route(path("", ratelimit("1/m")(view) if placement == "view" else view))
    assert client.get("/").status_code == 200
    response = client.get("/")
    assert (response.status_code, response.json()) == (429, {"error": "throttled"})
    assert response["Retry-After"] == "60"
    route(path("", ratelimit("0/m")(ok_view)))
    assert client.get("/").json()["status"] == 429


def test_openapi_schema_includes_429_response(settings, monkeypatch):
    from drf_spectacular.generators import SchemaGenerator  # noqa: PLC0415 - reads settings on import
    from drf_spectacular.openapi import AutoSchema  # noqa: PLC0415
    from drf_spectacular.settings import patched_settings  # noqa: PLC0415
    from drf_spectacular.utils import extend_schema  # noqa: PLC0415
    from drf_spectacular.validation import validate_schema  # noqa: PLC0415

    settings.REST_FRAMEWORK = {"DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema"}

    class DocumentedView(SampleView):
        schema = AutoSchema()

        @ratelimit("5/m")
        @extend_schema(responses={200: int})
        def get(self, request):
            """Count things."""

    namespace = run_doc_examples("docs/apis.md", "The 429 in an OpenAPI schema")
    monkeypatch.setitem(globals(), "add_429", namespace["add_429"])
    hooks = namespace["SPECTACULAR_SETTINGS"]["POSTPROCESSING_HOOKS"]
    hooks = [hook.replace("myproject.schema", __name__) for hook in hooks]
    urls = [path("things", ratelimit("9/m", key="user")(DocumentedView.as_view()))]
    with patched_settings({"POSTPROCESSING_HOOKS": hooks}):
        schema = SchemaGenerator(patterns=urls).get_schema(public=True)
    validate_schema(schema)
    operation = schema["paths"]["/things"]["get"]
    assert (set(operation["responses"]), operation["description"]) == (
        {"200", "429"},
        "Count things.",
    )


@pytest.mark.parametrize("uses_rule", [False, True])
def test_cors_exposes_rate_limit_headers_and_skips_preflight(
    configure, route, client, settings, uses_rule
):
    heading = "A front end on another origin"
    namespace = run_doc_examples("docs/recipes.md", heading, MIDDLEWARE=settings.MIDDLEWARE)
    for name in filter(str.isupper, namespace):
        setattr(settings, name, namespace[name])
    configure(rules=[{"rate": "1/m"}] if uses_rule else [])
    route(path("", ok_view if uses_rule else ratelimit("1/m")(ok_view)))
    origin = {"Origin": "https://app.example.com"}
    preflight = origin | {"Access-Control-Request-Method": "GET"}
    assert get_status_codes(client.options, 3, "/", headers=preflight) == [200] * 3
    for status in 200, 429:
        response = client.get("/", headers=origin)
        assert response.status_code == status
        assert response["Access-Control-Allow-Origin"] == origin["Origin"]
    exposed_headers = response["Access-Control-Expose-Headers"].split(", ")
    actual = [response[name] for name in exposed_headers]
    assert actual == ["60", '"1/1m";r=0;t=60', '"1/1m";q=1;w=60']


def test_channels_consumer_limits_messages_by_ip(configure):
    async def send_messages(ip_address, message_count):
        forwarded = [(b"x-forwarded-for", ip_address.encode())]
        scope = {"type": "websocket", "path": "/", "client": ["10.0.0.1", 1], "headers": forwarded}
        communicator, replies = ApplicationCommunicator(consumer.as_asgi(), scope), []
        await communicator.send_input({"type": "websocket.connect"})
        await communicator.receive_output(5)
        for _ in range(message_count):
            await communicator.send_input({"type": "websocket.receive", "text": '"hi"'})
            replies.append(json.loads((await communicator.receive_output(5))["text"]))
        return replies

    configure(trusted_proxies=["10.0.0.1"])
    consumer = run_doc_examples("docs/recipes.md", "A Channels consumer")["Chat"]
    assert asyncio.run(send_messages("2001:db8::1", 20)) == [{"echo": "hi"}] * 20
    assert asyncio.run(send_messages("2001:db8::2", 1)) == [{"retry_after": 60}]
    assert asyncio.run(send_messages("8.8.8.8", 1)) == [{"echo": "hi"}]


def test_channels_consumer_closes_for_a_blocked_address(configure):
    async def receive_event_types():
        scope = {"type": "websocket", "path": "/", "client": ["8.8.8.8", 1], "headers": []}
        first, second = (ApplicationCommunicator(consumer.as_asgi(), scope) for _ in range(2))
        await first.send_input({"type": "websocket.connect"})
        events = [await first.receive_output(5)]
        await limiter.ablock_ip("8.8.8.8")
        await first.send_input({"type": "websocket.receive", "text": '"hi"'})
        await second.send_input({"type": "websocket.connect"})
        events += [await first.receive_output(5), await second.receive_output(5)]
        return [event["type"] for event in events]

    consumer = run_doc_examples("docs/recipes.md", "A Channels consumer")["Chat"]
    assert asyncio.run(receive_event_types()) == ["websocket.accept", *["websocket.close"] * 2]


def test_graphql_request_counts_every_mutation(route, client):
    @strawberry.type
    class Query:
        hello: str = "world"

    mutation = run_doc_examples("docs/recipes.md", "A GraphQL mutation")["Mutation"]
    route(path("", GraphQLView.as_view(schema=strawberry.Schema(Query, mutation))))

    def send_invitations(mutation_count):
        fields = " ".join(
            f'a{index}: invite(email: "a@example.com")' for index in range(mutation_count)
        )
        return client.post("/", {"query": f"mutation {{ {fields} }}"}, "application/json").json()

    assert list(send_invitations(9)["data"].values()) == [True] * 9
    assert [error["message"] for error in send_invitations(2)["errors"]] == [
        "Too many invitations."
    ]
    client.force_login(User.objects.create(username="alice"))
    assert send_invitations(1) == {"data": {"a0": True}}
