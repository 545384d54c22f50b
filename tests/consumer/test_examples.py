import collections
import datetime
import random
import sys
from pathlib import Path

import psycopg
import pytest

from newsreel.consumer import Postgres
from newsreel.consumer.definition import load_application
from newsreel.tables.making import ensure_table
from newsreel.testing import BrokerProcess, Runner, ShardFailedError, wait_until
from newsreel.testing.postgres import PostgresServer
from tests.consumer.conftest import shards_of
from tests.support.journals import append_unchecked

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """The examples' tables have plain names, so they get a broker to themselves."""
    with BrokerProcess(tmp_path_factory.mktemp("examples") / "broker") as broker:
        yield broker.url


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda target: load_application(f"{ROOT}/examples/{target}")


def test_word_counts(broker, example):
    chance, words = random.Random(1), ["to", "be", "or", "not", "that's", "été", "the"]
    lines = [chance.choices(words, k=8) for _ in range(300)]
    expected = collections.Counter(word for line in lines for word in line)
    with (
        Runner(example("word_counts/words.py:Split"), broker) as split,
        Runner(example("word_counts/words.py:Count"), broker) as count,
    ):
        split.publish("table=lines", [{"text": ", ".join(line).upper()} for line in lines])
        split.catch_up()
        assert {word: count.query(f"/words/{word}") for word in words} == expected
        assert count.query("/words/nobler") == 0
        by_shard = count.query("/words", prefix="t", shard="*")
    assert len(by_shard) == 4
    found = {word: n for counts in by_shard.values() for word, n in counts.items()}
    assert found == {word: expected[word] for word in ("to", "that's", "the")}


def test_bike_trips(broker, example):
    def trip(start, end, origin, destination):
        day = datetime.datetime(2024, 2, 1, tzinfo=datetime.UTC)
        times = (day + datetime.timedelta(minutes=minute) for minute in (start, end))
        stations = {"start_station_id": origin, "end_station_id": destination}
        return dict(zip(("started_at", "ended_at"), times, strict=True)) | stations

    with Runner(example("bike_trips/trips.py:RoundTrips"), broker) as app:
        app.publish("table=trips", [trip(0, 10, 1, 2), trip(5, 15, 2, 1), trip(20, 50, 3, 3)])
        app.catch_up()
        app.restart()
        later = [trip(60, 70, 2, 1), {"started_at": "soon"}, trip(2000, 2010, 1, 2)]
        app.publish("table=trips", [*later, trip(2100, 2130, 2, 1)])
        assert app.output("table=round_trips") == [
            {"home": 3, "destination": 3, "minutes": 30},
            {"home": 1, "destination": 2, "minutes": 70},
            {"home": 1, "destination": 2, "minutes": 130},
        ]
        assert app.query("/busiest", limit=1) == [{"home": 1, "destination": 2, "round_trips": 2}]
        assert [row["record"] for row in app.output("table=bad_trips")] == [
            '{"started_at":"soon"}\n'
        ]


def test_a_view_in_postgres_waits_out_a_database_that_is_down(broker, example, alone):
    orders = [{"product": f"p{n % 5}", "cents": n} for n in range(100)]
    sales = example("postgres_view/sales.py:Sales")
    with PostgresServer() as server:
        dsn = server.new_database()
        sales.store = Postgres(dsn)
        with Runner(sales, broker) as app:
            ensure_table(app.client, "orders", {"product": "string", "cents": "int"}, partitions=2)
            app.publish("table=orders", orders[:50], key="product")
            app.catch_up()
            server.kill()
            app.publish("table=orders", orders[50:], key="product")
            with pytest.raises(ShardFailedError, match=r"(?i)connect"):
                app.catch_up()
            server.start()
            wait_until(lambda: [shard.state for shard in shards_of(app)] == ["running"] * 2, 60)
            app.catch_up()
            # Its `open` runs again, with a statement, and must not hide the bad record.
            append_unchecked(app.client, "orders/part=000", b"not json\n")
            for _ in range(2):
                with pytest.raises(ShardFailedError, match="the record does not decode"):
                    app.catch_up()
        retry = ("shards", "retry", "--app=Sales", "--rebuild", "--yes", f"--broker={broker}")
        assert "only if its row in newsreel_checkpoints was deleted" in alone(*retry)
        with psycopg.connect(dsn) as connection:
            rows = connection.execute("SELECT * FROM sales ORDER BY product").fetchall()
    assert rows == [(f"p{n}", 20, sum(range(n, 100, 5))) for n in range(5)]
