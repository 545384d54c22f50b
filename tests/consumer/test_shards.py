"""Specs, their YAML, the `shards` commands, and who does what."""

import contextlib
import json
import random
import re
import shutil
import sqlite3
from pathlib import Path

import pytest

import newsreel
from newsreel import InvalidSpecError, NewsreelError
from newsreel.client.journals import JournalClient
from newsreel.cluster.keyspace.base import Put
from newsreel.consumer import ShardSpec, Source
from newsreel.consumer.coordination.catalog import add_lag, apply_shards, list_shards
from newsreel.consumer.coordination.keys import keys_through
from newsreel.consumer.coordination.roles import Duty, choose_stand_in, duty
from newsreel.consumer.spec import ShardChange, default_id
from newsreel.consumer.spec_yaml import format_shards, parse_shards
from newsreel.model.errors import NewerFormatError, UnavailableError
from newsreel.store import notes
from newsreel.testing import BrokerProcess, Runner, wait_until
from tests.consumer.apps import Count, in_order, keys, running_counts
from tests.consumer.conftest import Setup, shards_of

GAZETTE = """
common:
  recovery_log_prefix: logs/counts
  hint_prefix: /gazette/hints/counts
  hint_backups: 2
  disable_wait_for_ack: true
  ring_buffer_size: 8192
  read_channel_size: 8192
  max_txn_duration: 1m0s
  hot_standbys: 1
  labels:
  - name: region
    value: eu
shards:
- id: one
  comment: The first.
  sources:
  - journal: rides/b
    min_offset: 12
  - journal: rides/a
  max_txn_duration: 0s
- common: {labels: {tier: gold}}
  shards:
  - {id: two, sources: rides/c, hot_standbys: 0, revision: 7}
  - {id: gone, delete: true}
"""


def test_gazettes_yaml_is_read_and_written_back():
    one, two, gone = (found.change for found in parse_shards(GAZETTE, "f"))
    common = {"recovery_log_prefix": "logs/counts", "max_txn_duration": 60}
    sources = [Source("rides/a"), Source("rides/b", 12)]
    assert one.spec == ShardSpec("one", sources, {"region": "eu"}, 1, **common)
    assert two.spec == ShardSpec("two", ["rides/c"], {"region": "eu", "tier": "gold"}, 0, **common)
    assert (one.revision, two.revision, gone.id, gone.spec) == (None, 7, "gone", None)

    specs = [one.spec, two.spec, ShardSpec("007", labels={"no": "1.10"}, min_txn_duration=0)]
    for count in range(1, 4):
        text = format_shards("App", [(spec, 3) for spec in specs[:count]])
        found = [(app, change.spec, change.revision) for app, change, _ in parse_shards(text, "f")]
        assert found == [("App", spec, 3) for spec in specs[:count]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sources: [rides/a]", "f:1: a shard needs an `id`"),
        ("id: a\nhot_standby: 1", "f:2: hot_standby: unknown key. Did you mean 'hot_standbys'?"),
        ("common:\n  hot_standbys: 99\nshards: [{id: a}]", "f:2: common.hot_standbys: 99 is not"),
        ("id: a=b", "f:1: id: shard id 'a=b' holds '='"),
        ("id: ../up", "is not a clean path"),
        ("id: a\nsources: [rides/a, rides/a]", "'rides/a' is listed twice"),
        ("id: a\nsources: [{journal: rides/a, min_offset: -1}]", "-1 is not a whole number"),
        ("id: a\nsources: [{min_offset: 1}]", "a source needs a `journal`"),
        ("id: a\nmax_txn_duration: 5", "'5' is not a duration"),
        ("id: a\nmax_txn_duration: 1s\nmin_txn_duration: 2s", "f:3: min_txn_duration: it is above"),
        ("id: a\nlabels: {id: b}", "the label 'id' is the shard's own"),
        ("shards:\n- id: a\n- id: a", "f:3: shards[1].id: 'a' is also on line 2"),
    ],
)
def test_a_mistake_in_a_spec_is_named_with_its_line(text, expected):
    with pytest.raises(InvalidSpecError, match=re.escape(expected)):
        parse_shards(text, "f")


