"""Fetches again the bytes of transactions that a subscription could not hold in memory."""

import collections
import contextlib
import os
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator

from newsreel.messages.subscribe.feed import Feed
from newsreel.model.errors import GapError
from newsreel.model.values import Chunk

# Up to so many transactions that overlap are each read by themselves.
FEW_TRANSACTIONS = 8
# A copy starts at most this far back, and is dropped at twice that size.
COPY_REACH_BYTES = 256 << 20
_CHUNK_BYTES = 256 << 10


class Rereader:
    """Where many transactions overlap, their bytes are fetched once, into a temporary file."""

    def __init__(self, journal: str, new_feed: Callable[[], Feed]) -> None:
        self._journal = journal
        self._new_feed = new_feed
        self._copy: _Copy | None = None
        self._failed_at = -1
        # A copy is made only once reads without one have cost as much as it will.
        self._fetched_bytes = 0

    def chunks(
        self,
        begin: int,
        end: int,
        skips: Iterable[tuple[int, int]],
        reached: int,
        open_begins: Callable[[], list[int]],
    ) -> Generator[Chunk | None]:
        """From `begin` to `end`, but for the `skips`, with None wherever it must wait for a read.

        The subscription is at `reached`, and may yet need the transactions at `open_begins`.
        """
        copy = self._copy_for(begin, end, reached, open_begins)
        if copy is not None and (end <= copy.end or (yield from self._extend(copy, reached))):
            edges = [begin, *(max(begin, edge) for skip in skips for edge in skip), end]
            for first, stop in zip(edges[::2], edges[1::2], strict=True):
                yield from copy.chunks(first, min(stop, end))
            return
        self._fetched_bytes += end - begin
        ahead = collections.deque(skips)
        # One read spans the skips, since each read of a stored file checks all of it.
        with contextlib.closing(self._fetch(begin, end)) as fetched:
            for chunk in fetched:
                yield from (None,) if chunk is None else _outside(ahead, chunk)

    def check(self, begin: int, end: int) -> Generator[None]:
        """Raises GapError unless all these bytes are there."""
        with contextlib.closing(self._fetch(begin, end)) as fetched:
            yield from (None for chunk in fetched if chunk is None)

    def tidy(self, reached: int, spilled_begins: Iterable[int]) -> None:
        """Drop the copy if it is too far back, or no transaction that is out of memory needs it."""
        copy = self._copy
        if copy and (copy.is_behind(reached) or not any(at >= copy.begin for at in spilled_begins)):
            self._copy = None

    def _copy_for(
        self, begin: int, end: int, reached: int, open_begins: Callable[[], list[int]]
    ) -> "_Copy | None":
        if self._copy is not None and self._copy.is_behind(reached):
            self._copy = None
        oldest = max(reached - COPY_REACH_BYTES, self._failed_at)
        if self._copy is None and begin >= oldest:
            overlapping = [at for at in open_begins() if oldest <= at < end]
            first = min(overlapping, default=begin)
            if len(overlapping) > FEW_TRANSACTIONS and self._fetched_bytes >= reached - first:
                with contextlib.suppress(OSError):
                    self._copy, self._fetched_bytes = _Copy(first), 0
        return self._copy if self._copy is not None and begin >= self._copy.begin else None

    def _extend(self, copy: "_Copy", reached: int) -> Generator[None, None, bool]:
        """It fails at a gap or on a full disk, neither of which need concern any transaction."""
        with (
            contextlib.suppress(GapError),
            contextlib.closing(self._fetch(copy.end, reached)) as fetched,
        ):
            for chunk in fetched:
                if chunk is None:
                    yield None
                elif not copy.take(chunk):
                    break
        if copy.end < reached:
            self._copy, self._failed_at = None, reached
        return copy.end >= reached

    def _fetch(self, begin: int, end: int) -> Generator[Chunk | None]:
        feed = self._new_feed()
        feed.read_again(self._journal, begin, end)
        try:
            while True:
                event = feed.take()
                if not isinstance(event, tuple):
                    yield None
                elif event[1] is None:
                    return
                else:
                    yield event[1]
        finally:
            feed.close()


class _Copy:
    """A journal's bytes from `begin` to `end`, in a file with no name."""

    def __init__(self, begin: int) -> None:
        self.begin = self.end = begin
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def is_behind(self, reached: int) -> bool:
        return reached - self.begin > 2 * COPY_REACH_BYTES

    def take(self, chunk: Chunk) -> bool:
        with contextlib.suppress(OSError):
            if chunk.offset == self.end and self._file.write(chunk.data) == len(chunk.data):
                self.end = chunk.end
                return True
        return False

    def chunks(self, begin: int, end: int) -> Iterator[Chunk]:
        for at in range(begin, end, _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, end - at)
            yield Chunk(at, os.pread(self._file.fileno(), size, at - self.begin))


def _outside(skips: collections.deque[tuple[int, int]], chunk: Chunk) -> Iterator[Chunk]:
    """The parts of a chunk that are not to be skipped. It drops the ranges that it has passed."""
    at = chunk.offset
    while at < chunk.end:
        begin, end = skips[0] if skips else (chunk.end, chunk.end)
        if at < begin:
            yield Chunk(at, chunk.data[at - chunk.offset : begin - chunk.offset])
        at = max(at, end)
        if skips and end <= chunk.end:
            skips.popleft()
