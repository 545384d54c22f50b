"""Every message of the native protocol, as a MessagePack array that starts with its tag.

A later release may add messages, and fields with defaults at the end of one.
"""

import struct
from typing import Annotated, Any, Literal

import msgspec

from newsreel.model.coordination import LOGS_PER_KIND
from newsreel.model.epoch import FilePlan, Handover, Span
from newsreel.model.fragment import Codec, Fragment
from newsreel.model.groups import MAX_ID_LENGTH, Heartbeat, Progress
from newsreel.model.registers import Conditions
from newsreel.model.selector import Selector
from newsreel.model.spec import MAX_SPEC_BYTES
from newsreel.model.table import Stamp
from newsreel.model.table_changes import Alteration
from newsreel.model.transactions import MAX_JOURNALS, MAX_PACKED_ACK_BYTES, Idempotency, Part

# Larger appends are staged in pieces of this size.
MAX_INLINE_BYTES = 1 << 20
MAX_APPEND_BYTES = 64 << 30
# How many of a writer's appends to one journal may await their answers.
WRITER_WINDOW = 8
LONG_POLL_SECONDS = 5.0
MAX_STAGED_APPENDS_PER_CONNECTION = 1024
# A change that is larger as it travels cannot have a spec within its limit.
MAX_CHANGE_BYTES = MAX_SPEC_BYTES + 4096
FRAGMENTS_PER_PAGE = 2000
MAX_SIGN_SECONDS = 7 * 86400

Natural = Annotated[int, msgspec.Meta(ge=0)]


class Message(msgspec.Struct, array_like=True, gc=False):
    pass


class Call(Message):
    """A request. Its answers carry its `id`; a Result or a Failure is the last."""

    id: int


class Ping(Message, tag=1):
    pass


class Pong(Message, tag=2):
    pass


class Result(Message, tag=3):
    id: int
    value: msgspec.Raw


class Failure(Message, tag=4):
    """With id 0 it is about the whole connection, which then closes."""

    id: int
    error: str
    message: str
    fields: dict[str, Any]


class Cancel(Message, tag=5):
    id: int


class Authorize(Call, tag=6):
    """Act by this token from now on. It may be sent again, to renew."""

    token: str


class Narrow(Call, tag=7):
    """Make a token that allows no more than this, nor than the connection's own.

    The answer is empty where no token is needed.
    """

    capabilities: Natural
    selector: Selector
    reads: list[str]
    seconds: Annotated[float, msgspec.Meta(gt=0, le=MAX_SIGN_SECONDS)]


# The catalog.


class Apply(Call, tag=10):
    """Each of `changes` is a `Change` in MessagePack, for the broker to check a few at a time.

    `version` is that of the specs, as in a stored record.
    """

    changes: list[bytes]
    dry_run: bool = False
    version: int = 1


class ChangeTable(Call, tag=17):
    """Change a table that is still at `stamp`. The answer is its record, and some heads.

    "describe" changes nothing. "pause" holds its appends for a few seconds or until "resume",
    and answers with its partitions' heads. "cut" puts all rows so far before all later ones.
    """

    table: str
    step: Alteration | Literal["describe", "pause", "resume", "cut"]
    stamp: Stamp = ("", 0)


class ListJournals(Call, tag=11):
    """Of each table's partitions in a page, only the first comes with its record."""

    selector: Selector
    after: str


class ListDeleted(Call, tag=16):
    """The deleted journals under `prefix` that were ever appended to."""

    prefix: str
    after: str


class Describe(Call, tag=12):
    journal: str
    missing_ok: bool = False


class ListBrokers(Call, tag=13):
    pass


class ViewCluster(Call, tag=14):
    """With `after`, wait up to LONG_POLL_SECONDS for a spec to change beyond that revision."""

    after: int | None = None


class Locate(Call, tag=15):
    """The answer is at least as recent as `revision`, if the keyspace has got that far."""

    journal: str
    revision: int = 0


# Appending.


class Open(Call, tag=20):
    """Make ready to append. Only the journal's primary answers with Opened."""

    journal: str


class Opened(msgspec.Struct):
    position: int
    batch_bytes: int
    max_append: int = MAX_APPEND_BYTES
    in_table: bool = False


