"""The recovery log's records, in the format that docs/reference/consumer-stores.md describes."""

import re
import struct
from collections.abc import Iterator
from typing import Annotated

import msgspec
from isal.isal_zlib import crc32

from newsreel.model.errors import DamagedDataError
from newsreel.model.formats import RECOVERY_LOG

MAX_WRITE_BYTES = 1 << 20
MAX_CHECKPOINT_BYTES = 64 << 20

_MAGIC = b"NRL"
_HEADER = struct.Struct("<3sBII")
_MAX_BODY_BYTES = MAX_CHECKPOINT_BYTES + 1024
_FILE_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Record(msgspec.Struct, array_like=True, frozen=True, gc=False):
    pass


class _FileRecord(_Record, frozen=True):
    file: str


class Write(_FileRecord, tag=1, frozen=True):
    offset: _Count
    data: bytes


class Resize(_FileRecord, tag=2, frozen=True):
    """Cut or extend a file, which is made if it is missing."""

    size: _Count


class Remove(_FileRecord, tag=3, frozen=True):
    pass


class Copy(_FileRecord, tag=4, frozen=True):
    """Part of a file of `size` bytes, logged once more. It is no news to a whole playback."""

    size: _Count
    offset: _Count
    data: bytes


class Commit(_Record, tag=5, frozen=True):
    """Ends a transaction. The log from the offset `base` to here holds the whole state."""

    kind: str
    base: _Count
    checkpoint: bytes


class Fence(_Record, tag=6, frozen=True):
    author: str


class WriteOff(_Record, tag=7, frozen=True):
    """An operator accepted that the log is lost from `begin` up to this record."""

    begin: _Count


class StartOver(_Record, tag=8, frozen=True):
    """An operator discarded all that came before."""


class External(_Record, tag=9, frozen=True):
    """State that is kept elsewhere has committed."""


Change = Write | Resize | Remove
Record = Change | Copy | Commit | Fence | WriteOff | StartOver | External

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode


def encode(record: Record) -> bytes:
    body = _encode(record)
    return _HEADER.pack(_MAGIC, RECOVERY_LOG.version, len(body), crc32(body)) + body


class Parser:
    """Turns a log's bytes, cut anywhere, into records. `offset` is where the next one begins."""

    def __init__(self, offset: int, log: str) -> None:
        self.offset = offset
        self.log = log
        self._pending = bytearray()

    @property
    def end(self) -> int:
        return self.offset + len(self._pending)

    def feed(self, data: bytes) -> Iterator[Record]:
        pending = self._pending
        pending += data
        while len(pending) >= _HEADER.size:
            magic, version, length, checksum = _HEADER.unpack_from(pending)
            # First, since a later version may mean something else by the rest of the header.
            if magic == _MAGIC and version > RECOVERY_LOG.version:
                RECOVERY_LOG.check(version, f"{self.log!r} from offset {self.offset}")
            if magic != _MAGIC or not version or length > _MAX_BODY_BYTES:
                raise DamagedDataError("what is there is no record of a recovery log")
            size = _HEADER.size + length
            if len(pending) < size:
                return
            record = _checked(pending[_HEADER.size : size], checksum)
            del pending[:size]
            self.offset += size
            yield record


def _checked(body: bytearray, checksum: int) -> Record:
    if crc32(body) != checksum:
        raise DamagedDataError("a record does not match its checksum")
    try:
        record: Record = _decode(body)
    except (msgspec.DecodeError, ValueError) as error:
        raise DamagedDataError(f"a record cannot be read: {error}") from error
    if isinstance(record, _FileRecord) and not _FILE_NAME.fullmatch(record.file):
        raise DamagedDataError(f"a record names the file {record.file[:200]!r}")
    return record
