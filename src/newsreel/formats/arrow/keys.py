"""Key mapping for a whole Arrow column, agreeing with `mapping` for each value."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import BYTES, TEXT, Array, Numbers, offsets_and_bytes, whole
from newsreel.formats.arrow.codec import identities
from newsreel.formats.arrow.types import conform, conform_fields, from_arrow_schema, to_arrow_schema
from newsreel.formats.json.columns_out import json_text
from newsreel.formats.json.values import loads
from newsreel.formats.keys import mapping as rules
from newsreel.formats.keys.latest_key import LatestKey
from newsreel.formats.keys.table_key import TableKey
from newsreel.model.schema import parse_type

_HASHED_AS_THEY_ARE = ("boolean", "int", "bigint", "string", "date")
# With fewer keys than this still being hashed, a numpy step costs more than plain Python.
_FEW_KEYS = 16


def partitions_of(column: Array, journals: Sequence[str], mapping: str = "modulo") -> Numbers:
    """For each key, an index into `journals`, which are in ascending order of name."""
    rules.check_keyed_mapping(mapping)
    column = whole(column)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return _partitions(column, _key_bytes, journals, mapping)


def table_partitions(key: TableKey, batch: Any) -> Numbers:
    """`key.partition_of` for each row of a record batch or table. Raises RecordError."""
    if key.column not in batch.schema.names:
        return np.full(batch.num_rows, key.partition_for(None), np.int32)
    given = batch.select([key.column])
    # With no schema, the column is stored as the type that it has.
    kind = key.kind if key.has_schema else parse_type(from_arrow_schema(given.schema)[key.column])
    assert kind is not None

    def spelled(keys: Array) -> Array:
        if key.kind is None or kind.kind in _HASHED_AS_THEY_ARE:
            return _key_bytes(keys)
        texts = json_text(keys, kind, key.column).fill_null("null").to_pylist()
        exact = key.has_schema and kind.holds("decimal")
        return pa.array([key.hashed(loads(text, exact)) for text in texts], BYTES)

    column = conform(whole(given.column(0)), kind, key.column)
    return _partitions(column, spelled, key.partitions, "modulo")


def latest_partitions(key: LatestKey, batch: Any) -> Numbers:
    """`key.partition_of` for each row of a record batch or table. Raises RecordError."""
    given = batch.select([name for name in key.columns if name in batch.schema.names])
    if not (key.has_schema and key.columns):
        rows = given.to_pylist() if given.num_columns else [{}] * batch.num_rows
        return partitions_of(pa.array(map(key.hashed, rows), BYTES), key.partitions)
    columns = conform_fields(key.kind, given.schema.names, given.columns, batch.num_rows)
    held = pa.record_batch(columns, schema=to_arrow_schema(key.types))
    return partitions_of(identities(held, key.columns), key.partitions)


def hashed_keys(column: Array) -> list[bytes]:
    """For each value, a key that `mapping` sends where `partitions_of` does."""
    plain = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    return list(_key_bytes(plain).to_pylist())


def _partitions(
    column: Array, spelled: Callable[[Array], Array], journals: Sequence[str], mapping: str
) -> Numbers:
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        return _choose(_hashes(spelled(column)), journals, mapping)
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    chosen = _choose(_hashes(spelled(encoded.dictionary)), journals, mapping)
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
