"""What a process gives a state store beyond the public interface, and how it attaches one."""

import asyncio
import contextlib
import dataclasses
from concurrent.futures import Future
from typing import Any

from newsreel.consumer.recovery import records
from newsreel.consumer.recovery.errors import RecoveryError
from newsreel.consumer.recovery.log import EXTERNAL, Hint, RecoveryLog
from newsreel.consumer.state.base import ShardStore, Store, StoreContext
from newsreel.consumer.state.timers.table import TimerTable
from newsreel.consumer.state.waiting import Waiter
from newsreel.model.errors import GapError


@dataclasses.dataclass(kw_only=True)
class HostedContext(StoreContext):
    """`log` belongs to `loop`, which runs on another thread. Embedded state takes the log.

    A store that has a table for timers sets `timers`. With `starts_empty`, embedded state drops
    what it recovers, and its first commit makes that final.
    """

    log: RecoveryLog
    loop: asyncio.AbstractEventLoop
    starts_empty: bool = False
    is_log_taken: bool = False
    timers: TimerTable | None = None


def attach(store: Store, context: HostedContext) -> ShardStore:
    # Its class cannot tell whether it is embedded, since a user's own may wrap one that is.
    shard = store.attach(context)
    if context.is_log_taken:
        return shard
    return ExternalState(shard, context.shard, context.log, context.loop)


_START_OVER = records.encode(records.StartOver())


class ExternalState(ShardStore):
    """Keeps state outside the recovery log, as in a database, from starting empty by accident.

    Only the state store knows its checkpoint, so the loss of that would pass for a new shard. The
    first commit is therefore noted in two places that fail apart: the keyspace and the log.
    """

    def __init__(
        self, state: ShardStore, shard: str, log: RecoveryLog, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._state = state
        self._shard = shard
        self._log = log
        self._loop = loop
        self._waiter = Waiter()
        self._is_noted = False

    @property
    def db(self) -> Any:
        return self._state.db

    def stand_by(self) -> Future[None]:
        return self._state.stand_by()

    def promote(self) -> bytes | None:
        # Before the state is asked, or a successor's first commit could be taken for a lost one.
        has_committed = self._waiter.run(self._has_committed(), self._loop)
        checkpoint = self._state.promote()
        if checkpoint is None and has_committed:
            raise RecoveryError(
                f"the shard {self._shard!r} has committed before, but its store has no checkpoint "
                "of it. Check the store's settings, such as its DSN. If the store is meant to be "
                "new, run `newsreel shards retry --rebuild`."
            )
        return checkpoint

    def begin(self) -> None:
        self._state.begin()

    def commit(self, checkpoint: bytes, after: Future[Any]) -> Future[None]:
        durable = self._state.commit(checkpoint, after)
        # The first commit is that of `open`, so no input is consumed before the note is made.
        if not self._is_noted:
            self._waiter.result(durable)
            self._waiter.run(self._note(), self._loop)
        return durable

    def rollback(self) -> None:
        self._state.rollback()

    def read(self) -> contextlib.AbstractContextManager[Any]:
        return self._state.read()

    def interrupt(self) -> None:
        self._waiter.interrupt()
        self._state.interrupt()

    def close(self) -> None:
        self._state.close()

    async def _has_committed(self) -> bool:
        log = self._log
        if hint := await log.hint():
            log.check_kind(hint.kind, EXTERNAL)
            self._is_noted = True
            return True
        await log.create()
        end = (await log.client.head(log.name)).offset
        if not end:
            return False
        try:
            tail = log.client.read(log.name, max(0, end - len(_START_OVER)), end=end)
            return b"".join([chunk.data async for chunk in tail]) != _START_OVER
        except GapError:
            return True

    async def _note(self) -> None:
        log = self._log
        await log.client.append(log.name, records.encode(records.External()))
        await log.advance_hint(Hint(EXTERNAL))
        self._is_noted = True
