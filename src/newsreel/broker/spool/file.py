"""One spool file: the records of one fragment, after a mark that is rewritten in place.

The mark says how much of the file its broker has acknowledged to others. A crash can tear only
what lies beyond it, so a file that is valid for less than its mark has been damaged.
"""

import collections
import contextlib
import enum
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator

import msgspec
from isal.isal_zlib import crc32

from newsreel.broker.replication.core import records
from newsreel.broker.replication.core.records import Kind, Record
from newsreel.broker.spool.disk import Disk, File
from newsreel.model.epoch import AppendSnapshot, FilePlan
from newsreel.model.errors import DamagedDataError
from newsreel.model.formats import SPOOL
from newsreel.model.times import MICROS, Times
from newsreel.store.base import Buffer

# The version follows, and then its complement, so that damage cannot pass for a newer format.
# Every later format must keep these eight bytes, and the suffix of the file's name.
_MAGIC = b"NSPOOL"
# Flags, the file's acknowledged size and the known watermark; then a CRC-32 of those.
_MARK = struct.Struct("<IQQ")
MARK_AT = len(_MAGIC) + 2
_RECORDS_AT = MARK_AT + _MARK.size + 4
_INDEX_EVERY_BYTES = 64 << 10
_MAX_RESERVE_AHEAD_BYTES = 4 << 20
_SCAN_BYTES = 1 << 20
# Enough to repay a call, and little enough to stay in the processor's cache.
_PIECE_BYTES = 256 << 10

# A write to a spool file, as the write-ahead log keeps it: the file's name, a position and bytes.
Write = tuple[str, int, Buffer]
# In place of a position, for a file that was deleted.
REMOVED = -1


class Flag(enum.IntEnum):
    # A later file exists, so a spool that ends with this one has lost it.
    CONTINUED = 1
    # All was synced and nothing written since, so a reboot has taken nothing.
    SEALED = 2
    # The file's records, and any later mark, reach the write-ahead log before they count.
    LOGGED = 4


class FileHeader(msgspec.Struct, frozen=True):
    """A file's first record: whose it is, and the append state at its first offset.

    `log` is the id of the write-ahead log. Version 1 had none, and synced the file itself.
    """

    journal: str
    epoch: str
    number: int
    sync: bool
    boot: str
    append_state: AppendSnapshot = msgspec.field(name="ledger")
    log: bytes = b""


class Mark(msgspec.Struct, frozen=True, gc=False):
    size: int
    known: int
    flags: int = 0

    @property
    def age(self) -> tuple[int, int, int]:
        """Greater for a file's later marks."""
        return self.size, self.known, self.flags & ~Flag.LOGGED

    def pack(self) -> bytes:
        fields = _MARK.pack(self.flags, self.size, self.known)
        checksum: int = crc32(fields)
        return fields + checksum.to_bytes(4, "little")

    @staticmethod
    def unpack(packed: Buffer) -> "Mark | None":
        if len(packed) != _RECORDS_AT - MARK_AT:
            return None
        flags, size, known = _MARK.unpack_from(packed)
        mark = Mark(size, known, flags)
        return mark if mark.pack() == packed else None


_NO_MARK = Mark(0, 0).pack()


