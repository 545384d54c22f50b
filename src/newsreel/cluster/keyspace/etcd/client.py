"""The keyspace of a cluster: one prefix of an etcd, version 3.4 or later."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Self

from newsreel.cluster.keyspace.base import (
    Delete,
    Entry,
    LeaseExpiredError,
    Put,
    Update,
    check_transaction,
    narrow,
    summarize,
)
from newsreel.cluster.keyspace.etcd import messages
from newsreel.cluster.keyspace.etcd.config import EtcdConfig
from newsreel.cluster.keyspace.etcd.errors import (
    EtcdRefusedError,
    HistoryGoneError,
    ReplyTooLargeError,
)
from newsreel.cluster.keyspace.etcd.gateway import Gateway, Stream
from newsreel.model.errors import ClosedError, NewsreelError, UnavailableError

__all__ = ["EtcdConfig", "EtcdKeyspace"]

log = logging.getLogger(__name__)

# etcd counts revisions over all its keys, other programs' too, and a watch of our prefix hears
# nothing of those. Writing this hidden key gives every watch a revision that it will reach.
_TICK = ".tick"
_PAGE_KEYS = 2048
_RECONNECT_SECONDS = 0.25
# How long a healthy watch may take to bring a change, before it is ticked or given up on.
_WATCH_LAG_SECONDS = 0.025
_WATCH_STALL_SECONDS = 1.5
# A quiet watch is checked this often. On a shared etcd each check writes, so they grow rarer.
_CHECK_SECONDS = 0.5
_MAX_CHECK_SECONDS = 16.0


class _Position:
    """How far a watch has come."""

    def __init__(self, revision: int) -> None:
        self.revision = revision


class EtcdKeyspace:
    """See `Keyspace`. A write to an etcd that is out of space raises DiskError."""

    def __init__(self, config: EtcdConfig) -> None:
        self._prefix = config.prefix.encode()
        self._gateway = Gateway(config)
        # The latest revision that is known to have changed a key under our prefix.
        self._latest = 0
        self._latest_rose = asyncio.Event()

    @classmethod
    async def open(cls, config: EtcdConfig) -> Self:
        """Connect, allowing an etcd that was started at the same time a moment to come up."""
        keyspace = cls(config)
        deadline = time.monotonic() + config.timeout_seconds
        try:
            while True:
                try:
                    await keyspace.get(_TICK)
                    return keyspace
                except UnavailableError as error:
                    if isinstance(error, EtcdRefusedError) or time.monotonic() > deadline:
                        raise
                await asyncio.sleep(_RECONNECT_SECONDS)
        except BaseException:
            await keyspace.close()
            raise

    async def close(self) -> None:
        await self._gateway.close()

    async def get(self, key: str) -> Entry | None:
        async with self._gateway.slot():
            reply = await self._read({"key": self._key(key)})
        return self._entry(reply.kvs[0]) if reply.kvs else None

    async def range(self, prefix: str) -> Update:
        async with self._gateway.slot():
            # A compaction may remove the revision that the first page was read at.
            with contextlib.suppress(HistoryGoneError):
                return await self._read_pages(prefix)
            return await self._read_pages(prefix)

    async def revision(self) -> int:
        tick = {"key": self._key(_TICK)}
        reply = await self._read(tick)
        current = reply.header.revision
        if reply.kvs:
            self._note(reply.kvs[0].mod_revision)
        try:
            async with asyncio.timeout(_WATCH_LAG_SECONDS):
                while self._latest < current:
                    await self._latest_rose.wait()
        except TimeoutError:
            current = (await self._gateway.call("kv/put", tick, messages.Reply)).header.revision
            self._note(current)
        return current

    async def transact(
        self, expect: Mapping[str, int], operations: Sequence[Put | Delete]
    ) -> int | None:
        check_transaction(expect, operations)
        request = {
            "compare": [
                {"key": self._key(key), "target": "MOD", "result": "EQUAL", "mod_revision": value}
                for key, value in expect.items()
            ],
            "success": [self._operation(operation) for operation in operations],
        }
        async with self._gateway.slot():
            reply = await self._gateway.call(
                "kv/txn", request, messages.TransactionReply, once=True
            )
        if not reply.succeeded:
            return None
        if not any(response.changed_a_key for response in reply.responses):
            return await self.revision()
        self._note(reply.header.revision)
        return reply.header.revision

    async def watch(self, prefix: str) -> AsyncGenerator[Update, None]:
        failing = False
        while True:
            # Resuming would be cheaper, but nothing tells an etcd that restarted from one that
            # was wiped and has since passed the same revision.
            try:
                async with contextlib.aclosing(self._watch_once()) as updates:
                    async for whole in updates:
                        failing = failing and whole.snapshot
                        update = narrow(whole, prefix)
                        if update.changed or update.deleted or update.snapshot or not prefix:
                            yield update
            except ClosedError:
                raise
            except NewsreelError as error:
                if not failing:
                    log.warning("lost the watch of etcd, and will keep trying: %s", error)
                failing = True
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def grant(self, ttl_seconds: float) -> int:
        request = {"TTL": math.ceil(ttl_seconds)}
        return (await self._gateway.call("lease/grant", request, messages.LeaseReply)).id

    async def renew(self, lease: int) -> bool:
        line = messages.Streamed[messages.LeaseReply]
        return (
            await self._gateway.call("lease/keepalive", {"ID": str(lease)}, line)
        ).result.ttl > 0

    async def revoke(self, lease: int) -> None:
        with contextlib.suppress(LeaseExpiredError):
            await self._gateway.call("lease/revoke", {"ID": str(lease)}, messages.Reply)

    def _key(self, key: str) -> bytes:
        return self._prefix + key.encode()

    def _span(self, prefix: str) -> dict[str, object]:
        start = self._key(prefix)
        # UTF-8 has no byte 255, so this cannot overflow.
        return {"key": start, "range_end": start[:-1] + bytes([start[-1] + 1])}

    def _entry(self, pair: messages.KeyValue) -> Entry:
        key = pair.key[len(self._prefix) :].decode(errors="backslashreplace")
        return Entry(key, pair.value, pair.mod_revision, pair.create_revision, pair.lease)

    def _operation(self, operation: Put | Delete) -> dict[str, object]:
        key = self._key(operation.key)
        if isinstance(operation, Delete):
            return {"request_delete_range": {"key": key}}
        return {
            "request_put": {"key": key, "value": operation.value, "lease": str(operation.lease)}
        }

    def _note(self, revision: int) -> None:
        if revision > self._latest:
            self._latest = revision
            self._latest_rose.set()
            self._latest_rose.clear()

    async def _read(self, request: Mapping[str, object]) -> messages.RangeReply:
        return await self._gateway.call("kv/range", request, messages.RangeReply)

    async def _read_pages(self, prefix: str) -> Update:
        span, limit, revision = self._span(prefix), _PAGE_KEYS, 0
        entries: list[Entry] = []
        while True:
            try:
                page = await self._read({**span, "limit": limit, "revision": revision})
            except ReplyTooLargeError:
                if limit == 1:
                    raise
                limit = max(1, limit // 8)
                continue
            revision = revision or page.header.revision
            entries += [entry for entry in map(self._entry, page.kvs) if entry.key != _TICK]
            if not page.more:
                return Update(revision, entries, snapshot=True)
            span["key"] = page.kvs[-1].key + b"\0"
            limit = min(2 * limit, _PAGE_KEYS)

    async def _watch_once(self) -> AsyncGenerator[Update, None]:
        self._latest = 0
        snapshot = await self.range("")
        position = _Position(snapshot.revision)
        request = {"create_request": {**self._span(""), "start_revision": snapshot.revision + 1}}
        async with self._gateway.stream("watch", request, messages.WatchReply) as stream:
            yield snapshot
            del snapshot
            checker = asyncio.create_task(self._check_watch(stream, position))
            try:
                while not (reply := await stream.next()).canceled:
                    if reply.events:
                        position.revision = reply.events[-1].kv.mod_revision
                        self._note(position.revision)
                        yield self._update(position.revision, reply.events)
            finally:
                checker.cancel()
        raise UnavailableError(f"etcd ended a watch: {reply.cancel_reason}.")

    def _update(self, revision: int, events: Sequence[messages.Event]) -> Update:
        states: dict[str, Entry | None] = {}
        for event in events:
            entry = self._entry(event.kv)
            states[entry.key] = None if event.type == "DELETE" else entry
        states.pop(_TICK, None)
        return summarize(revision, states)

    async def _check_watch(self, stream: Stream[messages.WatchReply], position: _Position) -> None:
        """Abort a watch that has fallen silent while the keyspace goes on changing."""
        interval, quiet_seconds = _CHECK_SECONDS, 0.0
        while True:
            before = position.revision
            behind = self._latest > before
            await asyncio.sleep(_WATCH_STALL_SECONDS if behind else _CHECK_SECONDS)
            if position.revision > before:
                quiet_seconds = 0.0
                continue
            if behind:
                return stream.abort("it stopped bringing changes")
            quiet_seconds += _CHECK_SECONDS
            if quiet_seconds < interval or self._latest > before:
                continue
            # With etcd out of reach, the watch cannot be judged, nor replaced.
            with contextlib.suppress(NewsreelError):
                current = await self.revision()
                if current < before:
                    return stream.abort("its revisions went backwards")
                grown = min(2 * interval, _MAX_CHECK_SECONDS)
                interval, quiet_seconds = grown if current > before else _CHECK_SECONDS, 0.0
