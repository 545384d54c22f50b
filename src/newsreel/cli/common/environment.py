"""Gives every flag an environment variable, named after its command so that none can clash."""

import functools
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import typer
from typer.core import TyperGroup, TyperOption

from newsreel.cli.common.help import PlainCommand
from newsreel.cli.common.output import note

CONFIRM_VARIABLE = "NEWSREEL_CONFIRM"

# A server's settings belong in its environment, and its standard error is a log.
_SERVERS = ("serve", "consume")
# These remove data or history. A forgotten `export` must not decide what, or consent to it.
_DESTRUCTIVE_COMMANDS = ("delete", "forget", "prune", "reset-head", "restore")
_DESTRUCTIVE_FLAGS = (
    "--accept-loss",
    "--force",
    "--rebuild",
    "--start-over",
    "--yes",
)
_HARMLESS_FLAGS = ("--dry-run", "--output")
# Their variables are read later, so that either flag wins over both variables.
_READ_ELSEWHERE = "[env var:"


class CommandWithVariables(PlainCommand):
    """Typer would read the variables itself, unannounced, and split their lists at every space.

    So they are out of its sight while it parses, and their values reach it as defaults.
    """

    variables: Sequence["_Variable"] = ()

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        names = {name for one in self.variables for name in one.names}
        found = {name: os.environ.pop(name) for name in names if os.environ.get(name)}
        ctx.default_map = {
            one.parameter: functools.partial(one.value, found, quietly=ctx.resilient_parsing)
            for one in self.variables
            if found.keys() & one.names
        }
        try:
            return super().parse_args(ctx, args)
        finally:
            os.environ.update(found)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        ctx.default_map = None  # Help shows the defaults that hold without variables.
        super().format_options(ctx, formatter)


def add_variables(group: TyperGroup) -> None:
    for words, command in _commands_of(group):
        command.variables = [
            _Variable(words, option)
            for _, option in options_of(command)
            if _READ_ELSEWHERE not in (option.help or "")
        ]


def options_of(command: Any) -> Iterator[tuple[tuple[str, ...], TyperOption]]:
    """Every option of every command, with the words that name the command."""
    for words, each in _commands_of(command):
        yield from ((words, one) for one in each.params if isinstance(one, TyperOption))


def _commands_of(command: Any, *words: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(command, TyperGroup):
        for name, each in command.commands.items():
            yield from _commands_of(each, *words, name)
    else:
        yield words, command


class _Variable:
    def __init__(self, words: tuple[str, ...], option: TyperOption) -> None:
        self._command = " ".join(words)
        self._is_list = option.multiple
        self._flag = max(option.opts, key=len)
        self._name = "_".join(("newsreel", *words, self._flag[2:])).upper().replace("-", "_")
        # A flag that means the same everywhere declares a variable for all commands.
        self._shared = option.envvar if isinstance(option.envvar, str) else None
        harmless = self._flag in _HARMLESS_FLAGS or self._shared is not None
        self._destructive = self._flag in _DESTRUCTIVE_FLAGS or (
            words[-1] in _DESTRUCTIVE_COMMANDS and not harmless
        )
        self.parameter = option.name
        self.names = {self._name, self._shared or self._name}
        option.envvar, option.show_envvar = self._shared or self._name, True

    def value(self, found: Mapping[str, str], *, quietly: bool) -> str | list[str]:
        """Called only for a flag that was not typed."""
        text = found.get(self._name)
        if text and not quietly:
            self._check_consent()
            if self._command not in _SERVERS:
                note(f"Taking {self._flag} from {self._name}.")
        text = text or found[self._shared or self._name]
        if not self._is_list:
            return text
        try:
            return shlex.split(text)
        except ValueError as error:
            raise typer.BadParameter(f"{error}. Quote its values as for a shell.") from None

    def _check_consent(self) -> None:
        if self._destructive and os.environ.get(CONFIRM_VARIABLE) != self._command:
            raise typer.BadParameter(
                f"a forgotten variable could destroy data. Unset {self._name} and type "
                f"{self._flag}, or also set {CONFIRM_VARIABLE}={shlex.quote(self._command)}."
            )
