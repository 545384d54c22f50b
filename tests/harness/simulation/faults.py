"""What can go wrong, and what operators do meanwhile. Each function strikes once.

One pair is left out, being beyond the promises: damage to the last thing synced, together with the
loss of the spool's mark that tells of it, by a power cut or by more damage. Nothing on the disk
can tell that from a torn write.
"""

import functools

from msgspec.structs import replace

from newsreel.broker.spool import wal
from tests.harness.simulation.history import epoch_of

FAULTS = {}
# Roughly; damage there has its own code paths.
_HEADER_BYTES = 100


def fault(weight):
    def register(function):
        FAULTS[function] = weight
        return function

    return register


def _victim(world):
    """Mostly a member of the epoch, and most often its primary."""
    members = world.journal.history.record.members
    name = world.random.choice([*members[:1] * 2, *members, None])
    return world.machine(name) if name else world.random.choice(world.machines)


def _victims(world):
    everyone = [world.machine(name) for name in world.journal.history.record.members]
    return everyone if everyone and world.scheduler.chance(0.35) else [_victim(world)]


def _until(world):
    return world.scheduler.now + world.duration()


def _any_end(world):
    ends = world.network.open_ends()
    return world.random.choice(ends) if ends else None


def _history_of(world, name):
    histories = [journal.history for journal in world.journals]
    return next((one for one in histories if epoch_of(name) in one.proposals), histories[0])


def _write_back_damaged_spools(world, machine):
    for name in machine.disk.names():
        if _history_of(world, name).was_harmed(machine.name, epoch_of(name)):
            machine.disk.files[name].sync()


@fault(4)
def crash(world):
    for machine in _victims(world):
        world.scheduler.note("fault: crash", machine.name)
        machine.process.kill()


@fault(4)
def crash_soon(world):
    _victim(world).process.fuse = world.random.randint(1, 25)


@fault(4)
def fade_out(world):
    """A broker's last words to its peers are lost, while it still answers clients and uploads."""
    _fade_out(world, _victim(world), world.random.randrange(20) / 1000)


def _fade_out(world, machine, seconds):
    world.scheduler.note("fault: silence, then crash", machine.name)
    for end in world.network.open_ends():
        if end.process is machine.process and end.peer.process.name.startswith("b"):
            end.losing = True
    world.scheduler.after(seconds, machine.process.kill)


@fault(1)
def fade_out_as_a_file_ends(world):
    """The append that fills it still commits, but its followers do not hear of that."""
    journal = world.journal

    async def append():
        await journal.writers[0].append_one()
        world.scheduler.outside.spawn(strike())
        await journal.writers[0].append_one(journal.spec.fragment.length)

    async def strike():
        await world.scheduler.wait_for("path: roll", 0.05)
        if (members := journal.history.record.members) and not world.is_healed:
            _fade_out(world, world.machine(members[0]), 0.015)

    journal.writers[0].attempt(append)


@fault(3)
def power_cut(world):
    for machine in _victims(world):
        kind = "with" if world.journal.history.record.sync else "without"
        world.scheduler.note(f"fault: power cut {kind} sync", machine.name)
        _write_back_damaged_spools(world, machine)
        machine.lose_power()


@fault(1)
def blackout(world):
    world.scheduler.note("fault: power cut everywhere")
    for machine in world.machines:
        _write_back_damaged_spools(world, machine)
        machine.lose_power()


@fault(1)
def damage_log(world):
    machine, random = _victim(world), world.random
    disk, name = machine.disk, random.choice(wal.NAMES)
    if name not in disk.files or not machine.up:
        return
    # Else it might be the last frame that is hit, and lost for good.
    for inode in disk.files.values():
        inode.sync()
    disk.sync_folder()
    world.scheduler.note("fault: log damaged", machine.name)
    machine.log_is_damaged = True
    machine.harm(machine.unwritten)
    position = random.randrange(len(disk.files[name].data) + 1)
    random.choice((disk.truncate, functools.partial(disk.flip, mask=1)))(name, position)


@fault(1)
def lose_disk(world):
    machine = _victim(world)
    world.scheduler.note("fault: disk lost", machine.name)
    machine.lose_disk()


@fault(3)
def damage_spool(world):
    machine, random = _victim(world), world.random
    names = [name for name in machine.disk.names() if machine.disk.files[name].data]
    if not names:
        return
    history = _history_of(world, name := random.choice(names))
    if history.lost_unsynced(machine.name, epoch_of(name)):
        return
    size = len(machine.disk.files[name].data)
    position = random.randrange(random.choice((size, size, min(size, _HEADER_BYTES))))
    if machine.log_is_damaged and position < _HEADER_BYTES:
        return
    history.harmed(machine.name, [epoch_of(name)])
    if random.random() < 0.5:
        world.scheduler.note("fault: byte flipped", f"{machine.name} {name} at {position}")
        machine.disk.flip(name, position, 1 << random.randrange(8))
    else:
        world.scheduler.note("fault: file truncated", f"{machine.name} {name} at {position}")
        machine.disk.truncate(name, position)
    if random.random() < 0.6:
        crash(world)


@fault(1)
def fill_disk(world):
    machine = _victim(world)
    world.scheduler.note("fault: disk full", machine.name)
    machine.disk.full = True
    world.scheduler.after(world.duration(), setattr, machine.disk, "full", False)


