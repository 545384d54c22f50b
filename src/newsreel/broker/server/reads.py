"""Serves one read: from a spool, from the store, or by naming the broker that has the bytes."""

import asyncio
import contextlib
import functools
from typing import Protocol

from newsreel.broker.catalog.adoption import is_gazettes
from newsreel.broker.journal import JournalState
from newsreel.broker.scheduling import Signal, turns
from newsreel.broker.spool.epoch import Spool
from newsreel.broker.storage.calls import Work
from newsreel.model.epoch import PRUNED, Gap
from newsreel.model.errors import (
    BlobNotFoundError,
    GapError,
    NotAllowedError,
    StoreError,
    UnavailableError,
)
from newsreel.model.fragment import LAST_OFFSET, Fragment
from newsreel.model.gaps import gap_error, intersect, pruned_ranges
from newsreel.model.spec import Flags, JournalSpec
from newsreel.model.table import table_changed, taking_back
from newsreel.store.base import Buffer, Pieces
from newsreel.store.fragments import read_fragment, signed
from newsreel.wire import messages as wire
from newsreel.wire.errors import MovedError

_MAX_CHUNK_BYTES = 1 << 20
_MIN_CHUNK_BYTES = 64 << 10
_TAKEOVER_SECONDS = 1.0
_CUT_OFF_SECONDS = 5.0
# Less than both of these is quicker to send than for the client to open the store.
_LEAST_DELEGATED_BYTES = 256 << 10
_LEAST_DELEGATED_FILES = 16
_DELEGATED_FILES = 256
_SIGNED_SECONDS = 900.0
# Pushing to a reader costs a fraction of waking it, which is worth a longer turn.
_PUSH_SECONDS = 0.02


class Outlet(Protocol):
    writable: bool
    drained: Signal

    @property
    def sign_seconds(self) -> float:
        """The longest that a URL for this caller may be good for."""

    def send(self, message: wire.Message) -> None: ...


def check_readable(spec: JournalSpec) -> None:
    if spec.flags == Flags.O_WRONLY:
        raise NotAllowedError(
            f"{spec.name!r} is write-only. Change `flags` in its spec to read it."
        )


