"""Real brokers are killed, paused, damaged and replaced under writers and readers."""

import asyncio
import shutil

import pytest

from newsreel.client.journals import JournalClient
from newsreel.model import errors
from newsreel.model.values import Commit, Head
from newsreel.testing import Cluster, eventually
from tests.support.journals import (
    Load,
    alter,
    cut_at,
    make_journal,
    read_all,
    refusal,
    spool_files,
    stored_bytes,
)


async def follow(client, name, seen):
    async for chunk in client.read(name, follow=True):
        assert chunk.offset == len(seen)
        seen += chunk.data


async def test_a_killed_primary_goes_unnoticed_by_writers_and_readers(client, replicas):
    name = await make_journal(client, length=8192)
    await client.append(name, b"", set_registers={"owner": "me"})
    seen = bytearray()
    tail = asyncio.create_task(follow(client, name, seen))
    async with Load(client, [name], in_flight=64) as load:
        (await replicas(name))[0].kill()
        await load.progress(200)
    await load.check(client)
    await eventually(lambda: seen == load.expected(name))
    tail.cancel()
    assert (await client.head(name)).registers == {"owner": "me"}


async def test_all_replicas_killed_before_any_upload_lose_nothing(cluster, client, at_once):
    names = [await make_journal(client, sync=sync) for sync in (False, True, False)]
    async with Load(client, names, in_flight=64) as load:
        await at_once(*(broker.kill for broker in cluster.brokers))
        assert not list(cluster.store.rglob("*.gz"))
        await at_once(cluster.start)
        await load.progress()
    await load.check(client)


async def test_a_primary_woken_after_its_lease_commits_nothing_twice(cluster, client, replicas):
    name = await make_journal(client, length=8192)
    await client.append(name, b"")
    primary = (await replicas(name))[0]
    async with Load(client, [name], in_flight=64) as load:
        for _ in range(2):
            primary.pause()
            await load.progress(200)
            primary.resume()
            await load.progress(200)
            primary = (await replicas(name))[0]
    await load.check(client)
    await client.flush(name)
    assert stored_bytes(cluster.store, name) == load.expected(name)


async def test_a_call_that_a_stopping_primary_cuts_short_is_answered_by_the_next(tmp_path, at_once):
    with Cluster(tmp_path, args=["--drain-timeout=100ms"]) as cluster:
        async with JournalClient(cluster.url, timeout=60) as client:
            name = await make_journal(client, replication=2)
            await client.append(name, b"kept")
            primary, follower = map(cluster.broker, (await client.journal(name)).route)
            # The primary waits for the follower to confirm the head, until it closes their link.
            follower.pause()
            head = asyncio.create_task(client.head(name))
            await at_once(primary.terminate)
            follower.resume()
            assert (await head).offset == 4


@pytest.mark.parametrize("damage", [alter, cut_at])
async def test_a_damaged_replica_never_decides_the_head(cluster, client, replicas, at_once, damage):
    # With sync, the write-ahead log would mend it.
    name = await make_journal(client, replication=2, sync=False)
    damaged, sound = await replicas(name, 2)
    await client.append(name, b"first ")
    await client.append(name, b"victim")
    await at_once(*(broker.kill for broker in cluster.brokers))
    damage(spool_files(damaged)[-1], b"victim")
    await at_once(*(broker.start for broker in cluster.brokers if broker is not sound))

    async def refused_for_want_of_a_witness():
        async with JournalClient(damaged.url, timeout=1) as impatient:
            with pytest.raises(errors.NewsreelError) as refused:
                await impatient.append(name, b"would reuse an offset")
            with pytest.raises(errors.NewsreelError):
                await read_all(impatient, name, 6, end=12)
        return isinstance(refused.value, errors.HeadUnknownError) and sound.id in str(refused.value)

    await eventually(refused_for_want_of_a_witness)
    await at_once(sound.start)
    assert await client.append(name, b" last") == Commit(12, 17)
    assert await read_all(client, name) == b"first victim last"


async def test_bytes_given_up_by_a_reset_return_with_their_broker(cluster, client, replicas):
    name = await make_journal(client, replication=1)
    [only] = await replicas(name, 1)
    await client.append(name, b"stored ")
    await client.flush(name)
    await client.append(name, b"stranded ")
    only.kill()
    head = await client.reset_head(name)
    await client.append(name, b"later")
    with pytest.raises(errors.GapError) as gap:
        await read_all(client, name)
    assert (gap.value.begin, gap.value.end, gap.value.reason) == (7, head, "lost")
    await asyncio.to_thread(only.start)
    await eventually(lambda: stored_bytes(cluster.store, name).startswith(b"stored stranded "))
    assert await read_all(client, name, skip_gaps=True) == b"stored stranded later"


async def test_one_surviving_disk_is_enough(cluster, client, replicas, at_once):
    name = await make_journal(client)
    *wiped, _ = await replicas(name)
    await client.append(name, b"abc", set_registers={"owner": "me"})
    await at_once(*(broker.kill for broker in cluster.brokers))
    for broker in wiped:
        shutil.rmtree(broker.data)
    await at_once(cluster.start)
    assert await client.head(name) == Head(3, {"owner": "me"})
    assert await read_all(client, name) == b"abc"


async def test_four_of_five_brokers_are_replaced_under_load(cluster, client, at_once):
    for _ in range(2):
        await at_once(cluster.add)
    names = [await make_journal(client, length=4096) for _ in range(6)]
    async with JournalClient(cluster.url) as writer, Load(writer, names, pause=0.01) as load:
        leaving = cluster.brokers[:4]
        assert await at_once(*(broker.terminate for broker in leaving)) == [0] * 4
        assert not any(spool_files(broker) for broker in leaving)
        await at_once(*[cluster.add] * 4)
        await load.progress()
    staying = [broker for broker in cluster.brokers if broker.running]
    assert await at_once(*(broker.terminate for broker in staying)) == [0] * 5
    for name in names:
        assert stored_bytes(cluster.store, name) == load.expected(name)


async def test_a_stated_replication_refuses_appends_but_not_reads(cluster, client, replicas):
    name = await make_journal(client, replication=3)
    await client.append(name, b"abc")
    away = (await replicas(name))[1]
    await asyncio.to_thread(away.terminate)
    error = await refusal(cluster.url, lambda one: one.append(name, b"x"), "asks for 3 replicas")
    assert isinstance(error, errors.InsufficientBrokersError)
    assert await read_all(client, name) == b"abc"
    await asyncio.to_thread(away.start)
    assert await client.append(name, b"def") == Commit(3, 6)
