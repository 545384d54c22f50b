"""`newsreel tables export`."""

from typing import Annotated

import typer

from newsreel.cli.common.bad_records import BadRecordsOption, SkipBadOption, chosen, note_skipped
from newsreel.cli.common.options import as_path, checked_by
from newsreel.cli.common.output import BrokerOption, DataOption, note, open_client, progress


def export(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="The table to copy.")],
    destination: Annotated[
        str,
        typer.Argument(
            metavar="FOLDER",
            callback=checked_by(as_path),
            help="A folder, or the URL of one in a bucket.",
        ),
    ],
    partition_by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="Make a folder for each value, or for each day(COLUMN), hour, month or year. "
            "May be repeated.",
        ),
    ] = None,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Delete the exported files and begin again.")
    ] = False,
    skip_gaps: Annotated[
        bool, typer.Option("--skip-gaps", help="Go on without rows that are lost, and say which.")
    ] = False,
    bad_records: BadRecordsOption = None,
    skip_bad: SkipBadOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Copy a table's committed rows to Parquet files. Each run adds only what is new.

    Example: newsreel tables export late exports/late --partition-by 'month(time_hour)'
    """
    import newsreel.export

    choice = chosen(bad_records, skip_bad)
    with open_client(broker, data, create=False) as client, progress("Exporting") as update:
        report = newsreel.export.export(
            client,
            table,
            destination,
            partition_by=partition_by or (),
            rebuild=rebuild,
            skip_gaps=skip_gaps,
            bad_records=choice,
            progress=lambda rows: update(description=f"Exporting: {rows:,} rows"),
        )
    note_skipped(report.skipped)
    if report.missing:
        note(
            f"warning: the export lacks {_count(len(report.missing), 'file')} that it once had, "
            f"such as {report.missing[0]!r}. --rebuild writes all the table's rows again."
        )
    if report.moved:
        note(f"Moved {_count(report.moved, 'file')} to folders with new names.")
    if report.rewritten:
        note(f"Rewrote {_count(report.rewritten, 'file')} with the table's new columns.")
    print(f"Exported {_count(report.rows, 'new row')} in {_count(report.files, 'file')}.")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
