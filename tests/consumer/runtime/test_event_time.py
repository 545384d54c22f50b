import contextlib
import datetime
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from newsreel import InvalidInputError, connect
from newsreel.consumer import Application, EventTime, JSONFile, ShardSpec
from newsreel.consumer.runtime import transactions
from newsreel.consumer.spec import ShardChange
from newsreel.testing import BrokerProcess, ShardFailedError, wait_until
from tests.consumer.conftest import Setup

GAP = 10


def seconds(moment):
    return moment and moment.timestamp()


class Sessions(Application):
    """Publishes all that happens. A key's timer rings GAP seconds after its last message."""

    store = JSONFile()
    event_time = EventTime("at", lateness=3)

    def consume(self, shard, messages):
        for message in messages:
            self.note(shard, message.value["key"], message.value["at"])

    def note(self, shard, key, at):
        shard.publish(self.out, {"event": ["saw", key, at, seconds(shard.watermark)]})
        shard.set_event_timer(key, at + GAP)

    def on_timer(self, shard, name):
        shard.publish(
            self.out, {"event": ["rang", name, seconds(shard.due), seconds(shard.watermark)]}
        )


class ArrowSessions(Sessions):
    consume = Application.consume

    def consume_arrow(self, shard, batch):
        for row in batch.to_pylist():
            self.note(shard, row["key"], row["at"])


def expected(arrivals, sources=(0,), lateness=3, step=1):
    """What a plain loop over (source, key, time) gives."""
    newest, timers, watermark, events = dict.fromkeys(sources), {}, None, []
    for source, key, at in arrivals:
        newest[source] = max(at, newest[source] or at)
        if None not in newest.values():
            goal = (min(newest.values()) - lateness) // step * step
            if watermark is None or goal > watermark:
                for due, name in sorted((due, name) for name, due in timers.items() if due <= goal):
                    watermark = max(due, watermark or due)
                    events.append(["rang", name, timers.pop(name), watermark])
                watermark = goal
        events.append(["saw", key, at, watermark])
        timers[key] = at + GAP
    return events


def events(setup):
    return [row["event"] for row in setup.committed()]


def send(setup, arrivals):
    lines = "".join(json.dumps({"key": key, "at": at}) + "\n" for _, key, at in arrivals)
    setup.client.append(f"{setup.name}_in/part={arrivals[0][0]:03}", lines.encode())


def one_shard(setup, partitions):
    journals = setup.table(partitions=partitions).journal_names
    setup.apply(ShardChange("all", ShardSpec("all", tuple(journals))))


def random_appends(seed, sources):
    rng, now, appends = random.Random(seed), 1000, []
    for _ in range(25):
        source = rng.choice(sources)
        times = [(now := now + rng.randrange(4)) - rng.choice([0, 0, 2, 20]) for _ in range(8)]
        appends.append([(source, f"k{rng.randrange(12)}", at) for at in times[: rng.randint(1, 8)]])
    return appends


@pytest.mark.parametrize("sources", [(0,), (0, 1, 2)])
def test_timers_ring_in_the_same_places_live_and_in_any_replay(setup, sources, monkeypatch):
    # So that it commits between timers, in the midst of a batch.
    monkeypatch.setattr(transactions, "_RINGS_AT_A_TIME", 1)
    one_shard(setup, len(sources))
    appends = random_appends(len(sources), sources)
    live = setup.run(Sessions, max_txn_duration=0.001)
    for number, append in enumerate(appends):
        send(setup, append)
        if number % 8 == 3:
            live.restart()
        if number % 4 == 0:
            live.catch_up()
    live.catch_up()
    wanted = expected([one for append in appends for one in append], sources)
    assert events(setup) == wanted
    assert sum(event[0] == "rang" for event in wanted) > 10

    for base, settings in [(Sessions, {"batch_size": 3}), (ArrowSessions, {})]:
        replay = Setup(setup.client, setup._stack)
        journals = tuple(one.name for one in setup.client.journals(setup.source))
        replay.apply(ShardChange("all", ShardSpec("all", journals)))
        replay.run(base, sources="", **settings).catch_up()
        assert events(replay) == wanted


