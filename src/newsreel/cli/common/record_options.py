"""The flags of the commands that print committed records."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.bad_records import BadRecordsOption, SkipBadOption, chosen
from newsreel.cli.common.options import UsageError, as_path, checked_by
from newsreel.model.fragment import LAST_OFFSET
from newsreel.model.units import parse_time

if TYPE_CHECKING:
    from newsreel.formats.bad_records import BadRecords


@dataclasses.dataclass(frozen=True)
class RecordOptions:
    since: str | None
    last: int | None
    numbers: dict[str, int] | int | None
    follow: bool
    skip_gaps: bool
    position: Path | None
    with_metadata: bool
    bad_records: "BadRecords | None"
    with_offsets: bool = False

    @property
    def has_start(self) -> bool:
        return (self.since, self.last, self.numbers) != (None, None, None)

    @property
    def needs_records(self) -> bool:
        """Whether a flag was given that means nothing for bytes."""
        given = (self.last, self.numbers, self.position, self.bad_records)
        return self.with_metadata or self.with_offsets or any(one is not None for one in given)


def _as_count(text: str) -> int:
    if text.isdecimal() and len(text) < 20 and int(text) <= LAST_OFFSET:
        return int(text)
    raise typer.BadParameter(f"{text!r} is not a whole number from 0 up.")


def read_record_options(
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            callback=checked_by(parse_time),
            help="Start at this date or time, or at an age such as 36h.",
        ),
    ] = None,
    last: Annotated[
        int | None,
        typer.Option(metavar="N", parser=_as_count, help="Start with the newest N records."),
    ] = None,
    number: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[PARTITION=]N",
            help="Start at the record of this number. Repeat it for several partitions.",
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Wait for new appends at the head.")
    ] = False,
    skip_gaps: Annotated[
        bool, typer.Option("--skip-gaps", help="Warn of pruned or lost bytes, and read on.")
    ] = False,
    position: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            parser=as_path,
            help="Go on from the position in this file, and save it there.",
        ),
    ] = None,
    with_metadata: Annotated[
        bool,
        typer.Option(
            "--with-metadata",
            help="Wrap each record with its partition, number, time, key and headers.",
        ),
    ] = False,
    bad_records: BadRecordsOption = None,
    skip_bad: SkipBadOption = False,
) -> RecordOptions:
    starts = {"--since": since, "--last": last, "--number": number or None}
    if len(given := [flag for flag, value in starts.items() if value is not None]) > 1:
        raise UsageError(f"both {given[0]} and {given[1]} are given. Choose one.")
    choice = chosen(bad_records, skip_bad) if bad_records or skip_bad else None
    numbers = _numbers(number) if number else None
    return RecordOptions(since, last, numbers, follow, skip_gaps, position, with_metadata, choice)


def _numbers(texts: list[str]) -> dict[str, int] | int:
    numbers = {name: _as_count(n) for name, _, n in (text.rpartition("=") for text in texts)}
    if len(numbers) < len(texts) or ("" in numbers and len(numbers) > 1):
        raise UsageError("give --number once for each partition, as in --number rides/part=000=7.")
    return numbers.get("", numbers)
