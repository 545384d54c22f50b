"""Arrow columns to Protobuf frames and back. Reading raises ValueError at anything unusual."""

import numpy as np

from newsreel.formats.arrow.binary import INTEGERS, Cursors, find_all, varints, write_values
from newsreel.formats.arrow.buffers import (
    BYTES,
    Array,
    Numbers,
    concat,
    from_matrix,
    join_frames,
    offsets_and_bytes,
)
from newsreel.formats.arrow.uuids import are_stamps
from newsreel.formats.framing import Framing
from newsreel.formats.protobuf.rows import ENVELOPE_TAG, FIRST_COLUMN, HEADER, MAGIC, UUID_TAG
from newsreel.model.schema import DataType

_WIRE_TYPES = {"double": 1, "float": 5, "boolean": 0, **dict.fromkeys(INTEGERS, 0)}
_SIZED = 2


def write_frames(
    framing: Framing,
    row: DataType,
    columns: list[Array],
    uuids: Numbers | None,
    sealed: Array | None = None,
) -> Array:
    parts = [] if uuids is None else [UUID_TAG, from_matrix(uuids)]
    if sealed is not None:
        parts.append(sealed.fill_null(b""))
    for index, ((name, kind), column) in enumerate(zip(row.fields, columns, strict=True)):
        field: list[Array] = [_tag(index, kind), write_values(column, name, kind, zigzag=False)]
        parts += [concat(*field, kind=BYTES).fill_null(b"")] if field[1].null_count else field
    payloads = concat(*parts, kind=BYTES)
    sizes = np.diff(offsets_and_bytes(payloads)[0]).astype("<u4")
    return concat(MAGIC, from_matrix(sizes.view(np.uint8).reshape(-1, 4)), payloads, kind=BYTES)


def split_frames(framing: Framing, data: bytes) -> Numbers:
    raw = np.frombuffer(data, np.uint8)
    begins = find_all(raw[:-4], MAGIC)
    sizes = raw[begins[:, None] + np.arange(4, 8)].view("<u4").ravel()
    ends = begins + HEADER.size + sizes
    if not len(begins) or begins[0] or (ends[:-1] != begins[1:]).any():
        return np.array(framing.split(data), np.int64)
    last = np.array(framing.split(data[begins[-1] :]), np.int64)
    return np.concatenate((ends[:-1], begins[-1] + last))


def read_frames(
    framing: Framing, wanted: DataType, frames: Array
) -> tuple[list[Array], Numbers | None]:
    cursors = Cursors(frames, zigzag=False)
    framed = cursors.accept(MAGIC, cursors.all)
    sizes = cursors.fixed(4, framed).view("<u4").ravel()
    stamped = cursors.accept(UUID_TAG, cursors.all) if framed.all() else None
    if stamped is None or (sizes != cursors.ends - cursors.at + stamped * len(UUID_TAG)).any():
        raise ValueError("not a frame")
    uuids = cursors.fixed(16, stamped) if stamped.any() else None
    if uuids is not None and not are_stamps(uuids[stamped]).all():
        raise ValueError("field 1 is not a producer's UUID")
    cursors.skip_envelopes(cursors.accept(ENVELOPE_TAG, cursors.all))
    columns, names = {}, dict(wanted.fields)
    for index, (name, kind) in enumerate(framing._row.fields):
        present = cursors.accept(_tag(index, kind), cursors.all)
        if name in names:
            columns[name] = cursors.values(kind, present)
        else:
            cursors.skip(kind, present)
    if (cursors.at != cursors.ends).any():
        raise ValueError("fields that are unknown or out of order")
    return [columns[name] for name in names], uuids


def _tag(index: int, kind: DataType) -> bytes:
    tag = index + FIRST_COLUMN << 3 | _WIRE_TYPES.get(kind.kind, _SIZED)
    return join_frames(varints(np.array([tag]), zigzag=False))
