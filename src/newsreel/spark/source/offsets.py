"""How far a stream has read, as Spark keeps it in checkpoints and shows it in progress reports."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from newsreel.model.formats import STREAM_OFFSET
from newsreel.model.table import Stamp
from newsreel.spark.errors import CheckpointError
from newsreel.spark.source.sequencing import LAST_CLOCK, ProducerClocks
from newsreel.spark.source.summaries import Seal

# Every micro-batch writes its positions to the checkpoint, and every sink task is a new producer.
MAX_IDLE_PRODUCERS = 500
MAX_OPEN_PRODUCERS = 10_000


class JournalOffset(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far a journal has been read.

    Reading began at `first` and has passed over `skipped` bytes. `restarts` counts the times
    that it began again because the journal was made anew. No producer that `producers` has left
    out matters to a message whose clock is above `forgotten`.

    Left out are the `hidden` transactions, each known by its producer and beginning, and records
    until they reach `first_number`. Nothing is read until one has the time `since`. A batch that
    ends here began at its `origin`, if it has one, and not at the offset before. It gave
    the transactions that it hid, if it read `ahead` of a cut to their ACKs.
    """

    offset: int
    first: int = 0
    skipped: int = 0
    restarts: int = 0
    seal: Seal | None = None
    producers: dict[int, ProducerClocks] = {}
    forgotten: int = 0
    hidden: dict[int, int] = {}
    first_number: int = 0
    since: int = 0
    origin: "JournalOffset | None" = None
    ahead: int = 0

    def as_start(self) -> "JournalOffset":
        """Without what only the batch that ends here needs."""
        return msgspec.structs.replace(self, origin=None, ahead=0)


def with_producers(
    position: JournalOffset, producers: Mapping[int, ProducerClocks], forgotten: int = 0
) -> JournalOffset:
    """With those that an offset has room for. The journal's index still has the others."""
    idle = [id for id, state in producers.items() if state.open_at is None][:-MAX_IDLE_PRODUCERS]
    waiting = [id for id, state in producers.items() if state.open_at is not None]
    waiting = waiting[:-MAX_OPEN_PRODUCERS]
    # The ACK of an open transaction may have any later clock.
    clock = LAST_CLOCK if waiting else max((producers[id].high for id in idle), default=0)
    left_out = {*idle, *waiting}
    kept = {id: state for id, state in producers.items() if id not in left_out}
    return msgspec.structs.replace(position, producers=kept, forgotten=max(forgotten, clock))


class StreamOffset(msgspec.Struct, frozen=True):
    """Before the first batch it has no journals.

    `tables` has the record by which each table was read. Version 1 lacks them. `spark` is the
    release line that ran the query. Offsets that lack it were all written under 4.3. A batch that
    `is_partial` ended at its limit or at a cut, before all that there was to read.
    """

    version: int = STREAM_OFFSET.version
    journals: dict[str, JournalOffset] = {}
    tables: dict[str, Stamp] = {}
    spark: Annotated[str, msgspec.Meta(pattern=r"^\d+\.\d+$")] = "4.3"
    is_partial: bool = False

    @classmethod
    def load(cls, saved: dict[str, Any]) -> "StreamOffset":
        try:
            version = msgspec.convert(saved["version"], int)
            STREAM_OFFSET.check(version, "the offset in this query's checkpoint")
            return msgspec.convert(saved, cls, str_keys=True)
        except (KeyError, msgspec.ValidationError):
            raise CheckpointError(
                "this checkpoint is damaged, or is of another source than newsreel. "
                "Restore it, or use a new checkpoint."
            ) from None

    def saved(self) -> dict[str, Any]:
        return dict(msgspec.json.decode(msgspec.json.encode(self)))
