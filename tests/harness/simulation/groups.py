"""A group on a simulated cluster: real coordinators and members, with records that are numbers."""

import asyncio
import collections
import contextlib
import types

from newsreel.client import groups
from newsreel.messages.groups.membership import Membership
from newsreel.messages.groups.options import GroupOptions
from newsreel.model import envelope
from newsreel.model.coordination import log_for
from newsreel.model.epoch import EpochRecord
from newsreel.model.errors import ConflictError, NewsreelError, PartitionsLostError
from newsreel.model.groups import KIND, Progress
from newsreel.model.spec import JournalSpec
from tests.harness.simulation import faults
from tests.harness.simulation.journals import Journal
from tests.harness.simulation.loop import Process, Scheduler
from tests.harness.simulation.seams import simulated
from tests.harness.simulation.users import Client
from tests.harness.simulation.world import Outcome, World

NAME = "group"
_LOG = log_for(KIND, NAME)
_LEASE_SECONDS = 1.0
_SECONDS_TO_RECOVER = 60.0
# Those that lose no acknowledged byte.
BROKER_FAULTS = (
    faults.crash,
    faults.crash_soon,
    faults.fade_out,
    faults.power_cut,
    faults.pause,
    faults.stop_cleanly,
    faults.break_link,
    faults.lose_messages,
    faults.delay_messages,
    faults.isolate,
    faults.cut_one_way,
    faults.race_takeovers,
    faults.move,
)


def simulate_group(seed):
    scheduler = Scheduler(seed)
    world = World(scheduler, scheduler.random.choice((1, 3, 3)), journals=1)
    with simulated(world, 64):
        scheduler.run(Group(world).run())
    check, detail = scheduler.failure or (None, None)
    return Outcome(seed, check, detail, scheduler.counts, scheduler.trace)


def _connect(world):
    urls = [machine.url for machine in world.machines]
    world.random.shuffle(urls)
    return Client(world.scheduler.env, ",".join(urls), timeout=_SECONDS_TO_RECOVER)


class _Log(Journal):
    """The coordinator's log, for faults to aim at."""

    def __init__(self, world):
        self.history = types.SimpleNamespace(record=EpochRecord())
        self._world = world
        self._route_key = f"assignments/brokers/{_LOG}"
        world.keyspace.watchers.append(self._on_update)

    def _on_update(self, update):
        for entry in update.changed:
            if entry.key == f"epochs/{_LOG}":
                self.history.record = envelope.decode(entry.value, EpochRecord)


