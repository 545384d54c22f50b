"""`newsreel tables list` and `show`."""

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
from newsreel.model.errors import DamagedDataError, NewerFormatError, StoreError, UnavailableError
from newsreel.model.units import format_duration, format_size

if TYPE_CHECKING:
    from newsreel.client import tables as listed
    from newsreel.tables.description import Past, Table
    from newsreel.tables.pipeline_status import PipelineStatus


_COLUMNS_SHOWN = 6


def list_(
    output: OutputOption = Output.TABLE, broker: BrokerOption = None, data: DataOption = None
) -> None:
    """List the tables, and how far behind those of pipelines are.

    JSON output has each one's journals, key and whole schema.
    """
    from newsreel.client.blocking import inner
    from newsreel.client.tables import list_tables
    from newsreel.tables.pipeline_status import pipeline_statuses

    with open_client(broker, data, create=False) as client:
        found = list(map(_fields, list_tables(client)))
        try:
            statuses = {s.table: s for s in inner(client).call(pipeline_statuses)}
        except (UnavailableError, StoreError, NewerFormatError, DamagedDataError) as error:
            statuses = {}
            note(f"warning: the lag of pipelines is not shown, because {error}")
    if output is Output.JSON:
        for table in found:
            print_json(table | {"pipeline": statuses.get(table["name"])})
        return
    rows = []
    for table in found:
        lag = [_lag(statuses.get(table["name"]))] if statuses else []
        columns = "(broken)" if table["problem"] else _columns(table["schema"])
        rows.append(
            (table["name"], table["partitions"], *lag, table["content_type"] or "-", columns)
        )
    lag = ["LAG"] if statuses else []
    print_table(("NAME", "JOURNALS", *lag, "CONTENT TYPE", "COLUMNS"), rows)
    for table in found:
        if table["problem"]:
            note(f"warning: {table['name']!r} cannot be used: {table['problem']}")
    for status in statuses.values():
        if status.error:
            note(f"The last run of {status.table!r} failed: {status.error}")


def show(
    table: TableArgument,
    output: Annotated[
        ListOutput, typer.Option("--output", "-o", help="yaml is a file for `tables apply`.")
    ] = ListOutput.TABLE,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Show a table's columns, key, partitions and history."""
    from newsreel.client.blocking import inner
    from newsreel.tables.declaring import format_table
    from newsreel.tables.description import describe, past_of
    from newsreel.tables.operations import usable_table

    with open_client(broker, data, create=False) as client:
        found = inner(client).call(usable_table, table)
    if output is ListOutput.YAML:
        print(format_table(describe(found)), end="")
    elif output is ListOutput.JSON:
        print_json(_fields(found) | msgspec.structs.asdict(past_of(found)))
    else:
        _print_table_of(describe(found), past_of(found))


def _fields(found: "listed.Table") -> dict[str, Any]:
    from newsreel.tables.description import describe

    table = describe(found)
    content_type = None if table.problem else found.content_type
    more = {"partitions": table.partitions, "content_type": content_type}
    return msgspec.structs.asdict(table) | more


def _print_table_of(table: "Table", past: "Past") -> None:
    facts = {
        "Name": table.name,
        "Id": table.id or "-",
        "Version": table.version or "-",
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
    for headers, rows in sections.items():
        if rows:
            print()
            print_table(headers, rows)


def _lag(status: "PipelineStatus | None") -> str:
    if status is None:
        return "-"
    return format_size(status.lag_bytes) + (", failed" if status.error else "")


def _columns(schema: dict[str, str] | None) -> str:
    names = list(schema or "-")
    hidden = len(names) - _COLUMNS_SHOWN
    return ", ".join(names[:_COLUMNS_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
