"""Every limit that the project declares, with its URL. The work is linear in their number."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from django_ratelimiter.core.specs import PAUSE_SPEC, hash_group
from django_ratelimiter.core.types import CounterSpec
from django_ratelimiter.http.adapters import drf, ninja
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.policy.endpoints import Endpoint, get_view_class, iter_endpoints
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.logins import find_backend_indexes
from django_ratelimiter.policy.options import LimitOptions
from django_ratelimiter.policy.registry import (
    View,
    bind_handler_limits,
    disambiguate_limit,
    find_bound_method,
    get_api_view_limits,
    get_declared_limits,
    registered_limits,
)
from django_ratelimiter.policy.rules import Rule

#: The methods that the handlers of DRF's generic views delegate to.
_GENERIC_ACTIONS = "list", "create", "retrieve", "update", "partial_update", "destroy"


class Stage(Enum):
    """Where in the handling of a request a limit is enforced."""

    VIEW = auto()  # in the middleware or a view's wrapper, before DRF or Ninja authenticates
    HANDLER = auto()  # on a DRF or Ninja handler, after authentication
    THROTTLE = auto()  # among a DRF view's throttles


class LimitRegistration(NamedTuple):
    """One limit at one URL."""

    url: str  # "" if the limit is not on a view of the URLconf
    limit: Limit
    parameter_names: Collection[str] = ()  # the route parameters that a request may have
    stage: Stage = Stage.VIEW


class LimitInventory:
    """The result of `list_limits`, indexed by group hash, by URL and by counter name."""

    def __init__(self, runtime: Runtime) -> None:
        self.registrations = list_limits(runtime)
        self._default_algorithm = runtime.engine.default_algorithm
        self._by_group_hash = defaultdict[str, list[LimitRegistration]](list)
        self._by_url = defaultdict[str, list[LimitRegistration]](list)
        for registration in self.registrations:
            self._by_group_hash[hash_group(registration.limit.group)].append(registration)
            self._by_url[registration.url].append(registration)

    @property
    def group_hashes(self) -> Collection[str]:
        return self._by_group_hash.keys()

    def find_by_group_hash(self, group_hash: str) -> Sequence[LimitRegistration]:
        return self._by_group_hash.get(group_hash, ())

    def find_by_url(self, url: str) -> Sequence[LimitRegistration]:
        return self._by_url.get(url, ())

    def find_spec(self, counter_name: str) -> CounterSpec | None:
        """Return the declared spec with the lowest limit among those named `counter_name`."""
        return self._specs_by_name.get(counter_name)

    def get_limit_name(self, group_hash: str) -> str:
        """Return the name of the limit that has `group_hash`, or a label if none is declared."""
        if registrations := self.find_by_group_hash(group_hash):
            return registrations[0].limit.name
        if group_hash == hash_group(""):
            return "direct call"
        if group_hash == PAUSE_SPEC.group_hash:
            return "pause of direct calls"
        return "direct call with a group, or a removed limit"

    @cached_property
    def _specs_by_name(self) -> dict[str, CounterSpec]:
        specs_by_name: dict[str, CounterSpec] = {}
        for registration in self.registrations:
            for spec in registration.limit.get_specs(self._default_algorithm):
                if spec.name not in specs_by_name or spec.limit < specs_by_name[spec.name].limit:
                    specs_by_name[spec.name] = spec
        return specs_by_name


def list_limits(runtime: Runtime) -> list[LimitRegistration]:
    """Return the rules, the limits of each view in the URLconf, of logins, and all others."""
    endpoints = list(iter_endpoints())
    registrations = [
        *_iter_rule_registrations(runtime.rules.rules, endpoints),
        *_iter_view_registrations(endpoints),
    ]
    if find_backend_indexes():
        registrations += [LimitRegistration("", limit) for limit in runtime.login_limits if limit]
    unrouted_limits = _find_unrouted_limits(endpoints, registrations)
    return registrations + [LimitRegistration("", limit) for limit in unrouted_limits]


def _iter_rule_registrations(
    rules: Sequence[Rule], endpoints: Sequence[Endpoint]
) -> Iterator[LimitRegistration]:
    """Yield each rule at each endpoint that its "view" names, or else at each of its paths."""
    indexes_by_url_name = defaultdict[str, list[int]](list)
    for index, endpoint in enumerate(endpoints):
        for url_name in endpoint.url_names:
            indexes_by_url_name[url_name].append(index)
    all_parameter_names = _collect_parameter_names(endpoints)
    for rule in rules:
        indexes = {index for url_name in rule.url_names for index in indexes_by_url_name[url_name]}
        if indexes:
            named_endpoints = [endpoints[index] for index in sorted(indexes)]
            urls = [endpoint.url for endpoint in named_endpoints]
            parameter_names = _collect_parameter_names(named_endpoints)
        else:
            urls = sorted(path + "/" for path in rule.paths)
            parameter_names = all_parameter_names
        for url in urls:
            yield LimitRegistration(url, rule.limit, parameter_names)


def _collect_parameter_names(endpoints: Sequence[Endpoint]) -> set[str]:
    return {name for endpoint in endpoints for name in endpoint.parameter_names}


def _iter_view_registrations(endpoints: Sequence[Endpoint]) -> Iterator[LimitRegistration]:
    ninja_operations = _NinjaOperationIndex()
    for endpoint in endpoints:
        stages_by_limit = dict(_iter_django_limits(endpoint.view))
        stages_by_limit.update(ninja_operations.iter_limits(endpoint))
        for limit, stage in stages_by_limit.items():
            yield LimitRegistration(endpoint.url, limit, endpoint.parameter_names, stage)


def _iter_django_limits(view: Any) -> Iterator[tuple[Limit, Stage]]:
    """Yield the limits of a Django or DRF `view`."""
    cls = get_view_class(view)
    is_drf_view = drf.is_view_class(cls)
    for limit in _get_wrapper_limits(view):
        yield limit, Stage.VIEW
    for limit in _get_handler_limits(view):
        yield limit, Stage.HANDLER if is_drf_view else Stage.VIEW
    if is_drf_view:
        for limit in _iter_throttle_limits(view):
            yield limit, Stage.THROTTLE


def _get_wrapper_limits(view: Any) -> list[Limit]:
    """Return the limits on the callable `view`, then those on its `dispatch` or bound method."""
    method_limits: list[Limit] = []
    if cls := get_view_class(view):
        for base in cls.__mro__:
            method_limits += bind_handler_limits(cls, vars(base).get("dispatch"))
    elif method := find_bound_method(view):  # such as a view of a ModelAdmin
        method_limits += bind_handler_limits(type(method.__self__), method)
    # `as_view()` copies the attributes of `dispatch`, whose limits are not bound to a class.
    method_options = {limit.options for limit in method_limits}
    function_limits = [
        disambiguate_limit(limit)
        for limit in get_declared_limits(view)
        if limit.options not in method_options
    ]
    return function_limits + method_limits


def _get_handler_limits(view: Any) -> list[Limit]:
    """Return the limits on the handler methods of the class of `view`, and below `@api_view`."""
    limits: list[Limit] = []
    cls: Any = get_view_class(view)
    if cls:
        viewset_actions = getattr(view, "actions", {}).values()
        for name in viewset_actions or [*cls.http_method_names, *_GENERIC_ACTIONS]:
            limits += bind_handler_limits(cls, getattr(cls, name, None))
    return limits + [disambiguate_limit(limit) for limit in get_api_view_limits(view)]


def _iter_throttle_limits(view: Any) -> Iterator[Limit]:
    def get_view_attribute(name: str) -> object:
        return view.initkwargs.get(name, getattr(view.cls, name, None))

    throttle_classes = get_view_attribute("throttle_classes")
    if not isinstance(throttle_classes, list | tuple):  # a property has no value without a request
        return
    for throttle_class in throttle_classes:
        if hasattr(throttle_class, "get_declared_limits"):
            view_scope = get_view_attribute(getattr(throttle_class, "scope_attr", ""))
            yield from throttle_class.get_declared_limits(view_scope)


class _NinjaOperationIndex:
    """The limited Ninja operations by URL name, because Ninja's view does not expose them."""

    def __init__(self) -> None:
        self._operations = list(ninja.operations)
        self._indexes_by_url_name = defaultdict[str, list[int]](list)
        for index, operation in enumerate(self._operations):
            if operation.api:
                name = getattr(operation, "url_name", "") or operation.view_func.__name__
                self._indexes_by_url_name[f"{operation.api.urls_namespace}:{name}"].append(index)

    def iter_limits(self, endpoint: Endpoint) -> Iterator[tuple[Limit, Stage]]:
        """Yield the limits of the operations at `endpoint`, in their order of registration."""
        indexes = [
            index for name in endpoint.url_names for index in self._indexes_by_url_name[name]
        ]
        for index in sorted(indexes):
            operation = self._operations[index]
            for limit in get_declared_limits(operation.run):
                yield limit, Stage.VIEW
            for limit in get_declared_limits(operation.view_func):
                yield limit, Stage.HANDLER


