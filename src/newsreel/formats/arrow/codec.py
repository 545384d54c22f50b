"""Arrow batches to a journal's bytes and back, for any framing.

Each built-in framing has a path that works a column at a time. Frames that it cannot read, and
framings without one, go a record at a time through the framing's own `decode`.
"""

import dataclasses
import functools
import importlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import (
    BYTES,
    Array,
    Numbers,
    from_offsets,
    join_frames,
    offsets_and_bytes,
)
from newsreel.formats.arrow.envelopes import sealed_keys
from newsreel.formats.arrow.types import (
    arrow_type,
    conform_fields,
    from_arrow_schema,
    to_arrow_schema,
)
from newsreel.formats.arrow.uuids import parse_uuids
from newsreel.formats.errors import BadRecordError, OnBad, bad_record, newer_record
from newsreel.formats.evolved import EvolvedFraming
from newsreel.formats.framing import (
    AVRO,
    CSV,
    JSON_LINES,
    MAX_RECORD_BYTES,
    NOTHING,
    PARSE_ERRORS,
    PROTOBUF,
    Framing,
    record_too_large,
    without_envelope,
)
from newsreel.formats.json import columns_in, columns_out
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.json.values import dumps, loads
from newsreel.formats.undecoded import Oversized, Undecoded
from newsreel.formats.uuids import ACK_TXN, NIL, is_acknowledgement
from newsreel.formats.values import fitter
from newsreel.model.errors import InvalidInputError, NewerFormatError, suggestion
from newsreel.model.schema import DataType, Schema, row_type
from newsreel.model.table import ENVELOPE_KEY
from newsreel.store.base import in_blocks

__all__ = [
    "Rows",
    "arrow_type",
    "decode_batch",
    "decode_chunks",
    "encode_batch",
    "encode_frames",
    "from_arrow_schema",
    "identities",
    "join_frames",
    "to_arrow_schema",
]

BLOCK_BYTES = 4 << 20
# Parsers give up somewhere beyond this, at a depth that depends on the caller's stack.
MAX_JSON_DEPTH = 256
_BOTH_WAYS = {CSV: "csv.columns", PROTOBUF: "protobuf.columns", AVRO: "avro.columns"}
_READERS = {JSON_LINES: "json.columns_in", **_BOTH_WAYS}
_WRITERS = {JSON_LINES: "json.columns_out", **_BOTH_WAYS}
# One odd frame sends no more than this many others down the slow path.
_SLOW_RUN = 512


@dataclasses.dataclass(frozen=True)
class Rows:
    """Decoded frames, with an entry in each array for every one: rows, ACKs and bad records.

    A clock of 0 means no UUID. `end` is the offset after the last whole frame. `batch` holds
    nulls in place of ACKs and bad records, so use `take`.
    """

    batch: Any
    offsets: Numbers
    producers: Numbers
    clocks: Numbers
    flags: Numbers
    end: int
    bad: dict[int, BadRecordError]
    ends: Numbers

    def __len__(self) -> int:
        return len(self.offsets)

    def kept(self, chosen: Any = None, on_bad: OnBad = None) -> Numbers:
        """The indices of the rows among `chosen`, a mask or indices. Reports its bad records."""
        indices: Numbers = np.arange(len(self))
        if chosen is not None:
            indices = indices[chosen]
        indices = indices[self.flags[indices] != ACK_TXN]
        if self.bad:
            is_bad = np.isin(indices, list(self.bad))
            for index in indices[is_bad].tolist():
                if on_bad is None:
                    raise self.bad[index]
                on_bad(self.bad[index])
            indices = indices[~is_bad]
        return np.asarray(indices)

    def take(self, chosen: Any = None, on_bad: OnBad = None) -> Any:
        """The rows among `chosen`. A bad record among them raises, or goes to `on_bad`."""
        indices = self.kept(chosen, on_bad)
        if len(indices) and (np.diff(indices) == 1).all():
            return self.batch.slice(indices[0], len(indices))
        return _take(self.batch, indices)

    def subset(self, indices: Numbers) -> "Rows":
        """Only the entries at these ascending indices. It keeps no others in memory."""
        if len(indices) == len(self):
            return self
        fields = (self.offsets, self.producers, self.clocks, self.flags)
        offsets, producers, clocks, flags = (field[indices] for field in fields)
        places = np.flatnonzero(np.isin(indices, list(self.bad))).tolist()
        bad = {place: self.bad[int(indices[place])] for place in places}
        batch, ends = _take(self.batch, indices), self.ends[indices]
        return Rows(batch, offsets, producers, clocks, flags, self.end, bad, ends)


