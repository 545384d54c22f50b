"""Epochs: who holds a journal's newest bytes, and what passes from one epoch to the next."""

from typing import ClassVar

import msgspec

from newsreel.model.formats import EPOCH
from newsreel.model.fragment import Codec
from newsreel.model.labels import Labels
from newsreel.model.postfix import render_postfix

LOST = "lost"
PRUNED = "pruned"

# A writer's sequence number, and the begin and end that its append was given.
Outcome = tuple[int, int, int]


class AppendSnapshot(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A journal's registers, and what it remembers of its writers.

    `position` counts the requests decided so far. Each writer, least recent first, has the
    position of its last request. `forgotten` is that of the last writer dropped for room.
    `time` is that of the last append, in microseconds.
    """

    position: int = 0
    forgotten: int = 0
    registers: Labels = {}
    writers: tuple[tuple[int, int, tuple[Outcome, ...]], ...] = ()
    time: int = 0


class FilePlan(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """All that names a fragment besides its bytes, so that every replica names it alike."""

    first_append_time: float
    codec: Codec
    postfix_template: str

    def postfix(self, journal: str, begin: int, end: int) -> str:
        return render_postfix(
            self.postfix_template,
            journal=journal,
            begin=begin,
            end=end,
            first_append_time=self.first_append_time,
        )


class TailCopy(msgspec.Struct, frozen=True):
    """A span's bytes lie in the store, and any broker can make them the fragment of this plan."""

    sha1: str
    plan: FilePlan


class Span(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Committed bytes that `members` must see stored, from their spools of a past epoch."""

    epoch: str
    members: tuple[str, ...]
    begin: int
    end: int
    copy: TailCopy | None = None


class Gap(msgspec.Struct, frozen=True):
    """Why the store may lack a range. Spools of `epoch` may turn up and fill some of it."""

    begin: int
    end: int
    reason: str
    epoch: str = ""


class EpochRecord(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A journal's entry in the keyspace. It outlives the spec, so that no offset is reused.

    Bytes from `start` on are with `members`, primary first. An epoch with no members is closed:
    the journal ends at `start`, and `append_state` holds what the members' spools otherwise would.
    A journal that was never appended to has the number 0. `stores` are those of the spec, kept
    for the uploads that follow its deletion.
    """

    _format: ClassVar = EPOCH

    number: int = 0
    id: str = ""
    members: tuple[str, ...] = ()
    start: int = 0
    sync: bool = False
    stores: tuple[str, ...] = ()
    append_state: AppendSnapshot = msgspec.field(default=AppendSnapshot(), name="ledger")
    unstored: tuple[Span, ...] = ()
    gaps: tuple[Gap, ...] = ()
    suspended: bool = False

    @property
    def _record_version(self) -> int:
        return 2 if any(span.copy for span in self.unstored) else 1


class Testimony(msgspec.Struct, frozen=True):
    """What a fenced member holds: whole appends up to `end`, known committed up to `known`."""

    known: int
    end: int
    append_state: AppendSnapshot = msgspec.field(name="ledger")


class Handover(msgspec.Struct, frozen=True):
    """The start of a proposed epoch. `witness` holds its tail, `start` to `end`, in `parent`."""

    epoch: str
    number: int
    parent: str
    sync: bool
    start: int
    end: int
    append_state: AppendSnapshot = msgspec.field(name="ledger")
    witness: str
