"""The middleware's rules, indexed by path prefix and by URL name."""

import re
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.http import HttpRequest
from django.utils.translation import get_language_from_path

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.types import Algorithm
from django_ratelimiter.core.validators import prefix_errors, validate_keys
from django_ratelimiter.policy.endpoints import iter_endpoints
from django_ratelimiter.policy.limits import Limit
from django_ratelimiter.policy.options import OPTIONS, parse_options

_FORMAT_SUFFIX = re.compile(r"\.[a-z0-9]+/?$")  # such as ".json", which DRF's routers accept
_PATH_SEPARATOR = re.compile(r"[\s;|\ufeff]+(?=/|$)")
_RULE_KEYS = ("name", "path", "exclude", "view")  # a rule accepts these in addition to `OPTIONS`


class Rule(NamedTuple):
    limit: Limit
    paths: frozenset[str]  # prefixes without a trailing slash, so "" matches every path
    excluded_paths: frozenset[str]
    url_names: frozenset[str]
    needs_route: bool  # the key may read a route parameter


class RuleIndex:
    """The parsed `LIMITER["rules"]`. Matching a request does not iterate over unrelated rules."""

    def __init__(self, raw_rules: object, default_algorithm: Algorithm) -> None:
        if not isinstance(raw_rules, list | tuple):
            raise ConfigurationError(
                'Expected a list of rules, such as [{"rate": "300/m"}], '
                f"got {type(raw_rules).__name__}."
            )
        self.rules: list[Rule] = []
        self._names = _RuleNames()
        self._rules_by_path = defaultdict[str, list[Rule]](list)
        self._rules_by_view = defaultdict[str, list[Rule]](list)
        for rule_number, raw_rule in enumerate(raw_rules, 1):
            with prefix_errors(f"rule {rule_number}"):
                raw_options = validate_keys(raw_rule, "option", (*_RULE_KEYS, *OPTIONS))
                self._add_rule(raw_options, default_algorithm)
        paths = [path for rule in self.rules for path in rule.paths | rule.excluded_paths]
        self._max_path_depth = max((path.count("/") for path in paths), default=0)

    def match_path(self, path: str) -> tuple[tuple[Limit, ...], tuple[Limit, ...]]:
        """Return the limits of the rules without a "view" that match `path`, in two tuples.

        The first can be enforced before URL resolution. The second needs route parameters.
        """
        if not self._rules_by_path:
            return (), ()
        immediate_limits: dict[Limit, None] = {}  # ordered sets: a rule may have several paths
        deferred_limits: dict[Limit, None] = {}
        path_prefixes, exclude_prefixes = self._get_match_prefixes(path)
        for prefix in path_prefixes:
            for rule in self._rules_by_path.get(prefix, ()):
                if rule.excluded_paths.isdisjoint(exclude_prefixes):
                    limits = deferred_limits if rule.needs_route else immediate_limits
                    limits[rule.limit] = None
        return tuple(immediate_limits), tuple(deferred_limits)

    def match_view(self, request: HttpRequest) -> list[Limit]:
        """Return the limits of the rules whose "view", "path" and "exclude" match `request`."""
        match, path = request.resolver_match, request.path_info
        if not self._rules_by_view or match is None:
            return []
        # Match by application namespace too, so that "admin:login" covers every admin site.
        url_names = match.view_name, ":".join([*match.app_names, match.url_name or ""])
        rules = dict.fromkeys(
            rule for url_name in url_names for rule in self._rules_by_view.get(url_name, ())
        )
        if not rules:
            return []
        path_prefixes, exclude_prefixes = self._get_match_prefixes(path)
        return [
            rule.limit
            for rule in rules
            if rule.excluded_paths.isdisjoint(exclude_prefixes)
            and not rule.paths.isdisjoint(path_prefixes)
        ]

    def validate_url_names(self) -> None:
        """Raise `ConfigurationError` if a "view" is not a URL name. This loads the URLconf."""
        if not self._rules_by_view:
            return
        url_names = {name for endpoint in iter_endpoints() for name in endpoint.url_names}
        if unknown_names := self._rules_by_view.keys() - url_names:
            with prefix_errors("LIMITER['rules']"):
                raise ConfigurationError.from_unknown_choice(
                    "URL name", min(unknown_names), url_names
                )

    def _get_match_prefixes(self, path: str) -> tuple[list[str], list[str]]:
        """Return the prefixes of `path` to compare with a rule's "path", and with its "exclude".

        Only the first list also has the prefixes of `path` without its format suffix.
        """
        prefixes = self._get_path_prefixes(path)
        if "." in path and (suffix := _FORMAT_SUFFIX.search(path)):
            return prefixes + self._get_path_prefixes(path[: suffix.start()]), prefixes
        return prefixes, prefixes

    def _get_path_prefixes(self, path: str) -> list[str]:
        """Return the prefixes of `path` up to `_max_path_depth`, with and without its language."""
        variants = [path]
        if _has_language_prefixes() and get_language_from_path(path):
            variants.append("/" + path[1:].partition("/")[2])
        segment_count = self._max_path_depth + 1  # includes the empty segment before the first "/"
        prefixes: list[str] = []
        for variant in variants:
            segments = variant.split("/", segment_count)[:segment_count]
            prefixes += accumulate(segments, "{}/{}".format)
        return prefixes

    def _add_rule(self, raw_options: dict[str, Any], default_algorithm: Algorithm) -> None:
        """Parse and index one rule. Raise `ConfigurationError` if `raw_options` is invalid."""
        name, raw_paths, raw_excluded_paths, raw_url_names = (
            raw_options.pop(key, None) for key in _RULE_KEYS
        )
        options = parse_options(raw_options, default_algorithm)
        if "auth" in options.sources:
            raise ConfigurationError(
                f"The key {options.key_label!r} reads request.auth, but a rule runs before DRF or "
                "Ninja sets it. Put this limit on the view."
            )
        paths = _parse_paths(raw_paths or "/")
        url_names = frozenset(_split_list(raw_url_names))
        excluded_paths = _parse_paths(raw_excluded_paths)
        if all(path in excluded_paths or _has_ancestor(path, excluded_paths) for path in paths):
            raise ConfigurationError(
                f'"exclude": {raw_excluded_paths!r} excludes all paths of the rule, because each '
                "entry is a prefix. To exclude one exact path, use skip_if."
            )
        if not name:
            targets = sorted(url_names or {path + "/" for path in paths})
            name = self._names.make_unique(" ".join([*targets, options.signature]))
        elif name in self._names:
            raise ConfigurationError(f"Another rule is named {name!r}. Rename one.")
        limit = Limit(options, str(name), f"rule {name}")
        needs_route = not options.sources.isdisjoint(("", "route"))
        rule = Rule(limit, paths, excluded_paths, url_names, needs_route)
        self.rules.append(rule)
        self._names.add_name(limit.name)
        rules_by_target = self._rules_by_view if url_names else self._rules_by_path
        for target in url_names or paths:
            rules_by_target[target].append(rule)


