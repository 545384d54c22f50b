"""Where frames end and which UUIDs they have, exactly as readers find, but with no decoding."""

import contextlib
import io
import operator
import re
from itertools import pairwise, repeat
from typing import NamedTuple

from newsreel.formats import uuids
from newsreel.formats.framing import AVRO, CSV, JSON_LINES, NOTHING, PARSE_ERRORS, PROTOBUF, Framing
from newsreel.formats.json.values import dumps
from newsreel.model.errors import NewerFormatError

_SIMPLE_KEY = re.compile(r"\w+", re.ASCII)
# With one of these, a line could spell a simple key in another way.
_ESCAPED_ASCII = re.compile(rb"\\u00[3-7]")
_BLANK_CSV = {mark + end for mark in (b"", b"\xef\xbb\xbf") for end in (b"\n", b"\r\n")}
_NINTH_BYTE = operator.itemgetter(slice(8, 9))


class Skimmed(NamedTuple):
    """The whole frames at the start of some bytes. `blanks` of them hold no record.

    `uuids` has 16 bytes a frame, or is empty if no frame has one.
    """

    sizes: list[int]
    uuids: bytes
    blanks: int


def skim(framing: Framing, data: bytes) -> Skimmed:
    if framing.content_type == JSON_LINES:
        lines = _lines(data)
        found = _json_uuids(framing, data, lines)
        return Skimmed(list(map(len, lines)), found, sum(map(bytes.isspace, lines)))
    if framing.content_type not in (CSV, PROTOBUF, AVRO):
        sizes, values, found, *_ = framing._decode_all(data)
        return Skimmed(sizes, found, sum(value is NOTHING for value in values))
    is_csv = framing.content_type == CSV
    if is_csv and b'"' not in data:
        frames = _lines(data)
    else:
        frames = [data[begin:end] for begin, end in pairwise([0, *framing.split(data)])]
    sizes = list(map(len, frames))
    may_be_blank = is_csv and min(sizes, default=0) <= 5
    blanks = sum(map(_BLANK_CSV.__contains__, frames)) if may_be_blank else 0
    if is_csv and b"-" not in map(_NINTH_BYTE, frames):
        return Skimmed(sizes, b"", blanks)
    return Skimmed(sizes, _joined(list(map(framing.uuid_of, frames))), blanks)


def _lines(data: bytes) -> list[bytes]:
    lines = io.BytesIO(data).readlines()
    if lines and not lines[-1].endswith(b"\n"):
        lines.pop()
    return lines


def _json_uuids(framing: Framing, data: bytes, lines: list[bytes]) -> bytes:
    key = dumps(framing.uuid_key)
    may_be_escaped = b"\\" in data and (
        not _SIMPLE_KEY.fullmatch(framing.uuid_key) or _ESCAPED_ASCII.search(data)
    )
    if may_be_escaped:
        return _joined([_json_uuid(framing, line) if b'"' in line else None for line in lines])
    if data.rfind(key) < 0:
        return b""
    opening = b'{%s:"' % key
    stamped = list(map(bytes.startswith, lines, repeat(opening)))
    if data.count(key, 0, sum(map(len, lines))) == sum(stamped):
        quoted = operator.itemgetter(slice(len(opening), len(opening) + 37))
        if all(stamped):
            texts = b"".join(map(quoted, lines))
        else:
            nil = b'%s"' % uuids.to_text(uuids.NIL).encode()
            pairs = zip(lines, stamped, strict=True)
            texts = b"".join([quoted(line) if has else nil for line, has in pairs])
        with contextlib.suppress(ValueError):
            if len(found := texts.decode().split('"')[:-1]) == len(lines):
                return uuids.from_texts(found) if found else b""
    return _joined([_json_uuid(framing, line) if key in line else None for line in lines])


def _json_uuid(framing: Framing, line: bytes) -> bytes | None:
    try:
        return framing.decode(line)[1]
    except (*PARSE_ERRORS, NewerFormatError):
        return framing.uuid_of(line)


def _joined(found: list[bytes | None]) -> bytes:
    return b"".join([uuid or uuids.NIL for uuid in found]) if any(found) else b""
