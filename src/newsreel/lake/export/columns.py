"""Exported columns follow the table's by field id, which each Parquet file carries."""

from typing import Any

import pyarrow as pa

from newsreel.formats.arrow.types import conform_fields, to_arrow_schema
from newsreel.model.schema import Schema, row_type
from newsreel.model.table import TableRecord

_FIELD_ID = b"PARQUET:field_id"


class FieldIds:
    """Of one version of a table. One with no record or no schema has none, and goes by name."""

    def __init__(self, record: TableRecord | None) -> None:
        columns = record.columns if record and record.id else ()
        self.by_name = {one.name: one.id for one in columns if not one.dropped_at}
        self._names = {one.id: None if one.dropped_at else one.name for one in columns}
        self._by_first_name = {one.versions[0].name: one.id for one in reversed(columns)}

    def name_today(self, name: str, id: int | None) -> str | None:
        """None if it was dropped. What was exported with no id is from before any rename."""
        return self._names.get(id or self._by_first_name.get(name, 0), name)

    def followed(self, rows: Any, schema: Schema) -> Any:
        """The rows of an exported file, with today's columns."""
        ids = (int((field.metadata or {}).get(_FIELD_ID, 0)) for field in rows.schema)
        return self._conformed(rows, list(map(self.name_today, rows.schema.names, ids)), schema)

    def conformed(self, rows: Any, schema: Schema) -> Any:
        """Rows that go by today's names, as they are to be exported."""
        return self._conformed(rows, rows.schema.names, schema)

    def _conformed(self, rows: Any, names: list[str | None], schema: Schema) -> Any:
        target = pa.schema(map(self._with_id, to_arrow_schema(schema)))
        kind, batches = row_type(schema), []
        places = [place for place, name in enumerate(names) if name is not None]
        kept = list(filter(None, names))
        for batch in rows.to_batches():
            columns = [batch.column(place) for place in places]
            if kept != target.names or [one.type for one in columns] != target.types:
                columns = conform_fields(kind, kept, columns, batch.num_rows)
            batches.append(pa.record_batch(columns, schema=target))
        return pa.Table.from_batches(batches, target)

    def _with_id(self, field: Any) -> Any:
        if field.name not in self.by_name:
            return field
        id = {_FIELD_ID: b"%d" % self.by_name[field.name]}
        return field.with_metadata((field.metadata or {}) | id)
