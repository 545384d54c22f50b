"""A primary checks the appends to a table that state no stamp."""

import asyncio
import itertools
import random
import secrets
import struct

import pytest

import newsreel
from newsreel import Commit, JournalSpec, RecordError
from newsreel.client.journals import JournalClient, submit_content
from newsreel.formats import framing
from newsreel.model.registers import Conditions
from newsreel.wire import messages as wire
from newsreel.wire.errors import JoinedError, OutOfOrderError
from newsreel.wire.link import Link
from tests.support.journals import append_unchecked, read_all
from tests.support.proxy import Proxy

ROW = b'{"n":1}\n'
BAD = b'{"n":"x"}\n'


@pytest.fixture
async def client(newsreel_broker):
    async with newsreel.aio.connect(newsreel_broker.url) as client:
        yield client


@pytest.fixture
async def table(client):
    name = f"t{secrets.token_hex(4)}"
    return await client.create_table(name, schema={"n": "bigint", "m": "int"}, partitions=1)


@pytest.fixture
def name(table):
    return table.journals[0]


@pytest.fixture
async def send(newsreel_broker, name):
    """Appends as a client of release 0.1.0 does, unless it is given `parts`."""
    link = await Link.connect(newsreel_broker.url)
    since = (await link.call(wire.Open(0, name), wire.Opened)).position

    async def send(sequence, after, data, **more):
        answer = asyncio.get_running_loop().create_future()
        link.start(wire.Append(0, name, 1, sequence, after, since, data, **more), answer.set_result)
        return await answer

    yield send
    link.close()


async def test_only_a_stamp_or_no_content_spares_an_append_the_check(client, name):
    with pytest.raises(RecordError, match=r"record 2 of .* takes bigint") as refusal:
        await client.append(name, ROW + BAD, set_registers={"a1": "b"})
    assert (refusal.value.journal, refusal.value.number) == (name, 2)
    assert await client.append(name, b"", set_registers={"c1": "d"}) == Commit(0, 0)
    assert (await client.head(name)).registers == {"c1": "d"}
    assert await append_unchecked(client, name, BAD) == Commit(0, len(BAD))


async def test_a_journal_is_checked_from_when_it_joins_a_table(client):
    name = f"t{secrets.token_hex(4)}"
    await client.apply(JournalSpec(name))
    await client.append(name, b"text\n")
    await client.apply(JournalSpec(name, {"table": name}))
    with pytest.raises(RecordError):
        await client.append(name, b"text\n")


@pytest.mark.parametrize("seed", range(3))
async def test_each_caller_gets_its_own_answer_in_order(newsreel_broker, table, name, seed):
    """Among lost answers, with appends that would complete each other, and stamped ones."""
    rng, sent = random.Random(seed), []
    async with Proxy(newsreel_broker.url) as proxy, JournalClient(proxy.url) as client:
        for n in range(400):
            row, draw = b'{"n":%d}\n' % n, rng.random()
            if draw < 0.04:
                sent += [(None, client.submit(name, half)) for half in (row[:4], row[4:])]
            elif draw < 0.1:
                stamp = Conditions(table=(table.id, table.version))
                sent.append((row, submit_content(client, name, row, stamp)))
            else:
                data = b"" if draw < 0.15 else row * (400 if draw < 0.18 else 1)
                sent.append((data, client.submit(name, data)))
            if rng.random() < 0.1:
                await asyncio.sleep(0.002)
            if n % 100 == 50:
                proxy.cut()
        answers = await asyncio.gather(*(one for _, one in sent), return_exceptions=True)
        good = [data for data, _ in sent if data is not None]
        assert await read_all(client, name) == b"".join(good)
    assert [isinstance(one, RecordError) for one in answers] == [data is None for data, _ in sent]
    ends = itertools.accumulate(map(len, good), initial=0)
    commits = [one for one in answers if isinstance(one, Commit)]
    assert commits == [Commit(*pair) for pair in itertools.pairwise(ends)]


