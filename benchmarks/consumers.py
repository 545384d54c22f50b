"""Consumers against their targets: `python -m benchmarks.consumers [--quick] [PART...]`.

Brokers, etcd, PostgreSQL and consumers have default settings, and one shard does the work.
Latency and rate are on three brokers. The parts that write much state use one.
"""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import apsw
import msgspec
import psycopg
import rocksdict

import newsreel
from benchmarks import consumer_applications
from benchmarks.consumer_applications import STORES, VALUE_BYTES
from newsreel.client.blocking import inner
from newsreel.consumer.coordination.catalog import list_shards
from newsreel.consumer.coordination.keys import application_keys, keys_through
from newsreel.consumer.recovery import RecoveryLog, restore
from newsreel.consumer.recovery.log import base_of
from newsreel.consumer.spec import log_name
from newsreel.testing import Cluster, wait_until
from newsreel.testing.consumer import ConsumerProcess
from newsreel.testing.postgres import PostgresServer
from tests.support.journals import append_unchecked

EMBEDDED = ("SQLite", "RocksDB", "JSONFile")
_NUMBERS = itertools.count()
_KEYS = 10_000
_MEGABYTE_KEYS = 1_000_000 // VALUE_BYTES


class Bench:
    """One application with its two tables."""

    def __init__(self, cluster, postgres, store, application):
        self.name = f"bench{next(_NUMBERS)}"
        self.dsn = postgres.new_database() if store == "Postgres" else ""
        self.source = f"{self.name}-in/part=000"
        self._cluster = cluster
        self._target = f"{consumer_applications.__file__}:{application}"
        self._env = {"BENCH_STORE": store, "BENCH_NAME": self.name, "BENCH_DSN": self.dsn}
        self._ids = itertools.count()
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self.client = self._stack.enter_context(newsreel.connect(self._cluster.url))
        for table in (f"{self.name}-in", f"{self.name}-out"):
            self.client.apply(newsreel.JournalSpec(f"{table}/part=000", labels={"table": table}))
        self.keys = keys_through(inner(self.client).aio)
        self._answers = self._stack.enter_context(self.client.subscribe(f"table={self.name}-out"))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self):
        zone = f"zone{next(_NUMBERS)}"
        process = ConsumerProcess(
            self._target,
            self._cluster.folder / zone,
            broker=self._cluster.url,
            etcd=self._cluster.etcd.url,
            zone=zone,
            env=self._env,
        )
        return self._stack.enter_context(process)

    def shard(self):
        return wait_until(lambda: inner(self.client).thread.run(list_shards(self.keys, self.name)))[
            0
        ]

    def ask(self, *orders):
        """The seconds until the last of them is answered, as a read-committed reader sees it."""
        numbered = [{"id": next(self._ids), **order} for order in orders]
        lines = "".join(json.dumps(order) + "\n" for order in numbered).encode()
        began = time.monotonic()
        self.client.submit(self.source, lines)
        for order in numbered:
            assert next(self._answers).value["id"] == order["id"]
        return time.monotonic() - began

    def fill(self, megabytes):
        self.ask(*({"fill": [n * _MEGABYTE_KEYS, (n + 1) * _MEGABYTE_KEYS]} for n in megabytes))


def latency(cluster, postgres, scale):
    print("| Input to committed output, 100 messages a second | Median | 99th percentile |")
    print("|---|---|---|")
    for store in STORES:
        with Bench(cluster, postgres, store, "Echo") as bench:
            bench.start()
            times = []
            for number in range(50 + int(400 * scale)):
                times.append(1000 * bench.ask({"key": f"key-{number}"}))
                time.sleep(0.01)
        worst = statistics.quantiles(times[50:], n=100, method="inclusive")[-1]
        print(f"| {store} | {statistics.median(times[50:]):.1f} ms | {worst:.1f} ms |")


@contextlib.contextmanager
def _plain_database(store, folder, postgres):
    """The same store with no newsreel: one transaction, and no flush to disk before its end."""
    if store == "SQLite":
        with contextlib.closing(apsw.Connection(str(folder / "plain.db"))) as db, db:
            yield db
    elif store == "RocksDB":
        with rocksdict.Rdict(str(folder / "plain")) as db:
            yield db
    elif store == "Postgres":
        with psycopg.connect(postgres.new_database()) as db:
            yield db
    else:
        yield (state := {})
        (folder / "plain.json").write_bytes(msgspec.json.encode(state))


