"""A table's status while its pipeline follows: in the log, the listings, metrics and console."""

import contextlib
import json
import re
import subprocess
import sys
import time

import psutil
import pytest
from msgspec.structs import replace

from newsreel.client.blocking import inner
from newsreel.model.registers import RESET
from newsreel.spark.pipeline.running.heartbeat import heartbeat
from newsreel.spark.pipeline.running.status_log import TableLines
from newsreel.spark.sink.commit_log import CommitLog
from newsreel.tables import pipeline_status
from newsreel.tables.pipeline_status import HEARTBEAT, PipelineStatus, Totals
from newsreel.testing import wait_until
from tests.spark.pipeline.test_time import EVENT, publish
from tests.spark.support import make_table
from tests.support.journals import append_unchecked
from tests.support.site import Metrics, get, newsreel_command

PIPELINE = """
tables:
  @out:
    sql: SELECT * FROM @
    watermark: {t: 5m}
    deduplicate: id
    expect: {odd: {check: id % 2 = 1, otherwise: warn}}
    dead_letters: @dead
"""
WATERMARK, WATERMARK_TEXT = 1704068700, "2024-01-01T00:25:00Z"


@pytest.fixture
def follow(client, name, tmp_path):
    """Starts `run --follow`, whose log goes to a file."""
    (tmp_path / "p.yaml").write_text(PIPELINE.replace("@", name))
    flags = ["--follow", "--broker", client.url, "--conf", "spark.sql.shuffle.partitions=1"]
    make_table(client, name, EVENT)
    publish(client, name, (1, 1), (2, 30))
    command = [sys.executable, "-m", "newsreel", "run", "p.yaml", *flags]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=tmp_path, stderr=log)

    def kill():
        if process.poll() is None:
            for each in (process, *psutil.Process(process.pid).children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()

    def logged(text):
        def found():
            whole = (tmp_path / "log").read_text()
            assert process.poll() is None, whole
            return next((line for line in whole.splitlines() if text in line), None)

        return wait_until(found, timeout=300)

    yield logged, kill
    kill()


@pytest.mark.long
def test_all_views_show_a_run_that_follows_and_then_is_killed(follow, client, name, monkeypatch):
    def cli(*words):
        return newsreel_command("tables", *words, "--broker", client.url, text=True).stdout

    def status():
        return inner(client).call(pipeline_status.pipeline_status, out)

    (logged, kill), out, journal = follow, f"{name}out", f"{name}/part=000"
    logged(f"Following until Ctrl-C: {out}")
    assert logged(f"watermark {WATERMARK_TEXT}").endswith("lag 0 records")
    late, good = b'{"id":3,"t":"2024-01-01T00:02:00Z"}\n', b'{"id":5,"t":"2024-01-01T00:29:00Z"}\n'
    future = b'{"id":7,"t":"2999-01-01T00:00:00Z"}\n'
    append_unchecked(client, journal, late + future + b"unreadable\n" + good)
    assert logged("bad 1").partition(" ")[2] == (
        f"{out}: batches 3 (+1), rows in 6 (+4), rows out 3 (+1), late 1 (+1), future 1 (+1), "
        f"bad 1 (+1), broke odd 1, watermark {WATERMARK_TEXT}, lag 0 records; "
        f"set aside in {name}dead"
    )

    totals = {"batches": 3, "rows_in": 6, "rows_out": 3, "late": 1, "future": 1, "bad": 1}
    expected = {"state": "running", "watermark": WATERMARK, "lag_bytes": 0}
    expected["totals"] = totals | {"broken": {"odd": 1}}
    listed = map(json.loads, cli("list", "-o", "json").splitlines())
    [record] = [each["pipeline"] for each in listed if each["name"] == out]
    assert expected.items() <= record.items()
    _, row, broken = (line for line in cli("list").splitlines() if line.startswith(f"{out} "))
    assert re.fullmatch(
        rf"{out} +running +3 +\d+ \w+ ago +{WATERMARK_TEXT} +0 records +1 +1 +1", row
    )
    assert broken.split() == [out, "odd", "1"]
    assert "Left out:  1 late, 1 future, 1 bad\n" in cli("show", out)
    assert record in json.loads(get(f"{client.url}/~console/api/lag")[1])["pipelines"]

    def measured():
        metrics = Metrics(get(f"{client.url}/debug/metrics")[1])
        samples = (each for each in metrics.samples if each.labels.get("table") == out)
        return {each.name.removeprefix("newsreel_pipeline_"): each.value for each in samples}

    assert wait_until(measured) == {
        "running": 1,
        "failed": 0,
        "silent": 0,
        "lag_bytes": 0,
        "lag_records": 0,
        "lag_seconds": 0,
        "batches_total": 3,
        "rows_in_total": 6,
        "rows_out_total": 3,
        "broken_rows_total": 1,
        "late_rows_total": 1,
        "future_rows_total": 1,
        "bad_rows_total": 1,
        "watermark_timestamp_seconds": WATERMARK,
        "commit_timestamp_seconds": pytest.approx(record["committed_at"], abs=0.01),
    }

    kill()
    client.append(journal, good)
    monkeypatch.setattr(pipeline_status, "SILENT_SECONDS", 1)
    wait_until(lambda: status().state == "silent")
    assert (status().lag_bytes, status().totals.batches) == (len(good), 3)


def test_a_heartbeat_ends_with_its_run_and_leaves_the_mark_of_a_reset(client, name):
    log, reset = CommitLog(client, f"pipelines/{name}"), CommitLog(client, f"pipelines/{name}2")
    reset.store()
    client.append(reset.journal, b"", set_registers={RESET: "0"})
    with heartbeat(client, [reset.journal, log.journal]):
        log.set_registers({})  # It may be made after the run began.
        end = client.head(log.journal).offset
        assert float(wait_until(lambda: log.registers().get(HEARTBEAT))) < time.time() + 1
    assert HEARTBEAT not in log.registers()
    assert client.head(log.journal).offset == end
    assert reset.registers() == {RESET: "0"}


def seconds_with_lines(totals_at, seconds, lag=0):
    lines, status = (
        TableLines("dead", Totals(), 0),
        PipelineStatus("t", [], lag, None, None, "running", None, Totals()),
    )
    return [
        now for now in range(seconds) if lines.line(replace(status, totals=totals_at(now)), now)
    ]


def test_the_log_has_a_bounded_rate_and_tells_of_rows_set_aside_at_once():
    assert seconds_with_lines(lambda now: Totals(now), 30) == [1, 11, 21]
    assert seconds_with_lines(lambda now: Totals(min(now, 2)), 200) == [1, 11]
    for field in ("late", "future", "bad"):
        once = seconds_with_lines(lambda now, f=field: Totals(now, **{f: int(now >= 3)}), 20)
        assert once == [1, 3, 13]
    assert seconds_with_lines(lambda now: Totals(now, broken={"a": now}), 30) == [1, 11, 21]
    assert seconds_with_lines(lambda _: Totals(), 130, lag=5) == [60, 120]
