"""A consumer process's part in its application: it runs the shards that fall to it."""

import asyncio
import collections
import contextlib
import logging
import time
from pathlib import Path

from newsreel.client.journals import JournalClient
from newsreel.cluster.allocator import Allocator, Want
from newsreel.cluster.keyspace.base import Keyspace
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.membership import Member, Membership
from newsreel.consumer.coordination import records
from newsreel.consumer.coordination.catalog import no_shard
from newsreel.consumer.coordination.default_shards import DefaultShards
from newsreel.consumer.coordination.first_start import fix_start
from newsreel.consumer.coordination.keys import application_keys
from newsreel.consumer.coordination.records import ReplicaRecord, Role
from newsreel.consumer.coordination.registration import register
from newsreel.consumer.coordination.reports import Reports
from newsreel.consumer.coordination.roles import Duty, choose_stand_in, duty
from newsreel.consumer.definition import Definition
from newsreel.consumer.runtime.clock import Clock
from newsreel.consumer.runtime.context import ProcessContext
from newsreel.consumer.runtime.directory import Directory
from newsreel.consumer.runtime.failures import BackOff
from newsreel.consumer.runtime.local_shard import STOP_SECONDS, LocalShard
from newsreel.consumer.runtime.tenure import Tenure
from newsreel.consumer.spec import ShardSpec, log_name
from newsreel.model.errors import UnavailableError

log = logging.getLogger(__name__)

LOCATE_SECONDS = 10.0
# A standby that failed as primary is not handed the shard again for so long.
_PROBATION_SECONDS = 30.0


