"""`ProjectLimiter`: the public `limiter`, which adds the controls to the direct calls."""

from collections.abc import Sequence
from operator import attrgetter

from django_ratelimiter.core.controls import Control
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.rates import Seconds, parse_duration
from django_ratelimiter.engine.statistics import WATCH_DURATION_MS
from django_ratelimiter.executors import SYNC, Executor, Operation, make_sync_and_async, run_sync
from django_ratelimiter.http.runtime import Runtime
from django_ratelimiter.keys.clients import Client, ClientInfo
from django_ratelimiter.limiters import Limiter
from django_ratelimiter.operations.networks import (
    format_network,
    parse_network,
    validate_network_scope,
    validate_not_exempt,
)
from django_ratelimiter.operations.overrides import (
    build_override,
    find_limits_by_name,
    parse_client_values,
    subtract_override,
)

DEFAULT_DURATION = "1d"
_MAX_NOTE_LENGTH = 200


class ProjectLimiter(Limiter):
    """The limiter that `settings.LIMITER` configures.

    Every process applies a new or lifted control within two seconds. The outage policy does not
    cover the methods for controls: they raise `StoreError` if the store fails.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.engine = runtime.engine
        self._reporter, self._thresholds = runtime.reporter, runtime.thresholds

    async def _is_ip_whitelisted(self, executor: Executor, client: Client) -> bool:
        """Return True if `client` is in `LIMITER["ip_whitelist"]` or has an exemption.

        Args:
            client: An IP address, a request or an ASGI scope.
        """
        return (await self._resolve_client(executor, client)).is_exempt

    async def _is_ip_blocked(self, executor: Executor, client: Client) -> bool:
        """Return True if `client` is in `LIMITER["ip_blacklist"]` or has a block.

        Args:
            client: An IP address, a request or an ASGI scope.
        """
        return self.engine.is_enabled and (await self._resolve_client(executor, client)).is_blocked

    async def _block_ip(
        self,
        executor: Executor,
        address: str,
        duration: str | Seconds = DEFAULT_DURATION,
        note: str = "",
        *,
        force: bool = False,
    ) -> Control:
        """Reject the requests from `address` with status 403.

        Args:
            address: An IP address or a network. An IPv6 address selects its `ipv6_prefix` network.
            duration: A duration such as "2h", seconds or a timedelta.
            note: Up to 200 characters, which are listed with the control.
            force: Accept a private network, one that contains a trusted proxy, or one that is
                larger than a /8 (in IPv6, a /32).

        Returns:
            The control, which `lift` accepts. It replaces any block of the same network.

        Raises:
            ImproperlyConfigured: An argument is invalid, `address` is whitelisted or exempt, or
                the store cannot hold another control.
            StoreError: The store failed.
        """
        clients = self.runtime.clients
        network = parse_network(address, clients)
        operation = await self._fetch_controls(executor)
        active_controls = self.engine.control_repository.get_active_controls(operation.now_ms)
        validate_not_exempt(address, clients, active_controls)
        if not force:
            validate_network_scope(network, clients)
        control = Control("block", format_network(network), expires_at_ms=0, note=note)
        return await self._add_control(executor, control, duration)

    async def _exempt_ip(
        self,
        executor: Executor,
        address: str,
        duration: str | Seconds = DEFAULT_DURATION,
        note: str = "",
        *,
        force: bool = False,
    ) -> Control:
        """Treat `address` as whitelisted. The arguments are those of `block_ip`.

        Returns:
            The control, which `lift` accepts. It replaces any exemption of the same network.

        Raises:
            ImproperlyConfigured: An argument is invalid, or the store cannot hold another control.
            StoreError: The store failed.
        """
        network = parse_network(address, self.runtime.clients)
        if not force:
            validate_network_scope(network, self.runtime.clients)
        control = Control("exempt", format_network(network), expires_at_ms=0, note=note)
        return await self._add_control(executor, control, duration)

    async def _override(
        self,
        executor: Executor,
        name: str,
        rate: str | int,
        /,
        duration: str | Seconds = DEFAULT_DURATION,
        note: str = "",
        **values: object,
    ) -> Control:
        """Change the rate of a declared limit, for one key or for all. Its counts are preserved.

        Args:
            name: The name of the limit, as `manage.py ratelimit rules` lists it.
            rate: Such as "600/m" or "600/m; 5 at once", with periods that the limit has. A number
                is enough for a limit that has only one.
            duration: A duration such as "2h", seconds or a timedelta.
            note: Up to 200 characters, which are listed with the control.
            **values: The value of each placeholder of one key, such as `user=7`; or `key`, if a
                function builds the key. Without them, the override applies to all keys.

        Returns:
            The control, which `lift` accepts. It replaces the same numbers in other overrides
            of that limit and key.

        Raises:
            ImproperlyConfigured: An argument is invalid, or the store cannot hold another control.
            StoreError: The store failed.
        """
        limits = find_limits_by_name(self.runtime, name)
        control = build_override(self.runtime, limits, str(rate), note, values)
        return await self._add_control(executor, control, duration)

    def override_from_arguments(
        self, name: str, rate: str, duration: str, note: str, client_arguments: Sequence[str]
    ) -> Control:
        """Do what `override` does, with the text that the command or the admin form received.

        Args:
            client_arguments: "name=value" for each placeholder, or the value of the only one. A
                username is resolved to its primary key.
        """
        limits = find_limits_by_name(self.runtime, name)
        values = parse_client_values(limits[0], client_arguments)
        if not note:
            # Only the key's hash is stored, so the note identifies the client. It omits the values
            # of other placeholders, which may be secrets.
            note = " ".join(
                f"{field}={values[field]}" for field in ("user", "ip") if field in values
            )
        control = build_override(self.runtime, limits, rate, note, values)
        return run_sync(self._add_control(SYNC, control, duration))

    async def _watch(self, executor: Executor) -> Control:
        """Make every process record its most active clients for ten minutes.

        Returns:
            The control, which `lift` accepts. It replaces any active watch.

        Raises:
            ImproperlyConfigured: The store cannot hold another control.
            StoreError: The store failed.
        """
        control = Control("watch", target="", expires_at_ms=0)
        return await self._add_control(executor, control, WATCH_DURATION_MS / 1000)

    async def _controls(self, executor: Executor) -> list[Control]:
        """Return the active controls, in order of expiry.

        Raises:
            StoreError: The store failed.
        """
        operation = await self._fetch_controls(executor)
        self.engine.controls.apply_controls(operation.now_ms)
        active_controls = self.engine.control_repository.get_active_controls(operation.now_ms)
        return sorted(active_controls, key=attrgetter("expires_at_ms"))

    async def _lift(self, executor: Executor, control: Control | str) -> Control | None:
        """Delete a control before it expires.

        Args:
            control: A control, or its id.

        Returns:
            The deleted control, or None if no active control has that id.

        Raises:
            StoreError: The store failed.
        """
        control_id = control.id if isinstance(control, Control) else control.strip().lower()
        operation = await self._fetch_controls(executor)
        stored_control = self.engine.control_repository.controls.get(control_id)
        if stored_control is None or stored_control.expires_at_ms <= operation.now_ms:
            return None
        await self._save_control(operation, stored_control._replace(expires_at_ms=0))
        return stored_control

    is_ip_whitelisted, ais_ip_whitelisted = make_sync_and_async(_is_ip_whitelisted)
    is_ip_blocked, ais_ip_blocked = make_sync_and_async(_is_ip_blocked)
    block_ip, ablock_ip = make_sync_and_async(_block_ip)
    exempt_ip, aexempt_ip = make_sync_and_async(_exempt_ip)
    override, aoverride = make_sync_and_async(_override)
    watch, awatch = make_sync_and_async(_watch)
    controls, acontrols = make_sync_and_async(_controls)
    lift, alift = make_sync_and_async(_lift)

    async def _resolve_client(self, executor: Executor, client: Client) -> ClientInfo:
        operation = self.engine.start_operation(executor)
        if operation.now_ms not in self.engine.fresh_range_ms:
            await self.engine.refresh_controls(operation)
        return self.runtime.clients.resolve_client(client)

    async def _fetch_controls(self, executor: Executor) -> Operation:
        """Update the repository from the store. Return the operation for the next step."""
        operation = self.engine.start_operation(executor)
        await self.engine.control_repository.fetch_controls(operation)
        return operation.restart_timeout()

    async def _add_control(
        self, executor: Executor, control: Control, duration: str | Seconds
    ) -> Control:
        """Save and return `control`, with its note normalized and its expiry after `duration`."""
        note = " ".join(str(control.note).split())
        if len(note) > _MAX_NOTE_LENGTH:
            raise ConfigurationError(
                f"The note must have at most {_MAX_NOTE_LENGTH} characters, but has {len(note)}."
            )
        operation = self.engine.start_operation(executor)
        expires_at_ms = operation.now_ms + parse_duration(duration)
        control = control._replace(expires_at_ms=expires_at_ms, note=note)
        await self._save_control(operation, control)
        if control.kind == "override":
            await self._trim_overrides(operation, control)
        return control

    async def _trim_overrides(self, operation: Operation, new_override: Control) -> None:
        """Remove the numbers that `new_override` replaces from the other overrides."""
        for previous in self.engine.control_repository.get_active_controls(operation.now_ms):
            remainder = subtract_override(previous, new_override)
            if remainder == previous or previous.id == new_override.id:
                continue
            if remainder:
                await self._save_control(operation.restart_timeout(), remainder)
            await self._save_control(
                operation.restart_timeout(), previous._replace(expires_at_ms=0)
            )

    async def _save_control(self, operation: Operation, control: Control) -> None:
        await self.engine.control_repository.save_control(operation, control)
        self.engine.controls.apply_controls(operation.now_ms)
        self.engine.fresh_range_ms = range(0)  # `control` may expire within the current range
