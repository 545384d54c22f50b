"""What a member holds, and how far it is with each. It has no I/O or clock."""

import dataclasses
import math
from collections.abc import Container

from newsreel.model.groups import Report, Standing


@dataclasses.dataclass(slots=True, eq=False)
class Holding:
    """Numbers of next records: `committed` <= `done` <= `seen` <= `handed`.

    A message is seen once the next is asked for. One that is not `is_active` hands out no more.
    """

    grant: int
    hidden: tuple[tuple[int, int], ...]
    committed: int
    done: int
    seen: int
    handed: int
    cut: int
    is_recalled: bool = False
    is_active: bool = True


class Holdings:
    """It may hand out messages until `expires`. `version` rises when what is active changes.

    `lost` has the journals that went while it had handed out more than was committed.
    """

    def __init__(self, lease: float, auto_commit: bool) -> None:
        self.held: dict[str, Holding] = {}
        self.lost: set[str] = set()
        self.expires = -math.inf
        self.version = 0
        self.has_news = False
        self._lease = lease
        self._auto_commit = auto_commit
        self._unseen: dict[Holding, None] = {}

    def active(self) -> dict[str, Holding]:
        return {journal: one for journal, one in self.held.items() if one.is_active}

    def hand(self, holding: Holding, number: int) -> None:
        """The records before `number` are with the user, or were skipped."""
        if number > holding.handed:
            holding.handed = number
            self._unseen[holding] = None

    def ask(self) -> None:
        """The user is through with all that was handed out."""
        for holding in self._unseen:
            if holding.is_active:
                holding.seen = holding.handed
                if self._auto_commit:
                    holding.done = holding.handed
                    if holding.is_recalled:
                        self._let_go(holding)
        self._unseen.clear()
        if self.lost and self._auto_commit:
            self.lost.clear()

    def finish(self) -> None:
        """All that was handed out is done."""
        for holding in self.active().values():
            holding.done = holding.seen = holding.handed
            if holding.is_recalled:
                self._let_go(holding)

    def reports(self) -> dict[str, Report]:
        """A release follows its last commit's answer, so that the fate of that is known."""
        self.has_news = False
        return {
            journal: Report(
                one.grant,
                one.done,
                one.seen,
                one.cut,
                not one.is_active and one.committed >= one.done,
            )
            for journal, one in self.held.items()
        }

    def answered(self, sent_at: float, standing: Standing) -> None:
        """The coordinator's lease began no sooner than the heartbeat was sent."""
        self.expires = sent_at + self._lease if standing.version else -math.inf
        for journal, holding in list(self.held.items()):
            if (grant := standing.grants.get(journal)) is None or grant.id != holding.grant:
                self._drop(journal)
        for journal, grant in standing.grants.items():
            number, hidden, cut = grant.progress.number, grant.progress.hidden, grant.progress.cut
            if journal not in self.held:
                self.held[journal] = Holding(grant.id, hidden, number, number, number, number, cut)
                self.version += 1
            holding = self.held[journal]
            holding.committed, holding.is_recalled = number, grant.is_recalled
            if holding.is_recalled and holding.done == holding.handed:
                self._let_go(holding)
            self.has_news |= not holding.is_active

    def give_up(self, wanted: Container[str], is_stalled: bool) -> None:
        """Let go of what is recalled and cannot wait for the user."""
        for journal, holding in self.held.items():
            if holding.is_recalled and (is_stalled or journal not in wanted):
                if holding.handed > holding.done:
                    self.lost.add(journal)
                    holding.handed = holding.seen = holding.done
                self._let_go(holding)

    def reach(self, holding: Holding, cut: int) -> None:
        """All before the cut of this version has been seen."""
        if cut > holding.cut:
            holding.cut, self.has_news = cut, True

    def _let_go(self, holding: Holding) -> None:
        if holding.is_active:
            holding.is_active, self.has_news = False, True
            self.version += 1

    def _drop(self, journal: str) -> None:
        holding = self.held.pop(journal)
        if holding.handed > holding.committed:
            self.lost.add(journal)
        self.version += holding.is_active
        holding.is_active = False
