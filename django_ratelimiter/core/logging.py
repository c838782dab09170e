"""The package's logger, and a wrapper that bounds its output during a flood."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic

logger = logging.getLogger("django_ratelimiter")

_INTERVAL_SECONDS = 60
_MAX_SUBJECTS = 1000


@dataclass(slots=True)
class _Interval:
    started_at: float
    record_count: int = 0
    suppressed_count: int = 0  # in the previous interval, and not yet reported


class ThrottledLogger:
    """Logs at most `max_records` a minute for each subject, and counts the suppressed ones."""

    def __init__(self, max_records: int, clock: Callable[[], float] = monotonic) -> None:
        self._max_records, self._clock = max_records, clock
        self._intervals: dict[str, _Interval] = {}

    def log(self, level: int, message: str, *args: object) -> None:
        """Log a record under the default subject, unless its quota is used up."""
        if self.should_log(""):
            self.emit_record(level, "", message, *args)

    def should_log(self, subject: str) -> bool:
        """Count one record for `subject`, and return True if it is within the quota."""
        now = self._clock()
        interval = self._intervals.get(subject)
        if interval is None:  # subjects beyond the bound share the default subject
            subject = subject if len(self._intervals) < _MAX_SUBJECTS else ""
            interval = self._intervals.setdefault(subject, _Interval(now))
        if abs(now - interval.started_at) >= _INTERVAL_SECONDS:
            interval.suppressed_count = max(interval.record_count - self._max_records, 0)
            interval.started_at, interval.record_count = now, 0
        interval.record_count += 1
        return interval.record_count <= self._max_records

    def emit_record(
        self,
        level: int,
        subject: str,
        message: str,
        *args: object,
        extra: Mapping[str, object] | None = None,
    ) -> None:
        """Log a record for which `should_log` returned True."""
        if (interval := self._intervals.get(subject)) and interval.suppressed_count:
            message += f" ({interval.suppressed_count} more like this were not logged.)"
            interval.suppressed_count = 0
        logger.log(level, message, *args, extra=extra)
