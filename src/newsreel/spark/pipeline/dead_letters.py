"""The table that takes the records which a query cannot read, and the rows that it leaves out.

Each query has a journal of its own there, which it commits together with its rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from msgspec.structs import replace
from pyspark.sql import DataFrame, functions

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.tables import table_named
from newsreel.formats.arrow.codec import encode_frames
from newsreel.formats.errors import RecordError
from newsreel.formats.json.rows import NOT_STORED, JsonFraming
from newsreel.model.errors import InvalidInputError
from newsreel.model.labels import TABLE
from newsreel.model.schema import Schema
from newsreel.model.spec import Change
from newsreel.spark.jvm.streaming import MicroBatch
from newsreel.spark.schemas import (
    BAD_RECORD_COLUMNS,
    JOURNAL_COLUMN,
    OFFSET_COLUMN,
    REASON_COLUMN,
    RECORD_COLUMN,
    TRANSACTIONAL,
)
from newsreel.spark.sink.destination import row_text
from newsreel.tables.dead_letters import SCHEMA, as_batch, dead_letter
from newsreel.tables.making import make_journals, table_specs

_METRIC = "newsreel bad records of "
# The letters of one Arrow batch become one append.
_LETTER_BATCH_BYTES = 8 << 20

_Place: TypeAlias = tuple[str | None, int | None]


def journals_of(client: BlockingJournalClient, letters: str, table: str) -> list[str]:
    return [journal.name for journal in client.journals(f"prefix={_folder(letters, table)}")]


def holds_other_rows(letters: str, journals: Iterable[str]) -> bool:
    return any(not journal.startswith(f"{letters}/of=") for journal in journals)


def check_name(client: BlockingJournalClient, letters: str) -> None:
    if holds_other_rows(letters, (each.name for each in client.journals(f"{TABLE}={letters}"))):
        raise InvalidInputError(f"the table {letters!r} holds something else. Name a new one.")


def columns_of(client: BlockingJournalClient, letters: str) -> Schema:
    """A table that exists keeps its own, so that the queries which read it need no rebuild."""
    table = table_named(client, letters)
    return table.schema if table and table.schema else SCHEMA


def prepare(client: BlockingJournalClient, letters: str, table: str, build: str) -> str:
    """The build's journal. Those of earlier builds go, as their letters would come again."""
    name, existing = f"{_folder(letters, table)}build={build}", journals_of(client, letters, table)
    earlier = [other for other in existing if other != name]
    if name not in existing:
        check_name(client, letters)
        [spec] = table_specs(letters, columns_of(client, letters), labels=TRANSACTIONAL)
        inner(client).call(make_journals, [replace(spec, name=name)], earlier)
    elif earlier:
        client.apply(*(Change(other, None) for other in earlier))
    return name


def _folder(letters: str, table: str) -> str:
    return f"{letters}/of={table}/"


def good_rows(stream: DataFrame, name: str) -> DataFrame:
    """The rest of a stream that keeps its bad records, which are counted on the way."""
    counted = stream.observe(_METRIC + name, functions.count(REASON_COLUMN))
    return counted.where(functions.isnull(REASON_COLUMN)).drop(*BAD_RECORD_COLUMNS)


def bad_records(batch: DataFrame, running: MicroBatch, streams: Iterable[str]) -> DataFrame | None:
    """Those that `good_rows` left out of a batch which has run; None if it met none.

    A Spark stream has one output, so they come from running the batch's scans a second time.
    """
    if all(running.observed_count(_METRIC + name) == 0 for name in streams):
        return None
    found = None
    for rows in running.scans(batch.sparkSession):
        bad = rows.select(*BAD_RECORD_COLUMNS).dropna(subset=REASON_COLUMN)
        found = bad if found is None else found.union(bad)
    # A query may scan one table twice.
    return found and found.dropDuplicates([JOURNAL_COLUMN, OFFSET_COLUMN])


def letters_of(table: str, records: Any) -> Iterator[Any]:
    """Batches of letters for a batch of `bad_records`."""
    names = (REASON_COLUMN, RECORD_COLUMN, JOURNAL_COLUMN, OFFSET_COLUMN)
    reasons, texts, journals, offsets = (records[name].to_pylist() for name in names)
    return _letters(table, texts, reasons, zip(journals, offsets, strict=True))


def letters_of_rows(
    table: str, rows: Any, reasons: Iterable[str], places: Iterable[_Place] | None = None
) -> Iterator[Any]:
    """The same for a batch of rows. One that a query made has no journal or offset."""
    try:
        texts = [
            line.rstrip()
            for line in encode_frames(JsonFraming(uuid_key=NOT_STORED), rows).to_pylist()
        ]
    except (RecordError, InvalidInputError):
        texts = [row_text(rows.slice(place, 1)).encode() for place in range(rows.num_rows)]
    return _letters(table, texts, reasons, places or [(None, None)] * len(texts))


def breaking(expectations: Sequence[str]) -> str:
    return f"it breaks the expectation {' and '.join(map(repr, expectations))}"


def _letters(
    table: str, texts: Iterable[bytes], reasons: Iterable[str], places: Iterable[_Place]
) -> Iterator[Any]:
    rows, size = [], 0
    for text, reason, (journal, offset) in zip(texts, reasons, places, strict=True):
        rows.append(dead_letter(reason, text, table_name=table, journal=journal, offset=offset))
        size += len(text)
        if size > _LETTER_BATCH_BYTES:
            yield as_batch(rows)
            rows, size = [], 0
    yield as_batch(rows)
