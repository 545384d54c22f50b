"""The applications: writers, readers and watchers of the head, all on one event loop."""

import asyncio
import contextlib
import functools
import inspect
import random
import secrets
import time
import traceback

from msgspec.structs import replace

from newsreel.client.journals import JournalClient, read_known, seek
from newsreel.model import errors
from newsreel.model.spec import Change, FragmentSpec, JournalSpec
from newsreel.testing import eventually
from tests.harness.chaos.checker import Violation
from tests.harness.chaos.history import Append, HeadAnswer, History, Outcome, Reading

# A patient client outlasts every fault, so it must never see one. A hasty one gives up often.
PATIENT_SECONDS = 120.0
HASTY_SECONDS = 1.0
_OUTAGE_ERRORS = (errors.UnavailableError, errors.OutcomeUnknownError, errors.HeadUnknownError)
_MAX_OUTSTANDING = 64
_LARGE_APPEND_CHANCE = 0.0005


def _spec(name, kibibytes, codec, **fields):
    fragment = FragmentSpec(length=kibibytes << 10, compression_codec=codec)
    return JournalSpec(f"chaos/{name}", fragment=fragment, **fields)


# An operator keeps changing these, so that faults often land in the middle of a takeover.
RESTLESS_SPECS = (
    _spec("restless", 16, "NONE", replication=2),
    _spec("restless-too", 64, "GZIP", replication=2),
)
SPECS = (
    *RESTLESS_SPECS,
    _spec("tiny-files", 8, "NONE"),
    _spec("small-files", 32, "GZIP"),
    _spec("pair", 256, "GZIP", replication=2),
    # Its bytes stay on the brokers' disks alone for minutes.
    _spec("large-files", 16384, "NONE"),
)


class Writer:
    """One client's appends to one journal. Its `history` gets each of them, and its outcome."""

    def __init__(self, name, client, history, rng, on_error):
        self.name = name
        self.history = history
        self.submitted = 0
        self.last_acknowledged = -1
        self.longest_pause = 0.0
        self._client = client
        self._rng = rng
        self._on_error = on_error
        self._outstanding = 0
        self._acknowledged_at = None

    def __str__(self):
        return f"{self.name} of {self.history.journal}"

    async def stream(self, stopping):
        """Bursts that do not wait for their answers, with a conditional append now and then."""
        rng = self._rng
        while not stopping.is_set():
            for _ in range(min(rng.choice((1, 1, 2, 8)), _MAX_OUTSTANDING - self._outstanding)):
                guess = self.history.floor if rng.random() < 0.05 else None
                self._submit(self._padding(), offset=guess)
            await asyncio.sleep(rng.uniform(0, 0.2))

    async def contend(self, stopping):
        """Read the head, and append only if it or its registers are still the same."""
        rng, history = self._rng, self.history
        while not stopping.is_set():
            await asyncio.sleep(rng.uniform(0, 0.3))
            try:
                head = await ask_head(self._client, history)
            except errors.NewsreelError as error:
                self._on_error(self, error)
                continue
            turn = {"turn": f"{self.name}-{self.submitted}"}
            conditions = rng.choice(
                ({"offset": head.offset}, {"check_registers": dict(head.registers)})
            )
            await asyncio.sleep(rng.choice((0, 0, 0.1)))
            await asyncio.wait([self._submit(self._padding(), set_registers=turn, **conditions)])

    async def barrier(self):
        """Once this is acknowledged, none of the writer's appends in doubt can still land."""
        await self._client.append(self.history.journal, b"")

    def _padding(self):
        rng = self._rng
        if rng.random() < _LARGE_APPEND_CHANCE:
            return rng.randrange(1 << 20, 5 << 19)
        return rng.randrange(rng.choices((20, 600, 50_000), (45, 54, 1))[0])

    def _submit(self, padding, **conditions):
        append = Append(self.name, self.submitted, padding, self.history.floor, **conditions)
        self.history.appends.append(append)
        self.submitted += 1
        self._outstanding += 1
        answer = self._client.submit(self.history.journal, append.content, **conditions)
        answer.add_done_callback(functools.partial(self._answered, append))
        return answer

    def _answered(self, append, answer):
        self._outstanding -= 1
        error = answer.exception()
        if error is None:
            self._acknowledged(append, answer.result())
            return
        if not isinstance(error, errors.OutcomeUnknownError):
            append.outcome = Outcome.REFUSED
        if isinstance(error, errors.WrongOffsetError):
            append.found_head = error.head
        elif isinstance(error, errors.RegisterMismatchError):
            append.found_registers = error.registers
        else:
            self._on_error(self, error)

    def _acknowledged(self, append, commit):
        append.outcome, append.span = Outcome.ACKNOWLEDGED, (commit.begin, commit.end)
        self.history.saw_committed(commit.end)
        self.last_acknowledged = append.number
        now = time.monotonic()
        self.longest_pause = max(self.longest_pause, now - (self._acknowledged_at or now))
        self._acknowledged_at = now


