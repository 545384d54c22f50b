"""Journals that leave a table with their rows, and come back."""

import asyncio
import itertools
import secrets
import shutil

import pytest
from msgspec.structs import replace

import newsreel
from newsreel import Change, InvalidSpecError, JournalSpec, NotAllowedError
from newsreel.client.blocking import inner
from newsreel.client.journals import JournalClient
from newsreel.cluster.keyspace.base import Put
from newsreel.model import envelope
from newsreel.model.table import outside_tables
from newsreel.model.table_changes import respecified
from newsreel.testing import BrokerProcess
from newsreel.testing.waiting import wait_until
from tests.broker.catalog.test_migration import store as put

KEYS = range(8)


@pytest.fixture
def client(newsreel_broker):
    with newsreel.connect(newsreel_broker.url) as client:
        yield client


@pytest.fixture
def name():
    return f"t{secrets.token_hex(5)}"


def publish(client, name, **values):
    with client.publisher(f"table={name}") as publisher:
        for key in KEYS:
            publisher.publish({"id": key, **values})


def by_key(client, name, **options):
    rows = {key: [] for key in KEYS}
    for message in client.subscribe(f"table={name}", follow=False, **options):
        rows[message.value["id"]].append(message.value)
    return rows


def with_history(client, name, framing="jsonl"):
    schema = {"id": "int", "a": "int", "b": "string"}
    client.create_table(name, schema=schema, key="id", partitions=2, framing=framing)
    publish(client, name, a=1, b="dropped")
    client.alter_table(name, rename={"a": "n"}, drop="b", add={"b": "string"}, partitions=3)
    publish(client, name, n=2, b="new")
    return [journal.spec for journal in client.journals(f"table={name}")]


def apply(client, changes, at_once=True):
    changes = list(changes)
    for some in [changes] if at_once else [[one] for one in changes]:
        client.apply(*some)


def delete(client, specs, at_once=True):
    apply(client, (Change(spec.name, None) for spec in specs), at_once)


@pytest.mark.parametrize(
    ("framing", "at_once"),
    [
        ("jsonl", True),
        ("jsonl", False),
        ("csv", True),
        ("csv", False),
        ("protobuf", True),
        ("avro", False),
    ],
)
@pytest.mark.parametrize("deleted", [True, False])
def test_the_way_back_gives_the_same_rows(client, name, framing, at_once, deleted):
    specs = with_history(client, name, framing)
    old, rows = client.table(name), by_key(client, name)
    assert [(row["n"], row.get("b")) for row in rows[0]] == [(1, None), (2, "new")]
    if deleted:
        delete(client, specs, at_once)
    apply(client, map(outside_tables, specs), at_once)
    apply(client, (JournalSpec(spec.name, {"table": name}) for spec in specs), at_once)
    new = client.table(name)
    assert (new.schema, new.key, new.framing) == (old.schema, "id", framing)
    assert new.id != old.id
    assert by_key(client, name) == rows
    publish(client, name, n=3)
    assert {tuple(row["n"] for row in own) for own in by_key(client, name).values()} == {(1, 2, 3)}


@pytest.mark.parametrize("ends", [True, False])
def test_rows_of_a_partition_that_was_away_come_before_later_ones(client, name, ends):
    specs = with_history(client, name)
    specs.reverse()
    delete(client, specs[:1])
    publish(client, name, n=3)
    client.alter_table(name, rename={"n": "m"})
    if ends:
        delete(client, specs[1:])
    back = specs if ends else specs[:1]
    apply(client, map(outside_tables, back))
    apply(client, (JournalSpec(spec.name, {"table": name}) for spec in back))
    publish(client, name, m=4)
    orders = {tuple(row["m"] for row in own) for own in by_key(client, name).values()}
    assert orders == {(1, 2, 3, 4)}


def test_an_empty_partition_may_return_first(client, name):
    with_history(client, name)
    client.alter_table(name, partitions=4)
    specs, rows = [one.spec for one in client.journals(f"table={name}")], by_key(client, name)
    delete(client, specs)
    apply(client, map(outside_tables, specs))
    apply(client, reversed(specs), at_once=False)
    assert by_key(client, name) == rows


