"""Answers a client from a store alone, with no broker: what is stored can be listed and read."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TypeVar, cast

from newsreel.client.bucket_tables import BucketTables
from newsreel.client.stored import read_pieces, read_stored
from newsreel.model.epoch import Gap
from newsreel.model.errors import (
    ArchivedError,
    BlobNotFoundError,
    ClosedError,
    DamagedDataError,
    InvalidInputError,
    JournalNotFoundError,
    NewerFormatError,
    NotAllowedError,
    UnavailableError,
    suggestion,
)
from newsreel.model.fragment import LAST_OFFSET, Fragment
from newsreel.model.gaps import gap_error, intersect, pruned_ranges, subtract
from newsreel.model.spec import JournalSpec
from newsreel.model.table import Stamp
from newsreel.model.values import Chunk, ClusterView, Head
from newsreel.records.seeker import Query, Seeker
from newsreel.records.segments import Job
from newsreel.store import notes
from newsreel.store.base import Blob
from newsreel.store.fragments import signed
from newsreel.store.layout import Layout
from newsreel.store.listing import Listing
from newsreel.store.notes import JournalNote
from newsreel.store.urls import normalise
from newsreel.wire import messages as wire

T = TypeVar("T")

# A follower waits this share of the time since its last news, up to `refresh_interval`.
_POLL_SHARE_OF_IDLE = 0.5
_LEAST_POLL_SECONDS = 1.0
_MAX_REMEMBERED_JOURNALS = 4096
# After a failover, the old brokers' last file may land after the new ones' first.
_LATE_FILE_SECONDS = 60.0


def names_a_store(url: str) -> bool:
    return bool(re.match(r"\s*(?!https?:)[a-z][a-z0-9-]*://", url, re.IGNORECASE))


class _Journal(Listing):
    """A journal's note, and its files."""

    def __init__(self, url: str, note: JournalNote) -> None:
        super().__init__(note.spec.name)
        self.note = note
        self._url = url
        self.seeker = Seeker(_Source(self))

    @property
    def head(self) -> int:
        """A closed journal's end is noted only once it is stored, so a missing last file shows."""
        note = self.note
        noted = note.start if note.append_state is not None and note.stored else 0
        return max([noted, self.index.end, *(gap.end for gap in note.gaps)])

    def layout(self) -> Layout:
        return Layout(self._journal, self.note.spec.fragment)

    def may_fill(self, offset: int) -> bool:
        following = self.index.after(offset)
        explained = intersect(
            ((gap.begin, gap.end) for gap in self.note.gaps), (offset, offset + 1)
        )
        young = following is not None and following.mod_time > time.time() - _LATE_FILE_SECONDS
        return young and not explained

    async def is_at_rest(self) -> bool:
        """Whether it was closed and not opened since. To read that costs a twelfth of a listing."""
        note = self.note
        if note.append_state is None or not note.stored or not note.number:
            return False
        with contextlib.suppress(ArchivedError, DamagedDataError, NewerFormatError):
            claim = await asyncio.to_thread(notes.read_head_claim, self._stores()[0], self._journal)
            return claim is not None and claim.number < note.number
        return False

    def _stores(self) -> tuple[str, ...]:
        return self.note.stores(self._url)

    def _revision(self) -> object:
        return self.note.number, self.note.gaps

    async def _run(self, stores: Sequence[str], function: Callable[[], T], *, long: bool) -> T:
        return await asyncio.to_thread(function)


class _Source:
    """The journal as the source of its index."""

    may_write = False

    def __init__(self, journal: _Journal) -> None:
        self.listing = journal
        self.name = journal.note.spec.name

    @property
    def stores(self) -> tuple[str, ...]:
        return self.listing._stores()

    @property
    def spec(self) -> JournalSpec:
        return self.listing.note.spec

    @property
    def gaps(self) -> Sequence[Gap]:
        return self.listing.note.gaps

    def held(self, offset: int) -> None:
        return None

    def first_unstored_time(self) -> int:
        return LAST_OFFSET

    def require_settled(self, offset: int) -> None:
        if self.listing.may_fill(offset) and self.listing.index.end_before(offset):
            raise UnavailableError(
                f"the store has later files of {self.name!r}, but not yet that of offset "
                f"{offset}, so their records cannot be counted. Try again in a minute."
            )

    async def run(self, job: Job, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)


