"""Listing, reading and writing a journal's files. Every call blocks."""

import hashlib
import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from newsreel.model.errors import DamagedDataError, InvalidInputError, StoreError
from newsreel.model.fragment import Codec, Fragment, fragment_path, parse_fragment
from newsreel.model.names import check_journal_name
from newsreel.store.address import parse_address
from newsreel.store.base import Buffer, Pieces, SignedUrl
from newsreel.store.checked import Download, checked_read, scan
from newsreel.store.layout import Window
from newsreel.store.seekable import Blocks, compress_in_blocks
from newsreel.store.urls import normalise, open_store

# What S3 and GCS list in one request.
PAGE_FILES = 1000
_EVERYWHERE = Window()
_HOLD_BYTES = 1 << 20
_SORTED_AT_ONCE = 2048


def list_fragments(
    store_urls: Iterable[str], journal: str, window: Window = _EVERYWHERE
) -> list[Fragment]:
    """The journal's files, by offset. Copies and overlaps stay in; an index drops them."""
    check_journal_name(journal)
    fragments = []
    for url in dict.fromkeys(map(normalise, store_urls)):
        for count, fragment in enumerate(walk_fragments(url, journal, window), 1):
            fragments.append(fragment)
            if count % PAGE_FILES == 0 and fragment.end >= window.enough:
                break
    return by_offset(fragments)


def by_offset(fragments: list[Fragment]) -> list[Fragment]:
    # One sort of them all would hold the GIL, and so a broker's loop, for as long as it took.
    starts = range(0, len(fragments), _SORTED_AT_ONCE)
    runs = [sorted(fragments[at : at + _SORTED_AT_ONCE], key=_by_offset) for at in starts]
    return list(heapq.merge(*runs, key=_by_offset))


def walk_fragments(url: str, journal: str, window: Window = _EVERYWHERE) -> Iterator[Fragment]:
    """The journal's files in one store, by path. Pages are asked for only as they are needed."""
    store = open_store(url)
    rewrite = parse_address(store.url).rewrite
    after, until = (path and rewrite(f"{journal}/{path}") for path in (window.after, window.until))
    for blob in store.list(rewrite(f"{journal}/"), after):
        if until and blob.path > until:
            return
        if fragment := parse_fragment(journal, store.url, blob.path, blob.size, blob.mod_time):
            yield fragment


def _by_offset(fragment: Fragment) -> tuple[int, int]:
    return fragment.begin, -fragment.end


def read_fragment(
    fragment: Fragment,
    offset: int | None = None,
    end: int | None = None,
    *,
    hold: int = _HOLD_BYTES,
    signed_url: str | None = None,
) -> Pieces:
    """The fragment's bytes from journal offset `offset` up to `end`, in bounded pieces.

    Every piece is checked before it is yielded; damage raises DamagedDataError. A range of at
    most `hold` bytes is kept in memory meanwhile. A longer one may take two passes over the file.
    With a `signed_url` the store is not opened, so no credentials are needed.
    """
    return checked_read(fragment, downloader(fragment, signed_url), offset, end, hold)


def verify_fragment(fragment: Fragment) -> None:
    """Read the whole file. Raises DamagedDataError unless it has its name's length and SHA-1."""
    scan(fragment, downloader(fragment))


class Sums(NamedTuple):
    length: int
    sha1: str
    crc: int


def sum_up(content: Iterable[Buffer]) -> Sums:
    from isal import isal_zlib

    digest, length, crc = hashlib.sha1(usedforsecurity=False), 0, 0
    for piece in content:
        digest.update(piece)
        length += len(piece)
        crc = isal_zlib.crc32(piece, crc)
    return Sums(length, digest.hexdigest(), crc)


def write_fragment(
    store_url: str,
    journal: str,
    begin: int,
    end: int,
    codec: Codec,
    postfix: str,
    content: Callable[[], Iterable[Buffer]],
    sums: Sums | None = None,
    before_landing: Callable[[str, int, Blocks], None] = lambda *_: None,
) -> Fragment:
    """Store the journal's bytes from `begin` to `end`. Doing so again is harmless.

    Without `sums`, `content` is called twice: the file's name holds the SHA-1 of what is in it.
    `before_landing` is given that, the file's size and its blocks while it is not yet to be seen.
    """
    check_journal_name(journal)
    if not 0 <= begin < end:
        raise InvalidInputError(f"offsets {begin} to {end} of {journal!r} are not a fragment.")
    store = open_store(store_url)
    sums = sums or sum_up(content())
    sha1, refusal = sums.sha1, f"offsets {begin} to {end} of {journal!r} were not stored"
    if sums.length != end - begin:
        raise DamagedDataError(f"{refusal}: their source gave {sums.length} bytes.")
    path = parse_address(store.url).rewrite(
        fragment_path(journal, postfix, begin, end, sha1, codec)
    )

    def stored() -> Iterator[bytes]:
        blocks, size = Blocks([], []), 0
        for piece in compress_in_blocks(codec, _unchanged(content(), sums, refusal), blocks):
            size += len(piece)
            yield piece
        before_landing(sha1, size, blocks)

    blob = store.put(path, stored(), gzip_encoded=codec == Codec.GZIP_OFFLOAD_DECOMPRESSION)
    return Fragment(journal, begin, end, sha1, codec, store.url, path, blob.size, blob.mod_time)


def _unchanged(content: Iterable[Buffer], sums: Sums, refusal: str) -> Iterator[Buffer]:
    from isal import isal_zlib

    length = crc = 0
    for piece in content:
        length += len(piece)
        crc = isal_zlib.crc32(piece, crc)
        yield piece
    if (length, crc) != (sums.length, sums.crc):
        raise DamagedDataError(f"{refusal}: their source changed while it was read.")


def downloader(fragment: Fragment, signed_url: str | None = None) -> Download:
    if not fragment.stored:
        raise InvalidInputError(
            f"offsets {fragment.begin} to {fragment.end} of {fragment.journal!r} are in no store "
            "yet. Read them from a broker."
        )
    if signed_url:
        from newsreel.store.backends.signed import download

        return lambda: download(signed_url, fragment)
    return lambda: open_store(fragment.store).get(fragment.path)


def signed(fragments: Sequence[Fragment], seconds: float) -> list[Fragment]:
    """With a `url` that needs no credentials, for those whose store can make one.

    If a store is slow to sign, only the first of them come back, and at least one.
    """
    answers = {}
    for store in {fragment.store for fragment in fragments if fragment.stored}:
        paths = [fragment.path for fragment in fragments if fragment.store == store]
        urls: Sequence[SignedUrl | None] = [None] * len(paths)
        try:
            urls = open_store(store).sign(paths, seconds)
        except StoreError as error:
            # Signing may take a permission that reading does not.
            if error.temporary:
                raise
        answers[store] = deque(urls)
    found = []
    for fragment in fragments:
        if fragment.stored and not answers[fragment.store]:
            break
        if fragment.stored and (url := answers[fragment.store].popleft()):
            fragment = msgspec.structs.replace(fragment, url=url.url, url_expires=url.expires)
        found.append(fragment)
    return found
