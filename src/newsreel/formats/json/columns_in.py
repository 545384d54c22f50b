"""JSON lines to Arrow columns. It reads well-formed lines, and raises ValueError at all else."""

import contextlib
import operator
import re
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from newsreel.formats.arrow.buffers import (
    BYTES,
    TEXT,
    Array,
    Numbers,
    bounds_of,
    concat,
    from_offsets,
    join_frames,
    keep_where,
    list_parts,
    mask_of,
    offsets_and_bytes,
    places_among,
    slices,
    whole,
)
from newsreel.formats.arrow.text import from_text
from newsreel.formats.arrow.types import arrow_type, gather, nest
from newsreel.formats.arrow.uuids import uuids_from_text
from newsreel.formats.framing import PARSE_ERRORS, Framing
from newsreel.formats.json.columns_envelopes import without_envelopes
from newsreel.formats.json.columns_out import checked_json
from newsreel.formats.json.columns_uniform import NotUniformError, read_uniform
from newsreel.formats.json.rows import ENVELOPE_NAME
from newsreel.formats.json.values import dumps, may_hold
from newsreel.formats.uuids import NIL
from newsreel.formats.values import NOT_FINITE
from newsreel.model.schema import DataType
from newsreel.model.table import ENVELOPE_KEY

# Arrow's reader lacks these types, or reads them inexactly; msgspec cuts out their text.
_CUT_OUT = ("json", "map", "decimal", "float")
_READ_AS_TEXT = ("binary", "date", "timestamp", "timestamp_ntz")
# Fewer are parsed in less time than it takes to set about cutting them.
_MANY_LINES = 256
_STRING = DataType("string")
_NULL = msgspec.Raw(b"null")
_LINE = msgspec.json.Decoder(dict[str, msgspec.Raw])
_decode_lists = msgspec.json.Decoder(list[msgspec.Raw] | None).decode
_decode_objects = msgspec.json.Decoder(dict[str, msgspec.Raw] | None).decode


def split_frames(framing: Framing, data: bytes) -> Numbers:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1


def read_frames(
    framing: Framing, wanted: DataType, frames: Array
) -> tuple[list[Array], Numbers | None]:
    is_many = len(frames) >= _MANY_LINES
    # Lines with envelopes are not uniform, unless release 0.1.0 gave a column that name.
    if is_many and ENVELOPE_KEY not in (framing.schema or ()):
        with contextlib.suppress(*PARSE_ERRORS):
            return cut_frames(framing, wanted, frames)
    if may_hold(join_frames(frames), ENVELOPE_NAME):
        frames = without_envelopes(framing, frames)
        if is_many:
            with contextlib.suppress(*PARSE_ERRORS):
                return cut_frames(framing, wanted, frames)
    return parse_frames(framing, wanted, frames)


def cut_frames(
    framing: Framing, wanted: DataType, frames: Array
) -> tuple[list[Array], Numbers | None]:
    """Reads only uniform lines, and the ACKs among them."""
    bounds, data = offsets_and_bytes(frames)
    starts, stops = bounds[:-1], bounds[1:]
    stamp, kinds = {framing.uuid_key: _STRING}, dict(framing._row.fields)
    is_ack = stops - starts == len(framing.acknowledgement(NIL))
    if is_ack.any():
        is_ack &= mask_of(pc.starts_with(frames, b"{%s:" % dumps(framing.uuid_key)))
    is_row = ~is_ack
    if not is_row.any():
        raise NotUniformError
    found = read_uniform(data, starts[is_row], stops[is_row], kinds | stamp)
    columns = [
        _finish(found[name], kind) if name in found else pa.nulls(is_row.sum(), arrow_type(kind))
        for name, kind in wanted.fields
    ]
    if not (is_ack.any() or framing.uuid_key in found):
        return columns, None
    uuids = np.zeros((len(frames), 16), np.uint8)
    if framing.uuid_key in found:
        uuids[is_row] = uuids_from_text(found[framing.uuid_key])
    if is_ack.any():
        bounds, data = offsets_and_bytes(frames.filter(is_ack))
        [texts] = read_uniform(data, bounds[:-1], bounds[1:], stamp).values()
        uuids[is_ack] = uuids_from_text(texts)
        places = places_among(is_row)
        columns = [column.take(places) for column in columns]
    return columns, uuids


