"""What each step of a streaming plan does with the time of a watermark."""

from collections.abc import Iterator
from typing import Any

from pyspark.sql import DataFrame

from newsreel.model.errors import InvalidInputError
from newsreel.spark.jvm.catalyst import items, unaliased

WATERMARK = "EventTimeWatermark"
# How Spark marks the column of a watermark, and those that follow from it.
EVENT_TIME = "spark.watermarkDelayMs"
TIME_WINDOW, SESSION = "spark.timeWindow", "spark.sessionWindow"
DEDUPLICATIONS = ("Deduplicate", "DeduplicateWithinWatermark")
_WITH_TIMEOUT, _WITH_TIMERS = "FlatMapGroupsInPandasWithState", "TransformWithStateInPySpark"
_STATEFUL = ("Aggregate", "Distinct", "GlobalLimit", _WITH_TIMEOUT, _WITH_TIMERS, *DEDUPLICATIONS)
_KEPT_SIDES = {"INNER": (0, 1), "CROSS": (0, 1), "RIGHT OUTER": (1,), "FULL OUTER": ()}


def streaming_nodes(plan: Any) -> Iterator[Any]:
    """Each node comes after those below it."""
    if plan.isStreaming():
        for child in items(plan.children()):
            yield from streaming_nodes(child)
        yield plan


def has_watermark(frame: DataFrame) -> bool:
    nodes = streaming_nodes(frame._jdf.queryExecution().analyzed())
    return any(node.nodeName() == WATERMARK for node in nodes)


def has_event_time(frame: DataFrame) -> bool:
    return any(EVENT_TIME in field.metadata for field in frame.schema)


def is_stateful(node: Any) -> bool:
    if node.nodeName() == "Join":
        return bool(node.left().isStreaming() and node.right().isStreaming())
    return node.nodeName() in _STATEFUL


def is_marked(column: Any, *marks: str) -> bool:
    return any(map(column.metadata().contains, marks))


def event_times(columns: Any) -> list[Any]:
    return [column for column in items(columns) if is_marked(column, EVENT_TIME)]


def judged_column(node: Any, child: Any) -> Any | None:
    """The column of `child` by which the stateful `node` drops late rows, if it does."""
    kind = node.nodeName()
    if kind == "Aggregate":
        groups = map(unaliased, items(node.groupingExpressions()))
        columns = (each for each in groups if each.nodeName() == "AttributeReference")
        return next((each for each in columns if is_marked(each, EVENT_TIME)), None)
    if (
        kind == "GlobalLimit"
        or (kind == _WITH_TIMEOUT and node.timeout().toString() != "EventTimeTimeout")
        or (kind == _WITH_TIMERS and node.timeMode().toString() != "EventTime")
    ):
        return None
    return next(iter(event_times(child.output())), None)


def new_window(node: Any) -> Any | None:
    """The column that this node makes for a `window` or `session_window` of a watermark's time."""
    if node.nodeName() not in ("Project", "Expand"):
        return None
    for place, column in enumerate(items(node.output())):
        if is_marked(column, EVENT_TIME) and is_marked(column, TIME_WINDOW, SESSION):
            values = (
                node.projections().head() if node.nodeName() == "Expand" else node.projectList()
            )
            if unaliased(values.apply(place)).nodeName() == "CreateNamedStruct":
                return column
    return None


def sources_of(plan: Any, column: Any) -> list[tuple[Any, str]] | None:
    """The streams' scans and their columns that `column` follows from; None if not only those."""
    if plan.children().isEmpty():
        return [(plan, column.name().casefold())]
    found = [sources_of(*each) if each[0].isStreaming() else None for each in _below(plan, column)]
    if not found or None in found:
        return None
    return [source for each in found for source in each or ()]


def kept_sides(join: Any) -> tuple[int, ...]:
    """Those whose rows are in the result only as themselves, never as nulls or by being absent."""
    return _KEPT_SIDES.get(join.joinType().sql(), (0,))


