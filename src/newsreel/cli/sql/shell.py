"""The shell of `newsreel sql`: one Spark for many queries."""

import contextlib
import re
import readline
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from pyspark.sql import SparkSession

from newsreel.cli.common.output import note
from newsreel.cli.sql.printing import ResultFormat, print_result
from newsreel.cli.sql.text import on_one_line, split_statements
from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import list_tables
from newsreel.model.errors import NewsreelError
from newsreel.programs.tools import cache_folder
from newsreel.spark.errors import SparkError
from newsreel.spark.jvm.driver import has_ended
from newsreel.spark.sql.background import BackgroundQuery
from newsreel.spark.sql.catalog import Bounds

MAX_HISTORY = 1000
_PROMPT = "newsreel> "
_MORE = "     ...> "
_QUIT = ("quit", "exit", r"\q")
_HELP = r"""End each statement with a semicolon. Try SHOW TABLES; and DESCRIBE NAME;
Tab completes names, Ctrl-C cancels a query or a line, and Ctrl-D or quit leaves.
\o table, \o csv or \o jsonl chooses how results print."""


class SqlShell:
    def __init__(
        self,
        spark: SparkSession,
        client: BlockingJournalClient,
        output: ResultFormat,
        skip_gaps: bool,
        bad_records: str,
        bounds: Bounds,
    ) -> None:
        self._spark = spark
        self._client = client
        self._output = output
        self._skip_gaps = skip_gaps
        self._bad_records = bad_records
        self._bounds = bounds
        self._typed = ""
        self._completions: list[str] = []
        self._history = cache_folder() / "sql_history"

    def run(self) -> None:
        # Elsewhere Ctrl-C ends Spark along with the command.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self._set_up_readline()
        note("End a statement with ; and leave with Ctrl-D. Type help for more.")
        while True:
            try:
                if not self._take(input(_MORE if self._typed else _PROMPT)):
                    return
            except KeyboardInterrupt:
                self._typed = ""
                print()
            except EOFError:
                print()
                if self._typed:
                    note("The last statement had no ; and was not run.")
                return

    def _take(self, line: str) -> bool:
        """Whether to go on."""
        command = "" if self._typed else line.strip().rstrip(";").strip().lower()
        if command in _QUIT:
            return False
        if command.startswith("\\") or command == "help":
            self._obey(command)
            return True
        statements, self._typed = split_statements(f"{self._typed}{line}\n")
        for statement in statements:
            self._remember(f"{on_one_line(statement)};")
        # Of several that were pasted together, those after a failure may depend on it.
        if not all(map(self._execute, statements)):
            self._typed = ""
        return True

    def _obey(self, command: str) -> None:
        match command.split():
            case [r"\o", name] if name in tuple(ResultFormat):
                self._output = ResultFormat(name)
            case _:
                note(_HELP)

    def _execute(self, statement: str) -> bool:
        began, rows = time.monotonic(), 0

        def counted(batches: Iterator[Any]) -> Iterator[Any]:
            nonlocal rows
            for batch in batches:
                rows += batch.num_rows
                yield batch

        try:
            if re.search("[\ud800-\udfff]", statement):
                raise NewsreelError("the query is not UTF-8 text. Set the terminal to UTF-8.")
            query = BackgroundQuery(
                self._spark,
                self._client,
                statement,
                self._skip_gaps,
                self._bad_records,
                self._bounds,
            )
            with query as running:
                print_result(running.result(), counted(running.batches()), self._output)
        except KeyboardInterrupt:
            sys.stdout.flush()
            note("\nCancelled.")
            return False
        except NewsreelError as error:
            sys.stdout.flush()
            if has_ended(self._spark):
                raise SparkError("Spark's process has ended.") from None
            note(f"error: {error}")
            return False
        sys.stdout.flush()
        note(f"{rows:,} row{'s' * (rows != 1)} in {time.monotonic() - began:.1f} s")
        return True

    def _set_up_readline(self) -> None:
        readline.set_auto_history(False)
        readline.set_history_length(MAX_HISTORY)
        with contextlib.suppress(OSError):
            self._history.touch(0o600)
            readline.read_history_file(self._history)
        readline.set_completer_delims(" \t\n,;()=<>+*/'\"")
        readline.set_completer(self._complete)
        is_libedit = "libedit" in (readline.__doc__ or "")
        readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")

    def _remember(self, line: str) -> None:
        if line == readline.get_history_item(readline.get_current_history_length()):
            return
        readline.add_history(line)
        if "\n" not in line:
            with contextlib.suppress(OSError):
                readline.append_history_file(1, self._history)

    def _complete(self, word: str, place: int) -> str | None:
        if not place:
            statement = f"{self._typed} {readline.get_line_buffer()}"
            self._completions = completions(self._client, statement, word)
        return self._completions[place] if place < len(self._completions) else None


def completions(client: BlockingJournalClient, statement: str, word: str) -> list[str]:
    """The tables that begin with `word`, and such columns of the tables that are named already."""
    start = word.lstrip("`").casefold()
    if not word.strip() and not statement.strip():
        return []
    names = set()
    for table in list_tables(client):
        names.add(table.name)
        if re.search(rf"(?<![\w.-]){re.escape(table.name)}(?![\w.-])", statement, re.IGNORECASE):
            names.update(table.journals[0].spec.schema or ())
    found = (name for name in names if name.casefold().startswith(start) and name.isprintable())
    return sorted(_quoted(name, always=word.startswith("`")) for name in found)


def _quoted(name: str, *, always: bool) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not always
    return name if is_plain else f"`{name.replace('`', '``')}`"
