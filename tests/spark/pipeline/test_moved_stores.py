"""Pipelines go on after their store is copied between a folder and a bucket."""

import contextlib
import itertools
import json
import shutil

import pytest

from newsreel.client.blocking import BlockingJournalClient
from newsreel.spark import CheckpointError
from newsreel.spark.pipeline.definition.file import read_pipeline
from newsreel.spark.pipeline.planning.plan import PipelinePlan, PlannedQuery, Shape
from newsreel.spark.pipeline.state import packs
from newsreel.spark.pipeline.state.builds import Build
from newsreel.spark.sink.commit_log import BATCH, Batch, CommitLog
from newsreel.store.urls import open_store
from newsreel.testing import BrokerProcess
from tests.spark.support import Stream, ids, lines, make_table, read_table, store


@pytest.fixture
def places(s3, tmp_path):
    return {"folder": str(tmp_path / "store"), "bucket": s3.new_url()}


@pytest.fixture
def move_to(places, s3, tmp_path):
    """Stops the broker, copies its store as rclone does, deleting nothing, and restores it."""
    visited = []

    def move_to(place):
        running.close()
        if visited:
            source, target = open_store(places[visited[-1]]), open_store(places[place])
            for blob in source.list(""):
                target.put(blob.path, source.get(blob.path))
        data, args = tmp_path / f"data{len(visited)}", ["--store", places[place]]
        broker = running.enter_context(BrokerProcess(data, args=args, env=s3.environment))
        running.callback(broker.terminate)
        client = running.enter_context(BlockingJournalClient(broker.url))
        if visited:
            assert {each.outcome for each in client.restore()} == {"restored"}
        visited.append(place)
        return client

    with contextlib.ExitStack() as running:
        yield move_to


@pytest.fixture
def build_on(name, tmp_path):
    (tmp_path / "p.yaml").write_text(f"tables:\n  {name}out: {{sql: SELECT * FROM {name}}}")
    [table] = read_pipeline(tmp_path / "p.yaml").tables.values()
    query = PlannedQuery(table, Shape({"id": "bigint"}), [name], [])
    plan = PipelinePlan([], [query], {name: f"table={name}"})
    return lambda client, folder=None: Build(client, plan, query, folder)


def run_batch(build):
    """Does to the checkpoint what a run of one batch would. Returns the state that it found."""
    with build.exclusive():
        if build.needs_start(rebuild=False):
            build.start()
        folder = build.checkpoint()
        number = int(build.log.registers().get(BATCH, -1)) + 1
        found = {path.name: path.read_text() for path in folder.glob("state/*")}

        def write(path, text=""):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)

        write("metadata", json.dumps({"id": "query"}))
        write(f"offsets/{number}")
        build.save_checkpoint()
        shutil.rmtree(folder / "state", ignore_errors=True)
        write(f"state/{number}", f"after {number}")
        build.log.commit([], Batch("query", number))
        write(f"commits/{number}")
        build.save_checkpoint()
        return found


def state_after(number):
    return {str(number): f"after {number}"}


def forms(url, name):
    paths = [blob.path for blob in open_store(url).list(f".newsreel/checkpoints/{name}out/")]
    return {"packs" if p.endswith(".zip") else "loose" for p in paths if not p.endswith("/lock")}


@pytest.mark.parametrize("route", [("folder", "bucket"), ("bucket", "folder")])
def test_the_latest_state_goes_there_and_back_and_no_stale_one_stays(
    route, move_to, places, build_on, name
):
    for number, place in enumerate(route * 2):
        found = run_batch(build_on(move_to(place)))
        assert found == (state_after(number - 1) if number else {})
        assert forms(places[place], name) == {"packs" if place == "bucket" else "loose"}


def test_a_copy_without_its_checkpoint_is_refused_until_that_is_copied(
    move_to, places, build_on, name
):
    run_batch(build_on(move_to("folder")))
    client, bucket = move_to("bucket"), open_store(places["bucket"])
    offsets = f".newsreel/checkpoints/{name}out/build=1/offsets/0"
    bucket.delete(offsets)
    with pytest.raises(CheckpointError, match=r"missing from .*build=1/ in s3://.* would repeat"):
        run_batch(build_on(client))
    bucket.put(offsets, [b""])
    assert run_batch(build_on(client)) == state_after(0)


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (packs, "check_path"),
        (packs, "sync_path"),
        (packs.SavedCheckpoint, "_delete_all_but"),
    ],
)
def test_unpacking_that_is_cut_short_loses_nothing(
    lake, build_on, tmp_path, monkeypatch, owner, step
):
    def crash(*_):
        raise KeyboardInterrupt

    run_batch(build_on(lake))
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, crash)
        with pytest.raises(KeyboardInterrupt):
            run_batch(build_on(lake, tmp_path))
    assert run_batch(build_on(lake, tmp_path)) == state_after(0)
    # The store's copy is now behind the named folder.
    with pytest.raises(CheckpointError, match="name the folder that has it"):
        run_batch(build_on(lake))


def test_a_checkpoint_that_is_ahead_of_a_restored_table_is_refused(client, build_on, name):
    for _ in range(2):
        run_batch(build_on(client))
    CommitLog(client, f"pipelines/{name}out").set_registers({BATCH: "0"})
    with pytest.raises(CheckpointError, match="newer than the table, so going on would skip rows"):
        run_batch(build_on(client))


def test_a_refusal_says_what_a_rebuild_would_lose(client, build_on, name, tmp_path):
    [journal] = make_table(client, name)
    first, _ = store(client, journal, lines([1]), lines([2]))
    run_batch(build_on(client))
    with pytest.raises(CheckpointError, match=r"Put back .* to compute it again\.$"):
        run_batch(build_on(client, tmp_path))
    client.prune(journal, end=first.end)
    with pytest.raises(CheckpointError, match=f"loses rows, because part of '{name}' has been"):
        run_batch(build_on(client, tmp_path))


@pytest.mark.long
@pytest.mark.timeout(600)
def test_an_aggregate_counts_each_row_once_through_moves(run, move_to, name, monkeypatch):
    tables = '"@out": {sql: SELECT sum(id) id FROM @}'
    amounts = [1, 10, 100, 1000]
    for amount, place in zip(amounts, itertools.cycle(["folder", "bucket"])):
        client = move_to(place)
        monkeypatch.setenv("NEWSREEL_BROKER", client.url)
        [journal] = make_table(client, name)
        client.append(journal, lines([amount]))
        assert run(tables) == ["@out 1 1"]
    assert ids(read_table(client, f"{name}out")) == [1111]
    assert ids(Stream(client, f"{name}out").drain()) == [1, 11, 111, 1111]
