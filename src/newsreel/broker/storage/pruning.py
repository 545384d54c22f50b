"""Removes stored files on purpose, and records that it was on purpose."""

import functools
import itertools
import math
import re
import weakref

from msgspec.structs import replace

from newsreel.broker.journal import JournalState
from newsreel.broker.storage.calls import Work
from newsreel.broker.storage.prunable import end_of_older, sparing_transactions
from newsreel.model.epoch import EpochRecord
from newsreel.model.errors import (
    ConflictError,
    InvalidInputError,
    NotAllowedError,
    StoreError,
    UnavailableError,
)
from newsreel.model.formats import SUMMARY
from newsreel.model.fragment import Fragment
from newsreel.model.gaps import (
    Range,
    first_unpruned,
    intersect,
    join,
    pruned_ranges,
    subtract,
    with_pruned,
)
from newsreel.model.names import RESERVED_FOLDER
from newsreel.records.index import delete_indexes
from newsreel.store.bookkeeping import why_kept
from newsreel.store.fragments import by_offset, list_fragments, walk_fragments
from newsreel.store.index import FragmentIndex
from newsreel.store.parallel import in_parallel
from newsreel.store.urls import open_store
from newsreel.wire.messages import FRAGMENTS_PER_PAGE, Prune

# Where Spark's planner keeps what it has learnt of each stored file.
_SUMMARIES = [f"{RESERVED_FOLDER}/summaries/v{n + 1}" for n in range(SUMMARY.version)]
_SUMMARY = re.compile(r"(?P<begin>[0-9a-f]{16})-[^/]+")

# The request for a pruning's next page, and the files still to go: it lists its journal once.
_unfinished: weakref.WeakKeyDictionary[JournalState, tuple[Prune, list[Fragment]]] = (
    weakref.WeakKeyDictionary()
)


async def prune(journal: JournalState, request: Prune) -> tuple[list[Fragment], bool]:
    """One page of the files removed, and whether more are to go."""
    expected, doomed = _unfinished.pop(journal, (None, []))
    if replace(request, id=0) != expected:
        doomed = [file for file in await _condemn(journal, request) if file.end > request.after]
    # The next page starts after this one's last end, so copies of that file go now.
    last = max((file.end for file in doomed[:FRAGMENTS_PER_PAGE]), default=0)
    page = [file for file in doomed if file.end <= last]
    left = [file for file in doomed if file.end > last]
    if page and not request.dry_run:
        stores = {file.store for file in page}
        await journal.context.begin_writing(stores)
        await journal.context.in_store(Work.UPKEEP, stores, lambda: _delete(page))
    if (page or request.erases) and not (left or request.dry_run):
        await _drop_indexes(journal, of_all=request.erases)
    if left:
        _unfinished[journal] = replace(request, id=0, after=last), left
    return page, bool(left)


async def prune_deleted(journal: JournalState, request: Prune) -> tuple[list[Fragment], bool]:
    """The same for a deleted journal, once all its bytes are in files."""
    context, name = journal.context, journal.name
    await context.catch_up()
    context.require_readable(name)
    if context.spec(name) is not None:
        raise ConflictError(f"{name!r} was made again meanwhile, so its files stay. Look again.")
    record = journal.record
    if record.members or record.unstored:
        raise UnavailableError(
            f"the last bytes of the deleted journal {name!r} are not stored yet. If the brokers "
            "that hold them are gone, apply a spec for it, run `newsreel journals reset-head`, "
            "and delete it again."
        )
    # With this end, rows that a journal of the same name gains meanwhile are safe.
    return await prune(journal, replace(request, end=record.start, erases=True))


async def expire(journal: JournalState, before: float) -> tuple[float | None, int]:
    """Remove the files whose records are all from before a time.

    Returns the time of the next one's last, if there is any, and how many that stay were listed.
    """
    context, record, name = journal.context, journal.record, journal.name
    context.require_spec(name)
    _check_not_kept(name)
    stores, pruned = context.stores(name), pruned_ranges(record.gaps)
    end, next_time = await end_of_older(journal, before)
    files = await context.in_store(
        Work.UPKEEP, stores, lambda: _list_oldest(stores, name, pruned, end)
    )
    chosen, ranges = await _choose_whole(journal, files, record, 0, _last_end(files, end))
    if chosen:
        await context.begin_writing({file.store for file in chosen})
    await _record_pruned(journal, ranges)
    for first in range(0, len(chosen), FRAGMENTS_PER_PAGE):
        page = chosen[first : first + FRAGMENTS_PER_PAGE]
        await context.in_store(Work.UPKEEP, stores, functools.partial(_delete, page))
    if chosen:
        await _drop_indexes(journal)
    # Some are old already, and wait for a transaction or to be stored.
    is_waiting = subtract([(0, end)], pruned_ranges(journal.record.gaps))
    return before if is_waiting else next_time, len(files) - len(chosen)


def _list_oldest(
    stores: tuple[str, ...], journal: str, pruned: list[Range], end: int
) -> list[Fragment]:
    """The files up to the first beyond `end`, if they are listed in an unbroken run. Else all."""
    if len(stores) > 1:
        return list_fragments(stores, journal)
    files, reached = [], 0
    for file in walk_fragments(stores[0], journal):
        files.append(file)
        reached = next((stop for begin, stop in pruned if begin <= reached < stop), reached)
        if file.begin <= reached < file.end:
            if file.end > end:
                break
            reached = file.end
    return by_offset(files)


def _last_end(files: list[Fragment], limit: int) -> int:
    return max((file.end for file in files if file.end <= limit), default=0)


