"""Estimates what 10 million records a second need: `python -m benchmarks.capacity [RESULTS]`.

It counts what three brokers ask of etcd and the store, and times their compression. The CPU for
each record comes from the results of `benchmarks.peers`, by default docs/benchmarks/results.json.
"""

import asyncio
import contextlib
import math
import sys
import tempfile
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

import uvloop
from prometheus_client.parser import text_string_to_metric_families

import newsreel.aio
from benchmarks import flights
from benchmarks.peers.meter import Meter
from benchmarks.peers.results import Results, median
from benchmarks.peers.tables import number
from benchmarks.peers.work import OURS
from benchmarks.publish import PUBLISHED
from newsreel.store.backends.bucket import PART_BYTES
from newsreel.testing import Cluster

RECORDS_PER_SECOND = 10_000_000
REPLICAS = ZONES = 3
JOURNALS = 1000
# The share of a core at which operations.md says to add brokers.
BUSY = 0.6
OUTAGE_SECONDS = 600

_MIB = 1 << 20
_SAMPLED_JOURNALS = 100
_SAMPLED_FLIGHTS = 150_000
_SAMPLED_FRAGMENTS = 3
_IDLE_SECONDS = 6.0
_QUIET_SECONDS = 0.5


@dataclass
class Load:
    etcd_writes: float = 0
    etcd_requests: float = 0
    store_requests: float = 0


@dataclass
class Costs:
    record_bytes: float
    stored_share: float
    storing_seconds_per_mib: float
    broker_second: Load
    idle_journal_second: Load
    fragment: Load
    journal_life: Load


class _Counters:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def read(self) -> Load:
        etcd = f"{self._cluster.etcd.url}/metrics"
        pages = [f"{broker.url}/debug/metrics" for broker in self._cluster.brokers]
        return Load(
            _total(etcd, "etcd_server_proposals_committed_total"),
            _total(etcd, "grpc_server_msg_received_total"),
            sum(_total(page, "gazette_store_operation_total") for page in pages),
        )

    @contextlib.asynccontextmanager
    async def each_of(self, count: float) -> AsyncIterator[Load]:
        """Filled in once the block has ended, and the work that it caused has too."""
        load, before = Load(), vars(self.read())
        yield load
        last, after = None, self.read()
        while last is None or last.store_requests != after.store_requests:
            await asyncio.sleep(_QUIET_SECONDS)
            last, after = after, self.read()
        vars(load).update({key: (n - before[key]) / count for key, n in vars(after).items()})

    async def each_idle_second(self) -> Load:
        began, before = time.monotonic(), vars(self.read())
        await asyncio.sleep(_IDLE_SECONDS)
        seconds, after = time.monotonic() - began, vars(self.read())
        return Load(**{key: (n - before[key]) / seconds for key, n in after.items()})


def _total(url: str, name: str) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        families = text_string_to_metric_families(page.read().decode())
        return sum(one.value for family in families for one in family.samples if one.name == name)


async def measure(cluster: Cluster) -> Costs:
    counters, lines = _Counters(cluster), flights.lines(_SAMPLED_FLIGHTS)
    content = b"".join(lines)
    idle = [f"idle/part={n}" for n in range(_SAMPLED_JOURNALS)]
    brief = [f"brief/part={n}" for n in range(_SAMPLED_JOURNALS)]
    async with newsreel.aio.connect(cluster.url) as client:
        empty = vars(await counters.each_idle_second())
        async with counters.each_of(len(idle)):
            await client.apply(*map(newsreel.JournalSpec, [*idle, *brief]))
            await asyncio.gather(*(client.append(name, lines[0]) for name in idle))
        filled = vars(await counters.each_idle_second())
        async with counters.each_of(len(brief)) as life:
            await asyncio.gather(*(client.append(name, lines[0]) for name in brief))
            await asyncio.gather(*(client.suspend(name, force=True) for name in brief))
        storing = 0.0
        async with counters.each_of(_SAMPLED_FRAGMENTS) as fragment:
            for name in idle[:_SAMPLED_FRAGMENTS]:
                await client.append(name, content)
                with Meter(broker.pid for broker in cluster.brokers) as meter:
                    await client.flush(name)
                storing += meter.rate(_SAMPLED_FRAGMENTS).server_cpu_seconds or 0
        [file] = await client.fragments(idle[0])
    return Costs(
        len(content) / len(lines),
        file.stored_size / (file.end - file.begin),
        storing / (len(content) / _MIB),
        Load(**{key: n / len(cluster.brokers) for key, n in empty.items()}),
        Load(**{key: max(0, n - empty[key]) / len(idle) for key, n in filled.items()}),
        fragment,
        life,
    )


