"""Messages: read-committed `subscribe` beside a bare msgspec decode, and publishing.

    python -m benchmarks.messages [RECORDS]

The records are flights. Every subscription reads its journal from a real broker, and the bare
decode is given the same bytes already in memory. The target is half the bare rate.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from benchmarks import flights
from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import Table
from newsreel.formats import uuids
from newsreel.formats.arrow.codec import from_arrow_schema
from newsreel.formats.json.rows import JsonFraming
from newsreel.messages.blocking import Publisher, Subscription
from newsreel.messages.options import PublishOptions, SubscribeOptions
from newsreel.tables.making import ensure_table
from newsreel.testing import BrokerProcess
from tests.support.journals import append_unchecked

TARGET = 0.5
_RECORDS_PER_TRANSACTION = 1000
_CHUNK_BYTES = 256 << 10


def measure(
    records: int = 300_000, runs: int = 5, clock: Callable[[], float] = time.perf_counter
) -> list[dict[str, Any]]:
    """A row for each case, with median rates in records a second."""
    table = flights.table(records)
    rows = table.to_pylist()
    for row in rows:
        row["time_hour"] = row["time_hour"].isoformat()
    producers = min(100_000, len(rows))
    journals = {
        "subscribe, no UUIDs": b"".join(map(JsonFraming().encode, rows)),
        "subscribe, 1 producer": _transactions(rows, _RECORDS_PER_TRANSACTION, 1),
        f"subscribe, {producers:,} producers": _transactions(
            rows, len(rows) // producers, producers
        ),
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        BrokerProcess(Path(folder)) as broker,
        BlockingJournalClient(broker.url) as client,
    ):
        bench = _Bench(client, len(rows), runs, clock)
        results = [bench.subscribing(case, data) for case, data in journals.items()]
        schema = from_arrow_schema(table.schema)
        results.append(bench.publishing("publish, no schema", None, "jsonl", rows))
        results.append(bench.publishing("publish, checked against a schema", schema, "jsonl", rows))
        for framing in ("jsonl", "csv", "protobuf", "avro"):
            results.append(bench.publishing(f"publish Arrow, {framing}", schema, framing, table))
            results.append(bench.reading_arrow(f"subscribe to Arrow, {framing}"))
    return results


class _Bench:
    def __init__(
        self, client: BlockingJournalClient, records: int, runs: int, clock: Callable[[], float]
    ) -> None:
        self._client, self._records, self._runs, self._clock = client, records, runs, clock
        self._tables: list[Table] = []

    def subscribing(self, case: str, data: bytes) -> dict[str, Any]:
        table = self._new_table(None, "jsonl")
        append_unchecked(self._client, table.journal_names[0], data)
        chunks = _whole_lines(data)
        decode = msgspec.json.Decoder().decode_lines

        def bare() -> None:
            for chunk in chunks:
                for _ in decode(chunk):
                    pass

        def ours() -> None:
            count = 0
            for _ in Subscription(self._client, table.selector, SubscribeOptions(follow=False)):
                count += 1
            assert count == self._records

        pairs = [(self._rate(ours), self._rate(bare)) for _ in range(self._runs)]
        rate, bare_rate = map(statistics.median, zip(*pairs, strict=True))
        return {"case": case, "rate": rate, "bare": bare_rate, "ratio": rate / bare_rate}

    def publishing(self, case: str, schema: Any, framing: str, records: Any) -> dict[str, Any]:
        def publish(table: Table) -> None:
            with Publisher(self._client, table.selector, PublishOptions()) as publisher:
                if isinstance(records, list):
                    for row in records:
                        publisher.publish(row, key=row["carrier"])
                else:
                    publisher.publish_batch(records, key="carrier")

        tables = [self._new_table(schema, framing) for _ in range(self._runs)]
        rates = [self._rate(lambda table=table: publish(table)) for table in tables]
        return {"case": case, "rate": statistics.median(rates)}

    def reading_arrow(self, case: str) -> dict[str, Any]:
        def read() -> None:
            batches = Subscription(
                self._client, self._tables[-1].selector, SubscribeOptions(follow=False)
            ).arrow()
            assert sum(map(len, batches)) == self._records

        return {
            "case": case,
            "rate": statistics.median(self._rate(read) for _ in range(self._runs)),
        }

    def _new_table(self, schema: Any, framing: str) -> Table:
        name = f"bench{len(self._tables)}"
        self._tables.append(ensure_table(self._client, name, schema, content_type=framing))
        return self._tables[-1]

    def _rate(self, work: Callable[[], None]) -> float:
        start = self._clock()
        work()
        return self._records / (self._clock() - start)


def _transactions(rows: list[Any], size: int, producers: int) -> bytes:
    framing, frames = JsonFraming(), []
    writers = [uuids.Producer() for _ in range(producers)]
    for number, first in enumerate(range(0, len(rows), size)):
        writer = writers[number % producers]
        for row in rows[first : first + size]:
            frames.append(framing.encode(row, writer.next(uuids.CONTINUE_TXN)))
        frames.append(framing.acknowledgement(writer.next(uuids.ACK_TXN)))
    return b"".join(frames)


def _whole_lines(data: bytes) -> list[bytes]:
    chunks, begin = [], 0
    while begin < len(data):
        end = data.find(b"\n", begin + _CHUNK_BYTES) + 1 or len(data)
        chunks.append(data[begin:end])
        begin = end
    return chunks


def report(results: list[dict[str, Any]]) -> None:
    print("| Case | Records/s | Bare decode | Ratio |\n|---|---|---|---|")
    for row in results:
        beside = f"{row['bare']:,.0f} | {row['ratio']:.2f}" if "bare" in row else " | "
        print(f"| {row['case']} | {row['rate']:,.0f} | {beside} |")


if __name__ == "__main__":
    report(measure(*map(int, sys.argv[1:2])))
