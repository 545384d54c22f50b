import asyncio
import json
import signal
import urllib.request

from newsreel.client.journals import JournalClient
from newsreel.model import errors
from newsreel.model.spec import JournalSpec
from newsreel.testing import eventually
from tests.support.journals import Load, make_journal, read_all, stored_bytes, stored_files


def compact(etcd):
    def post(path, body):
        request = urllib.request.Request(f"{etcd.url}/v3/kv/{path}", json.dumps(body).encode())
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)

    post("compaction", {"revision": post("range", {"key": "AA=="})["header"]["revision"]})


async def test_open_journals_keep_working_without_etcd(cluster, client, at_once):
    busy, closed = await make_journal(client, length=4096), await make_journal(client)
    async with Load(client, [busy]) as load:
        for broker in cluster.brokers:
            async with JournalClient(broker.url) as direct:
                await direct.journal(closed)  # No broker can hear of it later.
        cluster.etcd.kill()
        files = len(stored_files(cluster.store, busy))
        await eventually(lambda: len(stored_files(cluster.store, busy)) > files + 2)
        for broker in cluster.brokers:
            async with JournalClient(broker.url) as newcomer:
                assert len(await newcomer.journals()) == 2
                assert load.expected(busy).startswith((await read_all(newcomer, busy))[:1000])
        async with JournalClient(cluster.url, timeout=2) as impatient:
            refusals = await asyncio.gather(
                impatient.append(closed, b"x"),
                impatient.apply(JournalSpec("needs/etcd")),
                return_exceptions=True,
            )
        assert [type(error) for error in refusals] == [errors.UnavailableError] * 2
        assert all("etcd" in str(error) for error in refusals)
        await load.progress()
        await at_once(cluster.etcd.start)
        await client.append(closed, b"x")
    await load.check(client)


async def test_after_a_wipe_appends_wait_for_a_reset_and_reuse_no_offset(cluster, client, at_once):
    name = await make_journal(client)
    spec = (await client.journal(name)).spec
    await client.append(name, b"never stored ")
    await at_once(cluster.etcd.wipe)
    await client.apply(spec)
    refusals = []

    async def keep_trying():
        while True:
            try:
                async with JournalClient(cluster.url) as writer:
                    if refusals:
                        return await writer.append(name, b"after")
                    await writer.head(name)
            except (errors.HeadUnknownError, errors.JournalNotFoundError) as error:
                if isinstance(error, errors.HeadUnknownError):
                    refusals.append(error)
            await asyncio.sleep(0.01)

    writer = asyncio.create_task(keep_trying())
    await eventually(lambda: len(refusals) > 2)
    assert f"reset-head {name}" in str(refusals[-1])
    await client.reset_head(name)
    assert (await writer).begin >= len(b"never stored ")
    await eventually(lambda: stored_bytes(cluster.store, name) == b"never stored ")
    assert await read_all(client, name, skip_gaps=True) == b"never stored after"


async def test_brokers_converge_after_a_pause_a_restart_and_a_compaction(cluster, at_once):
    awake, _, paused = cluster.brokers
    paused.pause()
    specs = [JournalSpec(f"many/{number:04}") for number in range(5000)]
    async with JournalClient(awake.url, timeout=120) as client:
        await client.apply(*specs)
        await at_once(cluster.etcd.restart)
        await at_once(lambda: compact(cluster.etcd))
    paused.resume()

    async def views():
        found = []
        for broker in cluster.brokers:
            async with JournalClient(broker.url) as client:
                found.append(await client.journals())
        agreed = found[0] == found[1] == found[2]
        return agreed and all(len(journal.route) == 3 for journal in found[0]) and found[0]

    assert [journal.spec for journal in await eventually(views, 120)] == specs
    async with JournalClient(paused.url) as client:
        assert (await client.append("many/4999", b"x")).end == 1


async def test_after_a_wipe_the_store_still_has_what_restore_needs(cluster, client, at_once):
    async def noted():
        async with JournalClient(cluster.store.as_uri()) as bucket:
            return [journal.name for journal in await bucket.journals()]

    used, unused, deleted = [await make_journal(client) for _ in range(3)]
    await client.append(used, b"abc")
    await client.delete(deleted)
    kept = sorted([used, unused])

    async def only_the_kept_are_noted():
        return await noted() == kept

    async def all_rejoined():
        return len(await client.brokers()) == 3 and not await client.journals()

    await eventually(only_the_kept_are_noted)
    await at_once(cluster.etcd.wipe)
    await eventually(all_rejoined)
    assert [restored.name for restored in await client.restore()] == kept
    await eventually(lambda: stored_bytes(cluster.store, used) == b"abc")
    assert (await client.append(used, b"def")).begin >= 3


async def test_a_broker_stopped_without_etcd_stores_what_it_can(cluster, client, replicas, at_once):
    name = await make_journal(client)
    await client.append(name, b"abc")
    primary = (await replicas(name))[0]
    cluster.etcd.kill()
    primary.send_signal(signal.SIGTERM)
    await eventually(lambda: stored_bytes(cluster.store, name) == b"abc")
    await at_once(cluster.etcd.start)
    assert (await client.append(name, b"def")).begin == 3
