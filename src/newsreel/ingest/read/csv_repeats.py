"""Finds a CSV file's header among its rows, where `cat *.csv` leaves it."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.csv.document import needs_quotes
from newsreel.ingest.read.blocks import RawRows
from newsreel.ingest.read.csv_layout import CsvLayout
from newsreel.ingest.report import refusal

_BOM = "\ufeff"


def without_headers(block: RawRows, layout: CsvLayout, action: str | None, file: str) -> RawRows:
    """`action` is that of --repeated-headers."""
    if action == "keep" or layout.quoted_names is None:
        return block
    is_row = np.ones(len(block), bool)
    for row, is_in_order in _headers(block, layout):
        if action == "skip" and is_in_order:
            is_row[row] = False
            continue
        reason = (
            "this row repeats the header. Pass --repeated-headers skip if files were joined here"
            if is_in_order
            else "this row has the header's names in another order. Ingest the parts as separate "
            "files if they were joined here"
        )
        reason += ", or pass --repeated-headers keep if these are values."
        raise refusal(file, reason, block.lines[row].as_py(), 1)
    return block if is_row.all() else block.where(is_row)


def _headers(block: RawRows, layout: CsvLayout) -> Iterator[tuple[int, bool]]:
    """Each row that has just the names, quoted as they were, and whether they are in order."""
    header = list(zip(layout.names, layout.quoted_names or (), strict=True))
    quote = layout.dialect.quote
    # A later file's byte-order mark hides the quotes of its first name from the parser.
    marked = {
        _BOM + (quote + name + quote if quoted else name): (name, quoted) for name, quoted in header
    }
    spellings = pa.array([*layout.names, *marked], pa.string())
    rows = np.arange(len(block))
    for column in block.columns.values():
        rows = rows[pc.is_in(column.take(rows), spellings).to_numpy(zero_copy_only=False)]
        if not len(rows):
            return
    if all(layout.quoted_names or ()) and not needs_quotes(pa.array(layout.names)).false_count:
        return  # Values such as these names are quoted too, so nothing marks the row as a header.
    for row in rows.tolist():
        cells = [
            (column[row].as_py(), key in block.quoted and block.quoted[key][row].as_py())
            for key, column in block.columns.items()
        ]
        cells[0] = marked.get(cells[0][0], cells[0])
        if sorted(cells) == sorted(header):
            yield row, cells == header
