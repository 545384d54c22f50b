"""Batch reads and streams of a table that is altered, grown or made again."""

import itertools
import random

import pytest
from msgspec.structs import replace

from newsreel.client.tables import find_table
from newsreel.formats import uuids
from newsreel.model.errors import GapError, TableChangedError
from newsreel.model.spec import JournalSpec
from newsreel.spark import CheckpointError
from newsreel.spark.source import summaries
from newsreel.spark.workers.connections import client_for
from tests.spark.support import (
    Stream,
    alter_table,
    batch_reader,
    ids,
    lines,
    make_table,
    publish,
    read_table,
    remake,
    store,
    without_ids,
)
from tests.support.journals import append_unchecked

COLUMNS = {"id": "bigint", "city": "string"}


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


@pytest.mark.parametrize("framing", ["jsonl", "csv", "avro", "protobuf"])
def test_random_changes_among_reads_agree_with_a_model(client, name, framing):
    rng, columns, model = random.Random(framing), ["a", "b"], []
    schema = {"id": "bigint", "a": "string", "b": "string"}
    journals = make_table(client, name, schema, content_type=framing, key="id")
    stream = Stream(client, name, reusedNames="read")
    for step in range(12):
        new = [{"id": len(model) + n} | {c: f"{c}{step}" for c in columns} for n in range(3)]
        publish(client, name, new)
        model += new
        client.flush(rng.choice(journals))
        free, old = rng.choice([c for c in "abcde" if c not in columns]), rng.choice(columns)
        if len(columns) == 1 or (len(columns) < 4 and rng.random() < 0.3):
            journals = alter_table(client, name, len(journals) + 1, add={free: "string"})
            columns.append(free)
            model = [row | {free: None} for row in model]
        elif rng.random() < 0.5:
            alter_table(client, name, drop=(old,))
            columns.remove(old)
            model = [{c: v for c, v in row.items() if c != old} for row in model]
        else:
            alter_table(client, name, rename={old: free})
            columns[columns.index(old)] = free
            model = [{free if c == old else c: v for c, v in row.items()} for row in model]
        assert by_id(read_table(client, name)) == model
        with pytest.raises(TableChangedError, match="Load the table again"):
            stream.next_batch()
        stream.restart()
        assert by_id(stream.drain()) == model[-3:]


@pytest.mark.parametrize("framing", ["jsonl", "csv", "avro", "protobuf"])
def test_a_summary_made_by_an_outdated_schema_is_the_same(client, name, framing):
    """A file may be stored, with later rows, while a plan that ends inside it is being made."""
    [journal] = make_table(client, name, {"id": "int", "city": "string"}, content_type=framing)
    outdated = find_table(client, name).framing()
    alter_table(client, name, drop=("city",), add={"n": "int"}, widen={"id": "bigint"})
    framing = find_table(client, name).framing()
    producer, row = uuids.Producer(), {"id": 1 << 40, "n": 1}
    rows = [framing.encode(row, producer.next(uuids.CONTINUE_TXN)) for _ in range(2)]
    end = client.append(journal, b"".join(rows)).end
    old, new = (summaries.Scan(client.url, journal, 0, end, [], f)() for f in (outdated, framing))
    # A first row that does not parse only makes a plan read more.
    assert [replace(block, starts_well=True) for block in old.blocks] == new.blocks
    assert [(run.count, run.end) for run in new.blocks[0].runs] == [(2, end)]


@pytest.mark.parametrize("limit", [None, "60"])
def test_no_batch_reaches_across_a_cut(client, name, limit):
    make_table(client, name, {"id": "bigint", "era": "int"}, key="id", partitions=2)
    stream = Stream(client, name, maxBytesPerTrigger=limit)
    assert stream.drain() == []
    for era in range(3):
        publish(client, name, ({"id": id, "era": era} for id in range(12)))
        alter_table(client, name, 3 + era)
    stream.reader.prepareForTriggerAvailableNow()
    eras = []
    for batch in iter(stream.next_batch, None):
        [era] = {row["era"] for row in batch}
        eras += [era] * len(batch)
        stream.restart()
        assert by_id(stream.last_batch()) == by_id(batch)
    assert eras == [era for era in range(3) for _ in range(12)]


