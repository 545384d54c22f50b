"""Spool records. The same bytes are written to a spool and sent to followers."""

import enum
import struct
from collections.abc import Iterator, Sequence

import msgspec
from isal.isal_zlib import crc32

from newsreel.broker.replication.core.append_state import Decision
from newsreel.model.epoch import FilePlan
from newsreel.model.errors import DamagedDataError
from newsreel.store.base import Buffer

# CRC-32 of all that follows it, kind, sizes of the details and the data, index, offset.
HEADER = struct.Struct("<IBIIQQ")
_CHECKSUM = struct.Struct("<I")


class Kind(enum.IntEnum):
    # The data ends one or more appends.
    WHOLE = 1
    # More of the same append follows. If it never does, this is as if never written.
    PART = 2
    # The fragment ends here. A spool answers it with a new file, which it begins.
    ROLL = 3


class Record(msgspec.Struct, gc=False):
    """`index` counts an epoch's records from 1; those of its handed-over tail all have 0.

    The first record with data in a fragment carries the fragment's `plan`. A piece of the tail
    has packed `times`, where other records have the time in their decisions.
    """

    kind: int
    index: int
    begin: int
    data: Buffer = b""
    decisions: Sequence[Decision] = ()
    plan: FilePlan | None = None
    times: bytes = b""


class _Details(msgspec.Struct, array_like=True, gc=False):
    decisions: list[Decision]
    plan: FilePlan | None
    times: bytes = b""


_encode_details = msgspec.msgpack.Encoder().encode
_decode_details = msgspec.msgpack.Decoder(_Details).decode


def seal(kind: int, index: int, begin: int, details: bytes, data: Buffer = b"") -> bytearray:
    header = HEADER.pack(0, kind, len(details), len(data), index, begin)
    sealed = bytearray().join((header, details, data))
    _CHECKSUM.pack_into(sealed, 0, crc32(memoryview(sealed)[4:]))
    return sealed


def unseal(view: memoryview, position: int) -> tuple[int, int, int, memoryview, memoryview, int]:
    """The kind, index, offset, details and data of the record at `position`, and its end."""
    if position + HEADER.size <= len(view):
        checksum, kind, details_size, size, index, begin = HEADER.unpack_from(view, position)
        details_at = position + HEADER.size
        data_at = details_at + details_size
        end = data_at + size
        if kind and end <= len(view) and crc32(view[position + 4 : end]) == checksum:
            return kind, index, begin, view[details_at:data_at], view[data_at:end], end
    raise DamagedDataError("a spool record is cut short or fails its checksum")


def sealed_size(header: bytes) -> int:
    _, _, details_size, size, _, _ = HEADER.unpack_from(header)
    return HEADER.size + int(details_size + size)


def encode(record: Record) -> bytearray:
    # Followers of release 0.1.0 take no third part, and are sent no tail in records.
    parts = (record.decisions, record.plan)
    details = _encode_details((*parts, record.times) if record.times else parts)
    return seal(record.kind, record.index, record.begin, details, record.data)


def decode(sealed: Buffer) -> Record:
    kind, index, begin, details, data, _ = unseal(memoryview(sealed), 0)
    parts = _decode_details(details)
    return Record(kind, index, begin, data, parts.decisions, parts.plan, parts.times)


def data_in(sealed: bytes) -> Iterator[tuple[int, memoryview, int]]:
    """The offset, data and end position of each of several records."""
    view, position = memoryview(sealed), 0
    while position < len(view):
        _, _, begin, _, data, position = unseal(view, position)
        yield begin, data, position
