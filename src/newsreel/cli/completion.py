"""`newsreel completion`: the script that teaches a shell to complete commands and flags."""

import contextlib
import enum
import io
import os
from collections.abc import Callable
from typing import Annotated

import typer

# The script calls the program with this set, and with the words so far in further variables.
REQUEST_VARIABLE = "_NEWSREEL_COMPLETE"


class ShellName(enum.StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


def completion(
    shell: Annotated[ShellName, typer.Argument(metavar="SHELL", help="bash, zsh or fish.")],
) -> None:
    """Print a shell's completion script.

    \b
    In ~/.bashrc or ~/.zshrc:       eval "$(newsreel completion bash)"   (or zsh)
    In ~/.config/fish/config.fish:  newsreel completion fish | source
    """
    os.environ[REQUEST_VARIABLE] = f"source_{shell}"
    with contextlib.redirect_stdout(io.StringIO()) as script, contextlib.suppress(SystemExit):
        completing_command()([], prog_name="newsreel")
    # zsh knows a file for a completion script by its first line.
    print(script.getvalue().strip())


def completing_command() -> Callable[..., object]:
    """Typer answers a shell's requests only once it has built a command that offers completion.

    Ours does not, since that would add two flags which `newsreel completion` replaces.
    """
    app = typer.Typer(add_completion=True)
    app.command("newsreel")(lambda: None)
    return typer.main.get_command(app)
