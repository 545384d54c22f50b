"""Consumers while their sources change: columns, partitions, and being made again."""

import contextlib
import dataclasses
import json

import pytest
from msgspec.structs import replace

from newsreel import InvalidSpecError, JournalSpec, TableChangedError
from newsreel.consumer import Application, JSONFile, QueryError, ShardSpec, Source, query
from newsreel.consumer.runtime.key_shares import followed, share_before_records
from newsreel.consumer.runtime.progress import Checkpoint
from newsreel.consumer.spec import ShardChange
from newsreel.model.table import Cut, TableRecord
from newsreel.testing import Runner, ShardFailedError, wait_until
from tests.consumer.conftest import shards_of
from tests.support.journals import append_unchecked

SCHEMA = {"user": "string", "n": "bigint"}
USERS = [f"u{n}" for n in range(12)]


class Plain(Application):
    """Keeps each user's numbers in the order in which they came."""

    store = JSONFile()

    def consume(self, shard, messages):
        self.keep(shard, [message.value for message in messages])

    def keep(self, shard, rows):
        for row in rows:
            user = row.get("user") or row["name"]
            shard.db[user] = [*shard.db.get(user, []), row["n"]]

    @query("/all")
    def everything(self, shard):
        return dict(shard.db)


class Keyed(Plain):
    @query("/seen/{user}", key="user")
    def seen(self, shard, user: str):
        return shard.db.get(user, [])


@dataclasses.dataclass
class Number:
    n: int


class Typed(Application):
    """It never sees the key."""

    store, message_type = JSONFile(), Number

    def consume(self, shard, messages):
        shard.db["n"] = shard.db.get("n", []) + [message.value.n for message in messages]


class Columns(Application):
    store, columns = JSONFile(), ("n",)

    def consume_arrow(self, shard, batch):
        shard.db["n"] = shard.db.get("n", []) + batch["n"].to_pylist()


@pytest.fixture
def table(setup):
    return f"{setup.name}_in"


@pytest.fixture
def shards(setup, cli):
    def run(*arguments, **options):
        return cli.run("shards", *arguments, "--app", setup.name, **options)

    return run


def fill(setup, n, column="user", keyed=True):
    with setup.client.publisher(setup.source) as publisher:
        for user in USERS:
            publisher.publish({column: user, "n": n}, key=user if keyed else None)


def set_key(client, selector, key):
    specs = [one.spec for one in client.journals(selector)]
    client.apply(*(replace(one, labels=one.labels | {"key-column": key}) for one in specs))


def running(setup, base, **settings):
    settings = {"name": setup.name, "sources": setup.source} | settings
    return Runner(type("App", (base,), settings), setup.client.url)


def seen(runner):
    return {user: runner.query(f"/seen/{user}", after="head") for user in USERS}


def each(*numbers):
    return {user: list(numbers) for user in USERS}


def test_growth_is_refused_until_the_application_is_forgotten(setup, client, table, shards):
    client.create_table(table, schema=SCHEMA, key="user", partitions=2)
    fill(setup, 1)
    with running(setup, Keyed) as runner:
        assert seen(runner) == each(1)
        assert "is running" in shards("forget", "--yes", status=1)[1]
    said = f"cannot gain partitions.*'{setup.name}'.*shards forget --app {setup.name}"
    with pytest.raises(InvalidSpecError, match=said):
        client.alter_table(table, partitions=3)
    with pytest.raises(InvalidSpecError, match="cannot change its key"):
        set_key(client, setup.source, "n")
    assert len(client.table(table).journals) == 2

    shards("forget", "--yes")
    client.alter_table(table, partitions=3)
    fill(setup, 2)
    client.alter_table(table, partitions=5, rename={"user": "name"})
    with running(setup, Keyed) as runner:
        assert seen(runner) == each(1, 2)
        fill(setup, 3, "name")
        runner.restart()
        assert seen(runner) == each(1, 2, 3)
        assert sum(map(len, runner.query("/all", shard="*").values())) == len(USERS)


