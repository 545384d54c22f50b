"""Transactions under seeded faults of brokers and publishers, and proof that checks can fail."""

import collections
import functools
import os

import pytest
from msgspec.structs import replace

from newsreel.broker.coordination import committer
from newsreel.broker.coordination.committer import Committer
from newsreel.broker.coordination.term import Term
from newsreel.broker.coordination.transactions import Transactions
from newsreel.client import acks as appending
from newsreel.messages.publish import acks
from newsreel.model.errors import InsufficientBrokersError
from newsreel.model.spec import JournalSpec
from newsreel.model.transactions import Committed, Idempotency
from tests.harness.simulation.transactions import RowWorld, simulate_transactions
from tests.harness.simulation.world import run_script

SEEDS = int(os.environ.get("TRANSACTION_SEEDS", "25"))
MOST_SEEDS = 1000
PATHS = ("committed", "commit in doubt", "key taken", "repeat recognised")


def publishers_send_their_own_acks(monkeypatch):
    async def decide(client, frames, partitionings, uuid, idempotency):
        return Committed(await appending.append_acks(client, frames, partitionings))

    monkeypatch.setattr(acks, "decide", decide)


def successors_finish_nothing(monkeypatch):
    real = Committer.__init__

    def begin(self, term):
        term.machine.unfinished.clear()
        real(self, term)

    monkeypatch.setattr(Committer, "__init__", begin)


def acks_before_the_decision_is_logged(monkeypatch):
    real = Term.commit

    async def commit(term):
        if not term._is_replayed:
            await real(term)

    monkeypatch.setattr(Term, "commit", commit)


def repeats_land(monkeypatch):
    monkeypatch.setattr(committer, "append_ack", lambda *args: appending.append_ack(*args[:4]))


def forgotten_acks_are_not_looked_for(monkeypatch):
    async def find(*_):
        return None

    monkeypatch.setattr(appending, "_find", find)


def keys_are_not_logged(monkeypatch):
    real = Term.record

    def record(term, entry):
        if key := getattr(entry, "key", None):
            Transactions._remember(term.machine, key)
            entry = replace(entry, key=None)
        return real(term, entry)

    monkeypatch.setattr(Term, "record", record)


TORN = {"torn transaction", "commit lost"}
MUTANTS = {
    publishers_send_their_own_acks: {"torn transaction"},
    successors_finish_nothing: {"torn transaction"},
    acks_before_the_decision_is_logged: {"torn transaction", "key used twice"},
    repeats_land: TORN,
    forgotten_acks_are_not_looked_for: TORN,
    keys_are_not_logged: {"key used twice"},
}


def test_no_transaction_stays_torn():
    counts = collections.Counter()
    for seed in range(SEEDS):
        outcome = simulate_transactions(seed)
        if outcome.check:
            replay = f"Replay it with simulate_transactions({seed})."
            pytest.fail(f"{outcome.report()}\n{replay}", pytrace=False)
        counts.update(outcome.counts)
    assert [path for path in PATHS if not counts[f"path: {path}"]] == []


@pytest.mark.long
@pytest.mark.parametrize("mutate", MUTANTS, ids=lambda mutate: mutate.__name__)
def test_a_broken_commit_is_caught(mutate, monkeypatch):
    mutate(monkeypatch)
    outcomes = map(simulate_transactions, range(MOST_SEEDS))
    caught = next((one for one in outcomes if one.check in MUTANTS[mutate]), None)
    assert caught is not None
    monkeypatch.undo()
    assert simulate_transactions(caught.seed).check is None


def test_journals_that_accept_one_copy_commit_together_on_the_last_broker():
    async def script(world):
        await world.start_brokers()
        user, frames = world.journal.operator, {"left": b"ack\n", "right": b"ack\n"}
        specs = [JournalSpec(name, replication=1) for name in frames]
        await world.ask(user, lambda: user.client.apply(*specs))
        decide = functools.partial(acks.decide, user.client, frames, {}, None)
        assert (await world.ask(user, decide)).ends == {"left": 4, "right": 4}
        for machine in world.machines[1:]:
            machine.stays_down = True
            machine.stop()
        await world.wait_for("two to leave", lambda: len(world.members()) == 1)
        assert (await world.ask(user, decide)).ends == {"left": 8, "right": 8}
        with pytest.raises(InsufficientBrokersError, match="idempotency keys"):
            await world.ask(user, functools.partial(decide, Idempotency("key")))

    run_script(script, 0, brokers=3, kind=RowWorld)


def test_a_seed_replays_exactly():
    assert simulate_transactions(3).trace == simulate_transactions(3).trace
