"""The table that takes the records which a query cannot read, and the rows that it cannot write.

Each query has a journal of its own there, which it commits together with its rows.
"""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace
from pyspark.sql import DataFrame, functions

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.tables import table_named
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
from newsreel.tables.dead_letters import SCHEMA, as_batch, dead_letter
from newsreel.tables.making import make_journals, table_specs

_METRIC = "newsreel bad records of "
# The letters of one Arrow batch become one append.
_LETTER_BATCH_BYTES = 8 << 20


def journal_of(letters: str, table: str, build: str) -> str:
    return f"{_folder(letters, table)}build={build}"


def journals_of(client: BlockingJournalClient, letters: str, table: str) -> list[str]:
    return [journal.name for journal in client.journals(f"prefix={_folder(letters, table)}")]


def check_name(client: BlockingJournalClient, letters: str) -> None:
    if any(not j.name.startswith(f"{letters}/of=") for j in client.journals(f"{TABLE}={letters}")):
        raise InvalidInputError(f"the table {letters!r} holds something else. Name a new one.")


def columns_of(client: BlockingJournalClient, letters: str) -> Schema:
    """A table that exists keeps its own, so that the queries which read it need no rebuild."""
    table = table_named(client, letters)
    return table.schema if table and table.schema else SCHEMA


def prepare(client: BlockingJournalClient, letters: str, table: str, build: str) -> None:
    """Make the build's journal. Those of earlier builds go, as their letters would come again."""
    name, existing = journal_of(letters, table, build), journals_of(client, letters, table)
    earlier = [other for other in existing if other != name]
    if name not in existing:
        [spec] = table_specs(letters, columns_of(client, letters), labels=TRANSACTIONAL)
        inner(client).call(make_journals, [replace(spec, name=name)], earlier)
    elif earlier:
        client.apply(*(Change(other, None) for other in earlier))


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


def letters_of(table: str, records: Any) -> Iterable[Any]:
    """Batches of letters for a batch of `bad_records`."""
    rows, size = [], 0
    for bad in records.to_pylist():
        place = {"journal": bad[JOURNAL_COLUMN], "offset": bad[OFFSET_COLUMN]}
        rows.append(dead_letter(bad[REASON_COLUMN], bad[RECORD_COLUMN], table_name=table, **place))
        size += len(bad[RECORD_COLUMN])
        if size > _LETTER_BATCH_BYTES:
            yield as_batch(rows)
            rows, size = [], 0
    yield as_batch(rows)


def letter_of_row(table: str, reason: str, text: str) -> Any:
    """A row that a query made has no journal or offset."""
    return as_batch([dead_letter(reason.rstrip("."), text.encode(), table_name=table)])
