"""Prunes journals by their retention, and tells mounts what their own clusters have pruned."""

import asyncio
import functools
import math

from msgspec.structs import replace

from newsreel.broker.broker import Broker
from newsreel.broker.journal import JournalState
from newsreel.broker.storage.calls import Work
from newsreel.broker.storage.pruning import expire
from newsreel.model.errors import NewsreelError
from newsreel.model.spec import Flags, JournalSpec
from newsreel.store import notes
from newsreel.store.fragments import PAGE_FILES
from newsreel.store.layout import DAY_SECONDS

_TENDED_AT_ONCE = 256
# Where each round has to list everything, files may outstay their retention by this share of it.
_MOST_LATE = 0.01


class Retention:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._context = context = broker.context
        # When each journal with a retention or a mount is next to be tended.
        self._due: dict[str, float] = {}
        self._tending: dict[str, asyncio.Task[None]] = {}
        for name in context.specs:
            self._on_spec_change(name)
        context.specs.on_change(self._on_spec_change)
        context.epochs.on_change(self._on_record_change)

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(1)
                self._tend_due()
        finally:
            for task in self._tending.values():
                task.cancel()

    def _tend_due(self) -> None:
        now = self._context.env.monotonic()
        self._tending = {name: task for name, task in self._tending.items() if not task.done()}
        for name, due in self._due.items():
            if due > now or name in self._tending or (spec := self._context.spec(name)) is None:
                continue
            if not self._context.looks_after(name):
                # So the journals that a failover brings here are not all due at once.
                self._due[name] = now + self._context.env.random.random() * _period(spec)
            elif len(self._tending) < _TENDED_AT_ONCE:
                self._due[name] = math.inf
                self._tending[name] = asyncio.create_task(self._tend(spec))

    def _on_spec_change(self, name: str) -> None:
        spec = self._context.spec(name)
        if spec is not None and (spec.fragment.retention or spec.flags == Flags.O_RDONLY):
            self._due[name] = -math.inf
        else:
            self._due.pop(name, None)

    def _on_record_change(self, name: str) -> None:
        """A journal that had no files may now get some."""
        spec = self._context.spec(name)
        if spec is not None and spec.fragment.retention:
            self._tend_within(name, spec.fragment.retention)

    def _tend_within(self, name: str, seconds: float) -> None:
        if name in self._due:
            self._due[name] = min(self._due[name], self._context.env.monotonic() + seconds)

    async def _tend(self, spec: JournalSpec) -> None:
        journal, pause = self._broker.journal(spec.name), _period(spec)
        try:
            if journal.record.number:
                pause = await _prune(journal, spec) if spec.fragment.retention else DAY_SECONDS
            elif self._context.is_mounted(spec.name) and spec.fragment.stores:
                await _follow_note(journal)
        except NewsreelError as error:
            self._context.warn(f"apply the retention of {spec.name!r}", error)
        finally:
            self._tend_within(spec.name, pause)


def _period(spec: JournalSpec) -> float:
    return min(spec.fragment.refresh_interval, spec.fragment.retention or math.inf)


async def _prune(journal: JournalState, spec: JournalSpec) -> float:
    """Returns how long there will be no more to prune."""
    retention, period = spec.fragment.retention, _period(spec)
    oldest, listed = await expire(journal, journal.context.env.time() - retention)
    pages = listed // PAGE_FILES + 1
    if oldest is None:
        record = journal.record
        oldest = journal.context.env.time() if record.members or record.unstored else math.inf
    # Once a day in any case, since older files can be copied in.
    quiet = min(oldest + retention - journal.context.env.time(), DAY_SECONDS * pages)
    return max(period, min(period * pages, retention * _MOST_LATE), quiet)


async def _follow_note(journal: JournalState) -> None:
    """What the journal's own cluster pruned must not read as lost here."""
    store = journal.context.stores(journal.name)[0]
    read = functools.partial(notes.read_journal_note, store, journal.name)
    if (note := await journal.context.in_store(Work.UPKEEP, [store], read)) is not None:
        gaps, journal.listing.written_by = note.gaps, note.spec.fragment
        await journal.update_record(lambda r: None if r.number else replace(r, gaps=gaps))
    context, table = journal.context, journal.context.tables.of(journal.name)
    # One partition follows for its table, whose other changes need not wait for a new file.
    if table and journal.name == next(filter(context.is_mounted, table.partitions), ""):
        await context.follow_table(journal.name)
