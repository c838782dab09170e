from django.db import models


class Limit(models.Model):
    """A model without a table, for the permissions, the menu entry and the log's content type."""

    class Meta:
        managed = False
        default_permissions = ()
        permissions = (
            ("manage_limits", "Can look up and reset rate limits"),
            ("change_controls", "Can block, exempt and override"),
        )

    def __str__(self) -> str:
        return "Rate limits"
