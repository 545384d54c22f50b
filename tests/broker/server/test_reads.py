import asyncio
import contextlib
import random

import psutil
import pytest

from newsreel.client.journals import JournalClient
from newsreel.model import errors
from newsreel.model.values import Chunk
from newsreel.testing import eventually
from tests.support.journals import make_journal, read_all, stored_bytes, stored_files
from tests.support.proxy import Proxy


@pytest.mark.parametrize("codec", ["NONE", "GZIP", "ZSTANDARD", "SNAPPY"])
async def test_any_range_reads_alike_from_store_and_spool(client, codec):
    name = await make_journal(client, length=200_000, fragment={"compression_codec": codec})
    rng = random.Random(codec)
    whole = b""
    for number in range(400):
        whole += (data := rng.randbytes(rng.randrange(3000)))
        await client.append(name, data)
        if number == 300:
            await client.flush(name)
    fragments = await client.fragments(name)
    assert [fragment.stored for fragment in fragments[-2:]] == [True, False]
    assert await client.fragments(name, fragments[1].begin + 1) == fragments[1:]
    for _ in range(40):
        begin, end = sorted(rng.randrange(len(whole) + 1) for _ in range(2))
        assert await read_all(client, name, begin, end=end) == whole[begin:end]
    assert await read_all(client, name, 5, end=len(whole) + 99) == whole[5:]


async def test_a_tail_waits_for_a_journal_that_has_no_bytes_yet(client):
    name = await make_journal(client, length=1024)
    assert await read_all(client, name) == b""
    lines = [b"line %d\n" % number for number in range(500)]
    tail = asyncio.create_task(read_all(client, name, end=len(b"".join(lines)), follow=True))
    for line in lines:
        await client.append(name, line)
    assert await tail == b"".join(lines)


async def test_reading_beyond_the_head_fails_unless_it_follows(client):
    name = await make_journal(client)
    await client.append(name, b"abc")
    assert await read_all(client, name, 3) == await read_all(client, name, -1) == b""
    with pytest.raises(errors.OffsetNotAvailableError) as refused:
        await read_all(client, name, 4)
    assert refused.value.head == 3
    async with contextlib.aclosing(client.read(name, 4, follow=True)) as tail:
        waiting = asyncio.ensure_future(anext(tail))
        await client.append(name, b"def")
        assert await waiting == Chunk(4, b"ef")


async def test_deleting_a_journal_ends_its_tails_and_keeps_its_bytes(client, newsreel_broker):
    name = await make_journal(client)
    spec = (await client.journal(name)).spec
    await client.append(name, b"abc")
    async with contextlib.aclosing(client.read(name, follow=True)) as tail:
        await anext(tail)
        await client.delete(name)
        with pytest.raises(errors.JournalNotFoundError):
            await anext(tail)
    await eventually(lambda: stored_bytes(newsreel_broker.store, name) == b"abc")
    await client.apply(spec)
    assert (await client.append(name, b"def")).begin == 3
    assert await read_all(client, name) == b"abcdef"


async def test_files_hold_exactly_the_journal_and_roll_by_length(client, newsreel_broker):
    name = await make_journal(client, length=1024)
    await asyncio.gather(*(client.append(name, b"%099d\n" % number) for number in range(100)))
    await client.flush(name)
    files = stored_files(newsreel_broker.store, name)
    assert all(1024 <= len(content) < 2200 for _, _, content in files[:-1])
    assert stored_bytes(newsreel_broker.store, name) == await read_all(client, name)


async def test_a_file_that_is_gone_is_reported_as_a_gap(client, newsreel_broker):
    name = await make_journal(client)
    for data in (b"one", b"two", b"three"):
        await client.append(name, data)
        await client.flush(name)
    (newsreel_broker.store / (await client.fragments(name))[1].path).unlink()
    with pytest.raises(errors.GapError) as gap:
        await read_all(client, name)
    assert (gap.value.begin, gap.value.end, gap.value.reason) == (3, 6, "lost")
    assert await read_all(client, name, skip_gaps=True) == b"onethree"


async def test_stalled_readers_hold_up_nobody_and_little_memory(broker, own_client):
    name = await make_journal(own_client, length=16 << 20)
    block = random.Random(0).randbytes(1 << 20)
    for _ in range(24):
        await own_client.append(name, block)
    await eventually(lambda: stored_files(broker.store, name))
    before = psutil.Process(broker.pid).memory_info().rss
    async with Proxy(broker.url) as proxy, JournalClient(proxy.url) as client:
        stalled = [client.read(name, (number % 2) * (17 << 20)) for number in range(199)]
        await asyncio.gather(*(anext(reader) for reader in stalled))
        assert await read_all(client, name) == block * 24
        assert proxy.answered_bytes < (24 << 20) + 199 * (1 << 20)
        assert psutil.Process(broker.pid).memory_info().rss - before < 199 * (1 << 20)
        for reader in stalled:
            await reader.aclose()


@pytest.mark.parametrize("sync", [False, True])
async def test_a_tail_gets_bursts_of_small_and_large_appends_whole(client, sync):
    name, rng = await make_journal(client, length=2_000_000, sync=sync), random.Random(3)
    sizes = [0, 1, 500, 500, 32 << 10, 33 << 10, 300 << 10]
    bursts = [[rng.randbytes(rng.choice(sizes)) for _ in range(n % 9)] for n in range(60)]
    whole = b"".join(data for burst in bursts for data in burst)
    tail = asyncio.create_task(read_all(client, name, end=len(whole), follow=True))
    for burst in bursts:
        await asyncio.gather(*[client.submit(name, data) for data in burst])
    assert await tail == whole


async def test_a_backlog_of_fragments_is_stored_under_the_right_sums(broker, own_client):
    name, rng = await make_journal(own_client, length=300_000), random.Random(4)
    parts = [rng.randbytes(rng.randrange(200_000)) for _ in range(100)]
    await asyncio.gather(*[own_client.submit(name, data) for data in parts])
    await own_client.flush(name)
    assert len(stored_files(broker.store, name)) > 10
    assert stored_bytes(broker.store, name) == b"".join(parts)
