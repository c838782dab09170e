"""`manage.py ratelimit`: shows statistics and counters, resets counters, and manages controls."""

import json
from argparse import ArgumentTypeError, RawDescriptionHelpFormatter
from collections.abc import Collection, Sequence
from contextlib import suppress
from shlex import quote
from time import perf_counter
from types import SimpleNamespace
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser

from django_ratelimiter import conf
from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.errors import ConfigurationError, StoreError
from django_ratelimiter.core.validators import parse_choice
from django_ratelimiter.engine.pacing import sleep_on_clock
from django_ratelimiter.engine.reset_log import ALL_COUNTERS
from django_ratelimiter.engine.statistics import WATCH_DURATION_MS
from django_ratelimiter.executors import SYNC, run_sync
from django_ratelimiter.management import output
from django_ratelimiter.management.client_arguments import (
    CLIENT_HELP,
    find_client_keys,
    find_ip_address,
)
from django_ratelimiter.operations import reports
from django_ratelimiter.operations.controls import DEFAULT_DURATION
from django_ratelimiter.operations.health_check import check_store_health
from django_ratelimiter.operations.history import read_history
from django_ratelimiter.operations.inventory import LimitInventory, list_limits
from django_ratelimiter.operations.key_search import KeySearch
from django_ratelimiter.operations.lookup import CounterLookup, get_override_warning
from django_ratelimiter.operations.networks import format_network, parse_network
from django_ratelimiter.operations.overrides import (
    find_limits_by_name,
    hash_client_key,
    parse_client_values,
)
from django_ratelimiter.shortcuts import limiter


class _ActionHelp(NamedTuple):
    arguments: str
    summary: str


#: `Command.handle_<action>` implements each action.
_ACTIONS = {
    "top": _ActionHelp("[--once]", "show request counts by limit and by client"),
    "status": _ActionHelp("CLIENT", "show a client's counters and controls"),
    "reset": _ActionHelp(
        "CLIENT [--limit NAME]", "clear a client's counters; a quota only by name"
    ),
    "history": _ActionHelp("LIMIT CLIENT", "show a client's usage of a quota in each window"),
    "block": _ActionHelp("ADDRESS [--for 1d]", "reject an IP address or a network with 403"),
    "exempt": _ActionHelp("ADDRESS [--for 1d]", "exempt an IP address or a network from limits"),
    "override": _ActionHelp("LIMIT RATE [CLIENT] [--for 1d]", "change a limit's rate"),
    "controls": _ActionHelp("", "list the blocks, exemptions and overrides"),
    "lift": _ActionHelp("ID_OR_ADDRESS", "delete a block, an exemption or an override"),
    "rules": _ActionHelp("", "list the declared limits"),
    "ping": _ActionHelp("", "run a health check on the store"),
}
_NO_COUNTERS_MESSAGE = "No counter was found for that client."
_DISABLED_MESSAGE = "LIMITER['enable'] is False, so there are no counters or controls."
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_MAX_TOP_LIMITS = 15
_TOP_INTERVAL_SECONDS = 1
#: A process needs one sync interval to fetch a new watch, and another to report its clients.
_WATCH_STARTUP_SECONDS = 2.5


