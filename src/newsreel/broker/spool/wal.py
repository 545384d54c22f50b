"""The write-ahead log: one sequence of writes to all spool files, so that one sync serves them.

It has two halves. While one takes writes, a checkpoint syncs the spool files that the other
speaks of, and empties it. Replaying a write twice, or out of order, does no harm.
"""

import logging
import struct
from collections.abc import Iterable
from hashlib import blake2b
from itertools import chain
from pathlib import Path

import msgspec
from isal.isal_zlib import crc32

from newsreel.broker.spool.disk import Disk, File
from newsreel.broker.spool.file import REMOVED, Write, replay, version_bytes
from newsreel.model.environment import SYSTEM, Environment
from newsreel.model.formats import WRITE_AHEAD_LOG
from newsreel.store.base import Buffer

log = logging.getLogger(__name__)

NAMES = ("0.wal", "1.wal")
HALF_BYTES = 32 << 20
# Past this, writes are not kept in memory for the log: their own files are synced instead.
MAX_PENDING_BYTES = 64 << 20

# As in a spool file, the version and its complement follow.
_MAGIC = b"NRLWAL"
# The log's id, this filling's salt, the boot, and a size that the file has reached on disk.
_HEADER = struct.Struct("<8s8s8sQ")
_FRAMES_AT = len(_MAGIC) + 2 + _HEADER.size + 4
# The salt, which tells a frame from those of an earlier filling; its size; its CRC-32.
_FRAME = struct.Struct("<8sII")
_MAX_PADDING_BYTES = 1 << 20
_MAX_PADDED_FRAME_BYTES = 32 << 10
_encode_into = msgspec.msgpack.Encoder().encode_into
_decode = msgspec.msgpack.Decoder(list[tuple[str, int, memoryview]]).decode


