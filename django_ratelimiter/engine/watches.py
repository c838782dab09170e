"""Work whose end nothing may report, such as a response that is dropped without being closed."""

from collections.abc import Callable, Coroutine

from django_ratelimiter.executors import Executor

#: Settles the permits and releases the leases of work that has ended. It is idempotent.
type Completion = Callable[[Executor], Coroutine[object, None, object]]


class WorkWatcher:
    """It has one entry for each piece of running work, which bounds it."""

    def __init__(self, schedule_checks: Callable[[], None]) -> None:
        self._end_tests: dict[Completion, Callable[[], bool]] = {}
        self._schedule_checks = schedule_checks

    def has_work(self) -> bool:
        return bool(self._end_tests)

    def watch_work(self, complete: Completion, has_ended: Callable[[], bool]) -> None:
        """Call `complete` in the background, once `has_ended()` is true."""
        self._end_tests[complete] = has_ended
        self._schedule_checks()

    def unwatch_work(self, complete: Completion) -> None:
        self._end_tests.pop(complete, None)

    async def complete_work(self, executor: Executor, *, is_exiting: bool = False) -> None:
        """Complete the work that has ended; all of it if the process `is_exiting`."""
        for complete, has_ended in self._end_tests.copy().items():
            if is_exiting or has_ended():
                self.unwatch_work(complete)
                await complete(executor)