def rate(cluster, postgres, scale):
    print(f"| Count over {_KEYS:,} keys | Plain file | Consumer | Share |\n|---|---|---|---|")
    for store, kept in STORES.items():
        count = int(scale * {"Postgres": 40_000, "JSONFile": 2_000_000}.get(store, 600_000))
        rows = ({"id": id, "key": f"key-{random.randrange(_KEYS)}"} for id in range(count))
        file = cluster.folder / "input.jsonl"
        file.write_bytes(msgspec.json.Encoder().encode_lines(rows))
        decode = msgspec.json.Decoder().decode
        began = time.monotonic()
        with _plain_database(store, cluster.folder, postgres) as db, file.open("rb") as lines:
            kept.open(db)
            for line in lines:
                kept.count(db, decode(line)["key"])
        plain = count / (time.monotonic() - began)
        with Bench(cluster, postgres, store, "Count") as bench, file.open("rb") as lines:
            append_unchecked(bench.client, bench.source, lines)
            process = bench.start()
            began = process.query("/began", shard=bench.shard().id, after="head", timeout=120)
            ours = count / (time.monotonic() - began)
        print(f"| {store} | {plain:,.0f}/s | {ours:,.0f}/s | {ours / plain:.0%} |")


def takeover(cluster, postgres, scale):
    print("| `kill -9` to the standby's first committed output | State | Time |\n|---|---|---|")
    large = int(1000 * scale)
    cases = [*((store, 10) for store in STORES), ("SQLite", large), ("RocksDB", large)]
    for store, megabytes in cases:
        with Bench(cluster, postgres, store, "Echo") as bench:
            processes = {process.url: process for process in (bench.start(), bench.start())}

            def roles():
                return [replica.role for replica in bench.shard().replicas]

            wait_until(lambda: roles() == ["primary", "standby"])
            bench.fill(range(megabytes))
            processes[bench.shard().replicas[0].member.url].kill()
            print(f"| {store} | {megabytes:,} MB | {bench.ask({'key': 'after'}):.1f} s |")


def log_size(cluster, postgres, scale):
    """What is kept beyond what is needed waits for uploads, or shares a file with what is."""
    print("| Overwritten at up to 12 MB/s | Live state | Logged | Most needed | Most kept |")
    print("|---|---|---|---|---|")
    for store in EMBEDDED:
        megabytes = 10 if store == "JSONFile" else 20
        with Bench(cluster, postgres, store, "Echo") as bench:
            bench.start()
            bench.fill(range(megabytes))
            client, name = bench.client, log_name(bench.shard().spec, bench.name)
            needed = kept = 0
            for _ in range(int(8 * megabytes * scale)):
                bench.fill([random.randrange(megabytes)])
                head = client.head(name)
                needed = max(needed, head.offset - base_of(head))
                kept = max(kept, head.offset - client.journal(name).first)
                time.sleep(0.08)
            log = RecoveryLog(inner(client).aio, application_keys(bench.keys, bench.name), name)
            restored = inner(client).thread.run(restore(log, cluster.folder / bench.name))
            files = sum(file.stat().st_size for file in restored.files)
            logged = client.head(name).offset
        print(
            f"| {store} | {megabytes} MB, in {files / 1e6:.0f} MB of files | {logged / 1e6:.0f} MB "
            f"| {needed / 1e6 / megabytes:.1f} states | {kept / 1e6 / megabytes:.1f} states |"
        )


PARTS = {
    "latency": (latency, 3),
    "rate": (rate, 3),
    "takeover": (takeover, 1),
    "log": (log_size, 1),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    arguments = parser.parse_args()
    if set(arguments.parts) - PARTS.keys():
        parser.error(f"choose from {', '.join(PARTS)}")
    postgres = PostgresServer()
    postgres.args = ["-cfsync=on"]
    with postgres:
        for name in arguments.parts or PARTS:
            measure, brokers = PARTS[name]
            with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), brokers) as cluster:
                measure(cluster, postgres, 0.1 if arguments.quick else 1)
            print(flush=True)


if __name__ == "__main__":
    main()
