"""Finding the message that made a batch raise: it is consumed again, one message at a time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Verdict(NamedTuple):
    """Of a message that raised alone. It is `guilty` if the error is of a kind that blames it."""

    reason: str
    guilty: bool


class Suspects:
    """What is learnt stays until a commit has passed it, so every failure narrows the search."""

    def __init__(self) -> None:
        # Whether the open transaction has set a culprit aside.
        self.passed = False
        self._by_journal: dict[str, dict[int, Verdict | None]] = {}

    def accuse(self, journal: str, offsets: Sequence[int], verdict: Verdict | None = None) -> None:
        self._by_journal.setdefault(journal, {}).update(dict.fromkeys(offsets, verdict))
        self.passed = False

    def pardon(self, journal: str, offset: int) -> None:
        """Let the application try this message again."""
        if offset in self._by_journal.get(journal, ()):
            self._by_journal[journal][offset] = None

    def are_in(self, journal: str) -> bool:
        return journal in self._by_journal

    def verdict(self, journal: str, offset: int) -> Verdict | None:
        return self._by_journal[journal].get(offset)

    def batch_size(self, journal: str, offsets: Sequence[int]) -> int:
        """How many of these next messages may go together."""
        suspected = self._by_journal[journal]
        return next((at or 1 for at, one in enumerate(offsets) if one in suspected), len(offsets))

    def committed(self, read_through: Mapping[str, int]) -> None:
        self.passed = False
        for journal, suspected in list(self._by_journal.items()):
            # A message before this offset is consumed, unless its own transaction is still open.
            # Then it is merely accused again.
            for offset in [one for one in suspected if one < read_through.get(journal, 0)]:
                del suspected[offset]
            if not suspected:
                del self._by_journal[journal]
