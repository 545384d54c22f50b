"""What a broker knows of one journal's files in its stores."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from newsreel.broker.context import Context
from newsreel.broker.spool.epoch import Spool
from newsreel.broker.storage.calls import Work
from newsreel.model.epoch import EpochRecord, Span
from newsreel.model.fragment import LAST_OFFSET, Fragment
from newsreel.model.gaps import Range, intersect, pruned_ranges, subtract
from newsreel.model.spec import Flags, FragmentSpec
from newsreel.store import listing
from newsreel.store.fragments import PAGE_FILES, list_fragments
from newsreel.store.layout import DAY_SECONDS, Layout, Window, exactly

T = TypeVar("T")

# Where to look for a journal's last file, in days before now.
_AGES = (1, 32, 1024, 32768)


class BrokerListing(listing.Listing):
    def __init__(self, context: Context, journal: str) -> None:
        super().__init__(journal, context.env)
        self._context = context
        # A mount's spec was copied once, and its own cluster may name files otherwise by now.
        self.written_by: FragmentSpec | None = None

    def layout(self) -> Layout:
        spec = self._context.spec(self._journal)
        foreign = self.written_by if self._context.is_mounted(self._journal) else None
        return Layout(self._journal, foreign or (spec.fragment if spec else FragmentSpec()))

    async def find_from(self, offset: int, stored_end: int, *, with_pruned: bool) -> None:
        """Learn of every file from `offset` on. This cluster has stored none beyond `stored_end`.

        `with_pruned` is for gazctl, which itself deletes the files that count as pruned.
        """
        record, spec = self._context.record(self._journal), self._context.spec(self._journal)
        max_age = (spec.fragment if spec else FragmentSpec()).refresh_interval
        pruned = pruned_ranges(record.gaps)
        asked = intersect(pruned, (offset, LAST_OFFSET)) if with_pruned else []
        if self.lacking(asked) != asked:
            await self.refresh()
        elif not self.was_whole and not subtract([(0, offset)], pruned):
            await self.refresh(max_age)
        if not record.number or (spec and spec.flags == Flags.O_RDONLY):
            await self.follow(max_age)
        await self.revisit(max_age)
        wanted = [(offset, max(stored_end, self.index.end))]
        await self.find(subtract(wanted, _explained(record)), max_age)

    async def find_spans(
        self, record: EpochRecord, spans: list[Span], spools: Mapping[str, Spool]
    ) -> None:
        """Learn what is stored of these spans. A whole spool says where its own files would be."""
        unknown = []
        for span in spans:
            ranges = subtract([(span.begin, span.end)], pruned_ranges(record.gaps))
            if (spool := spools.get(span.epoch)) is not None and spool.intact:
                ranges = subtract(ranges, await self._look_for(spool, ranges))
            unknown += ranges
        await self.find(unknown)

    async def find_spools(self, record: EpochRecord, spools: list[Spool]) -> None:
        """Learn what is stored of those bytes of old spools that nobody is to upload."""
        unknown = []
        for spool in spools:
            ranges = subtract(intersect(spool.ranges, (0, record.start)), _explained(record))
            await self._look_for(spool, ranges)
            unknown += ranges
        await self.find(unknown)

    async def peek(self) -> bool:
        """List one page of each store, in the threads of openings. True if that was everything."""
        began_at, basis = self._env.monotonic(), self._present_basis()
        files = await self._first_page(basis[1], Window())
        whole = len(files) < PAGE_FILES
        if whole and self.index.end > max((file.end for file in files), default=0):
            await self.refresh()  # Files have gone, which a part of a listing does not show.
        elif whole and len(self.index) == len(files):
            self._listed_whole(began_at, basis)
        return whole

    async def look_beyond(self, head: int) -> bool:
        """Find a file beyond `head`, in the threads of openings. False if one may have been missed.

        Files are taken to be named by today's template.
        """
        layout, now, stores = self.layout(), self._env.time(), self._stores()[:1]
        last = self.index.find(head - 1)
        if windows := layout.after(last, 0, now) if last else []:
            pages = [await self._first_page(stores, window) for window in windows]
            return all(len(page) < PAGE_FILES for page in pages)
        if not layout.ordered:
            for window in layout.newest(head, now):
                await self._first_page(stores, window)
            return await self.peek()
        counts: dict[Window, int] = {}

        async def count(since: float) -> int:
            [window] = layout.since(head, since, now)
            if window not in counts:
                counts[window] = len(await self._first_page(stores, window))
            return counts[window]

        # A window that is neither empty nor cut short has the last file.
        late = now + DAY_SECONDS
        for early in (now - days * DAY_SECONDS for days in _AGES):
            if found := await count(early):
                break
            late = early
        while found == PAGE_FILES and self.index.end <= head and late - early > 1:
            middle = (early + late) / 2
            if some := await count(middle):
                early, found = middle, some
            else:
                late = middle
        return True

    async def _first_page(self, stores: Sequence[str], window: Window) -> list[Fragment]:
        page = functools.partial(list_fragments, stores, self._journal, window._replace(enough=0))
        files = await self._context.in_store(Work.OPEN, stores, page)
        await self.add_all(files)
        return files

    async def _look_for(self, spool: Spool, ranges: list[Range]) -> list[Range]:
        """Returns the ranges of the spool's files that were looked for."""
        lacking = self.lacking(ranges)
        files = [
            (file.begin, parts[-1][1], file.plan.postfix_template, file.plan.first_append_time)
            for file in spool.files
            if file.plan and (parts := intersect(lacking, (file.begin, file.end)))
        ]
        for window in exactly(self._journal, files):
            await self.look(window)
        return [(begin, end) for begin, end, *_ in files]

    async def _before_showing(self, end: int) -> None:
        """A mount's new files may need a version of its table that this cluster has yet to see."""
        if end > self.index.end and self._context.is_mounted(self._journal):
            await self._context.follow_table(self._journal)

    def _stores(self) -> tuple[str, ...]:
        return self._context.stores(self._journal)

    def _revision(self) -> int:
        return self._context.epochs.revision(self._journal)

    async def _run(self, stores: Sequence[str], function: Callable[[], T], *, long: bool) -> T:
        return await self._context.in_store(Work.LIST if long else Work.LOOK, stores, function)


def _explained(record: EpochRecord) -> list[Range]:
    """Where the store is not expected to have files."""
    return [*pruned_ranges(record.gaps), *((span.begin, span.end) for span in record.unstored)]
