"""From a table's name to the statements that define it for one engine."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import find_table
from newsreel.formats.evolved import EvolvedFraming, schema_by_place
from newsreel.formats.framing import CSV, Framing
from newsreel.lake.ddl import duckdb, hadoop, transactions, warehouses
from newsreel.lake.ddl.dialect import Dialect, Request, View
from newsreel.lake.ddl.layout import MisreadError, find_files
from newsreel.messages.inference import schema_of
from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.model.schema import Schema

DIALECTS: dict[str, type[Dialect]] = {
    dialect.engine.lower(): dialect
    for dialect in (
        *(hadoop.Spark, hadoop.Hive, hadoop.Trino, hadoop.Presto, hadoop.Athena, hadoop.Flink),
        *(warehouses.BigQuery, warehouses.Snowflake, duckdb.DuckDB),
    )
}


class Ddl(NamedTuple):
    """Statements to run in order, and sentences for whoever runs them."""

    statements: list[str]
    notes: list[str]


def dialect_named(name: str) -> type[Dialect]:
    if name.lower() not in DIALECTS:
        raise InvalidInputError(
            f"there is no dialect {name!r}.{suggestion(name, DIALECTS)} "
            f"The dialects are {', '.join(DIALECTS)}."
        )
    return DIALECTS[name.lower()]


def define(
    client: BlockingJournalClient,
    table_name: str,
    dialect: str,
    *,
    name: str | None = None,
    without: Collection[str] = (),
    location: str | None = None,
    connection: str | None = None,
    scan_bytes: int | None = transactions.SAMPLE_BYTES,
    progress: Callable[..., None] = lambda **_: None,
) -> Ddl:
    """Raises MisreadError where the engine would misread the table's files."""
    kind = dialect_named(dialect)
    table = find_table(client, table_name)
    try:
        transactions.check_labels(table)
        schema = schema_of(client, table)
        shown = _leave_out(schema, without, table.content_type)
        framing = table.framing(schema)
        stored, view = _stored_columns(framing, shown)
        layout = find_files(table, schema | stored, client.journals())
        name = table.name if name is None else name
        writer = kind(Request(name, stored, table.content_type, layout, location, connection, view))
        statements = writer.define()
        notes = transactions.check_rows(client, table, framing, scan_bytes, progress)
    except MisreadError as error:
        raise MisreadError(f"cannot define {table.name!r} for {kind.engine}: {error}") from None
    return Ddl(statements, list(dict.fromkeys(writer.notes + notes)))


def _stored_columns(framing: Framing, shown: Schema) -> tuple[Schema, View | None]:
    """The columns to declare for the files, and how to make `shown` of them, if they differ."""
    if not isinstance(framing, EvolvedFraming):
        return shown, None
    view: View = {name: (name,) for name in shown}
    if framing.content_type == CSV:
        stored = {name: shown.get(name, "string") for name in schema_by_place(framing.slots)}
    else:
        view = {name: framing.live[name].stored for name in shown}
        stored = {one: shown[name] for name, held in view.items() for one in held}
    is_plain = list(stored) == list(shown) and all(held == (name,) for name, held in view.items())
    return stored, None if is_plain else view


def _leave_out(schema: Schema, without: Collection[str], content_type: str) -> Schema:
    for column in without:
        if column not in schema:
            raise InvalidInputError(f"there is no column {column!r}.{suggestion(column, schema)}")
        if content_type == CSV:
            raise MisreadError("CSV columns are read by their place. Remove --without.")
    shown = {name: type for name, type in schema.items() if name not in without}
    if not shown:
        raise MisreadError("no column is left. Remove a --without.")
    return shown
