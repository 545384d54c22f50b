"""The processes under test: etcd, three brokers, consumers with standbys, and a pipeline."""

import contextlib
import itertools
import sys

import msgspec

import newsreel
from newsreel.testing import Cluster, ConsumerProcess, ServerProcess
from tests.harness.soak import applications

PARTITIONS = 2
APPLICATIONS = ("InSQLite", "InRocksDB")
BRIEF = newsreel.FragmentSpec(
    length=128 << 10, flush_interval=60, refresh_interval=10, retention=240
)
_SCHEMA = {"id": "bigint", "key": "string", "text": "string"}
_PIPELINE = """
tables:
  totals:
    sql: SELECT key, count(*) AS events, sum(id) AS total FROM events GROUP BY key
"""


class PipelineProcess(ServerProcess):
    def __init__(self, folder, client, broker):
        self.scratch = folder / "pipeline-scratch"
        self.scratch.mkdir()
        super().__init__(folder / "pipeline.log", env={"TMPDIR": str(self.scratch)})
        self._file = folder / "pipeline.yaml"
        self._file.write_text(_PIPELINE)
        self._client = client
        self._broker = broker

    def _command(self):
        return [
            *(sys.executable, "-m", "newsreel", "run", str(self._file), "--follow"),
            f"--broker={self._broker}",
            "--master=local[1]",
            "--conf=spark.driver.memory=600m",
            "--conf=spark.sql.shuffle.partitions=2",
            # Checkpoints hold this many batches, and slow batches would take all of a run for 100.
            "--conf=spark.sql.streaming.minBatchesToRetain=20",
        ]

    def is_ready(self):
        return bool(self._client.journals("table=totals"))


class Site(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.consumers = {name: [] for name in APPLICATIONS}
        self.pipeline = None

    def start(self, *, spark):
        self.cluster = self.enter_context(Cluster(self.folder / "cluster"))
        self.client = self.enter_context(self.connect())
        self.client.apply(
            *(
                newsreel.JournalSpec(
                    f"{table}/part={part:03}",
                    labels={"table": table},
                    schema=_SCHEMA,
                    fragment=BRIEF,
                )
                for table in ("events", "echoes")
                for part in range(PARTITIONS)
            )
        )
        for name, zone in itertools.product(APPLICATIONS, "ab"):
            process = ConsumerProcess(
                f"{applications.__file__}:{name}",
                self.folder / f"{name}-{zone}",
                broker=self.cluster.url,
                # One application reaches the keyspace through the brokers.
                etcd=self.cluster.etcd.url if name == APPLICATIONS[0] else None,
                zone=zone,
            )
            self.consumers[name].append(self.enter_context(process.start(wait=False)))
        if spark:
            pipeline = PipelineProcess(self.folder, self.client, self.cluster.url)
            self.pipeline = self.enter_context(pipeline.start(wait=False))
        for process in self.processes().values():
            process.wait_ready(600)
        self.keep_briefly("table=totals")

    def connect(self):
        return newsreel.connect(self.cluster.url, timeout=120)

    def keep_briefly(self, selector):
        """Give small fragments and a short retention to journals that a command has made."""
        for journal in self.client.journals(selector):
            self.client.apply(msgspec.structs.replace(journal.spec, fragment=BRIEF))

    def servers(self):
        """Brokers and consumers, by name."""
        consumers = itertools.chain(*self.consumers.values())
        brokers = {broker.id: broker for broker in self.cluster.brokers}
        return brokers | {process.folder.name: process for process in consumers}

    def processes(self):
        return self.servers() | ({"pipeline": self.pipeline} if self.pipeline else {})
