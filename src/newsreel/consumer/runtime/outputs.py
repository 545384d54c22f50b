"""What a shard publishes: appended at once as uncommitted, and acknowledged after its commit."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from newsreel import extras
from newsreel.client.journals import JournalClient
from newsreel.consumer.runtime.directory import Directory
from newsreel.consumer.state.base import finished
from newsreel.formats import uuids
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import Framing
from newsreel.formats.json.stamping import Drafts, drafts_for
from newsreel.formats.key_column import mapping_for
from newsreel.messages.publish.outbox import Outbox
from newsreel.messages.publish.partitions import Partitions
from newsreel.model.errors import InvalidInputError
from newsreel.model.selector import parse_selector
from newsreel.model.spec import JournalSpec

T = TypeVar("T")

MAX_UNACKNOWLEDGED_BYTES = 16 << 20
_DRAFT_BYTES = 128 << 10
# A successor rolls back what a dead primary left open in so many of the journals it wrote last.
_REMEMBERED_ACKS = 16


class _Route:
    """A selector's journals. `only` spares choosing among one."""

    def __init__(self, partitions: Partitions, drafts: dict[str, Drafts]) -> None:
        self.partitions = partitions
        self.only = drafts[partitions.names[0]] if len(partitions.names) == 1 else None


class Outputs:
    """It belongs to the shard's thread, and `client` and `directory` to `loop`."""

    def __init__(
        self,
        client: JournalClient,
        directory: Directory,
        loop: asyncio.AbstractEventLoop,
        mapping: str,
    ) -> None:
        self._client = client
        self._directory = directory
        self._loop = loop
        self._mapping = mapping
        self._producer = uuids.Producer()
        self._routes: dict[str, _Route] = {}
        self._drafts: dict[str, Drafts] = {}
        self._draft_bytes = 0
        self._version = directory.version
        self._acks: dict[str, bytes] = {}
        # These are of the open transaction.
        self._previous: Future[None] | None = None
        self._outbox: Outbox | None = None
        self._written: dict[str, Framing] = {}
        self._rollback_clock = 0

    def begin(self, previous: Future[None]) -> None:
        """Nothing is sent until `previous` is done: its ACKs would discard what preceded them."""
        self._previous = previous
        self._rollback_clock = self._producer.reserve(1)
        if self._version != self._directory.version:
            self._forget_routes()

    def publish(self, selector: str, value: Any, key: Any = None) -> None:
        if self._previous is None:
            raise _outside_a_transaction()
        route = self._routes.get(selector) or self._find(selector)
        drafts = route.only or self._drafts[route.partitions.choose(value, key)[0]]
        try:
            self._draft_bytes += drafts.add(value)
        except RecordError:
            if not self._has_changed(selector):
                raise
            self.publish(selector, value, key)
        if self._draft_bytes > _DRAFT_BYTES:
            self._send_drafts()

    def publish_batch(self, selector: str, batch: Any, key: str | None = None) -> None:
        extras.ARROW.require()
        from newsreel.messages.publish.batches import encode_partitions

        if self._previous is None:
            raise _outside_a_transaction()
        self._send_drafts()
        route = self._routes.get(selector) or self._find(selector)
        try:
            pieces = list(encode_partitions(route.partitions, batch, key, self._producer))
        except RecordError:
            if not self._has_changed(selector):
                raise
            return self.publish_batch(selector, batch, key)
        for piece in pieces:
            self._send(*piece)
        return None

    def specs(self, selector: str) -> list[JournalSpec]:
        return (self._routes.get(selector) or self._find(selector)).partitions.specs

    def end(self) -> tuple[Future[None], dict[str, bytes], dict[str, bytes]]:
        """A future for the output's durability, its ACKs, and earlier ones to other journals."""
        self._send_drafts()
        outbox, acks = self._outbox, self._acknowledgements(self._producer.reserve(1))
        older = [item for item in self._acks.items() if item[0] not in acks]
        landed = dict(older[-_REMEMBERED_ACKS:])
        self._acks = landed | acks
        self._reset()
        return self._start(_flush(outbox)) if outbox else finished(), acks, landed

    def abort(self) -> Future[None]:
        """Tell readers to drop what was sent, which they would otherwise hold for weeks."""
        for drafts in self._drafts.values():
            drafts.take()
        self._draft_bytes = 0
        outbox, previous = self._outbox, self._previous
        if outbox is not None:
            with outbox.lock:
                for journal, ack in self._acknowledgements(self._rollback_clock).items():
                    outbox.add(journal, ack)
        self._reset()
        if outbox is None or previous is None:
            return finished()
        previous.result()
        return self._start(_flush(outbox))

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _reset(self) -> None:
        self._previous, self._outbox, self._written = None, None, {}

    def _acknowledgements(self, clock: int) -> dict[str, bytes]:
        uuid = uuids.build(self._producer.id, clock, uuids.ACK_TXN)
        return {name: framing.acknowledgement(uuid) for name, framing in self._written.items()}

    def _send_drafts(self) -> None:
        if self._draft_bytes:
            self._draft_bytes = 0
            for journal, drafts in self._drafts.items():
                if frames := drafts.take():
                    self._send(journal, drafts.framing, frames)

    def _send(self, journal: str, framing: Framing, frames: bytes) -> None:
        previous = self._previous
        assert previous is not None
        if self._outbox is None:
            self._outbox = Outbox(self._client, _after(previous, self._loop))
        outbox = self._outbox
        self._written[journal] = framing
        with outbox.lock:
            outbox.add(journal, frames)
        if outbox.added_bytes - outbox.settled_bytes > MAX_UNACKNOWLEDGED_BYTES:
            previous.result()
            self._start(outbox.room(MAX_UNACKNOWLEDGED_BYTES // 2)).result()
        if outbox.error is not None:
            raise outbox.error

    def _find(self, selector: str, fresh: bool = False) -> _Route:
        if not str(parse_selector(selector)):
            raise InvalidInputError("say where to publish, with a selector such as 'table=totals'.")
        journals = self._start(self._directory.journals(selector, fresh=fresh))
        found = journals.result()
        partitions = Partitions(found, mapping_for(found, self._mapping))
        for journal, framing in partitions.targets:
            if journal not in self._drafts:
                self._drafts[journal] = drafts_for(framing, self._producer)
        route = self._routes[selector] = _Route(partitions, self._drafts)
        return route

    def _has_changed(self, selector: str) -> bool:
        """A record that does not fit may be of a schema that no listing has shown yet."""
        specs = self._routes[selector].partitions.specs
        if not any(spec.schema for spec in specs):
            return False
        self._forget_routes()
        return self._find(selector, fresh=True).partitions.specs != specs

    def _forget_routes(self) -> None:
        self._send_drafts()
        self._version = self._directory.version
        self._routes, self._drafts = {}, {}


def _after(
    previous: Future[None], loop: asyncio.AbstractEventLoop
) -> Callable[[Callable[[], object]], None]:
    def call_soon(callback: Callable[[], object]) -> None:
        def if_it_succeeded(_: object) -> None:
            if not previous.cancelled() and previous.exception() is None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(callback)

        previous.add_done_callback(if_it_succeeded)

    return call_soon


async def _flush(outbox: Outbox) -> None:
    await outbox.settle()
    if outbox.error is not None:
        raise outbox.error


def _outside_a_transaction() -> InvalidInputError:
    return InvalidInputError(
        "a shard can publish only in open, consume, on_timer and end_transaction, not in a query."
    )
