"""Where a subscription has got to, in a form that can be saved and resumed."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Self

import msgspec

from newsreel.model.errors import InvalidInputError
from newsreel.model.formats import POSITION
from newsreel.model.table import TableRecord
from newsreel.model.values import Journal
from newsreel.records.sequencer import ProducerState, Replay


class Reread(msgspec.Struct, tag="reread"):
    """Committed messages that were not handed over yet, by offset, in the order they are due."""

    offsets: Annotated[list[int], msgspec.Meta(min_length=1)]


class JournalPosition(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Everything before `offset` is delivered, rolled back, `owed`, or in an open transaction.

    `number` is that of the next record, owed or not, if it is known. `times` has, for each of
    `owed`, runs of a count and a time. Records are left out until they reach `first_number` and
    the time `since`. So are the `hidden` transactions, each known by its producer and beginning.
    """

    offset: Annotated[int, msgspec.Meta(ge=0)]
    producers: list[ProducerState] = []
    owed: list[Reread | Replay] = []
    number: Annotated[int, msgspec.Meta(ge=0)] | None = None
    times: list[list[tuple[int, int]]] = []
    first_number: int = 0
    since: int = 0
    hidden: list[tuple[int, int]] = []

    @property
    def next_number(self) -> int | None:
        return None if self.number is None else max(self.number, self.first_number)


class Position(msgspec.Struct, forbid_unknown_fields=True):
    """Pass it to `subscribe` as `start` to get exactly the messages that had not been seen.

    Made by `Subscription.position` and `from_json`.
    """

    _journals: dict[str, JournalPosition] = msgspec.field(name="journals")
    _version: int = msgspec.field(name="version", default=POSITION.version)
    # The id of each table that was read, by its name. Version 1 has none.
    _tables: dict[str, str] = msgspec.field(name="tables", default={})
    # Of a start that lay in the future. It holds for journals that match later too.
    _since: int = msgspec.field(name="since", default=0)

    @property
    def offsets(self) -> dict[str, int]:
        """How far each journal has been read. To resume, pass the whole position instead."""
        return {name: journal.offset for name, journal in self._journals.items()}

    @property
    def numbers(self) -> dict[str, int]:
        """The number of the next record of each journal that has numbers."""
        found = ((name, journal.next_number) for name, journal in self._journals.items())
        return {name: number for name, number in found if number is not None}

    def to_json(self) -> str:
        """Text to store, which this and later releases can resume from."""
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The position that `to_json` gave this text for."""
        try:
            POSITION.check(msgspec.json.decode(text, type=_Versioned).version)
            return msgspec.json.decode(text, type=cls)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise InvalidInputError(
                f"this is not a saved position: {error}. Pass what Position.to_json() returned."
            ) from None


def holds_rows_read(journals: Iterable[Journal], offsets: Mapping[str, int]) -> bool:
    """Whether these still have rows from before the offsets that a reader has reached.

    A table that does is the one that was read, even under a new id: its label was put back, or
    its keyspace was lost. A deleted table's rows never show up in the next.
    """
    return any(journal.first < offsets.get(journal.name, 0) for journal in journals)


def is_of_earlier_build(record: TableRecord, read: Iterable[str]) -> bool:
    """For what was saved with no table's id, and so has only its journals' names to go by."""
    named = {journal for journal in read if journal.startswith(f"{record.name}/")}
    return bool(named) and named.isdisjoint(record.partitions + record.former)


class _Versioned(msgspec.Struct):
    version: int