class Command(BaseCommand):
    help = "Show rate limit statistics, reset counters, and block, exempt or override."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        # No subparsers: Django's own options, such as --settings, could not follow them.
        parser.formatter_class = RawDescriptionHelpFormatter
        lines = [self.help, ""]
        for action, action_help in _ACTIONS.items():
            usage = f"{action} {action_help.arguments}"
            lines.append(f"  {usage:<41}{action_help.summary}")
        parser.description = "\n".join([*lines, "", "CLIENT is one of:", CLIENT_HELP])
        parser.add_argument("action", type=_parse_action, help="one of the above")
        parser.add_argument("target", nargs="*", help="the arguments of the action")
        parser.add_argument("--all", action="store_true", help="reset the whole namespace")
        parser.add_argument("--limit", default="", help="reset only this limit, even a quota")
        parser.add_argument("--noinput", "--no-input", action="store_false", dest="interactive")
        parser.add_argument(
            "--json", action="store_true", help="print JSON, except for reset and ping"
        )
        parser.add_argument("--once", action="store_true", help="for top: print once, and exit")
        parser.add_argument("--for", default=DEFAULT_DURATION, dest="duration", help="default: 1d")
        parser.add_argument("--note", default="", help="the reason for a control")
        parser.add_argument("--force", action="store_true", help="allow a wide or private network")

    def handle(self, *args: object, action: str, **options: object) -> None:
        self._options = SimpleNamespace(**options)
        if self._options.limit and (action != "reset" or self._options.all):
            raise CommandError("--limit applies only to 'reset CLIENT'.")
        try:
            self._runtime = conf.get_runtime()
            if action not in ("rules", "history"):
                self._require_shared_store()
            getattr(self, f"handle_{action}")()
        except StoreError as error:
            raise CommandError(f"The store is not working. {error}") from error
        except ImproperlyConfigured as error:
            raise CommandError(error) from error

    def handle_status(self) -> None:
        inventory = LimitInventory(self._runtime)
        key_matches = find_client_keys(KeySearch(self._runtime, inventory), self._options.target)
        counters = CounterLookup(self._runtime, inventory).read_counters(key_matches)
        if self._options.json:
            self._print_json([output.serialize_counter(counter) for counter in counters])
            return
        rows = [output.format_counter_row(counter) for counter in counters]
        self._print_table(rows, _NO_COUNTERS_MESSAGE)
        self._print_client_controls(key_matches)

    def handle_reset(self) -> None:
        if bool(self._options.target) == self._options.all:
            raise CommandError(f"Pass either --all or a CLIENT, which is one of:\n{CLIENT_HELP}")
        if self._options.all:
            self._reset_namespace()
        else:
            self._reset_client()

    def handle_history(self) -> None:
        if len(self._options.target) < 2:
            raise _build_usage_error("history")
        runtime, (limit_name, *client_arguments) = self._runtime, self._options.target
        if not runtime.engine.is_enabled:
            raise CommandError(_DISABLED_MESSAGE)
        limits = find_limits_by_name(runtime, limit_name)
        values = parse_client_values(limits[0], client_arguments)
        hashed_key = hash_client_key(runtime, limits, values)
        periods = run_sync(read_history(SYNC, runtime.engine, limits[0], hashed_key))
        rows = [output.serialize_usage_period(period) for period in periods]
        if self._options.json:
            self._print_json(rows)
        else:
            self._print_table(rows, "No usage is recorded for that client.")

    def handle_rules(self) -> None:
        default_algorithm = self._runtime.engine.default_algorithm
        rows = [
            output.serialize_registration(registration, default_algorithm)
            for registration in list_limits(self._runtime)
        ]
        if self._options.json:
            self._print_json(rows)
        else:
            self._print_table(rows, "No limit is declared.")

    def handle_ping(self) -> None:
        started_at = perf_counter()
        check_store_health(self._runtime.engine)
        elapsed_ms = (perf_counter() - started_at) * 1000
        self._print_success(f"The store is up. The check took {elapsed_ms:.0f} ms.")

    def handle_block(self) -> None:
        options, address = self._options, self._get_single_argument("block")
        control = limiter.block_ip(address, options.duration, options.note, force=options.force)
        self._print_created_control(control)

    def handle_exempt(self) -> None:
        options, address = self._options, self._get_single_argument("exempt")
        control = limiter.exempt_ip(address, options.duration, options.note, force=options.force)
        self._print_created_control(control)

    def handle_override(self) -> None:
        options = self._options
        if len(options.target) < 2:
            raise _build_usage_error("override")
        limit_name, rate, *client_arguments = options.target
        control = limiter.override_from_arguments(
            limit_name, rate, options.duration, options.note, client_arguments
        )
        self._print_created_control(control)
        if warning := get_override_warning(self._runtime, control):
            self.stderr.write(warning, self.style.WARNING)

    def handle_lift(self) -> None:
        identifier = self._get_single_argument("lift").strip().lower()
        with suppress(ConfigurationError):  # it is a control's id or a limit's name
            identifier = format_network(parse_network(identifier, self._runtime.clients))
        matches = [
            control
            for control in limiter.controls()
            if identifier in (control.id, control.target.lower())
        ]
        if len(matches) > 1:
            choices = " or ".join(f"{control.id} ({control.kind})" for control in matches)
            raise CommandError(f"{identifier} has several controls. Lift {choices}.")
        lifted_control = limiter.lift(matches[0]) if matches else None
        if lifted_control is None:
            raise CommandError(
                f"No active control has the id or IP address {identifier!r}. "
                "'manage.py ratelimit controls' lists them."
            )
        if self._options.json:
            self._print_json(output.serialize_control(lifted_control))
        else:
            target = output.escape_control_characters(reports.format_control_target(lifted_control))
            self._print_success(f"Lifted the {lifted_control.kind}: {target}")

    def handle_controls(self) -> None:
        controls = limiter.controls()
        if self._options.json:
            self._print_json([output.serialize_control(control) for control in controls])
        else:
            self._print_controls(controls)

    def handle_top(self) -> None:
        inventory = LimitInventory(self._runtime)
        was_watching = self._renew_watch()
        if self._options.once:
            self._sleep_seconds(0 if was_watching else _WATCH_STARTUP_SECONDS)
            self._print_statistics(inventory)
            return
        with suppress(KeyboardInterrupt):
            while True:
                if self.stdout.isatty() and not self._options.json:
                    self.stdout.write(_CLEAR_SCREEN, ending="")
                try:
                    self._renew_watch()
                    self._print_statistics(inventory)
                except StoreError as error:
                    self.stderr.write(f"The store is not working. Retrying. {error}")
                self._sleep_seconds(_TOP_INTERVAL_SECONDS)

    def _require_shared_store(self) -> None:
        """Raise `CommandError` if this process cannot access the counters of the servers."""
        engine = self._runtime.engine
        if not engine.is_enabled:
            raise CommandError(_DISABLED_MESSAGE)
        if not engine.store.is_shared:
            raise CommandError(
                "The counters are in each server process's own memory, which this command cannot "
                "access. Use Redis, the database store or a file cache; or restart the server to "
                "reset them."
            )

    def _get_single_argument(self, action: str) -> str:
        if len(self._options.target) != 1:
            raise _build_usage_error(action)
        return str(self._options.target[0])

    def _reset_client(self) -> None:
        """Reset the client's own counters. List its quotas, and what other users may share."""
        inventory = LimitInventory(self._runtime)
        lookup = CounterLookup(self._runtime, inventory)
        key_matches = find_client_keys(KeySearch(self._runtime, inventory), self._options.target)
        own_keys = [key for key, shared_value in key_matches.items() if not shared_value]
        shared_keys = [key for key, shared_value in key_matches.items() if shared_value]

        limit_name = self._options.limit and lookup.resolve_limit_name(
            key_matches, self._options.limit
        )
        cleared_counters, kept_quotas = lookup.reset_client(own_keys, limit_name)
        if cleared_counters:
            self._print_table([output.format_counter_row(counter) for counter in cleared_counters])
            noun = "counter" if len(cleared_counters) == 1 else "counters"
            self._print_success(f"Cleared {len(cleared_counters)} {noun}.")
        self._print_client_controls(key_matches)

        for quota in kept_quotas:
            name = output.escape_control_characters(quota.limit_name)
            self.stdout.write(f"Kept the quota {name}, with {quota.format_usage()} used.")
            self.stdout.write(f"To clear it, add: --limit {quote(name)}")
        shared_counters = lookup.read_counters(shared_keys)
        shared_values = {key_matches[counter.hashed_key] for counter in shared_counters}
        for value in map(output.escape_control_characters, sorted(shared_values)):
            self.stdout.write(f"Skipped the counters of {value}, which other users may share.")
            self.stdout.write(f"To clear them: manage.py ratelimit reset {quote(value)}")
        if any(counter.is_quota for counter in shared_counters):
            self.stdout.write("For a quota, add --limit and its name.")
        if not cleared_counters and (shared_counters or kept_quotas):
            raise CommandError("Nothing was cleared.")
        if not cleared_counters:
            raise CommandError(
                f"{_NO_COUNTERS_MESSAGE} 'manage.py ratelimit rules' lists the key templates."
            )

    def _reset_namespace(self) -> None:
        engine = self._runtime.engine
        if self._options.interactive:
            _confirm_reset(engine.namespace)
        run_sync(engine.store.clear_namespace(engine.start_operation(SYNC), engine.namespace))
        run_sync(engine.announce_resets(engine.start_operation(SYNC), [ALL_COUNTERS]))
        self._print_success(f"Cleared the namespace {engine.namespace!r}.")

    def _renew_watch(self) -> bool:
        """Start a watch unless one has half of its duration left. Return True if one was active."""
        watches = [control for control in limiter.controls() if control.kind == "watch"]
        expires_at_ms = max((watch.expires_at_ms for watch in watches), default=0)
        now_ms = self._runtime.engine.start_operation(SYNC).now_ms
        if expires_at_ms - now_ms < WATCH_DURATION_MS // 2:
            limiter.watch()
        return bool(watches)

    def _sleep_seconds(self, seconds: float) -> None:
        run_sync(sleep_on_clock(SYNC, self._runtime.engine.clock, seconds))

    def _print_statistics(self, inventory: LimitInventory) -> None:
        limit_rows = [
            output.serialize_limit_statistics(statistics)
            for statistics in reports.get_limit_statistics(self._runtime, inventory)
            if any(statistics.allowed_counts) or any(statistics.rejected_counts)
        ]
        client_rows = [
            output.serialize_client_statistics(statistics)
            for statistics in reports.get_client_statistics(self._runtime, inventory)
        ]
        if self._options.json:  # one line for each refresh
            self.stdout.write(json.dumps({"limits": limit_rows, "clients": client_rows}))
        else:
            empty_message = "No limit has had a request in the last hour."
            self._print_table(limit_rows[:_MAX_TOP_LIMITS], empty_message)
            self.stdout.write("\nClients in the last ten minutes, while watched:")
            self._print_table(client_rows, "None yet.")
        self.stdout.flush()

    def _print_client_controls(self, hashed_keys: Collection[str]) -> None:
        """Print the controls of the client, which apply even if it has no counters."""
        ip_address = find_ip_address(self._options.target)
        controls = reports.filter_controls(limiter.controls(), ip_address, hashed_keys)
        if controls:
            self.stdout.write("\nThese controls apply to that client until expired or lifted:")
            self._print_controls(controls)
        elif self._runtime.clients.resolve_address(ip_address).is_blocked:
            self.stdout.write(f"\n{ip_address} is blocked by LIMITER['ip_blacklist'].")

    def _print_created_control(self, control: Control) -> None:
        if self._options.json:
            self._print_json(output.serialize_control(control))
            return
        self._print_controls([control])
        lift_command = f"manage.py ratelimit lift {control.id}"
        self._print_success(f"It takes effect within two seconds. To end it: {lift_command}")

    def _print_controls(self, controls: Sequence[Control]) -> None:
        descriptions = [reports.describe_control(self._runtime, control) for control in controls]
        rows = [output.format_control_row(description) for description in descriptions]
        self._print_table(rows, "No control is active.")

    def _print_table(self, rows: Sequence[output.Row], empty_message: str = "") -> None:
        for line in output.format_table(rows) if rows else [empty_message]:
            self.stdout.write(line)

    def _print_json(self, data: object) -> None:
        self.stdout.write(json.dumps(data, indent=2))

    def _print_success(self, message: str) -> None:
        self.stdout.write(message, self.style.SUCCESS)


def _parse_action(text: str) -> str:
    if text.strip().lower() in ("unblock", "unban"):
        raise ArgumentTypeError("Use 'lift ADDRESS' to end a block, or 'reset CLIENT' for limits.")
    try:
        return parse_choice(text, "action", _ACTIONS)
    except ConfigurationError as error:
        raise ArgumentTypeError(error) from None


def _confirm_reset(namespace: str) -> None:
    """Prompt on stdin. Raise `CommandError` unless the reply is "y" or "yes"."""
    try:
        reply = input(f"Clear every counter and ban in the namespace {namespace!r}? Type 'yes': ")
    except EOFError:
        raise CommandError(
            "Cannot read the confirmation: stdin is at EOF. Pass --noinput to skip it."
        ) from None
    if reply.strip().lower() not in ("y", "yes"):
        raise CommandError("Cancelled. Nothing was cleared.")


def _build_usage_error(action: str) -> CommandError:
    return CommandError(f"Usage: manage.py ratelimit {action} {_ACTIONS[action].arguments}")
