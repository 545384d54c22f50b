"""Telling those who watch a pipeline's tables that its run is alive."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.journals import JournalClient
from newsreel.model.errors import NewsreelError
from newsreel.model.registers import RESET
from newsreel.tables.pipeline_status import HEARTBEAT, HEARTBEAT_SECONDS

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_FAREWELL_SECONDS = 5.0


@contextlib.contextmanager
def heartbeat(client: BlockingJournalClient, logs: Sequence[str]) -> Iterator[None]:
    """Beat in these commit logs. It runs on the client's loop, so a long batch delays nothing."""
    tasks = inner(client).call(_begin, logs)
    try:
        yield
    finally:
        inner(client).call(_end, logs, tasks)


async def _begin(client: JournalClient, logs: Sequence[str]) -> list[asyncio.Task[None]]:
    async def beat(journal: str) -> None:
        while True:
            is_heard = await _mark(client, journal, f"{time.time():.0f}")
            await asyncio.sleep(HEARTBEAT_SECONDS if is_heard else _RETRY_SECONDS)

    return [asyncio.create_task(beat(journal)) for journal in logs]


async def _end(client: JournalClient, logs: Sequence[str], tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_FAREWELL_SECONDS):
            await asyncio.gather(*(_mark(client, journal, None) for journal in logs))


async def _mark(client: JournalClient, journal: str, value: str | None) -> bool:
    """The append is empty, so the log does not grow, and no commit has to try again."""
    try:
        # In an outage this fails first. An append would wait, and hold up the client's closing.
        await client.head(journal)
        # Setting a register would wipe out the mark of a reset, which the next commit must see.
        await client.append(
            journal, b"", check_registers=f"!{RESET}", set_registers={HEARTBEAT: value}
        )
    except NewsreelError as error:
        log.debug("No heartbeat in %s: %r", journal, error)
        return False
    return True
