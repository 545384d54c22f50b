import json
import types

import pytest

from newsreel import FragmentSpec
from newsreel.consumer import (
    Application,
    JSONFile,
    QueryError,
    RocksDB,
    ShardSpec,
    Source,
    SQLite,
    Store,
    query,
)
from newsreel.consumer.runtime import failures
from newsreel.consumer.runtime.failures import BackOff, describe
from newsreel.consumer.spec import ShardChange
from newsreel.formats import undecoded
from newsreel.testing import ShardFailedError, wait_until
from tests.consumer.apps import Count, in_order, keys, running_counts
from tests.consumer.conftest import shards_of
from tests.support.journals import append_unchecked


def raise_if_bad(self, shard, message):
    if "bad" in message.value:
        raise ValueError("ошибка \udc80\x1b[31m" * (message.value["bad"] // 16))


def apply(setup, spec):
    setup.apply(ShardChange(spec.id, spec))


def test_a_message_that_raises_20_mb_stops_only_its_shard_until_a_retry(setup, cli, caplog):
    setup.table(partitions=2)
    offset = setup.client.append(setup.journal, b'{"key":"a"}\n' * 50).end
    setup.client.append(setup.journal, b'{"key":"a","bad":20000000}\n{"key":"b"}\n')
    app = setup.run(Count, after=raise_if_bad)
    with pytest.raises(ShardFailedError, match=f"at offset {offset}: ValueError: ошибка"):
        app.catch_up()
    setup.client.append(f"{setup.name}_in/part=001", b'{"key":"z"}\n')
    wait_until(lambda: {"key": "z", "n": 1} in setup.committed())
    assert [row for row in setup.committed() if row["key"] != "z"] == running_counts("a" * 50)

    wait_until(lambda: shards_of(app)[0].read_through == {setup.journal: offset})
    _, failed, running = cli("shards", "list", "--app", setup.name).splitlines()
    assert failed.split()[1:5] == [setup.shard, "failed", "2", "records,"]
    assert f"{setup.journal} record 50 at offset {offset}: ValueError: ошибка" in failed
    assert len(failed) < 1000
    assert "\x1b" not in failed
    assert running.split()[2] == "running"
    assert max(len(record.getMessage()) for record in caplog.records) < 5000

    # A long back-off shows that it is the command which ends it.
    host = app._consumer.host
    wait_until(
        lambda: (
            setattr(host.back_offs[setup.shard], "_pause", 3600)
            or host.back_offs[setup.shard].seconds_left > 100
        )
    )
    host.definition.cls.after = Count.after
    assert "retrying" in cli("shards", "retry", "--app", setup.name)
    wait_until(lambda: [shard.state for shard in shards_of(app)] == ["running"] * 2)
    assert app.query("/counts", shard=setup.shard) == {"a": 51, "b": 1}


class InDict(Application):
    """Counts in a store whose rollback replaces its handle, and in memory too."""

    seen = 0

    def consume(self, shard, messages):
        for message in messages:
            self.seen += 1
            if "odd" in message.value:
                shard.set_aside(message, "it is odd")
            raise_if_bad(self, shard, message)

    def end_transaction(self, shard):
        shard.db["n"], self.seen = shard.db.get("n", 0) + self.seen, 0


@pytest.mark.parametrize("store", [JSONFile(), RocksDB()], ids=["json", "rocksdb"])
def test_bad_messages_are_set_aside_once_and_leave_no_trace_in_the_state(setup, store):
    lines = [b"{}\n", b'{"bad":99}\n', b'{"bad":99}\n', b"{}\n", b"\xffnot json\n", b'{"odd":1}\n']
    setup.table()
    append_unchecked(setup.client, setup.journal, b"".join(lines))
    app = setup.run(InDict, store=store, dead_letters=setup.dead)
    app.catch_up()
    app.restart()
    dead = app.output(setup.dead)
    assert [(row["offset"], row["record"]) for row in dead] == [
        (3, '{"bad":99}'),
        (14, '{"bad":99}'),
        (28, "\\xffnot json\n"),
        (38, '{"odd":1}'),
    ]
    assert [row["reason"][:10] for row in dead] == ["ValueError"] * 2 + ["the record", "it is odd"]
    assert {(row["shard"], row["journal"]) for row in dead} == {(setup.shard, setup.journal)}
    assert app.read(lambda shard: shard.db["n"]) == {setup.shard: 3}
    assert shards_of(app)[0].failure is None


def test_a_record_over_the_limit_is_set_aside(setup, monkeypatch):
    monkeypatch.setattr(undecoded, "MAX_FRAME_BYTES", 2 << 20)
    setup.table()
    append_unchecked(setup.client, setup.journal, b"{}\n" + b"x" * (3 << 20) + b"\n{}\n")
    app = setup.run(InDict, store=JSONFile(), dead_letters=setup.dead)
    app.catch_up()
    [dead] = app.output(setup.dead)
    assert (dead["offset"], dead["record"]) == (3, "x" * (1 << 20))
    assert "over the limit" in dead["reason"]
    assert app.read(lambda shard: shard.db["n"]) == {setup.shard: 2}


def test_dead_letters_never_go_back_to_their_own_source(setup):
    app = setup.run(Count, dead_letters=setup.source)
    app.publish(setup.source, [{}])
    with pytest.raises(ShardFailedError, match=r"set aside there again.* KeyError"):
        app.catch_up()
    assert setup.committed(setup.source) == [{}]


def test_a_row_of_an_arrow_batch_is_set_aside(setup):
    class Dividing(Application):
        store = JSONFile()

        def consume_arrow(self, shard, batch):
            for n in batch["n"].to_pylist():
                shard.publish(self.out, {"n": 6 // n})

    setup.table(schema={"n": "int"})
    append_unchecked(setup.client, setup.journal, b'{"n":1}\n{"n":0}\n{"n":"x"}\n{"n":3}\n')
    app = setup.run(Dividing, dead_letters=setup.dead)
    assert app.output(setup.out) == [{"n": 6}, {"n": 2}]
    assert [json.loads(row["record"]) for row in app.output(setup.dead)] == [{"n": 0}, {"n": "x"}]


@pytest.mark.parametrize("error", [ConnectionError("a service is down"), SystemExit(3)])
def test_an_error_that_is_no_fault_of_the_message_is_retried_not_set_aside(setup, error):
    errors = [error] * 3

    def after(self, shard, message):
        if errors:
            raise errors.pop()

    setup.table()
    app = setup.run(Count, after=after, dead_letters=setup.dead)
    app.publish(setup.source, keys("a", "a"))
    wait_until(lambda: setup.committed() == running_counts("aa"))
    assert app.output(setup.dead) == []
    wait_until(lambda: shards_of(app)[0].state == "running")


def test_a_record_that_does_not_decode_is_named_and_min_offset_passes_it(setup):
    setup.table()
    append_unchecked(setup.client, setup.journal, b'{"key":"a"}\n{"key":\n{"key":"b"}\n')
    app = setup.run(Count)
    with pytest.raises(ShardFailedError, match="at offset 12: the record does not decode"):
        app.catch_up()
    assert setup.committed() == running_counts("a")
    apply(setup, ShardSpec(setup.shard, [Source(setup.journal, 20)]))
    wait_until(lambda: len(setup.committed()) > 1 and shards_of(app)[0].state == "running")
    assert app.output(setup.out) == running_counts("ab")


def test_output_of_a_failed_transaction_is_rolled_back_not_left_open(setup):
    def after(self, shard, message):
        shard.publish(self.out, {"large": "x" * 200_000})
        raise ValueError

    app = setup.run(Count, after=after)
    app.publish(setup.source, keys("a"))
    with pytest.raises(ShardFailedError):
        app.catch_up()

    def open_transactions():
        with setup.client.subscribe(setup.out, follow=False) as subscription:
            assert list(subscription) == []
            [position] = subscription.position()._journals.values()
        assert position.offset > 200_000
        return [one for one in position.producers if one.begin >= 0]

    wait_until(lambda: not open_transactions())


def test_a_table_that_is_made_again_is_not_counted_into_the_old_state(setup):
    table = setup.table()
    app = setup.run(Count)
    app.publish(setup.source, keys("a"))
    app.catch_up()
    setup.client.delete_table(table.name)
    [journal] = setup.table().journal_names
    setup.client.append(journal, b'{"key":"a"}\n')
    wait_until(lambda: len(setup.committed()) == 2)
    assert setup.committed() == running_counts("a") * 2


def test_a_missing_source_and_pruned_input_stop_the_shard_with_the_remedy(setup):
    [journal] = setup.table(fragment=FragmentSpec(length=1024)).journals
    app = setup.run(Count)
    app.publish(setup.source, keys("a"))
    app.catch_up()
    apply(setup, ShardSpec(setup.shard, [setup.journal], disable=True))
    wait_until(lambda: shards_of(app)[0].state == "disabled")
    end = setup.client.append(setup.journal, b'{"key":"lost"}\n' * 200).end
    setup.client.flush(setup.journal)
    setup.client.prune(setup.journal, end=end)
    setup.client.append(setup.journal, b'{"key":"b"}\n')
    apply(setup, ShardSpec(setup.shard, [setup.journal]))
    with pytest.raises(ShardFailedError, match=f"offset 12: .* pruned.* min_offset to {end}"):
        app.catch_up()
    apply(setup, ShardSpec(setup.shard, [Source(setup.journal, end)]))
    wait_until(lambda: setup.committed() == running_counts("ab"))

    setup.client.delete(journal.name)
    failure = wait_until(lambda: shards_of(app)[0].state == "failed" and shards_of(app)[0].failure)
    assert f"the source {setup.journal!r} does not exist" in str(failure)


@pytest.mark.parametrize("hook", ["open", "end_transaction", "on_timer"])
def test_a_hook_that_raises_is_named_and_commits_nothing(setup, hook):
    broken = True

    def fail(self, shard, *_):
        getattr(Count, hook)(self, shard, *_)
        if broken and (hook == "open" or shard.journal):
            shard.publish(self.out, {"from": hook})
            raise RuntimeError("oops")

    setup.table()
    setup.client.append(setup.journal, b'{"key":"a"}\n')
    app = setup.run(Count, after=lambda _, shard, __: shard.set_timer("now", 0), **{hook: fail})
    with pytest.raises(ShardFailedError, match=f"{hook} raised RuntimeError: oops"):
        app.catch_up()
    assert setup.committed() == []
    broken = False
    wait_until(lambda: shards_of(app)[0].state == "running" and setup.committed())
    assert app.output(setup.out) == running_counts("a")


@pytest.mark.parametrize("store", [JSONFile(), SQLite(), RocksDB()], ids=["json", "sql", "rocks"])
def test_open_may_write_again_after_a_bad_record_and_a_change_of_spec(setup, store):
    class Opening(Application):
        def open(self, shard):
            if isinstance(store, SQLite):
                shard.db.execute("CREATE TABLE IF NOT EXISTS t (n); INSERT INTO t VALUES (1)")
            else:
                shard.db["opened"] = shard.db.get("opened", 0) + 1

        def consume(self, shard, messages):
            shard.publish(self.out, {})

    setup.table()
    append_unchecked(setup.client, setup.journal, b"not json\n{}\n")
    app = setup.run(Opening, store=store)
    for _ in range(2):
        with pytest.raises(ShardFailedError, match="at offset 0: the record does not decode"):
            app.catch_up()
    [local] = app._consumer.host.local_shards.values()
    apply(setup, ShardSpec(setup.shard, [Source(setup.journal, 9)]))
    wait_until(lambda: setup.committed() == [{}])
    assert not local.ended


def test_a_query_that_breaks_the_store_is_refused_and_the_shard_recovers(setup):
    @query("/write")
    def write(self, shard):
        shard.db["n"] = 99

    app = setup.run(InDict, store=RocksDB(), write=write)
    app.publish(setup.source, [{}])
    with pytest.raises(QueryError, match="written outside a transaction") as caught:
        app.query("/write")
    assert caught.value.status == 503
    wait_until(lambda: app._consumer.host.back_offs[setup.shard].count)
    assert app.read(lambda shard: shard.db["n"]) == {setup.shard: 1}


def test_a_shard_that_keeps_failing_in_one_process_moves_to_another(setup, monkeypatch):
    class FullDisk(Store):
        def attach(self, context):
            raise OSError("no space left on device")

    monkeypatch.setattr(failures, "_FAILURES_UNTIL_STUCK", 2)
    setup.table(partitions=2)
    sick, well = setup.run(Count, store=FullDisk()), setup.run(Count)
    well.publish(setup.source, keys(*"abcd"), key="key")
    wait_until(lambda: in_order(setup.committed()) == running_counts("abcd"))
    wait_until(lambda: [shard.state for shard in shards_of(sick)] == ["running"] * 2)
    assert [sick.query(f"/counts/{key}", after="head") for key in "abcd"] == [1] * 4


def test_a_selector_that_matches_no_output_fails_the_shard(setup):
    app = setup.run(Count, out="region=nowhere", dead_letters=setup.dead)
    app.publish(setup.source, keys("a"))
    with pytest.raises(ShardFailedError, match="no journal matches the selector 'region=nowhere'"):
        app.catch_up()


def test_pauses_double_up_to_a_minute(monkeypatch):
    monkeypatch.setattr(failures, "time", types.SimpleNamespace(monotonic=lambda: 0.0))
    back_off, pauses = BackOff(), []
    for _ in range(10):
        back_off.fail(None)
        pauses.append(back_off.seconds_left)
    assert pauses == [0.25, 0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    back_off.hurry()
    assert not back_off.seconds_left


def test_an_error_that_cannot_be_printed_is_still_named():
    class UnprintableError(Exception):
        def __str__(self):
            raise RuntimeError

    assert describe(UnprintableError()) == "UnprintableError"


def test_a_record_that_does_not_decode_is_named_by_its_number(setup):
    setup.table()
    append_unchecked(setup.client, setup.journal, b'{"key":"a"}\n\n{"key":"b"}\nnot json\n')
    with pytest.raises(ShardFailedError, match="record 2 at offset 25: the record does not"):
        setup.run(Count).catch_up()
