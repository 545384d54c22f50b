import datetime
import json
import random
import sqlite3

import pytest
import rocksdict

from newsreel.consumer import Application, JSONFile, RocksDB, SQLite, query
from newsreel.consumer.runtime import timers as timers_module
from newsreel.consumer.runtime.progress import Checkpoint
from newsreel.consumer.runtime.timers import Timers
from newsreel.consumer.state.timers import journal
from newsreel.consumer.state.timers.sqlite import SQLiteTimers
from newsreel.consumer.state.timers.table import CLOCKS, Stored
from newsreel.testing import ShardFailedError, wait_until
from tests.consumer.stores import DOCUMENTED, KINDS, make_store

START = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)


class Alarms(Application):
    """`set` has names with their seconds after START."""

    def consume(self, shard, messages):
        for value in (message.value for message in messages):
            for name, seconds in value.get("set", {}).items():
                shard.set_timer(name, START + datetime.timedelta(seconds=seconds))
            for name in value.get("cancel", ()):
                shard.cancel_timer(name)
            if "raise" in value:
                raise ValueError("no")

    def on_timer(self, shard, name):
        shard.publish(self.out, {"name": name})

    @query("/timers")
    def some(self, shard, body: list[str]):
        return len(shard.timers), [shard.timers[name] for name in body]


def advance_to(app, seconds):
    [now] = app.read(lambda shard: shard.now).values()
    app.advance(START + datetime.timedelta(seconds=seconds) - now)


def timers_of(app):
    [timers] = app.read(lambda shard: shard.timers).values()
    some = [*timers][::100]
    assert app.query("/timers", some) == [len(timers), [timers[name] for name in some]]
    return {name: round(at - START.timestamp()) for name, at in timers.items()}


def in_turn(timers):
    return [{"name": name} for name in sorted(timers, key=lambda name: (timers[name], name))]


@pytest.mark.parametrize("seed", range(0, 20, 3))
def test_random_changes_commits_and_rollbacks_match_a_dict(seed, monkeypatch):
    monkeypatch.setattr(timers_module, "MAX_RECENT", 4)
    monkeypatch.setattr(timers_module, "PAGE", 3)
    rng, db = random.Random(seed), sqlite3.connect(":memory:")
    table, checkpoint, committed, model = SQLiteTimers(db.cursor), Checkpoint(), {}, {}
    timers = Timers(table, Stored(), {})
    names = ["", "\0", "a", "a\0", "é", "\U0001f600", "\uffff", *map(str, range(seed * 2))]
    for _ in range(1500):
        name, clock, at = rng.choice(names), rng.choice(CLOCKS), rng.randrange(-5, 10)
        match rng.choices(["set", "cancel", "ring", "commit", "undo"], [10, 2, 4, 2, 0.3])[0]:
            case "set":
                timers.set(name, clock, at)
                model[name] = clock, at
            case "cancel":
                timers.cancel(name)
                model.pop(name, None)
            case "ring":
                due = [(t, one) for one, (c, t) in model.items() if c == clock and t <= at]
                assert not due or timers.earliest(clock) <= min(due)[0]
                assert timers.due(clock, at) == min(due, default=None)
                if due:
                    timers.cancel(min(due)[1])
                    del model[min(due)[1]]
            case "commit":
                timers.prepare_commit()
                encoded = checkpoint.with_timers(timers.stored, timers.recent).encode()
                checkpoint, committed = Checkpoint.decode(encoded, "s"), dict(model)
            case "undo":
                timers = Timers(table, checkpoint.stored_timers, checkpoint.recent_timers())
                model = dict(committed)
        assert (len(timers), bool(timers)) == (len(model), bool(model))
        assert timers == {name: at / 1e6 for name, (_, at) in model.items()}
    db.close()


@pytest.mark.parametrize("kind", [*KINDS, "raw RocksDB"])
def test_thousands_ring_once_and_in_order_through_restarts_and_rollbacks(setup, request, kind):
    rng = random.Random(1)
    app = setup.run(Alarms, store=make_store(kind, request), dead_letters=setup.dead)
    model = {f"k\0é{n}": 100 * rng.randrange(1, 20) for n in range(3000)}
    app.publish(setup.source, [{"set": model}])
    app.catch_up()
    moved, cancelled = dict.fromkeys(rng.sample(sorted(model), 300), 700), sorted(model)[:150]
    undone = {"set": dict.fromkeys(map(str, range(200)), 100), "cancel": list(model), "raise": 1}
    app.publish(setup.source, [{"set": moved}, undone, {"cancel": cancelled}])
    model = {name: at for name, at in (model | moved).items() if name not in cancelled}
    assert timers_of(app) == model
    app.restart()
    advance_to(app, 1050)
    assert setup.committed() == in_turn({name: at for name, at in model.items() if at < 1050})
    app.restart()
    assert timers_of(app) == {name: at for name, at in model.items() if at > 1050}
    advance_to(app, 3000)
    app.restart()
    assert (app.output(setup.out), timers_of(app)) == (in_turn(model), {})


