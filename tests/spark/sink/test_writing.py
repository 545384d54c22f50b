"""The sink's protocol, driven as Spark drives it, with no JVM."""

import concurrent.futures

import pyarrow as pa
import pytest
from pyspark.sql.types import LongType, StringType, StructField, StructType

from newsreel.client.tables import list_tables
from newsreel.formats.errors import RecordError
from newsreel.messages.blocking import Publisher, Subscription
from newsreel.messages.options import PublishOptions, SubscribeOptions
from newsreel.model.errors import InvalidInputError, NewerFormatError
from newsreel.spark import CheckpointError
from newsreel.spark.options import SinkOptions
from newsreel.spark.sink import commit_log
from newsreel.spark.sink.commit_log import Batch, CommitLog
from newsreel.spark.sink.destination import Attempt, Destination
from tests.spark.support import Stream, ids, make_table, read_table

COLUMNS = StructType([StructField("id", LongType())])


class Crash(BaseException):
    pass


def task(client, name, values, in_batch=None):
    options = SinkOptions.parse({"table": name, "key": "id", "partitions": "3"}, client.url)
    batch = pa.record_batch({"id": pa.array(values, pa.int64())})
    destination = Destination.open(options, COLUMNS)
    if in_batch is not None:
        destination = destination.in_batch(CommitLog(client, name), in_batch)
    return destination.write([batch])[0]


def visible(client, name):
    """The ids that Spark reads, which must be those that a subscriber does."""
    found = ids(read_table(client, name))
    assert found == ids(
        m.value for m in Subscription(client, f"table={name}", SubscribeOptions(follow=False))
    )
    return found


def open_transactions(client, name):
    stream = Stream(client, name)
    stream.drain()
    states = (
        s for j in stream.offset["journals"].values() for s in j.get("producers", {}).values()
    )
    return sum(open_at is not None for _, _, open_at in states)


def test_rows_appear_only_with_their_commit(client, name):
    written = task(client, name, range(10)) + task(client, name, range(10, 20))
    task(client, name, range(10))  # A speculative attempt, whose result Spark drops.
    assert visible(client, name) == []
    assert CommitLog(client, name).commit(written, Batch("q", 0))
    assert visible(client, name) == list(range(20))


def test_a_commit_rolls_back_the_tasks_that_can_no_longer_commit(client, name):
    log = CommitLog(client, name)
    task(client, name, range(10), in_batch=0)  # Its executor is lost.
    ahead = task(client, name, [20], in_batch=1)
    assert log.commit(task(client, name, range(10), in_batch=0), Batch("q", 0))
    assert open_transactions(client, name) == 1

    task(client, name, range(10), in_batch=0)  # A speculative attempt ends after the commit.
    assert log.commit(ahead, Batch("q", 1))
    assert open_transactions(client, name) == 0
    assert visible(client, name) == [*range(10), 20]


def test_a_replayed_batch_is_rolled_back(client, name):
    log = CommitLog(client, name)
    first = task(client, name, range(10))
    assert log.commit(first, Batch("q", 0))
    assert not log.commit(task(client, name, range(10)), Batch("q", 0))
    assert not log.commit(first, Batch("q", 0))
    assert log.commit(task(client, name, [10]), Batch("q", 1))
    assert visible(client, name) == list(range(11))
    assert open_transactions(client, name) == 0


@pytest.mark.parametrize("sent", [0, 1, 3])
@pytest.mark.parametrize("next_batch", [0, 1], ids=["replayed", "followed"])
def test_a_crash_after_the_commit_point_is_completed(client, name, monkeypatch, sent, next_batch):
    send = commit_log._send

    def send_some(client, acks, partitionings):
        send(client, dict(list(acks.items())[:sent]), partitionings)
        raise Crash

    with monkeypatch.context() as patch:
        patch.setattr(commit_log, "_send", send_some)
        with pytest.raises(Crash):
            CommitLog(client, name).commit(task(client, name, range(30)), Batch("q", 0))
    assert (len(visible(client, name)) == 30) == (sent == 3)

    again = task(client, name, [] if next_batch else range(30))
    CommitLog(client, name).commit(again, Batch("q", next_batch))
    assert visible(client, name) == list(range(30))


@pytest.mark.parametrize(
    ("line", "registers"),
    [(b"{}\n", {"log-version": "2"}), (b'{"version":2}\n', None)],
    ids=["registers", "record"],
)
def test_a_later_releases_log_takes_no_commit(client, name, line, registers):
    log = CommitLog(client, name)
    assert log.commit(task(client, name, [1]), Batch("q", 0))
    assert log.registers()["log-version"] == "1"
    end = client.append(log.journal, line, set_registers=registers).end
    with pytest.raises(NewerFormatError, match=log.journal):
        log.commit(task(client, name, [2]), Batch("q", 1))
    assert client.head(log.journal).offset == end
    assert (visible(client, name), open_transactions(client, name)) == ([1], 0)


def test_an_empty_batch_commits_and_writes_nothing_to_the_table(client, name):
    log = CommitLog(client, name)
    assert log.commit(task(client, name, []), Batch("q", 0))
    assert [client.head(j.name).offset for j in client.journals(f"table={name}")] == [0, 0, 0]
    assert not log.commit(task(client, name, [1]), Batch("q", 0))
    assert visible(client, name) == []


def test_of_drivers_that_race_one_commits_each_batch(client, name):
    def drive(number):
        return CommitLog(client, name).commit(
            task(client, name, [number], number), Batch("q", number)
        )

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for number in range(10):
            assert sum(pool.map(drive, [number] * 4)) == 1
    assert visible(client, name) == list(range(10))


