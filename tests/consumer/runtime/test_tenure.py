"""Real processes: a primary that may have a successor never answers from its own old state."""

import contextlib

import pytest

import newsreel
from newsreel.consumer import QueryError
from newsreel.consumer.recovery.records import Fence, encode
from newsreel.testing import BrokerProcess, wait_until
from tests.consumer.conftest import Setup
from tests.consumer.coordination.test_failover import Fleet


@pytest.fixture
def broker(tmp_path):
    with BrokerProcess(tmp_path / "broker") as broker:
        yield broker


@pytest.fixture
def stack(broker):
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def setup(broker, stack):
    setup = Setup(stack.enter_context(newsreel.connect(broker.url)), stack)
    setup.table()
    return setup


def add_one(setup):
    setup.client.append(setup.journal, b'{"key":"a"}\n')


def answer(process):
    try:
        return process.query("/counts/a", timeout=1)
    except QueryError as error:
        return "none" if error.status in (503, 504) else error


@pytest.mark.parametrize("through", [pytest.param("etcd", marks=pytest.mark.long), "brokers"])
def test_a_primary_that_wakes_cut_off_gives_no_stale_answer(
    broker, setup, stack, tmp_path, request, through
):
    etcd = request.getfixturevalue("newsreel_etcd") if through == "etcd" else None
    fleet = Fleet(setup, tmp_path, stack, etcd and etcd.url)
    fleet.start("a", "b", standbys=1)
    old, new = (fleet.processes[id] for id in fleet.settled(standbys=1)[0])
    add_one(setup)
    assert old.query("/counts/a", after="head") == 1
    old.pause()
    if through == "brokers":
        # This ends every lease at once, long before the old primary would expect it.
        broker.restart()
    fleet.settled(lambda routes: routes == [[new.id]])
    add_one(setup)
    assert new.query("/counts/a", after="head", timeout=60) == 2

    with contextlib.ExitStack() as cut:
        for server in filter(None, (broker, etcd)):
            server.pause()
            cut.callback(server.resume)
        old.resume()
        # It may have heard of its successor in time, and pass the query on.
        assert answer(old) in (2, "none")
    assert old.query("/counts/a", timeout=60) == 2


def test_without_etcd_a_primary_answers_until_its_state_is_fenced(
    setup, stack, tmp_path, newsreel_etcd
):
    fleet = Fleet(setup, tmp_path, stack, newsreel_etcd.url)
    [process] = fleet.start("a")
    add_one(setup)
    assert process.query("/counts/a", after="head") == 1
    newsreel_etcd.kill()
    add_one(setup)
    wait_until(lambda: process.query("/counts/a") == 2)
    log = f"recovery/{setup.name}/{setup.shard}"
    head = setup.client.head(log).offset
    wait_until(lambda: process.query("/counts/a") == 2 and setup.client.head(log).offset > head)

    # As a successor does that can reach etcd. No input comes that would make the old one notice.
    setup.client.append(log, encode(Fence("another")), set_registers={"author": "another"})
    assert answer(process) == "none"
