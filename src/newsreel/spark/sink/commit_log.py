"""The control journal in which a sink commits.

Tasks append rows that no reader sees yet. One append here, of the ACKs for all those rows, is
the commit point. The ACKs then go to a coordinator, which appends all of them. If the driver dies
first, the next commit or run hands them over. A repeat is harmless: no task's producer goes on.

The tasks of a stream also announce themselves here. A commit rolls back those that it leaves out,
such as the ones that were killed, so that readers stop waiting for them.
"""

import contextlib
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from newsreel.client.acks import append_late_acks
from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.messages.publish.acks import commit_acks
from newsreel.model import envelope
from newsreel.model.errors import (
    ConflictError,
    GapError,
    JournalNotFoundError,
    NewerFormatError,
    RegisterMismatchError,
    TableChangedError,
    WrongOffsetError,
)
from newsreel.model.formats import COMMIT_LOG
from newsreel.model.registers import RESET
from newsreel.model.spec import Change, JournalSpec
from newsreel.model.table import ANY_VERSION
from newsreel.model.transactions import Partitioning
from newsreel.model.values import Head
from newsreel.spark.errors import CheckpointError
from newsreel.tables.pipeline_status import (
    CONTROL_FOLDER,
    PROGRESS,
    Progress,
    read_line,
    read_progress,
)

QUERY = "query"
BATCH = "batch"
# The offset of a commit whose ACKs may not all have been sent.
_PENDING = "pending"
_OWNER = "owner"
_VERSION = "log-version"
# The offset up to which every announced task has been committed or rolled back.
_SWEPT = "swept"


class Written(msgspec.Struct, frozen=True):
    """The ACKs that would commit, or roll back, what one task wrote to one journal."""

    journal: str
    commit: bytes
    rollback: bytes
    partitioning: Partitioning | None = None


class Batch(msgspec.Struct, frozen=True):
    query: str
    number: int


class Announcement(msgspec.Struct, frozen=True):
    """A task of this batch may write to these journals. `rollback` undoes that.

    `tables` has the id of each journal's table.
    """

    batch: int
    journals: list[str]
    rollback: bytes
    tables: dict[str, str] = {}


class _Record(msgspec.Struct, omit_defaults=True):
    batch: Batch | None = None
    acks: dict[str, bytes] = {}
    registers: dict[str, str | None] = {}
    progress: Progress | None = None
    task: Announcement | None = None
    partitionings: dict[str, Partitioning] = {}


