"""Keys and headers, from publishers through a broker to every reader."""

import asyncio
import contextlib
import dataclasses
import datetime
import random
import re
import uuid

import pyarrow as pa
import pytest

import newsreel
import newsreel.aio
from newsreel.consumer import Application, JSONFile
from newsreel.testing import Runner
from tests.formats.test_envelopes import SCHEMA, Row, random_records
from tests.formats.test_framings import FRAMINGS


@dataclasses.dataclass
class Id:
    id: int


@pytest.fixture
def create(client):
    def create(schema=SCHEMA, **options):
        name = f"t{uuid.uuid4().hex[:12]}"
        client.create_table(name, schema=schema, **options)
        return name

    return create


def read(client, name, **options):
    return list(client.subscribe(f"table={name}", follow=False, **options))


def stored(client, name):
    journals = client.journals(f"table={name}")
    return b"".join(chunk.data for one in journals for chunk in client.read(one.name))


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("seed", range(2))
def test_they_outlast_transactions_and_changes_of_the_table(client, make_table, framing, seed):
    name = make_table(SCHEMA, content_type=framing, partitions=2).name
    chance, wanted = random.Random(seed), []

    def publish():
        for row, key, headers in list(random_records(chance))[:30]:
            publisher.publish(row | {"id": len(wanted)}, key=key, headers=headers)
            wanted.append((row["note"], key, headers))

    def publish_batch():
        batch = pa.table({"id": [len(wanted), len(wanted) + 1], "note": ["oslo", None]})
        publisher.publish_batch(batch, key="note")
        wanted.extend([("oslo", "oslo", []), (None, None, [])])

    with client.publisher(f"table={name}", refresh_seconds=999) as publisher:
        publish()
        publish_batch()
        with contextlib.suppress(KeyError), publisher.transaction():
            publisher.publish({"id": -1}, key="gone", headers={"a": "b"})
            raise KeyError
        publisher.flush()
        client.alter_table(name, partitions=3)
        with publisher.transaction():
            publish()
            publish_batch()
        client.alter_table(name, rename={"note": "text"})
        publisher.publish({"id": len(wanted), "note": "late"}, key=b"k", headers={"a": b"\xff"})
        wanted.append(("late", b"k", [("a", b"\xff")]))

    found = sorted(read(client, name), key=lambda one: one.value["id"])
    assert repr([(one.value["text"], one.key, one.headers.items()) for one in found]) == repr(
        wanted
    )
    batches = client.subscribe(f"table={name}", follow=False).arrow()
    rows = sorted(pa.Table.from_batches(batches).to_pylist(), key=lambda row: row["id"])
    assert rows == [one.value for one in found]


def test_with_asyncio_and_no_schema(client, create, newsreel_broker):
    name = create(None)

    async def run():
        async with await newsreel.aio.connect(newsreel_broker.url) as other:
            async with other.publisher(f"table={name}") as publisher:
                await publisher.publish({"id": 1}, key=7, headers={"trace": "a"})
                await publisher.publish({"id": 2})
            return [one async for one in other.subscribe(f"table={name}", follow=False)]

    found = [(one.value, one.key, one.headers) for one in asyncio.run(run())]
    assert found == [({"id": 1}, 7, {"trace": "a"}), ({"id": 2}, None, {})]
    [batch] = client.subscribe(f"table={name}", follow=False).arrow()
    assert batch.to_pylist() == [{"id": 1}, {"id": 2}]
    client.alter_table(name, add={"id": "int"})
    assert [one.key for one in read(client, name, type=Id)] == [7, None]


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_key_column_gives_the_key_and_is_not_stored_twice(client, make_table, framing):
    day = datetime.date(2024, 1, 31)
    name = make_table({"id": "int", "day": "date"}, content_type=framing, key="day").name
    with client.publisher(f"table={name}") as publisher:
        publisher.publish({"id": 1, "day": day}, key=day)
        publisher.publish_batch(pa.table({"id": [2], "day": [day]}), key="day")
        publisher.publish({"id": 3})
        publisher.flush()
        assert not re.search(b'"v":1|_newsreel', stored(client, name))
        publisher.publish({"id": 4, "day": day}, headers={"a": "b"})
    for kind in (None, Id):
        assert [one.key for one in read(client, name, type=kind)] == [day, day, None, day]


