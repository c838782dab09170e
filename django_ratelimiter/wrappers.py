"""The wrappers that `@ratelimit` creates, and their choice of an adapter for each call."""

import inspect
import re
import weakref
from collections.abc import Mapping
from functools import cached_property, lru_cache, update_wrapper
from typing import Any, NamedTuple, cast

from django.http import HttpRequest

from django_ratelimiter import conf
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.http.adapters import drf, ninja
from django_ratelimiter.http.adapters.base import (
    HelperMethodAdapter,
    ViewAdapter,
    acall_view,
    call_view,
)
from django_ratelimiter.http.context import RateLimitContext
from django_ratelimiter.policy import registry
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.options import LimitOptions
from django_ratelimiter.policy.registry import View

_NOT_A_VIEW_MESSAGE = (
    "{}() is not a view, which takes a request and returns the response. Put @ratelimit on the "
    "class, or on a handler such as post(); or call limiter.check() in it."
)
#: Methods of Django and DRF that take a request, but whose result is not its response.
_FRAMEWORK_HOOKS = re.compile(
    r".*(?<!<locals>)\.(initial|initialize_request|perform_(authentication|create|update)"
    r"|check_(\w*permissions|throttles)|has_\w*permission|allow_request|get_queryset"
    r"|form_(in)?valid|(?P<may_be_action>setup|authenticate))"
)
#: Methods of a view class that return the response, besides those named after an HTTP method.
_HANDLER_NAMES = "dispatch __call__ list create retrieve update partial_update destroy".split()  # noqa: SIM905


def decorate_function(options: LimitOptions, function: View) -> View:
    """Return a wrapper of `function` that enforces `options` and any directly stacked limits."""
    stack = DecoratorStack(options, function)
    view = stack.view
    if stack.instance is None:
        _validate_position(function, stack.qualified_name)
        needs_user = any(limit.options.requires_authentication for limit in stack.declared_limits)
        if stack.is_around_drf_view and needs_user:
            view = drf.rebuild_view(view)

    def sync_wrapper(*args: object, **kwargs: object) -> object:
        adapter, returns_coroutine = stack.create_adapter(args, kwargs)
        return (acall_view if returns_coroutine else call_view)(adapter, view, args, kwargs)

    async def async_wrapper(*args: object, **kwargs: object) -> object:
        adapter, _ = stack.create_adapter(args, kwargs)
        return await acall_view(adapter, view, args, kwargs)

    is_async = inspect.iscoroutinefunction(view)
    wrapper = update_wrapper(async_wrapper if is_async else sync_wrapper, function)
    stack.wrapper = weakref.ref(wrapper)
    vars(wrapper)["_ratelimit_stack"] = stack
    registry.attach_limit(wrapper, stack.outer_limit)
    if stack.instance is None:
        ninja.register_handler(wrapper, function)
        registry.registered_limits[wrapper] = stack.outer_limit
    return wrapper


def decorate_class(options: LimitOptions, cls: Any) -> View:
    """Limit the `dispatch` method of `cls`, and return `cls`."""
    if not hasattr(cls, "dispatch"):
        raise ConfigurationError(f"{cls.__name__} is not a view class. Limit one of its methods.")
    if "dispatch" not in vars(cls):

        def dispatch(self: object, *args: object, **kwargs: object) -> object:
            return super(cls, self).dispatch(*args, **kwargs)

        # The inherited method may have attributes that Django reads, such as `csrf_exempt`.
        for name, value in vars(cls.dispatch).items():
            if not name.startswith("_"):
                setattr(dispatch, name, value)
        dispatch.__module__, dispatch.__qualname__ = cls.__module__, f"{cls.__qualname__}.dispatch"
        cls.dispatch = dispatch
    cls.dispatch = decorate_function(options, cls.dispatch)
    return cast("View", cls)


