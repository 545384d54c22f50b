"""Decides, from the ledger's loads, which rows of a file are new."""

from collections.abc import Sequence
from typing import NamedTuple

from newsreel.ingest.load.ledger import Load
from newsreel.ingest.read.scan import ScannedFile
from newsreel.ingest.read.sources import STANDARD_INPUT
from newsreel.ingest.report import counted, refusal

_ADD_ANYWAY = "Pass --allow-changed to add them all the same, or use a new table."


class Start(NamedTuple):
    """The rows before `row` belong to `load` and the loads before it."""

    row: int
    load: Load | None = None
    warning: str = ""


def find_start(scan: ScannedFile, loads: Sequence[Load], allow_changed: bool) -> Start:
    """Refuses a file that repeats earlier rows in a way that cannot be told apart."""
    first_row = scan.row_digests.of([1]).get(1)
    alike = [load for load in loads if load.first_row_digest == first_row]
    extended = [load for load in loads if scan.byte_digests.get(load.size) == load.bytes_digest]
    cut_short = [load for load in extended if load.whole_rows_digest and load.size < scan.size]
    rows = scan.spill.rows
    digests = scan.row_digests.of(
        [rows, max(rows - 1, 0), *(load.rows for load in alike), *(c.rows - 1 for c in cut_short)]
    )
    starts = [
        Start(load.rows, load) for load in alike if digests.get(load.rows) == load.rows_digest
    ]
    matched = {start.load.id for start in starts if start.load}
    starts += [
        Start(load.rows - 1, load, _cut_row_warning(load))
        for load in cut_short
        if load.id not in matched and digests.get(load.rows - 1) == load.whole_rows_digest
    ]
    start = max(starts, key=lambda start: (start.row, not start.warning), default=Start(0))
    if start.row == rows or allow_changed:
        return start
    matched = {start.load.id for start in starts if start.load}
    repeats = f"{counted(rows - start.row, 'row')} of it may repeat rows of the table."
    if extended and max(extended, key=lambda load: load.size).id not in matched:
        raise refusal(
            scan.report.name,
            f"its beginning was ingested before, but was then read as other rows, so {repeats} "
            f"Use the flags of that run. {_ADD_ANYWAY}",
        )
    own = [load for load in alike if load.origin == scan.origin != STANDARD_INPUT]
    if own and own[-1].id not in matched:
        raise refusal(
            scan.report.name,
            f"it was ingested before with {counted(own[-1].rows, 'row')}, and has since been "
            f"edited or cut, not just added to. So {repeats} {_ADD_ANYWAY}",
        )
    if alike and start.load is None:
        warning = f"it starts like {alike[-1].origin}, which was ingested before, and then differs."
        return Start(0, None, f"{warning} All its rows count as new.")
    return start


def _cut_row_warning(load: Load) -> str:
    return (
        f"row {load.rows:,} was ingested before its line was finished. The whole row is added "
        "now; the cut one cannot be taken back."
    )
