"""Stores a fragment with its index."""

from collections.abc import Callable, Iterable

from newsreel.model.fragment import Codec, Fragment
from newsreel.model.times import Times
from newsreel.records.index import Body, Header, times_pages, write_index
from newsreel.records.segments import Segment
from newsreel.store.base import Buffer
from newsreel.store.fragments import Sums, write_fragment
from newsreel.store.seekable import Blocks


def write_indexed(
    store: str,
    journal: str,
    begin: int,
    end: int,
    codec: Codec,
    postfix: str,
    content: Callable[[], Iterable[Buffer]],
    sums: Sums | None,
    times: Times,
    counted: Segment | None = None,
) -> tuple[Fragment, Header, Body]:
    """The index lands first: once the file is there, the spools that have its times may go."""
    pages, written = times_pages(times), []

    def write(sha1: str, size: int, blocks: Blocks) -> None:
        counts = (counted.time_before, counted.reached) if counted else (0, None)
        header = Header(begin, end, postfix and f"{postfix}/", sha1, size, times.at(begin), *counts)
        body = Body(pages, blocks, counted.tallies if counted else [])
        write_index(store, journal, header, body)
        written.append((header, body))

    file = write_fragment(store, journal, begin, end, codec, postfix, content, sums, write)
    return file, *written[-1]