class SpoolFile:
    """Holds the journal from `begin` to `end`, in whole appends, within `size` bytes of file."""

    def __init__(self, disk: Disk, name: str, begin: int, size: int) -> None:
        self.name = name
        self.begin = self.end = begin
        self.size = size
        self.plan: FilePlan | None = None
        self.times = Times()
        self._disk = disk
        self._handle: File | None = None
        self._reserved = size
        self._offsets = array("q", [begin])
        self._positions = array("q", [size])
        # Where the last read stopped, which is where a reader at the tail goes on.
        self._cursor = (begin, size)

    @classmethod
    def create(
        cls, disk: Disk, name: str, header: FileHeader, index: int, begin: int
    ) -> tuple["SpoolFile", bytes]:
        """The file, and what was written to it."""
        first = records.seal(Kind.ROLL, index, begin, msgspec.msgpack.encode(header))
        content = _MAGIC + version_bytes(SPOOL.version) + _NO_MARK + first
        file = cls(disk, name, begin, len(content))
        file._handle = disk.open(name)
        try:
            file._handle.write(0, content)
        except OSError:
            file.close()
            disk.remove(name)
            raise
        return file, content

    @classmethod
    def load(cls, disk: Disk, name: str) -> tuple["SpoolFile", FileHeader, int, Mark | None]:
        """An empty view of a file, with its header, first index and mark. `scan` fills it."""
        start = disk.read(name, 0, _RECORDS_AT + records.HEADER.size)
        if len(start) < _RECORDS_AT + records.HEADER.size or not start.startswith(_MAGIC):
            raise DamagedDataError(f"the spool file {name} has no header")
        size = records.sealed_size(start[_RECORDS_AT:])
        first = memoryview(disk.read(name, _RECORDS_AT, size))
        _, index, begin, details, _, _ = records.unseal(first, 0)
        try:
            header = msgspec.msgpack.decode(details, type=FileHeader)
            file = cls(disk, name, begin, _RECORDS_AT + size)
        except (msgspec.DecodeError, OverflowError):
            raise DamagedDataError(f"the spool file {name} has a malformed header") from None
        return file, header, index, Mark.unpack(start[MARK_AT:_RECORDS_AT])

    @property
    def finished(self) -> bool:
        return self._handle is None

    def scan(self) -> Iterator[Record]:
        """The records on disk, up to the first that is not valid."""
        block, at, offset = b"", 0, self.begin
        while True:
            header = block[at : at + records.HEADER.size]
            whole = len(header) == records.HEADER.size
            size = records.sealed_size(header) if whole else records.HEADER.size
            if at + size > len(block):
                block, at = self._disk.read(self.name, self.size, max(size, _SCAN_BYTES)), 0
                if len(block) < size:
                    return
                continue
            try:
                record = records.decode(memoryview(block)[at : at + size])
            except (DamagedDataError, msgspec.DecodeError):
                return
            # A roll is never written here: it is the next file's header.
            if record.begin != offset or record.kind not in (Kind.WHOLE, Kind.PART):
                return
            self._note(record, size)
            at += size
            offset += len(record.data)
            yield record

    def reserve(self, size: int) -> None:
        """Make sure of room for `size` more bytes."""
        needed = self.size + size
        if needed <= self._reserved:
            return
        assert self._handle is not None
        ample = needed + min(self.size, _MAX_RESERVE_AHEAD_BYTES)
        try:
            self._handle.resize(ample)
            self._reserved = ample
        except OSError:
            self._handle.resize(needed)
            self._reserved = needed

    def append(self, record: Record, sealed: Buffer) -> None:
        assert self._handle is not None
        self._handle.write(self.size, sealed)
        self._note(record, len(sealed))

    def mark(self, mark: Mark) -> None:
        if self._handle is None:
            self._handle = self._disk.open(self.name)
        self._handle.write(MARK_AT, mark.pack())

    def release_reserve(self) -> None:
        if self._handle is not None and self._reserved > self.size:
            self._handle.resize(self.size)
            self._reserved = self.size

    def close(self) -> None:
        if self._handle is not None:
            handle, self._handle = self._handle, None
            handle.close()

    def piece_end(self, offset: int, end: int) -> int:
        """A good place to stop reading: between records, so that none is read and checked twice."""
        following = bisect_right(self._offsets, offset + _PIECE_BYTES - 1)
        return min(end, self._offsets[following]) if following < len(self._offsets) else end

    def pieces(self, offset: int, end: int) -> Iterator[Buffer]:
        while offset < end:
            piece = self.read(offset, self.piece_end(offset, end))
            offset += len(piece)
            yield piece

    def read(self, offset: int, end: int) -> Buffer:
        """Exactly these bytes, checked. Safe from another thread."""
        assert self.begin <= offset < end <= self.end
        cursor = self._cursor
        start = cursor[1]
        if cursor[0] != offset:
            start = self._positions[bisect_right(self._offsets, offset) - 1]
        beyond = bisect_right(self._offsets, end - 1)
        stop = self._positions[beyond] if beyond < len(self._offsets) else self.size
        pieces = []
        for begin, data, position in records.data_in(
            self._disk.read(self.name, start, stop - start)
        ):
            reached = begin + len(data)
            if reached > offset:
                pieces.append(data[max(0, offset - begin) : end - begin])
            if reached >= end:
                self._cursor = (reached, start + position)
                return pieces[0] if len(pieces) == 1 else b"".join(pieces)
        raise DamagedDataError(f"the spool file {self.name} is cut short")

    def _note(self, record: Record, size: int) -> None:
        if self.size - self._positions[-1] >= _INDEX_EVERY_BYTES:
            self._positions.append(self.size)
            self._offsets.append(record.begin)
        self.size += size
        if record.plan is not None:
            self.plan = record.plan
        if record.times:
            self.times.extend(Times.unpack(record.times))
        if record.kind == Kind.WHOLE and (end := record.begin + len(record.data)) > self.end:
            if not record.times:
                self.times.add(self.end, self._time_of(record))
            self.end = end

    def _time_of(self, record: Record) -> int:
        """Release 0.1.0 kept only that of a file's first append."""
        if record.decisions and record.decisions[-1].time:
            return record.decisions[-1].time
        return int(self.plan.first_append_time * MICROS) if self.plan else 0


def check_version(disk: Disk, name: str) -> None:
    """Raises NewerFormatError if a later release wrote the file. Damage is for `load` to find."""
    start = disk.read(name, 0, MARK_AT)
    if len(start) == MARK_AT and start == _MAGIC + version_bytes(start[-2]):
        SPOOL.check(start[-2], f"spool/{name} in the data folder")


def version_bytes(version: int) -> bytes:
    return bytes([version, version ^ 0xFF])


def replay(disk: Disk, writes: Iterable[Write], *, rebooted: bool, whole: bool) -> set[str]:
    """Make logged writes again. Returns the names of the files that they concern.

    Unless the log is `whole`, its marks may be stale, and would pass a short file for a sound one.
    """
    by_name = collections.defaultdict(list)
    for name, position, data in writes:
        by_name[name].append((position, data))
    present = set(disk.names())
    for name, its_writes in by_name.items():
        positions = {position for position, _ in its_writes}
        if REMOVED in positions:
            disk.remove(name)
        # Only a power cut loses a file, and only one that was made since the last checkpoint.
        elif name in present or (rebooted and 0 in positions):
            _replay_file(disk, name, its_writes, whole)
    return set(by_name)


def _replay_file(disk: Disk, name: str, writes: list[tuple[int, Buffer]], whole: bool) -> None:
    with contextlib.closing(disk.open(name)) as file:
        # A spool without sync marks its file past what the log knows.
        marks = [disk.read(name, MARK_AT, len(_NO_MARK)), _NO_MARK]
        for position, data in writes:
            if position == MARK_AT:
                marks.append(bytes(data))
            elif position:
                file.write(position, data)
            else:
                # Around the mark, which a crash right here must not set back.
                file.write(0, data[:MARK_AT])
                file.write(_RECORDS_AT, data[_RECORDS_AT:])
        if whole and (len(marks) > 2 or any(position == 0 for position, _ in writes)):
            latest = max(filter(None, map(Mark.unpack, marks)), key=lambda mark: mark.age)
            file.write(MARK_AT, latest.pack())
