"""One instance of an application, and its transactions from a checkpoint on.

The order of a commit is what makes each effect happen once:

1. The output is appended, as uncommitted.
2. The state is committed with the checkpoint, which holds the output's ACKs.
3. The ACKs are appended, all or none. A successor sends them again, in case this step never came.

The next transaction consumes meanwhile. It sends and commits nothing before step 3 is done.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from msgspec.structs import replace

from newsreel.client.acks import append_late_acks
from newsreel.consumer.runtime.context import ProcessContext
from newsreel.consumer.runtime.inputs import undecodable
from newsreel.consumer.runtime.key_shares import KeyShare
from newsreel.consumer.runtime.outputs import Acks, Outputs
from newsreel.consumer.runtime.progress import Checkpoint, Committed, Counters
from newsreel.consumer.runtime.timers import Timers
from newsreel.consumer.runtime.watermark import Watermark, WatermarkState
from newsreel.consumer.shard import Shard
from newsreel.consumer.spec import ShardSpec
from newsreel.consumer.state import ShardStore
from newsreel.consumer.state.base import finished
from newsreel.consumer.state.timers.table import EVENT, TimerTable
from newsreel.formats.bad_records import log_skipped
from newsreel.formats.errors import BadRecordError
from newsreel.messages.position import JournalPosition
from newsreel.messages.publish.acks import commit_acks
from newsreel.model.errors import JournalNotFoundError, NotAllowedError
from newsreel.model.transactions import Partitioning

T = TypeVar("T")

# Between them, the shard may commit and answer.
_RINGS_AT_A_TIME = 1024


class HandlerError(Exception):
    """The application raised `error`, so its instance and its transaction are of no more use."""

    def __init__(self, error: BaseException, hook: str) -> None:
        super().__init__(hook)
        self.error, self.hook = error, hook


class Transactions:
    """It belongs to the shard's thread. `previous` is done once the last ACKs have landed."""

    def __init__(
        self,
        process: ProcessContext,
        state: ShardStore,
        timer_table: TimerTable,
        checkpoint: Checkpoint,
        committed: Committed,
        wake: Callable[[], object],
    ) -> None:
        self.checkpoint = checkpoint
        self.previous: Future[None] = finished()
        # The time on the monotonic clock, while a transaction is open.
        self.began: float | None = None
        self.timers: Timers
        self.watermark: Watermark | None = None
        self._timer_table = timer_table
        self._must_reset = False
        self._process = process
        self._state = state
        self._committed = committed
        self._wake = wake
        self._outputs = Outputs(
            process.client, process.directory, process.loop, process.definition.cls.mapping
        )
        self._counters = Counters()
        self._application: Any = None
        self._has_opened = False
        self._shard: Shard

    def resend_acks(self) -> None:
        """They commit the last primary's last transaction, and roll back what it wrote after."""
        process = self._process
        ends = process.start(_resend_acks(process, self.checkpoint)).result()
        process.loop.call_soon_threadsafe(self._committed.advance, {}, ends)

    def rewind(self, checkpoint: Checkpoint, reset: bool) -> None:
        """Have `open` commit this checkpoint, with `reset` after the application's `on_reset`."""
        had_timers = self.checkpoint.stored_timers.count
        self.checkpoint, self._must_reset = checkpoint, reset
        if reset and had_timers:
            self._timer_table.clear()

    def open(self, spec: ShardSpec) -> None:
        """Make the instance, and commit what its `open` does."""
        cls, checkpoint = self._process.definition.cls, self.checkpoint
        if self._has_opened:
            # This undoes a failed transaction and whatever `close` did, and readies the state.
            self._state.rollback()
        else:
            self._timer_table.open(checkpoint.stored_timers)
        self._has_opened = True
        self.timers = Timers(
            self._timer_table, checkpoint.stored_timers, checkpoint.recent_timers()
        )
        if settings := self._process.definition.event_time:
            self.watermark = Watermark(settings, checkpoint.watermark or WatermarkState())
        clocks = self._process.clock, self.watermark
        self._shard = Shard(
            spec, self._state.db, self._outputs, self.timers, *clocks, cls.dead_letters
        )
        self._outputs.begin(self.previous)
        try:
            with calling("open"):
                self._application = cls()
            if self._must_reset:
                self._must_reset = False
                with calling("on_reset"):
                    self._application.on_reset(self._shard)
            with calling("open"):
                self._application.open(self._shard)
        except HandlerError:
            self._outputs.abort().result()
            raise
        self._state.begin()
        self.began = time.monotonic()
        self.commit(checkpoint.sources, checkpoint.read_through, checkpoint.shares)
        self.previous.result()

    def close(self) -> None:
        application, self._application = self._application, None
        if application is not None:
            with calling("close"):
                application.close(self._shard)

    def begin(self) -> None:
        if self.began is None:
            self._state.begin()
            self._outputs.begin(self.previous)
            self.began = time.monotonic()

    def consume(self, journal: str, batch: Any) -> None:
        self.begin()
        self._shard.journal = journal
        self._counters.messages += len(batch)
        hook = "consume_arrow" if self._process.definition.arrow else "consume"
        with calling(hook):
            getattr(self._application, hook)(self._shard, batch)

    def set_aside(self, journal: str, offset: int, reason: str, record: Any) -> None:
        self.begin()
        with calling("dead_letters"):
            self._shard._dead_letter(journal, offset, reason, record)

    def skip(self, bad: BadRecordError) -> None:
        if self._process.definition.cls.dead_letters:
            self.set_aside(bad.journal, bad.offset, undecodable(bad), bad.data)
        else:
            self.begin()
            log_skipped(bad.journal, bad.offset, bad.reason)
        self._counters.bad_records += 1

    def ring(self, clock: int, now: int) -> bool:
        """Ring some of the timers that are due by `now`, in order. True if none is left."""
        shard, timers = self._shard, self.timers
        for _ in range(_RINGS_AT_A_TIME):
            if (earliest := timers.earliest(clock)) is None or earliest > now:
                return True
            self.begin()
            if (turn := timers.due(clock, now)) is None:
                return True
            at, name = turn
            timers.cancel(name)
            if clock == EVENT and self.watermark is not None:
                self.watermark.reach(at)
            shard._ringing = clock, at
            try:
                with calling("on_timer"):
                    self._application.on_timer(shard, name)
            finally:
                shard._ringing = None
        return False

    def raise_watermark(self, goal: int) -> None:
        if self.watermark is not None and self.watermark.raise_to(goal):
            self.begin()

    def commit(
        self,
        sources: dict[str, JournalPosition],
        read_through: dict[str, int],
        shares: dict[str, KeyShare],
    ) -> None:
        assert self.began is not None
        self.previous.result()
        shard, counters = self._shard, self._counters
        with calling("end_transaction"):
            self._application.end_transaction(shard)
        written, acks, landed, partitionings = self._outputs.end()
        before = self.checkpoint.read_through
        self.timers.prepare_commit()
        checkpoint = replace(
            self.checkpoint.with_timers(self.timers.stored, self.timers.recent),
            sources=sources,
            read_through=read_through,
            acks=acks.frames,
            landed_acks=landed,
            partitionings=partitionings,
            shares=shares,
            watermark=self.watermark and self.watermark.state(),
        )
        now = time.monotonic()
        counters.transactions, counters.consuming_seconds = 1, now - self.began
        counters.dead_letters, shard._set_aside = shard._set_aside, 0
        counters.read_bytes = sum(end - before.get(name, 0) for name, end in read_through.items())
        self.began, self._counters = None, Counters()
        durable = self._state.commit(checkpoint.encode(), written)
        self.checkpoint = checkpoint
        finishing = self._finish(durable, acks, checkpoint, counters, now)
        self.previous = self._process.start(finishing)
        self.previous.add_done_callback(lambda _: self._wake())

    def commit_nothing(self) -> None:
        """Between transactions. If `previous` then succeeds, no successor has fenced the state."""
        self.previous.result()
        self._state.begin()
        self.previous = self._state.commit(self.checkpoint.encode(), finished())
        self.previous.add_done_callback(lambda _: self._wake())

    def abort(self) -> None:
        """Give up the open transaction, if there is one. The next `open` undoes it in the state."""
        self.previous.result()
        self._outputs.abort().result()
        self.began, self._counters = None, Counters()

    def read(self, ask: Callable[[Any, Shard], T]) -> T:
        """Call `ask` with the instance and the shard, between two transactions."""
        assert self.began is None
        shard, own = self._shard, self._shard.db
        try:
            with self._state.read() as shard._db:
                shard._read_only = True
                return ask(self._application, shard)
        finally:
            shard._db, shard._read_only = own, False

    async def _finish(
        self,
        durable: Future[None],
        acks: Acks,
        checkpoint: Checkpoint,
        counters: Counters,
        since: float,
    ) -> None:
        if not durable.done():
            await asyncio.shield(asyncio.wrap_future(durable))
        durable.result()
        ends = await commit_acks(self._process.client, *acks)
        counters.committing_seconds = time.monotonic() - since
        self._committed.counters.add(counters)
        self._committed.checkpoint = checkpoint
        self._committed.advance(checkpoint.read_through, ends)


