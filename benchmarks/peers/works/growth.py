"""What an operation costs once there is ten times as much around it.

Two clusters are filled once, one with ten times the other, and take turns at the same operations.
A cost is the CPU time of the client and the servers together. The smaller cluster has:

- 150 open journals. Flights are appended to all in turn, 64 in flight.
- A journal of 2,000 fragments. One flight is read at a random offset.
- 1,000 producers whose transactions are all open at once. Both clusters have the same number of
  messages, which a subscriber reads committed. With two in each transaction, ten times as many
  still fit in the subscriber's buffer. With five they do not, and it must read most of them again.
- A history of those fragments, and 4 MB not yet stored from 200 past writers. A flight is appended
  to it, and a live reader takes that before the next.
"""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import random
import time
from pathlib import Path

import newsreel.aio
from benchmarks import flights
from benchmarks.peers.arena import own_cluster
from benchmarks.peers.clients.newsreel import spec
from benchmarks.peers.lasting import lasting
from benchmarks.peers.meter import Meter, Sample
from benchmarks.peers.work import OURS, Contender, Goal, Measure, Samples, Venue, Work
from newsreel.aio import Client
from newsreel.formats import uuids
from newsreel.model.fragment import Codec, fragment_path
from newsreel.store.urls import local_folder

_TEN_TIMES = f"{OURS} with ten times"
_JOURNALS, _FRAGMENTS, _PRODUCERS, _WRITERS = 150, 2000, 1000, 200
_MESSAGES = {"short": 40_000, "lengthy": 50_000}
_MESSAGES_PER_TRANSACTION = {"short": 2, "lengthy": 5}
_FLIGHTS_PER_FRAGMENT, _FLIGHTS_PER_WRITER = 4, 64
_IN_FLIGHT = 64
_LONG = "long"


@dataclasses.dataclass
class _Site:
    venue: Venue
    journals: list[str]
    # Where each flight in the long journal's fragments begins, and the flight.
    stored: list[tuple[int, bytes]]


_sites: dict[int, _Site] = {}


async def _trial(times: int, venue: Venue) -> Samples:
    if times not in _sites:
        _sites[times] = await _fill(lasting(own_cluster(venue)), times)
    site = _sites[times]
    operations = {
        "journals": _append_in_turn,
        "fragments": _read_at_random,
        "producers": functools.partial(_read_committed, "short"),
        "overflow": functools.partial(_read_committed, "lengthy"),
        "history": _append_and_tail,
    }
    async with newsreel.aio.connect(site.venue.address) as client:
        return {key: await operation(client, site) for key, operation in operations.items()}


async def _fill(venue: Venue, times: int) -> _Site:
    lines = flights.lines(_FLIGHTS_PER_WRITER)
    journals = [f"many/part={number}" for number in range(times * _JOURNALS)]
    async with newsreel.aio.connect(venue.address) as client:
        await client.apply(*(spec(venue, name) for name in (*journals, _LONG, *_MESSAGES)))
        await asyncio.gather(*(client.append(name, lines[0]) for name in journals))
        for name in _MESSAGES:
            await client.append(name, _transactions(name, times * _PRODUCERS))
        store = local_folder((await client.journal(_LONG)).stores[0])
        assert store is not None
        stored = _write_fragments(store, times * _FRAGMENTS)
        # It goes on from the end of the files that it finds.
        await client.reset_head(_LONG)
        primary = (await client.journal(_LONG)).route[0]
        [url] = (broker.url for broker in await client.brokers() if broker.id == primary)
    for _ in range(times * _WRITERS):
        async with newsreel.aio.connect(url) as writer:
            await writer.append(_LONG, b"".join(lines))
    return _Site(venue, journals, stored)


def _write_fragments(store: Path, count: int) -> list[tuple[int, bytes]]:
    lines = flights.lines(count * _FLIGHTS_PER_FRAGMENT)
    offsets = [0, *itertools.accumulate(map(len, lines))]
    (store / _LONG).mkdir()
    for first in range(0, len(lines), _FLIGHTS_PER_FRAGMENT):
        content = b"".join(lines[first : first + _FLIGHTS_PER_FRAGMENT])
        begin, sha1 = offsets[first], hashlib.sha1(content).hexdigest()
        path = fragment_path(_LONG, "", begin, begin + len(content), sha1, Codec.NONE)
        (store / path).write_bytes(content)
    return list(zip(offsets, lines, strict=False))