def is_null_filled(plan: Any, column: Any) -> bool:
    """Whether an outer join may have made its value null."""
    if plan.nodeName() == "Join":
        kept = map(plan.children().apply, kept_sides(plan))
        if not any(side.outputSet().contains(column) for side in kept):
            return True
    return any(is_null_filled(*each) for each in _below(plan, column))


def _below(plan: Any, column: Any) -> list[tuple[Any, Any]]:
    """The plan's children, and their columns, that one of its own columns is made of."""
    children = items(plan.children())
    place = next(
        n for n, each in enumerate(items(plan.output())) if each.exprId() == column.exprId()
    )
    if plan.nodeName() == "Union":
        return [(child, child.output().apply(place)) for child in children]
    if plan.nodeName() == "Project":
        used = plan.projectList().apply(place).references().toList()
        return [(children[0], each) for each in items(used)]
    return [(child, column) for child in children if child.outputSet().contains(column)]


def check_times(frame: DataFrame) -> None:
    """Refuse a query in which a row could be dropped with no record of it, or only in part."""
    spark = frame.sparkSession
    optimizer = spark._jsparkSession.sessionState().optimizer()
    plan = optimizer.execute(frame._jdf.queryExecution().analyzed())
    _unbounded_times(spark._jvm, plan)
    nodes = list(streaming_nodes(plan))
    times: list[tuple[Any, set[str] | None]] = []
    for watermark in (node for node in nodes if node.nodeName() == WATERMARK):
        if any(map(is_stateful, streaming_nodes(watermark))):
            raise InvalidInputError(
                "the watermark comes after a step that keeps state, where a late row cannot be "
                "traced to its record. Put the watermark first, or that step in a table before "
                "this one."
            )
        sources = sources_of(watermark.child(), watermark.eventTime()) or []
        for scan in _scans(watermark):
            times.append((scan, {name for each, name in sources if each.sameResult(scan)}))
    for scan, columns in times:
        same = [others for each, others in times if each.sameResult(scan)]
        if same != [columns] * sum(each.sameResult(scan) for each in _scans(plan)):
            raise InvalidInputError(
                "the query reads a table twice, and not with a watermark on the same column, so a "
                "row could be late for only one of the two. Give both the same watermark, or read "
                "a copy of the table for one."
            )


def _scans(plan: Any) -> list[Any]:
    return [leaf for leaf in items(plan.collectLeaves()) if leaf.isStreaming()]


def _unbounded_times(jvm: Any, node: Any) -> list[Any]:
    """Its columns whose times may be any way behind the watermark. No step may judge by one."""
    children = [child for child in items(node.children()) if child.isStreaming()]
    unbounded = [column for child in children for column in _unbounded_times(jvm, child)]
    if not is_stateful(node):
        if any(map(node.references().contains, unbounded)):
            made = event_times(node.output())
            unbounded += [each for each in made if not node.inputSet().contains(each)]
        return unbounded
    for child in children:
        judged = judged_column(node, child)
        if judged is not None and any(map(judged.semanticEquals, unbounded)):
            raise InvalidInputError(
                "a join of two tables in `from`, or a LIMIT, can give rows behind the watermark, "
                "which the step after it would drop. Make it a table of its own, or bound the "
                "join's times, as in `AND b.time BETWEEN a.time AND a.time + INTERVAL 1 HOUR`."
            )
    if node.nodeName() == "GlobalLimit":
        return event_times(node.output())
    helper = jvm.org.apache.spark.sql.catalyst.analysis.StreamingJoinHelper
    if node.nodeName() == "Join" and not helper.isWatermarkInJoinKeys(node):
        # Spark knows it for a long only if it is too large for an int.
        watermark = jvm.scala.Some(1 << 40)
        for side, other in (children, children[::-1]):
            sides = side.outputSet(), other.outputSet()
            if helper.getStateValueWatermark(*sides, node.condition(), watermark).isEmpty():
                unbounded += event_times(side.output())
    return unbounded
