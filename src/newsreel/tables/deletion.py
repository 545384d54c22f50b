"""Deleting a table. Its rows outlive its journals' specs, so they are erased first."""

from typing import NamedTuple

from msgspec.structs import replace

from newsreel.client.journals import JournalClient, deleted_journals, erase_deleted, erase_files
from newsreel.client.tables import look_up, no_table, tables_of
from newsreel.model.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    JournalNotFoundError,
    NotAllowedError,
)
from newsreel.model.fragment import LAST_OFFSET, Fragment
from newsreel.model.labels import TABLE, values_of
from newsreel.model.spec import Change, Flags, JournalSpec
from newsreel.model.values import Journal
from newsreel.store.bookkeeping import ledger_of
from newsreel.tables import ingest_ledger
from newsreel.tables.names import check_table_name, is_named_for


class Deletion(NamedTuple):
    """All rows that were ever stored for a table: also those of its earlier builds.

    `deleted` has journals that count as pruned too, since a crash may have left their files.
    `files` are those that are stored by now; brokers may hold more rows.
    """

    table: str
    journals: list[Journal]
    deleted: list[str]
    files: list[Fragment]
    has_ledger: bool


async def plan_deletion(client: JournalClient, name: str) -> Deletion:
    """It changes nothing, and refuses a deletion that could not be finished."""
    check_table_name(name)
    # First, since only a broker answers it, and a store could erase nothing.
    deleted = [
        one for one in await deleted_journals(client, f"{name}/") if is_named_for(name, one.name)
    ]
    table = await look_up(client, name)
    journals = table.journals if table else []
    files = []
    for journal in journals:
        try:
            files += await _erasable_files(client, name, journal)
        except JournalNotFoundError:
            # Someone else is deleting it.
            return await plan_deletion(client, name)
    for gone in deleted:
        files += await erase_deleted(client, gone.name, dry_run=True)
    if not (table or files or any(one.has_bytes for one in deleted)):
        raise no_table(name, [one.name for one in tables_of(await client.journals(TABLE))])
    ledger = ledger_of(name)
    if has_ledger := bool(await client.journals(f"name={ledger}")):
        await ingest_ledger.check_not_newer(client, ledger)
    else:
        # Refused if the token could not have seen a ledger, which would then stay behind.
        await client.apply(JournalSpec(ledger), dry_run=True)
    return Deletion(name, journals, [one.name for one in deleted], files, has_ledger)


async def delete(client: JournalClient, deletion: Deletion) -> int:
    """Returns how many files went. If it is cut short, it can be planned and done again."""
    files = 0
    while True:
        try:
            files += await erase(client, deletion)
        except (JournalNotFoundError, ConflictError):
            if await _is_there(client, deletion):
                raise
            # Someone else has deleted it, and may have left its files.
            gone = await deleted_journals(client, f"{deletion.table}/")
            names = {*deletion.deleted, *(one.name for one in deletion.journals)}
            deletion = deletion._replace(
                journals=[], deleted=[one.name for one in gone if one.name in names]
            )
            continue
        if not await _has_grown(client, deletion):
            if deletion.has_ledger:
                await ingest_ledger.start_over(client, ledger_of(deletion.table))
            try:
                await client.apply(*(Change(journal.name, None) for journal in deletion.journals))
            except JournalNotFoundError:
                if await _is_there(client, deletion):
                    raise
            if not await _has_grown(client, deletion):
                return files
        deletion = await plan_deletion(client, deletion.table)


async def _is_there(client: JournalClient, deletion: Deletion) -> bool:
    """Whether a failure cannot be put down to another deletion of the same journals."""
    now = await look_up(client, deletion.table)
    planned = {one.name for one in deletion.journals}
    return not planned or (now is not None and not planned.isdisjoint(now.journal_names))


async def _has_grown(client: JournalClient, deletion: Deletion) -> bool:
    """Whether the very table that was planned for has partitions that the plan lacks."""
    planned = deletion.journals[0].table if deletion.journals else None
    now = await look_up(client, deletion.table)
    if planned is None or now is None or now.record is None or now.record.id != planned.id:
        return False
    return not {one.name for one in deletion.journals}.issuperset(now.journal_names)


async def erase(client: JournalClient, deletion: Deletion) -> int:
    """Leave the table read-only and without files."""
    # Or a writer could add rows after the pruning.
    frozen = ((replace(j.spec, flags=Flags.O_RDONLY), j.revision) for j in deletion.journals)
    await client.apply(*(Change(spec.name, spec, revision) for spec, revision in frozen))
    files = 0
    for name in deletion.deleted:
        files += len(await erase_deleted(client, name))
    for journal in deletion.journals:
        await client.flush(journal.name)
        files += len(
            await erase_files(client, journal.name, (await client.head(journal.name)).offset)
        )
    return files


def how_to_erase(table: str) -> str:
    return f"To be rid of those rows, run `newsreel tables delete {table}`."


async def _erasable_files(client: JournalClient, table: str, journal: Journal) -> list[Fragment]:
    if others := set(values_of(journal.spec.labels, TABLE)) - {table}:
        raise InvalidInputError(
            f"{journal.name!r} is also part of the table {min(others)!r}. Take one of those "
            "labels off with `newsreel journals edit`."
        )
    try:
        return await erase_files(client, journal.name, LAST_OFFSET, dry_run=True)
    except ForbiddenError:
        raise
    except NotAllowedError as error:
        raise NotAllowedError(
            f"{error} `newsreel journals delete -l {TABLE}={table}` removes the table and "
            "leaves its files."
        ) from None
