import asyncio
from unittest.mock import AsyncMock

import pytest

from newsreel.cluster.keyspace.base import Delete, Put
from newsreel.cluster.membership import DuplicateMemberError
from newsreel.model.errors import NewerFormatError
from newsreel.testing import eventually


@pytest.fixture
def join(new_member, spawn):
    async def start(keyspace, id, **options):
        mirror, membership = new_member(keyspace, id, **options)
        spawn(mirror.run())
        await membership.join()
        return membership

    return start


async def test_members_see_each_other_join_drain_and_leave(keyspace, join, spawn):
    first, second = await join(keyspace, "z"), await join(keyspace, "a")
    running = spawn(first.run())
    await eventually(lambda: set(first.members) == {"a", "z"})
    await first.drain()
    await eventually(lambda: second.members["z"].value.draining)
    assert (first.oldest, second.oldest) == (True, False)
    await first.leave()
    await running
    await eventually(lambda: second.oldest)
    assert await keyspace.get(first.key) is None


async def test_a_live_id_is_refused_to_another_folder(sqlite_keyspace, join, spawn, monkeypatch):
    monkeypatch.setattr("newsreel.cluster.membership._EXPIRY_MARGIN_SECONDS", 0.2)
    holder = await join(sqlite_keyspace, "a")
    spawn(holder.run())
    before = await sqlite_keyspace.get(holder.key)
    with pytest.raises(DuplicateMemberError, match=r"live process at http://a .*another --id"):
        await join(sqlite_keyspace, "a", folder="other", ttl_seconds=0.1)
    assert await sqlite_keyspace.get(holder.key) == before


async def test_a_member_keeps_renewing_its_lease(sqlite_keyspace, join, spawn, monkeypatch):
    grant, renew = sqlite_keyspace.grant, AsyncMock(wraps=sqlite_keyspace.renew)
    # It renews as often as for a short lease, but no stall of the machine can cost it this one.
    monkeypatch.setattr(sqlite_keyspace, "grant", lambda _: grant(600))
    monkeypatch.setattr(sqlite_keyspace, "renew", renew)
    membership = await join(sqlite_keyspace, "a", ttl_seconds=0.1)
    spawn(membership.run())
    await eventually(lambda: renew.await_count >= 5)
    assert {call.args for call in renew.await_args_list} == {(membership.members["a"].lease,)}


async def test_a_dead_id_is_taken_once_its_lease_expires(keyspace, join):
    await join(keyspace, "a", ttl_seconds=0.5)
    successor = await join(keyspace, "a", folder="other")
    assert successor.members["a"].value.folder == "other"


async def test_a_restart_takes_its_id_at_once_and_a_live_copy_gives_way(keyspace, join):
    old = await join(keyspace, "a", ttl_seconds=600)
    new = await join(keyspace, "a")
    with pytest.raises(DuplicateMemberError, match="a copy of this data folder"):
        await old.run()
    await old.leave()
    assert (await keyspace.get(new.key)).lease == new.members["a"].lease
    assert (old.joined, new.joined) == (False, True)


async def put_newer_member(keyspace, id):
    lease = await keyspace.grant(600)
    await keyspace.transact({}, [Put(f"members/brokers/{id}", b'{"version":9}', lease)])
    return lease


async def test_a_newer_member_keeps_its_id_and_its_place(
    sqlite_keyspace, join, caplog, monkeypatch
):
    monkeypatch.setattr("newsreel.cluster.membership._EXPIRY_MARGIN_SECONDS", 0.1)
    lease = await put_newer_member(sqlite_keyspace, "a")
    before = await sqlite_keyspace.get("members/brokers/a")
    with pytest.raises(NewerFormatError, match=r"'members/brokers/a' .* version 9"):
        await join(sqlite_keyspace, "a", ttl_seconds=0.1)
    assert await sqlite_keyspace.get("members/brokers/a") == before

    caplog.clear()
    younger = await join(sqlite_keyspace, "b")
    assert "'members/brokers/a'" in caplog.text
    assert not younger.oldest
    await sqlite_keyspace.revoke(lease)
    await eventually(lambda: younger.oldest)


async def test_a_downgraded_member_joins_once_its_old_lease_ends(
    sqlite_keyspace, join, spawn, monkeypatch
):
    lease = await put_newer_member(sqlite_keyspace, "a")
    get = AsyncMock(wraps=sqlite_keyspace.get)
    monkeypatch.setattr(sqlite_keyspace, "get", get)
    joining = spawn(join(sqlite_keyspace, "a"))
    await eventually(lambda: get.await_count)
    await sqlite_keyspace.revoke(lease)
    assert (await joining).joined


async def test_a_lost_key_or_lease_is_put_back_as_it_was(keyspace, join, spawn):
    membership = await join(keyspace, "a")
    spawn(membership.run())
    await membership.drain()
    await keyspace.transact({}, [Delete(membership.key)])
    lease = (await eventually(lambda: keyspace.get(membership.key))).lease
    await keyspace.revoke(lease)
    entry = await eventually(lambda: keyspace.get(membership.key))
    assert entry.lease != lease
    await eventually(lambda: membership.members.revision("a") == entry.revision)
    assert membership.members["a"].value.draining


async def test_a_member_outlasts_an_outage_and_a_wipe(
    newsreel_etcd, open_etcd, join, spawn, caplog
):
    keyspace = await open_etcd(newsreel_etcd.url)
    stays = await join(keyspace, "a", ttl_seconds=2)
    leaves = await join(keyspace, "b")
    spawn(stays.run())
    await eventually(lambda: "b" in stays.members)
    newsreel_etcd.kill()
    await eventually(lambda: "cannot renew" in caplog.text)
    await leaves.leave()
    await asyncio.to_thread(newsreel_etcd.wipe)
    await eventually(lambda: list(stays.members) == ["a"])
    await eventually(lambda: "a" in stays.members and keyspace.renew(stays.members["a"].lease))
