import asyncio
import collections
import types

import pytest

from newsreel.cluster import allocator
from newsreel.cluster.allocator import Allocator, Assignment, Want
from newsreel.cluster.keyspace.base import Delete, Put
from newsreel.model import envelope
from newsreel.model.errors import UnavailableError
from newsreel.testing import eventually

PREFIX = "assignments/brokers/"


class Recorder:
    """One member's view of the keyspace. It notes assignments written, and can hold them up."""

    def __init__(self, keyspace):
        self._keyspace = keyspace
        self.written = []
        self.attempts = 0
        self.refusals = 0
        self.failures = 0
        self._writing = asyncio.Lock()
        self.open = asyncio.Event()
        self.open.set()

    def __getattr__(self, name):
        return getattr(self._keyspace, name)

    async def all_written(self):
        """A mirror may show a write before its reply has come."""
        async with self._writing:
            return list(self.written)

    async def transact(self, expect, operations):
        items = [each.key.removeprefix(PREFIX) for each in operations if PREFIX in each.key]
        if items:
            self.attempts += 1
            await self.open.wait()
            if self.failures:
                self.failures -= 1
                raise UnavailableError("etcd is away.")
        async with self._writing:
            revision = await self._keyspace.transact(expect, operations)
        self.written += items if revision else []
        self.refusals += revision is None
        return revision


@pytest.fixture
def wants():
    return {}


@pytest.fixture
def start(keyspace, new_member, spawn, wants):
    async def start_member(id, zone="a"):
        recorder = Recorder(keyspace)
        mirror, membership = new_member(recorder, id, zone=zone)
        its_allocator = Allocator(mirror, membership, lambda: wants)
        spawn(mirror.run())
        await membership.join()
        spawn(its_allocator.run())
        return types.SimpleNamespace(
            keyspace=recorder,
            mirror=mirror,
            membership=membership,
            wake=its_allocator.wake,
            routes=lambda: {
                item: row.value.members for item, row in its_allocator.assignments.items()
            },
        )

    return start_member


def load(routes, depth=None):
    return collections.Counter(member for route in routes.values() for member in route[:depth])


async def test_assignments_follow_what_is_wanted_and_who_is_there(start, wants):
    wants.update({f"item-{n}": Want(3) for n in range(6)})
    a = await start("a")
    await eventually(lambda: load(a.routes()) == {"a": 6})
    b, c = await start("b", zone="b"), await start("c", zone="c")
    await eventually(lambda: load(a.routes()) == {"a": 6, "b": 6, "c": 6})
    await eventually(lambda: load(a.routes(), depth=1) == {"a": 2, "b": 2, "c": 2})

    wants.clear()
    wants.update({"item-0": Want(1, zones=("c",)), "nowhere": Want(1, zones=("d",))})
    a.wake()
    await eventually(lambda: a.routes() == {"item-0": ("c",)})
    assert b.keyspace.attempts == c.keyspace.attempts == 0


async def test_the_next_oldest_takes_over_and_repairs_before_it_moves(start, wants):
    a, b, _ = await start("a"), await start("b"), await start("c")
    await a.mirror.catch_up()
    wants.update({f"item-{n}": Want(1) for n in range(300)})
    a.wake()
    await eventually(lambda: load(b.routes()) == {"a": 100, "b": 100, "c": 100})
    orphans = {item for item, route in b.routes().items() if route == ("a",)}

    a.keyspace.open.clear()
    await start("d")
    await start("e")
    await eventually(lambda: a.keyspace.attempts > 3)
    await a.membership.leave()
    await eventually(lambda: len(b.keyspace.written) > len(orphans))
    assert set(b.keyspace.written[: len(orphans)]) == orphans
    await eventually(lambda: max(load(b.routes()).values()) <= 77)
    assert load(b.routes()).keys() == set("bcde")


async def test_members_that_all_lose_their_leases_at_once_keep_their_items(
    keyspace, start, wants, monkeypatch
):
    monkeypatch.setattr("newsreel.cluster.allocator._REUNION_SECONDS", 60)
    a, b = await start("a"), await start("b")
    wants.update({"x": Want(2), "y": Want(2)})
    a.wake()
    await eventually(lambda: load(a.routes(), depth=1) == {"a": 1, "b": 1})
    written = await a.keyspace.all_written()
    await keyspace.transact({}, [Delete(a.membership.key), Delete(b.membership.key)])
    await a.membership.join()
    await b.membership.join()
    wants["z"] = Want(2)
    a.wake()
    await eventually(lambda: len(a.routes().get("z", ())) == 2)
    assert [item for item in a.keyspace.written if item != "z"] == written


