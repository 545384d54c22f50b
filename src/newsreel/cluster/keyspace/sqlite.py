"""The keyspace of one machine: served from memory, and committed to a SQLite file.

One process owns the file. Leases and their keys never reach it: their holders take new ones after a
restart, and this way membership works on a full disk.
"""

import asyncio
import collections
import contextlib
import functools
import os
import secrets
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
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
from newsreel.cluster.keyspace.sqlite_file import KeyspaceFile
from newsreel.model.errors import ClosedError

__all__ = ["SqliteKeyspace"]

# A watcher that falls further behind gets a snapshot instead.
MAX_WATCH_BACKLOG = 256


class _Draft:
    """Transactions that share one commit. Each sees those before it, and nobody else does."""

    def __init__(self, entries: Mapping[str, Entry], revision: int) -> None:
        self._entries = entries
        self.revision = revision
        self.states: dict[str, Entry | None] = {}

    def get(self, key: str) -> Entry | None:
        return self.states[key] if key in self.states else self._entries.get(key)

    def holds(self, key: str, revision: int) -> bool:
        entry = self.get(key)
        return revision == (entry.revision if entry else 0)

    def apply(self, operations: Sequence[Put | Delete]) -> int:
        effective = [each for each in operations if isinstance(each, Put) or self.get(each.key)]
        self.revision += bool(effective)
        for operation in effective:
            key = operation.key
            if isinstance(operation, Delete):
                self.states[key] = None
                continue
            old = self.get(key)
            created = old.create_revision if old else self.revision
            self.states[key] = Entry(key, operation.value, self.revision, created, operation.lease)
        return self.revision

    def delete_leased(self, lease: int) -> int:
        entries = map(self.get, {**self._entries, **self.states})
        return self.apply([Delete(each.key) for each in entries if each and each.lease == lease])

    def states_for_disk(self) -> dict[str, Entry | None]:
        changes = {}
        for key, entry in self.states.items():
            if _unleased(entry) or _unleased(self._entries.get(key)):
                changes[key] = _unleased(entry)
        return changes


def _unleased(entry: Entry | None) -> Entry | None:
    return entry if entry and not entry.lease else None


_Step = Callable[[_Draft], int | None]


