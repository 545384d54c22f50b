"""Schemas as Arrow's, and Arrow columns made to fit them without changing a value."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import TEXT, Array, Numbers, list_parts, mask_of, whole
from newsreel.formats.digits import EXACT_INTEGERS, keeps
from newsreel.formats.errors import RecordError
from newsreel.formats.values import fitter, nanoseconds_refusal
from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.model.schema import MAX_PRECISION, DataType, Schema, check_schema, parse_type

JSON_METADATA = {b"newsreel.type": b"json"}
# In an exported file's footer: a JSON array of the keys of its folders, which are not columns.
FOLDER_KEYS_METADATA = b"newsreel.folder_keys"

_ARROW = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "timestamp_ntz": pa.timestamp("us"),
    "json": pa.string(),
}
_types = pa.types
_KINDS: list[tuple[Callable[[Any], bool], str]] = [
    (_types.is_boolean, "boolean"),
    (lambda t: t in (pa.int8(), pa.int16(), pa.int32(), pa.uint8(), pa.uint16()), "int"),
    (_types.is_uint64, "decimal(20,0)"),
    (_types.is_integer, "bigint"),
    (_types.is_float64, "double"),
    (_types.is_floating, "float"),
    (lambda t: t in (pa.string(), TEXT, pa.string_view(), pa.null()), "string"),
    (lambda t: t in (pa.binary(), pa.large_binary(), pa.binary_view()), "binary"),
    (_types.is_fixed_size_binary, "binary"),
    (_types.is_date, "date"),
    (lambda t: _types.is_timestamp(t) and t.tz is not None, "timestamp"),
    (_types.is_timestamp, "timestamp_ntz"),
    (_types.is_time, "string"),
]
_NUMBERS = {"int", "bigint", "float", "double", "decimal"}
_ALSO_FROM = {"json": "string", "string": "json", "timestamp_ntz": "date"}
# A float keeps any 6 digits, and a double any 15.
_FEW_DIGITS = {"float": r"^-?[\d.]{1,7}$", "double": r"^-?[\d.]{1,15}$"}
# The years 1 to 9999, which are all that ISO 8601 text and Python can hold.
_DAYS = (-719162, 2932896)
_MICROSECONDS = (_DAYS[0] * 86400_000000, (_DAYS[1] + 1) * 86400_000000 - 1)


def arrow_type(kind: DataType) -> Any:
    match kind.kind:
        case "decimal":
            return pa.decimal128(kind.precision, kind.scale)
        case "array":
            return pa.list_(arrow_field("item", kind.item))
        case "map":
            return pa.map_(pa.string(), arrow_field("value", kind.item))
        case "struct":
            return pa.struct([arrow_field(name, field) for name, field in kind.fields])
    return _ARROW[kind.kind]


def arrow_field(name: str, kind: DataType) -> Any:
    return pa.field(name, arrow_type(kind), metadata=JSON_METADATA if kind.kind == "json" else None)


def to_arrow_schema(schema: Schema) -> Any:
    return pa.schema([arrow_field(name, parse_type(text)) for name, text in schema.items()])


def from_arrow_schema(schema: Any) -> Schema:
    """The narrowest schema that holds every value of an Arrow schema."""
    _check_distinct(schema.names)
    return check_schema({field.name: str(_from_field(field, field.name)) for field in schema})


def _check_distinct(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise RecordError(f"two columns are named {repeated!r}. Rename one.")


def _from_field(field: Any, path: str) -> DataType:
    if (field.metadata or {}).get(b"newsreel.type") == b"json":
        return DataType("json")
    return _from_type(field.type, path)


def _from_type(arrow: Any, path: str) -> DataType:
    if isinstance(arrow, pa.BaseExtensionType):
        is_json = arrow.extension_name == "arrow.json"
        return DataType("json") if is_json else _from_type(arrow.storage_type, path)
    if _types.is_dictionary(arrow):
        return _from_type(arrow.value_type, path)
    if _types.is_decimal(arrow) and 0 <= arrow.scale <= arrow.precision <= MAX_PRECISION:
        return DataType("decimal", arrow.precision, arrow.scale)
    if _types.is_struct(arrow) and arrow.num_fields:
        fields = tuple((f.name, _from_field(f, f"{path}.{f.name}")) for f in arrow)
        return DataType("struct", fields=fields)
    if _types.is_map(arrow) and not _types.is_nested(arrow.key_type):
        return DataType("map", element=_from_field(arrow.item_field, path))
    if hasattr(arrow, "value_field"):
        return DataType("array", element=_from_field(arrow.value_field, path))
    for matches, text in _KINDS:
        if matches(arrow):
            return parse_type(text)
    raise InvalidInputError(
        f"column {path!r} is {arrow}, which a table cannot hold. Cast it to a number or to text."
    )


def nest(kind: DataType, bounds: Numbers, items: Array, nulls: Any, keys: Array = None) -> Array:
    """An array or map column from its flat items."""
    offsets, mask = pa.array(bounds, pa.int32()), pa.array(nulls, pa.bool_())
    if kind.kind == "array":
        return pa.ListArray.from_arrays(offsets, items, arrow_type(kind), mask=mask)
    return pa.MapArray.from_arrays(offsets, keys, items, arrow_type(kind), mask=mask)


def gather(kind: DataType, fields: list[Array], nulls: Any) -> Array:
    """A struct column from its fields."""
    mask = pa.array(nulls, pa.bool_())
    return pa.StructArray.from_arrays(fields, fields=list(arrow_type(kind)), mask=mask)


def conform_fields(
    kind: DataType, names: Sequence[str], columns: Sequence[Array], count: int, prefix: str = ""
) -> list[Array]:
    """A column for each field of the struct `kind`, found by name, and null if absent."""
    _check_distinct(names)
    given, known = dict(zip(names, columns, strict=True)), dict(kind.fields)
    for name in given.keys() - known.keys():
        raise RecordError(f"the schema has no column {prefix + name!r}.{suggestion(name, known)}")
    return [
        conform(whole(given[name]) if name in given else pa.nulls(count), field, prefix + name)
        for name, field in kind.fields
    ]


def conform(column: Array, kind: DataType, path: str) -> Array:
    """The column as `arrow_type(kind)`. Raises RecordError if a value would change."""
    if column.null_count == len(column):
        return pa.nulls(len(column), arrow_type(kind))
    if isinstance(column.type, pa.BaseExtensionType):
        return conform(column.storage, kind, path)
    if _types.is_dictionary(column.type):
        return conform(column.dictionary_decode(), kind, path)
    given = _from_type(column.type, path)
    refusal = f"column {path!r} takes {kind}"
    if given.kind not in (kind.kind, _ALSO_FROM.get(kind.kind)) and not (
        {given.kind, kind.kind} <= _NUMBERS
    ):
        raise RecordError(f"{refusal}, not {given}. Cast it, or use another column.")
    if kind.kind == "struct":
        fields = conform_fields(kind, column.type.names, column.flatten(), len(column), f"{path}.")
        return gather(kind, fields, column.is_null())
    if kind.element:
        bounds, items = list_parts(column)
        keys = None
        if kind.kind == "map":
            keys, items = (
                conform(items.field(0).cast(TEXT), DataType("string"), path),
                items.field(1),
            )
        return nest(kind, bounds, conform(items, kind.element, path), column.is_null(), keys)
    try:
        if given.kind == "string":
            column.validate(full=True)  # Arrow itself lets text that is not UTF-8 through.
        if kind.kind in EXACT_INTEGERS:
            return _unrounded(column, kind, path)
        if _types.is_timestamp(column.type) and column.type.unit == "ns":
            _check_microseconds(column, kind, path)
        return cast_exactly(column, kind)
    except RecordError:
        raise
    except (ValueError, pa.ArrowNotImplementedError) as error:
        raise RecordError(f"{refusal}, and a value does not fit: {error}.") from None


def _check_microseconds(times: Array, kind: DataType, path: str) -> None:
    ticks = times.view(pa.int64()).fill_null(0).to_numpy()
    if len(finer := ticks[ticks % 1000 != 0]):
        time = f"{np.datetime64(int(finer[0]), 'ns')}{'Z' if times.type.tz else ''}"
        casts = "Arrow's cast(pyarrow.string())", "cast(pyarrow.int64())"
        cut = 'pyarrow.compute.floor_temporal(column, unit="microsecond")'
        raise nanoseconds_refusal(kind, path, time, *casts, cut)


def _unrounded(numbers: Array, kind: DataType, path: str) -> Array:
    if len(changed := numbers.filter(would_round(numbers, kind))):
        fitter(kind, writing=True, path=path)(changed[0].as_py())  # It words the refusal.
        raise ValueError("it would be rounded")
    if _types.is_integer(numbers.type):
        return numbers.cast(arrow_type(kind), safe=False)
    return cast_exactly(numbers, kind)


def would_round(numbers: Array, kind: DataType) -> Numbers:
    """Which of these numbers, or texts of numbers, a float or a double does not keep."""
    if _types.is_floating(numbers.type):
        if kind.kind == "double" or numbers.type != pa.float64():
            return np.zeros(len(numbers), bool)
        singles = numbers.cast(pa.float32())
        changed = pc.and_not(pc.not_equal(singles.cast(pa.float64()), numbers), pc.is_nan(numbers))
        if changed.true_count:
            printed = singles.cast(TEXT).cast(pa.float64())
            changed = pc.and_(changed, pc.not_equal(printed, numbers))
        return mask_of(changed)
    if _types.is_integer(numbers.type):
        sizes = pc.abs(numbers.cast(pa.float64(), safe=False))
        doubtful = pc.greater_equal(sizes, float(EXACT_INTEGERS[kind.kind]))
    else:
        numbers = numbers.cast(TEXT)
        doubtful = pc.invert(pc.match_substring_regex(numbers, _FEW_DIGITS[kind.kind]))
    distinct = pc.unique(numbers.filter(doubtful)).to_pylist()
    lost = [one for one in distinct if not keeps(kind.kind, Decimal(one))]
    return mask_of(pc.is_in(numbers, pa.array(lost, numbers.type)))


def cast_exactly(column: Array, kind: DataType) -> Array:
    """Cast scalars. Raises ValueError where Arrow's own cast would overflow quietly."""
    target, source = arrow_type(kind), column
    if source.type != target:
        exact = (kind.kind == "decimal") != _types.is_decimal(source.type)
        widened = kind.kind == "double" and source.type in (pa.float32(), pa.int64())
        # Through text, 0.1 stays 0.1, as it does when old rows are read after a widening.
        if (exact and kind.kind not in ("int", "bigint")) or widened:
            column = column.cast(TEXT)
        column = _text_to_decimal(column, kind) if _is_decimal_text(column, kind) else column
        column = column.cast(target)
        if kind.kind in ("float", "double"):
            _check_overflow(source, column)
    if kind.kind in ("date", "timestamp", "timestamp_ntz") and column.null_count < len(column):
        ticks, limits = (pa.int32(), _DAYS) if kind.kind == "date" else (pa.int64(), _MICROSECONDS)
        span = pc.min_max(column.view(ticks)).as_py()
        if span["min"] < limits[0] or span["max"] > limits[1]:
            raise ValueError("it is outside the years 1 to 9999")
    return column


def _is_decimal_text(column: Array, kind: DataType) -> bool:
    return kind.kind == "decimal" and column.type in (pa.string(), TEXT)


def _text_to_decimal(column: Array, kind: DataType) -> Array:
    # Arrow's parser wraps around on long digits and large exponents.
    modest = pc.match_substring_regex(column, r"^[+-]?\d{1,38}(\.\d{1,38})?([eE][+-]?[0-3]?\d)?$")
    if pc.all(modest).as_py() is False:
        raise ValueError("it is not a decimal number of this size")
    column = column.cast(pa.decimal256(76, kind.scale))
    column.validate(full=True)
    return column


def _check_overflow(source: Array, numbers: Array) -> None:
    rows = np.flatnonzero(pc.is_inf(numbers).fill_null(False).to_numpy(zero_copy_only=False))
    spelled = pc.match_substring(source.take(rows).cast(TEXT), "inf", ignore_case=True)
    if pc.all(spelled).as_py() is False:
        raise ValueError("it is too large")