@pytest.mark.parametrize("base", [Typed, Columns])
def test_sifting_needs_no_key_from_the_application_and_meets_a_bad_record_once(
    setup, client, table, base
):
    client.create_table(table, schema=SCHEMA, key="user", partitions=2)
    rows = [{"user": user, "n": n} for n, user in enumerate(USERS)]
    for count in (3, 3):
        with client.publisher(setup.source) as publisher:
            for row in rows:
                publisher.publish(row)
        if len(client.table(table).journals) < count:
            append_unchecked(client, setup.journal, b"not json\n")
            client.alter_table(table, partitions=count)
    runner = setup.run(base, dead_letters=setup.dead, batch_size=1)
    states = runner.read(lambda shard: shard.db.get("n", []))
    assert sorted(n for state in states.values() for n in state) == sorted([*range(12)] * 2)
    assert all(state.count(n) == 2 for state in states.values() for n in state)
    assert len(runner.output(setup.dead)) == 1


def test_sifting_survives_restarts_and_a_transaction_that_spans_the_cut(setup, client, table):
    client.create_table(table, schema=SCHEMA, key="user", partitions=2)
    fill(setup, 1)
    with client.publisher(setup.source) as publisher, publisher.transaction():
        for user in USERS:
            publisher.publish({"user": user, "n": 2})
        publisher.flush()
        client.alter_table(table, partitions=3)
        fill(setup, 3)
        runner = setup.run(Keyed)
        assert seen(runner) == each(1, 3)
        runner.restart()
    fill(setup, 4)
    assert seen(runner) == each(1, 3, 2, 4)
    assert [list(one.read_through) for one in wait_for_progress(runner)] == [
        [name] for name in client.table(table).journals
    ]


def wait_for_progress(runner):
    """Once no shard reads the others' partitions any more."""

    def listed():
        found = shards_of(runner)
        return all(len(one.read_through) == 1 for one in found) and found

    return wait_until(listed)


def test_a_shard_with_every_partition_gets_the_new_ones(setup, client, table):
    client.create_table(table, schema=SCHEMA, key="user")
    fill(setup, 1)
    with running(setup, Keyed) as runner:
        assert seen(runner) == each(1)
        client.alter_table(table, partitions=2)
        fill(setup, 2)
        ends = [f"{name}:{client.head(name).offset}" for name in client.table(table).journals]
        assert runner.query("/all", shard=setup.shard, after=ends) == each(1, 2)
        assert seen(runner) == each(1, 2)
    for n in (3, 4):
        client.alter_table(table, partitions=n)
        fill(setup, n)
    runner = setup.run(Keyed)
    assert seen(runner) == each(1, 2, 3, 4)
    [shard] = shards_of(runner)
    assert shard.spec.journals == list(client.table(table).journals)


def test_a_shard_that_was_applied_by_hand_asks_for_the_new_partitions(setup, client, table):
    journals = client.create_table(table, schema=SCHEMA, key="user", partitions=2).journals
    setup.apply(ShardChange("all", ShardSpec("all", journals)))
    fill(setup, 1)
    runner = setup.run(Keyed, sources="")
    runner.catch_up()
    journals = client.alter_table(table, partitions=3).journals
    fill(setup, 2)
    with pytest.raises(QueryError, match="Add them to its sources"):
        seen(runner)
    setup.apply(ShardChange("all", ShardSpec("all", journals)))
    runner.catch_up()
    assert seen(runner) == each(1, 2)


def test_an_empty_table_may_grow_under_running_shards(setup, client, table):
    client.create_table(table, schema=SCHEMA, key="user", partitions=2)
    runner = setup.run(Keyed)
    runner.catch_up()
    client.alter_table(table, partitions=3)
    fill(setup, 1)
    runner.catch_up()
    assert seen(runner) == each(1)
    assert len(shards_of(runner)) == 3


def test_a_key_that_only_publishers_know_keeps_a_table_from_growing(setup, client, table, shards):
    client.create_table(table, schema=SCHEMA, partitions=2)
    with running(setup, Plain) as runner:
        fill(setup, 1)
        assert runner.query("/all", key="u0")["u0"] == [1]
        with pytest.raises(InvalidSpecError, match=f"'{setup.name}'.*the label key-column"):
            client.alter_table(table, partitions=3)
    shards("forget", "--yes")
    client.alter_table(table, partitions=3)
    fill(setup, 2)
    with running(setup, Plain) as runner, pytest.raises(ShardFailedError, match="no key column"):
        runner.catch_up()
    shards("forget", "--yes")
    set_key(client, setup.source, "user")
    states = setup.run(Plain).query("/all", shard="*").values()
    assert sorted(item for state in states for item in state.items()) == sorted(each(1, 2).items())


