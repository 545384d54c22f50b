"""A request past a limit is refused for what it is, and a costly one lets the others by."""

import asyncio
import hashlib
import io

import msgspec
import pytest

from newsreel.client import writer
from newsreel.client.journals import JournalClient
from newsreel.model.errors import InvalidInputError, InvalidSpecError, LimitExceededError
from newsreel.model.fragment import Fragment
from newsreel.model.registers import Conditions
from newsreel.model.selector import MAX_TERMS, Selector, Term
from newsreel.model.spec import Change, JournalSpec
from newsreel.model.values import Commit
from newsreel.testing import BrokerProcess
from newsreel.wire import messages as wire
from newsreel.wire.frames import encode_frame
from newsreel.wire.link import Link
from tests.support.journals import make_journal, read_all

MIB = 1 << 20


@pytest.fixture
async def link(newsreel_broker):
    """It sends what a client would refuse to."""
    link = await Link.connect(newsreel_broker.url)
    yield link
    link.close()


@pytest.mark.parametrize(
    ("conditions", "cause"),
    [
        ({"set_registers": {f"r{n}": "v" * 1000 for n in range(17)}}, "would exceed 16384"),
        ({"set_registers": {f"r{n}": "v" * 1000 for n in range(9000)}}, "would exceed 16384"),
        ({"set_registers": {f"r{n}": None for n in range(20_000)}}, "at most 65536"),
        ({"check_registers": {f"r{n}": "v" * 1000 for n in range(9000)}}, "at most 65536"),
        ({"check_registers": {f"r{n}": "" for n in range(MAX_TERMS + 1)}}, "at most 65536"),
    ],
)
async def test_too_many_registers_fail_their_own_append_alone(client, conditions, cause):
    name = await make_journal(client)
    before = client.submit(name, b"a")
    refused = client.submit(name, b"b", **conditions)
    after = client.submit(name, b"c")
    with pytest.raises(LimitExceededError, match=cause):
        await refused
    assert (await before, await after) == (Commit(0, 1), Commit(1, 2))


async def test_the_broker_refuses_them_too_and_keeps_the_connection(client, link):
    name = await make_journal(client)
    opened = await link.call(wire.Open(0, name), wire.Opened)
    conditions = Conditions(remove=("r" * 60,) * 2000)
    with pytest.raises(LimitExceededError, match="at most 65536"):
        await link.call(wire.Append(0, name, 1, 1, 0, opened.position, b"x", conditions), object)
    with pytest.raises(InvalidSpecError, match="at most 262144 bytes"):
        await link.call(wire.Apply(0, [bytes(4 * MIB)]), object)
    with pytest.raises(InvalidInputError, match="Use 4 to 512 bytes"):
        await link.call(wire.Describe(0, "long" * (2 * MIB - 10)), object)
    assert await link.call(wire.Stat(0, name), dict) == {"offset": 0, "registers": {}}


@pytest.mark.parametrize("labels", [258, 270, 9000])
async def test_a_spec_past_its_limit_is_named_and_nothing_is_applied(client, labels):
    large = JournalSpec("limits/large", {f"l{n:04}": "v" * 1005 for n in range(labels)})
    with pytest.raises(InvalidSpecError, match="'limits/large': a spec holds at most 262144"):
        await client.apply(JournalSpec("limits/small"), large)
    assert await client.journals("prefix=limits/") == []


async def test_a_selector_may_have_just_so_many_values(client):
    name = await make_journal(client)
    names = ",".join([name, *(f"none/{n}" for n in range(MAX_TERMS - 1))])
    assert [one.name for one in await client.journals(f"name in ({names})")] == [name]
    with pytest.raises(LimitExceededError, match="at most 20,000 values"):
        await client.journals(f"name in ({names}),!table")


async def test_an_append_past_the_brokers_limit_is_refused_unread(tmp_path):
    class Unread(io.BytesIO):
        def read(self, size=-1):
            raise AssertionError("it was being sent")

    with BrokerProcess(tmp_path / "data", args=["--max-append=2MiB"]) as broker:
        async with JournalClient(broker.url) as client:
            name = await make_journal(client)
            ahead = client.submit(name, bytes(2 * MIB))
            large = client.submit(name, Unread(bytes(2 * MIB + 1)))
            behind = client.submit(name, b"x")
            assert await ahead == Commit(0, 2 * MIB)
            with pytest.raises(LimitExceededError, match=r"at most 2\.0 MiB\. Split this one"):
                await large
            with pytest.raises(LimitExceededError, match="one ahead of it was too large"):
                await behind
            assert await client.append(name, b"x") == Commit(2 * MIB, 2 * MIB + 1)


