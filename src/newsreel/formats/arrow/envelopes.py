"""Envelopes for a column of frames."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import BYTES, TEXT, Array
from newsreel.formats.envelope import from_json, to_json
from newsreel.formats.framing import Framing

_TEXT = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u00[0-9a-f]{2})*"'
_BYTES = r'\{"bytes":"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"\}'
_KEY = rf',"key":(?:{_TEXT}|0|-?[1-9][0-9]{{0,18}}|{_BYTES})'
_HEADER = rf"\[{_TEXT},(?:{_TEXT}|{_BYTES}|null)\]"
_HEADERS = rf',"headers":\[{_HEADER}(?:,{_HEADER})*\]'
# Matches the usual envelopes as our writers spell them, and nothing that is not one.
USUAL_ENVELOPE = rf'\{{"v":1(?:{_KEY}(?:{_HEADERS})?|{_HEADERS})\}}'


def sealed_keys(framing: Framing, keys: Array) -> Array:
    """Each key as `Framing._enclose` takes it. Nulls stay null."""
    if pa.types.is_dictionary(keys.type):
        keys = keys.dictionary_decode()
    choices = None
    if not (pa.types.is_nested(keys.type) or pa.types.is_null(keys.type)):
        encoded = pc.dictionary_encode(keys)
        keys, choices = encoded.dictionary, encoded.indices
    each = [None if key is None else framing._seal(to_json(key)) for key in keys.to_pylist()]
    return pa.array(each, BYTES) if choices is None else pa.array(each, BYTES).take(choices)


def check_envelopes(texts: Array, decode: Callable[[bytes], bytes] | None = None) -> None:
    """Raises unless a reader of rows would take each that is not null for an envelope."""
    texts = texts.drop_null()
    texts.cast(TEXT)  # Raises unless it is UTF-8.
    if decode is None:
        texts = texts.filter(pc.invert(pc.match_substring_regex(texts, f"^{USUAL_ENVELOPE}$")))
    for text in pc.unique(texts).to_pylist():
        from_json(decode(text) if decode else text)
