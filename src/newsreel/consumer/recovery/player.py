"""Reads a recovery log into a folder: for a recovery, a standby, or a look at the state."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from newsreel.consumer.recovery import records
from newsreel.consumer.recovery.errors import RecoveryError, StateError
from newsreel.consumer.recovery.log import REBUILD, RecoveryLog, base_of
from newsreel.consumer.recovery.playback import Playback, WrittenOffError
from newsreel.model.epoch import PRUNED
from newsreel.model.errors import DamagedDataError, GapError, NewerFormatError
from newsreel.model.fragment import LAST_OFFSET

# Less than this is written on the loop, which is cheaper than waking a thread.
_INLINE_BYTES = 32 << 10
_WRITE_OFF_BYTES = len(records.encode(records.WriteOff(LAST_OFFSET)))


class Player:
    """Plays within `async with`, which pins the log. A call may be cancelled, and another made."""

    def __init__(self, log: RecoveryLog, folder: Path) -> None:
        self._log = log
        self._folder = folder
        self._playback: Playback | None = None
        self._worker = ThreadPoolExecutor(1, "newsreel-recovery")
        self._work: asyncio.Future[None] | None = None
        self._exits = contextlib.AsyncExitStack()
        self._skipped: GapError | None = None
        # Ranges whose loss an operator has accepted. They are passed over even if they turn up.
        self._written_off: dict[int, int] = {}

    async def __aenter__(self) -> Self:
        pin = self._log.pinned(lambda: self._playback.offset if self._playback else 0)
        await self._exits.enter_async_context(pin)
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._exits:
            await self._settle()
            self._worker.shutdown(wait=False)
            if self._playback is not None:
                self._playback.close()

    @property
    def playback(self) -> Playback:
        assert self._playback is not None
        return self._playback

    async def catch_up(self) -> None:
        """Play to the log's head."""
        await self._settle()
        head, base = await self._bounds()
        # From far behind, the state is less to read than its history.
        if self._playback is None or base - self._playback.offset > head - base:
            await self._restart(base)
        await self.play(head)

    async def play(self, end: int = LAST_OFFSET) -> None:
        """Play to `end`, where the state must be whole; by default for ever."""
        await self._settle()
        while (at := self.playback.offset) < end:
            if at in self._written_off and self.playback.is_between_appends:
                self.playback.skip_to(self._written_off[at])
                continue
            stop = min([end, *(begin for begin in self._written_off if begin > at)])
            try:
                async with contextlib.aclosing(self._read(at, stop)) as pieces:
                    async for data in pieces:
                        await self._feed(data)
            except GapError as gap:
                await self._pass(gap)
            except WrittenOffError as found:
                if found.begin in self._written_off:
                    raise self._damaged("what was written off begins within an append") from None
                self._written_off[found.begin] = found.end
                await self._restart((await self._bounds())[1])
        playback = self.playback
        if not playback.is_whole:
            if self._skipped is not None:
                raise self._gone(self._skipped)
            raise self._missing(0, playback.start, "its hint leads to no whole state")
        if not playback.is_between_appends:
            raise self._damaged("it ends within a transaction")
        if foreign := playback.foreign_files():
            raise self._damaged(
                f"it holds the file {foreign[0]!r}, which is not of its state store"
            )

    async def _bounds(self) -> tuple[int, int]:
        """The log's head, and the latest base that is known."""
        hint = await self._log.hint()
        head = await self._log.client.head(self._log.name)
        if hint is not None and head.offset < hint.end:
            raise self._missing(head.offset, hint.end, "the journal ends too early")
        return head.offset, max(base_of(head), hint.base if hint else 0)

    async def _read(self, offset: int, end: int) -> AsyncGenerator[bytes]:
        chunks = self._log.client.read(self._log.name, offset, end=end, follow=True)
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                yield chunk.data

    async def _feed(self, data: bytes) -> None:
        playback = self.playback
        try:
            await self._do(lambda: playback.feed(data), inline=len(data) < _INLINE_BYTES)
        except DamagedDataError as error:
            raise self._damaged(str(error)) from error

    async def _pass(self, gap: GapError) -> None:
        at = gap.begin = self.playback.offset
        head, base = await self._bounds()
        begin = await self._write_off_at(gap.end, head)
        if begin is not None and begin <= at and begin not in self._written_off:
            self._written_off[begin] = gap.end
            if begin < at:
                await self._restart(base)
        elif base >= gap.end:
            await self._restart(base)
        elif base or gap.end >= head or await self._log.hint():
            raise self._gone(gap)
        else:
            # Nothing says where the state begins, so the commits that follow have to.
            self._skipped = gap
            await self._restart(gap.end)

    async def _write_off_at(self, offset: int, head: int) -> int | None:
        """Where the loss begins, if the record at this offset accepts one."""
        with contextlib.suppress(GapError, DamagedDataError):
            pieces = self._read(offset, max(offset, min(head, offset + _WRITE_OFF_BYTES)))
            data = b"".join([piece async for piece in pieces])
            record = next(records.Parser(offset, self._log.name).feed(data), None)
            if isinstance(record, records.WriteOff):
                return record.begin
        return None

    async def _restart(self, start: int) -> None:
        def restart() -> None:
            if self._playback is not None:
                self._playback.close()
            self._playback = Playback(self._folder, self._log.name, start)

        await self._do(restart)

    async def _do(self, work: Callable[[], None], *, inline: bool = False) -> None:
        try:
            if inline:
                work()
            else:
                self._work = asyncio.wrap_future(self._worker.submit(work))
                await asyncio.shield(self._work)
        except (WrittenOffError, NewerFormatError):
            self._work = None
            self._forget()
            raise
        except OSError as error:
            self._forget()
            raise StateError(
                f"cannot keep the state from {self._log.name!r} in {self._folder}: {error}. "
                "Free space there, or choose another --dir."
            ) from error

    async def _settle(self) -> None:
        """Wait for what a cancelled call left on the worker."""
        if self._work is not None:
            await asyncio.wait([self._work])
            if self._work.exception() is not None:
                self._forget()
            self._work = None

    def _forget(self) -> None:
        if self._playback is not None:
            self._playback.close()
        self._playback = None

    def _gone(self, gap: GapError) -> RecoveryError:
        how = "pruned" if gap.reason == PRUNED else "lost"
        return self._missing(gap.begin, gap.end, f"they were {how}")

    def _missing(self, begin: int, end: int, why: str) -> RecoveryError:
        return RecoveryError(
            f"the shard's state needs the bytes from {begin} to {end} of its recovery log "
            f"{self._log.name!r}, but {why}. Put their files back in the store. If they are the "
            "log's tail after `reset-head`, `newsreel shards retry --accept-loss` goes on from the "
            f"last commit before them. Otherwise {REBUILD}.",
            journal=self._log.name,
            begin=begin,
            end=end,
        )

    def _damaged(self, why: str) -> RecoveryError:
        parser = self.playback.parser
        self._forget()
        return RecoveryError(
            f"the recovery log {self._log.name!r} cannot be read at offset {parser.offset}: {why}. "
            f"If something else has appended to that journal, {REBUILD}.",
            journal=self._log.name,
            begin=parser.offset,
            end=parser.end,
        )
