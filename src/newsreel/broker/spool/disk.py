"""The folder that holds spools. The simulator puts a disk of its own in this place."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from newsreel.store.backends.folder import sync_path
from newsreel.store.base import Buffer

# For more files than this, one sync of their whole file system is cheaper.
_MAX_FILES_SYNCED_SINGLY = 16


class File(Protocol):
    def write(self, position: int, data: Buffer) -> None: ...

    def resize(self, size: int) -> None:
        """Cut the file, or claim disk space so that writes up to `size` cannot run out of it."""

    def sync(self) -> None: ...

    def close(self) -> None: ...


class Disk(Protocol):
    """Methods raise OSError. `boot` changes whenever unsynced writes may have been lost."""

    boot: str
    syncs: int

    def names(self) -> list[str]: ...

    def open(self, name: str) -> File:
        """For writing; made if absent."""

    def read(self, name: str, position: int, size: int) -> bytes: ...

    def sync(self, names: Collection[str]) -> None:
        """Sync those of these files that still exist, and the folder."""

    def remove(self, name: str) -> None: ...

    def set_aside(self, name: str) -> None:
        """Keep a damaged file for people to look at, out of `names()`."""


class FolderDisk:
    def __init__(self, folder: Path, boot: str) -> None:
        folder.mkdir(0o700, exist_ok=True)
        sync_path(folder.parent)
        self.boot = boot
        self.syncs = 0
        self._folder = str(folder)
        self._descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def names(self) -> list[str]:
        return [name for name in os.listdir(self._folder) if name.endswith(".spool")]

    def open(self, name: str) -> File:
        return _OpenFile(self, os.open(f"{self._folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o600))

    def read(self, name: str, position: int, size: int) -> bytes:
        descriptor = os.open(f"{self._folder}/{name}", os.O_RDONLY)
        try:
            # A damaged record may claim any size, and pread allocates what it is asked for.
            if size > 1 << 22:
                size = min(size, os.fstat(descriptor).st_size)
            return os.pread(descriptor, size, position)
        finally:
            os.close(descriptor)

    def sync(self, names: Collection[str]) -> None:
        self.syncs += 1
        if len(names) > _MAX_FILES_SYNCED_SINGLY:
            # It reports only the failures since its descriptor was opened, so that stays open.
            if ctypes.CDLL(None, use_errno=True).syncfs(self._descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sync_path(f"{self._folder}/{name}")
                self.syncs += 1
        os.fsync(self._descriptor)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._folder}/{name}")

    def set_aside(self, name: str) -> None:
        os.rename(f"{self._folder}/{name}", f"{self._folder}/{name}.damaged")


class _OpenFile:
    def __init__(self, disk: FolderDisk, descriptor: int) -> None:
        self._disk = disk
        self._descriptor = descriptor

    def write(self, position: int, data: Buffer) -> None:
        done = os.pwrite(self._descriptor, data, position)
        while done < len(data):
            done += os.pwrite(self._descriptor, memoryview(data)[done:], position + done)

    def resize(self, size: int) -> None:
        current = os.fstat(self._descriptor).st_size
        if size < current:
            os.ftruncate(self._descriptor, size)
        elif size > current:
            try:
                os.posix_fallocate(self._descriptor, current, size - current)
            except OSError:
                # A failed call may have taken the disk's last blocks.
                os.ftruncate(self._descriptor, current)
                raise

    def sync(self) -> None:
        self._disk.syncs += 1
        os.fdatasync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)
