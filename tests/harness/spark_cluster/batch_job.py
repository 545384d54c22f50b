"""For spark-submit: the pipeline's queries as one batch. Arguments: brokers, then NAME=SQL."""

import sys

from pyspark.sql import SparkSession

import newsreel.spark

spark = SparkSession.builder.config("spark.sql.session.timeZone", "UTC").getOrCreate()
newsreel.spark.register(spark, sys.argv[1])
for table in ("flights", "airlines"):
    spark.read.format("newsreel").load(table).createTempView(table)
for name, _, query in (argument.partition("=") for argument in sys.argv[2:]):
    result = spark.sql(query)
    result.createTempView(name)
    result.write.format("newsreel").mode("append").save(f"batch_{name}")
