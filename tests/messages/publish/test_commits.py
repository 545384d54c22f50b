"""Transactions that go through a coordinator, on real brokers."""

import asyncio
import shutil
import uuid

import pytest
from msgspec.structs import replace

import newsreel.aio
from newsreel.client.journals import source_of
from newsreel.formats import uuids
from newsreel.formats.json.rows import JsonFraming
from newsreel.messages.options import PublishOptions
from newsreel.messages.publish import acks, committing
from newsreel.messages.publish.acks import commit_acks, remembered_answer
from newsreel.messages.publish.publishing import Publishing
from newsreel.model.coordination import TRANSACTIONS, log_for
from newsreel.model.errors import (
    HeadUnknownError,
    InvalidInputError,
    NotAllowedError,
    OutcomeUnknownError,
    ProtocolError,
    UnavailableError,
)
from newsreel.model.spec import FragmentSpec, JournalSpec
from newsreel.model.transactions import Idempotency, Part
from newsreel.testing import BrokerProcess, eventually
from newsreel.wire import messages as wire
from tests.support.proxy import Proxy

IDS = list(range(12))
FRAMING = JsonFraming()


@pytest.fixture
async def client(newsreel_broker):
    async with newsreel.aio.connect(newsreel_broker.url) as client:
        yield client


async def make(client, partitions=3):
    name = f"t{uuid.uuid4().hex[:12]}"
    await client.create_table(name, partitions=partitions)
    return f"table={name}", [one.name for one in await client.journals(f"table={name}")]


async def visible(client, selector):
    async with client.subscribe(selector, follow=False) as messages:
        return sorted([one.value["id"] async for one in messages])


async def write(publisher, ids=IDS, before_commit=None):
    async with publisher.transaction():
        for id in ids:
            await publisher.publish({"id": id}, key=id)
        await publisher.flush()
        if before_commit:
            await before_commit()


async def write_once(client, selector, ids, idempotency):
    core = Publishing(client, asyncio.get_running_loop().call_soon, selector, PublishOptions())
    await core.refresh()
    try:
        transaction = core.begin()
        for id in ids:
            core.add({"id": id}, id)
        return await core.commit(transaction, idempotency)
    finally:
        await core.close()


async def open_rows(client, journals, id=0):
    """One row in each, and the ACKs that would commit them."""
    producer = uuids.Producer()
    for name in journals:
        await client.append(name, FRAMING.encode({"id": id}, producer.next(uuids.CONTINUE_TXN)))
    return dict.fromkeys(journals, FRAMING.acknowledgement(producer.next(uuids.ACK_TXN)))


async def test_a_publisher_that_hears_no_answer_rolls_nothing_back(client):
    selector, _ = await make(client)
    async with Proxy(client.url) as proxy, newsreel.aio.connect(proxy.url, timeout=0.3) as own:

        async def lose_answers():
            proxy.lose_answers = True

        publisher = await own.publisher(selector).__aenter__()
        with pytest.raises(OutcomeUnknownError, match="in all of its journals or in none"):
            await write(publisher, before_commit=lose_answers)
        proxy.lose_answers = False
        with pytest.raises(OutcomeUnknownError):
            await write(publisher, [99])
    await eventually(lambda: _shows(client, selector, IDS))


async def _shows(client, selector, ids):
    return await visible(client, selector) == ids


async def test_a_cancelled_commit_goes_on_ahead_of_the_next_transaction(client, monkeypatch):
    selector, _ = await make(client)
    is_called, may_go = asyncio.Event(), asyncio.Event()

    async def slowly(*arguments):
        is_called.set()
        await may_go.wait()
        return await acks.decide(*arguments)

    monkeypatch.setattr(committing, "decide", slowly)
    async with client.publisher(selector) as publisher:
        first = asyncio.create_task(write(publisher, IDS[:6]))
        await is_called.wait()
        first.cancel()
        await asyncio.wait([first])
        async with publisher.transaction():
            for id in IDS[6:]:
                await publisher.publish({"id": id}, key=id)
            # Rows that overtook the first ACKs would now be in their journals.
            await visible(client, selector)
            may_go.set()
    assert await visible(client, selector) == IDS


async def test_a_refused_commit_shows_nothing_now_or_later(client):
    selector, journals = await make(client)
    spec = (await client.journal(journals[1])).spec
    publisher = await client.publisher(selector, refresh_seconds=999).__aenter__()
    with pytest.raises(NotAllowedError, match="read-only"):
        await write(publisher, IDS, lambda: client.apply(replace(spec, flags="O_RDONLY")))
    await client.apply(spec)
    # It could not roll back there, so its next ACK would commit those rows.
    with pytest.raises(NotAllowedError):
        await write(publisher)
    assert await visible(client, selector) == []


async def test_a_transaction_that_loses_a_partition_is_made_again_in_the_others(client):
    selector, journals = await make(client)
    async with client.publisher(selector, refresh_seconds=999) as publisher:
        await write(publisher, IDS, lambda: client.delete(journals[1]))
    assert await visible(client, selector) == IDS


