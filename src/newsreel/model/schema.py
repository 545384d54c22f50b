"""Table schemas: column types as text, and the changes that leave old rows readable."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import NoReturn, TypeAlias

import msgspec

from newsreel.model.errors import InvalidInputError, InvalidSpecError, suggestion

Schema: TypeAlias = dict[str, str]

MAX_NESTING = 64
MAX_PRECISION = 38
JSON_LINES = "application/x-ndjson"
CSV = "text/csv"
AVRO = "avro/binary"
PROTOBUF = "application/x-protobuf-fixed"

_SCALARS = (
    *("boolean", "int", "bigint", "float", "double", "string", "binary"),
    *("date", "timestamp", "timestamp_ntz", "json"),
)
_KINDS = (*_SCALARS, "decimal", "array", "map", "struct")
_ALIASES = {"bool": "boolean", "integer": "int", "long": "bigint", "text": "string"}
_WIDER = {
    "int": ("bigint", "double"),
    "bigint": ("double",),
    "float": ("double",),
    "date": ("timestamp_ntz",),
}
_INTEGER_DIGITS = {"int": 10, "bigint": 19}
_TOKEN = re.compile(r"`(?:[^`]|``)*`|\w+|\S")


class DataType(msgspec.Struct, frozen=True):
    """`element` is an array's item or a map's value. Any value may be null."""

    kind: str
    precision: int = 0
    scale: int = 0
    element: "DataType | None" = None
    fields: "tuple[tuple[str, DataType], ...]" = ()

    def __str__(self) -> str:
        match self.kind:
            case "decimal":
                return f"decimal({self.precision},{self.scale})"
            case "array":
                return f"array<{self.element}>"
            case "map":
                return f"map<string,{self.element}>"
            case "struct":
                return f"struct<{','.join(f'{_quote(n)}:{t}' for n, t in self.fields)}>"
        return self.kind

    @property
    def item(self) -> "DataType":
        """The `element`, for callers that know there is one."""
        assert self.element is not None
        return self.element

    def holds(self, *kinds: str) -> bool:
        """Whether this type, or any inside it, is of one of these kinds."""
        inner = [self.element] if self.element else [field for _, field in self.fields]
        return self.kind in kinds or any(field.holds(*kinds) for field in inner)


@functools.lru_cache(maxsize=4096)
def parse_type(text: str) -> DataType:
    parser = _Parser(text)
    parsed = parser.type(depth=1)
    parser.expect("")
    return parsed


def row_type(schema: Mapping[str, str]) -> DataType:
    """A whole row as one struct."""
    return DataType("struct", fields=tuple((n, parse_type(t)) for n, t in schema.items()))


def check_schema(schema: Mapping[str, str]) -> Schema:
    """Check a schema and spell its types in their one canonical way."""
    if not isinstance(schema, Mapping) or not schema:
        raise InvalidInputError("map one or more column names to types, such as id: bigint.")
    _check_names(list(schema))
    checked = {}
    for name, text in schema.items():
        if not isinstance(text, str):
            raise InvalidInputError(f"column {name!r}: write its type as text, not {text!r}.")
        try:
            checked[name] = _spelling(text)
        except InvalidInputError as error:
            raise InvalidInputError(f"column {name!r}: {error}") from None
    return checked


@functools.lru_cache(maxsize=256)
def _spelling(type_text: str) -> str:
    """A catalog has the same few types in thousands of columns."""
    return str(parse_type(type_text))


def _refuse(reason: str) -> NoReturn:
    raise InvalidSpecError(f"schema: {reason}", field="schema")


def check_evolution(old: Schema | None, new: Schema | None, content_type: str = "") -> None:
    """Refuse a change of schema after which rows already written would not read."""
    if old is None:
        return
    if new is None:
        _refuse("it cannot be removed, because stored rows are read by it. Keep it in the spec.")
    _check_widening("", row_type(old), row_type(new), content_type)


def may_round(old: str, new: str) -> bool:
    """Whether this widening makes a double of a bigint, which is exact only up to 2^53."""
    return old != new and _rounds(parse_type(old), parse_type(new))


def _rounds(old: DataType, new: DataType) -> bool:
    if old.element and new.element:
        return _rounds(old.element, new.element)
    pairs = zip(old.fields, new.fields, strict=False)
    return (old.kind, new.kind) == ("bigint", "double") or any(
        _rounds(before, after) for (_, before), (_, after) in pairs
    )


def column_named(name: str, columns: Collection[str] | None) -> str:
    """Like SQL, it takes a column's name in any case."""
    if not columns or name in columns:
        return name
    return next((one for one in columns if one.lower() == name.strip().lower()), name)


def merge_schemas(old: Schema, new: Schema) -> Schema:
    """`old` with the columns of `new` added, and its types widened to hold both."""
    merged = _merge("", row_type(old), row_type(new))
    return check_schema({name: str(field) for name, field in merged.fields})


def _merge(path: str, old: DataType, new: DataType) -> DataType:
    if old.kind == new.kind == "struct":
        fields = dict(old.fields)
        for name, field in new.fields:
            fields[name] = _merge(_at(path, name), fields[name], field) if name in fields else field
        return DataType("struct", fields=tuple(fields.items()))
    if old.kind == new.kind and old.element:
        return DataType(old.kind, element=_merge(path, old.item, new.item))
    if _widens(new, old):
        return old
    if _widens(old, new):
        return new
    if {old.kind, new.kind} <= {"decimal", *_INTEGER_DIGITS}:
        scale = max(old.scale, new.scale)
        precision = max(_whole_digits(old), _whole_digits(new)) + scale
        if precision <= MAX_PRECISION:
            return DataType("decimal", precision, scale)
    if {old.kind, new.kind} <= {"float", *_INTEGER_DIGITS}:
        return DataType("double")
    _refuse(f"column {path!r} is {old} and cannot also hold {new}. Use another column or table.")


