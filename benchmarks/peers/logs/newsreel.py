"""A journal, through the asyncio client."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable

import newsreel
from benchmarks.peers import logs
from benchmarks.peers.clients.newsreel import remove_journals, spec
from benchmarks.peers.work import Venue


class Log(logs.Log):
    def __init__(self, venue: Venue, stack: contextlib.AsyncExitStack, sync: bool = False) -> None:
        super().__init__(venue, stack)
        self._spec = spec(venue, f"{venue.name}/part=000", sync=sync)
        self._selector = f"name={self._spec.name}"
        self._publisher = None

    async def connect(self) -> None:
        self._client = await self.stack.enter_async_context(
            newsreel.aio.connect(self.venue.address)
        )
        self.append = functools.partial(self._client.append, self._spec.name)

    async def create(self) -> None:
        await self._client.apply(self._spec)
        self.stack.callback(remove_journals, self.venue)
        await self.append(b"")

    async def catch_up(self) -> None:
        await self._client.flush(self._spec.name)

    async def contents(self) -> AsyncIterator[bytes]:
        async for chunk in self._client.read(self._spec.name):
            yield chunk.data

    async def publish(self, record: logs.Record) -> None:
        if self._publisher is None:
            publisher = self._client.publisher(self._selector)
            self._publisher = await self.stack.enter_async_context(publisher)
        await self._publisher.publish(record)

    async def flush(self) -> None:
        await self._publisher.flush()

    async def follow(
        self, count: int, take: Callable[[logs.Record], object], *, alone: bool
    ) -> None:
        async with self._client.subscribe(self._selector) as messages:
            async for message in messages:
                take(message.value)
                if not (count := count - 1):
                    return
