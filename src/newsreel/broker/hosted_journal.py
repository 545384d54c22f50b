"""A journal with its reconciler and uploader, and the requests that need them together."""

import asyncio
from collections.abc import Iterator

from msgspec.structs import replace

from newsreel.broker.context import Context
from newsreel.broker.journal import JournalState
from newsreel.broker.replication.core import old_spools
from newsreel.broker.replication.opening import check_history
from newsreel.broker.replication.primary import Primary
from newsreel.broker.replication.reconciler import Reconciler
from newsreel.broker.scheduling import turns
from newsreel.broker.server.reads import check_readable
from newsreel.broker.storage.calls import Work
from newsreel.broker.storage.pruning import record_expired
from newsreel.broker.storage.uploader import Uploader
from newsreel.model.epoch import Span
from newsreel.model.errors import HeadUnknownError, NotAllowedError, UnavailableError
from newsreel.model.fragment import Fragment
from newsreel.model.gaps import intersect, pruned_ranges, subtract
from newsreel.model.spec import Flags
from newsreel.model.values import Head
from newsreel.records.marks import Mark
from newsreel.records.seeker import Query
from newsreel.store.fragments import signed
from newsreel.wire import messages as wire
from newsreel.wire.errors import StrandedError

CLOSE_WHEN_IDLE_SECONDS = 600.0
# How long a flush waits for other brokers' uploads before its client is told to ask again.
_OTHERS_UPLOAD_SECONDS = 0.5
_SETTLE_POLL_SECONDS = 0.002


