"""A table's rows outlive its journals' specs: erasing them."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from newsreel.client.tables import list_tables, no_table, table_named
from newsreel.model.errors import ForbiddenError, InvalidInputError, NotAllowedError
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
        # Or a writer could add rows after the pruning.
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
