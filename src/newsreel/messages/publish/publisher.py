"""The publisher for asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, Self

from newsreel.client.journals import JournalClient
from newsreel.formats.errors import RecordError
from newsreel.formats.headers import HeadersLike
from newsreel.messages.options import PublishOptions
from newsreel.messages.publish.publishing import Publishing, rows_of

# A loop that only publishes must still let the event loop send.
_TURN_BYTES = 256 << 10


class Publisher:
    """Made by `Client.publisher`. Leaving `async with` waits until all is durable.

    async with client.publisher("table=rides") as publisher:
        await publisher.publish({"id": 2}, key="oslo")
    """

    def __init__(self, client: JournalClient, selector: str, options: PublishOptions) -> None:
        self._core = Publishing(client, asyncio.get_running_loop().call_soon, selector, options)
        # Up to this many bytes added, there is nothing to wait for.
        self._free_until = -1

    async def __aenter__(self) -> Self:
        await self._core.refresh()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def publish(
        self, value: Any, key: Any = None, headers: HeadersLike | None = None
    ) -> None:
        """Queue one record. Records with equal keys go to one journal, in order.

        Subscribers get the key and `headers`, a dict or a list of pairs, with the value.
        It raises RecordError for a value that does not fit, and the error of any earlier
        append that failed.
        """
        core, outbox = self._core, self._core.outbox
        if outbox.added_bytes > self._free_until:
            await self._wait_for_room()
        is_first = not outbox.awaits_turn
        try:
            core.add(value, key, headers)
        except RecordError:
            await core.refresh()
            core.add_again(core.add, value, key, headers)
        if is_first:
            # A lone record should not wait a turn for others that may never come.
            outbox.send_if_due()

    async def publish_batch(self, batch: Any, key: str | None = None) -> None:
        """Queue the rows of an Arrow batch or table, or none if one does not fit.

        `key` names the column that holds each row's key.
        """
        await self._wait_for_room()
        core, rows = self._core, rows_of(batch)
        try:
            core.add_batch(rows, key)
        except RecordError:
            await core.refresh()
            core.add_again(core.add_batch, rows, key)

    @contextlib.asynccontextmanager
    async def transaction(self) -> AsyncIterator[Self]:
        """Subscribers see what is published inside only once it ends without an exception."""
        transaction = self._core.begin()
        try:
            yield self
        except BaseException:
            self._core.roll_back(transaction)
            raise
        await self._core.commit(transaction)

    async def flush(self) -> None:
        """Return once everything published so far is durable."""
        await self._core.flush()

    async def refresh(self) -> None:
        """Take up changes in the set of journals now."""
        await self._core.refresh()

    async def close(self) -> None:
        """Return once everything published is durable, and take no more."""
        await self._core.close()

    async def _wait_for_room(self) -> None:
        core, outbox = self._core, self._core.outbox
        if core.partitions is None:
            await core.refresh()
        if outbox.awaits_turn:
            await asyncio.sleep(0)
        await outbox.room(core.buffer_bytes)
        full_at = outbox.settled_bytes + core.buffer_bytes
        self._free_until = min(outbox.added_bytes + _TURN_BYTES, full_at)
