"""What brokers answer."""

import msgspec

from newsreel.model.epoch import Gap
from newsreel.model.fragment import Codec
from newsreel.model.gaps import first_unpruned
from newsreel.model.labels import Labels
from newsreel.model.spec import JournalSpec
from newsreel.model.table import TableRecord


class Commit(msgspec.Struct, frozen=True, gc=False):
    """Where an acknowledged append lies in its journal."""

    begin: int
    end: int


class Chunk(msgspec.Struct, frozen=True, gc=False):
    """Bytes of a journal. A chunk may begin or end in the middle of an append."""

    offset: int
    data: bytes

    @property
    def end(self) -> int:
        """The offset of the byte that follows it."""
        return self.offset + len(self.data)


class Head(msgspec.Struct, frozen=True):
    """Where a journal ends, and its registers at that offset."""

    offset: int
    registers: Labels


class DeletedJournal(msgspec.Struct, frozen=True):
    """Made again, it would go on at its old head. If it `has_bytes`, those would come back."""

    name: str
    has_bytes: bool
    stores: tuple[str, ...]


class Journal(msgspec.Struct, frozen=True):
    """A journal in a listing.

    `route` has the ids of its brokers, primary first. `stores` has the URLs of its stores,
    with the cluster's own filled in if the spec names none. `gaps` explains ranges that the
    stores may lack: all of a pruned one is gone, and a lost one may be there in part.
    `created_revision` made it. `suspended_offset` is its head while it is suspended.
    `stalled` says why it takes no appends now, and is empty if it does.
    `table` is the record of the table that it is a partition of. Only a listing of all tables,
    by the selector `table`, goes on past a partition that brokers cannot read, and says why in
    `problem`.
    """

    spec: JournalSpec
    revision: int
    route: tuple[str, ...] = ()
    stores: tuple[str, ...] = ()
    suspended: bool = False
    gaps: tuple[Gap, ...] = ()
    created_revision: int = 0
    suspended_offset: int = 0
    stalled: str = ""
    table: TableRecord | None = None
    problem: str = ""

    @property
    def first(self) -> int:
        """The first offset that has not been pruned."""
        return first_unpruned(self.gaps)

    @property
    def name(self) -> str:
        """The name in its spec."""
        return self.spec.name


class Applied(msgspec.Struct, frozen=True):
    """What applying did to one journal: "created", "updated", "unchanged" or "deleted"."""

    name: str
    outcome: str
    revision: int


class Restored(msgspec.Struct, frozen=True, omit_defaults=True):
    """What restoring did to one journal, which now ends at `head`.

    It is "restored" at its old head, "reset" past a head that the store cannot prove,
    "mounted" read-only, or left alone because it "exists" or was "deleted" here.
    If it "failed", `problem` says why. `head` is None if it failed or was left alone.
    """

    name: str
    outcome: str
    head: int | None
    problem: str = ""


class Broker(msgspec.Struct, frozen=True):
    """A live broker, with the number of journals that it leads and that it holds.

    `sick` says why it is given none, and is empty if it is healthy.
    """

    id: str
    zone: str
    host: str
    url: str
    draining: bool
    primaries: int
    replicas: int
    sick: str = ""


class Peer(msgspec.Struct, frozen=True):
    """A live broker, as much of it as a caller needs to reach it."""

    id: str
    zone: str
    url: str


class ClusterView(msgspec.Struct, frozen=True):
    """The keyspace at `revision`. No spec or suspension has changed since `specs_revision`."""

    revision: int
    specs_revision: int
    brokers: tuple[Peer, ...]


class Location(msgspec.Struct, frozen=True):
    """Where a journal is served, as of `revision`. `route` has its live brokers."""

    revision: int
    route: tuple[Peer, ...]
    primary: str
    codec: Codec
    suspended: bool
    readable: bool
    enough_brokers: bool
