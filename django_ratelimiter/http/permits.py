"""Builds the permit requests that a limit makes for one HTTP request."""

from collections.abc import Iterable, Mapping, Sequence
from math import ceil
from typing import Any, cast

from django.http import HttpRequest

from django_ratelimiter.core.calendar_windows import parse_anchor
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.keys import build_stored_name, normalize_key
from django_ratelimiter.core.rates import MAX_LIMIT, format_rates
from django_ratelimiter.core.specs import (
    build_raw_value_spec,
    hash_group,
    merge_counter_specs,
    soften_spec,
)
from django_ratelimiter.core.types import (
    Algorithm,
    Anchor,
    CounterId,
    CounterSpec,
    OutagePolicy,
    PermitRequest,
    PreparedBatch,
    new_tuple,
)
from django_ratelimiter.engine.engine import Engine
from django_ratelimiter.executors import Executor
from django_ratelimiter.http.context import ResolvedLimit
from django_ratelimiter.keys.bodies import InvalidRequestError
from django_ratelimiter.keys.clients import ClientInfo, report_undeclared_proxy
from django_ratelimiter.keys.request_values import RequestValues
from django_ratelimiter.keys.templates import (
    INTERNAL_KEY_PREFIX,
    KeyTemplate,
    Placeholder,
    build_fallback_key,
    is_valid_unicode,
)
from django_ratelimiter.policy.callbacks import Callback
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.options import LimitNumbers, LimitOptions
from django_ratelimiter.policy.plans import EnforcementPlan

type PermitRequests = tuple[PermitRequest[Limit], ...]


def build_requests(
    limit: Limit, key: str, specs: Iterable[CounterSpec], cost: int, anchor: Anchor | None
) -> PermitRequests:
    """Return one request for each of `specs`. A lease always costs 1."""
    requests: PermitRequests = ()
    for spec in specs:
        spec_cost = 1 if spec.algorithm is Algorithm.CONCURRENT else cost
        requests += (new_tuple(PermitRequest, (key, spec, spec_cost, limit, anchor)),)
    return requests


def merge_requests(requests: PermitRequests, default_policy: OutagePolicy) -> PermitRequests:
    """Combine the requests for one counter, as limits of one group make, on the strictest terms."""
    if len(requests) == 1:
        return requests
    requests_by_counter: dict[CounterId, PermitRequest[Limit]] = {}
    for request in requests:
        if other := requests_by_counter.get(request.counter_id):
            spec = merge_counter_specs(request.spec, other.spec, default_policy)
            owning_request = max(request, other, key=_get_ownership_rank)
            request = owning_request._replace(spec=spec, cost=max(request.cost, other.cost))
        requests_by_counter[request.counter_id] = request
    return tuple(requests_by_counter.values())


def _get_ownership_rank(request: PermitRequest[Limit]) -> tuple[bool, bool, int]:
    """Prefer a limit without `count_if`, which refunds nothing; then the first one to reject."""
    return not request.owner.options.count_if, not request.spec.is_soft, -request.spec.limit


def prepare_static_batch(engine: Engine, plan: EnforcementPlan, client_key: str) -> PreparedBatch:
    """Build and cache the batch of a static `plan` for the client that has `client_key`."""
    requests: PermitRequests = ()
    for limit in plan.ip_limits:
        options: Any = limit.options  # a static plan has no callbacks
        key = build_stored_name(_render_ip_key(options.key, client_key), engine.namespace)
        if options.store is not None:
            key = engine.store.route_to_database(key)
        specs = limit.get_specs(engine.default_algorithm)
        requests += build_requests(limit, key, specs, options.cost, options.anchor)
    batch = PreparedBatch(merge_requests(requests, engine.on_outage))
    engine.batches.add_entry((plan, client_key), batch)
    return batch


#: Other internal keys have fewer prefixes.
_RAW_VALUE_KEY_PREFIX = INTERNAL_KEY_PREFIX * 3


