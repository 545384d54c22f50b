"""Scalars as Protobuf and Avro lay them out, for every row of a batch at once."""

import numpy as np
import pyarrow as pa

from newsreel.formats.arrow.buffers import (
    BYTES,
    TEXT,
    Array,
    Numbers,
    bounds_of,
    concat,
    from_matrix,
    from_offsets,
    keep_where,
    offsets_and_bytes,
    slices,
)
from newsreel.formats.arrow.envelopes import check_envelopes
from newsreel.formats.arrow.text import from_text, to_text
from newsreel.formats.arrow.types import arrow_type, cast_exactly
from newsreel.formats.json.columns_in import from_json_text
from newsreel.formats.json.columns_out import json_text
from newsreel.formats.values import NESTED
from newsreel.model.schema import DataType

INTEGERS = ("int", "bigint", "date", "timestamp", "timestamp_ntz")
FLOATS = {"float": "<f4", "double": "<f8"}
_SLACK = 32


def varints(numbers: Numbers, zigzag: bool) -> Array:
    signed = numbers.astype(np.int64)
    rest: Numbers = (signed << 1 ^ signed >> 63 if zigzag else signed).view(np.uint64)
    width = max(1, -(-int(rest.max(initial=0)).bit_length() // 7))
    digits, used = np.empty((len(rest), width), np.uint8), np.ones((len(rest), width), bool)
    for place in range(width):
        digits[:, place] = rest & 0x7F
        rest = rest >> 7
        if place + 1 < width:
            used[:, place + 1] = more = rest != 0
            digits[:, place] |= more.view(np.uint8) << 7
    return from_offsets(bounds_of(used.sum(axis=1)), digits[used])


def sized(values: Array, zigzag: bool) -> Array:
    return concat(varints(np.diff(offsets_and_bytes(values)[0]), zigzag), values, kind=BYTES)


def write_values(column: Array, name: str, kind: DataType, zigzag: bool) -> Array:
    """Each value's bytes. Nulls stay null."""
    if kind.kind == "boolean":
        values = from_matrix(column.cast(pa.uint8()).fill_null(0).to_numpy()[:, None])
    elif kind.kind in INTEGERS:
        values = varints(column.view(_ticks(kind)).fill_null(0).to_numpy(), zigzag)
    elif kind.kind in FLOATS:
        numbers = column.fill_null(0).to_numpy().astype(FLOATS[kind.kind])
        values = from_matrix(numbers.view(np.uint8).reshape(len(column), -1))
    elif kind.kind == "binary":
        return sized(column.cast(BYTES), zigzag)
    else:
        text = json_text(column, kind, name) if kind.kind in NESTED else to_text(column, kind)
        return sized(text.view(BYTES), zigzag)
    return keep_where(column.is_valid(), values) if column.null_count else values


def find_all(raw: Numbers, word: bytes) -> Numbers:
    found = np.flatnonzero(raw[: max(0, len(raw) - len(word) + 1)] == word[0])
    for place, byte in enumerate(word[1:], 1):
        found = found[raw[found + place] == byte]
    return found


class Cursors:
    """A read position in each frame. Methods take a mask of the rows to read, and raise
    ValueError if one would pass its frame's end."""

    def __init__(self, frames: Array, zigzag: bool) -> None:
        bounds, raw = offsets_and_bytes(frames)
        self.at, self.ends = bounds[:-1].copy(), bounds[1:].copy()
        self.all = np.ones(len(frames), bool)
        self._raw = np.concatenate((raw, np.zeros(_SLACK, np.uint8)))
        self._zigzag = zigzag

    def accept(self, word: bytes, rows: Numbers) -> Numbers:
        """Step over `word` in those of `rows` that have it next, and return them."""
        found: Numbers = rows & (self.at + len(word) <= self.ends)
        for place, byte in enumerate(word):
            found &= self._raw[self.at + place] == byte
        self.at += found * len(word)
        return found

    def fixed(self, width: int, rows: Numbers) -> Numbers:
        """A matrix of bytes, with zeros in the other rows."""
        matrix: Numbers = self._raw[self.at[:, None] + np.arange(width)] * rows[:, None]
        self._advance(rows * width)
        return matrix

    def varints(self, rows: Numbers) -> Numbers:
        numbers, sizes = np.zeros(len(rows), np.uint64), np.zeros(len(rows), np.int64)
        for place in range(10):
            digits = self._raw[self.at + place] * rows
            numbers |= (digits & 0x7F).astype(np.uint64) << np.uint64(7 * place)
            sizes += rows
            if not (rows := digits > 0x7F).any():
                break
        else:
            raise ValueError("a number of more than ten bytes")
        self._advance(sizes)
        if self._zigzag:
            return (numbers >> 1).view(np.int64) ^ -(numbers & 1).view(np.int64)
        return numbers.view(np.int64)

    def spans(self, rows: Numbers) -> tuple[Numbers, Numbers]:
        sizes = self.varints(rows)
        begins = self.at.copy()
        self._advance(sizes)
        return begins, self.at.copy()

    def sized(self, rows: Numbers) -> Array:
        return keep_where(rows, slices(self._raw, *self.spans(rows)))

    def skip_envelopes(self, rows: Numbers) -> None:
        if rows.any():
            check_envelopes(self.sized(rows))

    def skip(self, kind: DataType, rows: Numbers) -> None:
        if kind.kind in FLOATS:
            self._advance(rows * np.dtype(FLOATS[kind.kind]).itemsize)
        elif kind.kind in (*INTEGERS, "boolean"):
            self.varints(rows)
        else:
            self.spans(rows)

    def values(self, kind: DataType, rows: Numbers) -> Array:
        """A column that is null in the other rows."""
        if kind.kind == "boolean":
            if (flags := self.fixed(1, rows).ravel()).max() > 1:
                raise ValueError("not a boolean")
            return pa.array(flags.view(bool), mask=~rows)
        if kind.kind in INTEGERS:
            ticks = pa.array(self.varints(rows), mask=~rows).cast(_ticks(kind))
            return cast_exactly(ticks.view(arrow_type(kind)), kind)
        if kind.kind in FLOATS:
            layout = np.dtype(FLOATS[kind.kind])
            return pa.array(self.fixed(layout.itemsize, rows).view(layout).ravel(), mask=~rows)
        if kind.kind == "binary":
            return self.sized(rows).cast(pa.binary())
        texts = self.sized(rows).cast(TEXT)
        return from_json_text(texts, kind) if kind.kind in NESTED else from_text(texts, kind)

    def _advance(self, sizes: Numbers) -> None:
        if (sizes < 0).any() or (sizes > self.ends - self.at).any():
            raise ValueError("a value runs past its frame")
        self.at += sizes


def _ticks(kind: DataType) -> Array:
    return pa.int32() if kind.kind in ("int", "date") else pa.int64()
