"""`newsreel tables list`."""

from typing import TYPE_CHECKING

from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    Output,
    OutputOption,
    note,
    open_client,
    print_json,
    print_table,
)
from newsreel.model.errors import NewerFormatError, StoreError, UnavailableError
from newsreel.model.units import format_size

if TYPE_CHECKING:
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
    from newsreel.formats.key_column import recorded_keys
    from newsreel.tables.pipeline_status import pipeline_statuses

    with open_client(broker, data, create=False) as client:
        found = list_tables(client)
        try:
            statuses = {s.table: s for s in inner(client).call(pipeline_statuses)}
        except (UnavailableError, StoreError, NewerFormatError) as error:
            statuses = {}
            note(f"warning: the lag of pipelines is not shown, because {error}")
    if output is Output.JSON:
        for table in found:
            print_json(
                {
                    "name": table.name,
                    "journals": table.journal_names,
                    "content_type": table.content_type,
                    "key": ", ".join(recorded_keys(one.spec for one in table.journals)) or None,
                    "schema": table.schema,
                    "pipeline": statuses.get(table.name),
                }
            )
        return
    rows = []
    for table in found:
        lag = [_lag(statuses.get(table.name))] if statuses else []
        columns = _columns(table.schema)
        rows.append((table.name, len(table.journals), *lag, table.content_type, columns))
    lag = ["LAG"] if statuses else []
    print_table(("NAME", "JOURNALS", *lag, "CONTENT TYPE", "COLUMNS"), rows)
    for status in statuses.values():
        if status.error:
            note(f"The last run of {status.table!r} failed: {status.error}")


def _lag(status: "PipelineStatus | None") -> str:
    if status is None:
        return "-"
    return format_size(status.lag_bytes) + (", failed" if status.error else "")


def _columns(schema: dict[str, str] | None) -> str:
    names = list(schema or "-")
    hidden = len(names) - _COLUMNS_SHOWN
    return ", ".join(names[:_COLUMNS_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
