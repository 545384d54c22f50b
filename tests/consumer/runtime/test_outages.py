"""Consumers go on by themselves, with no `shards retry`, whatever the brokers went through."""

import contextlib
import functools
import resource
import threading

import pytest
from msgspec.structs import replace

import newsreel
from newsreel.client.journals import JournalClient
from newsreel.testing import BrokerProcess, ConsumerProcess, wait_until
from tests.consumer.apps import Count, keys, running_counts
from tests.consumer.conftest import Setup


@pytest.fixture
def broker(tmp_path):
    with BrokerProcess(tmp_path / "broker") as broker:
        yield broker


@pytest.fixture
def setup(broker):
    with newsreel.connect(broker.url) as client, contextlib.ExitStack() as stack:
        setup = Setup(client, stack)
        setup.table()
        yield setup


def publish(setup, names):
    with setup.client.publisher(setup.source) as publisher:
        for value in keys(*names):
            publisher.publish(value)


@contextlib.contextmanager
def away(broker, setup):
    broker.kill()
    yield
    broker.start()


@contextlib.contextmanager
def frozen(broker, setup):
    broker.pause()
    yield
    broker.resume()


@contextlib.contextmanager
def full_disk(broker, setup):
    limits = resource.prlimit(broker.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(broker.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    yield
    resource.prlimit(broker.pid, resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def too_few_brokers(broker, setup):
    [output] = setup.client.journals(setup.out)
    setup.client.apply(replace(output.spec, replication=3))
    yield
    setup.client.apply(output.spec)


@pytest.mark.parametrize("outage", [away, frozen, full_disk, too_few_brokers])
def test_a_transaction_that_meets_an_outage_has_its_effect_once(
    broker, setup, outage, monkeypatch, caplog
):
    def after(self, shard, message):
        if message.value["key"] == "b" and not begun:
            assert published.wait(60)
            begun.append(during.enter_context(outage(broker, setup)))

    impatient = functools.partial(JournalClient, timeout=1)
    monkeypatch.setattr("newsreel.server.consumer.JournalClient", impatient)
    begun, published = [], threading.Event()
    runner = setup.run(Count, after=after)
    publish(setup, "a")
    wait_until(setup.committed, 60)
    with contextlib.ExitStack() as during:
        caplog.clear()
        publish(setup, "ba")
        published.set()
        wait_until(lambda: begun and "failed, and tries again" in caplog.text, 60)
    wait_until(lambda: len(setup.committed()) >= 3, 60)
    publish(setup, "b")
    wait_until(lambda: len(setup.committed()) >= 4, 60)
    assert setup.committed() == running_counts("abab")
    assert runner.query("/counts", after="head") == {"a": 2, "b": 2}


def test_what_a_consumer_makes_is_synced_though_its_source_is_not(setup):
    [source] = setup.client.journals(setup.source)
    setup.client.apply(replace(source.spec, sync=False))
    runner = setup.run(Count, dead_letters=setup.dead)
    runner.publish(setup.source, [{"key": "a"}, {"no key": 1}])
    runner.catch_up()
    made = [one.spec.sync for one in setup.client.journals() if one.name != source.name]
    assert made == [True] * 3


def test_after_a_power_cut_a_consumer_may_start_first_and_trusts_no_file(broker, setup, tmp_path):
    folder = tmp_path / "consumer"
    app = "tests.consumer.apps:Served"
    with ConsumerProcess(app, folder, broker=broker.url, env={"APP": setup.name}) as consumer:
        publish(setup, "ab")
        assert consumer.query("/counts", after="head") == {"a": 1, "b": 1}
        consumer.kill()
        broker.kill()
        for file in (broker.data / "broker.url", *folder.rglob("*")):
            if file.is_file():
                file.write_bytes(bytes(file.stat().st_size // 2))
        consumer.start(wait=False)
        wait_until(lambda: "Waiting up to" in consumer.output(), 60)
        broker.start()
        consumer.wait_ready()
        publish(setup, "a")
        assert consumer.query("/counts", after="head") == {"a": 2, "b": 1}
        assert setup.committed() == running_counts("aba")
