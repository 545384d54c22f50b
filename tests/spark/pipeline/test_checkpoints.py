"""Pipelines whose checkpoints are in a bucket."""

import contextlib
import io
import json
import os
import random
import urllib.error
import urllib.request
import zipfile

import pytest

from newsreel.model.errors import ConflictError, NewerFormatError, StoreError
from newsreel.spark import CheckpointError
from newsreel.spark.pipeline.running import streams
from newsreel.spark.pipeline.state import webhdfs
from newsreel.spark.pipeline.state.packs import SavedCheckpoint
from newsreel.spark.sink import commit_log
from newsreel.spark.sink.commit_log import Batch, CommitLog
from newsreel.testing import wait_until
from tests.spark.support import Stream, ids, lines, make_table, read_table


@pytest.mark.long
def test_a_driver_lost_at_any_step_resumes_from_the_bucket_alone(run, lake, name, monkeypatch):
    """Every run has a new scratch folder, which Spark reaches as a cluster's executors would."""
    tables = '"@out": {sql: "SELECT id % 2 odd, sum(id) id FROM @ GROUP BY odd", partitions: 2}'
    monkeypatch.setenv("NEWSREEL_BROKER", lake.url)
    monkeypatch.setattr(streams, "is_local", lambda _: False)
    [journal] = make_table(lake, name)
    lake.append(journal, lines([1, 2]))
    assert run(tables) == ["@out 2 2"]

    def lost(*_):
        raise StoreError("the machine is lost.")

    def send_one(client, acks, *rest, send=commit_log._send):
        send(client, dict(list(acks.items())[:1]), *rest)
        lost()

    def taken_over(log, *arguments, commit=CommitLog.commit):
        CommitLog(lake, f"pipelines/{name}out").claim()
        commit(log, *arguments)

    def commit_and_die(*arguments, commit=CommitLog.commit):
        commit(*arguments)
        lost()

    lake.append(journal, lines([10, 11]))
    for owner, step, fault in [
        (SavedCheckpoint, "save", lost),
        (CommitLog, "commit", lost),
        (CommitLog, "commit", taken_over),
        (commit_log, "_send", send_one),
        (CommitLog, "commit", commit_and_die),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, step, fault)
            refusal = run(tables, fails=True)
        assert ("taken this table over" if fault is taken_over else "machine is lost") in refusal
        if fault is commit_and_die:
            assert ids(read_table(lake, f"{name}out")) == [12, 12]
    lake.append(journal, lines([100]))
    assert run(tables) == ["@out 1 1"]  # The batch that had committed does not count again.
    assert ids(read_table(lake, f"{name}out")) == [12, 112]
    assert ids(Stream(lake, f"{name}out").drain()) == [1, 2, 12, 12, 112]


