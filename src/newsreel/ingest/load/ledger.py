"""The history of what was ingested into a table, kept in a journal of its own."""

import contextlib

import msgspec
from msgspec.structs import replace

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.tables import Table
from newsreel.formats.framing import JSON_LINES, PARSE_ERRORS
from newsreel.ingest.load.entries import Accepted, Finished, Load, Moved
from newsreel.ingest.load.history import History
from newsreel.model.errors import (
    ConflictError,
    DamagedDataError,
    JournalNotFoundError,
    WrongOffsetError,
)
from newsreel.model.labels import CONTENT_TYPE
from newsreel.model.spec import Change, FragmentSpec, JournalSpec
from newsreel.store.bookkeeping import ledger_of
from newsreel.tables.ingest_ledger import (
    Restart,
    check_not_newer,
    check_version,
    start_of,
    start_over,
)

LEDGER_LABEL = "newsreel/ingest-ledger"


_AnyEntry = Load | Finished | Moved | Restart | Accepted


class Ledger:
    """What this process has read of the ledger. Entries are only ever added.

    It outlives its table, so `history` has only the loads of the table that it is told to `follow`.
    """

    def __init__(
        self, client: BlockingJournalClient, table: str, accept_gaps: bool, home: str = ""
    ) -> None:
        self._home = home
        self._client = client
        self._accept_gaps = accept_gaps
        self._gap: tuple[int, int] | None = None
        self._table = table
        self._offset = 0
        self.name = ledger_of(table)
        self.history = History()
        self.finished: set[str] = set()
        self._followed: Table | None = None
        self._all_loads: dict[str, Load] = {}
        self._entries: list[Load | Finished | Moved] = []

    @property
    def loads(self) -> list[Load]:
        return list(self.history.loads.values())

    def follow(self, table: Table | None) -> None:
        self._followed = table
        self.history = self.draft()

    def draft(self) -> History:
        """A history that may be added to without writing to the ledger."""
        history = History()
        for entry in filter(self._is_followed, self._entries):
            history.add(entry)
        return history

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
            self._client.append(self.name, Accepted().line())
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
        load = replace(load, home=self._home or load.home)
        try:
            commit = self._client.append(self.name, load.line(), offset=self._offset)
        except WrongOffsetError:
            self.refresh()
            return False
        self._note(load)
        self._offset = commit.end
        return True

    def record(self, entry: Finished | Moved) -> None:
        """These hold whatever came before them, and may be noted twice."""
        if isinstance(entry, Moved):
            entry = replace(entry, home=self._home)
        commit = self._client.append(self.name, entry.line())
        self._note(entry)
        if commit.begin == self._offset:
            self._offset = commit.end

    def _note(self, entry: Load | Finished | Moved) -> None:
        if not isinstance(entry, Finished):
            entry = replace(entry, origin=self._origin_today(entry))
        if isinstance(entry, Load):
            self._all_loads[entry.id] = entry
        elif isinstance(entry, Finished):
            self.finished.add(entry.id)
        self._entries.append(entry)
        if self._is_followed(entry):
            self.history.add(entry)

    def _origin_today(self, entry: Load | Moved) -> str:
        if self._home and entry.home and entry.origin.startswith(f"{entry.home}/"):
            return self._home + entry.origin.removeprefix(entry.home)
        return entry.origin

    def _is_followed(self, entry: Load | Finished | Moved) -> bool:
        load = self._all_loads.get(entry.id)
        return bool(load and self._followed and load.is_of(self._followed))

    def _read_to(self, end: int) -> None:
        pending = b""
        for chunk in self._client.read(self.name, self._offset, end=end, skip_gaps=True):
            if chunk.offset != self._offset + len(pending):
                self._gap, self._offset, pending = (self._offset, chunk.offset), chunk.offset, b""
            *lines, pending = (pending + chunk.data).split(b"\n")
            for line in lines:
                match self._decode(line):
                    case Load() | Finished() | Moved() as entry:
                        self._note(entry)
                    case Restart():
                        self._entries, self._all_loads, self._gap = [], {}, None
                        self.history = History()
                    case Accepted():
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
