"""One journal of a reader: chunks go in, and batches of committed messages come out."""

import collections
import contextlib
import copy
import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain, groupby, islice, repeat, takewhile
from typing import Any, NamedTuple

from msgspec.structs import replace

from newsreel.messages.position import JournalPosition, Reread
from newsreel.messages.subscribe.assembler import Assembler
from newsreel.messages.subscribe.blocks import Block, Blocks, MessageBlocks, Owed
from newsreel.messages.subscribe.feed import Feed
from newsreel.messages.subscribe.rereading import Rereader
from newsreel.model.errors import GapError
from newsreel.model.times import Times
from newsreel.model.values import Chunk
from newsreel.records.marks import Mark, TimedChunk
from newsreel.records.sequencer import ProducerState, Replay, Sequencer

log = logging.getLogger(__name__)

_LONG_REPLAY_BYTES = 2 << 20


class Cursor:
    """`deliver` makes a batch of the first items that are owed, and says how many it used.

    A transaction that began below `skips_before`, and has lost bytes, is left out.
    """

    def __init__(
        self,
        blocks: Blocks,
        start: JournalPosition,
        buffer_bytes: int,
        new_feed: Callable[[], Feed],
        deliver: Callable[[Blocks, Owed], tuple[Any, int]],
        skips_before: int = 0,
    ) -> None:
        self.blocks = blocks
        self.is_unplaced = start.number is None and not (start.producers or start.owed)
        self._next_batch = deliver
        self._assembler = Assembler(blocks, start.offset)
        self._sequencer = Sequencer(start.producers)
        self._owed = collections.deque(map(_Due.loaded, start.owed, chain(start.times, repeat(()))))
        # Of the first record that is owed, or else the next to commit.
        self._number = start.number
        self._first_number, self._since = start.first_number, start.since
        self._hidden = set(start.hidden)
        # Of the bytes that are not decoded yet.
        self._times = Times()
        self._buffer_bytes = buffer_bytes
        self._new_feed = new_feed
        self._rereader = Rereader(blocks.journal, new_feed)
        self._skips_before = skips_before
        # It has met no gap from here on.
        self._read_from = start.offset
        # Whether all that is owed is the end of the last block, with no UUID among it.
        self._plain = False
        self._last_batch: Owed | None = None
        self._before_unfinished: JournalPosition | None = None
        self._last_drained = -1
        self._tidied_at = start.offset

    @property
    def offset(self) -> int:
        return self._assembler.offset

    @property
    def drained_offset(self) -> int:
        """Every message that was committed before it has been handed over. -1 if none is known."""
        return self._last_drained if self._owed else self.offset

    @property
    def owes(self) -> bool:
        return bool(self._owed)

    @property
    def next_number(self) -> int | None:
        """Of the first record after all that it has handed over."""
        if self._before_unfinished is not None:
            return self._before_unfinished.next_number
        return None if self._number is None else max(self._number, self._first_number)

    def open_begins(self) -> list[int]:
        """Where the transactions begin whose messages it may yet hand over."""
        replays = [due.what.begin for due in self._owed if isinstance(due.what, Replay)]
        return replays + self._sequencer.open_begins()

    def decode_with(self, blocks: Blocks) -> None:
        """Call it only when drained. Open transactions are read again when they commit."""
        blocks.sieve = self.blocks.sieve
        self.blocks = self._assembler.blocks = blocks
        self._sequencer.spill(0)

    def goes_on_at(self, offset: int) -> bool:
        """If not, call `move_to` before adding a chunk from there."""
        return offset == self._assembler.end

    def place(self, start: JournalPosition) -> None:
        """Learn what lies before its start. If it `is_unplaced`, call this before adding any."""
        self._sequencer, self._number = Sequencer(start.producers), start.number
        self._hidden.update(start.hidden)
        self.is_unplaced = False

    def move_to(self, offset: int, mark: Mark | None) -> None:
        """Go on after a gap, without the transactions that span it. Call it only when drained."""
        states = {one.producer: one for one in mark.producers} if mark else {}
        for one in self._sequencer.states():
            if one.begin >= 0:
                # After lost bytes, brokers count the rest of it as a transaction of its own.
                states.setdefault(one.producer, ProducerState(one.producer, 0, 0, offset, 0))
        self._sequencer = Sequencer(states.values())
        self._hidden = {(one.producer, one.begin) for one in states.values() if one.begin >= 0}
        self._assembler, self._times = Assembler(self.blocks, offset), Times()
        self._number = mark.number if mark else None
        self._read_from, self.is_unplaced = offset, False

    def pieces(self, chunk: Chunk) -> Iterator[Chunk]:
        """The chunk in parts, each of which must be added before the next is asked for."""
        return self._assembler.pieces(chunk)

    def add(self, chunk: Chunk | None, only_if_readable: bool = False) -> bool:
        """Take the next chunk, or None at the end, and say if it did. Then call `drain`."""
        self._tidy()
        self._last_drained = self.drained_offset
        before = self.position() if chunk is None and not self._owed else None
        if isinstance(chunk, TimedChunk):
            self._times = self._times.between(self.offset, chunk.offset)
            self._times.extend(chunk.times.between(chunk.offset, chunk.end))
        block = self._assembler.add(chunk, only_if_readable)
        if only_if_readable and not block.readable:
            return False
        self._plain = block.stamps is None
        if not block.items:
            return True
        # A frame that has not ended is reported as bad, but the rest of it may yet come.
        self._before_unfinished = before
        times = _times_of(block, self._times)
        if block.stamps is None:
            self._owed.append(_Due(block.items, times))
        else:
            for committed, when in self.blocks.sequence(self._sequencer, block, times):
                self._owe(committed, when)
        return True

    def drain(self) -> Generator[Any]:
        """The batches that are due, with None wherever it must wait for a read."""
        while self._owed:
            due = self._owed[0]
            if isinstance(due.what, list):
                yield from self._deliver()
            elif isinstance(due.what, Replay):
                yield from self._replay(due.what, due.times[0])
            else:
                yield from self._reread(due.what.offsets, due.times)
        self._rereader.tidy(self.offset, self._sequencer.spilled_begins())

    def position(self, unseen: Any = None) -> JournalPosition:
        """The subscriber has not reached the item `unseen` of the last batch, if that is given."""
        if self._before_unfinished is not None:
            return self._before_unfinished
        dues, number = list(self._owed), self._number
        if unseen is not None and (last := self._last_batch) is not None:
            seen = next(place for place, item in enumerate(last.items) if item is unseen)
            dues.insert(0, _Due(last.items[seen:], last.times[seen:]))
            number = None if last.number is None else last.number + seen
        offset = self.offset
        if self._plain and dues and isinstance(dues[0].what, list):
            offset, dues = self.blocks.offsets(dues[0].what[:1])[0], []
        owed, states = [due.saved(self.blocks) for due in dues], self._sequencer.states()
        if self._hidden:
            replays = [one for one in owed if isinstance(one, Replay)]
            spans: list[ProducerState | Replay] = [*states, *replays]
            self._hidden &= {(one.producer, one.begin) for one in spans}
        times = [[(len(list(run)), time) for time, run in groupby(due.times)] for due in dues]
        left_out = self._first_number, self._since, sorted(self._hidden)
        return JournalPosition(offset, states, owed, number, times, *left_out)

    def _owe(self, committed: list[Any] | Replay, times: list[int]) -> None:
        last = self._owed[-1] if self._owed else None
        if last and isinstance(last.what, list) and isinstance(committed, list):
            last.what.extend(committed)
            last.times.extend(times)
        else:
            self._owed.append(_Due(committed, times))

    def _advance(self, count: int) -> None:
        if self._number is not None:
            self._number += count

    def _deliver(self) -> Generator[Any]:
        while self._owed and isinstance(items := self._owed[0].what, list):
            times, number, batch = self._owed[0].times, self._number, ()
            if not (used := self._count_early(times)):
                self._first_number = self._since = 0
                batch, used = self._next_batch(self.blocks, Owed(items, times, number))
                self._last_batch = Owed(items[:used], times[:used], number)
            del items[:used], times[:used]
            self._advance(used)
            if not items:
                self._owed.popleft()
            if len(batch):
                yield batch
            self._last_batch = None

    def _count_early(self, times: list[int]) -> int:
        """How many of the next records come before the start."""
        by_number = 0 if self._number is None else self._first_number - self._number
        return min(len(times), max(by_number, bisect_left(times, self._since)))

    def _replay(self, replay: Replay, time: int) -> Generator[Any]:
        try:
            if (replay.producer, replay.begin) in self._hidden or time < self._since:
                self._number = yield from self._number_after(replay)
            else:
                yield from self._pass_early(replay)
                if replay.begin < min(self._skips_before, self._read_from):
                    yield from self._rereader.check(replay.begin, min(replay.end, self._read_from))
                yield from self._pick(replay, time)
        except GapError as gap:
            # One that was rolled back has no number, and nobody misses it.
            if (after := (yield from self._number_after(replay))) is None or after != self._number:
                if gap.begin >= self._skips_before:
                    raise
                log.warning("leaving out a transaction that spans a gap: %s", gap)
            self._number = after
        self._owed.popleft()

    def _pass_early(self, replay: Replay) -> Generator[None]:
        """A start deep in a transaction goes to the last mark before it, and reads no more."""
        early = 0 if self._number is None else self._first_number - self._number
        if early <= 0 or replay.end - replay.begin < _LONG_REPLAY_BYTES:
            return
        found = yield from self._new_feed().marks(self.blocks.journal, replay.begin, replay.end)
        for mark in reversed(found):
            for state in mark.producers:
                is_same = (state.producer, state.begin) == (replay.producer, replay.begin)
                if is_same and 0 < state.count <= early and state.high <= replay.through:
                    # One whose beginning is gone must not show.
                    yield from self._rereader.check(replay.begin, replay.begin + 1)
                    replay.begin, replay.after = mark.offset, state.high
                    replay.count = max(-1, replay.count - state.count)
                    self._advance(state.count)
                    return

    def _pick(self, replay: Replay, time: int) -> Generator[Any]:
        tidied_at = replay.begin
        for block in self._read_again(replay.begin, replay.end, replay.skips):
            if block is None:
                yield None
                continue
            picked = replay.pick(block.stamps, block.items) if block.stamps else []
            replay.begin, replay.count = block.end, max(-1, replay.count - len(picked))
            if picked:
                self._owed.appendleft(_Due(picked, [time] * len(picked)))
                yield from self._deliver()
            if block.end - tidied_at > self._buffer_bytes // 2 or block.end == replay.end:
                self.blocks.keep_only(self._needed)
                tidied_at = block.end

    def _number_after(self, replay: Replay) -> Generator[None, None, int | None]:
        """Of the first record after this, which is the first that is owed."""
        if self._number is None:
            return None
        if replay.count >= 0:
            return self._number + replay.count
        # Its ACK commits only a part, so count back from where the brokers' numbers are.
        number = (yield from self._new_feed().seek(self.blocks.journal, self.offset)).number
        later = 0
        for due in list(self._owed)[1:]:
            later += yield from self._count(due)
        return None if number is None else number - later

    def _count(self, due: "_Due") -> Generator[None, None, int]:
        if not isinstance(due.what, Replay):
            return len(due.times)
        replay, count = replace(due.what), 0
        if replay.count >= 0:
            return replay.count
        with contextlib.suppress(GapError):
            for block in self._read_again(replay.begin, replay.end, replay.skips):
                if block is None:
                    yield None
                elif block.stamps:
                    count += len(replay.pick(block.stamps, block.items))
        return count

    def _reread(self, offsets: list[int], times: list[int]) -> Generator[None]:
        wanted = set(offsets)
        found: dict[int, Any] = {}
        begin: int | None = min(wanted)
        while begin is not None:
            try:
                yield from self._find(wanted, begin, found)
                break
            except GapError as gap:
                if gap.begin >= self._skips_before:
                    raise
                log.warning("skipping a gap: %s", gap)
                begin = min((offset for offset in wanted if offset >= gap.end), default=None)
        # Those that are gone keep their numbers, so only a run of either kind can be settled.
        is_there = offsets[0] in found
        size = len(list(takewhile(lambda offset: (offset in found) == is_there, offsets)))
        self._owed.popleft()
        if size < len(offsets):
            self._owed.appendleft(_Due(Reread(offsets[size:]), times[size:]))
        if is_there:
            self._owed.appendleft(_Due([found[one] for one in offsets[:size]], times[:size]))
        else:
            self._advance(size)

    def _find(self, wanted: set[int], begin: int, found: dict[int, Any]) -> Generator[None]:
        last = max(wanted)
        for block in self._read_again(begin, self.offset):
            if block is None:
                yield None
                continue
            pairs = zip(self.blocks.offsets(block.items), block.items, strict=True)
            found.update((offset, item) for offset, item in pairs if offset in wanted)
            self.blocks.keep_only(lambda: [*found.values(), *self._needed()])
            if block.end > last:
                return

    def _read_again(
        self, begin: int, end: int, skips: Iterable[tuple[int, int]] = ()
    ) -> Generator[Block | None]:
        assembler = Assembler(self.blocks, begin)
        chunks = self._rereader.chunks(begin, end, skips, self.offset, self.open_begins)
        with contextlib.closing(chunks):
            for chunk in chunks:
                if chunk is None:
                    yield None
                elif isinstance(self.blocks, MessageBlocks):
                    yield from map(assembler.add, assembler.pieces(chunk))
                else:
                    yield assembler.add(chunk)
        yield assembler.add(None)

    def _needed(self) -> list[Any]:
        owed = [item for due in self._owed if isinstance(due.what, list) for item in due.what]
        return owed + self._sequencer.held()

    def _tidy(self) -> None:
        """Each step here visits every producer, so it runs seldom enough to cost little."""
        sequencer = self._sequencer
        if not sequencer.has_open_transactions:
            self.blocks.keep_only(list)
            self._tidied_at = self.offset
        elif self.offset - self._tidied_at > self._buffer_bytes // 2:
            sequencer.spill(self._buffer_bytes // 2)
            self.blocks.keep_only(self._needed)
            self._tidied_at = self.offset


class _Due(NamedTuple):
    """Committed records with the time of each. A replay has one time for all."""

    what: list[Any] | Reread | Replay
    times: list[int]

    @classmethod
    def loaded(cls, saved: Reread | Replay, runs: Iterable[tuple[int, int]]) -> "_Due":
        size = len(saved.offsets) if isinstance(saved, Reread) else 1
        times = chain(*(repeat(time, count) for count, time in runs), repeat(0))
        return cls(copy.deepcopy(saved), list(islice(times, size)))

    def saved(self, blocks: Blocks) -> Reread | Replay:
        what = self.what
        return Reread(blocks.offsets(what)) if isinstance(what, list) else copy.deepcopy(what)


def _times_of(block: Block, times: Times) -> list[int]:
    """Of each frame's last byte, or 0 if unknown. It searches for whichever are fewer."""
    changes, micros = times.offsets[1:].tolist(), times.micros.tolist() or [0]
    if 3 * len(changes) > len(block.items):
        return list(map(micros.__getitem__, map(bisect_left, repeat(changes), block.ends)))
    stops = [*map(bisect_right, repeat(block.ends), changes), len(block.items)]
    found: list[int] = []
    for time, stop in zip(micros, stops, strict=True):
        found += [time] * (stop - len(found))
    return found
