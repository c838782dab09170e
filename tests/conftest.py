import pytest
from django.db import connections
from hypothesis import settings as hypothesis_settings

from django_ratelimiter import background, compat, conf
from django_ratelimiter.contrib.database import pool
from django_ratelimiter.http.adapters import ninja
from django_ratelimiter.policy import registry
from django_ratelimiter.testing import FrozenClock
from tests import urls
from tests.databases import DATABASE_APP, DATABASE_NAMES, TABLE_NAMES, SQLiteFile, migrate_database
from tests.helpers import build_redis_alias, create_frozen_store, run_doc_examples
from tests.postgresql import PostgreSQLServer
from tests.servers import RedisServer, start_cluster, start_sentinel_group

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


class Clock:
    """A fake clock shared by the limiter and the Lua scripts. It starts at midnight UTC."""

    def __init__(self, client):
        self._client = client
        self.restart()

    def __call__(self):
        return self.milliseconds / 1000

    def restart(self):
        self.milliseconds = 1_800_057_600_000
        self.advance(0)

    def advance(self, seconds):
        self.milliseconds += round(seconds * 1000)
        self._client.set("clock", self.milliseconds)

    sleep = advance


@pytest.fixture(autouse=True)
def _clear_limit_registries():
    registry.registered_limits.clear()
    ninja.operations.clear()


@pytest.fixture(autouse=True)
def _cancel_background_tasks():
    yield
    background._scheduler.tasks.clear()


@pytest.fixture(scope="session")
def shared_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.client.flushall()
    # Close stale connections now: a later close by the garbage collector counts as a read.
    shared_server.client.client_kill_filter(_type="normal", skipme=True)
    return shared_server


@pytest.fixture
def dedicated_server(settings):
    """A server that the test may stop, behind the `limiter` alias, with the system's clock."""
    with RedisServer("enable-debug-command local") as server:
        settings.CACHES = settings.CACHES | {"limiter": build_redis_alias(server.url)}
        yield server
        conf.reset_runtime()


@pytest.fixture
def clock(server):
    return Clock(server.client)


@pytest.fixture
def configure(settings, server, clock):
    """Point the `limiter` cache alias at Redis. Return a function that sets `LIMITER` keys."""

    def configure(**limiter_settings):
        settings.LIMITER = {"clock": clock, "store": create_frozen_store} | limiter_settings
        return conf.get_runtime()

    settings.CACHES = settings.CACHES | {"limiter": build_redis_alias(server.url)}
    configure()
    return configure


@pytest.fixture(scope="session")
def shared_cluster():
    with start_cluster() as nodes:
        yield nodes


@pytest.fixture(scope="session")
def shared_sentinel():
    with start_sentinel_group() as (primary, _, sentinel):
        yield primary, sentinel


@pytest.fixture(scope="session")
def postgresql():
    with PostgreSQLServer("fsync=off") as server:
        migrate_database(server)
        yield server


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    migrate_database(template := SQLiteFile(tmp_path_factory.mktemp("template") / "db.sqlite3"))
    return template


@pytest.fixture
def unblocked_database(django_db_blocker):
    """Allow connections, without the transaction of the `db` fixture."""
    with django_db_blocker.unblock():
        yield


@pytest.fixture
def create_database(request, tmp_path):
    """Return a function that returns the database of an item of `DATABASE_NAMES`, with no rows."""

    def create_database(name):
        if name == "SQLite":
            template_path = request.getfixturevalue("sqlite_template").path
            return SQLiteFile(template_path.copy(tmp_path / "limiter.sqlite3"))
        server = request.getfixturevalue("postgresql")
        server.execute_sql("; ".join(f"DELETE FROM {table}" for table in TABLE_NAMES))
        return server

    return create_database


@pytest.fixture
def empty_database(request, create_database):
    return create_database(request.param)


@pytest.fixture
def install_database(settings, monkeypatch, unblocked_database):
    """Return a function that installs the app, on a database that it uses as in production."""

    def install_database(database):
        aliases = connections.configure_settings({"default": database.build_alias()})
        connections.settings["limiter"] = aliases["default"]
        settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, DATABASE_APP]
        settings.LIMITER = getattr(settings, "LIMITER", {}) | {"database": "limiter", "timeout": 5}
        return database

    monkeypatch.setattr(compat, "is_test_environment", lambda: False)
    yield install_database
    conf.reset_runtime()
    background._scheduler.tasks.clear()
    for connection_pool in list(pool._pools):
        with connection_pool.close_connections():
            pass
    if "limiter" in connections:
        connections["limiter"].close()
        del connections["limiter"], connections.settings["limiter"]


@pytest.fixture
def database(empty_database, install_database):
    return install_database(empty_database)


@pytest.fixture(params=["standalone", "Sentinel", "Cluster", "cache", *DATABASE_NAMES])
def any_store(request, settings, tmp_path):
    """Configure each store type with `on_outage="deny"`, so that a store error fails the test."""
    settings.LIMITER = {"on_outage": "deny", "timeout": 5}
    if request.param == "standalone":
        return request.getfixturevalue("configure")(**settings.LIMITER)
    if request.param in DATABASE_NAMES:
        create_database = request.getfixturevalue("create_database")
        request.getfixturevalue("install_database")(create_database(request.param))
        settings.LIMITER |= {"store": "database", "clock": FrozenClock()}
        return conf.get_runtime()
    if request.param == "cache":
        settings.LIMITER |= {"clock": FrozenClock()}
        alias = settings.CACHES["default"] | {"LOCATION": str(tmp_path)}
    else:
        alias = run_doc_examples("docs/production.md", request.param, CACHES={})["CACHES"][
            "limiter"
        ]
        nodes = request.getfixturevalue(f"shared_{request.param.lower()}")
        if request.param == "Sentinel":
            *nodes, sentinel = nodes
            alias["OPTIONS"]["SENTINELS"] = [("127.0.0.1", sentinel.port)]
        else:
            alias["LOCATION"] = [node.url for node in nodes]
        for node in nodes:
            node.client.flushall()
    settings.CACHES = settings.CACHES | {"limiter": alias}
    return conf.get_runtime()


@pytest.fixture
def route(settings):
    """Return a function that installs its URL patterns in `ROOT_URLCONF`."""

    def route(*patterns):
        settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": [*patterns, *urls.urlpatterns]})

    return route


@pytest.fixture(params=["with middleware", "without middleware"])
def optional_middleware(request, settings):
    if request.param == "without middleware":
        settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
