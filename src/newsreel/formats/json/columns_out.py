"""Arrow columns to JSON lines, a column at a time."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import (
    BYTES,
    TEXT,
    Array,
    Numbers,
    concat,
    from_offsets,
    join_lists,
    keep_where,
    list_parts,
    offsets_and_bytes,
)
from newsreel.formats.arrow.text import to_text
from newsreel.formats.arrow.uuids import uuids_to_text
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import PARSE_ERRORS, Framing
from newsreel.model.schema import DataType

_BARE = ("boolean", "int", "bigint", "decimal", "float", "double")
_OFTEN_REPEATED = ("int", "bigint", "string", "date", "timestamp", "timestamp_ntz")
_MANY_ROWS = 256
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


def write_frames(
    framing: Framing,
    row: DataType,
    columns: list[Array],
    uuids: Numbers | None,
    sealed: Array | None = None,
) -> Array:
    """Each value of a column is spelled once, with its key, and lines are copied from those."""
    members: list[tuple[str, Array, Numbers | None]] = []
    if uuids is not None:
        members.append((framing.uuid_key, concat('"', uuids_to_text(uuids), '"'), None))
    for (name, kind), column in zip(row.fields, columns, strict=True):
        values, choices = _distinct(column, kind)
        members.append((name, json_text(values, kind, name).fill_null("null"), choices))
    count, width = len(columns[0]), len(members)
    picks, pieces, first = np.empty((width, count), np.int64), [], 0
    for at, (name, texts, choices) in enumerate(members):
        closing = ["}\n"] if at == width - 1 else []
        opening: list[Any] = ["," if at else "{", f"{_quoted(name)}:"]
        if sealed is not None and at == (uuids is not None):
            opening.insert(1, concat(sealed.view(TEXT), ",").fill_null(""))
            texts, choices = texts if choices is None else texts.take(choices), None
        else:
            opening = ["".join(opening)]
        pieces.append(concat(*opening, texts, *closing))
        picks[at] = np.arange(count) if choices is None else choices
        picks[at] += first
        first += len(texts)
    _, bounds, data = pa.concat_arrays(pieces).take(picks.T.ravel()).buffers()
    return from_offsets(np.frombuffer(bounds, np.int64, count * width + 1)[::width], data)


def _distinct(column: Array, kind: DataType) -> tuple[Array, Numbers | None]:
    """Values, and which of them each row has; or the column itself."""
    if kind.kind not in _OFTEN_REPEATED or len(column) < _MANY_ROWS:
        return column, None
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def json_text(column: Array, kind: DataType, path: str) -> Array:
    """Each value as JSON. Nulls stay null."""
    if kind.kind == "struct":
        text = concat(*_object_parts(kind, column.flatten(), f"{path}."))
    elif kind.element:
        bounds, items = list_parts(column)
        values = json_text(items if kind.kind == "array" else items.field(1), kind.element, path)
        values = values.fill_null("null")
        if kind.kind == "array":
            text = concat("[", join_lists(bounds, values, ","), "]")
        else:
            entries = concat('"', _escaped(items.field(0).cast(TEXT)), '":', values)
            text = concat("{", join_lists(bounds, entries, ","), "}")
    else:
        text, quote = _scalar_text(column, kind, path)
        return concat(quote, text, quote) if quote else text
    return keep_where(column.is_valid(), text) if column.null_count else text


def _object_parts(kind: DataType, columns: list[Array], prefix: str) -> list[Any]:
    """Constants and columns in turn. Quotes go in the constants if they can, saving a pass."""
    parts: list[Any] = ["{"]
    for (name, field), column in zip(kind.fields, columns, strict=True):
        if column.null_count or field.element or field.fields:
            text, quote = json_text(column, field, prefix + name).fill_null("null"), ""
        else:
            text, quote = _scalar_text(column, field, prefix + name)
        parts[-1] += f"{_quoted(name)}:{quote}"
        parts += [text, quote + ","]
    parts[-1] = parts[-1][:-1] + "}"
    return parts


def _scalar_text(column: Array, kind: DataType, path: str) -> tuple[Array, str]:
    """The text, and the quote that it still needs on both sides."""
    text = to_text(column, kind)
    if kind.kind == "json":
        return checked_json(text, path), ""
    if kind.kind in ("float", "double") and pc.all(finite := pc.is_finite(column)).as_py() is False:
        return pc.if_else(finite, text, concat('"', text, '"')), ""
    if kind.kind in _BARE:
        return text, ""
    return _escaped(text) if kind.kind == "string" else text, '"'


def checked_json(text: Array, path: str) -> Array:
    """The same texts on one line each. One that is not JSON could pose as other columns."""
    try:
        list(map(_check_json, text.drop_null().view(BYTES).to_pylist()))
    except PARSE_ERRORS as error:
        raise RecordError(f"column {path!r} takes JSON text: {error}.") from None
    text = pc.replace_substring(pc.replace_substring(text, "\n", " "), "\r", " ")
    return pc.ascii_trim_whitespace(text)


def needs_escape(data: Numbers) -> Numbers:
    """Which bytes a JSON string cannot hold as they are."""
    special: Numbers = (data < ord(" ")) | (data == ord('"')) | (data == ord("\\"))
    return special


def _escaped(text: Array) -> Array:
    data = offsets_and_bytes(text)[1]
    special = np.unique(data[needs_escape(data)])
    # The backslash sorts last and must go first, or it would double the other escapes.
    for character in map(chr, special[::-1].tolist()):
        text = pc.replace_substring(text, character, _quoted(character)[1:-1])
    return text


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()
