"""`serve --workers`, as real processes."""

import os
import signal
import urllib.request
from pathlib import Path

import pytest

import newsreel
from newsreel.server.config import BrokerConfig, shifted
from newsreel.testing import BrokerProcess, Cluster, wait_until
from newsreel.testing.process import StartError

# The port after a free one may be taken.
TWO = ["--workers=2", "--listen=127.0.0.1:0"]
NAMES = [f"rides/part={number}" for number in range(4)]


def workers_of(broker):
    return [
        int(pid)
        for pid in Path(f"/proc/{broker.pid}/task/{broker.pid}/children").read_text().split()
    ]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def write_everywhere(client, text):
    for name in NAMES:
        client.append(name, text)


def contents(url):
    with newsreel.connect(url) as client:
        return {b"".join(chunk.data for chunk in client.read(name)) for name in NAMES}


def test_workers_share_the_journals_outlive_a_kill_and_store_all_at_a_stop(tmp_path):
    broker = BrokerProcess(tmp_path / "data", id="a", args=TWO)
    with broker, newsreel.connect(broker.url) as client:
        client.apply(*map(newsreel.JournalSpec, NAMES))
        write_everywhere(client, b"one ")
        # One disk is good for one replica, however many brokers write to it.
        assert sorted(one.route for one in client.journals()) == 2 * [("a",)] + 2 * [("a.1",)]
        client.apply(newsreel.JournalSpec("safe", replication=2))
        with newsreel.connect(broker.url, timeout=0.5) as hasty:
            wait_until(lambda: client.journal("safe").route)
            with pytest.raises(newsreel.NewsreelError):
                hasty.append("safe", b"x")
        assert len(client.journal("safe").route) == 1

        [worker] = workers_of(broker)
        os.kill(worker, signal.SIGKILL)
        for name in NAMES:
            put = urllib.request.Request(f"{broker.url}/{name}", b"two", method="PUT")
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(put).close()

        [worker] = workers_of(broker)
        os.kill(worker, signal.SIGKILL)
        os.kill(broker.pid, signal.SIGTERM)
        assert broker.wait() == 0, broker.output()
    assert contents(broker.store.as_uri()) == {b"one two"}


def test_a_killed_serve_leaves_no_worker_and_fewer_workers_strand_nothing(tmp_path):
    with BrokerProcess(tmp_path / "data", args=TWO) as broker:
        with newsreel.connect(broker.url) as client:
            client.apply(*map(newsreel.JournalSpec, NAMES))
            write_everywhere(client, b"one ")
        [worker] = workers_of(broker)
        os.kill(broker.pid, signal.SIGKILL)
        broker.wait()
        wait_until(lambda: not is_alive(worker))

    with pytest.raises(newsreel.InvalidInputError, match="Run `newsreel serve` on that folder"):
        newsreel.connect(data=broker.data)
    with BrokerProcess(broker.data) as sole, newsreel.connect(sole.url) as client:
        write_everywhere(client, b"two")
        wait_until(lambda: not workers_of(sole))
        assert len(client.brokers()) == 1
        assert sole.terminate() == 0, sole.output()
    assert contents(broker.store.as_uri()) == {b"one two"}


def test_in_a_cluster_each_serve_holds_one_replica_and_hands_it_over(tmp_path):
    with Cluster(tmp_path, 2, zones=["a"], args=TWO) as cluster:
        leaving, staying = cluster.brokers
        with newsreel.connect(staying.url) as client:
            client.apply(*map(newsreel.JournalSpec, NAMES))
            write_everywhere(client, b"one ")
            for journal in client.journals():
                serves = sorted(member.partition(".")[0] for member in journal.route)
                assert serves == [leaving.id, staying.id]
            assert leaving.terminate() == 0, leaving.output()
            assert client.shrink_cluster() == 1, "its workers share a disk"
            write_everywhere(client, b"two")
        assert contents(staying.url) == {b"one two"}


def test_a_worker_that_cannot_start_ends_serve_with_its_error(tmp_path):
    (tmp_path / "data/workers/1").mkdir(parents=True)
    (tmp_path / "data/workers/1/identity.json").write_text("?")
    with pytest.raises(StartError, match=r"error: worker 1 did not start: cannot read .*identity"):
        BrokerProcess(tmp_path / "data", args=TWO).start()


def test_each_worker_has_the_next_port():
    assert shifted("--listen", ":8080", 2) == "http://0.0.0.0:8082"
    assert shifted("--advertise", "https://[::1]:443", 1) == "https://[::1]:444"
    assert shifted("--listen", "127.0.0.1:0", 1) == "http://127.0.0.1:0"
    with pytest.raises(newsreel.InvalidInputError, match="Choose a lower port"):
        BrokerConfig(data=Path(), listen="127.0.0.1:65535", workers=2)
