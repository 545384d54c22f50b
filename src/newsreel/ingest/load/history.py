"""A table's loads, and the ways to find those that a file may have to do with."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from newsreel.ingest.load.entries import Finished, Load, Moved
from newsreel.ingest.read.digests import CHANCE_BYTES

# Of a load's sample, this share must be in a file to speak for the rows outside the sample.
_TELLING_SHARE = 1 / 8
# A row that is in more loads than this recurs by nature, and points only to the last of them.
_MAX_LOADS_OF_ROW = 16
# pandas, Arrow and Spark put a new one in a part's name each time that they write a dataset.
_RANDOM_ID = re.compile(r"[0-9a-f]{32}(?=-\d+\.parquet$)|(?<=/part-\d{5}-)[0-9a-f-]{36}")


class History:
    """Each load has the place where its file was last seen. `ends` has those that are finished.

    A file that grows has a chain of loads. Its family also has the chains that repeat its rows.
    """

    def __init__(self) -> None:
        self.loads: dict[str, Load] = {}
        self.ends: dict[str, dict[str, int]] = {}
        self.abandoned: set[str] = set()
        self._last_at: dict[str, str] = {}
        self._last_part: dict[str, str] = {}
        self._continued: set[str] = set()
        self._roots: dict[str, str] = {}
        self._links: dict[str, set[str]] = collections.defaultdict(set)
        self._by_digest: dict[str | int, list[str]] = collections.defaultdict(list)
        self._by_first_row: dict[str | None, dict[int, list[str]]] = collections.defaultdict(dict)
        self._without_ends: list[str] = []

    def add(self, entry: Load | Finished | Moved) -> None:
        known = self.loads.get(entry.id)
        if isinstance(entry, Finished):
            self.ends[entry.id] = entry.ends
            self._without_ends += [entry.id] * (not entry.ends)
        elif isinstance(entry, Moved):
            if known and self.is_latest(known):
                self._place(replace(known, origin=entry.origin, inode=entry.inode))
        elif known:
            kept = ("origin", "inode", "continues", "repeats")
            self.loads[entry.id] = replace(entry, **{name: getattr(known, name) for name in kept})
        else:
            self._add_load(self._linked(entry) if entry.version == 1 else entry)

    def _add_load(self, load: Load) -> None:
        # Release 0.1.0 recorded no ends, but a finished load lies before any later one.
        self.ends |= dict.fromkeys(self._without_ends, load.heads)
        self._without_ends = []
        self.abandoned.update(load.abandons)
        self.ends |= dict.fromkeys(load.abandons, load.heads)
        self._place(load)
        self._continued.add(load.continues)
        self._roots[load.id] = self._roots.get(load.continues, load.id)
        for other in self.loads.keys() & {load.continues, *load.repeats}:
            self._links[load.id].add(other)
            self._links[other].add(load.id)
        self._by_first_row[load.first_row_digest].setdefault(load.rows, []).append(load.id)
        digests: list[str | int | None] = [load.rows_digest, load.opening_digest, load.bytes_digest]
        for digest in {*digests, *load.sample.checksums}:
            if digest is not None:
                self._by_digest[digest].append(load.id)

    def _linked(self, load: Load) -> Load:
        """Release 0.1.0 took any file for the continuation of one whose rows it began with."""
        by_rows, rows = self._by_first_row[load.first_row_digest], load.first_row
        ids = [*by_rows.get(rows + 1, ()), *by_rows.get(rows, ())] if rows else []
        for other in map(self.loads.__getitem__, reversed(ids)):
            if other.rows == rows or other.whole_rows_digest:
                is_own = other.origin == load.origin
                return (
                    replace(load, continues=other.id)
                    if is_own
                    else replace(load, repeats=(other.id,))
                )
        return load

    def _place(self, load: Load) -> None:
        self.loads[load.id] = load
        self._last_at |= dict.fromkeys(filter(None, (load.origin, load.inode)), load.id)
        if _RANDOM_ID.search(load.origin):
            self._last_part[_RANDOM_ID.sub("", load.origin)] = load.id

    def last_at(self, *places: str) -> list[Load]:
        """The loads of the files that were last seen at these origins and inodes."""
        ids = dict.fromkeys(self._last_at[place] for place in places if place in self._last_at)
        return [self.loads[one] for one in ids]

    def last_part(self, origin: str) -> Load | None:
        """The last load of this part of a dataset, under whichever random name."""
        return self.loads.get(self._last_part.get(_RANDOM_ID.sub("", origin), ""))

    def is_latest(self, load: Load) -> bool:
        """Whether a file may go on from it: none has yet, and it was not abandoned."""
        return load.id not in self._continued and load.id not in self.abandoned

    def row_counts(self, first_row_digest: str | None) -> Iterable[int]:
        """How many rows the files had that began with this one."""
        return self._by_first_row[first_row_digest].keys()

    def with_digest(self, *digests: str | None) -> list[Load]:
        """Those with such rows, opening or bytes."""
        found = sorted(self._by_digest.keys() & digests, key=str)
        return [self.loads[one] for digest in found for one in self._by_digest[digest]]

    def chain(self, load: Load | None) -> Iterator[Load]:
        while load:
            yield load
            load = self.loads.get(load.continues)

    def family(self, loads: Iterable[Load]) -> list[Load]:
        found = [*dict.fromkeys(load.id for load in loads)]
        seen = set(found)
        for one in found:
            found += sorted(self._links[one] - seen)
            seen |= self._links[one]
        return [self.loads[one] for one in found]

    def sampled_in(self, sizes: Mapping[int, int]) -> list[Load]:
        """A load of each file of which more is among these rows than chance explains.

        `sizes` has the rows' sizes by their checksums.
        """
        hits: dict[str, list[int]] = collections.defaultdict(list)
        for checksum in sizes.keys() & self._by_digest.keys():
            for one in self._by_digest[checksum][-_MAX_LOADS_OF_ROW:]:
                hits[one].append(int(checksum))
        shared: dict[str, dict[int, float]] = collections.defaultdict(dict)
        for one, checksums in sorted(hits.items()):
            sample = self.loads[one].sample
            is_telling = len(checksums) >= len(sample.checksums) * _TELLING_SHARE
            weight = sample.weight if is_telling else 1
            shared[self._roots[one]] |= {each: sizes[each] * weight for each in checksums}
        return [self.loads[one] for one in shared if sum(shared[one].values()) > CHANCE_BYTES]
