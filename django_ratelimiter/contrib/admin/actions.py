"""The actions that the admin page's buttons submit, and their entries in the admin log."""

from collections.abc import Iterable
from typing import Any

from django.contrib import messages
from django.contrib.admin.models import ADDITION, DELETION, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_ratelimiter.contrib.admin.forms import ControlForm
from django_ratelimiter.contrib.admin.models import Limit
from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.operations.inventory import LimitInventory
from django_ratelimiter.operations.key_search import is_hashed_key
from django_ratelimiter.operations.lookup import CounterLookup, get_override_warning
from django_ratelimiter.operations.reports import describe_control
from django_ratelimiter.shortcuts import limiter

MANAGE_LIMITS_PERMISSION = "ratelimiter.manage_limits"
CHANGE_CONTROLS_PERMISSION = "ratelimiter.change_controls"
_MAX_OBJECT_REPR_LENGTH = 200


def has_permission(request: Any, permission: str) -> bool:
    return bool(request.user.has_perm(permission))


def handle_action(
    request: HttpRequest, runtime: Runtime, inventory: LimitInventory, forms: Iterable[ControlForm]
) -> bool:
    """Perform the action in `request.POST`. Return False if there is none, or its form is invalid.

    Raises:
        PermissionDenied: The user lacks the permission for that action.
        StoreError: The store failed.
    """
    if "reset" in request.POST:
        _reset_counters(request, runtime, inventory)
        return True
    if "watch" in request.POST:
        _start_watch(request)
        return True
    if "lift" in request.POST:
        _lift_control(request, runtime)
        return True
    for form in forms:
        if form.is_bound:
            return _submit_form(request, runtime, form)
    return False


def _require_permission(request: HttpRequest, permission: str) -> None:
    if not has_permission(request, permission):
        raise PermissionDenied


def _reset_counters(request: HttpRequest, runtime: Runtime, inventory: LimitInventory) -> None:
    """Reset the counters in the "reset" field, a space-separated list of "key|counter name"."""
    _require_permission(request, MANAGE_LIMITS_PERMISSION)
    lookup = CounterLookup(runtime, inventory)
    counters = []
    for counter_id in request.POST["reset"].split():
        hashed_key, _separator, counter_name = counter_id.partition("|")
        if is_hashed_key(hashed_key, runtime.engine.namespace):
            counters += lookup.reset_counters([hashed_key], counter_name)
    if not counters:  # for example, the form was submitted twice
        messages.success(request, _("Cleared. Those counters are empty."))
        return
    # The log entry names only the limits, because a raw key may contain personal data.
    count = len(counters)
    limit_names = ", ".join(dict.fromkeys(counter.limit_name for counter in counters))
    usages = ", ".join(counter.format_usage() for counter in counters)
    change_message = f"Reset {count} counter(s) of: {limit_names}. Used: {usages}."
    _create_log_entry(request, f"Counters of {limit_names}", DELETION, change_message)
    message = ngettext("Cleared %(count)d counter.", "Cleared %(count)d counters.", count)
    messages.success(request, message % {"count": count})


def _start_watch(request: HttpRequest) -> None:
    try:
        limiter.watch()
    except ConfigurationError as error:
        messages.error(request, str(error))
    else:
        _create_log_entry(request, "Watch of all clients", ADDITION, "Watched for ten minutes.")


def _lift_control(request: HttpRequest, runtime: Runtime) -> None:
    _require_permission(request, CHANGE_CONTROLS_PERMISSION)
    if control := limiter.lift(request.POST["lift"]):
        _report_control_change(request, runtime, control, DELETION)


def _submit_form(request: HttpRequest, runtime: Runtime, form: ControlForm) -> bool:
    """Create the control of the bound `form`. Return False if `form` is invalid."""
    _require_permission(request, CHANGE_CONTROLS_PERMISSION)
    control = form.save_control()
    if control is None:
        return False
    _report_control_change(request, runtime, control, ADDITION)
    if warning := get_override_warning(runtime, control):
        messages.warning(request, warning)
    return True


def _report_control_change(
    request: HttpRequest, runtime: Runtime, control: Control, action_flag: int
) -> None:
    """Add a log entry and a success message. `action_flag` is `ADDITION` or `DELETION`."""
    description = describe_control(runtime, control)
    label = f"{description.kind}: {description.target}"
    change_message = f"{label}, with {description.time_left} to run. {description.note}".strip()
    _create_log_entry(request, label, action_flag, change_message)
    if action_flag == DELETION:
        message = _("Lifted %(what)s.")
    else:
        message = _("Added %(what)s, for %(time)s.")
    messages.success(request, message % {"what": label, "time": description.time_left})


def _create_log_entry(
    request: Any, object_repr: str, action_flag: int, change_message: str
) -> None:
    LogEntry.objects.create(
        user=request.user,
        content_type=ContentType.objects.get_for_model(Limit),
        object_repr=object_repr[:_MAX_OBJECT_REPR_LENGTH],
        action_flag=action_flag,
        change_message=change_message,
    )
