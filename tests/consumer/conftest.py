import contextlib
import uuid

import pytest

import newsreel
from newsreel.client.blocking import inner
from newsreel.consumer.coordination.catalog import apply_shards, list_shards
from newsreel.consumer.coordination.keys import keys_through
from newsreel.tables.making import ensure_table
from newsreel.testing import Runner
from newsreel.testing.postgres import PostgresServer
from tests.cli.conftest import alone, cli  # noqa: F401


@pytest.fixture(scope="session")
def client(newsreel_broker):
    with newsreel.connect(newsreel_broker.url) as client:
        yield client


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


def shards_of(runner):
    """Its application's shards, as `shards list` finds them."""
    host = runner._consumer.host
    return runner._thread.run(list_shards(host.keys, host.name))


class Setup:
    """Names of one test's own on the shared broker: an application, its source and its outputs."""

    def __init__(self, client, stack):
        self.name = f"a{uuid.uuid4().hex[:10]}"
        self.client = client
        self.source, self.out, self.dead = (f"table={self.name}_{x}" for x in ("in", "out", "dead"))
        self.journal = f"{self.name}_in/part=000"
        self.shard = f"{self.name}_in/part-000"
        self._stack = stack

    def table(self, partitions=1, schema=None, suffix="in", **options):
        name = f"{self.name}_{suffix}"
        return ensure_table(self.client, name, schema, partitions=partitions, **options)

    def run(self, base, **settings):
        settings = {"name": self.name, "sources": self.source, "out": self.out} | settings
        return self._stack.enter_context(Runner(type("App", (base,), settings), self.client.url))

    def apply(self, *changes):
        client = inner(self.client).aio
        inner(self.client).thread.run(
            apply_shards(keys_through(client), client, self.name, changes)
        )

    def committed(self, selector=None):
        """The output so far, without waiting."""
        selector = selector or self.out
        if not self.client.journals(selector):
            return []
        return [message.value for message in self.client.subscribe(selector, follow=False)]


@pytest.fixture
def setup(client):
    with contextlib.ExitStack() as stack:
        yield Setup(client, stack)
