"""A read as Gazette's clients take it: each fragment is announced before its content.

They copy one announced fragment at a time from many journals into one stream, so an announcement
must end between appends, and must not cover bytes that turn out to be gone.
"""

import contextlib
import itertools
import logging
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import NamedTuple

from newsreel.client.journals import JournalClient
from newsreel.model.epoch import PRUNED
from newsreel.model.errors import (
    GapError,
    HeadUnknownError,
    InsufficientBrokersError,
    OffsetNotAvailableError,
    StoreError,
)
from newsreel.model.fragment import LAST_OFFSET, Codec, Fragment
from newsreel.model.values import Chunk

log = logging.getLogger(__name__)

SIGNED_SECONDS = 60.0

# Enough for the files of replicas that Gazette had store the same offsets.
_OVERLAPPING_FILES = 3
_SKIPPED_AT_ONCE = 1000


class Announcement(NamedTuple):
    offset: int
    head: int
    fragment: Fragment


async def readable_head(client: JournalClient, name: str) -> tuple[int, HeadUnknownError | None]:
    """Where the journal ends; or how far it can be read, and why that may not be its end."""
    try:
        return (await client.head(name)).offset, None
    except HeadUnknownError as error:
        return error.known, error


async def fragment_at(client: JournalClient, name: str, offset: int, head: int) -> Fragment:
    """The one that holds `offset` and reaches furthest. If none is listed, the span up to one."""
    try:
        listed = await client.fragments(name, offset, sign=SIGNED_SECONDS, limit=_OVERLAPPING_FILES)
    except StoreError:
        # The brokers may still have these bytes.
        listed = []
    if holding := [fragment for fragment in listed if fragment.begin <= offset]:
        return max(holding, key=lambda fragment: fragment.end)
    return Fragment(name, offset, min([head, *(fragment.begin for fragment in listed)]))


@dataclass
class ReadCursor:
    """`offset` is where it has got to; at first, -1 means the head. It jumps over what was pruned.

    `gazctl` prints nothing for a jump, but it does print a failure, and then tries again. So a
    lost range is jumped over only if the caller `knows_of` it, and otherwise raises GapError.

    It skips files stored before `since`. With `urls_suffice`, it stops at a file that has a URL.
    """

    client: JournalClient
    name: str
    offset: int
    knows_of: Callable[[GapError], bool]
    end: int = LAST_OFFSET
    block: bool = False
    since: int = 0
    metadata_only: bool = False
    urls_suffice: bool = False
    head: int = 0

    async def run(self) -> AsyncGenerator[Announcement | Chunk]:
        """Raises OffsetNotAvailableError at the head, unless it is to `block`."""
        self.head, doubt = await readable_head(self.client, self.name)
        if self.offset == -1:
            self.offset = self.head
        while True:
            while self.since and self.offset < self.head:
                await self._skip_old()
            if self.offset >= self.head:
                self._check_may_wait(doubt)
            part = self._fragment() if self.offset < self.head else self._tail()
            try:
                async with contextlib.aclosing(part):
                    async for item in part:
                        yield item
                        if isinstance(item, Announcement) and self._is_last(item.fragment):
                            return
            except GapError as gap:
                if gap.reason != PRUNED:
                    if not self.knows_of(gap):
                        raise
                    log.warning("A Gazette client jumps over a gap: %s", gap)
                self.offset = gap.end
                self.head, doubt = await readable_head(self.client, self.name)
            else:
                if self.offset >= self.end:
                    return

    def _is_last(self, fragment: Fragment) -> bool:
        # `gazctl journals read` never finds the end of a Zstandard file that it fetches itself.
        by_url = self.urls_suffice and bool(fragment.url) and fragment.codec != Codec.ZSTANDARD
        return self.metadata_only or by_url or self.offset >= self.end

    def _check_may_wait(self, doubt: HeadUnknownError | None) -> None:
        if self.offset >= self.end:
            # It may have jumped there, and a client refuses to resume from beyond its end.
            self.offset = self.end
        elif self.block:
            return
        # `gazctl journals reset-head` asks for metadata, and must be told an offset.
        if doubt is not None and doubt.epoch and not self.metadata_only:
            raise InsufficientBrokersError(str(doubt))
        raise OffsetNotAvailableError(f"{self.name!r} ends at {self.head}.", head=self.head)

    async def _fragment(self) -> AsyncGenerator[Announcement | Chunk]:
        fragment = await fragment_at(self.client, self.name, self.offset, self.head)
        self.head = max(self.head, fragment.end)
        announcement = Announcement(self.offset, self.head, fragment)
        stop = max(self.offset + 1, min(fragment.end, self.end))
        if fragment.stored and self._is_last(fragment):
            yield announcement
        async with contextlib.aclosing(self.client.read(self.name, self.offset, end=stop)) as read:
            async for chunk in read:
                if chunk.offset == announcement.offset:
                    yield announcement
                self.offset = chunk.end
                yield chunk

    async def _skip_old(self) -> None:
        """Skip a page of old files, or those up to the first that is young."""
        page = await self.client.fragments(self.name, self.offset, limit=_SKIPPED_AT_ONCE)
        old = list(itertools.takewhile(lambda one: one.stored and one.mod_time < self.since, page))
        if old:
            self.offset = old[-1].end
            self.head = max(self.head, self.offset)
        if len(old) < _SKIPPED_AT_ONCE:
            self.since = 0

    async def _tail(self) -> AsyncGenerator[Announcement | Chunk]:
        announced = self.offset
        read = self.client.read(self.name, self.offset, end=self.end, follow=True)
        async with contextlib.aclosing(read):
            async for chunk in read:
                while self.offset < chunk.end:
                    if self.offset == announced:
                        # A chunk may end within an append. The head never does.
                        head, _ = await readable_head(self.client, self.name)
                        announced = self.head = max(head, chunk.end)
                        span = Fragment(self.name, self.offset, announced)
                        yield Announcement(self.offset, announced, span)
                    data = chunk.data[self.offset - chunk.offset : announced - chunk.offset]
                    piece = Chunk(self.offset, data)
                    self.offset = piece.end
                    yield piece
