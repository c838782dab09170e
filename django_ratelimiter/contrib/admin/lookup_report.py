"""Builds the admin page's result for a query. Its sentences are for non-technical staff."""

from collections.abc import Sequence
from typing import NamedTuple

from django.utils.translation import gettext as _

from django_ratelimiter.contrib.admin.presenters import format_localized_rate, join_unique
from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.rates import format_duration
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.keys.addresses import parse_address
from django_ratelimiter.operations.inventory import LimitInventory
from django_ratelimiter.operations.key_search import KeyMatches, KeySearch
from django_ratelimiter.operations.lookup import CounterLookup, CounterReport
from django_ratelimiter.operations.reports import (
    ControlDescription,
    describe_control,
    filter_controls,
)


class LookupReport(NamedTuple):
    block_messages: list[str]  # any block of the IP address, then the counters by longest wait
    notes: list[str]
    counters: list[tuple[CounterReport, str]]  # each with its formatted rate
    counters_to_reset: list[CounterReport]  # by "Unblock", which keeps quotas and shared counters
    block_control: Control | None  # the control that blocks the IP address
    other_controls: list[ControlDescription]  # the other controls that apply to the client
    is_ip_address: bool


def build_lookup_report(
    runtime: Runtime, inventory: LimitInventory, query: str, active_controls: Sequence[Control]
) -> LookupReport:
    """Report on the client that `query` identifies. Raise `StoreError` if the store fails."""
    key_matches = KeySearch(runtime, inventory).search_keys(query)
    counters = CounterLookup(runtime, inventory).read_counters(key_matches)
    ip_address = query.partition("/")[0]
    is_ip_address = parse_address(ip_address) is not None
    controls = filter_controls(active_controls, ip_address, key_matches)

    rejecting_counters = [counter for counter in counters if _is_rejecting(inventory, counter)]
    block_messages: list[str] = []
    notes: list[str] = []
    block_control = None
    if not is_ip_address:
        notes += _get_address_warnings(runtime, inventory, counters)
    elif runtime.clients.resolve_address(ip_address).is_exempt:
        rejecting_counters = []
        notes.append(_("This address is exempt from all limits."))
    elif runtime.clients.resolve_address(ip_address).is_blocked:
        blocks = [control for control in controls if control.kind == "block"]
        block_control = blocks[-1] if blocks else None  # the last to expire
        block_messages.append(_format_block_message(runtime, block_control))
    block_messages += _format_counter_messages(inventory, rejecting_counters)
    notes += _get_shared_key_warnings(key_matches, rejecting_counters)

    if any(counter.is_quota for counter in rejecting_counters):
        notes.append(_("Unblocking keeps a quota. To clear one, use Reset below."))

    return LookupReport(
        block_messages=block_messages,
        notes=notes,
        counters=[(counter, _format_counter_rate(counter)) for counter in counters],
        counters_to_reset=[
            counter
            for counter in rejecting_counters
            if not (key_matches[counter.hashed_key] or counter.is_quota)
        ],
        block_control=block_control,
        other_controls=[
            describe_control(runtime, control)
            for control in controls
            if control is not block_control
        ],
        is_ip_address=is_ip_address,
    )


def _is_rejecting(inventory: LimitInventory, counter: CounterReport) -> bool:
    """Return True if `counter` has no capacity, unless all of its limits have `block=False`."""
    if not counter.retry_after_seconds:
        return False
    registrations = inventory.find_by_group_hash(counter.group_hash)
    if not registrations:  # a direct call
        return True
    return any(registration.limit.options.block for registration in registrations)


def _format_counter_rate(counter: CounterReport) -> str:
    return format_localized_rate(counter.spec) if counter.spec else counter.formatted_period


def _format_counter_messages(
    inventory: LimitInventory, rejecting_counters: Sequence[CounterReport]
) -> list[str]:
    messages = []
    for counter in rejecting_counters:
        registrations = inventory.find_by_group_hash(counter.group_hash)
        urls = join_unique(registration.url for registration in registrations)
        rate = format_localized_rate(counter.spec) if counter.spec else _("too many requests")
        message = _("Blocked for %(time)s: %(rate)s on %(place)s") % {
            "time": format_duration(counter.retry_after_seconds),
            "rate": rate,
            "place": urls or counter.limit_name,
        }
        messages.append(message)
    return messages


def _format_block_message(runtime: Runtime, control: Control | None) -> str:
    """Describe the block `control`; or, for None, a block by `LIMITER["ip_blacklist"]`."""
    if control is None:
        return _("Blocked by the site's settings (ip_blacklist). Ask a developer.")
    message = _("Blocked for %(time)s: somebody blocked %(network)s.") % {
        "time": describe_control(runtime, control).time_left,
        "network": control.target,
    }
    return f"{message} {_('Note')}: {control.note}" if control.note else message


def _get_shared_key_warnings(
    key_matches: KeyMatches, rejecting_counters: Sequence[CounterReport]
) -> list[str]:
    shared_values = dict.fromkeys(key_matches[counter.hashed_key] for counter in rejecting_counters)
    warning = _("Others may share the counters of %s. To clear those, use Reset below.")
    return [warning % value for value in shared_values if value]


def _get_address_warnings(
    runtime: Runtime, inventory: LimitInventory, counters: Sequence[CounterReport]
) -> list[str]:
    """Warn of the per-IP limits at the URLs of `counters`, which the query did not search."""
    if not counters:
        return [_("Limits by address do not show here. Look up their IP address too.")]
    urls: set[str] = set()
    for group_hash in {counter.group_hash for counter in counters}:
        urls.update(registration.url for registration in inventory.find_by_group_hash(group_hash))
    warnings = []
    for url in sorted(urls - {""}):
        if rates := _format_per_ip_rates(runtime, inventory, url):
            warning = _(
                "%(url)s also limits by address (%(rates)s). "
                "If they are still refused, look up their IP address."
            )
            warnings.append(warning % {"url": url, "rates": rates})
    return warnings


def _format_per_ip_rates(runtime: Runtime, inventory: LimitInventory, url: str) -> str:
    """Return the rates of the limits and rules that reject by IP address at `url`, or ""."""
    limits = [registration.limit for registration in inventory.find_by_url(url)]
    rule_limits, _deferred_limits = runtime.rules.match_path(url)
    rates: list[str] = []
    for limit in *limits, *rule_limits:
        if limit.options.sources == {"ip"} and limit.options.block:
            rates += map(format_localized_rate, limit.get_specs(runtime.engine.default_algorithm))
    return join_unique(rates)
