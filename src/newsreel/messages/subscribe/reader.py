"""The one loop that reads committed messages, for subscriptions and for consumers' shards."""

import abc
import dataclasses
import logging
import weakref
from collections.abc import Coroutine, Generator, Iterable, Sequence
from typing import Any, TypeVar

from newsreel.client.journals import seek, source_of
from newsreel.client.router import Router
from newsreel.messages.position import JournalPosition
from newsreel.messages.subscribe.blocks import Blocks, Owed
from newsreel.messages.subscribe.cursor import Cursor
from newsreel.messages.subscribe.decoding import Decoder
from newsreel.messages.subscribe.feed import Feed, Interruption, Ports
from newsreel.messages.subscribe.order import Place, next_cut
from newsreel.messages.subscribe.places import at_offset, counted
from newsreel.model.fragment import LAST_OFFSET
from newsreel.model.table import Cut, Stamp, TableRecord
from newsreel.model.values import Chunk, Journal

T = TypeVar("T")

log = logging.getLogger(__name__)

# What the loop yields when there is no batch yet.
WAIT: Any = None

_MAX_BATCH = 1 << 16
# No table has it, so a read that states it ends when its journal gets one.
_NO_TABLE: Stamp = ("", 0)


@dataclasses.dataclass(eq=False)
class Track:
    """One journal. Its bytes have come up to `fetched`, and a cut holds it at `limit`.

    While it `is_fetching`, the read under way stops at `until`.
    """

    journal: Journal
    cursor: Cursor
    fetched: int
    limit: int | None = None
    until: int | None = None
    is_fetching: bool = False

    @property
    def table(self) -> str:
        return self.journal.table.name if self.journal.table else ""


