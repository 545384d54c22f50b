"""The flag --bad-records, for every command that reads records."""

import enum
from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.options import UsageError
from newsreel.cli.common.output import note

if TYPE_CHECKING:
    from newsreel.formats.bad_records import BadRecords


class Choice(enum.StrEnum):
    STOP = "stop"
    SKIP = "skip"


BadRecordsOption = Annotated[
    Choice | None,
    typer.Option(
        "--bad-records",
        help="Stop at a record that does not parse or fit, as by default, or skip and report it.",
    ),
]
SkipBadOption = Annotated[bool, typer.Option("--skip-bad", help="Short for --bad-records skip.")]


def chosen(choice: Choice | None, skip_bad: bool = False) -> "BadRecords":
    if skip_bad and choice is Choice.STOP:
        raise UsageError("--skip-bad contradicts --bad-records stop. Choose one.")
    return "skip" if skip_bad or choice is Choice.SKIP else "stop"


def note_skipped(count: int) -> None:
    if count:
        note(f"warning: skipped {count:,} bad record{'' if count == 1 else 's'}.")
