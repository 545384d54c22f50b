"""What commands share: the options that find a broker, and output that keeps text as text."""

import codecs
import contextlib
import enum
import logging
import numbers
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from newsreel.cli.common.options import UsageError, as_path, checked_by
from newsreel.model.errors import JournalNotFoundError, NewsreelError, TableNotFoundError
from newsreel.model.labels import TABLE
from newsreel.model.names import check_journal_name
from newsreel.model.selector import parse_selector
from newsreel.model.text import UNPRINTABLE
from newsreel.model.text import printable as printable
from newsreel.model.text import printable_lines as printable_lines
from newsreel.model.values import Journal
from newsreel.server.logs import is_json

if TYPE_CHECKING:
    from newsreel.blocking import Client


class ListOutput(enum.StrEnum):
    TABLE = "table"
    JSON = "jsonl"
    YAML = "yaml"


class Output(enum.StrEnum):
    TABLE = "table"
    JSON = "jsonl"


def _check_broker(url: str) -> None:
    from newsreel.client.bucket import names_a_store
    from newsreel.store.urls import normalise
    from newsreel.wire.addresses import parse_addresses

    (normalise if names_a_store(url) else parse_addresses)(url)


# `attach` reads the environment, so that a flag wins over either variable.
BrokerOption = Annotated[
    str | None,
    typer.Option(
        "--broker",
        metavar="URL",
        callback=checked_by(_check_broker),
        help="Brokers to reach, separated by commas, or a store's URL to read with none.  "
        "[env var: NEWSREEL_BROKER]",
    ),
]
DataOption = Annotated[
    Path | None,
    typer.Option(
        "--data",
        metavar="DIR",
        parser=as_path,
        help="The data folder to use when no broker is named.  "
        "[env var: NEWSREEL_DATA; default: ./.newsreel]",
    ),
]
SelectorOption = Annotated[
    str | None,
    typer.Option(
        "--selector",
        "-l",
        metavar="SELECTOR",
        callback=checked_by(parse_selector),
        help="Choose journals by label, as in table=rides.",
    ),
]
NamesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="NAME", callback=checked_by(check_journal_name), help="Journals, by name."
    ),
]
OutputOption = Annotated[
    Output, typer.Option("--output", "-o", help="jsonl has one JSON object a line.")
]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Go ahead without asking.")]


def find_broker(
    broker: str | None, data: Path | None, *, create: bool = True
) -> contextlib.AbstractContextManager[str]:
    """The URL for a `with` block. Without `create`, a missing data folder is not left behind."""
    from newsreel.client.folder import attach

    if broker is not None and data is not None:
        raise UsageError("both --broker and --data are given. Choose one.")
    return attach(broker, data, create=create, tell=say)


def open_client(broker: str | None, data: Path | None, *, create: bool = True) -> "Client":
    """A client of `find_broker`'s, for a `with` block."""
    from newsreel.blocking import Client

    return Client(find_broker(broker, data, create=create))


def choose_journals(
    client: "Client",
    names: Sequence[str] | None,
    selector: str | None,
    *,
    default_all: bool = False,
    allow_none: bool = False,
) -> list[Journal]:
    """The journals that a command was given, by name or by selector."""
    if names and selector is not None:
        raise UsageError("both names and a selector are given. Choose one.")
    if names:
        with pointing_out_tables(client, *names):
            return [client.journal(name) for name in dict.fromkeys(names)]
    if not default_all and not (selector or "").strip():
        raise UsageError("name a journal, or choose some with -l SELECTOR (-l name for all).")
    journals = client.journals(selector or "")
    if not journals and not allow_none:
        what = f"no journal matches {selector!r}" if selector else "there are no journals"
        raise TableNotFoundError(f"{what}. See `newsreel journals list`.")
    return journals


@contextlib.contextmanager
def pointing_out_tables(client: "Client", *names: str | None) -> Iterator[None]:
    """For a block that looks for journals by these names, of which one may be a table's."""
    try:
        yield
    except (JournalNotFoundError, TableNotFoundError) as error:
        name = error.journal if isinstance(error, JournalNotFoundError) else names[0]
        if name and name in names and _is_table(client, name):
            raise JournalNotFoundError(
                f"{name!r} is a table, not a journal. Choose its journals with -l {TABLE}={name}.",
                journal=name,
            ) from None
        raise


def _is_table(client: "Client", name: str) -> bool:
    try:
        return bool(client.journals(f"{TABLE}={name}"))
    except NewsreelError:  # A hint must not hide the error that it is for.
        return False


def confirm(verb: str, noun: str, names: Iterable[str]) -> None:
    """Ask before doing something for good to what the user did not name one by one."""
    note("\n".join(names))
    ask(
        f"{verb.capitalize()} the {noun} above?",
        f"that chooses the {noun} above. Add --yes to {verb} them.",
    )


def ask(question: str, refusal: str) -> None:
    """Go on only if the user says yes. With no terminal to ask at, fail with `refusal`."""
    if not sys.stdin.isatty():
        raise UsageError(refusal)
    typer.confirm(question, abort=True, err=True)


def note(message: str) -> None:
    """Tell the user something that is not a result."""
    print(printable_lines(message), file=sys.stderr, flush=True)


def say(message: str, **fields: object) -> None:
    """A `note` for servers too, which becomes an event if the log is JSON."""
    if is_json():
        logging.getLogger("newsreel").info("%s", message, extra=fields)
    else:
        note(message)


def note_dry_run(dry_run: bool) -> None:
    if dry_run:
        note("This was a dry run: nothing has changed.")


def print_json(value: Any) -> None:
    """Print one line of JSON."""
    text = msgspec.json.encode(value).decode()
    print(UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[int] = ()
) -> None:
    """Print aligned columns, never cut or wrapped. Numbers and the columns `right` align right."""
    from rich.cells import cell_len

    aligned_right = set(right)
    lines = [[printable(header) for header in headers]]
    for row in rows:
        aligned_right.update(column for column, value in enumerate(row) if _is_number(value))
        lines.append([printable(str(value)) for value in row])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for column, cell in enumerate(line):
            padding = " " * (widths[column] - cell_len(cell))
            cells.append(padding + cell if column in aligned_right else cell + padding)
        print("  ".join(cells).rstrip())


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Number) and not isinstance(value, bool)


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[..., None]]:
    """Show long work on a terminal. Yields `update(description=, completed=, total=)`.

    Print results after the block: the display is redrawn over whatever shares its terminal.
    """
    if not sys.stderr.isatty():
        yield lambda description=None, completed=None, total=None: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
    )
    console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task(printable(description), total=None)

        def update(
            description: str | None = None,
            completed: float | None = None,
            total: float | None = None,
        ) -> None:
            text = description and printable(description)
            display.update(task, description=text, completed=completed, total=total)

        yield update


def write_out(pieces: Iterable[bytes]) -> None:
    """Pipes and files get the exact bytes. A terminal gets text that it will not act on."""
    if sys.stdout.isatty():
        for text in codecs.iterdecode(pieces, "utf-8", "backslashreplace"):
            print(printable_lines(text), end="", flush=True)
        return
    with open(sys.stdout.fileno(), "wb", closefd=False) as output:
        for piece in pieces:
            output.write(piece)
            output.flush()
