"""Creating a store from a cache alias, without connecting."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, urlsplit

from django.conf import settings
from django.core.cache import caches
from django.core.cache.backends.db import DatabaseCache
from django.core.cache.backends.dummy import DummyCache
from django.core.cache.backends.redis import RedisCache
from django.db import router
from django_redis.cache import RedisCache as DjangoRedisCache

from django_ratelimiter import compat
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.stores.cache import CacheStore
from django_ratelimiter.stores.cluster import ClusterConnectionFactory
from django_ratelimiter.stores.redis import RedisStore

_UNSUPPORTED_CLIENT_NAMES = "ShardClient", "AsyncDefaultClient", "DefaultClusterClient"


def get_database_id(alias: str) -> tuple[object, ...] | None:
    """Return a value that is equal for all aliases of one Redis database. This creates no client.

    Return None if the LOCATION of `alias` is not a valid Redis URL.
    """
    config = settings.CACHES[alias]
    location, options = config.get("LOCATION") or "", config.get("OPTIONS") or {}
    if isinstance(location, list | tuple | set):
        location = next(iter(location))
    first_url = re.split("[;,]", str(location))[0]
    with suppress(ValueError):  # the port or the database is not an integer
        url = urlsplit(first_url)
        database = parse_qs(url.query).get("db", [options.get("db", 0)])[0]
        if url.scheme == "unix":
            return url.path, int(database)
        if url.scheme.startswith(("redis", "valkey")):
            host = "127.0.0.1" if url.hostname == "localhost" else url.hostname
            return host, url.port or 6379, int(url.path.strip("/") or database)
    return None


def create_store(alias: str) -> RedisStore | CacheStore:
    """Return a `RedisStore` if the cache `alias` uses Redis or Valkey, or else a `CacheStore`.

    Raises:
        ConfigurationError: `alias` does not exist, or has an unsupported backend or option.
    """
    if alias not in settings.CACHES:
        raise _build_alias_error(alias, "does not exist")
    cache: Any = caches.create_connection(alias)
    if isinstance(cache, DummyCache):
        raise _build_alias_error(alias, "is a DummyCache, which would disable every limit")
    if isinstance(cache, DatabaseCache) and _uses_atomic_requests(cache):
        raise _build_alias_error(
            alias,
            "is a DatabaseCache under ATOMIC_REQUESTS, so a view's exception "
            "would roll back its counters",
        )
    is_valkey = any(base.__name__ == "BaseValkeyCache" for base in type(cache).__mro__)
    if not (is_valkey or isinstance(cache, RedisCache | DjangoRedisCache)):
        return CacheStore(cache)
    if settings.CACHES[alias].get("KEY_FUNCTION"):
        raise ConfigurationError(
            f"The rate limiter does not apply the KEY_FUNCTION of CACHES[{alias!r}]. Remove it "
            "there. If it separates tenants, put the tenant in each limit's key instead."
        )
    if isinstance(cache, RedisCache):
        return RedisStore(compat.get_redis_client(cache))
    for base in type(cache.client).__mro__:
        if base.__name__ in _UNSUPPORTED_CLIENT_NAMES:
            raise _build_alias_error(alias, f"uses {base.__name__}, which is not supported")
    urls, factory = compat.get_connection_config(cache.client)
    if isinstance(factory, ClusterConnectionFactory):
        store = RedisStore(factory.create_topology(urls))
    else:
        store = RedisStore(factory.connect(urls[0]))
    _reject_ignored_tls_options(alias, store.topology.uses_tls)
    return store


def _reject_ignored_tls_options(alias: str, uses_tls: bool) -> None:
    """Raise `ConfigurationError` if `alias` sets a TLS option that no connection would apply."""
    options = settings.CACHES[alias].get("OPTIONS") or {}
    sections = []
    if not uses_tls:
        sections += [options, options.get("REDIS_CLIENT_KWARGS"), options.get("BASE_CLIENT_KWARGS")]
    if not (options.get("SENTINEL_KWARGS") or {}).get("ssl"):
        sections.append(options.get("SENTINEL_KWARGS"))
    for section in filter(None, sections):
        for name, value in section.items():
            if value and name.lower().startswith("ssl"):
                raise ConfigurationError(
                    f"CACHES[{alias!r}] sets {name!r}, but TLS is off, so the password would be "
                    "sent in clear text. Start LOCATION with rediss://, and put ssl_* options in "
                    'CONNECTION_POOL_KWARGS. In SENTINEL_KWARGS, add "ssl": True.'
                )


def _uses_atomic_requests(cache: DatabaseCache) -> bool:
    database = router.db_for_write(cache.cache_model_class)
    return bool(settings.DATABASES[database].get("ATOMIC_REQUESTS"))


def _build_alias_error(alias: str, reason: str) -> ConfigurationError:
    return ConfigurationError(
        f"The rate limiter's cache alias {alias!r} {reason}. For development, add:\n"
        f'    CACHES["{alias}"] = {{"BACKEND": "django.core.cache.backends.locmem.LocMemCache", '
        '"LOCATION": "limiter"}\n'
        "For production, add:\n"
        f'    CACHES["{alias}"] = {{"BACKEND": "django_redis.cache.RedisCache", '
        '"LOCATION": "redis://127.0.0.1:6379/1"}\n'
        'If your settings define no CACHES yet, write CACHES = {...} with a "default" alias too.\n'
        'Without Redis, add "django_ratelimiter.contrib.database" to INSTALLED_APPS, and set '
        'LIMITER = {"store": "database"}.'
    )
