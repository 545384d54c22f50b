"""Reads what a SQLite database commits, from its write-ahead log: sqlite.org/fileformat2.html."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

from newsreel.consumer.recovery.records import MAX_WRITE_BYTES, Change, Resize, Write

# Of the log: its page size and salts. Of a frame: its page, and in a commit the database's pages.
_HEADER = struct.Struct(">8xI4x8s8x")
_FRAME = struct.Struct(">II16x")


class WalReader:
    """The database as one file of `size` bytes, as if its log were always checkpointed.

    SQLite must not start its log anew while that holds commits which were not read here.
    """

    def __init__(self, database: Path) -> None:
        self._name = database.name
        self._database = os.open(database, os.O_RDONLY)
        self._wal = os.open(f"{database}-wal", os.O_RDONLY)
        self.size = os.fstat(self._database).st_size
        self._salts = b""
        self._page_size = 0
        self._frames = 0
        # Where the log has each page's latest content.
        self._latest: dict[int, int] = {}

    @property
    def wal_bytes(self) -> int:
        return self._frames * self._page_size

    def changes(self, frames: int) -> Iterator[Change]:
        """What was committed since the last call, now that the log has so many frames."""
        self._notice_restart()
        page_size, size = self._page_size, self.size
        stride = _FRAME.size + page_size
        while self._frames < frames:
            count = min(frames - self._frames, MAX_WRITE_BYTES // stride)
            start = _HEADER.size + self._frames * stride
            data = os.pread(self._wal, count * stride, start)
            for at in range(_FRAME.size, count * stride, stride):
                page, pages = _FRAME.unpack_from(data, at - _FRAME.size)
                size = pages * page_size or size
                self._latest[page - 1] = start + at
                yield Write(self._name, (page - 1) * page_size, data[at : at + page_size])
            self._frames += count
        # Even if the size is the same: pages beyond it may have been written, then rolled back.
        self.size = size
        yield Resize(self._name, size)

    def content(self, offset: int, size: int) -> bytes:
        # A large transaction may have started the log anew and then been rolled back.
        self._notice_restart()
        page_size = self._page_size
        first, end = offset // page_size, -(-(offset + size) // page_size)
        length = (end - first) * page_size
        data = bytearray(os.pread(self._database, length, first * page_size).ljust(length, b"\0"))
        for page in range(first, end):
            if page in self._latest:
                at = (page - first) * page_size
                data[at : at + page_size] = os.pread(self._wal, page_size, self._latest[page])
        return bytes(data[offset % page_size :][:size])

    def close(self) -> None:
        os.close(self._wal)
        os.close(self._database)

    def _notice_restart(self) -> None:
        self._page_size, salts = _HEADER.unpack(os.pread(self._wal, _HEADER.size, 0))
        if salts != self._salts:
            self._salts, self._frames, self._latest = salts, 0, {}
