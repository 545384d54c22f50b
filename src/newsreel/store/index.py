"""Which fragment holds which offset of one journal. No I/O."""

import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from newsreel.model.fragment import LAST_OFFSET, Codec, Fragment, content_name

__all__ = ["FragmentIndex"]

# SHA-1, stored size, modification time.
_DETAILS = struct.Struct("<20sqd")
_RUN = 1024


class _Shape(NamedTuple):
    """What many fragments share: all but the offsets and the sum in their paths."""

    journal: str
    codec: Codec
    store: str
    folder: str
    extension: str


class FragmentIndex:
    """Fragments in offset order, at about 60 bytes each.

    One that another covers is dropped, so both begins and ends ascend strictly. Building a large
    index takes a while: a server does that in a thread, and then swaps it in.
    """

    def __init__(self, fragments: Iterable[Fragment] = ()) -> None:
        """Of stored fragments with the same range, it holds the first."""
        ordered = sorted(fragments, key=lambda each: (each.begin, -each.end, not each.store))
        self._begins = array("q")
        self._ends = array("q")
        self._details = bytearray()
        # A fragment whose path is not built from its content name is kept whole.
        self._shapes: list[_Shape | Fragment] = []
        self._known_shapes: dict[_Shape, _Shape] = {}
        end = 0
        for fragment in ordered:
            if fragment.end > max(end, fragment.begin):
                shape, details = self._pack(fragment)
                self._begins.append(fragment.begin)
                self._ends.append(end := fragment.end)
                self._details += details
                self._shapes.append(shape)

    def add(self, fragment: Fragment) -> None:
        """Add a fragment unless another covers it. A stored one replaces one of the same range."""
        if fragment.begin >= fragment.end:
            return
        cover = self.find(fragment.begin)
        if cover is not None and cover.end >= fragment.end:
            same_range = (cover.begin, cover.end) == (fragment.begin, fragment.end)
            if not (same_range and fragment.stored):
                return
        first = bisect_left(self._begins, fragment.begin)
        self._splice(first, bisect_right(self._ends, fragment.end), fragment)

    def find(self, offset: int) -> Fragment | None:
        """The fragment that covers `offset` and reaches furthest."""
        place = bisect_right(self._begins, offset) - 1
        return self._at(place) if place >= 0 and self._ends[place] > offset else None

    def after(self, offset: int) -> Fragment | None:
        """The first fragment that begins beyond `offset`."""
        place = bisect_right(self._begins, offset)
        return self._at(place) if place < len(self) else None

    def end_before(self, offset: int) -> int:
        """Where the last fragment ends that lies before `offset`; 0 if none does."""
        place = bisect_right(self._ends, offset)
        return self._ends[place - 1] if place else 0

    def missing(self, begin: int, end: int) -> list[tuple[int, int]]:
        """The ranges between `begin` and `end` that no fragment covers."""
        gaps = []
        begins, ends = self._begins, self._ends
        stop = bisect_left(begins, end)
        for first in range(bisect_right(ends, begin), stop, _RUN):
            last = min(first + _RUN, stop) - 1
            # Most files adjoin, and a broker asks this of a whole history on its loop.
            adjoin = ends[first:last] == begins[first + 1 : last + 1]
            for place in (first,) if adjoin else range(first, last + 1):
                if begins[place] > begin:
                    gaps.append((begin, begins[place]))
                begin = ends[place]
            begin = ends[last]
        if begin < end:
            gaps.append((begin, end))
        return gaps

    def page(self, offset: int, limit: int, end: int = LAST_OFFSET) -> list[Fragment]:
        """Up to `limit` fragments with bytes from `offset` to `end`. Go on from the last's end."""
        first, stop = bisect_right(self._ends, offset), bisect_left(self._begins, end)
        return [self._at(place) for place in range(first, min(first + limit, stop))]

    @property
    def end(self) -> int:
        """Where the last fragment ends; 0 if there is none."""
        return self._ends[-1] if self._ends else 0

    def __len__(self) -> int:
        return len(self._begins)

    def __iter__(self) -> Iterator[Fragment]:
        return map(self._at, range(len(self)))

    def _splice(self, first: int, stop: int, fragment: Fragment) -> None:
        shape, details = self._pack(fragment)
        self._begins[first:stop] = array("q", [fragment.begin])
        self._ends[first:stop] = array("q", [fragment.end])
        self._details[first * _DETAILS.size : stop * _DETAILS.size] = details
        self._shapes[first:stop] = [shape]

    def _pack(self, fragment: Fragment) -> tuple[_Shape | Fragment, bytes]:
        name = content_name(fragment.begin, fragment.end, fragment.sha1)
        folder, found, extension = fragment.path.rpartition(name)
        if not found or len(fragment.sha1) != 40:
            return fragment, bytes(_DETAILS.size)
        shape = _Shape(fragment.journal, fragment.codec, fragment.store, folder, extension)
        sha1 = bytes.fromhex(fragment.sha1)
        details = _DETAILS.pack(sha1, fragment.stored_size, fragment.mod_time)
        return self._known_shapes.setdefault(shape, shape), details

    def _at(self, place: int) -> Fragment:
        shape = self._shapes[place]
        if isinstance(shape, Fragment):
            return shape
        digest, size, mod_time = _DETAILS.unpack_from(self._details, place * _DETAILS.size)
        begin, end, sha1 = self._begins[place], self._ends[place], digest.hex()
        path = shape.folder + content_name(begin, end, sha1) + shape.extension
        return Fragment(
            shape.journal, begin, end, sha1, shape.codec, shape.store, path, size, mod_time
        )