class Host:
    """`keys` are those of all applications. `folder` is scratch space for this process alone."""

    def __init__(
        self,
        definition: Definition,
        client: JournalClient,
        keys: Keyspace,
        me: Member,
        folder: Path,
        lease_seconds: float,
        clock: Clock,
    ) -> None:
        self.definition = definition
        self.name = definition.name
        self.client = client
        self.keys = keys
        self.own_keys = application_keys(keys, self.name)
        self.mirror = mirror = Mirror(self.own_keys)
        self.membership = Membership(mirror, records.ROLE, me, lease_seconds)
        self.allocator = Allocator(mirror, self.membership, self._wanted)
        self.specs = mirror.key_range(records.SPECS, ShardSpec)
        self.local_shards: dict[str, LocalShard] = {}
        self._me = me.id
        self._loop = asyncio.get_running_loop()
        self._reports = Reports(mirror, self.membership, self.local_shards)
        self.defaults = DefaultShards(definition, client, mirror, self.membership)
        directory = Directory(client, dict(definition.cls.outputs), definition.cls.dead_letters)
        tenure = Tenure(self.own_keys, self.membership.key)
        self._process = ProcessContext(
            definition, me.id, client, self.own_keys, directory, folder, self._loop, tenure, clock
        )
        self._retries = mirror.key_range(records.RETRIES, records.Retry)
        self._rewinds = mirror.key_range(records.REWINDS, records.Rewind)
        self.back_offs: dict[str, BackOff] = collections.defaultdict(BackOff)
        self._alarms: dict[str, asyncio.TimerHandle] = {}
        self._stale: set[str] = set()
        self._changed = asyncio.Event()
        self._active = False
        self._leaving = False
        self.specs.on_change(self._on_spec)
        self._retries.on_change(self._on_retry)
        self._rewinds.on_change(self._on_rewind)
        self.membership.members.on_change(self._on_member)
        self.allocator.assignments.on_change(self._review)
        self._reports.on_change(self._review)

    async def join(self) -> None:
        """The mirror must be running."""
        await self.mirror.ready()
        await register(self.keys, self.definition)
        await fix_start(self.definition, self.client, self.own_keys)
        await self._process.directory.make_outputs()
        entry = await self.own_keys.get(self.membership.key)
        # We hold our folder's lock, so its last user is dead and its claims can go at once.
        if entry and records.decode(entry, Member).folder == self.membership.member.folder:
            await self.own_keys.revoke(entry.lease)
        await self.membership.join()

    async def run(self) -> None:
        self._active = True
        self._on_member(self._me)
        async with asyncio.TaskGroup() as tasks:
            for part in (self.membership, self.allocator, self._reports, self.defaults):
                tasks.create_task(part.run())
            tasks.create_task(self._process.directory.run())

    async def drain(self, seconds: float) -> None:
        """Hand each shard over once its successor has caught up, or stop it after `seconds`."""
        with contextlib.suppress(TimeoutError, UnavailableError):
            async with asyncio.timeout(seconds):
                await self.membership.drain()
                while any(map(self._awaits_successor, self.local_shards.values())):
                    await self._changed.wait()
        self._leaving = True
        self._on_member(self._me)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS + 1):
                while self.local_shards:
                    await self._changed.wait()
        await self._reports.finish()
        await self.membership.leave()

    async def locate(self, id: str) -> LocalShard | Member:
        """The shard's primary, here or elsewhere. If it has none, this waits a while for one."""
        if id not in self.specs:
            await self.mirror.catch_up()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LOCATE_SECONDS):
                while (found := self._primary_of(id)) is None:
                    await self._changed.wait()
                return found
        raise UnavailableError(f"the shard {id!r} has no primary yet. See `newsreel shards list`.")

    def retry(self, id: str, restart: bool = False) -> None:
        if id in self.back_offs:
            self.back_offs[id].hurry()
        local = self.local_shards.get(id)
        if local and restart:
            local.stop()
        elif local:
            local.wake()
        self._review(id)

    async def until_deposed(self, id: str, member: Member) -> None:
        """Wait until that process no longer has the shard's claim."""
        while self._reports.holder(id) == member.id:
            await self._changed.wait()

    def _primary_of(self, id: str) -> LocalShard | Member | None:
        if error := self.specs.unreadable.get(id):
            raise UnavailableError(f"the shard {id!r} cannot run here: {error}")
        if id not in self.specs:
            raise no_shard(id, self.specs)
        if self.specs[id].value.disable:
            raise UnavailableError(f"the shard {id!r} is disabled. Enable it in its spec.")
        holder, reports = self._reports.holder(id), self._reports.of(id)
        local = self.local_shards.get(id)
        if holder in (None, self._me):
            if local and local.role is Role.PRIMARY and not (local.stopping or local.ended):
                return local
        elif holder in reports and reports[holder].role is Role.PRIMARY:
            return self.membership.members[holder].value
        if reports and all(report.role is Role.FAILED for report in reports.values()):
            for failure in filter(None, (report.failure for report in reports.values())):
                raise UnavailableError(f"the shard {id!r} has failed: {failure}")
        return None

    def _wanted(self) -> dict[str, Want]:
        usual = self.definition.record.hot_standbys
        return {
            id: Want(1 + (usual if spec.hot_standbys is None else spec.hot_standbys))
            for id, row in self.specs.items()
            if not (spec := row.value).disable
        }

    def _awaits_successor(self, local: LocalShard) -> bool:
        reports = self._reports.of(local.id)
        return local.leads and any(
            member not in reports or not reports[member].gives_way for member in self._staying()
        )

    def _staying(self) -> list[str]:
        return [id for id, row in self.membership.members.items() if not row.value.draining]

    def _on_spec(self, id: str) -> None:
        self.allocator.wake()
        self.retry(id)

    def _on_retry(self, id: str) -> None:
        if id in self._retries:
            self.retry(id, self._retries[id].value.restart)

    def _on_rewind(self, id: str) -> None:
        """A primary looks for one as it starts, once it has fenced the state."""
        if (row := self._rewinds.get(id)) is None:
            return
        local = self.local_shards.get(id)
        if local is None or local.committed.checkpoint.rewind != row.value.id:
            self.back_offs[id].failure = None
            self.retry(id, restart=local is not None and local.leads)

    def _on_member(self, _: str) -> None:
        for id in {*self.specs, *self.local_shards}:
            self._review(id)
        self._review("")

    def _review(self, id: str) -> None:
        if not self._stale:
            self._loop.call_soon(self._settle_all)
        self._stale.add(id)

    def _settle_all(self) -> None:
        stale, self._stale = self._stale, set()
        for id in stale if self._active else ():
            self._settle(id)
        self._changed.set()
        self._changed.clear()

    def _duty(self, id: str, local: LocalShard | None) -> Duty:
        row, assignment = self.specs.get(id), self.allocator.assignments.get(id)
        if row is None or row.value.disable or self._leaving:
            return Duty.NONE
        members, reports = self.membership.members, self._reports.of(id)
        ready = [
            member
            for member, report in reports.items()
            if report == ReplicaRecord(Role.STANDBY) and not members[member].value.draining
        ]
        assigned = [m for m in assignment.value.members if m in members] if assignment else []
        leading = local is not None and local.leads and not local.stopping
        stand_in = None
        if giving_way := [member for member, report in reports.items() if report.gives_way]:
            stand_in = choose_stand_in(id, assigned, giving_way, self._staying())
        return duty(self._me, assigned, self._reports.holder(id), ready, leading, stand_in)

    def _settle(self, id: str) -> None:
        """Bring what runs here, and what the keyspace is told of it, a step nearer to the duty."""
        local = self.local_shards.get(id)
        if local is not None and local.ended:
            self._reports.note_progress(self.local_shards.pop(id))
            local = None
        wanted = self._duty(id, local)
        if wanted is Duty.NONE and local is None:
            self.back_offs.pop(id, None)
            self._reports.set(id, None, claim=False)
            return
        back_off = self.back_offs[id]
        if local is None and back_off.seconds_left:
            self._review_in(id, back_off.seconds_left)
            report = ReplicaRecord(Role.FAILED, back_off.failure, back_off.is_stuck)
            self._reports.set(id, report, claim=False)
            return
        lead = wanted is Duty.LEAD and self._reports.holder(id) == self._me
        if local is None and (lead or wanted is Duty.STAND_BY):
            spec, review = self.specs[id].value, lambda: self._review(id)
            local = self.local_shards[id] = LocalShard(
                self._process, spec, back_off, review, lead=lead
            )
        elif local is not None and not local.stopping:
            self._steer(local, wanted, lead, back_off)
        role = local.role if local else Role.RECOVERING
        claim = local.leads if local and local.stopping else wanted is Duty.LEAD
        self._reports.set(id, ReplicaRecord(role, back_off.failure), claim=claim)

    def _steer(self, local: LocalShard, wanted: Duty, lead: bool, back_off: BackOff) -> None:
        if wanted is Duty.NONE or (local.leads and wanted is not Duty.LEAD):
            local.stop()
            return
        if (spec := self.specs[local.id].value) != local.spec:
            if log_name(spec, self.name) == log_name(local.spec, self.name):
                local.update(spec)
            else:
                local.stop()
        if lead and not local.leads:
            local.lead()
        if local.role is Role.STANDBY and back_off.failure:
            left = back_off.until + _PROBATION_SECONDS - time.monotonic()
            if left > 0:
                self._review_in(local.id, left)
            else:
                back_off.failure = None

    def _review_in(self, id: str, seconds: float) -> None:
        def ring() -> None:
            del self._alarms[id]
            self._review(id)

        if id in self._alarms:
            self._alarms[id].cancel()
        # The loop's timers may ring up to a millisecond early.
        self._alarms[id] = self._loop.call_later(seconds + 0.002, ring)
