"""Transactions across journals on a simulated cluster, from publishers that die at any step."""

import asyncio
import contextlib
import itertools
import types
from dataclasses import dataclass

from newsreel.formats import uuids
from newsreel.formats.json.rows import JsonFraming
from newsreel.messages.publish import acks
from newsreel.model import envelope
from newsreel.model.coordination import TRANSACTIONS, logs_of
from newsreel.model.epoch import EpochRecord
from newsreel.model.errors import NewsreelError, OutcomeUnknownError
from newsreel.model.spec import FragmentSpec, JournalSpec
from newsreel.model.transactions import Idempotency
from newsreel.records.sequencer import Sequencer, Stamps
from tests.harness.simulation import faults
from tests.harness.simulation.groups import BROKER_FAULTS
from tests.harness.simulation.journals import Journal
from tests.harness.simulation.loop import Process, Scheduler
from tests.harness.simulation.seams import simulated
from tests.harness.simulation.users import Client
from tests.harness.simulation.world import Outcome, World

FAULTS = (*BROKER_FAULTS, faults.blackout, faults.leave_one, faults.store_outage)
JOURNALS = ("left", "middle", "right")
_FRAMING = JsonFraming()
_SECONDS_TO_RECOVER = 90.0
_KEYS = 4


def simulate_transactions(seed):
    scheduler = Scheduler(seed)
    world = RowWorld(scheduler, scheduler.random.choice((1, 3, 3)), journals=1)
    # With room for two writers, primaries keep forgetting which ACKs they have.
    with simulated(world, scheduler.random.choice((2, 64))):
        scheduler.run(Publishers(world).run())
    check, detail = scheduler.failure or (None, None)
    return Outcome(seed, check, detail, scheduler.counts, scheduler.trace)


class RowWorld(World):
    """Its journals are judged by their rows, and not by their appends."""

    def named(self, name):
        return super().named(logs_of(TRANSACTIONS)[0])


class _Target(Journal):
    """A journal or a coordinator's log, for faults to aim at."""

    def __init__(self, world, name):
        self.name = name
        self._world = world
        self._route_key = f"assignments/brokers/{name}"

    @property
    def history(self):
        entry = self._world.keyspace.entries.get(f"epochs/{self.name}")
        record = envelope.decode(entry.value, EpochRecord) if entry else EpochRecord()
        return types.SimpleNamespace(record=record)


@dataclass
class Transaction:
    """`shows` is what its publisher was told, or None if it could not know."""

    id: int
    journals: list[str]
    key: str | None
    shows: bool | None = False