def _take(batch: Any, indices: Numbers) -> Any:
    # With no columns, Arrow's `take` loses the number of rows.
    return batch.take(indices) if batch.num_columns else batch.slice(0, len(indices))


def encode_batch(framing: Framing, batch: Any, uuids: Numbers | None = None) -> bytes:
    """A record batch or table as frames. Columns are found by name; absent ones are null."""
    return join_frames(encode_frames(framing, batch, uuids))


def encode_frames(
    framing: Framing, batch: Any, uuids: Numbers | None = None, keys: Array | None = None
) -> Array:
    """A large binary array with one frame a row. Raises RecordError if any does not fit.

    `keys` go in envelopes, if the framing has a place for those.
    """
    if not batch.num_rows:
        return pa.array([], BYTES)
    schema = framing.schema or from_arrow_schema(batch.schema)
    row = row_type(schema)
    columns = conform_fields(row, batch.schema.names, batch.columns, batch.num_rows)
    if framing.schema is None:
        framing = framing._with_schema(schema)
    elif isinstance(framing, EvolvedFraming):
        given = {slot.stored[0]: c for slot, c in zip(framing.live.values(), columns, strict=True)}
        framing = framing.writer
        row = framing._row
        columns = [
            given[name] if name in given else pa.nulls(batch.num_rows, arrow_type(kind))
            for name, kind in row.fields
        ]
    if isinstance(framing, JsonFraming):
        framing.check_no_envelope(framing.schema)
    writer = _bulk_path(_WRITERS, framing)
    sealed = (
        None if keys is None or framing.uuid_key == ENVELOPE_KEY else sealed_keys(framing, keys)
    )
    frames = (writer.write_frames if writer else _write_each)(framing, row, columns, uuids, sealed)
    longest = int(np.diff(offsets_and_bytes(frames)[0]).max())
    if longest > MAX_RECORD_BYTES:
        raise record_too_large(longest)
    return frames


def identities(rows: Any, columns: Sequence[str]) -> Any:
    """For each row, bytes that are equal where its `columns` are, whatever their types."""
    if not columns:
        return pa.repeat(pa.scalar(b"", pa.large_binary()), rows.num_rows)
    renamed = rows.select(columns).rename_columns([f"c{i}" for i in range(len(columns))])
    return encode_frames(JsonFraming(), renamed)


def _write_each(
    framing: Framing,
    row: DataType,
    columns: list[Array],
    uuids: Numbers | None,
    sealed: Array | None,
) -> Array:
    lines = columns_out.write_frames(JsonFraming(), row, columns, None).to_pylist()
    fit, exact = fitter(row, writing=True), row.holds("decimal", "json")
    stamps = [None] * len(lines) if uuids is None else [uuid.tobytes() for uuid in uuids]
    values = (fit(loads(line, exact)) for line in lines)
    frames = list(map(framing.encode, values, stamps))
    if sealed is not None:
        pairs = zip(frames, sealed.to_pylist(), strict=True)
        frames = [(one and framing._enclose(frame, one)) or frame for frame, one in pairs]
    return pa.array(frames, BYTES)


def _bulk_path(modules: dict[str, str], framing: Framing) -> Any:
    name = modules.get(framing.content_type)
    if framing.content_type == AVRO and any(
        "<" in kind for kind in (framing.schema or {}).values()
    ):
        return None  # Avro's nested values have no size by which to step over them.
    return importlib.import_module(f"newsreel.formats.{name}") if name else None


