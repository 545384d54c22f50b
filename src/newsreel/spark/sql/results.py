"""A query's rows, a batch at a time, spelled as a table's files spell them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from pyspark.sql import Column, DataFrame, functions
from pyspark.sql.types import StructField, VariantType

from newsreel.formats.arrow.codec import encode_batch
from newsreel.formats.arrow.types import conform_fields
from newsreel.formats.csv.document import csv_document, spelled
from newsreel.formats.json.rows import NOT_STORED, JsonFraming
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import parse_type, row_type
from newsreel.spark.jvm.frames import arrow_batches, max_rows
from newsreel.spark.schemas import TYPE_MARK, column_type

# Up to this many rows are fetched at once, which lets a LIMIT stop reading early.
_SMALL_RESULT = 100_000


class QueryResult:
    """`names` are the columns' as the query gave them, which may repeat."""

    def __init__(self, frame: DataFrame) -> None:
        self.names = frame.columns
        frame = frame.toDF(*(f"c{place}" for place in range(len(self.names))))
        self._frame = frame.select(*map(_printable, frame.schema))
        types = map(column_type, self._frame.schema)
        self._schema = dict(zip(_distinct(self.names), types, strict=True))
        self._kinds = list(map(parse_type, self._schema.values()))

    @property
    def numeric(self) -> list[int]:
        kinds = ("int", "bigint", "float", "double", "decimal")
        return [place for place, each in enumerate(self._kinds) if each.kind in kinds]

    def batches(self) -> Iterator[Any]:
        """Memory follows the size of a partition, not of the result."""
        if not self.names:
            return
        if (most := max_rows(self._frame)) is not None and most <= _SMALL_RESULT:
            yield from self._frame.toArrow().to_batches()
        else:
            yield from arrow_batches(self._frame)

    def json_lines(self, batch: Any) -> bytes:
        framing = JsonFraming(self._schema, NOT_STORED)
        return encode_batch(framing, batch.rename_columns(list(self._schema)))

    def csv(self, batches: Iterable[Any]) -> Iterator[bytes]:
        return csv_document(self.names, self._kinds, map(self.texts, batches))

    def texts(self, batch: Any) -> list[Any]:
        """Each column as text, in which nulls stay null and nested values are JSON."""
        # Values that have no spelling, such as text that is not UTF-8, are refused here.
        row = row_type(self._schema)
        columns = conform_fields(row, list(self._schema), batch.columns, batch.num_rows)
        return list(map(spelled, columns, self._kinds))


def _printable(field: StructField) -> Column:
    """The column; as JSON or as Spark's own text if its type is none of a table's."""
    column = functions.col(field.name)
    if isinstance(field.dataType, VariantType):
        return functions.to_json(column).alias(field.name, metadata={TYPE_MARK: "json"})
    try:
        column_type(field)
    except InvalidInputError:
        return column.cast("string")
    return column


def _distinct(names: list[str]) -> list[str]:
    """Names for JSON keys, of which a repeated one would hide the other."""
    taken: set[str] = set()
    distinct = []
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        if not name or name.casefold() in taken:
            name = next(n for n in numbered if n.casefold() not in taken and n not in names)
        taken.add(name.casefold())
        distinct.append(name)
    return distinct