def parse_frames(
    framing: Framing, wanted: DataType, frames: Array
) -> tuple[list[Array], Numbers | None]:
    data, key = join_frames(frames), dumps(framing.uuid_key)
    _check_one_object_a_line(frames)
    stamped = data.count(key) if may_hold(data, key) else 0
    uuids = _leading_uuids(frames, key, stamped) if stamped else None
    if stamped and uuids is None:
        *columns, texts = read_lines(
            data, len(frames), (*wanted.fields, (framing.uuid_key, _STRING))
        )
        uuids = uuids_from_text(texts)
    else:
        columns = read_lines(data, len(frames), wanted.fields)
    _check_not_strangers(framing, frames, columns, uuids)
    return columns, uuids


def _leading_uuids(frames: Array, key: bytes, expected: int) -> Numbers | None:
    """The UUIDs without parsing, if all of them lie where our writers put them."""
    prefix = b'{%s:"' % key
    bounds, data = offsets_and_bytes(frames)
    stamped = mask_of(pc.starts_with(frames, prefix)) & (np.diff(bounds) > len(prefix) + 37)
    begins = bounds[:-1][stamped] + len(prefix)
    if len(begins) != expected or (data[begins + 36] != ord('"')).any():
        return None
    uuids = np.zeros((len(frames), 16), np.uint8)
    uuids[stamped] = uuids_from_text(slices(data, begins, begins + 36).view(TEXT))
    return uuids


def read_lines(data: bytes, count: int, fields: Sequence[tuple[str, DataType]]) -> list[Array]:
    try:
        return _read_lines(data, count, fields, [f for f in fields if not f[1].holds(*_CUT_OUT)])
    except pa.ArrowInvalid:
        # Arrow's reader refuses "NaN", and a number beyond a double even in a field that it skips.
        return _read_lines(data, count, fields, [])


def _read_lines(
    data: bytes,
    count: int,
    fields: Sequence[tuple[str, DataType]],
    native: list[tuple[str, DataType]],
) -> list[Array]:
    columns = _read_natively(data, count, native) if native else {}
    others = [(name, kind) for name, kind in fields if name not in columns]
    if others or not native:
        objects = _LINE.decode_lines(data)
        if len(objects) != count:
            raise ValueError("not one object a line")
        columns |= {name: from_raw(_pluck(objects, name), kind) for name, kind in others}
    return [columns[name] for name, _ in fields]


def _check_one_object_a_line(frames: Array) -> None:
    """Parsers read across line ends. But no JSON value has "}" and "{" around a line break."""
    bounds, data = offsets_and_bytes(frames)
    last = bounds[1:] - 2
    if (data[bounds[:-1]] != ord("{")).any():
        raise ValueError("not an object")
    if (data[last - (data[last] == ord("\r"))] != ord("}")).any():
        raise ValueError("not an object")


def _check_not_strangers(
    framing: Framing, frames: Array, columns: list[Array], uuids: Numbers | None
) -> None:
    """An object with none of the table's columns must not pass as a row of nulls."""
    empty = np.ones(len(frames), bool) if uuids is None else uuids[:, 9] != 2
    for column in columns:
        if not column.null_count:
            return
        empty &= column.is_null().to_numpy(zero_copy_only=False)
    names = "|".join(re.escape(dumps(name).decode()) for name in framing.schema or ())
    known = rf'^\{{\s*("[^"\\]*"\s*:\s*"[^"\\]*"\s*,\s*)?({names})\s*:'
    rows = frames.filter(empty).cast(TEXT)
    for frame in rows.filter(pc.invert(pc.match_substring_regex(rows, known))).to_pylist():
        keys = _LINE.decode(frame).keys() - {framing.uuid_key}
        if keys and keys.isdisjoint(framing.schema or ()):
            raise ValueError("no known column")


