import contextlib
import datetime
import json
import os
import pty

import pytest

from newsreel.client.blocking import inner
from newsreel.consumer import Application, EventTime, JSONFile
from newsreel.consumer.coordination.catalog import list_shards
from newsreel.consumer.coordination.keys import keys_through
from newsreel.consumer.coordination.reports import Reports
from newsreel.consumer.coordination.rewinds import await_rewinds, rewind_shards
from newsreel.testing import Runner, ShardFailedError, wait_until
from tests.consumer.apps import Count, keys, running_counts
from tests.consumer.conftest import shards_of
from tests.consumer.coordination.test_failover import Fleet
from tests.consumer.runtime.test_table_changes import SCHEMA, Keyed, each, fill, seen
from tests.consumer.stores import DOCUMENTED, Tally, store  # noqa: F401


def rewind(setup, to=None, reset=False, wait=60):
    client, thread = inner(setup.client)
    all_keys = keys_through(client)
    shards = thread.run(list_shards(all_keys, setup.name))
    thread.run(rewind_shards(all_keys, shards, to and round(to.timestamp() * 1e6), reset))
    return thread.run(await_rewinds(all_keys, shards, wait))


def time_of(setup, id):
    messages = setup.client.subscribe(setup.source, follow=False)
    [time] = [message.time for message in messages if message.value.get("id") == id]
    return time


def counted(app, setup):
    return [(row["id"], row["n"]) for row in app.output(setup.out)]


def test_state_and_timers_are_kept_or_reset_once_in_every_store(setup, store, monkeypatch):  # noqa: F811
    app = setup.run(Tally, store=store)
    for id in (1, 2, 3):
        app.publish(setup.source, [{"id": id, "timers": 150}])
    app.catch_up()

    assert rewind(setup, time_of(setup, 2))[0].rewind is None
    assert app.query("/state") == {"n": 5, "timers": 450}

    # As when its primary dies between the rewind's commit and the removal of the request.
    with monkeypatch.context() as patch:
        patch.setattr(Reports, "_rewind_operations", lambda *_: [])
        rewind(setup, time_of(setup, 3), reset=True, wait=0)
        wait_until(lambda: len(setup.committed()) == 6)
        app.restart()
        assert app.query("/state") == {"n": 1, "timers": 150}
        assert shards_of(app)[0].rewind
    app.restart()
    wait_until(lambda: shards_of(app)[0].rewind is None)
    assert counted(app, setup) == [(1, 1), (2, 2), (3, 3), (2, 4), (3, 5), (3, 1)]


def test_a_time_within_a_transaction_takes_all_of_it(setup):
    app = setup.run(Tally, store=JSONFile())
    app.publish(setup.source, [{"id": 1}])
    with setup.client.publisher(setup.source) as publisher, publisher.transaction():
        publisher.publish({"id": 10})
        head = setup.client.head(setup.journal).offset
        publisher.flush()
        wait_until(lambda: setup.client.head(setup.journal).offset > head)
        for id in (2, 3):
            app.publish(setup.source, [{"id": id}])
        publisher.publish({"id": 11})
    app.catch_up()
    rewind(setup, time_of(setup, 3), reset=True)
    assert counted(app, setup)[5:] == [(3, 1), (10, 2), (11, 3)]


