"""One broker, and what its process, its machine, its disk and its store can do to it."""

import asyncio
import random
import resource
import shutil
import socket

import pytest

from newsreel.client.journals import JournalClient
from newsreel.model import errors
from newsreel.model.spec import FragmentSpec, JournalSpec
from newsreel.model.values import Commit, Head
from newsreel.testing import BrokerProcess, StartError, eventually
from tests.support.journals import (
    Load,
    alter,
    cut_at,
    make_journal,
    read_all,
    spool_files,
    stored_bytes,
)


def reboot(broker):
    broker.env = {"_NEWSREEL_BOOT_ID": "after the power cut"}
    broker.start()


async def test_twenty_kills_lose_and_repeat_nothing(broker, own_client):
    names = [await make_journal(own_client, length=4096, sync=sync) for sync in (False, True)]
    rng = random.Random(20)
    async with Load(own_client, names, in_flight=64, pause=0) as load:
        for _ in range(20):
            await load.progress(rng.randrange(50, 500))
            await asyncio.to_thread(broker.kill)
            await asyncio.to_thread(broker.start)
        await load.progress()
    await load.check(own_client)
    assert broker.terminate() == 0
    assert spool_files(broker) == []
    for name in names:
        assert stored_bytes(broker.store, name) == load.expected(name)


async def test_a_kill_during_a_large_append_leaves_it_once(broker, own_client):
    name = await make_journal(own_client)
    await own_client.append(name, b"a")
    data = random.Random(0).randbytes(1 << 20) * 48
    outcome = own_client.submit(name, data)
    await eventually(lambda: any(file.stat().st_size > 1 << 20 for file in spool_files(broker)))
    broker.kill()
    await asyncio.to_thread(broker.start)
    assert await outcome == Commit(1, 1 + len(data))
    assert await read_all(own_client, name, 1) == data


@pytest.mark.parametrize("stop", ["kill", "terminate"])
async def test_registers_survive_a_restart(broker, own_client, stop):
    name = await make_journal(own_client)
    await own_client.append(name, b"abc", set_registers={"owner": "me"})
    getattr(broker, stop)()
    broker.start()
    assert await own_client.head(name) == Head(3, {"owner": "me"})


async def test_a_stopped_folder_can_be_moved(broker, own_client, tmp_path):
    name = await make_journal(own_client)
    await own_client.append(name, b"abc")
    broker.terminate()
    shutil.move(broker.data, tmp_path / "moved")
    with BrokerProcess(tmp_path / "moved") as moved:
        async with JournalClient(moved.url) as client:
            assert await client.append(name, b"def") == Commit(3, 6)
            assert await read_all(client, name) == b"abcdef"


async def test_a_power_cut_that_takes_all_unsynced_writes_loses_no_append(broker, own_client):
    names = [await make_journal(own_client) for _ in range(3)]
    for name in names:
        await own_client.append(name, b"abc", set_registers={"owner": "me"})
    broker.kill()
    first, second, _ = spool_files(broker)
    first.unlink()
    second.write_bytes(b"")
    await asyncio.to_thread(reboot, broker)
    for name in names:
        assert await own_client.head(name) == Head(3, {"owner": "me"})
        assert await own_client.append(name, b"def") == Commit(3, 6)
        assert await read_all(own_client, name) == b"abcdef"