def _transactions(name: str, producers: int) -> bytes:
    clocks = itertools.count(uuids.clock_at(time.time_ns()), uuids.TICK)
    lines, parts, each = iter(flights.lines(_MESSAGES[name])), [], _MESSAGES_PER_TRANSACTION[name]
    for _ in range(_MESSAGES[name] // each // producers):
        for flags in (*[uuids.CONTINUE_TXN] * each, uuids.ACK_TXN):
            for producer in range(1, producers + 1):
                stamp = uuids.to_text(uuids.build(producer, next(clocks), flags))
                rest = b"}\n" if flags == uuids.ACK_TXN else b"," + next(lines)[1:]
                parts.append(f'{{"_uuid":"{stamp}"'.encode() + rest)
    return b"".join(parts)


async def _append_in_turn(client: Client, site: _Site) -> Sample:
    lines, names = flights.lines(site.venue.scaled(6000) // site.venue.replicas), site.journals
    heads = await asyncio.gather(*(client.append(name, b"") for name in names))
    work = zip(itertools.cycle(names), lines)

    async def append() -> None:
        for name, line in work:
            await client.append(name, line)

    async def read_back(number: int) -> None:
        chunks = client.read(names[number], heads[number].end)
        _expect([chunk.data async for chunk in chunks], lines[number :: len(names)])

    with site.venue.meter() as meter:
        await asyncio.gather(*(append() for _ in range(_IN_FLIGHT)))
    await asyncio.gather(*map(read_back, range(len(names))))
    return _cost(meter, len(lines))


async def _read_at_random(client: Client, site: _Site) -> Sample:
    chosen = random.choices(site.stored, k=site.venue.scaled(600))

    async def read(offset: int, line: bytes) -> None:
        chunks = client.read(_LONG, offset, end=offset + len(line))
        _expect([chunk.data async for chunk in chunks], [line])

    # A broker lists a journal's files for its first read, and then keeps their index.
    await read(*site.stored[0])
    with site.venue.meter() as meter:
        for offset, line in chosen:
            await read(offset, line)
    return _cost(meter, len(chosen))


async def _read_committed(name: str, client: Client, site: _Site) -> Sample:
    miles = 0
    with site.venue.meter() as meter:
        async for message in client.subscribe(f"name={name}", follow=False):
            miles += message.value["distance"]
    if miles != _miles_published(_MESSAGES[name]):
        raise AssertionError("the subscriber did not get each committed flight once")
    return _cost(meter, _MESSAGES[name])


@functools.cache
def _miles_published(count: int) -> int:
    return sum(record["distance"] for record in flights.records(count))


async def _append_and_tail(client: Client, site: _Site) -> Sample:
    lines = flights.lines(site.venue.scaled(3000) // site.venue.replicas)
    head = (await client.append(_LONG, b"")).end
    async with contextlib.aclosing(client.read(_LONG, head, follow=True)) as tail:
        with site.venue.meter() as meter:
            for line in lines:
                await client.append(_LONG, line)
                _expect([(await anext(tail)).data], [line])
    return _cost(meter, len(lines))


def _expect(read: list[bytes], written: list[bytes]) -> None:
    if b"".join(read) != b"".join(written):
        raise AssertionError("a journal does not hold what was written to it")


def _cost(meter: Meter, count: int) -> Sample:
    sample = meter.sample(0, count)
    seconds = (sample.client_cpu_seconds or 0) + (sample.server_cpu_seconds or 0)
    return dataclasses.replace(sample, value=seconds * 1e6)


_MEASURES = tuple(
    Measure(key, title, "µs of CPU", lower_is_better=True)
    for key, title in {
        "journals": "Ten times the journals: cost of an append",
        "fragments": "Ten times the fragments: cost of a read at an offset",
        "producers": "Ten times the producers: cost of reading a committed message",
        "overflow": "The same, once their transactions overflow the reader's buffer",
        "history": "Ten times the history: cost of an append and its live read",
    }.items()
)
WORK = Work(
    measures=_MEASURES,
    contenders=(
        Contender(OURS, None, functools.partial(_trial, 1)),
        Contender(_TEN_TIMES, None, functools.partial(_trial, 10)),
    ),
    goals=tuple(
        Goal(measure.key, OURS, 1.2, ours=_TEN_TIMES, rival="itself") for measure in _MEASURES
    ),
)
