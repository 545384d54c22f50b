"""The sink's work in a task: appending rows as one open transaction."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeAlias

import pyarrow as pa
from pyspark.sql.types import StructType

from newsreel.client.blocking import BlockingJournalClient, submit_on
from newsreel.client.journals import with_records
from newsreel.client.tables import Table, select_table
from newsreel.formats import uuids
from newsreel.formats.arrow.buffers import Numbers
from newsreel.formats.arrow.codec import encode_frames, join_frames
from newsreel.formats.arrow.keys import split_by_partition
from newsreel.formats.arrow.uuids import next_uuids
from newsreel.formats.errors import RecordError
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.keys.label import agreed_key, check_key, check_mapping_agrees, recorded_key
from newsreel.messages.publish.batches import chosen_partitions, key_column
from newsreel.messages.publish.partitions import Partitions
from newsreel.model.errors import (
    InvalidInputError,
    JournalNotFoundError,
    NewsreelError,
    TableChangedError,
)
from newsreel.model.registers import Conditions
from newsreel.model.schema import Schema
from newsreel.model.selector import parse_selector
from newsreel.model.table import TableRecord
from newsreel.model.values import Commit, Journal
from newsreel.spark.changes import ATTEMPTS, among, describe, displacement, moved_names
from newsreel.spark.options import SinkOptions
from newsreel.spark.schemas import TRANSACTIONAL, table_schema
from newsreel.spark.sink.commit_log import Announcement, CommitLog, Written, roll_back
from newsreel.spark.workers.connections import client_for, for_tasks
from newsreel.spark.workers.process import freeze_imports
from newsreel.tables.making import ensure_table
from newsreel.wire.auth.tokens import Capability

MAX_UNACKNOWLEDGED_BYTES = 32 << 20
# A task keeps up to this much of its input, to write it again if the table changes meanwhile.
MAX_REWRITTEN_BYTES = 64 << 20
SHOWN_CHARACTERS = 300
_CHANGES = (TableChangedError, JournalNotFoundError)

# It gets a batch of the one row that does not fit, and the reason.
OnUnfit: TypeAlias = Callable[[Any, str], None]


@dataclasses.dataclass(frozen=True)
class Destination:
    """One version of a table, for rows of `schema`."""

    options: SinkOptions
    schema: Schema
    table: Table
    log: str | None = None
    batch: int = 0
    log_broker: str | None = None

    @classmethod
    def open(cls, options: SinkOptions, columns: StructType) -> Self:
        """Find the journals for rows of `columns`. A named table is made or extended to fit."""
        client = client_for(options.broker)
        schema = table_schema(columns)
        journals = client.journals(options.selector)
        recorded = recorded_key([journal.spec for journal in journals])
        check_mapping_agrees(recorded, options.mapping)
        key = agreed_key(recorded, options.key, schema)
        check_key(key, schema)
        if options.table is None:
            table = select_table(client, options.selector)
        else:
            _check_not_displaced(journals[0].table if journals else None, schema)
            is_enough = bool(options.partitions) and len(journals) >= (options.partitions or 0)
            table = ensure_table(
                client,
                options.table,
                schema,
                partitions=None if is_enough else options.partitions,
                content_type=options.framing,
                labels=TRANSACTIONAL,
                # The label stands for the default mapping.
                key=key if options.mapping == "modulo" else None,
            )
        opened = cls(options, schema, table)
        Routes(opened)  # It refuses a table that these rows cannot be dealt to.
        return opened

    def as_it_is_now(self) -> Self:
        """Raises TableChangedError if the rows' columns are not those of the table any more."""
        table = _described_again(client_for(self.options.broker), self.table)
        cause = f"the table {self.table.name!r} was deleted"
        if not table.journals or (cause := displacement(self.table, table, self.schema)):
            raise TableChangedError(
                f"{cause} while rows were being written, so none of them was committed. See that "
                "the query fits the table, and run it again.",
                journal=self.table.journal_names[0],
            )
        return dataclasses.replace(self, table=table)

    def in_batch(self, log: CommitLog, number: int) -> Self:
        """The same, for the tasks of a stream's batch that is to commit in `log`."""
        allowed = self if self.log_broker else self.with_logs(f"name={log.journal}")
        return dataclasses.replace(allowed, log=log.name, batch=number)

    def with_logs(self, selector: str) -> Self:
        """The same, for tasks that may announce themselves in these logs, and make them."""
        broker = for_tasks(self.options.broker, Capability.APPEND | Capability.APPLY, selector)
        return dataclasses.replace(self, log_broker=broker)

    def write(self, batches: Iterable[Any]) -> tuple[list[Written], int]:
        """Append the rows, uncommitted. Returns their ACKs and their number, once durable."""
        destination, rest, size, is_whole = self, iter(batches), 0, True
        taken: list[Any] = []
        for _ in range(ATTEMPTS):
            # No row may follow those before a cut in their transaction, so all start over.
            with contextlib.suppress(*_CHANGES), Attempt(destination) as attempt:
                for batch in taken:
                    attempt.add(batch)
                for batch in rest:
                    taken.append(batch)
                    if size > MAX_REWRITTEN_BYTES and is_whole:
                        attempt.settle()
                        is_whole = False
                    if not is_whole:
                        taken.clear()
                    size += batch.nbytes
                    attempt.add(batch)
                return attempt.finish(), attempt.rows
            destination = destination.as_it_is_now()
            if not is_whole:
                break
        raise TableChangedError(
            f"the table {self.table.name!r} changed while rows were being written, so none of "
            "them was committed. Run the query again.",
            journal=self.table.journal_names[0],
        )


