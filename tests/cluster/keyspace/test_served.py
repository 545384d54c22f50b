"""What the keyspace that brokers serve must do beyond the contract."""

import asyncio

from newsreel.cluster.keyspace import served
from newsreel.cluster.keyspace.base import Delete, Put


def state_of(update):
    return {entry.key: entry.value for entry in update.changed}


async def test_it_reaches_only_the_consumers_keys(sqlite_keyspace, served_keyspace):
    await sqlite_keyspace.transact({}, [Put("journals/a", b"theirs")])
    await served_keyspace.transact({}, [Put("app/a", b"ours"), Delete("journals/a")])
    assert state_of(await served_keyspace.range("")) == {"app/a": b"ours"}
    assert sorted(state_of(await sqlite_keyspace.range(""))) == ["consumers/app/a", "journals/a"]


async def test_a_snapshot_of_many_pages_is_of_one_moment(served_keyspace, monkeypatch):
    monkeypatch.setattr(served, "MAX_PAGE_BYTES", 400)
    await served_keyspace.transact({}, [Put(f"k{n}", b"0") for n in range(10)])

    async def write_both_ends():
        for n in range(1, 50):
            await served_keyspace.transact({}, [Put(key, b"%d" % n) for key in ("k0", "k9")])

    writing = asyncio.create_task(write_both_ends())
    while not writing.done():
        state = state_of(await served_keyspace.range(""))
        assert (len(state), state["k0"]) == (10, state["k9"])


async def test_a_watcher_that_falls_behind_gets_a_snapshot(served_keyspace):
    updates = served_keyspace.watch("")
    await anext(updates)
    for n in range(300):
        await served_keyspace.transact({}, [Put("a", b"%d" % n, await served_keyspace.grant(60))])
    update = await anext(updates)
    assert (update.snapshot, state_of(update)) == (True, {"a": b"299"})
    await updates.aclose()
