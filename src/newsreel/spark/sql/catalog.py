"""SQL over tables by name. A table is loaded only when a query turns out to need it."""

import contextlib
import re
import threading
from collections.abc import Callable, Collection
from typing import NamedTuple

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructField, StructType

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.bucket import Bucket
from newsreel.client.journals import source_of
from newsreel.client.tables import list_tables, no_table
from newsreel.messages.options import Start
from newsreel.model.errors import InvalidInputError, NewsreelError, TableNotFoundError
from newsreel.spark.changes import despite_changes
from newsreel.spark.jvm.catalyst import ParsedStatement, is_query
from newsreel.spark.jvm.needs import Need, needs_of, stand_in
from newsreel.spark.jvm.sessions import has_temp_view
from newsreel.spark.jvm.stars import hiding
from newsreel.spark.options import BEGINNING, SourceOptions
from newsreel.spark.schemas import (
    NUMBER_COLUMN,
    PARTITION_COLUMN,
    RECORD_FIELDS,
    TIME_COLUMN,
    is_of_record,
)
from newsreel.spark.source.bounds import Edges, Narrowing, shared_edges
from newsreel.spark.source.columns import is_path
from newsreel.spark.source.journal_bytes import report_gaps
from newsreel.spark.sql.frames import batch_frame, columns_of

# These would act on Spark's own catalog, which ends with the command, and look as if they worked.
_CHANGES = re.compile(
    "Create|Drop|Alter|Rename|Replace|Truncate|AddCol|Delete|Update|Merge|InsertIntoStatement"
)
_TEMPORARY = (
    "CreateViewCommand",
    "CreateTempViewUsing",
    "DropView",
    "CreateVariable",
    "DropVariable",
)
_LISTINGS = ("ShowTables", "ShowViews")
_DESCRIPTIONS = ("DescribeRelation", "DescribeColumn", "ShowColumns")
_ALL_PATHS = "*"
# A table's view may hold only what one query needs, so no other thread may see it.
_views = threading.RLock()

Analyse = Callable[[str], DataFrame]


class Bounds(NamedTuple):
    """Where every table starts, and the time in microseconds before which it ends."""

    start: Start = BEGINNING
    until: int | None = None


WHOLE = Bounds()


def query(
    spark: SparkSession,
    client: BlockingJournalClient,
    text: str,
    *,
    skipping_gaps: contextlib.ExitStack | None = None,
    bad_records: str = "stop",
    bounds: Bounds = WHOLE,
    lasting: bool = False,
    analyse: Analyse | None = None,
) -> DataFrame:
    """The result of one statement, over the tables as they are now.

    With `skipping_gaps`, a gap does not stop the query, and is reported when that stack closes.
    A session that is `lasting` may have temporary views and variables.
    """
    arguments = (spark, client, text, skipping_gaps, bad_records, bounds, analyse or spark.sql)
    return despite_changes(lambda: _answer(spark, _Statement(*arguments), text, lasting))


def _answer(spark: SparkSession, statement: "_Statement", text: str, lasting: bool) -> DataFrame:
    kind = (parsed := ParsedStatement(spark, text)).kind
    if _CHANGES.match(kind) and not (lasting and kind in _TEMPORARY):
        raise InvalidInputError(
            "SQL cannot make, change or drop a table. Make one with `newsreel ingest` or "
            "`newsreel run`, and change one with `newsreel tables alter`."
        )
    if kind in _LISTINGS:
        return statement.over(lambda _: spark.range(0), preloaded=statement.tables)
    if kind in _DESCRIPTIONS:
        statement.paths.add(_ALL_PATHS)
    # A subquery would not miss its table's path column, but take the outer query's of that name.
    # A record column is not added so, as it would take the place of an outer table's own.
    statement.paths.update({*map(str.casefold, parsed.names_in_subqueries())} - {*RECORD_FIELDS})
    if kind in (*_DESCRIPTIONS, "CreateViewCommand"):
        return statement.over(statement.stand_in)
    if not is_query(spark, text):
        return statement.over(statement.load)
    draft = statement.over(statement.stand_in, statement.likely_tables())
    if not statement.used:
        return draft
    paths = {name: statement.choosing_columns(name) for name in statement.used}
    needs = needs_of(draft, paths, statement.paths & {TIME_COLUMN, NUMBER_COLUMN})
    statement.share_edges(needs)
    return statement.over(lambda name: statement.load(name, needs.get(name)), needs)


