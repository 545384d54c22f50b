"""`POST /~tables/NAME`: all of a request's rows are checked, and then land together."""

import asyncio
import contextlib
import functools
import hashlib
import time
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import msgspec
from aiohttp import hdrs, web

from newsreel.broker.scheduling import TINY_BYTES, Threads, in_turns
from newsreel.client.journals import submit_apart, submit_content
from newsreel.client.tables import require_table
from newsreel.client.watcher import REFRESH_SECONDS
from newsreel.formats import uuids
from newsreel.formats.errors import RecordError
from newsreel.gateway.client import DoorClient
from newsreel.gateway.doors import Doors
from newsreel.gateway.http.replies import RefusedError, invite_body, receive_piece
from newsreel.gateway.http.tables.bodies import MAX_BODY_BYTES, Body, body_too_large
from newsreel.gateway.http.tables.dealing import Deal, SpreadError
from newsreel.gateway.http.tables.parameters import IDEMPOTENCY_KEY, Post
from newsreel.gateway.upload import Upload
from newsreel.messages.options import PublishOptions
from newsreel.messages.publish.acks import remembered_answer
from newsreel.messages.publish.partitions import Partitions
from newsreel.messages.publish.publishing import Publishing
from newsreel.model.errors import (
    JournalNotFoundError,
    NewsreelError,
    NotAllowedError,
    OutcomeUnknownError,
    TableChangedError,
    UnauthenticatedError,
    UnavailableError,
)
from newsreel.model.registers import Conditions
from newsreel.model.table import table_changed
from newsreel.model.transactions import Idempotency
from newsreel.wire.auth.tokens import Capability
from newsreel.wire.messages import MAX_INLINE_BYTES

# A request that holds more than this in memory waits its turn, and so many have one at a time.
LARGE_BYTES, MAX_LARGE_REQUESTS = 1 << 20, 4
_MAX_IDLE_PUBLISHERS = 64
_UNSETTLED_BYTES = 4 << 20
# These are final, unless the table has changed since it was listed.
_UNFIT = (RecordError, NotAllowedError)
_PAUSES = (0, 0, 0.05, 0.1, 0.2, 0.5, 1, 2, 4, 8)
# After a change of its table a request reads its body again, so its publisher need keep no rows.
_OPTIONS = PublishOptions(buffer_bytes=0)

# The answer, and whether it is that of an earlier request with the same key.
Outcome: TypeAlias = tuple[bytes, bool]


class _Writer(NamedTuple):
    client: DoorClient
    table: str
    publisher: Publishing
    listed_at: float

    @property
    def partitions(self) -> Partitions:
        assert self.publisher.partitions is not None
        return self.publisher.partitions

    @property
    def table_id(self) -> str:
        record = self.partitions.tables.get(self.table)
        return record.id if record else self.table


class Poster:
    def __init__(self, doors: Doors, threads: Threads) -> None:
        self.threads = threads
        self.large_requests = asyncio.Semaphore(MAX_LARGE_REQUESTS)
        self._doors = doors
        self._landing: set[asyncio.Task[Outcome]] = set()
        # Oldest first. A new one would build its framing, and be one more producer to remember.
        self._idle: list[_Writer] = []

    async def post(self, request: web.BaseRequest, table: str, post: Post) -> Outcome:
        authorization, landing = request.headers.get(hdrs.AUTHORIZATION), None
        try:
            async with self._doors.enter(authorization, Capability.APPEND) as (_, client):
                if (request.content_length or 0) > MAX_BODY_BYTES:
                    raise body_too_large()
                with contextlib.ExitStack() as stack:
                    upload = Upload(client, self._doors.staging)
                    stack.callback(upload.close)
                    # First, so that a misspelt name does not cost the upload.
                    writer = await self.writer(client, table)
                    await _receive(request, upload)
                    landing = _Landing(self, writer, upload, post)
                    task = asyncio.create_task(landing.run())
                    self._landing.add(task)
                    task.add_done_callback(functools.partial(self._end, landing, stack.pop_all()))
                try:
                    return await asyncio.shield(task)
                finally:
                    # Once a row is on its way, a caller who leaves must not stop the others.
                    if not landing.has_sent:
                        task.cancel()
        except (OutcomeUnknownError, UnauthenticatedError) as error:
            if landing is None or not landing.has_sent:
                raise
            raise _unknown(post, error) from None

    async def close(self) -> None:
        for task in self._landing:
            task.cancel()
        await asyncio.gather(*self._landing, return_exceptions=True)

    async def writer(self, client: DoorClient, table: str, anew: bool = False) -> "_Writer":
        """Unless `anew`, its listing may be a little old. Its appends state which it is."""
        mine = (one for one in reversed(self._idle) if (one.client, one.table) == (client, table))
        if (idle := next(mine, None)) is not None:
            self._idle.remove(idle)
            if not anew and time.monotonic() < idle.listed_at + REFRESH_SECONDS:
                return idle
        found = await require_table(client, table)
        if found.problem:
            raise TableChangedError(f"table {table!r} takes no rows: {found.problem}")
        if idle is not None and idle.partitions.is_of(found.journals):
            publisher = idle.publisher
        else:
            call_soon = asyncio.get_running_loop().call_soon
            publisher = Publishing(client, call_soon, found.selector, _OPTIONS)
            await self.threads.call(lambda: publisher.adopt(found.journals))
        return _Writer(client, table, publisher, time.monotonic())

    def _end(
        self, landing: "_Landing", held: contextlib.ExitStack, task: asyncio.Task[Outcome]
    ) -> None:
        self._landing.discard(task)
        held.close()
        if not task.cancelled() and task.exception() is None:
            self._idle.append(landing.writer)
            del self._idle[:-_MAX_IDLE_PUBLISHERS]


