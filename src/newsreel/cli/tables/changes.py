"""`newsreel tables create`, `alter`, `apply` and `delete`."""

import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.editing import FilesOption, read_specs
from newsreel.cli.common.options import UsageError, column_types, usage_errors
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    DryRunOption,
    YesOption,
    ask,
    note_dry_run,
    open_client,
    print_table,
)

if TYPE_CHECKING:
    from newsreel.tables.deletion import Deletion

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
        str | None,
        typer.Option(
            metavar="NAME", help="How it stores rows: jsonl (the default), csv, protobuf or avro."
        ),
    ] = None,
    types: Annotated[
        list[str] | None,
        typer.Option(
            "--type",
            metavar="COLUMN=TYPE",
            help="A column, as in zip=string; repeat for more. With none, any JSON object fits.",
        ),
    ] = None,
    retention: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="How long rows are kept, as in 30d; for ever by default."
        ),
    ] = None,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Make an empty table to publish to. Running it twice is harmless.

    Example: newsreel tables create clicks --key user --partitions 4
    """
    from newsreel.client.blocking import inner
    from newsreel.tables.operations import Definition, create_table

    with usage_errors():
        wanted = Definition(
            table,
            schema=column_types(types) or None,
            key=key,
            partitions=partitions,
            framing=framing,
            retention=retention,
        )
    with open_client(broker, data) as client:
        _, is_new = inner(client).call(create_table, wanted)
    print(f"Made {table}." if is_new else f"{table} exists already.")


def alter(
    table: TableArgument,
    add: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=TYPE", help="Add a column, as the last.")
    ] = None,
    widen: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=TYPE", help="Give a column a wider type.")
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a column.")
    ] = None,
    drop: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Hide a column from all readers, for good."),
    ] = None,
    partitions: Annotated[
        int | None, typer.Option(metavar="N", help="Add partitions, to have this many.")
    ] = None,
    dry_run: DryRunOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Change a table's columns, or add partitions.

    Repeat a flag for more columns. All is checked first, and no row is rewritten.

    Example: newsreel tables alter clicks --add city=string --rename user=account
    """
    from newsreel.client.blocking import inner
    from newsreel.tables.names import check_partitions
    from newsreel.tables.operations import alter_table

    if not (add or widen or rename or drop) and partitions is None:
        raise UsageError(
            "no change is given. Use --add, --widen, --rename, --drop or --partitions."
        )
    with usage_errors():
        added, widened = column_types(add, "--add"), column_types(widen, "--widen")
        if partitions is not None:
            check_partitions(partitions)
    renamed = _new_names(rename or [])
    with open_client(broker, data, create=False) as client:
        inner(client).call(
            alter_table,
            table,
            add=added,
            widen=widened,
            rename=renamed,
            drop=drop,
            partitions=partitions,
            dry_run=dry_run,
        )
    print(f"Would alter {table}." if dry_run else f"Altered {table}.")


def _new_names(texts: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for text in texts:
        old, equals, new = text.rpartition("=")
        if not equals:
            raise UsageError(f"--rename {text!r} has no '='. Write it like --rename tier=level.")
        if names.setdefault(old, new) != new:
            raise UsageError(f"--rename gives {old!r} two names. Keep one.")
    return names


def apply(
    files: FilesOption = None,
    dry_run: DryRunOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Make tables, or extend them, to be as YAML files say.

    It adds and widens columns, adds partitions and sets retention. It never drops or renames a
    column. `tables show TABLE -o yaml` prints such a file, and applying twice is harmless.
    """
    from newsreel.client.blocking import inner
    from newsreel.tables.declaring import apply_tables, parse_tables

    declared = read_specs(files, parse_tables)
    with open_client(broker, data, create=not dry_run) as client:
        outcomes = inner(client).call(apply_tables, declared, dry_run=dry_run)
    print_table(("NAME", "OUTCOME"), outcomes.items())
    note_dry_run(dry_run)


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
    from newsreel.client.blocking import inner
    from newsreel.tables import deletion

    with open_client(broker, data, create=False) as client:
        plan = inner(client).call(deletion.plan_deletion, table)
        if dry_run:
            print(f"Would delete {table}, with {_extent(plan)}.")
            return
        if not yes:
            ask(
                f"Delete {table} and all its rows for good, with {_extent(plan)}?",
                f"that deletes all rows of {table} for good. Add --yes to go ahead.",
            )
        files = inner(client).call(deletion.delete, plan)
    print(f"Deleted {table} and its {_counted(files, 'file')}.")


def _extent(plan: "Deletion") -> str:
    stores = " and ".join(sorted({file.store for file in plan.files}))
    files = _counted(len(plan.files), "stored file") + (f" in {stores}" if stores else "")
    extent = f"{_counted(len(plan.journals), 'journal')}, {files} and any rows not yet stored"
    # Their labels are gone, so only their names say that they were this table's.
    if deleted := sorted({file.journal for file in plan.files} & set(plan.deleted)):
        extent += f" (with those of deleted journals: {textwrap.shorten(', '.join(deleted), 500)})"
    return extent


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
