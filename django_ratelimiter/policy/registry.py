"""The limits that are declared on each view, and the default group of each limit.

A group is hashed into stored names, so its text is part of the storage format.

Each limit sets a separate attribute on its wrapper. `functools.wraps` and `method_decorator` merge
attributes, so an outer wrapper has the attributes of all inner limits.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from inspect import getmembers_static, isfunction, ismethod
from typing import Any
from weakref import WeakKeyDictionary, ref

from django.urls import URLResolver

from django_ratelimiter.policy.callbacks import get_qualified_name
from django_ratelimiter.policy.endpoints import get_root_resolver, get_view_class, iter_endpoints
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.options import LimitOptions

type View = Callable[..., Any]

#: For each (module, name): the wrappers of each function of that name, in registration order.
type _NameIndex = dict[tuple[str, str], list[list[ref[View]]]]

_LIMIT_ATTRIBUTE_PREFIX = "_ratelimit_limit_"


class _LimitRegistry(WeakKeyDictionary[View, Limit]):
    """Maps each live wrapper to the limit that it added, and each named limit to its `Limit`."""

    # Built on demand and discarded on insertion. Lookups skip the entries that were removed.
    _name_index: _NameIndex | None = None

    def __setitem__(self, wrapper: View, limit: Limit) -> None:
        super().__setitem__(wrapper, limit)
        self._name_index = None

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)  # this does not call `__setitem__`
        self._name_index = None

    def find_wrapper(self, module: str, name: str) -> View | None:
        """Return the last registered wrapper of the function `name` in `module`.

        Return None if no limited function has that name, or if several do.
        """
        name_index = self._name_index
        if name_index is None:
            name_index = self._name_index = self._build_name_index()
        result = None
        for references in name_index.get((module, name), ()):
            wrapper = self._find_last_registered(references)
            if wrapper is not None:
                if result is not None:
                    return None
                result = wrapper
        return result

    def _find_last_registered(self, references: list[ref[View]]) -> View | None:
        for reference in reversed(references):
            wrapper = reference()
            if wrapper is not None and wrapper in self:
                return wrapper
        return None

    def _build_name_index(self) -> _NameIndex:
        references_by_function = defaultdict[tuple[str, str, object], list[ref[View]]](list)
        for wrapper in list(self):
            if get_view_class(wrapper):
                continue
            function = get_wrapper_chain(wrapper)[-1]
            # A callable may be unhashable, and each access to a method creates a new object.
            function_id = function if ismethod(function) else id(function)
            name = getattr(wrapper, "__name__", "")
            references_by_function[wrapper.__module__, name, function_id].append(ref(wrapper))
        name_index: _NameIndex = {}
        for (module, name, _), references in references_by_function.items():
            name_index.setdefault((module, name), []).append(references)
        return name_index


registered_limits = _LimitRegistry()


def attach_limit(wrapper: View, limit: Limit) -> None:
    """Store `limit` in an attribute of `wrapper`, for `get_declared_limits`."""
    vars(wrapper)[f"{_LIMIT_ATTRIBUTE_PREFIX}{id(limit.options)}"] = limit


def get_wrapper_chain(view: object) -> list[Any]:
    """Return `view` and each callable in its `__wrapped__` chain, outermost first."""
    chain = [view]
    while (view := getattr(view, "__wrapped__", None)) is not None:
        chain.append(view)
    return chain


def get_declared_limits(view: object) -> list[Limit]:
    """Return the limits on `view`, innermost first."""
    limits_by_attribute: dict[str, Limit] = {}
    for wrapper in reversed(get_wrapper_chain(view)):
        for name, value in getattr(wrapper, "__dict__", {}).items():
            if name.startswith(_LIMIT_ATTRIBUTE_PREFIX):
                limits_by_attribute[name] = value
    return list(limits_by_attribute.values())


def get_api_view_limits(view: object) -> list[Limit]:
    """Return the limits below DRF's `@api_view` on `view`.

    `@api_view` does not expose the function, but copies its module and name to the view class.
    Return [] if those do not identify exactly one limited function.
    """
    cls = get_view_class(view)
    if cls is None or cls.__qualname__ != "WrappedAPIView":
        return []
    wrapper = registered_limits.find_wrapper(cls.__module__, cls.__name__)
    return [] if wrapper is None else get_declared_limits(wrapper)


def bind_function_limit(options: LimitOptions, view: View) -> Limit:
    """Create the limit that `options` declares on the function `view`."""
    view_name = _get_view_name(view)
    inner_options = [limit.options for limit in get_declared_limits(view)]
    return _create_limit(options, view_name, view_name, inner_options)


def disambiguate_limit(limit: Limit) -> Limit:
    """Return `limit`, with an ordinal in its group if an earlier endpoint has the same group."""
    return _build_disambiguated_limits(get_root_resolver()).get(limit, limit)


@lru_cache(maxsize=4096)
def bind_method_limits(
    cls: type, method_qualname: str, options_stack: tuple[LimitOptions, ...]
) -> tuple[Limit, ...]:
    """Create a limit for each item of `options_stack`, on a method of the concrete class `cls`."""
    class_name = get_qualified_name(cls)
    attribute_name = find_attribute_name(cls, method_qualname, options_stack[-1])
    group_prefix = f"{class_name}{_get_class_suffix(cls)} {method_qualname}"
    if not hasattr(cls, method_qualname.rpartition(".")[2]):  # a decorator changed the name
        group_prefix += f".{attribute_name}"
    view_name = f"{class_name}.{attribute_name}"
    return tuple(
        _create_limit(options, view_name, group_prefix, options_stack[:index])
        for index, options in enumerate(options_stack)
    )


def bind_handler_limits(cls: type, handler: object) -> tuple[Limit, ...]:
    """Return the limits that are declared on the method `handler`, bound to `cls`."""
    options_stack = tuple(limit.options for limit in get_declared_limits(handler))
    if not options_stack:
        return ()
    return bind_method_limits(cls, getattr(handler, "__qualname__", ""), options_stack)


def find_attribute_name(cls: type, method_qualname: str, options: LimitOptions) -> str:
    """Return the attribute name in `cls` of the method that is limited by `options`.

    It differs from the end of `method_qualname` if a decorator did not preserve the name.
    """
    method_name = method_qualname.rpartition(".")[2]
    if not hasattr(cls, method_name):
        for attribute_name, function in getmembers_static(cls, isfunction):
            if any(limit.options is options for limit in get_declared_limits(function)):
                return attribute_name
    return method_name


def get_bound_instance(view: object) -> object:
    """Return the instance that `method_decorator` bound `view` to for one request, or None."""
    for wrapper in get_wrapper_chain(view):
        if type(wrapper) is partial and ismethod(wrapper.func) and hasattr(wrapper, "__wrapped__"):
            return wrapper.func.__self__
    return None


def find_bound_method(view: object) -> Any:
    """Return the first bound method in the chain of `view`, such as a ModelAdmin's, or None."""
    return next(filter(ismethod, get_wrapper_chain(view)), None)