def test_a_lone_shard_gets_the_new_partitions_if_publishers_go_by_key(setup, client, table):
    client.create_table(table, schema=SCHEMA)
    fill(setup, 1)
    runner = setup.run(Plain)
    runner.catch_up()
    client.alter_table(table, partitions=3)
    fill(setup, 2)
    runner.catch_up()
    assert list(runner.query("/all", shard="*").values()) == [each(1, 2)]


def test_a_table_of_latest_rows_counts_as_keyed(setup, client, table):
    labels = {"table": table, "latest-per": "user"}
    client.apply(*(JournalSpec(f"{table}/part-00{n}", labels=labels) for n in range(2)))
    fill(setup, 1, keyed=False)
    setup.run(Plain).catch_up()
    with pytest.raises(InvalidSpecError, match="cannot gain partitions"):
        client.alter_table(table, partitions=3)


def test_rows_from_before_a_tables_record_count_as_keyed_once_a_writer_has_a_key(
    setup, client, table
):
    specs = [JournalSpec(f"{table}/part-00{n}") for n in range(2)]
    client.apply(*specs)
    for spec in specs:
        client.append(spec.name, b'{"user":"u0","n":1}\n')
    client.apply(*(replace(spec, labels={"table": table}) for spec in specs))
    runner = setup.run(Plain)
    runner.catch_up()
    client.alter_table(table, partitions=3)
    runner.catch_up()
    fill(setup, 2)
    with pytest.raises(ShardFailedError, match="no key column"):
        runner.catch_up()


@pytest.mark.parametrize("key", ["u0", None])
def test_a_consumers_output_says_whether_it_goes_by_key(setup, client, table, key):
    class Forwarding(Plain):
        def keep(self, shard, rows):
            shard.publish(f"table={table}_out", rows[0], key=key)

    client.create_table(table, schema=SCHEMA)
    client.create_table(f"{table}_out", schema=SCHEMA)
    fill(setup, 1)
    setup.run(Forwarding).catch_up()
    [journal] = client.journals(f"table={table}_out")
    assert client.head(journal.name).offset
    assert journal.table.has_keys == (key is not None)


def test_with_no_key_a_table_grows_and_no_query_is_routed_by_one(setup, client, table, shards):
    client.create_table(table, schema=SCHEMA, partitions=2)
    fill(setup, 1, keyed=False)
    with running(setup, Plain) as runner:
        assert isinstance(runner.query("/all", key="u0"), dict)
        client.alter_table(table, partitions=3)
        # No row with a key lies before the cut, so these do not stop the shards.
        fill(setup, 2)
        states = runner.query("/all", shard="*").values()
        assert sum(len(numbers) for state in states for numbers in state.values()) == 24
        for user in USERS:
            with pytest.raises(QueryError, match="lie in several shards"):
                runner.query("/all", key=user)
    with running(setup, Keyed) as runner, pytest.raises(ShardFailedError, match="no key column"):
        runner.catch_up()
    with pytest.raises(InvalidSpecError, match="the label key-column"):
        client.alter_table(table, partitions=4)
    shards("forget", "--yes")
    set_key(client, setup.source, "user")
    client.alter_table(table, partitions=4)
    assert seen(setup.run(Keyed)) == each(1, 2)


def test_sifting_stops_at_a_gap_until_its_source_has_a_min_offset(setup, client, table):
    first, _ = client.create_table(table, schema=SCHEMA, key="user", partitions=2).journals
    ends = []
    for n in (1, 2, 3):
        fill(setup, n)
        client.flush(first)
        ends.append(client.head(first).offset)
    lost = {message.value["user"] for message in client.subscribe(f"name={first}", follow=False)}
    assert client.prune(first, begin=ends[0], end=ends[1])
    client.alter_table(table, partitions=3)
    runner = setup.run(Keyed)
    wait_until(lambda: [one.state for one in shards_of(runner)] == ["failed"] * 3)
    assert f"min_offset to {ends[1]}, in the shard" in shards_of(runner)[2].failure.error
    setup.apply(ShardChange(setup.shard, ShardSpec(setup.shard, [Source(first, ends[1])])))
    runner.restart()
    assert seen(runner) == {user: [1, 3] if user in lost else [1, 2, 3] for user in USERS}


