"""The system checks, which validate `LIMITER` and the limits against the rest of the project."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from django.conf import settings
from django.core import checks
from django.core.exceptions import BadRequest, ImproperlyConfigured, PermissionDenied

from django_ratelimiter import conf
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.decorators import MISSING_CALL_MESSAGE, RateLimit
from django_ratelimiter.http.adapters import ninja
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.keys.addresses import PRIVATE_NETWORKS
from django_ratelimiter.keys.templates import KeyTemplate
from django_ratelimiter.operations.inventory import (
    LimitInventory,
    LimitRegistration,
    Stage,
    list_limits,
)
from django_ratelimiter.policy import registry
from django_ratelimiter.policy.endpoints import iter_endpoints
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.logins import BACKEND_PATH, find_backend_indexes, find_class_indexes
from django_ratelimiter.stores import CacheStore
from django_ratelimiter.stores.factory import get_database_id

_LIMITER_MIDDLEWARE = "django_ratelimiter.middleware.RateLimitMiddleware"
_CACHE_MIDDLEWARE = "django.middleware.cache.FetchFromCacheMiddleware"
_AUTH_MIDDLEWARE = "django.contrib.auth.middleware.AuthenticationMiddleware"


def validate_middleware(runtime: Runtime) -> None:
    """Raise `ConfigurationError` if MIDDLEWARE duplicates, misorders or lacks the middleware."""
    limiter_indexes = _find_middleware_indexes(_LIMITER_MIDDLEWARE)
    auth_indexes = _find_middleware_indexes(_AUTH_MIDDLEWARE)
    cache_indexes = _find_middleware_indexes(_CACHE_MIDDLEWARE)
    if len(limiter_indexes) > 1:
        raise ConfigurationError(
            f'"{_LIMITER_MIDDLEWARE}" is in MIDDLEWARE twice, and would count each request twice.'
        )
    if limiter_indexes and cache_indexes and cache_indexes[0] < limiter_indexes[0]:
        raise ConfigurationError(
            f'In MIDDLEWARE, put "{_LIMITER_MIDDLEWARE}" before "{_CACHE_MIDDLEWARE}". Otherwise '
            "cached pages bypass the rules, and contain another client's quota headers."
        )
    if runtime.rules.rules and not limiter_indexes:
        raise ConfigurationError(
            f"LIMITER['rules'] requires \"{_LIMITER_MIDDLEWARE}\" in MIDDLEWARE."
        )
    _validate_backend(has_middleware=bool(limiter_indexes))
    for rule in runtime.rules.rules:
        reads_user = "user" in rule.limit.options.sources
        if reads_user and (not auth_indexes or auth_indexes[0] > limiter_indexes[0]):
            raise ConfigurationError(
                f"The rule {rule.limit.name!r} uses {{user}}. In MIDDLEWARE, put "
                f'"{_AUTH_MIDDLEWARE}" before "{_LIMITER_MIDDLEWARE}".'
            )


def _validate_backend(has_middleware: bool) -> None:
    backend_indexes = find_backend_indexes()
    if backend_indexes and (backend_indexes != [0] or len(settings.AUTHENTICATION_BACKENDS) < 2):
        raise ConfigurationError(
            f'In AUTHENTICATION_BACKENDS, list "{BACKEND_PATH}" once and first, before the '
            'backends that check passwords, such as "django.contrib.auth.backends.ModelBackend".'
        )
    if backend_indexes and not has_middleware:
        raise ConfigurationError(
            f'"{BACKEND_PATH}" requires "{_LIMITER_MIDDLEWARE}" in MIDDLEWARE.'
        )


def check_store(**_: object) -> list[checks.CheckMessage]:
    """Report each other cache alias that uses the limiter's Redis database."""
    limiter_alias = conf.get_runtime().cache_alias
    database_id = None if limiter_alias is None else get_database_id(limiter_alias)
    if database_id is None:
        return []
    return [
        checks.Warning(
            f"The cache {alias!r} uses the rate limiter's Redis database, so its clear() would "
            "delete every counter.",
            hint=f"Use a separate database number in CACHES[{limiter_alias!r}].",
            id="django_ratelimiter.W001",
        )
        for alias in settings.CACHES
        if alias != limiter_alias and get_database_id(alias) == database_id
    ]


