"""A data folder that is put back from a backup is refused, until the operator accepts the loss."""

import shutil
import subprocess
import sys

import pytest

import newsreel
from newsreel import GapError, HeadUnknownError, JournalSpec
from newsreel.testing import BrokerProcess, Cluster, wait_until
from newsreel.testing.process import StartError

NAME = "notes/today"
REFUSAL = r"is an old copy.*newsreel brokers accept-backup"


def append(broker, data, *names):
    with newsreel.connect(broker.url) as client:
        client.apply(*map(JournalSpec, names or [NAME]))
        return [client.append(name, data) for name in names or [NAME]][-1]


def read(client, **options):
    return b"".join(chunk.data for chunk in client.read(NAME, **options))


def generation(folder):
    return (folder / "generation.json").read_bytes()


def back_up(broker, part=""):
    """Returns what puts the copy back."""
    folder, copy = broker.data / part, broker.data.with_suffix(".backup")
    running = broker.running
    if running:
        broker.pause()
    shutil.copytree(folder, copy)
    if running:
        broker.resume()

    def put_back():
        shutil.rmtree(folder)
        shutil.copytree(copy, folder)

    return put_back


def append_until_witnessed(broker, data):
    """The second advance begins only when the witness has heard of the first."""
    for _ in range(2):
        before = generation(broker.data)
        last = append(broker, data)
        wait_until(lambda before=before: generation(broker.data) != before, what="an advance")
    return last


def put_back_a_copy_that_is_refused(broker):
    """The copy is from while the broker ran. Returns the last append that it lacks."""
    append(broker, b"kept ")
    put_back = back_up(broker)
    lost = append_until_witnessed(broker, b"lost ")
    broker.kill()
    put_back()
    with pytest.raises(StartError, match=REFUSAL):
        broker.start()
    return lost


def accept(broker):
    command = [sys.executable, "-m", "newsreel", "brokers", "accept-backup", broker.data, "--yes"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr


def check_goes_on_past(client, lost, kept):
    assert client.append(NAME, b"new").begin >= lost.end
    wait_until(lambda: read(client, skip_gaps=True) == kept + b"new", what="the copy's bytes")
    with pytest.raises(GapError):
        read(client)


def test_a_lone_brokers_copy_from_while_it_ran(tmp_path):
    with BrokerProcess(tmp_path / "data", store=tmp_path / "store") as broker:
        lost = put_back_a_copy_that_is_refused(broker)
        with pytest.raises(newsreel.DamagedDataError, match=REFUSAL):
            newsreel.connect(data=broker.data)

        assert "journals restore" in accept(broker)
        with newsreel.connect(broker.start().url) as client:
            assert [one.outcome for one in client.restore()] == ["reset"]
            check_goes_on_past(client, lost, b"kept ")


def test_a_cluster_brokers_copy_from_while_it_ran(tmp_path):
    with Cluster(tmp_path, brokers=1) as cluster:
        [broker] = cluster.brokers
        lost = put_back_a_copy_that_is_refused(broker)

        assert "reset-head" in accept(broker)
        with pytest.raises(StartError, match="Start it with --id"):
            broker.start()
        broker.id = None
        with newsreel.connect(broker.start().url, timeout=1) as client:

            def is_in_doubt():
                with pytest.raises(newsreel.NewsreelError) as refused:
                    client.head(NAME)
                return isinstance(refused.value, HeadUnknownError)

            wait_until(is_in_doubt, what="the doubt about the head")
        with newsreel.connect(broker.url) as client:
            client.reset_head(NAME)
            check_goes_on_past(client, lost, b"kept ")


@pytest.mark.parametrize("part", ["", "workers/1"])
def test_a_copy_from_between_runs_of_workers(tmp_path, part):
    args = ["--workers=2"]
    with BrokerProcess(
        tmp_path / "data", listen="127.0.0.1:0", store=tmp_path / "store", args=args
    ) as broker:
        append(broker, b"one ")
        assert broker.terminate() == 0
        put_back = back_up(broker, part)
        broker.listen = "127.0.0.1:0"
        append(broker.start(), b"two ")
        assert broker.terminate() == 0
        put_back()
        broker.listen = "127.0.0.1:0"
        with pytest.raises(StartError, match=f"{REFUSAL} {broker.data}`"):
            broker.start()

        accept(broker)
        with newsreel.connect(broker.start().url) as client:
            assert [one.outcome for one in client.restore()] == ["restored"]
            assert read(client) == b"one two "


def test_a_crash_a_power_cut_and_a_move_are_no_backup(tmp_path):
    store = tmp_path / "store"
    with BrokerProcess(tmp_path / "data", store=store) as broker:
        append_until_witnessed(broker, b"a")
        broker.kill()
        # As when the power fails between the folder's sync and the word to the witness.
        [note] = (store / ".newsreel/folders").iterdir()
        note.write_text('{"version":1,"value":1}')
        append(broker.start(), b"b")
        assert broker.terminate() == 0
    shutil.copytree(broker.data, tmp_path / "moved")
    env = {"_NEWSREEL_BOOT_ID": "another"}
    with BrokerProcess(tmp_path / "moved", env=env) as moved, newsreel.connect(moved.url) as client:
        assert read(client) == b"aab"


def test_a_folder_that_is_put_back_with_its_own_store_opens(tmp_path):
    with BrokerProcess(tmp_path / "data") as broker:
        append(broker, b"kept")
        put_back = back_up(broker)
        append(broker, b"later")
        assert broker.terminate() == 0
        put_back()
        with newsreel.connect(broker.start().url) as client:
            assert read(client) == b"kept"


def test_a_lone_broker_waits_for_the_store_that_is_its_witness(tmp_path):
    store = tmp_path / "store"
    with BrokerProcess(tmp_path / "data", store=store) as broker:
        append(broker, b"kept")
        broker.kill()
        store.rename(tmp_path / "unmounted")
        broker.start(wait=False)
        wait_until(lambda: "Mount the store again" in broker.output(), what="the wait")
        assert not broker.is_ready()
        (tmp_path / "unmounted").rename(store)
        with newsreel.connect(broker.wait_ready().url) as client:
            assert read(client) == b"kept"