class _Landing:
    """One request whose body has come."""

    def __init__(self, poster: Poster, writer: _Writer, upload: Upload, post: Post) -> None:
        self.writer = writer
        self.has_sent = False
        self._poster = poster
        self._client, self._table = writer.client, writer.table
        self._upload = upload
        self._post = post
        self._digest = b""
        self._turn = contextlib.AsyncExitStack()
        self._has_turn = False

    async def run(self) -> Outcome:
        if self._post.idempotency_key is not None:
            self._digest = await self._hash()
        async with self._turn:
            for pause in _PAUSES:
                await asyncio.sleep(pause)
                known = self.writer.partitions
                try:
                    return await self._try()
                except (*_UNFIT, TableChangedError, JournalNotFoundError) as error:
                    self.has_sent = False
                    now = (await self._look_again()).partitions
                    is_same = (known.tables, known.specs) == (now.tables, now.specs)
                    if is_same and isinstance(error, _UNFIT):
                        raise
        raise UnavailableError(f"table {self._table!r} keeps changing. Nothing was added.")

    async def _look_again(self) -> _Writer:
        self.writer = await self._poster.writer(self._client, self._table, anew=True)
        return self.writer

    async def _try(self) -> Outcome:
        if self._post.idempotency_key is None:
            with contextlib.suppress(SpreadError):
                return await self._append(), False
            return await self._commit(None)
        table_id, journals = self.writer.table_id, self.writer.partitions.names[:1]
        key = f"{table_id}/{self._post.idempotency_key}"
        # Before any check, since rows that have landed may no longer fit the table.
        if (first := await remembered_answer(self._client, key, journals)) is None:
            return await self._commit(key)
        if (await self._look_again()).table_id != table_id:
            raise table_changed(journals[0])
        return self._repeated(first)

    async def _append(self) -> bytes:
        """One append is whole by itself, and leaves the table's files plain."""
        partitions = self.writer.partitions
        deal = await self._deal(partitions, None)
        if pieces := [piece async for piece in in_turns(deal.take())]:
            journal, frames = pieces[0][0], [piece[1] for piece in pieces]
            if len(frames) > 1:
                frames = [await asyncio.to_thread(b"".join, frames)]
            del pieces
            record = partitions.listing[journal].table
            keyed = self._table in partitions.keyed
            conditions = Conditions(table=record.stamp, keyed=keyed) if record else None
            # Callers share the client, and must not wait behind another's large append.
            submit = submit_apart if len(frames[0]) > MAX_INLINE_BYTES else submit_content
            self.has_sent = True
            await submit(self._client, journal, frames.pop(), conditions)
        return _answer(deal)

    async def _commit(self, key: str | None) -> Outcome:
        publisher, partitions = self.writer.publisher, self.writer.partitions
        transaction = publisher.begin()
        try:
            deal = await self._deal(partitions, transaction.producer)
            self.has_sent = True
            async for piece in in_turns(deal.take()):
                publisher.queue(partitions, [piece], transaction)
                await publisher.outbox.room(_UNSETTLED_BYTES)
        except BaseException:
            publisher.roll_back(transaction)
            raise
        once = Idempotency(key, self._digest, _answer(deal)) if key else None
        try:
            first = await publisher.commit(transaction, once)
        except NewsreelError as error:
            if transaction.commits:
                # Whatever went wrong, it was not rolled back.
                raise OutcomeUnknownError(str(error)) from None
            raise
        return (_answer(deal), False) if first is None else self._repeated(first)

    async def _deal(self, partitions: Partitions, producer: uuids.Producer | None) -> Deal:
        body = Body(self._upload.file)
        deal, threads = Deal(body, self._post, partitions, producer), self._poster.threads
        await threads.run(deal.steps(LARGE_BYTES), is_tiny=self._is_tiny(body))
        if not deal.is_done:
            if not self._has_turn:
                await self._turn.enter_async_context(self._poster.large_requests)
                self._has_turn = True
            await threads.run(deal.steps())
        return deal

    async def _hash(self) -> bytes:
        post, body = self._post, Body(self._upload.file)
        digest = hashlib.sha256(repr((post.key, post.headers, post.metadata)).encode())

        def steps() -> Iterator[bool]:
            while piece := body.read():
                digest.update(piece)
                yield False

        await self._poster.threads.run(steps(), is_tiny=self._is_tiny(body))
        return digest.digest()

    def _is_tiny(self, body: Body) -> bool:
        return self._upload.size <= TINY_BYTES and not body.is_packed

    def _repeated(self, first: Idempotency) -> Outcome:
        if first.digest != self._digest:
            raise RefusedError(
                422,
                f"this {IDEMPOTENCY_KEY} was used for other rows of table {self._table!r}. Give "
                "each request a key of its own, and each retry the same body and parameters. "
                "Nothing was added.",
            )
        return first.answer, True


async def _receive(request: web.BaseRequest, upload: Upload) -> None:
    await invite_body(request)
    while piece := await receive_piece(request, " Nothing was added."):
        if upload.size + len(piece) > MAX_BODY_BYTES:
            raise body_too_large()
        await upload.add(piece)


def _answer(deal: Deal) -> bytes:
    return msgspec.json.encode({"rows": deal.rows})


def _unknown(post: Post, cause: Exception) -> OutcomeUnknownError:
    remedy = f"Send the request again with the same {IDEMPOTENCY_KEY}, and they land once."
    if post.idempotency_key is None:
        remedy = f"A retry may add them twice, unless both requests have an {IDEMPOTENCY_KEY}."
    return OutcomeUnknownError(
        f"the outcome is unknown: the table has all of these rows, or none. {remedy} "
        f"The cause: {cause}"
    )