def test_the_command_says_what_it_will_do_asks_and_rewinds_a_stopped_shard(setup, cli):
    settings = {"name": setup.name, "sources": setup.source, "out": setup.out}
    with Runner(type("App", (Count,), settings), setup.client.url) as app:
        app.publish(setup.source, keys(*"aab"))
        app.catch_up()

    spec = f"{{id: {setup.shard}, sources: [{{journal: {setup.journal}, min_offset: 0}}]}}"
    out, err = cli.run("shards", "apply", "--app", setup.name, input=spec.encode())
    assert b"updated, not rewound" in out
    assert f"newsreel shards rewind {setup.shard}" in err

    command = ("shards", "rewind", setup.shard, "--to")
    assert "--state keep or --state reset" in cli.fails(*command, "beginning", "--yes", status=2)
    asked = cli.fails(*command, "1h", "--state=keep", status=2)
    for part in ("reads 3 of its records again", "State and timers are kept", "Output", "--yes"):
        assert part in asked
    assert "in the future" in cli.fails(*command, "2999-01-01", "--yes", status=2)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"both\nreset\ny\n")
    assert "rewinds when it starts" in cli(*command, "beginning", stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    listed = json.loads(cli("shards", "list", setup.shard, "-o", "jsonl"))
    assert listed["rewind"] == {"to": "beginning", "state": "reset"}

    with Runner(type("App", (Count,), settings), setup.client.url) as app:
        assert app.query("/counts") == {"a": 2, "b": 1}
    rewind(setup)
    assert "cancelled" in cli("shards", "rewind", setup.shard, "--cancel")
    assert setup.run(Count).query("/counts") == {"a": 2, "b": 1}
    assert setup.committed() == running_counts("aab") * 2


def test_a_failed_shard_can_be_moved_past_its_record_and_forgets_the_failure(setup, cli):
    app = setup.run(Tally, store=JSONFile())
    for value in ({"id": 1}, {"no id": 2}, {"id": 3}):
        app.publish(setup.source, [value])
    with pytest.raises(ShardFailedError, match=r"record 1 at offset \d+: KeyError"):
        app.catch_up()
    wait_until(lambda: shards_of(app)[0].read_through.get(setup.journal))
    to = time_of(setup, 3).isoformat()
    out, err = cli.run("shards", "rewind", setup.shard, "--to", to, "--state=keep", "--yes")
    assert (b"rewound" in out, "SKIPS 1 " in err) == (True, True)
    assert counted(app, setup) == [(1, 1), (3, 2)]
    assert shards_of(app)[0].failure is None


def test_a_reset_needs_on_reset_where_the_state_is_the_applications_own(setup, cli, tmp_path):
    shared = DOCUMENTED["SharedDict"](tmp_path / "shared.db")
    app = setup.run(Tally, store=shared, on_reset=Application.on_reset)
    app.publish(setup.source, [{"id": 1}])
    app.catch_up()
    command = ("shards", "rewind", setup.shard, "--to=beginning", "--state=reset", "--yes")
    assert "on_reset" in cli.fails(*command)
    [shard] = rewind(setup, reset=True)
    assert "on_reset" in shard.failure.error
    rewind(setup)
    assert counted(app, setup) == [(1, 1), (1, 2)]


def test_a_store_that_is_embedded_under_another_name_needs_no_on_reset(setup, cli):
    app = setup.run(Tally, store=type("Mine", (JSONFile,), {})(), on_reset=Application.on_reset)
    app.publish(setup.source, [{"id": 1}])
    app.catch_up()
    cli("shards", "rewind", setup.shard, "--to=beginning", "--state=reset", "--yes")
    assert counted(app, setup) == [(1, 1), (1, 1)]


@pytest.mark.parametrize("settings", [{}, {"event_time": EventTime()}], ids=["plain", "merged"])
def test_shards_that_began_after_a_cut_sift_their_keys_again(setup, settings):
    table = setup.client.create_table(f"{setup.name}_in", schema=SCHEMA, key="user", partitions=2)
    fill(setup, 1)
    before_cut = datetime.datetime.now(datetime.UTC)
    fill(setup, 2)
    setup.client.alter_table(table.name, partitions=3)
    fill(setup, 3)
    after_cut = datetime.datetime.now(datetime.UTC)
    fill(setup, 4)
    app = setup.run(Keyed, **settings)
    assert seen(app) == each(1, 2, 3, 4)
    rewind(setup, before_cut, reset=True)
    assert seen(app) == each(2, 3, 4)
    rewind(setup, after_cut)
    assert seen(app) == each(2, 3, 4, 4)
    rewind(setup, reset=True)
    fill(setup, 5)
    app.restart()
    assert seen(app) == each(1, 2, 3, 4, 5)


@pytest.mark.long
def test_a_rewind_takes_effect_once_though_the_primary_is_frozen(setup, tmp_path):
    setup.table()
    with contextlib.ExitStack() as stack:
        fleet = Fleet(setup, tmp_path, stack)
        fleet.start("a", "b", standbys=1)
        old, new = (fleet.processes[id] for id in fleet.settled(standbys=1)[0])
        setup.client.append(setup.journal, b'{"key":"a"}\n' * 3)
        assert old.query("/counts/a", after="head") == 3
        old.pause()
        assert rewind(setup, reset=True)[0].rewind is None
        old.resume()
        fleet.settled(standbys=1)
        assert new.terminate() == 0
        assert old.query("/counts/a", after="head") == 3
    assert setup.committed() == running_counts("aaa") * 2
