"""The keys that rows hold themselves, in the column that their table was partitioned by."""

import bisect
import contextlib
import sys
from collections.abc import Callable, Sequence
from itertools import repeat
from types import NoneType
from typing import Any, NamedTuple

import msgspec

from newsreel.formats.errors import RecordError
from newsreel.formats.framing import NOTHING, Framing
from newsreel.formats.keys.label import recorded_key
from newsreel.formats.values import as_fields, fitter, is_protobuf
from newsreel.model.schema import parse_type
from newsreel.model.table import Cut, TableRecord
from newsreel.model.values import Journal

_PLAIN = {str, int, NoneType}
_HELD_AS_THEY_ARE = ("string", "int", "bigint", "json")


class Span(NamedTuple):
    """A journal's rows before `end` were dealt by the column that has this name today."""

    end: int
    column: str | None


def key_spans(journal: Journal) -> list[Span]:
    """Empty if it never had a key column."""
    record, spans = journal.table, []
    if record is not None:
        spans = [
            Span(cut.offsets.get(journal.name, 0), _column(record, cut)) for cut in record.cuts
        ]
        last = _column(record, record.next_cut) if record.next_cut else record.key
    else:
        last = recorded_key([journal.spec])
    spans.append(Span(sys.maxsize, last))
    return spans if any(span.column for span in spans) else []


def _column(record: TableRecord, cut: Cut) -> str | None:
    for column in record.columns if cut.key else ():
        earlier = [one for one in column.versions if one.since < cut.version]
        if earlier and earlier[-1].name == cut.key and not 0 < column.dropped_at < cut.version:
            return None if column.dropped_at else column.name
    return cut.key


class RowKeys:
    """`untyped` reads the rows again for a class that leaves their key out, or converts it."""

    def __init__(self, spans: list[Span], untyped: Framing) -> None:
        self._spans = spans
        self._untyped = untyped

    def of(
        self,
        values: list[Any],
        offsets: Sequence[int],
        again: Callable[[Framing], list[Any]] | None,
    ) -> list[Any]:
        """A key or None for each value. Typed values come with a way to decode them `again`."""
        keys: list[Any] = []
        for end, column in self._spans:
            part = slice(len(keys), bisect.bisect_left(offsets, end))
            if column is None or not (rows := values[part]):
                keys += [None] * len(values[part])
            elif again is None:
                keys += self._fields(rows, column)
            elif (found := self._attributes(rows, column)) is not None:
                keys += found
            else:
                keys += self._fields(again(self._untyped)[part], column)
        return keys

    def _kind(self, column: str) -> str:
        return (self._untyped.schema or {}).get(column, "json")

    def _attributes(self, rows: list[Any], column: str) -> list[Any] | None:
        first = rows[0]
        is_renamed = (
            isinstance(first, msgspec.Struct)
            and first.__struct_fields__ != first.__struct_encode_fields__
        )
        if is_renamed or self._kind(column) not in _HELD_AS_THEY_ARE or is_protobuf(first):
            return None
        if column not in (as_fields(first) or ()):
            return None
        keys = list(map(getattr, rows, repeat(column), repeat(NOTHING)))
        return keys if _PLAIN.issuperset(map(type, keys)) else None

    def _fields(self, rows: list[Any], column: str) -> list[Any]:
        try:
            keys = list(map(dict.get, rows, repeat(column)))
        except TypeError:
            keys = [(as_fields(row) or {}).get(column) for row in rows]
        if (kind := self._kind(column)) in _HELD_AS_THEY_ARE:
            return keys
        # JSON holds dates and bytes as text.
        fit = fitter(parse_type(kind), writing=False, path=column)
        for index, key in enumerate(keys):
            with contextlib.suppress(RecordError):
                keys[index] = fit(key)
        return keys
