"""Works out the encoding of a text file, and turns it into UTF-8."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from newsreel.ingest.read.content import Content, pieces, read_range, scratch_file, write_scratch
from newsreel.ingest.report import FileReport, Guess, refusal

# UTF-32's marks come first, since one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# What text in other scripts, or in Mac or Central European code pages, looks like as Windows-1252.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f]{4}|[\ufffdƒ†‡ˆ‰‹›˜¤¦¨¬¯¸]|[A-Za-z][¡-©«¶»¼-¿±³¹×÷‚„Ÿ][a-zà-ÿ]|[a-z][ŠŽŒ]"  # noqa: RUF001
)
_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
_UNDECODABLE = re.compile("[\udc80-\udcff]")
UNDECODABLE_REASON = (
    "these bytes are not text in the file's encoding. Name the right one with --encoding."
)

# Bytes that cannot be decoded become a byte that is never UTF-8, so their row can be found.
_KEEP_AS_INVALID = "newsreel-keep-as-invalid"
codecs.register_error(_KEEP_AS_INVALID, lambda error: ("\udcff", getattr(error, "end", 0)))


def undecodable_at(text: str) -> int | None:
    """Where text decoded with `surrogateescape` first holds a byte that was not UTF-8."""
    match = None if text.isascii() else _UNDECODABLE.search(text)
    return match.start() if match else None


@contextlib.contextmanager
def as_utf8(content: Content, encoding: str | None, report: FileReport) -> Iterator[Content]:
    """The same text in UTF-8, with no byte-order mark."""
    start = read_range(content.file, 0, 4096)
    if encoding is None:
        encoding = _guess(content, start)
        report.guesses.append(Guess(f"encoding {encoding}", "--encoding"))
    if codecs.lookup(encoding).name == "utf-8" and not start.startswith(codecs.BOM_UTF8):
        yield content
        return
    with scratch_file() as copy:
        try:
            for index, text in enumerate(_decoded(content.file, encoding, _KEEP_AS_INVALID)):
                text = text if index else text.removeprefix("\ufeff")
                write_scratch(copy, text.encode(errors="surrogateescape"))
        except UnicodeError as error:
            raise refusal(content.name, f"it is not {encoding}: {error}.") from None
        yield replace(content, file=copy)


def place_of(file: IO[bytes], offset: int) -> tuple[int, int]:
    """The line and column of a byte of a UTF-8 file, counted from 1."""
    line, column = 1, 1
    for piece in pieces(file, end=offset):
        line += piece.count(b"\n")
        _, newline, last = piece.rpartition(b"\n")
        column = (1 if newline else column) + len(last.decode(errors="ignore"))
    return line, column


def _decoded(file: IO[bytes], encoding: str, errors: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    for piece in pieces(file):
        yield decoder.decode(piece)
    yield decoder.decode(b"", final=True)


def _guess(content: Content, start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for zeros, others, encoding in ((1, 0, "utf-16-le"), (0, 1, "utf-16-be")):
        if start[zeros::2].count(0) > max(len(start) // 6, 4 * start[others::2].count(0)):
            return encoding
    invalid_at = _first_byte_of_other_encoding(content.file)
    if invalid_at is None:
        return "utf-8"
    if not any(_NOT_WESTERN.search(text) for text in _decoded(content.file, "cp1252", "replace")):
        return "windows-1252"
    raise refusal(
        content.name,
        "the text is not UTF-8, and does not read as Western European (windows-1252). Name its "
        "encoding with --encoding, such as windows-1250, windows-1251, shift_jis, gbk or euc-kr.",
        *place_of(content.file, invalid_at),
    )


def _first_byte_of_other_encoding(file: IO[bytes]) -> int | None:
    """None for UTF-8, even if it is damaged here and there: that is a fault of single rows."""
    valid = invalid = offset = 0
    first = None
    for text in _decoded(file, "utf-8", "surrogateescape"):
        at = undecodable_at(text)
        if at is not None:
            invalid += _UNDECODABLE.subn("", text)[1]
            first = offset + len(text[:at].encode()) if first is None else first
        if not text.isascii() and valid < 10_000:
            valid += _BEYOND_ASCII.subn("", text)[1]
        offset += len(text.encode(errors="surrogateescape"))
    # Other multi-byte encodings are valid UTF-8 now and then, by chance.
    return first if invalid > valid else None
