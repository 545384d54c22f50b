"""Moving between bytes, numpy and Arrow's arrays of text without a loop over the values."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Array: TypeAlias = Any
Numbers: TypeAlias = NDArray[Any]

TEXT = pa.large_string()
BYTES = pa.large_binary()


def whole(column: Array) -> Array:
    """A column as one array."""
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def offsets_and_bytes(array: Array) -> tuple[Numbers, Numbers]:
    """The bytes of all values of a large text or binary array, and where each begins and ends."""
    _, offsets, data = array.buffers()
    if not len(array):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
    return bounds - bounds[0], np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]


def from_offsets(bounds: Numbers, data: Any, kind: Any = BYTES) -> Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(bounds, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind, len(bounds) - 1, buffers)


def from_matrix(rows: Numbers, kind: Any = BYTES) -> Array:
    """A value for each row of a matrix of bytes."""
    count, width = rows.shape
    return from_offsets(np.arange(count + 1) * width, np.ascontiguousarray(rows).ravel(), kind)


def bounds_of(lengths: Numbers) -> Numbers:
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=bounds[1:])
    return bounds


def slices(data: Any, begins: Numbers, ends: Numbers) -> Array:
    """The given spans of `data`, which ascend and do not overlap."""
    if not len(begins):
        return pa.array([], BYTES)
    spans_and_gaps = from_offsets(np.column_stack((begins, ends)).ravel(), data)
    return spans_and_gaps.take(np.arange(0, 2 * len(begins), 2))


def join_frames(frames: Array) -> bytes:
    """All values of a large text or binary array, one after another."""
    return offsets_and_bytes(whole(frames))[1].tobytes()


def concat(*parts: Any, kind: Any = TEXT) -> Array:
    """Join arrays and constants row by row. A null in any part gives null."""
    values = [pa.scalar(p, kind) if isinstance(p, str | bytes) else p for p in (*parts, "")]
    return pc.binary_join_element_wise(*values)


def mask_of(condition: Array) -> Numbers:
    """A boolean array as numpy, where null is false."""
    mask: Numbers = condition.fill_null(False).to_numpy(zero_copy_only=False)
    return mask


def keep_where(valid: Any, array: Array) -> Array:
    """`array`, but null wherever `valid` is false."""
    return pc.if_else(valid, array, pa.scalar(None, array.type))


def places_among(present: Numbers) -> Array:
    """Indices with which `take` spreads values over the true places, with nulls between."""
    return pa.array(present.cumsum() - 1, mask=~present)


def list_parts(array: Array) -> tuple[Numbers, Array]:
    """The items of a list or map array, and the bounds of each row among them."""
    if pa.types.is_map(array.type):
        entry = pa.struct([array.type.key_field, array.type.item_field])
        array = array.cast(pa.list_(entry))
    return bounds_of(pc.list_value_length(array).fill_null(0).to_numpy()), array.flatten()


def join_lists(bounds: Numbers, items: Array, separator: str) -> Array:
    lists = pa.LargeListArray.from_arrays(bounds, items)
    return pc.binary_join(lists, pa.scalar(separator, items.type))
