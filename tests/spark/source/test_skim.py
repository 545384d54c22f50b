"""Skimming finds what decoding finds, or a task would not meet the runs that were planned."""

import random

from newsreel.formats.arrow.codec import decode_batch
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN, OUTSIDE_TXN
from newsreel.spark.source import json_skim
from tests.spark.support import lines, stamped

FRAMING = JsonFraming({"id": "bigint", "text": "string"})
STAMP = stamped(7, 99, CONTINUE_TXN, 1)
ODD_LINES = [
    *(b"\n", b" \n", b"{}\n", b"{\n", b"null\n", b'{"other":1}\n', b'{"text":"_uuid"}\n'),
    *(b'{"_uuid":null}\n', b'{"_uuid":""}\n', b'{"text":"\\u00e9\\n"}\n'),
    b" " + STAMP,
    b'{"id":1,' + STAMP[1:],
    STAMP.replace(b"_", b"\\u005f"),
    STAMP.replace(b":", b": "),
    STAMP.replace(b"}", b"}\r"),
    STAMP.replace(b"}", b',"_uuid":null}'),
]


def ordinary_line(chance):
    flags = chance.choice([CONTINUE_TXN, CONTINUE_TXN, ACK_TXN, OUTSIDE_TXN, None])
    if flags is None:
        return lines([chance.randrange(1000)])
    return stamped(chance.randrange(1, 4), chance.randrange(1, 1 << 60), flags, 5)


def mangled(chance, line):
    place = chance.randrange(len(line))
    change = chance.choice([b"", b"0", b"F", b"g", b"-", b'"', b"\\", b"\xff", b"\n", b"{"])
    return line[:place] + change + line[place + chance.randrange(2) :]


def findings(rows):
    fields = (rows.offsets, rows.producers, rows.clocks, rows.flags)
    return [field.tolist() for field in fields], rows.end, 0 in rows.bad


def test_it_equals_decoding():
    chance = random.Random(0)
    for _ in range(400):
        block = [ordinary_line(chance) for _ in range(chance.randrange(4))]
        odd = chance.choice([b"", chance.choice(ODD_LINES), mangled(chance, ordinary_line(chance))])
        block.insert(chance.randint(0, len(block)), odd)
        data = b"".join(block) + STAMP[: chance.choice([0, chance.randrange(len(STAMP))])]
        decoded = decode_batch(FRAMING, data, journal="j", offset=50, columns=(), final=False)
        assert findings(json_skim.skim(FRAMING, data, journal="j", offset=50)) == findings(
            decoded
        ), data


def test_only_the_first_of_ordinary_lines_is_parsed(monkeypatch):
    chance, parsed = random.Random(0), []
    block = [ordinary_line(chance) for _ in range(100)]

    def decode(framing, data, **options):
        parsed.append(data)
        return decode_batch(framing, data, **options)

    monkeypatch.setattr(json_skim, "decode_batch", decode)
    assert len(json_skim.skim(FRAMING, b"".join(block) + STAMP[:20], journal="j", offset=0)) == 100
    assert parsed == block[:1]
