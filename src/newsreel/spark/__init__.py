"""Tables as a Spark source and an exactly-once sink.

newsreel.spark.register(spark)
rides = spark.readStream.format("newsreel").option("table", "rides").load()
"""

from newsreel.spark.jvm import release

release.require()

from newsreel.spark.data_source import register
from newsreel.spark.errors import CheckpointError, SparkError
from newsreel.spark.sink.writers import BatchWriter
from newsreel.spark.source.lags import lag
from newsreel.spark.sql.sessions import session, table

__all__ = ["BatchWriter", "CheckpointError", "SparkError", "lag", "register", "session", "table"]
