"""The asyncio client. It mirrors the blocking one."""

import asyncio
import contextlib
import datetime
import importlib
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from newsreel.client import groups
from newsreel.client.folder import attach
from newsreel.client.journals import DEFAULT_TIMEOUT_SECONDS, JournalClient
from newsreel.client.watcher import REFRESH_SECONDS
from newsreel.formats.bad_records import BadRecords
from newsreel.formats.errors import OnBad
from newsreel.messages.groups.options import group_options
from newsreel.messages.options import BUFFER_BYTES, PublishOptions, SubscribeOptions
from newsreel.model.groups import LEASE_SECONDS, MAX_IDLE_SECONDS
from newsreel.model.spec import Change, JournalSpec
from newsreel.model.values import Applied
from newsreel.tables.description import Table
from newsreel.tables.specs import apply_specs
from newsreel.wire.auth.credentials import Credentials

if TYPE_CHECKING:
    from newsreel.messages.groups.operations import Group
    from newsreel.messages.publish.publisher import Publisher
    from newsreel.messages.subscribe.subscriber import Subscription

__all__ = ["Client", "Publisher", "Subscription", "connect"]

_LAZY_NAMES = {
    "Publisher": "newsreel.messages.publish.publisher",
    "Subscription": "newsreel.messages.subscribe.subscriber",
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name in _LAZY_NAMES:
            return getattr(importlib.import_module(_LAZY_NAMES[name]), name)
        raise AttributeError(f"module 'newsreel.aio' has no attribute {name!r}")


def connect(
    url: str | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    zone: str | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    token: str | Callable[[], str] | None = None,
    credentials: Credentials | None = None,
) -> "_Connecting":
    """As `newsreel.connect`. Await it, or use it with `async with`.

    async with newsreel.aio.connect() as client:
        await client.append("notes/today", b"hello")
    """
    credentials = (credentials or Credentials.from_environment()).with_token(token)
    options = {"zone": zone, "timeout": timeout, "credentials": credentials}
    return _Connecting(attach(url, data), options)


class Client(JournalClient):
    """Made by `connect`. It belongs to the event loop that made it."""

    def __init__(self, url: str, attachment: contextlib.ExitStack, **options: Any) -> None:
        super().__init__(url, **options)
        self._attachment = attachment

    async def close(self) -> None:
        """Wait for appends under way. The last user of an embedded broker waits for its files."""
        try:
            await super().close()
        finally:
            await asyncio.to_thread(self._attachment.close)

    async def apply(self, *specs: JournalSpec | Change, dry_run: bool = False) -> list[Applied]:
        """Create or update journals. All are checked before any is changed."""
        return await apply_specs(self, specs, dry_run)

    async def create_table(
        self,
        name: str,
        *,
        schema: Mapping[str, str] | None = None,
        key: str | None = None,
        partitions: int | None = None,
        framing: str | None = None,
        retention: float | str | datetime.timedelta | None = None,
    ) -> Table:
        """As `newsreel.Client.create_table`."""
        from newsreel.tables import operations

        wanted = operations.Definition(
            name,
            schema=schema,
            key=key,
            partitions=partitions,
            framing=framing,
            retention=retention,
        )
        table, _ = await operations.create_table(self, wanted)
        return table

    async def alter_table(
        self,
        name: str,
        *,
        add: Mapping[str, str] | None = None,
        widen: Mapping[str, str] | None = None,
        rename: Mapping[str, str] | None = None,
        drop: str | Iterable[str] | None = None,
        partitions: int | None = None,
    ) -> Table:
        """As `newsreel.Client.alter_table`."""
        from newsreel.tables import operations

        return await operations.alter_table(
            self, name, add=add, widen=widen, rename=rename, drop=drop, partitions=partitions
        )

    async def delete_table(self, name: str) -> None:
        """Delete a table and its rows for good. If it is cut short, call it again."""
        from newsreel.tables import operations

        await operations.delete_table(self, name)

    async def table(self, name: str) -> Table:
        """The table of this name, or TableNotFoundError."""
        from newsreel.tables import operations

        return await operations.table(self, name)

    async def tables(self) -> list[Table]:
        """All tables, in order of name. One that cannot be used says why in its `problem`."""
        from newsreel.tables import operations

        return await operations.tables(self)

    def publisher(
        self,
        selector: str,
        *,
        mapping: str = "modulo",
        buffer_bytes: int = BUFFER_BYTES,
        refresh_seconds: float = REFRESH_SECONDS,
    ) -> "Publisher":
        """As `newsreel.Client.publisher`. Use it with `async with`."""
        from newsreel.messages.publish.publisher import Publisher

        options = PublishOptions(
            mapping=mapping, buffer_bytes=buffer_bytes, refresh_seconds=refresh_seconds
        )
        return Publisher(self, selector, options)

    def subscribe(
        self,
        selector: str,
        *,
        follow: bool = True,
        start: Any = "beginning",
        type: Any = None,
        exact: bool = False,
        bad_records: BadRecords | None = None,
        on_bad: OnBad = None,
        skip_gaps: bool = False,
        buffer_bytes: int = BUFFER_BYTES,
        refresh_seconds: float = REFRESH_SECONDS,
        group: str | None = None,
        auto_commit: bool = True,
        lease_seconds: float = LEASE_SECONDS,
        max_idle_seconds: float = MAX_IDLE_SECONDS,
    ) -> "Subscription":
        """As `newsreel.Client.subscribe`. Use it with `async for`."""
        from newsreel.messages.subscribe.subscriber import Subscription

        options = SubscribeOptions(
            follow=follow,
            start=start,
            type=type,
            exact=exact,
            bad_records=bad_records,
            on_bad=on_bad,
            skip_gaps=skip_gaps,
            buffer_bytes=buffer_bytes,
            refresh_seconds=refresh_seconds,
        )
        if member := group_options(group, auto_commit, lease_seconds, max_idle_seconds):
            from newsreel.messages.groups.subscriber import GroupSubscription

            return GroupSubscription(self, selector, options, member)
        return Subscription(self, selector, options)

    async def groups(self) -> list["Group"]:
        """All groups, in order of name, with their members, partitions and lag."""
        from newsreel.messages.groups import operations

        return await operations.list_groups(self)

    async def group(self, name: str) -> "Group":
        """The group of this name, or GroupNotFoundError."""
        from newsreel.messages.groups import operations

        return await operations.describe_group(self, name)

    async def rewind_group(self, name: str, *, to: Any) -> dict[str, int]:
        """As `newsreel.Client.rewind_group`."""
        from newsreel.messages.groups import operations

        return await operations.rewind_group(self, name, to)

    async def delete_group(self, name: str) -> None:
        """Forget a group's progress. While it has live members, it raises ConflictError."""
        await groups.delete(self, name)


class _Connecting:
    def __init__(
        self, attachment: contextlib.AbstractContextManager[str], options: dict[str, Any]
    ) -> None:
        self._attachment = attachment
        self._options = options

    def __await__(self) -> Generator[Any, None, Client]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Client:
        stack = contextlib.ExitStack()
        # Starting or stopping an embedded broker blocks, so both happen off the loop.
        attaching = asyncio.create_task(asyncio.to_thread(stack.enter_context, self._attachment))
        try:
            self._client = Client(await asyncio.shield(attaching), stack, **self._options)
        except BaseException:
            # A thread cannot be cancelled, and what it attaches must still be let go.
            await asyncio.wait([attaching])
            await asyncio.to_thread(stack.close)
            raise
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()
