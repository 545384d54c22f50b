"""Gathering for many journals: whenever it ends, everything leaves, once and in order."""

import asyncio
import collections
import contextlib
import random
import types

import pytest

import newsreel
from newsreel.client.blocking import inner
from newsreel.messages.options import PublishOptions
from newsreel.messages.publish import outbox as outbox_module
from newsreel.messages.publish.outbox import Outbox
from newsreel.messages.publish.publisher import Publisher
from newsreel.model.errors import ClosedError, JournalNotFoundError, TableChangedError
from newsreel.model.table import TableRecord
from newsreel.testing import wait_until

MANY = [f"j{n}" for n in range(33)]
LISTING = dict.fromkeys([*MANY, "idle"], types.SimpleNamespace(table=None))


class Client:
    """Appends end when the test says so."""

    def __init__(self):
        self.sent = collections.defaultdict(list)
        self.waiting = collections.deque()

    def _submit(self, journal, data, conditions):
        self.sent[journal].append(data)
        self.waiting.append(asyncio.get_running_loop().create_future())
        return self.waiting[-1]

    def acknowledge(self):
        while self.waiting:
            self.waiting.popleft().set_result(None)


@pytest.fixture
def endless(monkeypatch):
    """No gathering ends by itself."""
    monkeypatch.setattr(outbox_module, "_SECONDS_PER_JOURNAL", 3600)
    monkeypatch.setattr(outbox_module, "_LONGEST_GATHERING_SECONDS", 3600)


async def turns():
    """More turns of the loop than any chain of callbacks here takes."""
    for _ in range(10):
        await asyncio.sleep(0)


async def after_sending_to(journals):
    client = Client()
    outbox = Outbox(client, asyncio.get_running_loop().call_soon, None)
    for journal in journals:
        outbox.add(LISTING, journal, b"a")
    await turns()
    assert client.sent == {journal: [b"a"] for journal in journals}
    return client, outbox


async def test_few_journals_never_gather(endless):
    client, outbox = await after_sending_to(MANY[:32])
    outbox.add(LISTING, "j0", b"b")
    outbox.send_if_due()
    assert client.sent["j0"] == [b"a", b"b"]
    outbox.add(LISTING, "j0", b"c")
    await turns()
    assert client.sent["j0"] == [b"a", b"b", b"c"]


async def test_many_journals_gather_until_a_flush(endless):
    client, outbox = await after_sending_to(MANY)
    for frame in (b"b", b"c"):
        outbox.add(LISTING, "j0", frame)
        outbox.send_if_due()
        await turns()
    assert client.sent["j0"] == [b"a"]
    flush = asyncio.create_task(outbox.settle())
    await turns()
    assert client.sent["j0"] == [b"a", b"bc"]
    assert not flush.done()
    client.acknowledge()
    await flush
    assert outbox.settled_bytes == outbox.added_bytes
    assert not outbox.awaits_turn


async def test_a_full_buffer_ends_the_gathering_once_nothing_is_under_way(endless):
    client, outbox = await after_sending_to(MANY)
    outbox.add(LISTING, "j0", b"bbb")
    room = asyncio.create_task(outbox.room(2))
    await turns()
    assert client.sent["j0"] == [b"a"]
    client.acknowledge()
    await turns()
    assert client.sent["j0"] == [b"a", b"bbb"]
    assert not room.done()
    client.acknowledge()
    await turns()
    assert room.done()


async def test_slow_brokers_get_larger_appends_not_more(monkeypatch):
    monkeypatch.setattr(outbox_module, "_LONGEST_GATHERING_SECONDS", 0)
    client, outbox = await after_sending_to(MANY)
    for frame in (b"b", b"c"):
        for journal in [*MANY, "idle"]:
            outbox.add(LISTING, journal, frame)
        await turns()
    assert client.sent == {"idle": [b"b"], **{journal: [b"a"] for journal in MANY}}
    client.acknowledge()
    await turns()
    assert client.sent == {"idle": [b"b", b"c"], **{journal: [b"a", b"bc"] for journal in MANY}}


async def test_what_gathered_behind_a_failed_append_is_not_sent(endless):
    client, outbox = await after_sending_to(MANY)
    outbox.add(LISTING, "j0", b"b")
    outbox.add(LISTING, "j1", b"b")
    await turns()
    client.waiting.popleft().set_exception(error := JournalNotFoundError("gone"))
    asyncio.get_running_loop().call_soon(client.acknowledge)
    await outbox.settle()
    assert (client.sent["j0"], client.sent["j1"]) == ([b"a"], [b"a", b"b"])
    assert outbox.error is error


