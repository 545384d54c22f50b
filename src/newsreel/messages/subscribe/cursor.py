"""One journal of a reader: chunks go in, and batches of committed messages come out."""

import collections
import contextlib
import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from newsreel.formats.undecoded import Undecoded, unfinished_error
from newsreel.messages.position import JournalPosition, Reread
from newsreel.messages.subscribe.blocks import Block, Blocks
from newsreel.messages.subscribe.feed import Feed
from newsreel.messages.subscribe.rereading import Rereader
from newsreel.model.values import Chunk
from newsreel.records.sequencer import Replay, Sequencer

# Values decoded from this much are still in the processor's cache when they are handed over.
_PIECE_BYTES = 48 << 10


class Assembler:
    """Joins chunks, which may be cut anywhere, into blocks of whole frames."""

    def __init__(self, blocks: Blocks, offset: int) -> None:
        self.offset = offset
        self.blocks = blocks
        self._left = Undecoded(blocks.journal, offset)

    def add(self, chunk: Chunk | None, only_if_readable: bool = False) -> Block:
        """None is the end of the input."""
        blocks, left = self.blocks, self._left
        if chunk is not None and chunk.offset != left.end:
            # A gap was skipped, and with it the rest of any frame that it cut.
            left = Undecoded(blocks.journal, chunk.offset)
        left = left.finished() if chunk is None else left.plus(blocks.framing, chunk.data)
        if not left.may_have_records:
            large = left.passing
            if large is not None and blocks.on_bad is None:
                # Its end may never come.
                raise unfinished_error(blocks.journal, large.offset, large.start)
            self._left, self.offset = left, (large or left).offset
            return Block([], None, self.offset, True)
        block = blocks.decode(left, final=chunk is None)
        if block.readable or not only_if_readable:
            self._left, self.offset = left.after(block.end), block.end
        return block


class Cursor:
    """`deliver` makes a batch of the first items that are owed, and says how many it used."""

    def __init__(
        self,
        blocks: Blocks,
        start: JournalPosition,
        buffer_bytes: int,
        new_feed: Callable[[], Feed],
        deliver: Callable[[Blocks, list[Any]], tuple[Any, int]],
    ) -> None:
        self.blocks = blocks
        self._next_batch = deliver
        self._assembler = Assembler(blocks, start.offset)
        self._sequencer = Sequencer(start.producers)
        self._owed: collections.deque[list[Any] | Replay | Reread]
        self._owed = collections.deque(copy.deepcopy(start.owed))
        self._buffer_bytes = buffer_bytes
        self._rereader = Rereader(blocks.journal, new_feed)
        # Whether all that is owed is the end of the last block, with no UUID among it.
        self._plain = False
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

    def open_begins(self) -> list[int]:
        """Where the transactions begin whose messages it may yet hand over."""
        replays = [due.begin for due in self._owed if isinstance(due, Replay)]
        return replays + self._sequencer.open_begins()

    def decode_with(self, blocks: Blocks) -> None:
        """Call it only when drained. Open transactions are read again when they commit."""
        blocks.sieve = self.blocks.sieve
        self.blocks = self._assembler.blocks = blocks
        self._sequencer.spill(0)

    def pieces(self, chunk: Chunk) -> Iterator[Chunk]:
        """The chunk in parts, each of which must be added before the next is asked for."""
        begin = 0
        while begin < len(chunk.data):
            # A record that is not whole yet is scanned again with each piece, so pieces grow.
            end = begin + max(_PIECE_BYTES, chunk.offset + begin - self.offset)
            yield Chunk(chunk.offset + begin, chunk.data[begin:end])
            begin = end

    def add(self, chunk: Chunk | None, only_if_readable: bool = False) -> bool:
        """Take the next chunk, or None at the end, and say if it did. Then call `drain`."""
        self._tidy()
        self._last_drained = self.drained_offset
        items, stamps, _, readable = self._assembler.add(chunk, only_if_readable)
        if only_if_readable and not readable:
            return False
        self._plain = stamps is None
        if stamps is not None:
            self._owed += self.blocks.sequence(self._sequencer, stamps, items)
        elif items:
            self._owed.append(items)
        return True

    def drain(self) -> Generator[Any]:
        """The batches that are due, with None wherever it must wait for a read."""
        while self._owed:
            due = self._owed[0]
            if isinstance(due, list):
                yield from self._deliver()
            elif isinstance(due, Replay):
                yield from self._replay(due)
            else:
                yield from self._reread(due)
        self._rereader.tidy(self.offset, self._sequencer.spilled_begins())

    def position(self, unseen: Sequence[Any] = ()) -> JournalPosition:
        """`unseen` is the end of the last batch, which the subscriber has not reached."""
        owed = [
            Reread(self.blocks.offsets(due)) if isinstance(due, list) else copy.deepcopy(due)
            for due in (list(unseen), *self._owed)
            if due
        ]
        offset = self.offset
        if self._plain and owed and isinstance(owed[0], Reread):
            offset, owed = owed[0].offsets[0], []
        return JournalPosition(offset, self._sequencer.states(), owed)

    def _deliver(self) -> Generator[Any]:
        while self._owed and isinstance(items := self._owed[0], list):
            batch, used = self._next_batch(self.blocks, items)
            del items[:used]
            if not items:
                self._owed.popleft()
            if len(batch):
                yield batch

    def _replay(self, replay: Replay) -> Generator[Any]:
        tidied_at = replay.begin
        for block in self._read_again(replay.begin, replay.end, replay.skips):
            if block is None:
                yield None
                continue
            picked = replay.pick(block.stamps, block.items) if block.stamps else []
            replay.begin = block.end
            if picked:
                self._owed.appendleft(picked)
                yield from self._deliver()
            if block.end - tidied_at > self._buffer_bytes // 2 or block.end == replay.end:
                self.blocks.keep_only(self._needed)
                tidied_at = block.end
        self._owed.popleft()

    def _reread(self, reread: Reread) -> Generator[None]:
        wanted = set(reread.offsets)
        found: dict[int, Any] = {}
        for block in self._read_again(min(wanted), self.offset):
            if block is None:
                yield None
                continue
            pairs = zip(self.blocks.offsets(block.items), block.items, strict=True)
            found.update((offset, item) for offset, item in pairs if offset in wanted)
            self.blocks.keep_only(lambda: [*found.values(), *self._needed()])
            if block.end > max(wanted):
                break
        self._owed.popleft()
        if items := [found[offset] for offset in reread.offsets if offset in found]:
            self._owed.appendleft(items)

    def _read_again(
        self, begin: int, end: int, skips: Iterable[tuple[int, int]] = ()
    ) -> Generator[Block | None]:
        assembler = Assembler(self.blocks, begin)
        chunks = self._rereader.chunks(begin, end, skips, self.offset, self.open_begins)
        with contextlib.closing(chunks):
            for chunk in chunks:
                yield None if chunk is None else assembler.add(chunk)
        yield assembler.add(None)

    def _needed(self) -> list[Any]:
        owed = [item for due in self._owed if isinstance(due, list) for item in due]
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
