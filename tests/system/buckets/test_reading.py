"""Reading history from the bucket: beside a broker, and with none."""

import asyncio
import datetime
import gzip
import random
import re
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

import newsreel
from newsreel import FragmentSpec, GapError, JournalSpec, NotAllowedError
from newsreel.store.fragments import list_fragments
from newsreel.tables.making import ensure_table
from newsreel.testing import wait_until
from tests.support.proxy import Proxy
from tests.system.buckets.history import noted, read, write

BY_HOUR = (
    'date={{ .Spool.FirstAppendTime.Format "2006-01-02" }}/'
    'hour={{ .Spool.FirstAppendTime.Format "15" }}'
)


@pytest.fixture
def bucket(s3, s3_broker):
    with newsreel.connect(s3_broker.bucket) as bucket:
        yield bucket


@pytest.mark.parametrize(
    ("codec", "extension", "magic"),
    [
        ("NONE", ".raw", b""),
        ("GZIP", ".gz", b"\x1f\x8b"),
        ("ZSTANDARD", ".zst", b"\x28\xb5\x2f\xfd"),
        ("SNAPPY", ".sz", b"\xff\x06\0\0sNaPpY"),
        ("GZIP_OFFLOAD_DECOMPRESSION", "", b"\x1f\x8b"),
    ],
)
def test_codecs_and_hive_paths(client, bucket, s3, name, codec, extension, magic):
    began = datetime.datetime.now(datetime.UTC)
    content = write(
        client, name, 2, 150_000, compression_codec=codec, path_postfix_template=BY_HOUR
    )
    hours = {f"{at:date=%F/hour=%H}" for at in (began, datetime.datetime.now(datetime.UTC))}
    prefix = bucket.url.partition("?")[0].removeprefix(f"s3://{s3.bucket}/") + name + "/"
    first, _ = s3.client.list_objects_v2(Bucket=s3.bucket, Prefix=prefix)["Contents"]
    path = re.fullmatch(rf"{prefix}(.*)/0{{16}}-0+249f0-[0-9a-f]{{40}}{extension}", first["Key"])
    assert path[1] in hours
    stored = s3.client.get_object(Bucket=s3.bucket, Key=first["Key"])
    body = stored["Body"].read()
    assert body.startswith(magic)
    assert stored.get("ContentEncoding") == (None if extension else "gzip")
    if codec.startswith("GZIP"):
        assert gzip.decompress(body) == content[:150_000]
    noted(bucket, name)
    for reader in (client, bucket):
        assert read(reader, name) == content
        assert read(reader, name, 299_990) == content[299_990:]


async def test_history_bypasses_the_broker_and_joins_the_tail(client, s3_broker, name):
    content = write(client, name, 6, 1 << 20, length=1 << 20, compression_codec="NONE")
    rng = random.Random(1)
    live = [rng.randbytes(rng.randrange(1, 400)) for _ in range(60)]
    total = len(content) + sum(map(len, live))

    def keep_writing():
        for number, data in enumerate(live):
            client.append(name, data)
            if number % 20 == 10:
                client.flush(name)

    received = bytearray()
    async with Proxy(s3_broker.url) as proxy, newsreel.aio.connect(proxy.url) as reader:
        writing = asyncio.create_task(asyncio.to_thread(keep_writing))
        async for chunk in reader.read(name, 0, end=total, follow=True):
            assert chunk.offset == len(received)
            received += chunk.data
        await writing
    assert received == content + b"".join(live)
    assert 0 < proxy.answered_bytes < total // 100


def test_a_reader_needs_no_key_of_its_own(client, name, s3):
    content = write(client, name, 2, 300_000)
    command = [sys.executable, "-m", "newsreel", "journals", "read", name, "--broker", client.url]
    wrong = s3.environment | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert subprocess.run(command, env=wrong, capture_output=True, check=True).stdout == content


