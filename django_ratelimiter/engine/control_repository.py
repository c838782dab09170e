"""The controls in the store. Their keys have no TTL, so no `volatile-*` policy evicts them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from secrets import randbelow
from typing import NamedTuple

from django_ratelimiter.core.controls import (
    MAX_CONTROLS,
    Control,
    deserialize_control,
    serialize_control,
)
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.keys import get_shared_state_prefix
from django_ratelimiter.executors import Operation
from django_ratelimiter.stores.base import BaseStore
from django_ratelimiter.stores.sorted_sets import SortedSet, SortedSetUpdate


class _Snapshot(NamedTuple):
    #: The version, and the last member of each set, which reveals that the set was evicted.
    fingerprint: Sequence[SortedSet]
    controls: Mapping[str, Control]  # by id, including expired ones
    members_by_id: Mapping[str, Sequence[str]]  # concurrent writes can leave several
    legacy_members: SortedSet


class ControlRepository:
    """Reads and writes the controls. A fingerprint avoids fetching unchanged ones."""

    def __init__(self, store: BaseStore, namespace: str, max_controls: int = MAX_CONTROLS) -> None:
        self._store, self._max_controls = store, max_controls
        prefix = get_shared_state_prefix(namespace)
        self.controls_key, self.version_key = f"{prefix}controls:2", f"{prefix}version:2"
        # Release 2.0.0 stored the controls here. It would delete such a set if it had no TTL.
        self._legacy_key = f"{prefix}controls"
        self._fingerprint_reads = [
            SortedSetUpdate(key, max_size=1)
            for key in (self.version_key, self.controls_key, self._legacy_key)
        ]
        self._snapshot = _Snapshot([{}, {}, {}], {}, {}, {})

    @property
    def controls(self) -> Mapping[str, Control]:
        """The last fetched controls, by id. A change replaces the whole mapping."""
        return self._snapshot.controls

    def get_active_controls(self, now_ms: int) -> list[Control]:
        """Return the last fetched controls that have not expired."""
        return [control for control in self.controls.values() if control.expires_at_ms > now_ms]

    async def fetch_controls(
        self, operation: Operation, other_reads: Sequence[SortedSetUpdate] = ()
    ) -> list[SortedSet]:
        """Fetch the controls if they changed. Return the results of `other_reads`."""
        size = len(self._fingerprint_reads)
        reads = [*self._fingerprint_reads, *other_reads]
        results = await self._store.update_sorted_sets(operation, reads)
        fingerprint = results[:size]
        while fingerprint != (snapshot := self._snapshot).fingerprint:
            reads = [SortedSetUpdate(self.controls_key), SortedSetUpdate(self._legacy_key)]
            members, legacy_members, *fingerprint = await self._store.update_sorted_sets(
                operation.restart_timeout(), reads + self._fingerprint_reads
            )
            new_snapshot = _build_snapshot(fingerprint, members, legacy_members)
            if self._snapshot is snapshot:  # otherwise another thread's may be the newer one
                self._snapshot = new_snapshot
        return results[size:]

    async def save_control(self, operation: Operation, control: Control) -> None:
        """Store `control` in place of any with its id. An expired control only deletes that one."""
        if not self._store.supports_sorted_sets:
            raise ConfigurationError(
                f"{self._store.name} is an AtomicStore, which does not support controls. "
                "Use RedisStore."
            )
        await self.fetch_controls(operation)
        snapshot, member = self._snapshot, serialize_control(control)
        self._require_capacity(control, operation.now_ms)
        deletions = dict.fromkeys(snapshot.members_by_id.get(control.id, ()), 0)
        expirations = deletions | {member: control.expires_at_ms}
        fingerprint, is_only_change = await self._write_members(operation, snapshot, expirations)
        if is_only_change and self._snapshot is snapshot:
            controls = {**snapshot.controls, control.id: control}
            members_by_id = {**snapshot.members_by_id, control.id: [member]}
            self._snapshot = _Snapshot(fingerprint, controls, members_by_id, {})
        else:
            await self.fetch_controls(operation.restart_timeout())

    async def clean_up(self, operation: Operation) -> None:
        """Migrate legacy controls. Delete expired ones, so that no IP address stays behind."""
        snapshot = self._snapshot
        version, last_member, _ = snapshot.fingerprint
        active_controls = {
            control_id: control
            for control_id, control in snapshot.controls.items()
            if control.expires_at_ms > operation.now_ms
        }
        if snapshot.legacy_members:
            await self._write_members(operation, snapshot, {})
        elif len(active_controls) < len(snapshot.controls):
            await self._delete_expired(operation, self.controls_key)
            if self._snapshot is snapshot:
                members_by_id = {id_: snapshot.members_by_id[id_] for id_ in active_controls}
                self._snapshot = _Snapshot(snapshot.fingerprint, active_controls, members_by_id, {})
        elif version and not last_member:
            await self._delete_expired(operation, self.version_key)

    def needs_clean_up(self) -> bool:
        """Return True if there are legacy controls, or a version without any control."""
        version, last_member, last_legacy_member = self._snapshot.fingerprint
        return bool(last_legacy_member or (version and not last_member))

    async def _delete_expired(self, operation: Operation, key: str) -> None:
        update = SortedSetUpdate(key, 2 * self._max_controls, expirations={"": 0})
        await self._store.update_sorted_sets(operation, [update])

    async def _write_members(
        self, operation: Operation, snapshot: _Snapshot, expirations: SortedSet
    ) -> tuple[list[SortedSet], bool]:
        """Atomically set `expirations`, move any legacy members, and change the version.

        Return the new fingerprint, and True if there was no other change since `snapshot`.
        """
        max_size, legacy_members = 2 * self._max_controls, snapshot.legacy_members
        step = 1 + randbelow(2**20)  # random, so that a version differs even after a flush
        updates = [
            *self._fingerprint_reads,
            SortedSetUpdate(self.controls_key, max_size, 0, {}, legacy_members | expirations),
            SortedSetUpdate(self.version_key, 1, increments={"": step}),
        ]
        if legacy_members:
            deletions = dict.fromkeys(legacy_members, 0)
            updates.append(SortedSetUpdate(self._legacy_key, max_size, 1, {}, deletions))
        results = await self._store.update_sorted_sets(
            operation.restart_timeout(), updates + self._fingerprint_reads
        )
        size = len(self._fingerprint_reads)
        return results[-size:], results[:size] == snapshot.fingerprint and not results[-1]

    def _require_capacity(self, control: Control, now_ms: int) -> None:
        if control.id in self.controls or len(self.controls) < self._max_controls:
            return
        if len(self.get_active_controls(now_ms)) >= self._max_controls:
            raise ConfigurationError(
                f"There are {self._max_controls:,} controls already. Lift some, or block networks."
            )


def _build_snapshot(
    fingerprint: Sequence[SortedSet], members: SortedSet, legacy_members: SortedSet
) -> _Snapshot:
    """Of several members with one id, the one that expires last applies."""
    controls, members_by_id = {}, defaultdict(list)
    all_members = legacy_members | members
    for member in sorted(all_members, key=all_members.__getitem__):
        control_id, controls[control_id] = deserialize_control(member, all_members[member])
        members_by_id[control_id].append(member)
    return _Snapshot(fingerprint, controls, dict(members_by_id), legacy_members)