class SqliteKeyspace:
    """See `Keyspace`. A write that the disk refuses raises DiskError, and changes nothing."""

    def __init__(
        self, file: KeyspaceFile, thread: ThreadPoolExecutor, revision: int, entries: list[Entry]
    ) -> None:
        self._file = file
        self._thread = thread
        self._loop = asyncio.get_running_loop()
        self._revision = revision
        self._entries = {entry.key: entry for entry in entries}
        self._queue: list[tuple[_Step, asyncio.Future[int | None]]] = []
        self._writer: asyncio.Task[None] | None = None
        self._watchers: dict[asyncio.Event, collections.deque[Update]] = {}
        self._leases: dict[int, tuple[float, asyncio.TimerHandle]] = {}
        self._closed = False

    @classmethod
    async def open(cls, path: str | os.PathLike[str]) -> Self:
        loop = asyncio.get_running_loop()
        thread = ThreadPoolExecutor(1, thread_name_prefix="keyspace")
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(thread.shutdown)
            file = await loop.run_in_executor(thread, KeyspaceFile, Path(path))
            on_failure.callback(thread.submit, file.close)
            revision, entries = await loop.run_in_executor(thread, file.load)
            on_failure.pop_all()
        return cls(file, thread, revision, entries)

    async def get(self, key: str) -> Entry | None:
        self._check_open()
        return self._entries.get(key)

    async def range(self, prefix: str) -> Update:
        self._check_open()
        keys = sorted(key for key in self._entries if key.startswith(prefix))
        return Update(self._revision, [self._entries[key] for key in keys], snapshot=True)

    async def revision(self) -> int:
        self._check_open()
        return self._revision

    async def transact(
        self, expect: Mapping[str, int], operations: Sequence[Put | Delete]
    ) -> int | None:
        self._check_open()
        check_transaction(expect, operations)
        return await self._enqueue(functools.partial(self._decide, dict(expect), list(operations)))

    async def watch(self, prefix: str) -> AsyncGenerator[Update, None]:
        arrived = asyncio.Event()
        backlog = self._watchers[arrived] = collections.deque(maxlen=MAX_WATCH_BACKLOG)
        try:
            yield await self.range(prefix)
            while True:
                self._check_open()
                if len(backlog) == MAX_WATCH_BACKLOG:
                    backlog.clear()
                    yield await self.range(prefix)
                elif backlog:
                    update = narrow(backlog.popleft(), prefix)
                    if update.changed or update.deleted:
                        yield update
                else:
                    arrived.clear()
                    await arrived.wait()
        finally:
            del self._watchers[arrived]

    async def grant(self, ttl_seconds: float) -> int:
        self._check_open()
        # A holder in another process may outlive us, and must not renew a successor's lease.
        lease = 1 + secrets.randbits(62)
        self._start_timer(lease, ttl_seconds)
        return lease

    async def renew(self, lease: int) -> bool:
        self._check_open()
        if lease not in self._leases:
            return False
        ttl_seconds, timer = self._leases[lease]
        timer.cancel()
        self._start_timer(lease, ttl_seconds)
        return True

    async def revoke(self, lease: int) -> None:
        self._check_open()
        if lease in self._leases:
            await self._end_lease(lease)

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for _, timer in self._leases.values():
            timer.cancel()
        for arrived in self._watchers:
            arrived.set()
        if self._writer:
            await self._writer
        await self._loop.run_in_executor(self._thread, self._file.close)
        self._thread.shutdown()

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("this keyspace is closed. Open it again.")

    def _start_timer(self, lease: int, ttl_seconds: float) -> None:
        timer = self._loop.call_later(ttl_seconds, self._end_lease, lease)
        self._leases[lease] = ttl_seconds, timer

    def _end_lease(self, lease: int) -> asyncio.Future[int | None]:
        self._leases.pop(lease)[1].cancel()
        return self._enqueue(lambda draft: draft.delete_leased(lease))

    def _decide(
        self, expect: Mapping[str, int], operations: Sequence[Put | Delete], draft: _Draft
    ) -> int | None:
        if not all(draft.holds(key, revision) for key, revision in expect.items()):
            return None
        for each in operations:
            if isinstance(each, Put) and each.lease and each.lease not in self._leases:
                raise LeaseExpiredError(f"the lease of {each.key!r} has expired. Take a new one.")
        return draft.apply(operations)

    def _enqueue(self, step: _Step) -> asyncio.Future[int | None]:
        # A task of its own commits, so a cancelled caller cannot leave disk and memory apart.
        outcome = self._loop.create_future()
        self._queue.append((step, outcome))
        if self._writer is None or self._writer.done():
            self._writer = self._loop.create_task(self._write_queue())
        return outcome

    async def _write_queue(self) -> None:
        while self._queue:
            batch, self._queue = self._queue, []
            if len(batch) > 1 and await self._try_commit(batch) is None:
                continue
            # One by one, so that an error falls only on the transaction that caused it.
            for step, outcome in batch:
                error = await self._try_commit([(step, outcome)])
                if error and not outcome.done():
                    outcome.set_exception(error)

    async def _try_commit(
        self, batch: Sequence[tuple[_Step, asyncio.Future[int | None]]]
    ) -> Exception | None:
        draft = _Draft(self._entries, self._revision)
        try:
            results = [step(draft) for step, _ in batch]
            if states := draft.states_for_disk():
                commit = self._file.commit
                await self._loop.run_in_executor(self._thread, commit, draft.revision, states)
        except Exception as error:
            return error
        self._publish(summarize(draft.revision, draft.states))
        for (_, outcome), result in zip(batch, results, strict=True):
            if not outcome.done():
                outcome.set_result(result)
        return None

    def _publish(self, update: Update) -> None:
        if update.revision == self._revision:
            return
        self._revision = update.revision
        self._entries.update((entry.key, entry) for entry in update.changed)
        for key in update.deleted:
            self._entries.pop(key, None)
        for arrived, backlog in self._watchers.items():
            backlog.append(update)
            arrived.set()
