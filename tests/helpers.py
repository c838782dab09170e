import asyncio
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from io import StringIO

from django.core import checks
from django.core.handlers.asgi import ASGIHandler
from django.core.management import call_command
from django.http import HttpResponse

from django_ratelimiter import Limiter
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.stores import RedisStore
from django_ratelimiter.stores.factory import create_store
from django_ratelimiter.stores.scripts import SERVER_CLOCK_LUA
from tests.servers import ROOT

#: Redis cannot mock TIME, so the scripts read the `clock` fixture's time from a key.
FROZEN_CLOCK_LUA = SERVER_CLOCK_LUA + b"now_ms = tonumber(redis.call('GET', 'clock'))\n"


def create_frozen_store(client=None):
    """Return a store for `client`, or for the `limiter` alias, that follows the `clock` fixture."""
    store = RedisStore(client) if client else create_store("limiter")
    if isinstance(store, RedisStore):
        store = RedisStore(store.topology, timeout=5, clock_lua=FROZEN_CLOCK_LUA)
        store.supports_background_sync = False  # requests sync instead, at predictable times
    return store


def create_bounded_limiter(client, max_cached_keys):
    """Return a limiter whose engine has small caches."""
    store = RedisStore(client)
    bounded_limiter = Limiter(store)
    bounded_limiter.engine = Engine(store, time.time, "limiter", max_cached_keys=max_cached_keys)
    return bounded_limiter


def list_counter_keys(server):
    """Return the limiter's keys in `server`, without shared state and adjustment ids."""
    keys = server.client.keys("limiter:1:*")
    return [key for key in keys if b":board:" not in key and not key.endswith(b":adjustments")]


def ok_view(request, **route_kwargs):
    return HttpResponse("ok")


async def async_ok_view(request, **route_kwargs):
    return HttpResponse("ok")


def get_status_codes(send_request, request_count, *args, **kwargs):
    return [send_request(*args, **kwargs).status_code for _ in range(request_count)]


def run_command(*arguments):
    call_command("ratelimit", *arguments, stdout=(output := StringIO()))
    return output.getvalue()


def get_check_ids(*, deploy=False):
    """Run the system checks and return the sorted IDs that this package reports, such as W001."""
    messages = checks.run_checks(
        include_deployment_checks=deploy, tags=["caches", "urls", "security"]
    )
    return sorted(
        message.id[-4:] for message in messages if message.id.startswith("django_ratelimiter.")
    )


def build_redis_alias(location, **options):
    return {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": location, "OPTIONS": options}


def run_concurrently(function, thread_count):
    """Call `function` in `thread_count` threads that start together. Return the results."""
    barrier = threading.Barrier(thread_count)

    def call_after_barrier(_):
        barrier.wait()
        return function()

    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(call_after_barrier, range(thread_count)))


def disconnect_asgi_client(url, chunk_count, is_ready=lambda: True):
    """Request `url` through Django's ASGI handler, then disconnect.

    The disconnect is sent once `chunk_count` body chunks have arrived and `is_ready()` is true.
    """
    chunks, messages = [], [{"type": "http.request"}]

    async def receive():
        if messages:
            return messages.pop()
        while len(chunks) < chunk_count or not is_ready():
            await asyncio.sleep(0)
        return {"type": "http.disconnect"}

    async def send(message):
        chunks.extend([message["body"]] if message.get("body") else [])

    scope = {"type": "http", "method": "GET", "path": url, "client": ("127.0.0.1", 1)}
    asyncio.run(asyncio.wait_for(ASGIHandler()(scope, receive, send), 10))


def read_doc_examples(page, heading):
    """Return the Python code blocks under `heading` in the Markdown file `page`."""
    text = (ROOT / page).read_text()
    section = re.split(r"\n##+ ", text.split(f"# {heading}\n", 1)[1])[0]
    examples = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert examples, f"{page} has no example under {heading!r}"
    return examples


def run_doc_examples(page, heading, **initial_globals):
    """Execute the code blocks under `heading` in `page` in one namespace, and return it."""
    namespace = {"__name__": __name__, **initial_globals}
    for code in read_doc_examples(page, heading):
        exec(compile(code, f"{page}: {heading}", "exec"), namespace)
    return namespace
