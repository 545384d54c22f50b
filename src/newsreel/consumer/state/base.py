"""What a shard needs of a state store. Implement `Store` and `ShardStore` to add your own."""

import abc
import dataclasses
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any


@dataclasses.dataclass(kw_only=True)
class StoreContext:
    """What a state store is told of the shard that it is attached to."""

    shard: str
    """`APPLICATION/ID`, which is unique in the cluster and never changes."""
    folder: Path
    """Scratch space of its own. Whoever needs it makes it, and removes it at `close`."""


class Store(abc.ABC):
    """A kind of state store with its settings: what an application names as its `store`."""

    @abc.abstractmethod
    def attach(self, context: StoreContext) -> "ShardStore":
        """One shard's state. This does no I/O."""


class ShardStore(abc.ABC):
    """One shard's state in one process.

        [stand_by]  promote  (begin commit | [begin] rollback | read)...  close

    Methods are called on the shard's own thread and may block, unless they say otherwise. After
    any but `read` raises, or a commit fails, only `close` is called. A retry attaches anew.
    """

    db: Any
    """The library's own handle, which the application gets. `promote` sets it."""

    def stand_by(self) -> Future[None]:
        """Start keeping a copy up to date, so that `promote` is quick. This does not block.

        The future is done once the copy has caught up. If copying fails later, it starts over, or
        leaves the error for `promote` to find.
        """
        return finished()

    @abc.abstractmethod
    def promote(self) -> bytes | None:
        """Recover, fence every earlier primary, and return the last checkpoint.

        None means that the shard has never committed; if it has, it is refused. The
        application's `open` runs next, and then a `begin` and a `commit`, which includes whatever
        `open` changed.
        """

    @abc.abstractmethod
    def begin(self) -> None:
        """Start a transaction. The last one may not be durable yet."""

    @abc.abstractmethod
    def commit(self, checkpoint: bytes, after: Future[Any]) -> Future[None]:
        """End the transaction. The future is done once it and `checkpoint` are durable, together.

        They must not become durable unless `after` succeeds, which says that the transaction's
        output is. It may wait for that here, commit, and return `after` itself.
        The commit before this one is durable by now. A failure, raised here or by the future,
        leaves the outcome unknown: only the next `promote` can tell.
        """

    @abc.abstractmethod
    def rollback(self) -> None:
        """Undo the open transaction, if there is one. It never comes before the first commit.

        It may replace `db`, and be called again. As after `promote`, `open` runs next, then a
        `begin` and a `commit`.
        """

    @abc.abstractmethod
    def read(self) -> AbstractContextManager[Any]:
        """A handle for a query, between transactions. Nothing written through it may last.

        It shows the last commit, so the shard holds the answer back until that is durable.
        Raising `BrokenStoreError` makes the shard recover; other errors fail only the query.
        """

    def interrupt(self) -> None:  # noqa: B027
        """Make a blocked `promote` or `commit` raise soon. Any thread may call it, at any time."""

    @abc.abstractmethod
    def close(self) -> None:
        """Drop the open transaction and free everything, whatever has happened before.

        A commit under way may still become durable.
        """


def finished() -> Future[None]:
    """A future that is done, for a state store whose commit blocks."""
    future: Future[None] = Future()
    future.set_result(None)
    return future