def check_limits(**_: object) -> list[checks.CheckMessage]:
    """Report errors in the rules, and in the limits that are declared on views."""
    runtime = conf.get_runtime()
    messages = [*_check_rules(runtime), *_check_uncalled_decorators()]
    registrations_by_limit = defaultdict[Limit, list[LimitRegistration]](list)
    for registration in list_limits(runtime):
        registrations_by_limit[registration.limit].append(registration)
    for limit, registrations in registrations_by_limit.items():
        messages += [*_check_store_support(runtime, limit)] or _check_quota_group(runtime, limit)
        messages += _check_key_template(limit, registrations)
    messages += _check_duplicate_names(registrations_by_limit)
    messages += _check_ninja_handlers()
    messages += _check_exception_class(runtime)
    return messages


def check_deployment(**_: object) -> list[checks.CheckMessage]:
    """Report configurations that are unsafe in production. This runs only with `--deploy`."""
    runtime = conf.get_runtime()
    messages: list[checks.CheckMessage] = []
    if isinstance(runtime.engine.store.select_store(""), CacheStore):
        alias = runtime.cache_alias or "limiter"
        hint = f"Use a Redis backend in CACHES[{alias!r}], or the database store."
        messages.append(checks.Warning(conf.NOT_ATOMIC_MESSAGE, hint, id="django_ratelimiter.W004"))
    clients = runtime.clients
    if clients.trusted_proxies is None and runtime.engine.is_enabled:
        message = "LIMITER['trusted_proxies'] is not set, so a request through a proxy gets a 400."
        hint = "Set it to the addresses of your proxies, or to 0 if there is none."
        messages.append(checks.Error(message, hint, id="django_ratelimiter.E006"))
    if clients.trusted_proxies is None and clients.allowlist.has_overlap(PRIVATE_NETWORKS):
        message = "LIMITER['ip_whitelist'] has a private IP address, which may be your proxy's."
        hint = "Set LIMITER['trusted_proxies'] to the proxy's address, or to 0 if there is none."
        messages.append(checks.Warning(message, hint, id="django_ratelimiter.W005"))
    messages += _check_authentication(runtime)
    return messages


def _check_rules(runtime: Runtime) -> Iterator[checks.CheckMessage]:
    try:
        validate_middleware(runtime)
        runtime.rules.validate_url_names()
    except ImproperlyConfigured as error:
        yield checks.Error(str(error), id="django_ratelimiter.E001")


def _check_uncalled_decorators() -> Iterator[checks.CheckMessage]:
    for endpoint in iter_endpoints():
        if isinstance(endpoint.view, RateLimit):
            yield checks.Error(MISSING_CALL_MESSAGE, obj=endpoint.url, id="django_ratelimiter.E003")


def _check_store_support(runtime: Runtime, limit: Limit) -> Iterator[checks.CheckMessage]:
    options, store = limit.options, runtime.engine.store
    default_algorithm = runtime.engine.default_algorithm
    try:
        if options.store is not None:
            store.route_to_database("")
        for spec in options.build_specs(options.sample_numbers, limit.group, default_algorithm):
            store.validate_spec(spec)
    except ImproperlyConfigured as error:
        yield checks.Error(str(error), obj=limit.name, id="django_ratelimiter.E002")


def _check_quota_group(runtime: Runtime, limit: Limit) -> Iterator[checks.CheckMessage]:
    specs = limit.get_specs(runtime.engine.default_algorithm)
    if not limit.options.group and any(spec.period.is_monthly for spec in specs):
        message = "This monthly limit has no `group`, so renaming code would restart its counters."
        hint = f"Add group={limit.group!r}, which keeps the current counters."
        yield checks.Error(message, hint, limit.name, "django_ratelimiter.E005")


def _check_key_template(
    limit: Limit, registrations: Sequence[LimitRegistration]
) -> Iterator[checks.CheckMessage]:
    template = limit.options.key
    if not isinstance(template, KeyTemplate):
        return
    if limit.options.reset_if and template.is_ip_only:
        message = "`reset_if` never resets a counter whose key has only the IP address."
        hint = 'Use `count_if`, or a key such as "login:{username}:{ip}".'
        yield checks.Warning(message, hint, limit.name, "django_ratelimiter.W002")
    if not registrations[0].url:  # the route parameters are unknown
        return
    for placeholder in template.placeholders:
        if placeholder.source == "route":
            yield from _check_route_parameter(limit, placeholder.name, registrations)


