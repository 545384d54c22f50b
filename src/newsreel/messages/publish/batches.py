"""An Arrow batch as frames for each partition."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from newsreel.formats.arrow.buffers import Numbers, offsets_and_bytes, whole
from newsreel.formats.arrow.codec import encode_frames
from newsreel.formats.arrow.frames import from_frame
from newsreel.formats.arrow.keys import (
    hashed_keys,
    latest_partitions,
    partitions_of,
    split_by_partition,
    table_partitions,
)
from newsreel.formats.arrow.repeats import repeated_keys
from newsreel.formats.arrow.uuids import next_uuids
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import Framing
from newsreel.formats.keys.label import agreed_key
from newsreel.formats.keys.latest_key import LatestKey
from newsreel.formats.keys.table_key import TableKey
from newsreel.formats.uuids import CONTINUE_TXN, Producer
from newsreel.messages.publish.outbox import Piece
from newsreel.messages.publish.partitions import Partitions
from newsreel.messages.publish.rerouting import Keys
from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.wire.messages import MAX_INLINE_BYTES

# Enough to make Arrow's calls cheap, and few enough to stay in the processor's cache.
_ROWS_AT_A_TIME = 1 << 14


def as_rows(batch: Any) -> Any:
    """A batch or table, which unlike a stream can be encoded twice."""
    if isinstance(batch, pa.RecordBatch | pa.Table):
        return batch
    if not hasattr(batch, "__arrow_c_stream__"):
        raise InvalidInputError(f"pass an Arrow batch or table, not a {type(batch).__name__}.")
    return from_frame(batch)


def encode_partitions(
    partitions: Partitions, batch: Any, key: str | None, producer: Producer | None
) -> Iterator[Piece]:
    """Runs of whole frames with their journals. With a `producer`, they are a transaction's."""
    key = key_column(partitions, key, batch.schema.names)
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        for repeated in repeated_keys(column).values():
            raise RecordError(
                f"a map in column {name!r} has the key {repeated!r:.80} twice. Keep one."
            )
    rows_tell = partitions.rule is not None and partitions.rule.kind is not None
    for first in range(0, batch.num_rows, _ROWS_AT_A_TIME):
        rows = batch.slice(first, _ROWS_AT_A_TIME)
        for framing, grouped, counts in _split(partitions, rows, key):
            stamps = next_uuids(producer, grouped.num_rows, CONTINUE_TXN) if producer else None
            # A copy, since the caller may fill the same memory again.
            keys = None if rows_tell or not key else pa.concat_arrays([whole(grouped.column(key))])
            frames, at = encode_frames(framing, grouped, stamps, keys), 0
            for journal, count in counts.items():
                for piece, size in _appends(frames[at : at + count]):
                    note = keys and Keys(functools.partial(hashed_keys, keys[at : at + size]))
                    yield journal, piece, note
                    at += size


def key_column(partitions: Partitions, key: str | None, names: list[str]) -> str | None:
    rule = partitions.rule
    if isinstance(rule, LatestKey):
        if key is not None and [key] != rule.columns:
            raise InvalidInputError(
                f"the table keeps the latest row for each {rule.columns}, so rows keyed by "
                f"{key!r} would go to the wrong partitions. Leave the key out."
            )
        return None
    key = agreed_key(rule.column if rule else None, key, None)
    if key is not None and key not in names:
        raise InvalidInputError(
            f"the batch has no key column {key!r}.{suggestion(str(key), names)}"
        )
    return key


def _split(
    partitions: Partitions, batch: Any, key: str | None
) -> Iterator[tuple[Framing, Any, dict[str, int]]]:
    """For each framing, its rows grouped by journal, and how many each journal has.

    Encoding them together costs the same however many partitions there are.
    """
    if (chosen := chosen_partitions(partitions, batch, key)) is None:
        journal, framing = partitions.choose_any()
        yield framing, batch, {journal: batch.num_rows}
        return
    # By identity, since a user's framing need not be hashable.
    shares: dict[int, tuple[Framing, dict[str, Numbers]]] = {}
    for partition, indices in split_by_partition(chosen):
        journal, framing = partitions.target(partition)
        shares.setdefault(id(framing), (framing, {}))[1][journal] = indices
    for framing, share in shares.values():
        counts = {journal: len(indices) for journal, indices in share.items()}
        yield framing, batch.take(np.concatenate(list(share.values()))), counts


def chosen_partitions(partitions: Partitions, batch: Any, key: str | None) -> Numbers | None:
    """Each row's partition, or None if any one will do for all."""
    rule, names = partitions.rule, partitions.names
    if key is not None:
        partitions.meet_key()
    if len(rule.partitions if rule else names) == 1:
        return None
    if isinstance(rule, TableKey):
        return table_partitions(rule, batch)
    if rule is not None:
        return latest_partitions(rule, batch)
    if key is None or partitions.mapping == "random":
        return None
    return partitions_of(batch.column(key), names, partitions.mapping)


def _appends(frames: Any) -> Iterator[tuple[bytes, int]]:
    """Pieces that travel in one message where they can, and how many frames each has."""
    bounds, data = offsets_and_bytes(frames)
    first = 0
    while first < len(frames):
        fitting = int(np.searchsorted(bounds, bounds[first] + MAX_INLINE_BYTES, "right")) - 1
        stop = max(first + 1, fitting)
        yield data[bounds[first] : bounds[stop]].tobytes(), stop - first
        first = stop
