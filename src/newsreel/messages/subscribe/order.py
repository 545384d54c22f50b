"""Holds a table's partitions at a cut until all have reached it, so each key's order is kept."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from newsreel.model.table import Cut


class Place(NamedTuple):
    """A partition is read up to `offset`, and stops at `end`. It `owes` messages before that."""

    offset: int
    end: int | None
    owes: bool


def next_cut(cuts: Sequence[Cut], places: Mapping[str, Place]) -> tuple[Cut | None, set[str]]:
    """The first cut that some of these partitions have yet to reach, and which those are."""
    for cut in cuts if len(places) > 1 else ():
        if behind := {
            name for name, place in places.items() if _is_before(place, cut.offsets.get(name, 0))
        }:
            return cut, behind
    return None, set()


def _is_before(place: Place, offset: int) -> bool:
    if place.owes and place.offset <= offset:
        return True
    return place.offset < (offset if place.end is None else min(offset, place.end))
