"""Keeps the notes in the store current, so that `restore` can rebuild journals and tables."""

import asyncio
import contextlib
import functools
import heapq
import itertools
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from newsreel.broker.broker import Broker
from newsreel.broker.scheduling import Chore, Signal, in_turns
from newsreel.broker.storage.calls import Work
from newsreel.model.epoch import Gap
from newsreel.model.errors import ArchivedError, DamagedDataError, NewerFormatError, StoreError
from newsreel.model.spec import Flags, JournalSpec
from newsreel.model.table import TableRecord
from newsreel.store import notes
from newsreel.store.notes import HeadClaim, JournalNote
from newsreel.store.table_notes import read_table_note
from newsreel.store.urls import normalise

_NOTES_AT_ONCE = 64
# Nobody waits for a review, so it leaves the loop and the store to those who do.
_REVIEWS_AT_ONCE = 4
# The longest that a note stays unwritten, archived or gone while its cluster runs.
_REVIEW_SECONDS = 3600.0
# Lifecycle rules count in days, so they never get a note that is renewed at every eighth review.
_REVIEWS_PER_RENEWAL = 8
# A broker that dies may have left the changes of this long unwritten.
_UNWRITTEN_SECONDS = 600.0
# A health check gives a new note this long to be written.
_GRACE_SECONDS = 5.0
_CHECKED_JOURNALS = 4


class _State(NamedTuple):
    """What calls for a new note when it changes. A failover changes none of it."""

    spec: JournalSpec | None
    gaps: tuple[Gap, ...]
    # The last epoch that was seen closed and stored.
    ended: int
    table_id: str
    needs_table: bool
    # Of its table's record, if it is the first partition, which has that noted in every store.
    table_version: int


class _Change(NamedTuple):
    state: _State
    at: float
    # The broker that was to write it.
    writer: str


