"""With badRecords=keep, a record that does not parse or fit is a row that says so."""

import pytest

from newsreel.formats import undecoded
from newsreel.formats.errors import BadRecordError
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN
from newsreel.spark.source import block_index, journal_plan, readers, summaries
from newsreel.tables.latest import latest_label
from tests.spark.support import Stream, batch_reader, lines, make_table, read_table, stamped
from tests.support.journals import append_unchecked


def bad(rows):
    return [(row["id"], row["_offset"], row["_record"]) for row in rows if row["_reason"]]


def test_a_bad_record_comes_once_in_the_batch_where_it_commits(client, name):
    [journal] = make_table(client, name)
    misfit, dropped = stamped(1, 5, CONTINUE_TXN, "one"), stamped(2, 5, CONTINUE_TXN, "two")
    append_unchecked(client, journal, misfit + dropped + lines([7]))
    broken = append_unchecked(client, journal, b"{oops\n").begin
    stream = Stream(client, name, badRecords="keep")
    first = stream.next_batch()
    assert bad(first) == [(None, broken, b"{oops\n")]
    assert (first[0]["id"], first[0]["_reason"], first[0]["_record"]) == (7, None, None)

    client.append(journal, stamped(1, 6, ACK_TXN) + stamped(2, 4, ACK_TXN))
    second = stream.next_batch()
    assert bad(second) == [(None, 0, misfit)]
    assert second[0]["_journal"] == journal
    assert "column 'id' takes bigint" in second[0]["_reason"]
    stream.restart()
    assert stream.last_batch() == second
    assert read_table(client, name, badRecords="keep") == second + first


def test_half_a_record_is_bad_in_a_batch_read_but_a_stream_waits_for_it(client, name):
    [journal] = make_table(client, name)
    append_unchecked(client, journal, b'{"id":')
    assert bad(read_table(client, name, badRecords="keep")) == [(None, 0, b'{"id":')]
    stream = Stream(client, name, badRecords="keep")
    stream.reader.prepareForTriggerAvailableNow()
    assert stream.drain() == []
    append_unchecked(client, journal, b"1}\n")
    stream.restart()
    assert [(row["id"], row["_reason"]) for row in stream.drain()] == [(1, None)]


def test_no_bad_record_replaces_a_latest_row_and_a_long_one_is_cut(client, name):
    [journal] = make_table(client, name, labels=latest_label([]))
    append_unchecked(client, journal, lines([1, 2]) + b"\xff\n" + b"x" * 2**21 + b"\n")
    rows = read_table(client, name, badRecords="keep")
    assert rows[0]["id"] == 2
    assert bad(rows) == [(None, 18, b"\xff\n"), (None, 20, b"x" * 2**20)]


@pytest.fixture
def small_limit(monkeypatch):
    for module in (undecoded, journal_plan, readers):
        monkeypatch.setattr(module, "MAX_FRAME_BYTES", 2 << 20)
    monkeypatch.setattr(summaries, "BLOCK_BYTES", 1 << 19)
    # Executors would not have these limits.
    monkeypatch.setattr(block_index, "DRIVER_BYTES", 1 << 40)


@pytest.mark.parametrize("stored", [False, True])
def test_a_record_over_the_limit_is_bad_and_no_task_reads_it_all(client, name, small_limit, stored):
    [journal] = make_table(client, name)
    kept, dropped = (stamped(producer, 5, CONTINUE_TXN, "x" * (3 << 20)) for producer in (1, 2))
    append_unchecked(
        client, journal, lines([1]) + kept + dropped + stamped(1, 6, ACK_TXN) + lines([2])
    )
    last = append_unchecked(client, journal, b"y" * (3 << 20) + b"\n").begin
    if stored:
        client.flush(journal)
    rows = read_table(client, name, badRecords="keep")
    assert bad(rows) == [(None, 9, kept[: 1 << 20]), (None, last, b"y" * (1 << 20))]
    assert [row["id"] for row in rows if not row["_reason"]] == [1, 2]
    tasks = batch_reader(client, name, badRecords="keep").partitions()
    assert max(step.end - step.begin for task in tasks for step in task.steps) == 1 << 20
    with pytest.raises(BadRecordError, match=f"offset 9 .* {len(kept)} bytes is over the limit"):
        read_table(client, name)

    stream = Stream(client, name, badRecords="keep", maxBytesPerTrigger="1MiB")
    assert sorted(stream.drain(), key=lambda row: row["_offset"]) == rows
    client.append(journal, lines([3]))
    stream.restart()
    assert [row["id"] for row in stream.drain()] == [3]


def test_a_stream_does_not_wait_for_the_end_of_a_record_over_the_limit(client, name, small_limit):
    [journal] = make_table(client, name)
    append_unchecked(client, journal, b"x" * (3 << 20))
    with pytest.raises(BadRecordError, match=r"offset 0 .* over the limit"):
        Stream(client, name).drain()
    assert bad(read_table(client, name, badRecords="keep")) == [(None, 0, b"x" * (1 << 20))]
