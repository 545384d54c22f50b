"""Disks that can fill up and lose power: a small ext4 filesystem each, in an image file.

The image holds only what reached the block device. So a copy of it lacks the writes that were
still in the page cache, whatever program made them. The images are mounted in the run's own mount
namespace, and the kernel frees their loop devices when that ends, however it ends.
"""

import contextlib
import errno
import os
import subprocess
import threading
from pathlib import Path

from newsreel.testing import wait_until
from tests.harness.chaos import network

_BYTES = 512 << 20
_BLOCK_BYTES = 4096
# Nothing is written in the background that need not be, so a power cut loses all that it may.
_MOUNT_OPTIONS = "loop,noatime,noinit_itable,commit=600"


class NoDisksError(Exception):
    def __init__(self, cause):
        super().__init__(
            f"this run needs root, to mount ext4 images on loop devices, and cannot: {cause}. "
            "Run it as root, with mkfs.ext4 on PATH (in a container, with CAP_SYS_ADMIN and "
            "the loop devices)."
        )


class Disk:
    """Mounted at `folder` by `with`. Its image stays beside that, for people to look at.

    Nothing may have its files open when it loses power or is replaced.
    """

    def __init__(self, folder):
        if not network.is_private():
            raise RuntimeError("refusing to mount among the machine's own filesystems")
        self.folder = folder
        self._image = folder.with_suffix(".ext4")
        self._ballast = folder / "ballast"
        self._filler = None
        self._enough = threading.Event()

    def __enter__(self):
        self.folder.mkdir()
        try:
            self._format()
            self._mount()
        except OSError as error:
            raise NoDisksError(error) from None
        return self

    def __exit__(self, *_):
        self._unmount()

    def replace(self):
        """By an empty one."""
        self._unmount()
        self._format()
        self._mount()

    def lose_power(self):
        copy = self._image.with_suffix(".copy")

        def copy_is_of_one_moment():
            before = self._writes()
            _run("cp", "--sparse=always", self._image, copy)
            return before is not None and before == self._writes()

        self._stop_filling()
        wait_until(copy_is_of_one_moment, what=f"a pause in the writes to {self._image}")
        self._unmount()
        copy.replace(self._image)
        self._mount()

    def fill(self):
        """Take all its space, and whatever is freed later, until `free`."""

        def keep_full():
            while not self._enough.wait(0.02):
                self._take_space()

        self._stop_filling()
        self._take_space()
        self._enough.clear()
        self._filler = threading.Thread(target=keep_full, daemon=True)
        self._filler.start()

    def free(self):
        self._stop_filling()
        self._ballast.unlink(missing_ok=True)

    def _take_space(self):
        with self._ballast.open("ab") as file:
            size = max(os.statvfs(self.folder).f_bavail * _BLOCK_BYTES, _BLOCK_BYTES)
            while size >= _BLOCK_BYTES:
                try:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    size //= 2

    def _stop_filling(self):
        if self._filler:
            self._enough.set()
            self._filler.join()
            self._filler = None

    def _writes(self):
        """How many the device has completed, or None while it is at work."""
        device = self.folder.stat().st_dev
        path = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
        fields = list(map(int, path.read_text().split()))
        completed, in_flight = fields[4], fields[8]
        return None if in_flight else completed

    def _format(self):
        self._image.unlink(missing_ok=True)
        with self._image.open("wb") as file:
            file.truncate(_BYTES)
        _run("mkfs.ext4", "-q", "-m0", f"-b{_BLOCK_BYTES}", self._image)

    def _mount(self):
        _run("mount", "--no-mtab", "-t", "ext4", "-o", _MOUNT_OPTIONS, self._image, self.folder)

    def _unmount(self):
        self._stop_filling()

        def is_unmounted():
            # It is busy until the last thread of a killed process has gone.
            with contextlib.suppress(OSError):
                _run("umount", "--no-mtab", self.folder)
            return not self.folder.is_mount()

        wait_until(is_unmounted, what=f"{self.folder} to be unmounted")


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise OSError(done.stderr.strip().rstrip("."))