def test_journals_with_alike_names_get_shards_of_their_own():
    taken = set()
    for journal in ("a/b-1", "a/b=1", "a/b%1", "a/b_1", "é" * 120 + "/" + "x" * 255):
        taken.add(ShardSpec(default_id(journal, taken)).id)
    assert len(taken) == 5


def test_specs_are_applied_edited_restored_and_started_over(setup, cli, tmp_path):
    first, second, third = setup.table(partitions=3).journal_names
    spec = f"{{id: pair, sources: [{first}, {second}], labels: {{size: two}}}}".encode()
    app_option = f"--app={setup.name}"
    assert "created" in cli("shards", "apply", app_option, input=spec)
    app = setup.run(Count)
    app.publish(setup.source, keys(*"abcdefab"), key="key")
    assert in_order(app.output(setup.out)) == in_order(running_counts("abcdefab"))
    [default, pair] = shards_of(app)
    assert (default.spec.journals, pair.spec.journals) == ([third], [first, second])

    for text, expected in [
        (f"{{id: again, sources: {third}}}", "already read by its default shard"),
        (f"{{id: typo, sources: {third}x}}", "no such journal. Create it first. Did you mean"),
        ("{id: pair, recovery_log_prefix: else/where}", "recovery_log_prefix cannot change"),
        ("{id: pair, revision: 1}", "is at revision"),
    ]:
        with pytest.raises(NewsreelError, match=expected):
            setup.apply(*(found.change for found in parse_shards(text, "f")))

    miscased = cli.fails("shards", "apply", f"--app={setup.name.upper()}", input=spec)
    assert f"Write {setup.name!r}" in miscased

    editor = {"VISUAL": "sed -i.old s/two/both/", "TMPDIR": str(tmp_path)}
    assert cli("shards", "edit", app_option, env=editor).split()[3:] == [
        setup.name,
        "pair",
        "updated",
    ]
    wait_until(lambda: app.read(lambda shard: shard.spec.labels)["pair"] == {"size": "both"})
    listed = json.loads(cli("shards", "list", app_option, "-l", "size=both", "-o", "json"))
    assert (listed["id"], listed["state"], listed["error"]) == ("pair", "running", None)
    assert [(one["id"], one["url"]) for one in listed["replicas"]] == [(listed["primary"], app.url)]

    state = app.query("/counts", shard="pair")
    assert first in cli("shards", "restore", app_option, "pair", "copy")
    with contextlib.closing(sqlite3.connect(tmp_path / "copy/state.db")) as copy:
        assert dict(copy.execute("SELECT * FROM counts")) == state
    assert cli("shards", "prune", app_option, "pair").split()[4:6] == [setup.name, "pair"]

    assert "Add --yes" in cli.fails("shards", "retry", app_option, "--rebuild", status=2)
    cli("shards", "retry", app_option, "pair", "--rebuild")
    wait_until(lambda: len(setup.committed()) == 8 + sum(state.values()))
    assert app.query("/counts", shard="pair") == state


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["retry", "a", "--rebuild", "--accept-loss"], "Choose one"),
        (["retry", "--rebuild"], "name the shards"),
        (["list", "a", "-l", "size=two"], "both ids and a selector"),
    ],
)
def test_options_that_contradict_each_other_are_a_usage_error(cli, arguments, expected):
    assert expected in cli.fails("shards", *arguments, status=2)