class CommitLog:
    def __init__(self, client: BlockingJournalClient, name: str) -> None:
        self._client = client
        self._owner: str | None = None
        self.name = name
        self.journal = f"{CONTROL_FOLDER}/{name}"

    def registers(self) -> dict[str, str]:
        try:
            registers = self._head().registers
        except JournalNotFoundError:
            return {}
        return {name: str(value) for name, value in registers.items()}

    def store(self) -> str:
        """The URL of the store that holds the log, which is made if need be."""
        self._settled_head()
        return self._client.journal(self.journal).stores[0]

    def progress(self) -> Progress | None:
        return inner(self._client).call(read_progress, self.journal)

    def set_registers(
        self, registers: Mapping[str, str | None], progress: Progress | None = None
    ) -> None:
        record = _Record(registers=dict(registers), progress=progress)
        while not self._append(self._settled_head(), record, registers):
            pass

    def claim(self) -> None:
        """Refuse all further writes of whoever claimed the log before."""
        owner, self._owner = secrets.token_hex(16), None
        self.set_registers({_OWNER: owner})
        self._owner = owner

    def announce(self, task: Announcement) -> None:
        line = _line(_Record(task=task))
        try:
            self._client.append(self.journal, line)
        except JournalNotFoundError:
            self._create()
            self._client.append(self.journal, line)

    def commit(
        self,
        written: Sequence[Written],
        batch: Batch | None = None,
        progress: Progress | None = None,
    ) -> bool:
        """Make the rows visible, unless this `batch` has committed before. Says whether it did."""
        while True:
            try:
                head = self._settled_head()
                abandoned = self._abandoned(head, batch, written) if batch else []
            except (ConflictError, NewerFormatError):
                roll_back(self._client, written)
                raise
            if batch and self._has_committed(head, batch, written):
                roll_back(self._client, written)
                return False
            self._check_tables(written)
            acks, partitionings = _by_journal([*written, *reversed(abandoned)])
            registers = {_PENDING: str(head.offset)}
            if batch:
                registers |= {
                    QUERY: batch.query,
                    BATCH: str(batch.number),
                    _SWEPT: str(head.offset),
                }
            record = _Record(batch, acks, progress=progress, partitionings=partitionings)
            if self._append(head, record, registers):
                self._acknowledge(head.offset, record)
                return True

    def _check_tables(self, written: Sequence[Written]) -> None:
        """A batch whose rows have gone with their table must not count as written."""
        by_table: dict[str, set[str]] = {}
        for each in written:
            if each.partitioning is not None:
                by_table.setdefault(each.partitioning.id, set()).add(each.journal)
        for id, journals in by_table.items():
            record = None
            with contextlib.suppress(JournalNotFoundError):
                record = self._client.journal(min(journals)).table
            members = record.partitions if record and record.id == id else ()
            if gone := sorted(journals.difference(members)):
                roll_back(self._client, written)
                raise TableChangedError(
                    f"{gone[0]!r} was deleted, or taken out of its table, while rows were being "
                    "written, so none of them was committed. Run the query again.",
                    journal=gone[0],
                )

    def _append(self, head: Head, record: _Record, registers: Mapping[str, str | None]) -> bool:
        """Append, unless anyone has since the look at `head`. Says whether it did."""
        registers = {**registers, _VERSION: str(COMMIT_LOG.version)}
        if record.progress is not None:
            registers[PROGRESS] = str(head.offset)
        try:
            self._client.append(
                self.journal, _line(record), offset=head.offset, set_registers=registers
            )
        except WrongOffsetError:
            return False
        return True

    def _abandoned(self, head: Head, batch: Batch, written: Sequence[Written]) -> list[Written]:
        """The tasks that can never commit once `batch` has, with a rollback for their ACK."""
        swept = int(str(head.registers.get(_SWEPT, 0)))
        try:
            chunks = list(self._client.read(self.journal, swept, end=head.offset))
        except GapError:
            return []
        lines = b"".join(chunk.data for chunk in chunks).splitlines()
        tasks = filter(None, (self._decode(line).task for line in lines))
        kept = {each.rollback for each in written}
        return [
            _undone(journal, task.rollback, task.tables.get(journal))
            for task in tasks
            if task.batch <= batch.number and task.rollback not in kept
            for journal in task.journals
        ]

    def _has_committed(self, head: Head, batch: Batch, written: Sequence[Written]) -> bool:
        last = int(str(head.registers.get(BATCH, -1)))
        if head.registers.get(QUERY, batch.query) != batch.query:
            fault = "the checkpoint that it was written with is lost or replaced"
        elif batch.number < last:
            fault = f"batch {last} is committed, and the checkpoint is back at {batch.number}"
        else:
            return batch.number == last
        roll_back(self._client, written)
        raise CheckpointError(
            f"the query would repeat rows that {self.journal!r} records as written: {fault}. "
            "Restore the latest checkpoint, and run one driver on it."
        )

    def _head(self) -> Head:
        head = self._client.head(self.journal)
        version = int(str(head.registers.get(_VERSION, 1)))
        COMMIT_LOG.check(version, f"the journal {self.journal!r}")
        return head

    def _settled_head(self) -> Head:
        """The head, once every earlier commit is visible. Raises if the claim was lost."""
        while True:
            try:
                head = self._head()
            except JournalNotFoundError:
                self._create()
                continue
            if self._owner is not None and head.registers.get(_OWNER) != self._owner:
                raise ConflictError("a later run has taken this table over, and goes on from here.")
            if RESET in head.registers:
                self._recall_last_commit(head)
                continue
            if _PENDING not in head.registers:
                return head
            offset = int(str(head.registers[_PENDING]))
            self._acknowledge(offset, self._read(offset, head.offset))

    def _recall_last_commit(self, head: Head) -> None:
        """After a reset, the records that are left say which batches must not commit again."""
        registers: dict[str, str | None] = {}
        for offset, record in self._surviving(head.offset):
            if record.acks:
                registers[_PENDING] = str(offset)
            if record.batch:
                registers |= {QUERY: record.batch.query, BATCH: str(record.batch.number)}
            registers |= {name: None for name in registers if name in record.registers}
        self._append(head, _Record(), registers | {_SWEPT: str(head.offset)})

    def _surviving(self, end: int) -> Iterator[tuple[int, _Record]]:
        offset, partial = 0, b""
        for chunk in self._client.read(self.journal, 0, end=end, skip_gaps=True):
            if chunk.offset != offset + len(partial):
                offset, partial = chunk.offset, b""
            *lines, partial = (partial + chunk.data).split(b"\n")
            for line in lines:
                yield offset, self._decode(line)
                offset += len(line) + 1

    def _create(self) -> None:
        with contextlib.suppress(ConflictError):
            self._client.apply(Change(self.journal, JournalSpec(self.journal), 0))

    def _read(self, offset: int, end: int) -> _Record:
        line = inner(self._client).call(read_line, self.journal, offset, end)
        return self._decode(line)

    def _decode(self, line: bytes) -> _Record:
        return envelope.decode(line, _Record, f"a record of the journal {self.journal!r}")

    def _acknowledge(self, offset: int, record: _Record) -> None:
        _send(self._client, record.acks, record.partitionings)
        done = {_PENDING: None}
        # A mismatch means that another writer has sent them too, and moved on.
        with contextlib.suppress(RegisterMismatchError):
            self._client.append(
                self.journal,
                _line(_Record(registers=dict(done))),
                check_registers={_PENDING: str(offset)},
                set_registers=done,
            )