class Half:
    """One of the log's files. A frame is synced before the next begins, so only the last tears."""

    def __init__(self, disk: Disk, name: str, env: Environment) -> None:
        self.name = name
        self.end = _FRAMES_AT
        self.file_size = 0
        # The spool files that its frames speak of.
        self.names: set[str] = set()
        self._disk = disk
        self._env = env
        self._file: File | None = None
        self._id = self._salt = self._boot = b""
        self._stated_size = 0

    @property
    def is_blank(self) -> bool:
        return self.file_size == _FRAMES_AT

    def read(self) -> tuple[bytes | None, bool, list[Write]]:
        """Its log's id, or None if it is damaged; whether it is of this boot; its writes."""
        try:
            content = self._disk.read(self.name, 0, 1 << 40)
        except FileNotFoundError:
            return None, False, []
        if len(content) < _FRAMES_AT:
            return None, False, []
        if content.startswith(_MAGIC + version_bytes(version := content[len(_MAGIC)])):
            WRITE_AHEAD_LOG.check(version, f"spool/{self.name} in the data folder")
        self._id, self._salt, self._boot, size = _HEADER.unpack_from(content, len(_MAGIC) + 2)
        if not content.startswith(self._header(size)):
            return None, False, []
        self.file_size, self._stated_size = len(content), size
        whole = len(content) >= size
        writes: list[Write] = []
        at = expected = _FRAMES_AT
        while 0 <= (at := content.find(self._salt, at)) <= len(content) - _FRAME.size:
            _, length, checksum = _FRAME.unpack_from(content, at)
            body = memoryview(content)[at + _FRAME.size :][:length]
            if length and crc32(body) == checksum:
                whole &= at == expected
                writes += _decode(body)
                at = expected = at + _FRAME.size + length
            else:
                at += 1
        return self._id if whole else None, self._boot == _boot_of(self._disk), writes

    def append(self, writes: list[Write]) -> None:
        frame = bytearray(_FRAME.size)
        _encode_into(writes, frame, _FRAME.size)
        length = len(frame) - _FRAME.size
        _FRAME.pack_into(frame, 0, self._salt, length, crc32(memoryview(frame)[_FRAME.size :]))
        file, end = self._open(), self.end + len(frame)
        if self._stated_size < self.file_size:
            file.write(0, self._header(self.file_size))
        if end > self.file_size and length < _MAX_PADDED_FRAME_BYTES:
            # Overwriting changes no metadata, which makes the small syncs that follow much cheaper.
            frame += bytes(min(end, _MAX_PADDING_BYTES))
        file.write(self.end, frame)
        file.sync()
        self._stated_size = self.file_size
        self.file_size, self.end = max(self.file_size, self.end + len(frame)), end

    def clear(self, log_id: bytes, *, shrink: bool) -> None:
        self._id, self._boot = log_id, _boot_of(self._disk)
        self._salt = self._env.random.getrandbits(64).to_bytes(8)
        self._stated_size = _FRAMES_AT if shrink else self.file_size
        file = self._open()
        file.write(0, self._header(self._stated_size))
        file.sync()
        self.end, self.names = _FRAMES_AT, set()
        if shrink:
            self.file_size = _FRAMES_AT
            file.resize(_FRAMES_AT)

    def close(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            file.close()

    def _open(self) -> File:
        self._file = self._file or self._disk.open(self.name)
        return self._file

    def _header(self, size: int) -> bytes:
        fields = _HEADER.pack(self._id, self._salt, self._boot, size)
        checksum: int = crc32(fields)
        return _MAGIC + version_bytes(WRITE_AHEAD_LOG.version) + fields + checksum.to_bytes(4)


class WriteAheadLog:
    """Spools note their writes here, on the loop. The other methods block, and raise OSError.

    `id` changes when the log is found damaged or missing, so spools that rest on it can tell.
    """

    def __init__(self, disk: Disk, env: Environment = SYSTEM) -> None:
        self.disk = disk
        self.env = env
        self.id = b""
        self.active, self.spare = (Half(disk, name, env) for name in NAMES)
        self.taken_bytes = 0
        self._pending: list[Write] = []
        self._pending_names: set[str] = set()
        self._pending_bytes = 0
        self._has_recovered = False

    def note(self, name: str, position: int, data: Buffer) -> None:
        self._pending_names.add(name)
        self._pending_bytes += len(data)
        if self._pending_bytes <= MAX_PENDING_BYTES:
            self._pending.append((name, position, data))

    @property
    def is_blank(self) -> bool:
        return self.active.is_blank and self.spare.is_blank

    def concerns(self, name: str) -> bool:
        return name in self.active.names or name in self.spare.names

    def note_removal(self, name: str) -> None:
        """It goes with the next frame. Without it, a power cut would only bring the file back."""
        if self.concerns(name) or name in self._pending_names:
            self.note(name, REMOVED, b"")

    def take(self) -> tuple[set[str], list[Write] | None]:
        """The files written since the last call, and those writes unless they were too many."""
        names, writes = self._pending_names, self._pending
        self.taken_bytes = self._pending_bytes
        self._pending_names, self._pending, self._pending_bytes = set(), [], 0
        self.active.names |= names
        return names, None if self.taken_bytes > MAX_PENDING_BYTES else writes

    def switch(self) -> None:
        assert not self.spare.names, "the spare half must have been checkpointed"
        self.active, self.spare = self.spare, self.active

    def checkpoint(self, halves: Iterable[Half], *, shrink: bool) -> None:
        halves = list(halves)
        self.disk.sync(set().union(*(half.names for half in halves)))
        for half in halves:
            half.clear(self.id, shrink=shrink)

    def recover(self) -> None:
        """Write all that the log holds to the spool files again, sync them, and empty it."""
        self._recover()
        self._has_recovered = True

    def _recover(self) -> None:
        halves = (self.active, self.spare)
        ids, same_boots, writes = zip(*(half.read() for half in halves), strict=True)
        whole = ids[0] is not None and ids[0] == ids[1]
        if whole:
            self.id = ids[0]
            if all(same_boots) and all(half.is_blank and not half.names for half in halves):
                return
        else:
            if self.id or any(half.file_size > _FRAMES_AT for half in halves):
                log.warning("The write-ahead log in the data folder is damaged.")
            self.id = self.env.random.getrandbits(64).to_bytes(8)
        # A mark that is replayed must not outlast the frame that has its records.
        self.disk.sync(NAMES)
        # A damaged half names no boot, and files that this process removed must not come back.
        rebooted = not (all(same_boots) or self._has_recovered)
        self.active.names |= replay(self.disk, chain(*writes), rebooted=rebooted, whole=whole)
        self.checkpoint(halves, shrink=True)
        self.disk.sync(())

    def close(self) -> None:
        self.active.close()
        self.spare.close()


def may_hold_spools(folder: Path) -> bool:
    """After a power cut, a spool may be in the log alone."""
    logged = any(half.stat().st_size > _FRAMES_AT for half in folder.glob("*.wal"))
    return logged or any(folder.glob("*.spool"))


def _boot_of(disk: Disk) -> bytes:
    return blake2b(disk.boot.encode(), digest_size=8).digest()
