"""A shard's sources, as batches of committed messages."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Generator, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from newsreel.client.tables import Table
from newsreel.consumer.runtime.context import ProcessContext
from newsreel.consumer.runtime.failures import PoisonSearch
from newsreel.consumer.runtime.key_shares import Sieve, unsifted
from newsreel.consumer.runtime.merged_feed import MergedFeed
from newsreel.consumer.runtime.origin import Origin
from newsreel.consumer.runtime.progress import Checkpoint
from newsreel.consumer.runtime.sources import Sources
from newsreel.consumer.spec import ShardSpec
from newsreel.formats.errors import BadRecordError, OnBad
from newsreel.messages.inference import infer_if_needed
from newsreel.messages.position import JournalPosition
from newsreel.messages.subscribe.blocks import Blocks, Owed
from newsreel.messages.subscribe.decoding import ArrowDecoder, Decoder, RowDecoder, group_of
from newsreel.messages.subscribe.feed import Feed, Ports
from newsreel.messages.subscribe.reader import CommittedReader, Track
from newsreel.model.values import Chunk, Journal

_OPEN_TRANSACTION_BYTES = 16 << 20


class BadMessageError(Exception):
    """The next message cannot be consumed. All before it were."""

    def __init__(self, journal: str, offset: int, number: int | None, reason: str) -> None:
        super().__init__(journal, offset, number, reason)
        self.journal, self.offset, self.number, self.reason = journal, offset, number, reason


class Inputs(CommittedReader):
    """It belongs to the shard's thread, where it also decodes. `wake` says to `poll` again.

    Besides the spec's journals, it reads those that its `shares` have yet to sift. For an
    application with event time, records come in the order of their times, and a batch has one.
    """

    def __init__(
        self,
        process: ProcessContext,
        spec: ShardSpec,
        sources: Sources,
        checkpoint: Checkpoint,
        search: PoisonSearch,
        wake: Callable[[], object],
        on_bad: OnBad,
    ) -> None:
        ports = Ports(process.client, process.loop.call_soon_threadsafe, wake, False)
        super().__init__(ports, _OPEN_TRANSACTION_BYTES, follow=True)
        self.shares = checkpoint.shares
        # Of the last batch. With a `rejection`, it is one message to set aside for that reason.
        self.journal, self.time = "", 0
        self.rejection: str | None = None
        self._items: list[Any] = []
        self._is_whole = True
        self._paused_at: Any = None
        self._merged = MergedFeed(ports) if process.definition.event_time else None
        self._definition = process.definition
        self._spec = spec
        self._sources = sources
        self._origin = Origin(process)
        self._own = set(spec.journals)
        self._floors: dict[str, int] = {}
        self._unsifted: dict[str, int] = {}
        # By table, or by journal for one that is in none.
        self._decoders: dict[tuple[bool, str], Decoder] = {}
        self._saved = dict(checkpoint.sources)
        # Of the journals that it is about to read.
        self._starts: dict[str, JournalPosition] = {}
        self._search = search
        self._on_bad = on_bad
        self._read_through = dict(checkpoint.read_through)
        self._steps = self._run()

    def poll(self) -> Any:
        """The next batch, or None if there is none yet. After it raises, it gives no more."""
        try:
            return next(self._steps, None)
        except BadRecordError as error:
            remedy = 'To go on without such records, give the class `bad_records = "skip"`.'
            reason = f"{undecodable(error)}. {remedy}"
            cursor = self._cursors.get(error.journal)
            number = cursor.next_number if cursor and cursor.owes else None
            raise BadMessageError(error.journal, error.offset, number, reason) from None

    def pause_at(self, place: int | None) -> bool:
        """Have positions say that the last batch is consumed only up to here; None for all of it.

        It cannot if records were left out of the batch, since those would be set aside again.
        """
        self._paused_at = self._items[place] if place is not None and self._is_whole else None
        return self._is_whole

    def sources_read(self) -> tuple[Collection[str], Collection[str]]:
        """All of them, and those that no cut holds back."""
        assert self._merged is not None
        return self._running.keys(), self._merged.journals

    def consumed_through(self) -> int | None:
        """A time before which all records have been handed over."""
        return self._merged.through if self._merged else None

    def look_at_heads(self) -> None:
        assert self._merged is not None
        self._merged.look()

    def last_offsets(self) -> list[int]:
        return self._cursors[self.journal].blocks.offsets(self._items)

    def read_through(self) -> dict[str, int]:
        for name, cursor in self._cursors.items():
            is_paused = name == self.journal and self._paused_at is not None
            if not is_paused and (offset := cursor.drained_offset) > self._read_through.get(
                name, -1
            ):
                self._read_through[name] = offset
        return dict(self._read_through)

    def has_moved_from(self, checkpoint: Checkpoint) -> bool:
        return self.read_through() != checkpoint.read_through or self.shares != checkpoint.shares

    def positions(self) -> dict[str, JournalPosition]:
        """Sources that the spec has dropped keep theirs, in case they come back."""
        own = {
            name: cursor.position(self._paused_at if name == self.journal else None)
            for name, cursor in self._cursors.items()
        }
        self._read_through.update((name, at.offset) for name, at in own.items() if not at.owed)
        return self._saved | own

    def close(self) -> None:
        self._steps.close()
        self._stop_feeds()

    def _run(self) -> Generator[Any]:
        journals = yield from self._judge()
        yield from self._wait_for(self._sources.check_heads(self._spec, self._offsets()))
        yield from self._prepare(journals)
        yield from self._read(journals)

    @property
    def _is_arrow(self) -> bool:
        return self._definition.arrow

    def _main_feed(self) -> Feed:
        if self._merged is None:
            return super()._main_feed()
        self._feeds.add(self._merged)
        return self._merged

    def _start(self, journal: Journal) -> JournalPosition:
        return self._starts.pop(journal.name)

    def _end(self, name: str) -> int | None:
        """Another shard's partition is read to the cut, and on while a transaction spans that."""
        if name in self._own:
            return None
        track, cut = self._tracks[name], self._unsifted[name]
        if track.fetched < cut:
            return cut
        return None if _is_open_before(track, cut) else track.fetched

    def _decoder(self, journal: Journal) -> Decoder:
        return self._decoders[group_of(journal)]

    def _deleted(self, name: str) -> Generator[Any]:
        # It raises, unless the journal is back already.
        yield from self._take_up((yield from self._list_again()))

    def _list_again(self) -> Generator[None, None, Sequence[Journal]]:
        journals = yield from self._judge()
        yield from self._prepare(journals)
        return journals

    def _judge(self) -> Generator[None, None, list[Journal]]:
        judging = self._sources.judge(self._spec, self.shares, self._offsets())
        found, self.shares = yield from self._wait_for(judging)
        self._unsifted = unsifted(self.shares)
        self._floors = {source.journal: source.min_offset for source, _ in found}
        return [journal for _, journal in found]

    def _offsets(self) -> dict[str, int]:
        saved = {name: position.offset for name, position in self._saved.items()}
        return saved | {name: cursor.offset for name, cursor in self._cursors.items()}

    def _prepare(self, journals: Sequence[Journal]) -> Generator[None]:
        cls, on_bad = self._definition.cls, self._on_bad
        if new := [journal for journal in journals if journal.name not in self._tracks]:
            self._starts = yield from self._wait_for(
                self._origin.starts(new, self._floors, self._saved)
            )
        for journal in journals:
            if (group := group_of(journal)) in self._decoders:
                continue
            if not self._is_arrow:
                self._decoders[group] = RowDecoder(on_bad, cls.message_type)
                continue
            name = group[1]
            table = Table(name, [one for one in journals if group_of(one) == group], name)
            inferred = yield from self._wait_for(infer_if_needed(self._ports.client, table))
            self._decoders[group] = ArrowDecoder(on_bad, cls.columns, name, inferred)

    def _learn(self, listed: Sequence[Journal]) -> None:
        super()._learn(listed)
        for name, track in self._running.items():
            if (cut := self._unsifted.get(name)) is not None:
                track.cursor.blocks.sieve = Sieve(self._records[track.table], name, cut, self._own)

    def _take(self, track: Track, chunk: Chunk) -> Generator[Any]:
        yield from super()._take(track, chunk)
        name = track.journal.name
        cut = self._unsifted.get(name)
        if cut is None or track.cursor.offset < cut or _is_open_before(track, cut):
            return
        if name in self._own:
            self._sifted(track)
        else:
            yield from self._finish(name)

    def _finish(self, name: str) -> Generator[Any]:
        track = self._running[name]
        yield from super()._finish(name)
        self._sifted(track)
        for known in (self._tracks, self._cursors, self._saved, self._read_through):
            known.pop(name, None)

    def _sifted(self, track: Track) -> None:
        share, name = self.shares[track.table], track.journal.name
        left = {other: cut for other, cut in share.unsifted.items() if other != name}
        self.shares = self.shares | {track.table: replace(share, unsifted=left)}
        del self._unsifted[name]
        track.cursor.blocks.sieve = None

    def _skips_before(self, name: str) -> int:
        return self._floors[name]

    def _deliver(self, blocks: Blocks, owed: Owed) -> tuple[Any, int]:
        journal, owed = blocks.journal, owed.first(self._definition.batch_size)
        if self._merged is not None:
            owed = owed.first(bisect_right(owed.times, owed.times[0]))
        if floor := self._floors.get(journal):
            is_below, run = next(groupby(offset < floor for offset in blocks.offsets(owed.items)))
            owed = owed.first(len(list(run)))
            if is_below:
                return [], len(owed.items)
        self.rejection = None
        if self._search.is_in(journal):
            offsets = blocks.offsets(owed.items)
            owed = owed.first(self._search.batch_size(journal, offsets))
            if poison := self._search.poison(journal, offsets[0]):
                if not (poison.is_to_blame and self._definition.cls.dead_letters):
                    raise BadMessageError(journal, offsets[0], owed.number, poison.reason)
                self.rejection = poison.reason
        # A copy, since the application may sort or empty its list.
        batch, used = blocks.deliver(owed.first(len(owed.items)))
        self.journal, self._items = journal, owed.items[:used]
        self.time, self._is_whole = owed.times[0], len(batch) == used
        return batch, used


def undecodable(error: BadRecordError) -> str:
    return f"the record does not decode: {error.reason}"


def _is_open_before(track: Track, offset: int) -> bool:
    return any(begin < offset for begin in track.cursor.open_begins())