@pytest.mark.parametrize("base", [Sessions, ArrowSessions])
def test_a_shard_that_fails_among_a_batchs_timers_goes_on_from_there(setup, base, monkeypatch):
    def on_timer(self, shard, name):
        time.sleep(0.002)
        if name == "k7" and broken:
            raise OSError("not now")
        Sessions.on_timer(self, shard, name)

    monkeypatch.setattr(transactions, "_RINGS_AT_A_TIME", 1)
    broken = True
    setup.table()
    arrivals = [(0, f"k{n}", 100) for n in range(9)] + [(0, "x", 200), (0, "y", 201)]
    send(setup, arrivals)
    app = setup.run(base, on_timer=on_timer, max_txn_duration=0.001)
    with pytest.raises(ShardFailedError, match="on_timer raised OSError"):
        app.catch_up()
    assert events(setup)[-1][0] == "rang"
    app.restart()
    broken = False
    app.catch_up()
    assert events(setup) == expected(arrivals)


SLOW_DISK = """
import asyncio, pathlib
from newsreel.broker.replication.primary import Primary

def held_late(primary, *news, held=Primary._held):
    if primary._journal.name.endswith("_in/part=000") and primary.state.in_flight_bytes:
        pathlib.Path(__file__).with_name("sequenced").touch()
        asyncio.get_running_loop().call_later(0.5, held, primary, *news)
    else:
        held(primary, *news)

Primary._held = held_late
"""


def test_a_record_that_is_slow_to_commit_keeps_its_place_among_the_sources(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK)
    with (
        BrokerProcess(tmp_path / "broker", env={"PYTHONPATH": str(tmp_path)}) as broker,
        connect(broker.url) as client,
        contextlib.ExitStack() as stack,
    ):
        setup = Setup(client, stack)
        one_shard(setup, 2)
        app = setup.run(Sessions)
        app.catch_up()
        arrivals = [(0, "slow", 100), (1, "quick", 101)]
        with ThreadPoolExecutor() as pool:
            pool.submit(send, setup, arrivals[:1])
            wait_until((tmp_path / "sequenced").exists)
            send(setup, arrivals[1:])
        app.catch_up()
        assert events(setup) == expected(arrivals, (0, 1))


def test_with_a_step_batches_stay_whole_within_it(setup):
    def consume_arrow(self, shard, batch):
        sizes.append(len(batch))
        assert batch["at"].type == pa.timestamp("us", "UTC")
        assert shard.watermark == batch["at"][0].as_py().replace(second=0)

    sizes = []
    setup.table(1, {"at": "timestamp"})
    lines = (f'{{"at":"2026-01-01T00:{n // 60:02}:{n % 60:02}Z"}}\n' for n in range(150))
    setup.client.append(setup.journal, "".join(lines).encode())
    by_minute = EventTime("at", step="1m")
    setup.run(ArrowSessions, consume_arrow=consume_arrow, event_time=by_minute).catch_up()
    assert sizes == [60, 60, 30]


def test_a_silent_source_holds_the_watermark_until_it_is_idle(setup):
    one_shard(setup, 2)
    arrivals = [(0, "a", 100), (0, "b", 200)]
    send(setup, arrivals)
    setup.run(Sessions).catch_up()
    assert [event[3] for event in events(setup)] == [None, None]

    def run_one_that_gives_up():
        other = Setup(setup.client, setup._stack)
        journals = tuple(one.name for one in setup.client.journals(setup.source))
        other.apply(ShardChange("all", ShardSpec("all", journals)))
        other.run(Sessions, sources="", event_time=EventTime("at", lateness=3, idle=0.2))
        return other

    live = run_one_that_gives_up()
    wait_until(lambda: ["rang", "a", 110, 110] in events(live))
    send(setup, [(1, "c", 150)])
    replay = run_one_that_gives_up()
    wait_until(lambda: len(events(live)) >= 4 <= len(events(replay)))
    assert events(live)[:4] == events(replay)[:4]
    assert events(live)[3][:3] == ["saw", "c", 150]


