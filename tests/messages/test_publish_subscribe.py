"""Publishers and subscriptions against a real broker."""

import asyncio
import dataclasses
import datetime
import gc
import inspect
import itertools
import json
import subprocess
import sys
import threading
import time

import msgspec
import pyarrow as pa
import pytest

import newsreel
from newsreel.client.blocking import inner
from newsreel.client.tables import find_table
from newsreel.formats import uuids
from newsreel.formats.errors import BadRecordError, RecordError
from newsreel.formats.keys.mapping import partition_of
from newsreel.messages.inference import schema_of
from newsreel.messages.position import Position
from newsreel.model.errors import (
    ClosedError,
    GapError,
    InvalidInputError,
    NewerFormatError,
    NewsreelError,
    NotAllowedError,
    OffsetNotAvailableError,
    TableNotFoundError,
)
from newsreel.model.spec import Flags
from newsreel.store import notes
from newsreel.tables.making import ensure_table
from newsreel.testing import BrokerProcess, wait_until
from tests.support.journals import append_unchecked

FRAMINGS = ["jsonl", "csv", "protobuf", "avro"]
SCHEMA = {"id": "bigint", "city": "string"}


def values(client, table, **options):
    return [m.value for m in client.subscribe(table.selector, follow=False, **options)]


def ids(client, table, **options):
    return [value["id"] for value in values(client, table, **options)]


def arrow_ids(client, table, **options):
    batches = client.subscribe(table.selector, follow=False, **options).arrow()
    return [id for batch in batches for id in batch["id"].to_pylist()]


def content(client, name):
    return b"".join(chunk.data for chunk in client.read(name))


def test_plain_publishing_writes_clean_lines_and_offsets_point_at_them(client, make_table):
    table = make_table()
    with client.publisher(table.selector) as publisher:
        for value in ({"id": 1}, [1, "two"], "é\n", None):
            publisher.publish(value)
    assert content(client, table.journal_names[0]) == '{"id":1}\n[1,"two"]\n"é\\n"\nnull\n'.encode()
    messages = list(client.subscribe(table.selector, follow=False))
    assert [m.offset for m in messages] == [0, 9, 19, 26]
    assert [m.value for m in messages] == [{"id": 1}, [1, "two"], "é\n", None]
    assert {m.journal for m in messages} == set(table.journal_names)


@pytest.mark.parametrize("mapping", ["modulo", "rendezvous"])
def test_records_and_batches_with_one_key_share_a_journal(client, make_table, mapping):
    table = make_table(SCHEMA, partitions=3)
    rows = [{"id": id, "city": f"city {id % 17}"} for id in range(200)]
    with client.publisher(table.selector, mapping=mapping) as publisher:
        for row in rows[:100]:
            publisher.publish(row, key=row["city"])
        publisher.publish_batch(pa.Table.from_pylist(rows[100:]), key="city")
    messages, names = list(client.subscribe(table.selector, follow=False)), table.journal_names
    for index, name in enumerate(names):
        expected = [row for row in rows if partition_of(row["city"], names, mapping) == index]
        assert [m.value for m in messages if m.journal == name] == expected


def test_random_mapping_spreads_one_key(client, make_table):
    table = make_table(partitions=2)
    with client.publisher(table.selector, mapping="random") as publisher:
        for id in range(100):
            publisher.publish({"id": id}, key="same")
    assert all(client.head(name).offset for name in table.journal_names)


@pytest.mark.parametrize("framing", FRAMINGS)
def test_only_committed_transactions_are_read(client, make_table, framing):
    table = make_table(SCHEMA, partitions=2, content_type=framing)
    with client.publisher(table.selector) as publisher:
        with publisher.transaction():
            publisher.publish({"id": 1}, key=1)
            publisher.publish_batch(pa.table({"id": [2, 3]}), key="id")
        with pytest.raises(KeyError), publisher.transaction():  # noqa: PT012
            publisher.publish_batch(pa.table({"id": range(100, 300)}), key="id")
            publisher.flush()
            raise KeyError
        publisher.publish({"id": 4})
        with publisher.transaction():
            publisher.publish_batch(pa.table({"id": range(5, 300)}), key="id")
    assert sorted(ids(client, table)) == list(range(1, 300))
    assert sorted(arrow_ids(client, table)) == list(range(1, 300))


