"""The coordinator of transactions: it logs each decision, then sends the ACKs until all land."""

import asyncio
import collections
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeVar

from newsreel.broker.coordination.coordinators import Kind
from newsreel.broker.coordination.term import Term
from newsreel.broker.coordination.transactions import Decided, Entry, Finished, Key, Transactions
from newsreel.broker.scheduling import Signal
from newsreel.client.acks import append_ack, cut_behind
from newsreel.formats.errors import RecordError
from newsreel.model.coordination import LONE_TRANSACTIONS, TRANSACTIONS
from newsreel.model.errors import (
    ConflictError,
    InvalidInputError,
    JournalNotFoundError,
    NewsreelError,
    UnavailableError,
)
from newsreel.model.fragment import Codec
from newsreel.model.transactions import Committed, Part
from newsreel.store.codecs import decompress
from newsreel.wire.errors import UnfinishedError

T = TypeVar("T")

log = logging.getLogger(__name__)

# Readers forget an open transaction after this long.
GIVE_UP_SECONDS = 30 * 86400.0
# Less than any client's patience, so that it learns that its transaction is committed.
_ANSWER_SECONDS = 1.0
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0


@dataclass
class _Delivery:
    # Each journal that has yet to take its ACK, with why its last try failed.
    waiting: dict[str, str]
    outcome: Committed | None = None
    ended: Signal = field(default_factory=Signal)


