"""Who counts as sick, and how soon others get on without it, on virtual time."""

import asyncio

import pytest

from newsreel.broker.spool import disk_health
from newsreel.model.spec import JournalSpec
from tests.harness.simulation.machine import LEASE_SECONDS
from tests.harness.simulation.sickness import SICKNESSES, endure
from tests.harness.simulation.users import Client
from tests.harness.simulation.world import run_script


async def start(world):
    await world.start_brokers()
    world.journal.apply(JournalSpec(world.journal.name))
    await world.journal.resume()
    return world.journal.operator


@pytest.mark.parametrize("sickness", SICKNESSES, ids=lambda sickness: sickness.__name__)
def test_a_sick_broker_is_replaced_within_two_leases(sickness):
    async def script(world):
        await start(world)
        if tail := world.journal.tail:
            tail.process.spawn(tail.follow())
        await endure(world, sickness)
        await world.journal.audit()

    for seed in range(6):
        run_script(script, seed, brokers=3 + seed % 2)


@pytest.mark.parametrize("sickness", SICKNESSES, ids=lambda sickness: sickness.__name__)
def test_a_takeover_stops_waiting_for_a_broker_that_falls_sick_meanwhile(sickness):
    def during_a_takeover(world, machine, until):
        world.journal.apply(JournalSpec(world.journal.name, replication=3))
        sickness(world, machine, until)

    async def script(world):
        await world.start_brokers()
        world.journal.apply(JournalSpec(world.journal.name, replication=2))
        await world.journal.resume()
        if tail := world.journal.tail:
            tail.process.spawn(tail.follow())
        await endure(world, during_a_takeover)
        await world.journal.audit()

    for seed in range(8):
        run_script(script, seed, brokers=4)


@pytest.mark.parametrize(("bytes_per_second", "sick"), [(100, False), (1 << 20, True)])
def test_a_sync_may_take_longer_the_more_it_has_to_write(monkeypatch, bytes_per_second, sick):
    monkeypatch.setattr(disk_health, "_SLOWEST_BYTES_PER_SECOND", bytes_per_second)

    async def script(world):
        user = await start(world)
        world.machines[0].process.syncs_stuck_until = world.scheduler.now + 2 * LEASE_SECONDS
        user.attempt(lambda: user.append_one(size=600))
        await asyncio.sleep(2 * LEASE_SECONDS - 0.1)
        assert any(member.fault for member in world.members()) == sick

    run_script(script, 0, brokers=3)


@pytest.mark.parametrize("seed", range(4))
def test_a_live_reader_leaves_a_broker_whose_lease_has_lapsed(seed):
    async def script(world):
        writer, [reader, *_] = await start(world), world.journal.writers
        name, history = world.journal.name, world.journal.history
        serving = world.machine(history.record.members[-1])
        reader.client = Client(world.scheduler.env, reader.client.url, zone=serving.name)
        reader.process.spawn(reader.follow())
        await world.wait_for("the reader", lambda: reader.offset == history.acknowledged_end)
        await asyncio.sleep(0.5)
        assert serving.broker.journals[name].tails
        serving.keyspace.cut_until = world.scheduler.now + 60
        for other in world.machines:
            world.network.blocked[other.name, serving.name] = world.scheduler.now + 60
        # Etcd's own timeouts are long, so the broker must go by its lease alone.
        serving.broker.context.mirror.catch_up = asyncio.Event().wait
        world.expire_leases(lambda holder: holder is serving.process)
        began = world.scheduler.now
        await world.ask(writer, writer.append_one)
        await world.wait_for("the reader", lambda: reader.offset == history.acknowledged_end)
        assert world.scheduler.now - began < 2 * LEASE_SECONDS

    run_script(script, seed, brokers=3)
