"""One run: a cluster is built from a seed, put through faults, healed and audited."""

import asyncio
import collections
from dataclasses import dataclass

from newsreel.cluster.allocator import Assignment
from newsreel.cluster.keyspace.base import Put
from newsreel.cluster.membership import Member
from newsreel.model import envelope
from newsreel.model.epoch import EpochRecord
from newsreel.model.errors import NewsreelError
from newsreel.model.names import is_internal
from newsreel.model.spec import FragmentSpec, JournalSpec
from tests.harness.simulation.faults import FAULTS
from tests.harness.simulation.journals import Journal
from tests.harness.simulation.keyspace import MemoryKeyspace
from tests.harness.simulation.loop import Scheduler
from tests.harness.simulation.machine import Machine
from tests.harness.simulation.network import Network
from tests.harness.simulation.seams import simulated
from tests.harness.simulation.sickness import SICKNESSES, endure
from tests.harness.simulation.store import MemoryStore
from tests.harness.simulation.tables import Table

_MEMBERS = "members/brokers/"
_SECONDS_TO_RECOVER = 120.0
_DELICATE_MOMENTS = (
    "append acknowledged",
    "non-empty hand-over",
    "part of a large append",
    "roll",
    "takeover",
    "upload",
)


@dataclass
class Weather:
    """`doubt_rate` is how often a write to the keyspace or store leaves its caller in doubt."""

    doubt_rate: float = 0.0
    uploads_fail: bool = False


@dataclass(frozen=True)
class Outcome:
    """`check` names the promise that was broken, if any was."""

    seed: int
    check: str | None
    detail: str | None
    counts: collections.Counter
    trace: list[tuple[float, str]]

    def report(self):
        lines = [f"{time:8.3f}  {text}" for time, text in self.trace]
        verdict = f"FAILED, {self.check}: {self.detail}" if self.check else "passed"
        replay = f"Replay: python -m tests.harness.simulation --first {self.seed} --seeds 1"
        return "\n".join([*lines, f"Seed {self.seed} {verdict}", replay])


class _Internal:
    """A coordinator's log has no history here. It is judged by what its coordinator promises."""

    def __init__(self):
        self.history, self.proposals = self, {}

    def __getattr__(self, event):
        return lambda *_: None


def simulate(seed, faults=tuple(FAULTS), table_chance=0.3):
    scheduler = Scheduler(seed)
    world = World(scheduler)
    with simulated(world, scheduler.random.choice((2, 64, 64))):
        scheduler.run(world.run(faults, table_chance))
    check, detail = scheduler.failure or (None, None)
    return Outcome(seed, check, detail, scheduler.counts, scheduler.trace)


def run_script(script, seed, *, brokers, kind=None):
    """Run `script(world)` in place of the random faults, under the same checks."""
    scheduler = Scheduler(seed)
    world = (kind or World)(scheduler, brokers, journals=1)
    with simulated(world, 64):
        scheduler.run(script(world))
    assert scheduler.failure is None, scheduler.failure


