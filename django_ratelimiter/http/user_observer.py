"""Finds the user that `authenticate()` returned. Django has no signal for a correct password."""

from contextvars import ContextVar

from django.apps import apps
from django.db.models import Model
from django.db.models.signals import post_init

_MAX_USER_COUNT = 16  # the view may load many more after the check

_current_users = ContextVar[list[Model] | None]("ratelimit_loaded_users", default=None)


def end_observation() -> None:
    """Attribute no later user of this thread or task to an earlier password check."""
    _current_users.set(None)


class UserObserver:
    """Collects the users that this thread or task loads, until `stop` or its next `authenticate()`.

    `authenticate()` sets `backend` on the one that it returns. The receiver is connected only
    meanwhile, so that a project pays nothing for it between logins.
    """

    def __init__(self) -> None:
        self._users: list[Model] = []
        self._models = [model for model in apps.get_models() if hasattr(model, "is_authenticated")]

    def start(self) -> None:
        _current_users.set(self._users)
        for model in self._models:
            post_init.connect(self._record_user, sender=model, weak=True)

    def stop(self) -> Model | None:
        """Return the authenticated user, or None."""
        for model in self._models:
            post_init.disconnect(self._record_user, sender=model)
        user = next((user for user in self._users if "backend" in vars(user)), None)
        self._users.clear()
        return user

    def _record_user(self, instance: Model, **_: object) -> None:
        if _current_users.get() is self._users and len(self._users) < _MAX_USER_COUNT:
            self._users.append(instance)
