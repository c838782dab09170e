"""The tables of the database store. It reaches them through `queries.py`, not the ORM."""

from django.db import models


class Entry(models.Model):
    """A counter, a marker or a sorted set."""

    pk = models.CompositePrimaryKey("hashed_key", "name")
    hashed_key = models.CharField(max_length=500)
    name = models.CharField(max_length=100)
    value = models.BinaryField()
    expires_at_ms = models.BigIntegerField(db_index=True)

    class Meta:
        db_table = "ratelimiter_entry"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.hashed_key} {self.name}"


class Usage(models.Model):
    """The total of one counter in one calendar window."""

    pk = models.CompositePrimaryKey("hashed_key", "counter_name", "end_ms")
    hashed_key = models.CharField(max_length=500)
    counter_name = models.CharField(max_length=100)
    end_ms = models.BigIntegerField(db_index=True)
    start_ms = models.BigIntegerField()
    first_used_at_ms = models.BigIntegerField()
    used = models.BigIntegerField()

    class Meta:
        db_table = "ratelimiter_usage"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.hashed_key} {self.counter_name} {self.end_ms}"
