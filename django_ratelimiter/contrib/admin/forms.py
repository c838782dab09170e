"""The forms that create controls."""

import shlex
from collections.abc import Mapping
from typing import Any

from django import forms
from django.utils.translation import gettext_lazy as _

from django_ratelimiter import conf
from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.keys.addresses import NetworkSet, parse_address
from django_ratelimiter.operations.controls import DEFAULT_DURATION
from django_ratelimiter.operations.networks import parse_network
from django_ratelimiter.shortcuts import limiter


class ControlForm(forms.Form):
    duration = forms.CharField(
        label=_("For how long"), initial=DEFAULT_DURATION, help_text=_("Such as 30m, 2h or 7d.")
    )
    note = forms.CharField(label=_("Note"), required=False, help_text=_("Who it is for, and why."))

    def save_control(self) -> Control | None:
        """Create and return the control. If the data is invalid, add the error and return None."""
        if not self.is_valid():
            return None
        try:
            return self._create_control(self.cleaned_data)
        except ConfigurationError as error:
            self.add_error(None, str(error))
            return None

    def _create_control(self, data: Mapping[str, Any]) -> Control:
        raise NotImplementedError


class AddressForm(ControlForm):
    prefix = "address"
    request_ip = ""  # the IP address of the staff user, who must not block it
    field_order = ("kind", "address", "duration", "note", "force")
    kind = forms.ChoiceField(
        label=_("Action"), choices=[("block", _("Block")), ("exempt", _("Exempt from all limits"))]
    )
    address = forms.CharField(
        label=_("Address"), help_text=_("Such as 203.0.113.7, or the network 203.0.113.0/24.")
    )
    force = forms.BooleanField(
        label=_("Force"), required=False, help_text=_("Allow a private or very wide network.")
    )

    def _create_control(self, data: Mapping[str, Any]) -> Control:
        address, duration, note = data["address"], data["duration"], data["note"]
        if data["kind"] == "exempt":
            return limiter.exempt_ip(address, duration, note, force=data["force"])
        network = parse_network(address, conf.get_runtime().clients)
        request_address = parse_address(self.request_ip)
        if request_address is not None and request_address in NetworkSet(str(network)):
            message = _("That would block you too (%(address)s), and you could not lift it here.")
            raise ConfigurationError(message % {"address": self.request_ip})
        return limiter.block_ip(address, duration, note, force=data["force"])


class OverrideForm(ControlForm):
    prefix = "override"
    field_order = ("limit", "rate", "values", "duration", "note")
    limit = forms.ChoiceField(label=_("Limit"))
    rate = forms.CharField(
        label=_("New rate"), help_text=_("Such as 500 or 500/h. The period stays the same.")
    )
    values = forms.CharField(
        label=_("For whom"),
        required=False,
        help_text=_(
            "An address, a username or whatever the limit counts by. If it counts by several "
            "things, name each: username=alice ip=203.0.113.7. Leave it empty for everybody."
        ),
    )

    def _create_control(self, data: Mapping[str, Any]) -> Control:
        client_arguments = _split_client_arguments(data["values"])
        return limiter.override_from_arguments(
            data["limit"], data["rate"], data["duration"], data["note"], client_arguments
        )


def _split_client_arguments(text: str) -> list[str]:
    """Split "name=value" pairs as a shell does. Text without "=" is a single value."""
    if "=" not in text:
        return [text] if text else []
    try:
        return shlex.split(text)
    except ValueError:
        message = _('Write each value as name=value, or name="two words".')
        raise ConfigurationError(message) from None
