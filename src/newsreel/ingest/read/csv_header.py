"""Tells, among the first rows of a CSV file, titles, the header and values apart."""

import collections
import re
from typing import NamedTuple

from newsreel.formats.csv.document import MISSING_MARKERS

_MAX_TITLE_ROWS = 30
NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ].*)?")
_YEAR = re.compile(r"(19|20)\d\d")
NO_VALUES = ("", *MISSING_MARKERS, "NaN", "Infinity", "-Infinity")
FENCE = "```"


class Row(NamedTuple):
    cells: list[str]
    quoted: list[bool]
    first_line: int  # counted from 0
    end_line: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def kinds(self) -> list[str]:
        return [_kind(cell.strip()) for cell in self.cells]

    @property
    def could_be_header(self) -> bool:
        values = [cell.strip() for cell in self.cells if _kind(cell.strip()) != "text"]
        are_years = len(values) > 1 and all(map(_YEAR.fullmatch, values))
        return self.filled > 0 and (not values or (are_years and values == sorted(set(values))))

    @property
    def quotes_its_values(self) -> bool:
        """Whether its numbers and dates are all in quotes that no comma calls for."""
        cells = zip(self.cells, self.quoted, self.kinds, strict=True)
        return all(quoted and "," not in cell for cell, quoted, kind in cells if kind != "text")


def _kind(cell: str) -> str:
    return "date" if _DATE.fullmatch(cell) else "number" if NUMBER.fullmatch(cell) else "text"


def count_title_rows(rows: list[Row]) -> int:
    """How many rows lie above the header: lone cells, or anything that an empty row sets off."""
    widths = collections.Counter(len(row.cells) for row in rows if row.filled and row.cells[1:])
    if not widths:
        return 0
    width = max(widths, key=lambda width: (widths[width], width))
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        above = [title for title in rows[:index] if title.filled]
        # An index has no name, where a title would start in the first cell.
        has_index = not row.cells[0].strip() and row.filled == width - 1 if row.cells else False
        if has_index and not above and len(row.cells) == width and row.could_be_header:
            return index
        if len(row.cells) != width or row.filled < 2:
            continue
        if not above:
            if row.could_be_header or row.quotes_its_values or row.filled == width > 2:
                return index
            continue
        are_lone = all(title.filled == 1 for title in above)
        are_narrow = all(len(title.cells) < width for title in above)
        is_set_off = not rows[index - 1].filled
        are_partial = all(title.filled < row.filled for title in above)
        if row.could_be_header and (are_lone or (is_set_off and are_partial)):
            return index
        if is_set_off and are_lone and are_narrow:
            return index
        if row.could_be_header and is_set_off and not above[0].could_be_header:
            return index
    return 0


def are_surely_titles(rows: list[Row], count: int) -> bool:
    """Otherwise they may be a header and rows, which skipping would lose."""
    header, *below = (row for row in rows[count:] if row.filled)
    titles = [row for row in rows[:count] if row.filled]
    if all(title.cells[0].startswith(("#", FENCE)) for title in titles):
        return True
    if any(title.filled >= header.filled for title in titles):
        return False
    are_narrow = all(len(title.cells) < len(header.cells) or title.filled == 1 for title in titles)
    return (are_narrow and not rows[count - 1].filled) or _has_word_above_values(header, below)


def _has_word_above_values(row: Row, below: list[Row]) -> bool:
    """Whether it has text in a column that otherwise holds numbers or dates."""
    columns = zip(row.cells, *(other.cells for other in below), strict=False)
    for name, *cells in (map(str.strip, column) for column in columns):
        kinds = {_kind(cell) for cell in cells if cell not in NO_VALUES}
        if kinds and "text" not in kinds and _kind(name) == "text" and name not in NO_VALUES:
            return True
    return False


def value_in_header(first: Row, below: list[Row]) -> int | None:
    """The first of its fields that is a number or a date like those below, if it may be a row."""
    if first.could_be_header or _has_word_above_values(first, [row for row in below if row.filled]):
        return None
    typed = [at for at, kind in enumerate(first.kinds) if kind != "text"]
    others = [
        (at, _kind(row.cells[at].strip()), row.quoted[at])
        for row in below
        for at in typed
        if at < len(row.cells) and row.cells[at].strip() not in NO_VALUES
    ]
    are_all_quoted = all(first.quoted) and all(quoted for _, _, quoted in others)
    if first.quotes_its_values and (not are_all_quoted or (below and not others)):
        return None
    kinds = first.kinds
    alike = (at for at, kind, _ in others if kind == kinds[at])
    return min(alike, default=None) if others else typed[0]


def holds_only_markers(row: Row) -> bool:
    """As a row of units does, where "-" stands for none."""
    cells = {cell.strip() for cell in row.cells}
    return len(row.cells) > 1 and not any(row.quoted) and cells <= {"", *MISSING_MARKERS}


def second_header_at(rows: list[Row]) -> int | None:
    """The first field of the second row that has words, above columns of numbers or dates."""
    if len(rows) < 4 or not rows[1].could_be_header:
        return None
    below = zip(*(row.kinds for row in rows[2:]), strict=False)
    typed = [index for index, kinds in enumerate(below) if "text" not in kinds]
    if not all(all(row.quoted) for row in rows):
        is_quoted = [all(flags) for flags in zip(*(row.quoted for row in rows[2:]), strict=False)]
        typed = [at for at in typed if not is_quoted[at] or "," in rows[2].cells[at]]
    cells = [cell.strip() for cell in rows[1].cells] + [""] * len(rows[2].cells)
    worded = [index for index in typed if cells[index] not in NO_VALUES]
    return worded[0] + 1 if worded and len(typed) > 1 and rows[1].kinds != rows[2].kinds else None