class Verdict(msgspec.Struct, array_like=True):
    """What the check of an append that states no stamp found, by that version of its table.

    `misfit` is empty if it fits. Otherwise it is the refusal of the record with this `number`.
    """

    table: Stamp
    misfit: str = ""
    number: int = 0


class Append(Call, tag=21):
    """One atomic append, of `data` or else of what was staged under the id `stage`.

    It applies only straight after the same writer's append numbered `after`, unless that is 0.
    `since` is a position of the append state from before it was first sent.
    If `data` joins several callers' appends, `parts` has their sizes, as by `pack_sizes`.
    """

    journal: str
    writer: Natural
    sequence: Natural
    after: Natural
    since: Natural
    data: bytes
    conditions: Conditions | None = None
    stage: int = 0
    parts: bytes = b""
    verdict: Verdict | None = None

    @property
    def is_raw(self) -> bool:
        """Whether it has content, and states no stamp. A table must then have it checked."""
        return bool(self.data or self.stage) and not (self.conditions and self.conditions.table)


def pack_sizes(parts: list[bytes]) -> bytes:
    """Those of the parts with content. As bytes, they cost a broker nothing unless it looks."""
    sizes = list(filter(None, map(len, parts)))
    return struct.pack(f"<{len(sizes)}I", *sizes)


def unpack_sizes(packed: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(packed) // 4}I", packed)


class Appended(Message, tag=22):
    id: int
    begin: int
    end: int
    position: int


class Stage(Call, tag=23):
    """Add to a large append. Cancelling the id `stage` drops it."""

    stage: int
    data: bytes


class Commit(Call, tag=24):
    """Append every part's ACKs, or none. It is safe to repeat, and answers once all have landed.

    `acks` has those of all `parts` in turn, compressed by `codec`.
    """

    parts: Annotated[list[Part], msgspec.Meta(min_length=1, max_length=MAX_JOURNALS)]
    acks: Annotated[bytes, msgspec.Meta(max_length=MAX_PACKED_ACK_BYTES)]
    codec: Codec = Codec.NONE
    idempotency: Idempotency | None = None

    @property
    def name(self) -> str:
        """What chooses its coordinator. Writers of the same journals share appends to its log."""
        return self.idempotency.key if self.idempotency else self.parts[0].journal


class Recall(Call, tag=25):
    """What the transaction that committed with this key, in these journals' tables, left."""

    key: str
    journals: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_JOURNALS)]


# Reading.


class Read(Call, tag=30):
    """Send Data up to `end`, within `credit` bytes. Without `wait`, stop at what is at hand.

    With `delegate`, the Result may instead list stored fragments for the client to go on with.
    With `table`, it fails rather than send a byte that a later version of the table may govern.
    If it is `timed`, bytes from a spool come with their times. One `by_broker` may read a
    write-only journal.
    """

    journal: str
    offset: Natural
    end: Natural
    wait: bool
    credit: Natural
    zone: str = ""
    delegate: bool = False
    table: Stamp | None = None
    timed: bool = False
    by_broker: bool = False


class Data(Message, tag=31):
    id: int
    offset: int
    data: bytes
    times: bytes = b""


class Seek(Call, tag=35):
    """The Mark of one of these, or else of the head. While history is being counted, the answer
    to this call and the next two is None, and they are to be made again."""

    journal: str
    offset: Natural | None = None
    number: Natural | None = None
    time: int | None = None

    @property
    def is_for_head(self) -> bool:
        return self.offset is None and self.number is None and self.time is None


class ListMarks(Call, tag=36):
    """Some of the marks between two offsets, and the offset from which to ask for more."""

    journal: str
    offset: Natural
    end: Natural


class ReadTimes(Call, tag=37):
    """Packed times from an offset that has been read, and how far they hold."""

    journal: str
    offset: Natural
    end: Natural


class Credit(Message, tag=32):
    id: int
    bytes: Natural


class Stat(Call, tag=33):
    """With `settled`, first reach that revision of the keyspace, and finish the appends at hand."""

    journal: str
    settled: Natural = 0


class ListFragments(Call, tag=34):
    """`expire` says that the caller may go on to delete the files that are past retention."""

    journal: str
    offset: Natural
    sign_seconds: Annotated[float, msgspec.Meta(ge=0, le=MAX_SIGN_SECONDS)] = 0
    limit: Annotated[int, msgspec.Meta(ge=1, le=FRAGMENTS_PER_PAGE)] = FRAGMENTS_PER_PAGE
    expire: bool = False


