"""Gives every flag an environment variable, named after its command so that none can clash."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperGroup, TyperOption

from newsreel.cli.common.output import note

CONFIRM_VARIABLE = "NEWSREEL_CONFIRM"

# A server's settings belong in its environment, and its standard error is a log.
_SERVERS = ("serve", "consume")
# These remove data or history. A forgotten `export` must not decide what, or consent to it.
_DESTRUCTIVE_COMMANDS = ("delete", "prune", "reset-head", "restore")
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


def add_variables(group: TyperGroup) -> None:
    for words, option in options_of(group):
        if _READ_ELSEWHERE not in (option.help or ""):
            _Variable(words, option).install()


def options_of(command: Any, *words: str) -> Iterator[tuple[tuple[str, ...], TyperOption]]:
    """Every option of every command, with the words that name the command."""
    if isinstance(command, TyperGroup):
        for name, each in command.commands.items():
            yield from options_of(each, *words, name)
    else:
        yield from ((words, each) for each in command.params if isinstance(each, TyperOption))


class _Variable:
    def __init__(self, words: tuple[str, ...], option: TyperOption) -> None:
        self._command = " ".join(words)
        self._option = option
        self._flag = max(option.opts, key=len)
        self._name = "_".join(("newsreel", *words, self._flag[2:])).upper().replace("-", "_")
        # A flag that means the same everywhere declares a variable for all commands.
        self._shared = option.envvar if isinstance(option.envvar, str) else None
        harmless = self._flag in _HARMLESS_FLAGS or self._shared is not None
        self._destructive = self._flag in _DESTRUCTIVE_FLAGS or (
            words[-1] in _DESTRUCTIVE_COMMANDS and not harmless
        )

    def install(self) -> None:
        self._option.envvar = self._shared or self._name
        self._option.show_envvar = True
        self._option.value_from_envvar = self._value  # type: ignore[method-assign]

    def _value(self, ctx: Any) -> str | list[str] | None:
        """Called only for a flag that was not typed."""
        text = os.environ.get(self._name)
        if text and not ctx.resilient_parsing:
            self._check_consent()
            if self._command not in _SERVERS:
                note(f"Taking {self._flag} from {self._name}.")
        text = text or os.environ.get(self._shared or self._name)
        if not text or not self._option.multiple:
            return text or None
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