class DecoratorStack:
    """Directly stacked limits. One wrapper enforces all of them, in one round trip."""

    wrapper: weakref.ref[View]

    def __init__(self, options: LimitOptions, function: View) -> None:
        # Another decorator's wrapper inherits this attribute, but is not part of the stack.
        inner: DecoratorStack | None = getattr(function, "_ratelimit_stack", None)
        inner = inner if inner and inner.wrapper() is function else None
        self.view: View = inner.view if inner else function
        self.qualified_name: str = getattr(function, "__qualname__", "")
        #: The `self` of a method that `method_decorator` has bound for one request.
        self.instance: Any = registry.get_bound_instance(function)
        #: Includes limits beyond another decorator, as equal limits are numbered across the view.
        self._view_options = (
            *(limit.options for limit in registry.get_declared_limits(function)),
            options,
        )
        if self.instance is None:
            limit = registry.bind_function_limit(options, function)
            self.outer_limit = ninja.bind_operation_limit(limit, function)
        else:
            cls: type = type(self.instance)
            limits = registry.bind_method_limits(cls, self.qualified_name, self._view_options)
            self.outer_limit = limits[-1]
        inner_limits = inner.declared_limits if inner else ()
        self.declared_limits: tuple[Limit, ...] = (*inner_limits, self.outer_limit)

    @cached_property
    def function_limits(self) -> tuple[Limit, ...]:
        """The limits on a function. Their groups depend on the URLconf, so this is lazy."""
        return tuple(map(registry.disambiguate_limit, self.declared_limits))

    @cached_property
    def is_around_drf_view(self) -> bool:
        return drf.is_view_class(getattr(self.view, "cls", None))

    @cached_property
    def plain_view_limits(self) -> tuple[Limit, ...]:
        """`function_limits` in the common case: a function that is not a DRF view. Else none."""
        return () if self.instance is not None or self.is_around_drf_view else self.function_limits

    def create_adapter(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[ViewAdapter, bool]:
        """Return the adapter for a call, and whether the sync wrapper must return a coroutine."""
        request = args[0] if args else kwargs["request"]
        if isinstance(request, HttpRequest) and (limits := self.plain_view_limits):
            context = RateLimitContext(conf.get_runtime(), request, kwargs)
            if context.request_state is None:  # so Ninja is not calling
                return ViewAdapter(context, limits), False
            return self._create_handler_adapter(context, limits), False
        if not (isinstance(request, HttpRequest) or hasattr(request, "META")):  # a method's `self`
            instance, request = request, args[1] if args[1:] else kwargs.get("request")
            return self._create_method_adapter(instance, request, kwargs)
        if self.instance is not None:
            return self._create_method_adapter(self.instance, request, kwargs)
        context = RateLimitContext(conf.get_runtime(), request, kwargs)
        if self.is_around_drf_view:
            return drf.DispatchAdapter(context, self.function_limits, self.view), False
        return self._create_handler_adapter(context, self.function_limits), False

    def _create_method_adapter(
        self, instance: Any, request: Any, route_kwargs: Mapping[str, object]
    ) -> tuple[ViewAdapter, bool]:
        if not (isinstance(request, HttpRequest) or hasattr(request, "META")):
            raise ConfigurationError(_NOT_A_VIEW_MESSAGE.format(self.qualified_name))
        stack_size = len(self.declared_limits)
        method = _bind_method(
            instance.__class__, self.qualified_name, self._view_options, stack_size
        )
        context = RateLimitContext(conf.get_runtime(), request, route_kwargs)
        if method.is_drf_dispatch:
            adapter: ViewAdapter = drf.DispatchAdapter(context, method.limits, instance)
        elif method.is_handler or self._is_routed(context, instance, method.attribute_name):
            adapter = self._create_handler_adapter(context, method.limits)
        else:
            adapter = HelperMethodAdapter(context, method.limits)
        return adapter, method.returns_coroutine

    def _create_handler_adapter(
        self, context: RateLimitContext, limits: tuple[Limit, ...]
    ) -> ViewAdapter:
        if context.request is not context.django_request:
            return drf.HandlerAdapter(context, limits)
        if context.request_state and (operation := ninja.find_operation(context, self.outer_limit)):
            return ninja.HandlerAdapter(context, limits, operation)
        return ViewAdapter(context, limits)

    def _is_routed(self, context: RateLimitContext, instance: object, attribute_name: str) -> bool:
        """Return True if the URL leads to this method, as for a ViewSet's action."""
        routed_view = getattr(context.request.resolver_match, "func", None)
        routed_options = [limit.options for limit in registry.get_declared_limits(routed_view)]
        return (
            getattr(instance, "action", None) == attribute_name
            or ninja.find_operation(context, self.outer_limit) is not None
            or self.outer_limit.options in routed_options
        )


class MethodBinding(NamedTuple):
    """A stack of limits on a method of one concrete class."""

    limits: tuple[Limit, ...]
    attribute_name: str
    is_handler: bool
    is_drf_dispatch: bool
    returns_coroutine: bool


@lru_cache(maxsize=4096)
def _bind_method(
    cls: Any, qualified_name: str, view_options: tuple[LimitOptions, ...], stack_size: int
) -> MethodBinding:
    attribute_name = registry.find_attribute_name(cls, qualified_name, view_options[-1])
    method = getattr(cls, attribute_name, qualified_name)
    is_drf_action = hasattr(method, "mapping")
    if _FRAMEWORK_HOOKS.fullmatch(qualified_name) and not is_drf_action:
        raise ConfigurationError(_NOT_A_VIEW_MESSAGE.format(qualified_name))
    is_view_class = hasattr(cls, "dispatch")
    handler_names = [*_HANDLER_NAMES, *cls.http_method_names] if is_view_class else ["__call__"]
    # A method may also be a handler under another name, as in `get = post = handle`.
    is_handler_alias = any(getattr(cls, name, None) is method for name in handler_names)
    # In an async view class, these two are sync methods that return a coroutine.
    forwards_coroutine = attribute_name in ("dispatch", "options")
    return MethodBinding(
        limits=registry.bind_method_limits(cls, qualified_name, view_options)[-stack_size:],
        attribute_name=attribute_name,
        is_handler=is_drf_action or attribute_name in handler_names or is_handler_alias,
        is_drf_dispatch=attribute_name == "dispatch" and drf.is_view_class(cls),
        returns_coroutine=forwards_coroutine and getattr(cls, "view_is_async", False),
    )


def _validate_position(function: View, qualified_name: str) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(
            f"{function.__name__} is a generator, which runs after its response has started. On a "
            "Ninja stream, write @decorate_view(ratelimit(...))."
        )
    if (hook := _FRAMEWORK_HOOKS.fullmatch(qualified_name)) and not hook["may_be_action"]:
        raise ConfigurationError(_NOT_A_VIEW_MESSAGE.format(qualified_name))
