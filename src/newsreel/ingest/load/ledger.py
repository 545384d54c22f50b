"""The history of what was ingested into a table, kept in a journal of its own.

Its version also covers what entries rely on: the digests, the names of spellings, the registers.
"""

import contextlib

import msgspec

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.tables import Table
from newsreel.formats.framing import JSON_LINES, PARSE_ERRORS
from newsreel.ingest.types.columns import Column
from newsreel.model.epoch import LOST
from newsreel.model.errors import (
    ConflictError,
    DamagedDataError,
    JournalNotFoundError,
    WrongOffsetError,
)
from newsreel.model.labels import CONTENT_TYPE
from newsreel.model.spec import Change, FragmentSpec, JournalSpec
from newsreel.model.values import Journal
from newsreel.store.bookkeeping import ledger_of
from newsreel.tables.ingest_ledger import (
    Entry,
    Restart,
    check_not_newer,
    check_version,
    start_of,
    start_over,
)

LEDGER_LABEL = "newsreel/ingest-ledger"


class Deal(msgspec.Struct, frozen=True):
    """How a load's rows were dealt until its table's partitions or key changed.

    Each of the `journals` has its share of the rows before the one that it `reached`.
    """

    journals: list[str]
    key: str | None
    reached: list[int]
    by_value: bool = False


class Load(Entry, frozen=True, tag="load"):
    """A promise to append the rows from `first_row` to `rows` of some content.

    It fixes how they are read and where each goes, so that anyone can finish it the same way.
    A later entry with the same `id` takes its place.
    """

    id: str
    origin: str
    size: int
    bytes_digest: str
    first_row: int
    rows: int
    first_row_digest: str
    rows_digest: str
    # Of all rows but the last, if the content ended in the middle of a line.
    whole_rows_digest: str | None
    columns: list[Column]
    key: str | None
    journals: list[str]
    bad_rows_journal: str | None
    # Where each journal, that of bad rows too, ended before the load's first append.
    heads: dict[str, int] = msgspec.field(default_factory=dict)
    # The id of its table, and the versions of that which named its columns and dealt its rows.
    table: str = ""
    named_at: int = 1
    dealt_at: int = 1
    earlier: tuple[Deal, ...] = ()

    @property
    def by_value(self) -> bool:
        """Release 0.1.0 dealt a key of type json by its text, and its loads must end that way."""
        return bool(self.table)

    def is_of(self, table: Table) -> bool:
        """Whether its rows went to this table, and not to an earlier one of the name.

        An id does not settle that: journals of release 0.1.0 get a new one when they are restored.
        """
        record = table.record
        if record is not None and record.id == self.table:
            return True
        shared = [one for one in table.journals if one.name in self.journals]
        if record is None or not self.table:
            return bool(shared or (record and set(record.former) & set(self.journals)))
        # A journal can begin another table once its rows are erased.
        return bool(shared) and all(one.first <= self.heads.get(one.name, 0) for one in shared)

    def versions_in(self, table: Table) -> tuple[int, int]:
        """`named_at` and `dealt_at`. A record that was made later begins with what it found."""
        is_own = table.record is not None and table.record.id == self.table
        return (self.named_at, self.dealt_at) if is_own else (1, 1)

    def may_have_lost(self, journal: Journal) -> bool:
        """Whether the journal has lost bytes, and perhaps its registers, since the load began."""
        head = self.heads.get(journal.name)
        return head is not None and any(g.reason == LOST and g.end > head for g in journal.gaps)


class _Finished(Entry, frozen=True, tag="finished"):
    """All rows of a load are in their journals."""

    id: str


class _Accepted(Entry, frozen=True, tag="accepted"):
    """The user chose to go on without the entries that the gaps before this one may have held."""


_AnyEntry = Load | _Finished | Restart | _Accepted


