"""The format "newsreel"."""

import atexit
import contextlib
import os
from typing import ClassVar

from pyspark.sql import SparkSession
from pyspark.sql.datasource import DataSource, DataSourceStreamReader
from pyspark.sql.types import StructType

from newsreel.client.folder import attach
from newsreel.client.journals import JournalClient
from newsreel.client.tables import Table
from newsreel.model.errors import InvalidInputError
from newsreel.spark.jvm import admission, release
from newsreel.spark.jvm.sessions import has_jvm, session_id, use_this_python
from newsreel.spark.options import SinkOptions, SourceOptions, check_zones
from newsreel.spark.sink.writers import FrameWriter, StreamWriter
from newsreel.spark.source.lags import LAG_KEYS
from newsreel.spark.source.readers import BatchReader, StreamReader, load
from newsreel.spark.workers.connections import Brokers, remember, serve
from newsreel.wire.auth.credentials import Credentials

FORMAT = "newsreel"

_sessions: dict[str, Brokers] = {}
_served: dict[tuple[str, str, Credentials], Brokers] = {}
_attachments: dict[str, contextlib.ExitStack] = {}


class _NewsreelSource(DataSource):
    broker: ClassVar[str]
    # As it was when Spark asked for its columns, which it does not if the user has chosen them.
    _loaded: Table | None = None

    @classmethod
    def name(cls) -> str:
        return FORMAT

    def schema(self) -> StructType:
        self._loaded, columns = load(self._source_options())
        return columns

    def reader(self, schema: StructType) -> BatchReader:
        return BatchReader(self._source_options(), schema, self._loaded)

    def streamReader(self, schema: StructType) -> DataSourceStreamReader:  # noqa: N802
        reader = StreamReader(self._source_options(), schema, self._loaded)
        return admission.adapted(reader, tuple(LAG_KEYS.values()))

    def writer(self, schema: StructType, overwrite: bool) -> FrameWriter:
        return FrameWriter(SinkOptions.parse(self.options, self.broker), schema, overwrite)

    def streamWriter(self, schema: StructType, overwrite: bool) -> StreamWriter:  # noqa: N802
        return StreamWriter(SinkOptions.parse(self.options, self.broker), schema, overwrite)

    def _source_options(self) -> SourceOptions:
        check_zones(self.options)
        return SourceOptions.parse(self.options, self.broker)


def register(
    spark: SparkSession,
    broker: str | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    credentials: Credentials | None = None,
) -> str:
    """Let `spark` read and write the format "newsreel". Returns the URL of the brokers.

    With no `broker` it finds one as the commands do. If that starts the embedded broker of a data
    folder, it serves until this process ends. `credentials` are by default the environment's.
    """
    if not has_jvm(spark):
        raise InvalidInputError(
            "newsreel needs a SparkSession with a JVM of its own, not one of Spark Connect. "
            "Use newsreel.spark.session(), or a builder with master() in place of remote()."
        )
    release.check_jvm(spark.version, "this session's JVM")
    url, session = _stay_attached(broker, data), session_id(spark)
    use_this_python(spark)
    credentials = credentials or Credentials.from_environment()
    if (session, url, credentials) not in _served:
        _served[session, url, credentials] = serve(spark, url, credentials)
    brokers = _served[session, url, credentials]
    remember(brokers)
    _sessions[session] = brokers
    # Spark sends the class to its workers, and the URL has to travel with it.
    spark.dataSource.register(type("NewsreelSource", (_NewsreelSource,), {"broker": brokers}))
    admission.watch_queries(spark, FORMAT)
    return url


def registered(spark: SparkSession) -> Brokers | None:
    return _sessions.get(session_id(spark))


def _stay_attached(broker: str | None, data: str | os.PathLike[str] | None) -> str:
    """The brokers' URL. An embedded broker is held once, however often it is registered."""
    attached = contextlib.ExitStack()
    url = JournalClient(attached.enter_context(attach(broker, data))).url
    if earlier := _attachments.get(url):
        atexit.unregister(earlier.close)
        earlier.close()
    _attachments[url] = attached
    atexit.register(attached.close)
    return url