def test_by_default_a_records_own_time_counts_and_a_test_can_raise_the_watermark(setup):
    def consume(self, shard, messages):
        for message in messages:
            assert shard.watermark == message.time
            shard.set_event_timer(message.value["key"], message.time + hour * message.value["in"])

    hour = datetime.timedelta(hours=1)
    app = setup.run(Sessions, consume=consume, event_time=EventTime())
    app.publish(setup.source, [{"key": "soon", "in": 0}, {"key": "far", "in": 2}])
    app.advance("3h")
    assert events(setup) == []
    app.publish(setup.source, [{"key": "near", "in": 1}])
    app.catch_up()
    assert [event[1] for event in events(setup)] == ["soon"]
    to = datetime.datetime.now(datetime.UTC) + 1.5 * hour
    app.advance_watermark(to)
    assert [event[1] for event in events(setup)] == ["soon", "near"]
    app.restart()
    assert app.read(lambda shard: (shard.watermark, list(shard.timers))) == {
        setup.shard: (to, ["far"])
    }


def test_a_table_may_grow_under_a_shard_with_event_time(setup):
    table = f"{setup.name}_in"
    setup.client.create_table(table, schema={"key": "string", "at": "bigint"}, key="key")
    app = setup.run(Sessions, event_time=EventTime("at"))
    names = [f"k{n}" for n in range(12)]
    app.publish(setup.source, [{"key": name, "at": 100} for name in names])
    app.catch_up()
    setup.client.alter_table(table, partitions=3)
    app.publish(setup.source, [{"key": name, "at": 200} for name in names])
    wait_until(lambda: sum(event[0] == "saw" for event in events(setup)) == 24)
    assert app.read(lambda shard: seconds(shard.watermark)) == {setup.shard: 200}


def test_a_message_with_a_wrong_time_is_set_aside_and_moves_nothing(setup):
    app = setup.run(Sessions, dead_letters=setup.dead)
    times = [100, time.time() + 1e6, time.time() * 1000, "5m", 101]
    app.publish(setup.source, [{"key": "a", "at": at} for at in times] + [{"key": "none"}])
    reasons = [row["reason"] for row in app.output(setup.dead)]
    wanted = ["too far ahead", "not milliseconds", "Invalid isoformat", "KeyError"]
    assert [one for one, reason in zip(wanted, reasons, strict=True) if one in reason] == wanted
    assert events(setup) == expected([(0, "a", 100), (0, "a", 101)])


@pytest.mark.parametrize(("base", "rings"), [(Sessions, 1), (Sessions, 99), (ArrowSessions, 1)])
def test_a_dead_letter_rings_its_timers_wherever_the_commits_fall(setup, base, rings, monkeypatch):
    def note(self, shard, key, at):
        if key == "bad":
            raise ValueError("no")
        Sessions.note(self, shard, key, at)

    monkeypatch.setattr(transactions, "_RINGS_AT_A_TIME", rings)
    setup.table()
    arrivals = [(0, f"k{n}", 100) for n in range(9)] + [(0, "bad", 200), (0, "late", 101)]
    send(setup, arrivals)
    app = setup.run(base, note=note, dead_letters=setup.dead, max_txn_duration=0.001)
    assert [json.loads(row["record"])["key"] for row in app.output(setup.dead)] == ["bad"]
    assert events(setup) == [event for event in expected(arrivals) if event[1] != "bad"]


@pytest.mark.parametrize("settings", [{"of": 3}, {"lateness": -1}, {"idle": 0}, {"step": "soon"}])
def test_wrong_settings_are_refused(settings):
    with pytest.raises(InvalidInputError, match="EventTime"):
        EventTime(**settings)
