"""The keyspace: a small transactional map that every process of a cluster can watch.

Keys are relative to the cluster's own prefix. Every method raises UnavailableError, within a
bounded time, when the back end cannot be reached; a transaction may then have applied or not.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Protocol

import msgspec

from newsreel.model.errors import InvalidInputError, LimitExceededError, UnavailableError

# etcd's default limits, which every back end enforces so that tests on one hold for the other.
MAX_TRANSACTION_OPERATIONS = 128
MAX_TRANSACTION_BYTES = 1 << 20


class LeaseExpiredError(UnavailableError):
    """A transaction put a key with a lease that is gone. Nothing was applied."""


class Entry(msgspec.Struct, frozen=True, gc=False):
    key: str
    value: bytes
    revision: int
    create_revision: int
    lease: int = 0


class Put(msgspec.Struct, frozen=True):
    key: str
    value: bytes
    lease: int = 0


class Delete(msgspec.Struct, frozen=True):
    key: str


class Update(msgspec.Struct, frozen=True):
    """Whole transactions up to `revision`. A snapshot replaces all that the watcher knew.

    A key appears once, in its last state.
    """

    revision: int
    changed: Sequence[Entry]
    deleted: Sequence[str] = ()
    snapshot: bool = False


def summarize(revision: int, states: Mapping[str, Entry | None]) -> Update:
    """The update that leaves keys in these states, where None is deleted."""
    changed = [entry for entry in states.values() if entry is not None]
    return Update(revision, changed, [key for key, entry in states.items() if entry is None])


def narrow(update: Update, prefix: str) -> Update:
    """The part of an update that lies under `prefix`."""
    if not prefix:
        return update
    changed = [entry for entry in update.changed if entry.key.startswith(prefix)]
    deleted = [key for key in update.deleted if key.startswith(prefix)]
    return Update(update.revision, changed, deleted, update.snapshot)


def check_transaction(expect: Mapping[str, int], operations: Sequence[Put | Delete]) -> None:
    count = max(len(expect), len(operations))
    if count > MAX_TRANSACTION_OPERATIONS:
        raise LimitExceededError(
            f"a keyspace transaction on {count} keys is over the limit of "
            f"{MAX_TRANSACTION_OPERATIONS}. Split it."
        )
    keys = [operation.key for operation in operations]
    size = sum(len(key.encode()) for key in (*expect, *keys))
    size += sum(len(operation.value) for operation in operations if isinstance(operation, Put))
    if size > MAX_TRANSACTION_BYTES:
        raise LimitExceededError(
            f"a keyspace transaction of {size} bytes is over the limit of "
            f"{MAX_TRANSACTION_BYTES}. Split it, or store less."
        )
    if len(set(keys)) < len(keys):
        repeated = max(keys, key=keys.count)
        raise InvalidInputError(f"a keyspace transaction changes {repeated!r} twice. Keep one.")


class Keyspace(Protocol):
    async def get(self, key: str) -> Entry | None: ...

    async def range(self, prefix: str) -> Update:
        """A snapshot of the keys under `prefix`, in order."""

    async def revision(self) -> int:
        """The revision of the latest change to any key. A watch of "" is sure to reach it."""

    async def transact(
        self, expect: Mapping[str, int], operations: Sequence[Put | Delete]
    ) -> int | None:
        """Apply all operations if each expected key is at its revision (0: absent).

        Returns the new revision, or None if an expectation failed.
        """

    def watch(self, prefix: str) -> AsyncGenerator[Update, None]:
        """A snapshot, then every later change.

        It outlasts outages. After one, or where history is gone (compaction, a wipe, a watcher
        far behind), a new snapshot follows.
        """

    async def grant(self, ttl_seconds: float) -> int:
        """A new lease. Keys put with it are deleted when it expires."""

    async def renew(self, lease: int) -> bool:
        """Restart a lease's time; False if it has expired."""

    async def revoke(self, lease: int) -> None: ...

    async def close(self) -> None: ...
