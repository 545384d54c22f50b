"""The sequencer, alone and inside a cursor, against a naive reading of the rules."""

import collections
import random
import tempfile

import pytest

from newsreel.formats import uuids
from newsreel.formats.framing import content_type_of, framing_class
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.uuids import ACK_TXN as ACK
from newsreel.formats.uuids import CONTINUE_TXN as CONTINUE
from newsreel.formats.uuids import OUTSIDE_TXN as OUTSIDE
from newsreel.messages.position import JournalPosition, Position
from newsreel.messages.subscribe import rereading
from newsreel.messages.subscribe.arrow_blocks import ArrowBlocks
from newsreel.messages.subscribe.blocks import MessageBlocks
from newsreel.messages.subscribe.cursor import Cursor
from newsreel.model.errors import GapError, InvalidInputError, NewerFormatError
from newsreel.model.values import Chunk
from newsreel.records import sequencer as sequencer_module
from newsreel.records.sequencer import LEAST_SKIP_BYTES, Replay, Sequencer, Stamps

FRAMING = JsonFraming({"id": "bigint"})
NOW = uuids.clock_at(1_700_000_000 * 10**9)
DAY = 86400 * uuids.CLOCKS_PER_SECOND


def deliver(blocks, owed):
    return blocks.deliver(owed.first(len(owed.items)))


def naive(messages):
    """The indices that are delivered, with everything kept in memory for ever."""
    delivered, state = [], {}
    for index, (producer, clock, flag) in enumerate(messages):
        if clock == 0:
            delivered.append(index)
            continue
        acked, high, span = state.get(producer, (clock - 1, clock - 1, []))
        if flag == CONTINUE:
            if clock > high:
                high, span = clock, [*span, (clock, index)]
        elif flag == ACK:
            if clock > acked:
                delivered += [held for at, held in span if at <= clock]
            acked, high, span = clock, clock, []
        elif clock > acked:
            delivered.append(index)
            acked, high, span = clock, clock, []
        state[producer] = (acked, high, span)
    return delivered


def feed(sequencer, messages):
    indices = range(len(messages))
    stamps = Stamps(*zip(*messages, strict=True), indices, [1] * len(messages))
    return [item for part in sequencer.feed(stamps, indices) for item in part]


SCENARIOS = {
    "commit order, not append order": (
        [(1, 10, CONTINUE), (2, 10, CONTINUE), (2, 11, ACK), (1, 11, ACK)],
        [1, 0],
    ),
    "a repeated ACK rolls back": (
        [(1, 10, CONTINUE), (1, 11, ACK), (1, 12, CONTINUE), (1, 11, ACK), (1, 13, ACK)],
        [0],
    ),
    "an ACK commits only up to its clock": (
        [(1, 10, CONTINUE), (1, 30, CONTINUE), (1, 20, CONTINUE), (1, 25, ACK)],
        [0],
    ),
    "a plain message discards its producer's span": (
        [(1, 10, CONTINUE), (1, 11, OUTSIDE), (1, 11, OUTSIDE), (1, 12, ACK)],
        [1],
    ),
    "a zero clock is never a duplicate": ([(1, 0, CONTINUE), (1, 0, ACK), (1, 0, ACK)], [0, 1, 2]),
}


@pytest.mark.parametrize(("messages", "expected"), SCENARIOS.values(), ids=list(SCENARIOS))
def test_scenario(messages, expected):
    assert feed(Sequencer(), messages) == naive(messages) == expected


def random_messages(generator):
    messages, clocks = [], dict.fromkeys((1, 2, 3), NOW)
    for _ in range(generator.randint(1, 40)):
        producer = generator.choice(list(clocks))
        flag = generator.choices([CONTINUE, ACK, OUTSIDE, 7], [12, 5, 1, 1])[0]
        clocks[producer] += generator.choice([1, 1, 1, 2, 3, 0, -1, -3])
        for _ in range(70 if flag == CONTINUE and generator.random() < 0.03 else 1):
            clocks[producer] += 1
            messages.append((producer, clocks[producer] * (generator.random() > 0.005), flag))
    return messages


