"""Read-committed subscriptions for asyncio."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self

from newsreel.client.journals import JournalClient
from newsreel.messages.groups.options import not_in_a_group
from newsreel.messages.inference import infer_if_needed
from newsreel.messages.options import Last, Numbers, SubscribeOptions
from newsreel.messages.position import Position
from newsreel.messages.subscribe.blocks import Message
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.poller import END, Poller
from newsreel.messages.subscribe.reader import WAIT
from newsreel.model.errors import InvalidInputError

__all__ = ["Last", "Message", "Numbers", "Position", "Subscription"]


class Subscription:
    """Made by `Client.subscribe`. Iterate over it, over `batches()` or over `arrow()`.

    It fixes where to start when it is entered or first read. A cancelled wait loses nothing.
    """

    def __init__(self, client: JournalClient, selector: str, options: SubscribeOptions) -> None:
        self._client = client
        self._arrived = asyncio.Event()
        loop = asyncio.get_running_loop()
        ports = Ports(client, loop.call_soon_threadsafe, self._arrived.set, options.skip_gaps)
        self._poller = Poller(ports, selector, options)
        # Leaving a loop with `break` must not leave reads running.
        weakref.finalize(self, self._poller.close)

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        poller = self._poller
        for message in poller.unseen:
            return message
        if (batch := await self._next_batch()) is END:
            raise StopAsyncIteration
        messages: list[Message] = batch
        poller.unseen = iter(messages)
        return next(poller.unseen)

    async def batches(self) -> AsyncIterator[list[Message]]:
        """Lists of messages, each from one journal, as many at a time as have arrived."""
        while (batch := await self._next_batch()) is not END:
            yield batch

    async def poll(self, timeout: float) -> list[Message]:
        """The next batch, or an empty list at the end or after `timeout` seconds."""
        batch = await self._next_batch(deadline=asyncio.get_running_loop().time() + timeout)
        return [] if batch is END or batch is WAIT else batch

    async def arrow(self, columns: Sequence[str] | None = None) -> AsyncIterator[Any]:
        """Arrow record batches, each from one journal, with the table's schema."""
        await self._open()
        self._poller.use_arrow(await infer_if_needed(self._client, self._poller.table), columns)
        while (batch := await self._next_batch(arrow=True)) is not END:
            yield batch

    @property
    def skipped(self) -> int:
        """The number of bad records that it has skipped."""
        return self._poller.skipped

    async def commit(self) -> None:
        """Count all that was handed over as done, and return once its group has recorded that.

        It raises PartitionsLostError if this member has lost a partition that it owed a commit.
        """
        raise not_in_a_group()

    def position(self) -> Position:
        """The point just after the last message or batch that was handed over."""
        if not self._poller.journals:
            raise InvalidInputError("the subscription has not begun. Enter it with `async with`.")
        return self._poller.position()

    async def close(self) -> None:
        """Stop reading. Iteration ends, and `position` still answers."""
        self._poller.close()

    async def _open(self) -> None:
        if not self._poller.journals:
            await self._poller.open()

    async def _next_batch(self, arrow: bool = False, deadline: float | None = None) -> Any:
        await self._open()
        while True:
            self._arrived.clear()
            if (batch := self._poller.poll(arrow)) is not WAIT:
                return batch
            if deadline is None:
                await self._arrived.wait()
                continue
            try:
                async with asyncio.timeout_at(deadline):
                    await self._arrived.wait()
            except TimeoutError:
                return WAIT
