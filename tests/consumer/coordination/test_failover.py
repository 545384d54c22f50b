"""Real consumer processes, which are killed, frozen and stopped."""

import collections
import contextlib
import itertools
import json
import os
import threading
import time

import pytest

import newsreel
from newsreel.client.blocking import inner
from newsreel.cluster.keyspace.etcd.config import EtcdConfig
from newsreel.consumer.coordination.catalog import list_shards
from newsreel.consumer.coordination.keys import keys_through, open_keys
from newsreel.consumer.spec import ShardChange
from newsreel.testing import BrokerProcess, ConsumerProcess, wait_until
from tests.consumer.apps import in_order, running_counts
from tests.consumer.conftest import Setup

LEASE_SECONDS = 2


class Fleet:
    def __init__(self, setup, folder, stack, etcd=None):
        self.setup, self.folder, self.stack, self.etcd = setup, folder, stack, etcd
        self.processes = {}
        client = setup.client
        self.keys = keys_through(inner(client).aio)
        if etcd:
            opened = contextlib.AsyncExitStack()
            opening = open_keys(inner(client).aio, EtcdConfig(etcd))
            self.keys = inner(client).thread.run(opened.enter_async_context(opening))
            stack.callback(inner(client).thread.wait, opened.aclose)

    def start(self, *ids, standbys=0, lease=LEASE_SECONDS):
        """The first letter of an id is its zone."""
        for id in ids:
            self.processes[id] = process = ConsumerProcess(
                "tests.consumer.apps:Served",
                self.folder / id,
                broker=self.setup.client.url,
                etcd=self.etcd,
                id=id,
                zone=id[0],
                args=[f"--lease={lease}"],
                env={"APP": self.setup.name, "STANDBYS": str(standbys)},
            )
            self.stack.callback(process.kill)
            process.start(wait=False)
        return [self.processes[id].wait_ready() for id in ids]

    def shards(self):
        return inner(self.setup.client).thread.run(list_shards(self.keys, self.setup.name))

    def settled(self, condition=bool, standbys=0):
        """Each shard's members, primary first, once all are running and meet the condition."""

        def routes():
            shards = self.shards()
            roles = ["primary"] + ["standby"] * standbys
            steady = all([one.role for one in shard.replicas] == roles for shard in shards)
            found = [[one.member.id for one in shard.replicas] for shard in shards]
            return steady and found and condition(found) and found

        return wait_until(routes, 60)

    @contextlib.contextmanager
    def load(self):
        """Publishes throughout the block, and then checks output and state."""
        setup, sent, done = self.setup, [], threading.Event()

        def publish():
            with setup.client.publisher(setup.source) as publisher:
                for key in itertools.cycle("abcdefg"):
                    if done.wait(0.02):
                        return
                    publisher.publish({"key": key}, key)
                    sent.append(key)

        thread = threading.Thread(target=publish)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        process = next(one for one in self.processes.values() if one.running)
        states = process.query("/counts", shard="*", after="head", timeout=90).values()
        assert sum(map(collections.Counter, states), collections.Counter()) == collections.Counter(
            sent
        )
        assert in_order(setup.committed()) == in_order(running_counts(sent))


