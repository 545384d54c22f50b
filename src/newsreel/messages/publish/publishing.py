"""What the asyncio and the blocking publisher share. Only its coroutines wait."""

import asyncio
import contextvars
import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from newsreel import extras
from newsreel.client.journals import JournalClient
from newsreel.client.tables import matching
from newsreel.client.watcher import listings
from newsreel.formats import uuids
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import MAX_RECORD_BYTES, record_too_large
from newsreel.messages.options import PublishOptions
from newsreel.messages.publish.committing import coordinated_commit
from newsreel.messages.publish.outbox import Listing, Outbox, Piece, Refused
from newsreel.messages.publish.partitions import Partitions
from newsreel.messages.publish.rerouting import (
    Rerouter,
    Unpublished,
    lasting_key,
    not_published,
    without_due_acks,
)
from newsreel.messages.publish.transaction import (
    Ack,
    Transaction,
    rolled_back,
    too_large_to_repeat,
)
from newsreel.model.errors import (
    ClosedError,
    InvalidInputError,
    NotAllowedError,
    TableChangedError,
)
from newsreel.model.transactions import Idempotency
from newsreel.model.values import Journal

log = logging.getLogger(__name__)

_MAX_REPEATS = 16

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
        self._keyed: set[str] = set()
        self.outbox = Outbox(client, call_soon, self._reroute, self._keyed)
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
        self._unpublished: list[Unpublished] = []

    async def refresh(self) -> None:
        self._check_usable()
        self.adopt(await matching(self._client, self._selector))
        if self._watcher is None and not self._closed:
            self._watcher = asyncio.create_task(self._watch())

    def add(self, value: Any, key: Any, headers: Any = None) -> None:
        outbox = self.outbox
        if self._closed or outbox.error is not None:
            self._check_usable()
        partitions = self.partitions
        assert partitions is not None
        kept = None if key is None or partitions.rows_hold_keys else key
        known = partitions.by_key.get(key) if type(key) is str else None
        if known is None:
            known = partitions.choose(value, key)
            if key is not None and type(key) is not str and type(key) is not int:
                key = None if partitions.mapping == "random" else lasting_key(key)
        journal, framing = known
        if self._transaction is None and not _entered.get():
            frame = framing.encode(value)
            if kept is not None or headers is not None:
                frame = partitions.enclosers[journal].enclose(frame, kept, headers)
            if len(frame) > MAX_RECORD_BYTES:
                raise record_too_large(len(frame))
            with outbox.lock:
                outbox.add(partitions.listing, journal, frame, key)
            return
        with self._stamping:
            transaction = self._own_transaction()
            uuid = self._producer.next(uuids.CONTINUE_TXN) if transaction else None
            frame = framing.encode(value, uuid)
            if kept is not None or headers is not None:
                frame = partitions.enclosers[journal].enclose(frame, kept, headers)
            if len(frame) > MAX_RECORD_BYTES:
                raise record_too_large(len(frame))
            self.queue(partitions, ((journal, frame, key),), transaction)

    def add_batch(self, batch: Any, key: str | None) -> None:
        """Encodes all of it first, so that a row that does not fit leaves nothing published."""
        from newsreel.messages.publish.batches import encode_partitions

        self._check_usable()
        partitions = self.partitions
        assert partitions is not None
        with self._stamping:
            transaction = self._own_transaction()
            producer = self._producer if transaction else None
            pieces = list(encode_partitions(partitions, batch, key, producer))
            self.queue(partitions, pieces, transaction)

    def add_again(self, add: Callable[..., None], *what: Any) -> None:
        """After a RecordError and a `refresh`: it may fit the table as that is now."""
        try:
            add(*what)
        except RecordError as error:
            assert self.partitions is not None
            raise self.partitions.explained(error) from None

    def queue(
        self, partitions: Partitions, pieces: Iterable[Piece], transaction: Transaction | None
    ) -> None:
        """Frames that were encoded and dealt by `partitions`."""
        with self.outbox.lock:
            for journal, frames, key in pieces:
                if transaction:
                    transaction.add(partitions, journal, frames, key)
                self.outbox.add(partitions.listing, journal, frames, transaction or key)

    def begin(self) -> Transaction:
        self._check_usable()
        with self._stamping:
            if self._transaction is not None:
                raise InvalidInputError(
                    "this publisher is already in a transaction. End that one first, "
                    "or use a publisher for each."
                )
            self._transaction = Transaction(self._producer, self.buffer_bytes)
        _entered.set((*_entered.get(), self._transaction))
        return self._transaction

    async def commit(
        self, transaction: Transaction, idempotency: Idempotency | None = None
    ) -> Idempotency | None:
        """Wait until it shows. If a change of its table rolls it back, make it again.

        If another transaction had the key, this one is rolled back, and that one's is returned.
        """
        for _ in range(_MAX_REPEATS):
            first = await self._conclude(transaction, idempotency)
            if not transaction.is_outdated:
                return first
            transaction = await self._repeat(transaction)
        self.roll_back(transaction)
        raise rolled_back(min(transaction.journals), "it keeps changing. Run it again.")

    def roll_back(self, transaction: Transaction) -> None:
        """It leaves alone one that has ended, which its coordinator may yet commit."""
        _entered.set(tuple(other for other in _entered.get() if other is not transaction))
        with self._stamping, self.outbox.lock:
            if not transaction.has_ended:
                self._end(transaction, commit=False)
                self._queue_acks(transaction)

    async def _conclude(
        self, transaction: Transaction, idempotency: Idempotency | None
    ) -> Idempotency | None:
        try:
            settled = 0
            while True:
                self._check_usable()
                with self._stamping, self.outbox.lock:
                    if transaction.has_ended:
                        raise ClosedError("the transaction has been rolled back.")
                    # No journal may show it while another could still fail to take its rows.
                    if settled == transaction.size or (
                        transaction.is_one_stream and not idempotency
                    ):
                        deciding = self._hand_over(transaction, idempotency)
                        break
                    settled = transaction.size
                await self.outbox.settle()
        finally:
            self.roll_back(transaction)
        if deciding is None:
            await self.flush()
            return None
        # It goes on if this is cancelled, and later records wait for its outcome.
        outcome = await asyncio.shield(deciding)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _hand_over(
        self, transaction: Transaction, idempotency: Idempotency | None
    ) -> asyncio.Task[Idempotency | Exception | None] | None:
        """A transaction in one journal needs no coordinator, unless it has a key."""
        self._end(transaction, commit=True)
        if not transaction.commits or len(transaction.journals) < (1 if idempotency else 2):
            self._queue_acks(transaction)
            return None
        deciding = asyncio.create_task(self._decide(transaction, idempotency))
        self.outbox.wait_behind(deciding)
        return deciding

    async def _decide(
        self, transaction: Transaction, idempotency: Idempotency | None
    ) -> Idempotency | Exception | None:
        """It returns its error, since nobody may be waiting any more."""
        try:
            return await coordinated_commit(self._client, transaction, idempotency, self.outbox)
        except Exception as error:
            return error

    def _end(self, transaction: Transaction, commit: bool) -> None:
        if transaction is self._transaction:
            self._transaction = None
        transaction.end(commit)

    def _queue_acks(self, transaction: Transaction) -> None:
        for journal, ack in transaction.acknowledgements().items():
            self.outbox.add(transaction.journals[journal].listing, journal, ack, Ack(transaction))

    async def _repeat(self, outdated: Transaction) -> Transaction:
        if outdated.kept is None:
            raise too_large_to_repeat(min(outdated.journals))
        await self.refresh()
        partitions = self.partitions
        assert partitions is not None
        # A producer of its own, since another thread may have begun the next transaction.
        transaction = Transaction(uuids.Producer(), sys.maxsize)
        uuid = functools.partial(transaction.producer.next, uuids.CONTINUE_TXN)
        rerouter, pieces = Rerouter(partitions), list[Piece]()
        kept = (islice(outdated.kept, first, None, 3) for first in range(3))
        for journal, frames, key in zip(*kept, strict=True):
            pieces += [piece async for piece in rerouter.deal(journal, frames, key, uuid)]
            for journal, record, reason in rerouter.unpublished:
                raise rolled_back(journal, f"{reason} That stops the record {record!r:.200}.")
        try:
            self.queue(partitions, pieces, transaction)
        except BaseException:
            self.roll_back(transaction)
            raise
        return transaction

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
        if any(one.is_rolled_back and one.producer is self._producer for one in entered):
            raise ClosedError("the transaction that this task was started in has been rolled back.")
        return None

    def _check_usable(self) -> None:
        if self.outbox.error is not None:
            raise self.outbox.error
        if self._closed:
            raise ClosedError("the publisher was closed. Make a new one to go on.")

    def adopt(self, journals: list[Journal]) -> Partitions:
        """Go by this listing. Unlike `refresh`, it begins no watch for later ones."""
        known = self.partitions
        if known is None or not known.is_of(journals):
            partitions = Partitions(journals, self._mapping, self._keyed)
            for name, record in partitions.tables.items():
                if known and known.tables.get(name, record).id != record.id:
                    raise TableChangedError(
                        f"table {name!r} was deleted and made again, so it is another table than "
                        "this publisher's. Make a new publisher to write to it.",
                        journal=record.partitions[0],
                    )
            known = self.partitions = partitions
        return known

    async def _reroute(self, refused: Refused) -> tuple[Listing, list[Piece]]:
        refused = await without_due_acks(self._client, refused)
        journals = await refused.newer(functools.partial(self._client.journals, self._selector))
        try:
            partitions = self.adopt(journals)
        except TableChangedError:
            partitions = Partitions(journals, self._mapping, self._keyed)
        rerouter = Rerouter(partitions)
        pieces = await rerouter.reroute(refused)
        if rerouter.unpublished and (self._unpublished or self.outbox.error is None):
            self._unpublished += rerouter.unpublished
            self.outbox.error = not_published(self._unpublished)
        return partitions.listing, pieces

    async def _watch(self) -> None:
        async for journals in listings(self._client, self._selector, self._refresh_seconds):
            try:
                # With none left the old ones stay, and the next append says what became of them.
                if journals:
                    self.adopt(journals)
            except (InvalidInputError, NotAllowedError, TableChangedError) as error:
                log.warning("Publishing to %r as before: %s", self._selector, error)


def rows_of(batch: Any) -> Any:
    extras.ARROW.require()
    from newsreel.messages.publish.batches import as_rows

    return as_rows(batch)
