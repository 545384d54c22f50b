"""Works out which earlier file a file is, if any, and whose rows it may repeat.

Equal rows do not make two files one. That takes a sign besides: the path, the inode, or the name
under which a log is put aside.
"""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from newsreel.ingest.load.entries import Load, Moved
from newsreel.ingest.load.history import History
from newsreel.ingest.load.places import Places
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import Content, unpacked_name
from newsreel.ingest.read.digests import CHANCE_BYTES, byte_digests
from newsreel.ingest.read.inodes import inode_of
from newsreel.ingest.read.rotation import is_rotation
from newsreel.ingest.read.scan import ScannedFile
from newsreel.ingest.report import counted
from newsreel.ingest.types.folders import folder_values


class Prefix(NamedTuple):
    """A file's first `rows` are those of `load` and the loads before it."""

    rows: int
    load: Load

    @property
    def is_cut(self) -> bool:
        """Whether the table has the half of the next row, as it then stood in the file."""
        return self.rows < self.load.rows and not self.load.is_last_row_bad


@dataclass
class Kinship:
    # The same file, before it grew or moved.
    own: Prefix | None = None
    move: Moved | None = None
    # A run that looked at the file later has loaded more of it.
    is_overtaken: bool = False
    # The file that was in its place, and whether that has only been put aside.
    replaced: Load | None = None
    is_rotated: bool = False
    # In words, what makes it seem to repeat a file, even before their rows are compared.
    likeness: str = ""
    # The whole families of all those; and the loads among them that it begins with, longest first.
    relatives: list[Load] = field(default_factory=list)
    prefixes: list[Prefix] = field(default_factory=list)


