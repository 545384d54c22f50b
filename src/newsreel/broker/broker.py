"""A broker: its journals, and its life in the cluster from joining to draining."""

import asyncio
import contextlib
import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any

from newsreel.broker.catalog.adoption import adopt_applied
from newsreel.broker.catalog.journals import Catalog
from newsreel.broker.catalog.mounts import follow_table
from newsreel.broker.catalog.tables import Tables
from newsreel.broker.catalog.views import Views
from newsreel.broker.context import Context, Settings
from newsreel.broker.coordination.committer import COMMITTER, LONE_COMMITTER
from newsreel.broker.coordination.coordinators import Coordinators, Kind
from newsreel.broker.groups.coordinator import GROUPS
from newsreel.broker.hosted_journal import HostedJournal
from newsreel.broker.journal import spans_to_settle
from newsreel.broker.replication.stalls import Stalls
from newsreel.broker.scheduling import Chore, in_turns, turns
from newsreel.broker.spool.epoch import Spool
from newsreel.broker.spool.group_commit import GroupCommit
from newsreel.broker.spool.wal import WriteAheadLog
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.membership import Member
from newsreel.model.errors import InvalidInputError, NewsreelError, StoreError, UnavailableError
from newsreel.model.spec import Change
from newsreel.model.table import tables_named
from newsreel.model.units import format_size
from newsreel.model.values import Applied
from newsreel.wire.link import Link

log = logging.getLogger(__name__)

COORDINATORS: tuple[Kind[Any], ...] = (COMMITTER, LONE_COMMITTER, GROUPS)

_TICK_SECONDS = 1.0
_KEYSPACE_CHECK_SECONDS = 2.0
# A journal with no spool here is forgotten, listing and all, this long after its last request.
_FORGET_SECONDS = 600.0
_DRAIN_POLL_SECONDS = 0.02
_LEASE_MARGIN_SECONDS = 2.0


