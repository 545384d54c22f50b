"""What a shard needs of a table of timers."""

import abc
from collections.abc import Iterator, Mapping
from typing import Final

import msgspec

NAME = "newsreel_timers"
WALL: Final = 0
EVENT: Final = 1
CLOCKS = (WALL, EVENT)
_LISTING_PAGE = 4096

# A clock, and a time on it in unix microseconds.
Timer = tuple[int, int]
# A time and a name. A clock's timers ring in this order.
Turn = tuple[int, str]
FIRST_TURN: Turn = (-(1 << 62), "")
# None removes a timer.
Changes = Mapping[str, Timer | None]


class Extent(msgspec.Struct, frozen=True):
    """What `author` wrote between these offsets of a journal, which is so many `changes`."""

    author: str
    begin: int
    end: int
    changes: int


class Stored(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a checkpoint says of its table. With a `count` of 0, whatever that holds is void."""

    count: int = 0
    extent: Extent | None = None


class TimerTable(abc.ABC):
    """It is read only inside a transaction or a query, and only if it has timers.

    It is written just before a commit, so it is never rolled back.
    """

    def open(self, stored: Stored) -> None:  # noqa: B027
        """Called once the store has been promoted."""

    @abc.abstractmethod
    def get(self, name: str) -> Timer | None: ...

    @abc.abstractmethod
    def page(self, clock: int, first: Turn, size: int) -> list[Turn]:
        """The next timers of a clock from `first` on, in order."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Make the table if it is missing, and empty it."""

    @abc.abstractmethod
    def change(self, changes: Changes) -> int:
        """Returns how many timers it has gained."""

    def write(self, stored: Stored, changes: Changes) -> Stored:
        if not stored.count:
            self.clear()
        return Stored(stored.count + self.change(changes))

    def interrupt(self) -> None:  # noqa: B027
        """As for the store."""

    def close(self) -> None:  # noqa: B027
        pass


def after(turn: Turn) -> Turn:
    """The very next one that there can be."""
    return turn[0], turn[1] + "\0"


def turns(table: TimerTable, clock: int) -> Iterator[Turn]:
    first = FIRST_TURN
    while page := table.page(clock, first, _LISTING_PAGE):
        yield from page
        first = after(page[-1])
