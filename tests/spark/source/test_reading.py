import itertools
import random

import pyarrow as pa
import pytest

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import find_table
from newsreel.formats.arrow.codec import encode_batch
from newsreel.formats.arrow.uuids import next_uuids
from newsreel.formats.errors import BadRecordError
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN, OUTSIDE_TXN, Producer
from newsreel.model.errors import (
    DamagedDataError,
    GapError,
    InvalidInputError,
    NewerFormatError,
    TableNotFoundError,
)
from newsreel.model.spec import FragmentSpec, JournalSpec
from newsreel.spark import CheckpointError
from newsreel.spark.source import offsets, summaries
from newsreel.spark.source.journal_bytes import JournalBytes
from newsreel.spark.workers.connections import client_for
from newsreel.tables import latest
from newsreel.testing import BrokerProcess
from tests.spark.support import (
    Stream,
    batch_reader,
    ids,
    lines,
    make_table,
    read_table,
    run_tasks,
    stamped,
    store,
    without_ids,
)
from tests.support.journals import append_unchecked


@pytest.mark.parametrize("codec", ["NONE", "GZIP", "ZSTANDARD", "SNAPPY"])
def test_only_the_unstored_tail_comes_from_the_broker(client, name, codec, monkeypatch):
    [journal] = make_table(client, name, fragment=FragmentSpec(compression_codec=codec))
    files = store(client, journal, lines(range(5)), lines(range(5, 9)))
    client.append(journal, lines([9]))
    worker, asked = client_for(client.url), []
    read = worker.read
    monkeypatch.setattr(worker, "read", lambda j, o, end: asked.append(o) or read(j, o, end=end))

    assert ids(read_table(client, name)) == list(range(10))
    assert set(asked) == {files[-1].end}


@pytest.mark.parametrize("framing", ["jsonl", "csv", "protobuf", "avro"])
def test_every_framing_is_read_committed(client, name, framing, monkeypatch):
    monkeypatch.setattr(summaries, "BLOCK_BYTES", 300)
    [journal] = make_table(client, name, {"id": "bigint", "text": "string"}, content_type=framing)
    codec = find_table(client, name).framing()
    rows = [{"id": id, "text": f'line\n"{id}",é'} for id in range(40)]
    kept, dropped = Producer(), Producer()
    for producer, part in ((kept, rows[:20]), (dropped, rows), (kept, rows[20:])):
        stamps = next_uuids(producer, len(part), CONTINUE_TXN)
        store(client, journal, encode_batch(codec, pa.Table.from_pylist(part), stamps))
    assert read_table(client, name) == []

    client.append(journal, codec.acknowledgement(kept.next(ACK_TXN)))
    assert read_table(client, name, taskBytes="500") == rows
    assert Stream(client, name, maxBytesPerTrigger="700").drain() == rows


def test_tasks_are_sized_by_bytes_whatever_the_files(client, name, monkeypatch):
    monkeypatch.setattr(summaries, "BLOCK_BYTES", 1000)
    one, many = make_table(client, name, partitions=2)
    store(client, one, lines(range(10_000, 14_000)))
    store(client, many, *(lines(range(n, n + 100)) for n in range(14_000, 16_000, 100)))

    reader = batch_reader(client, name, taskBytes="13000")
    tasks = reader.partitions()
    sizes = [sum(step.end - step.begin for step in task.steps) for task in tasks]
    assert len(sizes) == 6
    assert all(12_000 <= size <= 14_000 for size in sizes)
    assert ids(run_tasks(reader, tasks)) == list(range(10_000, 16_000))


def test_a_stored_file_is_scanned_for_only_the_first_plan(
    client, name, newsreel_broker, monkeypatch
):
    [journal] = make_table(client, name)
    store(client, journal, lines(range(40_000)))
    [first] = batch_reader(client, name).partitions()
    with monkeypatch.context() as patch:
        patch.setattr(JournalBytes, "read", None)
        assert batch_reader(client, name).partitions()[0].steps == first.steps

    [summary] = (newsreel_broker.store / ".newsreel/summaries/v2" / journal).iterdir()
    summary.write_bytes(summary.read_bytes()[:-3])
    assert batch_reader(client, name).partitions()[0].steps == first.steps


@pytest.mark.parametrize("seed", range(3))
def test_records_may_lie_across_files(client, name, seed, monkeypatch):
    monkeypatch.setattr(summaries, "BLOCK_BYTES", 64)
    [journal] = make_table(client, name)
    data = lines(range(200))
    cuts = [0, *sorted(random.Random(seed).sample(range(1, len(data)), 8)), len(data)]
    stream, streamed = Stream(client, name), []
    for begin, end in itertools.pairwise(cuts):
        store(client, journal, data[begin:end])
        streamed += stream.drain()
    assert ids(streamed) == ids(read_table(client, name, taskBytes="200")) == list(range(200))


