"""An Arrow batch as frames for each partition."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from newsreel.formats.arrow.buffers import Numbers, offsets_and_bytes
from newsreel.formats.arrow.codec import encode_frames
from newsreel.formats.arrow.keys import partitions_of, split_by_partition
from newsreel.formats.arrow.uuids import next_uuids
from newsreel.formats.framing import Framing
from newsreel.formats.key_column import agreed_key
from newsreel.formats.uuids import CONTINUE_TXN, Producer
from newsreel.messages.publish.partitions import Partitions
from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.wire.messages import MAX_INLINE_BYTES

# Enough to make Arrow's calls cheap, and few enough to stay in the processor's cache.
_ROWS_AT_A_TIME = 1 << 14


def encode_partitions(
    partitions: Partitions, batch: Any, key: str | None, producer: Producer | None
) -> Iterator[tuple[str, Framing, bytes]]:
    """Runs of whole frames with their journals. With a `producer`, they are a transaction's."""
    if not isinstance(batch, pa.RecordBatch | pa.Table):
        if not hasattr(batch, "__arrow_c_stream__"):
            raise InvalidInputError(f"pass an Arrow batch or table, not a {type(batch).__name__}.")
        batch = pa.table(batch)
    names = batch.schema.names
    key = agreed_key(partitions.key_column, key, None)
    if key is not None and key not in names:
        raise InvalidInputError(
            f"the batch has no key column {key!r}.{suggestion(str(key), names)}"
        )
    for first in range(0, batch.num_rows, _ROWS_AT_A_TIME):
        rows = batch.slice(first, _ROWS_AT_A_TIME)
        for framing, grouped, counts in _split(partitions, rows, key):
            stamps = next_uuids(producer, grouped.num_rows, CONTINUE_TXN) if producer else None
            frames = encode_frames(framing, grouped, stamps)
            for journal, count in counts.items():
                for piece in _appends(frames[:count]):
                    yield journal, framing, piece
                frames = frames[count:]


def _split(
    partitions: Partitions, batch: Any, key: str | None
) -> Iterator[tuple[Framing, Any, dict[str, int]]]:
    """For each framing, its rows grouped by journal, and how many each journal has.

    Encoding them together costs the same however many partitions there are.
    """
    if key is None or partitions.mapping == "random" or len(partitions.names) == 1:
        journal, framing = partitions.choose_any()
        yield framing, batch, {journal: batch.num_rows}
        return
    chosen = partitions_of(batch.column(key), partitions.names, partitions.mapping)
    # By identity, since a user's framing need not be hashable.
    shares: dict[int, tuple[Framing, dict[str, Numbers]]] = {}
    for partition, indices in split_by_partition(chosen):
        journal, framing = partitions.targets[partition]
        shares.setdefault(id(framing), (framing, {}))[1][journal] = indices
    for framing, share in shares.values():
        counts = {journal: len(indices) for journal, indices in share.items()}
        yield framing, batch.take(np.concatenate(list(share.values()))), counts


def _appends(frames: Any) -> Iterator[bytes]:
    bounds, data = offsets_and_bytes(frames)
    first = 0
    while first < len(frames):
        fitting = int(np.searchsorted(bounds, bounds[first] + MAX_INLINE_BYTES, "right")) - 1
        stop = max(first + 1, fitting)
        yield data[bounds[first] : bounds[stop]].tobytes()
        first = stop
