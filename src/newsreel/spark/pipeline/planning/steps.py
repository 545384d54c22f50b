"""A table's whole query: watermarks on its input, its SQL or function, then deduplication."""

import dataclasses
from collections.abc import Callable, Collection, Mapping

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession, functions
from pyspark.sql.types import BooleanType, StructType, TimestampNTZType, TimestampType

from newsreel.model.errors import InvalidInputError, NewsreelError, suggestion
from newsreel.model.schema import Schema
from newsreel.spark.jvm.errors import plain_errors
from newsreel.spark.jvm.event_time import has_event_time
from newsreel.spark.jvm.frames import empty_frame
from newsreel.spark.jvm.gates import Gated, with_gates
from newsreel.spark.jvm.needs import needs_of, stand_in
from newsreel.spark.pipeline.definition.tables import (
    DROP,
    Expectation,
    QueryTable,
    Watermark,
    blamed_on,
)
from newsreel.spark.pipeline.definition.transforms import FrameOf, Sql
from newsreel.spark.schemas import (
    GATE_TIME_COLUMN,
    JOURNAL_COLUMN,
    OFFSET_COLUMN,
    RECORD_FIELDS,
    TIME_COLUMN,
    quoted,
    spark_schema,
    with_record_columns,
)
from newsreel.spark.sql.catalog import missing_column

_PLACE = (JOURNAL_COLUMN, OFFSET_COLUMN, GATE_TIME_COLUMN)


def input_columns(table: QueryTable, schema: Schema) -> StructType:
    """Those that the query finds in a table of this schema."""
    return with_record_columns(spark_schema(schema), table.record_columns)


def naming_records(
    spark: SparkSession,
    table: QueryTable,
    names: Collection[str],
    schema_of: Callable[[str], Schema],
) -> QueryTable:
    """The table, with the record columns that its watermarks and its SQL would otherwise lack."""

    def adding(*more: str) -> QueryTable:
        columns = tuple(dict.fromkeys([*table.record_columns, *more]))
        return dataclasses.replace(table, record_columns=columns)

    def frame_of(name: str) -> DataFrame:
        return empty_frame(spark, input_columns(table, schema_of(name)), is_stream=False)

    def is_on_record(watermark: Watermark) -> bool:
        streams = (name for name in table.streams if name in names)
        is_own = any(_column(watermark, name, list(schema_of(name))) for name in streams)
        return watermark.column.casefold().rpartition(".")[2] == TIME_COLUMN and not is_own

    if any(map(is_on_record, table.watermarks)):
        table = adding(TIME_COLUMN)
    text = table.transform.text.casefold() if isinstance(table.transform, Sql) else ""
    while lacked := {name for name in RECORD_FIELDS if name in text} - {*table.record_columns}:
        try:
            table.transform.apply(spark, names, frame_of)
        except AnalysisException as error:
            if (name := missing_column(error)) in lacked:
                table = adding(name)
                continue
        break
    return table


def compose(
    spark: SparkSession, table: QueryTable, names: Collection[str], frame_of: FrameOf
) -> DataFrame:
    streams: dict[str, list[str]] = {}

    def watermarked(name: str) -> DataFrame:
        frame = frame_of(name)
        if not frame.isStreaming:
            return frame
        streams[name] = frame.columns
        found = [(w, c) for w in table.watermarks if (c := _column(w, name, frame.columns))]
        if len(found) > 1:
            raise found[1][0].node.error(f"{name!r} already has a watermark. Keep one of the two.")
        return _with_watermark(frame, *found[0]) if found else frame

    frame = table.transform.apply(spark, names, watermarked)
    if not frame.isStreaming:
        return frame
    for watermark in table.watermarks:
        if not any(_column(watermark, *stream) for stream in streams.items()):
            known = [n for t, columns in streams.items() for c in columns for n in (c, f"{t}.{c}")]
            raise watermark.node.error(
                f"this is not a column of {' or '.join(streams)}, whose new rows the query handles."
                + suggestion(watermark.column, known)
            )
    with blamed_on(table.at("deduplicate")):
        return _deduplicated(frame, table.deduplicate) if table.deduplicate else frame


def gated(frame: DataFrame, table: QueryTable) -> Gated:
    """The query that `compose` gave, with the gates that its watermarks need."""
    checks = {each.name: holds(each) for each in table.drops}
    return with_gates(frame, checks, table.max_ahead, table.expects_future, _PLACE)


def holds(expectation: Expectation) -> Column:
    """Null does not meet an expectation."""
    return functions.coalesce(functions.expr(expectation.check), functions.lit(False))


def used_columns(
    spark: SparkSession, table: QueryTable, schemas: Mapping[str, Schema]
) -> dict[str, set[str]]:
    """Which columns of tables with these schemas the query reads; all, if Spark cannot tell."""

    def frame_of(name: str) -> DataFrame:
        return stand_in(spark, name, input_columns(table, schemas[name]))

    try:
        with plain_errors():
            frame = compose(spark, table, schemas, frame_of)
            needs = needs_of(frame, {name: set() for name in schemas})
    except NewsreelError:
        return {name: set(schema) for name, schema in schemas.items()}
    return {
        name: (needs[name].columns & schema.keys() if name in needs else set())
        | {column for each in table.watermarks if (column := _column(each, name, list(schema)))}
        for name, schema in schemas.items()
    }


def check_expectation(frame: DataFrame, expectation: Expectation, *, is_aggregate: bool) -> None:
    with blamed_on(expectation.node):
        check = functions.expr(expectation.check)
        if [field.dataType for field in frame.select(check).schema] != [BooleanType()]:
            raise InvalidInputError("this is not a condition. Write one like amount > 0.")
        frame.where(check)  # Spark refuses aggregates and windows here.
        if is_aggregate and expectation.otherwise == DROP:
            raise InvalidInputError(
                "dropping a row of an aggregate would leave its group's earlier row standing. "
                "Use warn or fail, or drop rows in a table before this one."
            )


def _column(watermark: Watermark, table: str, columns: list[str]) -> str | None:
    written = watermark.column.casefold()
    return next((c for c in columns if written in (c.casefold(), f"{table}.{c}".casefold())), None)


def _with_watermark(frame: DataFrame, watermark: Watermark, column: str) -> DataFrame:
    kind = frame.schema[column].dataType
    if kind == TimestampNTZType():
        # Spark takes only instants. In UTC they read as the same times of day.
        frame = frame.withColumn(column, frame[quoted(column)].cast(TimestampType()))
    elif kind != TimestampType():
        raise watermark.node.error(
            f"a watermark needs a timestamp, and this is a {kind.simpleString()}. "
            "Make one with CAST or to_timestamp, in a table before this one."
        )
    return frame.withWatermark(quoted(column), f"{round(watermark.seconds * 1000)} milliseconds")


def _deduplicated(frame: DataFrame, key: list[str]) -> DataFrame:
    for column in key:
        if column.casefold() not in map(str.casefold, frame.columns):
            hint = suggestion(column, frame.columns)
            raise InvalidInputError(f"the query has no column {column!r}.{hint}")
    if has_event_time(frame):
        return frame.dropDuplicatesWithinWatermark(key)
    return frame.dropDuplicates(key)
