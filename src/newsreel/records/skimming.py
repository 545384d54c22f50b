"""Where frames end and which UUIDs they have, as readers find, but with no decoding."""

import contextlib
import functools
import io
import operator
import re
from itertools import accumulate, pairwise
from typing import NamedTuple

from newsreel.formats import uuids
from newsreel.formats.framing import AVRO, CSV, JSON_LINES, NOTHING, PARSE_ERRORS, PROTOBUF, Framing
from newsreel.formats.json.values import dumps
from newsreel.model.errors import NewerFormatError

_BLANK_CSV = {mark + end for mark in (b"", b"\xef\xbb\xbf") for end in (b"\n", b"\r\n")}
_NINTH_BYTE = operator.itemgetter(slice(8, 9))
_NIL_TEXT = uuids.to_text(uuids.NIL).encode()


class Skimmed(NamedTuple):
    """The whole frames at the start of some bytes, and the `rest`. `blanks` hold no record.

    `uuids` has 16 bytes a frame, or is empty if no frame has one.
    """

    frames: list[bytes]
    rest: bytes
    uuids: bytes
    blanks: int


def skim(framing: Framing, data: bytes) -> Skimmed:
    if framing.content_type == JSON_LINES:
        lines, rest = _lines(data)
        found = _json_uuids(framing, data, lines)
        return Skimmed(lines, rest, found, sum(map(bytes.isspace, lines)))
    if framing.content_type not in (CSV, PROTOBUF, AVRO):
        sizes, values, found, *_ = framing._decode_all(data)
        blanks = sum(value is NOTHING for value in values)
        return Skimmed(*_cut(data, list(accumulate(sizes))), found, blanks)
    is_csv = framing.content_type == CSV
    is_lines = is_csv and b'"' not in data
    frames, rest = _lines(data) if is_lines else _cut(data, list(framing.split(data)))
    may_be_blank = is_csv and min(map(len, frames), default=0) <= max(map(len, _BLANK_CSV))
    blanks = sum(map(_BLANK_CSV.__contains__, frames)) if may_be_blank else 0
    if is_csv and b"-" not in map(_NINTH_BYTE, frames):
        return Skimmed(frames, rest, b"", blanks)
    return Skimmed(frames, rest, _joined(list(map(framing.uuid_of, frames))), blanks)


def _lines(data: bytes) -> tuple[list[bytes], bytes]:
    lines = io.BytesIO(data).readlines()
    return lines, lines.pop() if lines and not lines[-1].endswith(b"\n") else b""


def _cut(data: bytes, ends: list[int]) -> tuple[list[bytes], bytes]:
    return [data[begin:end] for begin, end in pairwise([0, *ends])], data[ends[-1] if ends else 0 :]


def _json_uuids(framing: Framing, data: bytes, lines: list[bytes]) -> bytes:
    """A line that begins as our writers begin theirs is taken to have no second such key."""
    key = dumps(framing.uuid_key)
    escape = _escape_in(framing.uuid_key)
    may_be_escaped = b"\\" in data and escape.search(data)
    if not lines or not (may_be_escaped or data.rfind(key) >= 0):
        return b""
    opening = b'{%s:"' % key
    plain = b'%s%s"' % (opening, _NIL_TEXT)
    heads = list(map(operator.itemgetter(slice(len(plain))), lines))
    with contextlib.suppress(ValueError):
        return _from_heads(heads, plain)
    for place, line in enumerate(lines):
        if not line.startswith(opening):
            is_plain = key not in line and not (may_be_escaped and escape.search(line))
            uuid = None if is_plain else _json_uuid(framing, line)
            heads[place] = b'%s%s"' % (opening, uuids.to_text(uuid).encode()) if uuid else plain
    with contextlib.suppress(ValueError):
        return _from_heads(heads, plain)
    return _joined([_json_uuid(framing, line) for line in lines])


@functools.cache
def _escape_in(key: str) -> re.Pattern[bytes]:
    """What a line has if it spells this key in another way."""
    if not re.fullmatch(r"\w+", key, re.ASCII):
        return re.compile(rb"\\")
    return re.compile(rb"\\u00(?i:%s)" % key.encode().hex("|").encode())


def _from_heads(heads: list[bytes], model: bytes) -> bytes:
    """The UUIDs of lines that all begin as `model` does, but for its digits. Raises ValueError."""
    joined, width, count = bytearray().join(heads), len(model), len(heads)
    first_digit = width - len(_NIL_TEXT) - 1
    for place, byte in enumerate(model):
        if place < first_digit or byte != ord("0"):
            if joined[place::width] != bytes([byte]) * count:
                raise ValueError("a line begins otherwise")
            joined[place::width] = b" " * count
    if len(found := bytes.fromhex(joined.decode())) != 16 * count:
        raise ValueError("not a UUID")
    return found


def _json_uuid(framing: Framing, line: bytes) -> bytes | None:
    try:
        return framing.decode(line)[1]
    except (*PARSE_ERRORS, NewerFormatError):
        return framing.uuid_of(line)


def _joined(found: list[bytes | None]) -> bytes:
    return b"".join([uuid or uuids.NIL for uuid in found]) if any(found) else b""
