"""Syncs all that a broker's spools wrote in one moment at once, and gathers the next meanwhile."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from newsreel.broker.spool.epoch import Spool, SyncPoint
from newsreel.broker.spool.wal import HALF_BYTES, WriteAheadLog

# A log that fills slowly is emptied this often, so that it keeps no deleted bytes for long.
_CHECKPOINT_SECONDS = 60.0


class SyncWaiter(Protocol):
    spool: Spool

    def synced(self, point: SyncPoint) -> None: ...


class GroupCommit:
    """`before_replay` must end the epochs of all spools. It is given the sync's error, if any."""

    def __init__(self, log: WriteAheadLog, before_replay: Callable[[OSError | None], None]) -> None:
        self.log = log
        # Counts the commits begun.
        self.round = 0
        self._before_replay = before_replay
        self._threads = ThreadPoolExecutor(2, "sync")
        self._waiting: dict[SyncWaiter, None] = {}
        self._task: asyncio.Task[None] | None = None
        self._checkpoint: asyncio.Task[None] | None = None
        self._switched_at = self.log.env.monotonic()
        self._must_replay = False
        self._lacks_room = False

    @property
    def busy_bytes(self) -> int | None:
        """What the disk must write before the commit under way can end. None if there is none."""
        if self._task is None:
            return None
        return self.log.taken_bytes + (self.log.spare.end if self._checkpoint else 0)

    def request(self, waiter: SyncWaiter) -> None:
        self._waiting[waiter] = None
        self._start()

    def mend(self, spool: Spool) -> bool:
        """Replay the log, if that may put right what the spool's files have lost."""
        if not self._must_replay and any(self.log.concerns(file.name) for file in spool.files):
            self._replay(None)
        return self._must_replay

    def give_back_room(self) -> None:
        self._lacks_room = not self.log.is_blank

    def tick(self) -> None:
        if self._must_replay:
            self._start()
        elif self._task is None:
            self._checkpoint_if_due()

    async def close(self, spools: list[Spool]) -> None:
        """Seal these fenced spools, so that they can testify after a reboot even without sync."""
        while running := [task for task in (self._task, self._checkpoint) if task]:
            await asyncio.gather(*running)
        log = self.log

        def seal() -> None:
            if self._must_replay:
                log.recover()
            elif log.take()[0] or not log.is_blank:
                log.checkpoint((log.active, log.spare), shrink=True)
            if intact := [spool for spool in spools if spool.intact]:
                log.disk.sync([file.name for spool in intact for file in spool.files])
                log.disk.sync([spool.seal() for spool in intact])

        with contextlib.closing(log):
            await self._off_loop(seal)

    def _start(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            while self._waiting or self._must_replay:
                self.round += 1
                replaying = self._must_replay
                try:
                    await self._commit()
                except OSError as error:
                    self._replay(error)
                    if replaying:
                        return  # The next tick tries again.
                self._checkpoint_if_due()
        finally:
            self._task = None

    async def _commit(self) -> None:
        log = self.log
        if self._checkpoint and (self._must_replay or log.active.end > 2 * HALF_BYTES):
            await self._checkpoint
        if self._must_replay:
            await self._off_loop(log.recover)
            self._must_replay = False
        waiting, self._waiting = self._waiting, {}
        points = {one: one.spool.begin_sync() for one in waiting if one.spool.needs_sync}
        if not points:
            return
        names, writes = log.take()
        try:
            if writes is not None:
                await self._off_loop(functools.partial(log.active.append, writes))
        except OSError:
            self._lacks_room, writes = True, None
        if writes is None:
            # Spool files claim their room beforehand, so this works on a full disk too.
            await self._off_loop(functools.partial(log.disk.sync, names))
            for waiter, point in points.items():
                waiter.spool.write_marks(point)
            await self._off_loop(functools.partial(log.disk.sync, names))
        for waiter, point in points.items():
            waiter.synced(point)

    def _checkpoint_if_due(self) -> None:
        log, now = self.log, self.log.env.monotonic()
        if self._checkpoint is not None or self._must_replay:
            return
        aged = now - self._switched_at > _CHECKPOINT_SECONDS and not log.is_blank
        shrink = aged or self._lacks_room
        if shrink or log.active.end > HALF_BYTES:
            log.switch()
            self._switched_at, self._lacks_room = now, False
            self._checkpoint = asyncio.create_task(self._empty_spare(shrink=shrink))

    async def _empty_spare(self, *, shrink: bool) -> None:
        log = self.log
        try:
            await self._off_loop(functools.partial(log.checkpoint, [log.spare], shrink=shrink))
        except OSError as error:
            self._replay(error)
        finally:
            self._checkpoint = None

    def _replay(self, error: OSError | None) -> None:
        # Linux forgets pages that it could not write, and the next sync then reports success.
        self._must_replay = True
        self._waiting.clear()
        self._before_replay(error)
        self._start()

    def _off_loop(self, function: Callable[[], None]) -> asyncio.Future[None]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function)


class Acknowledger:
    """Says when a spool may acknowledge its records: after a group commit, if it needs one."""

    def __init__(
        self,
        spool: Spool,
        commits: GroupCommit,
        on_acked: Callable[[], None],
        on_error: Callable[[Spool, OSError], None],
    ) -> None:
        self.spool = spool
        # Whoever relies on the spool sets these: its primary, or the link to its primary.
        self.on_acked = on_acked
        self.on_fenced: Callable[[str], None] | None = None
        self._commits = commits
        self._on_error = on_error

    def request(self) -> None:
        spool = self.spool
        if not spool.is_logged:
            self.synced(spool.point())
        elif spool.needs_sync:
            self._commits.request(self)

    def synced(self, point: SyncPoint) -> None:
        if self.spool.replica.fenced:
            return
        try:
            self.spool.acknowledge(point)
        except OSError as error:
            self._on_error(self.spool, error)
            return
        self.on_acked()
        if self.spool.needs_sync:
            self.request()
