"""Checking a whole pipeline against empty stand-ins for its tables. Nothing is written."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Collection, Mapping

from pyspark.sql import DataFrame, SparkSession

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import Table, list_tables, no_table, select_table
from newsreel.messages.inference import schema_of
from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.model.schema import Schema, merge_schemas
from newsreel.spark.errors import SparkError
from newsreel.spark.jvm.errors import plain_errors
from newsreel.spark.jvm.event_time import check_times, has_watermark
from newsreel.spark.jvm.frames import empty_frame
from newsreel.spark.pipeline import dead_letters
from newsreel.spark.pipeline.definition.tables import (
    FilesTable,
    Pipeline,
    QueryTable,
    SelectorTable,
    blamed_on,
    describe_cycle,
)
from newsreel.spark.pipeline.definition.transforms import Function
from newsreel.spark.pipeline.planning.steps import (
    check_expectation,
    compose,
    input_columns,
    naming_records,
)
from newsreel.spark.pipeline.planning.streamable import aggregate_key, not_incremental
from newsreel.spark.schemas import (
    BAD_RECORD_COLUMNS,
    JOURNAL_COLUMN,
    OFFSET_COLUMN,
    table_schema,
)
from newsreel.tables.latest import latest_per
from newsreel.tables.making import table_specs
from newsreel.tables.names import check_table_name


@dataclasses.dataclass(frozen=True)
class Shape:
    """`latest_per` is the key of a table whose later rows replace earlier ones."""

    schema: Schema
    latest_per: list[str] | None = None


@dataclasses.dataclass(frozen=True)
class PlannedQuery:
    """A checked query. It reads `streams` incrementally and `statics` whole."""

    table: QueryTable
    shape: Shape
    streams: list[str]
    statics: list[str]
    has_watermark: bool = False

    @property
    def name(self) -> str:
        return self.table.name


@dataclasses.dataclass(frozen=True)
class PipelinePlan:
    """Each query comes after those that it reads. `selectors` finds every table in use.

    `letters` has the queries that may write to each table of dead letters.
    """

    files: list[FilesTable]
    queries: list[PlannedQuery]
    selectors: dict[str, str]
    shapes: dict[str, Shape] = dataclasses.field(default_factory=dict)
    letters: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def uses_letters(self, query: PlannedQuery) -> bool:
        """Whether the file names the table of its dead letters, as a key or in a query."""
        if query.table.dead_letters:
            return True
        name = query.table.letters
        is_read = any(name in (*each.streams, *each.statics) for each in self.queries)
        return is_read and query.name in self.letters.get(name, ())

    def logic(self, query: PlannedQuery) -> str:
        """A digest of what the query computes."""
        return digest(query.table.transform.essence(), *map(self.selectors.get, query.statics))

    def layout(self, query: PlannedQuery) -> str:
        """A digest of what a checkpoint and the rows already written depend on."""
        table, sources = query.table, [self.selectors[name] for name in query.streams]
        state = (query.shape.latest_per, table.deduplicate, table.final)
        times = sorted(watermark.column for watermark in table.watermarks)
        return digest(sources, table.key, table.partitions, state, times)


def digest(*parts: object) -> str:
    """Digests are stored. Any change to one makes every user's query look changed."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def check_files(client: BlockingJournalClient, pipeline: Pipeline) -> dict[str, Shape]:
    """The shapes that the tables of files will have. This needs no Spark, so it goes first."""
    existing = {table.name: table for table in list_tables(client)}
    known = {*pipeline.tables, *_writers_of_letters(pipeline, existing), *existing}
    shapes = {}
    for name, table in pipeline.tables.items():
        if isinstance(table, QueryTable):
            for stream in set(table.streams) - known:
                with blamed_on(table.at("from")):
                    raise no_table(stream, sorted(known - {name}))
            if table.dead_letters:
                with blamed_on(table.at("dead_letters")):
                    dead_letters.check_name(client, table.dead_letters)
    for name, table in pipeline.tables.items():
        if isinstance(table, FilesTable):
            with blamed_on(table.at("files")):
                schema = table.ingest(client, dry_run=True).schema
                recorded = existing[name].schema if name in existing else None
                shapes[name] = Shape(merge_schemas(recorded, schema) if recorded else schema)
    return shapes


