"""A secured cluster with something of everything that an operator watches."""

import contextlib
import http.client
import json
import subprocess
import sys
import time
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import newsreel
from newsreel import FragmentSpec, JournalSpec
from newsreel.consumer import Application, JSONFile, query
from newsreel.model import envelope
from newsreel.tables.pipeline_status import PROGRESS, Progress, Totals
from newsreel.testing import Cluster, wait_until
from newsreel.testing.consumer import ConsumerProcess
from newsreel.testing.security import Secrets

ROOT = Path(__file__).parents[2]
JSON_LINES = {"content-type": "application/x-ndjson"}
MARKUP = "<img src=x onerror=window.broken=1><script>window.broken=1</script>[bold]"
# It clears the screen, sets the title, and turns the rest of the line around.
HOSTILE = f"{MARKUP}\x1b[2J\x1b]0;owned\x07\u202e"
SPELT_OUT = MARKUP + r"\x1b[2J\x1b]0;owned\x07\u202e"
# Names and labels may hold only letters, digits and a few signs, which is as close as they get.
ODD_NAME = "odd/%3Cscript%3E+שלום=%1B"
RIDE = b'{"station":"oslo"}\n'


class Counts(Application):
    sources = "table in (rides,odd)"
    store = JSONFile()

    def consume(self, shard, messages):
        for message in messages:
            shard.db["rides"] = shard.db.get("rides", 0) + 1
            if "station" not in message.value:
                raise RuntimeError(HOSTILE)

    @query("/rides")
    def rides(self, shard):
        return shard.db.get("rides", 0)


@dataclass
class Site:
    cluster: Cluster
    secrets: Secrets
    client: newsreel.Client
    consumer: ConsumerProcess

    @property
    def url(self):
        return self.cluster.brokers[0].url

    def get(self, path, token=None, *, url=None):
        """By default with a token that allows everything."""
        credentials = self.secrets.credentials(token)
        return get((url or self.url) + path, credentials.bearer(), credentials.ssl_context())

    def data(self, page, token=None, **parameters):
        status, body = self.get(f"/~console/api/{page}?{urllib.parse.urlencode(parameters)}", token)
        assert status == 200, body
        return json.loads(body)

    def metrics(self, url):
        status, body = self.get("/debug/metrics", self.secrets.token("list"), url=url)
        assert status == 200, body
        return Metrics(body)

    def start(self, *args, **options):
        command = [sys.executable, "-m", "newsreel", *args, f"--broker={self.url}"]
        return subprocess.Popen(command, env=self.secrets.client_env(), **options)


class Metrics:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def values(self, name, /, **labels):
        named = (sample for sample in self.samples if sample.name == name)
        return [sample.value for sample in named if labels.items() <= sample.labels.items()]

    def total(self, name, /, **labels):
        return sum(self.values(name, **labels))


def get(url, token="", context=None):
    parts = urllib.parse.urlsplit(url)
    if parts.scheme == "https":
        connection = http.client.HTTPSConnection(parts.netloc, timeout=60, context=context)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request("GET", url.partition(parts.netloc)[2], headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def newsreel_command(*args, env=None, **options):
    command = [sys.executable, "-m", "newsreel", *map(str, args)]
    return subprocess.run(command, env=env or {}, capture_output=True, timeout=120, **options)


def fill(client):
    def table(name, journal, **more):
        return JournalSpec(journal, labels={"table": name, **JSON_LINES}, **more)

    client.apply(
        table("rides", "rides/part=000", fragment=FragmentSpec(length=1 << 20)),
        table("rides", "rides/part=001"),
        table("secret", "secret/part=000"),
        table("late", "late/part=000"),
        table("odd", ODD_NAME, schema={HOSTILE: "string"}),
        JournalSpec("raw/text", labels={"kind": ("%3Cb%3E", "שלום")}),
        JournalSpec("newsreel-spark/pipelines/late"),
    )
    for _ in range(3):
        client.append("rides/part=000", RIDE * 100)
        client.flush("rides/part=000")
    client.append("rides/part=000", RIDE * 100)
    client.prune("rides/part=000", end=len(RIDE) * 100)
    client.append("secret/part=000", b'{"pin":1234}\n')
    client.append(ODD_NAME, json.dumps({HOSTILE: HOSTILE}).encode() + b"\n")
    client.append("raw/text", HOSTILE.encode() + b"\n")
    # What a pipeline's run leaves behind, which spares these tests a JVM.
    progress = Progress(
        *({"secret": "table=secret"}, {"secret/part=000": 3}, time.time(), HOSTILE),
        totals=Totals(12, 3456, 3400, 7, 8, 9, {HOSTILE: 32, "kept": 0}),
        watermark=1704068700,
    )
    record = envelope.encode({"progress": progress}) + b"\n"
    client.append("newsreel-spark/pipelines/late", record, set_registers={PROGRESS: "0"})


@contextlib.contextmanager
def running(folder):
    secrets = Secrets(folder / "secrets")
    args = ["--lease=60s", f"--host={HOSTILE}"]
    with (
        Cluster(folder, secrets=secrets, args=args) as cluster,
        newsreel.connect(cluster.url, credentials=secrets.credentials()) as client,
    ):
        fill(client)
        with ConsumerProcess(
            "tests.support.site:Counts",
            folder / "consumer",
            broker=cluster.url,
            id="counter",
            args=["--lease=60s", "--log-format=json"],
            env={"PYTHONPATH": str(ROOT)},
            secrets=secrets,
        ) as consumer:
            made = Site(cluster, secrets, client, consumer)
            settled = {"failed": 1, "running": 2}
            wait_until(lambda: made.data("lag")["states"] == settled, timeout=120)
            yield made
