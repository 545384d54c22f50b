"""Secrets that live in files, and are replaced there while a process runs."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from newsreel.model.decoding import decode_text
from newsreel.model.errors import InvalidInputError

T = TypeVar("T")

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 0.5
_MAX_SECRET_FILE_BYTES = 64 << 10
_LIKE_A_SECRET = re.compile(r"eyJ[\w-]+\.|(?=.*[A-Z].*[A-Z].*[A-Z])[A-Za-z0-9+/]{40,}=*$")


class Watched(Generic[T]):
    """What `load` makes of some files. While they are unusable, the last good value stands."""

    def __init__(self, paths: Iterable[Path | None], load: Callable[[], T]) -> None:
        self._paths = [path for path in paths if path is not None]
        self._load = load
        self._stamps = self._look()
        self._value = load()
        self._checked_at = time.monotonic()

    def get(self) -> T:
        if self._paths and time.monotonic() - self._checked_at > _RECHECK_SECONDS:
            self._checked_at = time.monotonic()
            if (stamps := self._look()) != self._stamps:
                self._stamps = stamps
                try:
                    self._value = self._load()
                except InvalidInputError as error:
                    log.warning("Keeping what was read before, since %s", error)
        return self._value

    def _look(self) -> list[tuple[int, ...]]:
        return [_stamp(path) for path in self._paths]


def read_secret(path: Path, what: str) -> str:
    """The text of a file, without its comments."""
    return "\n".join(line.partition("#")[0] for line in read_text(path, what).split("\n")).strip()


def read_text(path: Path, what: str) -> str:
    """A small text file, with any line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_SECRET_FILE_BYTES + 1)
    except OSError as error:
        # A secret given in place of its file's name must not be repeated.
        shown = "" if _LIKE_A_SECRET.search(str(path)) else f" {path}"
        raise InvalidInputError(
            f"cannot read the {what} file{shown}: {error.strerror}. Check its name and its mode."
        ) from None
    if len(data) > _MAX_SECRET_FILE_BYTES:
        raise InvalidInputError(f"{path} is too large to be a {what} file. Check its name.")
    return "\n".join(decode_text(data, str(path)).splitlines())


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
