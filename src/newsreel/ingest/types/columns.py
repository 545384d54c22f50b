"""Turns the columns of a block into those of the table."""

import contextlib
import re
from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.codec import arrow_type
from newsreel.formats.arrow.types import cast_exactly, conform
from newsreel.formats.digits import EXACT_INTEGERS
from newsreel.formats.framing import PARSE_ERRORS
from newsreel.formats.json.columns_in import read_lines
from newsreel.formats.json.inference import JSON, MARKED
from newsreel.formats.json.values import dumps, loads
from newsreel.formats.number_range import NUMBER_KINDS
from newsreel.formats.values import fitter
from newsreel.ingest.read.blocks import Cells, Fault, RawRows
from newsreel.ingest.report import shown
from newsreel.ingest.types.spellings import SPELLINGS, as_lines, each_or_null, matches, only
from newsreel.model.schema import DataType, parse_type

# The spelling of a JSON column in which only strings fit.
STRINGS = "strings"
_HINTS = {
    "timestamp": ", which needs a time zone",
    "timestamp_ntz": ", which has no time zone",
}


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    """How one column of a file becomes the table's column `name`. The ledger stores these.

    `proven` means that every value of the file is known to fit. `label` is the file's name for it,
    which release 0.1.0 did not record.
    """

    source: str
    name: str
    type: str
    cells: Cells
    spelling: str | None = None
    missing: tuple[str, ...] = ()
    proven: bool = False
    label: str | None = None


def convert(block: RawRows, columns: Sequence[Column]) -> tuple[pa.RecordBatch, dict[int, Fault]]:
    """The rows in the table's types, and the faults of those that must be left out."""
    faults = dict(block.faults)
    arrays = {}
    for column in columns:
        kind = parse_type(column.type)
        given = block.columns.get(column.source)
        if given is None:
            arrays[column.name] = pa.nulls(len(block), arrow_type(kind))
            continue
        given = _without_markers(given, column, kind)
        values = arrays[column.name] = _convert(given, column, kind)
        if values.null_count > given.null_count:
            lost = pc.and_(values.is_null(), given.is_valid()).to_numpy(zero_copy_only=False)
            for row in np.flatnonzero(lost).tolist():
                is_not_text = column.spelling == STRINGS
                reason = _not_text(given[row], column) if is_not_text else _misfit(given[row], kind)
                faults.setdefault(row, Fault(column.name, reason))
    return pa.record_batch(arrays), faults


def _not_text(value: pa.Scalar, column: Column) -> str:
    text = next((word for word, marked in MARKED.items() if marked == value.as_py()), value)
    return (
        f"{shown(text)} is not a string, but the column is. Pass --type {column.name}=string to "
        f"store it as text, or --rename {column.source}=NEW to give it a column of its own."
    )


def _misfit(value: pa.Scalar, kind: DataType) -> str:
    try:
        text = value.cast(pa.string()).as_py()
    except (ValueError, pa.ArrowException):
        text = f"a value of type {value.type}"
    if kind.kind in EXACT_INTEGERS and re.fullmatch(r"\s*-?\d+\s*", text):
        return (
            f"the column's type, {kind}, would round the integer {shown(text)}. Write it with a "
            "decimal point to allow that, or use a table with a bigint or decimal column."
        )
    return (
        f"{shown(text)} does not fit the column's type, {kind}{_HINTS.get(kind.kind, '')}. "
        "Correct it, name a marker of missing values with --null, or use another table."
    )


def _without_markers(given: pa.Array, column: Column, kind: DataType) -> pa.Array:
    if not column.missing:
        return given
    if kind.kind != "string":
        given = pc.utf8_trim_whitespace(given)
    return only(given, pc.invert(pc.is_in(given, pa.array(column.missing, pa.string()))))


