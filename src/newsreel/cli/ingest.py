"""`newsreel ingest`."""

import collections
import textwrap
from typing import TYPE_CHECKING, Annotated, Any

import typer

from newsreel.cli.common.bad_records import BadRecordsOption
from newsreel.cli.common.options import column_types, usage_errors
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    note,
    open_client,
    printable,
    progress,
)
from newsreel.model.errors import InvalidInputError
from newsreel.model.units import parse_size

if TYPE_CHECKING:
    from newsreel.ingest import IngestReport


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def ingest(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE", help="Files, folders or globs; - is standard input."),
    ],
    table: Annotated[str, _option("NAME", "The table to make or add to.", "--table", "-t")],
    key: Annotated[
        str | None,
        _option(
            "COLUMN", "Rows with one value here go to one partition. A new table keeps it.", "--key"
        ),
    ] = None,
    partitions: Annotated[
        int | None, _option("N", "Journals in the table; a new one has 1 by default.")
    ] = None,
    framing: Annotated[
        str | None, _option("NAME", "How a new table stores rows: jsonl, csv, protobuf or avro.")
    ] = None,
    bad_records: BadRecordsOption = None,
    dead_letters: Annotated[
        str | None,
        _option("TABLE", "Skip bad records, and keep them here, not in NAME_dead_letters."),
    ] = None,
    bad_rows: Annotated[str | None, _option("TABLE", "Another name for --dead-letters.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the files and show the guesses; write nothing.")
    ] = False,
    file_format: Annotated[
        str | None, _option("NAME", "csv, tsv, jsonl, json, parquet or avro.", "--format")
    ] = None,
    encoding: Annotated[str | None, _option("NAME", "Such as utf-8 or windows-1250.")] = None,
    separator: Annotated[str | None, _option("CHAR", "Between fields; also 'tab'.")] = None,
    quote: Annotated[str, _option("CHAR", "Around fields, or 'none'. [default: \"]")] = '"',
    quoted: Annotated[
        str | None, _option("KIND", "What quoted values are: text, or typed as bare ones are.")
    ] = None,
    skip_rows: Annotated[int | None, _option("N", "Lines above the header.")] = None,
    units_rows: Annotated[int | None, _option("N", "Lines between header and rows.")] = None,
    footer_rows: Annotated[int | None, _option("N", "Lines below the last row.")] = None,
    empty_rows: Annotated[
        str | None, _option("ACTION", "keep or skip the rows of a CSV file that have no values.")
    ] = None,
    repeated_headers: Annotated[
        str | None, _option("ACTION", "keep or skip the rows of a CSV file that repeat its header.")
    ] = None,
    header: Annotated[
        bool | None,
        typer.Option("--header/--no-header", help="Whether the first row names the columns."),
    ] = None,
    rows_at: Annotated[
        str | None, _option("PATH", "The array of rows in a JSON document, as in data.items.")
    ] = None,
    repeated_keys: Annotated[
        str | None,
        _option("bad|last", "A record with a key twice is bad, or the last value counts."),
    ] = None,
    null: Annotated[
        list[str] | None, _option("TEXT", "A marker for missing values; repeat for more.")
    ] = None,
    decimal: Annotated[str | None, _option("MARK", "The decimal mark: point or comma.")] = None,
    date_order: Annotated[str | None, _option("ORDER", "dmy or mdy, for 01/02/2024.")] = None,
    types: Annotated[
        list[str] | None,
        _option("COLUMN=TYPE", "A column's type, as in zip=string; repeat for more.", "--type"),
    ] = None,
    rename: Annotated[
        list[str] | None,
        _option("OLD=NEW", "The table's column for one of the file's; #3 is its third."),
    ] = None,
    rounded: Annotated[
        list[str] | None,
        _option("COLUMN", "Let its numbers and times lose digits; repeat for more.", "--round"),
    ] = None,
    all_text: Annotated[
        bool, typer.Option("--all-text", help="Keep every value of a CSV file as it is written.")
    ] = False,
    folder_columns: Annotated[
        bool,
        typer.Option(
            "--folder-columns/--no-folder-columns",
            help="Whether a folder such as shop=north gives a column.",
        ),
    ] = True,
    last_line: Annotated[
        str | None, _option("WHAT", "For a last line with no line end: wait, or load it.")
    ] = None,
    repeats: Annotated[
        str | None,
        _option("WHAT", "For a file that seems to repeat rows of another: skip those, or add all."),
    ] = None,
    allow_changed: Annotated[
        bool,
        typer.Option("--allow-changed", help="Go on where rows may repeat, as after an edit."),
    ] = False,
    start_over: Annotated[
        bool,
        typer.Option("--start-over", help="Forget which files the table has. Its rows stay."),
    ] = False,
    max_size: Annotated[
        str | None, _option("SIZE", "How large a packed file may become, as in 50GiB.")
    ] = None,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Load CSV, JSON, Parquet or Avro files into a table.

    Each row is added exactly once, so running again adds only rows that are new. Files may be
    packed with gzip, zstd, bzip2, xz or zip. How a file is written is worked out and reported, and
    the flags override it. If any file is refused, nothing is added.

    Example: newsreel ingest flights.csv.zip --table flights --key carrier --partitions 4
    """
    from newsreel.ingest.load.run import check_destination, run_ingest
    from newsreel.ingest.options import IngestOptions, dead_letters_of

    with usage_errors():
        options = IngestOptions(
            format=file_format,
            encoding=encoding,
            separator=separator,
            quote=quote,
            quoted=quoted,
            skip_rows=skip_rows,
            units_rows=units_rows,
            footer_rows=footer_rows,
            empty_rows=empty_rows,
            repeated_headers=repeated_headers,
            header=header,
            rows_at=rows_at,
            repeated_keys=repeated_keys,
            null=tuple(null) if null else None,
            decimal=decimal,
            date_order=date_order,
            types=column_types(types),
            rename=_renames(rename),
            round=tuple(rounded or ()),
            all_text=all_text,
            framing=framing,
            dead_letters=dead_letters_of(table, bad_records, dead_letters, bad_rows),
            folder_columns=folder_columns,
            last_line=last_line,
            repeats=repeats,
            allow_changed=allow_changed,
            start_over=start_over,
            max_size=None if max_size is None else parse_size(max_size),
        )
        check_destination(table, partitions, options)
    with open_client(broker, data, create=not dry_run) as client, progress("Reading") as update:
        report = run_ingest(
            client,
            files,
            table,
            options,
            key=key,
            partitions=partitions,
            progress=lambda step, done, total: update(step, done, total or None),
            dry_run=dry_run,
        )
    _explain(report)
    print(printable(report.summary()))


def _renames(texts: list[str] | None) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise InvalidInputError(f"--rename {text!r} is not of the form OLD=NEW.")
    return {old: new for old, _, new in (text.rpartition("=") for text in texts or ())}


def _explain(report: "IngestReport") -> None:
    names_by_guesses = collections.defaultdict(list)
    for file in report.files:
        if file.guesses:
            names_by_guesses[tuple(file.guesses)].append(file.name)
    for guesses, names in names_by_guesses.items():
        others = f" and {len(names) - 1:,} more" if names[1:] else ""
        note(f"{printable(names[0])}{others}, read with (and the flag to change each):")
        for guess in guesses:
            note(f"  {printable(str(guess))}")
    if names_by_guesses or report.added:
        columns = ", ".join(f"{name}={kind}" for name, kind in report.schema.items())
        text = printable(f"Columns (--type): {columns}")
        note(textwrap.fill(text, 100, subsequent_indent="  ", break_long_words=False))
    for file in report.files:
        for warning in file.warnings:
            note(printable(f"warning: {file.name}: {warning}"))
    for warning in report.warnings:
        note(printable(f"warning: {warning}"))
