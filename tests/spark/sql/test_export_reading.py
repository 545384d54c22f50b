from pyspark.sql import functions

from newsreel.export import export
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