@fault(1)
def fail_syncs(world):
    machine = _victim(world)
    world.scheduler.note("fault: syncs fail", machine.name)
    machine.disk.failing = True
    world.scheduler.after(world.duration(), setattr, machine.disk, "failing", False)


@fault(2)
def pause(world):
    machine = _victim(world)
    world.scheduler.note("fault: pause", machine.name)
    machine.process.pause()
    world.scheduler.after(world.duration(), machine.process.resume)
    if world.scheduler.chance(0.6):
        world.expire_leases(lambda holder: holder is machine.process)


@fault(2)
def stop_cleanly(world):
    for machine in _victims(world):
        world.scheduler.note("fault: clean stop", machine.name)
        machine.stop()


@fault(4)
def break_link(world):
    """The two ends find out at different times."""
    if end := _any_end(world):
        world.scheduler.note("fault: link broken", str(end))
        if world.scheduler.chance(0.5):
            end.lose_in_flight()
        end.arrival = max(end.arrival, _until(world))
        end.abort()


@fault(1)
def lose_messages(world):
    if end := _any_end(world):
        world.scheduler.note("fault: link goes silent", str(end))
        end.lose_in_flight()
        world.scheduler.after(world.duration(), end.abort)


@fault(3)
def delay_messages(world):
    if end := _any_end(world):
        world.scheduler.note("fault: messages late", str(end))
        end.arrival = max(end.arrival, _until(world))


@fault(3)
def isolate(world):
    """A broker loses the keyspace and its lease, but may still reach clients and peers."""
    machine, until = _victim(world), _until(world)
    world.scheduler.note("fault: partition", f"{machine.name} until {until:.3f}")
    machine.keyspace.cut_until = until
    world.expire_leases(lambda holder: holder is machine.process)
    for other in world.machines:
        if world.scheduler.chance(0.3):
            world.network.blocked[machine.name, other.name] = until
            world.network.blocked[other.name, machine.name] = until


@fault(3)
def cut_one_way(world):
    """Nothing gets from a broker to some others, or from them to it, while all reach etcd."""
    machine, until, random = _victim(world), _until(world), world.random
    world.scheduler.note("fault: one-way partition", f"{machine.name} until {until:.3f}")
    step = random.choice((1, -1))
    for other in random.sample(world.machines, random.randint(1, len(world.machines))):
        world.network.blocked[(machine.name, other.name)[::step]] = until


@fault(2)
def leave_one(world):
    """All brokers but one are down for a while."""
    survivor = _victim(world)
    world.scheduler.note("fault: one broker left", survivor.name)
    for machine in world.machines:
        if machine is not survivor:
            machine.process.kill()
            world.expire_leases(lambda holder, machine=machine: holder is machine.process)


@fault(4)
def race_takeovers(world):
    """Brokers are made primary in turn, and each is slow to hear that it no longer is."""

    def go_stale(machine):
        machine.keyspace.stale_until = _until(world)

    world.scheduler.note("fault: stale view")
    go_stale(_victim(world))
    first = world.journal.shuffle()
    delay = world.random.randrange(12) / 1000
    if first:
        world.scheduler.after(delay, go_stale, world.machine(first[0]))
    world.scheduler.after(delay, world.journal.shuffle)


@fault(2)
def overtake(world):
    """A takeover's fences are so slow that their epoch is replaced and stored before they land."""
    members = world.journal.history.record.members
    route = world.journal.shuffle()
    if members and route and route[0] != members[0]:
        world.scheduler.note("fault: fences late", route[0])
        until = world.scheduler.now + 0.1
        for member in members:
            world.network.blocked[route[0], member] = until
        slow = world.machine(route[0]).keyspace
        world.scheduler.after(0.01, setattr, slow, "stale_until", until + world.duration())
        world.scheduler.after(0.01, world.journal.shuffle)
        world.scheduler.after(0.01, toggle_sync, world)


@fault(2)
def move(world):
    world.scheduler.note("fault: journal moved")
    world.journal.shuffle()


@fault(2)
def store_outage(world):
    world.scheduler.note("fault: store down")
    world.store.down_until = _until(world)


@fault(1)
def toggle_sync(world):
    world.scheduler.note("operator: sync toggled")
    journal = world.journal
    journal.apply(replace(journal.spec, sync=not journal.spec.sync))


@fault(1)
def delete_and_recreate(world):
    world.scheduler.note("operator: journal deleted")
    world.journal.delete_for_a_while()


@fault(2)
def suspend(world):
    world.scheduler.note("operator: suspend")
    world.journal.operator.attempt(world.journal.operator.suspend)


@fault(2)
def flush(world):
    world.scheduler.note("operator: flush")
    world.journal.operator.attempt(world.journal.operator.flush)


@fault(1)
def give_up_too_soon(world):
    """The operator resets the head while the members are only away. They return to salvage."""
    world.scheduler.note("operator: reset-head")
    for name in world.journal.history.record.members:
        machine = world.machine(name)
        if world.scheduler.chance(0.7):
            machine.process.kill()
        else:
            machine.keyspace.cut_until = _until(world)
        world.expire_leases(lambda holder, machine=machine: holder is machine.process)
    world.journal.operator.attempt(world.journal.operator.reset_head)
