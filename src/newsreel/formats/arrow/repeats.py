"""Finds a key that a map has twice. Arrow allows that, but readers would see only one value."""

import numpy as np
import pyarrow as pa

from newsreel.formats.arrow.buffers import Array, list_parts, whole


def repeated_keys(column: Array) -> dict[int, object]:
    """One for each row that has any, at any depth."""
    found: dict[int, object] = {}
    if not (pa.types.is_nested(column.type) and "map<" in str(column.type)):
        return found
    column = whole(column)
    if pa.types.is_struct(column.type):
        for field in column.flatten():
            found |= repeated_keys(field)
    elif pa.types.is_map(column.type) or hasattr(column.type, "value_field"):
        bounds, items = list_parts(column)
        rows = np.repeat(np.arange(len(column)), np.diff(bounds))
        if pa.types.is_map(column.type):
            keys, items = items.flatten()
            pairs = rows * len(keys) + keys.dictionary_encode().indices.to_numpy()
            later = np.delete(np.arange(len(keys)), np.unique(pairs, return_index=True)[1])
            found = {int(rows[at]): keys[at].as_py() for at in later.tolist()}
        found |= {int(rows[at]): key for at, key in repeated_keys(items).items()}
    return found
