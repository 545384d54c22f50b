"""A whole table as one CSV file with a header, quoted so that ingest reads it back unchanged."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import TEXT, Array, concat
from newsreel.formats.arrow.codec import encode_frames, join_frames
from newsreel.formats.arrow.text import to_text
from newsreel.formats.json.rows import JsonFraming
from newsreel.model.schema import DataType

MISSING_MARKERS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N", "-", "?")
TOTAL = r"(?i:(grand |sub)?(totals?|sum|summe|gesamt|totaal|totale|totalt):?)"
# Text that could pass for a number, a date, a null or a total, or that holds a separator.
_NEEDS_QUOTES = (
    r'^$|^[^\pL_]|[\s\pZ\pC]$|[",;|\t\r\n\x00]|^[A-Za-z]{3,9}\.? \d\d? \d{4}'
    rf"|^(?:(?i:na|n/a|null|none|nan|inf|infinity|true|false)|{TOTAL}|PAR1)$"
)
_NEVER_QUOTED = ("boolean", "int", "bigint", "float", "double", "decimal", "date", "timestamp")
# The header waits for this much of the rows, since they decide how it is quoted.
_LOOK_AHEAD_BYTES = 16 << 20


def needs_quotes(texts: Array) -> Array:
    return pc.match_substring_regex(texts, _NEEDS_QUOTES)


def spelled(column: Array, kind: DataType) -> Array:
    """A column as text, in which nulls stay null and nested values are JSON."""
    if not (kind.element or kind.fields):
        return to_text(column, kind).cast(TEXT)
    lines = encode_frames(JsonFraming({"v": str(kind)}), pa.record_batch({"v": column}))
    values = pc.binary_slice(lines, len('{"v":'), -len("}\n")).cast(TEXT)
    return pc.if_else(column.is_valid(), values, None)


def csv_document(
    names: Sequence[str], kinds: Sequence[DataType], batches: Iterable[list[Array]]
) -> Iterator[bytes]:
    """RFC 4180 of batches of `spelled` columns. A null is nothing at all; empty text is `""`."""
    batches, held, size = iter(batches), [], 0
    while size < _LOOK_AHEAD_BYTES and (batch := next(batches, None)) is not None:
        held.append(batch)
        size += sum(column.nbytes for column in batch)
    is_text = [kind.kind.removesuffix("_ntz") not in _NEVER_QUOTED for kind in kinds]
    # A spreadsheet would write these two things alike, but would leave the names bare.
    has_null_row = any(pc.coalesce(*batch).null_count for batch in held)
    header = []
    for place, name in enumerate(names):
        column = pa.chunked_array([batch[place] for batch in held], TEXT)
        is_unclear = is_text[place] and _may_be_numbers_with_commas(column, size)
        # A lone column's later null is a blank line, which under a bare name may be padding.
        if len(names) == 1 and size >= _LOOK_AHEAD_BYTES:
            is_unclear = (
                is_unclear or not is_text[place] or not pc.all(needs_quotes(column)).as_py()
            )
        cell = pa.array([name], TEXT)
        header.append(_quoted(cell) if has_null_row or is_unclear else _cells(cell))
    yield _lines(header)
    # A row of the names, quoted as they are, would pass for a repeated header.
    bare = pa.array(
        [name for name, cell in zip(names, header, strict=True) if cell[0].as_py() == name], TEXT
    )
    for batch in itertools.chain(held, batches):
        pairs = zip(batch, is_text, strict=True)
        yield _lines([_cells(column, bare) if quotable else column for column, quotable in pairs])


def _may_be_numbers_with_commas(texts: Array, size_seen: int) -> bool:
    """Or dates. A value with a comma is quoted whatever it is, so its quotes tell nothing."""
    if texts.null_count == len(texts):
        return size_seen >= _LOOK_AHEAD_BYTES
    return bool(pc.all(pc.match_substring_regex(texts, r"^[^\[{]*,\s*\d")).as_py())


def _quoted(texts: Array) -> Array:
    return concat('"', pc.replace_substring(texts, '"', '""'), '"')


def _cells(texts: Array, bare_names: Array | None = None) -> Array:
    is_quoted = needs_quotes(texts)
    if bare_names is not None:
        is_quoted = pc.or_(is_quoted, pc.is_in(texts, bare_names))
    return pc.if_else(is_quoted, _quoted(texts), texts)


def _lines(cells: list[Array]) -> bytes:
    rows = pc.binary_join_element_wise(*cells, pa.scalar(",", TEXT), null_handling="replace")
    return join_frames(concat(rows, "\n").cast(pa.large_binary()))
