"""Parsing and validation of the network that a block or an exemption applies to."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_network

from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.keys.addresses import (
    PRIVATE_NETWORKS,
    NetworkSet,
    format_address,
    is_nat64,
    normalize_mask_separator,
    parse_address,
)
from django_ratelimiter.keys.clients import ClientResolver

type Network = IPv4Network | IPv6Network

#: By IP version. A network with a shorter prefix requires `force`.
_MIN_PREFIX_LENGTHS = {4: 8, 6: 32}
_IPV4_MAPPED_PREFIX_LENGTH = 96


def parse_network(address: str, clients: ClientResolver) -> Network:
    """Parse an IP address, a CIDR network or an IPv4 wildcard such as "203.0.113.*".

    An IPv6 address yields its network of `clients.ipv6_prefix` bits.

    Raises:
        ConfigurationError: `address` has none of those forms.
    """
    text = re.sub(r"\s+", "", normalize_mask_separator(str(address)))
    if "/" not in text and (single_address := parse_address(text)) is not None:
        text = format_address(single_address)  # without a port or a zone
    wildcard_count = text.count("*")
    if wildcard_count and text.endswith(".*" * wildcard_count):
        text = f"{text.replace('*', '0')}/{32 - 8 * wildcard_count}"
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        raise ConfigurationError(
            f"{address!r} is not an IP address or a network. "
            'Write "203.0.113.7", "198.51.100.0/24" or "2001:db8::1".'
        ) from None
    first_address = network.network_address
    if isinstance(first_address, IPv6Address):
        if first_address.ipv4_mapped:
            prefix_length = network.prefixlen - _IPV4_MAPPED_PREFIX_LENGTH
            return IPv4Network((first_address.ipv4_mapped, prefix_length))
        if "/" not in text and not is_nat64(int(first_address)):
            return IPv6Network((int(first_address), clients.ipv6_prefix), strict=False)
    return network


def format_network(network: Network) -> str:
    """Return `network` in CIDR notation, or its address if it has only one."""
    return str(network[0] if network.num_addresses == 1 else network)


def validate_network_scope(network: Network, clients: ClientResolver) -> None:
    """Raise `ConfigurationError` if a control on `network` may affect unintended hosts."""
    networks, proxies = NetworkSet(str(network)), clients.trusted_proxies
    min_prefix_length = _MIN_PREFIX_LENGTHS[network.version]
    if isinstance(proxies, NetworkSet) and networks.has_overlap(proxies):
        reason = "contains a trusted proxy"
    elif network.prefixlen < min_prefix_length:
        reason = f"is very wide (larger than a /{min_prefix_length})"
    elif networks.has_overlap(PRIVATE_NETWORKS):
        reason = "is or contains a private IP address, which may belong to one of your servers"
    else:
        return
    raise ConfigurationError(
        f"{format_network(network)} {reason}. To apply the control anyway, use --force "
        "(in the admin, tick Force; in code, force=True)."
    )


def validate_not_exempt(address: str, clients: ClientResolver, controls: Iterable[Control]) -> None:
    """Raise `ConfigurationError` if the allowlist or the exemptions in `controls` cover `address`.

    A network is covered if its first and last addresses are.
    """
    if single_address := parse_address(str(address)):
        boundaries = [single_address]
    else:
        network = parse_network(address, clients)
        boundaries = [parse_address(str(network[index])) or 0 for index in (0, -1)]
    exemptions = NetworkSet([control.target for control in controls if control.kind == "exempt"])
    for networks in clients.allowlist, exemptions:
        if all(boundary in networks for boundary in boundaries):
            raise ConfigurationError(
                f"{address} is whitelisted or exempt, which takes precedence over a block. "
                "Remove it from LIMITER['ip_whitelist'], or lift the exemption."
            )
