"""What SparkSession and SparkContext do not offer."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, TypeVar

from py4j.protocol import Py4JError
from pyspark import SparkContext, cloudpickle
from pyspark.sql import SparkSession

S = TypeVar("S", bound=SparkSession)

_TIME_ZONE = "spark.sql.session.timeZone"
# The beginnings of the settings that change what a query gives.
_SETTINGS = tuple(
    f"spark.sql.{name}"
    for name in (
        *("ansi.", "legacy.", "function.", "parser.", "decimalOperations.", "caseSensitive"),
        *("mapKeyDedupPolicy", "timestampType", "groupByOrdinal", "groupByAliases"),
    )
)


def has_jvm(spark: SparkSession) -> bool:
    """A session of Spark Connect has none."""
    return hasattr(spark, "_jsparkSession")


def session_id(spark: SparkSession) -> str:
    return str(spark._jsparkSession.sessionUUID())


def running_session() -> SparkSession | None:
    """This thread's, or else this process's."""
    return SparkSession.getActiveSession() or SparkSession._instantiatedSession


def running_context() -> SparkContext | None:
    """None in every process but the driver."""
    return SparkContext._active_spark_context


def as_subclass(spark: SparkSession, subclass: type[S]) -> S:
    """The same session, with the same views and settings."""
    return subclass(spark.sparkContext, spark._jsparkSession)


def meaningful_settings(spark: SparkSession) -> dict[str, str]:
    """The time zone, and the other settings that change results, unless they are Spark's own."""
    jvm: Any = spark._jvm
    defaults = jvm.org.apache.spark.sql.internal.SQLConf()
    found = {_TIME_ZONE: str(spark.conf.get(_TIME_ZONE))}
    for name, value in sorted(spark.conf.getAll.items()):
        is_used = name.startswith(_SETTINGS) and defaults.isModifiable(name)
        if is_used and value.lower() != str(defaults.getConfString(name)).lower():
            found[name] = value.lower()
    return found


def has_temp_view(spark: SparkSession, name: str) -> bool:
    return bool(spark._jsparkSession.sessionState().catalog().getRawTempView(name).isDefined())


@contextlib.contextmanager
def formatted_sql(spark: SparkSession, text: str, values: Mapping[str, Any]) -> Iterator[str]:
    """As `spark.sql(text, **values)` fills it in. DataFrames are views until the block ends."""
    from pyspark.sql.sql_formatter import SQLStringFormatter

    formatter = SQLStringFormatter(spark)
    try:
        yield formatter.format(text, **values)
    finally:
        formatter.clear()


def cancel_jobs(spark: SparkSession, group: str) -> None:
    """Also those of the group that have yet to start. A JVM that has ended has none."""
    with contextlib.suppress(Py4JError, OSError):
        spark.sparkContext._jsc.sc().cancelJobGroupAndFutureJobs(group)


def configure_hadoop(context: SparkContext, settings: Mapping[str, str]) -> None:
    for name, value in settings.items():
        context._jsc.hadoopConfiguration().set(name, value)


def send_as_code(module: ModuleType) -> None:
    """Let the module's functions reach executors that cannot import it."""
    cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]


def use_this_python(spark: SparkSession) -> None:
    """Local workers default to the `python3` on PATH, which may not have newsreel."""
    context = spark.sparkContext
    is_default = context.pythonExec == "python3" and "PYSPARK_PYTHON" not in os.environ
    if is_default and str(context.master).startswith("local"):
        context.pythonExec = sys.executable
