"""Tables by name for notebooks and scripts."""

import atexit
import contextlib
import datetime
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pyspark.sql import DataFrame, SparkSession

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import find_table
from newsreel.messages.options import Last, Numbers
from newsreel.model.errors import InvalidInputError
from newsreel.programs.tools import cache_folder, java_home
from newsreel.spark.changes import despite_changes
from newsreel.spark.data_source import register, registered
from newsreel.spark.jvm.driver import start_spark
from newsreel.spark.jvm.release import javas
from newsreel.spark.jvm.sessions import as_subclass, formatted_sql, running_session
from newsreel.spark.options import SourceOptions
from newsreel.spark.sql import catalog
from newsreel.spark.sql.frames import batch_frame
from newsreel.spark.workers.connections import client_for
from newsreel.wire.auth.credentials import Credentials

_starting = threading.Lock()
_running = contextlib.ExitStack()


def table(
    spark: SparkSession,
    name: str,
    *,
    start: str | datetime.datetime | Mapping[str, int] | Last | Numbers = "beginning",
    until: str | datetime.datetime | None = None,
    skip_gaps: bool = False,
    bad_records: Literal["stop", "skip", "keep"] = "stop",
    with_offsets: bool = False,
    record_columns: bool | Sequence[str] = False,
    path_columns: bool = True,
    task_bytes: int | str | None = None,
) -> DataFrame:
    """The rows that a table has now. The keywords are the format's options of the same names.

    Unlike the format, it gives plain files to Spark's own reader, which prunes columns and
    folders. So it has the path columns by default, and the format does not.
    """
    client = _client(spark)
    given = {
        "start": start,
        "until": until,
        "recordColumns": record_columns,
        "skipGaps": skip_gaps,
        "badRecords": bad_records,
        "withOffsets": with_offsets,
        "pathColumns": path_columns,
        "taskBytes": task_bytes,
    }

    def plan() -> DataFrame:
        found = find_table(client, name)
        options = SourceOptions.parse(given | {"selector": found.selector}, client.url)
        return batch_frame(spark, found, options)

    return despite_changes(plan)


def _client(spark: SparkSession) -> BlockingJournalClient:
    if (brokers := registered(spark)) is None:
        raise InvalidInputError(
            "this session knows no brokers. Call newsreel.spark.register first."
        )
    return client_for(brokers)


class Session(SparkSession):
    """`sql` and `table` know every table by name, and load it anew each time."""

    def sql(self, sqlQuery: str, args: Any = None, **kwargs: Any) -> DataFrame:  # noqa: N803
        plain = super().sql
        if kwargs:
            with formatted_sql(self, sqlQuery, kwargs) as text:
                return self.sql(text, args)
        return catalog.query(
            self, _client(self), sqlQuery, lasting=True, analyse=lambda text: plain(text, args)
        )

    def table(self, tableName: str) -> DataFrame:  # noqa: N803
        name = tableName.strip("`")
        # A view that SQL made is only text, and the tables that it names have to be loaded.
        if catalog.has_view(self, name):
            return self.sql(f"TABLE `{name}`")
        if tableName.startswith("global_temp."):
            return super().table(tableName)
        return table(self, name)


def session(
    broker: str | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    credentials: Credentials | None = None,
    master: str | None = None,
    conf: Mapping[str, str] | None = None,
) -> SparkSession:
    """A SparkSession whose `sql` and `table` know every table, with the format registered.

    It finds brokers as `register` does. It joins this process's Spark if that is running, and
    otherwise starts one, fetching Java if there is none, which lasts until the process ends.
    """
    with _starting:
        spark = running_session()
        if spark is None:
            spark = _start(master, conf)
        else:
            _join(spark, master, conf or {})
        result = as_subclass(spark, Session)
        register(result, broker, data=data, credentials=credentials)
        return result


def _start(master: str | None, conf: Mapping[str, str] | None) -> SparkSession:
    _running.close()  # The JVM of a session that was stopped.
    logs, java = cache_folder() / "logs", java_home(javas())
    spark = _running.enter_context(
        start_spark(logs, java_home=java, master=master, conf=conf, end_on_ctrl_c=False)
    )
    atexit.register(_running.close)
    return spark


def _join(spark: SparkSession, master: str | None, conf: Mapping[str, str]) -> None:
    wanted = {**conf, **({"spark.master": master} if master else {})}
    for key, value in wanted.items():
        if spark.conf.get(key, None) == value:
            continue
        if not (spark.conf.isModifiable(key) or key.startswith("spark.newsreel.")):
            raise InvalidInputError(
                f"Spark is running already, and {key} cannot change now. "
                "Leave it out, or restart Python."
            )
        spark.conf.set(key, value)
