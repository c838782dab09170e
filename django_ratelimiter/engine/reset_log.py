"""Tells every process of a reset, so that none continues from a stale status in an outage."""

from collections.abc import Sequence
from secrets import randbelow

from django_ratelimiter.core.keys import get_shared_state_prefix
from django_ratelimiter.core.types import CounterId
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore
from django_ratelimiter.stores.sorted_sets import SortedSet, SortedSetUpdate

#: The entry for a reset of the whole namespace.
ALL_COUNTERS: CounterId = "*", ""

_MAX_ENTRIES = 500
_TTL_MS = 86_400_000


class ResetLog:
    """The counters of the latest resets, with a version that avoids fetching them again."""

    def __init__(self, store: BaseStore, namespace: str) -> None:
        self._store = store
        self._key = f"{get_shared_state_prefix(namespace)}resets"
        self.version_read = SortedSetUpdate(f"{self._key}:version")
        self._version: SortedSet = {}
        self._entries: SortedSet = {}

    async def append_counters(self, operation: Operation, counter_ids: Sequence[CounterId]) -> None:
        expirations = dict.fromkeys(map(" ".join, counter_ids), operation.now_ms + _TTL_MS)
        updates = [
            SortedSetUpdate(self._key, _MAX_ENTRIES, _TTL_MS, {}, expirations),
            SortedSetUpdate(self.version_read.name, 1, _TTL_MS, {"": 1 + randbelow(2**20)}),
        ]
        await self._store.update_sorted_sets(operation, updates)

    async def fetch_new_counters(self, operation: Operation, version: SortedSet) -> list[CounterId]:
        """Return the counters that were reset since the last call, if `version` has changed."""
        if version == self._version:
            return []
        (entries,) = await self._store.update_sorted_sets(operation, [SortedSetUpdate(self._key)])
        members = [
            member for member, score in entries.items() if self._entries.get(member) != score
        ]
        self._version, self._entries = version, entries
        return [(key, name) for key, _, name in (member.partition(" ") for member in members)]
