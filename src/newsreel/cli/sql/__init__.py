"""`newsreel sql`, and the Spark session that it shares with `newsreel run`."""

import codecs
import contextlib
import enum
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from newsreel.cli.common.options import UsageError
from newsreel.cli.common.output import BrokerOption, DataOption, open_client, print_table, progress
from newsreel.cli.sql.text import first_table
from newsreel.model.errors import InvalidInputError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from newsreel.client.blocking import BlockingJournalClient
    from newsreel.spark.sql.results import Result


def _checked_settings(texts: list[str] | None) -> list[str] | None:
    for text in texts or ():
        if not (text.startswith("spark.") and "=" in text):
            raise typer.BadParameter(f"{text!r} is not a setting such as spark.driver.memory=4g.")
    return texts


MasterOption = Annotated[
    str | None,
    typer.Option(metavar="URL", help="The Spark cluster to run on; this machine by default."),
]
ConfOption = Annotated[
    list[str] | None,
    typer.Option(
        "--conf",
        metavar="KEY=VALUE",
        callback=_checked_settings,
        help="A Spark setting. May be repeated.",
    ),
]

# Aligning columns takes all their rows, so a longer result is printed as several tables.
_PAGE_ROWS = 10_000


class Output(enum.StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSONL = "jsonl"


def sql(
    query: Annotated[
        str | None,
        typer.Argument(
            metavar="QUERY",
            help="Spark SQL, or - to read it from standard input. With none, a shell.",
        ),
    ] = None,
    output: Annotated[Output, typer.Option("--output", "-o", help="How to print.")] = Output.TABLE,
    skip_gaps: Annotated[
        bool, typer.Option("--skip-gaps", help="Go on without rows that are lost, and say which.")
    ] = False,
    master: MasterOption = None,
    conf: ConfOption = None,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Answer an SQL query over tables, with Spark.

    Example: newsreel sql "SELECT origin, count(*) FROM flights GROUP BY origin"
    """
    from newsreel.spark.sql import catalog
    from newsreel.spark.sql.results import Result

    text = None if query is None and sys.stdin.isatty() else _read_query(query)
    with remedy_for_bad_records(), contextlib.ExitStack() as stack:
        client = stack.enter_context(open_client(broker, data, create=False))
        client.brokers()  # A wrong address should not take Spark's start to notice.
        # Settings can give Spark tables of its own.
        if text is not None and not (master or conf):
            _check_first_table(client, text)
        with progress("Starting Spark"):
            spark = stack.enter_context(spark_session(client.url, master, conf))
        if text is None:
            from newsreel.cli.sql.shell import Shell

            Shell(spark, client, output, skip_gaps).run()
            return
        with progress("Running the query"):
            frame = catalog.query(spark, client, text, skipping_gaps=stack if skip_gaps else None)
            result = Result(frame)
            batches = result.batches()
            first = list(itertools.islice(batches, 1))
        print_result(result, itertools.chain(first, batches), output)


@contextlib.contextmanager
def spark_session(
    broker: str, master: str | None = None, conf: list[str] | None = None
) -> Iterator["SparkSession"]:
    from newsreel.programs.tools import cache_folder, java_home
    from newsreel.spark import register
    from newsreel.spark.jvm.driver import start_spark

    settings = dict(text.split("=", 1) for text in conf or ())
    logs = cache_folder() / "logs"
    with start_spark(logs, java_home=java_home(), master=master, conf=settings) as spark:
        register(spark, broker)
        yield spark


@contextlib.contextmanager
def remedy_for_bad_records() -> Iterator[None]:
    """A reader's usual remedies are options that this command lacks."""
    from newsreel.formats.errors import BadRecordError

    try:
        yield
    except BadRecordError as error:
        cause = str(error).rpartition(". ")[0]
        error.args = (
            f"{cause}. To go on without such records, query a copy of the table: make one with "
            "`newsreel tables export --skip-bad`, and read it as parquet.`FOLDER`.",
        )
        raise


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
    is_utf16 = given.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = given.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInputError("the query is not UTF-8 text. Save it as UTF-8.") from None
    if not text.strip():
        kind = InvalidInputError if argument in (None, "-") else UsageError
        raise kind("the query is empty. Try SHOW TABLES.")
    return text


def print_result(result: "Result", batches: Iterable[Any], output: Output) -> None:
    if not result.names:
        return
    if output is Output.TABLE:
        _print_pages(result, batches)
        return
    if output is Output.CSV:
        sys.stdout.buffer.write(result.csv_header())
    spell = result.csv_lines if output is Output.CSV else result.json_lines
    for batch in batches:
        sys.stdout.buffer.write(spell(batch))
        sys.stdout.buffer.flush()


def _print_pages(result: "Result", batches: Iterable[Any]) -> None:
    def rows() -> Iterator[tuple[str, ...]]:
        for batch in batches:
            texts = (text.fill_null("NULL").to_pylist() for text in result.texts(batch))
            yield from zip(*texts, strict=True)

    remaining = rows()
    print_table(result.names, itertools.islice(remaining, _PAGE_ROWS), right=result.numeric)
    while page := list(itertools.islice(remaining, _PAGE_ROWS)):
        print()
        print_table(result.names, page, right=result.numeric)
