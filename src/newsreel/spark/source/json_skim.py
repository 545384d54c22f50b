"""Where JSON lines end and which UUIDs they have, without parsing them. A plan needs no more."""

import dataclasses
import re

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from newsreel.formats.arrow.buffers import TEXT, Numbers, from_matrix
from newsreel.formats.arrow.codec import Rows, decode_batch
from newsreel.formats.arrow.uuids import parse_uuids, uuids_from_text
from newsreel.formats.framing import JSON_LINES, Framing

_UUID_LENGTH = 36
_SIMPLE_KEY = re.compile(r"\w+", re.ASCII)
# With one of these, a line could spell the key in another way.
_ESCAPED_ASCII = re.compile(rb"\\u00[2-7]")


def skim(framing: Framing, data: bytes, *, journal: str, offset: int) -> Rows:
    """As `decode_batch` of no columns that is not final, but only the first row may show as bad.

    The `batch` is of no use.
    """

    def decoded(part: bytes) -> Rows:
        return decode_batch(framing, part, journal=journal, offset=offset, columns=(), final=False)

    end = data.rfind(b"\n") + 1
    if framing.content_type != JSON_LINES or not end:
        return decoded(data)
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
    begins = np.concatenate(([0], ends[:-1]))
    try:
        producers, clocks, flags = parse_uuids(_uuids(framing.uuid_key, data, begins, ends))
    except ValueError:
        return decoded(data)
    return dataclasses.replace(
        decoded(data[: ends[0]]),
        offsets=offset + begins,
        producers=producers,
        clocks=clocks,
        flags=flags,
        end=offset + end,
        ends=offset + ends,
    )


def _uuids(key: str, data: bytes, begins: Numbers, ends: Numbers) -> Numbers:
    """Raises ValueError unless each line has its UUID where our writers put it, or surely none."""
    content = np.frombuffer(data, np.uint8)
    if not _SIMPLE_KEY.fullmatch(key) or (b"\\" in data and _ESCAPED_ASCII.search(data)):
        raise ValueError("the key may be escaped")
    if (content[begins] != ord("{")).any():
        raise ValueError("not an object")
    uuids = np.zeros((len(begins), 16), np.uint8)
    if mentions := data.count(key.encode(), 0, ends[-1]):
        opening = np.frombuffer(b'{"%s":"' % key.encode(), np.uint8)
        width = len(opening) + _UUID_LENGTH + 1
        lines = np.flatnonzero(ends - begins > width)
        heads = sliding_window_view(content, width)[begins[lines]]
        stamped = (heads[:, : len(opening)] == opening).all(axis=1) & (heads[:, -1] == ord('"'))
        if stamped.sum() != mentions:
            raise ValueError("the key is elsewhere too")
        texts = from_matrix(heads[stamped, len(opening) : -1], TEXT)
        uuids[lines[stamped]] = uuids_from_text(texts)
    return uuids
