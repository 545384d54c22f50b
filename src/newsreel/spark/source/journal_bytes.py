"""A journal's bytes: from the store where it has them, and from a broker only for the rest.

Here too is what a query says about bytes that are gone.
"""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence

from isal import isal_zlib

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import Table, select_table
from newsreel.model.errors import (
    DamagedDataError,
    GapError,
    JournalNotFoundError,
    StoreError,
    TableChangedError,
)
from newsreel.model.fragment import Fragment
from newsreel.spark.changes import stamps_of
from newsreel.store.base import Pieces
from newsreel.store.codecs import decompress
from newsreel.store.fragments import downloader, read_fragment
from newsreel.store.index import FragmentIndex

# Up to this much of a file is kept while its checksum is worked out, to save a second pass.
_HOLD_BYTES = 128 << 20
HOW_TO_SKIP = "--skip-gaps in `newsreel sql`, skip_gaps in a pipeline, the option skipGaps in Spark"

log = logging.getLogger(__name__)


class JournalBytes:
    def __init__(
        self, client: BlockingJournalClient, journal: str, fragments: Collection[Fragment]
    ) -> None:
        self.journal = journal
        self._index = FragmentIndex(fragments)
        self.asked_broker = False
        # The index keeps no URLs.
        self._whole = {(each.store, each.begin, each.end): each for each in fragments}
        self._client = client

    def covering(self, begin: int, end: int) -> list[Fragment]:
        found = []
        while begin < end:
            fragment = self._index.find(begin) or self._index.after(begin)
            if fragment is None or fragment.begin >= end:
                break
            found.append(self._whole[fragment.store, fragment.begin, fragment.end])
            begin = fragment.end
        return found

    def blocks(self, begin: int, blocks: Sequence[tuple[int, int | None]]) -> Iterator[bytes]:
        """The bytes of adjoining blocks, each given by its end and its checksum.

        Checksums spare a task the rest of a large file, and the SHA-1 of all of it. Where one
        is unknown or wrong, the files are checked in full, which finds the one at fault.
        """
        checked = any(crc is None for _, crc in blocks)
        source = _Cutter(self.read(begin, blocks[-1][0], checked=checked))
        for end, crc in blocks:
            data = b""
            with contextlib.suppress(*(() if checked else (DamagedDataError,))):
                data = source.take(end - begin)
            if not checked and checksum(data) != crc:
                checked, source = True, _Cutter(self.read(begin, blocks[-1][0]))
                data = source.take(end - begin)
            if checked and crc not in (None, checksum(data)):
                raise DamagedDataError(
                    f"offsets {begin} to {end} of {self.journal!r} are not the bytes that the "
                    "query planned to read. If the journal was made anew, run the query again."
                )
            yield data
            begin = end

    def read(self, begin: int, end: int, *, checked: bool = True) -> Iterator[bytes]:
        """Every byte from `begin` to `end`, or GapError."""
        for fragment in self.covering(begin, end):
            if not fragment.stored or fragment.begin > begin:
                continue
            stop, url = min(end, fragment.end), fragment.url or None
            try:
                if checked:
                    pieces = read_fragment(fragment, begin, stop, hold=_HOLD_BYTES, signed_url=url)
                else:
                    pieces = _unchecked(fragment, begin, stop)
                for piece in pieces:
                    begin += len(piece)
                    yield piece
            except StoreError as error:
                # The URL may have expired, or the store be a folder of the broker's machine.
                # If neither, the broker says what is wrong.
                log.warning("reading %r through a broker, because %s", self.journal, error)
                break
        if begin < end:
            self.asked_broker = True
            with contextlib.closing(self._client.read(self.journal, begin, end=end)) as chunks:
                yield from (chunk.data for chunk in chunks)


def checksum(data: bytes | memoryview) -> int:
    return isal_zlib.crc32(data)


class _Cutter:
    """Gives the bytes of pieces in other sizes, with one copy."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._held = memoryview(b"")

    def take(self, size: int) -> bytes:
        """Fewer only at the end."""
        parts, held = [], self._held
        while len(held) < size and (piece := next(self._pieces, None)) is not None:
            parts.append(held)
            size, held = size - len(held), memoryview(piece)
        self._held = held[size:]
        return b"".join([*parts, held[:size]])


def _unchecked(file: Fragment, begin: int, end: int) -> Pieces:
    offset = file.begin
    with contextlib.closing(downloader(file, file.url or None)()) as stored:
        for piece in decompress(file.codec, stored):
            if part := piece[max(0, begin - offset) : end - offset]:
                yield part
            offset += len(piece)
            if offset >= end:
                return
    raise DamagedDataError(f"{file.path!r} is cut short.")


def heads_of(client: BlockingJournalClient, table: Table) -> dict[str, int]:
    """Where its journals end. Raises TableChangedError if `table` may not fit all those bytes."""
    try:
        heads = {name: client.head(name).offset for name in table.journal_names}
    except JournalNotFoundError:
        check_unchanged(client, table)
        raise
    check_unchanged(client, table)
    return heads


def check_unchanged(client: BlockingJournalClient, table: Table) -> None:
    now = select_table(client, table.selector)
    if (now.journal_names, stamps_of(now)) != (table.journal_names, stamps_of(table)):
        raise TableChangedError(
            f"{table.name!r} keeps changing while the query is planned. Try again.",
            journal=table.journal_names[0],
        )


def refusal_of(gap: GapError) -> GapError:
    return GapError(
        f"offsets {gap.begin} to {gap.end} of {gap.journal!r} were {gap.reason}, and the query "
        f"needs them. Restore them, or go on without their rows: {HOW_TO_SKIP}.",
        **vars(gap),
    )


def report_gaps(client: BlockingJournalClient, selector: str) -> None:
    """Warn of what a query that skips gaps went without. Its workers tell only Spark's log."""
    for journal in client.journals(selector):
        name, head = journal.name, client.head(journal.name).offset
        for begin, end in FragmentIndex(client.fragments(name)).missing(journal.first, head):
            log.warning("skipped offsets %d to %d of %r, which are gone.", begin, end, name)