def test_cuts_move_to_another_name_only_by_the_way_back(client, name):
    client.create_table(name, key="id", partitions=2)
    publish(client, name, n=1)
    client.alter_table(name, partitions=3)
    publish(client, name, n=2)
    specs, rows = [one.spec for one in client.journals(f"table={name}")], by_key(client, name)
    moved = [replace(spec, labels=spec.labels | {"table": f"{name}b"}) for spec in specs]
    with pytest.raises(InvalidSpecError, match="in order"):
        apply(client, moved)
    apply(client, map(outside_tables, specs))
    apply(client, moved)
    assert by_key(client, f"{name}b") == rows


def test_what_would_not_be_exact_is_refused(client, name):
    specs = with_history(client, name)
    rows = by_key(client, name)
    delete(client, specs)
    apply(client, map(outside_tables, specs))
    with pytest.raises(NotAllowedError, match="label `table` back"):
        client.append(specs[0].name, b'{"b":"hidden"}\n')
    client.append(specs[0].name, b"\n")
    with pytest.raises(InvalidSpecError, match="'a' was dropped or renamed"):
        apply(client, (replace(spec, schema={"id": "int", "a": "int"}) for spec in specs))
    client.apply(JournalSpec(f"{name}/other", {"table": name}))
    with pytest.raises(InvalidSpecError, match="would be misread"):
        apply(client, specs)
    apply(client, (JournalSpec(spec.name, {"table": f"{name}b"}) for spec in specs))
    assert by_key(client, f"{name}b") == rows


def test_rows_do_not_return_to_a_column_that_would_round_them(client, name):
    away = client.create_table(name, schema={"n": "bigint"}, partitions=2).journals[0]
    client.append(away, b'{"n":9007199254740993}\n')
    client.delete(away)
    client.alter_table(name, widen={"n": "double"})
    with pytest.raises(InvalidSpecError, match="round"):
        client.apply(JournalSpec(away, {"table": name}))


def test_the_record_outlives_the_keyspace_and_goes_with_the_rows(tmp_path):
    store = tmp_path / "store"

    def notes():
        return list(store.glob(".newsreel/tables/*/*.json"))

    def broker(data):
        return BrokerProcess(tmp_path / data, store=store)

    with broker("lost") as lost, newsreel.connect(lost.url) as client:
        specs, erased = with_history(client, "kept"), with_history(client, "erased")
        rows = by_key(client, "kept")
        delete(client, specs + erased)
        assert lost.terminate() == 0
    shutil.rmtree(tmp_path / "lost")
    with broker("new") as new, newsreel.connect(new.url) as client:
        inner(client).call(JournalClient.restore)
        assert len(notes()) == 2
        client.delete_table("erased")
        wait_until(lambda: len(notes()) == 1)
        apply(client, map(outside_tables, specs))
        apply(client, specs)
        assert by_key(client, "kept", skip_gaps=True) == rows
        client.delete_table("kept")
        wait_until(lambda: not notes())


def test_readers_wait_until_a_returning_partition_is_measured(tmp_path):
    with BrokerProcess(tmp_path / "data") as broker:
        with newsreel.connect(broker.url) as client:
            staying, _, away = with_history(client, "rides")
            client.delete(away.name)
            publish(client, "rides", n=3)
            record = client.journal(staying.name).table
        assert broker.terminate() == 0
        # As if its broker had died between taking it back and resuming the table.
        paused = respecified(record, [away], (), True)
        cut = replace(paused.next_cut, offsets=paused.next_cut.offsets | {away.name: 0})
        values = {f"journals/{away.name}": away, "tables/rides": replace(paused, next_cut=cut)}
        asyncio.run(put(broker, [Put(key, envelope.encode(one)) for key, one in values.items()]))
        with newsreel.connect(broker.start().url) as client:
            with pytest.raises(newsreel.UnavailableError, match="taking a partition back"):
                by_key(client, "rides")
            with client.subscribe("table=rides") as live:
                rows = [message.value for message in itertools.islice(live, 3 * len(KEYS))]
    assert {tuple(row["n"] for row in rows if row["id"] == key) for key in KEYS} == {(1, 2, 3)}
