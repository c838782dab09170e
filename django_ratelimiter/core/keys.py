"""The names under which keys are stored.

A name is `<namespace>:<format version>:{<shard>}<member>`. Shard and member are the first 2 and
the next 16 base64 characters (108 bits) of the key's SHA-256. The braces make the shard a Redis
Cluster hash tag. In the default namespace a name is 30 bytes, the maximum that Redis fits in a
32-byte allocation.
"""

import re
from binascii import b2a_base64
from functools import lru_cache
from hashlib import sha256
from string import ascii_letters, digits
from unicodedata import normalize
from urllib.parse import quote

FORMAT_VERSION = 1
MEMBER_LENGTH = 16
BASE64_ALPHABET = ascii_letters + digits + "+/"
#: Routes a key to the database, beside another store. No namespace can have a "|" in its prefix.
DATABASE_KEY_PREFIX = "database|"
_MAX_CACHED_KEY_LENGTH = 200

# NFKC takes quadratic time on a run of combining marks. No language needs more than 30 in a row.
_MAX_NORMALIZED_LENGTH = 4096
_LONG_COMBINING_SEQUENCE = re.compile(r"(?:[^\w\s!-~]|[\uff9e\uff9f]){31}")


def normalize_key(raw: str, namespace: str = "limiter") -> str:
    """Return the cache-safe name under which the key `raw` is stored in `namespace`."""
    if len(raw) > _MAX_CACHED_KEY_LENGTH:
        return build_stored_name(raw, namespace)
    return _get_stored_name(raw, namespace)


def build_stored_name(key: str, namespace: str) -> str:
    """Return `normalize_key(key, namespace)`, for a caller that caches the result itself."""
    digest = hash_text(key)
    return f"{get_key_prefix(namespace)}{{{digest[:2]}}}{digest[2:18]}"


_get_stored_name = lru_cache(maxsize=16_384)(build_stored_name)


def hash_text(text: str) -> str:
    """Return the SHA-256 digest of `text` in base64, with a trailing newline."""
    return b2a_base64(sha256(text.encode("utf-8", "surrogatepass")).digest()).decode()


@lru_cache
def get_key_prefix(namespace: str) -> str:
    """Return the prefix of the names in `namespace`. It has no glob character, brace or space."""
    return f"{quote(namespace, safe=':')}:{FORMAT_VERSION}:"


def get_shared_state_prefix(namespace: str) -> str:
    """Return the prefix of the controls and the statistics, which `reset --all` does not match.

    They share a hash tag, so that one call reaches all of them.
    """
    return f"{get_key_prefix(namespace)}board:{{bb}}"


def normalize_text(text: str) -> str:
    """Return `text` stripped and case-folded, and in NFKC form if `can_normalize` allows."""
    text = text.strip()
    if not text.isascii() and can_normalize(text):
        text = normalize("NFKC", text).strip()
    return text.casefold()


def can_normalize(text: str) -> bool:
    """Return True if the cost of NFKC normalization of `text` is bounded."""
    return text.isascii() or (
        len(text) <= _MAX_NORMALIZED_LENGTH and not _LONG_COMBINING_SEQUENCE.search(text)
    )


def get_key_variants(key: str) -> list[str]:
    """Return `key`, then the distinct keys that a template's default filter could make of it.

    The variants normalize the whole key, each colon-separated part, and the text after the prefix.
    """
    parts = key.split(":")
    prefix, colon, value = key.partition(":")
    normalized_keys = [
        normalize_text(key),
        ":".join(map(normalize_text, parts)),
        prefix + colon + normalize_text(value),
    ]
    return list(dict.fromkeys([key, *normalized_keys]))


def get_hashed_key(key: str) -> str:
    """Return the result of `normalize_key` from a key that may be routed to the database."""
    return key.removeprefix(DATABASE_KEY_PREFIX)


def get_shard_prefix(key: str) -> str:
    """Return the stored name `key` up to and including its hash tag."""
    return key[: key.index("}") + 1]


def get_extension_key(key: str) -> str:
    """Return the Redis hash name for the sliding, calendar and concurrency counters of `key`.

    Version 1.0.0 cannot parse these counters, and never reads this hash.
    """
    return key + "+"


def get_leases_key(key: str, counter_name: str) -> str:
    """Return the name of the sorted set that has the leases of one counter of `key`."""
    return f"{key}+{counter_name}"


def get_adjustment_ids_key(key: str) -> str:
    """Return the name under which the shard of `key` remembers the ids of recent adjustments."""
    return get_shard_prefix(key) + ":adjustments"