def test_an_open_transaction_delays_nobody(client, make_table):
    table = make_table()
    with (
        client.publisher(table.selector) as slow,
        client.publisher(table.selector) as quick,
        client.subscribe(table.selector) as messages,
    ):
        with slow.transaction():
            slow.publish({"id": "slow"})
            slow.flush()
            quick.publish({"id": "quick"})
            assert next(messages).value == {"id": "quick"}
        assert next(messages).value == {"id": "slow"}


def test_another_thread_cannot_slip_into_a_transaction(client, make_table):
    table, errors = make_table(), []

    def intrude():
        with pytest.raises(InvalidInputError) as raised:
            publisher.publish({"id": 2})
        errors.append(str(raised.value))

    with client.publisher(table.selector) as publisher, publisher.transaction():
        thread = threading.Thread(target=intrude)
        thread.start()
        thread.join()
        with pytest.raises(InvalidInputError, match="already in a"), publisher.transaction():
            pass
    assert "another thread" in errors[0]


def test_threads_share_a_publisher_with_a_small_buffer(client, make_table):
    table = make_table()

    def publish(thread):
        for id in range(1500):
            publisher.publish({"thread": thread, "id": id})

    with client.publisher(table.selector, buffer_bytes=4096) as publisher:
        threads = [threading.Thread(target=publish, args=(n,)) for n in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    read = values(client, table)
    for thread in range(3):
        assert [v["id"] for v in read if v["thread"] == thread] == list(range(1500))


@pytest.mark.parametrize("read", [ids, arrow_ids])
def test_a_transaction_larger_than_the_buffer_is_read_again(client, make_table, read, monkeypatch):
    table, reads = make_table(SCHEMA), []
    with (
        client.publisher(table.selector) as large,
        client.publisher(table.selector) as other,
        large.transaction(),
    ):
        for part in range(4):
            large.publish_batch(pa.table({"id": range(part * 5000, part * 5000 + 5000)}))
            large.flush()
            other.publish({"id": -1})
            other.flush()
    original = inner(client).aio.read
    monkeypatch.setattr(
        inner(client).aio, "read", lambda *a, **k: reads.append(a) or original(*a, **k)
    )
    assert read(client, table, buffer_bytes=1000) == [-1] * 4 + list(range(20000))
    assert len(reads) == 1


def test_resuming_after_any_message_repeats_and_skips_nothing(client, make_table):
    table = make_table(SCHEMA, partitions=2)
    with (
        client.publisher(table.selector) as first,
        client.publisher(table.selector) as second,
    ):
        for id in range(0, 24, 6):
            with first.transaction(), second.transaction():
                for step, publisher in enumerate([first, second, first, second, first]):
                    publisher.publish({"id": id + step}, key=step)
            first.publish({"id": id + 5})
    seen, start = [], "beginning"
    for count in itertools.cycle([1, 2, 3]):
        with client.subscribe(table.selector, follow=False, start=start) as messages:
            taken = [message.value["id"] for message in itertools.islice(messages, count)]
            start = Position.from_json(messages.position().to_json())
        if not taken:
            break
        seen += taken
    assert sorted(seen) == list(range(24))


def test_starting_points(client, make_table):
    table = make_table()
    [name] = table.journal_names
    client.append(name, b'{"id":1}\n{"id":2}\n')
    assert ids(client, table, start={name: 9}) == [2]
    assert ids(client, table, start="head") == []
    with client.subscribe(table.selector, start="head") as messages:
        assert messages.poll(0.01) == []
        append_unchecked(client, name, b'{"id"')
        append_unchecked(client, name, b":3}\n")
        assert next(messages).value == {"id": 3}
    with pytest.raises(OffsetNotAvailableError):
        ids(client, table, start={name: 999})
    with pytest.raises(InvalidInputError, match="Did you mean"):
        ids(client, table, start={name + "x": 0})
    with pytest.raises(InvalidInputError, match="'beginning'"):
        ids(client, table, start="earliest")


def test_publishers_and_subscribers_follow_new_partitions(client, make_table):
    table = make_table()
    with (
        client.publisher(table.selector, refresh_seconds=0.02) as publisher,
        client.subscribe(table.selector, refresh_seconds=0.02) as messages,
    ):
        assert messages.poll(0) == []
        added = ensure_table(client, table.name, None, partitions=2).journal_names[1]

        def reaches_the_new_journal():
            publisher.publish({}, key="a" if partition_of("a", "xy") else "b")
            return next(messages).journal == added

        wait_until(reaches_the_new_journal, 20, "a record in the new partition")


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_running_pair_takes_up_a_new_column(client, make_table, framing):
    table = make_table({"id": "int"}, content_type=framing)
    with (
        client.publisher(table.selector, refresh_seconds=999) as publisher,
        client.subscribe(table.selector, refresh_seconds=999) as messages,
    ):
        publisher.publish({"id": 1})
        assert next(messages).value == {"id": 1}
        with pytest.raises(RecordError, match="no column 'city'"):
            publisher.publish({"id": 2, "city": "Oslo"})
        ensure_table(client, table.name, SCHEMA)
        publisher.publish({"id": 2**40, "city": "Oslo"})
        assert next(messages).value == {"id": 2**40, "city": "Oslo"}
    [batch] = client.subscribe(table.selector, follow=False).arrow()
    assert batch.to_pylist() == [{"id": 1, "city": None}, {"id": 2**40, "city": "Oslo"}]


@dataclasses.dataclass
class Ride:
    id: int
    at: datetime.datetime


class RideStruct(msgspec.Struct):
    id: int
    at: datetime.datetime


@pytest.mark.parametrize("kind", [Ride, RideStruct])
@pytest.mark.parametrize("framing", FRAMINGS)
def test_typed_messages(client, make_table, framing, kind):
    table = make_table({"id": "bigint", "at": "timestamp"}, content_type=framing)
    rides = [kind(id, datetime.datetime(2024, 1, id, tzinfo=datetime.UTC)) for id in (1, 2)]
    with client.publisher(table.selector) as publisher:
        publisher.publish(rides[0])
        with publisher.transaction():
            publisher.publish(rides[1])
    assert values(client, table, type=kind) == rides


@pytest.mark.parametrize("arrow", [False, True])
def test_a_bad_record_stops_the_reader_in_its_place_or_is_set_aside(client, make_table, arrow):
    table = make_table(SCHEMA)
    [name] = table.journal_names
    append_unchecked(client, name, b'{"id":1}\n\n{oops\n{"id":2}\n')
    subscription = client.subscribe(table.selector, follow=False)
    batches = subscription.arrow() if arrow else subscription.batches()
    assert len(next(batches)) == 1
    with pytest.raises(BadRecordError, match=f"offset 10 of '{name}'"):
        next(batches)
    assert subscription.position().offsets == {name: 10}
    bad = []
    assert (arrow_ids if arrow else ids)(client, table, on_bad=bad.append) == [1, 2]
    assert [(error.offset, error.data) for error in bad] == [(10, b"{oops\n")]


def test_a_bad_record_that_was_rolled_back_troubles_nobody(client, make_table):
    table, producer = make_table(SCHEMA), uuids.Producer()
    rollback = producer.next(uuids.ACK_TXN)
    bad = b'{"_uuid":"%s",oops\n' % uuids.to_text(producer.next(uuids.CONTINUE_TXN)).encode()
    append_unchecked(
        client,
        table.journal_names[0],
        bad + table.framing().acknowledgement(rollback) + b'{"id":1}\n',
    )
    assert ids(client, table) == arrow_ids(client, table) == [1]


@pytest.mark.parametrize("read", [ids, arrow_ids])
def test_an_avro_frame_of_a_later_version_is_never_skipped_as_bad(client, make_table, read):
    table, bad = make_table(SCHEMA, content_type="avro"), []
    [name], frame = table.journal_names, table.framing().encode({"id": 1})
    append_unchecked(client, name, frame + frame[:-1] + b"\2" + frame)
    assert (read(client, table, on_bad=bad.append), len(bad)) == ([1, 1], 1)
    append_unchecked(client, name, frame[:-2] + b"\1\2" + frame)
    with pytest.raises(NewerFormatError, match=f"'{name}'.* Avro frame of format version 2"):
        read(client, table, on_bad=bad.append)


def test_an_unterminated_last_line_is_an_error(client, make_table):
    table = make_table()
    append_unchecked(client, table.journal_names[0], b'{"id":1}\n{"id":2}')
    with pytest.raises(BadRecordError, match="does not end with a newline"):
        values(client, table)


def test_a_batch_with_one_misfit_publishes_nothing(client, make_table):
    table = make_table({"id": "int"}, partitions=2)
    with client.publisher(table.selector) as publisher:
        with pytest.raises(RecordError, match="'id' takes int"):
            publisher.publish_batch(pa.table({"id": [*range(40000), 2**40]}), key="id")
        publisher.publish({"id": 7})
    assert ids(client, table) == [7]


def test_a_failed_append_surfaces_and_commits_nothing(client, make_table):
    table = make_table(partitions=2)
    publisher = client.publisher(table.selector, refresh_seconds=999)
    client.apply(msgspec.structs.replace(table.journals[1].spec, flags=Flags.O_RDONLY))
    with pytest.raises(NotAllowedError), publisher.transaction():  # noqa: PT012
        publisher.publish({"id": 1}, key="a")
        publisher.publish({"id": 2}, key="b")
    with pytest.raises(NotAllowedError):
        publisher.publish({"id": 3})
    with pytest.raises(NotAllowedError):
        publisher.close()
    assert client.head(table.journal_names[0]).offset > 0
    assert values(client, table) == []


def test_a_stalled_broker_holds_the_publisher_back_and_then_fails_it(tmp_path):
    with BrokerProcess(tmp_path) as broker, newsreel.connect(broker.url, timeout=1) as client:
        table = ensure_table(client, "stalled", None)
        publisher = client.publisher(table.selector, buffer_bytes=10_000)
        broker.pause()
        accepted = 0
        with pytest.raises(NewsreelError):  # noqa: PT012
            for _ in range(100_000):
                publisher.publish("x" * 97)
                accepted += 1
        assert accepted <= 101
        with pytest.raises(NewsreelError):
            publisher.close()
        broker.kill()


def test_mistakes_are_named(client, make_table):
    table = make_table()
    with pytest.raises(TableNotFoundError, match=f"Did you mean '{table.name}'"):
        client.publisher(table.selector + "x")
    with pytest.raises(TableNotFoundError, match=f"write 'table={table.name}'"):
        client.subscribe(table.name)
    with pytest.raises(TableNotFoundError, match="Did you mean"):
        find_table(client, table.name[:-1])
    with pytest.raises(InvalidInputError, match="Did you mean 'modulo'"):
        client.publisher(table.selector, mapping="module")
    publisher = client.publisher(table.selector)
    publisher.close()
    with pytest.raises(ClosedError):
        publisher.publish({})


def test_tables_grow_and_refuse_what_would_break_them(client, make_table):
    table = make_table({"id": "int"}, partitions=2)
    grown = ensure_table(client, table.name, {"note": "string", "id": "bigint"}, partitions=3)
    assert grown.journal_names == [f"{table.name}/part=00{index}" for index in range(3)]
    assert [list(j.spec.schema.items()) for j in grown.journals] == [
        [("id", "bigint"), ("note", "string")]
    ] * 3
    for change, reason in [
        ({"schema": {"id": "string"}}, "cannot also hold string"),
        ({"schema": None, "partitions": 1}, "cannot shrink"),
        ({"schema": None, "content_type": "csv"}, "holds application/x-ndjson"),
    ]:
        with pytest.raises(InvalidInputError, match=reason):
            ensure_table(client, table.name, **change)


def test_a_table_that_curl_filled_gets_a_schema_from_all_its_records(client, make_table):
    table = make_table()
    with pytest.raises(InvalidInputError, match="no JSON object"):
        schema_of(client, table)
    lines = [{"id": id, "size": 1} for id in range(20000)] + [{"size": 1.5, "tags": ["a"]}]
    client.append(table.journal_names[0], "".join(json.dumps(v) + "\n" for v in lines).encode())
    assert schema_of(client, table) == {"id": "bigint", "size": "double", "tags": "array<string>"}
    assert arrow_ids(client, table) == [*range(20000), None]


def test_a_wall_clock_that_steps_back_drops_nothing(client, make_table, monkeypatch):
    table, real = make_table(), time.time_ns
    with client.publisher(table.selector) as publisher:
        for id in range(4):
            with publisher.transaction():
                publisher.publish({"id": id})
                monkeypatch.setattr(time, "time_ns", lambda id=id: real() - (id + 1) * 3600 * 10**9)
    assert ids(client, table) == [0, 1, 2, 3]


def test_an_abandoned_subscription_stops_reading(client, make_table):
    table = make_table()
    client.append(table.journal_names[0], b"1\n2\n")

    async def pumps():
        return sum("Feed._follow" in repr(task) for task in asyncio.all_tasks())

    gc.collect()
    for _ in client.subscribe(table.selector):
        assert inner(client).thread.run(pumps()) > 0
        break
    wait_until(lambda: inner(client).thread.run(pumps()) == 0, 10, "the reads to end")


def test_a_script_that_never_closes_loses_nothing_and_imports_no_arrow(client, make_table):
    table = make_table(SCHEMA)
    script = (
        "import sys, newsreel\n"
        "client = newsreel.connect(sys.argv[1])\n"
        "publisher = client.publisher(sys.argv[2])\n"
        "with publisher.transaction(): publisher.publish({'id': 0})\n"
        "next(client.subscribe(sys.argv[2]))\n"
        "for id in range(1, 5000): publisher.publish({'id': id}, key=id)\n"
        "assert not {'numpy', 'pyarrow', 'pyspark'} & sys.modules.keys()\n"
    )
    subprocess.run([sys.executable, "-c", script, client.url, table.selector], check=True)
    assert ids(client, table) == list(range(5000))


@pytest.mark.parametrize("name", ["Publisher", "Subscription"])
def test_both_clients_have_the_same_members(name):
    def members(module):
        public = {n: m for n, m in vars(getattr(module, name)).items() if not n.startswith("_")}
        return {n: inspect.signature(getattr(m, "fget", m)).parameters for n, m in public.items()}

    assert members(newsreel) == members(newsreel.aio)


@pytest.mark.parametrize("name", ["publisher", "subscribe"])
def test_both_clients_take_the_same_options(name):
    blocking, aio = (inspect.signature(getattr(m.Client, name)) for m in (newsreel, newsreel.aio))
    assert blocking.parameters == aio.parameters


async def test_asyncio_polls_until_it_is_closed(client, make_table):
    table = make_table()
    async with newsreel.aio.connect(client.url) as aio:
        messages = aio.subscribe(table.selector, start="head")
        assert await messages.poll(0) == []
        await aio.append(table.journal_names[0], b"1\n")
        assert [message.value for message in await messages.poll(60)] == [1]
        await messages.close()
        assert await messages.poll(3600) == []
        assert messages.position().offsets == {table.journal_names[0]: 2}


async def test_asyncio_publishes_follows_and_survives_a_cancelled_wait(client, make_table):
    table = make_table(SCHEMA)
    async with (
        newsreel.aio.connect(client.url) as aio,
        aio.publisher(table.selector, buffer_bytes=2000) as publisher,
        aio.subscribe(table.selector) as messages,
    ):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(messages), 0.01)
        await publisher.publish({"id": 0})
        assert (await anext(messages)).value == {"id": 0}

        async def never_commit():
            async with publisher.transaction():
                await publisher.publish({"id": -1})
                await asyncio.Event().wait()

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(never_commit(), 0.01)
        async with publisher.transaction():
            await asyncio.gather(publisher.publish({"id": 1}))
            for id in range(2, 500):
                await publisher.publish({"id": id})
            await publisher.publish_batch(pa.table({"id": [500]}))
        assert [(await anext(messages)).value["id"] for _ in range(250)] == list(range(1, 251))
        rest = aio.subscribe(table.selector, start=messages.position(), follow=False)
        batches = [batch async for batch in rest.arrow(["id"])]
        assert pa.concat_batches(batches).to_pydict() == {"id": list(range(251, 501))}