def ask(url, query, data=None, header=webhdfs.SECRET_HEADER):
    host, _, path = url.removeprefix("webhdfs://").partition("/")
    method = "GET" if data is None else "PUT"
    request = urllib.request.Request(
        f"http://{host}/webhdfs/v1/{path}?{query}", data, {header: '""'}, method=method
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.read()
    except urllib.error.HTTPError as refusal:
        refusal.close()
        return refusal.code


def test_a_shared_checkpoint_serves_only_its_own_folder_and_run(tmp_path):
    folder = tmp_path / "checkpoint"
    (tmp_path / "other").write_text("private")
    with webhdfs.shared(folder, "127.0.0.1", "127.0.0.1") as url:
        run = url.rpartition("/")[2]
        for file in ("a", "b"):
            assert ask(f"{url}/{file}", "op=CREATE&data=true", b"state of " + file.encode()) == b""
        assert ask(f"{url}/a", "op=OPEN&offset=6") == b"of a"
        assert ask(f"{url}/c", "op=OPEN") == 404
        # Only a GET follows the redirect, so this is the answer to the first step.
        assert ask(f"{url}/c", "op=OPEN", b"") == 404
        assert ask(f"{url}/a", "op=CREATE&data=true", b"again") == 403
        for target in (f"/{run}/b", f"/{run}/../c", "/c"):
            assert ask(f"{url}/a", f"op=RENAME&destination={target}", b"") == 403
        assert ask(f"{url}/..%2Fother", "op=OPEN") == 403
        assert ask(f"{url.replace(run, '0' * 16)}/a", "op=OPEN") == 403
        assert ask(f"{url}/a", "op=OPEN", header=f"X-Newsreel-Secret-{'0' * 32}") == 403
    assert contents(folder) == {"a": b"state of a", "b": b"state of b"}


def test_an_upload_is_not_seen_among_the_state_until_it_is_whole(tmp_path):
    def listed(url):
        found = json.loads(ask(url, "op=LISTSTATUS"))["FileStatuses"]["FileStatus"]
        return [each["pathSuffix"] for each in found]

    def slowly():
        yield b"first"
        wait_until(lambda: list(tmp_path.rglob(".*")))
        assert (listed(url), os.listdir(tmp_path / "state")) == (["state"], [])
        yield b" half"

    with webhdfs.shared(tmp_path, "127.0.0.1", "127.0.0.1") as url:
        assert ask(f"{url}/state/1.delta", "op=CREATE&data=true", slowly()) == b""
        assert listed(f"{url}/state") == ["1.delta"]
    assert contents(tmp_path) == {"state/1.delta": b"first half"}


def saved_checkpoint(lake, bucket, name):
    log = CommitLog(lake, name)
    return contextlib.closing(SavedCheckpoint(bucket, f"{name}/", log)), log


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_save_is_whole_or_not_at_all_and_leaves_no_litter(lake, bucket, name, monkeypatch):
    def crash(*_):
        raise KeyboardInterrupt

    chance, expected = random.Random(7), {}
    for crash_in in [None, "put", None, "set_registers", "delete", None, "delete", None] * 2:
        opened, log = saved_checkpoint(lake, bucket, name)
        with opened as saved, monkeypatch.context() as patch:
            folder = saved.folder("build=1")
            assert contents(folder) == expected
            (folder / "state").mkdir(exist_ok=True)
            for is_last in (False, True):
                for number in chance.sample(range(4), 3):
                    (folder / f"state/{number}").write_bytes(
                        chance.randbytes(chance.randrange(999))
                    )
                (folder / f"state/{number}").unlink()
                if is_last and crash_in:
                    patch.setattr(log if crash_in == "set_registers" else bucket, crash_in, crash)
                with contextlib.suppress(KeyboardInterrupt):
                    saved.save()
                if not is_last or crash_in in (None, "delete"):
                    expected = contents(folder)
        assert not folder.exists()
    assert len(list(bucket.list(f"{name}/"))) <= len(expected)

    bucket.delete(next(bucket.list(f"{name}/")).path)
    opened, _ = saved_checkpoint(lake, bucket, name)
    with opened as saved, pytest.raises(CheckpointError, match="missing or damaged"):
        saved.folder("build=1")


def test_a_run_that_was_taken_over_can_neither_save_nor_commit(lake, bucket, name):
    opened, log = saved_checkpoint(lake, bucket, name)
    with opened as earlier:
        (earlier.folder("build=1") / "offsets").write_text("0")
        earlier.save()
        with saved_checkpoint(lake, bucket, name)[0] as later:
            (earlier.folder("build=1") / "offsets").write_text("10")
            for write in (earlier.save, lambda: log.commit([], Batch("query", 0))):
                with pytest.raises(ConflictError, match="taken this table over"):
                    write()
            assert contents(later.folder("build=1")) == {"offsets": b"0"}


@pytest.mark.parametrize(
    ("manifest", "error"),
    [
        ('{"version": 2, "packs": 3}', NewerFormatError),
        ('{"version": 1, "packs": {"absent": "pack.zip"}}', CheckpointError),
        ("{", CheckpointError),
    ],
)
def test_a_pack_that_cannot_be_read_is_refused_and_kept(lake, bucket, name, manifest, error):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as pack:
        pack.writestr(".manifest", manifest)
    bucket.put(f"{name}/pack.zip", [content.getvalue()])
    opened, log = saved_checkpoint(lake, bucket, name)
    log.set_registers({"checkpoint": "pack.zip"})
    with opened as saved, pytest.raises(error, match=f"{name}/pack.zip"):
        saved.folder("build=1")
    assert [blob.path for blob in bucket.list(f"{name}/")] == [f"{name}/pack.zip"]
