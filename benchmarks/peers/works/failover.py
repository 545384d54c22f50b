"""From `kill -9` of a broker until every journal has taken an append, for 100 journals and 5,000.

Each trial has three new brokers and etcd, and journals with default specs. All are opened by an
append, and left until the brokers are at rest. Straight after the kill, one client submits a flight
to every journal at once. The time includes the dead broker's lease of 3 s. The CPU time is that of
the two survivors together. The trial fails unless both flights of every journal are read back.
"""

import asyncio
import functools

import newsreel.aio
from benchmarks import flights
from benchmarks.peers.clients.newsreel import check_contents
from benchmarks.peers.meter import Meter, Sample
from benchmarks.peers.work import OURS, Contender, Goal, Measure, Samples, Venue, Work
from newsreel.testing import Cluster, eventually

_FEW, _MANY = 100, 5000
_TIMEOUT_SECONDS = 300
_RESTING_SHARE_OF_A_CORE = 0.2


async def _trial(journals: int, venue: Venue) -> Samples:
    names = [f"{venue.name}/part={number:04}" for number in range(venue.scaled(journals))]
    first, second = flights.lines(2)
    with Cluster(venue.folder, venue.replicas) as cluster:
        victim, *survivors = cluster.brokers
        async with newsreel.aio.connect(cluster.url, timeout=_TIMEOUT_SECONDS) as client:

            async def append_to_all(line: bytes) -> list[tuple[str, int, bytes]]:
                commits = await asyncio.gather(*(client.append(name, line) for name in names))
                return [(name, one.begin, line) for name, one in zip(names, commits, strict=True)]

            async def is_placed() -> bool:
                return [one.replicas for one in await client.brokers()] == [len(names)] * 3

            await client.apply(*map(newsreel.JournalSpec, names))
            await eventually(is_placed, _TIMEOUT_SECONDS, "three replicas of every journal")
            acknowledged = await append_to_all(first)
            await eventually(functools.partial(_is_at_rest, cluster), _TIMEOUT_SECONDS, "rest")
            with Meter(one.pid for one in survivors) as meter:
                victim.kill()
                acknowledged += await append_to_all(second)
            await check_contents(client, acknowledged)
    cpu_seconds = meter.sample(0, 1).server_cpu_seconds
    return {"failover": meter.sample(meter.seconds, len(names)), "cpu": Sample(cpu_seconds)}


async def _is_at_rest(cluster: Cluster) -> bool:
    with Meter(broker.pid for broker in cluster.brokers) as meter:
        await asyncio.sleep(0.5)
    return meter.sample(0, meter.seconds).server_cpu_seconds < _RESTING_SHARE_OF_A_CORE


def _label(journals: int) -> str:
    return f"{OURS}, {journals:,} journals"


WORK = Work(
    measures=(
        Measure("failover", "Failover of open journals", "s", lower_is_better=True),
        Measure("cpu", "The survivors' CPU time in that failover", "s", lower_is_better=True),
    ),
    contenders=tuple(
        Contender(_label(journals), None, functools.partial(_trial, journals))
        for journals in (_FEW, _MANY)
    ),
    goals=(Goal("failover", _label(_FEW), 2, _label(_MANY), rival="itself: 5,000 over 100"),),
    rounds=3,
    warm_up_rounds=0,
    replicas=(3,),
)