def roll_back(client: BlockingJournalClient, written: Iterable[Written]) -> None:
    """Tell readers that these rows will never commit, so that they stop waiting for them."""
    undone = (
        _undone(e.journal, e.rollback, e.partitioning.id if e.partitioning else None)
        for e in written
    )
    inner(client).call(append_late_acks, *_by_journal(undone))


def _undone(journal: str, rollback: bytes, table: str | None) -> Written:
    """A rollback orders nothing, so any version of the table takes it, and no cut follows."""
    return Written(
        journal, rollback, rollback, Partitioning(table, ANY_VERSION, 0) if table else None
    )


def _send(
    client: BlockingJournalClient,
    acks: Mapping[str, bytes],
    partitionings: Mapping[str, Partitioning],
) -> None:
    inner(client).call(commit_acks, acks, partitionings)


def _by_journal(written: Iterable[Written]) -> tuple[dict[str, bytes], dict[str, Partitioning]]:
    """Each journal's ACKs, and the earliest version by which rows that they commit were dealt.

    The first ACK for a journal says which table it is of. Any for another table are left out.
    """
    grouped: dict[str, list[bytes]] = {}
    partitionings: dict[str, Partitioning] = {}
    for each in written:
        if (own := each.partitioning) is not None:
            known = partitionings.setdefault(each.journal, own)
            if own.id != known.id:
                continue
            if ANY_VERSION < own.version < known.version:
                partitionings[each.journal] = own
        grouped.setdefault(each.journal, []).append(each.commit)
    return {journal: b"".join(group) for journal, group in grouped.items()}, partitionings


def _line(record: _Record) -> bytes:
    return envelope.encode(record) + b"\n"
