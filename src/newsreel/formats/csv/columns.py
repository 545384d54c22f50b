"""Arrow columns to CSV frames and back. Reading raises ValueError at anything unusual."""

import base64
import functools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from newsreel.formats.arrow.binary import find_all
from newsreel.formats.arrow.buffers import (
    BYTES,
    TEXT,
    Array,
    Numbers,
    concat,
    join_frames,
    mask_of,
    offsets_and_bytes,
    slices,
    whole,
)
from newsreel.formats.arrow.envelopes import check_envelopes
from newsreel.formats.arrow.text import from_text, to_text
from newsreel.formats.arrow.uuids import are_stamps, uuids_from_text, uuids_to_text
from newsreel.formats.csv.rows import ENVELOPE_MARK, NEEDS_QUOTES
from newsreel.formats.framing import Framing
from newsreel.formats.json import columns_in
from newsreel.formats.json.columns_out import json_text
from newsreel.formats.values import NESTED
from newsreel.model.schema import DataType

_find_mark = re.compile(ENVELOPE_MARK).search
_UUID_FIELD = r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}[,\r\n]"


def write_frames(
    framing: Framing,
    row: DataType,
    columns: list[Array],
    uuids: Numbers | None,
    sealed: Array | None = None,
) -> Array:
    fields = [_fields(column, *field) for column, field in zip(columns, row.fields, strict=True)]
    if uuids is not None:
        fields.insert(0, uuids_to_text(uuids))
    ends = "\n" if sealed is None else sealed.view(TEXT).fill_null("\n")
    if len(fields) == 1:
        lines = concat(fields[0].fill_null(""), ends)
        return pc.if_else(pc.equal(lines, "\n"), pa.scalar(",\n", TEXT), lines).view(BYTES)
    lines = pc.binary_join_element_wise(*fields, pa.scalar(",", TEXT), null_handling="replace")
    return concat(lines, ends).view(BYTES)


def _fields(column: Array, name: str, kind: DataType) -> Array:
    text = json_text(column, kind, name) if kind.kind in NESTED else to_text(column, kind)
    if kind.kind not in (*NESTED, "string", "binary"):
        return text
    odd = pc.match_substring_regex(text, f"{NEEDS_QUOTES}|^$")
    if not pc.any(odd).as_py():
        return text
    return pc.if_else(odd, concat('"', pc.replace_substring(text, '"', '""'), '"'), text)


def split_frames(framing: Framing, data: bytes) -> Numbers:
    ends = columns_in.split_frames(framing, data)
    if b'"' not in data:
        return ends
    raw = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(raw == ord('"'))
    opening = quotes[::2]
    if not np.isin(raw[opening[opening > 0] - 1], list(b',\n"')).all():
        # A quote in the middle of a field opens nothing, so counting them is not enough.
        return np.array(framing.split(data), np.int64)
    return np.asarray(ends[np.searchsorted(quotes, ends) % 2 == 0])


def read_frames(
    framing: Framing, wanted: DataType, frames: Array
) -> tuple[list[Array], Numbers | None]:
    frames, uuids = _without_uuids(_without_envelopes(frames))
    bounds, raw = offsets_and_bytes(frames)
    if np.isin(raw[bounds[:-1]], list(b"\r\n")).any() or _any_starts_with(frames, "\ufeff"):
        raise ValueError("a blank line or a byte order mark")
    names, data = list(framing.schema or ()), join_frames(frames)
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, autogenerate_column_names=True
        ),
        pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types={f"f{index}": TEXT for index in range(len(names))},
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    if table.num_rows != len(frames) or table.num_columns > len(names):
        raise ValueError("other rows or columns than expected")
    # Rows from before a column was added are short.
    texts = dict(zip(names, table.columns, strict=False))
    absent = pa.nulls(len(frames), TEXT)
    return [_column(whole(texts.get(name, absent)), kind) for name, kind in wanted.fields], uuids


def _any_starts_with(frames: Array, prefix: str) -> bool:
    return bool(pc.any(pc.starts_with(frames, prefix)).as_py())


def _without_envelopes(frames: Array) -> Array:
    bounds, raw = offsets_and_bytes(frames)
    if not _find_mark(raw.data):
        return frames
    marks = find_all(raw, ENVELOPE_MARK)
    rows = np.searchsorted(bounds, marks, "right") - 1
    if (np.diff(rows) == 0).any():
        raise ValueError("a value holds the mark of an envelope")
    # Text that only holds the mark has a closing quote, which is not base64.
    texts = slices(raw, marks + len(ENVELOPE_MARK), bounds[1:][rows] - 1)
    check_envelopes(texts, functools.partial(base64.b64decode, validate=True))
    ends = bounds[1:] - 1
    ends[rows] = marks
    return concat(slices(raw, bounds[:-1], ends), b"\n", kind=BYTES)


def _without_uuids(frames: Array) -> tuple[Array, Numbers | None]:
    stamped = mask_of(pc.match_substring_regex(frames, _UUID_FIELD))
    if not stamped.any():
        return frames, None
    bounds, raw = offsets_and_bytes(frames)
    begins = bounds[:-1][stamped]
    uuids = np.zeros((len(frames), 16), np.uint8)
    uuids[stamped] = uuids_from_text(slices(raw, begins, begins + 36).view(TEXT))
    if not are_stamps(uuids[stamped]).all() or (raw[begins + 36] != ord(",")).any():
        raise ValueError("a first field that is not a producer's UUID")
    return slices(raw, bounds[:-1] + 37 * stamped, bounds[1:]), uuids


def _column(texts: Array, kind: DataType) -> Array:
    if kind.kind in NESTED:
        return columns_in.from_json_text(texts, kind)
    if kind.kind in ("int", "bigint") and (offsets_and_bytes(texts)[1] > ord("9")).any():
        raise ValueError("Arrow would read this as hexadecimal")
    return from_text(texts, kind)
