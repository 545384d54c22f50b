"""Files that have no index, as release 0.1.0 and Gazette left them."""

import asyncio
import gzip
import hashlib
import itertools
import os
import random
import shutil
import time

import cramjam
import msgspec
import pytest

from newsreel.broker.storage.tails import delete_tail, store_tail, write_tail
from newsreel.client.journals import JournalClient, read_times, seek
from newsreel.model.epoch import FilePlan, Span
from newsreel.model.errors import InvalidSpecError, NewerFormatError, StoreError
from newsreel.model.fragment import Codec, fragment_path
from newsreel.model.spec import Flags, FragmentSpec, JournalSpec
from newsreel.model.times import Times
from newsreel.records import index
from newsreel.records.indexer import Indexer
from newsreel.testing import eventually
from tests.records.histories import random_frames
from tests.records.test_seeking import FRAMING, bytes_read, check_seeks
from tests.support.journals import make_journal, read_all

__all__ = ["bytes_read"]

LONG_AGO = int(time.time()) - 86400


def put(store, name, data, begin, end, codec=Codec.GZIP, pack=gzip.compress):
    """Each file is a second younger for each byte that it ends further on, up to an hour."""
    content = data[begin:end]
    path = store / fragment_path(name, "", begin, end, hashlib.sha1(content).hexdigest(), codec)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pack(content))
    os.utime(path, (LONG_AGO + min(end, 80_000),) * 2)


async def adopt(client, broker, data, ranges, *, mounted=False, **options):
    name = await make_journal(client, **({"flags": Flags.O_RDONLY} if mounted else {}))
    for begin, end in ranges:
        put(broker.store, name, data, begin, end, **options)
    if not mounted:
        await client.reset_head(name)
    return name


@pytest.fixture
async def client(newsreel_broker):
    async with JournalClient(newsreel_broker.url) as client:
        yield client


def indexes(broker, name):
    return sorted(int(path.name, 16) for path in broker.store.glob(f".newsreel/index/{name}/*"))


@pytest.mark.parametrize("seed", range(4))
async def test_overlapping_files(client, newsreel_broker, seed):
    chance = random.Random(seed)
    frames = random_frames(FRAMING, chance, 150)
    data = b"".join(frames)
    cuts = [0, *sorted(chance.sample(range(1, len(data)), 14)), len(data)]
    begins = [cuts[max(0, at - chance.randrange(3))] + chance.randrange(2) for at in range(15)]
    ranges = [(min(begin, cuts[at]), cuts[at + 1]) for at, begin in enumerate(begins)]
    name = await adopt(client, newsreel_broker, data, ranges, mounted=seed % 2)
    offsets = chance.sample(range(len(data)), 20)
    first_asked = [(await read_times(client, name, at, at + 1))[0].at(at) for at in offsets]
    times = Times(*await check_seeks(client, name, frames))
    assert first_asked == [times.at(at) for at in offsets]
    assert bool(indexes(newsreel_broker, name)) != seed % 2


