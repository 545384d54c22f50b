"""Changing a table's columns and adding partitions. All is checked before anything changes."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import Callable

from msgspec.structs import replace

from newsreel.client.journals import JournalClient, change_table, deleted_journals
from newsreel.client.tables import Table, framing_of, look_up, require_table
from newsreel.model.errors import ConflictError, InvalidInputError, NewsreelError
from newsreel.model.schema import Schema, check_schema, merge_schemas
from newsreel.model.spec import Change
from newsreel.model.table import TableRecord
from newsreel.model.table_changes import Alteration, altered, check_keys_stay, extension
from newsreel.tables.names import builds_of, check_partitions, journal_name
from newsreel.tables.stored_rows import RowCheck
from newsreel.wire.messages import ChangeTable

ATTEMPTS = 10
_BACKOFF_SECONDS = 0.05

# What to do to a table that has this schema. It is asked again after a lost race.
Plan = Callable[[Schema | None], Alteration]


async def extend(
    client: JournalClient,
    table: Table,
    schema: Schema | None,
    partitions: int | None = None,
    *,
    dry_run: bool = False,
) -> Table:
    """Add and widen columns until rows of `schema` fit."""

    def plan(old: Schema | None) -> Alteration:
        new = schema and check_schema(schema)
        return extension(old, merge_schemas(old, new) if old and new else new)

    return await alter(client, table, plan, partitions, dry_run=dry_run)


async def alter(
    client: JournalClient,
    table: Table,
    plan: Plan,
    partitions: int | None = None,
    *,
    dry_run: bool = False,
) -> Table:
    """Returns the table as it is afterwards."""
    rows = RowCheck(client)
    for attempt in itertools.count(1):
        change = plan(table.schema)
        growth = await _growth(client, table, partitions)
        if change == Alteration() and not growth:
            return table
        table = await _with_record(client, table)
        record = table.record
        assert record is not None
        change = plan(record.schema)
        changed = altered(record, change)
        try:
            if growth:
                await client.apply(*growth, dry_run=True)
            if changed != record:
                _check_framing(table, changed)
                await _check_keys(client, table, changed)
                await rows.begin(table, changed)
            if dry_run:
                return table
            if changed != record:
                await _change_columns(client, record, change, rows)
                plan = _no_change
            elif growth:
                await client.apply(*growth)
                partitions = None
            else:
                return table
        except ConflictError:
            # If nobody else has changed the table, this is a refusal and no lost race.
            now = await look_up(client, table.name)
            if attempt >= ATTEMPTS or (now and now.record == record):
                raise
            await asyncio.sleep(random.uniform(0, _BACKOFF_SECONDS * attempt))
        table = await require_table(client, table.name)
        if table.record is None or table.record.id != record.id:
            raise ConflictError(
                f"table {table.name!r} was deleted and made again meanwhile. "
                "Look at it, and try again."
            )
    raise AssertionError("unreachable")


def _no_change(_: Schema | None) -> Alteration:
    return Alteration()


async def _with_record(client: JournalClient, table: Table) -> Table:
    """A table of release 0.1.0 may not have been migrated yet."""
    if table.record is None:
        await change_table(client, ChangeTable(0, table.name, "describe"))
        table = await require_table(client, table.name)
    if table.record is None:
        raise InvalidInputError(table.problem or f"table {table.name!r} has no record. Try again.")
    return table


def _check_framing(table: Table, changed: TableRecord) -> None:
    journal = table.journals[0]
    framing_of(replace(journal, spec=changed.applied_to(journal.spec), table=changed))


async def _check_keys(client: JournalClient, table: Table, changed: TableRecord) -> None:
    """The broker checks this too, but not in a dry run, nor before the rows have been read."""
    assert table.record is not None
    try:
        check_keys_stay(table.record, changed)
    except InvalidInputError:
        for journal in table.journals:
            if (await client.head(journal.name)).offset > journal.first:
                raise


async def _change_columns(
    client: JournalClient, record: TableRecord, change: Alteration, rows: RowCheck
) -> None:
    if not rows.is_needed:
        await _send(client, record, change)
        return
    paused, heads = await change_table(client, ChangeTable(0, record.name, "pause", _stamp(record)))
    assert paused is not None
    try:
        await rows.finish(heads)
        paused = await _send(client, paused, change)
    finally:
        if paused.paused:
            # If this fails, the brokers resume it in a few seconds.
            with contextlib.suppress(NewsreelError):
                await change_table(client, ChangeTable(0, record.name, "resume", _stamp(paused)))


async def _send(client: JournalClient, record: TableRecord, change: Alteration) -> TableRecord:
    try:
        now, _ = await change_table(client, ChangeTable(0, record.name, change, _stamp(record)))
    except ConflictError:
        # The call is repeated when its answer is lost, and then conflicts with its own doing.
        now, _ = await change_table(client, ChangeTable(0, record.name, "describe"))
        if now is None or not _has_been(now, altered(record, change)):
            raise
    assert now is not None
    return now


def _has_been(now: TableRecord, wanted: TableRecord) -> bool:
    """Whether the history of `now` shows the columns of `wanted`, at that very version."""
    return (
        now.id == wanted.id
        and len(now.columns) >= len(wanted.columns)
        and all(
            found.versions[: len(column.versions)] == column.versions
            and column.dropped_at in (0, found.dropped_at)
            for found, column in zip(now.columns, wanted.columns, strict=False)
        )
    )


def _stamp(record: TableRecord) -> tuple[str, int]:
    return record.id, record.version


async def _growth(client: JournalClient, table: Table, partitions: int | None) -> list[Change]:
    if partitions is None:
        return []
    check_partitions(partitions)
    missing = partitions - len(table.journals)
    if missing < 0:
        raise InvalidInputError(
            f"table {table.name!r} has {len(table.journals)} partitions and cannot shrink to "
            f"{partitions}. Leave the number out, or use another table."
        )
    if not missing:
        return []
    # A deleted journal's rows would come back with its name.
    deleted = await deleted_journals(client, f"{table.name}/")
    taken = {*table.journal_names, *(one.name for one in deleted)}
    build = max(builds_of(table.name, table.journal_names), default=1)
    names = (journal_name(table.name, index, build) for index in itertools.count())
    free = itertools.islice((name for name in names if name not in taken), missing)
    # With no schema, these say nothing about columns that may be changing meanwhile.
    last = table.journals[-1]
    model = replace(last.spec, schema=None)
    # This changes nothing, and fails if the table is gone.
    guard = Change(model.name, model, last.revision)
    return [guard, *(Change(name, replace(model, name=name), 0) for name in free)]
