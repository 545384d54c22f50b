"""The further brokers of one `serve`, which its first broker starts, restarts and stops.

Worker K has the folder DATA/workers/K, and the port K above the first. One that a smaller
`--workers` leaves out still runs, for as long as it takes to store what its folder holds.
"""

import asyncio
import contextlib
import dataclasses
import json
import logging
import pickle
import socket
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path

from newsreel.broker.spool.wal import may_hold_spools
from newsreel.client.folder import Started
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.membership import Member
from newsreel.model.errors import NewsreelError, StoreError, rebuild_error
from newsreel.server.config import BrokerConfig, Worker, shifted
from newsreel.server.logs import LogFormat, LogLevel, current_logging
from newsreel.server.workers.keyspace_pipe import lend_keyspace
from newsreel.store.backends.folder import sync_path

log = logging.getLogger(__name__)

_FOLDER = "workers"
# In a worker's folder, from a stop that stored everything until its next start.
_FINISHED = "finished"
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0
# Beyond its time to drain, for sealing its spools.
_EXIT_SECONDS = 10.0


@dataclasses.dataclass(frozen=True)
class WorkerSetup:
    """What a worker reads from its standard input, which then stays open while its parent lives."""

    config: BrokerConfig
    logging: tuple[LogLevel, LogFormat]


def worker_id(first: str, number: int) -> str:
    return f"{first}.{number}"


def worker_folders(data: Path) -> dict[int, Path]:
    return {int(one.name): one for one in (data / _FOLDER).glob("*") if one.name.isdecimal()}


def unfinished_workers(data: Path) -> set[int]:
    """Those whose folders may hold acknowledged bytes that the store lacks."""
    return {
        number
        for number, folder in worker_folders(data).items()
        if not (folder / _FINISHED).exists() and may_hold_spools(folder / "spool")
    }


@contextlib.asynccontextmanager
async def run_workers(
    config: BrokerConfig, first: Member, store: str, mirror: Mirror, stop: asyncio.Event
) -> AsyncIterator[None]:
    """Enters once all serve. They drain when `stop` is set, and leaving waits for their end."""
    numbers = sorted({*range(1, config.workers), *unfinished_workers(config.data)})
    children = [_Child(_config_of(n, config, first, store), n, mirror, stop) for n in numbers]
    tasks = [asyncio.create_task(child.supervise()) for child in children]
    try:
        for child, task in zip(children, tasks, strict=True):
            await asyncio.wait([child.served, task], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
        yield
    finally:
        stop.set()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if outcome is not None:
            raise outcome


def _config_of(number: int, config: BrokerConfig, first: Member, store: str) -> BrokerConfig:
    return dataclasses.replace(
        config,
        data=config.data.absolute() / _FOLDER / str(number),
        listen=shifted("--listen", config.listen, number),
        advertise=config.advertise and shifted("--advertise", config.advertise, number),
        id=worker_id(first.id, number),
        store=store,
        # A copy has none of the keys and certificates that this process has loaded.
        security=dataclasses.replace(config.security),
        workers=1,
        worker=Worker(first.disk, retiring=number >= config.workers),
    )


class _Child:
    def __init__(
        self, config: BrokerConfig, number: int, mirror: Mirror, stop: asyncio.Event
    ) -> None:
        assert config.worker is not None
        self.served: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._config, self._worker = config, config.worker
        self._number = number
        self._mirror = mirror
        self._stop = stop

    async def supervise(self) -> None:
        """Raises if it cannot make its first start, or at the stop cannot store everything."""
        pause = _FIRST_PAUSE_SECONDS
        while True:
            began, last = time.monotonic(), self._stop.is_set()
            try:
                status, refusal = await self._run(retiring=self._worker.retiring or last)
            except OSError as error:
                status, refusal = 1, NewsreelError(f"cannot run worker {self._number}: {error}.")
            interrupted = status < 0 and self._stop.is_set()
            if refusal is not None and not (self.served.done() or interrupted):
                raise refusal
            if status == 0 and (self._worker.retiring or self._stop.is_set()):
                return
            # One that died gets a last run, to store its spools. One that tried that does not.
            if last or (self._stop.is_set() and status > 0 and refusal is None):
                raise StoreError(
                    f"worker {self._number} stopped before it had stored all its journals; its log "
                    "says why. Keep the data folder: the next start on it finishes the work."
                )
            if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            why = refusal or f"worker {self._number} ended with status {status}."
            log.warning("Starting a worker again: %s", why)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _run(self, *, retiring: bool) -> tuple[int, NewsreelError | None]:
        """Its exit status, and the error that kept it from serving."""
        finished = self._config.data / _FINISHED
        if finished.exists():
            finished.unlink()
            sync_path(finished.parent)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # -P keeps the user's own modules from shadowing ours.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "newsreel.server.workers.worker"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
            worker = Worker(self._worker.disk, retiring, theirs.fileno())
            pipe = socket.socket(fileno=ours.detach())
        assert process.stdin is not None
        setup = WorkerSetup(dataclasses.replace(self._config, worker=worker), current_logging())
        process.stdin.write(pickle.dumps(setup))
        helpers = [
            asyncio.create_task(lend_keyspace(self._mirror, pipe)),
            asyncio.create_task(self._end_at_stop(process, retiring)),
        ]
        try:
            refusal = await self._await_greeting(process)
            status = await process.wait()
        finally:
            process.stdin.close()
            for task in helpers:
                task.cancel()
            await asyncio.wait(helpers)
        if status == 0:
            finished.touch()
        return status, refusal

    async def _await_greeting(self, process: asyncio.subprocess.Process) -> NewsreelError | None:
        assert process.stdout is not None
        line = await process.stdout.readline()
        started = Started(**json.loads(line)) if line else Started(message="it ended at once.")
        if not started.url:
            message = f"worker {self._number} did not start: {started.message}"
            return rebuild_error(started.error or NewsreelError.__name__, message, {})
        if not self.served.done():
            self.served.set_result(None)
        return None

    async def _end_at_stop(self, process: asyncio.subprocess.Process, retiring: bool) -> None:
        await self._stop.wait()
        with contextlib.suppress(ProcessLookupError):
            if not retiring:
                process.terminate()
            await asyncio.sleep(self._config.drain_seconds + _EXIT_SECONDS)
            process.kill()
