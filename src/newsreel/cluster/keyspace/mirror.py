"""A decoded copy of the keyspace in memory, kept current by one watch."""

import asyncio
import collections
import contextlib
import logging
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Generic, TypeVar

import msgspec

from newsreel.cluster.keyspace.base import Entry, Keyspace, Update
from newsreel.model import envelope
from newsreel.model.environment import SYSTEM, Environment
from newsreel.model.errors import NewsreelError, UnavailableError

__all__ = ["KeyRange", "Mirror", "Versioned"]

T = TypeVar("T")

log = logging.getLogger(__name__)

_RECENT_UPDATES = 256


class Versioned(msgspec.Struct, Generic[T], frozen=True, gc=False):
    value: T
    revision: int
    create_revision: int
    lease: int = 0


class KeyRange(Mapping[str, Versioned[T]]):
    """The values under one prefix, by name: the key less the prefix.

    A name whose value is damaged, or a later release's, is in `unreadable` instead. Look there
    before taking a missing name for an absent key.
    """

    def __init__(self, prefix: str, type: type[T]) -> None:
        self.prefix = prefix
        self.type = type
        self.unreadable: dict[str, NewsreelError] = {}
        # Readable or not, as the keyspace holds them.
        self.entries: dict[str, Entry] = {}
        self._rows: dict[str, Versioned[T]] = {}
        self.get = self._rows.get  # type: ignore[method-assign]
        self._callbacks: list[Callable[[str], object]] = []

    def __getitem__(self, name: str) -> Versioned[T]:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    # Mapping's own versions of these, and of `get`, cost a Python call for each row.
    def __contains__(self, name: object) -> bool:
        return name in self._rows

    def keys(self) -> KeysView[str]:
        return self._rows.keys()

    def values(self) -> ValuesView[Versioned[T]]:
        return self._rows.values()

    def items(self) -> ItemsView[str, Versioned[T]]:
        return self._rows.items()

    def snapshot(self) -> dict[str, Versioned[T]]:
        return self._rows.copy()

    def key(self, name: str) -> str:
        return self.prefix + name

    def revision(self, name: str) -> int:
        """What a transaction should expect of this name's key: 0 only if it is truly absent."""
        entry = self.entries.get(name)
        return entry.revision if entry else 0

    def on_change(self, callback: Callable[[str], object]) -> None:
        """Call back with each changed or deleted name, once its whole update is in all ranges."""
        self._callbacks.append(callback)

    def _apply(self, update: Update) -> list[str]:
        prefix, start = self.prefix, len(self.prefix)
        states: dict[str, Entry | None] = dict.fromkeys(self.entries if update.snapshot else ())
        states.update((key[start:], None) for key in update.deleted if key.startswith(prefix))
        states.update((e.key[start:], e) for e in update.changed if e.key.startswith(prefix))
        # Whole entries are compared, since a wiped etcd gives out the same revisions again.
        names = [name for name, entry in states.items() if entry != self.entries.get(name)]
        for name in names:
            self._set(name, states[name])
        return names

    def _set(self, name: str, entry: Entry | None) -> None:
        self.unreadable.pop(name, None)
        if entry is None:
            del self.entries[name]
            self._rows.pop(name, None)
            return
        self.entries[name] = entry
        try:
            value = envelope.decode(entry.value, self.type, f"the key {entry.key!r}")
        except NewsreelError as error:
            self._rows.pop(name, None)
            self.unreadable[name] = error.with_traceback(None)
            log.error("%s", error)
        else:
            self._rows[name] = Versioned(value, entry.revision, entry.create_revision, entry.lease)

    def notify(self, name: str) -> None:
        """Call back as if this name had changed."""
        for callback in self._callbacks:
            try:
                callback(name)
            except Exception:
                # One name's trouble must not hide the other changes from everyone.
                log.exception("failed to handle a change of %r", self.key(name))


class Mirror:
    """Declare ranges, then keep `run()` going. No wait lasts longer than `timeout_seconds`."""

    def __init__(
        self, keyspace: Keyspace, *, timeout_seconds: float = 10.0, env: Environment = SYSTEM
    ) -> None:
        self.keyspace = keyspace
        # Whatever is built on this mirror keeps time by it too.
        self.env = env
        # It goes backwards if etcd is wiped or restored from a backup.
        self.revision = 0
        # Revisions can be compared only within one history. Each snapshot begins another.
        self.history = ""
        self._recent = collections.deque[tuple[int, Update]](maxlen=_RECENT_UPDATES)
        self._timeout_seconds = timeout_seconds
        self._ranges: dict[str, KeyRange[Any]] = {}
        self._snapshots = 0
        self._advanced = asyncio.Event()
        self._round_trip = asyncio.Lock()
        self._next_round: asyncio.Task[None] | None = None

    def key_range(self, prefix: str, type: type[T]) -> KeyRange[T]:
        if prefix not in self._ranges:
            assert not self._snapshots, f"declare the range {prefix!r} before the mirror runs"
            self._ranges[prefix] = KeyRange(prefix, type)
        keys = self._ranges[prefix]
        assert keys.type == type, f"the range {prefix!r} already holds {keys.type}"
        return keys

    async def run(self) -> None:
        async with contextlib.aclosing(self.keyspace.watch("")) as updates:
            async for update in updates:
                self._apply(update)

    async def ready(self) -> None:
        """Wait for the first snapshot."""
        await self._wait(lambda: self._snapshots > 0)

    async def reach(self, revision: int) -> None:
        """Wait until the ranges show `revision`, such as one that a transaction returned."""
        if self.revision < revision:
            await self._wait(lambda: self.revision >= revision)

    async def catch_up(self) -> None:
        """Wait until the ranges show every change that was made before this call."""
        # A round trip that has left may miss such a change, so callers share the next one.
        if self._next_round is None:
            self._next_round = asyncio.create_task(self._run_round())
            # Its callers may all be cancelled, and then nobody else looks at its error.
            self._next_round.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._next_round)

    async def updates_after(self, history: str, revision: int) -> list[Update] | None:
        """Wait for updates that follow one of its revisions; None if it no longer has them."""
        while (history, revision) == (self.history, self.revision):
            await self._advanced.wait()
        updates = [update for before, update in self._recent if before >= revision]
        unbroken = history == self.history and updates and self._recent[0][0] <= revision
        return updates if unbroken else None

    async def _run_round(self) -> None:
        async with self._round_trip:
            self._next_round = None
            known, snapshots = self.revision, self._snapshots
            current = await self.keyspace.revision()
        if current < known:
            # The keyspace was wiped: the ranges are of another history, however high its number.
            await self._wait(lambda: self._snapshots > snapshots)
        await self.reach(current)

    async def _wait(self, condition: Callable[[], bool]) -> None:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                while not condition():
                    await self._advanced.wait()
        except TimeoutError:
            raise UnavailableError(
                f"this process's copy of the keyspace is still behind after "
                f"{self._timeout_seconds:g} s, at revision {self.revision}. "
                "Check that etcd is healthy and can be reached from here."
            ) from None

    def _apply(self, update: Update) -> None:
        changes = [(keys, keys._apply(update)) for keys in self._ranges.values()]
        if update.snapshot:
            self.history = self.env.token_hex(8)
            self._recent.clear()
        else:
            self._recent.append((self.revision, update))
        self.revision = update.revision
        self._snapshots += update.snapshot
        for keys, names in changes:
            for name in names:
                keys.notify(name)
        self._advanced.set()
        self._advanced.clear()
