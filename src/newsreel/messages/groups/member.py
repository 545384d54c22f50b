"""What a group's asyncio and blocking subscription share. It never waits: it asks to be polled."""

import asyncio
import contextlib
import math
import os
import socket
from collections.abc import Mapping
from typing import Any

from newsreel.client.journals import farewells_of
from newsreel.messages.groups.holdings import Holding
from newsreel.messages.groups.membership import Membership
from newsreel.messages.groups.options import GroupOptions
from newsreel.messages.groups.reader import SharePoller
from newsreel.messages.groups.selection import Selection
from newsreel.messages.groups.starts import check_counted
from newsreel.messages.options import SubscribeOptions
from newsreel.messages.subscribe.blocks import Message
from newsreel.messages.subscribe.decoding import group_of
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.poller import END
from newsreel.messages.subscribe.reader import WAIT
from newsreel.model.errors import ClosedError, InvalidInputError, UnavailableError
from newsreel.model.selector import parse_selector


class Member:
    """`poll` and `rest` are for the thread that reads. Coroutines run on the client's loop."""

    def __init__(
        self, ports: Ports, selector: str, options: SubscribeOptions, group: GroupOptions
    ) -> None:
        self.is_open = False
        # The next ask ends it.
        self.is_closing = False
        self._selection = Selection(
            ports.client, selector, options, lambda journals: self._membership.want(journals)
        )
        self._membership: Membership = Membership(
            ports.client,
            f"{socket.gethostname()}-{os.getpid()}",
            str(parse_selector(selector)),
            group,
            self._selection.starts,
            ports.wake,
            watch=not options.follow,
        )
        self.poller = SharePoller(ports, selector, options)
        self._ports = ports
        self._options = options
        self._group = group
        self._holdings = self._membership.holdings
        # Without `follow`: the number at which each journal ends.
        self._ends: Mapping[str, int] = {}
        # What the poller was last assigned, by this version of the holdings.
        self._reading: dict[str, Holding] = {}
        self._version = 0
        self._has_failed = self._is_cut_short = False
        self._leaving: asyncio.Task[None] | None = None

    @property
    def has_one_in_hand(self) -> bool:
        with self._membership.lock:
            return any(one.handed > one.seen for one in self._holdings.active().values())

    @property
    def is_spent(self) -> bool:
        """Once it has given END: whether nothing is left for the user to commit."""
        return self.is_closing or self._group.auto_commit

    async def open(self) -> None:
        """Join the group, and fix its start wherever it has no progress."""
        client, membership = self._ports.client, self._membership
        await self.poller.open()
        journals = self.poller.journals
        kinds = {group_of(journal): journal for journal in journals}
        await asyncio.gather(*(check_counted(client, one) for one in kinds.values()))
        self._ends = await self.poller.end_numbers()
        self._selection.begin(journals)
        if self._leaving is None:
            farewells_of(client)[self._leave_with_client] = None
        try:
            await membership.join()
        except Exception:
            await self.leave()
            raise
        membership.spawn("listings", self._selection.follow())
        self.is_open = True

    def next_at_hand(self) -> Message | None:
        """A short way to the next message of a batch that is begun. What came before is seen."""
        membership, holdings = self._membership, self._holdings
        with membership.lock:
            holdings.ask()
            now = membership.now()
            if self._version == holdings.version and now < holdings.expires and not self.is_closing:
                for message in self.poller.unseen:
                    assert message.number is not None
                    holdings.hand(self._reading[message.journal], message.number + 1)
                    membership.idle_since = now
                    return message
        return None

    def poll(self, arrow: bool, singly: bool) -> Any:
        """The next batch or, `singly`, message; or WAIT or END. What came before is seen."""
        membership, holdings = self._membership, self._holdings
        with membership.lock:
            holdings.ask()
            membership.idle_since = None
        try:
            return self._read(arrow, singly)
        except BaseException:
            self._has_failed = self.poller.has_failed
            raise
        finally:
            if holdings.has_news and not self.is_closing:
                with contextlib.suppress(ClosedError):
                    self._ports.call_soon(membership.hurry)

    def rest(self) -> None:
        """The user waits no longer. One whose reader has failed should keep nothing from others."""
        self._membership.idle_since = -math.inf if self._has_failed else self._membership.now()

    def finish(self, only_if_automatic: bool = False) -> None:
        """All that was handed out is done."""
        if self._group.auto_commit or not only_if_automatic:
            with self._membership.lock:
                self._holdings.finish()
                if self._membership.idle_since is not None:
                    self.rest()

    @property
    def is_late(self) -> bool:
        return self._membership.is_late

    async def catch_up(self) -> None:
        """For a user that shares the client's loop, and is asking for the next message."""
        with self._membership.lock:
            self._holdings.ask()
            self.rest()
        await self._membership.catch_up()

    async def commit(self) -> None:
        await self._membership.commit()

    def stop(self) -> None:
        """Hand out no more. Any thread may call it."""
        self.is_closing = True
        self.poller.close()

    async def leave(self) -> None:
        await asyncio.shield(self._begin_leaving())

    def abandon(self) -> None:
        """For the garbage collector, which may not wait, nor knows what became of a message."""
        # A closed client has left already, and a closed loop cannot.
        with contextlib.suppress(ClosedError, RuntimeError):
            self._ports.call_soon(self._begin_leaving)

    async def _leave_with_client(self) -> None:
        """It must not seem to have come to its end."""
        self._is_cut_short = not self.is_closing
        await self.leave()

    def _begin_leaving(self) -> asyncio.Task[None]:
        if self._leaving is None:
            self.stop()
            farewells = farewells_of(self._ports.client)
            self._leaving = asyncio.create_task(self._membership.leave())
            self._leaving.add_done_callback(lambda _: farewells.pop(self._leave_with_client, None))
        return self._leaving

    def _read(self, arrow: bool, singly: bool) -> Any:
        membership, holdings, poller = self._membership, self._holdings, self.poller
        while not self.is_closing:
            if membership.error is not None:
                raise membership.error
            if membership.now() >= holdings.expires:
                if membership.outage is not None:
                    raise UnavailableError(
                        f"cannot reach the coordinator of group {self._group.name!r}: "
                        f"{membership.outage}"
                    )
                return WAIT
            self._assign()
            poller.let_pass(membership.standing.cuts)
            batch = poller.poll(arrow)
            if self.is_closing:
                break
            is_batch = batch is not WAIT and batch is not END
            if is_batch and singly:
                poller.unseen = iter(batch)
                batch = next(poller.unseen)
            numbers = self._ends if batch is END else poller.numbers()
            with membership.lock:
                # It may have been let go since it was assigned.
                if is_batch and not self._reading[poller.last_journal].is_active:
                    continue
                for journal, holding in self._reading.items():
                    if holding.is_active:
                        holdings.hand(holding, numbers.get(journal, 0))
                        holdings.reach(holding, poller.reached.get(journal, 0))
                if is_batch:
                    return batch
                holdings.ask()
                if self._version == holdings.version:
                    return END if self._is_through() else WAIT
        if self._is_cut_short:
            raise ClosedError("the client was closed while this subscription was reading.")
        return END

    def _assign(self) -> None:
        with self._membership.lock:
            if self._version == self._holdings.version:
                return
            self._version, active = self._holdings.version, self._holdings.active()
        before, ends = self._reading, self._ends
        kept = {name: one for name, one in active.items() if before.get(name) is one}
        added = {
            name: one
            for name, one in active.items()
            if name not in kept and one.handed < ends.get(name, math.inf)
        }
        self._reading = kept | added
        self.poller.hidden = {name: one.hidden for name, one in self._reading.items()}
        for holdings in (kept, self._reading):
            self.poller.assign({name: one.handed for name, one in holdings.items()})

    def _is_through(self) -> bool:
        """Without `follow`: whether the group has got to every end.

        It stops wanting what is finished, so that it is given a share of the rest.
        """
        if self._options.follow:
            return False
        seen, held = dict(self._membership.standing.seen), self._holdings.active()
        seen |= {name: one.seen for name, one in held.items()}
        selection = self._selection
        waiting = self._ends.keys() & selection.listed.keys() - selection.finished
        through = {name for name in waiting if seen.get(name, -1) >= self._ends[name]}
        uncommitted = {name for name, one in held.items() if one.handed > one.done}
        if through - uncommitted:
            selection.finished |= through - uncommitted
            self._ports.call_soon(selection.tell)
        return through == waiting


def no_position() -> InvalidInputError:
    return InvalidInputError(
        "a group keeps its own progress, so its members have no position. Call commit(), and see "
        "`newsreel groups list`."
    )
