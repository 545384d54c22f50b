"""The publisher and the subscription for ordinary Python code.

Encoding and decoding run on the caller's thread, and bytes cross to the client's in batches.
"""

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Self

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.formats.errors import RecordError
from newsreel.formats.headers import HeadersLike
from newsreel.messages.groups.options import not_in_a_group
from newsreel.messages.inference import infer_if_needed
from newsreel.messages.options import PublishOptions, SubscribeOptions
from newsreel.messages.position import Position
from newsreel.messages.publish.publishing import Publishing, rows_of
from newsreel.messages.subscribe.blocks import Message
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.poller import END, Poller
from newsreel.messages.subscribe.reader import WAIT
from newsreel.model.errors import ClosedError


class Publisher:
    """Made by `Client.publisher`. Leaving `with` waits until all is durable.

        with client.publisher("table=rides") as publisher:
            publisher.publish({"id": 2}, key="oslo")

    Threads may share it, except while one has a transaction open.
    """

    def __init__(
        self, client: BlockingJournalClient, selector: str, options: PublishOptions
    ) -> None:
        self._thread = inner(client).thread
        self._core = Publishing(
            inner(client).aio, inner(client).thread.call_soon, selector, options
        )
        self._thread.wait(self._core.refresh)
        self._owner = os.getpid()
        # A script that never closes it still learns of an append that failed.
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def publish(self, value: Any, key: Any = None, headers: HeadersLike | None = None) -> None:
        """Queue one record. Records with equal keys go to one journal, in order.

        Subscribers get the key and `headers`, a dict or a list of pairs, with the value.
        It raises RecordError for a value that does not fit, and the error of any earlier
        append that failed.
        """
        core, outbox = self._core, self._core.outbox
        if outbox.added_bytes - outbox.settled_bytes > core.buffer_bytes:
            self._wait_for_room()
        try:
            core.add(value, key, headers)
        except RecordError:
            self.refresh()
            core.add_again(core.add, value, key, headers)

    def publish_batch(self, batch: Any, key: str | None = None) -> None:
        """Queue the rows of an Arrow batch or table, or none if one does not fit.

        `key` names the column that holds each row's key.
        """
        self._wait_for_room()
        core, rows = self._core, rows_of(batch)
        try:
            core.add_batch(rows, key)
        except RecordError:
            self.refresh()
            core.add_again(core.add_batch, rows, key)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Self]:
        """Subscribers see what is published inside only once it ends without an exception."""
        core = self._core
        transaction = core.begin()
        try:
            yield self
            self._thread.wait(lambda: core.commit(transaction))
        finally:
            # With no ACK at all, the transaction stays invisible just the same.
            with contextlib.suppress(ClosedError):
                core.roll_back(transaction)

    def flush(self) -> None:
        """Return once everything published so far is durable."""
        self._thread.wait(self._core.flush)

    def refresh(self) -> None:
        """Take up changes in the set of journals now."""
        self._thread.wait(self._core.refresh)

    def close(self) -> None:
        """Return once everything published is durable, and take no more."""
        atexit.unregister(self.close)
        if os.getpid() != self._owner:
            return
        if not self._thread.loop.is_closed():
            self._thread.wait(self._core.close)
        elif self._core.outbox.error is not None:
            raise self._core.outbox.error
        elif self._core.outbox.has_gathered:
            raise ClosedError("records were left unsent. Close a publisher before its client.")

    def _wait_for_room(self) -> None:
        outbox, limit = self._core.outbox, self._core.buffer_bytes
        if outbox.added_bytes - outbox.settled_bytes > limit:
            self._thread.wait(lambda: outbox.room(limit // 2))


class Subscription:
    """Made by `Client.subscribe`. Iterate over it, over `batches()` or over `arrow()`.

    Any thread may close it.
    """

    def __init__(
        self, client: BlockingJournalClient, selector: str, options: SubscribeOptions
    ) -> None:
        self._client = client
        self._arrived = threading.Event()
        ports = Ports(
            inner(client).aio, inner(client).thread.call_soon, self._arrived.set, options.skip_gaps
        )
        self._poller = Poller(ports, selector, options)
        inner(client).thread.wait(self._poller.open)
        # Leaving a loop with `break` must not leave reads running.
        weakref.finalize(self, self._poller.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Message]:
        # No Python frame runs for each message.
        return chain.from_iterable(self._runs())

    def __next__(self) -> Message:
        return next(self._poller.unseen, None) or next(iter(self))

    def batches(self) -> Iterator[list[Message]]:
        """Lists of messages, each from one journal, as many at a time as have arrived."""
        while (batch := self._next_batch()) is not END:
            yield batch

    def poll(self, timeout: float) -> list[Message]:
        """The next batch, or an empty list at the end or after `timeout` seconds."""
        batch = self._next_batch(deadline=time.monotonic() + timeout)
        return [] if batch is END or batch is WAIT else batch

    def arrow(self, columns: Sequence[str] | None = None) -> Iterator[Any]:
        """Arrow record batches, each from one journal, with the table's schema."""
        inferred = inner(self._client).call(infer_if_needed, self._poller.table)
        self._poller.use_arrow(inferred, columns)
        while (batch := self._next_batch(arrow=True)) is not END:
            yield batch

    @property
    def skipped(self) -> int:
        """The number of bad records that it has skipped."""
        return self._poller.skipped

    def commit(self) -> None:
        """Count all that was handed over as done, and return once its group has recorded that.

        It raises PartitionsLostError if this member has lost a partition that it owed a commit.
        """
        raise not_in_a_group()

    def position(self) -> Position:
        """The point just after the last message or batch that was handed over."""
        return self._poller.position()

    def close(self) -> None:
        """Stop reading. Iteration ends, and `position` still answers."""
        self._poller.close()

    def _runs(self) -> Iterator[Iterator[Message]]:
        for batch in self.batches():
            self._poller.unseen = iter(batch)
            yield self._poller.unseen

    def _next_batch(self, arrow: bool = False, deadline: float | None = None) -> Any:
        while True:
            self._arrived.clear()
            if (batch := self._poller.poll(arrow)) is not WAIT:
                return batch
            if not self._arrived.wait(deadline and deadline - time.monotonic()):
                return WAIT
