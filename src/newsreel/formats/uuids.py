"""Message UUIDs: version 1, holding a producer, its clock and flags, as Gazette lays them out."""

import os
import struct
import time
from collections.abc import Sequence

OUTSIDE_TXN = 0
CONTINUE_TXN = 1
ACK_TXN = 2

NIL = bytes(16)
# A clock counts 100 ns steps since 1582, shifted left by four bits.
TICK = 160
CLOCKS_PER_SECOND = 1_000_000 * TICK
_UNIX_EPOCH = 122192928000000000
_MULTICAST = 1 << 40
_LAYOUT = struct.Struct(">IHHQ")
_NO_HIGH_FLAGS = bytes(byte for byte in range(256) if not byte & 3)
_LOW_NIBBLE = bytes(byte & 0xF for byte in range(256))
_COUNTER = bytes(byte >> 2 & 0xF for byte in range(256))
_IS_VERSION_1 = bytes(0xFF if byte >> 4 == 1 else 0 for byte in range(256))


def build(producer: int, clock: int, flags: int) -> bytes:
    tail = (0x8000 | (clock & 0xF) << 10 | flags) << 48 | producer
    return _LAYOUT.pack(clock >> 4 & 0xFFFFFFFF, clock >> 36 & 0xFFFF, 0x1000 | clock >> 52, tail)


def parse(uuid: bytes) -> tuple[int, int, int]:
    """Producer, clock and flags. Other versions of UUID have no clock, so they give zeros."""
    low, middle, high, tail = _LAYOUT.unpack(uuid)
    if high >> 12 != 1:
        return 0, 0, 0
    clock = (high & 0xFFF) << 52 | middle << 36 | low << 4 | tail >> 58 & 0xF
    return tail & 0xFFFFFFFFFFFF, clock, tail >> 48 & 0x3FF


def parse_all(uuids: bytes) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """`parse` for UUIDs laid end to end, in a tenth of the time and without numpy.

    Each field is gathered by strided copies, and all are shifted at once as one huge integer.
    """
    count = len(uuids) // 16
    if uuids[8::16].translate(None, _NO_HIGH_FLAGS):
        producers, clocks, flags = zip(
            *(parse(uuids[at : at + 16]) for at in range(0, len(uuids), 16)), strict=True
        )
        return producers, clocks, flags
    ids, times, counters, timed = (bytearray(8 * count) for _ in range(4))
    for place, source in enumerate(range(15, 9, -1)):
        ids[place::8] = uuids[source::16]
    for place, source in enumerate((3, 2, 1, 0, 5, 4, 7)):
        times[place::8] = uuids[source::16]
    times[7::8] = uuids[6::16].translate(_LOW_NIBBLE)
    counters[::8] = uuids[8::16].translate(_COUNTER)
    packed = int.from_bytes(times, "little") << 4 | int.from_bytes(counters, "little")
    if 0 in (versions := uuids[6::16].translate(_IS_VERSION_1)):
        for place in range(8):
            timed[place::8] = versions
        packed &= int.from_bytes(timed, "little")
    words = struct.Struct(f"<{count}Q")
    return words.unpack(ids), words.unpack(packed.to_bytes(8 * count, "little")), uuids[9::16]


def is_acknowledgement(uuid: bytes | None) -> bool:
    if uuid is None:
        return False
    _, clock, flags = parse(uuid)
    return flags == ACK_TXN and clock != 0


def is_stamp(uuid: bytes) -> bool:
    """Whether a producer made this, for framings where data could lie in the UUID's place."""
    if len(uuid) != 16:
        return False
    producer, clock, flags = parse(uuid)
    return uuid == NIL or bool(clock and flags <= ACK_TXN and producer & _MULTICAST)


def to_text(uuid: bytes) -> str:
    digits = uuid.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def from_text(text: object) -> bytes:
    """Raises ValueError for anything but the usual 36 characters."""
    if isinstance(text, str) and len(text) == 36 and text[8:24:5] == "----":
        uuid = bytes.fromhex(text.replace("-", ""))
        if len(uuid) == 16:
            return uuid
    raise ValueError(f"{text!r:.60} is not a UUID")


def from_texts(texts: list[str]) -> bytes:
    """Many UUIDs at once, 16 bytes each. Raises ValueError or TypeError like `from_text`."""
    joined = " ".join(texts)
    found = bytes.fromhex(joined.replace("-", ""))
    dashes = joined[8::37] + joined[13::37] + joined[18::37] + joined[23::37]
    count = len(texts)
    if dashes != "----" * count or joined[36::37] != " " * (count - 1) or len(found) != 16 * count:
        raise ValueError("not a UUID")
    return found


def clock_at(unix_ns: int) -> int:
    return (unix_ns // 100 + _UNIX_EPOCH) << 4


class Producer:
    """One writer's identity and clock. The clock only rises, whatever the wall clock does."""

    def __init__(self, id: int | None = None, clock: int = 0) -> None:
        self.id = int.from_bytes(os.urandom(6)) | _MULTICAST if id is None else id
        self.clock = clock

    def reserve(self, count: int) -> int:
        """Take `count` clocks, a TICK apart, and return the first."""
        first = max(self.clock, clock_at(time.time_ns())) + TICK
        self.clock = first + (count - 1) * TICK
        return first

    def next(self, flags: int) -> bytes:
        return build(self.id, self.reserve(1), flags)