class Bucket:
    def __init__(self, url: str) -> None:
        self.url = normalise(url.strip())
        self._notes: dict[Blob, JournalNote | None] = {}
        self._journals: dict[str, _Journal] = {}
        self._tables = BucketTables(self.url)
        self._closed = False

    async def close(self) -> None:
        self._closed = True

    def refusal(self) -> NotAllowedError:
        return NotAllowedError(
            f"{self.url} is a store, which can only be read. Connect to a broker for this."
        )

    async def call(self, call: wire.Call, result_type: type[T], journal: str = "") -> T:
        self._check_open()
        match call:
            case wire.Stat():
                found = await self._look(call.journal)
                append_state = found.note.append_state
                return cast(T, Head(found.head, append_state.registers if append_state else {}))
            case wire.ListFragments():
                return cast(T, await self._fragments(call))
            case wire.Seek() | wire.ListMarks() | wire.ReadTimes():
                return cast(T, await self._seek(call))
        return cast(T, await asyncio.to_thread(self._answer, call))

    async def read(
        self, name: str, offset: int, end: int, *, wait: bool, table: Stamp | None = None
    ) -> AsyncGenerator[Chunk]:
        """Raises GapError and TableChangedError as a broker's read does."""
        relisted_at, news_at, journal = -1, time.monotonic(), None
        # Every file up to here was in the store while `table` was the latest version there.
        known_end = 0
        while offset < end:
            self._check_open()
            journal = await self._look(name, journal)
            note, head, here = journal.note, journal.head, (offset, offset + 1)
            pruned = pruned_ranges(note.gaps)
            if intersect(pruned, here):
                raise gap_error(name, note.gaps, offset, head)
            may_wait = end > head and wait and journal.may_fill(offset)
            if offset < head:
                await journal.find([here], thorough=not may_wait)
            index = journal.index
            holes = [*index.missing(offset, head), *intersect(pruned, (offset, head))]
            stop = min([end, head, *(begin for begin, _ in holes)])
            if offset < stop:
                files = index.page(offset, len(index), stop)
                if table is not None and known_end < stop:
                    known_end = index.end
                    await asyncio.to_thread(self._tables.check, note, table)
                try:
                    part = await journal.seeker.read_part(files[0], offset, stop)
                    chunks = read_pieces(part, offset) if part else read_stored(files, offset, stop)
                    async with contextlib.aclosing(chunks):
                        async for chunk in chunks:
                            offset = chunk.end
                            yield chunk
                except BlobNotFoundError:
                    # It may have been pruned since the listing, which the next one will show.
                    if relisted_at == offset:
                        raise
                    relisted_at = offset
                    await journal.refresh()
                news_at = time.monotonic()
            elif offset < head and not may_wait:
                following = index.after(offset)
                raise gap_error(name, note.gaps, offset, following.begin if following else head)
            elif wait:
                pause = max(_LEAST_POLL_SECONDS, (time.monotonic() - news_at) * _POLL_SHARE_OF_IDLE)
                pause = min(pause, note.spec.fragment.refresh_interval)
                await asyncio.sleep(pause * journal.pages_per_poll())
            else:
                return

    async def _look(self, name: str, followed: _Journal | None = None) -> _Journal:
        """The journal, with its newest files. A reader passes what it was given last time."""
        journal = followed or self._journals.get(name)
        try:
            note = await asyncio.to_thread(self._note, name)
        except ArchivedError:
            # Its cluster will write it again, and meanwhile files go on coming.
            if journal is None:
                raise
            note = journal.note
        self._tables.require_readable(note)
        journal = journal or _Journal(self.url, note)
        journal.note = note
        self._journals.pop(name, None)
        self._journals[name] = journal
        if len(self._journals) > _MAX_REMEMBERED_JOURNALS:
            del self._journals[next(iter(self._journals))]
        if not (followed and await journal.is_at_rest()):
            await journal.follow()
        return journal

    async def _seek(self, call: Query) -> object:
        # Times are asked for only of bytes that were read, and so listed.
        known = self._journals.get(call.journal) if isinstance(call, wire.ReadTimes) else None
        journal = known or await self._look(call.journal)
        return await journal.seeker.answer(call, lambda: asyncio.sleep(0, journal.head))

    async def _fragments(self, call: wire.ListFragments) -> tuple[list[Fragment], bool]:
        journal = await self._look(call.journal)
        pruned, max_age = (
            pruned_ranges(journal.note.gaps),
            journal.note.spec.fragment.refresh_interval,
        )
        await journal.find(subtract([(call.offset, journal.head)], pruned), max_age)
        files = journal.page(call.offset, len(journal.index), pruned)
        if not call.sign_seconds:
            return files, False
        page = await asyncio.to_thread(signed, files, call.sign_seconds)
        return page, len(page) < len(files)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("the client was closed. Connect again to go on.")

    def _answer(self, call: wire.Call) -> object:
        match call:
            case wire.ListJournals():
                return self._tables.listing(self._catalog(), call.selector), False
            case wire.Describe():
                return self._tables.describe(self._note(call.journal))
            case wire.ListBrokers():
                return []
            case wire.ViewCluster():
                return ClusterView(0, 0, ())
            case wire.CheckStores():
                self._catalog()
                return {self.url: ""}
        raise self.refusal()

    def _catalog(self) -> list[JournalNote]:
        blobs = notes.list_journal_notes(self.url)
        if not blobs and notes.read_cluster_claim(self.url) is None:
            raise InvalidInputError(
                f"{self.url} has no record of any journal. Name the store that the brokers were "
                "given with --store, not a folder inside it."
            )
        # Stores keep times to the second, so a note that young may yet change unnoticed.
        settled = time.time() - 5
        known = {blob: self._notes[blob] for blob in blobs if blob in self._notes}
        unread = [blob for blob in blobs if blob not in known]
        known.update(zip(unread, notes.read_journal_notes(self.url, unread), strict=True))
        self._notes = {blob: note for blob, note in known.items() if blob.mod_time < settled}
        return sorted(filter(None, known.values()), key=lambda note: note.spec.name)

    def _note(self, name: str) -> JournalNote:
        note = notes.read_journal_note(self.url, name)
        if note is None:
            hint = suggestion(name, (one.spec.name for one in self._catalog()))
            raise JournalNotFoundError(f"{self.url} has no journal {name!r}.{hint}", journal=name)
        return note
