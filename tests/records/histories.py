"""Seeded journals with every kind of frame, and what a plain reading of them commits."""

import json

from newsreel.formats import uuids
from newsreel.formats.framing import NOTHING
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN, OUTSIDE_TXN
from tests.records.test_sequencer import NOW, naive

_MULTICAST = 1 << 40


def random_frames(framing, chance, count, pad=0):
    """Plain rows, transactions, duplicates, ACKs of a part, blank lines and bad records."""
    clocks, frames = {}, []
    is_json = framing.content_type == "application/x-ndjson"
    has_lines = is_json or framing.content_type == "text/csv"
    for place in range(count):
        row, kind = {"id": place, "text": "x" * chance.randint(0, pad)}, chance.random()
        if kind < 0.3:
            frames.append(framing.encode(row))
        elif kind < 0.36 and has_lines:
            odd = [b"\n", b"\r\n", b"no, such, row\n"]
            if is_json:
                odd += [b" \t\n", b'{"text":"\\"_uuid\\""}\n', b'{"_uuid":"none"}\n', b"[1]\n"]
            frames.append(chance.choice(odd))
        else:
            producer = _MULTICAST + chance.randrange(4)
            step = chance.choice((1, 1, 1, 1, 2, 0, -1, -3))
            clock = clocks[producer] = clocks.get(producer, NOW) + step * uuids.TICK
            flag = chance.choice((CONTINUE_TXN,) * 6 + (ACK_TXN, ACK_TXN, OUTSIDE_TXN))
            uuid = uuids.build(producer, clock, flag)
            frame = framing.acknowledgement(uuid) if flag == ACK_TXN else framing.encode(row, uuid)
            frames.append(_respelled(frame, chance) if is_json else frame)
    return frames


def _respelled(frame, chance):
    """As other writers would have it."""
    way = chance.random()
    if way < 0.05:
        return json.dumps(dict(reversed(json.loads(frame).items()))).encode() + b"\n"
    if way < 0.07:
        return frame.replace(b"_uuid", b"\\u005fuuid")
    return frame[:-2] + b",\n" if way < 0.09 else frame


def committed_after_each(framing, frames):
    """How many records are committed before the first frame, and after each."""
    messages, totals = [], [0]
    for frame in frames:
        try:
            value, uuid = framing.decode(frame)
        except ValueError:
            value, uuid = None, framing.uuid_of(frame)
        if value is not NOTHING:
            messages.append(uuids.parse(uuid or uuids.NIL))
        totals.append(len(naive(messages)))
    return totals
