"""Starts are exact, and neither they nor ends nor gaps show part of a transaction."""

import asyncio
import datetime
import json
import random
import threading
import time
import types

import pytest

import newsreel
from newsreel import (
    GapError,
    InvalidInputError,
    JournalSpec,
    Last,
    Numbers,
    OffsetNotAvailableError,
    Position,
)
from newsreel.client.blocking import inner
from newsreel.client.journals import erase_files
from newsreel.formats import uuids
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN
from newsreel.messages.subscribe import newest, places, poller, whole
from newsreel.model.units import unix_micros
from newsreel.testing import BrokerProcess
from tests.support.journals import append_unchecked

FRAMING = JsonFraming()


class Writer:
    """A transaction's appends, one at a time."""

    def __init__(self, client, age_seconds=0):
        self._client, self._id = client, uuids.Producer().id
        self._clock = uuids.clock_at(time.time_ns() - age_seconds * 10**9)

    def rows(self, name, *ids):
        frames = [FRAMING.encode({"id": id}, self._uuid(CONTINUE_TXN)) for id in ids]
        return append_unchecked(self._client, name, b"".join(frames)).end

    def ack(self, name):
        return append_unchecked(
            self._client, name, FRAMING.acknowledgement(self._uuid(ACK_TXN))
        ).end

    def rollback(self):
        """Call it before the rows, and what it returns after them."""
        frame = FRAMING.acknowledgement(self._uuid(ACK_TXN))
        return lambda name: append_unchecked(self._client, name, frame).end

    def _uuid(self, flags):
        self._clock += uuids.TICK
        return uuids.build(self._id, self._clock, flags)


def plain(client, name, *ids):
    return client.append(name, b"".join(FRAMING.encode({"id": id}) for id in ids)).end


def now():
    return datetime.datetime.now(datetime.UTC)


def read(client, table, start="beginning", **options):
    return list(client.subscribe(table.selector, follow=False, start=start, **options))


def ids(messages):
    return sorted(one.value["id"] for one in messages)


def numbered(messages):
    return [(one.value["id"], one.number) for one in messages]


def saved(subscription):
    return Position.from_json(subscription.position().to_json())