class NoteWriter:
    def __init__(self, broker: Broker) -> None:
        self._context = context = broker.context
        # Changed journals go before those that are only being reviewed.
        self._changed: dict[str, None] = {}
        self._to_review: dict[str, None] = {}
        self._to_renew: set[str] = set()
        # The last change of every journal, whoever looks after it.
        self._seen: dict[str, _Change] = {}
        # Closed journals whose claim was written again, maybe over that of an opening.
        self._reclaimed: set[str] = set()
        self._deleted_here: set[str] = set()
        self._running = False
        self._writing = False
        self._progressed = Signal()
        warn = functools.partial(context.warn, "note journals in the store")
        self._chore = Chore(self._context.env, warn, self._write, self._progressed.fire, 10)
        context.specs.on_change(self._on_change)
        context.epochs.on_change(self._on_change)
        context.members.on_change(self._on_member_change)
        context.noted_tables.on_removal = self._chore.wake
        broker.catalog.on_deleted.append(self._on_deleted)
        broker.catalog.store_checks.append(self._check)

    async def run(self) -> None:
        async for name in in_turns(self._names()):
            if name not in self._seen:
                self._on_change(name)
        self._running = True
        try:
            self._review(filter(self._context.looks_after, self._names()))
            while True:
                await asyncio.sleep(_REVIEW_SECONDS)
                ours = [n async for n in in_turns(self._names()) if self._context.looks_after(n)]
                # By the clock, so that turns are kept through restarts and failovers.
                turn = int(self._context.env.time() / _REVIEW_SECONDS) % _REVIEWS_PER_RENEWAL
                self._to_renew = {
                    name
                    for name in ours
                    if zlib.crc32(name.encode()) % _REVIEWS_PER_RENEWAL == turn
                }
                self._review(ours)
        finally:
            await self._chore.stop()

    async def finish(self, seconds: float) -> None:
        """Write the notes that changes call for, unless the store fails or the time runs out."""
        self._to_review.clear()
        # An earlier failure may be of one journal's store, and the others' notes are still due.
        failed_at = self._chore.failed_at
        self._chore.wake()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._has_changes() and self._chore.failed_at == failed_at:
                    await self._progressed.wait()

    def _has_changes(self) -> bool:
        return bool(self._changed or self._writing or self._context.noted_tables.to_remove)

    async def _check(self, store: str, names: list[str]) -> None:
        """Raise if the store has lost notes of these journals, and have all written again.

        It reads those that changed longest ago, which a lifecycle rule takes first.
        """
        context, settled = self._context, self._context.env.monotonic() - _GRACE_SECONDS
        ages = [
            (seen.at, name)
            async for name in in_turns(names)
            if (seen := self._seen.get(name)) and seen.at < settled and not context.is_mounted(name)
        ]
        for _, name in heapq.nsmallest(_CHECKED_JOURNALS, ages):
            look = functools.partial(_how_lost, store, name)
            if how := await context.in_store(Work.CHECK, [store], look):
                self._review([name, *self._names()])
                raise StoreError(
                    f"store {store} has lost notes that a restore needs: that of {name!r} is "
                    f"{how}. Appends go on, and the notes are being written again. If a lifecycle "
                    "rule did this, make it spare the folder .newsreel/."
                )

    def _names(self) -> list[str]:
        return [*self._context.specs, *self._context.epochs]

    def _on_change(self, name: str) -> None:
        context = self._context
        spec, record = context.spec(name), context.record(name)
        last = self._seen[name].state if name in self._seen else None
        # Opening an epoch needs no note, since its head claim voids the last one's end.
        ended = record.number > 1 and not (record.members or record.unstored)
        table = context.tables.of(name)
        state = _State(
            spec,
            record.gaps,
            record.number if ended else last.ended if last else 0,
            *_table_fields(table),
            table.version if table and self._is_first(name, table) else 0,
        )
        if spec is None and not record.number:
            self._seen.pop(name, None)
        elif state != last:
            self._seen[name] = _Change(state, self._context.env.monotonic(), self._writer_of(name))
        reopened = name in self._reclaimed and record.members
        if self._running and (reopened or (state != last and context.looks_after(name))):
            self._changed[name] = None
            self._chore.wake()

    def _is_first(self, name: str, table: TableRecord) -> bool:
        return table.partitions[:1] == (name,)

    def _writer_of(self, name: str) -> str:
        members, route = self._context.members, self._context.route(name)
        if route and route[0] in members:
            return route[0]
        return min(
            members.entries, key=lambda one: members.entries[one].create_revision, default=""
        )

    def _on_deleted(self, name: str) -> None:
        self._deleted_here.add(name)
        self._changed[name] = None
        self._chore.wake()

    def _on_member_change(self, member: str) -> None:
        if self._running and member not in self._context.members:
            asyncio.get_running_loop().call_later(
                self._context.settings.lease_seconds, self._review_left_by, member
            )

    def _review_left_by(self, member: str) -> None:
        since = self._context.env.monotonic() - _UNWRITTEN_SECONDS
        left = (name for name, one in self._seen.items() if one.writer == member and one.at > since)
        self._review(filter(self._context.looks_after, left))

    def _review(self, names: Iterable[str]) -> None:
        self._context.noted_tables.doubt()
        self._to_review = dict.fromkeys(names) | self._to_review
        self._chore.wake()

    async def _write(self) -> None:
        failed: list[tuple[bool, str]] = []
        error = None
        try:
            while queue := self._changed or self._to_review:
                review = queue is self._to_review
                names = list(
                    itertools.islice(queue, _REVIEWS_AT_ONCE if review else _NOTES_AT_ONCE)
                )
                for name in names:
                    del queue[name]
                self._writing = True
                writes = (self._note(name, review=review) for name in names)
                outcomes = await asyncio.gather(*writes, return_exceptions=True)
                for name, outcome in zip(names, outcomes, strict=True):
                    if outcome is not None:
                        failed.append((review, name))
                        error = outcome
        finally:
            self._writing = False
            for review, name in failed:
                (self._to_review if review else self._changed)[name] = None
        await self._context.noted_tables.remove_gone()
        if error is not None:
            raise error

    async def _note(self, name: str, *, review: bool) -> None:
        context = self._context
        spec, record = context.spec(name), context.record(name)
        if spec is None and not record.number and name not in self._deleted_here:
            # Not deleted, but lost with the keyspace: the note is what `restore` will need.
            return
        if not context.is_readable(name):
            self._deleted_here.discard(name)
            return
        # The cluster's own store goes first: `restore` looks there, even if the other has failed.
        stores, first = [context.settings.store], normalise(context.stores(name)[0])
        # A mounted journal's own store belongs to another cluster.
        if record.number or (spec is not None and not context.is_mounted(name)):
            stores.append(first)
        table = context.tables.of(name)
        table_id, needs_table = _table_fields(table)
        for store in dict.fromkeys(stores):
            await self._note_table(store, name)
            if spec is None:
                change = functools.partial(_delete_note, store, name, ours=record.number > 0)
            else:
                append_state = None if record.members else record.append_state
                note = JournalNote(
                    spec,
                    record.number,
                    record.start,
                    append_state,
                    record.gaps,
                    not record.unstored,
                    table_id=table_id,
                    needs_table=needs_table,
                )
                change = functools.partial(
                    _update_note,
                    store,
                    replace(note, elsewhere=store != first, file_root=context.policy.file_root),
                    renew=name in self._to_renew,
                )
            try:
                await context.in_store(Work.NOTE, [store], change)
            except NewerFormatError as error:
                # The note stays as it is, and to try again would change nothing.
                context.warn(f"note {name!r} in {store}", error)
        if table is not None and self._is_first(name, table):
            own = (one for one in table.partitions if not context.is_mounted(one))
            for store, partition in {context.stores(one)[0]: one for one in own}.items():
                await self._note_table(normalise(store), partition)
        self._to_renew.discard(name)
        if record.number > 1 and (review or name in self._reclaimed):
            await self._mend_claim(first, name)
        if spec is None:
            self._deleted_here.discard(name)

    async def _note_table(self, store: str, partition: str) -> None:
        """A mounted table's note is its own cluster's to write."""
        table = self._context.tables.of(partition)
        if table is not None and not (table.source and self._context.is_mounted(partition)):
            renew = partition in self._to_renew
            await self._context.noted_tables.ensure(store, partition, Work.NOTE, renew=renew)

    async def _mend_claim(self, store: str, name: str) -> None:
        context = self._context
        overwritten = name in self._reclaimed and context.record(name).members
        with contextlib.suppress(ArchivedError, DamagedDataError):
            read = functools.partial(notes.read_head_claim, store, name)
            try:
                if await context.in_store(Work.NOTE, [store], read) and not overwritten:
                    return
            except NewerFormatError:
                return
        # No epoch after this one was opened, and any that a note calls closed is no later.
        record = context.record(name)
        claim = HeadClaim(name, record.start, record.number - 1, mended=True)
        self._reclaimed.add(name)
        write = functools.partial(notes.write_head_claim, store, claim, was_read=True)
        await context.in_store(Work.NOTE, [store], write)
        if record.members and context.record(name).id == record.id:
            self._reclaimed.discard(name)


