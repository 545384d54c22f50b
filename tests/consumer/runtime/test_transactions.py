import dataclasses
import random
import threading
import time
from concurrent.futures import Future
from decimal import Decimal

import msgspec
import pyarrow.compute as pc
import pytest

from newsreel import FragmentSpec, JournalSpec
from newsreel.consumer import Application, JSONFile, SQLite, StateError, Store
from newsreel.consumer.runtime import failures
from newsreel.formats import uuids
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.json.stamping import drafts_for
from newsreel.formats.keys.mapping import partition_of
from newsreel.model.spec import Flags
from newsreel.testing import ShardFailedError, wait_until
from tests.consumer.apps import Count, in_order, keys, running_counts
from tests.consumer.conftest import shards_of


class Meddling(Store):
    """SQLite, with `meddle(commit, checkpoint, after)` in the place of each commit."""

    def __init__(self, meddle):
        self.meddle = meddle

    def attach(self, context):
        store = SQLite().attach(context)
        commit = store.commit
        store.commit = lambda checkpoint, after: self.meddle(commit, checkpoint, after)
        return store


def stamped(value, producer, clock, flags):
    uuid = uuids.build(producer, uuids.clock_at(time.time_ns() // 10**14 * 10**14) + clock, flags)
    framing = JsonFraming()
    return framing.acknowledgement(uuid) if value is None else framing.encode(value, uuid)


def test_state_and_offsets_outlive_the_disk_and_partitions_may_join(setup):
    setup.table(partitions=2)

    def append(letters):
        for letter in letters:
            journal = f"{setup.name}_in/part=00{ord(letter) % 2}"
            setup.client.append(journal, b'{"key": "%s"}\n' % letter.encode())

    # With a query by key, or a publisher that states keys, the table could not grow.
    app = setup.run(Count, count=None)
    append("abcab")
    assert in_order(app.output(setup.out)) == in_order(running_counts("abcab"))
    app.restart()
    append("ac")
    assert in_order(app.output(setup.out)) == in_order(running_counts("abcabac"))

    setup.table(partitions=3)
    setup.client.append(f"{setup.name}_in/part=002", b'{"key": "z"}\n')
    assert {"z": 1} in app.query("/counts", shard="*", after="head").values()
    setup.table(partitions=4)
    wait_until(lambda: len(shards_of(app)) == 4)
    assert [shard.id[-8:] for shard in shards_of(app)] == [f"part-00{n}" for n in range(4)]


def test_it_backfills_from_the_store_and_goes_on_at_the_tail(setup):
    setup.table(fragment=FragmentSpec(length=1024))
    for _ in range(20):
        setup.client.append(setup.journal, b'{"key": "old"}\n' * 100)
    setup.client.flush(setup.journal)
    assert sum(fragment.stored for fragment in setup.client.fragments(setup.journal)) > 5
    app = setup.run(Count)
    app.publish(setup.source, keys("new"))
    assert app.query("/counts") == {"old": 2000, "new": 1}


@pytest.mark.parametrize("seed", range(2))
def test_each_effect_happens_once_whichever_step_of_a_commit_fails(setup, seed, monkeypatch):
    monkeypatch.setattr(failures, "_LONGEST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(failures, "_FIRST_PAUSE_SECONDS", 0.01)
    chance, faults = random.Random(seed), ["output sent", "reply lost", "at once"] * 3
    chance.shuffle(faults)

    def meddle(commit, checkpoint, after):
        # Only transactions that have output are worth a fault.
        if not faults or not consumed.is_set():
            return commit(checkpoint, after)
        consumed.clear()
        if chance.random() < 0.4:
            return commit(checkpoint, after)
        fault = faults.pop()
        if fault == "output sent":
            after.result()
        elif fault == "reply lost":
            commit(checkpoint, after).result()
        raise StateError(fault)

    consumed = threading.Event()
    setup.table()
    app = setup.run(Count, store=Meddling(meddle), after=lambda *_: consumed.set(), batch_size=3)
    sent = []
    with setup.client.publisher(setup.source) as publisher:
        while faults:
            sent.append(chance.choice("abc"))
            publisher.publish({"key": sent[-1]})
            time.sleep(0.01)
    wait_until(lambda: len(setup.committed()) >= len(sent))
    assert app.output(setup.out) == running_counts(sent)
    assert sum(app.query("/counts").values()) == len(sent)


def test_the_next_transaction_consumes_while_the_last_commits_and_shows_nothing_early(setup):
    gate, seen = Future(), []

    def meddle(commit, checkpoint, after):
        if not seen or gate.done():
            return commit(checkpoint, after)
        after.result()
        held.set()
        return commit(checkpoint, gate)

    held = threading.Event()
    setup.table()
    app = setup.run(Count, store=Meddling(meddle), after=lambda _, __, m: seen.append(m.value))
    app.publish(setup.source, keys("a"))
    assert held.wait(30)
    # This much output does not wait for the end of its transaction to be sent.
    app.publish(setup.source, keys("b" * 200_000))
    wait_until(lambda: len(seen) == 2)
    assert setup.committed() == []
    with pytest.raises(Exception, match="no answer within"):
        app.query("/counts", after=[], timeout=0.1)
    gate.set_result(None)
    assert app.output(setup.out) == running_counts(["a", "b" * 200_000])


def test_duplicates_on_both_sides_of_a_checkpoint_and_at_the_end(setup):
    setup.table()
    app = setup.run(Count)
    plain = [stamped({"key": key}, 1 << 40, n, uuids.OUTSIDE_TXN) for n, key in enumerate("ab", 1)]
    open_ = [stamped({"key": key}, 3 << 40, n, uuids.CONTINUE_TXN) for n, key in enumerate("cd", 1)]
    ack = stamped(None, 3 << 40, 3, uuids.ACK_TXN)
    setup.client.append(setup.journal, plain[0] * 2 + open_[0] * 2)
    assert app.output(setup.out) == running_counts("a")
    app.restart()
    end = setup.client.append(setup.journal, b"".join([*plain, *open_, ack, ack, plain[1]])).end
    stat = app.query("/debug/stat", after=f"{setup.journal}:{end}")
    assert stat["read_through"] == {setup.journal: end}
    assert stat["publish_at"] == {
        (name := f"{setup.name}_out/part=000"): setup.client.head(name).offset
    }
    assert setup.committed() == running_counts("abcd")


def test_a_checkpoint_may_fall_inside_a_source_transaction(setup):
    setup.table()
    with setup.client.publisher(setup.source) as publisher:
        with pytest.raises(ZeroDivisionError), publisher.transaction():  # noqa: PT012
            publisher.publish({"key": "undone"})
            raise ZeroDivisionError
        with publisher.transaction():
            for key in "abcdefgh":
                publisher.publish({"key": key})
    broken = True

    def after(self, shard, message):
        if broken and message.value["key"] == "e":
            raise OSError("not now")

    app = setup.run(Count, after=after)
    wait_until(lambda: setup.committed() == running_counts("abcd"))
    app.restart()
    broken = False
    # A try that began before the mending may yet fail.
    wait_until(lambda: len(setup.committed()) >= 8)
    assert app.output(setup.out) == running_counts("abcdefgh")


@pytest.mark.parametrize("fate", ["deleted", "read-only"])
def test_an_output_journal_may_be_retired_while_the_shard_is_down(setup, fate):
    other = f"{setup.name}/side"
    setup.client.apply(JournalSpec(other))

    def after(self, shard, message):
        if message.value["key"] == "a":
            shard.publish(f"name={other}", {})

    app = setup.run(Count, after=after)
    app.publish(setup.source, keys("a"))
    assert app.output(f"name={other}") == [{}]
    if fate == "deleted":
        setup.client.delete(other)
    else:
        app.publish(setup.source, keys("b"))
        app.catch_up()
        setup.client.apply(JournalSpec(other, flags=Flags.O_RDONLY))
    app.restart()
    app.publish(setup.source, keys("c"))
    assert app.output(setup.out) == running_counts("ac" if fate == "deleted" else "abc")


def test_the_last_acknowledgement_is_never_skipped(setup):
    out = JournalSpec(f"{setup.name}/out")
    setup.client.apply(out)

    def meddle(commit, checkpoint, after):
        if consumed.is_set():
            consumed.clear()
            commit(checkpoint, after).result()
            setup.client.apply(JournalSpec(out.name, flags=Flags.O_RDONLY))
            raise StateError("the reply was lost")
        return commit(checkpoint, after)

    consumed, selector = threading.Event(), f"name={out.name}"
    app = setup.run(Count, out=selector, store=Meddling(meddle), after=lambda *_: consumed.set())
    app.publish(setup.source, keys("a"))
    wait_until(lambda: "lack its acknowledgement" in str([x.failure for x in shards_of(app)]))
    setup.client.apply(out)
    wait_until(lambda: setup.committed(selector) == running_counts("a"))


def test_a_newer_checkpoint_stops_the_shard_and_says_why(setup):
    newer = Meddling(lambda commit, _, after: commit(b'{"version":99}', after))
    app = setup.run(Count, store=newer)
    app.publish(setup.source, keys("a"))
    app.catch_up()
    app.restart()
    with pytest.raises(ShardFailedError, match=r"the checkpoint of the shard .* version 99"):
        app.catch_up()
    assert setup.committed() == running_counts("a")


def test_a_crowd_of_short_lived_producers_does_not_swell_checkpoints(setup):
    sizes = []

    def meddle(commit, checkpoint, after):
        sizes.append(len(checkpoint))
        return commit(checkpoint, after)

    class Tally(Application):
        store = Meddling(meddle)

        def consume(self, shard, messages):
            shard.publish(self.out, {"n": len(messages)})

    # As a Spark sink writes them: a producer for each batch, here every half second.
    now, framing, frames = uuids.clock_at(time.time_ns()), JsonFraming(), []
    for n in range(100_000):
        clock = now - (100_000 - n) * uuids.CLOCKS_PER_SECOND // 2
        frames.append(
            framing.encode({}, uuids.build(n, clock, uuids.CONTINUE_TXN))
            + framing.acknowledgement(uuids.build(n, clock + 1, uuids.ACK_TXN))
        )
    setup.table()
    setup.client.append(setup.journal, b"".join(frames))
    app = setup.run(Tally)
    app.catch_up()
    app.restart()
    setup.client.append(setup.journal, b"".join(frames[-1100:]))
    assert sum(row["n"] for row in app.output(setup.out)) == 100_000
    assert max(sizes) < 100_000


def test_the_handle_can_be_changed_in_place_but_not_replaced(setup):
    class Replacing(Application):
        store = JSONFile()

        def consume(self, shard, messages):
            if messages[0].value:
                shard.db |= messages[0].value
            else:
                shard.db = {}

    app = setup.run(Replacing)
    app.publish(setup.source, [{"a": 1}])
    assert app.read(lambda shard: shard.db) == {setup.shard: {"a": 1}}
    app.publish(setup.source, [{}])
    with pytest.raises(ShardFailedError, match=r"shard.db.clear\(\)"):
        app.catch_up()


def test_a_wall_clock_that_steps_back_drops_no_output(setup, monkeypatch):
    app = setup.run(Count)
    app.publish(setup.source, keys("a"))
    app.catch_up()
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() - 3600 * 10**9)
    app.publish(setup.source, keys("a"))
    assert app.output(setup.out) == running_counts("aa")


def test_hooks_run_in_order_and_timers_move_with_the_shard(setup):
    calls = []

    class Gathering(Application):
        store = JSONFile()

        def open(self, shard):
            calls.append("open")
            self.sum = 0

        def consume(self, shard, messages):
            for message in messages:
                self.sum += message.value["add"]
                shard.set_timer("far", "1h")
                shard.set_timer("dropped", 0)
                shard.cancel_timer("dropped")
                if "ring" in message.value:
                    shard.set_timer("bell", message.value["ring"])

        def end_transaction(self, shard):
            shard.db["sum"], self.sum = shard.db.get("sum", 0) + self.sum, 0

        def on_timer(self, shard, name):
            shard.publish(self.out, {"timer": name, "sum": shard.db["sum"] + self.sum})

        def close(self, shard):
            calls.append("close")

    app = setup.run(Gathering)
    app.publish(setup.source, [{"add": 2}, {"add": 3, "ring": 0.5}])
    app.catch_up()
    app.restart()
    app.catch_up()  # It opens the shard, even if the bell has rung already.
    wait_until(setup.committed)
    app.restart()
    assert app.output(setup.out) == [{"timer": "bell", "sum": 5}]
    assert app.read(lambda shard: list(shard.timers)) == {setup.shard: ["far"]}
    assert calls == ["open", "close", "open", "close", "open"]


def test_min_txn_duration_gathers_and_max_txn_duration_cuts(setup):
    sizes = []

    class Sizes(Application):
        store, batch_size, count = JSONFile(), 1, 0

        def consume(self, shard, messages):
            self.count += 1
            time.sleep(messages[0].value["sleep"])

        def end_transaction(self, shard):
            sizes.extend(filter(None, [self.count]))
            self.count = 0

    app = setup.run(Sizes, max_txn_duration="20ms")
    app.publish(setup.source, [{"sleep": 0.03}] * 3)
    app.catch_up()
    assert sizes == [1, 1, 1]

    app.publish(setup.source, [{"sleep": 0}])
    wait_until(lambda: len(sizes) == 4)

    class Patient(Sizes):
        min_txn_duration = max_txn_duration = "1h"

        def consume(self, shard, messages):
            super().consume(shard, messages)
            seen.append(self.count)

    seen = []
    app = setup.run(Patient, name=f"{setup.name}-2", sources=setup.out)
    for count in (1, 2):
        app.publish(setup.out, [{"sleep": 0}])
        wait_until(lambda: len(seen) == count)  # noqa: B023
    app.restart()
    assert sizes[4:] == [2]


def test_arrow_in_and_out_keeps_order_among_single_records(setup):
    class Doubling(Application):
        store, columns = JSONFile(), ("n",)

        def consume_arrow(self, shard, batch):
            assert batch.schema.names == ["n"]
            shard.publish(self.out, {"n": -1})
            shard.publish_batch(self.out, batch.set_column(0, "n", pc.multiply(batch["n"], 2)))
            shard.publish(self.out, {"n": -2})

    setup.table(schema={"n": "bigint", "other": "string"})
    setup.client.append(setup.journal, b"".join(b'{"n":%d,"other":"x"}\n' % n for n in range(5)))
    app = setup.run(Doubling, batch_size=3)
    assert [row["n"] for row in app.output(setup.out)] == [-1, 0, 2, 4, -2, -1, 6, 8, -2]


@dataclasses.dataclass
class Row:
    key: str


@pytest.mark.parametrize("framing", ["jsonl", "csv", "avro", "protobuf"])
def test_typed_input_and_every_framing_of_output(setup, framing):
    class Copying(Application):
        store, message_type = JSONFile(), Row

        def consume(self, shard, messages):
            for message in messages:
                assert type(message.value) is Row
                shard.publish(self.out, message.value, key=message.value.key)

    setup.table(schema={"key": "string"}, content_type=framing)
    setup.table(3, {"key": "string"}, "out", content_type=framing)
    app = setup.run(Copying)
    app.publish(setup.source, keys(*"abcdef"))
    app.catch_up()
    app.restart()
    assert in_order(app.output(setup.out)) == keys(*"abcdef")


def test_input_and_output_take_up_a_new_column(setup):
    class Copying(Application):
        store = JSONFile()

        def consume(self, shard, messages):
            for message in messages:
                shard.publish(self.out, message.value)

    for columns, row in [("a", {"a": 1}), ("ab", {"a": 2, "b": 3})]:
        for suffix in ("in", "out"):
            setup.table(1, dict.fromkeys(columns, "int"), suffix, content_type="csv")
        app = setup.run(Copying) if columns == "a" else app  # noqa: F821
        app.publish(setup.source, [row])
        assert app.output(setup.out)[-1] == row


@pytest.mark.parametrize("key", ["_uuid", "100%s"])
@pytest.mark.parametrize("before_wrap", [1, 25, 10**6])
def test_stamping_in_bulk_gives_the_frames_of_the_plain_encoder(key, before_wrap):
    clock = (uuids.clock_at(time.time_ns()) | (1 << 36) - 1) + (1 << 36) - 16 * before_wrap
    odd = [{}, {"a": None}, {"a": float("nan")}, {"%s": "\0{}\n"}, {key: ""}, Row("é"), {"a": {}}]
    odd += [{"a": Decimal(word)} for word in ("NaN", "-Infinity")] + [{"a": msgspec.Raw(b"[\n]")}]
    framing = JsonFraming(uuid_key=key)
    drafts = drafts_for(framing, uuids.Producer(1 << 40, clock))
    for value in odd:
        drafts.add(value)
    producer = uuids.Producer(1 << 40, clock)
    frames = [framing.encode(value, producer.next(uuids.CONTINUE_TXN)) for value in odd]
    assert drafts.take() == b"".join(frames)
    assert drafts.take() == b""
    for misfit in ([1], {"a": object()}, {key: "taken"}):
        with pytest.raises(ValueError, match=r"JSON|belongs to transactions"):
            drafts.add(misfit)


def test_a_shard_that_blocks_in_a_large_batch_holds_up_no_other(setup):
    blocked, go = threading.Event(), threading.Event()

    def after(self, shard, message):
        if message.value["key"] == "slow":
            blocked.set()
            go.wait(60)

    slow, fast = setup.table(partitions=2).journal_names
    setup.client.append(slow, b'{"key":"slow"}\n' * 100)
    app = setup.run(Count, after=after)
    assert blocked.wait(30)
    setup.client.append(fast, b'{"key":"fast"}\n' * 100)
    wait_until(lambda: setup.committed() == running_counts(["fast"] * 100))
    go.set()
    assert len(app.output(setup.out)) == 200


def test_output_with_no_key_goes_by_the_tables_own(setup):
    class Copy(Count):
        def consume(self, shard, messages):
            for message in messages:
                shard.publish(self.out, message.value)

    setup.table()
    names = setup.table(partitions=5, suffix="out", key="key").journal_names
    app = setup.run(Copy)
    app.publish(setup.source, keys(*"abcdefghijkl"))
    app.catch_up()
    found = setup.client.subscribe(setup.out, follow=False)
    assert {one.value["key"]: one.journal for one in found} == {
        key: names[partition_of(key, names)] for key in "abcdefghijkl"
    }