async def test_pruned_and_lost_ranges_are_no_lag(tmp_path):
    (bucket := tmp_path / "bucket").mkdir()
    with BrokerProcess(tmp_path / "broker", store=bucket) as broker:
        with newsreel.connect(broker.url) as client:
            setup = Setup(client, None)
            setup.table()
            pruned = client.append(setup.journal, b"{}\n" * 100).end
            client.flush(setup.journal)
            wait_until(lambda: notes.read_journal_note(bucket.as_uri(), setup.journal))
        broker.kill()
        shutil.rmtree(broker.data)
        with newsreel.connect(broker.start().url) as client:
            setup.client = client
            assert [one.outcome for one in client.restore()] == ["reset"]
            client.prune(setup.journal, end=pruned)
            after = client.append(setup.journal, b"{}\n" * 4)
            assert after.begin > 1 << 40
            specs = [
                ShardSpec("all", [setup.journal]),
                ShardSpec("late", [Source(setup.journal, after.begin + 3)]),
            ]
            setup.apply(*(ShardChange(spec.id, spec) for spec in specs))
            async with JournalClient(broker.url) as journals:
                shards = await list_shards(keys_through(journals))
                await add_lag(journals, shards)
    assert [shard.lag.bytes for shard in shards] == [12, 9]


def test_a_newer_spec_is_named_and_never_replaced():
    with Runner(type("App", (Count,), {"sources": "table=in"})) as app:
        app.publish("table=in", keys("a"))
        app.catch_up()
        run, host = app._thread.run, app._consumer.host
        newer = Put("App/specs/in/part-000", b'{"version":2}')
        run(host.keys.transact({}, [newer]))
        app.restart()
        host, change = app._consumer.host, ShardChange("in/part-000", None)
        for work in (list_shards(host.keys), apply_shards(host.keys, host.client, "App", [change])):
            with pytest.raises(NewerFormatError, match=r"specs/in/part-000.* format version 2"):
                run(work)
        with pytest.raises(UnavailableError, match="format version 2"):
            run(host.locate(change.id))
        run(host.defaults.refresh())
        assert run(host.keys.get(newer.key)).value == newer.value


def test_applications_on_one_source_keep_apart(setup):
    one, two = (setup.run(Count, name=f"{setup.name}{n}", out=f"{setup.out}{n}") for n in ("", "2"))
    one.publish(setup.source, keys("a", "a"))
    assert one.output(setup.out) == two.output(f"{setup.out}2") == running_counts("aa")
    assert [len(shards_of(app)) for app in (one, two)] == [1, 1]


def test_consume_says_what_is_wrong_before_it_starts(cli, tmp_path):
    Path(tmp_path, "broken.py").write_text("import os\nimport not_installed\n")
    message = cli.start("consume", "broken:App").communicate(timeout=60)[1].decode()
    assert "cannot import broken" in message
    assert 'broken.py", line 2' in message
    assert "No module named 'not_installed'" in message
    assert "there is no module 'absent'" in cli.fails("consume", "absent:App")


def test_one_of_any_live_members_comes_to_lead_and_never_two():
    chance = random.Random(7)
    for _ in range(2000):
        members = list("abcde")
        assigned = chance.sample(members, chance.randint(1, 3))
        ready = set(chance.sample(members, chance.randint(0, 3)))
        holder = chance.choice([None, *(member for member in members if member not in ready)])
        stuck = set(chance.sample(members, chance.randint(0, 5))) - ready
        stand_in = choose_stand_in("shard", assigned, stuck, members)
        assert (stand_in is not None) == (stuck >= set(assigned))
        assert stand_in not in assigned
        duties = {me: duty(me, assigned, holder, ready, stand_in=stand_in) for me in members}
        leaders = [me for me in members if duties[me] is Duty.LEAD]
        if holder is None:
            [heir] = leaders
            assert heir in (ready or [stand_in or assigned[0]])
        else:
            # The primary lets go only to the assigned member, and only once that is up to date.
            assert leaders == ([] if assigned[0] in ready else [holder])
        assert all(duties[me] is not Duty.NONE for me in assigned)
