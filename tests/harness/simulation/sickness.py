"""Faults that last, with a broker that keeps its lease. The cluster must get on without it."""

import asyncio

from newsreel.cluster.membership import sick_members
from newsreel.model.errors import NewsreelError
from tests.harness.simulation.machine import LEASE_SECONDS
from tests.harness.simulation.users import User

_SECONDS = 4 * LEASE_SECONDS


def full_disk(world, machine, until):
    machine.disk.full = True
    world.scheduler.after(_SECONDS, setattr, machine.disk, "full", False)


def failing_disk(world, machine, until):
    machine.disk.failing = True
    world.scheduler.after(_SECONDS, setattr, machine.disk, "failing", False)


def stuck_disk(world, machine, until):
    machine.process.syncs_stuck_until = until


def deaf(world, machine, until):
    for other in world.machines:
        world.network.blocked[other.name, machine.name] = until


def mute(world, machine, until):
    for other in world.machines:
        world.network.blocked[machine.name, other.name] = until


def closed_port(world, machine, until):
    """It can still call its peers, and gets their answers."""
    for other in world.machines:
        world.network.firewalled[other.name, machine.name] = until


def one_cut(world, machine, until):
    other = world.random.choice([one for one in world.machines if one is not machine])
    world.network.blocked[machine.name, other.name] = until


SICKNESSES = (full_disk, failing_disk, stuck_disk, deaf, mute, closed_port, one_cut)


async def endure(world, sickness):
    """Within two leases, each journal that others can hold takes an append and is read."""
    await world.wait_for("a healthy cluster", lambda: _is_healthy(world))
    machine, scheduler = world.random.choice(world.machines), world.scheduler
    scheduler.note(f"fault: lasting {sickness.__name__.replace('_', ' ')}", machine.name)
    sickness(world, machine, scheduler.now + _SECONDS)
    late = scheduler.after(2 * LEASE_SECONDS, scheduler.fail, "stalled", f"by {machine.name}")
    # The only replica cannot be replaced while it is stuck, or cannot be done without.
    spared = [
        one for one in world.journals if 1 < (one.spec.replication or 2) < len(world.machines)
    ]
    await asyncio.gather(*(_use(world, journal) for journal in spared))
    late.cancel()


def _is_healthy(world):
    members = world.members()
    if len(members) < len(world.machines) or sick_members(members):
        return False
    disks = [machine.disk for machine in world.machines]
    blocks = [*world.network.blocked.values(), *(m.keyspace.cut_until for m in world.machines)]
    blocks += [world.store.down_until, *(m.keyspace.stale_until for m in world.machines)]
    return (
        world.scheduler.now > max(blocks) + LEASE_SECONDS
        and world.scheduler.now > world.last_fault_ends
        and not any(disk.full or disk.failing for disk in disks)
        and not any(member.draining for member in members)
    )


async def _use(world, journal):
    user = User(world, journal, f"{journal.name}patient", timeout=30)
    try:
        await world.ask(user, user.check_head)
        await world.ask(user, lambda: user.append_one(size=600))
        await world.ask(user, lambda: user.read(journal.history.record.start))
    except NewsreelError as error:
        world.scheduler.fail("stalled", f"{journal.name}: {error}")