async def test_a_client_stages_no_more_at_once_than_a_broker_allows(newsreel_broker, monkeypatch):
    monkeypatch.setattr(wire, "MAX_STAGED_APPENDS_PER_CONNECTION", 2)
    staged, most, start = set(), [], writer.Link.start

    def watched(link, call, listener):
        if isinstance(call, wire.Stage | wire.Append):
            (staged.add if isinstance(call, wire.Stage) else staged.remove)(call.stage)
            most.append(len(staged))
        start(link, call, listener)

    monkeypatch.setattr(writer.Link, "start", watched)
    async with JournalClient(newsreel_broker.url) as client:
        names = [await make_journal(client) for _ in range(5)]
        commits = await asyncio.gather(*(client.append(name, bytes(MIB + 1)) for name in names))
    assert commits == [Commit(0, MIB + 1)] * 5
    assert max(most) <= 2


async def test_thousands_of_requests_in_one_write_are_all_answered_in_order(client, link):
    name = await make_journal(client)
    since = (await link.call(wire.Open(0, name), wire.Opened)).position
    answers = asyncio.Queue()
    for n in range(5000):
        link.start(wire.Append(0, name, 1, n + 1, n, since, b"x"), answers.put_nowait)
    assert [(await answers.get()).begin for _ in range(5000)] == list(range(5000))


async def test_a_cheap_call_is_answered_before_the_listings_sent_ahead_of_it(broker, own_client):
    await own_client.apply(*(JournalSpec(f"many/{n}") for n in range(500)))
    link, answers = await Link.connect(broker.url), asyncio.Queue()
    nothing = Selector((Term("table", "none"),))
    calls = [wire.ListJournals(0, nothing, "") for _ in range(200)] + [wire.Describe(0, "many/0")]
    for call in calls:
        link.start(call, answers.put_nowait)
    order = [(await answers.get()).id for _ in calls]
    link.close()
    assert order.index(calls[-1].id) < 100


async def test_a_listing_shows_all_of_an_apply_or_none(own_client):
    await own_client.apply(*(JournalSpec(f"many/{n:04}") for n in range(1500)))
    ends = ["many/0000", "many/1499"]

    async def flip():
        for n in range(30):
            specs = [JournalSpec(name, {"round": str(n)}) for name in ends]
            await own_client.apply(*(Change(spec.name, spec) for spec in specs))

    flipping = asyncio.create_task(flip())
    while not flipping.done():
        listed = await own_client.journals()
        assert listed[0].spec.labels == listed[-1].spec.labels
    await flipping


async def test_many_small_files_are_left_to_the_reader(broker, own_client):
    folder = broker.store / "small/files"
    folder.mkdir(parents=True)
    digest = hashlib.sha1(b"x").hexdigest()
    for offset in range(300):
        (folder / f"{offset:016x}-{offset + 1:016x}-{digest}.raw").write_bytes(b"x")
    await own_client.apply(JournalSpec("small/files", flags="O_RDONLY"))
    link = await Link.connect(broker.url)
    read = wire.Read(0, "small/files", 0, 300, False, MIB, delegate=True)
    answers = asyncio.Queue()
    link.start(read, answers.put_nowait)
    files = msgspec.msgpack.decode((await answers.get()).value, type=list[Fragment])
    link.close()
    assert [file.begin for file in files] == list(range(256))
    assert await read_all(own_client, "small/files") == b"x" * 300


async def test_each_of_many_readers_of_one_journal_gets_every_byte(client):
    name = await make_journal(client)

    async def follow():
        return b"".join([one.data async for one in client.read(name, 0, end=40_002, follow=True)])

    readers = [asyncio.create_task(follow()) for _ in range(600)]
    parts = [b"a", b"b" * 40_000, b"c"]
    for part in parts:
        await client.append(name, part)
    assert set(await asyncio.gather(*readers)) == {b"".join(parts)}


async def test_a_broker_shows_life_while_it_works_through_requests_with_no_answers(newsreel_broker):
    notices = asyncio.Queue()
    link = await Link.connect(newsreel_broker.url)
    link._timer.cancel()  # It must send no ping.
    link._intake.add = lambda messages: list(map(notices.put_nowait, messages))
    # The first may be for its greeting.
    async with asyncio.timeout(60):
        while notices.qsize() < 2:
            link.send_frame(encode_frame(wire.Credit(1, 1)) * 1000)
            await asyncio.sleep(0.05)
    assert notices.get_nowait() == notices.get_nowait() == wire.Pong()
    link.close()