def test_a_row_keeps_its_key_when_the_table_gets_another(client, create):
    name = create()

    def publish(number, key=None):
        with client.publisher(f"table={name}") as publisher:
            publisher.publish({"id": number, "note": f"n{number}"}, key=key)

    def rekey(column):
        [journal] = client.journals(f"table={name}")
        labels = {**journal.spec.labels, "key-column": column}
        client.apply(newsreel.JournalSpec(journal.name, labels, schema=journal.spec.schema))

    publish(0)
    publish(1, key="given")
    with client.subscribe(f"table={name}") as following:
        keys = [next(following).key, next(following).key]
        for number, column in ((2, "note"), (3, "id")):
            rekey(column)
            publish(number)
            keys.append(next(following).key)
    assert keys == [None, "given", "n2", 3]
    assert [one.key for one in read(client, name, type=Row)] == keys
    client.alter_table(name, rename={"note": "text"})
    assert [one.key for one in read(client, name)] == keys


def test_refusals_leave_the_publisher_usable(client, create):
    name = create(None)
    with client.publisher(f"table={name}") as publisher:
        with pytest.raises(newsreel.RecordError, match="only a JSON object"):
            publisher.publish([1], headers={"a": "b"})
        with pytest.raises(newsreel.RecordError, match="text or bytes"):
            publisher.publish({}, headers={"a": 1})
        publisher.publish([2], key="dealt by it")
    assert [(one.value, one.key) for one in read(client, name)] == [([2], None)]
    with pytest.raises(newsreel.InvalidInputError, match="is kept"):
        create({"_newsreel": "string"})
    spec = newsreel.JournalSpec(f"{name}x/a", {"table": f"{name}x"}, schema={"_newsreel": "int"})
    with pytest.raises(newsreel.InvalidInputError, match="is kept"):
        client.apply(spec)


def test_raw_appends_may_have_an_envelope(client, create):
    name = create()
    [journal] = client.journals(f"table={name}")
    with pytest.raises(newsreel.RecordError, match="malformed"):
        client.append(journal.name, b'{"id":1,"_newsreel":{"v":1,"headers":{"a":"b"}}}\n')
    client.append(journal.name, b'{"id": 1, "_newsreel": {"v": 1, "headers": [["a", "b"]]}}\n')
    [message] = read(client, name)
    assert (message.value, message.headers["a"]) == ({"id": 1}, "b")


def test_a_consumer_passes_them_on_and_dead_letters_leave_them_out(client, create, newsreel_broker):
    source, target, dead = create(None), create(None), f"d{uuid.uuid4().hex[:12]}"

    class Forward(Application):
        name = f"forward-{source}"
        sources = f"table={source}"
        store = JSONFile()
        message_type = Id
        dead_letters = f"table={dead}"

        def consume(self, shard, messages):
            for one in messages:
                shard.publish(f"table={target}", one.value, key=one.key, headers=one.headers)

    with client.publisher(f"table={source}") as publisher:
        publisher.publish({"id": 1}, key=b"k", headers=[("a", "1"), ("a", b"2")])
        publisher.publish({"id": "bad"}, key="k")
        publisher.publish({"id": 3})
    with Runner(Forward, newsreel_broker.url) as runner:
        runner.catch_up()
    assert [(one.value, one.key, one.headers) for one in read(client, target)] == [
        ({"id": 1}, b"k", [("a", "1"), ("a", b"2")]),
        ({"id": 3}, None, []),
    ]
    [letter] = read(client, dead)
    assert (letter.value["record"].strip(), letter.key) == ('{"id":"bad"}', None)
