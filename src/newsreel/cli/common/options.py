"""How commands declare options, check them, and say that a command line is wrong."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import typer

from newsreel.model.errors import InvalidInputError
from newsreel.model.fragment import LAST_OFFSET
from newsreel.model.units import parse_duration, parse_size

Command = Callable[..., None]


class UsageError(typer.BadParameter):
    """The command line is wrong in itself, whatever the cluster holds. The exit status is 2."""

    def format_message(self) -> str:
        return self.message


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    """For a block in which the library checks options, and nothing else."""
    try:
        yield
    except InvalidInputError as error:
        raise UsageError(str(error)) from None


def checked_by(check: Callable[[str], object]) -> Callable[[Any], Any]:
    """A `callback` that refuses each value for which `check` raises InvalidInputError."""

    def callback(value: Any) -> Any:
        try:
            for text in [value] if isinstance(value, str) else value or ():
                check(text)
        except InvalidInputError as error:
            raise typer.BadParameter(str(error)) from None
        return value

    return callback


def shared_option(name: str, metavar: str | None, text: str, **more: Any) -> Any:
    """A flag with a variable that names no command, as NEWSREEL_ZONE is that of --zone."""
    variable = "NEWSREEL_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", metavar=metavar, help=text, envvar=variable, **more)


def option_group(
    read: Callable[..., object], into: str | None = None
) -> Callable[[Command], Command]:
    """A decorator that adds the parameters of `read` to a command's own.

    The command gets what `read` makes of them, as its parameter `into`.
    """
    added = inspect.signature(read).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**options: Any) -> None:
            with usage_errors():
                value = read(**{name: options.pop(name) for name in added})
            command(**options, **({into: value} if into else {}))

        own = (one for one in inspect.signature(command).parameters.values() if one.name != into)
        parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in (*own, *added.values())]
        # Typer reads the options from these, and would follow __wrapped__ to the command's own.
        extended: Any = run
        del extended.__wrapped__
        extended.__signature__ = inspect.Signature(parameters)
        extended.__annotations__ = {one.name: one.annotation for one in parameters}
        return run

    return decorate


def given(**options: Any) -> dict[str, Any]:
    """The options that were set, so that each default is stated once, by the config it fills."""
    return {name: value for name, value in options.items() if value is not None}


def as_path(text: str) -> Path:
    # Path("") is the working folder, where an unset shell variable should not scatter data.
    if not text:
        raise typer.BadParameter("the name is empty. Give a path.")
    return Path(text)


def as_seconds(text: str) -> float:
    with contextlib.suppress(InvalidInputError):
        if (seconds := parse_duration(f"{text}s" if text[-1:].isdigit() else text)) > 0:
            return seconds
    raise typer.BadParameter(f"{text!r} is not a duration above zero, such as 3s or 1m.")


def as_bytes(text: str) -> int:
    with contextlib.suppress(InvalidInputError):
        if (size := parse_size(text)) > 0:
            return size
    raise typer.BadParameter(f"{text!r} is not a size above zero, such as 512MiB or 4GB.")


def as_offset(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 <= int(text) <= LAST_OFFSET:
            return int(text)
    raise typer.BadParameter(f"{text!r} is not an offset. Give a number of bytes, from 0 up.")


def column_types(texts: list[str] | None, flag: str = "--type") -> dict[str, str]:
    types: dict[str, str] = {}
    for text in texts or ():
        column, equals, kind = text.rpartition("=")
        if not equals:
            raise InvalidInputError(f"{flag} {text!r} has no '='. Write it like {flag} zip=string.")
        if types.setdefault(column, kind) != kind:
            raise InvalidInputError(f"{flag} gives {column!r} two types. Keep one.")
    return types