class _RuleNames:
    """The names of the rules, sorted so that each query is a binary search."""

    def __init__(self) -> None:
        self._sorted_names: list[str] = []

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        return bisect_left(self._sorted_names, name) < bisect_right(self._sorted_names, name)

    def add_name(self, name: str) -> None:
        insort(self._sorted_names, name)

    def make_unique(self, name: str) -> str:
        """Return `name` if it is unused, or else `name` with the suffix " #<ordinal>".

        The ordinal is hashed into stored names. It is one more than the count of the names that
        start with `name`, or the next unused number after that.
        """
        if name not in self:
            return name
        get_prefix = itemgetter(slice(len(name)))
        start_index = bisect_left(self._sorted_names, name)
        end_index = bisect_right(self._sorted_names, name, key=get_prefix)
        ordinal = end_index - start_index + 1
        while f"{name} #{ordinal}" in self:
            ordinal += 1
        return f"{name} #{ordinal}"


def _has_language_prefixes() -> bool:
    """Return True if `ROOT_URLCONF` uses `i18n_patterns`."""
    urlconf = getattr(settings, "ROOT_URLCONF", None)
    return urlconf is not None and is_language_prefix_patterns_used(urlconf)[0]


def _split_list(value: str | Iterable[object] | None) -> list[str]:
    """Return the non-empty items of a comma-separated string, or of a list of such strings."""
    entries = [value] if isinstance(value, str) else value or ()
    return [item.strip() for entry in entries for item in str(entry).split(",") if item.strip()]


def _parse_paths(value: str | Iterable[object] | None) -> frozenset[str]:
    """Return the path prefixes in `value`, each with a leading slash and no trailing slash.

    Raises:
        ConfigurationError: An item is a pattern or a full URL, or may be several paths.
    """
    items = [item for entry in _split_list(value) for item in _PATH_SEPARATOR.split(entry) if item]
    for item in items:
        if re.search(r"[\s;|]", item):
            raise ConfigurationError(
                f'{item!r} could be one path or several. Start each path with "/", or '
                f"percent-encode a single one: {quote(item, safe='/%')!r}."
            )
    paths = frozenset(f"/{unquote(item).strip('/')}".rstrip("/") for item in items)
    for path in paths:
        if re.search(r"[*^$<{?\\]|://", path):
            raise ConfigurationError(
                f'{path!r} is not a plain path. Use a literal prefix, such as "/api/", which '
                'matches every path below it, or set "view" to a URL name.'
            )
    # Drop each path that is below another one, because a request would match both.
    return frozenset(path for path in paths if not _has_ancestor(path, paths))


def _has_ancestor(path: str, paths: frozenset[str]) -> bool:
    """Return True if `path` is strictly below one of `paths`."""
    parent_segments = path.split("/")[:-1]
    return not paths.isdisjoint(accumulate(parent_segments, "{}/{}".format))
