"""Groups under seeded faults of brokers and members, and proof that the checks can fail."""

import collections
import os

import pytest

from newsreel.broker.coordination.term import Term
from newsreel.broker.groups.core import Core
from newsreel.messages.groups.holdings import Holdings
from tests.harness.simulation.groups import simulate_group

SEEDS = int(os.environ.get("GROUP_SEEDS", "40"))
MOST_SEEDS = 1000
PATHS = (
    "partition moved",
    "record repeated",
    "member left",
    "commit refused",
    "group rewound",
    "deletion refused",
    "partition lost with a message in hand",
)


def taken_from_its_owner(monkeypatch):
    """A partition goes to the member that should have it, without waiting for the last."""
    real = Core._standing

    def standing(core, group, beat):
        share = core._plan(group).shares.get(beat.member, ())
        others = [one for one in share if group.partitions[one].owner != beat.member]
        core._grant(group, others, beat.member)
        return real(core, group, beat)

    monkeypatch.setattr(Core, "_standing", standing)


def leases_not_handed_over(monkeypatch):
    real = Core.__init__
    monkeypatch.setattr(
        Core, "__init__", lambda core, groups, log, now: real(core, groups, log, -9)
    )


def commits_not_fenced(monkeypatch):
    monkeypatch.setattr(
        Core, "_holds", lambda core, group, id, name, grant: name in group.partitions
    )


def answered_before_it_is_logged(monkeypatch):
    async def confirm(term):
        term.check()

    monkeypatch.setattr(Term, "confirm", confirm)


def done_when_handed_out(monkeypatch):
    real = Holdings.hand

    def hand(holdings, holding, number):
        real(holdings, holding, number)
        holding.done = number

    monkeypatch.setattr(Holdings, "hand", hand)


def released_with_a_message_in_hand(monkeypatch):
    real = Holdings.give_up
    monkeypatch.setattr(
        Holdings, "give_up", lambda holdings, wanted, _: real(holdings, wanted, True)
    )


MUTANTS = {
    taken_from_its_owner: {"two owners"},
    leases_not_handed_over: {"two owners"},
    commits_not_fenced: {"rewind undone", "deposed member committed"},
    answered_before_it_is_logged: {"progress fell"},
    done_when_handed_out: {"record lost"},
    released_with_a_message_in_hand: {"needless repeat"},
}


def test_a_group_keeps_its_promises():
    counts = collections.Counter()
    for seed in range(SEEDS):
        outcome = simulate_group(seed)
        if outcome.check:
            pytest.fail(
                f"{outcome.report()}\nReplay it with simulate_group({seed}).", pytrace=False
            )
        counts.update(outcome.counts)
    assert [path for path in PATHS if not counts[f"path: {path}"]] == []


@pytest.mark.parametrize("mutate", MUTANTS, ids=lambda mutate: mutate.__name__)
def test_a_broken_group_is_caught(mutate, monkeypatch):
    mutate(monkeypatch)
    outcomes = map(simulate_group, range(MOST_SEEDS))
    caught = next((one for one in outcomes if one.check in MUTANTS[mutate]), None)
    assert caught is not None
    monkeypatch.undo()
    assert simulate_group(caught.seed).check is None


def test_a_seed_replays_exactly():
    assert simulate_group(3).trace == simulate_group(3).trace
