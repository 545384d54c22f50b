"""Numbers, times and seeks against a plain reading of the same bytes, through real brokers."""

import asyncio
import bisect
import gzip
import itertools
import os
import random
import shutil
import time

import pytest
from msgspec.structs import replace

from newsreel.client.journals import JournalClient, marks, read_known, seek
from newsreel.formats.json.rows import JsonFraming
from newsreel.model.errors import DamagedDataError, HeadUnknownError
from newsreel.model.fragment import Codec
from newsreel.model.times import Times
from newsreel.records import seeker
from newsreel.records.index import read_index, write_index
from newsreel.records.marks import Mark
from newsreel.store.backends.folder import FolderStore
from newsreel.testing import BrokerProcess
from newsreel.wire import messages as wire
from tests.records.histories import committed_after_each, random_frames
from tests.support.journals import make_journal, read_all

FRAMING = JsonFraming()


def now():
    return time.time_ns() // 1000


async def times_of(client, name, offset=0):
    times = Times()
    async for chunk in read_known(client, name, offset, None, timed=True):
        assert chunk.times.offsets[0] == chunk.offset
        times.extend(chunk.times)
    return times


async def write_history(client, name, seed, files=6):
    """Appends that end anywhere, also inside a frame. Returns the frames, and their times."""
    chance = random.Random(seed)
    frames = random_frames(FRAMING, chance, 150)
    data, when = b"".join(frames), {}
    cuts = sorted({*chance.sample(range(1, len(data)), 30), len(data)})
    flushed = chance.sample(cuts[:-3], files)
    for begin, end in itertools.pairwise([0, *cuts]):
        before = now()
        await client.append(name, data[begin:end])
        when[end - 1] = before, now()
        if end in flushed:
            await client.flush(name)
    return frames, when


async def check_seeks(client, name, frames):
    ends = list(itertools.accumulate(map(len, frames), initial=0))
    totals, times = committed_after_each(FRAMING, frames), await times_of(client, name)
    head = await seek(client, name)
    assert (head.offset, head.number, head.count) == (ends[-1], totals[-1], totals[-1])
    assert (head.time, head.last_time) == (0, times.micros[-1])
    for offset in range(0, ends[-1] + 100, 211):
        place = bisect.bisect_right(ends, offset) - 1
        mark = await seek(client, name, offset=offset)
        assert (mark.offset, mark.number) == (ends[place], totals[place])
    for number in range(0, totals[-1], 3):
        place = bisect.bisect_right(totals, number) - 1
        mark = await seek(client, name, number=number)
        assert (mark.offset, mark.number) == (ends[place], totals[place])
        assert mark.time == times.at(ends[place + 1] - 1)
    for moment in [0, *times.micros[::3], *(one + 1 for one in times.micros[::4]), now() + 10**9]:
        place = sum(times.at(end - 1) < moment for end in ends[1:])
        mark = await seek(client, name, time=moment)
        assert (mark.offset, mark.number) == (ends[place], totals[place])
    found = await marks(client, name, 0, ends[-1])
    assert [mark.number for mark in found] == [totals[ends.index(one.offset)] for one in found]
    return list(times.offsets), list(times.micros)


@pytest.mark.parametrize("seed", range(3))
async def test_they_are_the_same_from_a_broker_and_from_a_copy_of_its_bucket(
    newsreel_broker, tmp_path, seed
):
    async with JournalClient(newsreel_broker.url) as client:
        name = await make_journal(client)
        frames, when = await write_history(client, name, seed)
        live = await check_seeks(client, name, frames)
        times = Times(*live)
        assert all(before <= times.at(offset) <= after for offset, (before, after) in when.items())
        await client.flush(name)
        assert await check_seeks(client, name, frames) == live
    shutil.copytree(newsreel_broker.store, tmp_path / "copy", copy_function=shutil.copy)
    async with JournalClient(f"file://{tmp_path}/copy") as client:
        assert await check_seeks(client, name, frames) == live


async def test_they_outlast_a_kill_and_the_loss_of_all_but_the_store(tmp_path):
    with BrokerProcess(tmp_path / "first", store=tmp_path / "store") as broker:
        async with JournalClient(broker.url) as client:
            name = await make_journal(client)
            frames, _ = await write_history(client, name, 7)
            live = await check_seeks(client, name, frames)
            broker.kill()
            broker.start()
            assert await check_seeks(client, name, frames) == live
        broker.terminate()
    with BrokerProcess(tmp_path / "second", store=tmp_path / "store") as broker:
        async with JournalClient(broker.url) as client:
            await client.restore()
            assert await check_seeks(client, name, frames) == live


async def test_files_with_no_index_get_one_when_it_is_first_needed(tmp_path):
    with BrokerProcess(tmp_path / "data") as broker:
        async with JournalClient(broker.url) as client:
            name = await make_journal(client)
            frames, _ = await write_history(client, name, 11)
            broker.terminate()
            indexes = broker.store / ".newsreel/index" / name
            shutil.rmtree(indexes)
            files = sorted((broker.store / name).rglob("*.gz"), key=lambda path: path.name)
            # As a copy leaves them: in no order, and one of them later than the next append.
            for file, age in zip(files, (900, 950, 700, 600, 500, 400, -3600), strict=True):
                os.utime(file, (int(time.time()) - age,) * 2)
            broker.start()
            await client.append(name, b"{}\n")
            await client.flush(name)
            assert len(list(indexes.iterdir())) == 1
            offsets, micros = await check_seeks(client, name, [*frames, b"{}\n"])
            assert len(list(indexes.iterdir())) == 8
            assert micros[0] == files[0].stat().st_mtime * 10**6
            assert (len(micros), offsets[-1]) == (6, int(files[-1].name[:16], 16))
            assert micros[-1] < now()


