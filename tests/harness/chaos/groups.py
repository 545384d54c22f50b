"""A group whose members come, stall and go, and the checks of its progress."""

import asyncio
import collections
import contextlib
import itertools
import random

import newsreel
from newsreel.client import groups
from newsreel.testing import eventually
from tests.harness.chaos.checker import Violation

TABLE = GROUP = "chaos-group"
_SELECTOR = f"table={TABLE}"
_PATIENT_SECONDS = 120.0
_MEMBERS = 3
_ROWS_AT_ONCE = 5
_ROLLED_BACK = -1


class Ledger:
    """What members were handed and told. It uses no code of newsreel's."""

    def __init__(self, violations):
        self.ids = set()
        self.repeats = self.refusals = 0
        self.progress = collections.defaultdict(int)
        self._violations = violations
        self._handled = collections.defaultdict(set)
        # By journal, the members that were handed some of it and have not committed since.
        self._owing = collections.defaultdict(set)
        self._deposed = collections.defaultdict(set)

    def handed(self, member, journal):
        for other in self._owing[journal] - {member}:
            self._deposed[other].add(journal)
        self._owing[journal] = {member}

    def handled(self, journal, number, id):
        if id == _ROLLED_BACK:
            self._fail("rolled-back row", f"{journal} gave one as record {number}")
        self.repeats += number in self._handled[journal]
        self._handled[journal].add(number)
        self.ids.add(id)

    def begin_commit(self, member):
        """Returns the journals in which it must be refused."""
        for owing in self._owing.values():
            owing.discard(member)
        return self._deposed.pop(member, set())

    def end_commit(self, member, deposed, refused):
        self.refusals += bool(refused)
        if accepted := deposed - set(refused):
            self._fail("deposed commit", f"{member} committed in {sorted(accepted)}")

    def listed(self, journal, number):
        """Each listing is asked for after the last has come."""
        before, self.progress[journal] = self.progress[journal], number
        if number < before:
            self._fail("progress fell", f"{journal} was at {before}, and then at {number}")
        if missed := set(range(before, number)) - self._handled[journal]:
            self._fail("record skipped", f"{journal} is at {number}, without {min(missed)}")

    def check_all_came(self, published):
        if missed := set(range(published)) - self.ids:
            self._fail("record skipped", f"no member had {len(missed)} rows, such as {min(missed)}")

    def _fail(self, rule, detail):
        self._violations.append(Violation(f"group: {rule}", detail))


class GroupLoad:
    def __init__(self, urls, seed, violations):
        self.ledger = Ledger(violations)
        self.published = 0
        self._url = ",".join(urls)
        self._rng = random.Random(f"group {seed}")
        self._violations = violations
        self._stopping = False
        self._tasks = []
        self._client = None

    def summary(self):
        ledger = self.ledger
        counts = f"{ledger.repeats:,} repeated; {ledger.refusals} commits refused"
        return f"group: {self.published:,} rows, {counts}"

    async def start(self):
        self._client = await newsreel.aio.connect(self._url, timeout=_PATIENT_SECONDS)
        self._table = await self._client.create_table(TABLE, key="id", partitions=3)
        await (first := self._client.subscribe(_SELECTOR, group=GROUP)).poll(0)
        await first.close()
        members = [self._be_members(f"member {number}") for number in range(_MEMBERS)]
        for work in (self._publish(), self._watch(), *members):
            self._tasks.append(asyncio.create_task(work))
            self._tasks[-1].add_done_callback(self._on_end)

    async def store_everything(self):
        await asyncio.gather(*map(self._client.flush, self._table.journals))

    async def wait_for_progress(self, seconds):
        goal = self.published
        await eventually(
            lambda: sum(self.ledger.progress.values()) >= goal, seconds, "the group's progress"
        )

    async def finish(self, seconds):
        self._stopping = True
        await asyncio.wait(self._tasks[:1])
        await self.wait_for_progress(seconds)
        self.ledger.check_all_came(self.published)

    async def close(self):
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                await asyncio.gather(*self._tasks, return_exceptions=True)
                if self._client is not None:
                    await self._client.close()

    async def _publish(self):
        async with self._client.publisher(_SELECTOR) as publisher:
            while not self._stopping:
                if self._rng.random() < 0.2:
                    with contextlib.suppress(InterruptedError):
                        async with publisher.transaction():
                            await publisher.publish({"id": _ROLLED_BACK})
                            await publisher.flush()
                            raise InterruptedError
                is_whole = self._rng.random() < 0.5
                async with publisher.transaction() if is_whole else contextlib.nullcontext():
                    # Enough that a member may stop inside one partition's part of it.
                    for id in range(self.published, self.published + _ROWS_AT_ONCE):
                        await publisher.publish({"id": id})
                await publisher.flush()
                self.published += _ROWS_AT_ONCE
                await asyncio.sleep(0.3)

    async def _watch(self):
        while True:
            for journal, place in (await groups.outline(self._client, GROUP)).progress.items():
                self.ledger.listed(journal, place.number)
            await asyncio.sleep(0.1)

    async def _be_members(self, name):
        """One after another. Each leaves cleanly, or by an exception with a message in hand."""
        for turn in itertools.count():
            automatic = self._rng.random() < 0.5
            options = {"auto_commit": automatic, "lease_seconds": 2, "max_idle_seconds": 0.5}
            with contextlib.suppress(InterruptedError):
                async with self._client.subscribe(_SELECTOR, group=GROUP, **options) as messages:
                    await self._work(f"{name}.{turn}", messages, automatic)

    async def _work(self, member, messages, automatic):
        rng, ledger = self._rng, self.ledger
        async for message in messages:
            ledger.handed(member, message.journal)
            if rng.random() < 0.01:
                raise InterruptedError
            await asyncio.sleep(1.5 if rng.random() < 0.02 and not self._stopping else 0)
            ledger.handled(message.journal, message.number, message.value["id"])
            if not automatic:
                deposed, refused = ledger.begin_commit(member), ()
                try:
                    await messages.commit()
                except newsreel.PartitionsLostError as error:
                    refused = error.journals
                ledger.end_commit(member, deposed, refused)
            if rng.random() < 0.01:
                return

    def _on_end(self, task):
        if not task.cancelled() and task.exception():
            self._violations.append(Violation("client error", f"group: {task.exception()!r}"))
