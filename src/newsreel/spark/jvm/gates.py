"""Putting a gate where rows with a watermark first meet a step that keeps state.

Spark drops late rows inside such steps, and moves its watermark by every row that it has read. A
gate comes after all that the query rejects, and takes out each row that is late, far ahead or
without a time, so that Spark itself drops none. It counts them, and notes the latest time among
the rest. The steps get the columns that they got before, so their state stays as it is.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as f

from newsreel.spark.jvm import event_time
from newsreel.spark.jvm.catalyst import items
from newsreel.spark.jvm.event_time import TIME_WINDOW, WATERMARK, is_marked
from newsreel.spark.jvm.rejections import Check, checks_below, failures, simplified
from newsreel.spark.jvm.rewriting import Rewriter

# Why a row is taken out.
LATE, AHEAD, TIMELESS, BROKEN = "late", "ahead", "timeless", "broken"
# A gate's column, which is null for a row that passes. It has `cause`, `time`, the `clock` that
# it was judged by, the names of the `broken` checks, and `records`, of which one is not null.
ASIDE = "newsreel_aside"
GATE = "newsreel gate "
# The places in `cells` of a batch's times, in microseconds.
WATERMARK_CELL, CLOCK_CELL = 0, 1

_Place = tuple[str, str, str]


@dataclasses.dataclass(frozen=True)
class Gated:
    """`watermarks` has the id of each in the query. The gates judge by the longs in `cells`."""

    frame: DataFrame
    watermarks: list[str]
    cells: Any


@dataclasses.dataclass
class _Flow:
    """A plan, with the columns that it carries up to a gate after its own.

    Each of `records` is a struct of a `journal`, an `offset`, a `time`, a `row`, and a `part` for a
    row that the query made.

    `times` are of each watermark, and `ends` of a row's first sliding window, in
    microseconds. A flow that `fans_out` may have several rows for one record.
    """

    plan: Any
    records: list[Any] = dataclasses.field(default_factory=list)
    times: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
    ends: list[Any] = dataclasses.field(default_factory=list)
    fans_out: bool = False
    is_windowed: bool = False
    is_past_state: bool = False

    @property
    def carried(self) -> list[Any]:
        return [*self.records, *(time for _, time in self.times), *self.ends]


def with_gates(
    frame: DataFrame,
    checks: Mapping[str, Column],
    max_ahead: float,
    follows_future: bool,
    place: _Place,
) -> Gated:
    """`checks` are those by which rows of the result are dropped.

    Unless it `follows_future`, no row moves a watermark further than its record's time would.
    `place` names the columns of a scan that hold a record's journal, offset and time. The first
    and any after it are not part of its row.
    """
    builder = _Builder(frame.sparkSession, max_ahead, follows_future, place)
    analysed = frame._jdf.queryExecution().analyzed()
    named = frame.select(*(check.alias("check") for check in checks.values()))
    conditions = items(named._jdf.queryExecution().analyzed().expressions()) if checks else []
    later = [Check(name, each.child()) for name, each in zip(checks, conditions, strict=True)]
    plan = simplified(builder, analysed)
    gated = builder.gated(plan, later)
    scans = [leaf for leaf in items(plan.collectLeaves()) if leaf.isStreaming()]
    is_shared = any(one.sameResult(other) for one, other in itertools.combinations(scans, 2))
    if is_shared and builder.gates > 1 and builder.has_judged:
        builder.is_strict = True
        gated = builder.gated(plan, later)
    nodes = event_time.streaming_nodes(plan)
    ids = [node.nodeId().toString() for node in nodes if node.nodeName() == WATERMARK]
    result = builder.frame(builder.selected(gated, items(analysed.output())))
    return Gated(result, [*dict.fromkeys(ids)], builder.cells)


class _Builder(Rewriter):
    """With `is_strict` all gates go by a row's own time, so that they agree on each record."""

    def __init__(
        self, spark: SparkSession, max_ahead: float, follows_future: bool, place: _Place
    ) -> None:
        super().__init__(spark)
        self._max_ahead = round(max_ahead * 1_000_000)
        self._follows_future = follows_future
        self._place = place
        self.cells = self.jvm.java.util.concurrent.atomic.AtomicLongArray(2)
        self.gates = 0
        self.has_judged = self.is_strict = False

    def gated(self, plan: Any, checks: list[Check]) -> Any:
        return self._closed(self._flow(plan, checks), plan, checks)

    def _flow(self, node: Any, checks: list[Check]) -> _Flow:
        kind, children = node.nodeName(), items(node.children())
        if not children:
            return self._scan(node)
        below = {
            place: checks_below(self, node, place, checks)
            for place, child in enumerate(children)
            if child.isStreaming()
        }
        flows = {place: self._flow(children[place], each) for place, each in below.items()}
        is_stateful = event_time.is_stateful(node)
        if not is_stateful and kind == "Union":
            return self._union(node, children, list(flows.values()))
        if not is_stateful and len(flows) == 1:
            [(place, flow)] = flows.items()
            others = [*children[:place], flow.plan, *children[place + 1 :]]
            if passed := self._through(node, others, flow):
                return passed
        for place, flow in flows.items():
            step = node if is_stateful else None
            children[place] = self._closed(flow, children[place], below[place], step)
        is_past_state = is_stateful or any(flow.is_past_state for flow in flows.values())
        return _Flow(self.over(node, children), is_past_state=is_past_state)

    def _scan(self, leaf: Any) -> _Flow:
        columns = items(leaf.output())
        names = [column.name() for column in columns]
        end = names.index(self._place[0]) if self._place[0] in names else len(names)
        added = dict(zip(names[end:], columns[end:], strict=True))
        place = [self.column(added[name]) for name in self._place if name in added]
        plan, record = self.adding(leaf, self._record(columns[:end], *place))
        return _Flow(plan, [record])

    def _made(self, flow: _Flow, columns: list[Any]) -> _Flow:
        """With these columns for its record, as the rows of one record may differ in time."""
        records = [self.column(each) for each in flow.records]
        place = [_first(each[name] for each in records) for name in ("journal", "offset", "time")]
        plan, record = self.adding(flow.plan, self._record(columns, *place, f.expr("uuid()")))
        return dataclasses.replace(flow, plan=plan, records=[record], fans_out=False)

    def _record(self, columns: list[Any], *place: Column) -> Column:
        journal, offset, time, part = (*place, *[f.lit(None)] * (4 - len(place)))
        fields: dict[str, Column] = {}
        for column in columns:
            name = column.name()
            while name.casefold() in fields:  # As after a join. Arrow takes no name twice.
                name += "_"
            fields[name.casefold()] = self.column(column).alias(name)
        return f.struct(
            journal.cast("string").alias("journal"),
            offset.cast("bigint").alias("offset"),
            time.cast("timestamp").alias("time"),
            part.cast("string").alias("part"),
            f.struct(*fields.values()).alias("row"),
        )

    def _through(self, node: Any, children: list[Any], flow: _Flow) -> _Flow | None:
        """The flow above a step that keeps no state; None if no column can pass through it."""
        kind, own = node.nodeName(), items(node.output())
        window = event_time.new_window(node) if flow.times else None
        flow = dataclasses.replace(flow, is_windowed=flow.is_windowed or window is not None)
        if kind == "Project":
            columns = [*items(node.projectList()), *flow.carried]
            return dataclasses.replace(flow, plan=self.selected(flow.plan, columns))
        if kind == "Expand":
            rows = [items(each) for each in items(node.projections())]
            if window is not None:
                place = next(n for n, each in enumerate(own) if each.semanticEquals(window))
                # The last window may end before the row's time, but not the one before it.
                ends = [f.unix_micros(self.column(row[place])["end"]) for row in rows[-2:]]
                after = (f.when(end > self._time(flow), end) for end in reversed(ends))
                flow.plan, end = self.adding(flow.plan, _first(after))
                flow.ends = [*flow.ends, end]
            projections = self.seq(self.seq([*row, *flow.carried]) for row in rows)
            plan = self.logical.Expand(projections, self.seq([*own, *flow.carried]), flow.plan)
            return dataclasses.replace(flow, plan=plan, fans_out=True)
        if kind == WATERMARK:
            time = node.eventTime()
            if not flow.records or event_time.sources_of(node.child(), time) is None:
                flow = self._made(flow, items(node.child().output()))
            plan, micros = self.adding(flow.plan, f.unix_micros(self.column(time)))
            children, flow.times = [plan], [*flow.times, (node.nodeId().toString(), micros)]
        plan = self.over(node, children)
        if not all(map(plan.outputSet().contains, flow.carried)):
            return None
        fans_out = flow.fans_out or kind in ("Join", "LateralJoin", "Generate")
        return dataclasses.replace(
            flow, plan=self.selected(plan, [*own, *flow.carried]), fans_out=fans_out
        )

    def _union(self, node: Any, children: list[Any], flows: list[_Flow]) -> _Flow:
        """Each branch has nulls for what the others carry."""
        if any(flow.is_past_state for flow in flows):
            closed = (self._closed(*each, []) for each in zip(flows, children, strict=True))
            return _Flow(self.over(node, closed), is_past_state=True)
        flows = [
            flow if flow.records else self._made(flow, items(child.output()))
            for flow, child in zip(flows, children, strict=True)
        ]
        branches = []
        for flow, child in zip(flows, children, strict=True):
            carried = [
                self.named(each if other is flow else self._null_like(each))
                for other in flows
                for each in other.carried
            ]
            branches.append(self.selected(flow.plan, [*items(child.output()), *carried]))
        union = _Flow(self.over(node, branches), fans_out=True)
        columns = iter(items(union.plan.output())[node.output().size() :])
        for flow in flows:
            union.records += [next(columns) for _ in flow.records]
            union.times += [(id, next(columns)) for id, _ in flow.times]
            union.ends += [next(columns) for _ in flow.ends]
            union.is_windowed |= flow.is_windowed
        return union

    def _closed(self, flow: _Flow, child: Any, checks: list[Check], step: Any = None) -> Any:
        """What stands for `child`: the flow, behind a gate if need be, with only its columns."""
        own = items(child.output())
        is_open = step is not None and not flow.is_past_state
        judged = event_time.judged_column(step, child) if is_open else None
        if not flow.times and judged is None:
            return self.selected(flow.plan, own)
        flow = flow if flow.records else self._made(flow, own)
        self.gates += 1
        self.has_judged |= judged is not None
        fails = failures(self, checks, child)
        is_rejected = _any(each for name, each in fails if name is None)
        is_broken = _any(each for name, each in fails if name is not None)
        clock = self._clock(flow, step)
        time, untimely = self._untimely(flow, judged, clock)
        # Or a row that is dropped further on would hide a later one that is not.
        is_final = is_open and step.nodeName() in event_time.DEDUPLICATIONS and not flow.fans_out
        cause = f.when(is_broken & (f.lit(is_final) | untimely.isNotNull()), BROKEN)
        plan, judgement = self.adding(flow.plan, f.coalesce(cause, untimely))
        cause = self.column(judgement)
        broken = f.array(*(f.when(each, name) for name, each in fails if name is not None))
        aside = f.struct(
            cause.alias("cause"),
            time.alias("time"),
            clock.alias("clock"),
            broken.cast("array<string>").alias("broken"),
            f.struct(*(self.column(each) for each in flow.records)).alias("records"),
        )
        counts = cause.isNull() & ~is_rejected & ~is_broken
        latest = [f"{id} {place}" for place, (id, _) in enumerate(flow.times)]
        times = [f.when(counts, self.column(each)) for _, each in flow.times]
        if not self._follows_future:
            # One row in a wrong time zone must not make all others late for hours.
            times = [f.when(each > clock, clock).otherwise(each) for each in times]
        marked = self.frame(plan).select(
            *map(self.column, own),
            *(time.alias(name) for time, name in zip(times, latest, strict=True)),
            f.when(cause.isNotNull() & ~is_rejected, aside).alias(ASIDE),
            cause.isNull().alias("newsreel_passes"),
        )
        maxima = (f.max(name).alias(name) for name in latest)
        observed = marked.observe(f"{GATE}{self.gates}", f.count(ASIDE), *maxima)
        passed = observed.where("newsreel_passes")
        return self.selected(passed._jdf.queryExecution().analyzed(), own)

    def _clock(self, flow: _Flow, step: Any) -> Column:
        """The time of a row's record, which a rebuild finds again. Not every row has a record."""
        # Both are the batch's own clock. Spark compiles its expression anew for each batch, but
        # may begin a plan with no state before the cell is set.
        now = f.unix_micros(f.current_timestamp()) if step is None else self._cell(CLOCK_CELL)
        return f.coalesce(*(f.unix_micros(self.column(each)["time"]) for each in flow.records), now)

    def _untimely(self, flow: _Flow, judged: Any, clock: Column) -> tuple[Column, Column]:
        """A row's time, and the cause for which that takes it out, or null."""
        time = deadline = self._time(flow)
        if judged is not None:
            column = self.column(judged)
            is_window = judged.dataType().typeName() == "struct"
            theirs = f.unix_micros(column["end"] if is_window else column)
            time = f.coalesce(time, theirs)
            # A row that is late for one of its windows, or could belong to a session that is
            # already written, counts in none.
            is_lenient = is_marked(judged, TIME_WINDOW) and not self.is_strict
            deadline = f.least(theirs, *map(self.column, flow.ends), theirs) if is_lenient else time
        cause = f.when(time > clock + self._max_ahead, AHEAD)
        if judged is not None or flow.is_windowed or self.is_strict:
            cause = cause.when(time.isNull(), TIMELESS)
        if judged is not None or self.is_strict:
            cause = cause.when(deadline <= self._cell(WATERMARK_CELL), LATE)
        return time, cause

    def _time(self, flow: _Flow) -> Column:
        return _first(self.column(each) for _, each in flow.times).cast("bigint")

    def _cell(self, place: int) -> Column:
        """Spark plans a batch before we learn its times, but sends out the array only after."""
        types, expressions = self.sql.types, self.expressions
        cell = expressions.Literal(self.cells, types.ObjectType(self.cells.getClass()))
        index = self.seq([expressions.Literal(place, types.DataTypes.IntegerType)])
        long, nothing = types.DataTypes.LongType, self.seq([])
        # It is neither null nor deterministic.
        return self.column(
            expressions.objects.Invoke(cell, "get", long, index, nothing, False, False, False)
        )

    def _null_like(self, column: Any) -> Any:
        return self.expressions.Literal(None, column.dataType())


def _first(columns: Iterable[Column]) -> Column:
    return f.coalesce(*columns, f.lit(None))


def _any(conditions: Iterable[Column]) -> Column:
    return functools.reduce(operator.or_, conditions, f.lit(False))
