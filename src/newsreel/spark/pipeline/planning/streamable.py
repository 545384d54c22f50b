"""Whether a query can run incrementally and, for an aggregate, which columns are its key."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame

from newsreel.model.errors import InvalidInputError
from newsreel.spark.errors import explain
from newsreel.spark.jvm.catalyst import items

# For each expression of a GROUP BY, the places among a plan's columns that hold its value.
_Groups: TypeAlias = list[set[int]]

_SAME_ROWS = ("SubqueryAlias", "View", "ResolvedHint", "CTERelationDef")
_STEPS = {
    "Filter": "HAVING or WHERE",
    "Sort": "ORDER BY",
    "Deduplicate": "deduplication",
    "DeduplicateWithinWatermark": "deduplication",
}
_CONDITION = re.compile(r"^\[[A-Z_.]+\] (Invalid streaming output mode: \w+\. )?")
_LATER = "Leave that step out here, and take it when you query the table with `newsreel sql`."
_FINAL = "give the table a `watermark:` and `emit: final`"
# By words of Spark's reason.
_REMEDIES = {
    "session window": f"For sessions, {_FINAL}.",
    "aggregations without watermark": (
        "`emit: final` needs a `watermark:`, and a GROUP BY with a window of that column."
    ),
    "without a watermark": (
        "Give both tables a `watermark:`, and bound their times in the join, as in "
        "`AND b.time BETWEEN a.time AND a.time + INTERVAL 1 HOUR`."
    ),
    "only in Append output mode": "Make the join one table, and the aggregate another.",
    "and a static Data": "Keep the unmatched rows only of the table in `from`.",
    "Distinct aggregations": "For an exact count, `deduplicate:` in a table before this one.",
    "NON_TIME_WINDOW": f"For the first row of each key, use `deduplicate:`. Otherwise: {_LATER}",
    "global watermark": f"For several aggregates in a row, {_FINAL}.",
    "STREAMING_QUERY": "Write the subquery as a join.",
}


def aggregate_key(frame: DataFrame, *, final: bool) -> list[str] | None:
    """The columns by which later rows of a streaming query replace earlier ones, if they do.

    With `final` none do, because an aggregate gives each group once the watermark has passed it.
    """
    plan = frame._jdf.queryExecution().analyzed()
    groups = None if final else _groups(plan, {})
    _check_supported(frame, plan, output_mode(groups))
    _check_joins(frame, plan)
    if groups is None:
        return None
    if not all(groups):
        raise InvalidInputError(
            "the query groups by something that it does not select, so its rows have no key. "
            "Select every expression of the GROUP BY, and use no ROLLUP or CUBE."
        )
    return [frame.columns[place] for place in sorted({min(places) for places in groups})]


def output_mode(key: object | None) -> str:
    return "append" if key is None else "update"


def not_incremental(reason: str) -> InvalidInputError:
    remedy = next((remedy for words, remedy in _REMEDIES.items() if words in reason), _LATER)
    reason = _CONDITION.sub("", reason.partition("\n")[0].partition(";")[0]).rstrip(".")
    return InvalidInputError(f"the query cannot run incrementally: {reason}. {remedy}")


def _check_supported(frame: DataFrame, plan: Any, mode: str) -> None:
    jvm: Any = frame.sparkSession._jvm
    sql = jvm.org.apache.spark.sql
    try:
        sql.catalyst.analysis.UnsupportedOperationChecker.checkForStreaming(
            plan, getattr(sql.streaming.OutputMode, mode.title())()
        )
    except AnalysisException as error:
        raise not_incremental(str(explain(error))) from None


def _check_joins(frame: DataFrame, plan: Any) -> None:
    """Spark itself finds this only when it plans the first batch."""
    spark = frame.sparkSession
    jvm: Any = spark._jvm
    keys = jvm.org.apache.spark.sql.catalyst.planning.ExtractEquiJoinKeys
    waiting = [spark._jsparkSession.sessionState().optimizer().execute(plan)]
    while waiting:
        node = waiting.pop()
        streams = [child for child in items(node.children()) if child.isStreaming()]
        if node.nodeName() == "Join" and len(streams) == 2 and keys.unapply(node).isEmpty():
            raise InvalidInputError(
                "the query cannot run incrementally: a join of two tables in `from` needs a key. "
                "Add a condition such as a.id = b.id, or take one of them out of `from`."
            )
        waiting += streams


def _groups(plan: Any, definitions: Mapping[int, Any]) -> _Groups | None:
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
    step = _STEPS.get(kind, kind.removeprefix("Local"))
    raise InvalidInputError(
        f"the query cannot run incrementally: its aggregate is followed by {step}, whose rows "
        f"new input could make wrong. {_LATER} If it groups by a time window, you can instead "
        f"{_FINAL}."
    )


def _own_groups(kind: str, plan: Any) -> _Groups | None:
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
        if any(_identifies(_unaliased(expression), _unaliased(group)) for group in wanted)
    }


def _identifies(expression: Any, group: Any) -> bool:
    # The start of a time window tells it from the others, as does its end.
    if expression.nodeName() == "GetStructField" and _is_window(group):
        expression = expression.child()
    return bool(expression.semanticEquals(group))


def _is_window(group: Any) -> bool:
    is_column = group.nodeName() == "AttributeReference"
    return bool(is_column and group.metadata().contains("spark.timeWindow"))


def _unaliased(expression: Any) -> Any:
    while expression.nodeName() == "Alias":
        expression = expression.child()
    return expression
