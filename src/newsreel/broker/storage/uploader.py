"""Moves a journal's spooled bytes to its store, and deletes the spools that the store covers."""

import asyncio
import functools
import itertools
import logging

from newsreel.broker.journal import JournalState, spans_to_settle
from newsreel.broker.replication.core import old_spools
from newsreel.broker.replication.reconciler import Reconciler
from newsreel.broker.scheduling import Chore
from newsreel.broker.spool.epoch import Spool
from newsreel.broker.spool.file import SpoolFile
from newsreel.broker.storage.calls import Work
from newsreel.broker.storage.tails import delete_tail, store_tail
from newsreel.model.epoch import EpochRecord, Span
from newsreel.model.errors import DamagedDataError, NewsreelError, UnavailableError
from newsreel.model.fragment import Fragment
from newsreel.records.writing import write_indexed
from newsreel.store.fragments import Sums, sum_up
from newsreel.wire import messages as wire

log = logging.getLogger(__name__)

# How long each member of a span leaves the upload to the member before it.
_TURN_SECONDS = 5.0


class Uploader:
    def __init__(self, journal: JournalState, reconciler: Reconciler) -> None:
        self._journal = journal
        self._reconciler = reconciler
        self._context = journal.context
        self._waiting_since: dict[Span, float] = {}
        self._salvageable_since: dict[str, float] = {}
        self._deferred = False
        warn = functools.partial(self._context.warn, f"store {journal.name!r}")
        self.chore = Chore(self._context.env, warn, self._work, self._report, 2.0)

    @property
    def owes(self) -> bool:
        """Whether this broker holds bytes that it could still help to get stored."""
        current = self._journal.spools.get(self._journal.record.id)
        return (current is not None and current.knows_end) or bool(self._journal.own_spans())

    @property
    def may_hold_only_copy(self) -> bool:
        """Also counts bytes that wait for an operator, as after the loss of the keyspace."""
        record = self._journal.record
        # A failed proposal holds only copies, but cannot be told from an epoch that was lost.
        return self.owes or any(
            spool.size
            and not (spool.intact and old_spools.is_over(record, spool.epoch, spool.number))
            for spool in self._journal.spools.values()
        )

    @property
    def waiting(self) -> bool:
        return bool(self._deferred or self._waiting_since or self._salvageable_since)

    def wake(self) -> None:
        """Files of the running epoch go at once. Old spools wait while takeovers are many."""
        if self._has_finished_file():
            self._deferred = False
            self.chore.wake()
        elif self._has_old_work():
            self._deferred = self._context.backlog.is_rush()
            if not self._deferred:
                self.chore.wake()

    def wake_if_waiting(self) -> None:
        if self.waiting:
            self.wake()

    def _has_finished_file(self) -> bool:
        running = self._journal.spools.get(self._journal.record.id)
        return running is not None and len(running.files) > 1

    def _has_old_work(self) -> bool:
        """Whether past epochs have left anything to store or delete, or a run must be repeated."""
        record, spools = self._journal.record, self._journal.spools.values()
        return (
            any(old_spools.is_over(record, spool.epoch, spool.number) for spool in spools)
            or bool(self._spans())
            or self.waiting
            or self.chore.error is not None
        )

    def _spans(self) -> list[Span]:
        return spans_to_settle(self._journal.record, self._context.id)

    def _report(self) -> None:
        journal = self._journal
        journal.upload_error = self.chore.error
        if (primary := self._reconciler.primary) is not None:
            primary.reconsider()
        journal.changed.fire()

    async def _work(self) -> None:
        journal = self._journal
        if not self._context.is_readable(journal.name):
            return
        spans = self._spans()
        now = self._context.env.monotonic()
        self._waiting_since = {span: self._waiting_since.get(span, now) for span in spans}
        due = [span for span in spans if self._is_our_turn(span, now)]
        try:
            if due:
                async with self._context.backlog.settling(self._context.stores(journal.name)[0]):
                    await self._settle_spans(due)
        except Exception:
            # The running epoch needs no keyspace to upload, so an outage of that must not stop it.
            # A cancellation must, or a broker that stops would wait for a store that hangs.
            await self._upload_settled()
            raise
        await self._upload_settled()
        await self._settle_spools()

    async def _settle_spans(self, due: list[Span]) -> None:
        # Another member may have finished them while this one waited.
        spans = [span for span in self._spans() if span in due]
        spooled = [span for span in spans if not span.copy]
        if spooled and not await self._knows_what_is_stored(spooled):
            journal = self._journal
            await journal.listing.find_spans(journal.record, spooled, journal.spools)
        for span in spans:
            await (self._settle_copy(span) if span.copy else self._settle_span(span))

    async def _settle_copy(self, span: Span) -> None:
        journal, context = self._journal, self._context
        stores = context.stores(journal.name)
        store = functools.partial(store_tail, stores, journal.name, span)
        await context.noted_tables.ensure(stores[0], journal.name, Work.UPLOAD)
        if (fragment := await context.in_store(Work.UPLOAD, stores, store)) is not None:
            journal.listing.add(fragment)
            await context.in_store(Work.UPLOAD, stores, lambda: delete_tail(stores, span))
        else:
            await journal.listing.find([(span.begin, span.end)])
        if journal.listing.index.missing(span.begin, span.end):
            await journal.update_record(lambda latest: old_spools.lose_copy(latest, span))
        else:
            await journal.update_record(lambda latest: old_spools.finish(latest, span))

    async def _upload_settled(self) -> None:
        ahead: dict[SpoolFile, Sums] = {}
        while (primary := self._reconciler.primary) is not None:
            spool, settled = primary.spool, primary.state.settled
            ready = [file for file in spool.files[:2] if file.finished and file.end <= settled]
            first = spool.files[0]
            if first not in ready:
                return
            # Files must reach the store in order, but the next can be hashed meanwhile.
            fragment, ahead = await asyncio.gather(
                self._upload(spool, first.begin, first.end, ahead.get(first)),
                self._sum_up(ready[1:]),
            )
            for link in primary.followers.values():
                link.send(wire.Stored(spool.epoch, fragment))
            if self._journal.spools.get(spool.epoch) is spool:
                spool.drop_stored(fragment.end)
            self.chore.error = None
            self._report()

    async def _sum_up(self, files: list[SpoolFile]) -> dict[SpoolFile, Sums]:
        def work() -> dict[SpoolFile, Sums]:
            return {file: sum_up(file.pieces(file.begin, file.end)) for file in files}

        try:
            return await self._context.in_store(Work.UPLOAD, [], work) if files else {}
        except (OSError, NewsreelError):
            return {}  # The file's own upload meets the error again, and deals with it.

    def _is_our_turn(self, span: Span, now: float) -> bool:
        context = self._context
        order = dict.fromkeys([*span.members, *(sorted(context.members) if span.copy else ())])
        before_me = itertools.takewhile(lambda member: member != context.id, order)
        waited = now >= self._waiting_since[span] + _TURN_SECONDS * sum(
            member in context.members for member in before_me
        )
        return waited or not (span.copy or span.epoch in self._journal.spools)

    async def _knows_what_is_stored(self, spans: list[Span]) -> bool:
        """Whether this process led their epochs, and so needs no listing of a long history.

        While a span is ours nobody salvages it, and its other members cut the same files.
        """
        journal, record = self._journal, self._journal.record
        for span in spans:
            spool = journal.spools.get(span.epoch)
            if spool is None or not spool.intact or span.epoch not in journal.followers:
                return False
            verdict = old_spools.settle_span(
                record, span, spool.ranges, journal.listing.index.missing
            )
            if isinstance(verdict, old_spools.Disown):
                return False
        if self.chore.error is not None:
            return False
        try:
            await self._context.catch_up()
        except UnavailableError:
            return False
        return all(span in journal.own_spans() for span in spans)

    async def _settle_span(self, span: Span) -> None:
        journal, me = self._journal, self._context.id
        spool = journal.spools.get(span.epoch)
        files = spool.ranges if spool else []
        decision = old_spools.settle_span(
            journal.record, span, files, journal.listing.index.missing
        )
        if isinstance(decision, old_spools.Disown):
            await journal.update_record(lambda latest: old_spools.disown(latest, span, [me]))
            return
        for begin, end in decision.ranges:
            assert spool is not None
            fragment = await self._upload(spool, begin, end)
            # It spares them a listing before they delete their spools.
            for link in journal.followers.get(span.epoch, ()):
                link.send(wire.Stored(span.epoch, fragment))
        await journal.update_record(lambda latest: old_spools.finish(latest, span))

    async def _settle_spools(self) -> None:
        journal, record, began = self._journal, self._journal.record, self._context.env.monotonic()
        named = {span.epoch for span in journal.own_spans()}
        others = (spool for spool in journal.spools.values() if spool.epoch not in named)
        over = [spool for spool in others if old_spools.is_over(record, spool.epoch, spool.number)]
        # As in a running epoch, a file that was seen to be stored is not looked for again.
        await journal.listing.find_spools(record, over)
        salvageable, self._salvageable_since = self._salvageable_since, {}
        for spool in over:
            if journal.spools.get(spool.epoch) is spool:
                await self._settle_spool(spool, record, began, salvageable.get(spool.epoch))

    async def _settle_spool(
        self, spool: Spool, record: EpochRecord, began: float, salvageable_since: float | None
    ) -> None:
        """`record` is from before the listing, which `began` then."""
        journal = self._journal
        missing = journal.listing.index.missing
        match old_spools.settle_spool(
            record, spool.epoch, spool.ranges, spool.replica.known, missing
        ):
            case old_spools.Claim() if not spool.intact and (
                salvageable_since is None or began < salvageable_since + _TURN_SECONDS
            ):
                # Its files may be shorter than ones whose upload is still on its way to the store.
                self._salvageable_since[spool.epoch] = salvageable_since or began
            case old_spools.Claim(ranges):
                log.warning("Recovering offsets %s of %r from a spool.", ranges, journal.name)
                claimed = old_spools.claim(record, spool.epoch, self._context.id, ranges)
                await journal.update_record(lambda latest: claimed if latest == record else None)
            case old_spools.Delete():
                # Where bytes were given up, what the checksums reject may be all that is left.
                lost = any(gap.epoch == spool.epoch for gap in record.gaps)
                journal.remove_spool(spool, keep_evidence=lost and not spool.intact)

    async def _upload(
        self, spool: Spool, begin: int, end: int, sums: Sums | None = None
    ) -> Fragment:
        journal = self._journal
        file = spool.file_at(begin)
        assert file is not None
        assert file.plan is not None
        content = functools.partial(file.pieces, begin, end)
        postfix = file.plan.postfix(journal.name, begin, end)
        self._context.require_readable(journal.name)
        store = self._context.stores(journal.name)[0]
        indexer = journal.seeker.indexer
        summing = self._sum_up(
            [file] if not sums and (file.begin, file.end) == (begin, end) else []
        )
        counted, summed = await asyncio.gather(indexer.for_upload(begin, end), summing)
        place = store, journal.name, begin, end, file.plan.codec, postfix
        times = file.times.between(begin, end)
        write = functools.partial(
            write_indexed, *place, content, sums or summed.get(file), times, counted
        )
        await self._context.noted_tables.ensure(store, journal.name, Work.UPLOAD)
        try:
            fragment, header, body = await self._context.in_store(Work.UPLOAD, [store], write)
        except (DamagedDataError, FileNotFoundError) as error:
            journal.found_damaged(spool, error)
            raise UnavailableError(f"its spool is damaged: {error}") from error
        journal.listing.add(fragment)
        indexer.stored(header, body)
        self._context.counters.fragments_stored += 1
        return fragment
