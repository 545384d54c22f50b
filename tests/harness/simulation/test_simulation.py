"""Whole clusters under seeded faults, and proof that the checks can fail."""

import collections
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.harness.simulation import faults, mutants
from tests.harness.simulation.world import simulate

SEEDS = 150
# Where mutants are looked for. Each search ends at its first catch, which comes far sooner.
MOST_SEEDS = 3000

FAULTS = """byte flipped, clean stop, compare-and-set lands late, compare-and-set unanswered, crash,
crash inside a step, disk full, disk lost, file truncated, journal moved, link broken,
message lost, message repeated, messages late, partition, pause, power cut with sync,
power cut without sync, stale view, store down, upload lands late, syncs fail, log damaged,
one-way partition, one broker left, power cut everywhere"""
PATHS = """append acknowledged, append out of order or forgotten, append refused,
append's outcome unknown, condition failed, empty hand-over, epoch closed, epoch reopened,
gap reported, loss beyond the promise, non-empty hand-over, part of a large append,
repeat recognised, reset-head, roll, salvage, seek, spool distrusted, spool trusted,
tail copied to the store, takeover, takeover lost a race, upload, table grew, table cut,
outdated append refused, reader told of a change"""

LOSS = {"two contents", "committed bytes lost", "stale head"}
REPEAT = {"duplicate", "refused append landed"}
MUTANTS = {
    mutants.no_fence: LOSS,
    mutants.no_hand_over: LOSS | {"tail not held"},
    mutants.tail_not_copied: {"tail not held"},
    mutants.one_copy_will_do: {"one copy"},
    mutants.sick_brokers_keep_their_journals: {"stalled"},
    mutants.recorded_before_all_hold_the_tail: {"tail not held"},
    mutants.no_upload_rule: {"files overlap"},
    mutants.no_deduplication: REPEAT,
    mutants.writers_not_handed_over: REPEAT,
    mutants.registers_not_handed_over: {"wrong registers", "condition ignored"},
    mutants.time_not_handed_over: {"time goes back", "two times"},
    mutants.tail_without_its_times: {"time goes back", "two times"},
    mutants.counted_past_unstored_bytes: {"wrong number", "wrong seek"},
    mutants.rebooted_spool_trusted: LOSS,
    mutants.damaged_spool_trusted: LOSS,
    mutants.no_sync: LOSS | {"needless reset"},
    mutants.checkpoint_without_sync: LOSS | {"needless reset"},
    mutants.no_replay_after_a_failed_sync: LOSS | {"needless reset"},
    mutants.spool_deleted_unstored: {"spool deleted early"},
}
TABLE_MUTANTS = {
    mutants.stamps_ignored: {"outdated append past a cut"},
    mutants.cut_without_waiting: {"outdated append past a cut"},
    mutants.readers_not_told: {"read of a later version"},
    mutants.file_before_note: {"file before note"},
}
MUTANTS |= TABLE_MUTANTS
# Any mix of faults catches these too, but takes some hundred seeds to.
FOCUS = {
    mutants.no_upload_rule: [faults.fade_out_as_a_file_ends],
    mutants.rebooted_spool_trusted: [faults.power_cut],
    mutants.damaged_spool_trusted: [faults.damage_spool],
    mutants.no_sync: [faults.power_cut],
    mutants.checkpoint_without_sync: [faults.power_cut],
    mutants.no_replay_after_a_failed_sync: [faults.fail_syncs],
    mutants.spool_deleted_unstored: [faults.give_up_too_soon],
}


def test_promises_hold_under_every_fault_and_on_every_path():
    counts = collections.Counter()
    for seed in range(SEEDS):
        outcome = simulate(seed)
        if outcome.check:
            pytest.fail(outcome.report(), pytrace=False)
        counts.update(outcome.counts)
    expected = [f"fault: {name.strip()}" for name in FAULTS.split(",")]
    expected += [f"path: {name.strip()}" for name in PATHS.split(",")]
    assert [name for name in expected if not counts[name]] == []


def test_a_takeover_that_was_overtaken_never_calls_for_a_reset():
    for seed in range(50):
        outcome = simulate(seed, [faults.overtake])
        assert outcome.check is None, outcome.report()


@pytest.mark.parametrize("mutate", MUTANTS, ids=lambda mutate: mutate.__name__)
def test_a_broken_protocol_is_caught(mutate, monkeypatch):
    mutate(monkeypatch)
    kinds = FOCUS.get(mutate, list(faults.FAULTS))
    run = functools.partial(simulate, faults=kinds, table_chance=mutate in TABLE_MUTANTS)
    outcomes = (run(seed) for seed in range(MOST_SEEDS))
    caught = next((one for one in outcomes if one.check in MUTANTS[mutate]), None)
    assert caught is not None
    assert f"Seed {caught.seed} FAILED" in caught.report()
    monkeypatch.undo()
    assert run(caught.seed).check is None


def test_a_seed_replays_exactly_whatever_ran_before_it():
    first = [simulate(seed).trace for seed in range(15)]
    assert [simulate(seed).trace for seed in reversed(range(15))] == first[::-1]


def test_the_product_takes_time_and_chance_from_the_simulator_alone():
    real, callers = (time.monotonic, time.time, os.urandom), set()

    def watch(frame, event, function):
        if event == "c_call" and function in real:
            # Chance is drawn through the standard library.
            while frame.f_globals["__name__"] in ("random", "secrets"):
                frame = frame.f_back
            callers.add(frame.f_globals["__name__"])

    sys.setprofile(watch)
    try:
        for seed in range(5):
            simulate(seed)
    finally:
        sys.setprofile(None)
    assert [name for name in callers if name.startswith("newsreel")] == []


def test_the_command_replays_a_seed_in_another_process():
    printed = subprocess.run(
        [sys.executable, "-m", "tests.harness.simulation", "--first", "7", "--seeds", "1"],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "PYTHONHASHSEED": "random"},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert printed.startswith(simulate(7).report())