async def test_numbers_go_on_in_a_file_that_overlaps_a_pruned_one(client, newsreel_broker):
    name = await adopt(client, newsreel_broker, b"1\n" * 100, [(0, 100), (50, 200)])
    assert len(await client.prune(name, end=100)) == 1
    for offset in (50, 60, 100, 120):
        for target in ({"offset": offset}, {"number": offset // 2}):
            mark = await seek(client, name, **target)
            assert (mark.offset, mark.number) == (offset, offset // 2)
    assert (await seek(client, name, number=0)).number == 25


@pytest.mark.parametrize("first", [0, 1000])
async def test_a_history_is_counted_only_as_far_as_needed(client, newsreel_broker, first):
    ranges = itertools.pairwise(range(first, first + 601, 10))
    name = await adopt(client, newsreel_broker, b"1\n" * 800, ranges)
    for target in ({"offset": first + 24}, {"number": 12}):
        mark = await seek(client, name, **target)
        assert (mark.offset, mark.number) == (first + 24, 12)
    assert (await seek(client, name, time=(LONG_AGO + first + 40) * 10**6)).number == 15
    assert len(await client.prune(name, before=LONG_AGO + first + 25)) == 2
    assert max(indexes(newsreel_broker, name)) <= first + 60
    assert (await seek(client, name)).number == 300


async def test_the_beginning_is_read_while_the_head_is_being_counted(
    client, newsreel_broker, monkeypatch
):
    ranges = itertools.pairwise(range(0, 601, 10))
    name = await adopt(client, newsreel_broker, b"1\n" * 300, ranges)
    stalled, resume, file_at = asyncio.Event(), asyncio.Event(), Indexer.file_at

    async def slow(self, offset, header=None):
        if 300 <= offset < 310:
            stalled.set()
            await resume.wait()
        return await file_at(self, offset, header)

    monkeypatch.setattr(Indexer, "file_at", slow)
    async with JournalClient(f"file://{newsreel_broker.store}") as bucket, asyncio.timeout(60):
        await eventually(lambda: bucket.journals(f"name={name}"))
        head = asyncio.create_task(seek(bucket, name))
        await stalled.wait()
        assert (await read_times(bucket, name, 0, 10))[0].at(0) == (LONG_AGO + 10) * 10**6
        assert (await seek(bucket, name, offset=24)).number == 12
        resume.set()
        assert (await head).number == 300


async def test_bytes_are_read_past_an_index_of_a_later_release(client, newsreel_broker):
    name, data = await make_journal(client), b"%1023d\n" % 0 * 3000
    await client.append(name, data)
    await client.flush(name)
    [path] = newsreel_broker.store.glob(f".newsreel/index/{name}/*")
    path.write_bytes(b"NINDEX\x63\x9c" + path.read_bytes()[8:])
    async with JournalClient(f"file://{newsreel_broker.store}") as bucket:
        assert await read_all(bucket, name, 5000) == data[5000:]
        with pytest.raises(NewerFormatError):
            await seek(bucket, name)


@pytest.mark.parametrize("has_times", [True, False])
def test_the_copy_of_a_tail_keeps_its_times_out_of_the_keyspace(tmp_path, has_times):
    store, size = f"file://{tmp_path}", 100_000
    times = Times(range(size), range(10**15, 10**15 + size))
    span, plan = Span("epoch", (), 0, size), FilePlan(1234.0, Codec.GZIP, "")
    copy = write_tail(store, span, plan, lambda: [b"\n" * size], times)
    assert len(msgspec.json.encode(copy)) < 500
    if not has_times:
        next(tmp_path.glob(".newsreel/tails/*.index")).unlink()
        times = Times([0], [1234 * 10**6])
    span = msgspec.structs.replace(span, copy=copy)
    assert store_tail([store], "rides", span).end == size
    _, body = index.read_index([store], "rides", size)
    assert [time for page in body.times for time in page.times().micros] == list(times.micros)
    delete_tail([store], span)
    assert not list(tmp_path.glob(".newsreel/tails/*"))


def snappy_in_odd_chunks(content):
    cuts = range(0, len(content), 100_003)
    return b"".join(bytes(cramjam.snappy.compress(content[at : at + 100_003])) for at in cuts)


@pytest.mark.parametrize(
    ("codec", "pack"), [(Codec.NONE, bytes), (Codec.SNAPPY, snappy_in_odd_chunks)]
)
async def test_a_seek_reads_little_of_a_large_one(client, newsreel_broker, bytes_read, codec, pack):
    chance = random.Random(1)
    data = b"".join(b'"%s"\n' % chance.randbytes(500).hex().encode() for _ in range(8000))
    name = await adopt(client, newsreel_broker, data, [(0, len(data))], codec=codec, pack=pack)
    assert (await seek(client, name)).number == 8000
    async with JournalClient(f"file://{newsreel_broker.store}") as bucket:
        await eventually(lambda: bucket.journals(f"name={name}"))
        for number in (1, 4500, 7999):
            bytes_read.clear()
            offset = (await seek(bucket, name, number=number)).offset
            assert offset == number * 1003
            assert await read_all(bucket, name, offset, end=offset + 1003) == data[offset:][:1003]
            assert sum(bytes_read) < 4 << 20


async def test_a_store_that_takes_no_index_is_read_and_later_pruned(client, newsreel_broker):
    name = await adopt(client, newsreel_broker, b"1\n" * 15, [(0, 10), (10, 20), (20, 30)])
    obstacle = newsreel_broker.store / ".newsreel/index" / name / f"{20:016x}"
    obstacle.mkdir(parents=True)
    assert (await seek(client, name, offset=24)).number == 12
    with pytest.raises(StoreError):
        await client.prune(name, end=20)
    obstacle.rmdir()
    assert len(await client.prune(name, end=20)) == 2
    header = index.read_header([f"file://{newsreel_broker.store}"], name, 20)
    assert header.reached.tally.number == 10


async def test_a_store_is_not_dropped_while_only_it_has_the_count(client, tmp_path):
    def spec(store):
        return JournalSpec(name, fragment=FragmentSpec(stores=(f"file://{tmp_path}/{store}/",)))

    for store in ("old", "new"):
        (tmp_path / store).mkdir()
    name = await make_journal(client, fragment={"stores": (f"file://{tmp_path}/old/",)})
    await client.append(name, b"1\n2\n")
    await client.flush(name)
    assert len(await client.prune(name, end=4)) == 1
    with pytest.raises(InvalidSpecError, match=f"Copy the folder .newsreel/index/{name}/"):
        await client.apply(spec("new"))
    shutil.copytree(tmp_path / "old/.newsreel/index", tmp_path / "new/.newsreel/index")
    await client.apply(spec("new"))
    assert (await seek(client, name)).number == 2


async def test_damaged_indexes_are_made_again(client, newsreel_broker):
    name = await make_journal(client)
    for _ in range(7):
        await client.append(name, b"1\n2\n")
        await client.flush(name)
    paths = sorted(newsreel_broker.store.glob(f".newsreel/index/{name}/*"))
    damages = (lambda _: b"", lambda data: data[:-5], lambda data: data[:20], bytes.swapcase)
    for path, damage in zip(paths[:4], damages, strict=True):
        path.write_bytes(damage(path.read_bytes()))
    for number in (3, 7, 1, 5, 9):
        assert (await seek(client, name, number=number)).offset == 2 * number
    store = f"file://{newsreel_broker.store}"
    counts = [index.read_index([store], name, end)[0].reached.tally.count for end in (4, 8, 12, 16)]
    assert counts == [2, 4, 6, 8]
