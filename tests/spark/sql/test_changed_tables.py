"""SQL, sessions and the format over tables that change, in a real Spark."""

import asyncio

import pytest
from msgspec.structs import replace
from pyspark.errors import PySparkException, StreamingQueryException

import newsreel.spark
from newsreel.cli.sql.shell import completions
from newsreel.client.blocking import BlockingJournalClient
from newsreel.cluster.keyspace.base import Put
from newsreel.cluster.keyspace.sqlite import SqliteKeyspace
from newsreel.model import envelope
from newsreel.model.errors import InvalidInputError
from newsreel.model.spec import JournalSpec
from newsreel.spark.sql import catalog, frames
from newsreel.tables.latest import latest_label
from newsreel.testing import BrokerProcess
from tests.spark.support import alter_table, make_table, publish, remake


def rows(frame):
    return sorted(map(tuple, frame.collect()))


def test_a_session_follows_columns_off_plain_files_and_through_a_remake(
    spark, client, name, monkeypatch
):
    session = newsreel.spark.session(client.url)
    [journal] = make_table(client, name, {"id": "bigint", "city": "string", "gone": "int"})
    publish(client, name, [{"id": 1, "city": "Oslo", "gone": 7}])
    client.flush(journal)
    assert session.sql(f"SELECT city FROM {name}").inputFiles()
    loaded = spark.read.format("newsreel").load(name)

    def alter_first(*arguments, heads_of=frames.heads_of):
        monkeypatch.undo()
        change = {"rename": {"city": "town"}, "add": {"city": "string", "gone": "string"}}
        alter_table(client, name, drop=("gone",), **change)
        publish(client, name, [{"id": 2, "town": "Rome", "city": "Lazio", "gone": "no"}])
        return heads_of(*arguments)

    monkeypatch.setattr(frames, "heads_of", alter_first)
    expected = [(1, "Oslo", None, None), (2, "Rome", "Lazio", "no")]
    assert rows(session.sql(f"SELECT * FROM {name}")) == expected
    assert rows(session.table(name).drop("part")) == expected
    with pytest.raises(PySparkException, match=r"renamed to 'town'.*Load the table again"):
        loaded.collect()

    remake(client, name, {"n": "int"})
    publish(client, name, [{"n": 3}])
    assert rows(session.sql(f"SELECT * FROM {name}")) == [(3,)]


def test_a_filter_on_a_folder_brings_no_replaced_row_back(spark, client, name):
    session = newsreel.spark.session(client.url)
    make_table(client, name, {"id": "int", "v": "int"}, key="id", labels=latest_label(["id"]))
    for v in (1, 2):
        alter_table(client, name, v)
        publish(client, name, ({"id": id, "v": v} for id in range(10)))
    assert rows(session.sql(f"SELECT v, count(*) FROM {name} GROUP BY v")) == [(2, 10)]
    assert rows(session.sql(f"SELECT DISTINCT v FROM {name} WHERE part = '000'")) == [(2,)]


def test_a_stream_stops_at_a_new_column_and_has_it_once_loaded_again(spark, client, name, tmp_path):
    def run(stream):
        writer = stream.writeStream.foreachBatch(lambda batch, _: seen.extend(rows(batch)))
        writer = writer.option("checkpointLocation", str(tmp_path)).trigger(availableNow=True)
        writer.start().awaitTermination()

    seen = []
    make_table(client, name)
    stream = spark.readStream.format("newsreel").load(name)
    alter_table(client, name, add={"city": "string"})
    publish(client, name, [{"id": 1, "city": "Oslo"}])
    with pytest.raises(StreamingQueryException, match="has gained the column 'city'"):
        run(stream)
    run(spark.readStream.format("newsreel").load(name))
    assert seen == [(1, "Oslo")]


def test_a_broken_table_leaves_the_others_to_sql(spark, tmp_path):
    async def overwrite(values):
        keyspace = await SqliteKeyspace.open(broker.data / "keyspace.db")
        await keyspace.transact({}, [Put(*pair) for pair in values.items()])
        await keyspace.close()

    def sql(text):
        return rows(catalog.query(spark, client, text))

    odd = JournalSpec("odd/a", {"table": "odd"}, schema={"n": "int"})
    values = {
        "journals/odd/a": envelope.encode(odd),
        "journals/odd/b": envelope.encode(replace(odd, name="odd/b", schema={"n": "date"})),
        "tables/newer": b'{"version":99}',
    }
    with BrokerProcess(tmp_path / "data") as broker, BlockingJournalClient(broker.url) as client:
        for table in ("good", "newer"):
            make_table(client, table)
        broker.terminate()
        asyncio.run(overwrite(values))
        broker.start()
        publish(client, "good", [{"id": 1}])
        assert {"good", "newer", "odd"} <= {row[1] for row in sql("SHOW TABLES")}
        assert sql("SELECT id AS odd, 2 AS newer FROM good") == [(1, 2)]
        assert completions(client, "SELECT * FROM odd JOIN newer JOIN ", "g") == ["good"]
        for table, remedy in (("odd", "journals edit"), ("newer", "Upgrade newsreel")):
            with pytest.raises(InvalidInputError, match=remedy):
                sql(f"SELECT * FROM {table}")
