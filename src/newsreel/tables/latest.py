"""Tables of changes, such as aggregates, which read back as the latest row for each key."""

import urllib.parse
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from newsreel.formats.arrow.codec import identities
from newsreel.model.labels import escape_value, values_of
from newsreel.model.spec import JournalSpec
from newsreel.model.table import LATEST_PER

_COMPACT_ROWS = 1 << 18


def latest_label(columns: Sequence[str]) -> dict[str, Any]:
    return {LATEST_PER: list(map(escape_value, columns)) or ""}


def latest_per(spec: JournalSpec) -> list[str] | None:
    """The columns of the key; None if every row of the journal counts."""
    names = values_of(spec.labels, LATEST_PER)
    return [urllib.parse.unquote(name) for name in names if name] if names else None


def keep_latest(batches: Iterable[Any], columns: Sequence[str]) -> list[Any]:
    """The last row of each key. Memory follows the number of keys, not of rows."""
    held: list[Any] = []
    count, limit = 0, _COMPACT_ROWS
    for batch in batches:
        held.append(batch)
        count += batch.num_rows
        if count > limit:
            held = _compact(held, columns)
            count = sum(batch.num_rows for batch in held)
            limit = max(_COMPACT_ROWS, 2 * count)
    return _compact(held, columns) if count else []


def _compact(batches: list[Any], columns: Sequence[str]) -> list[Any]:
    rows = pa.Table.from_batches(batches)
    keys = pa.chunked_array([identities(batch, columns) for batch in batches])
    places = pa.table({"key": keys, "place": np.arange(rows.num_rows)})
    last = places.group_by("key").aggregate([("place", "max")])["place_max"].to_numpy()
    return list(rows.take(np.sort(last)).to_batches())
