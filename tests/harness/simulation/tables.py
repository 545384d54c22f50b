"""A table over a run's journals: its changes, its record's history, and its promises."""

import collections

from msgspec.structs import replace

from newsreel.client.journals import change_table
from newsreel.cluster.keyspace.base import Put
from newsreel.model import envelope
from newsreel.model.spec import JournalSpec
from newsreel.model.table import TableRecord, tables_named
from newsreel.model.table_changes import Alteration, from_specs
from newsreel.wire.messages import ChangeTable
from tests.harness.simulation.users import User

NAME = "table"
_KEY = f"tables/{NAME}"
_ID = "7ab1e"
_LABELS = {"table": NAME}


class Table:
    """The last of several journals begins outside it, so that it can grow."""

    def __init__(self, world, specs):
        self.record = None
        self._world = world
        self._fail = world.scheduler.fail
        self._owner = User(world, world.journals[0], "owner", timeout=5)
        self._columns = 0
        # For each journal, the table's id, the version and the offset of each of its cuts.
        self._cuts = collections.defaultdict(list)
        # Journals that were outside it at some time, when their primaries go by no record.
        self._joined, self._left = set(), set()
        # The journal and end of what each reader was given, and the stamp that it had stated.
        self._reads = []
        members = [
            replace(one, labels=_LABELS, schema={"id": "int"}) for one in specs[:-1] or specs
        ]
        record = from_specs(NAME, members, _ID)
        puts = [Put(f"journals/{spec.name}", envelope.encode(spec)) for spec in members]
        world.keyspace.watchers.append(self._on_update)
        for spec in members:
            world.named(spec.name).spec = spec
        world.keyspace.transact({}, [Put(_KEY, envelope.encode(record)), *puts])
        for spec in specs[len(members) :]:
            self._joined.add(spec.name)
            world.named(spec.name).apply(spec)
        self.first_stamp = record.stamp

    def change(self):
        steps = [self._grow] * 3 + [self._cut] * 3 + [self._add, self._rename]
        rare = self._world.scheduler.chance(0.03)
        self._owner.attempt(self._pause if rare else self._world.random.choice(steps))

    async def resume(self):
        await self._world.wait_for("the table to resume", self._is_running)

    def _is_running(self):
        return not (self.record and self.record.paused)

    async def _grow(self):
        journal = self._world.journals[-1]
        if tables_named(journal.spec):
            await self._cut()
        else:
            await self._owner.client.apply(replace(journal.spec, labels=_LABELS))

    async def _cut(self):
        await self._ask("cut")

    async def _pause(self):
        """And never resume, as an owner that dies."""
        await self._ask("pause")

    async def _add(self):
        self._columns += 1
        await self._ask(Alteration(add={f"c{self._columns}": "int"}))

    async def _rename(self):
        self._columns += 1
        if self.record is not None and self.record.schema:
            await self._ask(Alteration(rename={[*self.record.schema][-1]: f"c{self._columns}"}))

    async def _ask(self, step):
        if self.record is not None:
            await change_table(self._owner.client, ChangeTable(0, NAME, step, self.record.stamp))

    def _on_update(self, update):
        self._left.update(key.removeprefix("journals/") for key in update.deleted)
        for entry in update.changed:
            if entry.key == _KEY:
                self._recorded(envelope.decode(entry.value, TableRecord))
            elif entry.key.startswith("journals/"):
                spec = envelope.decode(entry.value, JournalSpec)
                self._world.named(spec.name).spec = spec
        if _KEY in update.deleted:
            self.record = None

    def _recorded(self, record):
        old, self.record, note = self.record, record, self._world.scheduler.note
        if old is None or old.id != record.id:
            return
        if record.version <= old.version:
            self._fail("versions go back", f"{record} follows {old}")
        if len(record.partitions) > len(old.partitions):
            note("path: table grew", f"to {record.partitions}")
        if old.paused and not record.paused:
            note("path: table cut" if old.next_cut else "path: table resumed", f"{record.cuts}")
        if old.next_cut and not record.next_cut:
            # A cut that would repeat the last one is not kept.
            offsets = record.cuts[-1].offsets if record.cuts else {}
            for name in old.next_cut.offsets:
                self._cuts[name].append((record.id, old.next_cut.version, offsets.get(name, 0)))

    def read(self, journal, end, stamp):
        self._reads.append((journal, end, stamp))

    def file_stored(self, journal, attempts):
        if journal in self._joined | self._left:
            return
        names = (path.rpartition("/")[2] for path in self._world.store.notes if "/tables/" in path)
        noted = [name.removesuffix(".json").split("-") for name in names]
        for id, version in (attempt.stamp for attempt in attempts):
            if not any(one == id and int(later) >= version for one, later in noted):
                self._fail("file before note", f"{journal} has rows of {version}; noted: {noted}")

    def check_at_rest(self):
        for journal in self._world.journals:
            # A primary that `reset-head` gave up for dead cannot know of it.
            if journal.name not in self._left and not journal.history.was_reset:
                landed = [one for one in journal.history.landed() if one[0].stamp[0] == _ID]
                self._check_cuts(journal.name, landed, journal.history.record.start)
                self._check_reads(journal.name, landed)

    def _check_cuts(self, name, landed, head):
        for id, version, offset in self._cuts[name]:
            if offset > head:
                self._fail("cut inexact", f"{name} ends at {head}, before its cut at {offset}")
            for attempt, begin, data in landed if id == _ID else ():
                where = f"{attempt.tag} of {attempt.stamp} is at {begin}; cut {version} at {offset}"
                if attempt.stamp[1] < version and begin + len(data) > offset:
                    self._fail("outdated append past a cut", where)
                if attempt.stamp[1] >= version and begin < offset and name not in self._joined:
                    self._fail("cut inexact", where)

    def _check_reads(self, name, landed):
        ends = {stamp: end for journal, end, stamp in sorted(self._reads) if journal == name}
        for (id, version), end in ends.items() if name not in self._joined else ():
            for attempt, begin, _ in landed:
                if begin < end and attempt.stamp[0] == id and attempt.stamp[1] > version:
                    detail = f"a reader of version {version} got {attempt.tag} of {attempt.stamp}"
                    self._fail("read of a later version", detail)
