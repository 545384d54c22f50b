"""Where the columns of a table's earlier files went, by the names that the table has today."""

from collections.abc import Iterable, Iterator

from newsreel.client.tables import Table
from newsreel.ingest.load.entries import Load
from newsreel.ingest.load.following import names_today
from newsreel.ingest.read.blocks import Cells
from newsreel.ingest.types.names import Header, Placed, folded


def earlier_headers(loads: Iterable[Load], table: Table | None) -> Iterator[Header]:
    """Oldest first. A dropped column has the name that it had, under which it may come back."""
    if table is None:
        return
    columns = table.record.columns if table.record else ()
    own_names = {
        column.name: {one.name.lower(): one.name for one in column.versions}
        for column in columns
        if not column.dropped_at
    }
    for load in loads:
        today = names_today(load, table)
        header = []
        for column in load.columns:
            is_key = column.cells is Cells.JSON
            label = column.source if is_key else column.label
            place = int(column.source) + 1 if column.source.isdecimal() and not is_key else 0
            name = today.get(column.name, column.name)
            # A label that is an earlier name of its column goes by that, which another may take.
            name = own_names.get(name, {}).get(folded(label or ""), name)
            header.append(Placed(place, label, name))
        yield tuple(header)
