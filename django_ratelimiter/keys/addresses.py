"""IP addresses as integers, and sets of networks.

An IPv4 address has bit 128 set, above the bits of IPv6, so that no network matches both versions.
"""

import ipaddress
import re
from collections import defaultdict
from functools import lru_cache
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton

from django_ratelimiter.core.errors import ConfigurationError

_IPV4_FLAG = 1 << 128
_FULL_MASK = (_IPV4_FLAG << 1) - 1
_IPV4_MAPPED_PREFIX = 0xFFFF << 32  # ::ffff:0:0/96
_NAT64_PREFIX = 0x64FF9B << 64  # 64:ff9b::/96, without the 32 bits of the IPv4 address
_ADDRESS_WITH_PORT_OR_ZONE = re.compile(
    r"\[([^%\]]+)(?:%[^\]]*)?\](?::\d+)?"  # [IPv6], with an optional zone and port
    r"|([\d.]+):\d+"  # IPv4:port
    r"|([^%]+)%.*"  # IPv6%zone
)
#: Drop lists start a comment with ";". It is a separator if an address follows on its line.
_COMMENT_PATTERN = re.compile(r"#.*|(?<!\S);(?!.*(?:(?:\.[\d*]+){3}|::|(?::\w+){7})).*")
_IPV4_WITH_NETMASK = re.compile(r"(?<![\w/:.])([\d.]{7,15})[ \t]+(?=255\.)(?!255\.255\.255\.255)")


def parse_address(text: str) -> int | None:
    """Return the IP address in `text`, or None if invalid. Ignore a port, brackets or a zone."""
    text = text.strip()
    try:
        if ":" not in text:
            return _IPV4_FLAG | int.from_bytes(inet_pton(AF_INET, text))
        if match := _ADDRESS_WITH_PORT_OR_ZONE.fullmatch(text):
            return parse_address(match[match.lastindex or 0])
        return _unmap_ipv4(int.from_bytes(inet_pton(AF_INET6, text)))
    except OSError, ValueError:
        return None


def format_address(address: int, ipv6_prefix: int = 128) -> str:
    """Return the canonical text of `address`, or of its IPv6 network if `ipv6_prefix` < 128."""
    if address & _IPV4_FLAG:
        return inet_ntop(AF_INET, (address ^ _IPV4_FLAG).to_bytes(4))
    network_address = address & _build_mask(128 - ipv6_prefix)
    text = inet_ntop(AF_INET6, network_address.to_bytes(16))
    return text if ipv6_prefix == 128 else f"{text}/{ipv6_prefix}"


def get_client_key(address: int, ipv6_prefix: int) -> str:
    """Return the value of `{ip}` for `address`. For NAT64, that is the embedded IPv4 address."""
    if is_nat64(address):
        address = _IPV4_FLAG | (address & 0xFFFFFFFF)
    return format_address(address, ipv6_prefix)


def normalize_mask_separator(text: str) -> str:
    """Join each address to its prefix length or netmask with "/"."""
    return _IPV4_WITH_NETMASK.sub(r"\1/", re.sub(r"\s*/\s*", "/", text))


def is_nat64(address: int) -> bool:
    return address >> 32 == _NAT64_PREFIX


class NetworkSet:
    """A set of IP networks. A membership test costs one hash lookup for each distinct mask."""

    def __init__(self, entries: object) -> None:
        """Parse `entries`: a string of addresses, networks and wildcards, or a list of strings.

        Raises:
            ConfigurationError: An entry is invalid.
        """
        networks_by_mask = defaultdict(set)
        if not isinstance(entries, list | tuple | set | frozenset):
            entries = [entries or ""]
        for entry in entries:
            entry_text = _COMMENT_PATTERN.sub("", str(entry).removeprefix("\ufeff"))
            entry_text = normalize_mask_separator(entry_text)
            for network_text in re.findall(r"[^\s,;\ufeff]+", entry_text):
                address, mask = _parse_network(network_text)
                networks_by_mask[mask].add(address & mask)
        self._networks_by_mask = tuple(networks_by_mask.items())

    def __contains__(self, address: int) -> bool:
        for mask, networks in self._networks_by_mask:  # noqa: SIM110 - twice as fast as any()
            if address & mask in networks:
                return True
        return False

    def has_overlap(self, other: NetworkSet) -> bool:
        """Return True if any IP address is in both this set and `other`."""
        for mask, networks in self._networks_by_mask:
            for other_mask, other_networks in other._networks_by_mask:
                # Two networks overlap if they are equal in the bits that both masks cover.
                common_bits = {network & other_mask for network in networks}
                if not common_bits.isdisjoint(network & mask for network in other_networks):
                    return True
        return False


@lru_cache(maxsize=16_384)
def _parse_network(text: str) -> tuple[int, int]:
    """Return the address and the mask of an IP address, a CIDR network or an IPv4 wildcard."""
    try:
        if "*" in text:
            octets = text.split(".")
            wildcard_address = ipaddress.IPv4Address(".".join(map(_replace_wildcard, octets)))
            host_mask = int.from_bytes(255 if octet == "*" else 0 for octet in octets)
            return _IPV4_FLAG | int(wildcard_address), _FULL_MASK ^ host_mask
        network = ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ConfigurationError(
            f"{text!r} is not an IP address, a CIDR network or an IPv4 wildcard. Use "
            '"203.0.113.7", "198.51.100.0/24", "192.0.*.*" or "2001:db8::/32".'
        ) from None
    address = int(network.network_address)
    mask = _build_mask(network.max_prefixlen - network.prefixlen)
    if network.version == 4:
        return _IPV4_FLAG | address, mask
    return _unmap_ipv4(address), mask


def _replace_wildcard(octet: str) -> str:
    return "0" if octet == "*" else octet


def _build_mask(host_bit_count: int) -> int:
    return _FULL_MASK >> host_bit_count << host_bit_count


def _unmap_ipv4(address: int) -> int:
    """Convert an IPv4-mapped IPv6 `address` to IPv4. Return any other address unchanged."""
    if address >> 32 == 0xFFFF:
        return _IPV4_FLAG | (address ^ _IPV4_MAPPED_PREFIX)
    return address


#: The private, loopback and link-local networks, in which reverse proxies usually run.
PRIVATE_NETWORKS = NetworkSet(
    "10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.168.0.0/16 "
    "::1 fc00::/7 fe80::/10"
)
