"""How far a shard has got: the checkpoint in its state, and what the loop knows of it."""

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import msgspec
from msgspec.structs import replace

from newsreel.consumer.coordination.records import Failure
from newsreel.consumer.event_time import clamped
from newsreel.consumer.runtime.key_shares import KeyShare, unsifted
from newsreel.consumer.runtime.watermark import WatermarkState
from newsreel.consumer.spec import ShardSpec
from newsreel.consumer.state.timers.table import EVENT, WALL, Stored, Timer
from newsreel.messages.position import JournalPosition
from newsreel.model import envelope
from newsreel.model.errors import UnavailableError
from newsreel.model.formats import CHECKPOINT
from newsreel.model.transactions import Partitioning

_NONE_STORED = Stored()


class Checkpoint(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a shard commits together with the application's changes.

    `acks` has the frame that commits the last output to each journal; sending it again is safe.
    `landed_acks` are of earlier transactions, and only serve to roll back what came after. All that
    was committed before a source's `read_through` offset has been consumed. `timers` and
    `event_timers` are in unix seconds; with `cancelled_timers`, they are what has changed since the
    `stored_timers`. `rewind` is the id of the last one.
    `partitionings` has, for each table that took the last output, its version then.
    `shares` has one for each table that it reads.
    """

    _format: ClassVar = CHECKPOINT

    sources: dict[str, JournalPosition] = {}
    read_through: dict[str, int] = {}
    acks: dict[str, bytes] = {}
    timers: dict[str, float] = {}
    landed_acks: dict[str, bytes] = {}
    partitionings: dict[str, Partitioning] = {}
    shares: dict[str, KeyShare] = {}
    event_timers: dict[str, float] = {}
    cancelled_timers: list[str] = []
    stored_timers: Stored = _NONE_STORED
    watermark: WatermarkState | None = None
    rewind: str = ""
    # Only as stored: the sources' numbers and times, where release 0.1.0 passes over them.
    numbering: dict[str, tuple[int | None, list[list[tuple[int, int]]]]] = {}

    @property
    def _record_version(self) -> int:
        if any(at.first_number or at.since or at.hidden for at in self.sources.values()):
            return CHECKPOINT.version
        # Version 1 would go on with every row of the shard's own sources, and lose these timers.
        has_more = self.stored_timers.count or self.event_timers or self.watermark
        return CHECKPOINT.version if unsifted(self.shares) or has_more else 1

    def is_past(self, failure: Failure, spec: ShardSpec) -> bool | None:
        """None if the failure is at no record that the shard is to read."""
        if failure.journal not in (*spec.journals, *unsifted(self.shares)):
            return None
        position = self.sources.get(failure.journal)
        # A transaction's records lie before the offset where they are consumed.
        if failure.number is not None and position and position.next_number is not None:
            return position.next_number > failure.number
        return self.read_through.get(failure.journal, 0) > failure.offset

    def recent_timers(self) -> dict[str, Timer | None]:
        recent: dict[str, Timer | None] = dict.fromkeys(self.cancelled_timers)
        for clock, timers in ((WALL, self.timers), (EVENT, self.event_timers)):
            recent |= {name: (clock, clamped(at)) for name, at in timers.items()}
        return recent

    def with_timers(self, stored: Stored, recent: Mapping[str, Timer | None]) -> "Checkpoint":
        def of(clock: int) -> dict[str, float]:
            return {name: one[1] / 1e6 for name, one in recent.items() if one and one[0] == clock}

        return replace(
            self,
            timers=of(WALL),
            event_timers=of(EVENT),
            cancelled_timers=[name for name, timer in recent.items() if timer is None],
            stored_timers=stored,
        )

    def encode(self) -> bytes:
        numbering = {name: (at.number, at.times) for name, at in self.sources.items()}
        sources = {name: replace(at, number=None, times=[]) for name, at in self.sources.items()}
        return envelope.encode(replace(self, sources=sources, numbering=numbering))

    @classmethod
    def decode(cls, data: bytes | None, shard: str) -> "Checkpoint":
        if data is None:
            return cls()
        stored = envelope.decode(data, cls, f"the checkpoint of the shard {shard!r}")
        for name, numbering in stored.numbering.items():
            stored.sources[name].number, stored.sources[name].times = numbering
        return replace(stored, numbering={})


@dataclasses.dataclass
class Counters:
    """Since the shard came to this process. Only what was committed counts."""

    transactions: int = 0
    messages: int = 0
    read_bytes: int = 0
    bad_records: int = 0
    dead_letters: int = 0
    consuming_seconds: float = 0.0
    committing_seconds: float = 0.0

    def add(self, other: "Counters") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


class ShardMovedError(UnavailableError):
    """This process has stopped being the shard's primary. Ask again."""


class Goal(NamedTuple):
    """`offsets` are to be read through, and `heads` where these `shares` are still being sifted."""

    offsets: Mapping[str, int]
    shares: Mapping[str, KeyShare]
    heads: Mapping[str, int]


class Committed:
    """Offsets of the transactions whose output is visible. It belongs to the loop."""

    def __init__(self, shard: str) -> None:
        self.read_through: dict[str, int] = {}
        self.publish_at: dict[str, int] = {}
        self.checkpoint = Checkpoint()
        self.counters = Counters()
        self._shard = shard
        self._advanced = asyncio.Event()
        self._ended = False

    def advance(self, read_through: dict[str, int], publish_at: dict[str, int]) -> None:
        self.read_through = read_through
        self.publish_at = self.publish_at | publish_at
        self._advanced.set()
        self._advanced.clear()

    def end(self) -> None:
        self._ended = True
        self._advanced.set()

    def unsifted(self, shares: Mapping[str, KeyShare]) -> dict[str, int]:
        """What is left of these, which may not have been committed at all yet."""
        latest = dict(shares)
        for table, share in shares.items():
            if (done := self.checkpoint.shares.get(table)) and done.deal == share.deal:
                latest[table] = done
        return unsifted(latest)

    def has_reached(self, goal: Goal) -> bool:
        heads = {name: goal.heads.get(name, 0) for name in self.unsifted(goal.shares)}
        offsets = (*goal.offsets.items(), *heads.items())
        return all(self.read_through.get(name, 0) >= offset for name, offset in offsets)

    async def reach(self, goal: Goal) -> None:
        while not self.has_reached(goal):
            if self._ended:
                raise moved(self._shard)
            await self._advanced.wait()


def moved(shard: str) -> ShardMovedError:
    return ShardMovedError(f"the shard {shard!r} is changing its primary. Try again soon.")
