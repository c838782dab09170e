"""Receipts: signed text with which any process can settle a hit, once."""

import logging
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta, timezone, tzinfo
from secrets import token_urlsafe
from typing import Any
from zoneinfo import ZoneInfo

from django.core import signing

from django_ratelimiter.core.logging import ThrottledLogger
from django_ratelimiter.core.rates import DAY_MS
from django_ratelimiter.core.specs import parse_counter_name
from django_ratelimiter.core.types import (
    Algorithm,
    Anchor,
    CounterSpec,
    CounterStatus,
    Decision,
    DecisionSource,
    PermitRequest,
    PreparedBatch,
    Threshold,
)

#: A receipt is valid for this long after its hit.
RECEIPT_TTL_MS = 7 * DAY_MS

_SALT = "django_ratelimiter.receipt.1"  # the number is the version of the format
_SPEC_FIELDS = "limit", "capacity", "is_soft", "uses_database"
_STATUS_FIELDS = "used", "reset_after_ms", "window_id", "acquired_at_us"
_MAX_RECEIPT_LENGTH = 20_000
_logger = ThrottledLogger(max_records=6)


def create_receipt(
    decisions: Iterable[Decision], status_filter: Callable[[CounterStatus], bool] | None = None
) -> str | None:
    """Return a receipt for the unsettled permits in `status_filter`, or None if there are none."""
    entries = []
    for decision in decisions:
        for status in filter(status_filter, decision.statuses):
            is_lease = status.permit_request.spec.algorithm is Algorithm.CONCURRENT
            if not is_lease and decision.can_adjust(status):
                ids = decision.receipt_ids = decision.receipt_ids or {}
                receipt_id = ids.setdefault(status.permit_request, token_urlsafe(12))
                entries.append([receipt_id, decision.decided_at_ms, _serialize_status(status)])
    return signing.Signer(salt=_SALT).sign_object(entries, compress=True) if entries else None


def parse_receipt(text: str, now_ms: int) -> list[Decision]:
    """Return the decisions in a receipt. If it is invalid or expired, log that and return []."""
    try:
        entries = signing.Signer(salt=_SALT).unsign_object(_clean_text(text))
    except signing.BadSignature:
        _logger.log(logging.ERROR, "A receipt was ignored: it was altered, or SECRET_KEY differs.")
        return []
    decisions = []
    for receipt_id, decided_at_ms, fields in entries:
        if now_ms >= decided_at_ms + RECEIPT_TTL_MS:
            _logger.log(logging.ERROR, "A receipt was ignored: it is more than seven days old.")
            return []
        status = _deserialize_status(fields)
        batch, ids = PreparedBatch((status.permit_request,)), {status.permit_request: receipt_id}
        decisions.append(Decision(batch, [status], True, decided_at_ms, {}, receipt_ids=ids))
    return decisions


def _clean_text(text: str) -> str:
    """Return "", which has no valid signature, for text that cannot be a receipt."""
    text = text.removeprefix("\ufeff").strip()
    return text if len(text) <= _MAX_RECEIPT_LENGTH and text.isascii() else ""


def _serialize_status(status: CounterStatus) -> dict[str, object]:
    request, spec = status.permit_request, status.permit_request.spec
    return {
        "key": request.key,
        "cost": request.cost,
        "anchor": request.anchor and _serialize_anchor(request.anchor),
        "name": spec.name,
        "group": request.limit_name,
        "spec": {name: getattr(spec, name) for name in _SPEC_FIELDS},
        "thresholds": spec.thresholds,
        "source": status.source.name,
        "status": {name: getattr(status, name) for name in _STATUS_FIELDS},
    }


def _deserialize_status(fields: dict[str, Any]) -> CounterStatus:
    group_hash, period, algorithm = parse_counter_name(fields["name"])
    spec = CounterSpec(
        fields["name"],
        fields["group"],
        group_hash,
        algorithm,
        period=period,
        thresholds=tuple(map(Threshold._make, fields["thresholds"])),
        **fields["spec"],
    )
    anchor = fields["anchor"] and _deserialize_anchor(*fields["anchor"])
    request = PermitRequest(fields["key"], spec, fields["cost"], None, anchor)
    source = DecisionSource[fields["source"]]
    return CounterStatus(request, source, retry_after_ms=0, remaining=0, **fields["status"])


def _serialize_anchor(anchor: Anchor) -> list[object]:
    """A zone that is not a `ZoneInfo` is reduced to its offset in seconds."""
    zone, origin = anchor
    offset = (origin or datetime.now(zone)).utcoffset() or timedelta()
    return [getattr(zone, "key", None) or offset.total_seconds(), origin and origin.timestamp()]


def _deserialize_anchor(zone_field: str | float, timestamp: float | None) -> Anchor:
    zone: tzinfo = (
        ZoneInfo(zone_field)
        if isinstance(zone_field, str)
        else timezone(timedelta(seconds=zone_field))
    )
    return Anchor(zone, None if timestamp is None else datetime.fromtimestamp(timestamp, zone))
