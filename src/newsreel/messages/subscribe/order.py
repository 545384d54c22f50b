"""Holds a table's partitions at a cut until all have reached it, so each key's order is kept."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from newsreel.model.errors import UnavailableError
from newsreel.model.table import Cut, taking_back
from newsreel.model.values import Journal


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


def last_cut(cuts: Sequence[Cut], name: str, offset: int, owes: bool) -> int:
    """The version of the last cut that one partition has reached, or 0."""
    place, version = Place(offset, None, owes), 0
    for cut in cuts:
        if _is_before(place, cut.offsets.get(name, 0)):
            break
        version = cut.version
    return version


def check_ends(journals: Sequence[Journal], ends: Mapping[str, int]) -> None:
    """A store may have a partition's rows from beyond a cut, and lack another's from before it."""
    records = {one.table.name: one.table for one in journals if one.table and one.table.cuts}
    for record in records.values():
        own = {name: ends[name] for name in record.partitions if name in ends}
        if own and record.is_taking_back:
            raise taking_back(record.name)
        for cut in record.cuts:
            short = [name for name, end in own.items() if end < cut.offsets.get(name, 0)]
            if short and any(end > cut.offsets.get(name, 0) for name, end in own.items()):
                raise UnavailableError(
                    f"the store has later rows of table {record.name!r}, but not yet those of "
                    f"{short[0]!r} before offset {cut.offsets[short[0]]}, so keys would be out of "
                    "order. Try again, or read through a broker. If its cluster is gone, restore "
                    "it, or select one partition at a time."
                )


def _is_before(place: Place, offset: int) -> bool:
    if place.owes and place.offset <= offset:
        return True
    return place.offset < (offset if place.end is None else min(offset, place.end))