def test_shards_stop_when_a_partition_is_removed_and_a_rebuild_mends_them(
    setup, client, table, shards
):
    *_, last = client.create_table(table, schema=SCHEMA, key="user", partitions=3).journals
    fill(setup, 1)
    gone = {message.value["user"] for message in client.subscribe(f"name={last}", follow=False)}
    runner = setup.run(Keyed)
    runner.catch_up()
    client.delete(last)
    setup.apply(ShardChange(last.replace("=", "-"), None))
    fill(setup, 2)
    with pytest.raises(ShardFailedError, match="state is of other keys"):
        runner.catch_up()
    for user in USERS:
        with pytest.raises(QueryError, match="retry --rebuild"):
            runner.query(f"/seen/{user}", after="head")
    shards("retry", "--rebuild", "--yes")
    wanted = {user: [2] if user in gone else [1, 2] for user in USERS}

    def answers():
        with contextlib.suppress(QueryError):
            return seen(runner)

    assert wait_until(answers) == wanted


@pytest.mark.parametrize("same_journals", [False, True])
def test_nothing_is_answered_from_or_added_to_a_deleted_tables_state(
    setup, client, table, same_journals
):
    client.create_table(table, schema=SCHEMA)
    journal = client.journal(setup.journal)
    fill(setup, 1)
    runner = setup.run(Plain)
    assert runner.query("/all") == each(1)
    client.delete_table(table)
    with pytest.raises(QueryError, match="does not exist"):
        runner.query("/all", shard="*", after="head")
    if same_journals:
        client.apply(journal.spec)
    else:
        new = client.create_table(table, schema=SCHEMA).journals
        setup.apply(ShardChange(setup.shard, ShardSpec(setup.shard, new)))
    fill(setup, 2)
    runner.restart()
    with pytest.raises(QueryError, match="made again"):
        runner.query("/all", shard="*", after=[])


def test_a_shard_that_is_stuck_answers_until_its_table_goes(setup, client, table):
    client.create_table(table)
    fill(setup, 1)
    fill(setup, 2, "other")
    runner = setup.run(Plain)
    with pytest.raises(ShardFailedError, match="KeyError"):
        runner.catch_up()
    assert runner.query("/all", after=[]) == each(1)
    client.delete_table(table)
    with pytest.raises(QueryError, match="does not exist"):
        runner.query("/all", after=[])


class Rows(Application):
    store = JSONFile()

    def consume_arrow(self, shard, batch):
        shard.db["last"] = batch.to_pylist()[-1]


@pytest.mark.parametrize("schema", [{"a": "bigint"}, None])
def test_a_running_shard_takes_up_new_columns(setup, client, table, schema):
    client.create_table(table, schema=schema)
    runner = setup.run(Rows)
    for row in ({"a": 1}, {"a": 2, "b": "x"}):
        if schema and "b" in row:
            client.alter_table(table, add={"b": "string"})
        runner.publish(setup.source, [row])
        assert runner.read(lambda shard: shard.db["last"]) == {setup.shard: row}


@pytest.mark.parametrize("base", [Typed, Columns])
def test_a_renamed_column_stops_a_shard_and_makes_no_dead_letters(setup, client, table, base):
    client.create_table(table, schema=SCHEMA)
    fill(setup, 1)
    runner = setup.run(base, dead_letters=setup.dead)
    runner.catch_up()
    client.alter_table(table, rename={"n": "m"})
    runner.publish(setup.source, [{"user": "u0", "m": 2}])
    with pytest.raises(ShardFailedError, match="is now named 'm'"):
        runner.catch_up()
    assert setup.committed(setup.dead) == []


def test_state_from_before_tables_had_records_follows_only_if_no_keys_moved():
    saved = {"version": 1, "value": {"sources": {"t/0": {"offset": 8}}}}
    assert Checkpoint.decode(json.dumps(saved).encode(), "s").shares == {}
    record = TableRecord(name="t", id="x", key="k", partitions=("t/0", "t/1"))
    share = share_before_records(record, ["t/0"])
    assert followed(share, record, ["t/0"], False) == share
    # It grew and shrank again, and meanwhile keys went elsewhere.
    cuts = (Cut(2, 2, "k", {"t/0": 8}), Cut(4, 3, "k", {"t/0": 16}))
    record = replace(record, version=5, cuts=cuts)
    for old in (share, share_before_records(record, ["t/0"])):
        with pytest.raises(TableChangedError, match="other keys"):
            followed(old, record, ["t/0"], False)
