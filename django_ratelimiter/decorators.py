"""The `ratelimit` decorator."""

from typing import Unpack, cast

from django.http import HttpRequest

from django_ratelimiter import conf
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.history import UsagePeriod
from django_ratelimiter.core.rates import RateSpec, Seconds, build_rate_spec
from django_ratelimiter.core.result import Result
from django_ratelimiter.core.types import Algorithm
from django_ratelimiter.executors import Executor, make_sync_and_async
from django_ratelimiter.http import named_limits
from django_ratelimiter.operations.history import read_history
from django_ratelimiter.operations.overrides import hash_client_key
from django_ratelimiter.policy import registry
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.options import (
    DEFAULT_KEY,
    LimitKwargs,
    LimitOptions,
    RequestCallback,
    parse_options,
)
from django_ratelimiter.policy.registry import View
from django_ratelimiter.wrappers import decorate_class, decorate_function

MISSING_CALL_MESSAGE = 'ratelimit needs its arguments in brackets: @ratelimit("5/m").'


def ratelimit(
    rate: int | RateSpec | RequestCallback | None = None,
    period: Seconds | None = None,
    key: RequestCallback = DEFAULT_KEY,
    **kwargs: Unpack[LimitKwargs],
) -> RateLimit:
    """Limit a view function, a view class or a method: `@ratelimit("5/m", key="user:{user}")`.

    Args:
        rate: A rate such as "5/m"; a number, followed by `period`; or `callable(request)`.
        period: Seconds or a timedelta.
        key: Who is counted: a template, or `callable(request)`. By default, the IP address.
        **kwargs: The other options, which docs/api.md lists.

    Returns:
        The decorator. With `group`, it also has `usage`, `check`, `settle`, `get_receipt` and
        `get_history`.

    Raises:
        ImproperlyConfigured: An option is unknown or invalid.
    """
    if isinstance(rate, type) or hasattr(rate, "view_class"):
        raise ConfigurationError(MISSING_CALL_MESSAGE)
    values = {"rate": build_rate_spec(rate, period), "key": key, **kwargs}
    # Only the validation of these depends on the settings, which may not be configured yet.
    needs_settings = kwargs.get("burst") or kwargs.get("thresholds")
    default_algorithm = conf.get_setting("algorithm") if needs_settings else Algorithm.FIXED
    return RateLimit(parse_options(values, default_algorithm))


class RateLimit:
    """The decorator that `ratelimit(...)` returns. It can be applied to any number of views.

    Its methods raise `ImproperlyConfigured` unless it has a `group`.
    """

    def __init__(self, options: LimitOptions) -> None:
        self._options = options
        self._named_limit = Limit(options, options.group, options.group) if options.group else None
        if self._named_limit:
            registry.registered_limits[self] = self._named_limit

    def __call__[V: View](self, view: V, *args: object, **kwargs: object) -> V:
        if not callable(view):  # Django is calling this object as a view
            raise ConfigurationError(MISSING_CALL_MESSAGE)
        decorate = decorate_class if isinstance(view, type) else decorate_function
        return cast("V", decorate(self._options, view))

    async def _read_usage(self, executor: Executor, request: HttpRequest) -> list[Result]:
        """Return one result for each rate, for the client of `request`. This counts nothing."""
        limit = self._get_named_limit()
        return await named_limits.read_usage(executor, conf.get_runtime(), limit, request)

    async def _check(self, executor: Executor, request: HttpRequest) -> Result | None:
        """Count `request`, and raise the configured exception if it is rejected.

        Return the result, or None if the limit does not apply to `request`.
        """
        limit = self._get_named_limit()
        return await named_limits.check_limit(executor, conf.get_runtime(), limit, request)

    async def _settle(self, executor: Executor, request: HttpRequest, cost: int) -> bool:
        """Set the final `cost` of the hit of `request`. Return False if it has no unsettled hit."""
        limit = self._get_named_limit()
        return await named_limits.settle_limit(executor, conf.get_runtime(), limit, request, cost)

    def get_receipt(self, request: HttpRequest) -> str | None:
        """Return signed text with which `limiter.settle` settles the hit of `request` anywhere.

        Return None if `request` has no unsettled hit of this limit.
        """
        return named_limits.get_receipt(self._get_named_limit(), request)

    async def _read_history(
        self, executor: Executor, request: HttpRequest | None = None, /, **values: object
    ) -> list[UsagePeriod]:
        """Return a client's usage in each calendar window that has any hit, newest first.

        Args:
            request: A request of the client.
            **values: In place of `request`, the value of each placeholder of the key, such as
                `user__org_id=7`; or `key`, if a function builds the key.

        Raises:
            ImproperlyConfigured: The arguments name no client, or the limit has no history.
            StoreError: The database failed.
        """
        limit, runtime = self._get_named_limit(), conf.get_runtime()
        if request is None:
            hashed_key = hash_client_key(runtime, [limit], values)
        elif values:
            raise ConfigurationError("Pass get_history() a request or values, not both.")
        else:
            hashed_key = await named_limits.resolve_hashed_key(executor, runtime, limit, request)
        return await read_history(executor, runtime.engine, limit, hashed_key)

    get_history, aget_history = make_sync_and_async(_read_history)
    usage, ausage = make_sync_and_async(_read_usage)
    check, acheck = make_sync_and_async(_check)
    settle, asettle = make_sync_and_async(_settle)

    def _get_named_limit(self) -> Limit:
        if self._named_limit is None:
            raise ConfigurationError(
                "The methods of a limit require a group, since a limit without one has separate "
                'counters on each view. Write ratelimit(..., group="calls").'
            )
        return self._named_limit