async def ask_head(client, history):
    floor = history.floor
    head = await client.head(history.journal)
    history.heads.append(HeadAnswer(floor, head.offset, dict(head.registers)))
    history.saw_committed(head.offset)
    return head


class Load:
    """What clients should never have been told goes to `violations`.

    Without `sync`, no journal ever syncs, and a power cut is expected to lose data.
    """

    def __init__(self, urls, zones, seed, violations, *, sync):
        self.histories = [History(spec.name) for spec in SPECS]
        self.writers = []
        self._specs = [spec if sync else replace(spec, sync=False) for spec in SPECS]
        self._sync = sync
        self._power_may_fail = False
        self._urls = urls
        self._zones = zones
        self._rng = random.Random(f"load {seed}")
        self._violations = violations
        self._stopping = asyncio.Event()
        self._clients = []
        self._acting = []
        self._following = []

    async def start(self):
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)
        self._admin = self._connect(PATIENT_SECONDS)
        await self._admin.apply(*self._specs)
        self._add_writers("streamer", Writer.stream, PATIENT_SECONDS)
        self._add_writers("hasty-streamer", Writer.stream, HASTY_SECONDS)
        self._add_writers("contender", Writer.contend, PATIENT_SECONDS)
        self._add_writers("hasty-contender", Writer.contend, HASTY_SECONDS)
        for spec in RESTLESS_SPECS:
            self._acting.append(self._spawn(self._meddle(spec, random.Random(self._rng.random()))))
        watcher = self._connect(PATIENT_SECONDS)
        self._acting += [self._spawn(self._watch_head(watcher, one)) for one in self.histories]
        self._acting += [self._spawn(self._seek(watcher, one)) for one in self.histories]
        for zone in self._zones:
            client = self._connect(PATIENT_SECONDS, zone)
            for history in self.histories:
                reading = self._read(client, history, f"the follower in {zone}", follow=True)
                self._following.append(self._spawn(reading))

    async def wait_for_progress(self, seconds):
        """Until each writer has a new append acknowledged, and each reader has been given those.

        Returns the slowest.
        """
        marks = {writer: writer.submitted for writer in self.writers}
        writer = await _until_none(
            lambda: [str(one) for one in self.writers if one.last_acknowledged < marks[one]],
            seconds,
            "no progress",
        )
        floors = [(history, history.floor) for history in self.histories]
        reader = await _until_none(
            lambda: [
                f"{reader} of {history.journal}"
                for history, floor in floors
                for reader, reading in history.readings.items()
                if reading.end < floor
            ],
            seconds,
            "no progress",
        )
        return max(writer, reader)[1]

    async def wait_for_routes(self, seconds, brokers):
        """Until every journal has all its replicas, and only on these brokers. Returns routes."""
        routes = {}

        async def misplaced():
            listed = [one for one in await self._admin.journals() if not one.suspended]
            routes.clear()
            routes.update({one.name: one.route for one in listed})
            return [
                f"{one.name} is on {one.route}"
                for one in listed
                if len(one.route) < (one.spec.replication or 3) or set(one.route) - brokers
            ]

        await _until_none(misplaced, seconds, f"not placed on {sorted(brokers)}")
        return list(routes.values())

    async def store_everything(self):
        """Afterwards no byte rests on a disk that is gone, so that one more may go."""
        await asyncio.gather(*(self._admin.flush(spec.name) for spec in SPECS))

    async def expect_power_cut(self, expected):
        """The operator tries `sync: false` only while no power cut is coming."""
        was_expected, self._power_may_fail = self._power_may_fail, expected
        for spec in RESTLESS_SPECS if expected and self._sync and not was_expected else ():
            # The new revision voids any change of the operator's that is still on its way.
            await self._admin.apply(replace(spec, labels={"edition": secrets.token_hex(4)}))
            await self._admin.suspend(spec.name, force=True)
            await self._admin.flush(spec.name)

    async def finish(self, seconds):
        """Stop writing, let the followers catch up, and read everything again."""
        self._stopping.set()
        await asyncio.wait(self._acting)
        await asyncio.gather(*(_retried(writer.barrier, seconds) for writer in self.writers))
        client = self._connect(PATIENT_SECONDS)
        ends = []
        for history in self.histories:
            head = await ask_head(client, history)
            listed = await client.journal(history.journal)
            history.gaps = [(gap.begin, gap.end) for gap in listed.gaps]
            await self._read(client, history, "the final read", follow=False)
            ends += [(reading, head.offset) for reading in history.readings.values()]
        # The checker names any reader that stopped short.
        with contextlib.suppress(TimeoutError):
            await eventually(lambda: all(reading.end >= end for reading, end in ends), seconds)

    async def close(self):
        tasks = self._acting + self._following
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(one.close() for one in self._clients)), 5)

    def _connect(self, timeout, zone=None):
        urls = self._rng.sample(self._urls, len(self._urls))
        self._clients.append(JournalClient(",".join(urls), zone=zone, timeout=timeout))
        return self._clients[-1]

    def _add_writers(self, name, behaviour, timeout):
        def on_error(writer, error):
            if timeout == PATIENT_SECONDS or not isinstance(error, _OUTAGE_ERRORS):
                self._violations.append(Violation("client error", f"{writer}: {error!r}"))

        client = self._connect(timeout)
        for history in self.histories:
            writer = Writer(name, client, history, random.Random(self._rng.random()), on_error)
            self.writers.append(writer)
            self._acting.append(self._spawn(behaviour(writer, self._stopping)))

    async def _watch_head(self, client, history):
        """No stalled append holds it up, so it keeps asking a primary that was replaced."""
        while not self._stopping.is_set():
            await ask_head(client, history)
            await asyncio.sleep(0.1)

    async def _seek(self, client, history):
        rng = random.Random(self._rng.random())
        while not self._stopping.is_set():
            history.numbering.saw_mark(head := await seek(client, history.journal))
            target = rng.choice(
                (
                    {"offset": rng.randint(0, head.offset)},
                    {"number": rng.randint(0, head.number)},
                    {"time": head.last_time - rng.randrange(10**8)},
                )
            )
            history.numbering.saw_mark(await seek(client, history.journal, **target))
            await asyncio.sleep(0.5)

    async def _meddle(self, spec, rng):
        client = self._connect(HASTY_SECONDS)
        while not self._stopping.is_set():
            await asyncio.sleep(rng.uniform(0, 0.6))
            with contextlib.suppress(*_OUTAGE_ERRORS, errors.ConflictError):
                if rng.random() < 0.3:
                    await client.suspend(spec.name, force=True)
                else:
                    revision = (await client.journal(spec.name)).revision
                    sync = self._sync and (rng.random() < 0.5 or self._power_may_fail)
                    changed = replace(spec, sync=sync, replication=rng.choice((2, None)))
                    await client.apply(Change(spec.name, changed, revision))

    async def _read(self, client, history, reader, follow):
        reading = history.readings[reader] = Reading()
        chunks = read_known(client, history.journal, None, None, follow=follow, timed=True)
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                history.numbering.saw_times(chunk)
                reading.add(chunk.offset, chunk.data)
                history.saw_committed(chunk.end)

    def _spawn(self, work):
        def ended(task):
            if not task.cancelled() and task.exception():
                self._report_crash(task.exception())

        task = asyncio.create_task(work)
        task.add_done_callback(ended)
        return task

    def _on_loop_error(self, loop, context):
        self._report_crash(context.get("exception") or RuntimeError(context["message"]))

    def _report_crash(self, error):
        self._violations.append(
            Violation("client error", "".join(traceback.format_exception(error)))
        )


async def _until_none(find, seconds, complaint):
    """`find` names what is still amiss. Returns the seconds that it took, and the last name."""
    began, last = time.monotonic(), ""
    while amiss := (await find() if inspect.iscoroutinefunction(find) else find()):
        if time.monotonic() > began + seconds:
            raise TimeoutError(f"{complaint} in {seconds:g} s: {', '.join(amiss)}")
        last = amiss[0]
        await asyncio.sleep(0.1)
    return time.monotonic() - began, last


async def _retried(call, seconds):
    async with asyncio.timeout(seconds):
        while True:
            with contextlib.suppress(*_OUTAGE_ERRORS):
                return await call()
            await asyncio.sleep(0.05)
