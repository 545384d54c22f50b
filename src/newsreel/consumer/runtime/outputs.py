"""What a shard publishes: appended at once as uncommitted, and acknowledged after its commit.

A transaction's ACKs are fixed in its checkpoint while its output is still under way. So output
that a changed table refuses is sent again only if it can stay in its journals. Otherwise the
transaction is rolled back, and the shard starts again from its last checkpoint.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from newsreel.client.acks import append_late_acks
from newsreel.client.journals import JournalClient
from newsreel.consumer.runtime.directory import Directory
from newsreel.consumer.state.base import finished
from newsreel.formats import uuids
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import Framing
from newsreel.formats.json.stamping import Drafts, drafts_for
from newsreel.formats.keys.label import mapping_for
from newsreel.messages.publish.outbox import Listing, Outbox, Piece, Refused
from newsreel.messages.publish.partitions import Partitions
from newsreel.messages.publish.publishing import rows_of
from newsreel.messages.publish.reencoding import Reencoder
from newsreel.model.errors import InvalidInputError, JournalNotFoundError, TableChangedError
from newsreel.model.labels import TABLE
from newsreel.model.selector import parse_selector
from newsreel.model.spec import JournalSpec
from newsreel.model.transactions import Partitioning
from newsreel.model.values import Journal

T = TypeVar("T")

MAX_UNACKNOWLEDGED_BYTES = 16 << 20
_DRAFT_BYTES = 128 << 10
# A successor rolls back what a dead primary left open in so many of the journals it wrote last.
_REMEMBERED_ACKS = 16


class OutdatedOutputError(TableChangedError):
    """A transaction's output was dealt or checked by a table that has changed since."""


class Acks(NamedTuple):
    """A transaction's ACKs by journal, what its rows were dealt by, and the ACKs' UUID."""

    frames: dict[str, bytes]
    partitionings: dict[str, Partitioning]
    uuid: bytes


class Ended(NamedTuple):
    """`written` is done once the output is durable. `landed` are earlier ACKs to other journals."""

    written: Future[None]
    acks: Acks
    landed: dict[str, bytes]
    by_table: dict[str, Partitioning]


