"""The keys under one prefix, as a keyspace of their own."""

import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence

from msgspec.structs import replace

from newsreel.cluster.keyspace.base import Delete, Entry, Keyspace, Put, Update, narrow

__all__ = ["ScopedKeyspace", "within"]


def within(update: Update, prefix: str) -> Update:
    """The part of an update that lies under `prefix`, with that taken off its keys."""
    part, start = narrow(update, prefix), len(prefix)
    changed = [replace(entry, key=entry.key[start:]) for entry in part.changed]
    return Update(part.revision, changed, [key[start:] for key in part.deleted], part.snapshot)


class ScopedKeyspace:
    """See `Keyspace`. Closing it leaves the whole one open."""

    def __init__(self, whole: Keyspace, prefix: str) -> None:
        self._whole = whole
        self._prefix = prefix

    async def get(self, key: str) -> Entry | None:
        entry = await self._whole.get(self._prefix + key)
        return entry and replace(entry, key=key)

    async def range(self, prefix: str) -> Update:
        return within(await self._whole.range(self._prefix + prefix), self._prefix)

    async def revision(self) -> int:
        return await self._whole.revision()

    async def transact(
        self, expect: Mapping[str, int], operations: Sequence[Put | Delete]
    ) -> int | None:
        prefix = self._prefix
        return await self._whole.transact(
            {prefix + key: revision for key, revision in expect.items()},
            [replace(operation, key=prefix + operation.key) for operation in operations],
        )

    async def watch(self, prefix: str) -> AsyncGenerator[Update, None]:
        # A watch of "" must reach every revision, so changes elsewhere come as empty updates.
        async with contextlib.aclosing(self._whole.watch(prefix and self._prefix + prefix)) as all:
            async for update in all:
                yield within(update, self._prefix)

    async def grant(self, ttl_seconds: float) -> int:
        return await self._whole.grant(ttl_seconds)

    async def renew(self, lease: int) -> bool:
        return await self._whole.renew(lease)

    async def revoke(self, lease: int) -> None:
        await self._whole.revoke(lease)

    async def close(self) -> None:
        pass
