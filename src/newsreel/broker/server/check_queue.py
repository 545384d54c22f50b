"""Appends to a table's partition that wait at its primary until they have been checked."""

import asyncio
from collections.abc import Callable
from typing import TypeAlias

from newsreel.broker.context import Context
from newsreel.broker.replication.append_queue import (
    MAX_QUEUED_BYTES,
    MAX_QUEUED_BYTES_PER_JOURNAL,
    AppendQueue,
    Requester,
)
from newsreel.broker.scheduling import unexpected
from newsreel.broker.server.staging import StagedAppend
from newsreel.formats.checking import bytes_reader
from newsreel.model.errors import InvalidInputError, NewsreelError
from newsreel.model.table import TableRecord
from newsreel.wire import messages as wire

# Its last argument says that the append has been here.
Submit: TypeAlias = Callable[[Requester, wire.Append, StagedAppend | None, bool], None]


class CheckQueue:
    """Each writer has a lane, so its appends keep their order and wait for no other writer's.

    One that does not fit goes on too, with its verdict: it may repeat an append that has landed,
    and a refusal must be recorded.
    """

    def __init__(self, context: Context, journal: str, submit: Submit) -> None:
        self.lanes: dict[int, AppendQueue] = {}
        self._context = context
        self._journal = journal
        self._submit = submit
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._bytes = 0

    def must_see(self, table: TableRecord | None, request: wire.Append) -> bool:
        return request.writer in self.lanes or (table is not None and _is_due(table, request))

    def add(self, client: Requester, request: wire.Append, staged: StagedAppend | None) -> bool:
        """False if it is full. All lanes together have the limits of one queue."""
        if self._bytes > MAX_QUEUED_BYTES_PER_JOURNAL or (
            self.lanes and self._context.queued_bytes > MAX_QUEUED_BYTES
        ):
            return False
        if (lane := self.lanes.get(request.writer)) is None:
            lane = self.lanes[request.writer] = AppendQueue(self._context)
            self._tasks[request.writer] = asyncio.create_task(self._run(request.writer, lane))
        before = lane.bytes
        is_added = lane.add(client, request, staged)
        self._bytes += lane.bytes - before
        return is_added

    def withdraw(self, client: Requester, call_id: int | None) -> None:
        for writer, lane in list(self.lanes.items()):
            first, before = lane[0], lane.bytes
            lane.withdraw(client, call_id, keep_first=False)
            self._bytes += lane.bytes - before
            if not lane or lane[0] is not first:
                self._tasks.pop(writer).cancel()
                if lane:
                    self._tasks[writer] = asyncio.create_task(self._run(writer, lane))
                else:
                    del self.lanes[writer]

    def refuse(self, error: NewsreelError) -> None:
        while self.lanes:
            writer, lane = self.lanes.popitem()
            self._tasks.pop(writer).cancel()
            self._bytes -= lane.bytes
            lane.refuse(error)

    async def _run(self, writer: int, lane: AppendQueue) -> None:
        while lane:
            failure = None
            try:
                await self._check(*lane[0][1:3])
            except OSError as error:
                failure = self._context.disk_health.failed(error)
            except Exception as error:
                failure = error if isinstance(error, NewsreelError) else unexpected(error)
            self._bytes -= lane[0][3]
            if failure is None:
                self._submit(*lane.pass_on(), True)
            else:
                client, request = lane.take()
                client.fail(request.id, failure)
        del self.lanes[writer], self._tasks[writer]

    async def _check(self, request: wire.Append, staged: StagedAppend | None) -> None:
        context = self._context
        read = bytes_reader(request.data) if staged is None else staged.read
        size = len(request.data) if staged is None else staged.size
        while (table := context.tables.checked_by(self._journal)) and _is_due(table, request):
            sizes = wire.unpack_sizes(request.parts[: 4 * len(request.data)]) or (size,)
            if sum(sizes) != size:
                raise InvalidInputError("the sizes of an append's parts do not add up.")
            request.verdict = await context.checker.verdict_on(table, self._journal, read, sizes)
            if request.verdict.misfit:
                # Its writer may have added a column a moment ago, through another broker.
                await context.catch_up_if_possible()


def _is_due(table: TableRecord, request: wire.Append) -> bool:
    if not request.is_raw or (verdict := request.verdict) is None:
        return request.is_raw
    is_older = verdict.table[1] < table.version
    return not table.accepts(verdict.table) or (is_older and bool(verdict.misfit))
