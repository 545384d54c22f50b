"""Turns the columns of a block into those of the table."""

import contextlib
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import mask_of
from newsreel.formats.arrow.codec import arrow_type
from newsreel.formats.arrow.types import cast_exactly
from newsreel.formats.framing import PARSE_ERRORS
from newsreel.formats.json.columns_in import read_lines
from newsreel.formats.json.inference import JSON, MARKED
from newsreel.formats.json.repeats import repeated_key
from newsreel.formats.json.values import dumps, loads
from newsreel.formats.number_range import NUMBER_KINDS
from newsreel.formats.values import Fit, fitter
from newsreel.ingest.read.blocks import Cells, Fault, RawRows, repeat_reason
from newsreel.ingest.report import shown
from newsreel.ingest.types import nanoseconds
from newsreel.ingest.types.misfits import texts_of, why_misfit, why_rounded
from newsreel.ingest.types.rounding import from_typed, rounded, without_rounded
from newsreel.ingest.types.spellings import (
    SPELLINGS,
    Spelling,
    as_lines,
    each_or_null,
    only,
)
from newsreel.model.schema import DataType, parse_type

# The spelling of a JSON column in which only strings fit.
STRINGS = "strings"
# That of a column of text that holds JSON, in which no object may have a key twice.
DISTINCT_KEYS = "distinct keys"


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
    # Markers of missing values, as `missing` are, but not where they are in quotes.
    missing_if_bare: tuple[str, ...] = ()
    label: str | None = None
    # Whether its numbers and times may lose digits.
    rounds: bool = False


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
        given = _without_markers(given, block.quoted.get(column.source), column, kind)
        values = arrays[column.name] = _convert(given, column, kind)
        if values.null_count > given.null_count:
            lost = np.flatnonzero(mask_of(pc.and_(values.is_null(), given.is_valid())))
            for row, reason in zip(lost.tolist(), _reasons(given.take(lost), column), strict=True):
                faults.setdefault(row, Fault(column.name, reason))
    return pa.record_batch(arrays), faults


def _not_text(value: pa.Scalar, column: Column) -> str:
    text = next((word for word, marked in MARKED.items() if marked == value.as_py()), value)
    return (
        f"{shown(text)} is not a string, but the column is. Pass --type {column.name}=string to "
        f"store it as text, or --rename {column.source}=NEW to give it a column of its own."
    )


def _reasons(misfits: pa.Array, column: Column) -> Iterator[str]:
    if column.spelling == STRINGS:
        yield from (_not_text(value, column) for value in misfits)
        return
    kind = parse_type(column.type)
    are_near = [False] * len(misfits)
    if not column.rounds and kind.holds(*NUMBER_KINDS, "timestamp", "timestamp_ntz"):
        nearest = _convert(misfits, msgspec.structs.replace(column, rounds=True), kind)
        are_near = nearest.is_valid().to_pylist()
    for text, is_near in zip(texts_of(misfits), are_near, strict=True):
        if column.spelling == DISTINCT_KEYS and (key := _repeat_in(text)) is not None:
            yield repeat_reason(key)
        elif is_near:
            yield why_rounded(text, column.name, kind)
        else:
            yield why_misfit(text, kind, column.spelling, column.cells is not Cells.TYPED)


def _without_markers(
    given: pa.Array, quoted: pa.Array | None, column: Column, kind: DataType
) -> pa.Array:
    if not (column.missing or column.missing_if_bare):
        return given
    if kind.kind != "string":
        given = pc.utf8_trim_whitespace(given)
    is_missing = pc.is_in(given, pa.array(column.missing + column.missing_if_bare, pa.string()))
    if quoted is not None and column.missing_if_bare:
        is_literal = pc.is_in(given, pa.array(column.missing_if_bare, pa.string()))
        is_missing = pc.and_not(is_missing, pc.and_(is_literal, quoted))
    return only(given, pc.invert(is_missing))


def _convert(given: pa.Array, column: Column, kind: DataType) -> pa.Array:
    if column.cells is Cells.TYPED:
        return from_typed(given, kind, column.rounds)
    if column.spelling == DISTINCT_KEYS:
        is_sound = [text is None or _repeat_in(text) is None for text in given.to_pylist()]
        given = only(given, pa.array(is_sound, pa.bool_()))
        column = msgspec.structs.replace(column, spelling=None)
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
        return _read(encoded.dictionary, SPELLINGS[column.spelling], column).take(encoded.indices)
    if column.cells is Cells.TEXT and kind.kind == "binary":
        given = pa.array([text and dumps(text) for text in given.to_pylist()], pa.string())
    if column.proven:
        # This fails only for what Arrow's reader dislikes, such as a repeated key.
        with contextlib.suppress(ValueError):
            return from_json(given, kind)
    fit = fitter(kind, writing=True, path="value", rounding=column.rounds)
    given = pa.array([_fitted(text, fit) for text in given.to_pylist()], pa.string())
    return each_or_null(lambda part: from_json(part, kind), given, arrow_type(kind))


def _repeat_in(text: str) -> str | None:
    with contextlib.suppress(*PARSE_ERRORS):
        return repeated_key(text.encode())
    return None


def _unmarked(texts: pa.Array) -> pa.Array:
    if pc.match_substring(texts, "\\u00").true_count:
        for word, marked in MARKED.items():
            texts = pc.replace_substring(texts, marked, f'"{word}"')
    return texts


def _read(texts: pa.Array, spelling: Spelling, column: Column) -> pa.Array:
    kind, texts = parse_type(column.type), pc.utf8_trim_whitespace(texts)
    if spelling.kind == "number":
        return _numbers(spelling.read(texts), kind, column)
    if kind.kind == "bigint":
        texts, rest = nanoseconds.split_text(texts)
        return nanoseconds.as_count(spelling.read(texts), rest)
    return spelling.read(nanoseconds.cut_text(texts) if column.rounds else texts)


def _numbers(texts: pa.Array, kind: DataType, column: Column) -> pa.Array:
    if column.rounds and not column.proven:
        return each_or_null(lambda part: rounded(part, kind), texts, arrow_type(kind))
    if kind.kind in ("int", "bigint") and pc.match_substring(texts, ".").true_count:
        texts = pc.replace_substring_regex(texts, r"\.0+$", "")
    if not column.proven:
        texts = without_rounded(texts, kind)
    return each_or_null(lambda part: cast_exactly(part, kind), texts, arrow_type(kind))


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


def _fitted(text: str | None, fit: Fit) -> bytes | None:
    """The bulk reader skips fields that a struct lacks, so doubtful values are checked singly."""
    if text is None:
        return None
    try:
        return dumps(fit(loads(text, exact=True)))
    except PARSE_ERRORS:
        return None
