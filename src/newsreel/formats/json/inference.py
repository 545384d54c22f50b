"""Which type holds a set of JSON values. Ingest and tables with no schema both ask here."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import msgspec

from newsreel.formats.number_range import NUMBER_KINDS, NumberRange
from newsreel.formats.values import NOT_FINITE
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import DataType, Schema, check_schema

Objects: TypeAlias = Sequence[dict[str, msgspec.Raw]]

JSON = DataType("json")
MAX_COLUMNS = 4096
# Past these, an object is a dictionary or a tree rather than a record, and stays JSON.
MAX_STRUCT_FIELDS = 256
MAX_STRUCT_DEPTH = 16
# Python's json module writes these words bare. A string matches as group 1, to be left alone.
_BARE_NOT_FINITE = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|NaN|-?Infinity')
# Each as valid JSON: the string that tables store, with an escape to show that it was a number.
MARKED = {"NaN": r'"Na\u004e"', "Infinity": r'"Infinit\u0079"', "-Infinity": r'"-Infinit\u0079"'}
_MARKED = {word.encode(): text.encode() for word, text in MARKED.items()}
_INITIALS = {"string": b'"', "struct": b"{", "array": b"[", "boolean": b"tf"}
_INITIALS["number"] = b"-0123456789NI"
_KINDS = {initial: kind for kind, initials in _INITIALS.items() for initial in initials}
_NOT_FINITE = {f'"{word}"'.encode() for word in NOT_FINITE}
_NULL = msgspec.Raw(b"null")
_decode_arrays = msgspec.json.Decoder(list[msgspec.Raw]).decode_lines
_decode_objects = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode_lines


def with_marked_not_finite(text: bytes) -> bytes:
    return _BARE_NOT_FINITE.sub(lambda word: word[1] or _MARKED[word[0]], text)


def with_numbers_for_not_finite(text: bytes) -> bytes:
    """Of the same length, to find where else `text` is not JSON."""
    if b"NaN" not in text and b"Infinity" not in text:
        return text
    return _BARE_NOT_FINITE.sub(lambda word: word[1] or b" 0".ljust(len(word[0])), text)


def values_at(objects: Objects, key: str) -> Iterable[msgspec.Raw]:
    return map(dict.get, objects, itertools.repeat(key), itertools.repeat(_NULL))


class JsonInference:
    """The narrowest type that keeps every value that it was given. A string stays a string."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self.numbers = NumberRange()
        self._fields: dict[str, JsonInference] = {}
        self._items: JsonInference | None = None
        self._only_not_finite = True
        self.kinds: set[str] = set()

    def add(self, lines: bytes) -> None:
        """Take in valid JSON values, one on each line, with no space around them."""
        if b"\\u00" in lines:
            for word, marked in _MARKED.items():
                # A string holds no line break, so one that begins a line is the whole of it.
                lines = (b"\n" + lines).replace(b"\n" + marked, b"\n" + word)[1:]
        by_kind = _by_kind(lines)
        self.kinds.update(by_kind)
        if self._depth == MAX_STRUCT_DEPTH and self.kinds & {"struct", "array"}:
            self.kinds.add("json")
        for kind, some in by_kind.items():
            if "json" not in self.kinds:
                self._add_kind(kind, some)

    def _add_kind(self, kind: str, lines: bytes) -> None:
        if kind == "number":
            self.numbers.add(lines)
        elif kind == "string":
            self._only_not_finite = self._only_not_finite and _NOT_FINITE.issuperset(lines.split())
            if self._only_not_finite:
                self.numbers.add(b"NaN")
        elif kind == "array":
            self._items = self._items or JsonInference(self._depth + 1)
            self._items.add(b"\n".join(itertools.chain.from_iterable(_decode_arrays(lines))))
        elif kind == "struct":
            objects = _decode_objects(lines)
            if not _add_fields(self._fields, objects, MAX_STRUCT_FIELDS, self._depth + 1):
                self.kinds.add("json")

    def type(self, near: DataType | None) -> DataType:
        """A type for all the values, as like `near` as may be."""
        if not self.kinds or near == JSON:
            return near or JSON
        # In quotes, those words are numbers only where something else speaks of numbers.
        is_numeric = "number" in self.kinds or (near is not None and near.kind in NUMBER_KINDS)
        if is_numeric and self.kinds <= {"number", "string"} and self._only_not_finite:
            return self.numbers.type(near) or JSON
        if len(self.kinds) > 1:
            return JSON
        match next(iter(self.kinds)):
            case "array" if self._items:
                return DataType("array", element=self._items.type(near and near.element))
            case "struct":
                return self._struct(near)
            case kind:
                return DataType(kind)

    def _struct(self, near: DataType | None) -> DataType:
        if not self._fields and near and near.fields:
            return near
        try:
            check_schema(dict.fromkeys(self._fields, "json"))
        except InvalidInputError:
            return JSON
        known = dict(near.fields) if near else {}
        fields = tuple((key, field.type(known.get(key))) for key, field in self._fields.items())
        return DataType("struct", fields=fields)


class SchemaInference:
    """The columns of a set of records."""

    def __init__(self) -> None:
        self._columns: dict[str, JsonInference] = {}

    def add(self, objects: Objects) -> None:
        if not _add_fields(self._columns, objects, MAX_COLUMNS, 0):
            raise InvalidInputError(f"its records have more than {MAX_COLUMNS:,} different keys.")

    def schema(self) -> Schema:
        """Raises if they cannot make a table. A column with no values is text."""
        if not self._columns:
            raise InvalidInputError("it holds no JSON object with a key yet.")
        columns = self._columns.items()
        return check_schema({n: str(c.type(None)) if c.kinds else "string" for n, c in columns})


def _add_fields(fields: dict[str, JsonInference], objects: Objects, most: int, depth: int) -> bool:
    """False, with nothing added, if that would make more than `most` of them."""
    keys = dict.fromkeys(itertools.chain.from_iterable(objects))
    if len(keys.keys() | fields.keys()) > most:
        return False
    for key in keys:
        fields.setdefault(key, JsonInference(depth)).add(b"\n".join(values_at(objects, key)))
    return True


def _by_kind(lines: bytes) -> dict[str, bytes]:
    """The lines of each kind of value, without the nulls."""
    # No value has a line break, and only null begins with an n.
    lines = (b"\n" + lines).replace(b"\nnull", b"")[1:]
    if not lines:
        return {}
    kind = _KINDS[lines[0]]
    if not re.search(b"\n[^%s]" % re.escape(_INITIALS[kind]), lines):
        return {kind: lines}
    texts: dict[str, list[bytes]] = {}
    for text in lines.split(b"\n"):
        texts.setdefault(_KINDS[text[0]], []).append(text)
    return {kind: b"\n".join(some) for kind, some in texts.items()}