def _check_route_parameter(
    limit: Limit, name: str, registrations: Sequence[LimitRegistration]
) -> Iterator[checks.CheckMessage]:
    if any(name in registration.parameter_names for registration in registrations):
        return
    parameter_names: set[str] = set()
    for registration in registrations:
        parameter_names.update(registration.parameter_names)
    message = f"The URL has no parameter {name!r}, so this limit counts by IP address."
    hint = f"Its parameters are: {', '.join(sorted(parameter_names)) or 'none'}."
    yield checks.Warning(message, hint, limit.name, "django_ratelimiter.W006")


def _check_duplicate_names(limits: Iterable[Limit]) -> Iterator[checks.CheckMessage]:
    """Report each of the distinct `limits` whose default group is that of an earlier one."""
    default_groups: set[str] = set()
    for limit in limits:
        if limit.options.group:
            continue
        if limit.group in default_groups:
            message = "Several views have this name, and the URLconf does not disambiguate them."
            hint = "They share their counters. Set a distinct `group` on each."
            yield checks.Warning(message, hint, limit.name, "django_ratelimiter.W007")
        default_groups.add(limit.group)


def _check_ninja_handlers() -> Iterator[checks.CheckMessage]:
    # `is_unregistered_handler` scans all operations, so call it only for the remaining wrappers.
    registered_handler_ids = {id(operation.view_func) for operation in list(ninja.operations)}
    for wrapper, limit in list(registry.registered_limits.items()):
        if id(wrapper) not in registered_handler_ids and ninja.is_unregistered_handler(wrapper):
            message = "@ratelimit was applied to this Ninja handler before Ninja was imported."
            hint = "Add 'import ninja' to its module, or the limit cannot process the response."
            yield checks.Error(message, hint, limit.name, "django_ratelimiter.E004")


def _check_exception_class(runtime: Runtime) -> Iterator[checks.CheckMessage]:
    exception_class = runtime.reporter.exception_class
    has_status_code = hasattr(runtime.reporter.create_exception(""), "status_code")
    is_handled_by_django = issubclass(exception_class, PermissionDenied | BadRequest)
    if runtime.rules.rules and not has_status_code and not is_handled_by_django:
        message = (
            f"LIMITER['exception'] is {exception_class.__name__}, which no exception handler "
            "catches when a rule raises it. The response would have status 500."
        )
        hint = "Add a `status_code` attribute to the class, or derive it from PermissionDenied."
        yield checks.Warning(message, hint, id="django_ratelimiter.W003")


def _check_authentication(runtime: Runtime) -> Iterator[checks.CheckMessage]:
    """Report each limited handler whose failed authentications no per-IP limit counts."""
    inventory = LimitInventory(runtime)
    for registration in inventory.registrations:
        limit, url = registration.limit, registration.url
        is_user_independent = limit.is_ip_only or not limit.options.requires_authentication
        if registration.stage is not Stage.HANDLER or not is_user_independent:
            continue
        outer_limits = _find_limits_before_authentication(runtime, inventory, url)
        if not any(_covers_limit(outer_limit, limit) for outer_limit in outer_limits):
            message = (
                f"On {url}, this limit runs after authentication, so nothing counts the requests "
                "that authentication, permissions or validation reject."
            )
            hint = (
                "Put a per-IP limit around the view: above @api_view, on the class, or in "
                '@decorate_view. Or add one rule for the whole API: {"path": "/api/", "rate": '
                '"100/10m", "count_if": "django_ratelimiter.auth.denied"}.'
            )
            yield checks.Warning(message, hint, limit.name, "django_ratelimiter.W008")


def _find_limits_before_authentication(
    runtime: Runtime, inventory: LimitInventory, url: str
) -> Iterator[Limit]:
    for registration in inventory.find_by_url(url):
        limit = registration.limit
        if registration.stage is Stage.VIEW and not limit.options.requires_authentication:
            yield limit
    rule_limits, _ = runtime.rules.match_path(url)
    yield from rule_limits


def _covers_limit(outer: Limit, inner: Limit) -> bool:
    """Return True if `outer` counts the requests of `inner` by IP address, and can reject them.

    If `inner` names no method, `outer` must cover POST, the method that submits credentials.
    """
    required_methods = inner.options.methods or {"POST"}
    options = outer.options
    covers_methods = not options.methods or options.methods >= required_methods
    return covers_methods and outer.is_ip_only and options.block and options.rate is not None


def _find_middleware_indexes(class_path: str) -> list[int]:
    return find_class_indexes(settings.MIDDLEWARE, class_path)
