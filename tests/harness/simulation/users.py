"""Real clients, each in a process of its own, that tell the history what they are told."""

import asyncio
import contextlib
import functools

from msgspec.structs import replace

from newsreel.client.journals import JournalClient, read_known, seek, submit_content
from newsreel.model.errors import (
    GapError,
    HeadUnknownError,
    NewsreelError,
    OutcomeUnknownError,
    RegisterMismatchError,
    TableChangedError,
    WrongOffsetError,
)
from newsreel.model.registers import Conditions, make_conditions
from tests.harness.simulation.history import REGISTER, Attempt, era_of
from tests.harness.simulation.loop import Process
from tests.harness.simulation.seams import INLINE_BYTES


class Client(JournalClient):
    def __init__(self, env, url, **options):
        self._env = env
        super().__init__(url, **options)


class User:
    def __init__(self, world, journal, name, timeout):
        self.name = name
        self.process = Process(world.scheduler, name, world.network)
        self.unanswered = 0
        # How far it has read.
        self.offset = 0
        self._scheduler = world.scheduler
        self._journal = journal.name
        self._history = journal.history
        urls = [machine.url for machine in world.machines]
        world.scheduler.random.shuffle(urls)
        self.client = Client(world.scheduler.env, ",".join(urls), timeout=timeout)
        self._appends = 0
        self._turn = "nobody"
        self._world = world
        self.listed_stamp = None

    @property
    def stamp(self):
        """Of its table as it last heard. It states that even while its journal is in none."""
        return self.listed_stamp or (self._world.table and self._world.table.first_stamp)

    async def list_table(self):
        if (record := (await self.client.journal(self._journal)).table) is not None:
            self.listed_stamp = record.stamp

    def attempt(self, request):
        """Make a request in the background, whether or not the cluster can serve it."""

        async def run():
            with contextlib.suppress(NewsreelError):
                await request()

        self.process.spawn(run())

    def append_some(self):
        for _ in range(self._scheduler.random.choice((1, 1, 2, 3, 5))):
            # Counted from now, or the final audit could begin before the append does.
            self.unanswered += 1
            self.process.call_later(self._scheduler.latency(), self._append_any)

    async def append_one(self, size=10):
        if self.stamp:
            await self.list_table()
        await self._submit(self._new_attempt(size))

    async def flush(self):
        await self.client.flush(self._journal)

    async def suspend(self):
        await self.client.suspend(self._journal, force=True)

    async def reset_head(self):
        await self.client.reset_head(self._journal)

    async def check_head(self):
        before = self._history.acknowledged_end
        head = await self.client.head(self._journal)
        self._history.head_seen(head, before)
        self._turn = head.registers.get(REGISTER, self._turn)

    async def seek(self):
        """The head, and then some place before it."""
        random, before = self._scheduler.random, self._history.acknowledged_end
        head = await seek(self.client, self._journal)
        self._history.numbering.saw_mark(head)
        if era_of(before) <= head.sought < before:
            self._scheduler.fail("stale head", f"{head}, with {before} acknowledged")
        kind, most = random.choice(
            (("offset", head.sought), ("number", head.number), ("time", head.last_time))
        )
        target = most - random.randint(0, min(most, 1 << random.randrange(20)))
        mark = await seek(self.client, self._journal, **{kind: target})
        self._scheduler.note("path: seek", f"{kind} {target} gives {mark}")
        self._history.numbering.saw_mark(mark)
        found = {"offset": mark.sought, "number": mark.number, "time": mark.time or target}[kind]
        if found < target or (kind != "time" and found > target and not self._history.record.gaps):
            self._scheduler.fail("wrong seek", f"{kind} {target} gave {mark}")

    async def follow(self):
        while True:
            with contextlib.suppress(NewsreelError):
                await self.read(self.offset, follow=True)
            await asyncio.sleep(0.1)

    async def read(self, offset=0, follow=False):
        """Read up to the head, and return the gaps met."""
        gaps = []
        while True:
            try:
                stamp = self.stamp
                chunks = read_known(
                    self.client, self._journal, offset, stamp, follow=follow, timed=True
                )
                async with contextlib.aclosing(chunks):
                    async for chunk in chunks:
                        if chunk.offset != offset:
                            self._scheduler.fail("silent gap", f"{offset} to {chunk.offset}")
                        self._history.witness(offset, chunk.data, f"the reader {self.name}")
                        self._history.numbering.saw_times(chunk)
                        offset = self.offset = chunk.end
                        if self._world.table:
                            self._world.table.read(self._journal, offset, stamp)
                return gaps
            except TableChangedError:
                self._scheduler.note("path: reader told of a change", f"{self.name} had {stamp}")
                await self.list_table()
            except GapError as gap:
                self._scheduler.note("path: gap reported", f"{gap.begin}..{gap.end}")
                gaps.append((gap.begin, gap.end))
                offset = self.offset = gap.end

    def _new_attempt(self, size):
        self._appends += 1
        attempt = Attempt(self.name, self._appends, size, stamp=self.stamp)
        self._history.attempts[attempt.tag] = attempt
        return attempt

    def _append_any(self):
        self.unanswered -= 1
        random = self._scheduler.random
        if self.stamp and random.random() < 0.3:
            self.attempt(self.list_table)
        attempt = self._new_attempt(random.randrange(random.choice((20, 300, 2 * INLINE_BYTES))))
        if random.random() < 0.1:
            attempt.offset = self._history.acknowledged_end
        if random.random() < 0.15:
            attempt.expects = self._turn
        attempt.sets_register = random.random() < 0.25
        self._submit(attempt)

    def _submit(self, attempt):
        conditions = make_conditions(
            attempt.offset,
            attempt.expects and {REGISTER: attempt.expects},
            {REGISTER: attempt.tag} if attempt.sets_register else None,
        )
        if attempt.stamp:
            conditions = replace(conditions or Conditions(), table=attempt.stamp)
        future = submit_content(self.client, self._journal, attempt.data, conditions)
        self.unanswered += 1
        future.add_done_callback(functools.partial(self._answered, attempt))
        return future

    def _answered(self, attempt, future):
        self.unanswered -= 1
        note, error = self._scheduler.note, future.exception()
        if error is None:
            commit = future.result()
            note("path: append acknowledged", f"{attempt.tag} at {commit.begin}..{commit.end}")
            self._history.acknowledged(attempt, commit.begin, commit.end)
            self._turn = attempt.tag if attempt.sets_register else self._turn
        elif isinstance(error, OutcomeUnknownError):
            note("path: append's outcome unknown", attempt.tag)
        else:
            attempt.refused = True
            if isinstance(error, HeadUnknownError) and not getattr(error, "transient", False):
                self._history.told_to_reset(self.name)
            unmet = isinstance(error, WrongOffsetError | RegisterMismatchError)
            kind = "condition failed" if unmet else "append refused"
            if isinstance(error, TableChangedError):
                kind = "outdated append refused"
                self.attempt(self.list_table)
            note(f"path: {kind}", f"{attempt.tag} {type(error).__name__} {str(error)[:80]}")
