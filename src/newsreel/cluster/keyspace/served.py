"""Keys served by a broker to processes that have no keyspace: consumers, and its own workers.

The broker keeps no state for a caller. A watch is a run of long polls of the broker's mirror.
"""

import asyncio
import functools
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from typing import TypeVar

import msgspec

from newsreel.cluster.keyspace.base import (
    Delete,
    Entry,
    Put,
    Update,
    check_transaction,
    narrow,
    summarize,
)
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.keyspace.scoped import ScopedKeyspace, within
from newsreel.model.errors import (
    ClosedError,
    ForbiddenError,
    NotAllowedError,
    ProtocolError,
    UnavailableError,
)

__all__ = ["CONSUMERS", "RemoteKeyspace", "serve_all_keys", "serve_consumer_keys"]

T = TypeVar("T")

log = logging.getLogger(__name__)

CONSUMERS = "consumers/"
MAX_PAGE_BYTES = 4 << 20
_ENTRY_OVERHEAD_BYTES = 96
_POLL_SECONDS = 10.0
_CALL_SECONDS = 5.0
# A renewal that is stuck at one broker must leave time to ask another.
_RENEW_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_FOREIGN_LEASE = "that lease is a broker's or another application's."


class _Get(msgspec.Struct, tag="get"):
    key: str


class _Page(msgspec.Struct, tag="page"):
    prefix: str
    after: str | None


class _Revision(msgspec.Struct, tag="revision"):
    pass


class _Poll(msgspec.Struct, tag="poll"):
    history: str
    revision: int


class _Transact(msgspec.Struct, tag="transact"):
    expect: dict[str, int]
    puts: list[Put]
    deletes: list[Delete]


class _Grant(msgspec.Struct, tag="grant"):
    ttl_seconds: float


class _Renew(msgspec.Struct, tag="renew"):
    lease: int


class _Revoke(msgspec.Struct, tag="revoke"):
    lease: int


class _Polled(msgspec.Struct):
    """Where to poll from next. With `lost`, what came before that cannot be told."""

    history: str
    update: Update
    lost: bool = False


_Write = _Transact | _Grant | _Renew | _Revoke
_Request = _Get | _Page | _Revision | _Poll | _Write
_REQUESTS: msgspec.msgpack.Decoder[_Request] = msgspec.msgpack.Decoder(_Request)


async def serve_consumer_keys(
    mirror: Mirror,
    request: bytes,
    writes: bool,
    reaches: Callable[[str], bool] = lambda application: True,
    foreign_leases: Collection[int] = (),
) -> bytes:
    """Answer a RemoteKeyspace. `writes` is whether the caller was allowed to change anything.

    The keys of an application that it does not reach are not there for it.
    """
    decoded = _decode(request)
    if isinstance(decoded, _Write) and not writes:
        raise NotAllowedError("this call may only read the consumers' keys.")
    if isinstance(decoded, _Renew | _Revoke) and decoded.lease in foreign_leases:
        raise ForbiddenError(_FOREIGN_LEASE)
    reaches = functools.cache(reaches)
    answer = await _answer(mirror, CONSUMERS, decoded, lambda key: reaches(key.partition("/")[0]))
    return msgspec.msgpack.encode(answer)


async def serve_all_keys(mirror: Mirror, request: bytes) -> bytes:
    """Answer the RemoteKeyspace of another broker of the same `serve`."""
    return msgspec.msgpack.encode(await _answer(mirror, "", _decode(request), lambda _: True))


def _decode(request: bytes) -> _Request:
    try:
        return _REQUESTS.decode(request)
    except msgspec.DecodeError as error:
        raise ProtocolError(f"this is not a request for keys: {error}.") from None


async def _answer(
    mirror: Mirror, scope: str, request: _Request, sees: Callable[[str], bool]
) -> object:
    keys = ScopedKeyspace(mirror.keyspace, scope)
    match request:
        case _Get(key):
            return await keys.get(key) if sees(key) else None
        case _Page(prefix, after):
            found = [entry for entry in (await keys.range(prefix)).changed if sees(entry.key)]
            return _page([entry for entry in found if after is None or entry.key > after])
        case _Revision():
            return await keys.revision()
        case _Poll():
            return await _poll(mirror, scope, request, sees)
        case _Transact(expect, puts, deletes):
            for key in (*expect, *(put.key for put in puts), *(one.key for one in deletes)):
                if not sees(key):
                    raise ForbiddenError(
                        f"the token does not cover the application {key.partition('/')[0]!r}. "
                        "Make one with `newsreel tokens create --app`."
                    )
            return await keys.transact(expect, [*puts, *deletes])
        case _Grant(ttl_seconds):
            return await keys.grant(ttl_seconds)
        case _Renew(lease):
            return await keys.renew(lease)
        case _Revoke(lease):
            if any(e.lease == lease and not sees(e.key) for e in (await keys.range("")).changed):
                raise ForbiddenError(_FOREIGN_LEASE)
            await keys.revoke(lease)
    return None


def _size(entry: Entry) -> int:
    return len(entry.key) + len(entry.value) + _ENTRY_OVERHEAD_BYTES


