"""The steps from one epoch to the next: fence, hand over, record. No I/O.

The caller carries out each effect and reports back. If one fails, it drops the takeover and
starts another under a new epoch id.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from newsreel.broker.replication.core.append_state import shrink_for_keyspace
from newsreel.model.epoch import (
    LOST,
    AppendSnapshot,
    EpochRecord,
    Gap,
    Handover,
    Span,
    TailCopy,
    Testimony,
)
from newsreel.model.registers import RESET

# More than a journal can have unstored: the back-pressure limit and one append of the most size.
RESET_MARGIN_BYTES = 1 << 40


@dataclass(frozen=True)
class AskToFence:
    """Report with `testified`, also if the member is away or has no intact spool."""

    member: str
    epoch: str


@dataclass(frozen=True)
class HandOver:
    """Report with `handed` once the member holds the whole tail."""

    member: str
    handover: Handover


@dataclass(frozen=True)
class AskToCopyTail:
    """Report with `copied` once the span's one member has put it in the store."""

    span: Span


@dataclass(frozen=True)
class RecordEpoch:
    """Compare-and-set the journal's record to its `successor`."""


@dataclass(frozen=True)
class NoWitness:
    """No member could testify, so nobody can say where the journal ends."""


Effect = AskToFence | HandOver | AskToCopyTail | RecordEpoch | NoWitness


class Takeover:
    """Moves the journal to `members`, or closes its epoch if there are none."""

    def __init__(
        self, current: EpochRecord, epoch: str, members: tuple[str, ...], proposer: str, sync: bool
    ) -> None:
        self.members = members
        self.handover: Handover | None = None
        self._current = current
        self._epoch = epoch
        self._proposer = proposer
        self._sync = sync
        self._unfenced = set(current.members)
        self._testimonies: dict[str, Testimony] = {}
        self._unhanded: set[str] = set()
        self._is_relayed = False
        self.tail: Span | None = None

    def start(self) -> list[Effect]:
        current = self._current
        if current.members:
            return [AskToFence(member, current.id) for member in current.members]
        head = current.start
        return self._hand("", Testimony(head, head, current.append_state))

    def testified(self, member: str, testimony: Testimony | None) -> list[Effect]:
        if member not in self._unfenced:
            return []
        self._unfenced.remove(member)
        if testimony is not None:
            self._testimonies[member] = testimony
        if self._unfenced:
            return []
        if not self._testimonies:
            return [NoWitness()]
        # Any one would do, since each holds all that was acknowledged. The fullest also
        # outvotes a disk that was rolled back without a trace.
        return self._hand(*max(self._testimonies.items(), key=self._fullness))

    def handed(self, member: str) -> list[Effect]:
        if member not in self._unhanded:
            return []
        self._unhanded.remove(member)
        if self._is_relayed and member == self._proposer:
            assert self.handover is not None
            relayed = replace(self.handover, witness=member, parent=self._epoch)
            if others := [HandOver(one, relayed) for one in self.members if one != member]:
                return [*others]
        return [] if self._unhanded else [RecordEpoch()]

    def copied(self, copy: TailCopy) -> list[Effect]:
        assert self.tail is not None
        self.tail = replace(self.tail, copy=copy)
        return [RecordEpoch()]

    def successor(self, latest: EpochRecord) -> EpochRecord | None:
        """The record to put in place of `latest`; None if another takeover came first."""
        assert self.handover is not None
        assert not self._unhanded
        if latest.id != self._current.id:
            return None
        start = self.handover.start
        # From the epoch's very start: a file that a spool lacks is not sure to be in the store.
        left = (Span(latest.id, latest.members, latest.start, start),) * (latest.start < start)
        if self.tail is not None:
            assert self.tail.copy is not None
            left, start = (*left, self.tail), self.tail.end
        return replace(
            latest,
            number=self.handover.number,
            id=self._epoch,
            members=self.members,
            start=start,
            sync=self._sync,
            append_state=AppendSnapshot()
            if self.members
            else shrink_for_keyspace(self.handover.append_state),
            unstored=latest.unstored + left,
            suspended=latest.suspended and not self.members,
        )

    def _hand(self, witness: str, seen: Testimony) -> list[Effect]:
        number, parent = self._current.number + 1, self._current.id
        self.handover = Handover(
            self._epoch,
            number,
            parent,
            self._sync,
            seen.known,
            seen.end,
            seen.append_state,
            witness,
        )
        if not self.members and seen.known < seen.end:
            # The tail may have been acknowledged, and with no members only the store can hold it.
            self.tail = Span(parent, (witness,), seen.known, seen.end)
            return [AskToCopyTail(self.tail)]
        self._unhanded = set(self.members)
        if seen.known < seen.end and witness not in self.members:
            # It may be leaving because the others cannot reach it, but the proposer just did.
            self._is_relayed = True
            return [HandOver(self._proposer, self.handover)]
        return [HandOver(member, self.handover) for member in self.members] or [RecordEpoch()]

    def _fullness(self, witness: tuple[str, Testimony]) -> tuple[int, int, int, bool]:
        member, said = witness
        return said.end, said.append_state.position, said.known, member == self._proposer


def reset(current: EpochRecord, epoch: str, highest_seen: int) -> EpochRecord:
    """A closed epoch that starts beyond any offset that an unreachable spool may have used."""
    start = (max(current.start, highest_seen) // RESET_MARGIN_BYTES + 2) * RESET_MARGIN_BYTES
    return replace(
        current,
        # Beyond the numbers of epochs that a wiped or restored keyspace has forgotten.
        number=start,
        id=epoch,
        members=(),
        start=start,
        # Every writer is forgotten, so a retry from before the reset learns that it is in doubt.
        append_state=AppendSnapshot(
            position=start,
            forgotten=start,
            registers={RESET: str(start)},
            time=current.append_state.time,
        ),
        gaps=(*current.gaps, Gap(current.start, start, LOST, current.id)),
    )
