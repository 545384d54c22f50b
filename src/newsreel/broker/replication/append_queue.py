"""A journal's appends that have reached its primary and have no offsets yet."""

import collections
from typing import Protocol

from newsreel.broker.context import Context
from newsreel.broker.server.staging import StagedAppend
from newsreel.model.errors import NewsreelError
from newsreel.model.registers import MAX_REGISTER_BYTES
from newsreel.wire import messages as wire

MAX_QUEUED_BYTES_PER_JOURNAL = 32 << 20
MAX_QUEUED_BYTES = 256 << 20
# What a request costs in a queue, a record or a frame, beyond its data and registers.
_REQUEST_BYTES = 128


class Requester(Protocol):
    def send(self, message: wire.Message) -> None: ...

    def fail(self, call_id: int, error: NewsreelError) -> None: ...


class AppendQueue(collections.deque[tuple[Requester, wire.Append, StagedAppend | None, int]]):
    """Each request with its cost in bytes. Change it only through the methods below.

    It is a deque, and does not wrap one, because each commit asks several times if it is empty.
    """

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self.bytes = 0

    def add(self, client: Requester, request: wire.Append, staged: StagedAppend | None) -> bool:
        """False if it is full. An empty one never is, however busy the other journals are."""
        if self.bytes > MAX_QUEUED_BYTES_PER_JOURNAL or (
            self and self._context.queued_bytes > MAX_QUEUED_BYTES
        ):
            return False
        cost = len(request.data) + len(request.parts) + _REQUEST_BYTES
        if request.verdict is not None:
            cost += len(request.verdict.misfit)
        if request.conditions is not None and request.conditions.changes_registers:
            cost += MAX_REGISTER_BYTES
        self.append((client, request, staged, cost))
        self.bytes += cost
        self._context.queued_bytes += cost
        return True

    def next_batch(self, most_bytes: int) -> tuple[int, int]:
        """How many of the first requests can share a record, and their cost."""
        count = cost = 0
        for _, _, staged, its_cost in self:
            if count and (staged is not None or cost + its_cost > most_bytes):
                break
            count += 1
            cost += its_cost
        return count, cost

    def take(self) -> tuple[Requester, wire.Append]:
        client, request, staged, cost = self.popleft()
        self.bytes -= cost
        self._context.queued_bytes -= cost
        if staged is not None:
            staged.close()
        return client, request

    def pass_on(self) -> tuple[Requester, wire.Append, StagedAppend | None]:
        """As `take`, but what was staged is the caller's to close."""
        client, request, staged, cost = self[0]
        self[0] = client, request, None, cost
        return *self.take(), staged

    def withdraw(self, client: Requester, call_id: int | None, *, keep_first: bool) -> None:
        kept = [self.popleft()] if keep_first else []
        for _ in range(len(self)):
            owner, request, _staged, _cost = self[0]
            if owner is client and call_id in (None, request.id):
                self.take()
            else:
                self.rotate(-1)
        self.extendleft(kept)

    def refuse(self, error: NewsreelError) -> None:
        while self:
            client, request = self.take()
            client.fail(request.id, error)