def _create_limit(
    options: LimitOptions, view_name: str, group_prefix: str, inner_options: Sequence[LimitOptions]
) -> Limit:
    """Create a limit. Its signature gets an ordinal if `inner_options` has the same signature."""
    duplicate_count = sum(inner.signature == options.signature for inner in inner_options)
    signature = options.signature
    if duplicate_count:
        signature = f"{signature} #{duplicate_count + 1}"
    name = options.group or f"{view_name} {signature}"
    return Limit(options, name, f"{group_prefix} {signature}")


@lru_cache(maxsize=1)
def _build_disambiguated_limits(resolver: URLResolver | None) -> dict[Limit, Limit]:
    """Map each function limit in the URLconf to the same limit with its ordinal in its group.

    `resolver` is only the cache key: Django creates a new one when the URLconf changes.
    """
    counts_by_group = Counter[str]()
    disambiguated_limits = {}
    for endpoint in iter_endpoints():
        for limit in *get_api_view_limits(endpoint.view), *get_declared_limits(endpoint.view):
            if limit not in disambiguated_limits:
                counts_by_group[limit.group] += 1
                disambiguated_limits[limit] = limit.with_ordinal(counts_by_group[limit.group])
    return disambiguated_limits


@lru_cache(maxsize=1)
def _build_class_ordinals(resolver: URLResolver | None) -> dict[type, int]:
    """Map each view class in the URLconf to its ordinal among those of the same qualified name.

    `resolver` is only the cache key.
    """
    counts_by_name = Counter[str]()
    ordinals = {}
    for endpoint in iter_endpoints():
        cls = get_view_class(endpoint.view)
        if cls is not None and cls not in ordinals:
            class_name = get_qualified_name(cls)
            counts_by_name[class_name] += 1
            ordinals[cls] = counts_by_name[class_name]
    return ordinals


def _get_class_suffix(cls: type) -> str:
    """Return " @<ordinal>" if `cls` is not the first routed class of its name, or else "".

    The classes that one factory creates all have the same qualified name.
    """
    cls = vars(cls).get("_ratelimit_original_class", cls)
    is_module_attribute = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
    if is_module_attribute:
        return ""
    ordinal = _build_class_ordinals(get_root_resolver()).get(cls, 1)
    return f" @{ordinal}" if ordinal > 1 else ""


def _get_view_name(view: View) -> str:
    """Return the dotted name of the function, class or bound method that implements `view`."""
    if cls := get_view_class(view):
        # DRF's `@api_view` sets the `__name__` of its class, but not the `__qualname__`.
        return f"{cls.__module__}.{cls.__name__}"
    if isinstance(view, partial):
        return _get_view_name(view.func)
    if (method := find_bound_method(view)) is None:
        return get_qualified_name(view)
    if hasattr(method.__self__, "view_func"):  # Ninja's `Operation.run`
        return _get_view_name(method.__self__.view_func)
    return f"{get_qualified_name(method.__self__)}.{view.__name__}"