def _read_natively(data: bytes, count: int, fields: list[tuple[str, DataType]]) -> dict[str, Array]:
    schema = pa.schema([(name, _type_to_read(kind)) for name, kind in fields])
    table = pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 64),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
    )
    if table.num_rows != count:
        raise ValueError("not one object a line")
    table.validate(full=True)
    return {name: _finish(whole(table[name]), kind) for name, kind in fields}


def _type_to_read(kind: DataType) -> Any:
    if kind.kind == "struct":
        return pa.struct([(name, _type_to_read(field)) for name, field in kind.fields])
    if kind.element:
        return pa.list_(_type_to_read(kind.element))
    return pa.string() if kind.kind in _READ_AS_TEXT else arrow_type(kind)


def _finish(column: Array, kind: DataType) -> Array:
    if not kind.holds(*_READ_AS_TEXT):
        return column
    if kind.kind == "struct":
        fields = zip(column.flatten(), kind.fields, strict=True)
        return gather(kind, [_finish(part, field) for part, (_, field) in fields], column.is_null())
    if kind.element:
        bounds, items = list_parts(column)
        return nest(kind, bounds, _finish(items, kind.element), column.is_null())
    return from_text(column, kind)


def from_raw(raws: Sequence[Any], kind: DataType) -> Array:
    """A column from the JSON text of each of its values."""
    if not raws:
        return pa.array([], arrow_type(kind))
    if not (kind.element or kind.fields) or not kind.holds(*_CUT_OUT, "double"):
        return _from_texts(_texts(raws), kind)
    values: list[Any] = list(map(_decode_lists if kind.kind == "array" else _decode_objects, raws))
    nulls = np.fromiter(map(operator.is_, values, repeat(None)), bool, len(values))
    for index in np.flatnonzero(nulls).tolist():
        values[index] = {}
    if kind.kind == "struct":
        return gather(kind, [from_raw(_pluck(values, n), field) for n, field in kind.fields], nulls)
    bounds = bounds_of(np.fromiter(map(len, values), np.int64, len(values)))
    items, keys = list(chain.from_iterable(values)), None
    if kind.kind == "map":
        keys = pa.array(items, pa.string())
        items = list(chain.from_iterable(map(operator.methodcaller("values"), values)))
    return nest(kind, bounds, from_raw(items, kind.item), nulls, keys)


def from_json_text(texts: Array, kind: DataType) -> Array:
    """A nested or json column from the texts that other framings hold it as."""
    return from_raw(checked_json(texts, "").fill_null("null").view(BYTES).to_pylist(), kind)


def _pluck(objects: list[Any], name: str) -> list[Any]:
    return list(map(dict.get, objects, repeat(name), repeat(_NULL)))


def _texts(raws: Sequence[Any]) -> Array:
    lengths = np.fromiter(map(len, raws), np.int64, len(raws))
    return from_offsets(bounds_of(lengths), b"".join(raws), BYTES).cast(TEXT)


def _from_texts(texts: Array, kind: DataType) -> Array:
    if kind.kind not in (*_CUT_OUT, "double"):
        lines = join_frames(concat('{"v":', texts, "}\n"))
        return _read_natively(lines, len(texts), [("v", kind)])["v"]
    texts = keep_where(pc.not_equal(texts, "null"), texts)
    if kind.kind == "decimal":
        texts = pc.replace_substring_regex(texts, r'^"([^"]*)"$', r"\1")
    elif kind.kind != "json":
        spelled = pc.is_in(texts, pa.array([f'"{word}"' for word in NOT_FINITE], TEXT))
        texts = pc.if_else(spelled, pc.ascii_trim(texts, '"'), texts)
    return from_text(texts, kind)