def _convert(given: pa.Array, column: Column, kind: DataType) -> pa.Array:
    if column.cells is Cells.TYPED:
        return each_or_null(lambda part: conform(part, kind, ""), given, arrow_type(kind))
    if column.spelling == STRINGS:
        is_number = pc.is_in(given, pa.array(MARKED.values()))
        given = only(given, pc.and_not(pc.starts_with(given, '"'), is_number))
    if column.cells is Cells.JSON:
        given = _unmarked(given)
    if column.cells is Cells.JSON and (column.spelling or kind.kind == "string"):
        given = unquoted(given)
    if kind.kind == "string":
        return given
    if column.spelling:
        encoded = given.dictionary_encode()
        return _read(encoded.dictionary, column.spelling, kind).take(encoded.indices)
    if column.cells is Cells.TEXT and kind.kind == "binary":
        given = pa.array([text and dumps(text) for text in given.to_pylist()], pa.string())
    if column.proven:
        # This fails only for what Arrow's reader dislikes, such as a repeated key.
        with contextlib.suppress(ValueError):
            return from_json(given, kind)
    given = pa.array([_fitted(text, kind) for text in given.to_pylist()], pa.string())
    return each_or_null(lambda part: from_json(part, kind), given, arrow_type(kind))


def _unmarked(texts: pa.Array) -> pa.Array:
    if pc.match_substring(texts, "\\u00").true_count:
        for word, marked in MARKED.items():
            texts = pc.replace_substring(texts, marked, f'"{word}"')
    return texts


def _read(texts: pa.Array, spelling: str, kind: DataType) -> pa.Array:
    values = SPELLINGS[spelling].read(pc.utf8_trim_whitespace(texts))
    if kind.kind not in NUMBER_KINDS:
        return values
    if kind.kind in ("int", "bigint") and pc.match_substring(values, ".").true_count:
        values = pc.replace_substring_regex(values, r"\.0+$", "")
    if kind.kind in EXACT_INTEGERS:
        values = _without_rounded_integers(values, kind)
    return each_or_null(lambda part: cast_exactly(part, kind), values, arrow_type(kind))


def _without_rounded_integers(numbers: pa.Array, kind: DataType) -> pa.Array:
    """No writer may round an integer, so those do not fit."""
    digits = len(str(EXACT_INTEGERS[kind.kind]))
    long = numbers.filter(matches(numbers, rf"^-?\d{{{digits},}}$")).to_pylist()
    rounded = [text for text in long if _fitted(re.sub("^(-?)0+(?=.)", r"\1", text), kind) is None]
    return only(numbers, pc.invert(pc.is_in(numbers, pa.array(rounded, pa.string()))))


def from_json(texts: pa.Array, kind: DataType) -> pa.Array:
    """Values from their JSON text. Raises ValueError if one is not of this type."""
    if not len(texts) or kind == JSON:
        return texts if kind == JSON else pa.array([], arrow_type(kind))
    if kind.kind in ("bigint", "double"):
        # Much faster, and fails only for such as 12.0 or "NaN".
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(arrow_type(kind))
    lines = pc.binary_join_element_wise('{"v":', texts.fill_null("null"), "}", "")
    return read_lines(as_lines(lines) + b"\n", len(texts), [("v", kind)])[0]


def unquoted(texts: pa.Array) -> pa.Array:
    """The strings among JSON texts, without their quotes and escapes. Others stay as they are."""
    is_string = pc.starts_with(texts, '"')
    if not pc.match_substring(texts, "\\").true_count:
        return pc.ascii_trim(texts, '"')
    strings = from_json(only(texts, is_string), DataType("string"))
    return pc.coalesce(strings, texts)


def _fitted(text: str | None, kind: DataType) -> bytes | None:
    """The bulk reader skips fields that a struct lacks, so doubtful values are checked singly."""
    if text is None:
        return None
    try:
        return dumps(fitter(kind, writing=True, path="value")(loads(text, exact=True)))
    except PARSE_ERRORS:
        return None