async def test_after_a_reboot_only_unsynced_bytes_that_are_not_stored_need_an_operator(
    broker, own_client
):
    stored, unsynced = [await make_journal(own_client, sync=False) for _ in range(2)]
    for name in (stored, unsynced):
        await own_client.append(name, b"abc")
    await own_client.flush(stored)
    broker.kill()
    broker.args = ["--drain-timeout=1s"]
    await asyncio.to_thread(reboot, broker)
    assert await own_client.append(stored, b"def") == Commit(3, 6)
    assert await read_all(own_client, stored) == b"abcdef"
    with pytest.raises(errors.HeadUnknownError, match="reset-head"):
        await own_client.append(unsynced, b"def")
    assert await asyncio.to_thread(broker.terminate) == 1, "its spool is the only copy"
    await asyncio.to_thread(broker.start)

    head = await own_client.reset_head(unsynced)
    assert await read_all(own_client, unsynced, skip_gaps=True) == b"abc"
    assert await own_client.append(unsynced, b"def") == Commit(head, head + 3)
    assert stored_bytes(broker.store, unsynced) == b"abc"
    with pytest.raises(errors.GapError) as gap:
        await read_all(own_client, unsynced)
    assert (gap.value.begin, gap.value.end) == (3, head)
    assert await read_all(own_client, unsynced, skip_gaps=True) == b"abcdef"
    assert await own_client.reset_head(unsynced) == head + 3


@pytest.mark.parametrize("damage", [alter, cut_at])
async def test_a_damaged_spool_never_passes_for_the_whole_journal(broker, own_client, damage):
    # With sync, the write-ahead log would mend it.
    name = await make_journal(own_client, sync=False)
    await own_client.append(name, b"stored ")
    await own_client.flush(name)
    for data in (b"sound ", b"victim"):
        await own_client.append(name, data)
    broker.kill()
    damage(spool_files(broker)[-1], b"victim")
    await asyncio.to_thread(broker.start)
    with pytest.raises(errors.HeadUnknownError):
        await own_client.append(name, b"would reuse an offset")
    assert await read_all(own_client, name, end=7) == b"stored "
    with pytest.raises(errors.HeadUnknownError):
        await read_all(own_client, name)
    await own_client.reset_head(name)
    await eventually(lambda: not spool_files(broker))
    assert await read_all(own_client, name, skip_gaps=True) == b"stored sound "
    assert list((broker.data / "spool").glob("*.damaged"))


async def test_a_byte_that_flips_under_a_running_broker_is_mended_from_the_log(broker, own_client):
    name = await make_journal(own_client)
    await own_client.append(name, b"victim")
    alter(spool_files(broker)[-1], b"victim")
    assert await read_all(own_client, name) == b"victim"
    assert await own_client.append(name, b"!") == Commit(6, 7)


async def test_a_byte_that_flips_and_cannot_be_mended_is_not_served(broker, own_client):
    name = await make_journal(own_client, sync=False)
    await own_client.append(name, b"victim")
    alter(spool_files(broker)[-1], b"victim")
    # Which, depends on whether its end was proved before the damage was judged.
    with pytest.raises((errors.GapError, errors.HeadUnknownError)):
        await read_all(own_client, name)