def _described_again(client: BlockingJournalClient, table: Table) -> Table:
    """A task's token may not list, so new partitions are found by the records of the old."""
    selector, names = parse_selector(table.selector), set(table.journal_names)
    found: dict[str, Journal | None] = {}
    while names:
        asked = names.pop()
        found[asked] = None
        with contextlib.suppress(JournalNotFoundError):
            found[asked] = journal = client.journal(asked)
            names |= {*(journal.table.partitions if journal.table else ())} - found.keys()
    journals = [one for _, one in sorted(found.items()) if one and selector.selects(one.spec)]
    return Table(table.name, with_records(journals), table.selector)


def _check_not_displaced(record: TableRecord | None, schema: Schema) -> None:
    """A running query must not bring back a column that the user has renamed or dropped."""
    if record is None:
        return
    present = {name.casefold() for name in record.schema or ()}
    new = [name for name in schema if name.casefold() not in present]
    versions = {one.since for column in record.columns for one in column.versions} if new else ()
    for version in sorted(versions, reverse=True):
        if moved := among(moved_names(record, version), new):
            raise InvalidInputError(
                f"{describe(record, moved)}, and the query writes it. Change the query, or add a "
                f"new column of that name with `newsreel tables alter {record.name} --add`."
            )


class Routes:
    """Which journal takes each row, as it would from a publisher, and what its append states."""

    def __init__(self, destination: Destination) -> None:
        table, options = destination.table, destination.options
        self.framing = table.framing(destination.schema)
        self._partitions = partitions = Partitions(table.journals, options.mapping)
        self._key = key_column(
            partitions,
            agreed_key(table.key, options.key, destination.schema),
            [*destination.schema],
        )
        self.journals = partitions.names
        self.partitionings = {
            name: partitions.partitionings[journal.table.name]
            for name, journal in partitions.listing.items()
            if journal.table
        }

    def conditions(self, journal: str) -> Conditions:
        if (partitioning := self.partitionings.get(journal)) is None:
            return Conditions()
        keyed = bool(self._partitions.keyed)
        return Conditions(table=(partitioning.id, partitioning.version), keyed=keyed)

    def framed(self, batch: Any, stamps: Numbers) -> Iterator[tuple[str, bytes]]:
        frames = encode_frames(self.framing, batch, stamps)
        if (chosen := chosen_partitions(self._partitions, batch, self._key)) is None:
            yield self._partitions.choose_any()[0], join_frames(frames)
            return
        for partition, indices in split_by_partition(chosen):
            yield self._partitions.target(partition)[0], join_frames(frames.take(indices))


