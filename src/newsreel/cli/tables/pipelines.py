"""What `tables list` and `show` say of the tables that pipelines compute."""

import time
from collections.abc import Collection
from typing import TYPE_CHECKING

from newsreel.cli.common.output import note, print_table, printable
from newsreel.model.errors import DamagedDataError, NewerFormatError, StoreError, UnavailableError
from newsreel.model.units import format_time

if TYPE_CHECKING:
    from newsreel.blocking import Client
    from newsreel.tables.pipeline_status import PipelineStatus

_SPANS = {"d": 86400, "h": 3600, "min": 60}


def read_statuses(client: "Client", table: str | None = None) -> dict[str, "PipelineStatus"]:
    """Of one table, or of all. If they cannot be had, the rest is still worth showing."""
    from newsreel.client.blocking import inner
    from newsreel.tables.pipeline_status import pipeline_status, pipeline_statuses

    call = inner(client).call
    try:
        found = [call(pipeline_status, table)] if table else call(pipeline_statuses)
    except (UnavailableError, StoreError, NewerFormatError, DamagedDataError) as error:
        note(f"warning: the lag of pipelines is not shown, because {error}")
        return {}
    return {status.table: status for status in found if status}


def print_statuses(statuses: Collection["PipelineStatus"]) -> None:
    if not statuses:
        return
    columns = {
        "COMPUTED": [each.table for each in statuses],
        "STATE": [each.state for each in statuses],
        "BATCHES": [f"{each.totals.batches:,}" for each in statuses],
        "LAST": [_ago(each.committed_at) for each in statuses],
        "WATERMARK": [_time(each.watermark) for each in statuses],
        "LAG": [str(each.lag) for each in statuses],
        "LATE": [f"{each.totals.late:,}" for each in statuses],
        "FUTURE": [f"{each.totals.future:,}" for each in statuses],
        "BAD": [f"{each.totals.bad:,}" for each in statuses],
    }
    print()
    print_table(list(columns), zip(*columns.values(), strict=True), right=(2, 3, 5, 6, 7, 8))
    broken = [
        (each.table, name, f"{rows:,}")
        for each in statuses
        for name, rows in each.totals.broken.items()
        if rows
    ]
    if broken:
        print()
        print_table(("COMPUTED", "EXPECTATION", "BROKEN BY"), broken, right=(2,))
    for status in statuses:
        _note_trouble(status)


def print_status(status: "PipelineStatus") -> None:
    totals = status.totals
    facts = {
        "Pipeline": status.state,
        "Reads": ", ".join(status.sources),
        "Lag": str(status.lag),
        "Batches": f"{totals.batches:,}",
        "Last": _time(status.committed_at),
        "Watermark": _time(status.watermark),
        "Rows": f"{totals.rows_in:,} in, {totals.rows_out:,} out",
        "Left out": f"{totals.late:,} late, {totals.future:,} future, {totals.bad:,} bad",
    }
    print()
    for label, value in facts.items():
        print(f"{label + ':':<11}{printable(value)}")
    if totals.broken:
        print()
        broken = [(name, f"{rows:,}") for name, rows in totals.broken.items()]
        print_table(("EXPECTATION", "BROKEN BY"), broken, right=(1,))
    _note_trouble(status)


def _note_trouble(status: "PipelineStatus") -> None:
    if status.error:
        note(f"The last run of {status.table!r} failed: {status.error}")
    elif status.state == "silent":
        note(f"The run of {status.table!r} was killed, or cannot reach the brokers.")


def _time(moment: float | None) -> str:
    return "-" if moment is None else format_time(moment)


def _ago(moment: float | None) -> str:
    if moment is None:
        return "-"
    seconds = max(0, int(time.time() - moment))
    unit, span = next(((u, span) for u, span in _SPANS.items() if seconds >= span), ("s", 1))
    return f"{seconds // span} {unit} ago"