def test_half_a_record_before_a_cut_holds_no_stream_up(client, name):
    [first] = make_table(client, name)
    append_unchecked(client, first, lines([1]) + b'{"id":')
    client.append(alter_table(client, name, 2)[1], lines([2]))
    assert list(map(ids, iter(Stream(client, name).next_batch, None))) == [[1], [2]]


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_plan_starts_over_if_the_table_grows_as_it_takes_the_heads(
    client, name, monkeypatch, is_stream
):
    [first] = make_table(client, name)
    planner, calls = client_for(client.url), itertools.count()
    head = planner.head

    def grow_first(journal):
        if not next(calls):
            client.append(alter_table(client, name, 2)[1], lines([1]))
            client.append(first, lines([2]))
        return head(journal)

    monkeypatch.setattr(planner, "head", grow_first)
    found = Stream(client, name).next_batch() if is_stream else read_table(client, name)
    assert ids(found) == [1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rename": {"city": "town"}, "add": {"city": "string"}}, "renamed to 'town', and another"),
        ({"drop": ("city",)}, "'city' of .* was dropped"),
        ({"widen": {"id": "double"}}, "'id' of .* was widened to double"),
    ],
)
def test_what_was_loaded_before_its_columns_changed_is_refused(client, name, change, message):
    make_table(client, name, COLUMNS)
    publish(client, name, [{"id": 1, "city": "Oslo"}])
    reader, stream = batch_reader(client, name), Stream(client, name, columns=list(COLUMNS))
    assert len(stream.drain()) == 1
    alter_table(client, name, **change)
    for read in (reader.partitions, stream.next_batch, stream.last_batch):
        with pytest.raises(TableChangedError, match=message):
            read()


def test_a_stream_stops_when_its_table_gets_a_first_schema(client, name):
    client.apply(JournalSpec(f"{name}/part=000", {"table": name}))
    client.append(f"{name}/part=000", lines([1]))
    stream = Stream(client, name)
    assert stream.drain() == [{"id": 1}]
    alter_table(client, name, add={"id": "double"})
    with pytest.raises(TableChangedError, match="was given a schema"):
        stream.next_batch()


def test_a_stream_of_chosen_columns_passes_over_changes_to_others(client, name):
    make_table(client, name, COLUMNS)
    stream = Stream(client, name, columns=["id"])
    stream.drain()
    alter_table(client, name, rename={"city": "town"}, add={"city": "int"})
    publish(client, name, [{"id": 1, "city": 5}])
    assert stream.drain() == [{"id": 1}]


@pytest.mark.parametrize("has_ids", [True, False], ids=["today", "0.1.0"])
def test_a_checkpoint_is_not_fed_another_column_or_table_of_the_same_name(client, name, has_ids):
    def resumed(**options):
        again = Stream(client, name, **options)
        again.offset = offset
        return again.drain()

    make_table(client, name, COLUMNS)
    publish(client, name, [{"id": 1, "city": "Oslo"}])
    stream = Stream(client, name)
    stream.drain()
    offset = stream.offset if has_ids else without_ids(stream.offset)
    alter_table(client, name, rename={"city": "town"})
    publish(client, name, [{"id": 2, "town": "Rome"}])
    assert resumed() == [{"id": 2, "town": "Rome"}]

    alter_table(client, name, add={"city": "string"})
    with pytest.raises(CheckpointError, match=r"'city' .* another column has its name now"):
        resumed()
    assert resumed(reusedNames="read") == [{"id": 2, "town": "Rome", "city": None}]

    remake(client, name, COLUMNS)
    publish(client, name, [{"id": 3}])
    with pytest.raises(CheckpointError, match="deleted and made again"):
        resumed(skipGaps="true")


@pytest.mark.parametrize(
    ("record", "field"), [(b'{"id":3,"city":"Oslo"}', "city"), (b'{"id":3,"at":[{"y":2}]}', "at.y")]
)
def test_a_stream_stops_at_a_new_field_of_a_table_with_no_schema(client, name, record, field):
    journal = f"{name}/part=000"
    client.apply(JournalSpec(journal, {"table": name}))
    client.append(journal, b'{"id":1,"at":[{"x":1}]}\n')
    stream, chosen = Stream(client, name), Stream(client, name, columns=["id"])
    client.append(journal, b'{"id":2,"at":[null]}\n')
    assert ids(stream.drain()) == [1, 2]
    client.append(journal, record + b"\n")
    with pytest.raises(TableChangedError, match=f"has gained the field '{field}'"):
        stream.drain()
    assert len(chosen.drain()) == 3
    stream.restart()
    [row] = stream.drain()
    assert row.get("city") == "Oslo" or row["at"] == [{"x": None, "y": 2}]


def test_a_new_partition_that_was_pruned_unread_is_a_gap(client, name):
    client.append(make_table(client, name)[0], lines([1]))
    stream, skipping = Stream(client, name), Stream(client, name, skipGaps="true")
    assert ids(stream.drain()) == ids(skipping.drain()) == [1]
    new = alter_table(client, name, 2)[1]
    first, _ = store(client, new, lines([2]), lines([3]))
    client.prune(new, end=first.end)
    with pytest.raises(GapError, match=f"offsets 0 to 9 of '{new}' were pruned"):
        stream.drain()
    assert ids(skipping.drain()) == [3]
