"""A transaction's frames for one journal, made quickly from many small values."""

import binascii
import functools
import struct
from collections.abc import Callable
from typing import Any

from newsreel.formats import uuids
from newsreel.formats.enclosing import Encloser
from newsreel.formats.evolved import EvolvedFraming
from newsreel.formats.framing import MAX_RECORD_BYTES, Framing, record_too_large
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.json.values import (
    CAPITAL_T,
    dumps,
    encode_finite,
    has_number_as_key,
    shifts_a_time,
)
from newsreel.model.table import ENVELOPE_KEY

_SMALL_L, _NEWLINE = b"l\n"
_STEP = uuids.TICK >> 4
# Room for the UUID that a draft is yet to get.
_MAX_DRAFT_BYTES = MAX_RECORD_BYTES - 1024


class Drafts:
    """`add` encodes at once, so that a misfit raises there and later changes to it are harmless.

    Between an `add` and the next `take`, nothing else of the producer may go to this journal.
    """

    def __init__(self, framing: Framing, producer: uuids.Producer) -> None:
        self.framing = framing
        self._producer = producer
        self._encloser = Encloser(framing)
        self._drafts: list[bytes] = []

    def add(self, value: Any) -> int:
        """Returns about how many bytes it takes."""
        return self._keep(self.framing.encode(value, self._producer.next(uuids.CONTINUE_TXN)))

    def enclose(self, key: Any, headers: Any) -> int:
        """Give the last draft its envelope, or else take it back. Returns how much it grew."""
        draft = self._drafts.pop()
        return self._keep(self._encloser.enclose(draft, key, headers)) - len(draft)

    def take(self) -> bytes:
        drafts, self._drafts = self._drafts, []
        return self._frames(drafts) if drafts else b""

    def _keep(self, draft: bytes) -> int:
        if len(draft) > _MAX_DRAFT_BYTES:
            raise record_too_large(len(draft))
        self._drafts.append(draft)
        return len(draft)

    def _frames(self, drafts: list[bytes]) -> bytes:
        return b"".join(drafts)


class _JsonDrafts(Drafts):
    """Keeps bare objects, and gives all of them their UUIDs with no loop in Python."""

    def __init__(
        self, framing: Framing, producer: uuids.Producer, encode_object: Callable[[Any], bytes]
    ) -> None:
        super().__init__(framing, producer)
        self._encode_object = encode_object
        self._key = framing.uuid_key
        self._opening = b'\n{%s:"' % dumps(self._key)
        self._is_plain = not framing.schema

    def add(self, value: Any) -> int:
        is_plain = self._is_plain and value.__class__ is dict
        if is_plain and self._key not in value and ENVELOPE_KEY not in value:
            try:
                line = encode_finite(value)
            except Exception:
                pass  # The framing words the refusal.
            else:
                size = len(line)
                # The framing's own encoder may spell these otherwise. Looking for one byte costs
                # a tenth of looking for a word, and `rpartition` half of `find`.
                if not (
                    (_SMALL_L in line and line.rpartition(b"null")[1])
                    or _NEWLINE in line
                    or (CAPITAL_T in line and shifts_a_time(value, line))
                    or has_number_as_key(line)
                    or size > _MAX_DRAFT_BYTES
                ):
                    self._drafts.append(line)
                    return size
        return self._keep(self._encode_object(value))

    def _frames(self, drafts: list[bytes]) -> bytes:
        clock, done = self._producer.reserve(len(drafts)), 0
        parts = [self._opening] * (4 * len(drafts))
        parts[3::4] = drafts
        while done < len(drafts):
            # Only a UUID's first eight digits differ, until they wrap.
            lows = range(clock >> 4 & 0xFFFFFFFF, 1 << 32, _STEP)[: len(drafts) - done]
            rest = uuids.to_text(uuids.build(self._producer.id, clock, uuids.CONTINUE_TXN))[8:]
            first, stop = 4 * done, 4 * (done + len(lows))
            digits = binascii.hexlify(struct.pack(f">{len(lows)}I", *lows), b" ", 4)
            parts[first + 1 : stop : 4] = digits.split()
            parts[first + 2 : stop : 4] = [b'%s",\0' % rest.encode()] * len(lows)
            done, clock = done + len(lows), clock + len(lows) * uuids.TICK
        parts[0] = parts[0].lstrip()
        frames = b"".join([*parts, b"\n"])
        # JSON never holds a raw NUL, so that marks each draft's own opening brace.
        if b"{}" in drafts:
            frames = frames.replace(b",\0{}", b"}")
        return frames.replace(b"\0{", b"")


def drafts_for(framing: Framing, producer: uuids.Producer) -> Drafts:
    if type(framing) is JsonFraming:
        return _JsonDrafts(framing, producer, framing.encode_object)
    if isinstance(framing, EvolvedFraming) and type(writer := framing.writer) is JsonFraming:
        encode_object = functools.partial(framing.encode_with, writer.encode_object)
        return _JsonDrafts(framing, producer, encode_object)
    return Drafts(framing, producer)