def _table_fields(table: TableRecord | None) -> tuple[str, bool]:
    return (table.id, table.has_history) if table else ("", False)


def _how_lost(store: str, name: str) -> str:
    try:
        if (note := notes.read_journal_note(store, name)) is None:
            return "gone"
        notes.read_head_claim(store, name)
        if note.table_id and not read_table_note(replace(note, needs_table=False), store):
            return "without its table's"
    except ArchivedError:
        return "archived"
    except (DamagedDataError, NewerFormatError):
        pass
    return ""


def _is_claimed(store: str, name: str) -> bool:
    try:
        return notes.read_head_claim(store, name) is not None
    except (ArchivedError, DamagedDataError):
        return True


def _delete_note(store: str, name: str, *, ours: bool) -> None:
    # Reading it raises if it is a later release's, which must not be deleted.
    with contextlib.suppress(ArchivedError, DamagedDataError):
        if notes.read_journal_note(store, name) is None:
            return
    # If this keyspace never wrote the journal and someone did, `restore` will need the note.
    if ours or not _is_claimed(store, name):
        notes.delete_journal_note(store, name)


def _update_note(store: str, note: JournalNote, *, renew: bool) -> None:
    name = note.spec.name
    try:
        old = notes.read_journal_note(store, name)
    except (ArchivedError, DamagedDataError) as error:
        # It may be all that is left of a history unknown here.
        if not note.number and (isinstance(error, DamagedDataError) or _is_claimed(store, name)):
            return
        old = None
    if old is not None:
        # A higher number is of a history that the keyspace has lost. `restore` needs its spec too.
        if old.number > note.number:
            return
        # A mount from this very store, of a journal that was never written.
        is_mount = (
            note.spec.flags == Flags.O_RDONLY and note.spec.fragment.stores and not note.number
        )
        if is_mount and not note.elsewhere and old.spec.flags != Flags.O_RDONLY:
            return
        # That it has been opened since, its head claim says.
        opened = replace(
            old, number=note.number, start=note.start, append_state=None, stored=note.stored
        )
        if note in (old, opened) and not renew:
            return
    notes.write_journal_note(store, note, was_read=True)
