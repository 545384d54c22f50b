"""What every back end must do. Each test runs on SQLite and on a real etcd."""

import asyncio
import contextlib
import random

import pytest

from newsreel.cluster.keyspace.base import (
    MAX_TRANSACTION_BYTES,
    MAX_TRANSACTION_OPERATIONS,
    Delete,
    Entry,
    LeaseExpiredError,
    Put,
)
from newsreel.model.errors import ClosedError, InvalidInputError, LimitExceededError
from newsreel.testing import eventually


async def contents(keyspace, prefix=""):
    return {entry.key: entry.value for entry in (await keyspace.range(prefix)).changed}


async def test_a_key_keeps_its_creation_revision_until_it_is_deleted(keyspace):
    assert await keyspace.get("a") is None
    first = await keyspace.transact({}, [Put("a", b"1")])
    second = await keyspace.transact({}, [Put("a", b"")])
    assert await keyspace.get("a") == Entry("a", b"", second, first)
    await keyspace.transact({}, [Delete("a")])
    assert await keyspace.get("a") is None
    third = await keyspace.transact({}, [Put("a", b"\0\xff")])
    assert await keyspace.get("a") == Entry("a", b"\0\xff", third, third)
    assert 0 < first < second < third == await keyspace.revision()


async def test_one_failed_expectation_stops_every_operation(keyspace):
    revision = await keyspace.transact({"a": 0}, [Put("a", b"1"), Put("b", b"1")])
    operations = [Put("a", b"2"), Delete("b")]
    for expect in ({"a": 0}, {"a": revision, "b": revision + 1}, {"absent": revision}):
        assert await keyspace.transact(expect, operations) is None
    assert await contents(keyspace) == {"a": b"1", "b": b"1"}
    assert await keyspace.transact({"a": revision, "absent": 0}, operations) == revision + 1
    assert await contents(keyspace) == {"a": b"2"}


async def test_a_transaction_that_changes_nothing_keeps_the_revision(keyspace):
    revision = await keyspace.transact({}, [Put("a", b"1")])
    assert await keyspace.transact({"a": revision}, []) == revision
    assert await keyspace.transact({}, [Delete("absent")]) == revision


async def test_a_range_is_ordered_and_takes_its_prefix_literally(keyspace):
    keys = ["a/é", "a/2", "a0", "a/%", "a/10", "a", "a/\U0001f39e", "é/1", "ê"]
    revision = await keyspace.transact({}, [Put(key, b"") for key in keys])
    assert list(await contents(keyspace, "a/")) == ["a/%", "a/10", "a/2", "a/é", "a/\U0001f39e"]
    assert list(await contents(keyspace, "a/%")) == ["a/%"]
    assert list(await contents(keyspace, "é")) == ["é/1"]
    empty = await keyspace.range("b")
    assert (empty.revision, list(empty.changed), empty.snapshot) == (revision, [], True)


async def test_a_range_may_be_larger_than_any_one_reply(keyspace):
    expected = {f"large/{n}": bytes([n]) * 900_000 for n in range(6)}
    for key, value in expected.items():
        await keyspace.transact({}, [Put(key, value)])
    for batch in range(20):
        puts = [Put(f"small/{batch}/{n}", b"x") for n in range(MAX_TRANSACTION_OPERATIONS)]
        await keyspace.transact({put.key: 0 for put in puts}, puts)
        expected |= {put.key: put.value for put in puts}
    entries = (await keyspace.range("")).changed
    assert [(entry.key, entry.value) for entry in entries] == sorted(expected.items())


async def test_transactions_are_limited_alike(keyspace):
    too_many = [Put(str(n), b"") for n in range(MAX_TRANSACTION_OPERATIONS + 1)]
    with pytest.raises(LimitExceededError, match="129 keys"):
        await keyspace.transact({}, too_many)
    with pytest.raises(LimitExceededError, match="129 keys"):
        await keyspace.transact({put.key: 0 for put in too_many}, [])
    with pytest.raises(LimitExceededError, match="bytes"):
        await keyspace.transact({}, [Put("a", bytes(MAX_TRANSACTION_BYTES))])
    with pytest.raises(InvalidInputError, match="'a' twice"):
        await keyspace.transact({}, [Put("b", b""), Put("a", b""), Delete("a")])
    assert await contents(keyspace) == {}
    # A served keyspace's own prefix counts too.
    assert await keyspace.transact({}, [Put("a", bytes(MAX_TRANSACTION_BYTES - 16))])