def derive(costs: Costs, results: Results) -> Iterator[tuple[str, str, str]]:
    """Each quantity, what it follows from, and the estimate."""

    def cpu(work: str, measure: str, side: str = "server") -> float:
        found = median(results.of(work).get(REPLICAS, {}), measure, OURS, f"{side}_cpu_seconds")
        if found is None:
            sys.exit(f"error: the results lack the work {work!r} at {REPLICAS} replicas. Run it.")
        return float(found)

    def cores(seconds: float) -> tuple[str, str]:
        return (
            f"{number(seconds * 1e6)} µs a record",
            f"{number(seconds * RECORDS_PER_SECOND)} cores",
        )

    intake = RECORDS_PER_SECOND * costs.record_bytes
    stored = intake * costs.stored_share
    fragment_bytes = newsreel.FragmentSpec().length
    fragments = intake / fragment_bytes
    serving = cpu("journals", "rate")
    brokers = ZONES * math.ceil(serving * RECORDS_PER_SECOND / BUSY / (ZONES - 1))
    storing = costs.storing_seconds_per_mib

    yield "Intake", f"{costs.record_bytes:.0f} bytes a record", f"{number(intake / 1e9)} GB/s"
    yield "Serving, if a writer has a few journals", *cores(cpu("records", "publish"))
    yield f"Serving, if a writer has all {JOURNALS:,}", *cores(serving)
    yield "Serving, if a writer awaits 64 appends at a time", *cores(cpu("appends", "pipelined"))
    yield (
        f"Brokers, for writers that have all {JOURNALS:,}",
        f"{BUSY:.0%} busy with one of {ZONES} zones gone",
        f"{brokers}, a core each",
    )
    yield (
        "Hashing, gzip and storing",
        f"{number(storing * 1e3)} ms a MiB",
        f"{number(storing * intake / _MIB)} more cores",
    )
    yield "Python publishers", *cores(cpu("records", "publish", "client"))
    yield "Network into brokers", f"{REPLICAS} times the intake", _bits(REPLICAS * intake)
    yield (
        "Network out of brokers",
        f"{REPLICAS - 1} times the intake, and the files",
        _bits((REPLICAS - 1) * intake + stored),
    )
    yield "Each live reader of everything", "The intake", f"{_bits(intake)} more out"
    yield "Spool writes", f"{REPLICAS} times the intake", f"{number(REPLICAS * intake / 1e9)} GB/s"
    yield (
        "Spool space",
        f"Two {fragment_bytes // _MIB} MiB fragments a replica",
        f"{number(2 * fragment_bytes * JOURNALS * REPLICAS / 1e9)} GB",
    )
    yield (
        f"Spool space, if the store is down for {OUTAGE_SECONDS // 60} minutes",
        f"`--max-unstored` of {number(intake * OUTAGE_SECONDS / JOURNALS / 1e9)} GB",
        f"{number(REPLICAS * intake * OUTAGE_SECONDS / 1e12)} TB",
    )
    yield (
        "Store growth",
        f"gzip leaves {costs.stored_share:.1%}",
        f"{number(stored * 86400 / 1e12)} TB a day",
    )
    for key, what in (("etcd_writes", "etcd writes"), ("store_requests", "Store requests")):
        each = [
            vars(one)[key]
            for one in (costs.fragment, costs.broker_second, costs.idle_journal_second)
        ]
        total = each[0] * fragments + each[1] * brokers + each[2] * JOURNALS
        basis = "{:.2g} a fragment; {:.2g} a second for a broker, {:.2g} for an open journal"
        yield what, basis.format(*each), f"{total:,.0f} a second"
    parts = math.ceil(fragment_bytes * costs.stored_share / PART_BYTES)
    requests = costs.fragment.store_requests * (1 if parts == 1 else parts + 2)
    yield (
        f"The same uploads in a bucket's parts of {PART_BYTES // _MIB} MiB",
        f"{requests:.2g} a fragment",
        f"{requests * fragments:,.0f} a second",
    )
    reads = costs.broker_second.etcd_requests
    yield (
        "etcd reads and lease renewals",
        f"{reads:.2g} a second for a broker",
        f"{reads * brokers:,.0f} a second",
    )
    life = costs.journal_life
    yield (
        "Opening and closing every journal",
        f"{life.etcd_writes:.2g} etcd writes and {life.store_requests:.2g} store requests each",
        f"{life.etcd_writes * JOURNALS:,.0f} and {life.store_requests * JOURNALS:,.0f}",
    )


def _bits(bytes_per_second: float) -> str:
    return f"{number(8 * bytes_per_second / 1e9)} Gbit/s"


def main() -> None:
    results = Results.load_or_exit(Path(sys.argv[1]) if sys.argv[1:] else PUBLISHED)
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, REPLICAS) as cluster:
        costs = uvloop.run(measure(cluster))
    print("| Quantity | From | Estimate |\n|---|---|---|")
    for row in derive(costs, results):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
