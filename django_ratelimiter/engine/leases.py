"""The leases that this process holds, and when each must be renewed."""

from collections.abc import Iterable
from dataclasses import dataclass
from threading import RLock

from django_ratelimiter.core.types import (
    Algorithm,
    CounterId,
    CounterStatus,
    Decision,
    DecisionSource,
    PermitRequest,
)

_RENEWALS_PER_TTL = 3


@dataclass(slots=True)
class Lease:
    status: CounterStatus  # its `window_id` is the id of the lease
    renewed_at_ms: int
    may_be_stored: bool  # False while only the fallback knows of it
    is_missing: bool  # from the store, perhaps; it is then renewed at once
    is_renewed: bool = True


class LeaseRegistry:
    """It has one entry for each piece of running work, which bounds it."""

    def __init__(self, lock: RLock) -> None:
        self._leases: dict[CounterId, dict[int, Lease]] = {}
        self._lock = lock

    def has_leases(self) -> bool:
        return bool(self._leases)

    def add_leases(self, statuses: Iterable[CounterStatus], now_ms: int) -> None:
        """Register the leases among the acquired `statuses`."""
        with self._lock:
            for status in filter(is_lease, statuses):
                if status.source is DecisionSource.POLICY:
                    continue
                lease = Lease(
                    status,
                    renewed_at_ms=now_ms,
                    may_be_stored=not status.source.is_replayed,
                    is_missing=status.source is not DecisionSource.STORE,
                )
                leases = self._leases.setdefault(status.permit_request.counter_id, {})
                leases.setdefault(status.window_id, lease)

    def remove_lease(self, status: CounterStatus) -> bool:
        """Forget the lease of `status`. Return True if the store may have it."""
        counter_id = status.permit_request.counter_id
        with self._lock:
            leases = self._leases.get(counter_id, {})
            lease = leases.pop(status.window_id, None)
            if not leases:
                self._leases.pop(counter_id, None)
        return lease is None or lease.may_be_stored

    def find_lease(self, status: CounterStatus) -> Lease | None:
        return self._leases.get(status.permit_request.counter_id, {}).get(status.window_id)

    def count_leases(self, request: PermitRequest) -> int:
        return len(self._leases.get(request.counter_id, ()))

    def list_leases(self) -> list[Lease]:
        return [
            lease for leases in self._leases.copy().values() for lease in leases.copy().values()
        ]

    def list_due_leases(self, now_ms: int) -> list[Lease]:
        """Return the leases to renew, the most urgent first."""
        leases = [
            lease
            for lease in self.list_leases()
            if lease.is_renewed
            and (lease.is_missing or _get_age_in_ttls(lease, now_ms) * _RENEWALS_PER_TTL >= 1)
        ]
        return sorted(leases, key=lambda lease: lease.renewed_at_ms)

    def remove_expired_leases(self, now_ms: int) -> None:
        for lease in self.list_leases():
            if not lease.is_renewed and _get_age_in_ttls(lease, now_ms) >= 1:
                self.remove_lease(lease.status)

    def start_renewal(self, statuses: Iterable[CounterStatus]) -> list[Lease]:
        """Return the leases of `statuses` that are still held. The store may now have them."""
        with self._lock:
            leases = [lease for lease in map(self.find_lease, statuses) if lease]
            for lease in leases:
                lease.may_be_stored = True
        return leases

    def stop_renewal(self, decision: Decision) -> None:
        for lease in filter(None, map(self.find_lease, decision.statuses)):
            lease.is_renewed = False


def _get_age_in_ttls(lease: Lease, now_ms: int) -> float:
    return abs(now_ms - lease.renewed_at_ms) / lease.status.permit_request.spec.period.duration_ms


def is_lease(status: CounterStatus) -> bool:
    return status.permit_request.spec.algorithm is Algorithm.CONCURRENT


def is_rate_permit(status: CounterStatus) -> bool:
    return status.permit_request.spec.algorithm is not Algorithm.CONCURRENT
