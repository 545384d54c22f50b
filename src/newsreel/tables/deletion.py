"""A table's rows outlive its journals' specs: erasing them, and noticing those that come back."""

import contextlib
from typing import TYPE_CHECKING

from msgspec.structs import replace

from newsreel.client.tables import Table, list_tables, no_table, table_named
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import NOTHING, Framing, Unreadable
from newsreel.formats.key_column import key_getter, key_parser
from newsreel.formats.mapping import partition_of
from newsreel.messages.subscribe.blocks import Message, MessageBlocks
from newsreel.messages.subscribe.cursor import Assembler
from newsreel.model.errors import ConflictError, ForbiddenError, InvalidInputError, NotAllowedError
from newsreel.model.fragment import LAST_OFFSET, Fragment
from newsreel.model.labels import TABLE, values_of
from newsreel.model.spec import Change, Flags
from newsreel.model.values import Journal
from newsreel.tables.names import check_table_name, is_named_for

if TYPE_CHECKING:
    from newsreel.client.blocking import BlockingJournalClient


class Erasure:
    """All rows that were ever stored for a table: also those of its earlier builds."""

    def __init__(self, client: "BlockingJournalClient", name: str) -> None:
        check_table_name(name)
        self._client = client
        # First, since only a broker answers it, and a store could erase nothing.
        deleted = [one for one in client._deleted(f"{name}/") if is_named_for(name, one.name)]
        table = table_named(client, name)
        self.journals = table.journals if table else []
        # Also those that count as pruned, whose files a crash may have left.
        self.deleted = [one.name for one in deleted]
        # Those that are stored by now. Brokers may hold more rows.
        self.files = [file for one in self.journals for file in self._erasable_files(name, one)]
        for journal in self.deleted:
            self.files += client._prune_deleted(journal, dry_run=True)
        if not (table or self.files or any(one.has_bytes for one in deleted)):
            raise no_table(name, [one.name for one in list_tables(client)])

    def erase(self) -> int:
        """Leave the table read-only and without files. Returns how many went; can be repeated."""
        client = self._client
        # Or a writer could add rows after the pruning, which a new table would inherit.
        frozen = ((replace(j.spec, flags=Flags.O_RDONLY), j.revision) for j in self.journals)
        client.apply(*(Change(spec.name, spec, revision) for spec, revision in frozen))
        files = sum(len(client._prune_deleted(name)) for name in self.deleted)
        for journal in self.journals:
            client.flush(journal.name)
            files += len(client.prune(journal.name, end=client.head(journal.name).offset))
        return files

    def _erasable_files(self, table: str, journal: Journal) -> list[Fragment]:
        if others := set(values_of(journal.spec.labels, TABLE)) - {table}:
            raise InvalidInputError(
                f"{journal.name!r} is also part of the table {min(others)!r}. Take one of those "
                "labels off with `newsreel journals edit`."
            )
        try:
            return self._client.prune(journal.name, end=LAST_OFFSET, dry_run=True)
        except ForbiddenError:
            raise
        except NotAllowedError as error:
            raise NotAllowedError(
                f"{error} `newsreel journals delete -l {TABLE}={table}` removes the table and "
                "leaves its files."
            ) from None


def how_to_erase(table: str) -> str:
    return f"To be rid of those rows, run `newsreel tables delete {table}`."


def check_inherited_rows(client: "BlockingJournalClient", table: Table) -> None:
    """For a table that was just made over the rows of a deleted one.

    If their first ones do not fit its schema or its key, it is taken away again.
    """
    framing = table.framing()
    for name in table.journal_names:
        try:
            rows = _first_rows(client, name, framing)
            _check_partition(table, name, rows)
        except RecordError as error:
            client.apply(*(Change(j.name, None, j.revision) for j in table.journals))
            raise ConflictError(
                f"the files of a deleted table {table.name!r} are still in the store, and their "
                f"rows do not fit the new one: {error} Another name would work. "
                + how_to_erase(table.name)
            ) from None


def _first_rows(client: "BlockingJournalClient", journal: str, framing: Framing) -> list[object]:
    messages = _first_block(client, journal, framing)
    rows = [message.value for message in messages if message.value is not NOTHING]
    for row in rows:
        if isinstance(row, Unreadable):
            raise RecordError(f"{row.reason.rstrip('.')}.")
        if framing.schema:
            framing.encode(row)
    return rows


def _check_partition(table: Table, journal: str, rows: list[object]) -> None:
    """A partition that never had a row leaves no trace, so their number may have been greater."""
    if table.key is None:
        return
    keys, names = map(key_getter(table.key), rows), table.journal_names
    if parse := key_parser([one.spec for one in table.journals]):
        keys = map(parse, keys)
    if any(names[partition_of(key, names)] != journal for key in keys):
        raise RecordError(
            f"they were not dealt to {len(names)} partitions by {table.key!r}, so give the key "
            "and the number of partitions that it had."
        )


def _first_block(client: "BlockingJournalClient", journal: str, framing: Framing) -> list[Message]:
    assembler = None
    with contextlib.closing(client.read(journal, skip_gaps=True)) as chunks:
        for chunk in chunks:
            assembler = assembler or Assembler(
                MessageBlocks(journal, framing._exactly(), None), chunk.offset
            )
            if messages := assembler.add(chunk).items:
                return messages
    return assembler.add(None).items if assembler else []
