"""The columns that the source gives: the table's, then those that its options add."""

import functools
from collections.abc import Callable, Iterator, Sequence

from pyspark.sql.types import StringType, StructField, StructType

from newsreel.client.tables import Table
from newsreel.formats.framing import Framing
from newsreel.messages.inference import InferredSchema, schema_of
from newsreel.model.errors import InvalidInputError, NewsreelError, suggestion
from newsreel.model.schema import DataType, Schema, row_type
from newsreel.spark.options import SourceOptions
from newsreel.spark.schemas import (
    RECORD_FIELDS,
    is_of_record,
    spark_schema,
    table_schema,
    with_record_columns,
)
from newsreel.spark.source import block_index
from newsreel.spark.source.block_index import JournalSpan
from newsreel.spark.source.path_columns import path_keys
from newsreel.spark.workers.connections import client_for
from newsreel.spark.workers.driver import RunJob

_PATH_MARK = "newsreel.path"


def source_columns(table: Table, options: SourceOptions, run_job: RunJob | None) -> StructType:
    check_readable(table)
    own = spark_schema(table.schema or _inferred(table, options.broker, run_job))
    taken = {name.casefold() for name in own.names}
    for field in options.added_fields:
        if field.name in taken:
            raise InvalidInputError(
                f"the table has a column {field.name!r} already, which the options "
                "withOffsets and badRecords would add. Leave those out."
            )
    keys = path_keys(table, own.names) if options.path_columns else []
    paths = [StructField(key, StringType(), metadata={_PATH_MARK: True}) for key in keys]
    shown = with_record_columns(StructType([*own, *paths]), options.record_columns)
    return StructType([*shown, *options.added_fields])


def framing_for(table: Table, options: SourceOptions, columns: StructType) -> Framing:
    """The framing that reads `columns`, which the user may have chosen."""
    check_readable(table)
    added = {field.name for field in options.added_fields}
    if table.schema and options.path_columns:
        added.update(path_keys(table, table.schema))
    if table.schema:
        added.update(RECORD_FIELDS)
    own = [one for one in columns if not (one.name in added or is_path(one) or is_of_record(one))]
    if not table.schema:
        return table.framing(table_schema(StructType(own)))
    for name in {field.name for field in own} - table.schema.keys():
        hint = suggestion(name, table.schema)
        raise InvalidInputError(f"{table.name!r} has no column {name!r}.{hint}")
    return table.framing()


def check_readable(table: Table) -> None:
    """Journals that disagree on their columns, or whose record is unreadable, could be misread."""
    try:
        is_readable = not any(one.problem for one in table.journals)
        _ = table.schema
    except InvalidInputError:
        is_readable = False
    if not is_readable:
        raise InvalidInputError(table.problem)


def is_path(field: StructField) -> bool:
    return _PATH_MARK in field.metadata


def new_field(
    spans: Sequence[JournalSpan], framing: Framing, broker: str, run_job: RunJob | None
) -> str | None:
    """A field that these bytes of a table with no schema have, and that `framing` would drop."""
    infer = functools.partial(_infer_in, spans, framing.uuid_key, broker)
    found = _run(infer, sum(span.end - span.begin for span in spans), run_job)
    return next(_added(row_type(framing.schema or {}), row_type(found)), None)


def _added(known: DataType, found: DataType) -> Iterator[str]:
    if known.element and found.element:
        yield from _added(known.item, found.item)
    elif known.kind == found.kind == "struct":
        fields = dict(known.fields)
        for name, field in found.fields:
            if name in fields:
                yield from (f"{name}.{inner}" for inner in _added(fields[name], field))
            else:
                yield name


def _inferred(table: Table, broker: str, run_job: RunJob | None) -> Schema:
    infer = functools.partial(_infer, table, broker)
    heads = (client_for(broker).head(name).offset for name in table.journal_names)
    return _run(infer, sum(heads), run_job)


def _run(infer: Callable[[], Schema | NewsreelError], size: int, run_job: RunJob | None) -> Schema:
    schema = run_job([[infer]])[0] if run_job and size > block_index.DRIVER_BYTES else infer()
    if isinstance(schema, NewsreelError):
        raise schema
    return dict(schema)


def _infer(table: Table, broker: str) -> Schema | NewsreelError:
    try:
        return schema_of(client_for(broker), table)
    except NewsreelError as error:
        return error


def _infer_in(spans: Sequence[JournalSpan], uuid_key: str, broker: str) -> Schema | NewsreelError:
    inferred = InferredSchema(spans[0].journal, uuid_key)
    try:
        for name, begin, end in spans:
            for chunk in client_for(broker).read(name, begin, end=end, skip_gaps=True):
                inferred.add(name, chunk)
    except NewsreelError as error:
        return error
    return inferred.schema