async def _resend_acks(process: ProcessContext, checkpoint: Checkpoint) -> dict[str, int]:
    """They must land even as repeats, since those are what rolls back."""
    client, partitionings = process.client, dict[str, Partitioning]()

    async def look_up(journal: str) -> None:
        with contextlib.suppress(JournalNotFoundError):
            if (table := (await client.journal(journal)).table) is not None:
                known = checkpoint.partitionings.get(table.name)
                partitionings[journal] = known or Partitioning.of(table)

    async def repeat(journal: str, ack: bytes) -> dict[str, int]:
        """A journal that takes no more appends, as a retired partition, must not stop the shard."""
        with contextlib.suppress(NotAllowedError):
            await look_up(journal)
            return await append_late_acks(client, {journal: ack}, partitionings)
        return {}

    repeated = await asyncio.gather(*itertools.starmap(repeat, checkpoint.landed_acks.items()))
    ends = {journal: end for one in repeated for journal, end in one.items()}
    finished_acks, last = process.directory.finished_acks, frozenset(checkpoint.acks.values())
    # Otherwise these may be the first to land, or the last primary may have died before its cut.
    send = append_late_acks if last in finished_acks else commit_acks
    try:
        await asyncio.gather(*map(look_up, checkpoint.acks))
        ends |= await send(client, checkpoint.acks, partitionings)
    except NotAllowedError as error:
        raise NotAllowedError(
            "the shard's last output may still lack its acknowledgement. Let it append there until "
            f"it has started: {error}"
        ) from None
    finished_acks.discard(last)
    return ends


@contextlib.contextmanager
def calling(hook: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # Even sys.exit() must not end the shard's thread unseen.
        raise HandlerError(error, hook) from None
