"""Reads a range of a journal, from whichever brokers or store have it, through any failover."""

import asyncio
import collections
import contextlib
import logging
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from newsreel.client.router import Attempts, Router
from newsreel.client.stored import read_stored
from newsreel.model.errors import DiskError, InvalidInputError, NewsreelError, StoreError
from newsreel.model.fragment import Fragment
from newsreel.model.table import Stamp
from newsreel.model.times import Times
from newsreel.model.values import Chunk
from newsreel.records.marks import TimedChunk
from newsreel.wire import messages as wire
from newsreel.wire.errors import MovedError
from newsreel.wire.link import Link

log = logging.getLogger(__name__)

# A reader's window opens only as it consumes, so one that never does costs little.
_FIRST_WINDOW_BYTES = 128 << 10
_MAX_WINDOW_BYTES = 4 << 20
# A read that was accepted and then waited this long was healthy, however it ended.
_HEALTHY_SECONDS = 2.5


async def read_through_brokers(
    router: Router,
    zone: str,
    journal: str,
    offset: int,
    end: int,
    *,
    wait: bool,
    table: Stamp | None = None,
    timed: bool = False,
    ahead: bool = True,
    by_broker: bool = False,
) -> AsyncGenerator[Chunk]:
    """Without `wait`, it may stop short of `end`, at whatever its broker knows to be committed.

    Unless it may read `ahead`, it keeps to its first window, and leaves the store to its broker.
    """
    attempts = Attempts(router, journal, learn=False)
    near, delegate = zone, ahead
    max_window = _MAX_WINDOW_BYTES if ahead else _FIRST_WINDOW_BYTES
    while offset < end:
        before, opened_at = offset, None
        stored: list[Fragment] = []
        try:
            link = await attempts.link()
            opened_at = router.env.monotonic()
            call = wire.Read(
                *(0, journal, offset, end, wait, _FIRST_WINDOW_BYTES),
                *(near, delegate, table, timed, by_broker),
            )
            async with contextlib.aclosing(_stream(link, call, stored, max_window)) as chunks:
                async for chunk in chunks:
                    offset = chunk.end
                    yield chunk
        except NewsreelError as error:
            waited = 0 if opened_at is None else router.env.monotonic() - opened_at
            if offset > before or (wait and waited > _HEALTHY_SECONDS):
                attempts.progressed()
                near = zone
            elif not isinstance(error, MovedError):
                # The replica in our zone may be the one that is down.
                near = ""
            await attempts.failed(error)
            continue
        if not stored:
            return
        before = offset
        try:
            chunks = read_stored(stored, offset, min(end, stored[-1].end))
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    offset = chunk.end
                    yield chunk
        except (StoreError, DiskError, InvalidInputError) as error:
            # After progress the URLs have likely expired. Else the store is out of our reach.
            log.info("Reading %r through a broker instead of its store: %s", journal, error)
            delegate = offset > before
        attempts.progressed()


async def _stream(
    link: Link, call: wire.Read, stored: list[Fragment], max_window: int
) -> AsyncGenerator[Chunk]:
    """If the broker ends by naming files to read from the store, they are put in `stored`."""
    inbox: collections.deque[Any] = collections.deque()
    loop = asyncio.get_running_loop()
    arrived: asyncio.Future[None] = loop.create_future()

    def receive(answer: Any) -> None:
        inbox.append(answer)
        if not arrived.done():
            arrived.set_result(None)

    link.start(call, receive)
    window, consumed = call.credit, 0
    try:
        while True:
            while not inbox:
                await (arrived := loop.create_future())
            answer = inbox.popleft()
            if type(answer) is not wire.Data:
                if isinstance(answer, NewsreelError):
                    raise answer
                stored += msgspec.msgpack.decode(answer.value, type=list[Fragment])
                return
            consumed += len(answer.data)
            if consumed >= window // 2:
                growth = min(window, max_window - window)
                link.send(wire.Credit(call.id, consumed + growth))
                window, consumed = window + growth, 0
            if answer.times:
                yield TimedChunk(answer.offset, answer.data, Times.unpack(answer.times))
            else:
                yield Chunk(answer.offset, answer.data)
    finally:
        link.cancel(call.id)