class Committer:
    def __init__(self, term: Term[Transactions]) -> None:
        self._term = term
        self._deliveries: dict[bytes, _Delivery] = {}
        # By journal, how many ACKs are being tried again, and the last reason.
        self._overdue: collections.Counter[str] = collections.Counter()
        self._reasons: dict[str, str] = {}
        for decided in term.machine.unfinished.values():
            self._start(decided)

    def tick(self) -> None:
        pass

    @property
    def decision_times(self) -> list[float]:
        """Of the transactions that are not finished."""
        return [one.at for one in self._term.machine.unfinished.values()]

    def is_under_way(self, id: bytes) -> bool:
        return id in self._deliveries

    async def commit(self, proposed: Decided) -> Committed | Key:
        """Its outcome, or the key of the transaction that came first."""
        term = self._term
        if (rival := term.machine.rival_of(proposed)) is not None:
            await self._wait_for(rival)
            return rival
        if (delivery := self._deliveries.get(proposed.id)) is None:
            self._check_room(proposed)
            term.record(proposed)
            delivery = self._start(proposed)
        return await self._outcome_of(delivery)

    async def recall(self, name: bytes) -> Key | None:
        if (key := self._term.machine.holder_of(name, self._term.env.time())) is not None:
            await self._wait_for(key)
        return key

    async def _wait_for(self, key: Key) -> None:
        """Whoever is given its answer may expect to find its rows."""
        if (delivery := self._deliveries.get(key.transaction)) is not None:
            try:
                await self._outcome_of(delivery)
            except UnfinishedError as error:
                raise UnavailableError(f"an earlier request has this key, and {error}") from None

    def _check_room(self, proposed: Decided) -> None:
        """A journal that takes no ACKs must not use up the room of all the others."""
        for part in proposed.parts if self._overdue else ():
            if part.journal in self._overdue:
                raise UnavailableError(
                    f"{part.journal!r} has yet to take the ACK of an earlier transaction: "
                    f"{self._reasons[part.journal]}"
                )
        if self._term.machine.is_full:
            raise UnavailableError("too many transactions are waiting for their journals.")

    async def _outcome_of(self, delivery: _Delivery) -> Committed:
        await delivery.ended.wait(_ANSWER_SECONDS)
        if delivery.outcome is None:
            await self._term.commit()
        if delivery.outcome is not None:
            return delivery.outcome
        journal, reason = max(delivery.waiting.items(), key=lambda one: one[1], default=("", ""))
        raise UnfinishedError(
            f"{repr(journal) if journal else 'its table'} is not ready for its ACK yet. {reason}",
            journal=journal,
        )

    def _start(self, decided: Decided) -> _Delivery:
        delivery = _Delivery(dict.fromkeys((part.journal for part in decided.parts), ""))
        self._deliveries[decided.id] = delivery
        self._term.spawn(self._deliver(decided, delivery))
        return delivery

    async def _deliver(self, decided: Decided, delivery: _Delivery) -> None:
        ends: dict[str, int] = {}
        late: list[Part] = []

        async def send(part: Part, ack: bytes) -> None:
            name = part.journal
            landed = await self._insist(decided, delivery, name, lambda: self._append(part, ack))
            del delivery.waiting[name]
            if landed is not None:
                ends[name] = landed[0]
                late.extend([part] * landed[1])

        try:
            await self._term.commit()
            await asyncio.gather(*map(send, decided.parts, _acks_of(decided)))
            uncut = await self._cut(decided, delivery, late, ends) if late else ()
            # If this is lost, a successor only sends repeats.
            self._term.record(Finished(decided.id))
            delivery.outcome = Committed(ends, uncut)
            del self._deliveries[decided.id]
        finally:
            delivery.ended.fire()

    async def _append(self, part: Part, ack: bytes) -> tuple[int, bool] | None:
        term, name = self._term, part.journal
        # A deleted journal keeps its record. To look afterwards would race with a restore.
        is_known = bool(term.context.record(name).number)
        try:
            landed = await append_ack(term.client, name, ack, part.partitioning, part.guard)
        except RecordError as error:
            # These bytes are no ACK. Any other refusal is one that an operator can lift.
            log.error("Giving up on a transaction's part in %r: %s", name, error)
            return None
        if landed is None and not is_known:
            raise UnavailableError("it has not been restored. Run `newsreel journals restore`.")
        return landed

    async def _cut(
        self, decided: Decided, delivery: _Delivery, late: list[Part], ends: dict[str, int]
    ) -> tuple[str, ...]:
        """Returns the journals that it leaves to its caller, who then learns what is in the way."""
        dealt = {part.journal: part.partitioning for part in late if part.partitioning}
        allowed = {name: ends[name] for name in dealt if name not in decided.uncuttable}

        async def cut() -> bool:
            try:
                await cut_behind(self._term.client, allowed, dealt)
            except (InvalidInputError, ConflictError, JournalNotFoundError) as error:
                log.error("Giving up on a cut after a transaction in %r: %s", min(allowed), error)
                return False
            return True

        if allowed and not await self._insist(decided, delivery, min(allowed), cut):
            return tuple(dealt)
        return tuple(name for name in dealt if name not in allowed)

    async def _insist(
        self, decided: Decided, delivery: _Delivery, journal: str, work: Callable[[], Awaitable[T]]
    ) -> T | None:
        """None if it gives up."""
        term, pause, is_overdue = self._term, _FIRST_PAUSE_SECONDS, False
        try:
            while True:
                try:
                    return await work()
                except NewsreelError as error:
                    term.check()
                    if term.env.time() - decided.at > GIVE_UP_SECONDS:
                        log.error("Giving up on a transaction's part in %r: %s", journal, error)
                        return None
                    term.context.warn(f"finish a transaction in {journal!r}", error)
                    self._reasons[journal] = str(error)
                    if journal in delivery.waiting:
                        delivery.waiting[journal] = str(error)
                self._overdue[journal] += not is_overdue
                is_overdue = True
                await asyncio.sleep(pause * term.env.random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        finally:
            if is_overdue:
                self._overdue[journal] -= 1
                if not self._overdue[journal]:
                    del self._overdue[journal], self._reasons[journal]


def _acks_of(decided: Decided) -> list[bytes]:
    acks = decided.acks
    if decided.codec != Codec.NONE:
        acks = b"".join(decompress(decided.codec, [acks]))
    ends = accumulate(part.size for part in decided.parts)
    return [acks[end - part.size : end] for part, end in zip(decided.parts, ends, strict=True)]


COMMITTER = Kind(TRANSACTIONS, Entry, Transactions, Committer)
LONE_COMMITTER = Kind(LONE_TRANSACTIONS, Entry, Transactions, Committer)