def test_batch_writes_that_race_all_commit(client, name):
    tasks = [task(client, name, [id]) for id in range(20)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(CommitLog(client, name).commit, tasks))
    assert visible(client, name) == list(range(20))


@pytest.mark.parametrize(
    ("batch", "message"), [(Batch("q", 4), "back at 4"), (Batch("other", 6), "lost or replaced")]
)
def test_an_old_or_new_checkpoint_is_refused(client, name, batch, message):
    log = CommitLog(client, name)
    log.commit(task(client, name, [1]), Batch("q", 5))
    with pytest.raises(CheckpointError, match=message):
        log.commit(task(client, name, [2]), batch)
    assert visible(client, name) == [1]


def test_a_task_that_fails_closes_its_transaction(client, name):
    def batches():
        yield pa.record_batch({"id": [1, 2]})
        raise OSError("the JVM hung up")

    destination = Destination.open(SinkOptions.parse({"table": name}, client.url), COLUMNS)
    with pytest.raises(OSError, match="hung up"):
        destination.write(batches())
    assert visible(client, name) == []
    assert open_transactions(client, name) == 0


@pytest.mark.parametrize("mapping", ["modulo", "rendezvous"])
@pytest.mark.parametrize("key", ["id", "city"])
def test_keys_go_where_a_publisher_sends_them(client, name, mapping, key):
    rows = [{"id": id * 7919, "city": f"{id} Tromsø"} for id in range(40)]
    make_table(client, name, {"id": "bigint", "city": "string"}, partitions=5)
    with Publisher(client, f"table={name}", PublishOptions(mapping=mapping)) as publisher:
        for row in rows:
            publisher.publish(row, key=row[key])
    options = {"selector": f"table={name}", "key": key, "mapping": mapping}
    columns = StructType([*COLUMNS, StructField("city", StringType())])
    destination = Destination.open(SinkOptions.parse(options, client.url), columns)
    CommitLog(client, name).commit(destination.write([pa.RecordBatch.from_pylist(rows)])[0])

    found = read_table(client, name, withOffsets="true")
    assert len(found) == 80
    assert len({(row["id"], row["_journal"]) for row in found}) == 40
    assert len({row["_journal"] for row in found}) > 1


def test_a_table_keeps_the_key_that_it_was_made_with(client, name):
    def write(**options):
        columns = StructType([*COLUMNS, StructField("city", StringType())])
        destination = Destination.open(
            SinkOptions.parse({"table": name, **options}, client.url), columns
        )
        rows = pa.record_batch({"id": range(40), "city": ["Oslo"] * 40})
        CommitLog(client, name).commit(destination.write([rows])[0])

    write(key="id", partitions="5")
    write()
    with pytest.raises(InvalidInputError, match="partitioned by 'id'"):
        write(key="city")
    found = read_table(client, name, withOffsets="true")
    assert (len(found), len({(row["id"], row["_journal"]) for row in found})) == (80, 40)


def test_the_commit_log_is_no_part_of_any_table(client, name):
    log = CommitLog(client, name)
    log.commit(task(client, name, [1]))
    assert client.journal(log.journal).spec.labels == {}
    assert "transactional" in client.journal(f"{name}/part=000").spec.labels
    assert all(log.journal not in table.journal_names for table in list_tables(client))


def test_rows_that_cannot_be_written_are_refused_first(client, name):
    def open_for(columns, **options):
        Destination.open(SinkOptions.parse({"table": name, **options}, client.url), columns)

    with pytest.raises(InvalidInputError, match="Did you mean 'id'"):
        open_for(COLUMNS, key="idd")
    with pytest.raises(InvalidInputError, match="two columns are named"):
        open_for(StructType([*COLUMNS, StructField("ID", LongType())]))
    assert client.journals(f"table={name}") == []
    make_table(client, name, {"id": "date"})
    with pytest.raises(InvalidInputError, match="id"):
        open_for(COLUMNS)


def test_files_follow_the_fragment_settings_and_not_the_commits(client, name):
    log = CommitLog(client, name)
    for number in range(100):
        log.commit(task(client, name, [number]), Batch("q", number))
    for journal in (log.journal, *(each.name for each in client.journals(f"table={name}"))):
        client.flush(journal)
        assert len(client.fragments(journal)) == 1
    assert visible(client, name) == list(range(100))


def test_a_row_that_does_not_fit_is_named_or_set_aside(client, name):
    columns = StructType([*COLUMNS, StructField("text", StringType())])
    destination = Destination.open(SinkOptions.parse({"table": name}, client.url), columns)
    bad = {7, 8, 99}
    texts = pa.array([b"\xff" if id in bad else b"ok" for id in range(100)]).view(pa.string())
    batch = pa.record_batch({"id": range(100), "text": texts})
    with pytest.raises(RecordError, match=r'^cannot write the row \{"id":7,"text":"\\\\xff"\}: '):
        destination.write([batch])
    assert open_transactions(client, name) == 0

    unfit = []
    attempt = Attempt(destination, lambda row, _: unfit.append(row["id"][0].as_py()))
    attempt.add(batch)
    CommitLog(client, name).commit(attempt.finish())
    assert unfit == sorted(bad)
    assert [row["id"] for row in read_table(client, name)] == sorted(set(range(100)) - bad)


def test_a_number_that_its_column_would_round_is_refused(client, name):
    make_table(client, name, {"id": "double"})
    destination = Destination.open(SinkOptions.parse({"table": name}, client.url), COLUMNS)
    with pytest.raises(RecordError, match="would round the integer 9007199254740993"):
        destination.write([pa.record_batch({"id": [2**53, 2**53 + 1]})])