class Journal:
    """Serves reads of fixed bytes, cut at random."""

    def __init__(self, data, generator, sizes=(7, 150, 9000)):
        self.data, self.generator, self.sizes = data, generator, sizes

    def chunks(self, begin, end):
        while begin < end:
            stop = min(end, begin + self.generator.choice(self.sizes))
            yield Chunk(begin, self.data[begin:stop])
            begin = stop
        yield None

    def read_again(self, name, begin, end):
        self.events = self.chunks(begin, end)

    def take(self):
        return "test/journal", next(self.events)

    def close(self):
        del self.events


def read_with_restarts(
    journal, arrow, generator, framing=FRAMING, saves=None, buffers=(0, 400, 10**6)
):
    """Stops at random, even inside a batch, and goes on from a saved position."""
    seen, start = [], JournalPosition(0)
    while True:
        blocks = (
            ArrowBlocks("j", framing, None, None) if arrow else MessageBlocks("j", framing, None)
        )
        cursor = Cursor(blocks, start, generator.choice(buffers), lambda: journal, deliver)

        def batches(cursor=cursor):
            yield from cursor.drain()
            for chunk in journal.chunks(cursor.offset, len(journal.data)):
                cursor.add(chunk)
                yield from cursor.drain()
                yield []

        stream = batches()
        for batch in stream:
            stop = generator.random() < 0.1
            used = generator.randint(0, len(batch)) if stop and not arrow else len(batch)
            if len(batch):
                seen += batch["id"].to_pylist() if arrow else [m.value["id"] for m in batch[:used]]
            if stop:
                saved = Position(
                    {"j": cursor.position(batch[used] if used < len(batch) else None)}
                ).to_json()
                start = Position.from_json(saved)._journals["j"]
                if saves is not None:
                    saves.append(start)
                stream.close()
                break
        else:
            return seen


@pytest.mark.parametrize(("arrow", "rounds"), [(False, 600), (True, 80)])
def test_spills_restarts_and_duplicates_change_nothing(arrow, rounds):
    for seed in range(rounds):
        generator = random.Random(seed)
        messages = random_messages(generator)
        frames = (FRAMING.encode({"id": i}, uuids.build(*m)) for i, m in enumerate(messages))
        journal = Journal(b"".join(frames), generator)
        assert read_with_restarts(journal, arrow, generator) == naive(messages), f"seed {seed}"


def test_spilling_drops_the_largest_transactions_first():
    sequencer = Sequencer()
    feed(sequencer, [(1, 1, CONTINUE), *((2, clock, CONTINUE) for clock in range(1, 9))])
    sequencer.spill(5)
    assert sequencer.held() == [0]


def test_a_crowd_of_abandoned_transactions_is_forgotten_but_no_wrong_clock_ends_one():
    sequencer = Sequencer()
    abandoned = [(n, NOW - 31 * DAY, CONTINUE) for n in range(100)]
    wrong = [(n, NOW + 999 * DAY, CONTINUE) for n in range(100, 300)]
    feed(sequencer, [*abandoned, *wrong, *((n, NOW, CONTINUE) for n in range(300, 1300))])
    assert [state.producer for state in sequencer.states()] == [*range(100, 1300)]


@pytest.mark.parametrize(("apart_seconds", "kept"), [(0.1, 1279), (0.5, 1201), (10, 1024)])
def test_open_transactions_and_the_latest_producers_are_remembered(apart_seconds, kept):
    sequencer, apart = Sequencer(), int(apart_seconds * uuids.CLOCKS_PER_SECOND)
    idle = [(n, NOW - n * apart, ACK) for n in range(1279)]
    feed(sequencer, [(9999, NOW - DAY, CONTINUE), *idle, (8888, NOW, ACK)])
    assert [state.producer for state in sequencer.states()] == [9999, *range(kept), 8888]


