import asyncio
import contextlib
import itertools

import psutil
import pytest

from newsreel.client.journals import JournalClient
from newsreel.model.spec import JournalSpec
from newsreel.testing import BrokerProcess, EtcdProcess, StartError, eventually, wait_until
from newsreel.wire.addresses import split_address
from tests.support.journals import Load, make_journal, read_all, stored_bytes


async def test_any_broker_takes_any_request(cluster, client, replicas):
    name = await make_journal(client, replication=1)
    for number, broker in enumerate(cluster.brokers):
        async with JournalClient(broker.url) as direct:
            assert (await direct.append(name, b"%d" % number)).begin == number
        for other in cluster.brokers:
            async with JournalClient(other.url) as direct:
                assert await read_all(direct, name) == b"012"[: number + 1]
    await client.flush(name)
    newcomer = await asyncio.to_thread(cluster.add)
    async with JournalClient(newcomer.url) as direct:
        assert await read_all(direct, name) == b"012"
        assert sorted(broker.zone for broker in await direct.brokers()) == ["a", "a", "b", "c"]
    assert len({broker.zone for broker in await replicas(await make_journal(client))}) == 3


async def test_a_reader_goes_to_the_replica_in_its_zone(client, replicas):
    name = await make_journal(client)
    primary, near, _ = await replicas(name)
    await client.append(name, b"abc")
    async with (
        JournalClient(primary.url, zone=near.zone) as reader,
        contextlib.aclosing(reader.read(name, 0, follow=True)) as tail,
    ):
        assert (await anext(tail)).data == b"abc"
        await client.append(name, b"def")
        assert (await anext(tail)).data == b"def"
        ports = {one.raddr.port for one in psutil.Process().net_connections() if one.raddr}
        assert split_address(near.url)[1] in ports


async def test_a_broker_that_does_not_belong_is_refused(cluster, client, tmp_path, at_once):
    def refusal(data, **options):
        with pytest.raises(StartError) as error:
            BrokerProcess(
                data, **{"etcd": cluster.etcd.url, "store": cluster.store} | options
            ).start()
        assert "Traceback" not in str(error.value)
        return str(error.value)

    def wait_for_etcd(data, etcd):
        broker = BrokerProcess(data, etcd=etcd, store=cluster.store)
        with broker.start(wait=False):
            wait_until(lambda: "Waiting up to" in broker.output())
            assert broker.running
            return broker.output()

    stopped = cluster.brokers[2]
    stopped.terminate()
    with EtcdProcess(tmp_path / "etcd") as other:
        with BrokerProcess(tmp_path / "founder", etcd=other.url, store=tmp_path / "lake"):
            pass
        echo, twin, unshared, storeless, foreign, unreachable = await at_once(
            lambda: refusal(tmp_path / "echo", args=["--advertise", cluster.brokers[0].url]),
            lambda: refusal(tmp_path / "twin", id=cluster.brokers[0].id),
            lambda: refusal(tmp_path / "unshared", store=tmp_path / "own"),
            lambda: refusal(tmp_path / "storeless", store=None),
            lambda: refusal(stopped.data, etcd=other.url),
            lambda: wait_for_etcd(tmp_path / "unreachable", stopped.url),
        )
    assert "already has the address" in echo
    assert "belongs to a live process" in twin
    assert "same shared --store" in unshared
    assert "Add --store" in storeless
    assert "from another cluster" in foreign
    assert "etcd" in unreachable.rpartition("to start:")[2]
    assert "belongs to a broker of an etcd cluster" in refusal(stopped.data, etcd=None, store=None)
    stopped.start()

    async def all_are_back():
        return len(await client.brokers()) == 3

    await eventually(all_are_back)


async def test_a_flush_keeps_its_goal_while_epochs_keep_changing(cluster, client):
    name = await make_journal(client)

    async def keep_changing():
        for sync in itertools.cycle((True, False)):
            await client.apply(JournalSpec(name, sync=sync))
            await client.head(name)

    async with Load(client, [name]) as load:
        changing = asyncio.create_task(keep_changing())
        for _ in range(3):
            await load.progress()
            so_far = load.expected(name)
            await client.flush(name)
            assert stored_bytes(cluster.store, name).startswith(so_far)
        changing.cancel()
