"""Subscriptions while their tables change: columns, partitions, and being made again."""

import dataclasses
import json
import random
import time
import uuid

import pytest

import newsreel
from newsreel import JournalSpec, Position, TableChangedError
from newsreel.client.tables import find_table
from newsreel.formats import uuids
from newsreel.messages.subscribe import feed
from newsreel.testing import wait_until
from tests.support.journals import append_unchecked

KEYED = {"schema": {"k": "string", "n": "bigint"}, "key": "k"}


@pytest.fixture
def name():
    return f"t{uuid.uuid4().hex[:12]}"


def publish(client, name, *rows):
    with client.publisher(f"table={name}") as publisher:
        for row in rows:
            publisher.publish(row)


def subscribe(client, name, **options):
    """No periodic listing ever comes, so only the reads can tell it of a change."""
    return client.subscribe(f"table={name}", refresh_seconds=3600, **options)


def rows_of(subscription, arrow, columns=None):
    if arrow:
        return (row for batch in subscription.arrow(columns) for row in batch.to_pylist())
    return (message.value for message in subscription)


def take(rows, count):
    return [next(rows) for _ in range(count)]


@pytest.mark.parametrize("arrow", [False, True])
@pytest.mark.parametrize("framing", ["jsonl", "csv", "protobuf"])
def test_each_change_of_columns_is_taken_up(client, name, framing, arrow):
    client.create_table(name, schema={"a": "int", "b": "string"}, framing=framing)
    rows = rows_of(subscribe(client, name), arrow)
    for change, row in [
        ({}, {"a": 1, "b": "x"}),
        ({"add": {"c": "string"}}, {"a": 2, "b": "x", "c": "y"}),
        ({"widen": {"a": "bigint"}}, {"a": 1 << 40, "b": "x", "c": "y"}),
        ({"rename": {"b": "d"}}, {"a": 4, "d": "x", "c": "y"}),
        ({"drop": "c"}, {"a": 5, "d": "x"}),
        ({"add": {"c": "int"}}, {"a": 6, "d": "x", "c": 7}),
    ]:
        if change:
            client.alter_table(name, **change)
        publish(client, name, row)
        assert next(rows) == row


@pytest.mark.parametrize("arrow", [False, True])
def test_a_transaction_that_spans_a_change_has_the_new_names(client, name, arrow):
    client.create_table(name, schema={"a": "int", "b": "string"})
    rows = rows_of(subscribe(client, name), arrow)
    with client.publisher(f"table={name}") as publisher, publisher.transaction():
        publisher.publish({"a": 1, "b": "held"})
        publisher.flush()
        publish(client, name, {"a": 2, "b": "plain"})
        assert next(rows) == {"a": 2, "b": "plain"}
        client.alter_table(name, rename={"a": "z"}, drop="b")
    assert next(rows) == {"z": 1}


@dataclasses.dataclass
class Sale:
    amount: int
    city: str | None = None


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"rename": {"city": "town"}}, "'city' .* is now named 'town'"),
        ({"rename": {"city": "town"}, "add": {"city": "string"}}, "is now named 'town'"),
        ({"drop": "amount"}, "'amount' .* was dropped"),
    ],
)
@pytest.mark.parametrize("arrow", [False, True])
def test_a_reader_that_names_a_column_stops_when_it_goes(client, name, change, said, arrow):
    client.create_table(name, schema={"amount": "int", "city": "string"})
    publish(client, name, {"amount": 1, "city": "oslo"})
    subscription = subscribe(client, name, type=None if arrow else Sale)
    rows = rows_of(subscription, arrow, ["amount", "city"])
    next(rows)
    client.alter_table(name, **change)
    with pytest.raises(TableChangedError, match=said):
        next(rows)
    assert list(subscribe(client, name, start=subscription.position(), follow=False)) == []


def test_a_class_may_lose_an_optional_column_but_not_begin_with_an_old_name(client, name):
    client.create_table(name, schema={"amount": "int", "city": "string"})
    rows = rows_of(subscribe(client, name, type=Sale), False)
    client.alter_table(name, drop="city")
    publish(client, name, {"amount": 1})
    assert next(rows) == Sale(1)
    client.alter_table(name, rename={"amount": "sum"})
    with pytest.raises(TableChangedError, match="Use that name in the class Sale"):
        subscribe(client, name, type=Sale, follow=False)


def test_an_inferred_schema_grows_and_gives_way_to_a_recorded_one(client, name):
    client.create_table(name)
    publish(client, name, {"a": 1})
    rows = rows_of(subscribe(client, name), True)
    assert next(rows) == {"a": 1}
    publish(client, name, {"a": 2.5, "b": "x"})
    assert next(rows) == {"a": 2.5, "b": "x"}
    client.alter_table(name, add={"a": "double", "b": "string", "c": "int"})
    publish(client, name, {"a": 3.0, "b": "y", "c": 4})
    assert next(rows) == {"a": 3.0, "b": "y", "c": 4}


@pytest.mark.parametrize("start", ["head", "1s"])
def test_a_later_partition_is_read_from_its_beginning(client, name, start):
    client.create_table(name, **KEYED)
    subscription = subscribe(client, name, start=start)
    client.alter_table(name, partitions=4)
    publish(client, name, *({"k": f"k{n}", "n": n} for n in range(20)))
    assert sorted(row["n"] for row in take(rows_of(subscription, False), 20)) == list(range(20))


