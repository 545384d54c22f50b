import asyncio

from newsreel import JournalSpec
from newsreel.client.journals import JournalClient
from newsreel.client.watcher import Watcher, listings
from newsreel.testing import BrokerProcess


async def test_a_watcher_wakes_at_a_change_and_outwaits_a_short_timeout(tmp_path):
    with BrokerProcess(tmp_path) as broker:
        async with (
            JournalClient(broker.url) as client,
            JournalClient(broker.url, timeout=1) as hasty,
        ):
            watcher = Watcher(hasty)
            first = await watcher.wait(0)
            assert await watcher.wait(0) is None
            waiting = asyncio.create_task(watcher.wait(0))
            await client.apply(JournalSpec("other/a"))
            assert (await waiting).specs_revision > first.revision

            seen = listings(hasty, "prefix=wanted/", 0)
            assert await anext(seen) == []
            await client.apply(JournalSpec("other/c"))
            following = asyncio.ensure_future(anext(seen))
            await client.apply(JournalSpec("wanted/1"))
            assert [journal.name for journal in await following] == ["wanted/1"]
            await seen.aclose()
