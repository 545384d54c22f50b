"""The private copy of a file's content, and the temporary files that hold such things."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import IO

from newsreel.model.errors import DiskError

PACKED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip")
PIECE_BYTES = 1 << 20
# The number or date in the name of a rotated log.
STAMP = r"[._-]\d[\d._T:-]*"


@dataclass(frozen=True)
class Content:
    """`name` is for messages. `origin` is the same from whichever folder the file is named.

    `root` is the folder in which it was looked for. A pipe has neither that nor an `inode`.
    """

    name: str
    origin: str
    file: IO[bytes]
    root: str = ""
    inode: str = ""
    modified_ns: int = 0
    is_being_written: bool = False

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    @property
    def suffix(self) -> str:
        return data_suffix(self.name)


def unpacked_name(name: str) -> str:
    while name.lower().endswith(PACKED_SUFFIXES):
        name = name.rpartition(".")[0]
    return name


def log_name(name: str) -> str:
    """app.log for app.log.2.gz and app.log-20240131."""
    return re.sub(f"{STAMP}$", "", unpacked_name(name))


def data_suffix(name: str) -> str:
    return PurePath(log_name(name).lower()).suffix


def read_range(file: IO[bytes], begin: int, size: int) -> bytes:
    return os.pread(file.fileno(), size, begin)


def pieces(
    file: IO[bytes], begin: int = 0, end: int = sys.maxsize, size: int = PIECE_BYTES
) -> Iterator[bytes]:
    """The bytes of a file from `begin` to `end`, without moving its position."""
    while begin < end and (piece := read_range(file, begin, min(size, end - begin))):
        yield piece
        begin += len(piece)


@contextlib.contextmanager
def _scratch_space() -> Iterator[None]:
    """Explain a failure to write a temporary file."""
    try:
        yield
    except OSError as error:
        raise DiskError(
            f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
            "Free some space there, or name another folder in TMPDIR."
        ) from None


def scratch_file() -> IO[bytes]:
    """A file with no name, so that not even `kill -9` leaves it behind."""
    with _scratch_space():
        return tempfile.TemporaryFile()


def write_scratch(file: IO[bytes], data: bytes) -> None:
    with _scratch_space():
        file.write(data)
        file.flush()