class ReadStream:
    def __init__(self, outlet: Outlet, request: wire.Read) -> None:
        self._outlet = outlet
        self._request = request
        self._offset = request.offset
        self._credit = request.credit
        self._credited = Signal()
        self._nudged = Signal()
        # The offset and record revision for which the stores were last listed in vain.
        self._listed: tuple[int, int] | None = None
        self._turns = turns()
        self._journal: JournalState

    def add_credit(self, size: int) -> None:
        self._credit += size
        self._credited.fire()

    def offer(self, offset: int, data: Buffer, spool: Spool) -> None:
        room = min(self._credit, self._request.end - offset - 1)
        fits = offset == self._offset and 0 < len(data) <= room and self._outlet.writable
        if fits and self._knows_table() and not self._turns.is_over(_PUSH_SECONDS):
            self._send(data, spool)
        else:
            self._journal.tails.pop(self, None)
            self.nudge()

    def nudge(self) -> None:
        self._turns.wake(self._nudged.fire)

    async def run(self, journal: JournalState) -> list[Fragment]:
        """Returns the files that the client is to go on with from the store itself, if any."""
        self._journal = journal
        self._prefer_zone()
        while self._offset < self._request.end:
            await self._wait_for_room()
            await self._check_table()
            spec = journal.context.require_spec(journal.name)
            if not self._request.by_broker:
                check_readable(spec)
            if intersect(pruned_ranges(journal.record.gaps), (self._offset, self._offset + 1)):
                raise gap_error(journal.name, journal.record.gaps, self._offset, LAST_OFFSET)
            if local := journal.source.local_copy(self._offset):
                spool, _, end = local
                size = max(_MIN_CHUNK_BYTES, min(self._credit, _MAX_CHUNK_BYTES))
                end = min(end, self._request.end, self._offset + size)
                self._send(journal.read_spool(spool, self._offset, end), spool)
                await asyncio.sleep(0)
            elif fragment := journal.listing.index.find(self._offset):
                part = await journal.seeker.read_part(fragment, self._offset, self._request.end)
                files = [] if part else await self._files_to_delegate()
                if self._request.table:
                    await self._learn_table_up_to(files[-1].end if files else fragment.end)
                if files:
                    return files
                await self._send_stored(fragment, part)
            elif not self._at_tail():
                await self._look_further()
            elif self._request.wait:
                await self._wait_at_tail()
            else:
                break
        return []

    async def _learn_table_up_to(self, end: int) -> None:
        """Only an epoch record, or its primary, tells a broker which version stored bytes go by."""
        record, spool = self._journal.record, self._current_spool()
        if not record.number:
            await self._journal.context.catch_up_if_possible()
        elif min(end, self._request.end) > (spool.replica.known if spool else record.start):
            await self._journal.context.catch_up()
        await self._check_table()

    def _knows_table(self) -> bool:
        """Whether the reader has the version that every byte here was appended under."""
        stamp, journal = self._request.table, self._journal
        if stamp is None:
            return True
        record = journal.context.tables.of(journal.name)
        is_current = journal.table_revision <= journal.context.mirror.revision
        return is_current and (not record or (record.id == stamp[0] and record.version <= stamp[1]))

    async def _check_table(self) -> None:
        journal = self._journal
        while not self._knows_table():
            heard = journal.table_revision
            await journal.context.catch_up()
            # If it is still ahead, it was a revision of a keyspace that has been wiped since.
            if journal.table_revision == heard:
                journal.table_revision = 0
                if not self._knows_table():
                    raise table_changed(journal.name)
        record = journal.context.tables.of(journal.name) if self._request.table else None
        if record and record.is_taking_back:
            raise taking_back(record.name)

    def _send(self, data: Buffer, spool: Spool | None = None) -> None:
        request, offset = self._request, self._offset
        times = spool.times(offset, offset + len(data)).pack() if spool and request.timed else b""
        # Any buffer is encoded as bytes are.
        self._outlet.send(wire.Data(request.id, offset, data, times))  # type: ignore[arg-type]
        self._offset += len(data)
        self._credit -= len(data)
        self._journal.context.counters.read_bytes += len(data)

    async def _wait_for_room(self) -> None:
        while True:
            await self._turns.wait()
            if self._credit > 0 and self._outlet.writable:
                return
            await (self._credited if self._credit <= 0 else self._outlet.drained).wait()

    def _prefer_zone(self) -> None:
        context, zone = self._journal.context, self._request.zone
        if zone and zone != context.zone:
            members = map(
                context.members.get, filter(context.is_healthy, self._journal.record.members)
            )
            near = [row.value.url for row in members if row and row.value.zone == zone]
            if near:
                raise MovedError(
                    f"zone {zone!r} has a replica.", url=context.env.random.choice(near)
                )

    async def _files_to_delegate(self) -> list[Fragment]:
        journal, request = self._journal, self._request
        index = journal.listing.index
        files: list[Fragment] = []
        reached = self._offset
        while request.delegate and reached < request.end and len(files) < _DELEGATED_FILES:
            if (file := index.find(reached)) is None:
                break
            files.append(file)
            reached = file.end
        if reached - self._offset < _LEAST_DELEGATED_BYTES and len(files) < _LEAST_DELEGATED_FILES:
            return []
        stores = {file.store for file in files}
        seconds = min(_SIGNED_SECONDS, self._outlet.sign_seconds)
        # Without URLs, a reader uses its own credentials or comes back.
        with contextlib.suppress(StoreError):
            return await journal.context.in_store(Work.READ, stores, lambda: signed(files, seconds))
        return files

    async def _send_stored(self, fragment: Fragment, part: Pieces | None) -> None:
        journal = self._journal
        pieces = part or read_fragment(fragment, self._offset, min(fragment.end, self._request.end))
        try:
            while piece := await journal.context.in_store(
                Work.READ, [fragment.store], functools.partial(next, pieces, b"")
            ):
                self._send(piece)
                await self._wait_for_room()
        except BlobNotFoundError:
            await journal.listing.refresh()
            if journal.listing.index.find(self._offset) == fragment:
                raise

    def _current_spool(self) -> Spool | None:
        spool = self._journal.spools.get(self._journal.record.id)
        return spool if spool is not None and spool.intact else None

    def _may_have_foreign_files(self) -> bool:
        """Whether the store may have files that no epoch of this cluster wrote."""
        journal = self._journal
        spec = journal.context.require_spec(journal.name)
        return not journal.record.number or spec.flags == Flags.O_RDONLY

    def _was_listed(self) -> bool:
        journal = self._journal
        return self._listed == (self._offset, journal.context.epochs.revision(journal.name))

    def _at_tail(self) -> bool:
        journal, record = self._journal, self._journal.record
        if record.members:
            spool = self._current_spool()
            return spool is not None and self._offset >= spool.replica.known
        if self._may_have_foreign_files():
            return self._was_listed() and self._offset >= journal.listed_head
        return self._offset >= record.start

    async def _wait_at_tail(self) -> None:
        journal, spool, offset = self._journal, self._current_spool(), self._offset
        fenced = spool is not None and spool.replica.fenced
        seconds = _TAKEOVER_SECONDS if fenced else _CUT_OFF_SECONDS
        if spool is None and self._may_have_foreign_files():
            seconds = journal.fragment_spec.refresh_interval * journal.listing.pages_per_poll()
            self._listed = None
        journal.add_tail(self)
        try:
            nudged = await self._nudged.wait(seconds)
        finally:
            journal.tails.pop(self, None)
        lapsed = journal.context.membership.has_lapsed
        if (not nudged and self._offset == offset) or (lapsed and self._at_tail()):
            if fenced:
                raise UnavailableError(f"{journal.name!r} has no working primary broker.")
            if lapsed or not journal.context.keyspace_reachable:
                # The journal may have moved on without this broker hearing of it.
                raise UnavailableError(f"broker {journal.context.id!r} cannot reach etcd.")

    async def _look_further(self) -> None:
        journal, context, offset = self._journal, self._journal.context, self._offset
        record = journal.record
        holders = next((s.members for s in record.unstored if s.begin <= offset < s.end), ())
        if not holders and offset >= record.start and self._current_spool() is None:
            holders = record.members
        others = [one for one in holders if one != context.id]
        best = list(filter(context.is_healthy, others)) or others
        urls = [url for one in best if (url := context.url_of(one))]
        # A holder that lacks the bytes has most likely seen them stored.
        if urls and (context.id not in holders or self._was_listed()):
            raise MovedError(
                f"other brokers hold {journal.name!r} here.", url=context.env.random.choice(urls)
            )
        if not self._was_listed():
            basis = (offset, context.epochs.revision(journal.name))
            await self._list_for(offset, thorough=not urls)
            self._listed = basis
        elif holders:
            raise journal.stranded(offset, holders)
        elif journal.may_salvage(offset):
            # A reader that skipped this as lost would never come back for it.
            self._listed = None
            if not await journal.changed.wait(_TAKEOVER_SECONDS):
                raise UnavailableError(f"{journal.name!r} is being recovered from a spool.")
        else:
            raise await self._gap()

    async def _list_for(self, offset: int, *, thorough: bool) -> None:
        journal = self._journal
        if self._may_have_foreign_files() and offset >= journal.listing.index.end:
            await journal.listing.follow()
            if offset >= journal.listed_head:
                return
        await journal.listing.find([(offset, offset + 1)], thorough=thorough)

    async def _gap(self) -> GapError:
        journal, record, begin = self._journal, self._journal.record, self._offset
        edges = [span.begin for span in record.unstored] + [gap.end for gap in record.gaps]
        if following := journal.listing.index.after(begin):
            edges.append(following.begin)
        spool = self._current_spool()
        edges.append(record.start if spool is None else spool.files[0].begin)
        end, gaps = min(edge for edge in edges if edge > begin), record.gaps
        first = next(iter(journal.listing.index), None)
        if first is not None and begin < first.begin and await is_gazettes(journal):
            # As it will be recorded if the journal is taken over.
            gaps = (Gap(0, first.begin, PRUNED),)
        return gap_error(journal.name, gaps, begin, end)
