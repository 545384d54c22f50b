"""The parallel reader delivers what the sequential one does."""

import random

import numpy as np
import pytest

from newsreel.formats.arrow.codec import Rows
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN, OUTSIDE_TXN
from newsreel.records.sequencer import Sequencer, Stamps
from newsreel.spark.source import summaries
from newsreel.spark.source.sequencing import NO_CLOCKS, RunSequencer, delivered_mask, find_runs
from tests.spark.support import Stream, ids, make_table, read_table, stamped
from tests.support.journals import append_unchecked

FLAGS = [CONTINUE_TXN] * 8 + [ACK_TXN] * 3 + [OUTSIDE_TXN, 7]


def history(rng, length):
    """(producer, clock, flags), with duplicates, rollbacks, mixed flags and zero clocks."""
    clocks = dict.fromkeys(range(1, rng.randint(2, 5)), 2**63 + 500)
    messages = []
    for _ in range(length):
        producer = rng.choice(list(clocks))
        clocks[producer] += rng.choice([1, 1, 1, 1, 2, 0, -1, -4])
        stamp = (producer, clocks[producer], rng.choice(FLAGS))
        messages.append((0, 0, OUTSIDE_TXN) if rng.random() < 0.05 else stamp)
    return messages


def sequential(messages):
    """The places of the messages that commit."""
    if not messages:
        return set()
    places = range(len(messages))
    stamps = Stamps(*zip(*messages, strict=True), places, [1] * len(messages))
    return {place for part in Sequencer().feed(stamps, places) for place in part}


def blocks(rng, messages, begin, end):
    while begin < end:
        stop = min(end, begin + rng.randint(1, 12))
        producers, clocks, flags = np.array(messages[begin:stop], np.uint64).T
        yield Rows(None, np.arange(begin, stop), producers, clocks, flags, stop, {})
        begin = stop


def delivered(rows, sequencer, unstamped):
    clocks = [sequencer.delivered.get(run.offset, NO_CLOCKS) for run in find_runs(rows)[0]]
    mask = delivered_mask(rows, clocks, unstamped) & (rows.flags != ACK_TXN)
    return rows.offsets[mask].tolist()


def test_each_batch_delivers_exactly_what_commits_in_it():
    resumed = 0
    for seed in range(400):
        rng = random.Random(seed)
        messages = history(rng, 50)
        producers, begin = {}, 0
        for end in [*sorted(rng.sample(range(1, 50), rng.randint(0, 5))), 50]:
            sequencer = RunSequencer(producers)
            new = list(blocks(rng, messages, begin, end))
            sequencer.add(run for rows in new for run in find_runs(rows)[0])
            first = begin if sequencer.resumed_from is None else sequencer.resumed_from
            old = list(blocks(rng, messages, first, begin))
            sequencer.add_earlier(run for rows in old for run in find_runs(rows)[0])
            found = [place for rows in old for place in delivered(rows, sequencer, False)]
            resumed += len(found)
            found += [place for rows in new for place in delivered(rows, sequencer, True)]

            assert found == sorted(sequential(messages[:end]) - sequential(messages[:begin])), seed
            producers, begin = sequencer.producers, end
    assert resumed > 400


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

    expected = sorted(sequential(messages))
    assert ids(streamed + stream.drain()) == expected
    assert ids(read_table(client, name, taskBytes="1000")) == expected