async def test_racing_increments_lose_none(keyspace):
    async def increment():
        while True:
            entry = await keyspace.get("count")
            put = Put("count", b"%d" % (int(entry.value) + 1))
            if await keyspace.transact({"count": entry.revision}, [put]):
                return

    await keyspace.transact({}, [Put("count", b"0")])
    await asyncio.gather(*(increment() for _ in range(12)))
    assert await contents(keyspace) == {"count": b"12"}


async def test_a_watch_gives_a_snapshot_and_then_whole_transactions_under_its_prefix(keyspace):
    first = await keyspace.transact({}, [Put("in/a", b"1"), Put("out", b"1")])
    async with contextlib.aclosing(keyspace.watch("in/")) as updates:
        snapshot = await anext(updates)
        assert snapshot.snapshot
        assert list(snapshot.changed) == [Entry("in/a", b"1", first, first)]
        await keyspace.transact({}, [Put("out", b"2")])
        last = await keyspace.transact({}, [Delete("in/a"), Put("in/b", b"2"), Delete("out")])
        update = await anext(updates)
    assert (update.revision, update.snapshot, list(update.deleted)) == (last, False, ["in/a"])
    assert list(update.changed) == [Entry("in/b", b"2", last, last)]


@pytest.mark.parametrize("seed", range(2))
async def test_a_watcher_sees_only_states_that_the_keyspace_was_in(keyspace, seed):
    rng = random.Random(seed)
    history = {}

    async def write(number):
        keys = rng.sample("abcdef", 3)
        operations = [Put(keys[0], b"%d" % number), Put(keys[1], b""), Delete(keys[2])]
        history[await keyspace.transact({}, operations)] = operations

    def state_at(revision):
        operations = [op for at in sorted(history) if at <= revision for op in history[at]]
        last = {operation.key: operation for operation in operations}
        return {key: op.value for key, op in last.items() if isinstance(op, Put)}

    async with contextlib.aclosing(keyspace.watch("")) as updates:
        update, seen = await anext(updates), {}
        for _ in range(10):
            await asyncio.gather(*map(write, range(rng.randint(1, 12))))
        while update.revision < max(history):
            update = await anext(updates)
            seen = {} if update.snapshot else seen
            seen |= {entry.key: entry.value for entry in update.changed}
            seen = {key: value for key, value in seen.items() if key not in update.deleted}
            assert seen == state_at(update.revision)
    assert seen == await contents(keyspace)


async def test_revoking_a_lease_deletes_the_keys_that_still_have_it(keyspace):
    lease = await keyspace.grant(60)
    await keyspace.transact({}, [Put("goes", b"", lease), Put("stays", b"", lease)])
    await keyspace.transact({}, [Put("stays", b"")])
    assert (await keyspace.get("goes")).lease == lease
    await keyspace.revoke(lease)
    await keyspace.revoke(lease)
    assert not await keyspace.renew(lease)
    with pytest.raises(LeaseExpiredError):
        await keyspace.transact({}, [Put("plain", b""), Put("late", b"", lease)])
    assert await contents(keyspace) == {"stays": b""}


async def test_a_renewed_lease_outlasts_a_later_one_that_is_not(keyspace):
    async def outlasts(seconds):
        renewed, forgotten = await keyspace.grant(seconds), await keyspace.grant(seconds)
        puts = [Put("renewed", b"", renewed), Put("forgotten", b"", forgotten)]

        async def renew_until_the_other_expires():
            await keyspace.renew(renewed)
            return await keyspace.get("forgotten") is None

        async with contextlib.aclosing(keyspace.watch("forgotten")) as updates:
            await anext(updates)
            await keyspace.transact({}, puts)
            await anext(updates)
            await eventually(renew_until_the_other_expires)
            assert list((await anext(updates)).deleted) == ["forgotten"]
        assert not await keyspace.renew(forgotten)
        return await contents(keyspace) == {"renewed": b""}

    # A machine that stalls for a whole lease loses both.
    for seconds in (1, 8):
        with contextlib.suppress(LeaseExpiredError):
            if await outlasts(seconds):
                return
    pytest.fail("the lease expired though it was renewed")


async def test_closing_ends_calls_and_watches(keyspace):
    updates = keyspace.watch("")
    await anext(updates)
    waiting = asyncio.ensure_future(anext(updates))
    await keyspace.get("a")
    await keyspace.close()
    with pytest.raises(ClosedError):
        await waiting
    with pytest.raises(ClosedError):
        await keyspace.transact({}, [Put("a", b"")])
