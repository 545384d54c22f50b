"""Between a table's schema and Spark's."""

from collections.abc import Iterable

from pyspark.errors import PySparkException
from pyspark.sql.types import (
    ArrayType,
    BinaryType,
    LongType,
    StringType,
    StructField,
    StructType,
    TimestampType,
)

from newsreel.formats.arrow.codec import from_arrow_schema, to_arrow_schema
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import Schema, parse_type
from newsreel.model.table import TRANSACTIONAL_LABEL
from newsreel.spark.jvm.frames import arrow_schema, struct_type

JOURNAL_COLUMN = "_journal"
OFFSET_COLUMN = "_offset"
OFFSET_FIELDS = (
    StructField(JOURNAL_COLUMN, StringType()),
    StructField(OFFSET_COLUMN, LongType()),
)
REASON_COLUMN = "_reason"
RECORD_COLUMN = "_record"
BAD_RECORD_FIELDS = (
    *OFFSET_FIELDS,
    StructField(REASON_COLUMN, StringType()),
    StructField(RECORD_COLUMN, BinaryType()),
)
BAD_RECORD_COLUMNS = tuple(field.name for field in BAD_RECORD_FIELDS)
PARTITION_COLUMN = "_partition"
NUMBER_COLUMN = "_number"
TIME_COLUMN = "_time"
KEY_COLUMN = "_key"
HEADERS_COLUMN = "_headers"
ENVELOPE_COLUMNS = (KEY_COLUMN, HEADERS_COLUMN)
# The same time, by which a pipeline's gates judge a row whatever columns its table has.
GATE_TIME_COLUMN = "_newsreel_time"
TIME_COLUMNS = (TIME_COLUMN, GATE_TIME_COLUMN)
_RECORD_MARK = "newsreel.record"
# What every record has beside its value. A read gives only those that are asked for.
RECORD_FIELDS = {
    name: StructField(name, kind, metadata={_RECORD_MARK: True})
    for name, kind in {
        PARTITION_COLUMN: StringType(),
        NUMBER_COLUMN: LongType(),
        TIME_COLUMN: TimestampType(),
        KEY_COLUMN: StringType(),
        HEADERS_COLUMN: ArrayType(StructType().add("key", StringType()).add("value", BinaryType())),
    }.items()
}
GATE_TIME_FIELD = StructField(GATE_TIME_COLUMN, TimestampType())
# Spark sees JSON values as text. This mark follows a column through a query, so that the sink
# writes them as values again.
TYPE_MARK = "newsreel.type"
TRANSACTIONAL = {TRANSACTIONAL_LABEL: ""}


def spark_schema(schema: Schema) -> StructType:
    plain = struct_type(to_arrow_schema(schema))
    return StructType(
        [
            StructField(field.name, field.dataType, metadata=_mark(text))
            for field, text in zip(plain, schema.values(), strict=True)
        ]
    )


def with_record_columns(own: StructType, asked: Iterable[str]) -> StructType:
    """A column of the table hides a record's of the same name."""
    taken = {name.casefold() for name in own.names}
    more = (RECORD_FIELDS[name] for name in asked if name in RECORD_FIELDS and name not in taken)
    return StructType([*own, *more])


def is_of_record(field: StructField) -> bool:
    return _RECORD_MARK in field.metadata


def _mark(type_text: str) -> dict[str, str]:
    return {TYPE_MARK: type_text} if parse_type(type_text).holds("json") else {}


def quoted(name: str) -> str:
    """A column's name as Spark must be given it, or it would split it at a dot."""
    return f"`{name.replace('`', '``')}`"


def table_schema(schema: StructType) -> Schema:
    names = [name.casefold() for name in schema.names]
    for field in schema:
        if names.count(field.name.casefold()) > 1:
            raise InvalidInputError(f"two columns are named {field.name!r}. Rename one with AS.")
    return {field.name: column_type(field) for field in schema}


def column_type(field: StructField) -> str:
    if marked := field.metadata.get(TYPE_MARK):
        unmarked = spark_schema({"value": marked})[0].dataType
        if unmarked.simpleString() == field.dataType.simpleString():
            return str(marked)
    try:
        column = StructType([StructField("value", field.dataType)])
        return from_arrow_schema(arrow_schema(column))["value"]
    except (InvalidInputError, PySparkException):
        raise InvalidInputError(
            f"column {field.name!r} has the type {field.dataType.simpleString()}, which a table "
            "cannot hold. CAST it to another, such as STRING."
        ) from None