def grow_and_fill(client, name, counts, rows):
    """Between each two cuts lie `rows` rows, whose `n` says which stretch that is."""
    for era, count in counts:
        if era:
            client.alter_table(name, partitions=count)
        # The first stretches are the longest, so that the later ones would overtake them.
        width = 4000 >> (3 * era)
        publish(client, name, *({"k": f"{n:0{width}}", "n": era} for n in range(rows)))


@pytest.mark.parametrize("arrow", [False, True])
@pytest.mark.parametrize("follow", [False, True])
def test_nothing_passes_a_cut_early_from_any_saved_position(client, name, follow, arrow):
    client.create_table(name, partitions=2, **KEYED)
    live = rows_of(subscribe(client, name), arrow)
    table = find_table(client, name)
    left_open = table.framing().encode(
        {"k": "never", "n": -1}, uuids.build(1, uuids.clock_at(time.time_ns()), uuids.CONTINUE_TXN)
    )
    append_unchecked(client, table.journal_names[0], left_open)
    grow_and_fill(client, name, enumerate([2, 3, 5, 6]), 150)
    wanted = sorted([0, 1, 2, 3] * 150)
    assert [row["n"] for row in take(live, 600)] == wanted

    generator, seen, start = random.Random(1), [], "beginning"
    while len(seen) < 600:
        with subscribe(client, name, start=start, follow=follow) as subscription:
            if arrow:
                seen += next(subscription.arrow()).to_pylist()
            else:
                count = min(generator.randint(1, 120), 600 - len(seen))
                seen += take(rows_of(subscription, False), count)
            start = Position.from_json(subscription.position().to_json())
    assert [row["n"] for row in seen] == wanted


def test_cuts_hold_from_offsets_and_past_pruned_and_removed_partitions(client, name):
    client.create_table(name, partitions=3, **KEYED)
    first, second, third = client.table(name).journals
    grow_and_fill(client, name, [(0, 3)], 60)
    client.flush(first)
    assert client.prune(first, end=client.head(first).offset)
    grow_and_fill(client, name, [(1, 4)], 60)
    client.delete(third)
    publish(client, name, *({"k": f"k{n}", "n": 2} for n in range(60)))

    eras = [row["n"] for row in rows_of(subscribe(client, name, follow=False), False)]
    assert eras == sorted(eras)
    assert (set(eras), eras.count(2)) == ({0, 1, 2}, 60)
    # One partition starts beyond a cut that another has yet to reach.
    start = {first: find_table(client, name).record.cuts[1].offsets[first], second: 0}
    for follow in (False, True):
        messages = iter(subscribe(client, name, start=start, follow=follow))
        before = []
        while (message := next(messages)).value["n"] < 2:
            before.append(message)
        assert {one.value["n"] for one in before} == {0, 1}
        assert {one.value["n"] for one in take(messages, 59)} == {2}


def test_a_partition_that_waits_at_a_cut_is_not_fetched(client, name, monkeypatch):
    client.create_table(name, **KEYED)
    grow_and_fill(client, name, enumerate([1, 2]), 10)
    [cut], reads = find_table(client, name).record.cuts, []
    follow = feed.Feed.follow
    monkeypatch.setattr(
        feed.Feed, "follow", lambda *given: (reads.append(given[1:4]), follow(*given))
    )
    subscription = subscribe(client, name)
    next(subscription)
    assert reads == [(journal, 0, offset) for journal, offset in cut.offsets.items()]


def make_again(client, name, same_journals):
    journals = client.table(name).journals
    client.delete_table(name)
    if same_journals:
        client.apply(*(JournalSpec(one, labels={"table": name}) for one in journals))
    else:
        client.create_table(name)
    publish(client, name, {"n": "new"})


@pytest.mark.parametrize("same_journals", [False, True])
def test_a_table_that_is_made_again_is_another(client, name, same_journals):
    client.create_table(name)
    publish(client, name, {"n": "old"})
    live = client.subscribe(f"table={name}", refresh_seconds=0.05)
    assert next(live).value == {"n": "old"}
    make_again(client, name, same_journals)
    with pytest.raises(TableChangedError, match=r"made again.* To start over"):
        next(live)
    with pytest.raises(TableChangedError, match="made again"):
        subscribe(client, name, start=Position.from_json(live.position().to_json()))
    assert list(rows_of(subscribe(client, name, follow=False), False)) == [{"n": "new"}]


def test_a_position_of_version_1_resumes_but_not_in_a_later_build(client, name):
    [journal] = client.create_table(name).journals
    end = append_unchecked(client, journal, b'{"n":1}\n').end
    publish(client, name, {"n": 2})
    saved = Position.from_json(json.dumps({"journals": {journal: {"offset": end}}, "version": 1}))
    assert list(rows_of(subscribe(client, name, start=saved, follow=False), False)) == [{"n": 2}]
    make_again(client, name, False)
    with pytest.raises(TableChangedError, match="made again"):
        subscribe(client, name, start=saved)


def test_the_same_rows_under_a_new_record_are_the_same_table(client, name):
    client.create_table(name)
    old = find_table(client, name)
    publish(client, name, {"n": 1})
    live = subscribe(client, name)
    next(live)
    spec = old.journals[0].spec
    client.apply(newsreel.JournalSpec(spec.name))
    client.apply(spec)
    wait_until(lambda: find_table(client, name).record.id != old.record.id)
    publish(client, name, {"n": 2})
    assert next(subscribe(client, name, start=live.position())).value == {"n": 2}
    assert next(live).value == {"n": 2}
