"""Specs as text: from a file or a pipe, or through the user's editor."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from newsreel.cli.common.options import UsageError, as_path, checked_by
from newsreel.model.errors import NewsreelError

T = TypeVar("T")

FilesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--file",
        "-f",
        metavar="FILE",
        callback=checked_by(as_path),
        help="Specs; - or none is standard input.",
    ),
]
ForceOption = Annotated[bool, typer.Option("--force", help="Ignore the files' revisions.")]

_HEADER = """\
# Save and quit to apply your changes. Leave each `revision` as it is.
# To delete a {noun} give it `delete: true`; removing its lines changes nothing.
"""


def read_specs(files: list[str] | None, parse: Callable[[bytes, str], Iterable[T]]) -> list[T]:
    """`parse` gets each file's content, and what errors should call it. - is standard input."""
    from newsreel.model.yaml_source import MAX_FILE_BYTES, read_source

    if not files and sys.stdin.isatty():
        raise UsageError("no specs are given. Name a file with -f, or pipe one in.")
    found: list[T] = []
    for file in files or ["-"]:
        if file == "-":
            found += parse(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "<stdin>")
        else:
            found += parse(read_source(Path(file)), file)
    return found


def edit_specs(
    noun: str,
    specs: str,
    parse: Callable[[bytes, str], Iterable[T]],
    apply: Callable[[list[T]], None],
) -> None:
    """Have the user edit the specs of journals or shards. Edits that cannot be applied are kept."""
    group, text = f"{noun}s", _HEADER.format(noun=noun) + specs
    with tempfile.NamedTemporaryFile(prefix=f"{group}-", suffix=".yaml", delete=False) as file:
        file.write(text.encode())
    path = Path(file.name)
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    try:
        # As with git, the variable is a shell command, so that it can carry arguments.
        if status := subprocess.call(["sh", "-c", f'{editor} "$1"', editor, path]):
            raise NewsreelError(
                f"the editor {editor!r} ended with status {status}. Nothing changed."
            )
        apply(read_specs([str(path)], parse))
    except NewsreelError as error:
        if path.exists() and path.read_bytes() != text.encode():
            retry = f"newsreel {group} apply -f {shlex.quote(str(path))}"
            raise type(error)(f"{error}\nYour edits are kept. Fix them, then: {retry}") from None
        path.unlink(missing_ok=True)
        raise
    path.unlink()
