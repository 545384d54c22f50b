"""What ingest's ledger holds.

Its version also covers what entries rely on: the digests, the names of spellings, the registers.
"""

import zlib
from collections.abc import Iterable

import msgspec
import numpy as np

from newsreel.client.tables import Table
from newsreel.ingest.read.digests import Sample
from newsreel.ingest.types.columns import Column
from newsreel.model.epoch import LOST
from newsreel.model.values import Journal
from newsreel.tables.ingest_ledger import Entry


class Deal(msgspec.Struct, frozen=True):
    """How a load's rows were dealt until its table's partitions or key changed.

    Each of the `journals` has its share of the rows before the one that it `reached`.
    """

    journals: list[str]
    key: str | None
    reached: list[int]
    by_value: bool = False


class Load(Entry, frozen=True, kw_only=True, tag="load"):
    """A promise to append the rows from `first_row` to `rows` of some content.

    It fixes how they are read and where each goes, so that anyone can finish it the same way.
    A later entry with the same `id` takes its place.
    """

    version: int = 2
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
    # Empty for a pipe, and in the loads of release 0.1.0.
    inode: str = ""
    modified_ns: int = 0
    # The folder of the pipeline that named the file, which takes it along when it moves.
    home: str = ""
    # The load of the same file before it grew, and those of other files whose rows it repeats.
    continues: str = ""
    repeats: tuple[str, ...] = ()
    # Interrupted loads whose rows it repeats, and which therefore must not be finished.
    abandons: tuple[str, ...] = ()
    # A compressed bit for each of its rows, set for those that it repeats and so leaves out.
    left_out: bytes = b""
    # By these two, a copy is recognised that has since been changed.
    opening_digest: str | None = None
    sample: Sample = Sample()
    # The values of the columns that come from the names of folders, by their sources.
    folders: dict[str, str | None] = msgspec.field(default_factory=dict)
    # A last line with no line end is one of its rows, unless it was bad or was left for later.
    is_last_row_bad: bool = False
    has_line_waiting: bool = False

    @property
    def has_rows(self) -> bool:
        return self.rows > self.first_row

    def rows_to_add(self, first: int, count: int, bad: Iterable[int]) -> np.ndarray:
        """Of `count` rows from `first`, those not left out. `bad` ones are counted from there."""
        rows: np.ndarray = first + np.delete(np.arange(count), list(bad))
        if self.left_out:
            packed, at = (
                np.frombuffer(zlib.decompress(self.left_out), np.uint8),
                rows - self.first_row,
            )
            rows = rows[(packed[at // 8] >> (7 - at % 8)) & 1 == 0]
        return rows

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

    @property
    def columns_to_finish(self) -> list[Column]:
        """Release 0.1.0, which recorded no labels, rounded unasked. Its loads must still end."""
        if self.bad_rows_journal or any(column.label is not None for column in self.columns):
            return self.columns
        return [msgspec.structs.replace(column, rounds=True) for column in self.columns]

    def versions_in(self, table: Table) -> tuple[int, int]:
        """`named_at` and `dealt_at`. A record that was made later begins with what it found."""
        is_own = table.record is not None and table.record.id == self.table
        return (self.named_at, self.dealt_at) if is_own else (1, 1)

    def may_have_lost(self, journal: Journal) -> bool:
        """Whether the journal has lost bytes, and perhaps its registers, since the load began."""
        head = self.heads.get(journal.name)
        return head is not None and any(g.reason == LOST and g.end > head for g in journal.gaps)


class Finished(Entry, frozen=True, tag="finished"):
    """All rows of a load are in their journals, before the offsets that `ends` has."""

    id: str
    ends: dict[str, int] = msgspec.field(default_factory=dict)


class Moved(Entry, frozen=True, kw_only=True, tag="moved"):
    """The file of a load was found in another place, with no new rows."""

    version: int = 2
    id: str
    origin: str
    inode: str
    home: str = ""


class Accepted(Entry, frozen=True, tag="accepted"):
    """The user chose to go on without the entries that the gaps before this one may have held."""


def pack_bits(bits: np.ndarray) -> bytes:
    return zlib.compress(np.packbits(bits).tobytes()) if bits.any() else b""
