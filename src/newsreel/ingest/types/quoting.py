"""What the quotes of a CSV file say: that a value is text, or nothing at all."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.csv.document import needs_quotes

# What databases' tools leave bare, though they quote every value. R's NA is not among these,
# since R quotes only text.
_BARE_NULLS = ["", "NULL", "\\N"]


class Quoting:
    """How one column is quoted. `name_is_quoted` is None if the file has no header."""

    def __init__(
        self, name: str, name_is_quoted: bool | None, separator: str, markers: Sequence[str]
    ) -> None:
        self._name = name
        self._name_is_quoted = name_is_quoted
        self._separator = separator
        self._markers = pa.array(["", *markers], pa.string())
        self._has_bare_cell = self._has_bare_text = self._has_bare_value = False
        # A value that holds the separator is quoted whatever it is. Others are by choice.
        self._has_quoted = self._has_quoted_by_choice = False
        # Whether it quotes a value that no program has to, as only one that quotes all text does.
        self._quotes_words = False
        self._quoted_markers: set[str] = set()
        # Whether a bare marker is missing even among text, as in R's files.
        self.has_bare_nulls = False
        self._marks_text = self._marks_present = False

    def add(self, column: pa.Array, quoted: pa.Array | None) -> None:
        has_bare = quoted is None or quoted.false_count
        if has_bare and not self._has_bare_value:
            bare = column if quoted is None else column.filter(pc.invert(quoted))
            bare = pc.utf8_trim_whitespace(pc.unique(bare).drop_null())
            self._has_bare_cell |= len(bare) > 0
            self._has_bare_text |= bool(pc.is_in(bare, pa.array(_BARE_NULLS)).false_count)
            self._has_bare_value = bool(pc.is_in(bare, self._markers).false_count)
        if quoted is not None and quoted.true_count:
            values = column.filter(quoted) if has_bare else column
            values = pc.unique(values)
            self._has_quoted = True
            if not (self._quotes_words or self._has_bare_value):
                self._quotes_words = bool(needs_quotes(values).false_count)
            if not self._has_quoted_by_choice:
                splits = pc.match_substring(values, self._separator)
                self._has_quoted_by_choice = bool(splits.false_count)
            values = pc.utf8_trim_whitespace(values)
            markers = values.filter(pc.is_in(values, self._markers))
            self._quoted_markers.update(markers.to_pylist())

    @property
    def is_text(self) -> bool:
        """Whether all its values are quoted in a file where that means text."""
        by_choice = self._has_quoted_by_choice or (self._has_quoted and self._name_is_quoted)
        return bool(self._marks_text and by_choice and not self._has_bare_value)

    @property
    def literal(self) -> set[str]:
        """The markers of missing values, "" among them, that it also has as quoted text."""
        if self._marks_text:
            return self._quoted_markers
        return self._quoted_markers & set(_BARE_NULLS if self._marks_present else ())

    @property
    def _quotes_plain_name(self) -> bool:
        return bool(self._name_is_quoted and needs_quotes(pa.array([self._name])).false_count)

    @staticmethod
    def settle(columns: Sequence["Quoting"], flag: str | None, has_null_row: bool) -> bool:
        """Some programs quote everything, or all but nulls. Returns whether such a one wrote it."""
        has_bare = any(one._has_bare_text or one._name_is_quoted is False for one in columns)
        quotes_all = not (has_bare or has_null_row) and any(
            one._has_quoted_by_choice and not needs_quotes(pa.array([one._name])).true_count
            for one in columns
        )
        has_bare_nulls = any(one._has_bare_cell for one in columns)
        quotes_text = any(one._quotes_words and not one._has_bare_value for one in columns)
        for one in columns:
            has_sign = quotes_text or bool(one._quoted_markers - {""})
            quotes_own = one._quotes_words or (has_sign and one._quotes_plain_name)
            one.has_bare_nulls = flag != "typed" and quotes_own and not one._has_bare_value
            one._marks_text = flag == "text" or (flag is None and not quotes_all)
            one._marks_present = flag is None and has_bare_nulls
        return quotes_all
