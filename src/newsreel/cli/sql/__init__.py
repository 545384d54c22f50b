"""`newsreel sql`."""

import contextlib
import itertools
import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.bad_records import BadRecordsOption, chosen
from newsreel.cli.common.options import UsageError
from newsreel.cli.common.output import BrokerOption, DataOption, open_client, progress
from newsreel.cli.sql.printing import ResultFormat, print_result
from newsreel.cli.sql.session import ConfOption, MasterOption, spark_session
from newsreel.cli.sql.text import first_table
from newsreel.model.decoding import decode_text
from newsreel.model.errors import InvalidInputError
from newsreel.model.units import unix_micros

if TYPE_CHECKING:
    from newsreel.client.blocking import BlockingJournalClient


def sql(
    query: Annotated[
        str | None,
        typer.Argument(
            metavar="QUERY",
            help="Spark SQL, or - to read it from standard input. With none, a shell.",
        ),
    ] = None,
    output: Annotated[
        ResultFormat, typer.Option("--output", "-o", help="How to print.")
    ] = ResultFormat.TABLE,
    start: Annotated[
        str,
        typer.Option(
            "--start",
            metavar="START",
            help="Where every table starts: a time, an age such as 36h, or 'last 100'.",
        ),
    ] = "beginning",
    until: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Leave out the rows of this time or later."),
    ] = None,
    skip_gaps: Annotated[
        bool, typer.Option("--skip-gaps", help="Go on without rows that are lost, and say which.")
    ] = False,
    bad_records: BadRecordsOption = None,
    master: MasterOption = None,
    conf: ConfOption = None,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Answer an SQL query over tables, with Spark.

    Example: newsreel sql "SELECT origin, count(*) FROM flights GROUP BY origin"
    """
    from newsreel.spark.options import parse_start
    from newsreel.spark.sql import catalog
    from newsreel.spark.sql.results import QueryResult

    end = None if until is None else unix_micros("--until", until)
    bounds = catalog.Bounds(parse_start(start, "--start"), end)
    text = None if query is None and sys.stdin.isatty() else _read_query(query)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(open_client(broker, data, create=False))
        client.brokers()  # A wrong address should not take Spark's start to notice.
        # Settings can give Spark tables of its own.
        if text is not None and not (master or conf):
            _check_first_table(client, text)
        with progress("Starting Spark"):
            spark = stack.enter_context(spark_session(client.url, master, conf))
        if text is None:
            from newsreel.cli.sql.shell import SqlShell

            SqlShell(spark, client, output, skip_gaps, chosen(bad_records), bounds).run()
            return
        with progress("Running the query"):
            frame = catalog.query(
                spark,
                client,
                text,
                skipping_gaps=stack if skip_gaps else None,
                bad_records=chosen(bad_records),
                bounds=bounds,
            )
            result = QueryResult(frame)
            batches = result.batches()
            first = list(itertools.islice(batches, 1))
        print_result(result, itertools.chain(first, batches), output)


def _check_first_table(client: "BlockingJournalClient", text: str) -> None:
    """The commonest slip should not take Spark's start to notice."""
    from newsreel.client.tables import list_tables, no_table

    if (name := first_table(text)) is not None:
        known = sorted(table.name for table in list_tables(client))
        if name.casefold() not in map(str.casefold, known):
            raise no_table(name, known)


def _read_query(argument: str | None) -> str:
    given = (
        sys.stdin.buffer.read() if argument is None or argument == "-" else os.fsencode(argument)
    )
    text = decode_text(given, "query")
    if not text.strip():
        kind = InvalidInputError if argument in (None, "-") else UsageError
        raise kind("the query is empty. Try SHOW TABLES.")
    return text