def test_a_hundred_thousand_short_lived_producers_do_not_pile_up():
    cursor, delivered = (
        Cursor(MessageBlocks("j", FRAMING, None), JournalPosition(0), 0, None, deliver),
        0,
    )
    for day in range(50):
        clock = NOW - (50 - day) * DAY
        stamps = (uuids.build(day * 2000 + n, clock, OUTSIDE) for n in range(2000))
        cursor.add(Chunk(cursor.offset, b"".join(map(FRAMING.acknowledgement, stamps))))
        delivered += sum(map(len, cursor.drain()))
        assert len(cursor._sequencer) <= 12_000
    assert delivered == 100_000


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{", "not a saved position"),
        ('{"version":1,"journals":{"j":{"offset":-1}}}', "not a saved position"),
    ],
)
def test_a_position_that_cannot_be_read_is_refused(text, reason):
    with pytest.raises(InvalidInputError, match=reason):
        Position.from_json(text)


def test_a_position_of_a_later_version_is_not_taken_for_damage():
    with pytest.raises(NewerFormatError, match="position of format version 99"):
        Position.from_json('{"version":99,"journals":[]}')


@pytest.mark.parametrize("seed", range(40))
def test_long_runs_are_sequenced_like_single_messages(seed):
    generator, messages, clocks = random.Random(seed), [], {1: NOW, 2: NOW}
    for _ in range(12):
        producer = generator.choice([1, 2])
        clocks[producer] -= generator.choice([0, 0, 1, 30]) * uuids.TICK
        for _ in range(generator.choice([1, 64, 100])):
            clocks[producer] += uuids.TICK
            messages.append((producer, clocks[producer], CONTINUE))
        if generator.random() < 0.7:
            back = generator.choice([-1, -1, 20, 200]) * uuids.TICK
            messages.append((generator.choice([1, 2]), clocks[producer] - back, ACK))
    data = b"".join(FRAMING.encode({"id": i}, uuids.build(*m)) for i, m in enumerate(messages))
    assert read_with_restarts(Journal(data, generator), False, generator) == naive(messages)


def interleaved_transactions(generator):
    """Stretches by one producer at a time, with retries, rollbacks and plain messages."""
    messages, clocks = [], dict.fromkeys((1, 2, 3), NOW)
    for _ in range(24):
        producer = generator.choice(list(clocks))
        clocks[producer] -= generator.choice([0, 0, 0, 2])
        for _ in range(generator.choices([1, 4, 70], [8, 8, 1])[0]):
            clocks[producer] += 1
            messages.append((producer, clocks[producer], CONTINUE))
        if generator.random() < 0.15:
            messages.append((producer, clocks[producer] - generator.choice([0, 0, 2, 999]), ACK))
        messages += [(0, 0, OUTSIDE)] * generator.choice([0, 0, 3])
    return messages + [(producer, clock + 1, ACK) for producer, clock in clocks.items()]


@pytest.mark.parametrize(("arrow", "rounds"), [(False, 16), (True, 5)])
@pytest.mark.parametrize("name", ["jsonl", "csv", "protobuf", "avro"])
def test_replays_that_skip_and_are_resumed_change_nothing(name, arrow, rounds, monkeypatch):
    framing = framing_class(content_type_of(name))({"id": "bigint", "text": "string"})
    saves = []
    for seed in range(rounds):
        generator = random.Random(seed)
        monkeypatch.setattr(sequencer_module, "LEAST_SKIP_BYTES", [1, 150][seed % 2])
        monkeypatch.setattr(rereading, "FEW_TRANSACTIONS", [0, 1, 8][seed % 3])
        monkeypatch.setattr(rereading, "COPY_REACH_BYTES", 600 if seed % 5 < 2 else 1 << 20)
        monkeypatch.setattr(sequencer_module, "MAX_SKIPS", [99, 99, 2][seed % 3])
        messages, frames = interleaved_transactions(generator), []
        for id, (producer, clock, flag) in enumerate(messages):
            uuid = uuids.build(1 << 40 | producer, clock, flag) if clock else None
            value = {"id": id, "text": generator.choice([None, '"\n,', "x" * 90])}
            frames.append(
                framing.acknowledgement(uuid) if flag == ACK else framing.encode(value, uuid)
            )
        journal = Journal(b"".join(frames), generator, [60, 900, 3000])
        found = read_with_restarts(journal, arrow, generator, framing, saves, [0, 0, 2000])
        assert found == naive(messages), f"seed {seed}"
    replays = [due for start in saves for due in start.owed if isinstance(due, Replay)]
    assert any(due.skips and due.skips[0][0] <= due.begin < due.end for due in replays)


