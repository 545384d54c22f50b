"""A group's subscription for asyncio."""

import asyncio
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
        self._taker: weakref.ref[asyncio.Task[Any]] | None = None
        weakref.finalize(self, self._member.abandon)

    async def __aexit__(self, *exception: object) -> None:
        await self._close(is_clean=exception[0] is None)

    async def __anext__(self) -> Message:
        message: Message = await self._next_batch(singly=True)
        if message is END:
            raise StopAsyncIteration
        return message

    async def commit(self) -> None:
        self._member.finish()
        await self._member.commit()

    def position(self) -> Position:
        raise no_position()

    async def close(self) -> None:
        taker = self._taker() if self._taker else None
        is_at_work = taker is not None and taker is not asyncio.current_task() and not taker.done()
        if is_at_work and self._member.has_one_in_hand:
            self._member.stop()
        else:
            await self._close(is_clean=sys.exception() is None)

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
        member, task = self._member, asyncio.current_task()
        self._taker = weakref.ref(task) if task else None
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
