"""`newsreel tables ddl`."""

from typing import Annotated

import typer

from newsreel.cli.common.output import BrokerOption, DataOption, note, open_client, progress
from newsreel.model.errors import InvalidInputError


def ddl(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="The table to define.")],
    dialect: Annotated[
        str,
        typer.Option(
            metavar="ENGINE",
            help="spark, hive, trino, presto, athena, flink, bigquery, snowflake or duckdb.",
        ),
    ],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="What the engine calls the table.")
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Leave a column out. May be repeated."),
    ] = None,
    location: Annotated[
        str | None, typer.Option(metavar="URL", help="The store, as the engine reaches it.")
    ] = None,
    connection: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A BigQuery connection, or a Snowflake storage integration."
        ),
    ] = None,
    scan_all: Annotated[
        bool, typer.Option("--scan-all", help="Search all of a large table for transactions.")
    ] = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Print the SQL that lets another engine query a table's files.

    It refuses where that engine would misread them, or would see uncommitted rows.
    """
    from newsreel.lake.ddl.definition import define, dialect_named
    from newsreel.lake.ddl.transactions import SAMPLE_BYTES

    try:
        dialect_named(dialect)
    except InvalidInputError as error:
        raise typer.BadParameter(str(error), param_hint="--dialect") from None
    with open_client(broker, data, create=False) as client, progress(f"Checking {table}") as update:
        definition = define(
            client,
            table,
            dialect,
            name=name,
            without=without or (),
            location=location,
            connection=connection,
            scan_bytes=None if scan_all else SAMPLE_BYTES,
            progress=update,
        )
    print("\n\n".join(f"{statement};" for statement in definition.statements), flush=True)
    for sentence in definition.notes:
        note(sentence)