class _Route:
    """A selector's journals. `only` spares choosing among one."""

    def __init__(self, partitions: Partitions, drafts: dict[str, Drafts]) -> None:
        self.partitions = partitions
        self.only = drafts[partitions.names[0]] if partitions.has_no_choice else None
        self.ignores_keys = partitions.rule is None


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
        self._keyed: set[str] = set()
        self._drafts: dict[str, Drafts] = {}
        self._draft_bytes = 0
        self._version = directory.version
        # The journals of all routes, which agree on the version of each table.
        self._listing: dict[str, Journal] = {}
        self._partitionings: dict[str, Partitioning] = {}
        self._acks: dict[str, bytes] = {}
        self._last_acks: frozenset[bytes] = frozenset()
        # These are of the open transaction.
        self._previous: Future[None] | None = None
        self._outbox: Outbox | None = None
        self._written: dict[str, tuple[Framing, str]] = {}
        self._written_by: dict[str, Partitioning] = {}
        self._rollback_clock = 0

    def begin(self, previous: Future[None]) -> None:
        """Nothing is sent until `previous` is done: its ACKs would discard what preceded them."""
        self._previous = previous
        self._rollback_clock = self._producer.reserve(1)
        if self._version != self._directory.version:
            self._forget_routes()

    def publish(
        self, selector: str, value: Any, key: Any = None, headers: Any = None, keep_key: bool = True
    ) -> None:
        if self._previous is None:
            raise _outside_a_transaction()
        route = self._routes.get(selector) or self._find(selector)
        if key is not None and not route.partitions.has_met_key:
            route.partitions.meet_key()
        try:
            only = route.only if key is None or route.ignores_keys else None
            drafts = only or self._drafts[route.partitions.choose(value, key)[0]]
            self._draft_bytes += drafts.add(value)
            kept = key if keep_key and not route.partitions.rows_hold_keys else None
            if kept is not None or headers is not None:
                self._draft_bytes += drafts.enclose(kept, headers)
        except RecordError as error:
            if not self._has_changed(selector):
                raise route.partitions.explained(error) from None
            self.publish(selector, value, key, headers, keep_key)
        if self._draft_bytes > _DRAFT_BYTES:
            self._send_drafts()

    def publish_batch(self, selector: str, batch: Any, key: str | None = None) -> None:
        rows = rows_of(batch)
        from newsreel.messages.publish.batches import encode_partitions

        if self._previous is None:
            raise _outside_a_transaction()
        self._send_drafts()
        partitions = (self._routes.get(selector) or self._find(selector)).partitions
        try:
            pieces = list(encode_partitions(partitions, rows, key, self._producer))
        except RecordError as error:
            if not self._has_changed(selector):
                raise partitions.explained(error) from None
            return self.publish_batch(selector, rows, key)
        for journal, frames, _ in pieces:
            self._send(journal, partitions.framings[journal], frames)
        return None

    def specs(self, selector: str) -> list[JournalSpec]:
        return (self._routes.get(selector) or self._find(selector)).partitions.specs

    def end(self) -> Ended:
        self._send_drafts()
        acks, by_table = self._acknowledgements(self._producer.reserve(1)), self._written_by
        older = [item for item in self._acks.items() if item[0] not in acks.frames]
        landed = dict(older[-_REMEMBERED_ACKS:])
        self._acks = landed | acks.frames
        written = self._finish(commit=True)
        self._last_acks = frozenset(acks.frames.values())
        return Ended(written, acks, landed, by_table)

    def abort(self) -> Future[None]:
        """Tell readers to drop what was sent, which they would otherwise hold for weeks."""
        for drafts in self._drafts.values():
            drafts.take()
        self._draft_bytes = 0
        if self._outbox is not None and self._previous is not None:
            self._previous.result()
        return self._finish(commit=False)

    def _finish(self, commit: bool) -> Future[None]:
        outbox, written, by_table = self._outbox, self._written, self._written_by
        self._previous, self._outbox, self._written, self._written_by = None, None, {}, {}
        if outbox is None:
            return finished()
        uuid = uuids.build(self._producer.id, self._rollback_clock, uuids.ACK_TXN)
        earlier = self._last_acks

        async def flush() -> None:
            await outbox.settle()
            is_outdated = isinstance(outbox.error, OutdatedOutputError)
            if is_outdated or not (commit or outbox.error):
                acks = _acks(written, by_table, uuid)
                await append_late_acks(self._client, acks.frames, acks.partitionings)
            if is_outdated and earlier:
                self._directory.finished_acks.add(earlier)
            if outbox.error is not None:
                raise outbox.error

        return self._start(flush())

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _acknowledgements(self, clock: int) -> Acks:
        uuid = uuids.build(self._producer.id, clock, uuids.ACK_TXN)
        return _acks(self._written, self._written_by, uuid)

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
            call_soon = _after(previous, self._loop)
            self._outbox = Outbox(self._client, call_soon, self._reroute, self._keyed)
        outbox, table = self._outbox, self._listing[journal].table
        if table is not None:
            now = self._partitionings[table.name]
            if not self._written_by.setdefault(table.name, now).is_partitioned_as(now):
                outbox.error = outbox.error or _outdated(journal)
        if outbox.error is None:
            self._written[journal] = framing, table.name if table else ""
            with outbox.lock:
                outbox.add(self._listing, journal, frames)
        if outbox.added_bytes - outbox.settled_bytes > MAX_UNACKNOWLEDGED_BYTES:
            previous.result()
            self._start(outbox.room(MAX_UNACKNOWLEDGED_BYTES // 2)).result()
        # That one is no concern of the application's: it stops the commit.
        if outbox.error is not None and not isinstance(outbox.error, OutdatedOutputError):
            raise outbox.error

    async def _reroute(self, refused: Refused) -> tuple[Listing, list[Piece]]:
        self._directory.forget()
        olds = {journal: refused.listing[journal] for journal, _, _ in refused.pieces}
        tables = {one.table.name for one in olds.values() if one.table}

        async def list_tables() -> list[Journal]:
            listings = [await self._client.journals(f"{TABLE}={name}") for name in sorted(tables)]
            return [journal for listing in listings for journal in listing]

        try:
            listing = {journal.name: journal for journal in await refused.newer(list_tables)}
        except (TableChangedError, JournalNotFoundError):
            raise _outdated(min(olds)) from None
        reencoders = {}
        for name, old in olds.items():
            new = listing.get(name)
            if not (new and new.table and old.table):
                raise _outdated(name)
            if not Partitioning.of(old.table).is_partitioned_as(Partitioning.of(new.table)):
                raise _outdated(name)
            reencoders[name] = Reencoder(old, new)
        pieces: list[Piece] = []
        for journal, frames, _ in refused.pieces:
            try:
                pieces.append((journal, reencoders[journal].frames(frames), None))
            except RecordError:
                raise _outdated(journal) from None
            await asyncio.sleep(0)
        return listing, pieces

    def _find(self, selector: str, fresh: bool = False) -> _Route:
        if not str(parse_selector(selector)):
            raise InvalidInputError("say where to publish, with a selector such as 'table=totals'.")
        journals = self._start(self._directory.journals(selector, fresh=fresh))
        found = journals.result()
        partitions = Partitions(found, mapping_for(found, self._mapping), self._keyed)
        if any(
            self._partitionings.get(name, one) != one
            for name, one in partitions.partitionings.items()
        ):
            self._forget_routes()
            return self._find(selector, fresh=True)
        self._partitionings |= partitions.partitionings
        self._listing.update(partitions.listing | self._listing)
        for journal, framing in partitions.targets:
            if journal not in self._drafts:
                self._drafts[journal] = drafts_for(framing, self._producer)
        route = self._routes[selector] = _Route(partitions, self._drafts)
        return route

    def _has_changed(self, selector: str) -> bool:
        """A record that does not fit may be of a schema that no listing has shown yet."""
        known = self._routes[selector].partitions
        if not any(spec.schema for spec in known.specs):
            return False
        self._forget_routes()
        now = self._find(selector, fresh=True).partitions
        return (now.specs, now.partitionings) != (known.specs, known.partitionings)

    def _forget_routes(self) -> None:
        self._send_drafts()
        self._version = self._directory.version
        self._routes, self._drafts, self._listing, self._partitionings = {}, {}, {}, {}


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


def _acks(
    written: dict[str, tuple[Framing, str]], by_table: dict[str, Partitioning], uuid: bytes
) -> Acks:
    return Acks(
        {journal: framing.acknowledgement(uuid) for journal, (framing, _) in written.items()},
        {journal: by_table[table] for journal, (_, table) in written.items() if table},
        uuid,
    )


def _outdated(journal: str) -> OutdatedOutputError:
    return OutdatedOutputError(
        f"the table of {journal!r} changed during a transaction, so that is made again.",
        journal=journal,
    )


def _outside_a_transaction() -> InvalidInputError:
    return InvalidInputError(
        "a shard can publish only in open, consume, on_timer and end_transaction, not in a query."
    )