class HostedJournal(JournalState):
    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context, name, lambda: self.uploader.wake())
        self.reconciler = Reconciler(self)
        self.uploader: Uploader = Uploader(self, self.reconciler)
        self.last_used_at = self.context.env.monotonic()

    @property
    def primary(self) -> Primary | None:
        return self.reconciler.primary

    @property
    def busy(self) -> bool:
        return not (self.reconciler.chore.idle and self.uploader.chore.idle)

    @property
    def stall(self) -> str:
        if (primary := self.primary) is not None:
            return primary.stall
        failures = map(self.context.peers.failure, self.context.route(self.name))
        error = self.reconciler.chore.error or next(filter(None, failures), None)
        return "" if error is None else str(error)

    def reconsider(self) -> None:
        """Take in a change of the keyspace."""
        record = self.record
        for spool in list(self.spools.values()):
            deposed = self.primary is not None and self.primary.spool is spool
            over = old_spools.is_over(record, spool.epoch, spool.number)
            if not spool.replica.fenced and (over or (deposed and record.id != spool.epoch)):
                self.fence(spool.epoch, "its epoch is over")
        if self.primary is not None:
            self.primary.reconsider()
        self.reconciler.wake()
        self.uploader.wake()
        self.announce_change()

    def tick(self, now: float) -> None:
        self.uploader.wake_if_waiting()
        primary = self.primary
        idle = primary is not None and now - primary.last_append_at > CLOSE_WHEN_IDLE_SECONDS
        if primary is not None and idle and not (primary.spool.size or primary.checks.lanes):
            self.reconciler.close()

    async def open(self) -> wire.Opened:
        if self.context.is_mounted(self.name):
            raise NotAllowedError(
                f"{self.name!r} is mounted read-only from a store. Append in the cluster that "
                "writes it or, if that is gone, take it over with `newsreel journals restore`."
            )
        primary = await self.reconciler.find_primary(open_if_closed=True)
        assert primary is not None
        if primary.refusal is not None:
            raise primary.refusal.with_traceback(None)
        in_table = self.context.tables.checked_by(self.name) is not None
        return wire.Opened(primary.state.position, primary.pacing.batch_bytes, in_table=in_table)

    async def head(self) -> Head:
        try:
            return await self._head()
        except HeadUnknownError as error:
            await self.listing.follow(max_age_seconds=1)
            known = max(self.record.start, self.listing.index.end)
            raise HeadUnknownError(str(error), **vars(error) | {"known": known}) from None

    async def settled_head(self, revision: int) -> Head:
        """Its head as of that revision of the keyspace, with every append that has its time.

        If its table is paused, it stays there.
        """
        await self.context.mirror.reach(revision)
        sequenced = None
        while (primary := await self.reconciler.primary_for_reads()) and primary.has_appends:
            replica, table = primary.spool.replica, self.context.tables.of(self.name)
            sequenced = replica.end if sequenced is None else sequenced
            # Unless it is paused, a busy journal might never be without appends.
            if replica.known >= sequenced and not (table and table.paused):
                break
            await asyncio.sleep(_SETTLE_POLL_SECONDS)
        return await self.head()

    async def _head(self) -> Head:
        if (primary := await self.reconciler.primary_for_reads()) is not None:
            return await primary.head()
        record, spec = self.record, self.context.require_spec(self.name)
        if spec.flags == Flags.O_RDONLY:
            # Another cluster may be writing these files.
            await self.listing.follow(spec.fragment.refresh_interval)
            return Head(self.listed_head, record.append_state.registers)
        if not record.number:
            await check_history(self, thorough=False)
        return Head(record.start, record.append_state.registers)

    async def seek(self, call: Query) -> object:
        check_readable(self.context.require_spec(self.name))
        unproven: list[HeadUnknownError] = []

        async def find_head() -> int:
            try:
                return (await self.head()).offset
            except HeadUnknownError as error:
                # What is stored can still be read, so it can be sought in.
                if isinstance(call, wire.Seek) and call.is_for_head:
                    raise
                unproven.append(error)
                return error.known

        answer = await self.seeker.answer(call, find_head)
        is_at_end = isinstance(answer, Mark) and not answer.time and answer.sought != call.offset
        if unproven and is_at_end:
            raise unproven[0]
        return answer

    async def fragments(
        self,
        offset: int,
        sign_seconds: float,
        limit: int = wire.FRAGMENTS_PER_PAGE,
        expire: bool = False,
    ) -> tuple[list[Fragment], bool]:
        """One page of those that end beyond `offset`, and whether more may follow."""
        check_readable(self.context.require_spec(self.name))
        try:
            primary = await self.reconciler.primary_for_reads()
        except HeadUnknownError:
            primary = None
        record, running = self.record, self.primary
        stored_end = record.start if primary is None else primary.spool.files[0].begin
        await self.listing.find_from(offset, stored_end, with_pruned=expire)
        await turns().wait()
        if self.record != record or self.primary is not running:
            return await self.fragments(offset, sign_seconds, limit, expire)
        index = self.listing.index
        held = [(span.begin, span.end) for span in record.unstored]
        if primary is not None:
            held += intersect(primary.spool.ranges, (0, primary.spool.replica.known))
        held = subtract(held, pruned_ranges(record.gaps))
        parts = (part for one in held for part in index.missing(*one))
        unstored = [fragment for part in parts for fragment in self._unstored(*part)]
        found = self.listing.page(offset, limit + 1, () if expire else pruned_ranges(record.gaps))
        found += [fragment for fragment in unstored if fragment.end > offset]
        found.sort(key=lambda fragment: fragment.begin)
        page = found[:limit]
        if expire:
            await record_expired(self, page)
        if sign_seconds and any(fragment.stored for fragment in page):
            stores = self.context.stores(self.name)
            page = await self.context.in_store(
                Work.LOOK, stores, lambda: signed(page, sign_seconds)
            )
        return page, len(found) > len(page)

    def _unstored(self, begin: int, end: int) -> Iterator[Fragment]:
        """The range as the files that it will be, as far as a spool here shows them."""
        record = self.record
        epoch = next((s.epoch for s in record.unstored if s.begin <= begin < s.end), record.id)
        spool = self.spools.get(epoch)
        while begin < end and spool and (file := spool.file_at(begin)) and file.plan:
            stop = min(end, file.end)
            yield Fragment(
                self.name, begin, stop, postfix=file.plan.postfix(self.name, begin, stop)
            )
            begin = stop
        if begin < end:
            yield Fragment(self.name, begin, end)

    async def flush(self, end: int) -> None:
        primary = await self.reconciler.find_primary(open_if_closed=False)
        end = min(end, self.record.start if primary is None else primary.spool.replica.known)
        if primary is not None:
            primary.flush(end)
        asked_at = self.context.env.monotonic()
        self.uploader.chore.wake()
        while True:
            self.context.require_readable(self.name)
            record = self.record
            in_epoch = primary is not None and max(record.start, primary.spool.files[0].begin) < end
            spans = [span for span in record.unstored if span.begin < end]
            if not (in_epoch or spans):
                return
            if in_epoch and self.primary is not primary:
                raise UnavailableError(f"{self.name!r} is changing brokers.")
            chore = self.uploader.chore
            if chore.error is not None and chore.failed_at > asked_at:
                raise chore.error.with_traceback(None)
            if theirs := [span for span in spans if self.context.id not in span.members]:
                await self._wait_for_others(theirs, asked_at + _OTHERS_UPLOAD_SECONDS)
            else:
                await self.changed.wait()

    async def _wait_for_others(self, spans: list[Span], deadline: float) -> None:
        """Their failures are not seen from here, so the client is told who it is waiting for."""
        for span in spans:
            if not any(map(self.context.is_live, span.members)):
                raise self.stranded(span.begin, span.members)
        if not await self.changed.wait(deadline - self.context.env.monotonic()):
            raise StrandedError(
                f"offset {spans[0].begin} of {self.name!r} is not stored yet by the brokers that "
                f"hold it ({', '.join(spans[0].members)}). Their logs say if its store is failing."
            )

    async def reset_head(self) -> int:
        # A mounted journal's head is its own cluster's to reset.
        if not self.context.is_mounted(self.name):
            await self.reconciler.reset_head()
            self.uploader.chore.wake()
            while self.may_salvage(0) and self.upload_error is None:
                await self.changed.wait()
        return (await self.head()).offset

    async def suspend(self, force: bool) -> bool:
        primary = await self.reconciler.find_primary(open_if_closed=False)
        if primary is not None:
            if primary.spool.size and not force:
                return False
            self.reconciler.close()
            while self.record.id == primary.spool.epoch:
                if (error := self.reconciler.chore.error) is not None:
                    raise error.with_traceback(None)
                await self.changed.wait()
        if await self.update_record(lambda r: None if r.members else replace(r, suspended=True)):
            return True
        if force:
            raise UnavailableError(f"appends keep waking {self.name!r}. Stop its writers first.")
        return False
