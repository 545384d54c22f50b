"""Learns, over a whole file, which type holds a column of JSON values."""

import contextlib
import itertools

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.codec import arrow_type
from newsreel.formats.json.columns_in import read_lines
from newsreel.formats.values import NOT_FINITE
from newsreel.ingest.read.json_reader import decode_objects, json_column, json_texts
from newsreel.ingest.types.number_range import NumberRange
from newsreel.ingest.types.spellings import only
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import DataType, check_schema

JSON = DataType("json")
# Past these, an object is a dictionary or a tree rather than a record, and stays JSON.
MAX_STRUCT_FIELDS = 256
MAX_STRUCT_DEPTH = 16
_KINDS = {'"': "string", "{": "struct", "[": "array", "t": "boolean", "f": "boolean"}
_NOT_FINITE = pa.array([f'"{word}"' for word in NOT_FINITE])
_decode_arrays = msgspec.json.Decoder(list[msgspec.Raw]).decode_lines


class JsonProfile:
    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self.numbers = NumberRange()
        self._fields: dict[str, JsonProfile] = {}
        self._items: JsonProfile | None = None
        self._only_not_finite = True
        self.kinds: set[str] = set()

    def add(self, texts: pa.Array) -> None:
        texts = texts.drop_null()
        initials = pc.utf8_slice_codeunits(texts, 0, 1)
        by_kind: dict[str, list[str]] = {}
        for initial in pc.unique(initials).to_pylist():
            by_kind.setdefault(_KINDS.get(initial, "number"), []).append(initial)
        self.kinds.update(by_kind)
        if self._depth == MAX_STRUCT_DEPTH and self.kinds & {"struct", "array"}:
            self.kinds.add("json")
        for kind, wanted in by_kind.items():
            if "json" not in self.kinds:
                self._add_kind(kind, texts.filter(pc.is_in(initials, pa.array(wanted))))

    def _add_kind(self, kind: str, texts: pa.Array) -> None:
        if kind == "number":
            self.numbers.add(pc.unique(texts))
        elif kind == "string":
            self._only_not_finite &= not pc.is_in(texts, _NOT_FINITE).false_count
        elif kind == "array":
            self._items = self._items or JsonProfile(self._depth + 1)
            items = itertools.chain.from_iterable(_decode_arrays(_lines(texts)))
            self._items.add(json_texts(list(items)))
        elif kind == "struct":
            objects = decode_objects(_lines(texts))
            keys = dict.fromkeys(itertools.chain.from_iterable(objects))
            if len(keys.keys() | self._fields.keys()) > MAX_STRUCT_FIELDS:
                self.kinds.add("json")
                return
            for key in keys:
                field = self._fields.setdefault(key, JsonProfile(self._depth + 1))
                field.add(json_column(objects, key))

    def type(self, near: DataType | None) -> DataType:
        """A type for all the values, as like `near` as may be."""
        if not self.kinds or near == JSON:
            return near or JSON
        if self.kinds == {"number", "string"} and self._only_not_finite:
            return JSON if self.numbers.double_rounds else DataType("double")
        if len(self.kinds) > 1:
            return JSON
        match next(iter(self.kinds)):
            case "number":
                return self.numbers.type(near) or JSON
            case "array" if self._items:
                return DataType("array", element=self._items.type(near and near.element))
            case "struct":
                return self._struct(near)
            case kind:
                return DataType(kind)

    def rounds(self, kind: DataType) -> bool:
        """Whether `kind` has too few digits for a number at any depth."""
        if kind.element:
            inner = [*self._fields.values(), *filter(None, [self._items])]
            return any(profile.rounds(kind.element) for profile in inner)
        fields = ((self._fields.get(name), field) for name, field in kind.fields)
        return self.numbers.rounds(kind) or any(p and p.rounds(field) for p, field in fields)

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


def from_json(texts: pa.Array, kind: DataType) -> pa.Array:
    """Values from their JSON text. Raises ValueError if one is not of this type."""
    if not len(texts) or kind == JSON:
        return texts if kind == JSON else pa.array([], arrow_type(kind))
    if kind.kind in ("bigint", "double"):
        # Much faster, and fails only for such as 12.0 or "NaN".
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(arrow_type(kind))
    lines = pc.binary_join_element_wise('{"v":', texts.fill_null("null"), "}", "")
    return read_lines(_lines(lines) + b"\n", len(texts), [("v", kind)])[0]


def unquoted(texts: pa.Array) -> pa.Array:
    """The strings among JSON texts, without their quotes and escapes. Others stay as they are."""
    is_string = pc.starts_with(texts, '"')
    if not pc.match_substring(texts, "\\").true_count:
        return pc.ascii_trim(texts, '"')
    strings = from_json(only(texts, is_string), DataType("string"))
    return pc.coalesce(strings, texts)


def _lines(texts: pa.Array) -> bytes:
    as_one_list = pa.ListArray.from_arrays([0, len(texts)], texts)
    return bytes(pc.binary_join(as_one_list, "\n")[0].as_buffer())
