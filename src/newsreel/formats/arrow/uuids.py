"""UUIDs in bulk, as matrices of 16 bytes a row."""

import binascii

import numpy as np

from newsreel.formats.arrow.buffers import TEXT, Array, Numbers, from_matrix, offsets_and_bytes
from newsreel.formats.uuids import TICK, Producer

_LAYOUT = np.dtype([("low", ">u4"), ("middle", ">u2"), ("high", ">u2"), ("tail", ">u8")])
_DASHES = [8, 13, 18, 23]
_DIGITS = [position for position in range(36) if position not in _DASHES]


def next_uuids(producer: Producer, count: int, flags: int) -> Numbers:
    clocks = np.uint64(producer.reserve(count)) + np.arange(count, dtype=np.uint64) * TICK
    uuids = np.empty(count, _LAYOUT)
    uuids["low"] = clocks >> 4 & 0xFFFFFFFF
    uuids["middle"] = clocks >> 36 & 0xFFFF
    uuids["high"] = clocks >> 52 | 0x1000
    uuids["tail"] = ((clocks & 0xF) << 10 | 0x8000 | flags) << 48 | producer.id
    return uuids.view(np.uint8).reshape(count, 16)


def parse_uuids(uuids: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """Producers, clocks and flags. Unknown flags read as OUTSIDE_TXN, as sequencing treats them."""
    fields = np.ascontiguousarray(uuids).view(_LAYOUT).ravel()
    low, middle, high, tail = (
        fields[name].astype(np.uint64) for name in ("low", "middle", "high", "tail")
    )
    timed = high >> 12 == 1
    clocks = ((high & 0xFFF) << 52 | middle << 36 | low << 4 | tail >> 58 & 0xF) * timed
    flags = tail >> 48 & 0x3FF
    flags = (flags * ((flags <= 2) & (clocks != 0))).astype(np.uint8)
    return (tail & 0xFFFFFFFFFFFF) * timed, clocks, flags


def are_stamps(uuids: Numbers) -> Numbers:
    """`is_stamp` for each row, leaving out the nil UUID."""
    known_flags = (uuids[:, 8] & 3 == 0) & (uuids[:, 9] <= 2)
    stamps: Numbers = (uuids[:, 6] >> 4 == 1) & known_flags & (uuids[:, 10] & 1 == 1)
    return stamps


def uuids_to_text(uuids: Numbers) -> Array:
    text = np.full((len(uuids), 36), ord("-"), np.uint8)
    text[:, _DIGITS] = np.frombuffer(binascii.hexlify(uuids.tobytes()), np.uint8).reshape(-1, 32)
    return from_matrix(text, TEXT)


def uuids_from_text(texts: Array) -> Numbers:
    """Null gives the nil UUID. Raises ValueError for text that is no UUID."""
    uuids = np.zeros((len(texts), 16), np.uint8)
    bounds, data = offsets_and_bytes(texts.drop_null().cast(TEXT))
    if (np.diff(bounds) != 36).any() or (data.reshape(-1, 36)[:, _DASHES] != ord("-")).any():
        raise ValueError("not a UUID")
    raw = binascii.unhexlify(data.tobytes().replace(b"-", b""))
    present = texts.is_valid().to_numpy(zero_copy_only=False)
    uuids[present] = np.frombuffer(raw, np.uint8).reshape(len(bounds) - 1, 16)
    return uuids
