"""A broker that keeps its lease but cannot do its work is shown as sick, and replaced."""

import asyncio
import json
import resource
import subprocess
import sys

import aiohttp

from newsreel.client.journals import JournalClient
from newsreel.testing import Cluster, eventually
from tests.support.journals import Load, make_journal, read_all
from tests.support.proxy import Proxy


async def get(broker, path):
    async with aiohttp.request("GET", broker.url + path) as response:
        return response.status, await response.text()


async def sick_brokers(client):
    return {broker.id: broker.sick for broker in await client.brokers() if broker.sick}


async def holds(client, broker, names):
    return any([broker.id in (await client.journal(name)).route for name in names])


def listing(broker, *words):
    command = [sys.executable, "-m", "newsreel", *words, "list", f"--broker={broker.url}"]
    return subprocess.run(command, capture_output=True, text=True, check=True)


async def test_a_broker_with_a_full_disk_is_replaced_and_taken_back(cluster, client, replicas):
    names = [await make_journal(client, replication=2) for _ in range(6)]
    strict = await make_journal(client, replication=3)
    await replicas(strict)
    await client.append(strict, b"abc")
    healthy, _, full = cluster.brokers
    unlimited = resource.prlimit(full.pid, resource.RLIMIT_FSIZE)
    async with Load(client, names, pause=0.01) as load:
        # Its log file is shorter than this, and its spools soon are not.
        resource.prlimit(full.pid, resource.RLIMIT_FSIZE, (16 << 10, unlimited[1]))
        await eventually(lambda: sick_brokers(client))
        await load.progress(200)
        assert not await holds(client, full, names)
    assert "File too large" in (await sick_brokers(client))[full.id]
    assert await read_all(client, strict) == b"abc"

    assert await get(full, "/debug/ready") == (503, "sick: see `newsreel brokers list`\n")
    assert (await get(full, "/debug/live"))[0] == 200
    metrics = (await get(healthy, "/debug/metrics"))[1]
    assert f'newsreel_broker_sick{{broker="{full.id}"}} 1.0' in metrics
    primary = (await replicas(strict, 2))[0]

    async def says_stalled():
        return "with 1 stalled journal" in (await get(primary, "/debug/ready"))[1]

    await eventually(says_stalled)
    assert "newsreel_stalled_journals 1.0" in (await get(primary, "/debug/metrics"))[1]
    console = json.loads((await get(healthy, "/~console/api/overview"))[1])
    assert [one["id"] for one in console["brokers"] if one["state"] == "sick"] == [full.id]
    assert [one["name"] for one in console["journals"] if one["state"] == "stalled"] == [strict]
    brokers = await asyncio.to_thread(listing, healthy, "brokers")
    assert [line.split()[-1] for line in brokers.stdout.splitlines()][-1] == "sick"
    journals = await asyncio.to_thread(listing, healthy, "journals")
    assert [line.split()[0] for line in journals.stdout.splitlines() if "stalled" in line] == [
        strict
    ]
    assert "asks for 3 replicas" in journals.stderr

    resource.prlimit(full.pid, resource.RLIMIT_FSIZE, unlimited)
    await client.append(strict, b"def")
    assert not await sick_brokers(client)
    await load.check(client)


async def test_a_broker_that_its_peers_cannot_reach_is_replaced_and_taken_back(tmp_path):
    cluster = Cluster(tmp_path)
    *others, hidden = cluster.brokers
    async with Proxy(f"http://{hidden.listen}") as proxy:
        hidden.args = [f"--advertise={proxy.url}"]
        await asyncio.to_thread(cluster.start)
        with cluster:
            async with JournalClient(",".join(one.url for one in others), timeout=60) as client:
                names = [await make_journal(client) for _ in range(6)]
                async with Load(client, names, pause=0.01) as load:
                    assert await holds(client, hidden, names)
                    proxy.lose_answers = True
                    sick = await eventually(lambda: sick_brokers(client))
                    assert list(sick) == [hidden.id]
                    assert "cannot be reached by" in sick[hidden.id]
                    await load.progress(200)
                    assert not await holds(client, hidden, names)
                    proxy.lose_answers = False
                    await eventually(lambda: holds(client, hidden, names))
                    await load.progress(200)
                await load.check(client)


async def test_any_broker_lists_a_journal_whose_primary_cannot_prove_its_end(cluster, client):
    name = await make_journal(client, replication=1, sync=False)
    await client.append(name, b"abc")
    only = cluster.broker((await client.journal(name)).route[0])
    only.kill()
    only.env = {"_NEWSREEL_BOOT_ID": "after the power cut"}
    await asyncio.to_thread(only.start)
    for broker in cluster.brokers:
        async with JournalClient(broker.url) as asker:

            async def names_the_remedy(asker=asker):
                return "reset-head" in (await asker.journal(name)).stalled

            await eventually(names_the_remedy)
    await client.reset_head(name)

    async def is_listed_as_working():
        return not (await client.journal(name)).stalled

    await eventually(is_listed_as_working)
