"""How a table's journals are named.

Saved positions tell journals apart by name, and a journal that is made again goes on at its old
head. So a table that is made again gets new names, as a new build: it starts with no rows, and its
readers see that it is another table.
"""

import re
from collections.abc import Iterable

from newsreel.model.errors import InvalidInputError
from newsreel.model.names import check_text

MAX_PARTITIONS = 1000
_PARTITION = re.compile(r"(?:build=(?P<build>\d+)/)?part=(?P<part>\d+)", re.ASCII)
_DEAD_LETTERS = re.compile(r"of=[^/]+/build=\d+", re.ASCII)


def check_table_name(name: str) -> None:
    check_text("table name", name, "-_.", 1, 200)
    if name[0] in "-.":
        raise InvalidInputError(f"table name {name!r} starts with {name[0]!r}. Remove that.")


def check_partitions(partitions: int) -> None:
    if type(partitions) is not int or not 1 <= partitions <= MAX_PARTITIONS:
        raise InvalidInputError(
            f"a table has 1 to {MAX_PARTITIONS} partitions, not {partitions!r}."
        )


def journal_name(table: str, partition: int, build: int = 1) -> str:
    folder = table if build == 1 else f"{table}/build={build}"
    return f"{folder}/part={partition:03d}"


def builds_of(table: str, journals: Iterable[str]) -> set[int]:
    return {found[0] for name in journals if (found := _build_and_partition(table, name))}


def is_named_for(table: str, journal: str) -> bool:
    """Whether newsreel would give this name to a journal of the table."""
    folder, _, rest = journal.partition("/")
    return folder == table and bool(_PARTITION.fullmatch(rest) or _DEAD_LETTERS.fullmatch(rest))


def _build_and_partition(table: str, journal: str) -> tuple[int, int] | None:
    folder, _, rest = journal.partition("/")
    found = _PARTITION.fullmatch(rest) if folder == table else None
    return (int(found["build"] or 1), int(found["part"])) if found else None
