"""What an application keeps in the keyspace, under `consumers/NAME/`."""

import enum
from typing import TypeVar

import msgspec

from newsreel.cluster.keyspace.base import Entry
from newsreel.model import envelope

T = TypeVar("T")

ROLE = "consumers"

APPLICATION = "application"
START = "start"
SPECS = "specs/"
MEMBERS = f"members/{ROLE}/"
ASSIGNMENTS = f"assignments/{ROLE}/"
# These two go with their member's lease.
CLAIMS = "primaries/"
REPLICAS = "replicas/"
PROGRESS = "progress/"
RETRIES = "retries/"
REWINDS = "rewinds/"
# A shard's last failure, until it has committed past that.
FAILURES = "failures/"

# Marks the shards that were made for a source journal, not applied by anyone.
DEFAULT_LABEL = "newsreel/default-shard"
EMBEDDED_STORES = ("JSONFile", "RocksDB", "SQLite")


class ApplicationRecord(msgspec.Struct, frozen=True):
    """What commands must know of an application without its code. The last process started wins.

    `target` is its MODULE:CLASS, and `store` the name of its state store's class.
    `routes_by_key` says that a query declares its key, which release 0.1.0 did not record.
    """

    target: str
    sources: str
    store: str
    hot_standbys: int
    max_txn_duration: float
    min_txn_duration: float
    routes_by_key: bool = True
    has_on_reset: bool = False


class Claim(msgspec.Struct, frozen=True):
    """The member that acts as a shard's primary. It keeps order; the state's fence keeps safety."""

    member: str


class Role(enum.StrEnum):
    RECOVERING = "recovering"
    STANDBY = "standby"
    PRIMARY = "primary"
    FAILED = "failed"


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why a shard stopped, in short, and at what `time` it first did so, in unix seconds.

    `journal`, `offset` and `number` are of the record at fault, if any.
    """

    error: str
    journal: str = ""
    offset: int = 0
    number: int | None = None
    time: float = 0.0

    def __str__(self) -> str:
        if not self.journal:
            return self.error
        record = "" if self.number is None else f" record {self.number}"
        return f"{self.journal}{record} at offset {self.offset}: {self.error}"

    def repeats(self, other: "Failure") -> bool:
        return (self.error, self.journal, self.offset) == (other.error, other.journal, other.offset)


class ReplicaRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A primary with a `failure` is stuck on its input, and still answers queries.

    A member that `gives_way` keeps failing, perhaps for a reason of its own, such as its disk.
    """

    role: Role
    failure: Failure | None = None
    gives_way: bool = False


class Progress(msgspec.Struct, frozen=True):
    """How far a shard had read a moment ago. It is for listings: recovery never uses it."""

    read_through: dict[str, int]


class Retry(msgspec.Struct, frozen=True):
    """Each writing of it wakes a failed shard. With `restart`, a healthy one recovers anew too."""

    restart: bool = False


class Rewind(msgspec.Struct, frozen=True):
    """It is there until a checkpoint has its `id`. With `reset`, state and timers are discarded.

    `time` is in unix microseconds, or None for the beginning.
    """

    id: str
    time: int | None
    reset: bool


def decode(entry: Entry, kind: type[T]) -> T:
    return envelope.decode(entry.value, kind, f"the consumers' key {entry.key!r}")


def replica_name(shard: str, member: str) -> str:
    return f"{shard} {member}"


def split_replica_name(name: str) -> tuple[str, str]:
    shard, _, member = name.partition(" ")
    return shard, member
