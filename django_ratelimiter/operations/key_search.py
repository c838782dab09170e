"""Finds the hashed keys of a client from the values that an operator enters."""

import re
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.keys import get_key_prefix, get_key_variants, normalize_key
from django_ratelimiter.engine.key_index import find_indexed_keys
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.keys import users
from django_ratelimiter.keys.builder import build_key, get_address_key, get_placeholder_value
from django_ratelimiter.keys.clients import UNKNOWN_ADDRESS
from django_ratelimiter.keys.templates import (
    USER_PLACEHOLDER,
    KeyTemplate,
    Placeholder,
    build_fallback_key,
)
from django_ratelimiter.operations.arguments import is_shared_attribute, resolve_user_pk
from django_ratelimiter.operations.inventory import LimitInventory
from django_ratelimiter.operations.lookup import has_counters

#: Maps each hashed key to the value through which other users may share it, such as
#: "user.org_id=7"; or to "" if the key belongs to the client alone.
type KeyMatches = dict[str, str]


class KeySearch:
    """Each search returns hashed keys, and raises `StoreError` if the store fails."""

    def __init__(self, runtime: Runtime, inventory: LimitInventory) -> None:
        self._engine = runtime.engine
        self._clients = runtime.clients
        keys_by_label = {
            registration.limit.options.key_label: registration.limit.options.key
            for registration in inventory.registrations
        }
        self._key_labels = list(keys_by_label)
        self._templates = [key for key in keys_by_label.values() if isinstance(key, KeyTemplate)]

    def find_by_key(self, key: str) -> list[str]:
        """Return the hash of the first variant of `key` that has counters, or else [].

        A `key` that is a hash already is returned without reading the store.
        """
        if is_hashed_key(key.strip(), self._engine.namespace):
            return [key.strip()]
        variants = get_key_variants(key)
        client = self._clients.resolve_address(key.removeprefix("ip:"))
        if client.ip != UNKNOWN_ADDRESS:
            variants.append(f"ip:{client.key}")  # the default key has an IPv6 client's network
        for variant in variants:
            hashed_key = self._hash_key(variant)
            if has_counters(self._engine, hashed_key):
                return [hashed_key]
        return []

    def find_by_template(
        self, template: KeyTemplate, raw_values: Mapping[str, object]
    ) -> list[str]:
        """Return the keys of `template` that have `raw_values`. An omitted value matches any."""
        raw_values = resolve_user_pk(template, raw_values)
        values = [
            get_placeholder_value(self._clients, placeholder, raw_values)
            for placeholder in template.placeholders
        ]
        hashed_keys = self._find_matching_keys(template, values)
        if raw_values.keys() == {"ip"} and not all(values):
            fallback_key = build_key(self._clients, template, raw_values)
            hashed_keys.insert(0, self._hash_key(fallback_key))
        return hashed_keys

    def find_by_values(self, raw_values: Mapping[str, object]) -> list[str]:
        """Return the keys of every declared template that has a placeholder in `raw_values`.

        Raises:
            ConfigurationError: A name matches no declared placeholder, or "ip" is invalid.
        """
        self._validate_value_names(raw_values)
        hashed_keys = []
        for template in self._templates:
            if template.placeholders:
                hashed_keys += self.find_by_template(template, raw_values)
        if "ip" in raw_values:
            address_key = get_address_key(self._clients, raw_values["ip"])
            for label in self._key_labels:
                hashed_keys.append(self._hash_key(build_fallback_key(label, address_key)))
        return list(dict.fromkeys(hashed_keys))

    def search_keys(self, query: str) -> KeyMatches:
        """Return the keys for an IP address, a username, an email, a phone number or a key."""
        own_keys = self.find_by_key(query)
        with suppress(ConfigurationError):  # `query` is not an IP address
            return dict.fromkeys(own_keys + self.find_by_values({"ip": query}), "")
        user = users.find_user(query)
        shared_keys: KeyMatches = {}
        for template in self._templates:
            for index, placeholder in enumerate(template.placeholders):
                for value in _get_candidate_values(placeholder, query, user):
                    values = [""] * len(template.placeholders)
                    values[index] = placeholder.normalize_value(value)
                    hashed_keys = self._find_matching_keys(template, values)
                    if is_shared_attribute(placeholder):
                        shared_value = f"{placeholder.source}.{placeholder.name}={value}"
                        shared_keys |= dict.fromkeys(hashed_keys, shared_value)
                    else:
                        own_keys += hashed_keys
        return shared_keys | dict.fromkeys(own_keys, "")

    def _validate_value_names(self, raw_values: Mapping[str, object]) -> None:
        placeholders = [
            placeholder for template in self._templates for placeholder in template.placeholders
        ]
        for name in raw_values.keys() - {"ip", "user", "username"}:
            if not any(placeholder.matches_name(name) for placeholder in placeholders):
                choices = {"ip", "username", *(placeholder.name for placeholder in placeholders)}
                raise ConfigurationError.from_unknown_choice("placeholder", name, choices)

    def _find_matching_keys(self, template: KeyTemplate, values: list[str]) -> list[str]:
        """Return the keys for `values`. If some are "", only the key index can provide them."""
        if all(values):
            hashed_keys = [self._hash_key(key) for key in template.render_stored_keys(values)]
            return list(dict.fromkeys(hashed_keys))
        key_sets = []
        for index, value in enumerate(values):
            if value:
                operation = self._engine.start_operation(SYNC)
                read = find_indexed_keys(self._engine, operation, template.text, index, value)
                key_sets.append(run_sync(read))
        return sorted(set.intersection(*key_sets)) if key_sets else []

    def _hash_key(self, key: str) -> str:
        return normalize_key(key, self._engine.namespace)


def is_hashed_key(text: str, namespace: str) -> bool:
    """Return True if `text` has the form that `normalize_key` returns for `namespace`."""
    prefix = re.escape(get_key_prefix(namespace))
    return bool(re.fullmatch(rf"{prefix}\{{[\w+/]{{2}}\}}[\w+/]{{16}}", text, re.ASCII))


def _get_candidate_values(placeholder: Placeholder, query: str, user: Any) -> set[object]:
    """Return the possible values of `placeholder` for `query`, which names `user` or no user."""
    if placeholder.source == "ip":
        return set()
    if placeholder is USER_PLACEHOLDER:
        return {user.pk if user else query}
    if user is None:
        return {query}
    if placeholder.source == "user":
        with suppress(ConfigurationError):
            request: Any = SimpleNamespace(user=user)
            return {str(users.resolve_attribute(request, "user", placeholder.name))}
    return {query, user.get_username(), getattr(user, user.get_email_field_name(), None)}