class Attempt:
    """One task's open transaction, which an error in its `with` block rolls back.

    Every attempt is a new producer, so what a failed or duplicate one wrote is never acknowledged.
    """

    def __init__(self, destination: Destination, on_unfit: OnUnfit | None = None) -> None:
        freeze_imports()
        self.rows = 0
        self._destination = destination
        self._routes = Routes(destination)
        self._on_unfit = on_unfit or refuse_row
        self._client = client_for(destination.options.broker)
        self._producer = uuids.Producer()
        self._rollback = self._acknowledgement()
        self._touched: set[str] = set()
        self._appends: collections.deque[tuple[Future[Commit], int]] = collections.deque()
        self._waiting_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            with contextlib.suppress(NewsreelError):
                roll_back(self._client, self._written(b""))
            for append, _size in self._appends:
                append.add_done_callback(lambda done: done.exception())  # One failure says it all.

    def add(self, batch: Any) -> None:
        if not batch.num_rows:
            return
        try:
            stamps = next_uuids(self._producer, batch.num_rows, uuids.CONTINUE_TXN)
            framed = list(self._routes.framed(batch, stamps))
        except RecordError as error:
            self._add_in_parts(batch, str(error))
            return
        if not self.rows and (log := self._destination.log):
            routes, number = self._routes, self._destination.batch
            ids = {
                journal: partitioning.id for journal, partitioning in routes.partitionings.items()
            }
            task = Announcement(number, routes.journals, self._rollback, ids)
            assert self._destination.log_broker is not None
            CommitLog(client_for(self._destination.log_broker), log).announce(task)
        self.rows += batch.num_rows
        for journal, data in framed:
            self._touched.add(journal)
            append = submit_on(self._client, journal, data, self._routes.conditions(journal))
            self._appends.append((append, len(data)))
            self._waiting_bytes += len(data)
            self._wait_for(MAX_UNACKNOWLEDGED_BYTES)

    def settle(self) -> None:
        """Wait until the rows so far are durable."""
        self._wait_for(0)

    def finish(self) -> list[Written]:
        """The ACKs of the rows, once those are durable."""
        self.settle()
        return self._written(self._acknowledgement())

    def _written(self, commit: bytes) -> list[Written]:
        partitionings = self._routes.partitionings
        return [
            Written(j, commit, self._rollback, partitionings.get(j)) for j in sorted(self._touched)
        ]

    def _add_in_parts(self, batch: Any, reason: str) -> None:
        """Find the rows that do not fit by halving, which keeps the others in their order."""
        if batch.num_rows == 1:
            self._on_unfit(batch, reason)
            return
        self.add(batch.slice(0, batch.num_rows // 2))
        self.add(batch.slice(batch.num_rows // 2))

    def _wait_for(self, waiting_bytes: int) -> None:
        while self._appends and self._waiting_bytes >= waiting_bytes:
            append, size = self._appends.popleft()
            append.result()
            self._waiting_bytes -= size

    def _acknowledgement(self) -> bytes:
        return self._routes.framing.acknowledgement(self._producer.next(uuids.ACK_TXN))


def refuse_row(row: Any, reason: str, remedy: str = "") -> None:
    raise RecordError(
        f"cannot write the row {row_text(row)[:SHOWN_CHARACTERS]}: {reason} {remedy}".strip()
    )


def row_text(row: Any) -> str:
    """A batch of one row as JSON, with Arrow's own spelling of any value that no table holds."""
    fields = []
    for name, column in zip(row.schema.names, row.columns, strict=True):
        try:
            line = _json(name, column)
        except RecordError:
            line = _json(name, pa.array([_spelled(column)]))
        fields.append(line.strip()[1:-1])
    return "{" + ",".join(filter(None, fields)) + "}"


def _json(name: str, column: Any) -> str:
    return str(encode_frames(JsonFraming(), pa.record_batch({name: column}))[0].as_py().decode())


def _spelled(column: Any) -> str:
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        text: bytes = column.cast(pa.large_binary())[0].as_py()
        return text[: 1 << 20].decode(errors="backslashreplace")
    return " ".join(column.to_string(skip_new_lines=True)[: 1 << 20].split())
