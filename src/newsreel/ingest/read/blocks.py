"""Rows as read from a file, before their columns have types; and their place on disk."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from newsreel.ingest.read.content import read_range, write_scratch
from newsreel.ingest.report import shown

BLOCK_BYTES = 2 << 20
# Bounds a block of many short or absent values, which takes far more memory than its bytes.
BLOCK_CELLS = 1 << 20


class Cells(enum.Enum):
    """What the columns of a block hold."""

    TEXT = "text"
    JSON = "json"
    TYPED = "typed"


class Fault(NamedTuple):
    """Why a row cannot be ingested. `column` is a name, a field's number or a character's."""

    column: int | str | None
    reason: str


def repeat_reason(key: object) -> str:
    return (
        f"the key {shown(key)} is repeated, and only one of its values can be kept. "
        "Correct it, or pass --repeated-keys last."
    )


_decode_notes = msgspec.msgpack.Decoder(tuple[dict[int, Fault], list[str], list[str]]).decode


@dataclass
class RawRows:
    """Consecutive rows. A row that could not be read is null in `columns`, and in `faults`.

    `texts` spells each row the same way however the file was cut into blocks. It tells whether
    the row was ingested before, and stands for it in a table of bad rows. `quoted` says which
    cells of a CSV file were in quotes, for the columns that have any.
    """

    columns: dict[str, pa.Array]
    lines: pa.Array
    texts: pa.Array
    faults: dict[int, Fault] = field(default_factory=dict)
    quoted: dict[str, pa.Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    def with_constants(self, values: Mapping[str, str | None]) -> "RawRows":
        constants = {
            source: pa.repeat(pa.scalar(value, pa.string()), len(self))
            for source, value in values.items()
        }
        return replace(self, columns=self.columns | constants)

    def where(self, is_kept: np.ndarray) -> "RawRows":
        """Every row with a fault must be kept."""
        kept = np.flatnonzero(is_kept)
        return RawRows(
            {key: column.take(kept) for key, column in self.columns.items()},
            self.lines.take(kept),
            self.texts.take(kept),
            {int(np.searchsorted(kept, row)): fault for row, fault in self.faults.items()},
            {key: mask.take(kept) for key, mask in self.quoted.items()},
        )

    def slice(self, begin: int, end: int) -> "RawRows":
        return RawRows(
            {name: column[begin:end] for name, column in self.columns.items()},
            self.lines[begin:end],
            self.texts[begin:end],
            {row - begin: fault for row, fault in self.faults.items() if begin <= row < end},
            {name: mask[begin:end] for name, mask in self.quoted.items()},
        )


class Spill:
    """The blocks of one file, kept in a temporary file that other spills may share."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: list[tuple[int, int, int]] = []
        self.rows = 0
        # Columns that have one value for the whole file, by their sources.
        self.constants: dict[str, str | None] = {}

    def add(self, block: RawRows) -> None:
        notes = msgspec.msgpack.encode((block.faults, list(block.columns), list(block.quoted)))
        arrays = [block.lines, block.texts, *block.columns.values(), *block.quoted.values()]
        batch = pa.record_batch(arrays, [""] * len(arrays))
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch, custom_metadata={"notes": notes})
        data = sink.getvalue()
        self._places.append((self._file.tell(), len(data), len(block)))
        write_scratch(self._file, data)
        self.rows += len(block)

    def blocks(self, begin: int = 0, end: int | None = None) -> Iterator[tuple[int, RawRows]]:
        """The rows from `begin` to `end`; each block comes with the number of its first row."""
        end = self.rows if end is None else end
        first = 0
        for offset, size, rows in self._places:
            low, high = max(begin - first, 0), min(end - first, rows)
            if low < high:
                block = self._read(offset, size).slice(low, high)
                yield first + low, block.with_constants(self.constants)
            first += rows

    def _read(self, offset: int, size: int) -> RawRows:
        reader = pa.ipc.open_stream(read_range(self._file, offset, size))
        batch, metadata = reader.read_next_batch_with_custom_metadata()
        lines, texts, *arrays = batch.columns
        faults, names, masked = _decode_notes(metadata[b"notes"])
        columns = dict(zip(names, arrays, strict=False))
        quoted = dict(zip(masked, arrays[len(names) :], strict=True))
        return RawRows(columns, lines, texts, faults, quoted)
