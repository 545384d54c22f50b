"""What a shard's store commits together with the application's changes."""

import msgspec

from newsreel.messages.position import JournalPosition
from newsreel.model import envelope


class Checkpoint(msgspec.Struct, frozen=True, omit_defaults=True):
    """`acks` has the frame that commits the last output to each journal; sending it again is safe.

    `landed_acks` are of earlier transactions, and only serve to roll back what came after. All that
    was committed before a source's `read_through` offset has been consumed. `timers` are in unix
    seconds.
    """

    sources: dict[str, JournalPosition] = {}
    read_through: dict[str, int] = {}
    acks: dict[str, bytes] = {}
    timers: dict[str, float] = {}
    landed_acks: dict[str, bytes] = {}

    def encode(self) -> bytes:
        return envelope.encode(self)

    @classmethod
    def decode(cls, data: bytes | None, shard: str) -> "Checkpoint":
        if data is None:
            return cls()
        return envelope.decode(data, cls, f"the checkpoint of the shard {shard!r}")
