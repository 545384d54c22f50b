"""Rows have the numbers and times that a subscription gives, and reads start and end exactly."""

import asyncio
import datetime
import json
import random
import threading

import pytest

import newsreel
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN, OUTSIDE_TXN, Producer
from newsreel.model.errors import GapError, OffsetNotAvailableError
from newsreel.model.units import unix_micros
from newsreel.spark.source import lags, summaries, whole_ends
from newsreel.spark.source.bounds import JournalOffset, Narrowing, narrowed
from newsreel.testing import wait_until
from tests.spark.source.test_runs import history
from tests.spark.support import (
    Stream,
    alter_table,
    ids,
    lines,
    make_table,
    read_table,
    stamped,
    store,
)
from tests.support.journals import append_unchecked

TOMORROW = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)


@pytest.fixture(scope="module")
def subscribe(newsreel_broker):
    def subscribe(name, **options):
        with connected.subscribe(f"table={name}", follow=False, **options) as messages:
            return sorted((m.value["id"], m.journal, m.number, m.time) for m in messages)

    with newsreel.connect(newsreel_broker.url) as connected:
        yield subscribe


def records(rows):
    return sorted((row["id"], row["_partition"], row["_number"], row["_time"]) for row in rows)


def held(producer, clock, *values):
    """Rows of a transaction, with clocks after this one."""
    return b"".join(
        stamped(producer, (clock + place) << 4, CONTINUE_TXN, id)
        for place, id in enumerate(values, 1)
    )


def ack(producer, clock):
    return stamped(producer, clock << 4, ACK_TXN)


def both_ways(client, name, **options):
    rows = read_table(client, name, **options)
    assert ids(Stream(client, name, **options).drain()) == ids(rows)
    return ids(rows)