def test_the_beginning_moves_past_pruned_bytes_but_a_saved_position_does_not(client, make_table):
    table = make_table()
    [name] = table.journal_names
    saved = client.subscribe(table.selector).position()
    end = client.append(name, b'{"id":1}\n').end
    client.flush(name)
    client.append(name, b'{"id":2}\n')
    assert ids(client, table, start=datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)) == [1, 2]
    assert ids(client, table, start=datetime.datetime(2999, 1, 1, tzinfo=datetime.UTC)) == []
    client.prune(name, end=end)
    assert ids(client, table) == [2]
    with pytest.raises(GapError):
        ids(client, table, start=saved)
    assert ids(client, table, start=saved, skip_gaps=True) == [2]


def test_transactions_outlive_a_killed_broker_and_rollbacks_stay_hidden_in_the_store(tmp_path):
    with BrokerProcess(tmp_path) as broker, newsreel.connect(broker.url) as client:
        table = ensure_table(client, "rides", None, partitions=2)
        with client.publisher(table.selector) as publisher:
            with pytest.raises(KeyError), publisher.transaction():  # noqa: PT012
                publisher.publish({"id": -1})
                raise KeyError
            with publisher.transaction():
                for id in range(2000):
                    publisher.publish({"id": id}, key=id)
                    if id == 1000:
                        broker.kill()
                broker.start()
        assert sorted(ids(client, table)) == list(range(2000))
        for name in table.journal_names:
            client.flush(name)
        # A reader with no broker knows journals by notes, which are written in the background.
        wait_until(lambda: len(notes.list_journal_notes(broker.store.as_uri())) == 2)
    with newsreel.connect((tmp_path / "store").as_uri()) as bucket:
        assert b'"id":-1' in b"".join(content(bucket, name) for name in table.journal_names)
        assert sorted(ids(bucket, table)) == list(range(2000))


async def test_a_task_that_outlives_its_rolled_back_transaction_publishes_nothing(
    client, make_table
):
    table = make_table()
    async with newsreel.aio.connect(client.url) as aio, aio.publisher(table.selector) as publisher:
        with pytest.raises(KeyError):  # noqa: PT012
            async with publisher.transaction():
                straggler = asyncio.create_task(publisher.publish({"id": 1}))
                raise KeyError
        with pytest.raises(ClosedError, match="rolled back"):
            await straggler
        await publisher.publish({"id": 2})
    assert ids(client, table) == [2]


def test_records_far_larger_than_a_chunk_arrive_whole_among_small_ones(client, make_table):
    table = make_table()
    values = [{"text": "x" * size} for size in (1, 3 << 20, 2, 200_000, 3)]
    with client.publisher(table.selector) as publisher, publisher.transaction():
        for value in values:
            publisher.publish(value, key="one")
    assert [m.value for m in client.subscribe(table.selector, follow=False)] == values


def test_a_position_of_other_journals_is_warned_of(client, make_table, caplog):
    other = client.subscribe(make_table().selector, follow=False).position()
    assert list(client.subscribe(make_table().selector, follow=False, start=other)) == []
    assert "none of the journals" in caplog.text
