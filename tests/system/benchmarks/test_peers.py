"""The comparison's arithmetic and checks, and that the docs show what it measured."""

import subprocess
import sys
from subprocess import PIPE

import pytest

from benchmarks import publish
from benchmarks.peers import tables
from benchmarks.peers.arena import Arena
from benchmarks.peers.meter import Meter, Sample
from benchmarks.peers.results import Results
from benchmarks.peers.rounds import run_rounds
from benchmarks.peers.works import appends, bulk


def results_of(work, **measures):
    runs = {
        measure: {label: list(map(Sample, values)) for label, values in found.items()}
        for measure, found in measures.items()
    }
    return Results({}, {1: {work: runs}})


def test_a_rate_is_judged_by_medians_against_the_slower_bound_and_the_faster_client():
    found = {"newsreel": [1, 70, 900], "floor": [400], "hashing": [100], "Gazette": [9]}
    found["Gazette, gRPC"] = [71]
    assert tables.summary(results_of("bulk", append=found)).splitlines()[2:] == [
        "| Bulk appends | the floor or hashing | at least 0.7 | 0.70 |  |",
        "| Bulk appends | Gazette | at least 1 | **0.99, missed** |  |",
    ]


def test_a_latency_is_better_when_lower_and_an_absent_peer_has_no_row():
    results = results_of("latency", median={"newsreel": [90], "NATS": [100]}, p99={})
    [row] = results.rows()
    assert (row.verdicts[1].ratio, row.verdicts[1].met) == (0.9, True)
    [row] = results_of("latency", median={"newsreel": [90], "Kafka": [100]}).rows()
    assert not row.verdicts[1].met


def test_syncs_are_judged_against_one_journal_and_against_one_sync():
    one, many = "newsreel, one journal", "newsreel, 1,000 journals"
    results = results_of("durability", syncs={one: [400], many: [500]}, awaited={one: [1]})
    assert [(row.verdicts[1].ratio, row.verdicts[1].met) for row in results.rows()] == [
        (1.25, False),
        (1, True),
    ]
    [row] = results_of("durability", awaited={one: [1.002]}).rows()
    assert not row.verdicts[1].met


@pytest.mark.parametrize("held", [[b"a\n"], [b"a\nb\nb\n"], [b"a\nc\n"], [b"a\nb\n", b"c"]])
async def test_a_log_that_lost_or_gained_a_line_fails_its_trial(held):
    class Log:
        async def contents(self):
            for piece in held:
                yield piece

    with pytest.raises(AssertionError, match="does not hold exactly"):
        await appends._check(Log(), [b"a\n", b"b\n"])


def test_a_small_run_measures_newsreel_and_the_floor(tmp_path):
    chosen = [one for one in bulk.WORK.contenders if one.system in ("newsreel", "floor")]
    with Arena(tmp_path, replicas=1, scale=0.02) as arena:
        runs = run_rounds(arena, chosen, rounds=2, warm_ups=0)
    assert {measure: set(found) for measure, found in runs.items()} == {
        "append": {"newsreel", "floor"},
        "tail": {"newsreel", "floor"},
    }
    for sample in runs["append"]["newsreel"]:
        assert sample.value > 0
        assert sample.server_peak_bytes > 10 << 20


def test_a_server_that_the_client_started_is_not_counted_twice():
    hog = "import sys; kept = b'x' * (200 << 20); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", hog], stdin=PIPE, stdout=PIPE) as server:
        server.stdout.readline()
        with Meter([]) as as_child, Meter([server.pid]) as as_server:
            pass
    together, apart = as_child.rate(1), as_server.rate(1)
    assert apart.server_peak_bytes > 200 << 20
    assert together.client_peak_bytes - apart.client_peak_bytes > 150 << 20


def test_the_docs_show_the_published_results():
    for (file, name), content in publish.blocks(Results.load(publish.PUBLISHED)).items():
        page = (publish.ROOT / file).read_text()
        assert page == publish.with_block(page, name, content), f"run `make bench-docs`: {file}"