def test_reading_from_a_time(client, name):
    write(client, name, 1)
    since = int(time.time()) + 1
    wait_until(lambda: time.time() > since, what="the next second")
    client.append(name, b"later")
    assert client.offset_at(name, since) == 1000
    client.flush(name)
    assert client.offset_at(name, since) == 1000
    assert client.offset_at(name, since - 3600) == 0
    assert client.offset_at(name, since + 3600) == 1005


def test_several_stores(client, bucket, s3, name, tmp_path, verify):
    old, new = (tmp_path / "old").as_uri() + "/", s3.new_url()
    content = write(client, name, 2, stores=[old])
    client.apply(JournalSpec(name, fragment=FragmentSpec(stores=[new, old])))
    client.append(name, b"moved")
    client.flush(name)
    assert [file.begin for file in list_fragments([old], name)] == [0, 1000]
    assert [file.begin for file in list_fragments([new], name)] == [2000]
    assert read(client, name) == content + b"moved"
    assert verify(client.url, name) == []
    with newsreel.connect(new) as alone:
        noted(alone, name)
        assert read(alone, name) == content + b"moved"
    assert len(client.prune(name, begin=1000, end=2005)) == 2
    assert [file.begin for file in list_fragments([new, old], name)] == [0]


def test_following_a_bucket(client, bucket, name):
    content = write(client, name, 1)
    noted(bucket, name)
    chunks = bucket.read(name, follow=True)
    assert next(chunks).data == content
    for data in (b"one", b"two"):
        commit = client.append(name, data)
        client.flush(name)
        assert next(chunks) == newsreel.Chunk(commit.begin, data)
    chunks.close()


def test_a_bucket_tells_what_was_pruned_and_takes_no_writes(client, bucket, name, command):
    content = write(client, name, 4)
    client.prune(name, end=1000)
    client.prune(name, begin=2000, end=3000)
    noted(bucket, name)
    wait_until(lambda: len(bucket.journal(name).gaps) == 2, what="the note of the pruning")
    with pytest.raises(GapError, match=r"2000 to 3000 .* were pruned"):
        read(bucket, name)
    assert read(bucket, name, skip_gaps=True) == content[1000:2000] + content[3000:]
    assert name in command(bucket.url, "journals", "list", name).out
    assert (
        "can only be read"
        in command(bucket.url, "journals", "prune", name, "--end", 2000, fails=True).err
    )
    with pytest.raises(NotAllowedError):
        bucket.append(name, b"x")
    with pytest.raises(NotAllowedError):
        bucket.apply(replace(bucket.journal(name).spec, sync=True))
    assert len(client.fragments(name)) == 2


def test_rolled_back_messages_stay_invisible_in_a_bucket(client, bucket, name):
    table = ensure_table(client, name, {"id": "int"})
    with client.publisher(table.selector) as publisher:
        publisher.publish({"id": 1})

        def abandon():
            with publisher.transaction():
                publisher.publish({"id": 2})
                publisher.flush()
                raise KeyError

        with pytest.raises(KeyError):
            abandon()
        with publisher.transaction():
            publisher.publish({"id": 3})
    [journal] = table.journal_names
    client.flush(journal)
    noted(bucket, journal)
    assert b'"id":2' in read(bucket, journal)
    assert [one.value["id"] for one in bucket.subscribe(table.selector, follow=False)] == [1, 3]
    assert bucket.journal(journal).spec.schema == {"id": "int"}


def test_a_subscription_to_a_bucket_takes_up_a_later_journal(client, bucket, name):
    table = ensure_table(client, name.replace("/", "_"), None)
    noted(bucket, table.journal_names[0])
    with bucket.subscribe(table.selector, refresh_seconds=0.05) as messages:
        assert messages.poll(0) == []
        added = ensure_table(client, table.name, None, partitions=2).journal_names[1]
        client.append(added, b'{"id":1}\n')
        client.flush(added)
        assert [(one.journal, one.value) for one in messages.poll(60)] == [(added, {"id": 1})]
