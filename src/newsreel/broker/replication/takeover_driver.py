"""Carries out one takeover: its calls to other brokers, and its write to the keyspace."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from msgspec.structs import replace

from newsreel.broker.journal import JournalState, new_epoch_id
from newsreel.broker.replication import follower
from newsreel.broker.replication.core import old_spools
from newsreel.broker.replication.core.takeover import (
    AskToCopyTail,
    AskToFence,
    Effect,
    HandOver,
    NoWitness,
    Takeover,
)
from newsreel.broker.replication.primary import Primary
from newsreel.broker.storage.calls import Work
from newsreel.broker.storage.tails import delete_tail
from newsreel.model.epoch import EpochRecord, TailCopy, Testimony
from newsreel.model.errors import HeadUnknownError, NewsreelError, UnavailableError
from newsreel.wire import messages as wire
from newsreel.wire.link import Link

log = logging.getLogger(__name__)

# How often a call that has no answer yet is reconsidered.
_RECONSIDER_SECONDS = 0.25


class TakeoverDriver:
    def __init__(self, journal: JournalState, members: tuple[str, ...]) -> None:
        self._journal = journal
        self._context = context = journal.context
        self._current = journal.record
        self._spec = context.spec(journal.name)
        self._epoch = new_epoch_id(journal.context.env)
        sync = self._current.sync if self._spec is None else self._spec.sync
        self._takeover = Takeover(self._current, self._epoch, members, context.id, sync)
        self._plan = journal.new_plan()
        self._links: dict[str, Link] = {}
        self._away: list[str] = []

    async def run(self, on_stop: Callable[[], None]) -> Primary | None:
        """The new epoch's primary, unless that is closed or lost a race."""
        # Before any fence: an epoch that still works is better than one that cannot start.
        for member in self._takeover.members[1:]:
            self._links[member] = await self._context.peers.link_to(member)
        try:
            await self._perform(self._takeover.start())
        except BaseException:
            self._withdraw()
            raise
        # From here a failure leaves the outcome open, so the new spools must stay.
        if await self._journal.update_record(self._successor):
            return self._become_primary(on_stop)
        self._withdraw()
        # The winner may have had another witness, and its copy has the same name.
        if (tail := self._takeover.tail) and not old_spools.is_named(self._journal.record, tail):
            stores = self._context.stores(self._journal.name)[:1]
            await self._context.in_store(Work.UPKEEP, stores, lambda: delete_tail(stores, tail))
        return None

    async def _perform(self, effects: list[Effect]) -> None:
        """All at once, with as few tasks as will do, since a failover has thousands."""
        local = [effect for effect in effects if not self._takes_time(effect)]
        for effect in local:
            await self._perform_one(effect)
        slow = [effect for effect in effects if effect not in local]
        if len(slow) == 1:
            await self._perform_one(slow[0])
        elif slow:
            steps = map(self._perform_one, slow)
            for outcome in await asyncio.gather(*steps, return_exceptions=True):
                if outcome is not None:
                    raise outcome

    def _takes_time(self, effect: Effect) -> bool:
        if not isinstance(effect, AskToFence):
            return True
        return effect.member != self._context.id and effect.member in self._context.members

    async def _perform_one(self, effect: Effect) -> None:
        match effect:
            case AskToFence(member, epoch):
                testimony = await self._fence(member, epoch)
                await self._perform(self._takeover.testified(member, testimony))
            case HandOver(member, handover):
                if member == self._context.id:
                    await follower.join_epoch(self._journal, handover, self._plan)
                else:
                    name, route = self._journal.name, self._context.route
                    call = wire.Hand(0, name, handover, self._plan)
                    async with _unless(lambda: member not in route(name), member):
                        await self._links[member].call(call, type(None))
                await self._perform(self._takeover.handed(member))
            case AskToCopyTail(span):
                if span.members == (self._context.id,):
                    copy = await follower.copy_tail(self._journal, span)
                else:
                    link = await self._context.peers.link_to(span.members[0])
                    copy = await link.call(wire.CopyTail(0, self._journal.name, span), TailCopy)
                await self._perform(self._takeover.copied(copy))
            case NoWitness():
                # Spools also vanish when another takeover has won and they have been stored.
                await self._context.mirror.catch_up()
                if self._journal.record.id != self._current.id:
                    raise self._journal.overtaken()
                for member in self._away:
                    # It is alive, and to advise a reset would give up what it holds.
                    if (error := self._context.members.unreadable.get(member)) is not None:
                        raise error.with_traceback(None)
                raise self._no_witness()

    async def _fence(self, member: str, epoch: str) -> Testimony | None:
        if member == self._context.id:
            return self._journal.fence(epoch, "a new epoch is starting")
        context, call = self._context, wire.Fence(0, self._journal.name, epoch)

        def is_spare() -> bool:
            """One witness is enough, so a sick one is not waited for beside a healthy one."""
            return member in context.sick and any(map(context.is_healthy, self._current.members))

        try:
            async with _unless(is_spare, member):
                found = await (await context.peers.link_to(member)).call(call, list[Testimony])
        except NewsreelError:
            self._away.append(member)
            return None
        return found[0] if found else None

    def _successor(self, latest: EpochRecord) -> EpochRecord | None:
        record = self._takeover.successor(latest)
        if record is None or self._spec is None:
            return record
        return replace(record, stores=self._spec.fragment.stores)

    def _become_primary(self, on_stop: Callable[[], None]) -> Primary | None:
        journal = self._journal
        spool = journal.spools.get(self._epoch)
        if spool is None or self._spec is None or not self._takeover.members:
            return None
        if spool.replica.fenced or journal.record.id != self._epoch:
            raise journal.overtaken()
        for link in self._links.values():
            if link.error is not None:
                raise UnavailableError(str(link.error))
        journal.followers[self._epoch] = tuple(self._links.values())
        log.debug("Leading %r from %d with %s", journal.name, spool.replica.end, list(self._links))
        return Primary(journal, spool, self._spec, self._links, on_stop)

    def _withdraw(self) -> None:
        follower.withdraw(self._journal, self._epoch)
        for link in self._links.values():
            link.send(wire.Withdraw(self._journal.name, self._epoch))

    def _no_witness(self) -> HeadUnknownError:
        name = self._journal.name
        remedy = f"`newsreel journals reset-head {name}`"
        if self._away:
            cause = (
                f"its newest bytes are on brokers that cannot be reached ({', '.join(self._away)})"
                f". Start one of them on its data folder or, if those are gone, run {remedy}"
            )
        else:
            cause = (
                f"the spools of its brokers ({', '.join(self._current.members)}) were lost, "
                f"damaged, or written with `sync: false` when the machine went down. "
                f"Run {remedy}, which keeps all that can be recovered"
            )
        message = f"nothing can prove where {name!r} ends: {cause}."
        epoch = self._current.id
        return HeadUnknownError(message, journal=name, epoch=epoch, transient=bool(self._away))


@contextlib.asynccontextmanager
async def _unless(is_needless: Callable[[], bool], member: str) -> AsyncIterator[None]:
    """A member may be found sick only after it was called, and then never answer."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def reconsider() -> None:
        nonlocal timer
        if is_needless():
            timeout.reschedule(loop.time())
        else:
            timer = loop.call_later(_RECONSIDER_SECONDS, reconsider)

    timer = loop.call_later(_RECONSIDER_SECONDS, reconsider)
    try:
        async with asyncio.timeout(None) as timeout:
            yield
    except TimeoutError:
        raise UnavailableError(f"broker {member!r} does not answer.") from None
    finally:
        timer.cancel()
