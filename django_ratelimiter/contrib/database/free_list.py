"""Free items, which waiting threads receive in order."""

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, wait


class FreeList[T]:
    """In a `queue.Queue`, a thread that returns an item and takes it again starves the waiters."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items, self._waiters = list(items), deque[Future[T]]()
        self._lock = threading.RLock()

    def take_item(self, timeout_seconds: float | None = None) -> T:
        """Return the most recently used item. Raise `TimeoutError` if none is free in time."""
        with self._lock:
            if self._items:
                return self._items.pop()
            self._waiters.append(waiter := Future[T]())
        try:
            wait([waiter], timeout_seconds)
        except BaseException:
            if not self._withdraw_waiter(waiter):
                self.return_item(waiter.result())
            raise
        if self._withdraw_waiter(waiter):
            raise TimeoutError
        return waiter.result()

    def return_item(self, item: T) -> None:
        with self._lock:
            if self._waiters:
                self._waiters.popleft().set_result(item)
            else:
                self._items.append(item)

    def _withdraw_waiter(self, waiter: Future[T]) -> bool:
        """Return False if `waiter` has already received an item."""
        with self._lock:
            if not waiter.done():
                self._waiters.remove(waiter)
            return not waiter.done()
