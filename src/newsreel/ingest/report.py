"""What ingest tells its caller: what it did, what it guessed, and why it refused."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from newsreel.model.errors import InvalidInputError

# Called with what is being done, how much of it is done, and how much there is.
Progress: TypeAlias = Callable[[str, int, int], None]


class RefusedFileError(InvalidInputError):
    """A file cannot be ingested as it is. `line` and `column` are set if the fault has a place.

    In Parquet and Avro, `line` is the number of the row.
    """

    file: str
    line: int | None
    column: int | str | None


def refusal(
    file: str, reason: str, line: int | None = None, column: int | str | None = None
) -> RefusedFileError:
    place = file
    if line is not None:
        place += f", line {line}"
    if column is not None:
        place += f", column {column!r}"
    return RefusedFileError(f"{place}: {reason}", file=file, line=line, column=column)


def shown(value: object) -> str:
    """A value from a file, cut to fit in a message."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True)
class Guess:
    """Something that was worked out from a file, and the flag that overrides it."""

    finding: str
    flag: str

    def __str__(self) -> str:
        return f"{self.finding} ({self.flag})"


@dataclass
class FileReport:
    """What happened to one file, or one member of a zip archive.

    Each of its rows was `added`, was `already_there`, or was `set_aside` as a bad record.
    """

    name: str
    added: int = 0
    already_there: int = 0
    set_aside: int = 0
    guesses: list[Guess] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class IngestReport:
    """What an ingest did. `schema` is the table's, afterwards.

    `warnings` has those that concern no single file.
    """

    table: str
    schema: dict[str, str] = field(default_factory=dict)
    files: list[FileReport] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    bad_rows_table: str | None = None
    dry_run: bool = False

    @property
    def added(self) -> int:
        """The rows that were added, or in a dry run would be."""
        return sum(file.added for file in self.files)

    @property
    def already_there(self) -> int:
        """The rows that another run had added."""
        return sum(file.already_there for file in self.files)

    @property
    def set_aside(self) -> int:
        """The bad records that went to `bad_rows_table`."""
        return sum(file.set_aside for file in self.files)

    def summary(self) -> str:
        """The line that `newsreel ingest` prints."""
        verb = "Would add" if self.dry_run else "Added"
        text = f"{verb} {counted(self.added, 'row') if self.added else 'no rows'} to {self.table}"
        if self.already_there:
            text += f"; {counted(self.already_there, 'row')} already ingested"
        if self.set_aside:
            text += f"; {counted(self.set_aside, 'bad record')} set aside in {self.bad_rows_table}"
        return text + "."
