"""How a server's work runs: steps of its start are retried, and a task that fails ends it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from newsreel.model.errors import UnavailableError

T = TypeVar("T")

log = logging.getLogger(__name__)

START_TIMEOUT_SECONDS = 300.0
_RETRY_SECONDS = 0.5


async def retry_while_unavailable(step: Callable[[], Awaitable[T]], stop: asyncio.Event) -> T:
    """Repeat `step` while it finds something unavailable, until `stop` or a timeout."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    said = ""
    while True:
        try:
            return await step()
        except UnavailableError as error:
            # This loads aiohttp, which a start without etcd should not wait for.
            from newsreel.cluster.keyspace.etcd.errors import EtcdRefusedError

            wrong_login = isinstance(error, EtcdRefusedError)
            if wrong_login or stop.is_set() or time.monotonic() > deadline:
                raise
            if str(error) != said:
                log.warning("Waiting up to %.0f s to start: %s", deadline - time.monotonic(), error)
            said = str(error)
        await asyncio.sleep(_RETRY_SECONDS)


class Tasks:
    def __init__(self, stack: contextlib.AsyncExitStack) -> None:
        self._stack = stack
        self._failed: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """The task is cancelled when the stack unwinds to this point."""
        task = asyncio.create_task(work)
        task.add_done_callback(self._finished)
        self._stack.push_async_callback(_end, task)
        return task

    async def run_until(self, stop: asyncio.Event) -> None:
        """Wait for `stop`, or raise the error of the first task that fails."""
        stopped = self.start(stop.wait())
        await asyncio.wait([stopped, self._failed], return_when=asyncio.FIRST_COMPLETED)
        if self._failed.done():
            raise self._failed.result()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if error is not None and not self._failed.done():
            self._failed.set_result(error)


async def _end(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])
