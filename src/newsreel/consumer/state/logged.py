"""What the embedded state stores share: files on a disposable disk, kept in a recovery log."""

import abc
import asyncio
import contextlib
import itertools
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, ClassVar

from newsreel.consumer.recovery.errors import StateError
from newsreel.consumer.recovery.player import Player
from newsreel.consumer.recovery.recorder import Recorder
from newsreel.consumer.recovery.records import MAX_WRITE_BYTES, Change, Remove, Write
from newsreel.consumer.state.base import ShardStore, StoreContext
from newsreel.consumer.state.hosting import HostedContext
from newsreel.consumer.state.waiting import Waiter
from newsreel.model.errors import InvalidInputError, NewerFormatError, NewsreelError

logger = logging.getLogger(__name__)

_STANDBY_PAUSE_SECONDS = 2.0
_STANDBY_CHECK_SECONDS = 30.0


class LoggedState(ShardStore):
    """A subclass opens the recovered `folder`, and says how each transaction changes its files."""

    kind: ClassVar[str]

    def __init__(self, context: StoreContext) -> None:
        if not isinstance(context, HostedContext):
            raise InvalidInputError(
                f"a {self.kind} store needs a recovery log. Attach it with the very context that "
                "your own store was given."
            )
        context.is_log_taken = True
        self.folder = context.folder / "files"
        self._context = context
        self._log = context.log
        self._waiter = Waiter()
        self._caught_up: Future[None] = Future()
        self._caught_up.set_running_or_notify_cancel()
        self._recorder: Recorder | None = None
        self._dropped: list[str] = []
        # The rest belongs to the loop.
        self._player: Player | None = None
        self._task: asyncio.Task[Any] | None = None
        self._exits = contextlib.AsyncExitStack()

    @abc.abstractmethod
    def open_files(self) -> None:
        """Set `db` from `folder`, which is empty for a new shard."""

    @abc.abstractmethod
    def changes(self) -> Iterable[Change]:
        """End the transaction, and say what it did to the files."""

    @abc.abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """The files, as the changes so far leave them."""

    @abc.abstractmethod
    def content(self, file: str, offset: int, size: int) -> bytes:
        """Part of one of them."""

    @abc.abstractmethod
    def close_files(self) -> None:
        """Free what `open_files` took, even if it failed or never ran."""

    def writes(self, file: str, begin: int, end: int) -> Iterator[Write]:
        for at in range(begin, end, MAX_WRITE_BYTES):
            yield Write(file, at, self.content(file, at, min(MAX_WRITE_BYTES, end - at)))

    def stand_by(self) -> Future[None]:
        def start() -> None:
            self._task = self._task or asyncio.create_task(self._follow())

        self._context.loop.call_soon_threadsafe(start)
        return self._caught_up

    def promote(self) -> bytes | None:
        checkpoint = self._waiter.run(self._take_over(), self._context.loop)
        if self._context.starts_empty:
            for file in sorted(self.folder.iterdir()):
                self._dropped.append(file.name)
                file.unlink()
        self.open_files()
        return checkpoint

    def commit(self, checkpoint: bytes, after: Future[Any]) -> Future[None]:
        assert self._recorder is not None
        self._waiter.check()
        dropped, self._dropped = self._dropped, []
        try:
            changes = itertools.chain(map(Remove, dropped), self.changes())
            return self._recorder.record(changes, self, checkpoint, after, self._context.folder)
        except OSError as error:
            raise StateError(
                f"cannot commit in {self._context.folder}: {error}. "
                "Free space there, or choose another --dir."
            ) from error

    def interrupt(self) -> None:
        self._waiter.interrupt()

    def close(self) -> None:
        self._waiter.interrupt()
        try:
            asyncio.run_coroutine_threadsafe(self._stop(), self._context.loop).result()
        finally:
            self.close_files()
            shutil.rmtree(self._context.folder, ignore_errors=True)

    async def _follow(self) -> None:
        while True:
            try:
                player = await self._playing()
                await player.catch_up()
                if not self._caught_up.done():
                    self._caught_up.set_result(None)
                # Catching up again lets a standby that falls behind skip ahead.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(player.play(), _STANDBY_CHECK_SECONDS)
            except Exception as error:
                if isinstance(error, StateError | NewerFormatError):
                    # Its copy is of no use, and its pin would keep the log from being pruned.
                    self._player = None
                    await self._exits.aclose()
                if not self._caught_up.done():
                    self._caught_up.set_exception(error)
                    return
                logger.warning(
                    "the standby of %s tries again: %s",
                    self._context.shard,
                    error,
                    exc_info=not isinstance(error, NewsreelError),
                )
                await asyncio.sleep(_STANDBY_PAUSE_SECONDS)

    async def _take_over(self) -> bytes | None:
        await self._end_task(asyncio.current_task())
        async with self._exits:
            player = await self._playing()
            self._recorder = await Recorder.take_over(self._log, player, self.kind)
        commit = player.playback.commit
        return commit.checkpoint if commit else None

    async def _playing(self) -> Player:
        if self._player is None:
            await self._log.create()
            self._player = await self._exits.enter_async_context(Player(self._log, self.folder))
        return self._player

    async def _stop(self) -> None:
        await self._end_task(None)
        await self._exits.aclose()
        if self._recorder is not None:
            self._recorder.close()

    async def _end_task(self, successor: asyncio.Task[Any] | None) -> None:
        task = self._task
        if task is not None and not task.done():
            if not task.cancelling():
                task.cancel()
            await asyncio.wait([task])
        self._task = successor