@pytest.mark.parametrize("seed", range(3))
def test_the_last_n_are_the_newest_of_all_partitions(client, make_table, seed, monkeypatch):
    table, chance, seeks = make_table(partitions=4), random.Random(seed), []
    names = table.journal_names
    for turn in range(40):
        name = [chance.choice(names), names[turn // 10], chance.choice(names[:1] * 5 + names[:3])][
            seed
        ]
        size, writer = chance.choice([1, 2, 30]), Writer(client)
        if chance.random() < 0.7:
            plain(client, name, *range(size))
        else:
            writer.rows(name, *range(size))
            writer.ack(name)

    def order(message):
        return message.time, message.journal, message.number

    every, seek = sorted(map(order, read(client, table))), newest.seek
    monkeypatch.setattr(newest, "seek", lambda *a, **k: seeks.append(k) or seek(*a, **k))
    for count in (0, 1, 2, 7, 33, 100, len(every) - 1, len(every), 10**6):
        seeks.clear()
        found = sorted(map(order, read(client, table, Last(count))))
        assert found == every[max(0, len(every) - count) :]
        assert len(seeks) <= 10 * len(names)


def test_a_start_in_the_future_gives_nothing_older_even_when_it_is_resumed(client, make_table):
    table = make_table()
    [name] = table.journal_names
    plain(client, name, 0)
    soon = now() + datetime.timedelta(seconds=0.4)
    assert read(client, table, soon) == []
    with client.subscribe(table.selector, start=soon) as live:
        position = saved(live)
        client.alter_table(table.name, partitions=2)
        added = f"{table.name}/part=001"
        count = 0
        while now() < soon:
            assert not [one for one in live.poll(0.05) if one.time < soon]
            count += 1
            for one in (name, added):
                plain(client, one, count)
        plain(client, name, -1)
        expected = [one for one in read(client, table) if one.time >= soon]
        assert ids(read(client, table, position)) == ids(expected)
        while (message := next(live)).value["id"] != -1:
            assert message.time >= soon
        assert message.number == count + 1


def test_a_number_beyond_the_head_is_refused_or_awaited(client, make_table):
    table = make_table()
    plain(client, table.journal_names[0], 0, 1)
    assert read(client, table, Numbers(2)) == []
    with pytest.raises(OffsetNotAvailableError, match="at record 4: its next record will be 2"):
        read(client, table, Numbers(4))
    with client.subscribe(table.selector, start=Numbers(4)) as live:
        position = saved(live)
        plain(client, table.journal_names[0], 2, 3, 4)
        assert numbered([next(live)]) == numbered(read(client, table, position)) == [(4, 4)]


def test_starts_that_make_no_sense_are_refused(client, make_table):
    table = make_table(partitions=2)
    for make in (
        lambda: Last(-1),
        lambda: Last("3"),
        lambda: Numbers({"a": 1.5}),
        lambda: Numbers(True),
    ):
        with pytest.raises(InvalidInputError, match="whole number"):
            make()
    with pytest.raises(InvalidInputError, match="numbers its own records"):
        read(client, table, Numbers(3))
    with pytest.raises(InvalidInputError, match="names 'other/part=000'"):
        read(client, table, Numbers({"other/part=000": 0}))


def test_a_start_inside_a_transaction_shows_all_of_it(client, make_table):
    table, writer = make_table(), Writer(client)
    [name] = table.journal_names
    writer.rows(name, 1, 2)
    offset, between = plain(client, name, 0), now()
    with client.subscribe(table.selector, start="head") as live:
        writer.rows(name, 3)
        writer.ack(name)
        expected = [(1, 1), (2, 2), (3, 3)]
        assert numbered([next(live) for _ in expected]) == expected
    for start in (between, {name: offset}, {name: offset + 3}):
        assert numbered(read(client, table, start)) == expected


def test_a_transaction_whose_beginning_is_pruned_is_left_out(client, make_table):
    table, writer, spared = make_table(), Writer(client), Writer(client)
    [name] = table.journal_names
    plain(client, name, 0)
    begin = writer.rows(name, 1, 2)
    client.flush(name)
    spared.rows(name, 4)
    writer.rows(name, 3)
    end = writer.ack(name)
    client.flush(name)
    spared.ack(name)
    assert [file.end for file in client.prune(name, end=end)] == [begin]
    unread = saved(client.subscribe(table.selector))
    for start in ("beginning", "1h", Last(9), {name: begin}, unread, Numbers(4)):
        assert numbered(read(client, table, start)) == [(4, 4)]
    for number in (0, 2):
        with pytest.raises(GapError, match="pruned"):
            read(client, table, Numbers(number))
        assert numbered(read(client, table, Numbers(number), skip_gaps=True)) == [(4, 4)]


def test_a_pruned_transaction_that_commits_after_the_start_is_a_gap(client, make_table):
    table, writer = make_table(), Writer(client)
    [name] = table.journal_names
    end = writer.rows(name, 1)
    client.flush(name)
    # As retention does with a transaction that has been open for a day.
    assert inner(client).call(erase_files, name, end)
    offset, between = plain(client, name, 0), now()
    early = [saved(client.subscribe(table.selector, start=one)) for one in ("head", "beginning")]
    writer.rows(name, 2)
    writer.ack(name)
    plain(client, name, 3)
    for start in (*early, between, {name: offset}):
        with pytest.raises(GapError, match="pruned"):
            read(client, table, start)
        assert numbered(read(client, table, start, skip_gaps=True))[-1] == (3, 3)
    assert numbered(read(client, table)) == [(0, 0), (3, 3)]


def test_a_pruned_transaction_that_was_rolled_back_is_no_gap(client, make_table):
    table, writer = make_table(), Writer(client)
    [name] = table.journal_names
    writer.rows(name, 0)
    writer.ack(name)
    roll_back = writer.rollback()
    end = writer.rows(name, 1)
    client.flush(name)
    plain(client, name, 2)
    roll_back(name)
    plain(client, name, 3)
    assert inner(client).call(erase_files, name, end)
    for start in ("beginning", Numbers(1)):
        assert numbered(read(client, table, start)) == [(2, 1), (3, 2)]


def test_a_start_within_a_pruned_span_meets_that_gap(client, make_table):
    table = make_table()
    [name] = table.journal_names
    begin = plain(client, name, 0)
    client.flush(name)
    plain(client, name, 1)
    within, end = now(), plain(client, name, 2)
    client.flush(name)
    after = now()
    plain(client, name, 3)
    assert client.prune(name, begin=begin, end=end)
    with pytest.raises(GapError, match=f"offsets {begin} to {end} .* pruned"):
        read(client, table, within)
    with pytest.raises(GapError, match=r"record 2 .* pruned, and the next that is left is 3"):
        read(client, table, Last(2))
    assert ids(read(client, table, Last(2), skip_gaps=True)) == ids(read(client, table, Last(1)))
    assert (
        ids(read(client, table, within, skip_gaps=True)) == ids(read(client, table, after)) == [3]
    )


def test_a_later_transactions_ack_elsewhere_hides_nothing(client, make_table):
    table, writer = make_table(partitions=2), Writer(client)
    a, b = table.journal_names
    offset, between = writer.rows(b, 1), now()
    writer.rows(b, 2)
    writer.ack(b)
    writer.rows(a, 3)
    end = writer.ack(a)
    assert ids(read(client, table, {a: end, b: offset})) == [1, 2]
    client.flush(a)
    assert client.prune(a, end=end)
    assert ids(read(client, table, between)) == ids(read(client, table, {b: offset})) == [1, 2]


def test_an_offset_beyond_the_head_gives_the_transaction_that_is_open_there(client, make_table):
    table, writer = make_table(), Writer(client)
    [name] = table.journal_names
    size = writer.rows(name, 1)
    with client.subscribe(table.selector, start={name: 2 * size}) as live:
        writer.rows(name, 2, 3)
        writer.ack(name)
        plain(client, name, 4)
        assert numbered([next(live)]) == [(1, 0)]


@pytest.mark.parametrize("recovers", [False, True])
def test_a_head_that_brokers_cannot_count(client, make_table, monkeypatch, recovers):
    table, writer = make_table(), Writer(client)
    [name] = table.journal_names
    writer.rows(name, 1)

    async def fail(*_, **__):
        raise newsreel.StoreError("the store is down")

    monkeypatch.setattr(whole, "seek", fail)
    if not recovers:
        monkeypatch.setattr(places, "seek", lambda *_, **__: asyncio.Event().wait())
        monkeypatch.setattr(poller, "_SECOND_TRY_SECONDS", 0.01)
    else:
        monkeypatch.setattr(poller, "_SECOND_TRY_SECONDS", 60)
    with client.subscribe(table.selector, start="head") as live:
        writer.ack(name)
        plain(client, name, 2)
        assert numbered(live.poll(30))[0] == ((1, 0) if recovers else (2, None))


def test_a_journal_that_matches_later_gives_nothing_before_the_time(client, make_table):
    first, later = (f"{make_table().name}-{one}" for one in "ab")
    client.apply(JournalSpec(first, labels={"set": first}), JournalSpec(later))
    plain(client, later, 0)
    start = now()
    plain(client, later, 1)
    with client.subscribe(f"set={first}", start=start, refresh_seconds=0.05) as live:
        client.apply(JournalSpec(later, labels={"set": first}))
        assert numbered([next(live)]) == [(1, 1)]


def test_a_position_from_before_its_time_starts_as_that_time_does(client, make_table, monkeypatch):
    table, writer, start = make_table(partitions=2), Writer(client), now()
    a, b = table.journal_names
    monkeypatch.setattr(poller, "now_micros", lambda: 0)
    early = json.loads(client.subscribe(table.selector, start=start).position().to_json())
    end = plain(client, a, 0)
    client.flush(a)
    assert client.prune(a, end=end)
    writer.rows(a, 1)
    writer.rows(b, 2)
    writer.ack(a)
    for one in (early, *early["journals"].values()):
        one["since"] = unix_micros("start", now())
    writer.ack(b)
    end = plain(client, a, 3)
    position = Position.from_json(json.dumps(early))
    assert ids(read(client, table, position)) == [3]
    client.flush(a)
    assert client.prune(a, end=end)
    with pytest.raises(GapError, match="pruned"):
        read(client, table, position)


@pytest.mark.parametrize("buffer_bytes", [0, 1 << 20])
def test_a_transaction_that_spans_a_skipped_gap_is_left_out(client, make_table, buffer_bytes):
    table, spanning, later, spared = make_table(), Writer(client), Writer(client), Writer(client)
    [name] = table.journal_names
    plain(client, name, 0)
    begin = spanning.rows(name, 10)
    client.flush(name)
    plain(client, name, 1)
    gap_end = later.rows(name, 20)
    client.flush(name)
    after = now()
    spared.rows(name, 30)
    for writer, id in ((spanning, 11), (later, 21)):
        writer.rows(name, id)
        end = writer.ack(name)
    client.flush(name)
    spared.ack(name)
    assert [file.end for file in client.prune(name, begin=begin, end=end)] == [gap_end]
    options = {"skip_gaps": True, "buffer_bytes": buffer_bytes}
    assert numbered(read(client, table, **options)) == [(0, 0), (30, 6)]
    assert numbered(read(client, table, after, **options)) == [(30, 6)]
    with pytest.raises(GapError):
        read(client, table, after)


def test_numbers_jump_over_lost_bytes_and_a_transaction_that_spans_them_is_left_out(tmp_path):
    broker = BrokerProcess(tmp_path / "data", store=tmp_path / "store")
    with broker, newsreel.connect(broker.url) as client:
        client.create_table("lossy")
        writer, name = Writer(client), "lossy/part=000"
        plain(client, name, 0)
        writer.rows(name, 10)
        client.flush(name)
        before_loss, end = now(), plain(client, name, 1)
        client.flush(name)
        lost = client.fragments(name)[1]
        broker.terminate()
        for path in (tmp_path / "store").rglob(f"*{lost.end:016x}*"):
            path.unlink()
        broker.start()
        client.reset_head(name)
        writer.rows(name, 11)
        writer.ack(name)
        after_loss = now()
        plain(client, name, 2)

        def numbers(start, **options):
            return numbered(client.subscribe("table=lossy", follow=False, start=start, **options))

        assert (
            numbers("beginning", skip_gaps=True)
            == numbers(Last(3), skip_gaps=True)
            == [(0, 0), (2, end + 1)]
        )
        assert numbers(Last(1)) == [(2, end + 1)]
        for start in (Numbers(5), before_loss):
            with pytest.raises(GapError, match="lost"):
                numbers(start)
            assert numbers(start, skip_gaps=True)[-1] == (2, end + 1)
        assert numbers(after_loss) == [(2, end + 1)]


def test_a_start_between_a_transactions_acks_shows_none_of_it(client, make_table):
    table, writer, other = make_table(partitions=2), Writer(client), Writer(client)
    a, b = table.journal_names
    writer.rows(a, 1)
    writer.rows(b, 2)
    # This one has no ACK anywhere, though its clocks in one journal are above those in the other.
    offset = other.rows(b, 3)
    other.rows(a, 4)
    offsets, between = {a: writer.ack(a), b: offset}, now()
    with client.subscribe(table.selector, start="head") as live:
        position = saved(live)
        writer.ack(b)
        for name in (a, b):
            other.ack(name)
        assert ids([next(live), next(live)]) == [3, 4]
    for start in (between, offsets, position):
        assert sorted(numbered(read(client, table, start))) == [(3, 1), (4, 1)]


def test_an_end_between_a_transactions_acks_waits_for_the_rest(client, make_table, monkeypatch):
    # An ACK's clock says nothing of when it was sent.
    table, writer, other = make_table(partitions=2), Writer(client, 60), Writer(client, 60)
    a, b = table.journal_names
    for one, id in ((writer, 1), (other, 3)):
        one.rows(a, id)
        one.rows(b, id + 1)
    writer.ack(a)

    def finish():
        # To reach the first transaction's last ACK is to pass the second's first.
        other.ack(b)
        writer.ack(b)
        other.ack(a)
        plain(client, a, 5)

    stamps_of, thread = whole.stamps_of, threading.Thread(target=finish)

    def once_it_waits(*arguments):
        if arguments[-1] is True and thread.ident is None:
            thread.start()
        return stamps_of(*arguments)

    monkeypatch.setattr(whole, "stamps_of", once_it_waits)
    assert ids(read(client, table)) == [1, 2, 3, 4]
    thread.join()


def test_an_end_takes_in_rows_that_came_after_their_journals_head(client, make_table, monkeypatch):
    table, writer = make_table(partitions=2), Writer(client)
    a, b = table.journal_names
    for name, id in ((a, 1), (b, 2)):
        writer.rows(name, id)
    writer.ack(a)
    writer.ack(b)
    seek = whole.seek

    def early_in_b(aio, name, **target):
        return seek(aio, name, **(target or ({"offset": 0} if name == b else {})))

    monkeypatch.setattr(whole, "seek", early_in_b)
    assert ids(read(client, table, Last(9))) == [1, 2]


def test_a_transaction_that_is_torn_for_good_holds_no_reader(client, make_table, monkeypatch):
    table, writer = make_table(partitions=2), Writer(client)
    a, b = table.journal_names
    writer.rows(a, 1)
    writer.rows(b, 2)
    writer.ack(a)
    stamps_of, follows = whole.stamps_of, []
    later = types.SimpleNamespace(monotonic=time.monotonic, time=lambda: time.time() + 60)
    monkeypatch.setattr(whole, "time", later)
    monkeypatch.setattr(whole, "stamps_of", lambda *a: follows.append(a[4:]) or stamps_of(*a))
    assert ids(read(client, table)) == [1]
    assert set(follows) == {()}


def test_numbers_go_on_after_a_skipped_gap_that_ends_at_a_cut(client, make_table):
    table = make_table(partitions=2, key="id", schema={"id": "bigint"})

    def publish():
        with client.publisher(table.selector) as publisher:
            for id in range(8):
                publisher.publish({"id": id})
        client.flush(name)
        return client.head(name).offset

    name = table.journal_names[0]
    begin, end = publish(), publish()
    client.alter_table(table.name, partitions=3)
    publish()
    kept = [
        one for one in read(client, table) if one.journal == name and not begin <= one.offset < end
    ]
    assert client.prune(name, begin=begin, end=end)
    assert [one for one in read(client, table, skip_gaps=True) if one.journal == name] == kept
