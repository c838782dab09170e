"""Detects the views whose throttles depend on nothing but the user or the IP address.

For such a view, the adapter evaluates the throttles once for each client, not for each request.
"""

from collections.abc import Hashable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from operator import attrgetter
from types import NoneType
from typing import Any

from django_ratelimiter.core.caching import GenerationalCache
from django_ratelimiter.http.adapters.drf import APIView

_METHOD_NAMES = "__init__", "get_rate", "parse_rate", "allow_request", "get_cache_key", "get_ident"
_OPTION_NAMES = "scope", "algorithm", "cache_format", "THROTTLE_RATES"
_get_class_attributes = attrgetter(*_METHOD_NAMES, *_OPTION_NAMES)
_SCOPE_TYPES = str, NoneType
_PLAIN_TYPES = str, list, tuple, dict, NoneType  # unlike a property, these cannot vary by request

#: The methods of the throttle classes that this package provides.
_built_in_methods: set[object] = set()


@dataclass(frozen=True, slots=True, eq=False)
class ThrottlePlan:
    """The throttle classes of a view. It is replaced if their attributes change, as in tests."""

    classes: Sequence[Any]  # those that derive from this package's
    attribute_snapshot: object  # a copy of the attributes that determine their keys and rates
    is_static: bool


_plans = GenerationalCache[Hashable, ThrottlePlan](generation_size=4096)


def register_built_in_throttles(*classes: type) -> None:
    _built_in_methods.update(getattr(cls, name) for cls in classes for name in _METHOD_NAMES)


def get_static_plan(view: APIView) -> ThrottlePlan | None:
    """Return the plan of `view`, or None if the project's code takes part in evaluating it."""
    scope = getattr(view, "throttle_scope", "")
    uses_class_list = getattr(view.get_throttles, "__qualname__", "") == "APIView.get_throttles"
    if not (uses_class_list and isinstance(scope, _SCOPE_TYPES) and calls_every_throttle(view)):
        return None
    cache_key = scope, *view.throttle_classes
    plan = _plans[cache_key]
    if plan is None or plan.attribute_snapshot != _get_attributes(plan.classes):
        plan = _plans.add_entry(cache_key, _build_plan(view.throttle_classes))
    return plan if plan.is_static else None


def calls_every_throttle(view: APIView) -> bool:
    """Return False if `view` overrides `check_throttles`, which may then stop at a rejection."""
    return getattr(view.check_throttles, "__qualname__", "") == "APIView.check_throttles"


def _get_attributes(classes: Sequence[Any]) -> list[object]:
    return [(getattr(cls, "rate", None), _get_class_attributes(cls)) for cls in classes]


def _build_plan(throttle_classes: Sequence[Any]) -> ThrottlePlan:
    classes = [cls for cls in throttle_classes if hasattr(cls, "prepare_for_batch")]
    # An item that is not a class, such as a `partial`, may create any throttle.
    if all(isinstance(cls, type) for cls in throttle_classes) and all(map(_is_static, classes)):
        return ThrottlePlan(classes, deepcopy(_get_attributes(classes)), is_static=True)
    return ThrottlePlan((), [], is_static=False)


def _is_static(cls: Any) -> bool:
    return (
        all(getattr(cls, name) in _built_in_methods for name in _METHOD_NAMES)
        and all(type(getattr(cls, name, None)) in _PLAIN_TYPES for name in ("rate", *_OPTION_NAMES))
        and getattr(cls, "scope_attr", "throttle_scope") == "throttle_scope"
    )
