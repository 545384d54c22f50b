"""Looks on the disk for what became of a file that was ingested."""

import bisect
import collections
import contextlib
import functools
import os
import re
from pathlib import PurePath

from msgspec.structs import replace

from newsreel.ingest.load.entries import Load
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import Content, unpacked_name
from newsreel.ingest.read.digests import byte_digests
from newsreel.ingest.read.inodes import inode_of
from newsreel.ingest.read.rotation import age, is_rotation
from newsreel.ingest.read.sources import Sources
from newsreel.ingest.report import RefusedFileError


class Places:
    """What it finds is kept, so that a run judges each of its files in one way throughout."""

    def __init__(self, options: IngestOptions, sources: Sources) -> None:
        # Whatever the run's own flags, every member of an archive is to be seen.
        self._options = replace(options, format=options.format or "csv")
        self._sources = sources
        self._digests: dict[str, dict[int, str | None]] = collections.defaultdict(dict)
        # The files of this run, by the digests of their bytes and of their first bytes.
        self._origins: dict[str, set[str]] = collections.defaultdict(set)
        self._listing = functools.cache(_listing)

    def note(self, content: Content, digests: dict[int, str]) -> None:
        """A file of this run, with the digests of its first so many bytes."""
        if content.inode:
            self._digests[content.origin] = dict(digests)
            for digest in digests.values():
                self._origins[digest].add(content.origin)

    def is_in_place(self, load: Load) -> bool:
        """Whether its content, or more, is still where it was last seen."""
        return self._holds(load.origin, load)

    def is_renamed(self, load: Load) -> bool:
        """Whether its very file is now another of this run, or was put aside as a log is."""
        inode = load.inode.partition("/")[0]
        return bool(inode) and (
            inode in self._inodes or inode in map(inode_of, self._put_aside(load.origin))
        )

    def is_elsewhere(self, load: Load) -> bool:
        """Whether its content is now in another file of this run, or was put aside as a log is."""
        return bool(self._origins[load.bytes_digest] - {load.origin}) or any(
            self._holds(path, load) for path in self._put_aside(load.origin)
        )

    def left_behind(self, log: Content, load: Load) -> list[str]:
        """Where the rows are that were written at the log's path since `load`. Oldest first.

        That is the file of the load, if it was put aside, and all that were put aside after it.
        They join the run, so those that it has already are left out.
        """
        if load.inode == log.inode and self._holds(log.origin, load):
            return []
        # Some tools keep only the whole seconds of a file's time when they pack it.
        since = load.modified_ns - load.modified_ns % 10**9
        aside = [path for path in self._put_aside(log.origin) if age(path)[0] >= since]
        at = next((at for at, path in enumerate(aside) if self._holds(path, load)), None)
        if at is None:
            return []
        own = self._digests[log.origin][log.size]
        later = [
            path
            for path in aside[:at]
            if _without_digits(path) == _without_digits(aside[at])
            # A dated copy of the file that is there now has no rows of its own.
            and not (log.size and self._digest(path, log.size) == own)
        ]
        paths = [path for path in (aside[at], *reversed(later)) if path not in self._paths]
        self._paths.update(paths)
        return paths

    @functools.cached_property
    def _paths(self) -> set[str]:
        return set(map(os.path.abspath, self._sources.paths))

    @functools.cached_property
    def _inodes(self) -> set[str]:
        return set(map(inode_of, self._paths))

    def _put_aside(self, origin: str) -> list[str]:
        """Newest first."""
        folder, name = os.path.split(origin)
        stem = PurePath(unpacked_name(name)).stem
        paths = self._listing(folder)
        begin = bisect.bisect_left(paths, (stem, ""))
        alike = (path for _, path in paths[begin : bisect.bisect_left(paths, (stem + "\x7f", ""))])
        found = [path for path in alike if path != origin and is_rotation(origin, path)]
        return sorted(found, key=age, reverse=True)

    def _holds(self, origin: str, load: Load) -> bool:
        digests = self._digests[origin]
        if load.size not in digests:
            digests[load.size] = self._digest(origin, load.size)
        return digests[load.size] == load.bytes_digest

    def _digest(self, origin: str, size: int) -> str | None:
        # A member of an archive has the archive's path before its own.
        paths = map(str, (PurePath(origin), *PurePath(origin).parents))
        path = next(filter(os.path.isfile, paths), None) if os.path.isabs(origin) else None
        with contextlib.suppress(RefusedFileError):
            for content in Sources(self._options, [], lambda *_: None).contents(
                [path] if path else []
            ):
                if content.origin == origin:
                    return byte_digests(content, [size]).get(size)
        return None


def _listing(folder: str) -> list[tuple[str, str]]:
    """Names and paths, sorted. Logs are often put aside in a subfolder, so those count too."""
    paths = _paths_in(folder)
    paths += [path for subfolder in filter(os.path.isdir, paths) for path in _paths_in(subfolder)]
    return sorted((os.path.basename(path), path) for path in paths)


def _paths_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [os.path.join(folder, name) for name in os.listdir(folder)]
    return []


def _without_digits(path: str) -> str:
    return re.sub(r"\d+", "", unpacked_name(path))
