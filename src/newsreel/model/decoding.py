"""Bytes as text: UTF-8, or what a byte-order mark says. No encoding is ever guessed."""

import codecs

from newsreel.model.errors import InvalidInputError

# UTF-32's marks come first, since one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def marked_encoding(start: bytes) -> str | None:
    """The codec that reads text which starts so, and drops its mark."""
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)


def decode_text(data: bytes, source: str, error: type[Exception] = InvalidInputError) -> str:
    """For what people type. That has no NUL, which UTF-16 with no mark is full of."""
    encoding = marked_encoding(data) or "utf-8"
    try:
        text, fault, _ = data.decode(encoding).partition("\0")
    except UnicodeDecodeError as cause:
        text, fault = cause.object[: cause.start].decode(encoding), cause.reason
    if fault:
        line = text.count("\n") + 1
        raise error(f"{source}:{line}: this is not UTF-8 text. Save it as UTF-8.")
    return text
