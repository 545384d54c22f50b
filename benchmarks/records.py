"""Records' numbers: what counting costs a broker, and what a seek costs in a long history.

    python -m benchmarks.records

Counting is measured against a journal whose framing the broker lacks, which it stores and indexes
alike but does not count. The target is 90% of that rate.
"""

import asyncio
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import flights
from newsreel import JournalSpec
from newsreel.client.journals import JournalClient, seek
from newsreel.formats import uuids
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.json.stamping import drafts_for
from newsreel.model.fragment import Codec
from newsreel.model.times import Times
from newsreel.records.counter import Tally
from newsreel.records.index import Reached
from newsreel.records.segments import Segment, reading_of
from newsreel.records.writing import write_indexed
from newsreel.testing import BrokerProcess

_RUNS = 7
_SEEKS = 20


async def counting(broker: BrokerProcess, megabytes: int) -> dict[str, float]:
    """For each kind of append, its rate as a share of the rate without counting."""
    lines, producer, ratios = flights.lines(800), uuids.Producer(), {}
    count = 4 * megabytes
    cases = {
        "appends of one record, 64 in flight": lines[:1] * 150 * count,
        "appends of 800 records": [b"".join(lines)] * count,
        "transactions of 800 records": [_transaction(producer) for _ in range(count)],
    }
    async with JournalClient(broker.url) as client:
        for case, appends in cases.items():
            pairs = []
            for _ in range(_RUNS):
                kinds = ("application/x-ndjson", "application/x-unknown")
                pairs.append([await _seconds_to_store(client, kind, appends) for kind in kinds])
            ratios[case] = statistics.median(without / counted for counted, without in pairs)
    return ratios


def _transaction(producer: uuids.Producer) -> bytes:
    framing = JsonFraming()
    drafts = drafts_for(framing, producer)
    for row in flights.records(800):
        drafts.add(row)
    return drafts.take() + framing.acknowledgement(producer.next(uuids.ACK_TXN))


async def _seconds_to_store(
    client: JournalClient, content_type: str, appends: list[bytes]
) -> float:
    name = f"counting/{os.urandom(4).hex()}"
    await client.apply(JournalSpec(name, labels={"content-type": content_type}))
    await client.append(name, b"{}\n")
    waiting = iter(appends)

    async def write() -> None:
        for data in waiting:
            await client.append(name, data)

    began = time.perf_counter()
    await asyncio.gather(*(write() for _ in range(64)))
    await client.flush(name)
    seconds = time.perf_counter() - began
    await client.prune(name, end=1 << 62)
    return seconds


async def seeking(broker: BrokerProcess, files: int, rows: int) -> tuple[float, float]:
    """The median milliseconds of a seek by number and a read there, and the most MiB read."""
    name, data = f"seeking/{files}", b"".join(flights.lines(rows))
    async with JournalClient(broker.url) as client:
        await client.apply(JournalSpec(name))
        store = (await client.journal(name)).stores[0]
        _write_history(store, name, data, files)
        await client.reset_head(name)
    broker.restart()
    times, sizes = [], []
    async with JournalClient(broker.url) as client:
        await seek(client, name)
        for number in random.Random(0).sample(range(files * rows), _SEEKS):
            before, began = _bytes_read(broker.pid), time.perf_counter()
            mark = await seek(client, name, number=number)
            async for _ in client.read(name, mark.offset, end=mark.offset + 1):
                pass
            times.append(time.perf_counter() - began)
            sizes.append(_bytes_read(broker.pid) - before)
            assert mark.number == number
    return statistics.median(times) * 1000, max(sizes) / 2**20


def _write_history(store: str, name: str, data: bytes, files: int) -> None:
    """As a broker would have, with a thousand files to a day's folder, but with no syncs."""
    rows, reached, fsync = data.count(b"\n"), Reached(reading_of(JsonFraming())), os.fsync
    os.fsync = lambda _: None
    try:
        for place in range(files):
            begin, end, count = place * len(data), (place + 1) * len(data), (place + 1) * rows
            marks = [data.rfind(b"\n", 0, at) + 1 for at in range(0, len(data), 1 << 20)]
            counts = {begin + at: place * rows + data.count(b"\n", 0, at) for at in marks}
            tallies = [Tally(at, at, number, number) for at, number in counts.items()]
            before, reached = reached.time, reached.then(Tally(end, end, count, count), place + 1)
            times = Times([begin], [place + 1])
            counted = Segment(begin, reached, before, tallies, times)
            place_of = store, name, begin, end, Codec.GZIP, f"day={place // 1000:03}"
            write_indexed(*place_of, lambda: [data], None, times, counted)
    finally:
        os.fsync = fsync


def _bytes_read(pid: int) -> int:
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])


async def main(megabytes: int = 256, most_files: int = 100_000, large_rows: int = 210_000) -> None:
    with tempfile.TemporaryDirectory() as folder, BrokerProcess(Path(folder) / "data") as broker:
        print("| Work | Rate, as a share of that without counting |\n|---|---|")
        for case, ratio in (await counting(broker, megabytes)).items():
            print(f"| {case} | {ratio:.2f} |", flush=True)
        print("\n| Journal | Median seek and read | Most read from the store |\n|---|---|---|")
        for files, rows in ((100, 10), (most_files, 10), (2, large_rows)):
            milliseconds, mebibytes = await seeking(broker, files, rows)
            journal = f"{files:,} files of {rows:,} records"
            print(f"| {journal} | {milliseconds:.1f} ms | {mebibytes:.2f} MiB |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
