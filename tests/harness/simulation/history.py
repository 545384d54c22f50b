"""All that a run has shown to anyone, and the promises that it is held to."""

import collections
import itertools
import re
from dataclasses import dataclass, field

from newsreel.broker.replication.core.takeover import RESET_MARGIN_BYTES
from newsreel.broker.spool.file import SpoolFile
from newsreel.broker.spool.wal import WriteAheadLog
from newsreel.model.epoch import LOST, EpochRecord
from newsreel.model.errors import DamagedDataError
from newsreel.model.gaps import intersect, subtract
from newsreel.model.registers import RESET
from tests.harness.numbering import Numbering

REGISTER = "turn"
_APPEND = re.compile(rb"<([\w.]+-\d+):[a-z\n]*>")
_WHOLE_APPENDS = re.compile(b"(?:%s)+" % _APPEND.pattern)


def epoch_of(file_name):
    return file_name.partition("-")[0]


def era_of(offset):
    """The offset at which the journal last began afresh, at its creation or by `reset-head`."""
    return offset - offset % RESET_MARGIN_BYTES


@dataclass
class Attempt:
    """One append. Its content names it, so the journal's bytes tell what landed where."""

    writer: str
    number: int
    size: int
    offset: int | None = None
    expects: str | None = None
    sets_register: bool = False
    span: tuple[int, int] | None = None
    refused: bool = False
    stamp: tuple[str, int] | None = None

    @property
    def tag(self):
        return f"{self.writer}-{self.number}"

    @property
    def data(self):
        filler = (chr(97 + self.number % 26) + "xy\n") * self.size
        return f"<{self.tag}:{filler[: self.size]}>".encode()


@dataclass
class Proposal:
    """A takeover: the members that it was asked for, and where each witness's appends end."""

    asked: tuple[str, ...]
    ends: dict[str, int] = field(default_factory=dict)


