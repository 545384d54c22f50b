"""A batch is encoded once for all the journals that share a framing, and then cut apart."""

import dataclasses
import random

import numpy as np
import pyarrow as pa
import pytest

from newsreel.formats import uuids
from newsreel.formats.arrow.keys import split_by_partition
from newsreel.formats.framing import content_type_of
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.keys.mapping import partition_of
from newsreel.messages.publish import batches
from newsreel.messages.publish.partitions import Partitions
from newsreel.model.spec import JournalSpec

SCHEMA = {"id": "bigint", "city": "string"}


@dataclasses.dataclass
class Listed:
    spec: JournalSpec
    table = None

    @property
    def name(self):
        return self.spec.name


def partitions_with(framings, mapping="modulo"):
    specs = (
        JournalSpec(f"t/{at:03}", {"content-type": content_type_of(name)}, schema=SCHEMA)
        for at, name in enumerate(framings)
    )
    return Partitions(list(map(Listed, specs)), mapping)


@pytest.mark.parametrize("stamped", [False, True])
@pytest.mark.parametrize(
    ("framings", "mapping"),
    [(["jsonl"] * 70, "modulo"), (["jsonl", "csv", "protobuf", "avro"] * 2, "rendezvous")],
    ids=["alike", "mixed"],
)
def test_each_journal_gets_its_rows_in_order_with_rising_clocks(
    framings, mapping, stamped, monkeypatch
):
    monkeypatch.setattr(batches, "_ROWS_AT_A_TIME", 300)
    monkeypatch.setattr(batches, "MAX_INLINE_BYTES", 500)
    generator, partitions = random.Random(1), partitions_with(framings, mapping)
    rows = [{"id": id, "city": f"city {generator.randrange(60)}"} for id in range(700)]
    table = pa.concat_tables(map(pa.Table.from_pylist, (rows[:100], rows[100:])))
    producer = uuids.Producer() if stamped else None
    found, expected, clocks = {}, {}, {}
    for journal, data, keys in batches.encode_partitions(partitions, table, "city", producer):
        sizes, values, stamps, *_ = partitions.framings[journal]._decode_all(data)
        assert keys.each() == [value["city"].encode() for value in values]
        assert sum(sizes) == len(data) <= 500
        assert len(stamps) == 16 * len(values) * stamped
        found.setdefault(journal, []).extend(values)
        clocks.setdefault(journal, []).extend(uuids.parse_all(stamps)[1])
    for row in rows:
        journal = partitions.names[partition_of(row["city"], partitions.names, mapping)]
        expected.setdefault(journal, []).append(row)
    assert found == expected
    for some in clocks.values():
        assert some == sorted(set(some))
        assert all(clock <= producer.clock for clock in some)


def test_a_framing_need_not_be_hashable():
    class Compared(JsonFraming):
        __hash__ = None

    partitions = partitions_with(["jsonl"] * 2)
    partitions.targets = [(name, Compared(SCHEMA)) for name in partitions.names]
    pieces = batches.encode_partitions(partitions, pa.table({"id": [1, 2]}), "id", None)
    assert [journal for journal, _, _ in pieces] == partitions.names


@pytest.mark.parametrize("last", [0, 255, 256, 65535, 65536])
def test_partitions_at_the_edge_of_a_narrow_integer_stay_apart(last):
    found = {at: list(rows) for at, rows in split_by_partition(np.array([last, 0, last, 0]))}
    assert found == ({0: [1, 3], last: [0, 2]} if last else {0: [0, 1, 2, 3]})
