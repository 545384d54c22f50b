"""The parallel reader delivers what the sequential one does."""

import itertools
import random

import numpy as np
import pytest

from newsreel.formats.arrow.codec import Rows
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN, OUTSIDE_TXN
from newsreel.records import sequencer
from newsreel.records.marks import Mark
from newsreel.spark.source import offsets, summaries
from newsreel.spark.source.journal_plan import JournalPlanner
from newsreel.spark.source.numbering import commit_ends, numbers_of
from newsreel.spark.source.offsets import JournalOffset
from newsreel.spark.source.sequencing import delivered_mask, find_runs
from tests.spark.support import Stream, ids, make_table, read_table, stamped
from tests.support.journals import append_unchecked

FLAGS = [CONTINUE_TXN] * 8 + [ACK_TXN] * 3 + [OUTSIDE_TXN, 7]


def history(rng, length, producers=5):
    """(producer, clock, flags), with duplicates, rollbacks, mixed flags and zero clocks."""
    clocks = dict.fromkeys(range(1, rng.randint(2, producers)), 2**63 + 500)
    messages = []
    for _ in range(length):
        producer = rng.choice(list(clocks))
        clocks[producer] += rng.choice([1, 1, 1, 1, 2, 0, -1, -4, 9])
        stamp = (producer, clocks[producer], rng.choice(FLAGS))
        messages.append((0, 0, OUTSIDE_TXN) if rng.random() < 0.05 else stamp)
    return messages


def sequential(messages):
    """The place of each message that commits, in order, with that of the one that commits it."""
    rule, order = sequencer.Sequencer(), []
    for at, message in enumerate(messages):
        committed = rule.feed(sequencer.Stamps(*zip((*message, at, 1))), [at])
        order += [(place, at) for part in committed for place in part]
    return order, rule.states()


class History:
    """Stands in for a journal's files and index, with a byte for each message."""

    framing = JsonFraming()

    def __init__(self, rng, messages):
        self.messages, self.refined = messages, set()
        self._edges = {0, len(messages), *rng.sample(range(len(messages)), len(messages) // 8)}

    def rows(self, begin, end):
        producers, clocks, flags = np.array(self.messages[begin:end], np.uint64).T
        offsets = np.arange(begin, end)
        return Rows(None, offsets, producers, clocks, flags, end, {}, offsets + 1)

    def _block(self, begin, end, singly):
        return summaries._block(begin, self.rows(begin, end), memoryview(b""), singly)

    def blocks(self, span):
        inside = (edge for edge in self._edges if span.begin < edge < span.end)
        edges = sorted({span.begin, span.end, *inside})
        return [self._block(*pair, False) for pair in itertools.pairwise(edges)]

    def refine(self, _, blocks):
        self.refined.update((block.begin, block.end) for block in blocks)

    def finest(self, _, block):
        is_refined = (block.begin, block.end) in self.refined
        return [self._block(block.begin, block.end, True) if is_refined else block]

    def mark(self, _, offset):
        order, states = sequential(self.messages[:offset])
        return Mark(offset, len(order), len(order), 0, 0, states)

    def covering(self, _):
        return []

    def read(self, steps):
        """Each row's place, its number, and the place of the message that commits it."""
        for step in steps:
            rows = self.rows(step.begin, step.end)
            places = find_runs(rows, step.singly)[1]
            mask = delivered_mask(rows, places, step.delivered, step.unstamped)
            numbers = step.numbers and numbers_of(rows, places, mask, step.numbers)
            commits = commit_ends(rows, places, step.ack_ends) - 1
            for row in rows.kept(mask):
                yield rows.offsets[row], step.numbers and numbers[row], commits[row]


@pytest.mark.parametrize("forgetful", [False, True])
def test_each_batch_delivers_and_numbers_exactly_what_commits_in_it(forgetful, monkeypatch):
    if forgetful:
        limits = {"FEW_PRODUCERS": 2, "_FORGET_EVERY": 2, "IDLE_HORIZON": 6, "OPEN_HORIZON": 9}
        for limit, value in limits.items():
            monkeypatch.setattr(sequencer, limit, value)
    resumed = refined = 0
    for seed in range(160):
        rng = random.Random(seed)
        monkeypatch.setattr(offsets, "MAX_IDLE_PRODUCERS", rng.choice([1, 500]))
        monkeypatch.setattr(offsets, "MAX_OPEN_PRODUCERS", rng.choice([1, 500, 500]))
        messages = history(rng, 70, 14 if forgetful else 5)
        order, index = sequential(messages)[0], History(rng, messages)
        is_numbered, position = seed % 2, JournalOffset(0)
        columns = ["_time", "_number"] if is_numbered else ["_time"]
        for end in [*sorted(rng.sample(range(1, 70), rng.randint(0, 5))), 70]:
            plan = JournalPlanner(index, "j", position, False, columns).plan(end)
            found = list(index.read(plan.steps))
            assert found == sorted(
                (place, number if is_numbered else None, commit)
                for number, (place, commit) in enumerate(order)
                if position.offset <= commit < end
            ), seed
            resumed += sum(place < position.offset for place, _, _ in found)
            position = plan.end
        refined += bool(index.refined)
    assert resumed > 100
    assert refined > 25


def test_many_producers_and_rollbacks_need_no_second_scan():
    messages = []
    for producer in range(1, 1500):
        clock = producer * sequencer.IDLE_HORIZON
        ack = clock + 3 if producer % 5 else clock
        messages += [(producer, clock + 1, CONTINUE_TXN), (producer, clock + 2, CONTINUE_TXN)]
        messages += [(producer, ack, ACK_TXN), (9999, clock, OUTSIDE_TXN)]
    index = History(random.Random(0), messages)
    plan = JournalPlanner(index, "j", JournalOffset(0), False, ["_time", "_number"]).plan(5996)
    assert [number for _, number, _ in index.read(plan.steps)] == list(range(1499 + 2400))
    assert not index.refined


@pytest.mark.parametrize("seed", range(5))
def test_the_same_holds_through_a_broker_with_restarts(client, name, seed, monkeypatch):
    monkeypatch.setattr(summaries, "BLOCK_BYTES", 256)
    rng = random.Random(seed)
    messages = history(rng, 200)
    [journal] = make_table(client, name)
    stream, streamed = Stream(client, name, maxBytesPerTrigger="400", taskBytes="300"), []
    for first in range(0, 200, 10):
        part = enumerate(messages[first : first + 10], first)
        append_unchecked(
            client, journal, b"".join(stamped(*message, place) for place, message in part)
        )
        if rng.random() < 0.5:
            client.flush(journal)
        batch = stream.next_batch()
        streamed += batch
        if rng.random() < 0.3:
            stream.restart()
            assert stream.last_batch() == batch

    expected = sorted(place for place, _ in sequential(messages)[0])
    assert ids(streamed + stream.drain()) == expected
    assert ids(read_table(client, name, taskBytes="1000")) == expected