class Member:
    """It works on one record at a time, as a subscription's user does."""

    def __init__(self, group, name, journals):
        world = group.world
        self.name = name
        self.process = Process(world.scheduler, name, world.network)
        self.is_leaving = False
        self.stalls_for = 0.0
        # Its holdings that it went without a lease for, or gave up while it was stalled.
        self.excused = set()
        self._group = group
        self._scheduler = world.scheduler
        self._auto_commit = world.scheduler.chance(0.7)
        self._journals = journals
        options = GroupOptions(NAME, self._auto_commit, _LEASE_SECONDS, max_idle_seconds=0.8)
        self.membership = Membership(
            _connect(world), name, "all", options, self._start, self._heard
        )
        self.holdings = self.membership.holdings
        self._known = {}
        self.process.spawn(self._work())

    def may_read(self, journal):
        is_leased = self._scheduler.now < self.holdings.expires
        return self.process.alive and is_leased and journal in self.holdings.active()

    async def _start(self, journals, new):
        return dict.fromkeys(journals, Progress(0))

    def _heard(self):
        now, standing = self._scheduler.now, self.membership.standing
        if not standing.version:
            self.excused.update(self._known.values())
        self._known = dict(self.holdings.held)
        sent_at = self.holdings.expires - _LEASE_SECONDS
        for journal, grant in standing.grants.items():
            self._group.told(self, journal, grant, sent_at, now)
        if self.membership.error and not self.is_leaving:
            self._scheduler.fail("member failed", f"{self.name}: {self.membership.error!r}")

    async def _work(self):
        membership, holdings, random = self.membership, self.holdings, self._scheduler.random
        membership.want(dict.fromkeys(self._journals, ""))
        await membership.join()
        while not self.is_leaving:
            holdings.ask()
            membership.idle_since = None
            if holdings.has_news:
                membership.hurry()
            heads = self._group.heads
            ready = [
                one
                for one in heads
                if self.may_read(one) and holdings.held[one].handed < heads[one]
            ]
            if not self._auto_commit and (not ready or random.random() < 0.2):
                await self._commit()
                ready = [one for one in ready if self.may_read(one)]
            if ready:
                await self._handle(journal := random.choice(ready), holdings.held[journal])
            else:
                await asyncio.sleep(0.05)
        holdings.finish()
        await membership.leave()
        self._scheduler.note("path: member left", self.name)
        self.process.kill()

    async def _handle(self, journal, holding):
        number = holding.handed
        self.holdings.hand(holding, number + 1)
        self.membership.idle_since = began = self._scheduler.now
        self._group.handed(self, holding, journal, number)
        seconds, self.stalls_for = self.stalls_for or 0.02, 0.0
        if seconds > 0.02:
            self.excused.update(self.holdings.held.values())
        await asyncio.sleep(seconds)
        if not holding.is_active:
            self._scheduler.note("path: partition lost with a message in hand", self.name)
        done_at = self._group.done_at[journal]
        done_at[number] = max(began, done_at.get(number, 0))

    async def _commit(self):
        self.holdings.finish()
        due = [(name, one, one.done) for name, one in self.holdings.held.items()]
        due = [(name, one, done) for name, one, done in due if done > one.committed]
        late = [name for name, one, _ in due if self._group.last_grant[name] > one.grant]
        try:
            await self.membership.commit()
        except PartitionsLostError as error:
            self._scheduler.note("path: commit refused", f"{self.name} {error.journals}")
            late = set(late) - set(error.journals)
        if late:
            self._scheduler.fail("deposed member committed", f"{self.name} in {late}")


