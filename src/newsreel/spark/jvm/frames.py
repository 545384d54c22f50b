"""Ways into and out of a DataFrame that PySpark does not offer."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyspark import RDD
from pyspark.serializers import NoOpSerializer
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas import types as arrow_types
from pyspark.sql.types import StructType

from newsreel.spark.jvm import release


def arrow_schema(schema: StructType) -> Any:
    """The Arrow schema in which Spark exchanges such rows."""
    zone: dict[str, Any] = {} if release.line() == "4.1" else {"timezone": "UTC"}
    return arrow_types.to_arrow_schema(schema, **zone)


def struct_type(schema: Any) -> StructType:
    """Spark's columns for an Arrow schema. A timestamp with no zone gets none."""
    return arrow_types.from_arrow_schema(schema, prefer_timestamp_ntz=True)


def empty_frame(spark: SparkSession, schema: StructType, *, is_stream: bool) -> DataFrame:
    """It has no rows, but Spark cannot tell, and so optimises nothing away."""
    session = spark._jsparkSession
    columns = session.parseDataType(schema.json())
    rows = spark._jsc.emptyRDD().rdd()
    return DataFrame(session.internalCreateDataFrame(rows, columns, is_stream), spark)


def one_a_partition(spark: SparkSession, values: list[bytes]) -> DataFrame:
    """Spark knows no size for such rows, and so does not broadcast what is made of them."""
    jvm: Any = spark._jvm
    rows = spark.sparkContext._jsc.parallelize(values, max(1, len(values))).rdd()
    binary = jvm.org.apache.spark.sql.Encoders.BINARY()
    return DataFrame(spark._jsparkSession.createDataset(rows, binary).toDF(), spark)


def max_rows(frame: DataFrame) -> int | None:
    """The most rows that it can have, if its plan says, as one with a LIMIT does."""
    most = frame._jdf.queryExecution().analyzed().maxRows()
    return int(most.get()) if most.isDefined() else None


def arrow_batches(frame: DataFrame) -> Iterator[Any]:
    """Its rows, fetched a partition at a time."""
    schema, context = arrow_schema(frame.schema), frame.sparkSession.sparkContext
    messages: RDD[bytes] = RDD(frame._jdf.toArrowBatchRdd().toJavaRDD(), context, NoOpSerializer())
    for message in messages.toLocalIterator(prefetchPartitions=True):
        yield pa.ipc.read_record_batch(pa.py_buffer(message), schema)
