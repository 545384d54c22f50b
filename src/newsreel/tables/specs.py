"""Applying journals' specs that change a table in ways which only its rows can allow."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from newsreel.client import tables as listed
from newsreel.client.journals import JournalClient
from newsreel.formats.framing import CSV, JSON_LINES
from newsreel.model.errors import (
    ForbiddenError,
    GapError,
    HeadUnknownError,
    InvalidSpecError,
    NotAllowedError,
)
from newsreel.model.labels import CONTENT_TYPE, TABLE
from newsreel.model.schema import Schema, may_round
from newsreel.model.spec import Change, JournalSpec
from newsreel.model.table import tables_named
from newsreel.model.table_changes import widest_schema
from newsreel.model.values import Applied, Journal

_NAMES_AT_ONCE = 1000


async def apply_specs(
    client: JournalClient, given: Sequence[JournalSpec | Change], dry_run: bool
) -> list[Applied]:
    """As `JournalClient.apply`. Brokers do not scan tables, so such changes are made first."""
    await _check_joiners(client, given)
    pending = await _needing_rows(client, given)
    if not pending:
        return await JournalClient.apply(client, *given, dry_run=dry_run)
    from newsreel.tables.altering import extend

    changes = [Change(one.name, one) if isinstance(one, JournalSpec) else one for one in given]
    trial = [_without_those(change, pending) for change in changes]
    outcomes = await JournalClient.apply(client, *trial, dry_run=True)
    # The one real change checks itself.
    for table, schema in pending.values() if dry_run or len(pending) > 1 else ():
        await extend(client, table, schema, dry_run=True)
    if not dry_run:
        for table, schema in pending.values():
            await extend(client, table, schema)
        outcomes = await JournalClient.apply(client, *changes)
    altered = {name for table, _ in pending.values() for name in table.journal_names}
    return [
        replace(one, outcome="updated")
        if one.name in altered and one.outcome == "unchanged"
        else one
        for one in outcomes
    ]


async def _check_joiners(client: JournalClient, given: Sequence[JournalSpec | Change]) -> None:
    """An unfinished line that a journal brought into a table would ruin the next writer's row."""
    specs = (one.spec if isinstance(one, Change) else one for one in given)
    names = {
        spec.name: spec.label(CONTENT_TYPE)
        for spec in specs
        if isinstance(spec, JournalSpec)
        and tables_named(spec)
        and spec.label(CONTENT_TYPE, JSON_LINES) in (JSON_LINES, CSV)
    }
    listing = []
    with contextlib.suppress(ForbiddenError):
        ordered = sorted(names)
        for at in range(0, len(ordered), _NAMES_AT_ONCE):
            some = ",".join(ordered[at : at + _NAMES_AT_ONCE])
            listing += await client.journals(f"!{TABLE},name in ({some})")
    for journal in listing:
        # A spec that returns to its table may leave the framing out.
        framing = names[journal.name] or journal.spec.label(CONTENT_TYPE, JSON_LINES)
        if framing in (JSON_LINES, CSV) and await _last_byte(client, journal) not in (b"", b"\n"):
            raise InvalidSpecError(
                f"journal {journal.name!r} ends inside a line, which would ruin the next row of "
                "its table. First append the rest of that line, or a newline.",
                field="labels",
            )


async def _last_byte(client: JournalClient, journal: Journal) -> bytes:
    """Nothing if it has none, or none that this client may read."""
    with contextlib.suppress(NotAllowedError, GapError, HeadUnknownError):
        end = (await client.head(journal.name)).offset
        if end > journal.first:
            return b"".join([one.data async for one in client.read(journal.name, end - 1, end=end)])
    return b""


async def _needing_rows(
    client: JournalClient, given: Sequence[JournalSpec | Change]
) -> dict[str, tuple[listed.Table, Schema]]:
    """The tables that would get a first schema or a double for a bigint, and their new schemas."""
    stated: dict[str, list[JournalSpec]] = {}
    for one in given:
        spec = one.spec if isinstance(one, Change) else one
        if isinstance(spec, JournalSpec) and spec.schema:
            for name in tables_named(spec):
                stated.setdefault(name, []).append(spec)
    tables = []
    # A token that may not list them may not read them either, and is left to the brokers.
    with contextlib.suppress(ForbiddenError):
        selector = f"{TABLE} in ({','.join(stated)})"
        tables = listed.tables_of(await client.journals(selector)) if stated else []
    gone = {one.name for one in given if isinstance(one, Change) and one.spec is None}
    pending = {}
    for table in tables:
        if table.record is None or table.name not in stated or gone >= {*table.journal_names}:
            continue
        old = table.schema or {}
        specs = stated[table.name]
        if not old or any(_rounding(old, spec.schema or {}) for spec in specs):
            pending[table.name] = table, widest_schema(table.name, specs) or {}
    return pending


def _rounding(old: Schema, new: Schema) -> list[str]:
    return [name for name, kind in new.items() if name in old and may_round(old[name], kind)]


def _without_those(change: Change, pending: dict[str, tuple[listed.Table, Schema]]) -> Change:
    """Less what the brokers would refuse, so that they can judge the rest first."""
    spec = change.spec
    for name in filter(pending.__contains__, tables_named(spec)):
        if spec is not None and spec.schema:
            old = pending[name][0].schema or {}
            kept = {column: old[column] for column in _rounding(old, spec.schema)}
            return replace(change, spec=replace(spec, schema=spec.schema | kept if old else None))
    return change
