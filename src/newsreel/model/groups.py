"""What the members of a group and its coordinator tell each other."""

from typing import Annotated

import msgspec

from newsreel.model.errors import GroupNotFoundError
from newsreel.model.names import TOKEN_PUNCTUATION, check_text

LEASE_SECONDS = 10.0
MIN_LEASE_SECONDS, MAX_LEASE_SECONDS = 1.0, 300.0
MAX_IDLE_SECONDS = 300.0
MAX_MEMBERS = 1000
MAX_PARTITIONS = 10_000
# Of all its partitions' names, so that whatever is said about a group fits one entry or frame.
MAX_PARTITION_NAME_BYTES = 2 << 20
MAX_SELECTOR_BYTES = 1 << 20
MAX_HIDDEN = 100
MAX_NAME_BYTES = 255
MAX_ID_LENGTH = 64
# The kind of its coordinators' logs.
KIND = "groups"

_Natural = Annotated[int, msgspec.Meta(ge=0)]
_Short = Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)]


class Progress(msgspec.Struct, frozen=True, array_like=True):
    """A group's place in a journal: the `number` of the next record to be done.

    `table` is the id of the journal's table, if it has one. `cut` is the version of that table's
    last cut before which all is known to be done. `hidden` has the transactions that the group's
    start fell within, by producer and beginning, which its readers leave out.
    """

    number: _Natural
    table: _Short = ""
    cut: _Natural = 0
    hidden: Annotated[tuple[tuple[int, int], ...], msgspec.Meta(max_length=MAX_HIDDEN)] = ()


class Report(msgspec.Struct, frozen=True, array_like=True):
    """What a member has made of the partition that it was given as `grant`.

    The records before `done` are to be committed. It has been through those before `seen`, and so
    through all before the `cut` of that version. With `release` it hands out no more of them.
    """

    grant: int
    done: _Natural
    seen: _Natural
    cut: _Natural = 0
    release: bool = False


class Interest(msgspec.Struct, frozen=True):
    """The `journals` that a member would read, each with its table's id.

    `selector` is what chose them. `version` rises with each change.
    """

    version: int
    selector: str
    journals: dict[str, _Short]


class Heartbeat(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that a member has to say. It is safe to repeat, and may come late.

    `member` is a secret, and `name` is what listings show. With an `interest`, it joins if it is
    no member. `starts` are for journals that the last answer called unstarted. A member that
    `is_stalled` keeps only what no other can take. With `watch`, it is told how far others are.
    """

    member: _Short
    name: _Short = ""
    lease: Annotated[float, msgspec.Meta(ge=MIN_LEASE_SECONDS, le=MAX_LEASE_SECONDS)]
    interest: Interest | None = None
    starts: dict[str, Progress] = {}
    reports: dict[str, Report] = {}
    is_stalled: bool = False
    watch: bool = False
    leave: bool = False


class Grant(msgspec.Struct, frozen=True, array_like=True):
    """A partition is its holder's for as long as answers name it with this `id`.

    No id is given twice. One that `is_recalled` should be released, since another is to have it.
    """

    id: int
    progress: Progress
    is_recalled: bool = False


class Standing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The answer to a heartbeat. `version` is that of the member's interest, or 0 for no member.

    The group has no progress in the `unstarted` journals. Those that a selector which it
    remembers has come to choose are `new`.
    `cuts` has, by table's id, the last cut that all have reached. `seen` is for those who watch.
    It `is_settling` while the member waits for another, for a partition or at a cut.
    """

    version: int = 0
    grants: dict[str, Grant] = {}
    unstarted: list[str] = []
    new: list[str] = []
    cuts: dict[str, int] = {}
    seen: dict[str, int] = {}
    is_settling: bool = False


class Outline(msgspec.Struct, frozen=True):
    """A group as its coordinator has it. `owners` has members' names, by journal.

    Its selectors choose the `new` journals too, in which it has no progress yet.
    """

    name: str
    members: list[str]
    progress: dict[str, Progress]
    owners: dict[str, str]
    new: list[str] = []


def check_group_name(name: str) -> None:
    check_text("group name", name, TOKEN_PUNCTUATION, 1, MAX_NAME_BYTES)


def no_group(name: str) -> GroupNotFoundError:
    return GroupNotFoundError(
        f"there is no group {name!r}. `newsreel groups list` shows those that exist."
    )
