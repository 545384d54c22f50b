"""What Spark makes of a streaming query, found from its plan before it runs."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame

from newsreel.spark.jvm.catalyst import items, unaliased
from newsreel.spark.jvm.errors import explain
from newsreel.spark.jvm.event_time import TIME_WINDOW

# For each expression of a GROUP BY, the places among a plan's columns that hold its value.
Groups: TypeAlias = list[set[int]]

_SAME_ROWS = ("SubqueryAlias", "View", "ResolvedHint", "CTERelationDef")


class StepAfterAggregateError(Exception):
    """A step does more with an aggregate's rows than select columns. `kind` is Spark's name."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.kind = kind


def groups_of(frame: DataFrame) -> Groups | None:
    """None if the query aggregates no stream."""
    return _groups(_analysed(frame), {})


def why_unsupported(frame: DataFrame, output_mode: str) -> str | None:
    """Spark's reason, if it would refuse to start the query."""
    jvm: Any = frame.sparkSession._jvm
    sql = jvm.org.apache.spark.sql
    try:
        sql.catalyst.analysis.UnsupportedOperationChecker.checkForStreaming(
            _analysed(frame), getattr(sql.streaming.OutputMode, output_mode.title())()
        )
    except AnalysisException as error:
        return str(explain(error))
    return None


def joins_streams_without_key(frame: DataFrame) -> bool:
    """Spark itself finds this only when it plans the first batch."""
    spark = frame.sparkSession
    jvm: Any = spark._jvm
    keys = jvm.org.apache.spark.sql.catalyst.planning.ExtractEquiJoinKeys
    waiting = [spark._jsparkSession.sessionState().optimizer().execute(_analysed(frame))]
    while waiting:
        node = waiting.pop()
        streams = [child for child in items(node.children()) if child.isStreaming()]
        if node.nodeName() == "Join" and len(streams) == 2 and keys.unapply(node).isEmpty():
            return True
        waiting += streams
    return False


def _analysed(frame: DataFrame) -> Any:
    return frame._jdf.queryExecution().analyzed()


def _groups(plan: Any, definitions: Mapping[int, Any]) -> Groups | None:
    if not plan.isStreaming():
        return None
    kind = plan.nodeName()
    if kind == "WithCTE":
        named = {definition.id(): definition for definition in items(plan.cteDefs())}
        return _groups(plan.plan(), {**definitions, **named})
    if kind == "CTERelationRef":
        return _groups(definitions[plan.cteId()], definitions)
    below = [_groups(child, definitions) for child in items(plan.children())]
    groups = next((each for each in below if each is not None), None)
    if groups is None:
        return _own_groups(kind, plan)
    if kind in _SAME_ROWS:
        return groups
    if kind == "Project":
        inputs, selected = items(plan.child().output()), items(plan.projectList())
        return [_places([inputs[place] for place in places], selected) for places in groups]
    raise StepAfterAggregateError(kind)


def _own_groups(kind: str, plan: Any) -> Groups | None:
    if kind == "Aggregate":
        selected = items(plan.aggregateExpressions())
        return [_places([group], selected) for group in items(plan.groupingExpressions())]
    if kind == "Distinct":
        return [{place} for place in range(plan.output().size())]
    return None


def _places(wanted: list[Any], selected: list[Any]) -> set[int]:
    return {
        place
        for place, expression in enumerate(selected)
        if any(_identifies(unaliased(expression), unaliased(group)) for group in wanted)
    }


def _identifies(expression: Any, group: Any) -> bool:
    # The start of a time window tells it from the others, as does its end.
    if expression.nodeName() == "GetStructField" and _is_window(group):
        expression = expression.child()
    return bool(expression.semanticEquals(group))


def _is_window(group: Any) -> bool:
    is_column = group.nodeName() == "AttributeReference"
    return bool(is_column and group.metadata().contains(TIME_WINDOW))
