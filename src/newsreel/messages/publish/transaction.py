"""What a publisher knows of one of its transactions."""

from typing import Any, NamedTuple

from newsreel.formats import uuids
from newsreel.formats.framing import Framing
from newsreel.messages.publish.partitions import Partitions
from newsreel.model.errors import TableChangedError
from newsreel.model.table import ANY_VERSION
from newsreel.model.transactions import Partitioning


class Transaction:
    """One that `is_outdated` by a change of its table is rolled back, and may be made again.

    For that, `kept` has the journal, frames and key of each of its pieces in turn, until they pass
    `max_kept_bytes`.
    """

    def __init__(self, producer: uuids.Producer, max_kept_bytes: int) -> None:
        self.producer = producer
        # Each journal that took rows, with the listing by which it last did.
        self.journals: dict[str, Partitions] = {}
        self.size = 0
        self.kept: list[Any] | None = []
        self.has_keys = False
        self.is_outdated = False
        self.is_rolled_back = False
        self.has_ended = False
        self._max_kept_bytes = max_kept_bytes
        self._partitions: Partitions | None = None
        self._spans_listings = False
        # An ACK at this clock, which is below all its messages' clocks, discards them.
        self._rollback_clock = producer.reserve(1)
        self._commit_clock = 0

    @property
    def commits(self) -> bool:
        return not (self.is_outdated or self.is_rolled_back)

    @property
    def is_one_stream(self) -> bool:
        """Whether its ACK may follow at once, since whatever stops a row also stops the ACK."""
        return len(self.journals) < 2 and not self._spans_listings

    def add(self, partitions: Partitions, journal: str, frames: bytes, key: Any) -> None:
        if partitions is not self._partitions:
            if self._partitions is not None:
                self._spans_listings = True
                self.is_outdated |= not self.outlasts(self._partitions, partitions)
            self._partitions = partitions
            self.has_keys |= partitions.rule is not None
        if key is not None:
            self.has_keys = True
        self.journals[journal] = partitions
        self.size += len(frames)
        if self.kept is not None and self.size <= self._max_kept_bytes:
            self.kept += (partitions.listing[journal], frames, key)
            return
        self.kept = None
        if self.is_outdated:
            raise too_large_to_repeat(journal)

    def outlasts(self, old: Partitions, new: Partitions) -> bool:
        """A key's rows in two partitions would have no order, as they commit in both at once."""
        return new.is_partitioned_as(old) or not (self.has_keys or new.rule)

    def end(self, commit: bool) -> None:
        self.has_ended, self.is_rolled_back = True, not commit
        self._commit_clock = self.producer.reserve(1)

    @property
    def uuid(self) -> bytes:
        """Of its ACKs."""
        clock = self._commit_clock if self.commits else self._rollback_clock
        return uuids.build(self.producer.id, clock, uuids.ACK_TXN)

    def acknowledgement(self, framing: Framing) -> bytes:
        return framing.acknowledgement(self.uuid)

    def acknowledgements(self) -> dict[str, bytes]:
        uuid, journals = self.uuid, self.journals.items()
        return {name: its.framings[name].acknowledgement(uuid) for name, its in journals}

    def partitionings(self) -> dict[str, Partitioning]:
        """Rows without keys have no order that a cut must keep, so any version will do."""
        found = {}
        for name, partitions in self.journals.items():
            if (table := partitions.listing[name].table) is not None:
                dealt = partitions.partitionings[table.name]
                found[name] = dealt if self.has_keys else Partitioning(dealt.id, ANY_VERSION, 0)
        return found


class Ack(NamedTuple):
    """An ACK's note in the outbox. The note of a transaction's rows is the transaction."""

    transaction: Transaction


def rolled_back(journal: str, reason: str) -> TableChangedError:
    return TableChangedError(
        f"the transaction was rolled back, since the table of {journal!r} changed while it was "
        f"open: {reason}",
        journal=journal,
    )


def never_committed(journal: str) -> TableChangedError:
    return TableChangedError(
        f"the transaction's records in {journal!r} were never committed: that journal "
        "has been deleted, or has left its table.",
        journal=journal,
    )


def too_large_to_repeat(journal: str) -> TableChangedError:
    return rolled_back(journal, "it is larger than the publisher's buffer_bytes. Run it again.")