async def test_acks_that_their_writer_has_logged_pass_over_a_deleted_journal(client):
    selector, journals = await make(client)
    frames = await open_rows(client, journals)
    await client.delete(journals[0])
    assert sorted(await commit_acks(client, frames, {})) == journals[1:]
    assert await visible(client, selector) == [0, 0]


@pytest.mark.parametrize("limit", [1 << 20, 150], ids=["compressed", "split"])
async def test_the_acks_of_thousands_of_tasks_commit(client, monkeypatch, limit):
    selector, journals = await make(client, 4)
    frames = await open_rows(client, journals)
    others = [uuids.Producer().next(uuids.ACK_TXN) for _ in range(6000 if limit > 150 else 0)]
    more = b"".join(map(FRAMING.acknowledgement, others))
    monkeypatch.setattr(acks, "MAX_PACKED_ACK_BYTES", limit)
    sizes, insist = [], acks._insist
    monkeypatch.setattr(acks, "_insist", lambda r, c: sizes.append(len(c.parts)) or insist(r, c))
    await commit_acks(client, {name: more + ack for name, ack in frames.items()}, {})
    assert sizes == ([4] if others else [2, 2])
    assert await visible(client, selector) == [0] * 4


@pytest.mark.parametrize("parts", [[("a", 1), ("b", 5)], [("a", 2), ("a", 2)], [("a", 1 << 40)]])
async def test_a_commit_that_does_not_add_up_is_refused(client, parts):
    call = wire.Commit(0, [Part(f"nowhere-{name}", size) for name, size in parts], b"four")
    with pytest.raises(InvalidInputError, match="Nothing was committed"):
        await source_of(client).call(call, object)


async def test_a_broker_that_does_not_know_a_request_is_said_to_be_older(client):
    class Later(wire.Call, tag=120):
        pass

    with pytest.raises(ProtocolError, match="Upgrade every broker"):
        await source_of(client).call(Later(0), object)


@pytest.mark.parametrize("partitions", [1, 3])
async def test_a_key_commits_once_in_each_table(client, partitions):
    (selector, journals), (other, _) = await make(client, partitions), await make(client)
    assert await remembered_answer(client, "order 7", journals[:1]) is None
    keys = [Idempotency("order 7", b"digest", b"%d" % number) for number in range(4)]
    outcomes = await asyncio.gather(*(write_once(client, selector, IDS, key) for key in keys))
    first = keys[outcomes.index(None)]
    assert [one for one in outcomes if one] == [first] * 3
    assert await remembered_answer(client, "order 7", journals[-1:]) == first
    assert await write_once(client, other, IDS, keys[0]) is None
    assert await visible(client, selector) == await visible(client, other) == IDS
    with pytest.raises(InvalidInputError, match="cannot be kept"):
        await write_once(client, other, IDS, Idempotency("k" * 2000))


@pytest.mark.long
async def test_a_journal_that_takes_no_ack_holds_up_only_its_own_transactions(tmp_path):
    """Its epoch is closed, and cannot open while a file lies where its store's notes belong."""
    store = tmp_path / "elsewhere"
    store.mkdir()
    sick = JournalSpec("b/sick", fragment=FragmentSpec(stores=[store.as_uri()]))
    with BrokerProcess(tmp_path / "data") as broker:
        async with newsreel.aio.connect(broker.url, timeout=1.5) as client:
            await client.apply(JournalSpec("a/well"), sick, JournalSpec("c/well"))
            frames = await open_rows(client, ["a/well", "b/sick"], 1)
            await client.suspend("b/sick", force=True)
            await client.flush("b/sick")
            (store / ".newsreel").rename(store / "aside")
            (store / ".newsreel").touch()
            with pytest.raises(OutcomeUnknownError, match=r"is committed.*'b/sick'"):
                await commit_acks(client, frames, {})
            with pytest.raises(UnavailableError, match="earlier transaction"):
                await commit_acks(client, dict.fromkeys(frames, b"\n"), {})
            await commit_acks(client, await open_rows(client, ["a/well", "c/well"], 2), {})
            assert await visible(client, "") == [1, 2, 2]
        broker.kill()
        (store / ".newsreel").unlink()
        (store / "aside").rename(store / ".newsreel")
        async with newsreel.aio.connect(broker.start().url) as client:
            await eventually(lambda: _shows(client, "", [1, 1, 2, 2]))


@pytest.mark.long
async def test_an_operator_who_gives_up_a_disk_has_transactions_again(tmp_path):
    with BrokerProcess(tmp_path / "data") as broker:
        async with newsreel.aio.connect(broker.url) as client:
            selector, journals = await make(client)
            async with client.publisher(selector) as publisher:
                await write(publisher)
        broker.kill()
        shutil.rmtree(tmp_path / "data/spool")
        async with newsreel.aio.connect(broker.start().url) as client:
            with pytest.raises(HeadUnknownError, match=log_for(TRANSACTIONS, journals[0])):
                await commit_acks(client, dict.fromkeys(journals, b"\n"), {})
            heads = {name: await client.reset_head(name) for name in journals}
            async with client.publisher(selector) as publisher:
                await write(publisher)
            async with client.subscribe(selector, start=heads, follow=False) as messages:
                assert sorted([one.value["id"] async for one in messages]) == IDS
