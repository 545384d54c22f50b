import datetime
import decimal
import random

import numpy as np
import pyarrow as pa
import pytest

from newsreel.formats import uuids
from newsreel.formats.arrow.keys import partitions_of, split_by_partition
from newsreel.formats.arrow.uuids import next_uuids, parse_uuids, uuids_from_text, uuids_to_text
from newsreel.formats.keys.mapping import fnv1a, key_bytes, partition_of
from newsreel.model.errors import InvalidInputError

JOURNALS = [f"news/part-00{index}" for index in range(3)]
MOMENT = datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC)


@pytest.mark.parametrize(
    ("key", "digest", "modulo", "rendezvous"),
    [("alice", 0x872213E7, 2, 1), ("dave", 0xD06CC5DF, 1, 2)],
)
def test_mapping_agrees_with_gazette(key, digest, modulo, rendezvous):
    assert fnv1a(key.encode()) == digest
    assert partition_of(key, JOURNALS) == modulo
    assert partition_of(key, JOURNALS, "rendezvous") == rendezvous


@pytest.mark.parametrize("mapping", ["modulo", "rendezvous"])
@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ([f"é{n}" * (n % 5) for n in range(60)] + ["x" * 500], pa.string()),
        ([bytes([n]) for n in range(40)], pa.binary()),
        ([n**9 for n in range(-30, 30)], pa.int64()),
        ([True, False], pa.bool_()),
        ([0.1, 7.0, -0.0, 1e300, 1e-7, float("nan"), float("inf")], pa.float64()),
        ([0.1, 7.0], pa.float32()),
        ([decimal.Decimal("1.5"), decimal.Decimal(700)], pa.decimal128(9, 3)),
        ([datetime.date(999, 1, 2)], pa.date32()),
        ([MOMENT], pa.timestamp("ns", "Europe/Oslo")),
        ([MOMENT.replace(tzinfo=None)], pa.timestamp("us")),
        (["a", "b", "a"], pa.dictionary(pa.int8(), pa.string())),
        ([[1, 2]], pa.list_(pa.int8())),
    ],
)
def test_a_column_maps_as_its_values_do(keys, kind, mapping):
    journals, keys = [f"t/part={index:03d}" for index in range(97)], [*keys, None]
    column = pa.chunked_array([pa.array(keys[:1], kind), pa.array(keys[1:], kind)])
    expected = [partition_of(key, journals, mapping) for key in keys]
    assert partitions_of(column, journals, mapping).tolist() == expected


def test_a_key_keeps_its_partition_when_its_column_is_widened():
    assert {key_bytes(key) for key in (7, 7.0, "7", decimal.Decimal("7.00"), np.int8(7))} == {b"7"}
    with pytest.raises(InvalidInputError, match="cannot be a key"):
        key_bytes({})


def test_splitting_keeps_the_order_of_rows():
    parts = split_by_partition(np.array([2, 0, 2, 0, 2]))
    assert [(partition, rows.tolist()) for partition, rows in parts] == [
        (0, [1, 3]),
        (2, [0, 2, 4]),
    ]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ((0x0123456789AB, 0x1EEA838B4CC80000, 0), "b4cc8000-a838-11ee-8000-0123456789ab"),
        ((0x0123456789AB, 0x1EEA838B4CC800A0, 1), "b4cc800a-a838-11ee-8001-0123456789ab"),
        ((0xFFEEDDCCBBAA, 0x0123456789ABCDEF, 2), "789abcde-3456-1012-bc02-ffeeddccbbaa"),
    ],
)
def test_uuids_agree_with_gazette(fields, text):
    assert uuids.to_text(uuids.build(*fields)) == text
    assert uuids.parse(uuids.from_text(text)) == fields
    assert uuids.clock_at(1704067200 * 10**9) == 0x1EEA838B4CC80000


@pytest.mark.parametrize("foreign", [0, 20])
def test_uuids_parse_alike_one_by_one_and_in_bulk(foreign):
    generator = random.Random(foreign)
    bits = generator.getrandbits
    some = [uuids.build(bits(48), bits(64), n % 3) for n in range(50)] + [uuids.NIL]
    some += [generator.randbytes(16) for _ in range(foreign)]
    some.append(uuids.from_text("12345678-1234-4234-8000-123456789abc"))
    expected = [uuids.parse(uuid) for uuid in some]
    matrix = np.frombuffer(b"".join(some), np.uint8).reshape(-1, 16)
    for producers, clocks, flags in (uuids.parse_all(b"".join(some)), parse_uuids(matrix)):
        assert list(clocks) == [clock for _, clock, _ in expected]
        assert list(zip(producers, clocks, flags, strict=True))[:50] == expected[:50]
    assert uuids.from_texts(uuids_to_text(matrix).to_pylist()) == b"".join(some)
    assert (uuids_from_text(uuids_to_text(matrix)) == matrix).all()


def test_bulk_uuids_continue_the_producers_clock():
    producer = uuids.Producer(clock=2**63)
    made = [uuid.tobytes() for uuid in next_uuids(producer, 3, 1)] + [producer.next(1)]
    assert made == [uuids.build(producer.id, 2**63 + 160 * n, 1) for n in range(1, 5)]
