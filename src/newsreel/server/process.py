"""What a server does to the process that it has to itself: limits, signals and its greeting."""

import asyncio
import contextlib
import json
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from newsreel.client.folder import Started
from newsreel.model.errors import UnavailableError
from newsreel.server.memory import limit_arenas

_WANTED_OPEN_FILES = 1 << 16


def run_server(serve: Coroutine[Any, Any, None], *, switch_seconds: float) -> None:
    """Another thread keeps the GIL from the loop for `switch_seconds`, instead of Python's 5 ms."""
    _allow_many_open_files()
    limit_arenas()
    sys.setswitchinterval(switch_seconds)
    uvloop.run(serve)


def stop_on_signal(stop: asyncio.Event) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)


def greet(started: Started) -> None:
    """Tell whoever started this process how that went. It reads one line, and may be dead."""
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), json.dumps(started._asdict()).encode() + b"\n")


def _allow_many_open_files() -> None:
    # Spools and connections each take a descriptor, and shells often start with only 256 or 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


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


T = TypeVar("T")

log = logging.getLogger(__name__)

START_PATIENCE_SECONDS = 300.0
_RETRY_SECONDS = 0.5


async def patiently(step: Callable[[], Awaitable[T]], stop: asyncio.Event) -> T:
    """Repeat `step` while it finds something unavailable, until `stop` or the end of patience."""
    deadline = time.monotonic() + START_PATIENCE_SECONDS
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