def _find_unrouted_limits(
    endpoints: Sequence[Endpoint], registrations: Sequence[LimitRegistration]
) -> list[Limit]:
    """Return the registered limits that are neither on `endpoints` nor in `registrations`."""
    routed_limits = {
        limit for endpoint in endpoints for limit in get_declared_limits(endpoint.view)
    }
    listed_limits = [registration.limit for registration in registrations]
    listed_options = {limit.options for limit in listed_limits}
    listed_names = {(limit.options, limit.name) for limit in listed_limits}
    unrouted_limits: list[Limit] = []
    for wrapper, limit in list(registered_limits.items()):
        if limit in routed_limits or (limit.options, limit.name) in listed_names:
            continue
        if limit.options.group:  # all wrappers with these options use the same counters
            listed_names.add((limit.options, limit.name))
        bound_limits = _bind_unrouted_limit(wrapper, limit, listed_options)
        listed_options.update(bound_limit.options for bound_limit in bound_limits)
        unrouted_limits += bound_limits
    return unrouted_limits


def _bind_unrouted_limit(
    wrapper: View, limit: Limit, listed_options: Collection[LimitOptions]
) -> Sequence[Limit]:
    """Return the limits that `wrapper` enforces: for a method, bound to the class that defines it.

    Return none for a method whose options are in `listed_options`, through any class.
    """
    *class_path, method_name = getattr(wrapper, "__qualname__", "").split(".")
    if not class_path or class_path[-1] == "<locals>":
        # `method_decorator` applies a decorator once to a dummy function that is never called.
        return [] if wrapper.__module__ == "django.utils.decorators" else [limit]
    if limit.options in listed_options:
        return []
    owner: object = sys.modules.get(wrapper.__module__)
    for attribute_name in class_path:
        owner = getattr(owner, attribute_name, None)
    if not isinstance(owner, type):
        return []
    return bind_handler_limits(owner, getattr(owner, method_name, None))
