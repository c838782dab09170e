"""Bounded sorted sets, in which a store keeps controls, statistics and the key index."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import NamedTuple

from django_ratelimiter.core.rates import MAX_DURATION_MS

#: The score of each member.
type SortedSet = dict[str, int]
#: Each sorted set by its name, with its expiry in Unix milliseconds.
type SortedSetsByName = MutableMapping[str, tuple[int, SortedSet]]


class SortedSetUpdate(NamedTuple):
    """A write to one sorted set; or a read of it, without `increments` and `expirations`."""

    name: str
    max_size: int = 0  # a write keeps, and a read returns, this many of the highest scores
    ttl_ms: int = 0  # the minimum TTL of the set after the write; 0 for a set that has no TTL
    increments: Mapping[str, int] = {}  # added to the scores
    expirations: Mapping[str, int] = {}  # set as the scores; expired members are then removed


def apply_updates(
    sorted_sets: SortedSetsByName, updates: Sequence[SortedSetUpdate], now_ms: int
) -> list[SortedSet]:
    """Apply `updates` in memory, as `update_sorted_sets.lua` does in Redis."""
    results: list[SortedSet] = []
    for name, max_size, ttl_ms, increments, expirations in updates:
        expires_at_ms, stored_scores = sorted_sets.get(name, (0, {}))
        scores = dict(stored_scores) if expires_at_ms > now_ms else {}
        if not (increments or expirations):
            results.append(dict(list(scores.items())[-max_size:]))
            continue
        for member, amount in increments.items():
            scores[member] = scores.get(member, 0) + amount
        if expirations:
            scores |= expirations
            scores = {member: score for member, score in scores.items() if score > now_ms}
        by_score = sorted(scores.items(), key=lambda item: (item[1], item[0]))
        expires_at_ms = max(expires_at_ms, now_ms + (ttl_ms or MAX_DURATION_MS))
        sorted_sets[name] = expires_at_ms, dict(by_score[-max_size:])
        if not scores:
            del sorted_sets[name]
        results.append({})
    return results