class History:
    def __init__(self, world, journal):
        scheduler = world.scheduler
        self.attempts = {}
        self.record = EpochRecord()
        self.acknowledged_end = 0
        self.stored = []
        self.numbering = Numbering()
        # By the epoch that each would begin.
        self.proposals = {}
        self._scheduler = scheduler
        self._world = world
        self._journal = journal
        self._fail = scheduler.fail
        # By era, the bytes that anyone was shown. Zero stands for one that nobody was.
        self._content = collections.defaultdict(bytearray)
        # The first record of each epoch, in order.
        self._epochs = []
        self._heads = []
        # Pairs of a broker and an epoch: its spool lost bytes, or cannot prove that it did not.
        self._harmed = set()
        self._rebooted = set()
        self._lost_unsynced = set()

    def witness(self, offset, data, source):
        content, at = self._content[era_of(offset)], offset - era_of(offset)
        content.extend(bytes(max(0, at + len(data) - len(content))))
        seen = content[at : at + len(data)]
        if seen != data and any(seen):
            for place, (old, new) in enumerate(zip(seen, data, strict=True)):
                if old and old != new:
                    was, now = bytes(seen[place : place + 24]), data[place : place + 24]
                    detail = f"offset {offset + place} had {was}, and {source} has {now}"
                    self._fail("two contents", detail)
                    break
        content[at : at + len(data)] = data

    def acknowledged(self, attempt, begin, end):
        attempt.span = (begin, end)
        self.acknowledged_end = max(self.acknowledged_end, end)
        self.witness(begin, attempt.data, f"the acknowledgement of {attempt.tag}")

    def head_seen(self, head, acknowledged_before):
        self._heads.append(head)
        # A primary that `reset-head` wrongly gave up for dead cannot know of it.
        if era_of(acknowledged_before) <= head.offset < acknowledged_before:
            self._fail("stale head", f"{head.offset}, with {acknowledged_before} acknowledged")

    def file_stored(self, fragment, data):
        span = (fragment.begin, fragment.end)
        self._scheduler.note("path: upload", f"{self._journal} {span[0]}..{span[1]}")
        self.witness(fragment.begin, data, "the store")
        if not _WHOLE_APPENDS.fullmatch(data):
            self._fail("torn append", f"the file {span} does not hold whole appends")
        if (table := self._world.table) is not None:
            tags = (match[1].decode() for match in _APPEND.finditer(data))
            table.file_stored(self._journal, [self.attempts[tag] for tag in tags])
        if span not in self.stored:
            if clash := intersect(self.stored, span):
                self._fail("files overlap", f"the file {span} shares {clash} with others")
            self.stored.append(span)

    def recorded(self, record):
        old, self.record = self.record, record
        spans = [(span.epoch, *span.members, span.begin, span.end) for span in record.unstored]
        gaps = [(gap.begin, gap.end) for gap in record.gaps]
        self._scheduler.note(
            f"path: {_change(old, record)}",
            f"{self._journal}: epoch {record.id} at {record.start} with {record.members}, "
            f"sync {record.sync}, unstored {spans}, gaps {gaps}",
        )
        for gap in record.gaps[len(old.gaps) :]:
            # Records that outlast earlier ones are numbered anew, after the jump.
            self.numbering.marks = {one for one in self.numbering.marks if one[0] < gap.end}
        if record.id != old.id:
            self._epochs.append(record)
            if record.start < old.start or record.number <= old.number:
                self._fail("epochs go back", f"{record} follows {old}")
            self._check_replicas(record)
            if record.id in self.proposals:
                self._check_tail_is_held(record, self.proposals[record.id])

    def _check_replicas(self, record):
        world = self._world
        stated = world.named(self._journal).spec.replication
        if len(record.members) == 1 and len(world.machines) > 1 and stated != 1:
            self._fail("one copy", f"epoch {record.id} is on {record.members[0]} alone")

    def _check_tail_is_held(self, record, proposal):
        """To record an epoch commits its tail, so each new member must hold it, or the store."""
        end = max(proposal.ends.values(), default=0)
        if not proposal.asked:
            if record.start < end:
                self._fail("tail not held", f"epoch {record.id} is closed before {end}")
            for span in record.unstored[-1:]:
                if span.copy and span.end == end:
                    self._scheduler.note("path: tail copied to the store", f"{span.begin}..{end}")
                    self._check_copy(span)
            return
        for broker in proposal.asked if record.start < end else ():
            if self._has_suffered(broker, record, self._lost_unsynced):
                continue
            disk = self._world.machine(broker).disk.copy()
            WriteAheadLog(disk, self._world.scheduler.env).recover()
            held = [_range_in(disk, name) for name in disk.names() if epoch_of(name) == record.id]
            if lacking := subtract([(record.start, end)], held):
                self._fail("tail not held", f"{broker} lacks {lacking} in epoch {record.id}")

    def _check_copy(self, span):
        notes = self._world.store.notes
        copies = [data for path, data in notes.items() if path.endswith(span.copy.sha1)]
        if copies:
            self.witness(span.begin, copies[0], "the copy of a tail")
        elif subtract([(span.begin, span.end)], self.stored):
            self._fail("tail not held", f"the store has no copy of {span}")

    def spools_on(self, disk):
        return [name for name in disk.names() if epoch_of(name) in self.proposals]

    def harmed(self, broker, epochs):
        self._harmed.update((broker, epoch) for epoch in epochs if epoch in self.proposals)

    def unstored_epochs(self, disk):
        """Those whose spools there have bytes that the store lacks."""
        held = {name: _written_in(disk, name) for name in self.spools_on(disk)}
        return [
            epoch_of(name)
            for name, (begin, end) in held.items()
            if begin < end and (subtract([(begin, end)], self.stored) or not _continued(disk, name))
        ]

    def rebooted(self, broker, unstored_epochs, changed_epochs):
        self._rebooted.update((broker, epoch) for epoch in unstored_epochs)
        self._lost_unsynced.update((broker, epoch) for epoch in changed_epochs)

    def is_synced(self, epoch):
        return any(record.sync for record in self._epochs if record.id == epoch)

    def was_harmed(self, broker, epoch):
        return (broker, epoch) in self._harmed

    def lost_unsynced(self, broker, epoch):
        return (broker, epoch) in self._lost_unsynced

    def removing(self, broker, disk, name):
        """A spool file may go only once the store has all of it that was committed."""
        ids = [record.id for record in self._epochs]
        if epoch_of(name) not in ids:
            return
        begin, end = _range_in(disk, name)
        later = self._epochs[ids.index(epoch_of(name)) + 1 :]
        end = min(end, later[0].start) if later else end
        committed = self._shown(begin, end) if end > begin else []
        if lacking := subtract(committed, self.stored):
            self._fail("spool deleted early", f"{broker} deletes {name}; the store lacks {lacking}")

    def told_to_reset(self, user):
        if not (self._harmed or any(not self.is_synced(epoch) for _, epoch in self._rebooted)):
            self._fail("needless reset", f"{user} is told that spools are lost, and none ever was")

    def check_reset_was_needed(self, epoch):
        """Only harm to all of an epoch's spools may stop a journal until an operator comes."""
        for record, successor in itertools.pairwise(self._epochs):
            if record.id != epoch or era_of(record.start) == era_of(successor.start):
                continue
            if not (record.members and self._all_suffered(record, self._rebooted)):
                self._fail("needless reset", f"a member of epoch {epoch} should have testified")

    def check_at_rest(self, gaps_read):
        """For when all is healed and stored, and a reader has gone through the whole journal."""
        self._check_appends()
        for rule, detail in self.numbering.faults(self._lines_between):
            self._fail(rule, detail)
        for era in self._content:
            self._check_conditions(era)
        given_up = [(gap.begin, gap.end) for gap in self.record.gaps if gap.reason == LOST]
        unstored = subtract([(0, self.record.start)], self.stored)
        if subtract(unstored, gaps_read) or subtract(gaps_read, unstored):
            self._fail("wrong gap", f"a reader met {gaps_read}, and the store lacks {unstored}")
        for era, content in self._content.items():
            for begin, end in subtract(self._shown(era, era + len(content)), self.stored):
                self._check_loss(begin, end, given_up)

    def _lines_between(self, begin, end):
        lost = [(gap.begin, gap.end) for gap in self.record.gaps]
        if intersect(lost, (begin - 1, end)) or subtract([(begin, end)], self.stored):
            return None
        era = era_of(begin)
        return self._content[era].count(b"\n", begin - era, end - era)

    def _check_loss(self, begin, end, given_up):
        self._scheduler.note("path: loss beyond the promise", f"{begin}..{end}")
        ends = [record.start for record in self._epochs[1:]] + [end]
        for record, epoch_end in zip(self._epochs, ends, strict=True):
            held = intersect([(record.start, epoch_end)], (begin, end))
            if held and not (record.members and self._all_suffered(record, self._lost_unsynced)):
                self._fail("committed bytes lost", f"{held}, though a spool of {record.id} lived")
        if silent := subtract([(begin, end)], given_up):
            self._fail("unrecorded loss", f"{silent} is gone, and is no gap of the record")

    def _all_suffered(self, record, without_sync):
        return all(self._has_suffered(member, record, without_sync) for member in record.members)

    def _has_suffered(self, broker, record, without_sync):
        pair = (broker, record.id)
        return pair in self._harmed or (not record.sync and pair in without_sync)

    def _shown(self, begin, end):
        era = era_of(begin)
        runs = re.compile(rb"[^\0]+").finditer(self._content[era], begin - era, end - era)
        return [(era + run.start(), era + run.end()) for run in runs]

    @property
    def was_reset(self):
        return era_of(self.record.start) > 0

    def landed(self, era=0):
        for match in _APPEND.finditer(self._content[era]):
            yield self.attempts[match[1].decode()], era + match.start(), match[0]

    def _check_appends(self):
        places, latest = {}, collections.defaultdict(int)
        for era in sorted(self._content):
            for attempt, begin, data in self.landed(era):
                tag = attempt.tag
                if data != attempt.data:
                    self._fail("torn append", f"{tag} at {begin} is not what was sent")
                elif tag in places:
                    self._fail("duplicate", f"{tag} is at {places[tag]} and at {begin}")
                elif attempt.number < latest[attempt.writer]:
                    self._fail("reordered", f"{tag} at {begin} follows a later append")
                elif attempt.refused:
                    self._fail("refused append landed", f"{tag} is at {begin}")
                places[tag], latest[attempt.writer] = begin, attempt.number

    def _check_conditions(self, era):
        """Replay the registers, as far as the era's bytes are known without a hole."""
        offset, registers = era, {RESET: str(era)} if era else {}
        registers_at = {offset: registers}
        for attempt, begin, data in self.landed(era):
            if begin != offset:
                break
            mismatch = attempt.expects and registers and registers.get(REGISTER) != attempt.expects
            if mismatch or attempt.offset not in (None, begin):
                self._fail("condition ignored", f"{attempt} is at {begin}, after {registers}")
            if attempt.sets_register:
                registers = {REGISTER: attempt.tag}
            offset += len(data)
            registers_at[offset] = registers
        for head in self._heads:
            if era <= head.offset <= offset and registers_at.get(head.offset) != head.registers:
                self._fail("wrong registers", f"{head}, not {registers_at.get(head.offset)}")


def _range_in(disk, name):
    """The whole appends that a spool file holds, by its bytes alone."""
    try:
        file = SpoolFile.load(disk, name)[0]
    except DamagedDataError:
        return 0, 0
    collections.deque(file.scan(), maxlen=0)
    return file.begin, file.end


def _written_in(disk, name):
    """As `_range_in`, with the parts of an unfinished append."""
    try:
        file = SpoolFile.load(disk, name)[0]
    except DamagedDataError:
        return 0, 0
    return file.begin, file.begin + sum(len(record.data) for record in file.scan())


def _continued(disk, name):
    return any(other > name and epoch_of(other) == epoch_of(name) for other in disk.names())


def _change(old, new):
    if new.id == old.id:
        known = {(span.epoch, span.begin) for span in old.unstored}
        if any((span.epoch, span.begin) not in known for span in new.unstored):
            return "salvage"
        return "span given up" if len(new.gaps) > len(old.gaps) else "record amended"
    if era_of(new.start) != era_of(old.start):
        return "reset-head"
    if old.members:
        return "takeover" if new.members else "epoch closed"
    if not new.members:
        return "record amended"
    return "epoch reopened" if new.start else "epoch opened"
