"""What syncing costs. A sync is an fsync, fdatasync or syncfs of a spool folder.

- Flights are appended for two seconds, 64 in flight: to one journal, and to 1,000 open journals in
  turn. Each case has brokers of its own, and the figure is the syncs a second of the busiest.
- 500 flights are appended to the one journal, each awaited before the next. The figure is the
  busiest broker's syncs for each. The trial fails if any broker made fewer than one.
- The publisher of `records` writes to journals that sync, and to journals with `sync: false`.
"""

import asyncio
import functools
import itertools
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

import newsreel.aio
from benchmarks import flights
from benchmarks.peers.arena import own_cluster
from benchmarks.peers.clients.newsreel import TIMEOUT_SECONDS, check_contents, spec
from benchmarks.peers.lasting import lasting
from benchmarks.peers.meter import Sample
from benchmarks.peers.work import OURS, Contender, Goal, Measure, Samples, Venue, Work
from benchmarks.peers.works import records
from newsreel.aio import Client

_JOURNALS = 1000
_IN_FLIGHT = 64
_SECONDS = 2.0
_AWAITED = 500
_FLIGHTS = 20_011
_COUNTER = "newsreel_syncs_total"

_ONE, _MANY = f"{OURS}, one journal", f"{OURS}, {_JOURNALS:,} journals"
_UNSYNCED = f"{OURS}, sync: false"

# Each contender has its own process, and so its own brokers.
_clusters: dict[int, Venue] = {}


async def _syncs_trial(journals: int, venue: Venue) -> Samples:
    if journals not in _clusters:
        _clusters[journals] = lasting(own_cluster(venue))
    venue = _clusters[journals]
    names = [f"{venue.name}/part={number:03}" for number in range(venue.scaled(journals))]
    async with newsreel.aio.connect(venue.address, timeout=TIMEOUT_SECONDS) as client:
        await client.apply(*(spec(venue, name, sync=True) for name in names))
        await asyncio.gather(*(client.append(name, b"") for name in names))
        samples = await _append_in_turn(client, venue, names)
        if journals == 1:
            samples["awaited"] = await _append_one_at_a_time(client, venue, names[0])
    return samples


async def _append_in_turn(client: Client, venue: Venue, names: list[str]) -> Samples:
    work = zip(itertools.cycle(names), itertools.cycle(flights.lines(_FLIGHTS)))
    acknowledged: list[tuple[str, int, bytes]] = []

    async def one_after_another(deadline: float) -> None:
        while time.perf_counter() < deadline:
            name, line = next(work)
            acknowledged.append((name, (await client.append(name, line)).begin, line))

    before = _syncs_so_far(venue)
    with venue.meter() as meter:
        deadline = time.perf_counter() + _SECONDS * venue.scale
        await asyncio.gather(*(one_after_another(deadline) for _ in range(_IN_FLIGHT)))
    syncs = max(_syncs_since(before, venue))
    await check_contents(client, acknowledged)
    return {"syncs": Sample(syncs / meter.seconds), "appends": meter.rate(len(acknowledged))}


async def _append_one_at_a_time(client: Client, venue: Venue, name: str) -> Sample:
    lines, before = flights.lines(venue.scaled(_AWAITED)), _syncs_so_far(venue)
    with venue.meter() as meter:
        acknowledged = [(name, (await client.append(name, line)).begin, line) for line in lines]
    syncs = _syncs_since(before, venue)
    if min(syncs) < len(lines):
        raise AssertionError(f"brokers acknowledged {len(lines)} appends after {syncs} syncs")
    await check_contents(client, acknowledged)
    return meter.sample(max(syncs) / len(lines), len(lines))


def _syncs_so_far(venue: Venue) -> list[float]:
    """By broker."""
    direct, counts = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
    for url in venue.address.split(","):
        with direct.open(f"{url}/debug/metrics", timeout=TIMEOUT_SECONDS) as page:
            lines = [line for line in page.read().decode().splitlines() if _COUNTER in line]
        if not lines:
            raise AssertionError(f"the broker at {url} has no metric {_COUNTER}")
        families = text_string_to_metric_families("\n".join(lines))
        counts.append(sum(one.value for family in families for one in family.samples))
    return counts


def _syncs_since(before: list[float], venue: Venue) -> list[float]:
    return [now - then for now, then in zip(_syncs_so_far(venue), before, strict=True)]


def _publisher_trial(venue: Venue, *, sync: bool) -> Samples:
    return {"publish": records.on_newsreel(venue, sync=sync)["publish"]}


WORK = Work(
    measures=(
        Measure("syncs", "A broker's syncs under load", "/s", lower_is_better=True),
        Measure("appends", "Synced appends in that load, 64 in flight", "/s"),
        Measure("publish", "Records published from Python and synced", "records/s"),
        Measure("awaited", "Syncs for an awaited append", "per broker", lower_is_better=True),
    ),
    contenders=(
        Contender(_ONE, None, functools.partial(_syncs_trial, 1)),
        Contender(_MANY, None, functools.partial(_syncs_trial, _JOURNALS)),
        Contender(OURS, "newsreel", functools.partial(_publisher_trial, sync=True)),
        Contender(_UNSYNCED, "newsreel", functools.partial(_publisher_trial, sync=False)),
    ),
    goals=(
        Goal("syncs", _ONE, 1, _MANY, rival="itself: 1,000 journals over one"),
        Goal("publish", _UNSYNCED, 0.8, rival="itself with sync: false"),
        Goal("awaited", None, 1, _ONE, rival="one sync"),
    ),
    rounds=3,
    warm_up_rounds=0,
)
