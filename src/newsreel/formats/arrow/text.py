"""Columns of scalars to and from the text that JSON lines and CSV hold."""

import base64
import binascii

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import BYTES, TEXT, Array, concat, keep_where
from newsreel.formats.arrow.types import cast_exactly
from newsreel.model.schema import DataType


def to_text(column: Array, kind: DataType) -> Array:
    """Each value as it is spelled, without quotes. Nulls stay null."""
    match kind.kind:
        case "float" | "double":
            return _float_text(column)
        case "timestamp" | "timestamp_ntz":
            return _timestamp_text(column, "Z" if kind.kind == "timestamp" else "")
        case "binary":
            values = column.fill_null(b"").to_pylist()
            spelled = pa.array(list(map(base64.b64encode, values)), BYTES).view(TEXT)
            return keep_where(column.is_valid(), spelled)
    return column.cast(TEXT)


def from_text(texts: Array, kind: DataType) -> Array:
    """The reverse of `to_text`. Raises ValueError."""
    if kind.kind != "binary":
        return cast_exactly(texts, kind)
    if pc.all(pc.match_substring_regex(texts, _BASE64)).as_py() is False:
        raise ValueError("not base64")
    values = list(map(binascii.a2b_base64, texts.fill_null("").to_pylist()))
    return keep_where(texts.is_valid(), pa.array(values, pa.binary()))


_BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"


def _float_text(column: Array) -> Array:
    text = column.cast(TEXT)
    # Without ".0", an engine that infers types would take the column for integers.
    integral = pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))
    if pc.any(integral).as_py():
        text = pc.if_else(integral, concat(text, ".0"), text)
    if not np.isfinite(column.fill_null(0).to_numpy()).all():
        text = pc.replace_substring(pc.replace_substring(text, "inf", "Infinity"), "nan", "NaN")
    return text


def _timestamp_text(column: Array, suffix: str) -> Array:
    ticks = column.view(pa.int64())
    naive = ticks.view(pa.timestamp("us"))
    if (ticks.fill_null(0).to_numpy() % 1_000_000).any():
        text = pc.replace_substring(naive.cast(TEXT), ".000000", "")
    else:
        text = naive.cast(pa.timestamp("s")).cast(TEXT)
    text = pc.binary_replace_slice(text, 10, 11, "T")
    return concat(text, suffix) if suffix else text
