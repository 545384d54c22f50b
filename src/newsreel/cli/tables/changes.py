"""`newsreel tables create` and `delete`."""

import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.options import UsageError, column_types, usage_errors
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    DryRunOption,
    YesOption,
    ask,
    open_client,
)
from newsreel.model.errors import ConflictError
from newsreel.model.labels import CONTENT_TYPE
from newsreel.model.spec import Change, JournalSpec

if TYPE_CHECKING:
    from newsreel.client.tables import Table
    from newsreel.tables.deletion import Erasure

TableArgument = Annotated[str, typer.Argument(metavar="TABLE", help="The table's name.")]


def create(
    table: TableArgument,
    key: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Rows with one value here go to one partition."),
    ] = None,
    partitions: Annotated[
        int | None, typer.Option(metavar="N", help="Journals in the table; 1 by default.")
    ] = None,
    framing: Annotated[
        str, typer.Option(metavar="NAME", help="How it stores rows: jsonl, csv, protobuf or avro.")
    ] = "jsonl",
    types: Annotated[
        list[str] | None,
        typer.Option(
            "--type",
            metavar="COLUMN=TYPE",
            help="A column, as in zip=string; repeat for more. With none, any JSON object fits.",
        ),
    ] = None,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Make an empty table to publish to. Running it twice is harmless.

    Example: newsreel tables create clicks --key user --partitions 4
    """
    from newsreel.client.tables import table_named
    from newsreel.formats.framing import CSV, content_type_of
    from newsreel.tables.making import ensure_table, table_specs

    with usage_errors():
        schema = column_types(types) or None
        specs = table_specs(
            table, schema, 1 if partitions is None else partitions, framing, key=key
        )
    if key is not None and schema is None and content_type_of(framing) == CSV:
        raise UsageError("CSV rows name no columns, so --key needs a --type for each column.")
    with open_client(broker, data) as client:
        if found := table_named(client, table):
            if difference := _difference(found, specs[0], partitions):
                raise ConflictError(
                    f"there is a table {table!r} already, with {difference}. Change that with "
                    f"`newsreel journals edit -l table={table}`, or choose another name."
                )
            print(f"{table} exists already.")
            return
        ensure_table(client, table, schema, partitions=partitions, content_type=framing, key=key)
    print(f"Made {table}.")


def _difference(table: "Table", wanted: JournalSpec, partitions: int | None) -> str | None:
    """Only what was asked for counts, since writers add columns and operators add settings."""
    from newsreel.formats.key_column import recorded_key

    if recorded_key([wanted]) not in (None, table.key):
        return "another key" if table.key else "no key"
    if partitions not in (None, len(table.journals)):
        return "another number of partitions"
    if wanted.label(CONTENT_TYPE) != table.content_type:
        return "another framing"
    schema = table.schema or {}
    others = (name for name, kind in (wanted.schema or {}).items() if schema.get(name) != kind)
    return next((f"no column {name!r} of that type" for name in others), None)


def delete(
    table: TableArgument,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Delete a table and its rows for good.

    Its journals and their files go, also those that were deleted earlier, and ingest forgets what
    it loaded. It asks first. If it is cut short, the table is left read-only: run it again.
    """
    from newsreel.store.bookkeeping import ledger_of
    from newsreel.tables.deletion import Erasure

    with open_client(broker, data, create=False) as client:
        erasure = Erasure(client, table)
        ledger = None
        if client.journals(f"name={ledger_of(table)}"):
            # Only here, since it needs the extra that wrote it.
            from newsreel.ingest.load.ledger import Ledger

            ledger = Ledger(client, table, accept_gaps=True)
            ledger.check_not_newer()
        else:
            # Refused if the token could not have seen a ledger, which would then stay behind.
            client.apply(JournalSpec(ledger_of(table)), dry_run=True)
        if dry_run:
            print(f"Would delete {table}, with {_extent(erasure)}.")
            return
        if not yes:
            ask(
                f"Delete {table} and all its rows for good, with {_extent(erasure)}?",
                f"that deletes all rows of {table} for good. Add --yes to go ahead.",
            )
        files = erasure.erase()
        if ledger is not None:
            ledger.start_over()
        client.apply(*(Change(journal.name, None) for journal in erasure.journals))
    print(f"Deleted {table} and its {_counted(files, 'file')}.")


def _extent(erasure: "Erasure") -> str:
    stores = " and ".join(sorted({file.store for file in erasure.files}))
    files = _counted(len(erasure.files), "stored file") + (f" in {stores}" if stores else "")
    extent = f"{_counted(len(erasure.journals), 'journal')}, {files} and any rows not yet stored"
    # Their labels are gone, so only their names say that they were this table's.
    if deleted := sorted({file.journal for file in erasure.files} & set(erasure.deleted)):
        extent += f" (with those of deleted journals: {textwrap.shorten(', '.join(deleted), 500)})"
    return extent


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
