"""Pipelines go on by themselves after a power cut, and through an outage of the brokers."""

import os
import signal
import threading

import pytest

from newsreel.client.blocking import BlockingJournalClient
from newsreel.model.errors import (
    DiskError,
    InsufficientBrokersError,
    OutcomeUnknownError,
    UnavailableError,
)
from newsreel.spark import CheckpointError
from newsreel.spark.pipeline.running import outages
from newsreel.spark.pipeline.running.streams import QueryStream
from newsreel.spark.pipeline.state import in_place
from newsreel.spark.pipeline.state.builds import Build
from newsreel.spark.sink.commit_log import CommitLog
from newsreel.testing import BrokerProcess, wait_until
from tests.spark import support
from tests.spark.pipeline.test_moved_stores import build_on, run_batch, state_after  # noqa: F401
from tests.spark.support import ids, lines, make_table, read_table

SUM = '"@out": {sql: SELECT sum(id) id FROM @}'


@pytest.fixture
def cut_power(monkeypatch):
    """Empties each file of a folder that was not synced, and removes each name that was not."""
    files, names, sync = set(), set(), in_place.sync_path

    def note(path):
        sync(path)
        if path.is_dir():
            names.update(path.iterdir())
        else:
            files.add((path.stat().st_ino, path.stat().st_mtime_ns))

    def cut(folder, *, keep_names):
        hit = 0
        for path in filter(os.path.isfile, list(folder.rglob("*"))):
            way = [one for one in (path, *path.parents) if one.is_relative_to(folder)]
            if not keep_names and not names.issuperset(way):
                path.unlink()
            elif (path.stat().st_ino, path.stat().st_mtime_ns) not in files:
                path.write_bytes(b"")
            else:
                continue
            hit += 1
        return hit

    monkeypatch.setattr(in_place, "sync_path", note)
    return cut


def test_an_aggregate_goes_on_after_power_cuts(
    run, client, name, newsreel_broker, cut_power, monkeypatch
):
    [journal] = make_table(client, name)
    folder = newsreel_broker.store / f".newsreel/checkpoints/{name}out/build=1"
    save, stop = Build.save_checkpoint, QueryStream.stop

    def end_unsaved(stream):
        monkeypatch.setattr(Build, "save_checkpoint", lambda _: None)
        stop(stream)
        monkeypatch.setattr(Build, "save_checkpoint", save)

    monkeypatch.setattr(QueryStream, "stop", end_unsaved)
    for amount, keep_names in ((1, True), (10, False), (100, True)):
        client.append(journal, lines([amount]))
        run(SUM)
        assert cut_power(folder, keep_names=keep_names)
    assert ids(support.Stream(client, f"{name}out").drain()) == [1, 11, 111]


def test_a_cut_before_the_first_commit_leaves_nothing_torn(client, build_on):  # noqa: F811
    build = build_on(client)
    with build.exclusive():
        build.start()
        build.checkpoint().mkdir()
        (build.checkpoint() / "metadata").touch()
    with build.exclusive():
        assert not any(build.checkpoint().iterdir())


@pytest.mark.parametrize("list_is", ["missing", "stale"])
def test_batches_that_an_earlier_release_ran_are_kept(client, build_on, list_is):  # noqa: F811
    build = build_on(client)
    run_batch(build)
    listed = build.checkpoint() / ".synced"
    stale = listed.read_bytes()
    run_batch(build)
    listed.unlink() if list_is == "missing" else listed.write_bytes(stale)
    assert run_batch(build_on(client)) == state_after(1)


def test_a_register_cannot_lead_out_of_the_checkpoints(client, build_on, tmp_path):  # noqa: F811
    build = build_on(client, tmp_path)
    run_batch(build)
    build.log.set_registers({"build": "1/../..", "batch": None})
    with build.exclusive(), pytest.raises(CheckpointError, match="which no pipeline wrote"):
        build.checkpoint()
    assert (tmp_path / "p.yaml").exists()


def test_refused_and_unanswered_commits_are_tried_again(run, client, name, monkeypatch, caplog):
    def commit(*arguments, commit=CommitLog.commit):
        if not errors:
            return commit(*arguments)
        if errors[0] is OutcomeUnknownError:
            commit(*arguments)
        raise errors.pop(0)("not now.")

    errors = [DiskError, InsufficientBrokersError, OutcomeUnknownError]
    monkeypatch.setattr(CommitLog, "commit", commit)
    monkeypatch.setattr(outages, "_FIRST_PAUSE_SECONDS", 0)
    [journal] = make_table(client, name)
    client.append(journal, lines([1, 2]))
    assert run('"@out": {sql: SELECT * FROM @}') == ["@out 2 2"]
    assert ids(read_table(client, f"{name}out")) == [1, 2]
    assert not errors
    assert "Waiting for the brokers" in caplog.text


def test_an_outage_times_out_only_without_progress(monkeypatch):
    def step():
        tries.append(now[0])
        now[0] += 100
        raise UnavailableError("away.")

    now, tries = [0], []
    monkeypatch.setattr(outages, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(outages, "_FIRST_PAUSE_SECONDS", 0)
    with pytest.raises(UnavailableError):
        outages.ride_out(step, threading.Event(), 300, lambda: min(len(tries), 5))
    assert len(tries) == 8


@pytest.mark.long
@pytest.mark.timeout(600)
def test_following_outlasts_brokers_that_are_away_past_every_timeout(
    run, name, tmp_path, monkeypatch, caplog
):
    def feed():
        try:
            wait_until(lambda: sums() == [1], 120)
            broker.kill()
            wait_until(lambda: "Waiting for the brokers" in caplog.text, 240)
            broker.start()
            client.append(journal, lines([10]))
            wait_until(lambda: sums() == [1, 11], 120)
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    def sums():
        made = client.journals(f"table={name}out")
        return made and ids(support.Stream(client, f"{name}out").drain())

    with BrokerProcess(tmp_path / "data") as broker, BlockingJournalClient(broker.url) as client:
        monkeypatch.setenv("NEWSREEL_BROKER", broker.url)
        [journal] = make_table(client, name)
        client.append(journal, lines([1]))
        feeder = threading.Thread(target=feed)
        feeder.start()
        run(SUM, "--follow")
        feeder.join()
        assert sums() == [1, 11]
