"""Keeps a journal's epoch in step with its assignment, at the broker that is to be primary.

An epoch opens when an append needs one, and closes when the journal is idle, suspended or
deleted, or its last broker stops. A closed journal costs its brokers nothing.
"""

import asyncio
import functools

from msgspec.structs import replace

from newsreel.broker.catalog.adoption import adopt
from newsreel.broker.journal import JournalState, new_epoch_id
from newsreel.broker.replication.core import old_spools
from newsreel.broker.replication.core.takeover import reset
from newsreel.broker.replication.opening import (
    check_history,
    claimed_start,
    highest_known,
    prepare_to_open,
)
from newsreel.broker.replication.primary import Primary
from newsreel.broker.replication.takeover_driver import TakeoverDriver
from newsreel.broker.scheduling import Chore
from newsreel.model.errors import (
    HeadUnknownError,
    InsufficientBrokersError,
    NewsreelError,
    UnavailableError,
)
from newsreel.wire.errors import MovedError

# A client is told to ask again after this long, in case another broker knows better.
_LONGEST_WAIT_SECONDS = 2.0
_FRESH_ERROR_SECONDS = 0.1


class Reconciler:
    def __init__(self, journal: JournalState) -> None:
        self.primary: Primary | None = None
        # It may have stopped. Until its epoch is replaced, it still knows what was acknowledged.
        self._last_primary: Primary | None = None
        self._journal = journal
        self._context = journal.context
        self._open_wanted = False
        self._close_wanted = False
        self._changing = asyncio.Lock()
        self._awaiting_store = False
        warn = functools.partial(self._context.warn, f"take over {journal.name!r}")
        self.chore = Chore(self._context.env, warn, self._steer, journal.changed.fire, 1.0)

    def wake(self) -> None:
        if (
            self._last_primary is not None
            and self._last_primary.spool.epoch != self._journal.record.id
        ):
            self._last_primary = None
        if self.chore.error is not None or self._desired_members() is not None:
            self.chore.wake()

    def close(self) -> None:
        self._close_wanted = True
        self.wake()

    async def primary_for_reads(self) -> Primary | None:
        """As `find_primary`, but reads need not wait while a sick replica holds a takeover up."""
        self._context.require_spec(self._journal.name)
        last, record = self._last_primary, self._journal.record
        if self.primary is None and last is not None and last.spool.epoch == record.id:
            spool = self._journal.spools.get(record.id)
            if spool is not None and spool.intact:
                return last
        return await self.find_primary(open_if_closed=False)

    async def find_primary(self, *, open_if_closed: bool) -> Primary | None:
        """This broker's primary of the journal; None if the journal is closed and may stay so."""
        journal, context = self._journal, self._context
        asked_at = self._context.env.monotonic()
        deadline, caught_up = asked_at + _LONGEST_WAIT_SECONDS, False
        while True:
            spec = context.require_spec(journal.name)
            if self.primary is not None:
                return self.primary
            record, route = journal.record, context.route(journal.name)
            # Sent to a primary that is down, thousands of clients would only come straight back.
            is_down = record.members and route and context.peers.failure(route[0])
            if is_down and context.id not in context.sick and await self._changes_before(deadline):
                continue
            if record.members[:1] == route[:1] != ():
                self._redirect(route)
            if not caught_up:
                await context.catch_up()
                caught_up = True
                continue
            if not (record.members or open_if_closed):
                return None
            if record.suspended:
                await journal.update_record(lambda latest: replace(latest, suspended=False))
                continue
            self._redirect(route)
            if spec.home and not context.zones_for(spec):
                raise InsufficientBrokersError(
                    f"no broker is in the home of {journal.name!r} ({', '.join(spec.home)}). "
                    "Start one with such a --zone, or change `home` in its spec."
                )
            if route[:1] == (context.id,):
                if context.draining:
                    raise UnavailableError(f"broker {context.id!r} is stopping.")
                if open_if_closed and (shortage := context.size.shortage(spec, len(route))):
                    raise shortage
                error = self.chore.error
                fresh = self.chore.failed_at > asked_at - _FRESH_ERROR_SECONDS
                outdated = isinstance(error, HeadUnknownError) and error.epoch != record.id
                if error is not None and fresh and not outdated:
                    raise error.with_traceback(None)
                if open_if_closed and not self._open_wanted:
                    self._open_wanted, self._close_wanted = True, False
                    self.wake()
            if not await self._changes_before(deadline):
                raise self._still_waiting()

    async def reset_head(self) -> None:
        """Give up what no live broker can testify to or upload."""
        journal, context = self._journal, self._context
        try:
            await self.find_primary(open_if_closed=False)
            if not journal.record.members:
                await check_history(journal, thorough=True)
        except HeadUnknownError as error:
            async with self._changing:
                await self._reset(error.epoch)
        for span in journal.record.unstored:
            if not (span.copy or any(map(context.is_live, span.members))):
                disown = functools.partial(old_spools.disown, span=span, members=span.members)
                await journal.update_record(disown)

    async def _changes_before(self, deadline: float) -> bool:
        return await self._journal.changed.wait(deadline - self._context.env.monotonic())

    def _still_waiting(self) -> NewsreelError:
        name, context = self._journal.name, self._context
        primary = next(iter(context.route(name)), "")
        error = context.assignments.unreadable.get(name) or context.members.unreadable.get(primary)
        failures = filter(None, map(context.peers.failure, context.route(name)))
        if (error := error or next(failures, None)) is not None:
            return error.with_traceback(None)
        if self._awaiting_store:
            store = context.stores(name)[0]
            return UnavailableError(f"{name!r} cannot be opened until its store answers: {store}")
        return UnavailableError(
            f"{name!r} has no working primary broker. "
            "Check `newsreel brokers list` and the brokers' logs."
        )

    def _redirect(self, route: tuple[str, ...]) -> None:
        if route and route[0] != self._context.id and (url := self._context.url_of(route[0])):
            raise MovedError(f"the primary of {self._journal.name!r} is at {url}.", url=url)

    def _desired_members(self) -> tuple[str, ...] | None:
        """Those of the epoch that this broker should start now, if it should start one."""
        journal, context = self._journal, self._context
        assigned, record = context.route(journal.name), journal.record
        route = tuple([member for member in assigned if member in context.members])
        is_ours, must_close = assigned[:1] == route[:1] == (context.id,), self._is_left_with_it()
        if not (is_ours or must_close) or not context.is_readable(journal.name):
            self._open_wanted = self._close_wanted = False
            return None
        spec, primary = context.spec(journal.name), self.primary
        if not record.members:
            self._close_wanted = False
            if spec is None or context.draining or not self._open_wanted:
                return None
        elif spec is None or not is_ours or self._close_wanted or context.nobody_stays:
            return ()
        elif primary and set(primary.members) == set(route) and record.sync == spec.sync:
            return None
        elif must_close:
            return ()
        if len(route) < min(2, context.size.fewest_replicas(spec)):
            # No tail may rest on one disk. Closed, the journal can at least be read.
            return () if record.members else None
        return None if context.draining or any(map(context.peers.failure, route)) else route

    def _is_left_with_it(self) -> bool:
        """Whether this member must close the epoch, since nobody may be able to take it over."""
        context, name, members = self._context, self._journal.name, self._journal.record.members
        if context.id not in members:
            return False
        if context.id in context.sick:
            return not any(map(context.is_healthy, members))
        if not context.draining:
            return False
        # When all stop at once, the next primary may be gone before it hears of that.
        heir_is_gone = not any(heir in context.members for heir in context.route(name)[:1])
        return heir_is_gone and context.nobody_stays

    async def _steer(self) -> None:
        if self._desired_members() is None:
            return
        try:
            async with self._changing:
                prepared = None
                while not await self._take_over_if(prepared):
                    self._awaiting_store = True
                    prepared = await prepare_to_open(self._journal)
                    self._awaiting_store = False
        finally:
            self._open_wanted = self._awaiting_store = False
        self.wake()

    async def _take_over_if(self, prepared: int | None) -> bool:
        """False if that would open a closed epoch other than the one with this number."""
        async with self._context.backlog.takeovers:
            await self._context.mirror.catch_up()
            members, record = self._desired_members(), self._journal.record
            if members and not record.members and record.number != prepared:
                return False
            if members is not None:
                primary = await TakeoverDriver(self._journal, members).run(self._on_primary_stop)
                if primary is not None:
                    self.primary = self._last_primary = primary
                    self._journal.announce_change()
            return True

    def _on_primary_stop(self) -> None:
        self.primary = None
        self.wake()

    async def _reset(self, epoch: str) -> None:
        """Only the epoch that was found wanting: a later one may be healthy."""
        journal, before = self._journal, self._journal.record
        if self.primary is not None or before.id != epoch:
            return
        await journal.context.begin_writing(journal.context.stores(journal.name)[:1])
        if await adopt(journal):
            self.chore.error = None
            return
        await journal.listing.refresh()
        gap_ends = (gap.end for gap in before.gaps)
        highest = max(highest_known(journal), await claimed_start(journal) or 0, *gap_ends)
        await journal.update_record(
            lambda latest: (
                reset(latest, new_epoch_id(self._context.env), highest)
                if latest.id == before.id
                else None
            )
        )
        self.chore.error = None