@pytest.mark.parametrize("record", [b"{oops\n", b'{"id":"one"}\n', b"[1]\n", b'{"id":'])
def test_a_bad_record_stops_the_query_and_is_named(client, name, record):
    [journal] = make_table(client, name)
    offset = client.append(journal, lines([1, 2])).end
    append_unchecked(client, journal, record)
    stream = Stream(client, name)
    stream.reader.prepareForTriggerAvailableNow()
    for read in (lambda: read_table(client, name), stream.drain):
        with pytest.raises(BadRecordError, match=f"offset {offset} of '{journal}'"):
            read()


def test_a_bad_record_that_never_commits_is_harmless(client, name):
    [journal] = make_table(client, name)
    append_unchecked(client, journal, stamped(1, 5, CONTINUE_TXN, "text") + lines([7]))
    assert ids(read_table(client, name)) == [7]


def test_a_damaged_file_is_an_error(client, name, newsreel_broker):
    [journal] = make_table(client, name, fragment=FragmentSpec(compression_codec="NONE"))
    [file] = store(client, journal, lines([1, 2]))
    path = newsreel_broker.store / file.path
    path.chmod(0o644)
    path.write_bytes(lines([1, 3]))
    with pytest.raises(DamagedDataError):
        read_table(client, name)


def test_a_gap_stops_the_query_unless_it_is_to_be_skipped(client, name, newsreel_broker, caplog):
    [journal] = make_table(client, name)
    stopping, skipping = Stream(client, name), Stream(client, name, skipGaps="true")
    store(client, journal, lines([1]))
    assert ids(stopping.drain()) == ids(skipping.drain()) == [1]
    lost = store(client, journal, lines([2]), lines([3]))[1]
    (newsreel_broker.store / lost.path).unlink()

    for read in (lambda: read_table(client, name), stopping.drain):
        with pytest.raises(GapError, match=f"{lost.begin} to {lost.end}") as raised:
            read()
        assert raised.value.journal == journal
    assert ids(read_table(client, name, skipGaps="true")) == [1, 3]
    assert ids(skipping.drain()) == [3]
    assert skipping.offset["journals"][journal]["skipped"] == lost.end - lost.begin
    assert f"{lost.begin} to {lost.end}" in caplog.text


def test_pruned_bytes_are_a_gap_only_for_a_stream_that_was_behind(client, name):
    [journal] = make_table(client, name)
    store(client, journal, lines([1]))
    behind = Stream(client, name)
    behind.drain()
    store(client, journal, lines([2]), lines([3]))
    client.prune(journal, end=18)
    assert ids(read_table(client, name)) == ids(Stream(client, name).drain()) == [3]
    with pytest.raises(GapError, match=r"9 to 18 .* pruned"):
        behind.drain()


def test_a_journal_made_again_is_noticed(client, name, tmp_path):
    [journal] = make_table(client, name)
    client.append(journal, lines([1, 2]))
    before = Stream(client, name)
    assert ids(before.drain()) == [1, 2]

    def resume(other, **options):
        stream = Stream(other, name, **options)
        stream.offset = without_ids(before.offset)
        return ids(stream.drain())

    with BrokerProcess(tmp_path / "anew") as broker, BlockingJournalClient(broker.url) as other:
        make_table(other, name)
        for count in (1, 2, 3):  # Shorter than it was, as long, and longer.
            other.append(journal, lines([6 + count]))
            with pytest.raises(GapError, match=r"offsets 0 to 18 .* made again"):
                resume(other)
            assert resume(other, skipGaps="true") == [7, 8, 9][:count]


def test_journals_may_join_a_stream_but_not_leave_it_unnoticed(client, name):
    [first] = make_table(client, name)
    client.append(first, lines([1]))
    stream = Stream(client, name, start="head")
    assert stream.drain() == []
    second = make_table(client, name, partitions=2)[1]
    client.append(first, lines([2]))
    client.append(second, lines([3]))
    assert ids(stream.drain()) == [2, 3]

    client.delete(second)
    with pytest.raises(GapError, match=f"{second}.*deleted"):
        stream.drain()


def test_a_first_batch_from_the_head_replays_the_same(client, name):
    [journal] = make_table(client, name)
    client.append(journal, lines([1]))
    stream = Stream(client, name, start="head")
    assert stream.next_batch() == []
    client.append(journal, lines([2]))
    stream.restart()
    assert stream.reader.initialOffset() == stream.previous
    assert stream.last_batch() == []
    assert ids(stream.drain()) == [2]


def test_available_now_stops_at_its_heads_in_batches_of_limited_size(client, name):
    [journal] = make_table(client, name)
    client.append(journal, lines(range(10)))
    stream = Stream(client, name, maxBytesPerTrigger="40")
    stream.reader.prepareForTriggerAvailableNow()
    client.append(journal, lines([99]))
    batches = [ids(batch) for batch in iter(stream.next_batch, None)]
    assert batches == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert len(Stream(client, name, maxBytesPerTrigger="1").next_batch()) == 1


