"""The admin page's view and its template context."""

from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from django_ratelimiter import conf
from django_ratelimiter.contrib.admin import presenters
from django_ratelimiter.contrib.admin.actions import (
    CHANGE_CONTROLS_PERMISSION,
    MANAGE_LIMITS_PERMISSION,
    handle_action,
    has_permission,
)
from django_ratelimiter.contrib.admin.forms import AddressForm, ControlForm, OverrideForm
from django_ratelimiter.contrib.admin.lookup_report import build_lookup_report
from django_ratelimiter.contrib.admin.models import Limit
from django_ratelimiter.core.errors import StoreError
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.keys.addresses import parse_address
from django_ratelimiter.operations import reports
from django_ratelimiter.operations.inventory import LimitInventory
from django_ratelimiter.shortcuts import limiter

if TYPE_CHECKING:
    _BaseModelAdmin = admin.ModelAdmin[Limit]
else:
    _BaseModelAdmin = admin.ModelAdmin

_MAX_LISTED_CONTROLS = 200
_MAX_QUERY_LENGTH = 1000


@admin.register(Limit)
class LimitAdmin(_BaseModelAdmin):
    """Serves one page, in place of the change list, to users who have either permission."""

    def has_view_permission(self, request: HttpRequest, obj: Limit | None = None) -> bool:
        permissions = MANAGE_LIMITS_PERMISSION, CHANGE_CONTROLS_PERMISSION
        return any(has_permission(request, permission) for permission in permissions)

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        return {"view": self.has_view_permission(request)}

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.render_page)  # staff only, CSRF-checked, not cached
        return [path("", view, name="ratelimiter_limit_changelist")]

    def render_page(self, request: HttpRequest) -> HttpResponse:
        """Perform any submitted action, then render the page or redirect to it."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        runtime = conf.get_runtime()
        inventory = LimitInventory(runtime)
        # A lookup uses POST too, so that phone numbers do not appear in access logs.
        query = request.POST.get("q", "").strip()[:_MAX_QUERY_LENGTH]
        forms = _build_forms(request, runtime, inventory, query)
        context = _get_store_context(runtime) | {
            "title": _("Rate limits"),
            "opts": self.opts,
            "query": query,
            "url": request.path,
            "forms": forms,
            "can_reset": has_permission(request, MANAGE_LIMITS_PERMISSION),
            "can_change_controls": has_permission(request, CHANGE_CONTROLS_PERMISSION),
        }
        try:
            is_action_complete = handle_action(request, runtime, inventory, forms.values())
            if is_action_complete and not query:
                return redirect(request.path)
            context |= _get_status_context(runtime, inventory, query)
        except StoreError as error:
            context["store_error"] = str(error)
        request.current_app = self.admin_site.name
        context |= self.admin_site.each_context(request)
        return TemplateResponse(request, "django_ratelimiter/admin.html", context)


def _build_forms(
    request: HttpRequest, runtime: Runtime, inventory: LimitInventory, query: str
) -> dict[str, ControlForm]:
    """Return each form by its prefix. A form is bound if its submit button is in `request.POST`."""
    address_form = AddressForm(request.POST if AddressForm.prefix in request.POST else None)
    address_form.request_ip = runtime.clients.resolve_request(request).ip
    if parse_address(query.partition("/")[0]) is not None:
        address_form.initial["address"] = query

    override_form = OverrideForm(request.POST if OverrideForm.prefix in request.POST else None)
    labels_by_name = {}
    for registration in inventory.registrations:
        limit = registration.limit
        labels_by_name[limit.name] = f"{limit.name} · {presenters.format_limit(runtime, limit)}"
    limit_field: Any = override_form.fields["limit"]
    limit_field.choices = [("", _("Choose one")), *sorted(labels_by_name.items())]
    return {"address": address_form, "override": override_form}


def _get_store_context(runtime: Runtime) -> dict[str, object]:
    """Return the part of the context that is available during an outage."""
    return {
        "is_enabled": runtime.engine.is_enabled,
        "store": runtime.engine.store.name,
        "is_store_shared": runtime.engine.store.is_shared,
        "namespace": runtime.engine.namespace,
        "on_outage": conf.get_setting("on_outage"),
    }


def _get_status_context(
    runtime: Runtime, inventory: LimitInventory, query: str
) -> dict[str, object]:
    """Return the part of the context that is read from the store."""
    controls = limiter.controls()
    watches = [control for control in controls if control.kind == "watch"]
    other_controls = [control for control in controls if control.kind != "watch"]
    listed_controls = other_controls[-_MAX_LISTED_CONTROLS:]
    return {
        "limits": [
            presenters.build_limit_row(runtime, inventory, statistics)
            for statistics in reports.get_limit_statistics(runtime, inventory)
        ],
        "report": build_lookup_report(runtime, inventory, query, controls) if query else None,
        "clients": reports.get_client_statistics(runtime, inventory),
        "watch": reports.describe_control(runtime, watches[0]) if watches else None,
        "controls": [reports.describe_control(runtime, control) for control in listed_controls],
        "omitted_control_count": len(other_controls) - len(listed_controls),
    }
