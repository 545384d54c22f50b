"""The primary's end of a recovery log: it appends transactions, stores hints and prunes."""

import asyncio
import logging
import secrets
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, Self

from newsreel.consumer.recovery import records
from newsreel.consumer.recovery.errors import FencedError, StateError
from newsreel.consumer.recovery.log import AUTHOR, BASE, Hint, RecoveryLog
from newsreel.consumer.recovery.player import Player
from newsreel.consumer.recovery.sweep import Files, Sweeper
from newsreel.model.errors import NewsreelError, RegisterMismatchError, WrongOffsetError

logger = logging.getLogger(__name__)

# A larger transaction waits for its turn in a file.
_MAX_MEMORY_BYTES = 8 << 20
_PRUNE_PAUSE_SECONDS = 0.5
_MAX_PRUNE_PAUSE_SECONDS = 30.0


class Recorder:
    """Each transaction is one append, so a log never holds half of one."""

    def __init__(
        self, log: RecoveryLog, kind: str, author: str, end: int, sweeper: Sweeper
    ) -> None:
        self._log = log
        self._kind = kind
        self._author = author
        self._end = end
        self._sweeper = sweeper
        self._loop = asyncio.get_running_loop()
        self._last: Future[None] | None = None
        self._hint: Hint | None = None
        self._flushed: Hint | None = None
        self._hint_changed = asyncio.Event()
        self._tidying = asyncio.create_task(self._tidy())

    @classmethod
    async def take_over(cls, log: RecoveryLog, player: Player, kind: str) -> Self:
        """Fence earlier primaries, and play all that they committed."""
        # A shard that cannot recover thus disturbs nobody, and adds nothing to its log.
        await player.catch_up()
        if hint := await log.hint():
            log.check_kind(hint.kind, kind)
        log.check_kind(player.playback.kind or kind, kind)
        author = secrets.token_hex(8)
        mark = records.encode(records.Fence(author))
        fence = await log.client.append(log.name, mark, set_registers={AUTHOR: author})
        await player.play(fence.end)
        log.check_kind(player.playback.kind or kind, kind)
        return cls(log, kind, author, fence.end, player.playback.sweeper)

    def record(
        self,
        changes: Iterable[records.Change],
        files: Files,
        checkpoint: bytes,
        after: Future[Any],
        scratch: Path,
    ) -> Future[None]:
        """Read a transaction now, on the caller's thread, and append it once `after` succeeds."""
        if len(checkpoint) > records.MAX_CHECKPOINT_BYTES:
            raise StateError(
                f"a checkpoint of {len(checkpoint)} bytes is over the limit of "
                f"{records.MAX_CHECKPOINT_BYTES}. Give the shard fewer sources."
            )
        if self._last is not None:
            self._last.result()
        begin = self._end
        spool = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES, dir=str(scratch))  # noqa: SIM115
        try:
            for change in changes:
                self._sweeper.note(change, begin)
                spool.write(records.encode(change))
            for copy in self._sweeper.step(files, begin, spool.tell(), len(checkpoint)):
                spool.write(records.encode(copy))
            spool.write(records.encode(records.Commit(self._kind, self._sweeper.base, checkpoint)))
            self._end += spool.tell()
            spool.seek(0)
        except BaseException:
            spool.close()
            raise
        append = self._append(spool, begin, Hint(self._kind, self._sweeper.base, self._end), after)
        self._last = asyncio.run_coroutine_threadsafe(append, self._loop)
        return self._last

    def close(self) -> None:
        """Give up the commit under way, which may still land, and stop pruning."""
        if self._last is not None:
            self._last.cancel()
        self._tidying.cancel()

    async def _append(self, spool: IO[bytes], begin: int, hint: Hint, after: Future[Any]) -> None:
        name = self._log.name
        is_news = self._hint is None or hint.base != self._hint.base
        with spool:
            if not after.done():
                await asyncio.shield(asyncio.wrap_future(after))
            after.result()
            try:
                # The offset fences too, against an append that leaves the registers alone.
                await self._log.client.append(
                    name,
                    spool,
                    offset=begin,
                    check_registers={AUTHOR: self._author},
                    set_registers={BASE: str(hint.base)} if is_news else None,
                )
            except (RegisterMismatchError, WrongOffsetError) as error:
                raise FencedError(
                    f"another process has taken over the recovery log {name!r}, so this one "
                    "commits nothing more."
                ) from error
        if is_news:
            self._hint = hint
            self._hint_changed.set()

    async def _tidy(self) -> None:
        """Commits never wait for this, so they go on while the keyspace is away."""
        while True:
            await self._hint_changed.wait()
            pause = _PRUNE_PAUSE_SECONDS
            while True:
                self._hint_changed.clear()
                assert self._hint is not None
                try:
                    if await self._prune(self._hint):
                        break
                except NewsreelError as error:
                    logger.warning("cannot prune the recovery log %s: %s", self._log.name, error)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _MAX_PRUNE_PAUSE_SECONDS)
                if self._hint_changed.is_set():
                    pause = _PRUNE_PAUSE_SECONDS
            await asyncio.sleep(_PRUNE_PAUSE_SECONDS)

    async def _prune(self, hint: Hint) -> bool:
        """Whether all that can go before the hint's base has gone."""
        client, name = self._log.client, self._log.name
        # Until the store has the new copy, the old one is all that outlasts the brokers' disks.
        if hint.base and hint is not self._flushed:
            await client.flush(name)
            self._flushed = hint
        await self._log.advance_hint(hint)
        if not hint.base:
            return True
        end = min(hint.base, await self._log.prunable())
        await client.prune(name, end=end)
        return end == hint.base
