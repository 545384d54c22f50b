import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.timestamp_pb2 import Timestamp

from newsreel.formats.arrow.codec import decode_batch
from newsreel.formats.arrow.types import would_round
from newsreel.formats.csv.rows import CsvFraming
from newsreel.formats.digits import keeps
from newsreel.formats.errors import RecordError
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.json.values import dumps
from newsreel.model.schema import DataType


def test_every_float_is_kept_as_it_is_printed():
    bits = np.random.default_rng(1).integers(0, 0x7F800000, 3000, np.uint32)
    steps = np.arange(255, dtype=np.uint32) << 23
    ties = np.float32([2097152.25, 2097152.75, 1048576.125]).view(np.uint32)
    singles = pa.array(np.concatenate([bits, steps, ties, [np.uint32(1)]]).view(np.float32))
    printed = singles.cast(pa.string()).cast(pa.float64())
    for doubles in (printed, singles.cast(pa.float64())):
        assert [one for one in doubles.to_pylist() if not keeps("float", one)] == []
        assert not would_round(doubles, DataType("float")).any()


def test_rows_and_columns_agree_on_what_a_float_keeps():
    random = np.random.default_rng(2)
    numbers = random.random(3000) * 10.0 ** random.integers(-47, 40, 3000)
    doubles = [float(f"{one:.{random.integers(5, 10)}g}") for one in numbers]
    rounded = would_round(pa.array(doubles), DataType("float")).tolist()
    assert [not keeps("float", one) for one in doubles] == rounded
    assert 500 < sum(rounded) < 2500


@pytest.mark.parametrize("form", ["%r", "%.17g", "%.18e", "%.25e"])
def test_every_double_is_kept_as_it_is_printed(form):
    bits = np.random.default_rng(3).integers(0, 0x7FF << 52, 1000, np.uint64)
    doubles = [*bits.view(np.float64).tolist(), *(2.0**power for power in range(-1074, 1024))]
    assert [one for one in doubles if not keeps("double", Decimal(form % one))] == []


@pytest.mark.parametrize(
    ("framing", "line"),
    [
        (
            JsonFraming,
            b'{"t":"2024-01-01T10:00:00.123456789Z","d":0.12345678901234567891,"f":0.123456789}\n',
        ),
        (CsvFraming, b"2024-01-01T10:00:00.123456789Z,0.12345678901234567891,0.123456789\n"),
    ],
)
def test_stored_rows_with_more_digits_are_still_read(framing, line):
    reader = framing({"t": "timestamp", "d": "double", "f": "float"})
    assert decode_batch(reader, line, journal="j", offset=0).take().to_pydict() == {
        "t": [datetime.datetime(2024, 1, 1, 10, 0, 0, 123456, datetime.UTC)],
        "d": [0.12345678901234568],
        "f": [float(np.float32(0.123456789))],
    }
    assert reader._decode_all(line).clean


def test_numpy_s_times_keep_their_unit_in_json():
    values = [np.array([5, "NaT"], "M8[ns]"), np.timedelta64(-5, "ns"), np.datetime64(1, "D")]
    assert (
        dumps(values) == b'[["1970-01-01T00:00:00.000000005",null],"-PT0.000000005S","1970-01-02"]'
    )


def test_a_protobuf_timestamp_keeps_its_nanoseconds():
    file = descriptor_pb2.FileDescriptorProto(name="timed.proto", syntax="proto3")
    file.dependency.append(Timestamp.DESCRIPTOR.file.name)
    file.message_type.add(name="Timed").field.add(
        name="t", number=2, type="TYPE_MESSAGE", type_name=".google.protobuf.Timestamp"
    )
    descriptor_pool.Default().Add(file)
    timed = message_factory.GetMessageClass(
        descriptor_pool.Default().FindMessageTypeByName("Timed")
    )
    message = timed(t=Timestamp(nanos=5))
    assert JsonFraming().encode(message) == b'{"t":"1970-01-01T00:00:00.000000005Z"}\n'
    with pytest.raises(RecordError, match="has nanoseconds"):
        JsonFraming({"t": "timestamp"}).encode(message)