class _Statement:
    """A table has a path or record column only if the statement names one that it would lack."""

    def __init__(
        self,
        spark: SparkSession,
        client: BlockingJournalClient,
        text: str,
        skipping_gaps: contextlib.ExitStack | None,
        bad_records: str,
        bounds: Bounds,
        analyse: Analyse,
    ) -> None:
        self.tables = {table.name: table for table in list_tables(client)}
        self.paths: set[str] = set()
        self.used: dict[str, StructType] = {}
        self._spark = spark
        self._client = client
        self._text = text
        self._skipping_gaps = skipping_gaps
        self._bad_records = bad_records
        self._bounds = bounds
        self._analyse = analyse
        self._edges: Edges | None = None

    def over(
        self, frame_of: Callable[[str], DataFrame], preloaded: Collection[str] = ()
    ) -> DataFrame:
        while True:
            try:
                return with_views(
                    self._spark, self._text, self.tables, frame_of, list(preloaded), self._analyse
                )
            except AnalysisException as error:
                key = missing_column(error)
                fields = (field for columns in self.used.values() for field in columns)
                if key in self.paths or not any(
                    _is_added(field) and field.name.casefold() == key for field in fields
                ):
                    raise
                self.paths.add(key)

    def likely_tables(self) -> list[str]:
        """Those that the text seems to name and that cost nothing to describe.

        Each that is known beforehand saves an analysis that fails.
        """
        words = set(re.findall(r"[\w.-]+", self._text.casefold()))
        named = [name for name in self.tables if name.casefold() in words]
        likely = []
        for name in named:
            with contextlib.suppress(NewsreelError):
                if self.tables[name].schema and table_named(name, named) and self._columns(name):
                    likely.append(name)
        return likely

    def path_columns(self, name: str) -> list[str]:
        return [field.name for field in self._columns(name) if is_path(field)]

    def choosing_columns(self, name: str) -> set[str]:
        """Those that have one value in a whole file."""
        fields = filter(is_of_record, self._columns(name))
        return {*self.path_columns(name), *({f.name for f in fields} & {PARTITION_COLUMN})}

    def share_edges(self, names: Collection[str]) -> None:
        """A bucket that is read alone gets no more ACKs, and might have to be counted first."""
        is_live = not isinstance(source_of(inner(self._client).aio), Bucket)
        if len(names) > 1 and (is_live or self._bounds != WHOLE):
            tables = [self.tables[name] for name in names]
            self._edges = shared_edges(self._client, tables, self._options(tables[0].name, False))

    def stand_in(self, name: str) -> DataFrame:
        return stand_in(self._spark, name, self._columns(name))

    def load(self, name: str, need: Need | None = None) -> DataFrame:
        table, shown = self.tables[name], self._columns(name)
        with_paths = bool(self.path_columns(name))
        # With every key known, Spark reads all the folders in one scan.
        wanted = (one for one in self.used[name] if is_path(one) or one.name in shown.names)
        columns = StructType(list(wanted)) if with_paths else shown
        of_records = {field.name for field in filter(is_of_record, shown)}
        times, numbers = (
            need.range_of(column) if need and column in of_records else (None, None)
            for column in (TIME_COLUMN, NUMBER_COLUMN)
        )
        frame = batch_frame(
            self._spark,
            table,
            self._options(name, with_paths),
            columns,
            needed=need.columns if need else None,
            choose=need.choose if need else None,
            narrowing=Narrowing(times, numbers),
            edges=self._edges if need else None,
        )
        if self._skipping_gaps is not None:
            self._skipping_gaps.callback(report_gaps, self._client, table.selector)
        hidden = set(columns.names) - set(shown.names)
        return frame.drop(*hidden) if hidden else frame

    def _columns(self, name: str) -> StructType:
        if name not in self.used:
            self.used[name] = columns_of(self._spark, self.tables[name], self._options(name, True))
        return StructType(
            [
                field
                for field in self.used[name]
                if not _is_added(field)
                or field.name.casefold() in self.paths
                or (is_path(field) and _ALL_PATHS in self.paths)
            ]
        )

    def _options(self, name: str, with_paths: bool) -> SourceOptions:
        return SourceOptions(
            self._client.url,
            self.tables[name].selector,
            *self._bounds,
            skip_gaps=self._skipping_gaps is not None,
            bad_records=self._bad_records,
            path_columns=with_paths,
            record_columns=tuple(RECORD_FIELDS),
        )


def _is_added(field: StructField) -> bool:
    return is_path(field) or is_of_record(field)


def missing_column(error: AnalysisException) -> str:
    """The name that Spark could not resolve, in lower case, or ""."""
    about = error.getMessageParameters() or {}
    missing = about.get("objectName") or about.get("colName") or ""
    return missing.rpartition(".")[2].strip("`").casefold()


def with_views(
    spark: SparkSession,
    text: str,
    names: Collection[str],
    frame_of: Callable[[str], DataFrame],
    preloaded: Collection[str] = (),
    analyse: Analyse | None = None,
) -> DataFrame:
    """Analyse `text`, with a view for each of `names` that Spark finds missing.

    Spark's own analysis decides what is a table, so CTEs, subqueries and comments cannot mislead.
    The views are gone afterwards; the result holds their plans. No `*` stands for a record column.
    """
    loaded: dict[str, DataFrame] = {name: frame_of(name) for name in preloaded}
    while True:
        try:
            with _views, contextlib.ExitStack() as views:
                hidden = {}
                for name, frame in loaded.items():
                    # One that the user made comes before a table of its name, and must stay.
                    if not has_view(spark, name):
                        frame.createTempView(f"`{name}`")
                        views.callback(spark.catalog.dropTempView, name)
                        if columns := [one.name for one in frame.schema if is_of_record(one)]:
                            hidden[name.casefold()] = columns
                return (analyse or spark.sql)(hiding(spark, text, hidden) if hidden else text)
        except AnalysisException as error:
            if error.getCondition() != "TABLE_OR_VIEW_NOT_FOUND":
                raise
            name = table_named((error.getMessageParameters() or {})["relationName"], names)
            if name in loaded:
                raise
        loaded[name] = frame_of(name)


def has_view(spark: SparkSession, name: str) -> bool:
    with _views:
        return has_temp_view(spark, name)


def table_named(identifier: str, names: Collection[str]) -> str:
    """The table that an SQL identifier means. SQL ignores case."""
    parts = identifier.removeprefix("`").removesuffix("`").split("`.`")
    written = ".".join(parts)
    matches = [name for name in names if name.casefold() == written.casefold()]
    if not matches:
        raise no_table(written, sorted(names))
    if len(parts) > 1:
        raise TableNotFoundError(f"a table's name with a dot needs backticks: `{written}`.")
    if len(matches) > 1:
        raise InvalidInputError(
            f"SQL cannot tell the tables {' and '.join(map(repr, matches))} apart. "
            "Change the table label of one."
        )
    return matches[0]
