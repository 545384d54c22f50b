"""How a table's journals are named.

Saved positions tell journals apart by name, and a journal that is made again goes on at its old
head. So a table that starts afresh gets new names, as a new build: its readers then see that it is
another table, instead of adding its rows to those of the old one.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from newsreel.model.errors import InvalidInputError
from newsreel.model.names import check_text
from newsreel.model.values import DeletedJournal

MAX_PARTITIONS = 1000
_PARTITION = re.compile(r"(?:build=(?P<build>\d+)/)?part=(?P<part>\d+)", re.ASCII)
_DEAD_LETTERS = re.compile(r"of=[^/]+/build=\d+", re.ASCII)


class Place(NamedTuple):
    """The build for a new table, how many partitions' rows come back with it, and from where."""

    build: int
    old_partitions: int = 0
    stores: tuple[str, ...] = ()


def check_table_name(name: str) -> None:
    check_text("table name", name, "-_.", 1, 200)
    if name[0] in "-.":
        raise InvalidInputError(f"table name {name!r} starts with {name[0]!r}. Remove that.")


def check_partitions(partitions: int) -> None:
    if not isinstance(partitions, int) or not 1 <= partitions <= MAX_PARTITIONS:
        raise InvalidInputError(f"a table has 1 to {MAX_PARTITIONS} partitions, not {partitions}.")


def journal_name(table: str, partition: int, build: int = 1) -> str:
    folder = table if build == 1 else f"{table}/build={build}"
    return f"{folder}/part={partition:03d}"


def builds_of(table: str, journals: Iterable[str]) -> set[int]:
    return {found[0] for name in journals if (found := _build_and_partition(table, name))}


def is_named_for(table: str, journal: str) -> bool:
    """Whether newsreel would give this name to a journal of the table."""
    folder, _, rest = journal.partition("/")
    return folder == table and bool(_PARTITION.fullmatch(rest) or _DEAD_LETTERS.fullmatch(rest))


def place_after(table: str, deleted: Iterable[DeletedJournal]) -> Place:
    """The latest build again if it left rows, or else the next."""
    known = [(*at, one) for one in deleted if (at := _build_and_partition(table, one.name))]
    latest = max((build for build, _, _ in known), default=0)
    parts = {part: one for build, part, one in known if build == latest}
    if not any(one.has_bytes for one in parts.values()):
        return Place(latest + 1)
    stores = dict.fromkeys(store for one in parts.values() for store in one.stores)
    return Place(latest, 1 + max(parts), tuple(stores))


def _build_and_partition(table: str, journal: str) -> tuple[int, int] | None:
    folder, _, rest = journal.partition("/")
    found = _PARTITION.fullmatch(rest) if folder == table else None
    return (int(found["build"] or 1), int(found["part"])) if found else None