@pytest.mark.parametrize("run", [1, 70])
def test_a_replay_decodes_none_of_a_long_stretch_of_others(run):
    def own(first):
        stamps = (uuids.build(1, NOW + id, CONTINUE) for id in range(first, first + run))
        return b"".join(FRAMING.encode({"id": id}, uuid) for id, uuid in enumerate(stamps, first))

    others = FRAMING.encode({"id": -1}) * (LEAST_SKIP_BYTES // 10 + 1)
    ack = FRAMING.acknowledgement(uuids.build(1, NOW + 999, ACK))
    parts = [own(0), others, own(run), others, ack]
    journal, decoded = Journal(b"".join(parts), random.Random(0)), []

    class Counting(MessageBlocks):
        def decode(self, undecoded, final):
            block = super().decode(undecoded, final)
            decoded.extend(message.value["id"] for message in block.items if message.value)
            return block

    cursor = Cursor(Counting("j", FRAMING, None), JournalPosition(0), 0, lambda: journal, deliver)
    for part in parts:
        decoded.clear()
        cursor.add(Chunk(cursor.offset, part))
        delivered = [message.value["id"] for batch in cursor.drain() for message in batch]
    assert delivered == decoded == list(range(2 * run))


@pytest.mark.parametrize("fault", [None, "gap", "skipped gap", "no folder"])
def test_many_overlapping_transactions_share_one_fetch(fault, monkeypatch, tmp_path):
    def stamped(producer, turn):
        return FRAMING.encode({"id": producer}, uuids.build(producer, NOW + turn, CONTINUE))

    producers, fetched = range(1, 41), []
    abandoned = stamped(99, 1)
    parts = [abandoned, *(stamped(producer, turn) for turn in (1, 2) for producer in producers)]
    parts += [FRAMING.acknowledgement(uuids.build(one, NOW + 3, ACK)) for one in producers[::-1]]

    class Counting(Journal):
        def chunks(self, begin, end):
            fetched.append(end - begin)
            if begin == 0 and fault == "gap":
                raise GapError("pruned", journal="j", begin=0, end=len(abandoned))
            yield from super().chunks(max(begin, len(abandoned) * (fault == "skipped gap")), end)

    if fault == "no folder":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    journal, delivered = Counting(b"".join(parts), random.Random(0)), []
    cursor = Cursor(
        MessageBlocks("j", FRAMING, None), JournalPosition(0), 0, lambda: journal, deliver
    )
    for part in parts:
        cursor.add(Chunk(cursor.offset, part))
        delivered += [message.value["id"] for batch in cursor.drain() for message in batch]
    assert delivered == [producer for producer in producers[::-1] for _ in (1, 2)]
    assert (sum(fetched) <= 3 * len(journal.data)) == (fault is None)
    assert min(fetched[:2]) < len(journal.data) // 2, "the first replays need no copy"
    cursor.add(Chunk(cursor.offset, FRAMING.acknowledgement(uuids.build(99, NOW, ACK))))
    assert not list(cursor.drain())
    assert cursor._rereader._copy is None


def test_exactly_the_bytes_outside_the_skips_are_kept():
    data = bytes(range(30))
    for seed in range(300):
        generator = random.Random(seed)
        edges = sorted(generator.sample(range(31), 6))
        skips, begin = list(zip(edges[::2], edges[1::2], strict=True)), generator.randrange(30)
        ahead, kept = collections.deque(skips), b""
        for chunk in filter(None, Journal(data, generator, [1, 3, 20]).chunks(begin, 30)):
            for part in rereading._outside(ahead, chunk):
                assert part.data[0] == part.offset
                kept += part.data
        assert list(kept) == [at for at in data[begin:] if not any(a <= at < b for a, b in skips)]
