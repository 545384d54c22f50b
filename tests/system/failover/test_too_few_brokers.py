"""A cluster that has had several brokers keeps nothing on one disk, unless it is told to."""

import asyncio
import shutil
import subprocess
import sys

from newsreel.model import errors
from newsreel.model.values import Commit
from newsreel.testing import eventually
from tests.support.journals import Load, make_journal, read_all, refusal, stored_bytes


def shrink(broker, *flags):
    command = [sys.executable, "-m", "newsreel", "brokers", "shrink", f"--broker={broker.url}"]
    return subprocess.run([*command, *flags], input="", capture_output=True, text=True)


async def test_the_last_broker_refuses_appends_and_stores_what_it_holds(cluster, client, at_once):
    name = await make_journal(client)
    await client.append(name, b"abc")
    *dying, last = cluster.brokers
    await at_once(*(broker.kill for broker in dying))
    error = await refusal(last.url, lambda one: one.append(name, b"x"), "newsreel brokers shrink")
    assert isinstance(error, errors.InsufficientBrokersError)
    assert "fewer than two" in (await client.journal(name)).stalled
    assert await read_all(client, name) == b"abc"
    await eventually(lambda: stored_bytes(cluster.store, name) == b"abc")

    alone = await make_journal(client, replication=1)
    assert await client.append(alone, b"asked for") == Commit(0, 9)

    # The refusal outlasts the broker's memory, and a client that waits gets through by itself.
    await at_once(last.kill)
    await at_once(last.start)
    await refusal(last.url, lambda one: one.append(name, b"x"), "fewer than two")
    waiting = client.submit(name, b"def")
    await at_once(dying[0].start)
    assert await waiting == Commit(3, 6)
    assert not (await client.journal(name)).stalled


async def test_a_tail_outlasts_the_disk_of_the_last_broker(cluster, client, at_once):
    name = await make_journal(client)
    *dying, last = cluster.brokers
    async with Load(client, [name], in_flight=64) as load:
        await at_once(*(broker.kill for broker in dying))
        await eventually(lambda: stored_bytes(cluster.store, name))
        await at_once(last.kill)
        shutil.rmtree(last.data)
        await at_once(cluster.start)
        await load.progress()
    await load.check(client)
    await client.flush(name)
    assert stored_bytes(cluster.store, name) == load.expected(name)
    assert not list(cluster.store.glob(".newsreel/tails/*"))


async def test_a_cluster_that_is_shrunk_goes_on_alone_until_it_grows(cluster, client, at_once):
    name = await make_journal(client)
    await client.append(name, b"abc")
    *leaving, last = cluster.brokers
    refused = await asyncio.to_thread(shrink, last, "--yes")
    assert (refused.returncode, "still has several" in refused.stderr) == (1, True)
    await at_once(*(broker.terminate for broker in leaving))
    assert "Add --yes" in (await asyncio.to_thread(shrink, last)).stderr
    assert f"now {last.id} alone" in (await asyncio.to_thread(shrink, last, "--yes")).stdout
    assert await client.append(name, b"def") == Commit(3, 6)
    await asyncio.to_thread(leaving[0].start)
    await asyncio.to_thread(leaving[0].terminate)
    await refusal(last.url, lambda one: one.append(name, b"x"), "fewer than two")
    assert await read_all(client, name) == b"abcdef"
