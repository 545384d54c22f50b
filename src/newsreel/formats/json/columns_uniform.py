"""JSON lines that all have the same keys in the same order, as our writers make them, to Arrow.

There the commas alone say where each value lies, so whole columns are cut out and converted
with no parser. Every byte is still checked: a line is its keys, exactly, around values that are
each a plain scalar of the column's type. Anything else is left to a real parser.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import Array, Numbers, offsets_and_bytes, places_among, slices
from newsreel.formats.arrow.types import arrow_type, cast_exactly
from newsreel.formats.json.columns_out import needs_escape
from newsreel.model.schema import DataType

_COMMA, _QUOTE, _MINUS, _ZERO = b',"-0'
_WORD = 8
_EACH_BYTE = 0x0101010101010101
_NULL = int.from_bytes(b"null", "little")
_INTEGERS = ("int", "bigint")
_TEXTS = ("string", "binary", "date", "timestamp", "timestamp_ntz")
_INTEGER = r"-?(0|[1-9]\d*)"
_SPELLINGS = {
    "boolean": "true|false",
    "double": _INTEGER + r"(\.\d+)?([eE][+-]?\d+)?",
    **dict.fromkeys(_INTEGERS, _INTEGER),
}
_decode_keys = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class NotUniformError(ValueError):
    """The lines may well be valid, but need a parser."""


def read_uniform(
    data: Numbers, starts: Numbers, stops: Numbers, kinds: Mapping[str, DataType]
) -> dict[str, Array]:
    """A column for each key of these lines. What JSON quotes, such as a date, stays text.

    Other lines may lie between them, if those have no commas.
    """
    names = list(_decode_keys(data[starts[0] : stops[0]].data))
    _require(names and all(n in kinds and kinds[n].kind in (*_TEXTS, *_SPELLINGS) for n in names))
    begins, ends = _spans(data, starts, stops, names)
    columns = {}
    sizes = ends - begins
    fits_a_word = (sizes.max(axis=1) <= _WORD) & (ends[:, 0] >= _WORD)
    short = [at for at, n in enumerate(names) if kinds[n].kind in _INTEGERS and fits_a_word[at]]
    for at, numbers, nulls in zip(short, *_integers(data, ends[short], sizes[short]), strict=True):
        column = pa.Array.from_buffers(pa.int64(), len(numbers), [nulls, pa.py_buffer(numbers)])
        columns[names[at]] = cast_exactly(column, kinds[names[at]])
    for at, name in enumerate(names):
        if name not in columns:
            kind = kinds[name]
            read = _strings if kind.kind in _TEXTS else functools.partial(_bare_values, kind)
            columns[name] = _read_column(data, begins[at], ends[at], read)
    return columns


def _spans(
    data: Numbers, starts: Numbers, stops: Numbers, names: list[str]
) -> tuple[Numbers, Numbers]:
    """Where each value begins and ends, in a row for each name."""
    count, inner = len(starts), len(names) - 1
    commas = np.flatnonzero(data == _COMMA)
    if len(commas) > count * inner:
        commas = commas[data[commas + 1] == _QUOTE]  # The others may be inside text.
    _require(len(commas) == count * inner)
    edges = np.empty((inner + 2, count), np.int64)
    edges[0], edges[1:-1], edges[-1] = starts, commas.reshape(count, inner).T, stops - 2
    keys = [b",%s:" % msgspec.json.encode(name) for name in names]
    keys[0] = b"{" + keys[0][1:]
    begins, ends = edges[:-1] + np.array([[len(key)] for key in keys]), edges[1:]
    # This also keeps every comma within its own line.
    _require((begins < ends).all())
    for key, places in zip([*keys, b"}"], edges, strict=True):
        _require(_windows(data, f"V{len(key)}")[places].tobytes() == key * count)
    return begins, ends


def _integers(data: Numbers, ends: Numbers, sizes: Numbers) -> tuple[Numbers, list[Any]]:
    """Rows of integers of up to eight characters, each converted within one 64-bit word.

    Returns their values and Arrow's masks of nulls.
    """
    if not len(ends):
        return ends, []
    words = _windows(data, "V8")[ends - _WORD].view("<u8")
    spare_bits = ((_WORD - sizes) << 3).view(np.uint64)
    words >>= spare_bits
    # The word alone cannot tell "null" from "null" followed by NUL bytes.
    valid = (words != _NULL) | (sizes != len("null"))
    negative = words.astype(np.uint8) == _MINUS
    sign_bits = negative.view(np.uint8) << 3
    words >>= sign_bits
    spare_bits += sign_bits
    wrong = (words.astype(np.uint8) == _ZERO) & (spare_bits < 56) | (spare_bits > 56)
    words ^= _ZERO * _EACH_BYTE
    words <<= spare_bits
    words *= valid
    above_nine = (words + 0x76 * _EACH_BYTE | words) & 0x80 * _EACH_BYTE
    _require(not (wrong.any() or above_nine.any()))
    # Neighbours are joined: digits into pairs, those into fours, and those into the number.
    for digits, mask in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF)):
        words *= (10**digits << 8 * digits) + 1
        words >>= 8 * digits
        words &= mask
    numbers = words.view(np.int64)
    numbers *= 1 - 2 * negative.view(np.int8)
    masks = zip(valid.all(axis=1), np.packbits(valid, axis=1, bitorder="little"), strict=True)
    return numbers, [None if is_full else pa.py_buffer(mask) for is_full, mask in masks]


def _read_column(
    data: Numbers, begins: Numbers, ends: Numbers, read: Callable[..., Array]
) -> Array:
    nulls = ends - begins == len("null")
    nulls[nulls] = _windows(data, "<u4")[begins[nulls]] == _NULL
    if not nulls.any():
        return read(data, begins, ends)
    valid = ~nulls
    return read(data, begins[valid], ends[valid]).take(places_among(valid))


def _strings(data: Numbers, begins: Numbers, ends: Numbers) -> Array:
    last = ends - 1
    _require(((data[begins] == _QUOTE) & (data[last] == _QUOTE) & (begins < last)).all())
    strings = slices(data, begins + 1, last)
    _require(not needs_escape(offsets_and_bytes(strings)[1]).any())
    return strings.cast(pa.string())


def _bare_values(kind: DataType, data: Numbers, begins: Numbers, ends: Numbers) -> Array:
    if not len(begins):
        return pa.array([], arrow_type(kind))
    texts = slices(data, begins, ends).cast(pa.string())
    _require(pc.all(pc.match_substring_regex(texts, f"^({_SPELLINGS[kind.kind]})$")).as_py())
    return cast_exactly(texts, kind)


def _windows(data: Numbers, dtype: str) -> Numbers:
    """A view with an item of this type starting at every byte."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


def _require(holds: object) -> None:
    if not holds:
        raise NotUniformError
