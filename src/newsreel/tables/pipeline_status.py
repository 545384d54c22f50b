"""The status of each table that a pipeline computes, for those who must not import Spark."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Literal, TypeAlias

import msgspec

from newsreel.client.counts import Lag, lag_at
from newsreel.client.journals import JournalClient
from newsreel.model import envelope
from newsreel.model.errors import GapError, HeadUnknownError, JournalNotFoundError, NotAllowedError
from newsreel.model.table import Stamp
from newsreel.model.values import Head, Journal
from newsreel.tables.names import builds_of

CONTROL_FOLDER = "newsreel-spark"
PIPELINES = "pipelines"
# The register of a table's control journal that has the offset of its latest Progress.
PROGRESS = "progress"
# The one that has the number of the table's build.
BUILD = "build"
# The one that has the Unix time at which a run last said that it lives. It goes when the run ends.
HEARTBEAT = "heartbeat"
HEARTBEAT_SECONDS = 10.0
# Room for a failover, and for clocks that differ.
SILENT_SECONDS = 60.0
_PREFIX = f"{CONTROL_FOLDER}/{PIPELINES}/"

State: TypeAlias = Literal["running", "stopped", "failed", "silent"]


class Totals(msgspec.Struct, frozen=True):
    """What some batches did. `broken` has the rows that broke each expectation, by its name.

    A row that is left out for its time is `late` or `future`, and any other dead letter is `bad`.
    """

    batches: int = 0
    rows_in: int = 0
    rows_out: int = 0
    late: int = 0
    future: int = 0
    bad: int = 0
    broken: dict[str, int] = {}

    def plus(self, batch: "Totals") -> "Totals":
        """An expectation that `batch` no longer has is forgotten."""
        return Totals(
            self.batches + batch.batches,
            self.rows_in + batch.rows_in,
            self.rows_out + batch.rows_out,
            self.late + batch.late,
            self.future + batch.future,
            self.bad + batch.bad,
            {name: self.broken.get(name, 0) + rows for name, rows in batch.broken.items()},
        )


class Progress(msgspec.Struct, frozen=True, omit_defaults=True):
    """`sources` has the selector of each table that is read incrementally.

    `tables` has the record by which each table was read or written. `totals` are of the whole
    build, and are committed with each batch, so none counts twice. `latest` has the latest time, in
    microseconds, that has counted for each watermark of the query. Release 0.1.0 kept none.
    """

    sources: dict[str, str]
    offsets: dict[str, int] = {}
    committed_at: float | None = None
    error: str | None = None
    tables: dict[str, Stamp] = {}
    totals: Totals = Totals()
    watermark: float | None = None
    latest: dict[int, int] = {}


class PipelineStatus(msgspec.Struct, frozen=True):
    """The three measures of its `lag` say what of the `sources` is not in `table` yet.

    `committed_at` is the Unix time of its last batch. `error` is what stopped its last run.
    A `silent` run has neither ended nor been heard of lately.
    """

    table: str
    sources: list[str]
    lag_bytes: int
    committed_at: float | None
    error: str | None
    state: State
    watermark: float | None
    totals: Totals
    lag_records: int | None = None
    lag_seconds: float | None = None

    @property
    def lag(self) -> Lag:
        return Lag(self.lag_bytes, self.lag_records, self.lag_seconds)


class _Record(msgspec.Struct):
    progress: Progress


async def pipeline_statuses(client: JournalClient) -> list[PipelineStatus]:
    """One for each table that a pipeline computes, by name, as far as the client may read."""
    names = [log.name.removeprefix(_PREFIX) for log in await client.journals(f"prefix={_PREFIX}")]
    found = await asyncio.gather(*(pipeline_status(client, name) for name in names))
    return list(filter(None, found))


async def pipeline_status(client: JournalClient, table: str) -> PipelineStatus | None:
    """None if no pipeline computes the table, or the client may not read that."""
    with contextlib.suppress(NotAllowedError, HeadUnknownError, JournalNotFoundError):
        return await _status(client, table)
    return None


def is_of_build(table: str, journals: list[Journal], registers: Mapping[str, object]) -> bool:
    """Whether these are the journals that the pipeline with these registers has been writing."""
    builds = builds_of(table, (one.name for one in journals))
    return str(registers.get(BUILD, 1)) in map(str, builds)


async def read_progress(
    client: JournalClient, log: str, head: Head | None = None
) -> Progress | None:
    try:
        head = head or await client.head(log)
        if PROGRESS not in head.registers:
            return None
        line = await read_line(client, log, int(str(head.registers[PROGRESS])), head.offset)
    except (JournalNotFoundError, GapError):
        return None
    return envelope.decode(line, _Record, f"the progress in {log}").progress


async def read_line(client: JournalClient, journal: str, offset: int, end: int) -> bytes:
    pieces = []
    async with contextlib.aclosing(client.read(journal, offset, end=end)) as chunks:
        async for chunk in chunks:
            piece, newline, _ = chunk.data.partition(b"\n")
            pieces.append(piece)
            if newline:
                break
    return b"".join(pieces)


async def _status(client: JournalClient, table: str) -> PipelineStatus | None:
    head = await client.head(_PREFIX + table)
    progress = await read_progress(client, _PREFIX + table, head)
    # The log outlives a deleted table.
    if progress is None or not is_of_build(
        table, await client.journals(f"table={table}"), head.registers
    ):
        return None
    listings = await asyncio.gather(*map(client.journals, progress.sources.values()))
    names = {journal.name for journals in listings for journal in journals}
    lags = (_lag(client, name, progress.offsets.get(name, 0)) for name in names)
    lag = Lag.of_all(await asyncio.gather(*lags))
    return PipelineStatus(
        table,
        list(progress.sources),
        lag.bytes,
        progress.committed_at,
        progress.error,
        "failed" if progress.error else _state(head.registers),
        progress.watermark,
        progress.totals,
        lag.records,
        lag.seconds,
    )


def _state(registers: Mapping[str, object]) -> State:
    if HEARTBEAT not in registers:
        return "stopped"
    beat = str(registers[HEARTBEAT])
    is_recent = beat.isdecimal() and abs(time.time() - float(beat)) < SILENT_SECONDS
    return "running" if is_recent else "silent"


async def _lag(client: JournalClient, journal: str, offset: int) -> Lag:
    try:
        head = (await client.head(journal)).offset
        if offset >= head:
            return Lag()
        return await lag_at(client, await client.journal(journal), offset, head)
    except JournalNotFoundError:
        return Lag()
