"""`newsreel tables list` and `show`."""

import asyncio
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    ListOutput,
    Output,
    OutputOption,
    note,
    open_client,
    print_json,
    print_table,
    printable,
)
from newsreel.cli.tables.changes import TableArgument
from newsreel.cli.tables.pipelines import print_status, print_statuses, read_statuses
from newsreel.model.units import format_duration

if TYPE_CHECKING:
    from newsreel.client import tables as listed
    from newsreel.client.journals import JournalClient
    from newsreel.tables.description import Past, Table


_COLUMNS_SHOWN = 6
# With a name of 20 characters, a line then fits in 100.
_COLUMNS_WIDTH = 35


def list_(
    output: OutputOption = Output.TABLE, broker: BrokerOption = None, data: DataOption = None
) -> None:
    """List the tables, and the status of those that pipelines compute.

    JSON output has each one's journals, key and whole schema.
    """
    from newsreel.client.blocking import inner
    from newsreel.client.tables import list_tables

    with open_client(broker, data, create=False) as client:
        tables = list_tables(client)
        found = list(map(_fields, tables, inner(client).call(_count_rows, tables)))
        statuses = read_statuses(client)
    if output is Output.JSON:
        for table in found:
            print_json(table | {"pipeline": statuses.get(table["name"])})
        return
    rows = []
    for table in found:
        columns = "(broken)" if table["problem"] else _columns(table["schema"])
        framing, count = table["content_type"] or "-", _rows(table["rows"])
        rows.append((table["name"], table["partitions"], count, framing, columns))
    print_table(("NAME", "JOURNALS", "ROWS", "CONTENT TYPE", "COLUMNS"), rows, right=(2,))
    print_statuses(statuses.values())
    for table in found:
        if table["problem"]:
            note(f"warning: {table['name']!r} cannot be used: {table['problem']}")


def show(
    table: TableArgument,
    output: Annotated[
        ListOutput, typer.Option("--output", "-o", help="yaml is a file for `tables apply`.")
    ] = ListOutput.TABLE,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Show a table's columns, key, partitions, history and status."""
    from newsreel.client.blocking import inner
    from newsreel.tables.declaring import format_table
    from newsreel.tables.description import describe, past_of
    from newsreel.tables.operations import usable_table

    with open_client(broker, data, create=False) as client:
        found = inner(client).call(usable_table, table)
        if output is ListOutput.YAML:
            print(format_table(describe(found)), end="")
            return
        status = read_statuses(client, table).get(table)
        [rows] = inner(client).call(_count_rows, [found])
    if output is ListOutput.JSON:
        past = msgspec.structs.asdict(past_of(found))
        print_json(_fields(found, rows) | past | {"pipeline": status})
    else:
        _print_table_of(describe(found), past_of(found), rows)
        if status:
            print_status(status)


async def _count_rows(client: "JournalClient", tables: list["listed.Table"]) -> list[int | None]:
    from newsreel.client.counts import count_records

    return await asyncio.gather(*(count_records(client, table.journals) for table in tables))


def _rows(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def _fields(found: "listed.Table", rows: int | None) -> dict[str, Any]:
    from newsreel.tables.description import describe

    table = describe(found)
    content_type = None if table.problem else found.content_type
    more = {"partitions": table.partitions, "content_type": content_type, "rows": rows}
    return msgspec.structs.asdict(table) | more


def _print_table_of(table: "Table", past: "Past", rows: int | None) -> None:
    facts = {
        "Name": table.name,
        "Id": table.id or "-",
        "Version": table.version or "-",
        "Rows": _rows(rows),
        "Framing": table.framing,
        "Key": table.key or "-",
        "Retention": format_duration(table.retention) if table.retention else "for ever",
    }
    for label, value in facts.items():
        print(f"{label + ':':<11}{printable(str(value))}")
    sections = {
        ("ID", "COLUMN", "TYPE"): list(map(msgspec.structs.astuple, past.columns)),
        ("PARTITION", "JOURNAL"): list(enumerate(table.journals)),
        ("VERSION", "CHANGE"): list(map(msgspec.structs.astuple, past.history)),
    }
    for headers, lines in sections.items():
        if lines:
            print()
            print_table(headers, lines)


def _columns(schema: dict[str, str] | None) -> str:
    names = list(schema or "-")
    for shown in range(min(len(names), _COLUMNS_SHOWN), 0, -1):
        hidden = len(names) - shown
        text = ", ".join(names[:shown]) + (f" and {hidden} more" if hidden else "")
        if len(text) <= _COLUMNS_WIDTH:
            break
    return text