async def test_a_repeat_gets_its_old_answer_though_the_table_has_changed(client, table, send):
    new = b'{"new":1}\n'
    assert (await send(1, 0, ROW)).end == len(ROW)
    assert "no column 'new'" in str(await send(2, 1, new))
    await client.alter_table(table.name, drop="n", add={"new": "int"})
    assert (await send(1, 0, ROW)).begin == 0
    assert isinstance(await send(2, 1, new), RecordError)
    assert "has been dropped" in str(await send(3, 2, ROW))
    assert (await send(4, 3, new)).begin == len(ROW)


async def test_nothing_overtakes_appends_that_must_be_sent_apart(send):
    assert isinstance(await send(1, 0, ROW + BAD, parts=wire.pack_sizes([ROW, BAD])), JoinedError)
    assert isinstance(await send(2, 1, ROW), OutOfOrderError)
    assert "do not add up" in str(await send(3, 0, ROW, parts=wire.pack_sizes([ROW, ROW])))
    assert (await send(4, 0, ROW)).begin == 0


async def test_raw_appends_never_hear_that_their_table_changed(client, table, name):
    async def alter():
        for old, new in itertools.pairwise(["m", "m1", "m2", "m3", "m4", "m5"]):
            await client.alter_table(table.name, rename={old: new})

    altering, size = asyncio.create_task(alter()), 0
    while not altering.done():
        size += len(data := ROW * 1000)
        assert (await client.append(name, data)).end == size
    await altering


async def test_a_large_append_is_checked_to_its_end_while_others_land(
    newsreel_broker, client, name
):
    rows = ROW * 200_000
    refused, behind = client.submit(name, rows + BAD), client.submit(name, b'{"n":2}\n')
    async with JournalClient(newsreel_broker.url) as other:
        count = 0
        while not refused.done():
            await other.append(name, ROW)
            count += 1
    assert refused.exception().number == 200_001
    await behind
    assert (await read_all(client, name)).replace(b'{"n":2}\n', b"") == ROW * count
    commit = await client.append(name, rows)
    assert commit.end - commit.begin == len(rows)


async def test_a_withdrawn_append_never_lands(newsreel_broker, client, name):
    link = await Link.connect(newsreel_broker.url)
    since = (await link.call(wire.Open(0, name), wire.Opened)).position
    first = wire.Append(0, name, 1, 1, 0, since, ROW * 100_000)
    answer = asyncio.get_running_loop().create_future()
    link.start(first, print)
    link.start(wire.Append(0, name, 1, 2, 0, since, ROW), answer.set_result)
    link.cancel(first.id)
    assert (await answer).begin == 0
    link.close()


class Fixed(newsreel.Framing):
    content_type = "application/x-only-here"

    def encode(self, value, uuid=None):
        return struct.pack("<q", value["n"])

    def acknowledgement(self, uuid):
        raise NotImplementedError

    def split(self, data):
        return range(8, len(data) + 1, 8)

    def decode(self, frame):
        return {"n": struct.unpack("<q", frame)[0]}, None


async def test_the_client_checks_by_a_framing_that_the_broker_lacks(client, monkeypatch):
    name = f"t{secrets.token_hex(4)}"
    labels = {"table": name, "content-type": Fixed.content_type}
    await client.apply(JournalSpec(name, labels, schema={"n": "int", "m": "int"}))
    with pytest.raises(RecordError, match="neither its broker nor this client"):
        await client.append(name, bytes(8))
    monkeypatch.setitem(framing._registered, Fixed.content_type, Fixed)
    await client.alter_table(name, drop="m")
    parts = [bytes(8), bytes(3), bytes(5), struct.pack("<q", 1 << 40), bytes(16)]
    sent = (client.submit(name, part) for part in parts)
    first, short, rest, large, last = await asyncio.gather(*sent, return_exceptions=True)
    assert (first, last) == (Commit(0, 8), Commit(8, 24))
    assert ["cut short" in str(short), "cut short" in str(rest), "takes int" in str(large)] == [
        1
    ] * 3
