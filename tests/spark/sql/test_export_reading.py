import itertools
from datetime import date

import msgspec
from pyspark.sql import functions

from newsreel.export import export
from newsreel.tables.making import ensure_table
from tests.lake.export.exports import TEXTS, counted
from tests.spark.test_format import EVERY_TYPE


def test_spark_reads_every_type_of_an_export_and_its_folders(spark, client, name, tmp_path):
    frame = spark.sql(EVERY_TYPE)
    frame.write.format("newsreel").mode("append").save(name)
    export(client, name, tmp_path / "out", partition_by=["s", "month(t)"])
    back = spark.read.parquet(str(tmp_path / "out")).where("string(t_month) LIKE '2013-01%'")
    back = back.select(*(f"`{column}`" for column in frame.columns))
    assert back.dtypes == frame.dtypes
    text = functions.expr("string(struct(*))")
    assert back.select(text).collect() == frame.select(text).collect()


def test_spark_reads_awkward_partitions_and_none(spark, client, name, tmp_path):
    schema = {"_p": "string", "n": "bigint", "t": "date"}
    [journal] = ensure_table(client, name, schema).journal_names
    out = tmp_path / "out"
    export(client, name, out, partition_by=["_p", "n", "day(t)"])
    assert spark.read.parquet(str(out)).select("_p", "n", "t").collect() == []
    others = itertools.cycle([{"n": None, "t": date(2024, 1, 31)}, {"n": 2**53 + 1, "t": None}])
    rows = [{"_p": text, **next(others)} for text in TEXTS]
    client.append(journal, msgspec.json.Encoder().encode_lines(rows))
    export(client, name, out)
    # Or it runs a task to list each folder.
    spark.conf.set(threshold := "spark.sql.sources.parallelPartitionDiscovery.threshold", 1000)
    try:
        found = spark.read.parquet(str(out)).collect()
    finally:
        spark.conf.unset(threshold)
    assert counted(found, rows[0]) == counted(rows, rows[0])