async def test_numbers_jump_past_lost_bytes_and_counts_do_not(tmp_path):
    with BrokerProcess(tmp_path / "data") as broker:
        async with JournalClient(broker.url) as client:
            name = await make_journal(client)
            await client.append(name, b"1\n2\n")
            await client.flush(name)
            await client.append(name, b"3\n")
            broker.kill()
            shutil.rmtree(broker.data / "spool")
            broker.start()
            assert (await seek(client, name, number=1)).offset == 2
            for beyond_the_store in ({"number": 2}, {"offset": 5}, {"time": now()}):
                with pytest.raises(HeadUnknownError):
                    await seek(client, name, **beyond_the_store)
            head = await client.reset_head(name)
            assert (await seek(client, name)).number == head
            await client.append(name, b"4\n")
            for _ in range(2):
                found = [await seek(client, name, number=number) for number in (1, 2, head + 1)]
                assert [(one.offset, one.number, one.count) for one in found] == [
                    (2, 1, 1),
                    (head, head, 2),
                    (head + 2, head + 1, 3),
                ]
                await client.flush(name)


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, get = [], FolderStore.get

    def counted(self, path, start=0):
        sizes.append(0)
        for piece in get(self, path, start):
            sizes[-1] += len(piece)
            yield piece

    monkeypatch.setattr(FolderStore, "get", counted)
    return sizes


@pytest.mark.parametrize("codec", [Codec.GZIP, Codec.ZSTANDARD, Codec.SNAPPY, Codec.NONE])
async def test_a_seek_reads_little_of_a_large_file(newsreel_broker, bytes_read, codec):
    chance = random.Random(1)
    data = b"".join(b'"%s"\n' % chance.randbytes(500).hex().encode() for _ in range(16_000))
    async with JournalClient(newsreel_broker.url) as client:
        name = await make_journal(client, fragment={"compression_codec": codec})
        await client.append(name, data)
        await client.flush(name)
        [file] = await client.fragments(name)
        assert await read_all(client, name, 9_000_001) == data[9_000_001:]
    async with JournalClient(f"file://{newsreel_broker.store}") as client:
        for number in (0, 9001, 15_999):
            bytes_read.clear()
            offset = (await seek(client, name, number=number)).offset
            assert offset == number * 1003
            assert await read_all(client, name, offset, end=offset + 1003) == data[offset:][:1003]
            assert sum(bytes_read) < 4 << 20
        path = newsreel_broker.store / file.path
        if codec == Codec.GZIP:
            path.write_bytes(gzip.compress(data, 1))
            assert await read_all(client, name, 9_000_001) == data[9_000_001:]
        elif codec == Codec.NONE:
            path.write_bytes(data[:9_000_100] + b"?" + data[9_000_101:])
            with pytest.raises(DamagedDataError, match="Restore it"):
                await read_all(client, name, 9_000_001, end=9_000_002)


async def test_a_seek_takes_a_few_requests_among_many_files(newsreel_broker, bytes_read):
    async with JournalClient(newsreel_broker.url) as client:
        name = await make_journal(client, length=1024)
        for _ in range(110):
            await client.append(name, b"%1023d\n" % 0)
        await client.flush(name)
        assert len(await client.fragments(name)) == 110
    for number in (0, 31, 32, 33, 77, 78, 109):
        async with JournalClient(f"file://{newsreel_broker.store}") as client:
            await client.head(name)
            bytes_read.clear()
            assert (await seek(client, name, number=number)).offset == number * 1024
            assert len(bytes_read) <= 7


async def test_a_seek_that_outlasts_patience_by_itself_is_answered(monkeypatch):
    """As one into a very long record does. Asking again cannot make it quicker."""
    monkeypatch.setattr(seeker, "_PATIENCE_SECONDS", 0.001)
    slow, mark = seeker.Seeker(None), Mark(9, 1, 1, 5, 4, [])

    async def counting(*_):
        for _ in range(20):
            slow.indexer.progress += 1
            await asyncio.sleep(0.001)
        return mark

    monkeypatch.setattr(slow, "_answer", counting)
    call = wire.Seek(0, "long/record", None, 1, None)
    assert mark in [await slow.answer(call, None) for _ in range(100)]


async def test_a_search_finds_the_first_of_two_files_that_were_counted_as_one(newsreel_broker):
    async with JournalClient(newsreel_broker.url) as client:
        name = await make_journal(client)
        for _ in range(3):
            await client.append(name, b"{}\n")
            await client.flush(name)
        stores = (await client.journal(name)).stores
    # As the third is written if the first two were one spool's file, which a close then cut.
    header, body = read_index(stores, name, 9)
    steps = [replace(step, ordinal=step.ordinal - 1) for step in header.reached.steps[1:]]
    write_index(
        stores[0], name, replace(header, reached=replace(header.reached, steps=steps)), body
    )
    async with JournalClient(f"file://{newsreel_broker.store}") as client:
        assert [(await seek(client, name, number=n)).offset for n in range(3)] == [0, 3, 6]