def _page(entries: list[Entry]) -> tuple[list[Entry], bool]:
    size = 0
    for count, entry in enumerate(entries):
        if (size := size + _size(entry)) > MAX_PAGE_BYTES and count:
            return entries[:count], True
    return entries, False


async def _poll(mirror: Mirror, scope: str, request: _Poll, sees: Callable[[str], bool]) -> _Polled:
    try:
        async with asyncio.timeout(_POLL_SECONDS):
            updates = await mirror.updates_after(request.history, request.revision)
    except TimeoutError:
        return _Polled(request.history, Update(request.revision, ()))
    states: dict[str, Entry | None] = {}
    for update in updates or ():
        _apply(states, within(update, scope))
    states = {key: entry for key, entry in states.items() if sees(key)}
    if not updates or sum(_size(entry) for entry in states.values() if entry) > MAX_PAGE_BYTES:
        return _Polled(mirror.history, Update(mirror.revision, ()), lost=True)
    return _Polled(request.history, summarize(updates[-1].revision, states))


def _apply(states: dict[str, Entry | None], update: Update) -> None:
    states.update(dict.fromkeys(update.deleted))
    states.update((entry.key, entry) for entry in update.changed)


class RemoteKeyspace:
    """See `Keyspace`. `send(request, writes, seconds)` tries once to have a broker answer."""

    def __init__(self, send: Callable[[bytes, bool, float], Awaitable[bytes]]) -> None:
        self._send = send
        self._closed = False
        self._calls: set[asyncio.Future[bytes]] = set()

    async def get(self, key: str) -> Entry | None:
        entry: Entry | None = await self._ask(_Get(key), Entry | None)  # type: ignore[arg-type]
        return entry

    async def range(self, prefix: str) -> Update:
        return (await self._snapshot(prefix)).update

    async def revision(self) -> int:
        return await self._ask(_Revision(), int)

    async def transact(
        self, expect: Mapping[str, int], operations: Sequence[Put | Delete]
    ) -> int | None:
        check_transaction(expect, operations)
        puts = [each for each in operations if isinstance(each, Put)]
        deletes = [each for each in operations if isinstance(each, Delete)]
        request = _Transact(dict(expect), puts, deletes)
        revision: int | None = await self._ask(request, int | None)  # type: ignore[arg-type]
        return revision

    async def watch(self, prefix: str) -> AsyncGenerator[Update, None]:
        last: _Polled | None = None
        while True:
            try:
                polled = await (self._snapshot(prefix) if last is None else self._poll(last))
            except UnavailableError as error:
                log.debug("cannot watch the broker's keys: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            moved = last is None or last.update.revision != polled.update.revision
            last, update = None if polled.lost else polled, narrow(polled.update, prefix)
            wanted = update.snapshot or update.changed or update.deleted or not prefix
            if last is not None and moved and wanted:
                yield update

    async def grant(self, ttl_seconds: float) -> int:
        return await self._ask(_Grant(ttl_seconds), int)

    async def renew(self, lease: int) -> bool:
        return await self._ask(_Renew(lease), bool, _RENEW_SECONDS)

    async def revoke(self, lease: int) -> None:
        await self._ask(_Revoke(lease), type(None))

    async def close(self) -> None:
        self._closed = True
        for call in self._calls:
            call.cancel()

    async def _snapshot(self, prefix: str) -> _Polled:
        """Pages are of different moments, so the changes made meanwhile are laid over them."""
        while True:
            polled = await self._ask(_Poll("", 0), _Polled)
            states: dict[str, Entry | None] = {}
            more, after = True, None
            while more:
                page, more = await self._ask(_Page(prefix, after), tuple[list[Entry], bool])
                states.update((entry.key, entry) for entry in page)
                after = page[-1].key if page else None
            goal, polled.lost = await self.revision(), False
            while polled.update.revision < goal and not polled.lost:
                polled = await self._poll(polled)
                _apply(states, narrow(polled.update, prefix))
            if not polled.lost:
                entries = [entry for _, entry in sorted(states.items()) if entry]
                return _Polled(polled.history, Update(polled.update.revision, entries, (), True))

    async def _poll(self, last: _Polled) -> _Polled:
        request = _Poll(last.history, last.update.revision)
        return await self._ask(request, _Polled, _POLL_SECONDS + _CALL_SECONDS)

    async def _ask(self, request: _Request, kind: type[T], seconds: float = _CALL_SECONDS) -> T:
        if self._closed:
            raise ClosedError("this keyspace is closed. Open it again.")
        encoded, writes = msgspec.msgpack.encode(request), isinstance(request, _Write)
        answered = asyncio.ensure_future(self._send(encoded, writes, seconds))
        self._calls.add(answered)
        try:
            await asyncio.wait([answered])
        finally:
            self._calls.remove(answered)
            if not answered.cancel() and not answered.cancelled():
                answered.exception()  # If we were cancelled just now, nobody else looks at it.
        if answered.cancelled():
            raise ClosedError("this keyspace was closed while a call waited.")
        return msgspec.msgpack.decode(answered.result(), type=kind)