async def test_a_deposed_allocator_writes_nothing(keyspace, start, wants):
    a, b = await start("a"), await start("b")
    a.keyspace.open.clear()
    wants["item"] = Want(2)
    a.wake()
    await eventually(lambda: a.keyspace.attempts)
    await keyspace.transact({}, [Delete(a.membership.key)])
    await eventually(lambda: b.routes() == {"item": ("b",)})
    a.keyspace.open.set()
    await eventually(lambda: a.keyspace.refusals or a.keyspace.written)
    assert a.keyspace.written == []
    assert await b.keyspace.all_written() == ["item"]


async def test_draining_members_keep_only_what_has_nowhere_to_go(start, wants):
    wants.update({"anywhere": Want(2), "pinned": Want(1, zones=("b",))})
    a, b = await start("a"), await start("b", zone="b")
    await eventually(lambda: load(a.routes()) == {"a": 1, "b": 2})
    await b.membership.drain()
    settled = {"anywhere": ("a",), "pinned": ("b",)}
    await eventually(lambda: a.routes() == settled)

    written = await a.keyspace.all_written()
    await a.membership.drain()
    await b.membership.leave()
    await start("c")
    await eventually(lambda: a.routes() == {"anywhere": ("c",)})
    assert (await a.keyspace.all_written()).count("anywhere") == written.count("anywhere") + 1


async def test_failed_writes_are_retried_and_stray_ones_undone(keyspace, start, wants):
    await keyspace.transact({}, [Put(PREFIX + "newer", b'{"version":9}')])
    a = await start("a")
    a.keyspace.failures = 1
    wants.update({"item": Want(1), "newer": Want(1)})
    a.wake()
    await eventually(lambda: a.routes() == {"item": ("a",)})

    stray = Put(PREFIX + "stray", envelope.encode(Assignment(("a",))))
    await a.mirror.reach(await keyspace.transact({}, [Delete(PREFIX + "item"), stray]))
    await eventually(lambda: a.routes() == {"item": ("a",)})
    assert (await keyspace.get(PREFIX + "newer")).value == b'{"version":9}'


async def test_one_more_item_among_thousands_is_one_write(start, wants):
    a = await start("a")
    for id in "bcd":
        await start(id)
    await a.mirror.catch_up()
    wants.update({f"item-{n}": Want(1 + n % 3) for n in range(3000)})
    a.wake()
    await eventually(lambda: len(a.routes()) == len(a.keyspace.written) == 3000)
    wants["new"] = Want(3)
    a.wake()
    await eventually(lambda: len(a.keyspace.written) > 3000)
    assert a.keyspace.written[3000:] == ["new"]


async def test_unevenness_that_small_changes_leave_is_mended_later(start, wants):
    a, _ = await start("a"), await start("b")
    await a.mirror.catch_up()
    wants.update({f"item-{n}": Want(1) for n in range(200)})
    a.wake()
    await eventually(lambda: load(a.routes()) == {"a": 100, "b": 100})
    for item in [item for item, route in a.routes().items() if route == ("a",)][:40]:
        del wants[item]
    a.wake()
    await eventually(lambda: load(a.routes()) == {"a": 79, "b": 81})


@pytest.mark.parametrize("delay", [0.1, 3600])
async def test_routes_that_only_lose_a_follower_wait_a_while(start, wants, monkeypatch, delay):
    monkeypatch.setattr(allocator, "_MAX_PROMPT_TRIMS", 10)
    monkeypatch.setattr(allocator, "_TRIM_DELAY_SECONDS", delay)
    a, _, c = await start("a"), await start("b"), await start("c")
    await a.mirror.catch_up()
    wants.update({f"item-{n}": Want(3) for n in range(30)})
    a.wake()
    await eventually(lambda: load(a.routes(), depth=1) == {"a": 10, "b": 10, "c": 10})
    orphans = {item for item, route in a.routes().items() if route[0] == "c"}
    before = len(await a.keyspace.all_written())
    await c.membership.leave()
    await eventually(lambda: load(a.routes(), depth=1) == {"a": 15, "b": 15})
    if delay < 1:
        await eventually(lambda: load(a.routes()) == {"a": 30, "b": 30})
    else:
        assert set((await a.keyspace.all_written())[before:]) == orphans
