"""Tells a data folder that was put back from a backup, by a number that only grows.

The number is synced in the folder and only then told to a witness, so no crash leaves the folder
behind it. The witness is etcd or, for a cluster of one, the store.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Protocol

from newsreel.broker.broker import Broker
from newsreel.broker.storage.calls import Threads
from newsreel.cluster.keyspace.base import Keyspace, Put
from newsreel.model import envelope
from newsreel.model.errors import DamagedDataError, NewsreelError
from newsreel.server.tasks import Tasks
from newsreel.store import notes
from newsreel.store.backends.folder import sync_path

GENERATION_FILE = "generation.json"
_ADVANCE_SECONDS = 1.0
_STOP_TIMEOUT_SECONDS = 2.0
# Overwritten in place and within one sector, it costs one sync and needs no free space.
_FILE_BYTES = 64


class Witness(Protocol):
    async def read(self) -> int: ...

    async def write(self, generation: int) -> None: ...


class KeyspaceWitness:
    def __init__(self, keyspace: Keyspace, folder_id: str) -> None:
        self._keyspace, self._key = keyspace, f"folders/{folder_id}"

    async def read(self) -> int:
        entry = await self._keyspace.get(self._key)
        return envelope.decode(entry.value, int, f"the key {self._key!r}") if entry else 0

    async def write(self, generation: int) -> None:
        await self._keyspace.transact({}, [Put(self._key, envelope.encode(generation))])


class StoreWitness:
    def __init__(self, store: str, folder_id: str, guard: Callable[[], None]) -> None:
        self._store, self._id, self._guard = store, folder_id, guard
        self._threads = Threads(2)

    async def read(self) -> int:
        return await self._threads.run(lambda: notes.read_generation(self._store, self._id))

    async def write(self, generation: int) -> None:
        def write() -> None:
            self._guard()
            notes.write_generation(self._store, self._id, generation)

        await self._threads.run(write)


class Generation:
    """`data` is the folder that the user named, and `inside` says that it holds the witness."""

    def __init__(self, folder: Path, data: Path, witness: Witness, *, inside: bool) -> None:
        self._path, self._data = folder / GENERATION_FILE, data
        self._witness, self._inside = witness, inside
        self._number = 0
        # A power cut may leave a new file empty, but then no witness has heard of it.
        with contextlib.suppress(FileNotFoundError, DamagedDataError):
            self._number = envelope.decode(self._path.read_bytes(), int, str(self._path))
        self._named = False
        self._writing = Threads(1)

    async def check(self) -> None:
        """Call it before the folder testifies to anything."""
        if (witnessed := await self._witness.read()) > self._number:
            raise DamagedDataError(
                f"the data folder {self._data} is an old copy, as from a backup: it is at "
                f"generation {self._number}, and its broker had reached {witnessed}. It may lack "
                "appends that were acknowledged. Use the newer folder or, for a broker of a "
                "cluster, an empty one. If this copy is all that is left, run `newsreel brokers "
                f"accept-backup {self._data}`."
            )

    @contextlib.asynccontextmanager
    async def advancing(self, tasks: Tasks, broker: Broker, alone: bool) -> AsyncIterator[None]:
        """Advance now, soon after each change to the folder, and at the end.

        A store inside the folder is copied with it, so only a new file there is worth telling of.
        """
        context = broker.context

        def progress() -> object:
            counters = context.counters
            if self._inside:
                return counters.fragments_stored
            keyspace = context.mirror.revision if alone else 0
            return counters.commits, counters.followed_commits, context.commits.round, keyspace

        told = progress()

        async def advance() -> bool:
            try:
                await self._advance()
            except (NewsreelError, OSError) as error:
                context.warn("guard against an old backup", error)
            else:
                return True
            return False

        async def follow() -> None:
            nonlocal told
            while True:
                await asyncio.sleep(_ADVANCE_SECONDS)
                if (now := progress()) != told and await advance():
                    told = now

        if not (self._inside or await advance()):
            told = None
        following = tasks.start(follow())
        try:
            yield
        finally:
            following.cancel()
            # Even with nothing new: a copy may have got the number after it got the spools.
            if not self._inside or progress() != told:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(advance(), _STOP_TIMEOUT_SECONDS)

    async def _advance(self) -> None:
        # A copy that has taken this folder's place must not be made to look old, or new.
        await self.check()
        number = self._number + 1
        await self._writing.run(lambda: self._write(number))
        self._number = number
        await self._witness.write(number)

    def _write(self, number: int) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.pwrite(descriptor, envelope.encode(number).ljust(_FILE_BYTES), 0)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        if not self._named:
            sync_path(self._path.parent)
            self._named = True