class Ledger:
    """What this process has read of the ledger. Entries are only ever added.

    It outlives its table, so `loads` has only those of the table that it is told to `follow`.
    """

    def __init__(self, client: BlockingJournalClient, table: str, accept_gaps: bool) -> None:
        self._client = client
        self._accept_gaps = accept_gaps
        self._gap: tuple[int, int] | None = None
        self._table = table
        self._offset = 0
        self.name = ledger_of(table)
        self.loads: list[Load] = []
        self.finished: set[str] = set()
        self._followed: Table | None = None
        self._all_loads: dict[str, Load] = {}

    def follow(self, table: Table | None) -> None:
        self._followed = table
        self.loads = [load for load in self._all_loads.values() if table and load.is_of(table)]

    def latest(self, load: Load) -> Load:
        return self._all_loads.get(load.id, load)

    def create(self, like: JournalSpec) -> None:
        """It lies where the table does, is synced whatever the table is, and is never pruned."""
        spec = JournalSpec(
            self.name,
            labels={LEDGER_LABEL: self._table, CONTENT_TYPE: JSON_LINES},
            replication=like.replication,
            fragment=FragmentSpec(stores=like.fragment.stores),
        )
        with contextlib.suppress(ConflictError):
            self._client.apply(Change(self.name, spec, revision=0))

    def refresh(self) -> None:
        try:
            head = self._client.head(self.name)
        except JournalNotFoundError:
            return
        self._offset = max(self._offset, start_of(head))
        if head.offset > self._offset:
            self._read_to(head.offset)
        if self._gap and not self._accept_gaps:
            raise self._doubt(
                f"offsets {self._gap[0]} to {self._gap[1]} of {self.name} are gone. Pass "
                "--allow-changed once to go on with the rest of it; a file that only they "
                "recorded will then be added again."
            )

    def accept_gaps(self) -> None:
        if self._gap:
            self._client.append(self.name, _Accepted().line())
            self.refresh()

    def check_present(self) -> None:
        """For a table that is known to have been ingested into."""
        if not self._offset and not self._accept_gaps:
            raise self._doubt(
                f"files were ingested into it, but {self.name} is empty. Restore that journal, or "
                "pass --start-over to treat every file as new."
            )

    def check_not_newer(self) -> None:
        inner(self._client).call(check_not_newer, self.name)

    def start_over(self) -> None:
        inner(self._client).call(start_over, self.name)

    def begin(self, load: Load) -> bool:
        """False if another entry came first; the caller must then decide again."""
        try:
            commit = self._client.append(self.name, load.line(), offset=self._offset)
        except WrongOffsetError:
            self.refresh()
            return False
        self._note(load)
        self._offset = commit.end
        return True

    def finish(self, load: Load) -> None:
        commit = self._client.append(self.name, _Finished(id=load.id).line())
        self.finished.add(load.id)
        if commit.begin == self._offset:
            self._offset = commit.end

    def _note(self, load: Load) -> None:
        is_revised = load.id in self._all_loads
        self._all_loads[load.id] = load
        if is_revised:
            self.follow(self._followed)
        elif self._followed and load.is_of(self._followed):
            self.loads.append(load)

    def _read_to(self, end: int) -> None:
        pending = b""
        for chunk in self._client.read(self.name, self._offset, end=end, skip_gaps=True):
            if chunk.offset != self._offset + len(pending):
                self._gap, self._offset, pending = (self._offset, chunk.offset), chunk.offset, b""
            *lines, pending = (pending + chunk.data).split(b"\n")
            for line in lines:
                match self._decode(line):
                    case Load() as load:
                        self._note(load)
                    case _Finished(id=load_id):
                        self.finished.add(load_id)
                    case Restart():
                        self.loads, self._all_loads, self._gap = [], {}, None
                    case _Accepted():
                        self._gap = None
                self._offset += len(line) + 1
        if self._offset + len(pending) < end:
            self._gap, self._offset = (self._offset, end), end
        elif pending:
            raise self._damaged("the entry has no end")

    def _decode(self, line: bytes) -> _AnyEntry:
        try:
            check_version(line, self.name)
            return _ENTRIES.decode(line)
        except PARSE_ERRORS as error:
            raise self._damaged(str(error)) from None

    def _damaged(self, cause: str) -> DamagedDataError:
        return self._doubt(
            f"{self.name} is damaged at offset {self._offset} ({cause}). "
            "Pass --start-over to treat every file as new."
        )

    def _doubt(self, reason: str) -> DamagedDataError:
        return DamagedDataError(f"cannot tell what {self._table} already holds: {reason}")


_ENTRIES: msgspec.json.Decoder[_AnyEntry] = msgspec.json.Decoder(_AnyEntry)
