"""Key mapping for a whole Arrow column, agreeing with `mapping` for each value."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats import mapping as rules
from newsreel.formats.arrow.buffers import BYTES, TEXT, Array, Numbers, offsets_and_bytes, whole

# With fewer keys than this still being hashed, a numpy step costs more than plain Python.
_FEW_KEYS = 16


def partitions_of(column: Array, journals: Sequence[str], mapping: str = "modulo") -> Numbers:
    """For each key, an index into `journals`, which are in ascending order of name."""
    rules.check_keyed_mapping(mapping)
    column = whole(column)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        return _choose(_hashes(_key_bytes(column)), journals, mapping)
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    chosen = _choose(_hashes(_key_bytes(encoded.dictionary)), journals, mapping)
    partitions: Numbers = chosen[encoded.indices.to_numpy()]
    return partitions


def split_by_partition(partitions: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Each partition that occurs, with its rows in their order."""
    counts = np.bincount(partitions)
    # numpy sorts narrow integers by radix, several times as fast.
    order = np.argsort(partitions.astype(np.min_scalar_type(len(counts))), kind="stable")
    present = np.flatnonzero(counts)
    return zip(present.tolist(), np.split(order, counts[present].cumsum()[:-1]), strict=False)


def _key_bytes(keys: Array) -> Array:
    kind = keys.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_date32(kind):
        keys = keys.cast(TEXT)
    elif kind == pa.float32():
        # By its shortest digits, so that the float 0.1 goes where the double 0.1 does.
        return _key_bytes(keys.cast(TEXT).cast(pa.float64()))
    elif kind not in (pa.string(), pa.binary(), TEXT, BYTES, pa.string_view(), pa.binary_view()):
        return pa.array(map(rules.key_bytes, keys.to_pylist()), BYTES, size=len(keys))
    return keys.cast(BYTES).fill_null(b"")


def _hashes(keys: Array) -> Numbers:
    bounds, data = offsets_and_bytes(keys)
    lengths = np.diff(bounds)
    hashes = np.full(len(keys), rules.FNV_START, np.uint32)
    rows = np.flatnonzero(lengths)
    position = 0
    while len(rows) > _FEW_KEYS:
        hashes[rows] = (hashes[rows] ^ data[bounds[rows] + position]) * np.uint32(rules.FNV_PRIME)
        position += 1
        rows = rows[lengths[rows] > position]
    for row in rows.tolist():
        hashes[row] = rules.fnv1a(keys[row].as_py())
    return hashes


def _choose(hashes: Numbers, journals: Sequence[str], mapping: str) -> Numbers:
    if mapping == "modulo":
        return (hashes % len(journals)).astype(np.int32)
    chosen = np.zeros(len(hashes), np.int32)
    best = np.zeros_like(hashes)
    for index, name in enumerate(journals):
        weights = hashes ^ np.uint32(rules.journal_hash(name))
        chosen[weights > best] = index
        np.maximum(best, weights, out=best)
    return chosen