class PermitBuilder:
    """Resolves limits against one request, whose body it reads at most once."""

    def __init__(
        self,
        engine: Engine,
        client: ClientInfo,
        request: HttpRequest,
        route_kwargs: Mapping[str, object],
        login_values: Mapping[str, str] | None = None,
    ) -> None:
        self._login_values = login_values
        self._engine, self._client, self._request = engine, client, request
        self._values = RequestValues(request, route_kwargs)

    def reads_large_body(self, limit: Limit) -> bool:
        if not (limit.may_read_body and self._values.has_large_body()):
            return False
        template = cast("KeyTemplate", limit.options.key)
        return any(map(self._values.reads_body, template.placeholders))

    async def resolve_limit(
        self, executor: Executor, limit: Limit, *, cost: int | None = None, ignore_key: bool = False
    ) -> ResolvedLimit:
        """Run the callbacks of `limit` and read its key. A skipped limit gets no requests.

        Args:
            cost: Replaces the cost of `limit`.
            ignore_key: Count by IP address, as for a request that lacks a value of the key.

        Raises:
            InvalidRequestError: The request has an ambiguous value for the key.
        """
        options, request, engine = limit.options, self._request, self._engine
        if options.skip_if and await options.skip_if(executor, request):
            return ResolvedLimit(limit, (), ())
        if limit.has_number_callbacks:
            numbers = await self._resolve_numbers(executor, options)
            specs = self._build_specs(limit, numbers)
            if not (specs or hash_group(limit.group) in engine.controls.overrides):
                return ResolvedLimit(limit, (), ())
        else:
            specs = limit.get_specs(engine.default_algorithm)
        if isinstance(resolved_cost := cost or options.cost, Callback):
            resolved_cost = _coerce_cost(await resolved_cost(executor, request), resolved_cost)
        if isinstance(anchor := options.anchor, Callback):
            anchor_value = await anchor(executor, request)
            anchor = None if anchor_value is None else parse_anchor(anchor_value)

        key, key_values = ("", ()) if ignore_key else await self._build_key(executor, limit)
        hashed_key, key_values = self._hash_key(limit, key, key_values)
        if engine.controls.overrides and isinstance(options.rate, Callback):
            specs = self._replace_rate(limit, numbers, hashed_key, specs)
        if options.store is not None:
            hashed_key = engine.store.route_to_database(hashed_key)
            if self._client.is_exempt:
                specs = _soften_specs(specs)
        requests = build_requests(limit, hashed_key, specs, resolved_cost, anchor)
        return new_tuple(ResolvedLimit, (limit, requests, key_values))

    async def resolve_key(self, executor: Executor, limit: Limit) -> tuple[str, Sequence[str]]:
        """Return the hashed key of `limit`, and `ResolvedLimit.key_values`."""
        return self._hash_key(limit, *await self._build_key(executor, limit))

    def _hash_key(self, limit: Limit, key: str, values: Sequence[str]) -> tuple[str, Sequence[str]]:
        if not key or not is_valid_unicode(key):
            self._reject_undeclared_proxy(limit)
            key, values = build_fallback_key(limit.options.key_label, self._client.key), ()
        return normalize_key(key, self._engine.namespace), values

    async def _resolve_numbers(self, executor: Executor, options: LimitOptions) -> LimitNumbers:
        values = [
            await value(executor, self._request) if isinstance(value, Callback) else value
            for value in (options.rate, options.burst, options.concurrent)
        ]
        return new_tuple(LimitNumbers, values)

    def _build_specs(self, limit: Limit, numbers: LimitNumbers) -> tuple[CounterSpec, ...]:
        """Raise a `ConfigurationError` that names the callbacks if `numbers` are invalid."""
        try:
            return limit.options.build_specs(numbers, limit.group, self._engine.default_algorithm)
        except ConfigurationError as error:
            results = [
                f"{option.name} returned {value!r}"
                for option, value in zip(limit.options.numbers, numbers, strict=True)
                if isinstance(option, Callback)
            ]
            message = f"{', and '.join(results)}. {error} For no limit, return None."
            raise ConfigurationError(message) from None

    def _replace_rate(
        self, limit: Limit, numbers: LimitNumbers, hashed_key: str, specs: tuple[CounterSpec, ...]
    ) -> tuple[CounterSpec, ...]:
        """An override in a period that the rate callback did not return replaces the whole rate.

        An override for all keys skips the clients for which the callback returned None.
        """
        controls, group_hash = self._engine.controls, hash_group(limit.group)
        rates = controls.get_override_rates(group_hash, hashed_key)
        if not rates and numbers.rate is not None:
            rates = controls.get_override_rates(group_hash, "")
        periods = {spec.period for spec in specs if spec.algorithm is not Algorithm.CONCURRENT}
        if all(rate.period in periods for rate in rates):
            return specs
        try:
            new_specs = self._build_specs(limit, numbers._replace(rate=format_rates(rates)))
        except ConfigurationError:  # the limit's options have changed since the override was made
            return specs
        if limit.options.store is None and not self._engine.store.supports_history:
            return new_specs
        new_names = {spec.name for spec in new_specs}
        quota_specs = [spec for spec in specs if spec.algorithm is Algorithm.CALENDAR]
        # The history must still record the replaced quotas.
        return new_specs + _soften_specs(spec for spec in quota_specs if spec.name not in new_names)

    async def resolve_values(
        self, executor: Executor, placeholders: Sequence[Placeholder]
    ) -> list[str]:
        """Return the value of each of `placeholders`, or "" for a missing one."""
        return [
            placeholder.apply_filter(self._client.key)
            if placeholder.source == "ip"
            else await self._values.resolve_value(executor, placeholder)
            for placeholder in placeholders
        ]

    async def add_raw_value_requests(
        self, executor: Executor, resolved: ResolvedLimit
    ) -> ResolvedLimit:
        """Also count `resolved` under the exact spelling of its values, for `reset_if`.

        Two accounts, such as "Alice" and "alice", can share a key. A login to one must not reset
        the failures of the other.
        """
        template, engine = resolved.limit.options.key, self._engine
        if not (resolved.requests and resolved.key_values and isinstance(template, KeyTemplate)):
            return resolved
        placeholders = [placeholder.without_filter() for placeholder in template.placeholders]
        store = engine.store.select_store(resolved.requests[0].key)
        if placeholders == list(template.placeholders) or not store.supports_soft_limits:
            return resolved
        try:
            raw_values = repr(await self.resolve_values(executor, placeholders))
        except InvalidRequestError:  # several spellings, so nothing may be reset
            return resolved._replace(key_values=())
        key = normalize_key(f"{_RAW_VALUE_KEY_PREFIX}{template.text}{raw_values}", engine.namespace)
        key = key if resolved.limit.options.store is None else engine.store.route_to_database(key)
        requests = [
            request._replace(key=key, spec=build_raw_value_spec(request.spec))
            for request in resolved.requests
            if request.spec.algorithm is not Algorithm.CONCURRENT
        ]
        return resolved._replace(requests=(*resolved.requests, *requests))

    def _reject_undeclared_proxy(self, limit: Limit) -> None:
        if self._client.is_undeclared_proxy and limit.options.block:
            raise report_undeclared_proxy(self._client)

    async def _build_key(self, executor: Executor, limit: Limit) -> tuple[str, Sequence[str]]:
        """Return the key, or "" if a value is missing; and `ResolvedLimit.key_values`."""
        key_option, client = limit.options.key, self._client
        if isinstance(key_option, Callback):
            raw_key = await key_option(executor, self._request)
            key = "" if raw_key is None else str(raw_key)
            is_ip_only = key.removeprefix("ip:") in (client.key, client.ip)
            if is_ip_only:
                self._reject_undeclared_proxy(limit)
            return key, () if is_ip_only else (key,)
        if client.is_undeclared_proxy and "ip" in key_option.sources:
            self._reject_undeclared_proxy(limit)
        if key_option.is_ip_only:
            return _render_ip_key(key_option, client.key), ()
        if self._login_values is not None:  # http/logins.py indexes these keys itself
            named_values = {"ip": client.key, **self._login_values}
            return key_option.render_key(
                [named_values[field.name] for field in key_option.placeholders]
            ), ()
        values = await self.resolve_values(executor, key_option.placeholders)
        detector = limit.missing_field_detector
        if detector.is_sampling and detector.record_values(key_option.placeholders, values):
            self._engine.statistics.report_missing_field(hash_group(limit.group))
        return key_option.render_key(values) if all(values) else "", values


def _soften_specs(specs: Iterable[CounterSpec]) -> tuple[CounterSpec, ...]:
    """Return specs that only record usage. Slots record none."""
    return tuple(soften_spec(spec) for spec in specs if spec.algorithm is not Algorithm.CONCURRENT)


def _render_ip_key(template: KeyTemplate, client_key: str) -> str:
    return template.render_key([field.apply_filter(client_key) for field in template.placeholders])


def _coerce_cost(value: Any, callback: Callback) -> int:
    """Round the result of a cost `callback` up to an integer of at least 1."""
    try:
        cost: int = ceil(min(max(1, value or 1), MAX_LIMIT + 1))
    except TypeError:
        raise ConfigurationError(f"{callback.name} must return a number, got {value!r}.") from None
    return cost
