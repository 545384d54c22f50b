"""Looks on the disk for what became of a file that was ingested."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable
from pathlib import PurePath

from msgspec.structs import replace

from newsreel.ingest.load.entries import Load
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import Content, unpacked_name
from newsreel.ingest.read.digests import byte_digests
from newsreel.ingest.read.inodes import inode_of
from newsreel.ingest.read.sources import Sources
from newsreel.ingest.report import RefusedFileError

_STAMP = r"[._-]\d[\d._T:-]*"


def is_rotation(old: str, new: str) -> bool:
    """Whether a log at the path `old` would be put aside as `new`: app.log.2.gz, app-2024.log."""
    old, new = unpacked_name(old), unpacked_name(new)
    stem, suffix = os.path.splitext(old)
    if re.fullmatch(r"\.\d{1,3}", suffix):
        return bool(re.fullmatch(re.escape(stem) + r"\.\d{1,3}", new))
    if re.fullmatch(f"{re.escape(old)}({_STAMP}|\\.old|\\.bak)", new):
        return True
    # Files that are merely numbered look the same, but then no new one takes the old one's place.
    stamped = re.fullmatch(re.escape(stem) + _STAMP + re.escape(suffix), new)
    return bool(stamped) and os.path.exists(old)


class Places:
    """What it finds is kept, so that a run judges each of its files in one way throughout."""

    def __init__(self, options: IngestOptions, sources: Sources) -> None:
        # Whatever the run's own flags, every member of an archive is to be seen.
        self._options = replace(options, format=options.format or "csv")
        self._sources = sources
        self._digests: dict[str, dict[int, str | None]] = {}

    def note(self, content: Content, digests: dict[int, str]) -> None:
        """A file of this run, with the digests of its first so many bytes."""
        if content.inode:
            self._digests[content.origin] = dict(digests)

    def is_in_place(self, load: Load) -> bool:
        """Whether its content, or more, is still where it was last seen."""
        return self._holds(load.origin, load)

    def is_renamed(self, load: Load) -> bool:
        """Whether its very file is now another of this run, or was put aside as a log is."""
        inode = load.inode.partition("/")[0]
        return bool(inode) and (
            inode in self._inodes or inode in map(inode_of, _put_aside(load.origin))
        )

    def is_elsewhere(self, load: Load) -> bool:
        """Whether its content is now in another file of this run, or was put aside as a log is."""
        others = (each for origin, each in self._digests.items() if origin != load.origin)
        return any(digests.get(load.size) == load.bytes_digest for digests in others) or any(
            self._holds(path, load) for path in _put_aside(load.origin)
        )

    @functools.cached_property
    def _inodes(self) -> set[str]:
        return set(map(inode_of, self._sources.paths))

    def _holds(self, origin: str, load: Load) -> bool:
        digests = self._digests.setdefault(origin, {})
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


def _put_aside(origin: str) -> Iterable[str]:
    """The newest come first, since those are the likely ones."""
    with contextlib.suppress(OSError), os.scandir(os.path.dirname(origin)) as entries:
        found = [one for one in entries if one.path != origin and is_rotation(origin, one.path)]
        return [one.path for one in sorted(found, key=lambda one: -one.stat().st_mtime_ns)]
    return []