def decode_batch(
    framing: Framing,
    data: bytes,
    *,
    journal: str,
    offset: int,
    columns: Sequence[str] | None = None,
    final: bool = True,
    after: Oversized | None = None,
) -> Rows:
    """Decode `data`, which begins at a frame at `offset` of `journal`.

    Unless `final`, a last frame that is not whole is left for the next call. Only the named
    `columns` are converted and checked. The record that it comes `after` is the first row.
    """
    wanted = _wanted_schema(framing, journal, columns)
    if isinstance(framing, EvolvedFraming):
        stored = [stored for name in wanted for stored in framing.live[name].stored]
        where: dict[str, Any] = {"journal": journal, "offset": offset, "after": after}
        rows = decode_batch(framing.reader, data, columns=stored, final=final, **where)
        return _by_name(framing, wanted, rows)
    reader = _bulk_path(_READERS, framing)
    ends = reader.split_frames(framing, data) if reader else framing.split(data)
    bounds = np.concatenate(([0], ends)).astype(np.int64)
    decoder = _Decoder(framing, reader, wanted)
    if after is not None:
        decoder.add_bad(after.reason, after.start, after.uuid)
    try:
        decoder.add(from_offsets(bounds, data))
    except NewerFormatError as error:
        raise newer_record(journal, error) from None
    tail = data[bounds[-1] :]
    if final and tail:
        decoder.add_unfinished(tail)
        bounds = np.append(bounds, len(data))
    if after is not None:
        bounds = np.insert(bounds, 0, after.offset - offset)
    return decoder.rows(journal, offset + bounds)


def _by_name(framing: EvolvedFraming, wanted: Schema, rows: Rows) -> Rows:
    """Rows that were decoded by their stored names, with each column's joined into one."""
    columns = []
    for name in wanted:
        parts = [rows.batch[stored] for stored in framing.live[name].stored]
        parts = [part for part in parts if part.null_count < len(part)] or parts[:1]
        columns.append(pc.coalesce(*parts) if len(parts) > 1 else parts[0])
    batch = pa.record_batch(columns, schema=to_arrow_schema(wanted)) if wanted else rows.batch
    bad = {
        index: bad_record(one.journal, one.offset, framing.reworded(one.reason), one.data)
        for index, one in rows.bad.items()
    }
    return dataclasses.replace(rows, batch=batch, bad=bad)


def decode_checking_all(
    framing: Framing, data: bytes, *, columns: Sequence[str] | None, **where: Any
) -> Rows:
    """As `decode_batch`, but which records are bad does not depend on the `columns`."""
    every = None if columns is None else list(dict.fromkeys([*columns, *(framing.schema or ())]))
    rows = decode_batch(framing, data, columns=every, **where)
    if columns is None:
        return rows
    return dataclasses.replace(rows, batch=rows.batch.select(list(dict.fromkeys(columns))))


def decode_chunks(
    framing: Framing,
    chunks: Iterable[bytes],
    *,
    journal: str,
    offset: int,
    columns: Sequence[str] | None = None,
    block_bytes: int = BLOCK_BYTES,
) -> Iterator[Rows]:
    """Decode consecutive pieces of a journal, cut anywhere, in blocks of bounded size."""
    decode = functools.partial(decode_batch, framing, journal=journal, columns=columns)
    left = Undecoded(journal, offset)
    for piece in in_blocks(chunks, block_bytes):
        left = left.plus(framing, piece)
        if left.may_have_records:
            rows = decode(left.data, offset=left.offset, after=left.oversized, final=False)
            left = left.after(rows.end)
            if len(rows):
                yield rows
    left = left.finished()
    if left.data or left.oversized:
        yield decode(left.data, offset=left.offset, after=left.oversized)


def _wanted_schema(framing: Framing, journal: str, columns: Sequence[str] | None) -> Schema:
    schema = framing.schema
    if schema is None:
        raise InvalidInputError(f"{journal!r} has no schema to read it by. Add one to its spec.")
    for name in set(columns or ()) - schema.keys():
        raise InvalidInputError(f"{journal!r} has no column {name!r}.{suggestion(name, schema)}")
    return schema if columns is None else {name: schema[name] for name in columns}


def _line(row: dict[str, Any]) -> bytes:
    line = dumps(row)
    if line.count(b"[") + line.count(b"{") > MAX_JSON_DEPTH:
        level: list[Any] = [row]
        for _ in range(MAX_JSON_DEPTH + 1):
            inner = (one.values() if isinstance(one, dict) else one for one in level)
            level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if level:
            raise ValueError(f"it nests deeper than {MAX_JSON_DEPTH} levels")
    return line


