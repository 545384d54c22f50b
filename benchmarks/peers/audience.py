"""Live readers of one log, each with its own connection, in a process apart from the writer's."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable

import uvloop

from benchmarks.peers import logs
from benchmarks.peers.meter import Meter
from benchmarks.peers.rounds import new_process
from benchmarks.peers.work import Venue
from newsreel.testing import eventually

_TIMEOUT_SECONDS = 120


async def perform(
    kind: str, log: logs.Log, readers: int, count: int, write: Callable[[], Awaitable[None]]
) -> tuple[list[float], Meter]:
    """Once all readers are at the tail, `write` publishes records with `n` from 1 to `count`.

    Returns the monotonic times at which the last of the readers had each record.
    """
    folder = log.venue.folder

    async def reach(stage: str) -> None:
        await eventually(lambda: (folder / stage).exists() or arrivals.done(), _TIMEOUT_SECONDS)

    with new_process() as process, contextlib.ExitStack() as on_failure:
        on_failure.callback(os.kill, process.submit(os.getpid).result(), signal.SIGKILL)
        arrivals = asyncio.wrap_future(process.submit(_listen, kind, log.venue, readers, count))
        await log.publish({"n": 0})
        await log.flush()
        await reach("ready")
        with log.venue.meter() as meter:
            await write()
            await log.flush()
            await reach("done")
        on_failure.pop_all()
        (folder / "measured").touch()
        return await arrivals, meter


def _listen(kind: str, venue: Venue, readers: int, count: int) -> list[float]:
    arrivals, clock, absent = [0.0] * (count + 1), time.monotonic, readers

    async def read(log: logs.Log) -> None:
        expected = 0

        def take(record: logs.Record) -> None:
            nonlocal expected, absent
            if record["n"] != expected:
                raise AssertionError(f"record {record['n']} came in place of {expected}")
            arrivals[expected] = clock()
            if not expected and not (absent := absent - 1):
                (venue.folder / "ready").touch()
            expected += 1

        await log.follow(count + 1, take, alone=readers == 1)

    async def read_all() -> None:
        async with asyncio.timeout(_TIMEOUT_SECONDS), contextlib.AsyncExitStack() as stack:
            opening = (logs.opened(kind, venue, create=False) for _ in range(readers))
            await asyncio.gather(*[read(await stack.enter_async_context(one)) for one in opening])
            (venue.folder / "done").touch()
            # Closing them all is no part of the work, and the meter must find this process.
            await eventually((venue.folder / "measured").exists, _TIMEOUT_SECONDS)

    uvloop.run(read_all())
    return arrivals[1:]