class Broker:
    def __init__(self, mirror: Mirror, me: Member, wal: WriteAheadLog, settings: Settings) -> None:
        commits = GroupCommit(wal, self._fence_all)
        self.context = context = Context(mirror, me, commits, settings, self._on_peer_notice)
        self.catalog = Catalog(context, Tables(context, self.journal))
        context.follow_table = functools.partial(follow_table, context, self.catalog)
        self.stalls = Stalls(context)
        self.views = Views(context, self.catalog.names, self.stalls)
        self.coordinators = Coordinators(context, self.journal, COORDINATORS)
        self.journals: dict[str, HostedJournal] = {}
        # A request may outlast its journal's place above; a later one must find the same object.
        self._in_use: weakref.WeakValueDictionary[str, HostedJournal] = (
            weakref.WeakValueDictionary()
        )
        self._serving = False
        context.specs.on_change(self._take_in)
        context.epochs.on_change(self._on_change)
        context.assignments.on_change(self._on_change)
        # Journals whose changes wait for a later turn, so that the lease is renewed meanwhile.
        self._changed: dict[str, None] = {}
        self._review = Chore(context.env, lambda _: None, self._take_in_changed, lambda: None, 1.0)
        self._reviewed: object = None
        context.members.on_change(self._on_member_change)
        context.peers.on_return = context.size.on_change = self._reconsider_all

    async def join(self, spools: list[Spool]) -> None:
        """Enter the cluster with the spools found on disk. The mirror must be running."""
        for spool in spools:
            self.journal(spool.journal).add_spool(spool)
        await self._check_own_url()
        await self.context.membership.join()
        self._serving = True
        for name in dict.fromkeys([*self.context.epochs, *self.journals]):
            self._on_change(name)
        self.coordinators.start()

    async def run(self) -> None:
        """Raises if another process takes this broker's id."""
        context = self.context
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(context.membership.run())
            tasks.create_task(context.allocator.run())
            tasks.create_task(context.peers.run())
            tasks.create_task(context.disk_health.run())
            tasks.create_task(self._check_keyspace())
            tasks.create_task(self._tick())

    def journal(self, name: str) -> HostedJournal:
        journal = self.journals.get(name)
        if journal is None:
            journal = self._in_use.get(name) or HostedJournal(self.context, name)
            self.journals[name] = self._in_use[name] = journal
        journal.last_used_at = self.context.env.monotonic()
        return journal

    async def find(self, name: str) -> HostedJournal:
        await self.context.find_spec(name)
        return self.journal(name)

    async def apply(
        self, changes: list[Change], dry_run: bool, check: Callable[[Change], None]
    ) -> list[Applied]:
        # A table takes a journal of an old name only if that is known to be empty.
        joining = (one.name for one in changes if tables_named(one.spec))
        await self.views.wait_until_closed(
            [one for one in joining if one not in self.context.specs]
        )
        outcomes = await self.catalog.apply(changes, dry_run, check)
        moved = [change for change in changes if change.spec and change.head and not dry_run]
        await asyncio.gather(*(adopt_applied(self.journal(one.name), one) for one in moved))
        return outcomes

    async def drain(self, seconds: float) -> None:
        """Hand journals over and store their spools, for at most this long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.coordinators.drain(), seconds / 4)
                # Membership keeps trying by itself.
                with contextlib.suppress(NewsreelError, TimeoutError):
                    await asyncio.wait_for(self.context.membership.drain(), seconds / 4)
                self._reconsider_all()
                while not self._review.idle or any(
                    self._needs_more_time(one) for one in self.journals.values()
                ):
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def close(self) -> None:
        """Leave the cluster. Raises StoreError if the data folder still holds the only copies."""
        self._serving = False
        await self.coordinators.close()
        for chore in (
            self._review,
            self.catalog.tables.chore,
            self.stalls.chore,
            self.context.size.chore,
        ):
            await chore.stop()
        journals = list(self.journals.values())
        owing = [journal for journal in journals if journal.uploader.may_hold_only_copy]
        for journal in journals:
            await journal.reconciler.chore.stop()
            await journal.uploader.chore.stop()
            journal.fence_all(f"broker {self.context.id!r} is stopping")
        await self.context.peers.close()
        # Before the last syncs, so that a disk that is stuck holds up nobody else.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self.context.membership.leave()
        spools = [spool for journal in journals for spool in journal.spools.values()]
        try:
            await self.context.commits.close(spools)
        except OSError as error:
            log.error("Cannot sync the spools: %s", error)
        if owing:
            raise _unfinished(owing)

    async def _check_own_url(self) -> None:
        """Peers would take this broker for the other. One that died here gets a lease to leave."""
        context, me = self.context, self.context.membership.member
        deadline = (
            self.context.env.monotonic() + context.settings.lease_seconds + _LEASE_MARGIN_SECONDS
        )
        while twin := next(
            (m for m in context.members if m != me.id and context.url_of(m) == me.url), None
        ):
            if self.context.env.monotonic() > deadline:
                raise InvalidInputError(
                    f"broker {twin!r} already has the address {me.url}. Give this one a --listen "
                    "or --advertise address of its own, at which the other brokers can reach it."
                )
            await asyncio.sleep(0.05)

    def _needs_more_time(self, journal: HostedJournal) -> bool:
        chores = (journal.reconciler.chore, journal.uploader.chore)
        working = any(not one.idle and one.error is None for one in chores)
        return working or journal.uploader.owes or journal.uploader.waiting

    def _on_change(self, name: str) -> None:
        if turns().is_over():
            self._changed[name] = None
            self._review.wake()
        else:
            self._take_in(name)

    def _take_in(self, name: str) -> None:
        if not self._serving:
            return
        journal = self._in_use.get(name)
        context, record = self.context, self.context.record(name)
        to_lead = record.members and context.route(name)[:1] == (context.id,)
        if to_lead or spans_to_settle(record, context.id):
            journal = self.journal(name)
        if journal is not None:
            journal.reconsider()

    def _on_member_change(self, _: str) -> None:
        # What members say of each other matters only once it makes one of them sick.
        members = self.context.members.items()
        state = [(name, row.value.process, row.value.draining) for name, row in members]
        if (state, self.context.sick.keys()) != self._reviewed:
            self._reviewed = (state, self.context.sick.keys())
            self._reconsider_all()

    def _reconsider_all(self) -> None:
        self._changed.update(dict.fromkeys(self._in_use))
        self._review.wake()

    async def _take_in_changed(self) -> None:
        async for name in in_turns(list(self._changed)):
            del self._changed[name]
            self._take_in(name)

    def _fence_all(self, error: OSError | None) -> None:
        reason = f"broker {self.context.id!r} is mending a spool from its write-ahead log"
        if error is not None:
            reason = str(self.context.disk_health.failed(error))
        for journal in list(self.journals.values()):
            journal.fence_all(reason)

    def _on_peer_notice(self, link: Link, notice: Any) -> None:
        if isinstance(notice, NewsreelError):
            for primary in [one.primary for one in self.journals.values()]:
                if primary is not None:
                    primary.on_notice(link, notice)
            return
        journal = self.journals.get(notice.journal)
        primary = None if journal is None else journal.primary
        if primary is not None and primary.spool.epoch == notice.epoch:
            primary.on_notice(link, notice)

    async def _check_keyspace(self) -> None:
        while True:
            await asyncio.sleep(_KEYSPACE_CHECK_SECONDS)
            try:
                await self.context.mirror.catch_up()
                self.context.keyspace_reachable = True
            except UnavailableError:
                self.context.keyspace_reachable = False

    async def _tick(self) -> None:
        has_lapsed = False
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            now = self.context.env.monotonic()
            self.context.commits.tick()
            self.catalog.tables.tick()
            self.coordinators.tick()
            had_lapsed, has_lapsed = has_lapsed, self.context.membership.has_lapsed
            if has_lapsed and not had_lapsed:
                # Live readers must learn that their journals may have gone on elsewhere.
                self._reconsider_all()
            async for name, journal in in_turns(list(self.journals.items())):
                if (
                    journal.primary
                    and self.context.draining
                    and not self.context.keyspace_reachable
                ):
                    # With no hand-over to be had, the bytes can at least be stored.
                    journal.primary.flush(journal.primary.spool.replica.known)
                if journal.spools or journal.busy or journal.uploader.waiting:
                    journal.tick(now)
                elif now - journal.last_used_at > _FORGET_SECONDS:
                    del self.journals[name]
            await self.stalls.review(list(self.journals.values()))


def _unfinished(owing: list[HostedJournal]) -> StoreError:
    size = sum(spool.size for journal in owing for spool in journal.spools.values())
    context = owing[0].context
    errors = (
        context.why_unreadable(one.name) or one.uploader.chore.error or one.reconciler.chore.error
        for one in owing
    )
    late = any(journal.uploader.owes for journal in owing)
    fallback = "the time to drain ran out." if late else "see `newsreel journals verify`."
    if not context.keyspace_reachable:
        fallback = "etcd could not be reached."
    cause = next((str(error) for error in errors if error), fallback)
    return StoreError(
        f"stopped before it had handed over {len(owing)} journal(s), such as {owing[0].name!r}, "
        f"with {format_size(size)} unstored. Keep the data folder: the next start on it "
        f"finishes the work. The cause: {cause}"
    )
