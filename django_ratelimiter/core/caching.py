"""A bounded cache whose hits run no Python code."""


class GenerationalCache[K, V](dict[K, V]):
    """A dict of two generations, each of at most `generation_size` entries.

    `cache[key]` is None for a missing key. When the current generation is full it replaces the
    previous one, so an entry is evicted only if it was not used for a whole generation. Threads
    share the cache without a lock: a lost update only causes a value to be built again.
    """

    __slots__ = "_generation_size", "_previous"

    def __init__(self, generation_size: int) -> None:
        self._generation_size = generation_size
        self._previous: dict[K, V] = {}

    def __missing__(self, key: K) -> V | None:
        value = self._previous.pop(key, None)
        return None if value is None else self.add_entry(key, value)

    def add_entry(self, key: K, value: V) -> V:
        """Cache `value`, and return it."""
        if len(self) >= self._generation_size:
            self._previous = self.copy()
            self.clear()
        self[key] = value
        return value

    def count_entries(self) -> int:
        return len(self) + len(self._previous)
