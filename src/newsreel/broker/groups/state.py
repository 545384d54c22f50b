"""Groups' members, owners and progress, and the entries of the log that change them."""

import dataclasses
import math
from collections.abc import Iterator

import msgspec

from newsreel.model.groups import Interest, Progress

# Of the selectors that a group has been read by, it remembers the latest.
_MAX_SELECTORS = 100
_PARTITIONS_PER_ENTRY = 500
_SELECTOR_BYTES_PER_UNIT = 256


class Entry(msgspec.Struct, frozen=True, array_like=True):
    group: str


class Joined(Entry, frozen=True, tag="joined"):
    """Or a member's interest has changed."""

    member: str
    name: str
    lease: float
    interest: Interest


class Left(Entry, frozen=True, tag="left"):
    member: str


class Granted(Entry, frozen=True, tag="granted"):
    """To nobody, if `member` is empty. `generation` is the grant's id."""

    journals: list[str]
    member: str
    generation: int


class Progressed(Entry, frozen=True, tag="progressed"):
    progress: dict[str, Progress]


class Started(Entry, frozen=True, tag="started"):
    """All that this selector chooses has progress, so what it chooses later is new.

    That holds until the progress in `journal`, which is one of them, is deleted.
    """

    selector: str
    journal: str


class Rewound(Entry, frozen=True, tag="rewound"):
    request: str


class Deleted(Entry, frozen=True, tag="deleted"):
    journals: list[str]


AnyEntry = Joined | Left | Granted | Progressed | Started | Rewound | Deleted


@dataclasses.dataclass(slots=True)
class Partition:
    """`seen` and `cut` are its owner's word, which may be ahead of `progress` and is not logged."""

    progress: Progress
    owner: str = ""
    grant: int = 0
    seen: int = 0
    cut: int = 0


@dataclasses.dataclass(slots=True)
class Member:
    """A lease is not logged. It is for a new coordinator to begin it again."""

    name: str
    lease: float
    interest: Interest
    held: dict[str, None] = dataclasses.field(default_factory=dict)
    expires: float = math.inf
    is_stalled: bool = False


class Group:
    def __init__(self, name: str) -> None:
        self.name = name
        self.members: dict[str, Member] = {}
        self.partitions: dict[str, Partition] = {}
        self.selectors: dict[str, str] = {}
        self.last_rewind = ""
        self._interests = 0

    @property
    def size(self) -> int:
        """What it counts for against its coordinator's limit."""
        return len(self.partitions) + sum(map(_selector_size, self.selectors)) + self._interests

    def growth(self, member: str, interest: Interest) -> int:
        """What this member's new interest would add to the size."""
        known = self.members.get(member)
        return _interest_size(interest) - (_interest_size(known.interest) if known else 0)

    def apply(self, entry: AnyEntry) -> None:
        match entry:
            case Joined():
                self._interests += self.growth(entry.member, entry.interest)
                joining = Member(entry.name, entry.lease, entry.interest)
                self.members.setdefault(entry.member, joining).interest = entry.interest
            case Left() if entry.member in self.members:
                for journal in list(self.members[entry.member].held):
                    self._give(journal, "", 0)
                self._interests -= _interest_size(self.members.pop(entry.member).interest)
            case Granted() if not entry.member or entry.member in self.members:
                for journal in filter(self.partitions.__contains__, entry.journals):
                    self._give(journal, entry.member, entry.generation)
            case Progressed():
                for journal, progress in entry.progress.items():
                    self.partitions.setdefault(journal, Partition(progress)).progress = progress
            case Started():
                self.selectors[entry.selector] = entry.journal
                if len(self.selectors) > _MAX_SELECTORS:
                    del self.selectors[next(iter(self.selectors))]
            case Rewound():
                self.last_rewind = entry.request
            case Deleted():
                for journal in filter(self.partitions.__contains__, entry.journals):
                    self._give(journal, "", 0)
                    del self.partitions[journal]
                known = self.selectors.items()
                self.selectors = {key: one for key, one in known if one in self.partitions}

    def entries(self) -> list[AnyEntry]:
        """Those that make it again."""
        name, partitions = self.name, self.partitions
        progress = [(journal, one.progress) for journal, one in partitions.items()]
        entries: list[AnyEntry] = [
            Progressed(name, dict(progress[at : at + _PARTITIONS_PER_ENTRY]))
            for at in range(0, len(progress), _PARTITIONS_PER_ENTRY)
        ]
        for id, member in self.members.items():
            entries.append(Joined(name, id, member.name, member.lease, member.interest))
            entries += (Granted(name, [one], id, partitions[one].grant) for one in member.held)
        entries += (Started(name, *pair) for pair in self.selectors.items())
        return [*entries, Rewound(name, self.last_rewind)]

    def _give(self, journal: str, owner: str, grant: int) -> None:
        old = self.partitions[journal]
        if old.owner:
            del self.members[old.owner].held[journal]
        self.partitions[journal] = Partition(old.progress, owner, grant)
        if owner:
            self.members[owner].held[journal] = None


class Groups:
    """All the groups of one coordinator. `generation` counts their grants."""

    has_duties = False

    def __init__(self) -> None:
        self.groups: dict[str, Group] = {}
        self.generation = 0
        self.size = 0

    def get(self, name: str) -> Group:
        """One that does not exist is empty."""
        return self.groups.get(name) or Group(name)

    def apply(self, entry: AnyEntry) -> None:
        group = self.get(entry.group)
        self.size -= group.size
        group.apply(entry)
        if isinstance(entry, Granted):
            self.generation = max(self.generation, entry.generation)
        if group.members or group.partitions:
            self.groups[group.name] = group
            self.size += group.size
        else:
            self.groups.pop(group.name, None)

    def snapshot(self) -> Iterator[AnyEntry]:
        for group in self.groups.values():
            yield from group.entries()
        yield Granted("", [], "", self.generation)


def _selector_size(selector: str) -> int:
    return 1 + len(selector) // _SELECTOR_BYTES_PER_UNIT


def _interest_size(interest: Interest) -> int:
    return _selector_size(interest.selector) + len(interest.journals)