@pytest.mark.parametrize("kind", ["SQLite", "RocksDB", "JSONFile", "own"])
def test_what_a_commit_writes_follows_the_timers_that_changed(setup, request, kind):
    app = setup.run(Alarms, store=make_store(kind, request))
    app.publish(setup.source, [{"set": {f"key {n:05}": n for n in range(20_000)}}])

    def written():
        app.catch_up()
        logs = (one.name for one in setup.client.journals() if f"/{setup.name}/" in one.name)
        return sum(setup.client.head(name).offset for name in logs)

    before = written()
    for first in (0, 150, 300):
        app.publish(setup.source, [{"set": {f"key {first + n:05}": 5 for n in range(150)}}])
        after = written()
    assert after - before < before / 8
    if kind == "own":
        with sqlite3.connect(app._definition.cls.store.path) as file:
            assert file.execute("SELECT length(checkpoint) FROM shards").fetchone()[0] < 1000
        file.close()


def test_a_journal_of_timers_stays_short_and_is_never_done_without(setup, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SLACK_CHANGES", 0)
    app = setup.run(Alarms, store=DOCUMENTED["SharedDict"](tmp_path / "shared.db"))
    name = f"recovery/{setup.name}/{setup.shard}=timers"
    for round in range(8):
        app.publish(setup.source, [{"set": dict.fromkeys(map(str, range(200)), round)}])
        app.catch_up()
        # As a deposed primary may.
        setup.client.append(name, b'{"version":1,"value":{"author":"x","timers":{"0":null}}}\n')
        setup.client.flush(name)
    wait_until(lambda: setup.client.journal(name).first)
    app.restart()
    assert timers_of(app) == dict.fromkeys(map(str, range(200)), 7)
    setup.client.prune(name, end=setup.client.head(name).offset)
    app.restart()
    with pytest.raises(ShardFailedError, match="has 200 timers, but"):
        app.catch_up()


def test_the_thousand_timers_of_a_first_release_checkpoint_go_on(setup, tmp_path):
    store = DOCUMENTED["SharedDict"](tmp_path / "shared.db")
    model = {f"old {n}": 100 * (n % 7) for n in range(1000)}
    timers = {name: START.timestamp() + at for name, at in model.items()}
    old = json.dumps({"version": 1, "value": {"timers": timers}}).encode()
    with sqlite3.connect(store.path) as file:
        file.execute(DOCUMENTED["TABLE"])
        row = (f"{setup.name}/{setup.shard}", old)
        file.execute("INSERT INTO shards VALUES (?, 1, '{}', ?)", row)
    file.close()
    setup.table()
    app = setup.run(Alarms, store=store)
    assert timers_of(app) == model
    app.restart()
    advance_to(app, 1000)
    assert setup.committed() == in_turn(model)


def test_a_restored_rocksdb_with_timers_opens_as_the_manual_says(setup, cli, tmp_path):
    app = setup.run(Alarms, store=RocksDB(), open=lambda _, shard: shard.db.put("mine", 1))
    app.publish(setup.source, [{"set": dict.fromkeys(map(str, range(200)), 1)}])
    app.catch_up()
    cli("shards", "restore", setup.shard, tmp_path / "copy")
    with rocksdict.Rdict(str(tmp_path / "copy"), rocksdict.Options()) as copy:
        assert dict(copy.items()) == {"mine": 1}


def test_a_timer_that_repeats_rings_at_each_step_of_an_advance(setup):
    class Ticking(Application):
        store = JSONFile()

        def consume(self, shard, messages):
            shard.set_timer("tick", "10m")

        def on_timer(self, shard, name):
            assert shard.now == shard.due
            shard.publish(self.out, {"at": shard.now.timestamp()})
            shard.set_timer("tick", "10m")

    app = setup.run(Ticking)
    app.publish(setup.source, [{}])
    app.advance("5m")
    assert setup.committed() == []
    app.advance("1h")
    times = [row["at"] for row in setup.committed()]
    assert [round(at - times[0]) for at in times] == [0, 600, 1200, 1800, 2400, 3000]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda shard: shard.set_timer("t", datetime.datetime(2030, 1, 1)), "no zone"),
        (lambda shard: shard.set_timer("\udc80", 1), "name is text"),
        (lambda shard: shard.set_event_timer("t", 1), "give the class `event_time"),
    ],
)
def test_a_mistaken_timer_fails_the_shard_and_blames_no_message(setup, mistake, message):
    settings = {"store": SQLite(), "dead_letters": setup.dead}
    app = setup.run(Alarms, consume=lambda _, shard, __: mistake(shard), **settings)
    app.publish(setup.source, [{}])
    with pytest.raises(ShardFailedError, match=message):
        app.catch_up()
