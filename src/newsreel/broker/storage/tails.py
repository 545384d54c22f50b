"""Copies of journals' tails, which give them a second home while too few disks are left.

A tail cannot be stored as a fragment before the keyspace records it as committed: another takeover
may yet end the epoch sooner. So it waits under `.newsreel/`, as plain bytes. Every call blocks.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence

from newsreel.model.epoch import FilePlan, Span, TailCopy
from newsreel.model.errors import BlobNotFoundError, DamagedDataError
from newsreel.model.fragment import Fragment, content_name
from newsreel.model.names import RESERVED_FOLDER
from newsreel.model.times import MICROS, Times
from newsreel.records import index
from newsreel.records.writing import write_indexed
from newsreel.store.base import Buffer
from newsreel.store.fragments import sum_up
from newsreel.store.urls import open_store

# An index beside the copy. The times of a tail can be too many for the keyspace.
_TIMES = ".index"


def write_tail(
    store: str, span: Span, plan: FilePlan, content: Callable[[], Iterable[Buffer]], times: Times
) -> TailCopy:
    copy = TailCopy(sum_up(content()).sha1, plan)
    header = index.Header(span.begin, span.end, "", copy.sha1, 0, times.at(span.begin))
    packed = index.pack(header, index.Body(index.times_pages(times), None, []))
    open_store(store).put(_path(span, copy) + _TIMES, [packed])
    open_store(store).put(_path(span, copy), map(bytes, content()))
    return copy


def store_tail(stores: Sequence[str], journal: str, span: Span) -> Fragment | None:
    """Make a fragment of the span's copy. None if no store has that, as it was written."""
    copy = span.copy
    assert copy is not None
    postfix = copy.plan.postfix(journal, span.begin, span.end)
    for store in stores:
        content = functools.partial(open_store(store).get, _path(span, copy))
        with contextlib.suppress(BlobNotFoundError):
            if (sums := sum_up(content())).sha1 == copy.sha1:
                place = journal, span.begin, span.end, copy.plan.codec, postfix
                times = _read_times(store, span, copy)
                return write_indexed(stores[0], *place, content, sums, times)[0]
    return None


def delete_tail(stores: Iterable[str], span: Span) -> None:
    assert span.copy is not None
    for store in stores:
        open_store(store).delete(_path(span, span.copy))
        open_store(store).delete(_path(span, span.copy) + _TIMES)


def _read_times(store: str, span: Span, copy: TailCopy) -> Times:
    path, times = _path(span, copy) + _TIMES, Times()
    try:
        _, body = index.unpack(open_store(store).get(path), f"{path} in {store}")
    except (BlobNotFoundError, DamagedDataError):
        # Release 0.1.0 kept only this one.
        return Times([span.begin], [int(copy.plan.first_append_time * MICROS)])
    for page in body.times:
        times.extend(page.times())
    return times


def _path(span: Span, copy: TailCopy) -> str:
    return f"{RESERVED_FOLDER}/tails/{span.epoch}-{content_name(span.begin, span.end, copy.sha1)}"