class CommittedReader(abc.ABC):
    """Decodes on the thread that steps it, and never waits: `ports.wake` says to step again.

    A subclass says where each journal starts and what its records are decoded to. A reader that
    follows states its tables' versions, so it hears of a change before any byte that came after.
    """

    def __init__(self, ports: Ports, buffer_bytes: int, follow: bool) -> None:
        self._ports = ports
        self._buffer_bytes = buffer_bytes
        self._follow = follow
        self._has_brokers = isinstance(source_of(ports.client), Router)
        self._cursors: dict[str, Cursor] = {}
        self._tracks: dict[str, Track] = {}
        # Those that have not ended, in the order in which they began.
        self._running: dict[str, Track] = {}
        self._records: dict[str, TableRecord] = {}
        # By table, the partitions that the others wait for at a cut.
        self._awaited: dict[str, set[str]] = {}
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._feed: Feed

    @property
    @abc.abstractmethod
    def _is_arrow(self) -> bool: ...

    @abc.abstractmethod
    def _start(self, journal: Journal) -> JournalPosition: ...

    def _end(self, name: str) -> int | None:
        """Where to stop reading a journal. None follows it for ever."""
        return None

    @abc.abstractmethod
    def _decoder(self, journal: Journal) -> Decoder: ...

    def _blocks(self, journal: Journal) -> Blocks:
        return self._decoder(journal).blocks(journal)

    @abc.abstractmethod
    def _list_again(self) -> Generator[None, None, Sequence[Journal]]:
        """Describe all that is to be read, as it is now."""

    def _deliver(self, blocks: Blocks, owed: Owed) -> tuple[Any, int]:
        """The next batch, and how many of the `owed` items it used."""
        return blocks.deliver(owed.first(_MAX_BATCH))

    async def _place(self, journal: Journal, offset: int) -> JournalPosition:
        """A start that could not be found before the journal had bytes from there."""
        return await at_offset(self._ports.client, journal, offset)

    def _skips_before(self, name: str) -> int:
        """Below this offset, what is gone is left out and raises no GapError."""
        return LAST_OFFSET if self._ports.skip_gaps else 0

    def _deleted(self, name: str) -> Generator[Any]:
        log.warning("Journal %r was deleted; the subscription goes on without it.", name)
        yield from self._finish(name)

    def _read(
        self, journals: Sequence[Journal], watch: tuple[str, float] | None = None
    ) -> Generator[Any]:
        """Batches, each of one journal, and WAIT. It ends when no more can come.

        `watch` is a selector whose later journals are read too, and the seconds between listings.
        """
        feed = self._feed = self._main_feed()
        if watch:
            feed.watch(*watch)
        yield from self._take_up(journals)
        while watch or self._running:
            event = feed.take()
            if event is None:
                yield WAIT
            elif isinstance(event, list):
                yield from self._take_up(event)
            elif isinstance(event, Interruption):
                if track := self._running.get(event.journal):
                    yield from self._resume(track, event)
            elif (track := self._running.get(event[0])) is None:
                continue
            elif (chunk := event[1]) is None:
                yield from self._arrive(track)
            else:
                yield from self._take(track, chunk)

    def _take(self, track: Track, chunk: Chunk) -> Generator[Any]:
        if self._decoder(track.journal).scan(track.journal.name, chunk):
            self._decode_anew()
        cursor, has_listed = track.cursor, False
        if not cursor.goes_on_at(chunk.offset):
            seeking = seek(self._ports.client, track.journal.name, offset=chunk.offset)
            cursor.move_to(chunk.offset, (yield from self._wait_for(counted(seeking))))
        elif cursor.is_unplaced:
            cursor.place((yield from self._wait_for(self._place(track.journal, chunk.offset))))
        # Where no broker checks a table's version, a record may follow a change not yet listed.
        is_wary = self._follow and not (track.table and self._has_brokers)
        for piece in [chunk] if self._is_arrow else cursor.pieces(chunk):
            if not cursor.add(piece, is_wary and bool(cursor.blocks.framing.schema)):
                self._learn((yield from self._list_again()))
                cursor.add(piece)
                has_listed = True
            yield from cursor.drain()
        track.fetched = chunk.end
        if has_listed:
            yield from self._plan()
        # This read began before its cut was known.
        if track.limit is not None and track.until is None and chunk.end >= track.limit:
            yield from self._stop_awaiting(track)

    def _arrive(self, track: Track) -> Generator[Any]:
        """Its read has reached a cut, or the end."""
        assert track.until is not None
        track.fetched, track.is_fetching = max(track.fetched, track.until), False
        end = self._end(track.journal.name)
        if end is not None and track.fetched >= end:
            yield from self._finish(track.journal.name)
        else:
            self._fetch(track)
            yield from self._stop_awaiting(track)

    def _resume(self, track: Track, interruption: Interruption) -> Generator[Any]:
        track.is_fetching = False
        if interruption.was_deleted:
            yield from self._deleted(interruption.journal)
            return
        # Every partition's read is refused, and one listing serves them all.
        if self._stamp(track) == interruption.stamp:
            yield from self._take_up((yield from self._list_again()))
        self._fetch(track)

    def _finish(self, name: str) -> Generator[Any]:
        track = self._running.pop(name)
        if track.is_fetching:
            self._feed.stop(name)
            track.is_fetching = False
        track.cursor.add(None)
        yield from track.cursor.drain()
        yield from self._stop_awaiting(track)

    def _take_up(self, journals: Sequence[Journal]) -> Generator[Any]:
        self._learn(journals)
        yield from self._plan()

    def _learn(self, listed: Sequence[Journal]) -> None:
        """Add the journals of a listing that are not being read, and update the others."""
        journals = [journal for journal in listed if not self._is_outdated(journal)]
        for journal in sorted(journals, key=lambda one: one.table.version if one.table else 0):
            self._decoder(journal).note(journal)
            if journal.table is not None:
                self._records[journal.table.name] = journal.table
        for journal in journals:
            name = journal.name
            if (track := self._tracks.get(name)) is None:
                blocks, start = self._blocks(journal), self._start(journal)
                cursor = self._cursors[name] = Cursor(
                    blocks,
                    start,
                    self._buffer_bytes,
                    self._new_feed,
                    self._deliver,
                    self._skips_before(name),
                )
                track = self._tracks[name] = Track(journal, cursor, start.offset)
            # Once it has left its table, only that table's record says how its rows are stored.
            elif journal.table is not None or track.journal.table is None:
                track.journal = journal
            self._running[name] = track
        self._decode_anew()

    def _is_outdated(self, journal: Journal) -> bool:
        """Listings that were asked for by different ways may come out of order."""
        given = journal.table
        known = given and self._records.get(given.name)
        return bool(given and known and known.id == given.id and known.version > given.version)

    def _decode_anew(self) -> None:
        for track in self._running.values():
            journal = track.journal
            if self._decoder(journal).framing(journal) is not track.cursor.blocks.framing:
                track.cursor.decode_with(self._blocks(journal))

    def _plan(self) -> Generator[Any]:
        tables: dict[str, list[Track]] = {}
        for track in self._running.values():
            tables.setdefault(track.table, []).append(track)
        for table, tracks in tables.items():
            yield from self._advance(table, tracks)

    def _stop_awaiting(self, track: Track) -> Generator[Any]:
        table, name = track.table, track.journal.name
        if name in (awaited := self._awaited.get(table, set())):
            awaited.remove(name)
            if not awaited:
                tracks = [one for one in self._running.values() if one.table == table]
                yield from self._advance(table, tracks)

    def _advance(self, table: str, tracks: Sequence[Track]) -> Generator[Any]:
        """Let a table's partitions go as far as the first cut that not all have reached."""
        while True:
            cut, self._awaited[table] = self._next_cut(table, tracks)
            for track in tracks:
                track.limit = None if cut is None else cut.offsets.get(track.journal.name, 0)
                self._fetch(track)
            # What a saved position owes.
            owing = [
                track.cursor
                for track in tracks
                if track.cursor.owes and (track.limit is None or track.fetched <= track.limit)
            ]
            if not owing:
                return
            for cursor in owing:
                yield from cursor.drain()

    def _next_cut(self, table: str, tracks: Sequence[Track]) -> tuple[Cut | None, set[str]]:
        cuts = self._records[table].cuts if table else ()
        return next_cut(cuts, dict(self._places(tracks if cuts else ())))

    def _places(self, tracks: Iterable[Track]) -> Iterable[tuple[str, Place]]:
        for track in tracks:
            name = track.journal.name
            yield name, Place(track.fetched, self._end(name), track.cursor.owes)

    def _fetch(self, track: Track) -> None:
        name, offset, limit = track.journal.name, track.fetched, track.limit
        if track.is_fetching or (limit is not None and offset >= limit):
            return
        end = self._end(name)
        if end is not None and end < offset:
            end = offset + 1  # Past the head, the read itself says what is wrong.
        track.until = min((one for one in (end, limit) if one is not None), default=None)
        track.is_fetching = True
        if self._follow:
            self._feed.follow(name, offset, track.until, self._stamp(track))
        else:
            self._feed.read(name, offset, track.until)

    def _stamp(self, track: Track) -> Stamp:
        return (self._records[track.table].stamp if track.table else None) or _NO_TABLE

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> Generator[None, None, T]:
        """Run something on the client's loop."""
        return self._new_feed().wait_for(work)

    def _main_feed(self) -> Feed:
        return self._new_feed()

    def _new_feed(self) -> Feed:
        feed = Feed(self._ports, join=self._is_arrow)
        self._feeds.add(feed)
        return feed

    def _forget_journals(self) -> None:
        """So that `_read` can begin anew."""
        self._stop_feeds()
        for known in (self._cursors, self._tracks, self._running, self._awaited):
            known.clear()

    def _stop_feeds(self) -> None:
        for feed in list(self._feeds):
            feed.close()
