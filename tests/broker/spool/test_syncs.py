"""What syncing costs, counted and not timed."""

import asyncio
import re

import aiohttp

from newsreel.model.spec import JournalSpec
from tests.support.journals import make_journal


async def syncs(broker):
    async with aiohttp.request("GET", f"{broker.url}/debug/metrics") as response:
        return float(re.search(r"^newsreel_syncs_total (.*)", await response.text(), re.M)[1])


async def syncs_of_appends(broker, client, name, count):
    await client.append(name, b"opens it")
    before = await syncs(broker)
    for _ in range(count):
        await client.append(name, b"x")
    return await syncs(broker) - before


async def test_an_awaited_append_costs_one_sync_or_without_sync_none(broker, own_client):
    synced, unsynced = await make_journal(own_client), await make_journal(own_client, sync=False)
    assert await syncs_of_appends(broker, own_client, synced, 50) == 50
    assert await syncs_of_appends(broker, own_client, unsynced, 50) == 0


async def test_journals_that_are_written_together_share_their_syncs(broker, own_client):
    names = [f"many/{number}" for number in range(300)]
    await own_client.apply(*map(JournalSpec, names))
    for _ in ("opens them", "is counted"):
        before = await syncs(broker)
        await asyncio.gather(*(own_client.append(name, b"x") for name in names))
    assert await syncs(broker) - before < len(names) / 3