def test_offsets_stay_small_yet_keep_open_transactions(client, name):
    [journal] = make_table(client, name)
    finished = (stamped(p, 5, CONTINUE_TXN, p) + stamped(p, 6, ACK_TXN) for p in range(2, 2000))
    client.append(journal, stamped(1, 5, CONTINUE_TXN, 1) + b"".join(finished))
    stream = Stream(client, name)
    assert len(stream.drain()) == 1998
    assert len(stream.offset["journals"][journal]["producers"]) == offsets.MAX_IDLE_PRODUCERS + 1
    client.append(journal, stamped(1, 6, ACK_TXN))
    assert ids(stream.drain()) == [1]


def test_a_producer_that_the_offset_has_no_room_for_is_recalled(client, name, monkeypatch):
    monkeypatch.setattr(offsets, "MAX_IDLE_PRODUCERS", 1)
    monkeypatch.setattr(offsets, "MAX_OPEN_PRODUCERS", 1)
    [journal] = make_table(client, name)
    stream = Stream(client, name)
    store(client, journal, b"".join(stamped(p, 5, OUTSIDE_TXN, p) for p in (1, 2, 3)))
    assert ids(stream.drain()) == [1, 2, 3]
    client.append(journal, stamped(1, 5, OUTSIDE_TXN, 1) + stamped(4, 5, OUTSIDE_TXN, 4))
    assert ids(stream.drain()) == [4]

    client.append(journal, stamped(5, 7, CONTINUE_TXN, 5) + stamped(6, 7, CONTINUE_TXN, 6))
    assert stream.drain() == []
    assert len(stream.offset["journals"][journal]["producers"]) == 2
    client.append(journal, stamped(5, 99, ACK_TXN))
    assert ids(stream.next_batch()) == [5]
    stream.restart()
    assert ids(stream.last_batch()) == [5]


def test_a_later_releases_checkpoint_is_refused(client, name):
    make_table(client, name)
    stream = Stream(client, name)
    stream.offset = {"version": 3}
    with pytest.raises(NewerFormatError, match="Upgrade newsreel"):
        stream.next_batch()
    for stream.offset in ({"logOffset": 3}, {"version": 1, "journals": 3}):
        with pytest.raises(CheckpointError, match="damaged, or is of another source"):
            stream.next_batch()


def test_start_offsets_and_position_columns(client, name):
    [journal] = make_table(client, name)
    client.append(journal, lines([1, 2]))
    rows = read_table(client, name, start=f'{{"{journal}": 9}}', withOffsets="true")
    assert rows == [{"id": 2, "_journal": journal, "_offset": 9}]


def test_a_table_without_a_schema_gets_one_by_inference(client, name):
    client.apply(JournalSpec(f"{name}/part=000", {"table": name}))
    client.append(f"{name}/part=000", b'{"id": 1}\n{"id": 2.5, "at": {"city": "Oslo"}}\n')
    assert read_table(client, name) == [{"id": 1, "at": None}, {"id": 2.5, "at": {"city": "Oslo"}}]


@pytest.mark.parametrize(("key", "expected"), [(["odd ~key"], [97, 98, 99]), ([], [99])])
def test_a_table_of_changes_reads_as_its_latest_rows(client, name, key, expected, monkeypatch):
    monkeypatch.setattr(summaries, "BLOCK_BYTES", 100)
    monkeypatch.setattr(latest, "_COMPACT_ROWS", 10)
    schema = {"id": "bigint", "odd ~key": "array<int>"}
    [journal] = make_table(client, name, schema, labels=latest.latest_label(key))
    keys = (b"null", b"[]", b"[null]")
    client.append(
        journal, b"".join(b'{"id":%d,"odd ~key":%s}\n' % (i, keys[i % 3]) for i in range(100))
    )
    assert ids(read_table(client, name, taskBytes="100")) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skipgap": "true"}, "Did you mean 'skipGaps'"),
        ({"skipGaps": "yes"}, "false or true"),
        ({"selector": "a=b"}, "one option"),
        ({"taskBytes": "0"}, "at least one byte"),
        ({"start": "latest"}, "beginning, head"),
        ({"start": '{"nowhere": 1}'}, "not among the journals"),
    ],
)
def test_wrong_options_are_refused(client, name, options, message):
    make_table(client, name)
    with pytest.raises(InvalidInputError, match=message):
        read_table(client, name, **options)


def test_an_unknown_table_suggests_the_nearest(client, name):
    make_table(client, name)
    with pytest.raises(TableNotFoundError, match=f"Did you mean '{name}'"):
        read_table(client, name + "s")
