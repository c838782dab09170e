"""The statistics and the descriptions of controls that the command and the admin page show."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Literal, NamedTuple

from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.rates import format_duration, format_period
from django_ratelimiter.core.types import Algorithm, CounterSpec, ceil_seconds
from django_ratelimiter.engine.statistics import ClientIdentity, Metric
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.keys.addresses import NetworkSet, parse_address
from django_ratelimiter.keys.clients import ClientInfo
from django_ratelimiter.operations.inventory import LimitInventory

type ClientState = Literal["blocked", "exempt", ""]

RECENT_MINUTE_COUNT = 5
_HISTORY_MINUTE_COUNT = 60
_MAX_CLIENTS_PER_RANKING = 20


class LimitStatistics(NamedTuple):
    """The request counts of one limit for each minute of the last hour, oldest first."""

    group_hash: str
    limit_name: str
    allowed_counts: list[int]
    rejected_counts: list[int]
    has_missing_field: bool  # in some process, no sampled request had a value for a placeholder


class ClientStatistics(NamedTuple):
    """The request counts of one client and limit in the last ten minutes, during a watch."""

    ip_address: str
    user_pk: str  # "" for an anonymous client
    limit_name: str
    allowed_count: int
    rejected_count: int
    state: ClientState  # the current state of `ip_address`


class ControlDescription(NamedTuple):
    """A control, formatted for operators."""

    id: str
    kind: str
    target: str
    time_left: str
    note: str


def get_limit_statistics(runtime: Runtime, inventory: LimitInventory) -> list[LimitStatistics]:
    """Return the statistics of each declared or active limit, most recent rejections first."""
    allowed_by_minute = _read_minute_counts(runtime, Metric.ALLOWED)
    rejected_by_minute = _read_minute_counts(runtime, Metric.REJECTED)
    missing_by_minute = _read_minute_counts(runtime, Metric.MISSING_FIELD)
    groups_missing_a_field = set(chain(*missing_by_minute))
    group_hashes = chain(inventory.group_hashes, *allowed_by_minute, *rejected_by_minute)
    statistics = [
        LimitStatistics(
            group_hash,
            inventory.get_limit_name(group_hash),
            allowed_counts=[counts.get(group_hash, 0) for counts in allowed_by_minute],
            rejected_counts=[counts.get(group_hash, 0) for counts in rejected_by_minute],
            has_missing_field=group_hash in groups_missing_a_field,
        )
        for group_hash in dict.fromkeys(group_hashes)
    ]
    return sorted(statistics, key=_get_sort_key, reverse=True)


def get_client_statistics(runtime: Runtime, inventory: LimitInventory) -> list[ClientStatistics]:
    """Return the clients with the most requests or the most rejections, most requests first."""
    allowed_counts = _read_client_counts(runtime, Metric.ALLOWED_CLIENTS)
    rejected_counts = _read_client_counts(runtime, Metric.REJECTED_CLIENTS)
    total_counts = allowed_counts + rejected_counts
    top_clients: set[ClientIdentity] = set()
    for counts in total_counts, rejected_counts:
        top_clients.update(client for client, _ in counts.most_common(_MAX_CLIENTS_PER_RANKING))
    return [
        ClientStatistics(
            client.address,
            client.user,
            inventory.get_limit_name(client.group_hash),
            allowed_counts[client],
            rejected_counts[client],
            _get_client_state(runtime.clients.resolve_address(client.address)),
        )
        for client, _ in total_counts.most_common()
        if client in top_clients
    ]


def filter_controls(
    controls: Iterable[Control], ip_address: str, hashed_keys: Collection[str]
) -> list[Control]:
    """Return the blocks and exemptions of `ip_address`, and the overrides of `hashed_keys`."""
    parsed_address = parse_address(ip_address)

    def is_applicable(control: Control) -> bool:
        if control.kind in ("block", "exempt"):
            return parsed_address is not None and parsed_address in NetworkSet(control.target)
        return control.key in hashed_keys

    return [control for control in controls if is_applicable(control)]


def describe_control(runtime: Runtime, control: Control) -> ControlDescription:
    now_ms = runtime.engine.start_operation(SYNC).now_ms
    time_left = format_duration(ceil_seconds(control.expires_at_ms - now_ms))
    target = format_control_target(control)
    return ControlDescription(control.id, control.kind, target, time_left, control.note)


def format_control_target(control: Control) -> str:
    if control.kind == "override":
        scope = "one client" if control.key else "everybody"
        return f"{control.target} is {control.rate} for {scope}"
    return "all clients" if control.kind == "watch" else control.target


def format_rate(spec: CounterSpec) -> str:
    """Return text such as "5/1m" or "5 at once"."""
    if spec.algorithm is Algorithm.CONCURRENT:
        return f"{spec.limit} at once"
    return f"{spec.limit}/{format_period(spec.period)}"


def _read_minute_counts(runtime: Runtime, metric: Metric) -> Sequence[Mapping[str, int]]:
    """Return the count of each group hash, for each minute of the last hour."""
    operation = runtime.engine.start_operation(SYNC)
    statistics = runtime.engine.statistics
    return run_sync(statistics.read_minute_counts(operation, metric, _HISTORY_MINUTE_COUNT))


def _read_client_counts(runtime: Runtime, metric: Metric) -> Counter[ClientIdentity]:
    operation = runtime.engine.start_operation(SYNC)
    return run_sync(runtime.engine.statistics.read_client_counts(operation, metric))


def _get_sort_key(statistics: LimitStatistics) -> tuple[int, int, int]:
    return (
        sum(statistics.rejected_counts[-RECENT_MINUTE_COUNT:]),
        sum(statistics.rejected_counts),
        sum(statistics.allowed_counts),
    )


def _get_client_state(client: ClientInfo) -> ClientState:
    if client.is_exempt:
        return "exempt"
    return "blocked" if client.is_blocked else ""
