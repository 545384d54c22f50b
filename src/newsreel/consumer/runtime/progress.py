"""How far a primary has got, for the loop's side of a shard."""

import asyncio
import dataclasses
from collections.abc import Mapping

from newsreel.model.errors import UnavailableError


@dataclasses.dataclass
class Counters:
    """Since the shard came to this process. Only what was committed counts."""

    transactions: int = 0
    messages: int = 0
    read_bytes: int = 0
    dead_letters: int = 0
    consuming_seconds: float = 0.0
    committing_seconds: float = 0.0

    def add(self, other: "Counters") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


class ShardMovedError(UnavailableError):
    """This process has stopped being the shard's primary. Ask again."""


class Committed:
    """Offsets of the transactions whose output is visible. It belongs to the loop."""

    def __init__(self, shard: str) -> None:
        self.read_through: dict[str, int] = {}
        self.publish_at: dict[str, int] = {}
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

    async def reach(self, offsets: Mapping[str, int]) -> None:
        while any(self.read_through.get(name, 0) < offset for name, offset in offsets.items()):
            if self._ended:
                raise moved(self._shard)
            await self._advanced.wait()


def moved(shard: str) -> ShardMovedError:
    return ShardMovedError(f"the shard {shard!r} is changing its primary. Try again soon.")
