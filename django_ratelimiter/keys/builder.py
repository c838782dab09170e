"""Building keys from explicit values, with the same result as from a request."""

from collections.abc import Mapping

from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.keys.clients import UNKNOWN_ADDRESS, ClientResolver
from django_ratelimiter.keys.templates import KeyTemplate, Placeholder, build_fallback_key


def build_key(
    clients: ClientResolver, template: KeyTemplate, raw_values: Mapping[str, object]
) -> str:
    """Render `template` with `raw_values`. If a value is missing, return the per-IP fallback key.

    Raises:
        ConfigurationError: A name in `raw_values` matches no placeholder, "ip" is invalid, or
            both a placeholder's value and "ip" are missing.
    """
    placeholders = template.placeholders
    names = [placeholder.name for placeholder in placeholders]
    for name in raw_values:
        if name != "ip" and not any(placeholder.matches_name(name) for placeholder in placeholders):
            raise ConfigurationError.from_unknown_choice("placeholder", name, [*names, "ip"])
    values = [
        get_placeholder_value(clients, placeholder, raw_values) for placeholder in placeholders
    ]
    if all(values):
        return template.render_key(values)
    if raw_values.get("ip"):
        return build_fallback_key(template.text, get_address_key(clients, raw_values["ip"]))
    missing_name = names[values.index("")]
    raise ConfigurationError(
        f"The key {template.text!r} needs a value for {missing_name!r}. A request without that "
        'value is counted by IP address: pass "ip" to build its fallback key.'
    )


def get_placeholder_value(
    clients: ClientResolver, placeholder: Placeholder, raw_values: Mapping[str, object]
) -> str:
    """Return the normalized value of `placeholder` in `raw_values`, or "" if it is missing."""
    value = next((raw_values[name] for name in raw_values if placeholder.matches_name(name)), None)
    if placeholder.source == "ip" and value:
        return placeholder.apply_filter(get_address_key(clients, value))
    return placeholder.normalize_value(getattr(value, "pk", value))


def get_address_key(clients: ClientResolver, value: object) -> str:
    """Return the value of `{ip}` for an IP address, or for an IPv6 network of `ipv6_prefix` bits.

    Raises:
        ConfigurationError: `value` is neither of those, nor "unknown".
    """
    address, slash, prefix_length = str(value).strip().partition("/")
    client = clients.resolve_address(address)
    is_invalid_address = client.ip == UNKNOWN_ADDRESS and address != UNKNOWN_ADDRESS
    if is_invalid_address or not client.key.endswith(slash + prefix_length):
        raise ConfigurationError(f"{value!r} is not an IP address.")
    return client.key
