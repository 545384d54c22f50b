"""Reads one member's share of the journals, and passes a table's cuts only with the others."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from newsreel.client.journals import seek
from newsreel.messages.options import SubscribeOptions
from newsreel.messages.position import JournalPosition
from newsreel.messages.subscribe.blocks import Blocks, Owed
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.order import last_cut
from newsreel.messages.subscribe.poller import Poller
from newsreel.messages.subscribe.reader import Track
from newsreel.model.table import Cut
from newsreel.model.values import Journal


class SharePoller(Poller):
    """`reached` has, by journal, the version of the last cut that it has handed all over up to.

    `hidden` has each journal's transactions that are to be left out.
    """

    def __init__(self, ports: Ports, selector: str, options: SubscribeOptions) -> None:
        super().__init__(ports, selector, options, assigned={})
        self.reached: dict[str, int] = {}
        self.hidden: Mapping[str, Sequence[tuple[int, int]]] = {}
        self.last_journal = ""
        self._passed: Mapping[str, int] = {}

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    async def end_numbers(self) -> dict[str, int]:
        seeks = (seek(self._ports.client, name, offset=end) for name, end in self._ends.items())
        marks = await asyncio.gather(*seeks)
        return {name: mark.number or 0 for name, mark in zip(self._ends, marks, strict=True)}

    def assign(self, numbers: Mapping[str, int | None]) -> None:
        self.reached = {name: cut for name, cut in self.reached.items() if name in numbers}
        super().assign(numbers)

    def let_pass(self, cuts: Mapping[str, int]) -> None:
        """By table's id, the last cut that the whole group has reached."""
        if cuts != self._passed:
            self._passed = cuts
            if self._running:
                self._feed.plan_again()

    def _start(self, journal: Journal) -> JournalPosition:
        start = super()._start(journal)
        return replace(start, hidden=sorted({*start.hidden, *self.hidden[journal.name]}))

    def _deliver(self, blocks: Blocks, owed: Owed) -> tuple[Any, int]:
        self.last_journal = blocks.journal
        return super()._deliver(blocks, owed)

    def _next_cut(self, table: str, tracks: Sequence[Track]) -> tuple[Cut | None, set[str]]:
        if not table or not (record := self._records[table]).cuts:
            return None, set()
        for name, track in self._tracks.items():
            if track.table == table:
                self.reached[name] = last_cut(record.cuts, name, track.fetched, track.cursor.owes)
        names = [track.journal.name for track in tracks]
        passed = min([self._passed.get(record.id, 0), *(self.reached[name] for name in names)])
        cut = next((one for one in record.cuts if one.version > passed), None)
        return cut, {name for name in names if cut and self.reached[name] < cut.version}

    def _admit(self, journals: Sequence[Journal]) -> None:
        """A table that is made again is read from its beginning, as any new partitions are."""