async def test_a_disk_with_no_room_refuses_appends_and_loses_nothing(broker, own_client):
    name, other = await make_journal(own_client), await make_journal(own_client)
    await own_client.append(other, b"a")
    unlimited = resource.prlimit(broker.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(broker.pid, resource.RLIMIT_FSIZE, (1 << 19, unlimited[1]))
    await own_client.append(name, b"before")
    for size in (1 << 20, 3 << 20):
        with pytest.raises(errors.DiskError, match="Free space"):
            await own_client.append(name, b"x" * size)
    assert await own_client.append(other, b"b") == Commit(1, 2)
    assert await read_all(own_client, name) == b"before"
    resource.prlimit(broker.pid, resource.RLIMIT_FSIZE, unlimited)
    assert await own_client.append(name, b"x" * (3 << 20)) == Commit(6, 6 + (3 << 20))


async def test_a_broken_store_stops_appends_and_exit_is_bounded(tmp_path):
    args = ["--max-unstored=64KiB", "--drain-timeout=1s"]
    with BrokerProcess(tmp_path / "data", args=args) as broker:
        async with JournalClient(broker.url) as client:
            name = await make_journal(client)
            # A file where the journal's folder should be fails every upload, even for root.
            acknowledged = b"first"
            await client.append(name, acknowledged)
            (broker.store / "test").write_text("in the way")
            with pytest.raises(errors.StoreError, match="waits to be stored"):  # noqa: PT012
                for number in range(100):
                    await client.append(name, data := b"%8191d\n" % number)
                    acknowledged += data
            assert len(acknowledged) >= 64 << 10
            assert await read_all(client, name) == acknowledged
            assert broker.terminate() == 1
            assert "Keep the data folder" in broker.output()

            (broker.store / "test").unlink()
            reboot(broker)
            await client.append(name, b"last")
            await client.flush(name)
            assert stored_bytes(broker.store, name) == acknowledged + b"last"


@pytest.mark.parametrize("backup", [None, "older"])
async def test_a_lost_or_restored_keyspace_never_reuses_offsets(broker, own_client, backup):
    name = await make_journal(own_client)
    spec = (await own_client.journal(name)).spec
    await own_client.append(name, b"old ")
    broker.terminate()
    older = (broker.data / "keyspace.db").read_bytes()
    broker.start()
    await own_client.append(name, b"new")
    broker.terminate()
    (broker.data / "keyspace.db").unlink()
    if backup:
        (broker.data / "keyspace.db").write_bytes(older)
    await asyncio.to_thread(broker.start)
    await own_client.apply(spec)
    with pytest.raises(errors.HeadUnknownError, match="reset-head"):
        await own_client.append(name, b"!")
    assert await own_client.reset_head(name) >= 7
    await own_client.append(name, b"!")
    assert await read_all(own_client, name, skip_gaps=True) == b"old new!"


def test_a_broker_that_cannot_start_says_why(broker, tmp_path):
    def complaint(data, **options):
        with pytest.raises(StartError) as error:
            BrokerProcess(data, **options).start()
        assert "Traceback" not in str(error.value)
        return str(error.value)

    (tmp_path / "file").touch()
    assert "is in use. Stop what is listening" in complaint(tmp_path / "b", listen=broker.listen)
    assert "in use by another broker" in complaint(broker.data)
    assert "--data" in complaint(tmp_path / "file")
    broker.terminate()
    assert "is not this cluster's store" in complaint(broker.data, store=tmp_path / "elsewhere")


async def test_an_empty_mount_point_is_not_taken_for_the_store(broker, own_client, tmp_path):
    name = await make_journal(own_client)
    await own_client.append(name, b"old ")
    await own_client.flush(name)
    await own_client.append(name, b"new")
    broker.store.rename(tmp_path / "unmounted")
    broker.store.mkdir()
    with pytest.raises(errors.StoreError, match="Mount the store again"):
        await own_client.flush(name)
    with pytest.raises(errors.StoreError, match="Mount the store again"):
        await read_all(own_client, name)
    assert all((await own_client.store_health()).values())
    broker.store.rmdir()
    (tmp_path / "unmounted").rename(broker.store)
    await own_client.flush(name)
    assert stored_bytes(broker.store, name) == b"old new"


async def test_a_store_that_hangs_holds_up_no_other(tmp_path):
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    env = keys | {"AWS_EC2_METADATA_DISABLED": "true"}
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        BrokerProcess(tmp_path / "d", env=env) as broker,
    ):
        url = f"s3://lake/?region=test&endpoint=http://127.0.0.1:{silent.getsockname()[1]}"
        async with JournalClient(broker.url, timeout=5) as client:
            hung = [f"hung/{number}" for number in range(100)]
            fragment = FragmentSpec(stores=[url])
            await client.apply(*(JournalSpec(name, fragment=fragment) for name in hung))
            waiting = [client.submit(name, b"x") for name in hung]
            refusals = await asyncio.gather(*waiting, return_exceptions=True)
        assert all("s3://lake/" in str(error) for error in refusals)
        async with JournalClient(broker.url) as client:
            healthy = await make_journal(client)
            await client.append(healthy, b"abc")
            await client.flush(healthy)
        assert stored_bytes(broker.store, healthy) == b"abc"