@pytest.mark.parametrize("seed", range(10))
async def test_everything_leaves_in_order_with_no_last_flush(seed, monkeypatch):
    monkeypatch.setattr(outbox_module, "_LONGEST_GATHERING_SECONDS", 0.001)
    generator, client, added = random.Random(seed), Client(), collections.defaultdict(bytes)
    outbox, waits = Outbox(client, asyncio.get_running_loop().call_soon, None), []
    for step in range(200):
        match generator.randrange(7) if step < 198 else 0:
            case 0 | 1:
                for journal in generator.sample(MANY, generator.choice([1, 33])):
                    outbox.add(LISTING, journal, b"%d," % step)
                    added[journal] += b"%d," % step
            case 2:
                outbox.send_if_due()
            case 3 if step < 150:
                wait = outbox.settle() if generator.random() < 0.5 else outbox.room(50)
                waits.append(asyncio.create_task(wait))
            case 4:
                client.acknowledge()
            case _:
                await asyncio.sleep(0)
    async with asyncio.timeout(30):
        while outbox.settled_bytes < outbox.added_bytes:
            client.acknowledge()
            await asyncio.sleep(0)
        await asyncio.gather(*waits)
    assert {journal: b"".join(parts) for journal, parts in client.sent.items()} == added


async def test_nothing_overtakes_what_a_table_may_still_refuse():
    old, new = (
        dict.fromkeys("ab", types.SimpleNamespace(table=TableRecord(name="t", id="id", version=at)))
        for at in (1, 2)
    )

    async def reroute(refused):
        assert refused.pieces == [("a", b"1", "key"), ("a", b"3", None)]
        return new, [("b", frames, note) for _, frames, note in refused.pieces]

    client = Client()
    outbox = Outbox(client, asyncio.get_running_loop().call_soon, reroute)
    for step in [(old, "a", b"1", "key"), (old, "b", b"2"), (old, "a", b"3"), (new, "b", b"4")]:
        outbox.add(*step)
        await turns()
    flush = asyncio.create_task(outbox.settle())
    for answer in (client.waiting[0], client.waiting[2]):
        client.waiting.remove(answer)
        answer.set_exception(TableChangedError("changed"))
    await turns()
    assert client.sent == {"a": [b"1", b"3"], "b": [b"2"]}
    client.acknowledge()
    await turns()
    assert b"".join(client.sent["b"]) == b"2134"
    assert not flush.done()
    client.acknowledge()
    await flush
    assert (outbox.error, outbox.settled_bytes) == (None, outbox.added_bytes)


@pytest.fixture
def gathering_table(make_table, endless, monkeypatch):
    """Any append starts a gathering, so two journals stand in for many."""
    monkeypatch.setattr(outbox_module, "_FEW_JOURNALS", 0)
    return make_table(partitions=2)


def stored(client, table):
    return sorted(m.value["id"] for m in client.subscribe(table.selector, follow=False))


def test_transactions_and_close_send_what_has_gathered(client, gathering_table):
    with client.publisher(gathering_table.selector) as publisher:
        with publisher.transaction():
            for id in range(10):
                publisher.publish({"id": id}, key=id)
        assert stored(client, gathering_table) == list(range(10))
        publisher.publish({"id": 10})
    assert stored(client, gathering_table) == list(range(11))


def test_a_lone_record_of_the_asyncio_publisher_leaves_at_once(client, make_table, monkeypatch):
    table, sent, submit = make_table(), [], inner(client).aio._submit
    monkeypatch.setattr(
        inner(client).aio, "_submit", lambda *what: sent.append(what[1]) or submit(*what)
    )

    async def publish():
        async with Publisher(inner(client).aio, table.selector, PublishOptions()) as publisher:
            for id in range(3):
                await publisher.publish({"id": id})
                assert sent == [b'{"id":0}\n']

    inner(client).thread.run(publish())
    assert sent == [b'{"id":0}\n', b'{"id":1}\n{"id":2}\n']


def test_closing_the_client_first_never_drops_a_record_silently(
    client, newsreel_broker, gathering_table
):
    with newsreel.connect(newsreel_broker.url) as own:
        publisher = own.publisher(gathering_table.selector)
        publisher.publish({"id": 0})
        wait_until(lambda: stored(client, gathering_table))
        publisher.publish({"id": 1})
    with contextlib.suppress(ClosedError):
        publisher.close()
        # Returning promises that everything is durable.
        assert stored(client, gathering_table) == [0, 1]
    with pytest.raises(ClosedError):
        publisher.publish({"id": 2})
