"""`newsreel keys`: the secrets that sign tokens, and their rotation."""

import os
import re
import stat
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from newsreel.cli.common.options import as_path
from newsreel.cli.common.output import Output, OutputOption, note, print_json, print_table
from newsreel.model.errors import InvalidInputError
from newsreel.wire.auth.tokens import ADMIT_ALL, Keys, key_id, new_key
from newsreel.wire.auth.watched import read_secret, read_text

keys = typer.Typer(
    help="Make and rotate the keys that sign tokens.\n\nTo rotate: add, promote, then remove, "
    "each time once every server has the changed file."
)

FileArgument = Annotated[
    Path, typer.Argument(metavar="FILE", parser=as_path, help="The file of keys.")
]
IdArgument = Annotated[str, typer.Argument(metavar="ID", help="A key, as `keys list` names it.")]


@keys.command()
def create(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", parser=as_path, help="The file to make.")
    ] = None,
) -> None:
    """Make a file with one new key, or without FILE print the key."""
    if file is None:
        print(new_key())
    elif os.path.lexists(file):
        raise InvalidInputError(f"{file} exists. To give it another key, use `newsreel keys add`.")
    else:
        write_secret(file, f"{new_key()}\n")
        note(f"Made {file}. Give it to every broker with --auth-keys-file.")


@keys.command("list")
def list_keys(file: FileArgument, output: OutputOption = Output.TABLE) -> None:
    """List a file's keys by id, which does not give them away."""
    words = _words(file)
    signing = _signing(words)
    if output is Output.JSON:
        for word in words:
            print_json(
                {"id": key_id(word), "signs": word == signing, "admits_all": word == ADMIT_ALL}
            )
        return
    uses = {signing: "signs and verifies", ADMIT_ALL: "admits callers with no token"}
    print_table(("ID", "USE"), ((key_id(word), uses.get(word, "verifies")) for word in words))


@keys.command()
def add(file: FileArgument) -> None:
    """Add a new key that only verifies, and print its id."""
    _words(file)
    key = new_key()
    write_secret(file, f"{read_text(file, 'keys').rstrip()}\n{key}\n")
    print(key_id(key))


@keys.command()
def promote(file: FileArgument, id: IdArgument) -> None:
    """Make a key the one that signs."""
    key = _find(file, id)
    write_secret(file, f"{key}\n{_without(file, key)}")


@keys.command()
def remove(file: FileArgument, id: IdArgument) -> None:
    """Remove a key, which ends every token that it signed."""
    key = _find(file, id)
    if key == _signing(_words(file)):
        raise InvalidInputError(f"key {id} is the one that signs. Promote another first.")
    write_secret(file, _without(file, key))


def write_secret(path: Path, text: str) -> None:
    """Replace the file in one step, since servers may be reading it. A new one is private."""
    from newsreel.store.backends.folder import sync_path

    path = Path(os.path.realpath(path))
    try:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}-")
    except OSError as error:
        raise InvalidInputError(
            f"cannot write {path}: {error.strerror}. Name a file in a folder that you may write to."
        ) from None
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            if path.exists():
                status = path.stat()
                os.fchown(descriptor, status.st_uid, status.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
        # Or a power cut could bring back a key that was removed.
        sync_path(path.parent)
    finally:
        Path(draft).unlink(missing_ok=True)


def _words(file: Path) -> list[str]:
    return Keys(read_secret(file, "keys"), str(file)).words


def _signing(words: list[str]) -> str:
    return next(word for word in words if word != ADMIT_ALL)


def _find(file: Path, id: str) -> str:
    for word in _words(file):
        if key_id(word) == id.lower():
            return word
    raise InvalidInputError(f"{file} has no key with that id. See `newsreel keys list {file}`.")


def _without(file: Path, key: str) -> str:
    """The file's other keys and its comments, as they were."""
    word = rf"""["']?(?<![\w+/]){re.escape(key)}(?![\w+/=])["']?"""
    return re.sub(rf"(?m)^{word}\n|{word},?", "", read_text(file, "keys").rstrip() + "\n")