@pytest.fixture
def fleet(setup, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Fleet(setup, tmp_path, stack)


def test_the_hot_standby_in_another_zone_takes_over_from_a_killed_primary(
    setup, tmp_path, newsreel_etcd
):
    setup.table()
    with contextlib.ExitStack() as stack:
        fleet = Fleet(setup, tmp_path, stack, newsreel_etcd.url)
        fleet.start("x1", "x2", "y1", standbys=1)
        with fleet.load():
            [[primary, standby]] = fleet.settled(lambda routes: "y1" in routes[0], standbys=1)
            [idle] = fleet.processes.keys() - {primary, standby}
            assert fleet.processes[idle].query("/pid") == fleet.processes[primary].pid
            fleet.processes[primary].kill()
            # The query waits out the failover by itself.
            assert fleet.processes[idle].query("/pid", timeout=60) == fleet.processes[standby].pid
            fleet.settled(lambda routes: routes == [[standby, idle]], standbys=1)


def test_shards_are_shared_and_handed_over_as_processes_come_and_go(fleet):
    fleet.setup.table(partitions=4)
    [first] = fleet.start("a", lease="1h")
    with fleet.load():
        fleet.settled()
        [second] = fleet.start("b", lease="1h")
        fleet.settled(lambda routes: sorted(routes) == [["a"], ["a"], ["b"], ["b"]])
        assert first.terminate() == 0
        # Nothing waited for a lease, and each shard was copied before it moved.
        assert [shard.replicas[0].member.id for shard in fleet.shards()] == ["b"] * 4
        assert second.output().count("is now its standby") == 4
    assert second.terminate() == 0
    assert [(shard.state, bool(shard.read_through)) for shard in fleet.shards()] == [
        ("unassigned", True)
    ] * 4
    assert "Traceback" not in first.output() + second.output()


def test_a_primary_that_was_frozen_past_its_lease_commits_nothing_more(fleet):
    fleet.setup.table()
    fleet.start("a", "b", standbys=1)
    with fleet.load():
        [[primary, standby]] = fleet.settled(standbys=1)
        fleet.processes[primary].pause()
        assert fleet.processes[standby].query("/pid", timeout=60) == fleet.processes[standby].pid
        wait_until(lambda: len(fleet.setup.committed()) > 20)
        fleet.processes[primary].resume()
        fleet.settled(standbys=1)


def test_a_blocked_handler_keeps_the_lease_and_one_that_holds_the_gil_is_fenced(fleet, tmp_path):
    setup = fleet.setup
    setup.table()
    fleet.start("a", "b", standbys=1)
    [[primary, standby]] = fleet.settled(standbys=1)

    def stall(how):
        mark = tmp_path / how
        value = {"key": "a", "stall": how, "seconds": 2 * LEASE_SECONDS, "mark": str(mark)}
        with setup.client.publisher(setup.source) as publisher:
            publisher.publish(value)
        wait_until(mark.exists)
        return fleet.processes[standby].query("/pid", after="head", timeout=60)

    assert stall("sleep") == fleet.processes[primary].pid
    assert "expired" not in fleet.processes[primary].output()
    os.mkfifo(release := tmp_path / "gil.pipe")
    assert stall("gil") == fleet.processes[standby].pid
    release.write_bytes(b"")
    fleet.settled(standbys=1)
    assert setup.committed() == running_counts("aa")


def test_a_failure_outlives_its_process_until_the_shard_commits_past_it(fleet, tmp_path, cli):
    setup, began = fleet.setup, time.time()
    bad = json.dumps({"key": "a", "needs": str(tmp_path / "needed")}).encode() + b"\n"
    for journal in setup.table(partitions=2).journal_names:
        offset = setup.client.append(journal, b'{"key":"a"}\n' * 3).end
        setup.client.append(journal, bad)
    [process] = fleet.start("a")
    wait_until(lambda: [shard.state for shard in fleet.shards()] == ["failed"] * 2)
    failure = fleet.shards()[0].failure
    process.kill()
    wait_until(lambda: not any(shard.replicas for shard in fleet.shards()))

    assert (failure.journal, failure.offset) == (setup.journal, offset)
    assert began < failure.time < time.time()
    assert (fleet.shards()[0].state, fleet.shards()[0].failure) == ("failed", failure)
    assert f"at offset {offset}: FileNotFoundError" in cli("shards", "list", setup.shard)
    listed = json.loads(cli("shards", "list", setup.shard, "-o", "jsonl"))["failure"]
    assert (listed["journal"], listed["offset"]) == (setup.journal, offset)

    other = fleet.shards()[1].spec
    setup.apply(ShardChange(other.id, None))
    setup.apply(ShardChange(other.id, other))
    assert (fleet.shards()[1].state, fleet.shards()[1].failure) == ("unassigned", None)

    process.start()
    wait_until(lambda: any(one.failure for one in fleet.shards()[0].replicas))
    assert fleet.shards()[0].failure == failure
    (tmp_path / "needed").touch()
    wait_until(lambda: all(one.state == "running" and not one.failure for one in fleet.shards()))
    process.terminate()
    assert [(one.state, one.failure) for one in fleet.shards()] == [("unassigned", None)] * 2


def test_a_consumer_outlives_the_broker_that_holds_its_keys(tmp_path):
    with contextlib.ExitStack() as stack:
        broker = stack.enter_context(BrokerProcess(tmp_path / "broker"))
        setup = Setup(stack.enter_context(newsreel.connect(broker.url)), stack)
        setup.table(partitions=2)
        fleet = Fleet(setup, tmp_path, stack)
        [process] = fleet.start("a", lease="1h")
        with fleet.load():
            wait_until(setup.committed)
            broker.restart()
            fleet.settled()
            # On the same folder, a restart need not wait for its predecessor's lease.
            process.restart()
