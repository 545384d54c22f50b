"""Changing the values inside a nested column, and leaving its shape as it is."""

from collections.abc import Sequence

import pyarrow as pa

from newsreel.formats.arrow.buffers import Array, list_parts


def parts_of(column: Array) -> list[tuple[str | None, Array]]:
    """A struct's fields by name, or the values of a list or a map. A scalar has none."""
    if pa.types.is_struct(column.type):
        return list(zip(column.type.names, column.flatten(), strict=True))
    if pa.types.is_map(column.type):
        return [(None, list_parts(column)[1].field(1))]
    return [(None, column.flatten())] if hasattr(column.type, "value_field") else []


def with_parts(column: Array, parts: Sequence[Array]) -> Array:
    """The column with others in the place of its `parts_of`."""
    nulls = column.is_null()
    if pa.types.is_struct(column.type):
        return pa.StructArray.from_arrays(parts, column.type.names, mask=nulls)
    bounds, items = list_parts(column)
    offsets = pa.array(bounds, pa.int32())
    if pa.types.is_map(column.type):
        return pa.MapArray.from_arrays(offsets, items.field(0), parts[0], mask=nulls)
    return pa.ListArray.from_arrays(offsets, parts[0], mask=nulls)
