"""Flat Arrow columns to Avro frames and back. Reading raises ValueError at anything unusual."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.binary import Cursors, find_all, sized, write_values
from newsreel.formats.arrow.buffers import (
    BYTES,
    Array,
    Numbers,
    concat,
    from_matrix,
    from_offsets,
    keep_where,
    offsets_and_bytes,
)
from newsreel.formats.arrow.types import arrow_type
from newsreel.formats.avro.rows import ENVELOPED, NOT_NULL, NULL, ONE_RECORD, SYNC
from newsreel.formats.framing import Framing
from newsreel.formats.uuids import NIL
from newsreel.model.schema import DataType


def write_frames(
    framing: Framing,
    row: DataType,
    columns: list[Array],
    uuids: Numbers | None,
    sealed: Array | None = None,
) -> Array:
    parts = [NULL] if uuids is None else [NOT_NULL, from_matrix(uuids)]
    if sealed is not None:
        pairs = concat(ENVELOPED, NIL if uuids is None else parts[1], sealed, kind=BYTES)
        parts = [pc.coalesce(pairs, concat(*parts, kind=BYTES))]
    for (name, kind), column in zip(row.fields, columns, strict=True):
        is_decimal = kind.kind == "decimal"
        values = _write_decimals(column) if is_decimal else write_values(column, name, kind, True)
        field = [NOT_NULL, values]
        parts += [concat(*field, kind=BYTES).fill_null(NULL)] if values.null_count else field
    return concat(ONE_RECORD, sized(concat(*parts, kind=BYTES), zigzag=True), SYNC, kind=BYTES)


def split_frames(framing: Framing, data: bytes) -> Numbers:
    ends = find_all(np.frombuffer(data, np.uint8), SYNC) + len(SYNC)
    try:
        if len(ends):
            _records(from_offsets(np.concatenate(([0], ends)), data))
            last = np.array(framing.split(data[ends[-1] :]), np.int64)
            return np.concatenate((ends, ends[-1] + last))
    except ValueError:
        pass  # A value holds the marker, or there is damage.
    return np.array(framing.split(data), np.int64)


def read_frames(
    framing: Framing, wanted: DataType, frames: Array
) -> tuple[list[Array], Numbers | None]:
    cursors = _records(frames)
    if (cursors.at == cursors.ends).any():
        raise ValueError("an empty record")
    enveloped = cursors.accept(ENVELOPED, cursors.all)
    stamped = enveloped | _present(cursors, ~enveloped)
    uuids = cursors.fixed(16, stamped) if stamped.any() else None
    cursors.skip_envelopes(enveloped)
    columns: dict[str, Array] = {}
    names = dict(wanted.fields)
    for name, kind in framing._row.fields:
        if len(columns) == len(names):
            break
        present = _present(cursors, cursors.all)
        if name not in names:
            cursors.skip(kind, present)
        elif kind.kind == "decimal":
            columns[name] = _read_decimals(cursors.sized(present), kind)
        else:
            columns[name] = cursors.values(kind, present)
    return [columns[name] for name in names], uuids


def _records(frames: Array) -> Cursors:
    """Cursors that span each block's record."""
    cursors = Cursors(frames, zigzag=True)
    single = cursors.accept(ONE_RECORD, cursors.all)
    begins, ends = cursors.spans(single)
    if not cursors.accept(SYNC, single).all() or (cursors.at != cursors.ends).any():
        raise ValueError("not a block of one record")
    cursors.at, cursors.ends = begins, ends
    return cursors


def _present(cursors: Cursors, rows: Numbers) -> Numbers:
    """Read a union's branch. A row that has ended is from before this column was added."""
    passed = ~rows | (cursors.at == cursors.ends)
    present = cursors.accept(NOT_NULL, rows)
    if not (passed | present | cursors.accept(NULL, rows & ~present)).all():
        raise ValueError("not a branch of the union")
    return present


def _write_decimals(column: Array) -> Array:
    little = np.frombuffer(column.buffers()[1], np.uint8, 16 * len(column), 16 * column.offset)
    values = sized(from_matrix(little.reshape(-1, 16)[:, ::-1]), zigzag=True)
    return keep_where(column.is_valid(), values)


def _read_decimals(values: Array, kind: DataType) -> Array:
    """From big-endian two's complement of any length."""
    bounds, raw = offsets_and_bytes(values.fill_null(b"\0"))
    sizes = np.diff(bounds)
    if sizes.min() < 1 or sizes.max() > 16:
        raise ValueError("a decimal of an unusual size")
    places = np.arange(16)
    signs = (raw[bounds[:-1]] > 0x7F).astype(np.uint8) * np.uint8(0xFF)
    digits = raw[(bounds[1:, None] - 1 - places).clip(min=0)]
    little = np.where(places < sizes[:, None], digits, signs[:, None])
    column = pa.Array.from_buffers(arrow_type(kind), len(values), [None, pa.py_buffer(little)])
    column.validate(full=True)
    return keep_where(values.is_valid(), column)