# Operating.


class Flush(Call, tag=40):
    """Answer once the store has all before `end`, which must be committed."""

    journal: str
    end: Natural


class ResetHead(Call, tag=41):
    journal: str


class Suspend(Call, tag=42):
    journal: str
    force: bool


class Prune(Call, tag=43):
    """`after` is the end of the last file of the page before.

    With `deleted`, it is about the files of a journal that has no spec, and must have none.
    One that `erases` spares no transaction, and no index, so numbers begin again.
    """

    journal: str
    begin: Natural
    end: Natural | None
    before: float | None
    dry_run: bool
    after: Natural
    deleted: bool = False
    erases: bool = False


class Restore(Call, tag=44):
    store: str
    selector: Selector
    read_only: bool
    dry_run: bool
    after: str


class CheckStores(Call, tag=45):
    selector: Selector


class CheckStore(Call, tag=46):
    """With `delete_under`, also write and delete a file in that folder of the store."""

    url: str
    delete_under: str | None = None


class ConsumerKeys(Call, tag=47):
    """A request of `RemoteKeyspace`. One that changes anything must say that it `writes`."""

    request: bytes
    writes: bool


class Shrink(Call, tag=49):
    """Take the brokers that are live now for all that the cluster has."""


# Groups.


class GroupHeartbeat(Call, tag=70):
    group: str
    beat: Heartbeat


class ListGroups(Call, tag=71):
    """A page of those in the coordinators' log of this number, or else only `group`."""

    log: Annotated[int, msgspec.Meta(ge=0, lt=LOGS_PER_KIND)]
    after: str
    group: str = ""


class RewindGroup(Call, tag=72):
    """`request` tells a repeat from another rewind."""

    group: str
    request: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_LENGTH)]
    places: dict[str, Progress]


class DeleteGroup(Call, tag=73):
    group: str


# Between brokers.


class Fence(Call, tag=50):
    journal: str
    epoch: str


class Hand(Call, tag=51):
    """Join a proposed epoch, and answer once its tail is held."""

    journal: str
    handover: Handover
    plan: FilePlan


class Fetch(Call, tag=52):
    journal: str
    epoch: str
    offset: Natural
    end: Natural
    timed: bool = False


class Confirm(Call, tag=53):
    """Fails if the receiver has fenced this epoch."""

    journal: str
    epoch: str


class Withdraw(Message, tag=54):
    """This proposed epoch will never be recorded."""

    journal: str
    epoch: str


class Replicate(Message, tag=55):
    """The primary's watermark, and its next spool record if `record` is not empty.

    `table_revision` is that of the table's record by which the primary takes appends.
    """

    journal: str
    epoch: str
    watermark: int
    record: memoryview
    table_revision: int = 0


class Held(Message, tag=56):
    """A follower's progress. `watched` asks for each new watermark at once, for its readers."""

    journal: str
    epoch: str
    index: int
    known: int
    watched: bool


class Refused(Message, tag=57):
    journal: str
    epoch: str
    reason: str


class Stored(Message, tag=58):
    epoch: str
    fragment: Fragment


class ReportActivity(Call, tag=59):
    """The journals that this broker leads, for a peer's console."""


class CopyTail(Call, tag=60):
    """Put this part of a fenced spool in the store."""

    journal: str
    span: Span


ToBroker = (
    Ping
    | Cancel
    | Authorize
    | Narrow
    | Apply
    | ChangeTable
    | ListJournals
    | ListDeleted
    | Describe
    | ListBrokers
    | ViewCluster
    | Locate
    | Open
    | Append
    | Stage
    | Commit
    | Recall
    | Read
    | Credit
    | Seek
    | ListMarks
    | ReadTimes
    | Stat
    | ListFragments
    | Flush
    | ResetHead
    | Suspend
    | Prune
    | Restore
    | CheckStores
    | CheckStore
    | ConsumerKeys
    | Shrink
    | GroupHeartbeat
    | ListGroups
    | RewindGroup
    | DeleteGroup
    | CopyTail
    | Fence
    | Hand
    | Fetch
    | Confirm
    | Withdraw
    | Replicate
    | Stored
    | ReportActivity
)
FromBroker = Pong | Result | Failure | Appended | Data | Held | Refused
