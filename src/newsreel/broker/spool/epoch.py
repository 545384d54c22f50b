"""A member's copy of one epoch of a journal: its replica state, and the files that back it."""

import msgspec

from newsreel.broker.replication.core import records
from newsreel.broker.replication.core.records import Kind, Record
from newsreel.broker.replication.core.replica import Replica
from newsreel.broker.spool.file import MARK_AT, FileHeader, Flag, Mark, SpoolFile
from newsreel.broker.spool.wal import WriteAheadLog
from newsreel.model.epoch import FilePlan, Handover, Testimony
from newsreel.model.times import Times
from newsreel.store.base import Buffer

_MAX_KEPT_BYTES = 32 << 10
_MAX_KEPT_RECORDS = 16


class SyncPoint(msgspec.Struct, frozen=True, gc=False):
    """The state at the moment a sync began, which is all that the sync makes durable."""

    marks: list[tuple[SpoolFile, Mark]]
    index: int
    known: int


class Spool:
    """Methods that write raise OSError. After one has, `recover` gives the spool's true state.

    Nothing may be told to the primary before `acknowledge`. While the spool `is_logged`, that needs
    a point from `begin_sync`, and a sync of the log in between.
    """

    def __init__(self, log: WriteAheadLog, header: FileHeader, replica: Replica) -> None:
        self.journal = header.journal
        self.epoch = header.epoch
        self.number = header.number
        self.sync = header.sync
        self.replica = replica
        self.files: list[SpoolFile] = []
        # Whether it surely has all that it acknowledged.
        self.intact = True
        # Whether it surely has all of that from its watermark on. If not, it may not testify.
        self.knows_end = True
        # Whether it is the only member of a recorded epoch, so that what it holds is committed.
        self.alone = False
        self.acked_index = -1
        self.acked_known = 0
        self._log = log
        self._unacked: list[SpoolFile] = []
        self._marked_as_logged = False
        self._kept: list[Record] = []

    @classmethod
    def create(cls, log: WriteAheadLog, journal: str, start: Handover) -> "Spool":
        header = FileHeader(
            journal,
            start.epoch,
            start.number,
            start.sync,
            log.disk.boot,
            start.append_state,
            log.id,
        )
        spool = cls(log, header, Replica(start.start, start.append_state))
        spool._add_file(header, 0)
        return spool

    @property
    def ranges(self) -> list[tuple[int, int]]:
        return [(file.begin, file.end) for file in self.files]

    @property
    def size(self) -> int:
        return sum(file.end - file.begin for file in self.files)

    def append(self, record: Record, sealed: Buffer) -> None:
        file = self.files[-1]
        position = file.size
        file.append(record, sealed)
        if self.sync or (not record.data and record.begin == file.begin):
            self._log.note(file.name, position, sealed)

    def take_tail(self, data: bytes, plan: FilePlan, tail_end: int, times: bytes = b"") -> None:
        """Add a piece of the handed-over tail. Only the last is sure to end between appends."""
        replica = self.replica
        kind = Kind.WHOLE if replica.written + len(data) == tail_end else Kind.PART
        record = Record(kind, 0, replica.written, data, (), None if replica.plan else plan, times)
        self.append(record, records.encode(record))
        replica.apply(record)

    def follow(self, sealed: Buffer, watermark: int, *, watched: bool = False) -> bool:
        """Take what the primary sent. False if it is refused, which ends the epoch."""
        replica = self.replica
        if sealed:
            record = records.decode(sealed)
            if not replica.accepts(record):
                return False
            if record.kind == Kind.ROLL:
                self.roll()
            else:
                self.append(record, sealed)
            replica.apply(record)
            if watched:
                self.keep_for_tails(record)
        elif replica.fenced:
            return False
        replica.learn(watermark)
        return True

    def keep_for_tails(self, record: Record) -> None:
        """Hold on to a small record until it commits, which spares live readers the disk."""
        if 0 < len(record.data) <= _MAX_KEPT_BYTES and len(self._kept) < _MAX_KEPT_RECORDS:
            self._kept.append(record)

    def take_kept(self, begin: int) -> bytes:
        """The bytes from `begin` to the watermark, if all were kept. Else none."""
        kept, known, pieces = self._kept, self.replica.known, []
        while kept and kept[0].begin < known:
            record = kept.pop(0)
            if record.begin == begin:
                pieces.append(record.data)
                begin += len(record.data)
        return b"".join(pieces) if begin == known else b""

    def roll(self) -> None:
        """Start the next file, just before the replica takes the record that says so."""
        self.files[-1].release_reserve()
        append_state, log = self.replica.append_state.snapshot(), self._log
        header = FileHeader(
            self.journal, self.epoch, self.number, self.sync, log.disk.boot, append_state, log.id
        )
        self._add_file(header, self.replica.index + 1)

    @property
    def is_logged(self) -> bool:
        """Even without sync it is, from a fragment's start until its first bytes are acknowledged.

        So a spool whose bytes are all stored can still prove its end after a power cut.
        """
        return self.sync or self._marked_as_logged or self._is_between_fragments

    @property
    def needs_sync(self) -> bool:
        # A watermark alone is worth a sync only when a finished fragment waits for it.
        replica = self.replica
        uploadable = min(replica.known, replica.fragment_begin)
        due = replica.index > self.acked_index or uploadable > self.acked_known
        return due and not replica.fenced

    @property
    def _known_once_held(self) -> int:
        return self.replica.end if self.alone else self.replica.known

    def point(self) -> SyncPoint:
        """For a spool that is not logged."""
        return self._point(self._known_once_held, 0)

    def begin_sync(self) -> SyncPoint:
        logged = self.sync or self._is_between_fragments
        self._marked_as_logged |= logged
        point = self._point(self._known_once_held, Flag.LOGGED if logged else 0)
        for file, mark in point.marks:
            self._log.note(file.name, MARK_AT, mark.pack())
        return point

    def write_marks(self, point: SyncPoint) -> None:
        if not self.replica.fenced:
            for file, mark in reversed(point.marks):
                file.mark(mark)

    def acknowledge(self, point: SyncPoint) -> None:
        self.write_marks(point)
        for file, _ in point.marks[:-1]:
            file.close()
            self._unacked.remove(file)
        self._marked_as_logged = point.marks[-1][1].flags == Flag.LOGGED
        self.acked_index, self.acked_known = point.index, point.known

    def testify(self) -> Testimony | None:
        testimony = self.replica.fence()
        return testimony if self.knows_end else None

    def file_at(self, offset: int) -> SpoolFile | None:
        return next(
            (file for file in reversed(self.files) if file.begin <= offset < file.end), None
        )

    def times(self, begin: int, end: int) -> Times:
        """Of bytes that it has."""
        files = [file for file in self.files if file.begin < end and begin < file.end]
        times = files[0].times.between(begin, end)
        for file in files[1:]:
            times.extend(file.times.between(file.begin, end))
        return times

    def drop_stored(self, end: int) -> None:
        """Delete the finished files that the store now has, which is all up to `end`."""
        while self.intact and len(self.files) > 1:
            first = self.files[0]
            if not first.finished or first.end > end:
                return
            self._log.disk.remove(first.name)
            self._log.note_removal(first.name)
            del self.files[0]

    def seal(self) -> str:
        """Mark a spool that takes no more as synced, which it must be. Returns the file marked."""
        last = self.files[-1]
        last.mark(Mark(last.size, self.replica.known, Flag.SEALED))
        self.close()
        return last.name

    def close(self) -> None:
        for file in self.files:
            file.close()

    def delete(self, *, keep_evidence: bool = False) -> None:
        self.replica.fenced = True
        self.close()
        disk = self._log.disk
        for file in self.files:
            (disk.set_aside if keep_evidence else disk.remove)(file.name)
            self._log.note_removal(file.name)

    @property
    def _is_between_fragments(self) -> bool:
        return self.replica.written == self.replica.fragment_begin

    def _point(self, known: int, flags: int) -> SyncPoint:
        *finished, last = self._unacked
        marks = [(file, Mark(file.size, known, Flag.CONTINUED)) for file in finished]
        marks.append((last, Mark(last.size, known, flags)))
        return SyncPoint(marks, self.replica.index, known)

    def _add_file(self, header: FileHeader, index: int) -> None:
        name = f"{self.epoch}-{index:016x}.spool"
        file, content = SpoolFile.create(self._log.disk, name, header, index, self.replica.end)
        self._log.note(name, 0, content)
        self.files.append(file)
        self._unacked.append(file)