def _check_widening(path: str, old: DataType, new: DataType, content_type: str) -> None:
    # Protobuf holds nested values as JSON text, which widens freely.
    inner = "" if path and content_type == PROTOBUF else content_type
    if old.kind == new.kind == "struct":
        _check_fields_kept(path, old, new, may_add=not (content_type == AVRO and path))
        for (name, before), (_, after) in zip(old.fields, new.fields, strict=False):
            _check_widening(_at(path, name), before, after, inner)
    elif old.kind == new.kind and old.element:
        _check_widening(path, old.item, new.item, inner)
    elif not _widens(old, new):
        _refuse(
            f"column {path!r} cannot change from {old} to {new}, which does not hold all its "
            "values. Add a column with the new type, or use a new table."
        )
    elif (content_type in (AVRO, PROTOBUF) and new.kind not in (old.kind, "bigint")) or (
        content_type == AVRO and old.scale != new.scale
    ):
        _refuse(
            f"column {path!r} cannot change from {old} to {new}, because {content_type} stores "
            "the two differently. Add a column with the new type."
        )


def _check_fields_kept(path: str, old: DataType, new: DataType, may_add: bool) -> None:
    names = [name for name, _ in new.fields]
    for index, (name, _) in enumerate(old.fields):
        if name not in names:
            _refuse(
                f"column {_at(path, name)!r} cannot be removed or renamed, because stored rows "
                "hold it. Keep it, or use a new table."
            )
        if names[index] != name:
            _refuse(
                f"column {_at(path, name)!r} cannot move, because stored rows may be read by "
                "position. Keep the order, and put new columns last."
            )
    if len(names) > len(old.fields) and not may_add:
        _refuse(f"Avro cannot add a field inside column {path!r}. Add a new column instead.")


def _widens(old: DataType, new: DataType) -> bool:
    if new.kind == "decimal" and old.kind in ("decimal", *_INTEGER_DIGITS):
        return new.scale >= old.scale and _whole_digits(new) >= _whole_digits(old)
    return old == new or new.kind in _WIDER.get(old.kind, ())


def _whole_digits(number: DataType) -> int:
    return _INTEGER_DIGITS.get(number.kind, number.precision - number.scale)


def _at(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _quote(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else f"`{name.replace('`', '``')}`"


def _check_names(names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if not isinstance(name, str) or not name or re.search("[\0\ud800-\udfff]", name):
            raise InvalidInputError(f"{name!r} cannot name a column. Use text that is not empty.")
        if name.lower() in seen:
            raise InvalidInputError(
                f"SQL cannot tell the columns {seen[name.lower()]!r} and {name!r} apart. "
                "Rename one."
            )
        seen[name.lower()] = name


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(text))]

    def type(self, depth: int) -> DataType:
        if depth > MAX_NESTING:
            self._fail(f"it nests deeper than {MAX_NESTING} levels. Use json for the inner part.")
        word = self._next().lower()
        kind = _ALIASES.get(word, word)
        if kind in _SCALARS:
            return DataType(kind)
        if kind == "decimal":
            return self._decimal()
        if kind not in _KINDS:
            self._fail(f"use one of {', '.join(_KINDS)}.{suggestion(kind, _KINDS)}")
        self.expect("<")
        if kind == "struct":
            return self._struct(depth)
        if kind == "map":
            self.expect("string")
            self.expect(",")
        element = self.type(depth + 1)
        self.expect(">")
        return DataType(kind, element=element)

    def expect(self, token: str) -> None:
        found = self._next()
        if found.lower() != token:
            wanted, seen = (repr(text) if text else "the end" for text in (token, found))
            self._fail(f"expected {wanted} but found {seen}.")

    def _decimal(self) -> DataType:
        match = re.fullmatch(r"\((\d{1,2}),(\d{1,2})\)", "".join(self._next() for _ in range(5)))
        precision, scale = map(int, match.groups()) if match else (0, 0)
        if not max(1, scale) <= precision <= MAX_PRECISION:
            self._fail(f"write decimal(p,s), with p from 1 to {MAX_PRECISION} and s at most p.")
        return DataType("decimal", precision, scale)

    def _struct(self, depth: int) -> DataType:
        fields = []
        while True:
            name = self._next()
            if name.startswith("`"):
                name = name[1:-1].replace("``", "`")
            elif not re.fullmatch(r"\w+", name):
                self._fail("a struct needs fields such as name:string, with odd names in `ticks`.")
            self.expect(":")
            fields.append((name, self.type(depth + 1)))
            if self._tokens[-1] != ",":
                break
            self._next()
        self.expect(">")
        _check_names([name for name, _ in fields])
        return DataType("struct", fields=tuple(fields))

    def _next(self) -> str:
        return self._tokens.pop() if len(self._tokens) > 1 else ""

    def _fail(self, reason: str) -> NoReturn:
        raise InvalidInputError(f"{self._text[:200]!r} is not a type: {reason}")
