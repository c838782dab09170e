"""The system check of the database store."""

from django.core import checks
from django.db import DEFAULT_DB_ALIAS, connections

from django_ratelimiter import conf
from django_ratelimiter.contrib.database.client import SEPARATE_FILE_HINT, list_file_aliases


def check_shared_file(**_: object) -> list[checks.CheckMessage]:
    """Report each alias whose deferred transactions a write of the limiter can make fail."""
    limiter_alias = conf.get_setting("database")
    if not conf.get_setting("enable"):
        return []
    return [
        checks.Warning(
            f"The rate limiter writes to the SQLite file of DATABASES[{alias!r}], so a transaction "
            'there can fail with "database is locked".',
            hint=f'Add "transaction_mode": "IMMEDIATE" to its OPTIONS. Or: {SEPARATE_FILE_HINT}',
            id="django_ratelimiter.W009",
        )
        for alias in list_file_aliases(limiter_alias)
        if (alias == DEFAULT_DB_ALIAS or alias != limiter_alias) and _is_deferred(alias)
    ]


def _is_deferred(alias: str) -> bool:
    mode = connections[alias].settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
    return mode.upper() == "DEFERRED"
