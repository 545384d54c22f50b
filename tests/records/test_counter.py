"""The counter against a plain reading, however the bytes are cut."""

import itertools
import random

import msgspec
import pytest

from newsreel.formats import uuids
from newsreel.formats.framing import content_type_of, framing_class
from newsreel.records.counter import Counter, Recount, Tally
from tests.records.histories import committed_after_each, random_frames
from tests.records.test_sequencer import NOW, naive

FRAMINGS = {
    name: framing_class(content_type_of(name))({"id": "bigint", "text": "string"})
    for name in ("jsonl", "csv", "protobuf", "avro")
}


def count(framing, data, cuts):
    """The tally at each cut. The counter is made anew from each, as from an index."""
    tally = Tally()
    for cut in cuts:
        counter = Counter(
            framing, msgspec.msgpack.decode(msgspec.msgpack.encode(tally), type=Tally)
        )
        for replay in counter.add(data[tally.end : cut]):
            recount = Recount(framing, replay)
            recount.add(data[replay.begin : replay.end])
            counter.add_records(recount.count)
        yield (tally := counter.tally())


@pytest.mark.parametrize("name", FRAMINGS)
@pytest.mark.parametrize(("seeds", "pad"), [(40, 20), (2, 200_000)])
def test_it_counts_what_a_reader_would_be_given(name, seeds, pad):
    framing = FRAMINGS[name]
    for seed in range(seeds):
        chance = random.Random(seed)
        frames = random_frames(framing, chance, 60, pad)
        data, totals = b"".join(frames), committed_after_each(framing, frames)
        ends = list(itertools.accumulate(map(len, frames), initial=0))
        cuts = sorted({*chance.sample(range(len(data)), chance.choice((0, 3, 80))), len(data)})
        for tally in count(framing, data, cuts):
            whole = max(place for place, end in enumerate(ends) if end <= tally.end)
            assert (tally.offset, tally.number) == (ends[whole], totals[whole]), seed


def test_long_runs_of_a_transaction_count_as_their_rows_do():
    framing = FRAMINGS["jsonl"]
    for seed in range(20):
        chance, frames, clocks = random.Random(seed), [], {1: NOW, 2: NOW | 0xFFFFFF000}
        for _ in range(8):
            producer = chance.choice((1, 2))
            clocks[producer] -= chance.choice((0, 0, 5, 50)) * uuids.TICK
            for _ in range(chance.choice((3, 40, 70))):
                clocks[producer] += chance.choice([uuids.TICK] * 99 + [0, 1])
                frames.append(framing.encode({}, uuids.build(producer, clocks[producer], 1)))
            if chance.random() < 0.5:
                clock = clocks[producer] - chance.choice((0, 0, 20 * uuids.TICK))
                frames.append(framing.acknowledgement(uuids.build(producer, clock, 2)))
        data = b"".join(frames)
        *_, tally = count(framing, data, [chance.randrange(len(data)), len(data)])
        assert tally.number == len(naive([uuids.parse(framing.uuid_of(one)) for one in frames]))


def test_bytes_with_no_end_of_line_are_not_held():
    data = bytes(3 << 20) + b"\n{}\n"
    tallies = list(count(FRAMINGS["jsonl"], data, [1 << 20, 2 << 20, len(data)]))
    assert [(len(one.rest), one.offset, one.number) for one in tallies] == [
        (1, 0, 0),
        (1, 0, 0),
        (0, len(data), 2),
    ]


def test_which_producers_are_forgotten_does_not_depend_on_the_cuts():
    framing, hour = FRAMINGS["jsonl"], 3600 * uuids.CLOCKS_PER_SECOND
    rows = [framing.encode({}, uuids.build(n, NOW + n * hour, 0)) for n in range(1, 1500)]
    data = b"".join(rows + rows[::-7])
    [whole] = count(framing, data, [len(data)])
    *_, in_pieces = count(framing, data, [*range(0, len(data), 5000), len(data)])
    assert whole == in_pieces
    assert len(rows) < whole.number < len(rows) + len(rows[::-7])
