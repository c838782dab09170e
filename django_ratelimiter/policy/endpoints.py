"""The project's URLconf, as a flat list."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from django.conf import settings
from django.urls import URLResolver, get_resolver


class Endpoint(NamedTuple):
    url: str
    url_names: set[str]  # the URL name, qualified by the instance and by the application namespace
    view: Any
    parameter_names: set[str]  # the keyword arguments that the view receives


def iter_endpoints() -> Iterator[Endpoint]:
    """Yield an `Endpoint` for each URL pattern of `ROOT_URLCONF`, in resolution order."""
    if resolver := get_root_resolver():
        yield from _walk_patterns(resolver, Endpoint("/", set(), None, set()), "", "")


def get_root_resolver() -> URLResolver | None:
    """Return the resolver of `ROOT_URLCONF`, or None if that setting is missing or empty."""
    return get_resolver() if getattr(settings, "ROOT_URLCONF", None) else None


def get_view_class(view: object) -> type | None:
    """Return the class whose `as_view()` created `view`, or None."""
    cls = getattr(view, "view_class", None) or getattr(view, "cls", None)
    return cls if isinstance(cls, type) else None


def _walk_patterns(
    resolver: URLResolver, parent: Endpoint, instance_prefix: str, app_prefix: str
) -> Iterator[Endpoint]:
    """Yield the endpoints of `resolver`. The prefixes are its namespaces, such as "admin:"."""
    for entry in resolver.url_patterns:
        url = parent.url + str(entry.pattern).removeprefix("^").removesuffix("$")
        extra_kwargs = (
            entry.default_kwargs if isinstance(entry, URLResolver) else entry.default_args
        )
        parameters = {
            *parent.parameter_names,
            *entry.pattern.regex.groupindex,
            *(extra_kwargs or ()),
        }
        endpoint = Endpoint(url, set(), entry.callback, parameters)
        if not isinstance(entry, URLResolver):
            if entry.name:
                endpoint.url_names.update([instance_prefix + entry.name, app_prefix + entry.name])
            yield endpoint
        elif entry.namespace:
            yield from _walk_patterns(
                entry,
                endpoint,
                f"{instance_prefix}{entry.namespace}:",
                f"{app_prefix}{entry.app_name}:",
            )
        else:
            yield from _walk_patterns(entry, endpoint, instance_prefix, app_prefix)
