"""Runs a consumer store by itself, with no application, for its tests."""

import itertools
import random
import secrets
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import pytest

from newsreel.client.journals import JournalClient
from newsreel.client.loop_thread import LoopThread
from newsreel.cluster.keyspace.sqlite import SqliteKeyspace
from newsreel.consumer.recovery import RecoveryLog
from newsreel.consumer.state import ShardStore, StateError, Store
from newsreel.consumer.state.base import finished
from newsreel.consumer.state.hosting import HostedContext, attach
from newsreel.testing.broker import BrokerProcess

T = TypeVar("T")

SECONDS = 60


class StoreMap:
    """A subclass gives the fixture `store`, and says how to keep a map of text in it."""

    def prepare(self, db: Any) -> None:
        """What an application's `open` would do."""

    def put(self, db: Any, key: str, value: str | None) -> None:
        """Set a key, or delete it if the value is None."""
        raise NotImplementedError

    def items(self, db: Any) -> dict[str, str]:
        """The whole map."""
        raise NotImplementedError

    @pytest.fixture(name="host")
    def _host(
        self, store: Store, newsreel_broker: BrokerProcess, tmp_path: Path
    ) -> Iterator["StoreHost"]:
        with StoreHost(store, self, newsreel_broker.url, tmp_path) as host:
            yield host


class StoreHost:
    """Stands in for consumer processes. Each `attach` is like one more, with an empty disk."""

    def __init__(self, store: Store, kept: StoreMap, url: str, folder: Path) -> None:
        self.store = store
        self._map = kept
        self.shard_folders = folder / "shards"
        self._folder = folder
        self._name = f"store-{secrets.token_hex(6)}"
        self._numbers = itertools.count()
        self._attached: list[ShardStore] = []
        self._thread = LoopThread()
        self.loop = self._thread.loop
        self.client = self.run(_connect(url))
        self.keyspace = self._new_keyspace()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close(*self._attached)
            self.run(self.client.close())
            self.run(self.keyspace.close())
        finally:
            self._thread.close()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._thread.run(coroutine)

    def log(self, shard: str = "shard") -> RecoveryLog:
        return RecoveryLog(self.client, self.keyspace, f"{self._name}/{shard}.log")

    def attach(self, shard: str = "shard") -> ShardStore:
        context = HostedContext(
            shard=f"{self._name}/{shard}",
            folder=self.shard_folders / str(next(self._numbers)),
            log=self.log(shard),
            loop=self.loop,
        )
        self._attached.append(attach(self.store, context))
        return self._attached[-1]

    def close(self, *shards: ShardStore) -> None:
        for shard in shards:
            if shard in self._attached:
                self._attached.remove(shard)
                shard.close()

    def lose_keyspace(self) -> None:
        """Close every shard, and go on with an empty keyspace."""
        self.close(*self._attached)
        self.run(self.keyspace.close())
        self.keyspace = self._new_keyspace()

    def start(self, shard: ShardStore, expect: bytes | None) -> ShardStore:
        """Make it the primary, as a shard does."""
        assert shard.promote() == expect
        self._map.prepare(shard.db)
        self.commit(shard, expect or b"opened")
        return shard

    def commit(self, shard: ShardStore, checkpoint: bytes, /, **changes: str | None) -> None:
        self.write(shard, **changes)
        shard.commit(checkpoint, finished()).result(SECONDS)

    def write(self, shard: ShardStore, /, **changes: str | None) -> None:
        shard.begin()
        for key, value in changes.items():
            self._map.put(shard.db, key, value)

    def undo(self, shard: ShardStore, checkpoint: bytes) -> None:
        """Roll back and open again, as a shard does when its application raises."""
        shard.rollback()
        self._map.prepare(shard.db)
        self.commit(shard, checkpoint)

    def state(self, shard: ShardStore) -> dict[str, str]:
        with shard.read() as db:
            return self._map.items(db)

    def run_history(
        self, seed: int, steps: int, each: Callable[[int], object] | None = None
    ) -> None:
        """Commits, rollbacks, crashes within commits, zombies, standbys and cold recoveries."""
        rng = random.Random(seed)
        shard, standby = self.start(self.attach(), None), self.attach()
        standby.stand_by()
        last = b"opened"
        states: dict[bytes | None, dict[str, str]] = {last: {}}
        for step in range(steps):
            changes = {
                f"k{rng.randrange(30)}": rng.choice(
                    [None, str(step), rng.randbytes(rng.randrange(10_000)).hex()]
                )
                for _ in range(rng.randrange(8))
            }
            self.write(shard, **changes)
            checkpoint = b"%d" % step
            merged = states[last] | changes
            states = {last: states[last], checkpoint: {k: v for k, v in merged.items() if v}}
            [action] = rng.choices(["commit", "undo", "crash", "race", "zombie"], [20, 2, 1, 1, 1])
            if action == "commit":
                shard.commit(checkpoint, finished()).result(SECONDS)
                last = checkpoint
            elif action == "undo":
                self.undo(shard, last)
            else:
                old = shard
                if action == "race":
                    old.commit(checkpoint, finished())
                if action == "crash" or (action == "race" and rng.random() < 0.5):
                    self.close(old)
                shard = self.attach()
                if rng.random() < 0.5:
                    shard.stand_by()
                    shard, standby = standby, shard
                found = shard.promote()
                assert found == last or (action == "race" and found == checkpoint), (seed, step)
                last = found
                self._map.prepare(shard.db)
                self.commit(shard, last)
                if action == "zombie":
                    with pytest.raises(StateError):
                        old.commit(checkpoint, finished()).result(SECONDS)
                self.close(old)
            assert self.state(shard) == states[last], (seed, step, action)
            if each is not None:
                each(step)
        for successor in (standby, self.attach()):
            assert self.state(self.start(successor, last)) == states[last], seed

    def _new_keyspace(self) -> SqliteKeyspace:
        return self.run(SqliteKeyspace.open(self._folder / f"keyspace-{next(self._numbers)}.db"))


async def _connect(url: str) -> JournalClient:
    return JournalClient(url)