class World:
    def __init__(self, scheduler, brokers=None, journals=None):
        self.scheduler = scheduler
        self.random = random = scheduler.random
        self.weather = Weather()
        self.network = Network(scheduler)
        self.keyspace = MemoryKeyspace()
        self.keyspace.watchers.append(self._on_update)
        self.store = MemoryStore(scheduler, self.weather, self._on_file)
        brokers = brokers or random.choice((1, 2, 3, 3, 3, 4))
        self.machines = [Machine(self, f"b{number}") for number in range(brokers)]
        count = journals or random.choice((1, 2, 2, 3))
        self.journals = [
            Journal(self, f"journal{letter}", random.randint(1, 3 if count == 1 else 2))
            for letter in "ABC"[:count]
        ]
        # The one that the next fault is aimed at.
        self.journal = self.journals[0]
        self.table = None
        self.stage = "starting"
        self.is_healed = False
        self.last_fault_ends = 0.0

    def named(self, name):
        if is_internal(name):
            return _Internal()
        return next(journal for journal in self.journals if journal.name == name)

    def members(self):
        entries = self.keyspace.entries.items()
        return [envelope.decode(e.value, Member) for key, e in entries if key.startswith(_MEMBERS)]

    def machine(self, name):
        return next(machine for machine in self.machines if machine.name == name)

    def duration(self):
        """Of a fault. A few outlast the product's own timeouts."""
        seconds = self.random.randrange(self.random.choice((10, 80, 300))) / 1000
        if self.scheduler.chance(0.02):
            seconds = self.random.uniform(2, 6)
        self.last_fault_ends = max(self.last_fault_ends, self.scheduler.now + seconds)
        return seconds

    def expire_leases(self, is_chosen):
        for lease, holder in list(self.keyspace.leases.items()):
            if is_chosen(holder):
                self.keyspace.revoke(lease)

    def on_death(self, machine, process):
        self.scheduler.say(f"{machine.name} is down")
        self.scheduler.after(self.duration() / 3, self.expire_leases, lambda one: one is process)
        self.scheduler.after(self.duration(), machine.start)

    async def start_brokers(self):
        for machine in self.machines:
            machine.start()
        await self.wait_for("brokers to start", self._have_all_met, 0.01)

    def _have_all_met(self):
        count = len(self.machines)
        met = all(m.broker and m.broker.context.size.count == count for m in self.machines)
        return met and (count == 1 or "disks" in self.keyspace.entries)

    async def run(self, faults, table_chance):
        random, most = self.random, min(3, len(self.machines))
        await self.start_brokers()
        specs = [
            JournalSpec(
                journal.name,
                replication=random.choice((None, None, 1, min(2, most), min(2, most), most)),
                fragment=FragmentSpec(length=random.choice((1024, 1024, 4096))),
                sync=self.scheduler.chance(0.7),
            )
            for journal in self.journals
        ]
        if table_chance and self.scheduler.chance(table_chance):
            self.table = Table(self, specs)
        for journal, spec in zip(self.journals, specs, strict=True):
            if self.table is None:
                journal.apply(spec)
            if journal.tail:
                journal.tail.process.spawn(journal.tail.follow())
        await self._storm(faults)
        self._heal()
        self.scheduler.after(_SECONDS_TO_RECOVER, self._give_up)
        await asyncio.gather(*(journal.resume() for journal in self.journals))
        if self.table:
            await self.table.resume()
        if len(self.machines) > 2 and self.scheduler.chance(0.15):
            await endure(self, random.choice(SICKNESSES))
        await asyncio.gather(*(journal.audit() for journal in self.journals))
        if self.table:
            self.table.check_at_rest()

    async def _storm(self, faults):
        random = self.random
        self.weather.doubt_rate = random.choice((0, 0, 0.1, 0.3))
        # Spools then grow to several files.
        self.weather.uploads_fail = self.scheduler.chance(0.25)
        self.network.repeat_rate = random.choice((0, 0, 0, 0.03))
        # With only a few kinds of fault in a run, rare combinations of them come up more often.
        kinds = random.sample(faults, min(len(faults), random.choice((3, 6, len(faults)))))
        for journal in self.journals:
            journal.writers[0].append_some()
        await asyncio.sleep(random.choice((0.01, 0.04, 0.04)))
        for strike in random.choices(kinds, [FAULTS[k] for k in kinds], k=random.randint(2, 8)):
            self.journal = random.choice(self.journals)
            for journal in self.journals:
                if journal is self.journal or random.random() < 0.5:
                    random.choice(journal.writers).append_some()
            if self.table and random.random() < 0.6:
                self.scheduler.after(random.randrange(20) / 1000, self.table.change)
            if random.random() < 0.6:
                await self.scheduler.wait_for(f"path: {random.choice(_DELICATE_MOMENTS)}", 0.15)
            await asyncio.sleep(random.randrange(random.choice((1, 8))) / 1000)
            strike(self)
            if random.random() < 0.5:
                user = random.choice(self.journal.writers)
                asks = (user.check_head, user.check_head, user.read, user.seek, user.seek)
                user.attempt(random.choice(asks))
            await asyncio.sleep(random.randrange(random.choice((2, 10, 80))) / 1000)

    def _heal(self):
        """Start no more faults. Those under way run out by themselves."""
        self.scheduler.say("healing")
        self.is_healed = True
        self.weather.doubt_rate = self.network.repeat_rate = 0
        self.weather.uploads_fail = False
        for machine in self.machines:
            machine.process.fuse = 0

    def ask(self, user, request):
        """Make a request in the user's process, and give its outcome to the script."""
        outcome = self.scheduler.outside.create_future()

        async def run():
            try:
                outcome.set_result(await request())
            except NewsreelError as error:
                outcome.set_exception(error)

        user.process.spawn(run())
        return outcome

    async def wait_for(self, what, condition, seconds=0.05):
        self.stage = what
        while not condition():
            await asyncio.sleep(seconds)

    def _give_up(self):
        spools = {machine.name: machine.disk.names() for machine in self.machines}
        self.scheduler.fail("no progress", f"still waiting for {self.stage}; spools: {spools}")

    def put(self, key, value):
        self.keyspace.transact({}, [Put(key, envelope.encode(value))])

    def _on_file(self, fragment, data):
        self.named(fragment.journal).history.file_stored(fragment, data)

    def _on_update(self, update):
        for entry in update.changed:
            # Those of internal journals match neither.
            table, _, name = entry.key.rpartition("/")
            if table == "epochs":
                self.named(name).history.recorded(envelope.decode(entry.value, EpochRecord))
            elif table == "assignments/brokers":
                route = envelope.decode(entry.value, Assignment).members
                self.scheduler.note("path: assigned", f"{name} to {route}")