def _writers_of_letters(pipeline: Pipeline, existing: Mapping[str, Table]) -> dict[str, list[str]]:
    """With the tables that queries have by default, where those names are free."""
    writers = pipeline.dead_letters
    taken = {name.casefold() for name in pipeline.tables}
    for table in pipeline.tables.values():
        if isinstance(table, FilesTable) and table.options.dead_letters:
            taken.add(table.options.dead_letters.casefold())
    for table in pipeline.tables.values():
        if isinstance(table, QueryTable) and not table.dead_letters:
            name = table.letters
            journals = existing[name].journal_names if name in existing else []
            if name.casefold() not in taken and not dead_letters.holds_other_rows(name, journals):
                writers.setdefault(name, []).append(table.name)
    return writers


def make_plan(
    spark: SparkSession | None,
    client: BlockingJournalClient,
    pipeline: Pipeline,
    files: dict[str, Shape],
) -> PipelinePlan:
    checker = _Checker(spark, client, pipeline, files)
    for name in pipeline.tables:
        checker.shape(name)
    return checker.plan


class _Checker:
    def __init__(
        self,
        spark: SparkSession | None,
        client: BlockingJournalClient,
        pipeline: Pipeline,
        files: dict[str, Shape],
    ) -> None:
        self._spark = spark
        self._client = client
        self._defined = pipeline.tables
        self._existing = {table.name: table for table in list_tables(client)}
        self._dead_letters = _writers_of_letters(pipeline, self._existing)
        self._names = {*self._existing, *self._defined, *self._dead_letters}
        self._shapes = dict(files)
        self._under_way: list[str] = []
        sources = [table for table in self._defined.values() if isinstance(table, FilesTable)]
        selectors = {name: f"table={name}" for name in self._names}
        self.plan = PipelinePlan(sources, [], selectors, self._shapes, self._dead_letters)

    def shape(self, name: str) -> Shape:
        if name in self._under_way:
            cycle = [*self._under_way[self._under_way.index(name) :], name]
            raise InvalidInputError(describe_cycle(cycle))
        if name not in self._shapes:
            self._under_way.append(name)
            self._shapes[name] = self._find_shape(name)
            self._under_way.pop()
        return self._shapes[name]

    def _find_shape(self, name: str) -> Shape:
        table = self._defined.get(name)
        if isinstance(table, QueryTable):
            self.plan.queries.append(query := self._check(table))
            return query.shape
        if isinstance(table, SelectorTable):
            self.plan.selectors[name] = table.selector
            with blamed_on(table.at("selector")):
                return self._stored_shape(self._selected(table.selector))
        if name in self._dead_letters:
            for writer in self._dead_letters[name]:
                self.shape(writer)  # So that they run before a table that reads their letters.
            return Shape(dead_letters.columns_of(self._client, name))
        return self._stored_shape(self._existing[name])

    def _selected(self, selector: str) -> Table:
        table = select_table(self._client, selector)
        for name, defined in self._defined.items():
            own = self._existing.get(name) if isinstance(defined, QueryTable) else None
            if own and set(own.journal_names) & set(table.journal_names):
                raise InvalidInputError(
                    f"this selects journals of {name!r}, which the pipeline writes. "
                    "Narrow the selector, and read that table by its name."
                )
        return table

    def _stored_shape(self, table: Table) -> Shape:
        return Shape(schema_of(self._client, table), latest_per(table.journals[0].spec))

    def _check(self, table: QueryTable) -> PlannedQuery:
        with blamed_on(table.at("sql", "python")):
            assert self._spark is not None
            table = naming_records(self._spark, table, self._names, lambda n: self.shape(n).schema)
            streams = table.streams or self._only_input(table)
            frame, inputs = self._try(table, streams)
        with blamed_on(table.at("from")):
            self._check_streams(streams, inputs)
        with blamed_on(table.at("dead_letters")):
            for name in streams if table.dead_letters else ():
                _check_room_for(BAD_RECORD_COLUMNS, name, self.shape(name))
        with blamed_on(table.at("sql", "python")):
            if not frame.isStreaming:
                raise InvalidInputError(f"the result does not come from {streams[0]!r}.")
            shape = Shape(table_schema(frame.schema), aggregate_key(frame, final=table.final))
            table_specs(table.name, shape.schema)
        with blamed_on(table.at("key")):
            _check_key(table.key, shape)
        for expectation in table.expectations:
            check_expectation(frame, expectation, is_aggregate=shape.latest_per is not None)
        if is_timed := has_watermark(frame):
            with blamed_on(table.at("watermark", "sql", "python")):
                for name in streams:
                    _check_room_for((JOURNAL_COLUMN, OFFSET_COLUMN), name, self.shape(name))
                check_times(frame)
        elif table.expects_future:
            raise table.at("max_ahead").error("this has no meaning without a watermark. Remove it.")
        if (is_timed or table.drops) and not table.dead_letters:
            with blamed_on(table.node):
                self._check_default_letters(table.letters)
        # A checkpoint knows its sources only by their order in the query.
        ordered = [name for name in dict.fromkeys(inputs) if name in streams]
        return PlannedQuery(table, shape, ordered, sorted(set(inputs) - set(streams)), is_timed)

    def _check_default_letters(self, name: str) -> None:
        with contextlib.suppress(InvalidInputError):
            check_table_name(name)
            if name in self._dead_letters:
                return
        raise InvalidInputError(
            f"the rows that it sets aside cannot go to {name!r}, as that name is taken or too "
            "long. Name another table with `dead_letters: NAME`."
        )

    def _only_input(self, table: QueryTable) -> list[str]:
        transform = table.transform
        is_function = isinstance(transform, Function)
        inputs = self._try(table, self._names if is_function else [])[1]
        if len(inputs) != 1:
            raise InvalidInputError(
                f"the query reads {' and '.join(inputs) or 'no table'}. Add `from:` to name the "
                "table whose new rows it handles."
            )
        return inputs

    def _try(self, table: QueryTable, streams: Collection[str]) -> tuple[DataFrame, list[str]]:
        """The query over stand-ins, and the tables that it reads."""
        spark = self._spark
        assert spark is not None
        inputs: list[str] = []

        def stand_in(name: str) -> DataFrame:
            inputs.append(name)
            columns = input_columns(table, self.shape(name).schema)
            return empty_frame(spark, columns, is_stream=name in streams)

        try:
            with plain_errors():
                return compose(spark, table, self._names, stand_in), inputs
        except SparkError as error:
            raise not_incremental(str(error)) if "STREAMING" in str(error)[:60] else error from None

    def _check_streams(self, streams: list[str], inputs: list[str]) -> None:
        for name in streams:
            if name not in inputs:
                raise InvalidInputError(f"the query does not read {name!r}. Name one that it does.")
            if self.shape(name).latest_per is not None:
                raise InvalidInputError(
                    f"{name!r} is an aggregate, whose rows replace one another, so it cannot be "
                    "read incrementally. Start from its input, query it with `newsreel sql`, or if "
                    "it groups by a time window, give it a `watermark:` and `emit: final`."
                )


def _check_room_for(added: Collection[str], name: str, shape: Shape) -> None:
    for column in shape.schema:
        if column.casefold() in added:
            raise InvalidInputError(
                f"{name!r} has a column {column!r}, a name that dead letters need. "
                "Rename it in a table before this one."
            )


def _check_key(key: str | None, shape: Shape) -> None:
    if key is not None and key not in shape.schema:
        raise InvalidInputError(f"the query has no column {key!r}.{suggestion(key, shape.schema)}")
    if key is not None and shape.latest_per is not None and key not in shape.latest_per:
        raise InvalidInputError(
            "an aggregate's key must be a column that it groups by, which keeps each group in "
            "one partition. Name one of those, or leave the key out."
        )
