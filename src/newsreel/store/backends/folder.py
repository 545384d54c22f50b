"""A store in a folder, on a local disk or a shared mount."""

import contextlib
import errno
import io
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from newsreel.model.errors import StoreError
from newsreel.store.base import (
    ABANDONED_SECONDS,
    PARTIAL_FOLDER,
    PARTIAL_PREFIX,
    PIECE_BYTES,
    Blob,
    Pieces,
    check_path,
    not_found,
    partial_name,
    walk,
)

_REMEDIES = {
    errno.ENOSPC: "Free some space.",
    errno.EDQUOT: "Free some space, or raise the quota.",
    errno.EACCES: "Give this user access to the folder.",
    errno.EROFS: "Mount it for writing.",
}
_TEMPORARY = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)

# File systems stamp changes with a coarse clock, so only a time this old proves that none followed.
_SETTLED_SECONDS = 2.0
_MAX_REMEMBERED_FOLDERS = 4096
_WRITE_BEHIND_BYTES = 4 << 20

_confines: list[Path] = []


def confine(folders: Iterable[Path]) -> None:
    """Keep every store that lies in one of these folders from following a link out of it."""
    _confines[:] = folders


class FolderStore:
    def __init__(self, url: str, root: Path) -> None:
        self.url = url
        self.root = root
        self._next_sweep = 0.0
        # The inode and time of change that each folder had when it was last synced.
        self._synced: dict[Path, tuple[int, float]] = {}

    def list(self, folder: str, after: str = "") -> Iterator[Blob]:
        root = f"{self.root}/"
        with self._errors("list", folder):
            for path in walk(folder, after, self._children):
                try:
                    status = os.stat(root + path)
                except FileNotFoundError:
                    continue
                yield Blob(path, status.st_size, status.st_mtime)

    def get(self, path: str, start: int = 0) -> Pieces:
        with self._errors("read", path):
            try:
                file = self._place(check_path(path)).open("rb", buffering=0)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise not_found(self.url, path) from None
            with file:
                file.seek(start)
                while piece := file.read(PIECE_BYTES):
                    yield piece

    def put(self, path: str, pieces: Iterable[bytes], *, gzip_encoded: bool = False) -> Blob:
        target = self._place(check_path(path))
        with self._errors("write", path):
            partial = self._staging_folder(target) / partial_name()
            try:
                status = self._write(partial, pieces)
                _move(partial, target)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
            sync_path(target.parent)
            # Another writer may have made these folders and died before it synced them.
            for folder in target.parents[1 : path.count("/") + 1]:
                self._sync_if_changed(folder)
        return Blob(path, status.st_size, status.st_mtime)

    def delete(self, path: str) -> None:
        target = self._place(check_path(path))
        with self._errors("delete", path), contextlib.suppress(FileNotFoundError):
            target.unlink()
            sync_path(target.parent)
        # An empty date=… folder would still look like a partition to other engines.
        with contextlib.suppress(OSError):
            for folder in Path(path).parents[:-1]:
                (self.root / folder).rmdir()

    def sign(self, paths: Sequence[str], seconds: float) -> Sequence[None]:
        return [None] * len(paths)

    def _write(self, partial: Path, pieces: Iterable[bytes]) -> os.stat_result:
        return _write_synced(partial, pieces)

    def _children(self, folder: str) -> Iterator[str]:
        for entry in _entries(self._place(folder)):
            if entry.is_symlink():
                self._place(folder + entry.name)
            if entry.is_dir():
                yield f"{folder}{entry.name}/"
            elif not entry.name.startswith(PARTIAL_PREFIX):
                yield folder + entry.name

    def _sync_if_changed(self, folder: Path) -> None:
        settled_before, status = time.time() - _SETTLED_SECONDS, folder.stat()
        state = status.st_ino, status.st_ctime
        if self._synced.get(folder) != state:
            sync_path(folder)
            if len(self._synced) >= _MAX_REMEMBERED_FOLDERS:
                self._synced.clear()
            if status.st_ctime < settled_before:
                self._synced[folder] = state

    def _place(self, path: str) -> Path:
        place = self.root / path
        if around := [folder for folder in _confines if self.root.is_relative_to(folder)]:
            real = Path(os.path.realpath(place))
            if not any(real.is_relative_to(os.path.realpath(folder)) for folder in _confines):
                raise StoreError(
                    f"store {self.url} has a link at {path!r} that leads out of {around[0]}. "
                    "Remove the link, or allow its target with --allow-store."
                )
        return place

    def _staging_folder(self, target: Path) -> Path:
        """Where a file is written before it gets its name: away from every glob over the data."""
        staging = self._place(PARTIAL_FOLDER)
        _make_folder(staging, self._top())
        nearest = next(folder for folder in target.parents if folder.is_dir())
        if nearest.stat().st_dev != staging.stat().st_dev:
            # A rename cannot cross from one disk to another.
            _sweep(nearest)
            return nearest
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + ABANDONED_SECONDS
            _sweep(staging)
        return staging

    def _top(self) -> Path:
        """The folder that the operator named. Its mode alone says who may read all within it."""
        around = (folder for folder in _confines if self.root.is_relative_to(folder))
        return min(around, default=self.root)

    @contextlib.contextmanager
    def _errors(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = _REMEDIES.get(error.errno or 0, "Check the folder and its disk.")
            raise StoreError(
                f"store {self.url} cannot {action} {path!r}: {error.strerror or error}. {remedy}",
                temporary=error.errno in _TEMPORARY,
            ) from error


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    try:
        entries = os.scandir(folder)
    except FileNotFoundError:
        return
    with entries:
        yield from entries


def _write_synced(path: Path, pieces: Iterable[bytes]) -> os.stat_result:
    # With a size given, Python does not ask the kernel whether this is a terminal.
    with path.open("xb", buffering=io.DEFAULT_BUFFER_SIZE) as file:
        started = 0
        for piece in pieces:
            file.write(piece)
            if file.tell() - started >= _WRITE_BEHIND_BYTES and hasattr(os, "posix_fadvise"):
                # This starts the disk on them, so that the sync at the end has little to wait for.
                os.posix_fadvise(file.fileno(), started, 0, os.POSIX_FADV_DONTNEED)
                started = file.tell()
        file.flush()
        os.fsync(file.fileno())
        return os.fstat(file.fileno())


def _move(source: Path, target: Path) -> None:
    # A delete may remove the folder, still empty, between these two steps.
    for attempts_left in reversed(range(20)):
        try:
            if not target.parent.is_dir():
                target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            return
        except (FileNotFoundError, FileExistsError):
            if not attempts_left:
                raise


def _make_folder(folder: Path, private: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent, private)
        folder.mkdir(0o700 if folder == private else 0o777, exist_ok=True)
        sync_path(folder.parent)


def sync_path(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sweep(folder: Path) -> None:
    """Remove what writers left behind when they were killed."""
    for partial in folder.glob(f"{PARTIAL_PREFIX}*"):
        with contextlib.suppress(OSError):
            if partial.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                partial.unlink()
