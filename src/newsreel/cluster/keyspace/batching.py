"""Joins the writes of one moment into few transactions, since each costs etcd a sync."""

import asyncio
import collections

from newsreel.cluster.keyspace.base import (
    MAX_TRANSACTION_BYTES,
    MAX_TRANSACTION_OPERATIONS,
    Keyspace,
    Put,
)
from newsreel.model.errors import UnavailableError

_Request = tuple[Put, int, asyncio.Future[int | None]]


class BatchedWrites:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self._queue: collections.deque[_Request] = collections.deque()
        self._task: asyncio.Task[None] | None = None

    def put(self, put: Put, revision: int) -> asyncio.Future[int | None]:
        """As `Keyspace.transact`, but None may also mean that another key had changed."""
        outcome: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        self._queue.append((put, revision, outcome))
        if self._task is None:
            self._task = asyncio.create_task(self._run())
        return outcome

    async def _run(self) -> None:
        try:
            while batch := self._take():
                await self._write(batch)
        finally:
            self._task = None

    def _take(self) -> list[_Request]:
        queue, size = self._queue, 0
        batch: dict[str, _Request] = {}
        while queue and len(batch) < MAX_TRANSACTION_OPERATIONS:
            put, _, outcome = queue[0]
            size += 2 * len(put.key.encode()) + len(put.value)
            if batch and (put.key in batch or size > MAX_TRANSACTION_BYTES):
                break
            request = queue.popleft()
            if not outcome.done():
                batch[put.key] = request
        return list(batch.values())

    async def _write(self, batch: list[_Request]) -> None:
        expect = {put.key: revision for put, revision, _ in batch}
        try:
            revision = await self._keyspace.transact(expect, [put for put, _, _ in batch])
        except Exception as error:
            # Those that wait behind would each take as long to fail.
            if isinstance(error, UnavailableError):
                batch += self._queue
                self._queue.clear()
            for *_, outcome in batch:
                if not outcome.done():
                    outcome.set_exception(error)
        else:
            for *_, outcome in batch:
                if not outcome.done():
                    outcome.set_result(revision)
