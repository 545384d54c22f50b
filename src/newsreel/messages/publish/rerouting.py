"""What a publisher does with frames that were refused because their table has changed."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from itertools import repeat
from typing import Any, NamedTuple

from newsreel.client.acks import append_late_acks, cut_behind
from newsreel.client.journals import JournalClient
from newsreel.formats.errors import RecordError
from newsreel.formats.keys.mapping import key_bytes
from newsreel.formats.keys.table_key import TableKey
from newsreel.messages.publish.outbox import Piece, Refused
from newsreel.messages.publish.partitions import Partitions, Rule, rule_of
from newsreel.messages.publish.reencoding import Reencoder, checked
from newsreel.messages.publish.transaction import Ack, Transaction, never_committed
from newsreel.model.errors import InvalidInputError, NotAllowedError, TableChangedError
from newsreel.model.transactions import Partitioning
from newsreel.model.values import Journal

_ROWS_PER_TURN = 1000
_BYTES_PER_ROW = 64
_SHOWN_RECORDS = 3
_MAY_CHANGE = (list, tuple, bytearray, memoryview)
_UNFIT = (InvalidInputError, NotAllowedError)


class Keys(NamedTuple):
    """The note of a batch's frames, if their rows do not hold the keys that dealt them."""

    each: Callable[[], Iterable[Any]]


class Unpublished(NamedTuple):
    journal: str
    record: Any
    reason: str


def lasting_key(key: Any) -> Any:
    """One that hashes alike, whatever its caller does with it later."""
    return key_bytes(key) if isinstance(key, _MAY_CHANGE) else key


class Rerouter:
    """It routes refused frames by `partitions`, and lists in `unpublished` what no longer fits."""

    def __init__(self, partitions: Partitions) -> None:
        self.unpublished: list[Unpublished] = []
        self._partitions = partitions
        self._homes = {one.table.id: one for one in partitions.listing.values() if one.table}
        self._reencoders: dict[Any, tuple[Reencoder, Rule | None]] = {}
        self._rows = 0

    async def reroute(self, refused: Refused) -> list[Piece]:
        new, pieces = self._partitions, list[Piece]()
        for journal, frames, note in refused.pieces:
            old = refused.listing[journal]
            if isinstance(note, Ack):
                if self._is_still_there(old):
                    ack = note.transaction.acknowledgement(new.framings[journal])
                    pieces.append((journal, ack, note))
            elif not isinstance(note, Transaction):
                pieces += [piece async for piece in self.deal(old, frames, note)]
            elif note.commits and (reencoded := self._in_place(old, frames, note)):
                pieces.append((journal, reencoded, note))
                await self._take_turns(len(frames) // _BYTES_PER_ROW + 1)
            else:
                note.is_outdated = True
        return pieces

    async def deal(
        self, old: Journal, frames: bytes, note: Any, uuid: Callable[[], bytes] | None = None
    ) -> AsyncIterator[Piece]:
        """Each row's frame with its journal and key. With `uuid`, each gets a new one."""
        reencoder = self._reencoder(old)[0]
        keys = note.each() if isinstance(note, Keys) else repeat(note)
        for frame, key in zip(reencoder.split(frames), keys, strict=False):
            await self._take_turns(1)
            try:
                yield self._dealt(old, frame, key, uuid and uuid())
            except _UNFIT as error:
                self.unpublished.append(
                    Unpublished(old.name, reencoder.published(frame), str(error))
                )

    def _dealt(self, old: Journal, frame: bytes, key: Any, uuid: bytes | None) -> Piece:
        new, (reencoder, old_rule) = self._partitions, self._reencoder(old)
        if old.table and old.table.id not in self._homes:
            raise RecordError(f"the table {old.table.name!r} was deleted, or made again.")
        row, _, envelope = reencoder.row(frame)
        if new.rule is not None and new.rule.kind is not None:
            key = None
        elif key is None and old_rule is not None and new.rule is None:
            key = _key_in(old_rule, reencoder.published(frame))
        if key is None and new.rule is None and self._is_still_there(old):
            journal, framing = old.name, new.framings[old.name]
        else:
            journal, framing = new.choose(row, key)
        if uuid is None and reencoder.changes_nothing and _id(new.listing[journal]) == _id(old):
            return journal, frame, key
        return journal, checked(framing, row, uuid, envelope), key

    def _in_place(self, old: Journal, frames: bytes, transaction: Transaction) -> bytes | None:
        before = transaction.journals[old.name]
        if not (self._is_still_there(old) and transaction.outlasts(before, self._partitions)):
            return None
        try:
            return self._reencoder(old)[0].frames(frames)
        except RecordError:
            return None

    def _is_still_there(self, old: Journal) -> bool:
        now = self._partitions.listing.get(old.name)
        return now is not None and _id(now) == _id(old)

    def _reencoder(self, old: Journal) -> tuple[Reencoder, Rule | None]:
        version = old.table.stamp if old.table else old.name
        if version not in self._reencoders:
            self._reencoders[version] = (
                Reencoder(old, self._homes.get(_id(old), old)),
                rule_of(old.table),
            )
        return self._reencoders[version]

    async def _take_turns(self, rows: int) -> None:
        self._rows += rows
        if self._rows >= _ROWS_PER_TURN:
            self._rows = 0
            await asyncio.sleep(0)


async def without_due_acks(client: JournalClient, refused: Refused) -> Refused:
    """Append the ACKs whose rows have landed, before any later row is sent again."""
    rest: list[Piece] = []
    behind_rows = set()
    due: dict[Transaction, dict[str, bytes]] = {}
    for journal, frames, note in refused.pieces:
        if isinstance(note, Transaction):
            behind_rows.add((journal, note.producer))
        elif isinstance(note, Ack) and (journal, note.transaction.producer) not in behind_rows:
            framing = note.transaction.journals[journal].framings[journal]
            ack = note.transaction.acknowledgement(framing)
            due.setdefault(note.transaction, {})[journal] = ack
            continue
        rest.append((journal, frames, note))
    for transaction, acks in due.items():
        tables = ((journal, refused.listing[journal].table) for journal in acks)
        partitionings = {journal: Partitioning.of(record) for journal, record in tables if record}
        ends = await append_late_acks(client, acks, partitionings)
        if transaction.commits and (gone := sorted(acks.keys() - ends.keys())):
            raise never_committed(gone[0])
        if transaction.commits and transaction.has_keys:
            await cut_behind(client, ends, partitionings)
    return refused._replace(pieces=rest)


def not_published(lost: list[Unpublished]) -> TableChangedError:
    shown = ", ".join(f"{one.record!r:.200}" for one in lost[:_SHOWN_RECORDS])
    count = "1 record was" if len(lost) == 1 else f"{len(lost)} records were"
    return TableChangedError(
        f"{count} not published, since the table of {lost[0].journal!r} has changed: "
        f"{lost[0].reason} This error's `records` has {shown}"
        f"{' and the rest' if len(lost) > _SHOWN_RECORDS else ''}. This publisher takes no more. "
        "Make a new one to go on.",
        journal=lost[0].journal,
        records=[one.record for one in lost],
    )


def _id(journal: Journal) -> str:
    return journal.table.id if journal.table else ""


def _key_in(rule: Rule, row: Any) -> bytes | None:
    if not isinstance(row, dict):
        return None
    return rule.hashed(row.get(rule.column) if isinstance(rule, TableKey) else row)
