"""What a writer hands to the coordinator of its transaction."""

import zlib
from typing import Annotated, Self

import msgspec

from newsreel.model.table import TableRecord

# Of all the ACKs of one commit, and of those as they travel and are logged.
MAX_ACK_BYTES = 32 << 20
MAX_PACKED_ACK_BYTES = 1 << 20
MAX_JOURNALS = 16384
MAX_KEY_CHARACTERS = 1024
MAX_DIGEST_BYTES = 64
MAX_ANSWER_BYTES = 1024

_Natural = Annotated[int, msgspec.Meta(ge=0)]


class Partitioning(msgspec.Struct, frozen=True, array_like=True):
    """A version of a table. `digest` is the same for those that give keys the same partitions."""

    id: str
    version: int
    digest: int

    @classmethod
    def of(cls, record: TableRecord) -> Self:
        keys = record.partitioned_by
        first = {one.name: one.versions[0].stored for one in record.columns if not one.dropped_at}
        lasting = keys and [first.get(name, name) for name in keys]
        digest = zlib.crc32(msgspec.json.encode([record.partitions, record.key is None, lasting]))
        return cls(record.id, record.version, digest)

    def is_partitioned_as(self, other: Self) -> bool:
        return (self.id, self.digest) == (other.id, other.digest)


class Guard(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What lets an ACK land only once, whoever sends it. A repeat would roll back newer rows.

    `position` is one of its journal's append state, and `offset` one of that journal. Both are
    from before it was first sent.
    """

    producer: Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]
    clock: Annotated[int, msgspec.Meta(ge=1, lt=(1 << 63) - 1)]
    position: _Natural
    offset: _Natural


class Part(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A journal's part in a transaction: the `size` of its ACKs, and what dealt its rows."""

    journal: str
    size: _Natural
    partitioning: Partitioning | None = None
    guard: Guard | None = None


class Idempotency(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Of the transactions on a table that have this `key`, only the first commits.

    The others are given its `digest`, of its request, and its `answer`.
    """

    key: Annotated[str, msgspec.Meta(max_length=MAX_KEY_CHARACTERS)]
    digest: Annotated[bytes, msgspec.Meta(max_length=MAX_DIGEST_BYTES)] = b""
    answer: Annotated[bytes, msgspec.Meta(max_length=MAX_ANSWER_BYTES)] = b""


class Committed(msgspec.Struct, frozen=True):
    """`ends` lacks the journals that were deleted, or left their table, before their ACKs came.

    `uncut` has those whose cut the coordinator could not make for its caller. With `first`,
    nothing was committed, since that had the key already.
    """

    ends: dict[str, int] = {}
    uncut: tuple[str, ...] = ()
    first: Idempotency | None = None
