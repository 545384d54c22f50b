"""A group's subscription for asyncio."""

import asyncio
import functools
import logging
import sys
import weakref
from typing import Any

from newsreel.client.journals import JournalClient
from newsreel.messages.groups.member import Member, no_position
from newsreel.messages.groups.options import GroupOptions
from newsreel.messages.options import SubscribeOptions
from newsreel.messages.position import Position
from newsreel.messages.subscribe.blocks import Message
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.poller import END
from newsreel.messages.subscribe.reader import WAIT
from newsreel.messages.subscribe.subscriber import Subscription

log = logging.getLogger(__name__)


class GroupSubscription(Subscription):
    def __init__(
        self, client: JournalClient, selector: str, options: SubscribeOptions, group: GroupOptions
    ) -> None:
        self._client = client
        self._arrived = asyncio.Event()
        loop = asyncio.get_running_loop()
        ports = Ports(client, loop.call_soon_threadsafe, self._arrived.set, options.skip_gaps)
        self._member = Member(ports, selector, options, group)
        self._poller = self._member.poller
        self._opening: asyncio.Task[None] | None = None
        self._taker: asyncio.Task[Any] | None = None
        weakref.finalize(self, self._member.abandon)

    async def __aexit__(self, *exception: object) -> None:
        if exception[0] is None:
            await self._close_unless_in_use(is_clean=True)
        else:
            await self._close(is_clean=False)

    async def __anext__(self) -> Message:
        member, self._taker = self._member, asyncio.current_task()
        at_hand = None if member.is_late else member.next_at_hand()
        message: Message = at_hand or await self._next_batch(singly=True)
        if message is END:
            raise StopAsyncIteration
        return message

    async def commit(self) -> None:
        self._member.finish()
        await self._member.commit()

    def position(self) -> Position:
        raise no_position()

    async def close(self) -> None:
        await self._close_unless_in_use(is_clean=sys.exception() is None)

    async def _close_unless_in_use(self, is_clean: bool) -> None:
        """Only the task that has a message can say that it is done, by asking or by returning."""
        taker = self._taker
        if taker is None or taker is asyncio.current_task() or not self._member.has_one_in_hand:
            await self._close(is_clean)
        elif taker.done() or taker.cancelling():
            await self._close(is_clean and _has_returned(taker))
        else:
            self._member.stop()
            taker.add_done_callback(functools.partial(_leave_after, self._member))

    async def _close(self, is_clean: bool) -> None:
        self._member.stop()
        if is_clean:
            self._member.finish(only_if_automatic=True)
        await self._member.leave()

    async def _open(self) -> None:
        if not (self._member.is_open or self._member.is_closing):
            # A wait that is cancelled must not leave the group half joined.
            self._opening = self._opening or asyncio.create_task(self._member.open())
            await asyncio.shield(self._opening)
        elif self._opening is not None and self._opening.done():
            self._opening.result()

    async def _next_batch(
        self, arrow: bool = False, deadline: float | None = None, singly: bool = False
    ) -> Any:
        await self._open()
        member, self._taker = self._member, asyncio.current_task()
        # Messages that have arrived need no wait, so a backlog could starve the heartbeats.
        if member.is_late:
            await member.catch_up()
        try:
            while True:
                self._arrived.clear()
                if (batch := member.poll(arrow, singly)) is not WAIT:
                    break
                try:
                    async with asyncio.timeout_at(deadline):
                        await self._arrived.wait()
                except TimeoutError:
                    break
        finally:
            member.rest()
        if batch is END and member.is_spent:
            await self._close(is_clean=False)
        return batch


def _leave_after(member: Member, task: asyncio.Task[Any]) -> None:
    if member.has_one_in_hand and _has_returned(task):
        member.finish(only_if_automatic=True)
    member.abandon()


def _has_returned(task: asyncio.Task[Any]) -> bool:
    if task.cancelling() or task.cancelled():
        return False
    # Once it has been looked at, asyncio would not report it.
    if (error := task.exception()) is not None:
        log.warning("A task failed with a message in hand, which will come again.", exc_info=error)
    return error is None
