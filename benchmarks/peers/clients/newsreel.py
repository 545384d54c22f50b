"""newsreel's journals, set up like the peers' logs."""

import asyncio
import collections
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import newsreel
from benchmarks.peers.work import Venue
from newsreel.model.fragment import LAST_OFFSET

TIMEOUT_SECONDS = 120


def spec(
    venue: Venue, name: str, *, sync: bool = False, in_table: bool = False
) -> newsreel.JournalSpec:
    """Like the peers' logs: uncompressed, unsynced, and of bytes that no broker checks.

    With `in_table`, it is for publishers: a partition of the table `venue.name`.
    """
    return newsreel.JournalSpec(
        name,
        replication=venue.replicas,
        labels={"table": venue.name} if in_table else {},
        fragment=newsreel.FragmentSpec(compression_codec="NONE"),
        sync=sync,
    )


async def check_contents(
    client: newsreel.aio.Client, acknowledged: Iterable[tuple[str, int, bytes]]
) -> None:
    """Each is a journal, an offset and an append. From its first on, a journal has only these."""
    journals = collections.defaultdict(list)
    for name, offset, data in sorted(acknowledged):
        journals[name].append((offset, data))
    room = asyncio.Semaphore(64)

    async def check(name: str, appends: list[tuple[int, bytes]]) -> None:
        async with room:
            held = b"".join([chunk.data async for chunk in client.read(name, appends[0][0])])
        if held != b"".join(data for _, data in appends):
            raise AssertionError(f"{name} does not hold exactly what was acknowledged")

    await asyncio.gather(*(check(*each) for each in journals.items()))


def remove_journals(venue: Venue) -> None:
    """Those named after the trial. They are stored first, or a rival's trial would pay for that."""

    async def remove_one(client: newsreel.aio.Client, name: str) -> None:
        await client.flush(name)
        await client.prune(name, end=LAST_OFFSET)
        await client.delete(name)

    async def remove_all() -> None:
        async with newsreel.aio.connect(venue.address, timeout=TIMEOUT_SECONDS) as client:
            names = [one.name for one in await client.journals() if one.name.startswith(venue.name)]
            await asyncio.gather(*(remove_one(client, name) for name in names))

    # The caller may be inside an event loop.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, remove_all()).result()