async def _choose_whole(
    journal: JournalState, files: list[Fragment], record: EpochRecord, begin: int, end: int | None
) -> tuple[list[Fragment], list[Range]]:
    """As `choose`, less the files that a transaction needs."""
    stores = journal.context.stores(journal.name)
    chosen, ranges = await journal.context.in_store(
        Work.UPKEEP, stores, functools.partial(choose, files, record, begin, end)
    )
    last = _last_end(chosen, journal.source.known_end)
    if last and (limit := await sparing_transactions(journal, last)) < last:
        return choose(files, record, begin, max(begin, _last_end(chosen, limit)))
    return chosen, ranges


async def _record_pruned(journal: JournalState, ranges: list[Range]) -> None:
    """The counts go first, and the files last: after a crash they are spare, and nothing lost."""
    for _, end in subtract(join(ranges), pruned_ranges(journal.record.gaps)):
        await journal.seeker.indexer.preserve(end)
    await journal.update_record(lambda r: replace(r, gaps=with_pruned(r.gaps, ranges)))


def _check_not_kept(journal: str) -> None:
    if reason := why_kept(journal):
        raise NotAllowedError(f"{reason} Prune its table instead, and give it no retention.")


async def _condemn(journal: JournalState, request: Prune) -> list[Fragment]:
    """All the files that are to go, by their ends. Their ranges are recorded as pruned."""
    context, record = journal.context, journal.record
    if not request.deleted:
        context.require_spec(journal.name)
    _check_not_kept(journal.name)
    before = request.before
    if before is not None and math.isnan(before):
        raise InvalidInputError("`before` is NaN, which is no time. Nothing was deleted.")
    if before is None and request.end is None:
        if not (retention := journal.fragment_spec.retention):
            return []
        before = journal.context.env.time() - retention
    stores = context.stores(journal.name)
    files = await context.in_store(
        Work.UPKEEP, stores, lambda: list_fragments(stores, journal.name)
    )
    if files and not record.number:
        raise NotAllowedError(
            f"this cluster has never written {journal.name!r}, so its files are another's to "
            "prune. Prune it there, or first take it over with `newsreel journals restore`."
        )
    begin, end = request.begin, request.end
    if before is not None:
        older = _last_end(files, (await end_of_older(journal, before))[0])
        end = max(begin, older if end is None else min(end, older))
    if request.erases:
        chosen, ranges = choose(files, record, begin, end)
    else:
        chosen, ranges = await _choose_whole(journal, files, record, begin, end)
    if request.erases and not request.dry_run:
        await journal.update_record(lambda r: replace(r, gaps=with_pruned(r.gaps, ranges)))
    elif not request.dry_run:
        await _record_pruned(journal, ranges)
    return sorted(chosen, key=lambda file: file.end)


async def _drop_indexes(journal: JournalState, *, of_all: bool = False) -> None:
    """And summaries: of all pruned ranges, so also any that a crash or a query left last time.

    The index at the first unpruned offset stays, since numbers go on from it. So do those of a
    span in the middle, which searches step through.
    """
    context, name, gaps = journal.context, journal.name, journal.record.gaps

    def drop(store: str) -> None:
        delete_indexes(store, name, first_unpruned(gaps) + of_all)
        for folder in _SUMMARIES:
            _delete_summaries(store, f"{folder}/{name}/", pruned_ranges(gaps))

    for store in context.stores(name):
        try:
            await context.in_store(Work.UPKEEP, [store], functools.partial(drop, store))
        except StoreError as error:
            if of_all:
                raise
            # The files are gone, which is what the caller must be told.
            context.warn(f"delete the indexes of {name!r}", error)


async def record_expired(journal: JournalState, files: list[Fragment]) -> None:
    """Count as pruned those of `files` that are past retention, without deleting them.

    `gazctl journals prune` lists files and then deletes the old ones itself. Without a record
    made before it sees them, they would read as lost.
    """
    retention = journal.fragment_spec.retention
    if not retention or not journal.record.number or why_kept(journal.name):
        return
    # gazctl gets whole seconds.
    before = int(journal.context.env.time() - retention) + 1
    old = [file for file in files if file.stored and file.mod_time < before]
    if old:
        kept = FragmentIndex(file for file in files if not file.stored or file.mod_time >= before)
        ranges = [part for file in old for part in kept.missing(file.begin, file.end)]
        await _record_pruned(journal, ranges)


def choose(
    files: list[Fragment], record: EpochRecord, begin: int, end: int | None
) -> tuple[list[Fragment], list[Range]]:
    """The files to delete, and the ranges that then count as pruned.

    They are one unbroken span of whole files. What was lost within the span counts as pruned too,
    which is how an operator writes a loss off.
    """
    limit = max([record.start, *(file.end for file in files)])
    limit = limit if end is None else min(limit, end)
    unstored = [(span.begin, span.end) for span in record.unstored]
    chosen = [file for file in files if begin <= file.begin and file.end <= limit]
    kept = FragmentIndex(file for file in files if file.begin < begin or file.end > limit)
    ranges = subtract(kept.missing(begin, limit), unstored)
    for span in unstored:
        ranges += intersect(((file.begin, file.end) for file in chosen), span)
    return chosen, ranges


def _delete(files: list[Fragment]) -> None:
    in_parallel(lambda file: open_store(file.store).delete(file.path), files, 8)


def _delete_summaries(url: str, folder: str, pruned: list[Range]) -> None:
    store = open_store(url)
    found = ((blob, _SUMMARY.fullmatch(blob.path, len(folder))) for blob in store.list(folder))
    begins = ((blob.path, int(name["begin"], 16)) for blob, name in found if name)
    limit = max((end for _, end in pruned), default=0)
    early = itertools.takewhile(lambda one: one[1] < limit, begins)
    spare = [path for path, begin in early if intersect(pruned, (begin, begin + 1))]
    in_parallel(store.delete, spare, 8)
