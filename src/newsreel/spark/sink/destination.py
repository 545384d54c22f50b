"""The sink's work in a task: appending rows as one open transaction."""

import collections
import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeAlias

import pyarrow as pa
from pyspark.sql.types import StructType

from newsreel.client.tables import select_table
from newsreel.formats import uuids
from newsreel.formats.arrow.codec import encode_frames, join_frames
from newsreel.formats.arrow.keys import identities, partitions_of, split_by_partition
from newsreel.formats.arrow.uuids import next_uuids
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import Framing
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.key_column import agreed_key, check_key, check_mapping_agrees, recorded_key
from newsreel.model.errors import NewsreelError
from newsreel.model.values import Commit
from newsreel.spark.options import SinkOptions
from newsreel.spark.schemas import TRANSACTIONAL, table_schema
from newsreel.spark.sink.commit_log import Announcement, CommitLog, Written, roll_back
from newsreel.spark.workers.connections import client_for, for_tasks
from newsreel.spark.workers.process import freeze_imports
from newsreel.tables.latest import latest_per
from newsreel.tables.making import ensure_table
from newsreel.wire.auth.tokens import Capability

MAX_UNACKNOWLEDGED_BYTES = 32 << 20
SHOWN_CHARACTERS = 300

# It gets a batch of the one row that does not fit, and the reason.
OnUnfit: TypeAlias = Callable[[Any, str], None]


@dataclasses.dataclass(frozen=True)
class Destination:
    options: SinkOptions
    journals: list[str]
    framing: Framing
    latest_per: list[str] | None
    log: str | None = None
    batch: int = 0
    log_broker: str | None = None

    @classmethod
    def open(cls, options: SinkOptions, columns: StructType) -> Self:
        """Find the journals for rows of `columns`. A named table is made or extended to fit."""
        client = client_for(options.broker)
        schema = table_schema(columns)
        specs = [journal.spec for journal in client.journals(options.selector)]
        recorded = recorded_key(specs)
        check_mapping_agrees(recorded, options.mapping)
        key = agreed_key(recorded, options.key, schema)
        check_key(key, schema)
        options = dataclasses.replace(options, key=key)
        if options.table is None:
            table = select_table(client, options.selector)
        else:
            table = ensure_table(
                client,
                options.table,
                schema,
                partitions=options.partitions,
                content_type=options.framing,
                labels=TRANSACTIONAL,
                # The label stands for the default mapping.
                key=key if options.mapping == "modulo" else None,
            )
        identity = latest_per(table.journals[0].spec)
        return cls(options, table.journal_names, table.framing(schema), identity)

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
        with Attempt(self) as attempt:
            for batch in batches:
                attempt.add(batch)
            return attempt.finish(), attempt.rows


class Attempt:
    """One task's open transaction, which an error in its `with` block rolls back.

    Every attempt is a new producer, so what a failed or duplicate one wrote is never acknowledged.
    """

    def __init__(self, destination: Destination, on_unfit: OnUnfit | None = None) -> None:
        freeze_imports()
        self.rows = 0
        self._destination = destination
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
                roll_back(self._client, [Written(j, b"", self._rollback) for j in self._touched])

    def add(self, batch: Any) -> None:
        if not batch.num_rows:
            return
        try:
            framed = list(self._framed(batch))
        except RecordError as error:
            self._add_in_parts(batch, str(error))
            return
        if not self.rows and (log := self._destination.log):
            task = Announcement(self._destination.batch, self._destination.journals, self._rollback)
            assert self._destination.log_broker is not None
            CommitLog(client_for(self._destination.log_broker), log).announce(task)
        self.rows += batch.num_rows
        for journal, data in framed:
            self._touched.add(journal)
            self._appends.append((self._client.submit(journal, data), len(data)))
            self._waiting_bytes += len(data)
            self._wait_for(MAX_UNACKNOWLEDGED_BYTES)

    def finish(self) -> list[Written]:
        """The ACKs of the rows, once those are durable."""
        self._wait_for(0)
        commit = self._acknowledgement()
        return [Written(journal, commit, self._rollback) for journal in sorted(self._touched)]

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
        return self._destination.framing.acknowledgement(self._producer.next(uuids.ACK_TXN))

    def _framed(self, batch: Any) -> Iterator[tuple[str, bytes]]:
        journals = self._destination.journals
        stamps = next_uuids(self._producer, batch.num_rows, uuids.CONTINUE_TXN)
        frames = encode_frames(self._destination.framing, batch, stamps)
        keys = self._keys(batch) if len(journals) > 1 else None
        if keys is None:
            yield random.choice(journals), join_frames(frames)
            return
        partitions = partitions_of(keys, journals, self._destination.options.mapping)
        for partition, indices in split_by_partition(partitions):
            yield journals[partition], join_frames(frames.take(indices))

    def _keys(self, batch: Any) -> Any:
        key, identity = self._destination.options.key, self._destination.latest_per
        if key is not None:
            return batch.column(key)
        # Only within one journal can readers tell which of a key's rows is the latest.
        return None if identity is None else identities(batch, identity)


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