def now():
    return datetime.datetime.now(datetime.UTC)


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.long) for seed in (0, 2, 3))]
)
def test_any_start_gives_the_records_that_a_subscription_does(
    client, name, subscribe, seed, monkeypatch
):
    monkeypatch.setattr(summaries, "BLOCK_BYTES", 500)
    rng = random.Random(seed)
    journals = make_table(client, name, partitions=2)
    for part, journal in enumerate(journals):
        data = b"".join(
            stamped(producer and producer + 10 * part, clock % 2**63, flags, 1000 * part + place)
            + b"\n" * (rng.random() < 0.1)
            for place, (producer, clock, flags) in enumerate(history(rng, 100))
        )
        cuts = sorted(rng.sample(range(1, len(data)), 12))
        for begin, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
            append_unchecked(client, journal, data[begin:end])
            if rng.random() < 0.3:
                client.flush(journal)
    if seed % 2:
        client.flush(journals[0])
        client.prune(journals[0], end=client.fragments(journals[0])[0].end)

    skipping = {"bad_records": "skip"}
    every = subscribe(name, **skipping)
    _, journal, number, time = rng.choice(every)
    starts = [
        "beginning",
        time,
        newsreel.Numbers({journal: number}),
        newsreel.Last(len(every) // 3),
    ]
    for start in starts:
        expected = subscribe(name, start=start, **skipping)
        options = {"start": start, "recordColumns": True, "taskBytes": 900, "badRecords": "skip"}
        assert records(read_table(client, name, **options)) == expected, start
        stream, streamed = Stream(client, name, maxBytesPerTrigger=3000, **options), []
        for batch in iter(stream.next_batch, None):
            stream.restart()
            assert stream.last_batch() == batch
            streamed += batch
        assert records(streamed) == expected, start
    before = read_table(client, name, until=time, recordColumns=True, badRecords="skip")
    assert records(before) == [record for record in every if record[3] < time]


def test_a_start_at_a_time_is_exact_and_has_what_was_open_then(client, name):
    [journal] = make_table(client, name)
    client.append(journal, lines([1]) + held(1, 5, 2) + held(2, 5, 3) + ack(2, 9))
    start = now()
    client.append(journal, held(1, 6, 4) + lines([5]) + ack(1, 9))
    client.flush(journal)
    assert both_ways(client, name, start=start) == [2, 4, 5]
    assert both_ways(client, name, until=start) == [1, 3]
    assert both_ways(client, name, start="36h") == [1, 2, 3, 4, 5]
    assert both_ways(client, name, start=TOMORROW) == []
    assert both_ways(client, name, start="last 1") == [4]
    assert both_ways(client, name, start="last 1", until=start) == [3]
    assert both_ways(client, name, start="number 3") == [2, 4]


def test_a_stream_waits_for_a_start_that_has_yet_to_come(client, name):
    first, second = make_table(client, name, partitions=2)
    start = now() + datetime.timedelta(seconds=1)
    timed = Stream(client, name, start=start, recordColumns="_time")
    numbered = Stream(client, name, start=f'numbers {{"{first}": 2, "{second}": 1}}')
    assert timed.drain() == numbered.drain() == []
    with pytest.raises(OffsetNotAvailableError):
        read_table(client, name, start=f'numbers {{"{first}": 2}}')
    client.append(first, lines([1]) + held(1, 5, 2, 3))
    early = timed.drain()
    assert numbered.drain() == []
    wait_until(lambda: now() > start)
    client.append(first, ack(1, 9))
    client.append(second, lines([4, 5]))
    batch = timed.next_batch()
    timed.restart()
    assert timed.last_batch() == batch
    assert ids(batch) == [2, 3, 4, 5]
    assert all(row["_time"] >= start for row in early + batch)
    assert ids(numbered.drain()) == [3, 5]


def test_pruning_hides_a_transaction_whole_and_numbers_go_on(client, name):
    [journal] = make_table(client, name)
    store(client, journal, lines([1]) + held(1, 5, 2))
    behind, skipping = Stream(client, name), Stream(client, name, skipGaps=True)
    assert ids(behind.drain()) == ids(skipping.drain()) == [1]
    # The second file stays for a transaction of its own.
    rest = held(1, 6, 3) + ack(1, 9) + held(2, 5, 4), ack(2, 9)
    client.prune(journal, end=store(client, journal, *rest)[1].end)
    assert read_table(client, name, recordColumns="_number") == [{"id": 4, "_number": 3}]
    assert both_ways(client, name) == ids(skipping.drain()) == [4]
    with pytest.raises(GapError, match="pruned"):
        behind.drain()


def test_a_gap_that_is_skipped_leaves_no_part_of_a_transaction(
    client, name, subscribe, newsreel_broker
):
    [journal] = make_table(client, name)
    parts = held(1, 5, 1) + lines([2]), held(1, 6, 3) + held(2, 5, 4) + lines([5])
    rest = held(2, 6, 6) + ack(1, 9) + ack(2, 9) + lines([7])
    _, middle, _ = store(client, journal, *parts, rest)
    (newsreel_broker.store / middle.path).unlink()
    rows = read_table(client, name, skipGaps=True, recordColumns=True)
    assert [(row["id"], row["_number"]) for row in rows] == [(2, 0), (7, 6)]
    assert records(rows) == subscribe(name, skip_gaps=True)


def test_a_narrowed_read_does_not_pass_over_rows_that_are_gone(client, name, subscribe):
    [journal] = make_table(client, name)
    _, middle, _ = store(client, journal, lines([1]), lines([2, 3]), lines([4]))
    times = [unix_micros("time", one[-1]) for one in subscribe(name)]
    client.prune(journal, begin=middle.begin, end=middle.end)

    def begin(**bounds):
        start = JournalOffset(0)
        return narrowed(client, journal, start, 2 * middle.end, Narrowing(**bounds))[0].offset

    assert begin(numbers=(3, None)) == begin(times=(times[3], None)) == middle.end
    assert begin(numbers=(2, None)) <= middle.begin >= begin(times=(times[2], None))


def test_a_time_between_two_acks_counts_as_after_both(client, name):
    first, second = make_table(client, name, partitions=2)
    client.append(second, held(1, 5, 2))
    client.append(first, held(1, 6, 1) + ack(1, 9))
    between = now()
    client.append(second, ack(1, 9) + lines([3]))
    assert both_ways(client, name, until=between) == [1, 2]
    assert both_ways(client, name, start=between) == [3]


@pytest.mark.parametrize("is_stream", [False, True])
def test_heads_between_two_acks_wait_for_the_second(client, name, is_stream, monkeypatch):
    first, second = make_table(client, name, partitions=2)
    producer = Producer()
    framing = newsreel.client.tables.find_table(client, name).framing()
    client.append(first, framing.encode({"id": 1}, producer.next(CONTINUE_TXN)))
    client.append(second, framing.encode({"id": 2}, producer.next(CONTINUE_TXN)))
    frame = framing.acknowledgement(producer.next(ACK_TXN))
    client.append(first, frame)
    wait = whole_ends.head_beyond

    def finish_while_waiting(*arguments):
        threading.Thread(target=client.append, args=(second, frame + lines([3]))).start()
        return wait(*arguments)

    monkeypatch.setattr(whole_ends, "head_beyond", finish_while_waiting)
    if not is_stream:
        assert ids(read_table(client, name)) == [1, 2]
        return
    stream = Stream(client, name)
    stream.reader.prepareForTriggerAvailableNow()
    assert list(map(ids, iter(stream.next_batch, None))) == [[1, 2]]


@pytest.mark.parametrize("seed", range(3))
def test_no_limited_batch_has_part_of_a_transaction(client, name, seed, monkeypatch):
    monkeypatch.setattr(whole_ends, "_NEAR_BYTES", 100)
    monkeypatch.setattr(summaries, "BLOCK_BYTES", 300)
    rng, journals = random.Random(seed), make_table(client, name, partitions=3)
    sizes = {}
    for number in range(1, 16):
        producer, chosen = rng.choice([1, 2, 100 + number]), rng.sample(journals, rng.randint(1, 3))
        counts = {one: rng.choice([1, 1, 2, 12]) for one in chosen}
        sizes[number] = sum(counts.values())
        for journal, count in counts.items():
            client.append(journal, held(producer, 100 * number, *[number] * count))
        for journal in chosen:
            client.append(journal, ack(producer, 100 * number + 50))
            if rng.random() < 0.15:
                client.flush(journal)
    batches = list(map(ids, iter(Stream(client, name, maxBytesPerTrigger=900).next_batch, None)))
    assert sum(map(bool, batches)) > 3
    assert sorted((id, batch.count(id)) for batch in batches for id in set(batch)) == [
        *sizes.items()
    ]


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("columns", [False, True])
def test_a_transaction_whose_acks_straddle_a_cut_comes_before_it(
    client, name, subscribe, limit, columns
):
    first, second = make_table(client, name, partitions=2)
    client.append(second, held(2, 5, 6) + held(1, 5, 2) + lines([0]) + held(1, 6, 3))
    stream = Stream(client, name, maxBytesPerTrigger=limit, recordColumns=columns)
    streamed = stream.drain() if limit else []
    client.append(first, held(1, 7, 1) + ack(1, 9))
    third = alter_table(client, name, 3)[2]
    client.append(second, lines([4]) + ack(2, 9) + ack(1, 9) + held(1, 10, 7) + ack(1, 12))
    client.append(third, lines([5]))
    batches = []
    for batch in iter(stream.next_batch, None):
        stream.restart()
        assert stream.last_batch() == batch
        batches += [ids(batch)] if batch else []
        streamed += batch
    assert batches[0] == ([1, 2, 3] if limit else [0, 1, 2, 3])
    assert ids(streamed) == [*range(8)]
    if columns:
        assert records(streamed) == subscribe(name)


def test_a_stream_reports_its_lag_in_records_and_seconds(client, name, monkeypatch):
    def lag_after_a_batch():
        assert stream.next_batch()
        return [stream.reader.reportLatestOffset()[key] for key in lags.LAG_KEYS.values()]

    monkeypatch.setattr(lags, "_COUNT_SECONDS", 60)
    [journal] = make_table(client, name)
    client.append(journal, lines([1]))
    before, rest = now(), lines([2]) + held(1, 5, 3) + ack(1, 9) + held(2, 5, 4)
    client.append(journal, rest)
    after, stream = now(), Stream(client, name, maxBytesPerTrigger=len(lines([1])))
    least = (now() - after).total_seconds()
    size, count, seconds = lag_after_a_batch()
    assert (size, count) == (len(rest), 2)
    assert least <= seconds <= (now() - before).total_seconds()

    monkeypatch.setattr(lags, "_COUNT_SECONDS", 0.01)
    monkeypatch.setattr(lags, "lag_at", lambda *_: asyncio.Event().wait())
    assert lag_after_a_batch() == [len(rest) - len(lines([2])), None, None]


def test_an_offset_of_the_first_release_resumes_exactly(client, name):
    [journal] = make_table(client, name)
    repeat = stamped(2, 7, OUTSIDE_TXN, 1)
    offset = client.append(journal, repeat + held(1, 5, 2)).end
    client.append(journal, repeat + held(1, 6, 3) + ack(1, 9))
    saved = {"offset": offset, "producers": {"1": [95, 96, len(repeat)]}, "forgotten": 7}
    for columns in (False, "_number"):
        stream = Stream(client, name, recordColumns=columns)
        stream.offset = json.loads(json.dumps({"version": 1, "journals": {journal: saved}}))
        stream.offset["spark"] = stream.previous["spark"]
        assert ids(rows := stream.drain()) == [2, 3]
    assert [row["_number"] for row in rows] == [1, 2]


def test_a_tables_own_column_comes_before_a_records(client, name):
    [journal] = make_table(client, name, {"id": "bigint", "_time": "string"})
    client.append(journal, b'{"id":1,"_time":"noon"}\n')
    [row] = read_table(client, name, recordColumns=True)
    assert (row["_time"], row["_number"], row["_partition"]) == ("noon", 0, journal)


@pytest.mark.parametrize("framing", ["jsonl", "csv", "protobuf", "avro"])
def test_keys_and_headers_are_columns_too(client, name, newsreel_broker, framing):
    make_table(client, name, content_type=framing)
    make_table(client, f"{name}k", content_type=framing, key="id")
    with newsreel.connect(newsreel_broker.url) as connected:
        with connected.publisher(f"table={name}") as publisher:
            publisher.publish({"id": 1}, key="é", headers={"trace": b"\xff", "by": "me"})
            publisher.publish({"id": 2})
            publisher.publish({"id": 3}, key=("a", 7))
        with connected.publisher(f"table={name}k") as publisher:
            publisher.publish({"id": 4})
    rows = read_table(client, name, recordColumns="_key, _headers")
    rows += read_table(client, f"{name}k", recordColumns=["_key", "_headers"])
    assert [row["_key"] for row in rows] == ["é", None, '["a",7]', "4"]
    headers = [{"key": "trace", "value": b"\xff"}, {"key": "by", "value": b"me"}]
    assert [row["_headers"] for row in rows] == [headers, [], [], []]