class Group:
    def __init__(self, world):
        self.world = world
        self.heads = {f"rows/{number}": 0 for number in range(world.random.randint(1, 5))}
        # By journal and number, when the work on a record last began, of work that was finished.
        self.done_at = collections.defaultdict(dict)
        self.last_grant = collections.defaultdict(int)
        self._scheduler = world.scheduler
        self._members = []
        self._operator = Process(world.scheduler, "operator", world.network)
        self._client = _connect(world)
        self._handed = {}
        # By journal, when each rise of its progress was first known to a member.
        self._committed = collections.defaultdict(list)
        self._rewinds = []

    async def run(self):
        world, random = self.world, self.world.random
        await world.start_brokers()
        world.journal = _Log(world)
        for name in self.heads:
            world.journals.append(journal := Journal(world, name, 0))
            journal.apply(JournalSpec(name))
        self._join()
        strikes = [self._join] * 3 + [self._leave, self._kill, self._pause, self._cut_off]
        strikes += [self._stall, self._rewind, self._delete]
        for _ in range(random.randint(4, 12)):
            for name in self.heads:
                self.heads[name] += random.randrange(10)
            await asyncio.sleep(random.randrange(random.choice((50, 700))) / 1000)
            if random.random() < 0.5:
                random.choice(strikes)()
            else:
                random.choice(BROKER_FAULTS)(world)
        world._heal()
        self._scheduler.after(_SECONDS_TO_RECOVER, world._give_up)
        await self._audit()

    def told(self, member, journal, grant, sent_at, now):
        """A member has an answer to the heartbeat that it sent at this time."""
        number, known = grant.progress.number, self._committed[journal]
        self.last_grant[journal] = max(self.last_grant[journal], grant.id)
        if missed := set(range(number)) - self.done_at[journal].keys():
            self._scheduler.fail("record lost", f"{journal} is at {number}, without {min(missed)}")
        since = max((one.ended for one in self._rewinds), default=0)
        floor = max((one for began, at, one in known if since < began and at < sent_at), default=0)
        if number < floor:
            self._scheduler.fail("progress fell", f"{journal}: {floor}, then {number}")
        if not known or known[-1][2] != number:
            known.append((sent_at, now, number))

    def handed(self, member, holding, journal, number):
        for other in self._members:
            if other is not member and other.may_read(journal):
                self._scheduler.fail("two owners", f"{member.name} and {other.name} of {journal}")
        if before := self._handed.get((journal, number)):
            other, old = before
            self._scheduler.note("path: record repeated", f"{journal} {number}")
            was_given_up = not old.is_active and old.committed >= old.done
            if was_given_up and old not in other.excused and not self._rewinds:
                self._scheduler.fail("needless repeat", f"{journal} {number}, after {other.name}")
        elif number and self._handed[journal, number - 1][0] is not member:
            self._scheduler.note("path: partition moved", f"{journal} to {member.name}")
        self._handed[journal, number] = (member, holding)

    async def _audit(self):
        world = self.world
        self._join(list(self.heads))
        await world.wait_for("rewinds", lambda: all(one.ended < 1e9 for one in self._rewinds))
        while True:
            world.stage = "the group to do every record"
            with contextlib.suppress(NewsreelError):
                operator = types.SimpleNamespace(process=self._operator)
                outline = await world.ask(operator, lambda: groups.outline(self._client, NAME))
                if {name: one.number for name, one in outline.progress.items()} == self.heads:
                    break
            await asyncio.sleep(0.3)
        for name, head in self.heads.items():
            since = max((one.began for one in self._rewinds if name in one.journals), default=0)
            if missed := [n for n in range(head) if self.done_at[name].get(n, -1) < since]:
                check = "rewind undone" if since else "record lost"
                self._scheduler.fail(check, f"{name} lacks {missed} since {since}")

    def _any_member(self):
        live = [one for one in self._members if one.process.alive and not one.is_leaving]
        return self.world.random.choice(live) if live else self._join()

    def _join(self, journals=None):
        random, names = self.world.random, list(self.heads)
        some = random.sample(names, random.randint(1, len(names)))
        journals = journals or random.choice((names, names, some))
        self._members.append(Member(self, f"member{len(self._members)}", journals))
        self._scheduler.say(f"{self._members[-1].name} joins for {journals}")
        return self._members[-1]

    def _leave(self):
        self._any_member().is_leaving = True

    def _kill(self):
        member = self._any_member()
        self._scheduler.note("fault: member killed", member.name)
        member.process.kill()

    def _pause(self):
        member = self._any_member()
        self._scheduler.note("fault: member paused", member.name)
        member.process.pause()
        self._scheduler.after(self.world.random.uniform(0, 3), member.process.resume)

    def _cut_off(self):
        member, until = self._any_member(), self._scheduler.now + self.world.random.uniform(0, 3)
        self._scheduler.note("fault: member cut off", member.name)
        step = self.world.random.choice((1, -1))
        for machine in self.world.machines:
            self.world.network.blocked[(member.name, machine.name)[::step]] = until

    def _stall(self):
        member = self._any_member()
        self._scheduler.note("fault: member slow", member.name)
        member.stalls_for = self.world.random.uniform(0.1, 3)

    def _rewind(self):
        async def rewind():
            try:
                await groups.rewind(self._client, NAME, dict.fromkeys(self.heads, Progress(0)))
                self._scheduler.note("path: group rewound")
                record.journals = list(self.heads)
            finally:
                record.ended = self._scheduler.now

        if any(self._committed.values()):
            record = types.SimpleNamespace(began=self._scheduler.now, ended=1e9, journals=())
            self._rewinds.append(record)
            self._operator.spawn(rewind())

    def _delete(self):
        async def delete():
            try:
                await groups.delete(self._client, NAME)
            except ConflictError:
                self._scheduler.note("path: deletion refused")
            except NewsreelError as error:
                self._scheduler.say(f"the deletion fails: {error}")
            record.ended = self._scheduler.now

        if any(one.may_read(name) for one in self._members for name in self.heads):
            record = types.SimpleNamespace(began=self._scheduler.now, ended=1e9, journals=())
            self._rewinds.append(record)
            self._operator.spawn(delete())
