"""What is known of one journal's files, kept up to date with as few requests as will do.

A part of the listing can show that a file is there. That a file which should be there is not,
only the whole listing shows: the file might lie in any folder.
"""

import abc
import asyncio
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from newsreel.model.environment import SYSTEM, Environment
from newsreel.model.fragment import LAST_OFFSET, Fragment
from newsreel.model.gaps import Range, subtract
from newsreel.store.fragments import PAGE_FILES, list_fragments
from newsreel.store.index import FragmentIndex
from newsreel.store.layout import Layout, Window

T = TypeVar("T")

# To list so few again costs no more than to ask for the newest.
_FEW_FILES = 100
# A follower lists everything after this many polls for each page, to see what its guesses missed.
_POLLS_PER_PAGE = 10
_ADDED_PER_TURN = 250


class Listing(abc.ABC):
    def __init__(self, journal: str, env: Environment = SYSTEM) -> None:
        self._env = env
        self.index = FragmentIndex()
        self._journal = journal
        self._listing: asyncio.Task[None] | None = None
        self._added_meanwhile: list[Fragment] | None = None
        self._searching = asyncio.Lock()
        self._indexed_stores: tuple[str, ...] | None = None
        # Of the last whole listing.
        self._began_at = -math.inf
        self._took_seconds = 0.0
        self._basis: tuple[object, tuple[str, ...]] | None = None
        self._polls_since = 0
        self._polled_at = self._searched_at = -math.inf

    @abc.abstractmethod
    def _stores(self) -> tuple[str, ...]:
        """The one that is written comes first."""

    @abc.abstractmethod
    def _revision(self) -> object:
        """It changes when files may have come or gone otherwise than at the journal's end."""

    @abc.abstractmethod
    def layout(self) -> Layout: ...

    @abc.abstractmethod
    async def _run(self, stores: Sequence[str], function: Callable[[], T], *, long: bool) -> T: ...

    async def _before_showing(self, end: int) -> None:  # noqa: B027
        """Files up to `end` have been listed, and are about to get into the index."""

    @property
    def pages(self) -> int:
        return len(self.index) // PAGE_FILES + 1

    @property
    def was_whole(self) -> bool:
        return self._basis is not None

    def is_fresh(self, max_age_seconds: float) -> bool:
        """Whether everything was listed this recently, and under today's revision."""
        recent = self._env.monotonic() - self._began_at < max_age_seconds
        return recent and self._basis == self._present_basis()

    def add(self, fragment: Fragment) -> None:
        self._indexed_stores = self._indexed_stores or self._stores()
        self.index.add(fragment)
        if self._added_meanwhile is not None:
            self._added_meanwhile.append(fragment)

    def lacking(self, ranges: Iterable[Range]) -> list[Range]:
        return [part for one in ranges for part in self.index.missing(*one)]

    def page(self, offset: int, limit: int, without: Iterable[Range]) -> list[Fragment]:
        """Like the index's, less the files that lie wholly in these ranges."""
        found: list[Fragment] = []
        for begin, end in subtract([(offset, LAST_OFFSET)], without):
            begin = max(begin, found[-1].end) if found else begin
            found += self.index.page(begin, limit - len(found), end)
        return found

    async def refresh(self, max_age_seconds: float = 0.0) -> None:
        """List everything, unless that was done this recently and under today's revision.

        A listing outlives its callers: one that takes longer than they wait would never end.
        """
        since = self._env.monotonic()
        if self._listing is not None:
            # It began before this call, so neither its files nor its failure need be ours.
            await asyncio.wait([self._listing])
        if max_age_seconds:
            since -= self._paced(max_age_seconds)
        if self._began_at >= since and self._basis == self._present_basis():
            return
        if self._listing is None:
            self._listing = _outliving(asyncio.create_task(self._list()))
        await asyncio.shield(self._listing)

    async def revisit(self, max_age_seconds: float) -> None:
        """Notice, in time, what others did to files that were listed before."""
        due = self._env.monotonic() - self._began_at > self._paced(max_age_seconds)
        if self._has_moved() or (self.was_whole and (due or self.pages == 1)):
            await self.refresh(max_age_seconds)

    async def find(
        self, ranges: Sequence[Range], max_age_seconds: float = 0.0, *, thorough: bool = True
    ) -> None:
        """Get the files of these ranges into the index. What it then lacks, the stores lack.

        Unless `thorough`, it looks only where they ought to be.
        """
        recent = self._env.monotonic() - self._searched_at < max_age_seconds
        if not self.lacking(ranges) or (recent and self._basis == self._present_basis()):
            return
        await asyncio.shield(_outliving(asyncio.create_task(self._search(ranges))))
        if thorough and self.lacking(ranges):
            await self.refresh(max_age_seconds)
            self._searched_at = self._env.monotonic()

    async def follow(self, max_age_seconds: float = 0.0) -> None:
        """Get the newest files of a journal that someone else writes."""
        since = self._env.monotonic() - max_age_seconds
        async with self._searching:
            began, now = self._env.monotonic(), self._env.time()
            if self._polled_at >= since and not self._has_moved():
                return
            last, windows = self.index.find(self.index.end - 1), []
            due = self._polls_since >= _POLLS_PER_PAGE * self.pages
            few = len(self.index) <= _FEW_FILES
            if last is not None and self.was_whole and not (due or few or self._has_moved()):
                windows = self.layout().after(last, now - (began - self._polled_at), now)
            for window in windows:
                await self.look(window)
            if windows:
                self._polled_at = began
                self._polls_since += 1
                return
        await self.refresh(0 if due else max_age_seconds)

    def pages_per_poll(self) -> int:
        """One, unless new files may lie anywhere. Whoever polls waits so many times longer."""
        last, now = self.index.find(self.index.end - 1), self._env.time()
        return 1 if last is None or self.layout().after(last, now, now) else self.pages

    async def look(self, window: Window, *, long: bool = False) -> None:
        """Add a window's files, from the store that is written."""
        stores = self._stores()[:1]
        listing = functools.partial(list_fragments, stores, self._journal, window)
        await self.add_all(await self._run(stores, listing, long=long))

    async def add_all(self, files: Sequence[Fragment]) -> None:
        await self._before_showing(max((file.end for file in files), default=0))
        for count, file in enumerate(files, 1):
            self.add(file)
            if count % _ADDED_PER_TURN == 0:
                await asyncio.sleep(0)

    async def _search(self, ranges: Sequence[Range]) -> None:
        async with self._searching:
            if not (lacking := self.lacking(ranges)):
                return
            begin, end = min(lacking)[0], max(lacking)[1]
            layout, now, before = self.layout(), self._env.time(), self.index.find(begin - 1)
            windows = layout.after(before, 0, now) if before else layout.around(begin, now)
            for step, window in enumerate(windows):
                # A step that may be long must not hold up the short ones of other journals.
                await self.look(window._replace(enough=end), long=step > 0 or end > begin + 1)
                if not self.lacking(ranges):
                    return

    def _paced(self, max_age_seconds: float) -> float:
        """However long the journal, it costs one page in this time, and a tenth of a thread."""
        return max(max_age_seconds * self.pages, 10 * self._took_seconds)

    def _has_moved(self) -> bool:
        return self._indexed_stores not in (None, self._stores())

    def _present_basis(self) -> tuple[object, tuple[str, ...]]:
        return self._revision(), self._stores()

    async def _list(self) -> None:
        began_at = self._env.monotonic()
        added = self._added_meanwhile = []
        try:
            _, stores = basis = self._present_basis()
            index = await self._run(
                stores, lambda: FragmentIndex(list_fragments(stores, self._journal)), long=True
            )
            await self._before_showing(index.end)
        finally:
            self._added_meanwhile = self._listing = None
        self._took_seconds = self._env.monotonic() - began_at
        for fragment in added:
            index.add(fragment)
        self.index = index
        self._listed_whole(began_at, basis)

    def _listed_whole(self, began_at: float, basis: tuple[object, tuple[str, ...]]) -> None:
        self._began_at = self._polled_at = self._searched_at = began_at
        self._basis, self._indexed_stores, self._polls_since = basis, basis[1], 0


def _outliving(task: asyncio.Task[None]) -> asyncio.Task[None]:
    # Nobody may be left to look at its failure.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
