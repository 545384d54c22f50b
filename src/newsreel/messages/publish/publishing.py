"""What the asyncio and the blocking publisher share. Only its coroutines wait."""

import asyncio
import contextvars
import dataclasses
import logging
import threading
from collections.abc import Callable
from typing import Any

from newsreel import extras
from newsreel.client.journals import JournalClient
from newsreel.client.tables import matching
from newsreel.client.watcher import listings
from newsreel.formats import uuids
from newsreel.formats.framing import MAX_RECORD_BYTES, Framing, record_too_large
from newsreel.messages.options import PublishOptions
from newsreel.messages.publish.outbox import Outbox
from newsreel.messages.publish.partitions import Partitions
from newsreel.model.errors import ClosedError, InvalidInputError, NotAllowedError
from newsreel.model.spec import Flags
from newsreel.model.values import Journal

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Transaction:
    """An ACK at `rollback_clock`, which is below all its messages' clocks, discards them."""

    rollback_clock: int
    journals: dict[str, Framing] = dataclasses.field(default_factory=dict)
    rolled_back_by: uuids.Producer | None = None


# The transactions that the running thread or task is inside.
_entered: contextvars.ContextVar[tuple[Transaction, ...]] = contextvars.ContextVar(
    "newsreel_transactions", default=()
)


class Publishing:
    def __init__(
        self,
        client: JournalClient,
        call_soon: Callable[[Callable[[], object]], object],
        selector: str,
        options: PublishOptions,
    ) -> None:
        self.outbox = Outbox(client, call_soon)
        self.buffer_bytes = options.buffer_bytes
        self.partitions: Partitions | None = None
        self._client = client
        self._selector = selector
        self._mapping = options.mapping
        self._refresh_seconds = options.refresh_seconds
        self._watcher: asyncio.Task[None] | None = None
        self._producer = uuids.Producer()
        self._transaction: Transaction | None = None
        # Held from taking a clock to queueing its frame: readers drop one that is out of order.
        self._stamping = threading.Lock()
        self._closed = False

    async def refresh(self) -> bool:
        """List the journals again, and say whether any has changed."""
        self._check_usable()
        changed = self._adopt(await matching(self._client, self._selector))
        if self._watcher is None and not self._closed:
            self._watcher = asyncio.create_task(self._watch())
        return changed

    def add(self, value: Any, key: Any) -> None:
        outbox = self.outbox
        if self._closed or outbox.error is not None:
            self._check_usable()
        partitions = self.partitions
        assert partitions is not None
        known = partitions.by_key.get(key) if type(key) is str else None
        journal, framing = known or partitions.choose(value, key)
        if self._transaction is None and not _entered.get():
            frame = framing.encode(value)
            if len(frame) > MAX_RECORD_BYTES:
                raise record_too_large(len(frame))
            with outbox.lock:
                outbox.add(journal, frame)
            return
        with self._stamping:
            transaction = self._own_transaction()
            uuid = self._producer.next(uuids.CONTINUE_TXN) if transaction else None
            self._queue([(journal, framing, _checked(framing.encode(value, uuid)))], transaction)

    def add_batch(self, batch: Any, key: str | None) -> None:
        """Encodes all of it first, so that a row that does not fit leaves nothing published."""
        extras.ARROW.require()
        from newsreel.messages.publish.batches import encode_partitions

        self._check_usable()
        assert self.partitions is not None
        with self._stamping:
            transaction = self._own_transaction()
            producer = self._producer if transaction else None
            self._queue(list(encode_partitions(self.partitions, batch, key, producer)), transaction)

    def _queue(
        self, pieces: list[tuple[str, Framing, bytes]], transaction: Transaction | None
    ) -> None:
        with self.outbox.lock:
            for journal, framing, frames in pieces:
                if transaction:
                    transaction.journals[journal] = framing
                self.outbox.add(journal, frames)

    def begin(self) -> None:
        self._check_usable()
        with self._stamping:
            if self._transaction is not None:
                raise InvalidInputError(
                    "this publisher is already in a transaction. End that one first, "
                    "or use a publisher for each."
                )
            self._transaction = Transaction(self._producer.reserve(1))
        _entered.set((*_entered.get(), self._transaction))

    async def prepare(self) -> None:
        """No journal may show the transaction while another could still fail to take its part."""
        assert self._transaction is not None
        if len(self._transaction.journals) > 1:
            await self.outbox.settle()
        self._check_usable()

    def end(self, commit: bool) -> None:
        transaction = self._transaction
        assert transaction is not None
        _entered.set(tuple(other for other in _entered.get() if other is not transaction))
        with self._stamping, self.outbox.lock:
            self._transaction = None
            transaction.rolled_back_by = None if commit else self._producer
            clock = self._producer.reserve(1) if commit else transaction.rollback_clock
            uuid = uuids.build(self._producer.id, clock, uuids.ACK_TXN)
            for journal, framing in transaction.journals.items():
                self.outbox.add(journal, framing.acknowledgement(uuid))

    async def flush(self) -> None:
        await self.outbox.settle()
        if self.outbox.error is not None:
            raise self.outbox.error

    async def close(self) -> None:
        self._closed = True
        if self._watcher is not None:
            self._watcher.cancel()
        await self.flush()

    def _own_transaction(self) -> Transaction | None:
        entered = _entered.get()
        if self._transaction in entered:
            return self._transaction
        if self._transaction is not None:
            # Joining it would let that one's rollback discard this record unnoticed.
            raise InvalidInputError(
                "another thread or task has a transaction open on this publisher. "
                "Use a publisher for each."
            )
        if any(one.rolled_back_by is self._producer for one in entered):
            raise ClosedError("the transaction that this task was started in has been rolled back.")
        return None

    def _check_usable(self) -> None:
        if self.outbox.error is not None:
            raise self.outbox.error
        if self._closed:
            raise ClosedError("the publisher was closed. Make a new one to go on.")

    def _adopt(self, journals: list[Journal]) -> bool:
        specs = [journal.spec for journal in journals if journal.spec.flags != Flags.O_RDONLY]
        if self.partitions is not None and specs == self.partitions.specs:
            return False
        self.partitions = Partitions(journals, self._mapping)
        return True

    async def _watch(self) -> None:
        async for journals in listings(self._client, self._selector, self._refresh_seconds):
            try:
                # With none left the old ones stay, and the next append says what became of them.
                if journals:
                    self._adopt(journals)
            except (InvalidInputError, NotAllowedError) as error:
                log.warning("Publishing to %r as before: %s", self._selector, error)


def _checked(frame: bytes) -> bytes:
    if len(frame) > MAX_RECORD_BYTES:
        raise record_too_large(len(frame))
    return frame
