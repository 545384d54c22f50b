"""Finds the command that was asked for, runs it, and turns failures into one message."""

import importlib
import inspect
import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from newsreel.cli.common.environment import CommandWithVariables, add_variables
from newsreel.cli.common.help import GuidingGroup
from newsreel.cli.common.output import note
from newsreel.cli.common.security import client_options
from newsreel.cli.completion import REQUEST_VARIABLE, completing_command
from newsreel.model.errors import NewsreelError
from newsreel.server.logs import is_json

# The module of each name holds a function of that name, or a Typer of that name for a group.
_COMMANDS = ("ingest", "sql", "run", "serve", "consume", "demo", "completion")
_GROUPS = ("journals", "tables", "groups", "shards", "brokers", "keys", "tokens")
_SHARED_OPTIONS = ("--broker", "--data")


def load_command(typed: list[str]) -> Callable[[], object]:
    """Import what this command line needs, and return what runs it."""
    arguments = _with_shared_options_last(typed)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Results are data, which must not change with the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    logging.getLogger("newsreel").addHandler(_WARNINGS)
    if REQUEST_VARIABLE in os.environ:
        completing_command()
    group = _build(arguments[0] if arguments else "")
    return lambda: group(arguments, prog_name="newsreel")


def _build(wanted: str) -> TyperGroup:
    app = typer.Typer(
        cls=_ReportingGroup,
        callback=_newsreel,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    names = _COMMANDS + _GROUPS
    # Importing only the command that runs keeps every start fast, and a broker small.
    for name in [wanted] if wanted in names else names:
        command = getattr(importlib.import_module(f"newsreel.cli.{name}"), name)
        if name in _GROUPS:
            app.add_typer(command, name=name, cls=GuidingGroup, no_args_is_help=True)
        else:
            app.command(name)(command)
    _finish_commands(app)
    group = typer.main.get_group(app)
    add_variables(group)
    return group


def _finish_commands(app: typer.Typer) -> None:
    """All get the same help, and those that reach a broker take a token and certificates."""
    for command in app.registered_commands:
        command.cls = CommandWithVariables
        assert command.callback is not None
        takes = inspect.signature(command.callback).parameters
        if "broker" in takes and "token_file" not in takes:
            command.callback = client_options(command.callback)
        if "output" in takes:
            command.context_settings = {"token_normalize_func": _json_as_jsonl}
    for group in app.registered_groups:
        assert group.typer_instance is not None
        _finish_commands(group.typer_instance)


def _json_as_jsonl(word: str) -> str:
    """`-o json` is Gazette's name for one object a line."""
    return "jsonl" if word == "json" else word


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("newsreel", version("newsreel"))
        raise typer.Exit


def _newsreel(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """A streaming log whose history is a data lake.

    Commands reach the brokers at --broker URL. With none named they work on the folder --data DIR
    (./.newsreel), through a broker that lives as long as they run. Each flag is also an environment
    variable, which its help names.
    """


def _with_shared_options_last(arguments: list[str]) -> list[str]:
    """Move --broker and --data from before a command's name to where the command reads them."""
    words: list[str] = []
    shared: list[str] = []
    rest = arguments
    while rest and (not words or (len(words) == 1 and words[0] in _GROUPS)):
        if rest[0].partition("=")[0] in _SHARED_OPTIONS:
            count = 1 if "=" in rest[0] else 2
            shared, rest = shared + rest[:count], rest[count:]
        else:
            words, rest = [*words, rest[0]], rest[1:]
    return words + shared + rest


class _ReportingGroup(GuidingGroup):
    def invoke(self, ctx: Any) -> None:
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except typer.BadParameter as error:
            # Typer passes on the words of the library that checks its choices.
            error.message = error.message.removeprefix("Value error, ")
            raise
        except BrokenPipeError:
            _drop_unwritable_output()
            raise typer.Exit(128 + signal.SIGPIPE) from None
        except (NewsreelError, OSError) as error:
            _drop_unwritable_output()
            if is_json():
                logging.getLogger("newsreel").error("%s", _explain(error))
            else:
                note(f"error: {_explain(error)}")
            raise typer.Exit(1) from None


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)


def _drop_unwritable_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python flushes again as it exits, and would print this failure a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A command that sets up logging of its own would otherwise print each warning twice.
        if not logging.getLogger().handlers:
            note(f"{record.levelname.lower()}: {record.getMessage()}")


_WARNINGS = _NoteHandler(logging.WARNING)