class Kin:
    def __init__(self, history: History, places: Places, options: IngestOptions) -> None:
        self._history = history
        self._places = places
        self._options = options

    def unchanged(self, content: Content) -> Load | None:
        """The finished load of this very file, if it had the same bytes then."""
        for load in self._in_place_of(content):
            is_done = load.id in self._history.ends and not load.has_line_waiting
            if is_done and load.size == content.size:
                digests = byte_digests(content, ())
                self._places.note(content, digests)
                return load if digests[load.size] == load.bytes_digest else None
        return None

    def _in_place_of(self, file: Content | ScannedFile) -> list[Load]:
        """The loads that it continues if it begins as they do."""
        return [
            load
            for load in self._history.last_at(file.inode, file.origin)
            if self._history.is_latest(load) and self._is_in_place_of(file, load)
        ]

    def _is_in_place_of(self, file: Content | ScannedFile, load: Load) -> bool:
        if not file.inode:
            return self._options.repeats != "add" or load.id not in self._history.ends
        if load.inode == file.inode:
            return not _are_in_other_folders(load, file)
        return load.origin == file.origin and not self._places.is_renamed(load)

    def move(self, load: Load, file: Content | ScannedFile) -> Moved | None:
        """What the ledger is to learn of a file that has no new rows. A link is no move."""
        if not file.inode or (load.origin, load.inode) == (file.origin, file.inode):
            return None
        is_there = load.inode and load.origin != file.origin and inode_of(load.origin) == load.inode
        if is_there and self._places.is_in_place(load):
            return None
        return Moved(id=load.id, origin=file.origin, inode=file.inode)

    def of(self, scan: ScannedFile) -> Kinship:
        history = self._history
        if not scan.spill.rows:
            return Kinship()
        prefixes, here = self._prefixes(scan), self._in_place_of(scan)
        own = next((one for one in prefixes if self._is_same_file(scan, one, here)), None)
        if own is None and any(self._is_overtaken(scan, load) for load in here):
            return Kinship(is_overtaken=True)
        kin = Kinship(own, own and self.move(own.load, scan))
        near = [own.load] if own else self._replaced_by(scan)
        if near and not own:
            kin.replaced = near[0]
            kin.is_rotated = all(self._is_put_aside(scan, load) for load in near)
        known = {load.id for load in history.family(near)}
        alike = [
            (load, words)
            for load, words in self._alike(scan, own, prefixes)
            if load.id not in known and not _are_in_other_folders(load, scan)
        ]
        kin.likeness = alike[0][1] if alike else "" if own else _other_reading(scan, near, here)
        kin.relatives = history.family([*near, *(load for load, _ in alike)])
        related = {load.id for load in kin.relatives}
        kin.prefixes = [one for one in prefixes if one.load.id in related]
        return kin

    def _replaced_by(self, scan: ScannedFile) -> list[Load]:
        if not scan.inode:
            return []
        if loads := self._history.last_at(scan.inode, scan.origin):
            return loads
        part = self._history.last_part(scan.origin)
        return [part] if part and not self._places.is_in_place(part) else []

    def _prefixes(self, scan: ScannedFile) -> list[Prefix]:
        beginnings = scan.row_digests.of(self._history.row_counts(scan.row_digests.first))
        # A last row that was cut has another digest now, but its bytes are still there.
        alike = self._history.with_digest(*beginnings.values(), *scan.byte_digests.values())
        digests = scan.row_digests.of(
            count for load in alike for count in (load.rows, load.rows - _was_cut(load, scan))
        )
        found = {}
        for load in alike:
            if load.id in self._history.abandoned:
                continue
            # The digests of release 0.1.0 leave out the index of a Parquet file.
            is_same = scan.has_range_index and _extends(scan, load)
            if is_same or digests.get(load.rows) == load.rows_digest:
                found[load.id] = Prefix(load.rows, load)
            elif _was_cut(load, scan) and digests.get(load.rows - 1) == load.whole_rows_digest:
                found[load.id] = Prefix(load.rows - 1, load)
        return sorted(found.values(), key=lambda one: (one.rows, not one.is_cut))[::-1]

    def _is_same_file(self, scan: ScannedFile, prefix: Prefix, here: list[Load]) -> bool:
        load = prefix.load
        is_whole, is_telling = prefix.rows == scan.spill.rows, _is_telling(scan, prefix.rows)
        if not scan.inode:
            is_piped = load.origin == scan.origin and self._history.is_latest(load)
            is_alike = is_telling or (is_whole and load in here)
            return is_piped and is_alike and self._is_in_place_of(scan, load)
        if load in here:
            return True
        if not self._history.is_latest(load) or _are_in_other_folders(load, scan):
            return False
        old, new = unpacked_name(load.origin), unpacked_name(scan.origin)
        if old == new:
            return load.origin != scan.origin
        if is_rotation(load.origin, scan.origin):
            has_moved = True
        elif not load.inode:
            # Of a pipe, and of what release 0.1.0 loaded, nothing is known but the content.
            has_moved = is_whole or is_telling
        else:
            # A move to another file system keeps the time of the last write, but not the inode.
            is_untouched = is_whole and load.modified_ns == scan.modified_ns
            is_named_alike = os.path.basename(old) == os.path.basename(new)
            has_moved = is_named_alike and (is_telling or is_untouched)
        return has_moved and not self._places.is_in_place(load)

    def _is_overtaken(self, scan: ScannedFile, load: Load) -> bool:
        is_longer = load.size > scan.size and load.first_row_digest == scan.row_digests.first
        return is_longer and load.origin == scan.origin and self._places.is_in_place(load)

    def _is_put_aside(self, scan: ScannedFile, load: Load) -> bool:
        if load.id in self._history.abandoned:
            return False
        if not self._history.is_latest(load):
            return True
        was_here = load in self._history.last_at(scan.inode, scan.origin)
        has_moved = was_here and load.origin != scan.origin and load.inode != scan.inode
        return has_moved or self._places.is_elsewhere(load)

    def _may_be_sequel(self, scan: ScannedFile, load: Load) -> bool:
        """While a file is there to see, its few rows are no sign that another goes on from it.

        They are in a series of exports, each of which has all the rows of the last.
        """
        if not self._history.is_latest(load):
            return False
        if self._options.repeats == "skip" or (load.repeats and load.has_rows):
            return True
        return load.origin == scan.origin or not self._places.is_in_place(load)

    def _alike(
        self, scan: ScannedFile, own: Prefix | None, prefixes: list[Prefix]
    ) -> list[tuple[Load, str]]:
        history, alike = self._history, []
        for rows, load in () if own else prefixes:
            if rows == scan.spill.rows:
                alike.append((load, f"it has the same rows as {load.origin}"))
            elif _is_telling(scan, rows) or self._may_be_sequel(scan, load):
                all_rows = counted(load.rows, "row")
                alike.append((load, f"it begins with the {all_rows} that {load.origin} had"))
        for load in () if own else history.with_digest(scan.row_digests.opening):
            alike.append((load, f"it begins with the same rows as {load.origin}"))
        for load in history.sampled_in(scan.row_digests.lowest(own.rows if own else 0)):
            alike.append((load, f"it has many of the rows of {load.origin}"))
        matched = {prefix.load.id for prefix in prefixes}
        for load in () if own else history.with_digest(*scan.byte_digests.values()):
            is_telling = load.size > CHANCE_BYTES or load.size == scan.size
            if is_telling and load.id not in matched:
                alike.append((load, f"it begins with the bytes of {load.origin}"))
        return alike


def _other_reading(scan: ScannedFile, near: list[Load], here: list[Load]) -> str:
    if any(_extends(scan, load) for load in here):
        return (
            "its beginning was ingested before, but was then read as other rows. Use the flags "
            "of that run if they were right"
        )
    moved = (load for load in near if _are_in_other_folders(load, scan) and _extends(scan, load))
    return next((f"it was ingested as {load.origin}, in other folders" for load in moved), "")


def _extends(scan: ScannedFile, load: Load) -> bool:
    return scan.byte_digests.get(load.size) == load.bytes_digest


def _was_cut(load: Load, scan: ScannedFile) -> bool:
    return bool(load.whole_rows_digest) and load.size < scan.size and _extends(scan, load)


def _is_telling(scan: ScannedFile, rows: int) -> bool:
    """Whether so many first rows are more than two files have in common by chance."""
    opening_rows = scan.row_digests.opening_rows
    return opening_rows is not None and rows >= opening_rows


def _are_in_other_folders(load: Load, file: Content | ScannedFile) -> bool:
    """Equal rows under `shop=north` and `shop=south` are other rows."""
    values = dict(folder_values(load.origin))
    return any(values.get(key, value) != value for key, value in folder_values(file.origin))