class _Decoder:
    """Gathers the decoded runs of one block."""

    def __init__(self, framing: Framing, reader: Any, wanted: Schema) -> None:
        self._framing = framing
        self._reader = reader
        self._wanted = row_type(wanted)
        # A count must meet the same broken frames as any query, so some column is always parsed.
        self._parsed = (
            self._wanted if wanted else DataType("struct", fields=framing._row.fields[:1])
        )
        self._arrow_schema = to_arrow_schema(wanted)
        self._runs: list[list[Array]] = []
        self._uuids: list[tuple[int, Numbers]] = []
        self._count = 0
        self._blank: list[int] = []
        self._bad: dict[int, tuple[str, bytes]] = {}

    def add(self, frames: Array) -> None:
        if not len(frames):
            return
        if self._reader is None:
            self._add_each(frames.to_pylist())
            return
        try:
            columns, uuids = self._reader.read_frames(self._framing, self._parsed, frames)
        except (*PARSE_ERRORS, pa.ArrowException):
            if len(frames) <= _SLOW_RUN:
                self._add_each(frames.to_pylist())
                return
            step = max(_SLOW_RUN, len(frames) // 8 + 1)
            for first in range(0, len(frames), step):
                self.add(frames.slice(first, step))
        else:
            self._add_run(columns, uuids, len(frames))

    def add_unfinished(self, tail: bytes) -> None:
        if reason := self._framing._unfinished(tail):
            self.add_bad(reason, tail, None)
        else:
            self._blank.append(self._count)
            self._add_lines([b"{}"], [NIL])

    def add_bad(self, reason: str, data: bytes, uuid: bytes | None) -> None:
        self._bad[self._count] = (reason, data)
        self._add_lines([b"{}"], [uuid or NIL])

    def _add_each(self, frames: list[bytes]) -> None:
        framing = self._framing._exactly()
        # The other columns pass unchecked, as they do on the fast path.
        checked = dict.fromkeys(framing.schema or (), DataType("json")) | dict(self._wanted.fields)
        fit = fitter(DataType("struct", fields=tuple(checked.items())), writing=False)
        lines, uuids = [], []
        for index, frame in enumerate(frames, self._count):
            line, uuid = b"{}", None
            try:
                value, uuid = framing.decode(frame)
                if value is NOTHING:
                    self._blank.append(index)
                elif not is_acknowledgement(uuid):
                    fitted = fit(value)
                    line = _line({name: fitted.get(name) for name, _ in self._wanted.fields})
            except PARSE_ERRORS as error:
                self._bad[index] = (str(error), without_envelope(framing, frame))
                uuid = uuid or framing.uuid_of(frame)
            lines.append(line)
            uuids.append(uuid or NIL)
        self._add_lines(lines, uuids)

    def _add_lines(self, lines: list[bytes], uuids: list[bytes]) -> None:
        data = b"\n".join([*lines, b""])
        columns = columns_in.read_lines(data, len(lines), self._wanted.fields)
        self._add_run(columns, np.frombuffer(b"".join(uuids), np.uint8).reshape(-1, 16), len(lines))

    def _add_run(self, columns: list[Array], uuids: Numbers | None, count: int) -> None:
        self._runs.append(columns)
        if uuids is not None:
            self._uuids.append((self._count, uuids))
        self._count += count

    def rows(self, journal: str, bounds: Numbers) -> Rows:
        fields = [np.zeros(self._count, kind) for kind in (np.uint64, np.uint64, np.uint8)]
        for first, uuids in self._uuids:
            for field, values in zip(fields, parse_uuids(uuids), strict=True):
                field[first : first + len(values)] = values
        batch, offsets, ends = self._batch(), bounds[:-1], bounds[1:]
        if self._blank:
            keep = np.delete(np.arange(self._count), self._blank)
            batch = _take(batch, keep)
            offsets, ends, fields = offsets[keep], ends[keep], [field[keep] for field in fields]
        bad = {
            int(np.searchsorted(offsets, bounds[i])): bad_record(journal, int(bounds[i]), *fault)
            for i, fault in self._bad.items()
        }
        return Rows(batch, offsets, fields[0], fields[1], fields[2], int(bounds[-1]), bad, ends)

    def _batch(self) -> Any:
        if not self._arrow_schema.names:
            return pa.record_batch([pa.nulls(self._count)], names=["_"]).select([])
        batches = [pa.record_batch(run, schema=self._arrow_schema) for run in self._runs]
        if not batches:
            return pa.RecordBatch.from_pylist([], schema=self._arrow_schema)
        return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