class Publisher:
    """It keeps to what `decide` asks of a producer."""

    def __init__(self, publishers, name):
        world = publishers.world
        self.process = Process(world.scheduler, name, world.network)
        self.client = publishers.connect(world.random.choice((0.3, 30, 30)))
        self.is_done = False
        self._publishers = publishers
        self._scheduler = world.scheduler
        self._random = world.random
        self._clock = 0
        self.process.spawn(self._work())

    async def _work(self):
        producer = None
        while not self._publishers.is_healing:
            producer = producer or self._random.getrandbits(48)
            try:
                await self._transact(producer, self._publishers.new_transaction())
            except NewsreelError:
                producer = None
            await asyncio.sleep(self._random.choice((0, 0, 0.01)))
        self.is_done = True

    def _uuid(self, producer, flags):
        self._clock += uuids.TICK
        return uuids.build(producer, uuids.clock_at(0) + self._clock, flags)

    async def _transact(self, producer, transaction):
        rollback = _FRAMING.acknowledgement(self._uuid(producer, uuids.ACK_TXN))
        rows = {
            name: _FRAMING.encode({"id": transaction.id}, self._uuid(producer, uuids.CONTINUE_TXN))
            for name in transaction.journals
        }
        await self._append(rows)
        # Its rows lie open meanwhile, for any old ACK to roll back.
        await asyncio.sleep(self._random.choice((0, 0.02, 0.3)))
        if self._scheduler.chance(0.1) and not self._publishers.is_healing:
            self._die_soon()
        uuid = self._uuid(producer, uuids.ACK_TXN)
        own = transaction.key and Idempotency(transaction.key, answer=b"%d" % transaction.id)
        frames = dict.fromkeys(rows, _FRAMING.acknowledgement(uuid))
        transaction.shows = None
        try:
            first = (await acks.decide(self.client, frames, {}, uuid, own)).first
        except OutcomeUnknownError:
            self._scheduler.note("path: commit in doubt", str(transaction.id))
            raise
        except NewsreelError:
            self._scheduler.note("path: commit refused", str(transaction.id))
        else:
            if first is None:
                self._scheduler.note("path: committed", str(transaction))
                transaction.shows = True
                return
            self._scheduler.note("path: key taken", f"{transaction.id} after {first.answer}")
            self._publishers.transactions[int(first.answer)].shows = True
        transaction.shows = False
        await self._append(dict.fromkeys(rows, rollback))

    async def _append(self, frames):
        appends = itertools.starmap(self.client.append, frames.items())
        for outcome in await asyncio.gather(*appends, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    def _die_soon(self):
        self._scheduler.note("fault: publisher dies in its commit", self.process.name)
        self.process.fuse = self._random.randint(1, 3)
        self._scheduler.after(self._random.randrange(20) / 1000, self.process.kill)


class Publishers:
    def __init__(self, world):
        self.world = world
        self.transactions = []
        self.is_healing = False
        self._scheduler = world.scheduler
        self._publishers = []
        self._auditor = types.SimpleNamespace(
            process=Process(world.scheduler, "auditor", world.network), client=self.connect(5)
        )

    def connect(self, timeout):
        urls = [machine.url for machine in self.world.machines]
        self.world.random.shuffle(urls)
        return Client(self._scheduler.env, ",".join(urls), timeout=timeout)

    def new_transaction(self):
        random = self.world.random
        key = f"key {random.randrange(_KEYS)}" if random.random() < 0.25 else None
        # A key holds for one set of journals.
        journals = JOURNALS if key else random.sample(JOURNALS, random.randint(2, 3))
        self.transactions.append(Transaction(len(self.transactions), list(journals), key))
        return self.transactions[-1]

    async def run(self):
        world, random = self.world, self.world.random
        await world.start_brokers()
        targets = [_Target(world, name) for name in (*JOURNALS, *logs_of(TRANSACTIONS))]
        for target in targets[: len(JOURNALS)]:
            target.apply(JournalSpec(target.name, fragment=FragmentSpec(length=4096)))
        for _ in range(random.randint(4, 10)):
            while sum(one.process.alive for one in self._publishers) < 2:
                self._publishers.append(Publisher(self, f"publisher{len(self._publishers)}"))
            await self._scheduler.wait_for("path: committed", 0.5)
            await asyncio.sleep(random.randrange(random.choice((10, 60))) / 1000)
            world.journal = random.choice([t for t in targets if t.history.record.id] or targets)
            random.choice(FAULTS)(world)
        self.is_healing = True
        world._heal()
        self._scheduler.after(_SECONDS_TO_RECOVER, world._give_up)
        await world.wait_for(
            "publishers", lambda: all(p.is_done or not p.process.alive for p in self._publishers)
        )
        await self._audit()

    async def _audit(self):
        """Nobody asks a coordinator for anything any more, so successors must act by themselves."""
        await asyncio.sleep(max(0, self.world.last_fault_ends - self._scheduler.now) + 2)
        deadline = self._scheduler.now + _SECONDS_TO_RECOVER / 2
        while fault := self._judge({name: await self._committed(name) for name in JOURNALS}):
            if self._scheduler.now > deadline:
                self._scheduler.fail(*fault)
            await asyncio.sleep(5)

    def _judge(self, committed):
        winners = {}
        for one in self.transactions:
            counts = {committed[name].count(one.id) for name in one.journals}
            if counts not in ({0}, {1}):
                return "torn transaction", f"{one} has {counts} rows in its journals"
            if one.shows is not None and counts != {one.shows}:
                return "commit lost" if one.shows else "rollback shows", str(one)
            if one.key and counts == {1} and winners.setdefault(one.key, one) is not one:
                return "key used twice", f"{winners[one.key]} and {one}"
        return None

    async def _committed(self, journal):
        async def read():
            return b"".join([one.data async for one in self._auditor.client.read(journal)])

        self.world.stage, data = f"a read of {journal}", None
        while data is None:
            with contextlib.suppress(NewsreelError):
                data = await self.world.ask(self._auditor, read)
            await asyncio.sleep(0.1)
        sequencer, ids = Sequencer(), []
        for line in data.splitlines(keepends=True):
            row, uuid = _FRAMING.decode(line)
            stamps = Stamps(*([field] for field in uuids.parse(uuid)), [0], [len(line)])
            ids += (one["id"] for part in sequencer.feed(stamps, [row]) for one in part)
        return ids
