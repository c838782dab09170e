"""Persistence of counters."""

from django_ratelimiter.stores.atomic import AtomicStore
from django_ratelimiter.stores.cache import CacheStore
from django_ratelimiter.stores.cluster import ClusterConnectionFactory
from django_ratelimiter.stores.redis import RedisStore

__all__ = ["AtomicStore", "CacheStore", "ClusterConnectionFactory", "RedisStore"]
